"""Takes the steps that run a contraction in a CPU's register tiles, once its tiling is decided."""

import math
from collections.abc import Sequence

from tilewright.auto import cost
from tilewright.auto.context import Declined, LoopRole, Planner
from tilewright.auto.contraction.hooks import Staging, TiledNest, TilePlan
from tilewright.auto.contraction.mappings import MappedOperand
from tilewright.auto.contraction.steps import (
    current_value,
    fuse_loops,
    loops_in_branch,
    run_on,
    split_group,
)
from tilewright.auto.cpu.movement import schedule_copy
from tilewright.auto.cpu.register_tiles import TiledLoop, TileInput, streams
from tilewright.auto.cpu.tiling import Tiling, unrolling
from tilewright.auto.fusion.epilogues import fuse_epilogues
from tilewright.ir.stmt import read_by, written_by
from tilewright.ir.substitute import with_leading_axes
from tilewright.schedule.handles import IndexMap

_TASKS_PER_THREAD = 4
_MAX_REPEATS = 1.4
"""How often the average element of a copy with a border may be made, so that each task can make its own part."""
_NEAR_BYTES = 3072
"""How far ahead of its reads a tile asks for streamed weights."""


def plan_for(planner: Planner, tiling: Tiling) -> TilePlan:
    """Returns the plan that carries a tiling out."""
    return (_StreamingPlan if tiling.blocking.streams else _CpuPlan)(planner, tiling)


class _CpuPlan(TilePlan):
    """A register tile with its cache blocks."""

    def __init__(self, planner: Planner, tiling: Tiling) -> None:
        super().__init__(planner, tiling.tile.mapping, tiling.label, tiling.blocking.cycles)
        self.tile = tiling.tile
        self.estimate = tiling.estimate
        self.blocking = tiling.blocking
        self.settings = tiling.settings
        self.row_tiles: list[str] = []
        """The loop over the rows of tiles in a task, if there is one."""

    def split(self, nest: TiledNest) -> None:
        tile, blocking = self.tile, self.blocking
        nest.outer += nest.tasks
        batch = {run: self._split_run(nest, run)[1] for run in tile.batch}
        column_blocks, column_tiles = self._split_run(nest, tile.columns, blocking.column_tiles)
        row_blocks, self.row_tiles = self._split_run(nest, tile.rows, blocking.row_tiles)
        nest.passes = [loop for run, loops in batch.items() if tile.overlaps(run) for loop in loops]
        for position, run in enumerate(tile.steps):
            passes, steps = self._split_run(nest, run, blocking.depth if position == blocking.cut else None)
            nest.passes += passes
            (nest.passes if position < blocking.cut else nest.steps).extend(steps)
        free = [loop for run, loops in batch.items() if not tile.overlaps(run) for loop in loops]
        blocks = row_blocks + column_blocks if "task order" in self.settings else column_blocks + row_blocks
        nest.tasks = free + blocks
        nest.tiles = column_tiles + self.row_tiles if "tile order" in self.settings else self.row_tiles + column_tiles
        nest.points = {name: nest.points[name] for name in self.mapping.groups if name in nest.points}
        if free:
            self._share_batch(nest, len(free) - 1)

    def _split_run(self, nest: TiledNest, run: TiledLoop, per_block: int | None = None) -> tuple[list[str], list[str]]:
        """Returns the loop over blocks of tiles, unless there is just one, and the loop over the tiles in a block."""
        if not run.group:
            return [], []
        sizes = [per_block] if per_block and (run.is_open or per_block < run.count(self.planner)) else []
        if not run.axis:
            *blocks, tiles = split_group(self.planner, nest.block, run.group, *sizes)
        else:
            *blocks, tiles, nest.points[run.axis] = split_group(self.planner, nest.block, run.group, *sizes, run.size)
        return blocks, [tiles]

    def _share_batch(self, nest: TiledNest, position: int) -> None:
        """Gives a task several neighbours in the batch if there are tasks to spare, since they often share inputs."""
        planner = self.planner
        counts = [planner.length(name) for name in nest.tasks]
        wanted = planner.pick(nest.block, "tasks per thread", _TASKS_PER_THREAD, (1, 2, 8, 16))
        share = min(math.prod(counts) // (wanted * planner.target.threads), counts[position])
        if share > 1:
            nest.tasks[position], own = planner.schedule.split(nest.tasks[position], share)
            nest.passes.insert(0, own)

    def before_staging(self, nest: TiledNest) -> None:
        """Has each task make its own part of a copy with a border, if the whole copy would be far from the task."""
        planner, target = self.planner, self.planner.target
        for border in nest.borders:
            buffer = planner.program.buffers[border]
            size = planner.bytes(buffer)
            repeats = _MAX_REPEATS
            pays = size > cost.room(target, 1)
            handover = cost.handover_cycles(target, size)
            if not pays and self.blocking.parallel and cost.is_noticeable(handover, self.cycles):
                pays = True
                repeats += handover / cost.copy_cycles(target, size)
            if nest.tasks and planner.agrees(border, "in each task", pays):
                with planner.attempt():
                    planner.schedule.compute_at(border, nest.tasks[-1])
                    if planner.extent(*planner.block(border).axes) * buffer.dtype.itemsize > repeats * size:
                        raise Declined("too much would be copied again")

    def staging(self, nest: TiledNest, operand: MappedOperand) -> Staging:
        if operand.written:
            at = nest.innermost(nest.tiles)
        else:
            at = self._packing_loop(nest, next(each for each in self.tile.feeds if each.use == operand))
        is_partial = operand.written and self.tile.is_long_sum
        return Staging(at, self._axes(nest, operand, at), operand.operand.memory, is_partial)

    def _packing_loop(self, nest: TiledNest, feed: TileInput) -> str | None:
        """Returns the loop in each iteration of which an input is packed."""
        planner = self.planner

        def is_constant_in(loops: Sequence[str]) -> bool:
            return not loops or read_by(feed.use.value).isdisjoint(written_by(planner.loop(loops[0]).node))

        if feed.frozen:
            return None
        strips = [name for name in nest.outer if planner.has_role(LoopRole.STRIPS, name)]
        if strips and feed.wide and not feed.tall and is_constant_in(strips[-1:]):
            around = nest.outer[: nest.outer.index(strips[-1])]
            count = planner.length(*around)
            return None if is_constant_in(around) and count < _TASKS_PER_THREAD * planner.target.threads else around[-1]
        if feed.once and feed.packed and is_constant_in(nest.tasks):
            return nest.outer[-1] if nest.outer else None
        if feed.wide:
            return nest.innermost(nest.tiles if feed.tall else ())
        return nest.innermost([name for name in nest.tiles[:1] if name in self.row_tiles])

    def _axes(self, nest: TiledNest, use: MappedOperand, at: str | None) -> list[str]:
        """Orders a copy's axes. The instruction's come last, unless they are free and the steps are consecutive."""
        site = self.planner.block(nest.block)
        value = current_value(self.planner, nest.block, self.mapping, use)
        used = site.inside.resolve(value).variables
        names = loops_in_branch(self.planner, nest.block)
        inside = site.loops[(names.index(at) + 1 if at else 0) - len(names) :]
        moving = [axis.name for loop in inside for axis in loop.axes if axis.name in used and axis.extent.constant != 1]
        last = [nest.points[name] for name in use.axes if name in nest.points]
        if use.written:
            return [name for name in last if name in moving]
        free = sum(name in nest.points for name in use.axes[: len(use.axes) - use.operand.contiguous])
        if free and streams(self.planner, self.tile, use):
            last[free:free] = nest.steps
        return [*(name for name in moving if name not in last), *(name for name in last if name in moving)]

    def in_place(self) -> Sequence[MappedOperand]:
        return [feed.use for feed in self.tile.feeds if not feed.packed]

    def unpadded(self) -> Sequence[str]:
        """Leaves the columns partial if vectors are read in place, since these cannot go beyond the last one."""
        is_cut = any(feed.wide and not feed.packed for feed in self.tile.feeds)
        return [str(self.tile.columns.axis)] if is_cut else []

    def fuse_epilogue(self, nest: TiledNest) -> None:
        places = {"each tile": nest.innermost(nest.tiles), "each block": nest.innermost(), "afterwards": None}
        fuse_epilogues(self.planner, nest.store, places, nest.depth)

    def compute(self, nest: TiledNest) -> None:
        s, tile = self.planner.schedule, self.tile
        for use, name in nest.copies.items():
            if use.operand.layout:
                rank, own = len(self.planner.program.buffers[name].shape), len(use.axes)
                stored = with_leading_axes(rank - own, use.operand.layout, own).indices
                s.transform_layout(name, IndexMap.of_coordinates(rank, stored))
        has_partial_tiles = bool(self.unpadded()) and tile.columns.is_ragged
        if tile.columns.group and (has_partial_tiles or not tile.member.make):
            for name, loop in nest.points.items():
                (s.vectorize if name == tile.columns.axis else s.unroll)(loop)
        if tile.member.make:
            points = list(nest.points.values())
            if not points:
                nest.steps[-1], *points = s.split(nest.steps[-1], 1)
            run_on(self.planner, points[0], tile.member.make())
        extents = [self.planner.loop(name).node.axes[0].extent.constant for name in nest.steps]
        whole, factor = unrolling(extents, math.prod(run.size for run in tile.steps), self.settings)
        for name in s.split(nest.steps[-1], factor)[1:] if factor > 1 else nest.steps[len(nest.steps) - whole :]:
            s.unroll(name)

    def schedule_copies(self, nest: TiledNest) -> None:
        for name in *nest.borders, *nest.copies.values(), nest.store:
            schedule_copy(self.planner, name)

    def parallelize(self, nest: TiledNest) -> None:
        if self.blocking.parallel and nest.tasks:
            self.planner.schedule.parallel(fuse_loops(self.planner, nest.tasks))
            return
        # This estimate is finer than that of the rule for threads, which may still share a long reduction.
        is_short = not cost.threads_pay(self.planner.target, self.blocking.cycles)
        if is_short or self.settings.get("threads") == "serial":
            self.planner.assign(LoopRole.SERIAL, *[*nest.tasks, *nest.passes, *nest.tiles][:1])

    def describe(self) -> tuple[str, str]:
        tile = self.tile
        code = tile.member.make().name if tile.member.make else "its own loops"
        inputs = ", and ".join(map(_describe_input, tile.feeds))
        return f"{tile.rows.size} x {tile.columns.size} register tiles of {code}", f"{inputs}."


class _StreamingPlan(_CpuPlan):
    """Tasks that each take a panel of frozen weights for some tiles of rows, and meanwhile fetch the next panel."""

    def split(self, nest: TiledNest) -> None:
        tile, blocking = self.tile, self.blocking
        nest.outer += nest.tasks
        weights = next(feed.use for feed in tile.feeds if feed.wide)
        tiles = {run: self._split_run(nest, run)[1] for run in (*tile.batch, tile.rows, tile.columns)}
        self.row_tiles = [loop for run, loops in tiles.items() if not run.moves(weights) for loop in loops]
        nest.tasks = self.row_tiles + [loop for run, loops in tiles.items() if run.moves(weights) for loop in loops]
        for position, run in enumerate(tile.steps):
            passes, steps = self._split_run(nest, run, blocking.depth if position == blocking.cut else None)
            nest.outer += passes
            (nest.outer if position < blocking.cut else nest.steps).extend(steps)
        nest.points = {name: nest.points[name] for name in self.mapping.groups if name in nest.points}

    def before_staging(self, nest: TiledNest) -> None:
        """Leaves a copy with a border whole, since several tasks read each part."""

    def parallelize(self, nest: TiledNest) -> None:
        planner, s = self.planner, self.planner.schedule
        weights = next(nest.copies[feed.use] for feed in self.tile.feeds if feed.wide)
        is_reused = any(planner.loop(name).node.axes[0].extent.constant != 1 for name in self.row_tiles)
        if len(self.row_tiles) > 1:
            s.shift(s.fuse(*self.row_tiles), 0)  # a grain counts one variable
            del nest.tasks[1 : len(self.row_tiles)]
        tasks = fuse_loops(planner, nest.tasks)
        s.parallel(tasks, self.blocking.row_tiles if is_reused else 1)
        if planner.program.buffers[weights] not in planner.program.temporaries:
            return
        if is_reused and self.blocking.row_tiles > 1:
            s.prefetch(tasks, weights)
        if steps := [name for name in nest.steps if planner.loop(name).node.kind == "serial"]:
            step_bytes = self.estimate.panel * planner.length(*nest.steps[len(steps) :])
            s.prefetch(steps[-1], weights, -(-_NEAR_BYTES // step_bytes))


def _describe_input(feed: TileInput) -> str:
    names = list(dict.fromkeys(load.buffer.name for load in feed.use.loads))
    arrays = names[0] if len(names) == 1 else f"the factor made of {', '.join(names)}"
    if not feed.packed:
        return f"{arrays} is read in place"
    if feed.frozen:
        return f"{arrays} is packed once, since it is frozen"
    return f"{arrays} is packed once" if feed.once else f"{arrays} is packed in blocks that fit the caches"
