"""Automatic tensorization: from a block that accumulates products to register tiles on packed operands."""

from collections.abc import Sequence
from typing import Any

from tilewright.analysis.dependences import carried
from tilewright.auto.contractions import factors, mappings
from tilewright.auto.movement import schedule_copy
from tilewright.auto.planner import Planner
from tilewright.auto.tiling import Tiling, is_contiguous, is_frozen, is_packed_whole, reads_in_place, tilings
from tilewright.errors import ScheduleError
from tilewright.ir.buffer import REGISTER
from tilewright.ir.expr import Load, Op
from tilewright.ir.index import Expr
from tilewright.ir.nests import axes_of, perfect_nest
from tilewright.ir.node import find
from tilewright.ir.reductions import reduction_of
from tilewright.ir.sites import sites
from tilewright.ir.stmt import Axis, Block, Loop
from tilewright.schedule.caching import padded_reads
from tilewright.schedule.handles import region_of
from tilewright.targets.tiles import register_tile

_MAX_UNROLLED = 9
"""Innermost reducing loops are unrolled up to this many steps."""


def tensorize_contractions(planner: Planner) -> None:
    """Takes each contraction that can have all its loops to itself."""
    for name in [site.node.name for site in sites(planner.program, Block) if factors(site)]:
        site = planner.block(name)
        if name not in planner.finished and any(mappings(planner, site, axes_of(site.loops))):
            with planner.attempt() as outcome:
                tensorize(planner, name, planner.schedule.loops(name), planner.target.threads)
            if outcome.refusal:
                planner.notes.append(f"{name} is not tensorized as a whole: {outcome.refusal.splitlines()[-1]}")


def _own_loops(planner: Planner, block: str, candidates: Sequence[str]) -> list[Loop]:
    """Gives the block a perfect nest, from as far out as its instances are independent but for the reduction."""
    for position, name in enumerate(candidates):
        site, root = planner.block(block), planner.loop(name)
        if carried(site.accesses, len(root.context.axes), candidates[position:], lambda pair: pair.commutes(False)):
            continue
        with planner.attempt() as outcome:
            if perfect_nest(root.node)[1] != (site.node,):
                planner.schedule.fission(name, around=block)
        if not outcome.refusal:
            return perfect_nest(planner.loop(name).node)[0]
    return []


def _best_tiling(planner: Planner, block: str, loops: Sequence[Loop], threads: int) -> Tiling | None:
    found = mappings(planner, planner.block(block), axes_of(loops))
    return min(
        (t for mapping in found for t in tilings(planner, mapping, threads)), key=lambda t: t.cycles, default=None
    )


def tensorize(planner: Planner, block: str, candidates: Sequence[str], threads: int) -> None:
    """Maps a contraction's innermost loops, at most the `candidates`, onto register tiles."""
    s, loops = planner.schedule, _own_loops(planner, block, candidates)
    site = planner.block(block)
    if not any(mappings(planner, site, axes_of(loops))):
        raise ScheduleError("its rows, columns and reduction depend on each other or on other statements.")
    assert site.node.store
    for _, load, _, _ in padded_reads(site.node.store):
        with planner.attempt():
            outer = s.loops(block)[: -len(loops)]
            schedule_copy(planner, s.cache_padded(block, load.buffer.name, at=outer[-1] if outer else None))
    if (tiling := _best_tiling(planner, block, loops, threads)) is None:
        raise ScheduleError("no tile fits the caches.")
    _apply(planner, block, loops, tiling)


def _fused(planner: Planner, axes: Sequence[Axis]) -> str:
    names = [axis.name for axis in axes]
    return planner.schedule.fuse(*names) if len(names) > 1 else names[0]


def _apply(planner: Planner, block: str, loops: Sequence[Loop], tiling: Tiling) -> None:
    s, mapping = planner.schedule, tiling.mapping
    lanes = planner.target.lanes(mapping.target.dtype)
    context = s.loops(block)[: -len(loops)]
    roles = [axis.name for axis in (*mapping.batch, *mapping.columns, *mapping.rows, *mapping.reducing)]
    units = [loop.name for loop in loops if loop.name not in roles]
    s.reorder(*units, *roles)
    across, column_tile, column = s.split(_fused(planner, mapping.columns), tiling.column_tiles, tiling.vectors * lanes)
    parts = s.split(_fused(planner, mapping.rows), tiling.row_tiles, tiling.rows) if mapping.rows else ()
    down, row_tile, row = parts[:1], parts[1:2], parts[2:]
    reducing = [axis.name for axis in mapping.reducing]
    passes, steps = reducing[: tiling.cut], reducing[tiling.cut :]
    if tiling.depth < planner.extent(cut := mapping.reducing[tiling.cut]) or cut.extent.terms:
        outer, steps[0] = s.split(cut.name, tiling.depth)
        passes.append(outer)
    tasks = [*(axis.name for axis in mapping.batch), across, *down]
    s.reorder(*tasks, *passes, *row_tile, column_tile, *steps, *row, column)

    copies = [s.reindex(block, mapping.target.buffer.name, at=column_tile, memory=REGISTER)]
    copies.append(f"{copies[0]}_store")
    start = context[-1] if context else None
    vector_at = None if is_frozen(planner, mapping.vector) else [*tasks, *passes][-1]
    copies.append(_pack(planner, block, column, True, vector_at))
    if not reads_in_place(planner, mapping):
        scalar_at = None if is_frozen(planner, mapping.scalar) else start
        if not is_packed_whole(planner, mapping):
            scalar_at = [*tasks, *passes, *row_tile][-1]
        copies.append(
            _pack(
                planner,
                block,
                column,
                False,
                scalar_at,
                steps * is_contiguous(planner, mapping.scalar, mapping.reducing),
            )
        )
    with planner.attempt() as outcome:
        s.pad(block, *row, column)
    if outcome.refusal:  # spare rows might lie outside the broadcast factor
        copies.append(_pack(planner, block, column, False, [*tasks, *passes, *row_tile][-1], steps))
        s.pad(block, *row, column)
    intrinsic = register_tile(mapping.combiner, mapping.target.dtype, tiling.rows, tiling.vectors, lanes)
    s.tensorize(s.blockize([*row, column][0]), intrinsic)

    for name in copies:
        schedule_copy(planner, name)
    count = 1
    for name in reversed(steps):
        count *= planner.loop(name).node.axes[0].extent.constant or _MAX_UNROLLED + 1
        if count > _MAX_UNROLLED:
            break
        s.unroll(name)
    if tiling.parallel:
        s.parallel(s.fuse(*tasks) if len(tasks) > 1 else tasks[0])
    planner.finished.add(block)
    planner.notes.append(_note(planner, block, tiling, vector_at is None))


def _pack(planner: Planner, block: str, column: str, is_vector: bool, at: str | None, last: Sequence[str] = ()) -> str:
    """Stages the factor that does, or does not, change along the columns. The loops `last` become its last axes."""
    site = planner.block(block)
    store, resolve = site.node.store, site.context.inside(site.node).resolve
    reduction = reduction_of(store) if store else None
    assert store and reduction and isinstance(reduction.term, Op)
    factor = next(f for f in reduction.term.operands if (column in resolve(f).variables) == is_vector)
    load = max(find(Load, factor), key=lambda load: len(load.variables))
    uses = [other for other in dict.fromkeys((store.target, *find(Load, store.value))) if other.buffer == load.buffer]
    options: dict[str, Any] = {"occurrence": uses.index(load)} if uses.index(load) else {}
    inner = site.axes[len(region_of(site, at, "").axes) :]
    if last and (axes := [a.name for a in inner if a.name in resolve(factor).variables and a.extent.constant != 1]):
        options["axes"] = sorted(axes, key=lambda name: name in last)
    options |= {} if factor == load else {"factor": True}
    return planner.schedule.reindex(block, load.buffer.name, at=at, **options)


def _note(planner: Planner, block: str, tiling: Tiling, frozen: bool) -> str:
    mapping, columns = tiling.mapping, tiling.vectors * planner.target.lanes(tiling.mapping.target.dtype)

    def names(axes: Sequence[Axis]) -> str:
        return ", ".join(axis.name for axis in axes) or "nothing"

    def arrays(operand: Expr) -> str:
        return " and ".join(dict.fromkeys(load.buffer.name for load in find(Load, operand)))

    depth = tiling.depth * planner.extent(*mapping.reducing[tiling.cut + 1 :])
    block_size = f"in blocks of {depth} x {columns * tiling.column_tiles} that fit the second level cache"
    packing = "once, since it is frozen" if frozen else block_size
    reading = "read in place" if reads_in_place(planner, mapping) else "packed"
    return (
        f"{block} runs on {tiling.rows} x {columns} register tiles, with rows over {names(mapping.rows)}, "
        f"columns over {names(mapping.columns)} and the reduction over {names(mapping.reducing)}. "
        f"{arrays(mapping.vector)} is packed {packing}, and {arrays(mapping.scalar)} is {reading}."
    )
