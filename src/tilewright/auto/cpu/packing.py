"""The steps from a reduction and its tiling to tasks of instructions on packed operands."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.auto.context import Declined, LoopRole, Planner
from tilewright.auto.contraction.direct import fused, operand_paths, part_at, stage
from tilewright.auto.contraction.mappings import MappedOperand
from tilewright.auto.cpu.movement import schedule_copy
from tilewright.auto.cpu.register_tiles import RegisterTile, TileInput, streams
from tilewright.auto.cpu.tiling import Tiling, unrolling
from tilewright.auto.fusion.epilogues import fuse_epilogues
from tilewright.ir.stmt import read_by, written_by
from tilewright.ir.substitute import behind
from tilewright.schedule.handles import IndexMap

_TASKS_PER_THREAD = 4
_MAX_REPEATS = 1.4
"""How often the average element of a padded copy may be made, so that each task can make its own part."""


@dataclass(frozen=True)
class _Loops:
    """The loops of a tiled reduction, from the outermost."""

    context: list[str]
    tasks: list[str]
    blocks: list[str]
    """A task's share of the batch, and its passes over the reduction."""
    tiles: list[str]
    row_tile: list[str]
    """The first of those, if it counts rows."""
    steps: list[str]
    inner: dict[str, str]
    """By the instruction's loops."""

    def last(self, *parts: Sequence[str]) -> str | None:
        """The innermost of the loops up to `blocks` and some further ones."""
        return [None, *self.context, *self.tasks, *self.blocks, *(name for part in parts for name in part)][-1]


def run_in_tiles(planner: Planner, block: str, names: Sequence[str], tiling: Tiling, borders: Sequence[str]) -> None:
    """`names` are the innermost loops around the block. `borders` are the copies that pad its inputs."""
    s, tile, target = planner.schedule, tiling.tile, tiling.tile.mapping.target
    paths = operand_paths(planner, block, tile.mapping.inputs)
    depth, loops = len(s.loops(block)) - len(names), _split(planner, block, names, tiling)
    for name in borders:
        _move_into_tasks(planner, name, loops)
    result = s.reindex(
        block,
        target.loads[0].buffer.name,
        at=loops.last(loops.tiles),
        axes=_axes(planner, block, tile, loops, target, None),
        memory=target.operand.memory,
        partial=tile.is_long_sum,
    )
    staged = {target: result}

    def pack(feed: TileInput) -> None:
        at = _place(planner, feed, loops)
        axes = _axes(planner, block, tile, loops, feed.use, at, paths[feed.use])
        staged[feed.use] = stage(planner, block, feed.use, paths[feed.use], at, axes)

    for feed in sorted((feed for feed in tile.feeds if feed.packed), key=lambda feed: not feed.wide):
        pack(feed)
    is_cut = any(feed.wide and not feed.packed for feed in tile.feeds)
    padded = [loop for axis, loop in loops.inner.items() if not is_cut or axis != tile.columns.axis]
    with planner.attempt() as outcome:
        s.pad(block, *padded)
    if outcome.refusal:  # spare instances might lie outside an input
        for feed in (feed for feed in tile.feeds if not feed.packed):
            pack(replace(feed, once=False))
        s.pad(block, *loops.inner.values())
    for use, name in staged.items():
        _lay_out(planner, use, name)
    _finish_tile(planner, block, tile, loops, is_cut and tile.columns.is_ragged)
    _unroll_steps(planner, tiling, loops.steps)
    places = {"each tile": loops.last(loops.tiles), "each block": loops.last(), "afterwards": None}
    fuse_epilogues(planner, f"{result}_store", places, depth)
    for name in *borders, *staged.values(), f"{result}_store":
        schedule_copy(planner, name)
    if tiling.blocking.parallel and loops.tasks:
        s.parallel(s.fuse(*loops.tasks) if len(loops.tasks) > 1 else loops.tasks[0])
    if tiling.settings.get("threads") == "serial":
        planner.assign(LoopRole.SERIAL, *loops.tasks[:1])
    planner.note(_note(block, tiling))


def _split(planner: Planner, block: str, names: Sequence[str], tiling: Tiling) -> _Loops:
    s, tile, blocking, settings = planner.schedule, tiling.tile, tiling.blocking, tiling.settings
    context, order = s.loops(block)[: -len(names)], [axis.name for run in tile.runs for axis in run.group]
    units = [name for name in names if name not in order]
    s.reorder(*units, *order)
    outer, inner = {}, {}
    for run in tile.runs:
        outer[run] = fused(planner, run.group)
        if run.axis:
            outer[run], inner[run.axis] = s.split(outer[run], run.size)
    columns = s.split(outer[tile.columns], blocking.column_tiles) if tile.columns.group else ()
    rows = s.split(outer[tile.rows], blocking.row_tiles) if tile.rows.group else ()
    batch, steps = ([outer[run] for run in runs] for runs in (tile.batch, tile.steps))
    passes, steps, cut = steps[: blocking.cut], steps[blocking.cut :], tile.steps[blocking.cut]
    if blocking.depth < cut.count(planner) or any(axis.extent.terms for axis in cut.group):
        first, steps[0] = s.split(steps[0], blocking.depth)
        passes.append(first)
    ordered = [outer[run] for run in tile.batch if tile.overlaps(run)]
    batch = [name for name in batch if name not in ordered]
    blocks, tiles = [*columns[:1], *rows[:1]], [*rows[1:], *columns[1:]]
    tasks, passes = [*batch, *blocks[:: -1 if "task order" in settings else 1]], [*ordered, *passes]
    tiles = tiles[:: -1 if "tile order" in settings else 1]
    counts = [planner.extent(*planner.loop(name).node.axes) for name in tasks]
    wanted = planner.pick(block, "tasks per thread", _TASKS_PER_THREAD, (1, 2, 8, 16) * bool(batch))
    share = math.prod(counts) // (wanted * planner.target.threads)
    if batch and (share := min(share, counts[len(batch) - 1])) > 1:
        # Neighbours in the batch often share rows of an input.
        tasks[len(batch) - 1], own = s.split(batch[-1], share)
        passes.insert(0, own)
    inner = {axis: inner[axis] for axis in tile.mapping.groups if axis in inner}
    s.reorder(*tasks, *passes, *tiles, *steps, *inner.values())
    return _Loops([*context, *units], tasks, passes, tiles, [name for name in tiles[:1] if name in rows], steps, inner)


def _move_into_tasks(planner: Planner, border: str, loops: _Loops) -> None:
    """A large padded copy is made piece by piece, while each piece can stay in the cache."""
    buffer = planner.program.buffers[border]
    elements = math.prod(map(planner.number, buffer.shape))
    is_large = elements * buffer.dtype.itemsize > planner.target.caches[1] // 2
    if loops.tasks and planner.agrees(border, "in each task", is_large):
        with planner.attempt():
            planner.schedule.compute_at(border, loops.tasks[-1])
            if planner.extent(*planner.block(border).axes) > _MAX_REPEATS * elements:
                raise Declined("too much would be copied again")


def _place(planner: Planner, feed: TileInput, loops: _Loops) -> str | None:
    """The loop in each iteration of which an input is packed."""
    if feed.frozen:
        return None
    context, inputs = list(loops.context), read_by(feed.use.value)
    strips = [name for name in context if planner.has_role(LoopRole.STRIPS, name)]
    if strips and feed.wide and not feed.tall and inputs.isdisjoint(written_by(planner.loop(strips[-1]).node)):
        context = context[: context.index(strips[-1])]
        count = math.prod(planner.extent(*planner.loop(name).node.axes) for name in context)
        is_input = not context or inputs.isdisjoint(written_by(planner.loop(context[0]).node))
        return None if is_input and count < _TASKS_PER_THREAD * planner.target.threads else context[-1]
    if feed.once and (not loops.tasks or inputs.isdisjoint(written_by(planner.loop(loops.tasks[0]).node))):
        return [None, *context][-1]
    return loops.last(loops.tiles if feed.tall and feed.wide else () if feed.wide else loops.row_tile)


def _axes(
    planner: Planner,
    block: str,
    tile: RegisterTile,
    loops: _Loops,
    use: MappedOperand,
    at: str | None,
    path: Sequence[int] = (),
) -> list[str]:
    """The instruction's own axes come last, unless their order is free and the input streams along the steps."""
    site, own = planner.block(block), [loops.inner[name] for name in use.axes if name in loops.inner]
    assert site.node.store
    value = site.node.store.target if use.written else part_at(site.node.store.value, path)
    used, names = site.context.inside(site.node).resolve(value).variables, [loop.name for loop in site.loops]
    inside = site.loops[names.index(at) + 1 if at else 0 :]
    moving = [a.name for loop in inside for a in loop.axes if a.name in used and a.extent.constant != 1]
    if use.written:
        return [name for name in own if name in moving]
    free = [loops.inner[n] for n in use.axes[: len(use.axes) - use.operand.contiguous] if n in loops.inner]
    last = [*free, *loops.steps, *own[len(free) :]] if free and streams(planner, tile, use) else own
    return [*(name for name in moving if name not in last), *(name for name in last if name in moving)]


def _lay_out(planner: Planner, use: MappedOperand, name: str) -> None:
    if use.operand.layout:
        rank, own = len(planner.program.buffers[name].shape), len(use.axes)
        stored = behind(rank - own, use.operand.layout, own).indices
        planner.schedule.transform_layout(name, IndexMap.of_coordinates(rank, stored))


def _finish_tile(planner: Planner, block: str, tile: RegisterTile, loops: _Loops, is_partial: bool) -> None:
    s, inner = planner.schedule, list(loops.inner.values())
    if tile.columns.group and (is_partial or not tile.member.make):
        for axis, loop in loops.inner.items():
            (s.vectorize if axis == tile.columns.axis else s.unroll)(loop)
    if tile.member.make:
        if not inner:
            loops.steps[-1], *inner = s.split(loops.steps[-1], 1)
        before = set(s.blocks())
        s.tensorize(s.blockize(inner[0]), tile.member.make())
        for name in set(s.blocks()) - before:
            planner.finish(name)
    planner.finish(block)


def _unroll_steps(planner: Planner, tiling: Tiling, steps: Sequence[str]) -> None:
    s, extents = planner.schedule, [planner.loop(name).node.axes[0].extent.constant for name in steps]
    whole, factor = unrolling(extents, math.prod(run.size for run in tiling.tile.steps), tiling.settings)
    for name in s.split(steps[-1], factor)[1:] if factor > 1 else steps[len(steps) - whole :]:
        s.unroll(name)


def _note(block: str, tiling: Tiling) -> str:
    tile = tiling.tile

    def handling(feed: TileInput) -> str:
        arrays = " and ".join(dict.fromkeys(load.buffer.name for load in feed.use.loads))
        when = "once, since it is frozen" if feed.frozen else "once" if feed.once else "in blocks that fit the caches"
        return f"{arrays} is packed {when}" if feed.packed else f"{arrays} is read in place"

    rows, columns, steps = (
        ", ".join(axis.name for axis in group) or "nothing"
        for group in (tile.rows.group, tile.columns.group, tile.mapping.reducing)
    )
    kind = tile.member.make().name if tile.member.make else "its own loops"
    return (
        f"{block} runs on {tile.rows.size} x {tile.columns.size} register tiles of {kind}, with rows over {rows}, "
        f"columns over {columns} and the reduction over {steps}. {', and '.join(map(handling, tile.feeds))}."
    )
