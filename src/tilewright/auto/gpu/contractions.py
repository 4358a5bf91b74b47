"""Runs contractions on a GPU, in blocks of threads that stream operands through shared memory into registers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from tilewright.analysis.matching import FlatNest
from tilewright.auto.context import Declined, Planner
from tilewright.auto.contraction.derived import outer_families
from tilewright.auto.contraction.driver import find_mappings, open_blocks, tensorize
from tilewright.auto.contraction.hooks import Staging, Tensorizer, TiledNest, TilePlan
from tilewright.auto.contraction.mappings import Group, LoopMapping, MappedOperand, family_of
from tilewright.auto.contraction.steps import fuse_loops, run_on, split_group, stage_input
from tilewright.auto.fusion.epilogues import next_consumer
from tilewright.auto.gpu.block_tiles import BlockTile, Part, Problem, best_tile, chosen_tile
from tilewright.auto.gpu.measures import gpu_of, max_length, run_length, scatter
from tilewright.auto.gpu.movement import cooperate, lay_out, swizzle
from tilewright.ir.buffer import REGISTER, SHARED, coordinate
from tilewright.ir.expr import Load
from tilewright.ir.index import Index
from tilewright.ir.node import find
from tilewright.ir.reductions import LONG_TILE_SUM, keeps_order, reduction_of
from tilewright.ir.sites import Site
from tilewright.ir.stmt import Block
from tilewright.ir.substitute import stored_at, with_leading_axes
from tilewright.targets.gpu import THREAD_LEVEL
from tilewright.targets.intrinsics.families import Family
from tilewright.targets.intrinsics.tensor_cores import ACCUMULATOR, SIDE, fragment, ldmatrix, products

_MIN_SIDE = 8
"""A thinner product is bound by memory, so plain loops do as well."""
_FEW_RESULTS = 128 * 128
"""A long sum with no more would keep few blocks busy. Plain loops share it among all threads, and keep it accurate."""
_GROUPED_ROWS = 8
"""Blocks that start together cover this many rows of tiles, so that they share operands in the last cache."""

_TEAM_PRODUCTS = 5
"""A product that shares its block with others may stage operands in this part of the shared memory."""

ThreadLoops = list[tuple[str, str]]
"""Loops, each with the axis of threads that it is to be bound to. The outermost comes first."""


def map_products(planner: Planner, within: str | None = None) -> None:
    """Runs each product on Tensor Cores, or else on a register tile in each thread.

    Given a loop whose iterations will be blocks, it takes the products `within` that and leaves them to `TEAM`.
    """
    tensorizers = [_GpuTiles(planner, has_cores, has_team=bool(within)) for has_cores in (True, False)]
    for block, loops in open_blocks(planner, within):
        tensorize(planner, block, loops, tensorizers)


def gpu_cycles(planner: Planner, site: Site[Block]) -> float:
    """Estimates the time of a block roughly, by how well its operands can be fetched."""
    loops = [loop.name for loop in site.loops]
    for has_cores in True, False:
        found = find_mappings(planner, site.node.name, loops, _GpuTiles(planner, has_cores))
        if mapping := min(found, key=lambda mapping: _rank(planner, mapping), default=None):
            last = [group[-1].name for group in _dimensions(mapping).values()]
            runs = [
                max(run_length(site, use.loads, name) for name in last if name in use.value.variables)
                for use in mapping.uses
            ]
            return best_tile(_problem(planner, mapping)).cycles * (1 + runs.count(1) / 2)
    moved = min(scatter(planner, loops[0], [name]) for name in loops)
    return moved / planner.target.levels[-1].bytes_per_cycle / planner.target.workers


class _GpuTiles(Tensorizer):
    """Tensor Cores, or tiles of results in the registers of each thread."""

    def __init__(self, planner: Planner, has_cores: bool, has_team: bool = False) -> None:
        super().__init__(planner)
        self.has_team = has_team
        self.has_cores = has_cores
        self.where = "on Tensor Cores" if has_cores else "in register tiles"
        self.knob = "tensor cores" if has_cores else "register tiles"

    def families(self, nest: FlatNest) -> Sequence[Family]:
        reduction = reduction_of(nest.stores[0])
        if not reduction or keeps_order(nest.stores[0], self.planner.program.strict):
            return []
        if self.has_cores:
            types = {load.dtype for load in find(Load, reduction.term)}
            return [family_of(intrinsic) for intrinsic in products(self.planner.target, types)]
        return list(outer_families(nest)) if reduction.term.dtype.itemsize >= 4 else []

    def accepts(self, mapping: LoopMapping) -> bool:
        planner = self.planner
        dimensions = _dimensions(mapping)
        is_long = mapping.is_free_sum and planner.extent(*mapping.reducing) > LONG_TILE_SUM
        if is_long and planner.extent(*mapping.batch, *mapping.rows, *mapping.columns) <= _FEW_RESULTS:
            return False
        if any(len(group) > 1 and any(axis.extent.terms for axis in group) for group in dimensions.values()):
            return False
        is_thick = all(_length(planner, group) >= _MIN_SIDE for group in dimensions.values())
        steps = {axis.name for axis in dimensions["k"]}
        return mapping.is_plain and is_thick and all(use.value.variables & steps for use in mapping.inputs)

    def plans(self, block: str, mappings: Sequence[LoopMapping]) -> Sequence[TilePlan]:
        planner = self.planner
        plans: list[TilePlan] = []
        for mapping in sorted(mappings, key=lambda mapping: _rank(planner, mapping)):
            problem = _problem(planner, mapping)
            if self.has_team:
                part = replace(problem.gpu, multiprocessors=1, shared_bytes=problem.gpu.shared_bytes // _TEAM_PRODUCTS)
                problem = replace(problem, gpu=part, has_team=True)
            tile = best_tile(problem) if plans else chosen_tile(planner, block, problem)
            plans.append(_GpuPlan(planner, mapping, tile))
        return plans


def _dimensions(mapping: LoopMapping) -> dict[str, Group]:
    """Returns the loops that are fused into the rows, the columns and the depth of a tile."""
    if "k" in mapping.groups:
        steps = mapping.groups["k"]
    else:
        steps = mapping.reducing[-1:] if any(axis.extent.terms for axis in mapping.reducing) else mapping.reducing
    return {"i": mapping.rows, "j": mapping.columns, "k": steps}


def _length(planner: Planner, group: Group) -> int:
    return max_length(planner, *(axis.name for axis in group))


def _problem(planner: Planner, mapping: LoopMapping) -> Problem:
    rows, columns, depth = (_length(planner, g) for g in _dimensions(mapping).values())
    return Problem(
        rows,
        columns,
        depth,
        batch=_length(planner, mapping.batch),
        operand_bytes=mapping.inputs[0].access.dtype.itemsize,
        result_bytes=mapping.target.access.dtype.itemsize,
        has_cores="k" in mapping.groups,
        gpu=gpu_of(planner),
    )


def _rank(planner: Planner, mapping: LoopMapping) -> tuple[float, int]:
    """Returns a mapping's estimated time, and the distance between the results of neighbouring columns."""
    passes = _length(planner, tuple(axis for axis in mapping.reducing if axis not in _dimensions(mapping)["k"]))
    step = planner.stride(mapping.target.loads[0], mapping.columns[-1].name)
    return best_tile(_problem(planner, mapping)).cycles * passes * (1 if step == 1 else 1.2), step


@dataclass(frozen=True)
class _TileSide:
    """The rows or the columns of a tile, and the input that runs along them."""

    name: str
    """The instruction's loop."""
    use: MappedOperand
    is_consecutive: bool
    """Whether the input is consecutive along the side in shared memory, rather than along the depth."""
    parts: list[Part]

    def axes(self, own: Sequence[str], depth: str) -> list[str]:
        """Orders the axes of a copy of the input."""
        return [depth, *own] if self.is_consecutive else [*own, depth]


class _GpuPlan(TilePlan):
    """A tile of results for each block of threads."""

    def __init__(self, planner: Planner, mapping: LoopMapping, tile: BlockTile) -> None:
        super().__init__(planner, mapping, mapping.label(), _rank(planner, mapping)[0])
        self.tile = tile
        self.has_cores = tile.problem.has_cores
        self.dimensions = _dimensions(mapping)
        self.sides = self._side("i"), self._side("j")
        self.thread_loops: ThreadLoops = []
        """The loops over threads of the product itself."""

    def _side(self, name: str) -> _TileSide:
        use = next(use for use in self.mapping.inputs if name in use.axes)
        along, deep = (self._stride(use, self.dimensions[own][-1].name) for own in (name, "k"))
        can_transpose = not self.has_cores or self.tile.problem.operand_bytes == 2  # as ldmatrix can
        is_consecutive = along < deep and can_transpose
        return _TileSide(name, use, is_consecutive, self.tile.parts(name == "i", is_consecutive))

    def _stride(self, use: MappedOperand, loop: str) -> float:
        return max(self.planner.stride(load, loop) for load in use.loads) or math.inf

    def split(self, nest: TiledNest) -> None:
        planner, mapping, tile = self.planner, self.mapping, self.tile
        counts = {}
        for (name, group), size in zip(self.dimensions.items(), (tile.rows, tile.columns, tile.depth), strict=True):
            counts[name], nest.points[name] = split_group(planner, nest.block, group, size)
        batch = [axis.name for axis in mapping.batch]
        nest.outer += [name for name in batch if name in mapping.overlapping]
        nest.tasks += [*(name for name in batch if name not in mapping.overlapping), counts["i"], counts["j"]]
        nest.steps = [*(axis.name for axis in mapping.reducing if axis not in self.dimensions["k"]), counts["k"]]
        if max_length(planner, counts["j"]) > _GROUPED_ROWS and max_length(planner, counts["i"]) % _GROUPED_ROWS == 0:
            nest.tasks[-2], within = planner.schedule.split(counts["i"], _GROUPED_ROWS)
            nest.tasks.append(within)

    def staging(self, nest: TiledNest, operand: MappedOperand) -> Staging:
        if operand.written:
            return Staging(nest.tasks[-1], [nest.points["i"], nest.points["j"]], REGISTER)
        side = next(side for side in self.sides if side.use == operand)
        return Staging(nest.steps[-1], side.axes([nest.points[side.name]], nest.points["k"]), SHARED)

    def fuse_epilogue(self, nest: TiledNest) -> None:
        """Has elementwise consumers take each result from its register."""
        planner, s = self.planner, self.planner.schedule
        last = nest.store
        while consumer := next_consumer(planner, last, nest.depth):
            if not planner.agrees(consumer, "fused", True, structural=True):
                return
            if not planner.succeeds(s.reverse_compute_at, consumer, s.loops(nest.store)[-1]):
                return
            if planner.succeeds(s.compute_inline, last) and last == nest.store:
                nest.store = consumer
            last = consumer
            planner.finish(consumer)
            planner.note(f"{consumer} is computed from the registers that hold each result.")

    def compute(self, nest: TiledNest) -> None:
        for side in self.sides:
            if self.has_cores or not side.is_consecutive:
                swizzle(self.planner, nest.copies[side.use])
        if self.tile.stages > 1:
            self.planner.schedule.pipeline(nest.steps[-1], self.tile.stages)
        self._lay_out_results(nest.copies[self.mapping.target])
        self.thread_loops = self._compute_on_cores(nest) if self.has_cores else self._compute_on_threads(nest)

    def _lay_out_results(self, buffer: str) -> None:
        """Gives each axis of threads a stored axis, so that each thread holds just its own results."""
        rows, columns = (_digits(coordinate(axis), side.parts) for axis, side in enumerate(self.sides))
        if self.has_cores:
            in_fragment = stored_at(ACCUMULATOR, [coordinate(0) % SIDE, coordinate(1) % SIDE])
            lay_out(self.planner, buffer, [*rows[:2], *columns[:2], *in_fragment], lanes=4)
        else:
            lay_out(self.planner, buffer, [*rows, *columns])

    def _compute_on_cores(self, nest: TiledNest) -> ThreadLoops:
        planner, s = self.planner, self.planner.schedule
        splits = (s.split(nest.points[side.name], side.parts[1][0], SIDE) for side in self.sides)
        warps, tiles, points = zip(*splits, strict=True)
        turns, step = s.split(nest.points["k"], self.tile.step)
        s.reorder(*warps, turns, *tiles, *points, step)
        for side, word, *axes in zip(self.sides, ("left", "right"), tiles, points, strict=True):
            dtype = side.use.access.dtype
            copy = stage_input(planner, nest.block, self.mapping, side.use, turns, [*axes, step], REGISTER)
            lay_out(planner, copy, with_leading_axes(1, fragment(word, dtype), 2).indices, lanes=1)
            count, row, _ = s.loops(copy)[-3:]
            run_on(planner, row, ldmatrix(word, dtype, side.is_consecutive).name)
            s.unroll(count)
        run_on(planner, points[0], self.mapping.family.sample.name)
        for name in *reversed(tiles), turns:
            s.unroll(name)
        return [(name, side.parts[0][1]) for name, side in zip(warps, self.sides, strict=True)]

    def _compute_on_threads(self, nest: TiledNest) -> ThreadLoops:
        s = self.planner.schedule
        threads, (rows, columns) = self._split_sides([nest.points[side.name] for side in self.sides])
        turns, step = s.split(nest.points["k"], self.tile.step)
        s.reorder(*(name for name, _ in threads), turns, step, *rows, *columns)
        for side, own in zip(self.sides, (rows, columns), strict=True):
            copy = stage_input(self.planner, nest.block, self.mapping, side.use, turns, side.axes(own, step), REGISTER)
            self._unroll_into_vector(s.loops(copy)[-3:])
        for name in reversed([step, *rows, *columns]):
            s.unroll(name)
        return threads

    def _split_sides(self, loops: Sequence[str]) -> tuple[ThreadLoops, list[list[str]]]:
        """Splits rows and columns into their parts. Returns those for threads, and each side's others."""
        threads: ThreadLoops = []
        others = []
        for loop, side in zip(loops, self.sides, strict=True):
            names = self.planner.schedule.split(loop, *(size for size, _ in side.parts[1:]))
            axes = [(name, axis) for name, (_, axis) in zip(names, side.parts, strict=True)]
            threads += [(name, axis) for name, axis in axes if axis]
            others.append([name for name, axis in axes if not axis])
        return sorted(threads, key=lambda pair: -THREAD_LEVEL.index(pair[1])), others

    def _unroll_into_vector(self, loops: Sequence[str]) -> None:
        self.planner.schedule.vectorize(loops[-1])
        for name in reversed(loops[:-1]):
            self.planner.schedule.unroll(name)

    def schedule_copies(self, nest: TiledNest) -> None:
        s = self.planner.schedule
        leaving = self._store_through_shared(nest)
        for block in nest.copies[self.mapping.target], nest.store:  # Each thread moves the results that it holds.
            threads, (rows, columns) = self._split_sides(s.loops(block)[-2:])
            s.reorder(*(name for name, _ in threads), *rows, *columns)
            self._unroll_into_vector([*rows, *columns])
            self._bind(threads)
        for block in *(nest.copies[side.use] for side in self.sides), *leaving:
            cooperate(self.planner, block, 2, self.tile.threads)

    def _store_through_shared(self, nest: TiledNest) -> list[str]:
        """Has narrow results leave in whole rows, and so in whole sectors. Returns the copy that does so, if any."""
        planner, s, tile, site = self.planner, self.planner.schedule, self.tile, self.planner.block(nest.store)
        assert site.node.store
        buffer, size = site.node.store.buffer, site.node.store.buffer.dtype.itemsize
        has_room = tile.shared_bytes + tile.rows * tile.columns * size <= tile.problem.gpu.shared_bytes
        is_alone = len(site.siblings) == 1 and not tile.problem.has_team
        if has_room and is_alone and planner.agrees(nest.store, "through shared memory", size < 4):
            known = s.blocks()
            with planner.attempt():
                copy = s.reindex(nest.store, buffer.name, nest.tasks[-1], s.loops(nest.store)[-2:], SHARED)
                swizzle(planner, copy)
                if len(added := [name for name in s.blocks() if name not in known]) > 1:
                    raise Declined("the old values would have to be fetched as well")
                return added
        return []

    def parallelize(self, nest: TiledNest) -> None:
        self._bind(self.thread_loops)
        if not self.tile.problem.has_team:
            self.planner.schedule.bind(fuse_loops(self.planner, nest.tasks), "blockIdx.x")

    def _bind(self, loops: ThreadLoops) -> None:
        for axis, group in groupby(reversed(loops), lambda pair: pair[1]):
            names = [name for name, _ in group][::-1]
            if max_length(self.planner, *names) > 1:
                self.planner.schedule.bind(fuse_loops(self.planner, names), axis)

    def describe(self) -> tuple[str, str]:
        tile = self.tile
        return self.mapping.family.sample.name if self.has_cores else "register tiles", (
            f"A block of {math.prod(tile.threads.values())} threads has {tile.rows} x {tile.columns} results, and "
            f"fetches {tile.depth} terms at a time into {tile.stages} stages of shared memory."
        )


def _digits(value: Index, parts: Sequence[Part]) -> list[Index]:
    """Splits a coordinate into one digit for each part."""
    return [value // math.prod(size for size, _ in parts[n + 1 :]) % size for n, (size, _) in enumerate(parts)]
