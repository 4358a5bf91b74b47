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
    order_loops,
    run_on,
    split_group,
    stage_input,
)
from tilewright.auto.cpu.movement import schedule_copy
from tilewright.auto.cpu.partial_sums import OuterSum, outer_sum, sum_in_tiles
from tilewright.auto.cpu.register_tiles import TiledLoop, TileInput, streams
from tilewright.auto.cpu.streaming import decodes_panels, is_decoded, widens_once
from tilewright.auto.cpu.tiling import Tiling, unrolling
from tilewright.auto.fusion.epilogues import fuse_epilogues
from tilewright.ir.buffer import GLOBAL, REGISTER
from tilewright.ir.stmt import read_by, variables_of, written_by
from tilewright.ir.substitute import bound_conditions, with_leading_axes
from tilewright.schedule.handles import IndexMap

_TASKS_PER_THREAD = 4
_MAX_REPEATS = 1.4
"""How often the average element of a copy with a border may be made, so that each task can make its own part."""
_SLIDING_TAPS = 4
"""If more taps are unrolled, the C compiler keeps what neighbouring rows share in registers, and spills the tile."""
_NEAR_BYTES = 3072
"""How far ahead of its reads a tile asks for streamed weights. One of few rows reads faster, and asks twice as far."""
_SCALES_AHEAD = 8
"""So many partial sums ahead, it asks for their scales."""
_FEW_ROWS = 2
_UNROLLED_BLOCK = 32
"""A tile of those few rows has so little to do in a step that up to so many terms of a partial sum are unrolled."""


def plan_for(planner: Planner, tiling: Tiling) -> TilePlan:
    """Returns the plan that carries a tiling out."""
    if not tiling.blocking.streams or tiling.tile.mapping.has_epilogue:
        return _CpuPlan(planner, tiling)
    if outer := outer_sum(planner, tiling.tile.mapping.workload.stores[0]):
        return _PartialSumPlan(planner, tiling, outer)
    if not is_decoded(weights := _weights_of(tiling)) or widens_once(planner, tiling.tile, weights):
        return _StreamingPlan(planner, tiling)
    return (_DecodedPanelPlan if decodes_panels(weights, tiling.estimate.row_count) else _DecodingPlan)(planner, tiling)


def _weights_of(tiling: Tiling) -> MappedOperand:
    return next(feed.use for feed in tiling.tile.feeds if feed.wide)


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
        if nest.epilogue:
            s.tensorize(s.blockize(nest.steps[0], nest.epilogue), self.mapping.family.sample)
            return
        across = {nest.points[name] for name in self.unpadded()}
        cuts = [c for c in bound_conditions(self.planner.block(nest.block).node) if c.variables & across]
        has_partial_tiles = bool(across) and (tile.columns.is_ragged or bool(cuts))
        points = list(nest.points.values())
        if cuts and tile.member.make and variables_of(cuts).intersection(points) == across:
            points.sort(key=lambda loop: loop not in across)  # All rows of a partial tile share each test and mask.
            order_loops(self.planner, nest.block, points)
        if tile.columns.group and (has_partial_tiles or not tile.member.make):
            for name, loop in nest.points.items():
                (s.vectorize if name == tile.columns.axis else s.unroll)(loop)
        if tile.member.make:
            if not points:
                nest.steps[-1], *points = s.split(nest.steps[-1], 1)
            run_on(self.planner, points[0], tile.member.make())
        extents = [self.planner.loop(name).node.axes[0].extent.constant for name in nest.steps]
        settings = {"unroll": _SLIDING_TAPS, **self.settings} if self._slides() else self.settings
        whole, factor = unrolling(extents, math.prod(run.size for run in tile.steps), settings)
        for name in s.split(nest.steps[-1], factor)[1:] if factor > 1 else nest.steps[len(nest.steps) - whole :]:
            s.unroll(name)

    def _slides(self) -> bool:
        """Says whether the last step is a long window, along which a tile's rows broadcast the same elements."""
        tile = self.tile
        taps, rows = tile.steps[-1], {axis.name for axis in tile.rows.group}
        indices = (at for feed in tile.feeds if not feed.wide for load in feed.use.loads for at in load.indices)
        is_window = any(at.variables & rows and taps.group[-1].name in at.variables for at in indices)
        return is_window and taps.size == 1 and taps.count(self.planner) > _SLIDING_TAPS

    def schedule_copies(self, nest: TiledNest) -> None:
        for name in filter(None, (*nest.borders, *nest.copies.values(), nest.store)):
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

    def __init__(self, planner: Planner, tiling: Tiling) -> None:
        super().__init__(planner, tiling)
        self.weights = _weights_of(tiling)

    def split(self, nest: TiledNest) -> None:
        tile, blocking = self.tile, self.blocking
        nest.outer += nest.tasks
        weights = self.weights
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
        is_reused = any(planner.loop(name).node.axes[0].extent.constant != 1 for name in self.row_tiles)
        if len(self.row_tiles) > 1:
            s.shift(s.fuse(*self.row_tiles), 0)  # a grain counts one variable
            del nest.tasks[1 : len(self.row_tiles)]
        tasks = fuse_loops(planner, nest.tasks)
        s.parallel(tasks, self.blocking.row_tiles if is_reused else 1)
        weights, call_bytes = self._streamed(nest)
        if planner.program.buffers[weights] not in planner.program.temporaries:
            return
        if is_reused and self.blocking.row_tiles > 1:
            s.prefetch(tasks, weights)
        loops = [*nest.tiles, *nest.steps]
        if steps := [name for name in loops if planner.loop(name).node.kind == "serial"]:
            step_bytes = call_bytes * planner.length(*loops[len(steps) :])
            ahead = _NEAR_BYTES * (2 if self.tile.rows.size <= _FEW_ROWS else 1)
            s.prefetch(steps[-1], weights, math.ceil(ahead / step_bytes))

    def _streamed(self, nest: TiledNest) -> tuple[str, float]:
        """Returns the pack of the weights, and how many of its bytes one call of the instruction takes."""
        return nest.copies[self.weights], self.estimate.panel


class _DecodingPlan(_StreamingPlan):
    """Packs the narrow arrays that the weights are made of, and decodes one row of a panel at each step."""

    def before_staging(self, nest: TiledNest) -> None:
        arrays = dict.fromkeys(load.buffer for load in self.weights.loads)
        self.packs = [self.planner.schedule.reindex(nest.block, buffer.name) for buffer in arrays]

    def in_place(self) -> Sequence[MappedOperand]:
        return [*super().in_place(), self.weights]

    def compute(self, nest: TiledNest) -> None:
        """Adds the decoding only now that the packs are padded, so that it needs no guard."""
        if self.weights not in nest.copies:
            at, memory = self._decoding_place(nest)
            axes = self._axes(nest, self.weights, at)
            copy = stage_input(self.planner, nest.block, self.mapping, self.weights, at, axes, memory)
            nest.copies[self.weights] = copy
        super().compute(nest)

    def _decoding_place(self, nest: TiledNest) -> tuple[str, str]:
        return nest.steps[-1], REGISTER

    def schedule_copies(self, nest: TiledNest) -> None:
        super().schedule_copies(nest)
        for name in self.packs:
            schedule_copy(self.planner, name)

    def _streamed(self, nest: TiledNest) -> tuple[str, float]:
        sizes = {name: self.planner.bytes(self.planner.program.buffers[name]) for name in self.packs}
        largest = max(sizes, key=sizes.__getitem__)
        return largest, sizes[largest] / (self.estimate.calls * self.estimate.column_count)


class _DecodedPanelPlan(_DecodingPlan):
    """Has the same packs, but each task decodes its panel into the cache, for all its tiles of rows."""

    def split(self, nest: TiledNest) -> None:
        super().split(nest)
        rows = self.row_tiles[-1]
        nest.tasks[nest.tasks.index(rows)], *nest.tiles = self.planner.schedule.split(rows, self.blocking.row_tiles)

    def _decoding_place(self, nest: TiledNest) -> tuple[str, str]:
        return nest.tasks[-1], GLOBAL

    def parallelize(self, nest: TiledNest) -> None:
        self.planner.schedule.parallel(fuse_loops(self.planner, nest.tasks))


class _PartialSumPlan(_StreamingPlan):
    """Tasks that go through all the partial sums of a tile, and add each to the outer sum."""

    def __init__(self, planner: Planner, tiling: Tiling, outer: OuterSum) -> None:
        super().__init__(planner, tiling)
        self.outer = outer
        self.copies: Sequence[str] = ()
        if self.tile.rows.size <= _FEW_ROWS:
            self.settings = {"unroll": _UNROLLED_BLOCK, **self.settings}

    def split(self, nest: TiledNest) -> None:
        super().split(nest)
        if self.outer.loop not in nest.tasks:
            raise Declined("the loop of its partial sums runs along the instruction.")
        nest.tasks.remove(self.outer.loop)
        nest.tiles = [self.outer.loop]

    def fuse_epilogue(self, nest: TiledNest) -> None:
        planner = self.planner
        vectors = self.tile.rows.size * self.tile.columns.size // planner.target.lanes(self.mapping.target.value.dtype)
        in_registers = 2 * vectors <= planner.target.registers // 2
        *self.copies, nest.store = sum_in_tiles(planner, self.outer, nest.store, nest.tasks[-1], in_registers)
        fuse_epilogues(planner, nest.store, {"each tile": nest.tasks[-1], "afterwards": None}, nest.depth)

    def schedule_copies(self, nest: TiledNest) -> None:
        super().schedule_copies(nest)
        for name in self.copies:
            schedule_copy(self.planner, name)
        for name in self.copies[:-1]:  # the packs of the scales
            self.planner.succeeds(self.planner.schedule.prefetch, self.outer.loop, name, _SCALES_AHEAD)


def _describe_input(feed: TileInput) -> str:
    names = list(dict.fromkeys(load.buffer.name for load in feed.use.loads))
    arrays = names[0] if len(names) == 1 else f"the factor made of {', '.join(names)}"
    if not feed.packed:
        return f"{arrays} is read in place"
    if feed.frozen:
        return f"{arrays} is packed once, since it is frozen"
    return f"{arrays} is packed once" if feed.once else f"{arrays} is packed in blocks that fit the caches"
