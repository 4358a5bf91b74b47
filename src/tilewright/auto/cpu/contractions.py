"""Runs contractions on a CPU, in register tiles on packed operands, in tasks that fit the caches."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from tilewright.analysis.matching import FlatNest
from tilewright.auto.context import Declined, Planner
from tilewright.auto.contraction.declared import DeclaredTensorizer
from tilewright.auto.contraction.derived import derived_families
from tilewright.auto.contraction.direct import DirectPlan, direct_cycles
from tilewright.auto.contraction.driver import find_mappings, open_blocks, tensorize
from tilewright.auto.contraction.hooks import Tensorizer, TilePlan
from tilewright.auto.contraction.mappings import LoopMapping, MappedOperand, fits, fitted
from tilewright.auto.contraction.meanings import mapped_part
from tilewright.auto.contraction.steps import (
    loop_around,
)
from tilewright.auto.cpu.movement import schedule_copy
from tilewright.auto.cpu.register_tiles import is_reused, scatter_conflicts
from tilewright.auto.cpu.tile_plans import plan_for
from tilewright.auto.cpu.tiling import best_tilings
from tilewright.ir.bounds import fits_type
from tilewright.ir.dtypes import is_integer
from tilewright.ir.expr import Load, Select, guarded_load
from tilewright.ir.index import of_atom
from tilewright.ir.node import find
from tilewright.ir.reductions import reduction_of
from tilewright.ir.sites import Site
from tilewright.ir.stmt import Block, read_by
from tilewright.schedule.caching import padded_reads
from tilewright.targets.intrinsics.catalog import reduction_families
from tilewright.targets.intrinsics.families import Family

_MIN_STEPS = 4
"""A shorter reduction does not repay a tile that is derived from it."""
_LONG_REDUCTION = 16
"""A copy with a border is made consecutive along a reducing loop that has this many steps."""
_MAX_GROWTH = 8
"""A border may make a large input so many times larger. Otherwise packing adds the zeros, as for a band matrix."""

SizeFilter = Callable[[Collection[int]], bool]
"""Says, from the extents of its loops, whether a size of register tile may be used."""


def tensorize_blocks(planner: Planner) -> None:
    """Runs each block that can have its loops to itself on the user's instructions, or else on register tiles."""
    for block, loops in open_blocks(planner):
        is_outermost = loops == planner.schedule.loops(block)
        tensorize(planner, block, loops, cpu_tensorizers(planner, planner.target.threads if is_outermost else 1))


def cpu_tensorizers(planner: Planner, threads: int, admits: SizeFilter | None = None) -> list[Tensorizer]:
    """Lists the kinds of instruction to try on a nest that may use some threads."""
    built_in = RegisterTiles(planner, threads, admits)
    kinds = {mapped_part(intrinsic).has_epilogue for intrinsic in planner.target.intrinsics}
    return [*(_DeclaredIntrinsics(planner, threads, kind) for kind in sorted(kinds, reverse=True)), built_in]


def tensorized_cycles(planner: Planner, site: Site[Block]) -> float | None:
    """Estimates the time of a block with all its loops to itself, if a built-in instruction suits it."""
    block = site.node.name
    tensorizer = RegisterTiles(planner, planner.target.threads)
    found = list(find_mappings(planner, block, [loop.name for loop in site.loops], tensorizer))
    return next((plan.cycles for plan in tensorizer.plans(block, found)), None)


class RegisterTiles(Tensorizer):
    """The built-in instructions, and the tiles that are derived from a reduction's own statement."""

    where = "in register tiles"
    knob: str | None = "tensorize"
    strip_sizes = (48, 96, 192)
    keeps_sparse_branches = True

    def __init__(self, planner: Planner, threads: int, admits: SizeFilter | None = None) -> None:
        super().__init__(planner)
        self.threads = threads
        self.admits = admits

    def families(self, nest: FlatNest) -> Sequence[Family]:
        planner = self.planner
        store = nest.stores[0]
        reduction = reduction_of(store)
        assert reduction
        types = {load.dtype for load in find(Load, reduction.term)}
        built_in = reduction_families(planner.target, reduction.combiner, reduction.term.dtype, types)
        steps = planner.extent(*(axis for axis in nest.axes if axis.name not in store.target.variables))
        found = [*built_in, *derived_families(planner, nest)] if steps >= _MIN_STEPS else built_in
        if admits := self.admits:
            return [Family(each.sample, [m for m in each.members if admits(m.extents.values())]) for each in found]
        return found

    def accepts(self, mapping: LoopMapping) -> bool:
        """Accepts a mapping that uses each vector that it loads more than once, and divides by no symbolic size."""
        if any(axis.extent.terms for group in mapping.groups.values() for axis in group[1:]):
            return False
        columns = {axis.name for axis in mapping.columns if axis.extent.constant != 1}
        wide = [use for use in mapping.inputs if use.value.variables & columns]
        if not mapping.is_plain or not wide or any(_is_gathered(mapping, use, columns) for use in wide):
            return False
        return all(is_reused(self.planner, mapping, use) for use in wide)

    def schedule_transposes(self, copies: Sequence[str]) -> None:
        for name in copies:
            schedule_copy(self.planner, name)

    def add_borders(self, block: str, loops: Sequence[str]) -> list[str]:
        planner, node = self.planner, self.planner.block(block).node
        assert node.store
        borders = []
        room = planner.target.caches[0]
        for choice, load, _, _ in padded_reads(node.store):
            if self._reads_in_place(block, loops, choice):
                continue
            at = loop_around(planner, block, len(loops))
            last = _reducing_axis(planner, node, load)
            options = self._for_dot_products(block, loops, load, last) if is_integer(load.dtype) else {}
            with planner.attempt():
                border = planner.schedule.cache_padded(block, load.buffer.name, at=at, last=last, **options)
                if planner.bytes(planner.program.buffers[border]) > _MAX_GROWTH * planner.bytes(load.buffer) > room:
                    raise Declined("the border would be most of the copy")
                borders.append(border)
        return borders

    def _for_dot_products(self, block: str, loops: Sequence[str], load: Load, last: int) -> dict[str, Any]:
        """Returns the type and the spare room with which an instruction can read a copy with a border in place."""
        planner = self.planner
        uses = (
            (use.access.dtype, mapping.members[0].extents[str(use.axes[-1])])
            for mapping in find_mappings(planner, block, loops, self)
            for use in mapping.inputs
            if use.operand.contiguous == 1 < len(use.axes) and read_by(use.value) == {load.buffer.name}
        )
        dtype, terms = min(uses, key=lambda use: use[0].itemsize, default=(load.dtype, 1))
        steps = (it for it in planner.block(block).node.iterators if it.kind == "reduce")
        lengths = [it.extent.constant for it in steps if load.indices[last].coefficient(it.name) == 1]
        spare = max((-length % terms for length in lengths if length and length > 1), default=0)
        return {"spare": spare, "dtype": dtype.name if fits_type(load, dtype) else None}

    def _reads_in_place(self, block: str, loops: Sequence[str], choice: Select) -> bool:
        """Says whether tiles should test for an input's border, since they use its vectors too seldom for a copy.

        That is so where each vector serves only its own window, as in a depthwise convolution or a pooling.
        """
        planner = self.planner
        if choice.variables & planner.program.hints.keys() or guarded_load(choice) is None:
            return False
        source = read_by(choice)
        return any(
            isinstance(use.value, Select)
            and read_by(use.value) == source
            and len(use.axes) > 1
            and planner.extent(*mapping.columns) >= planner.target.lanes(choice.dtype)
            and fits(planner, use, mapping, member)
            for mapping in find_mappings(planner, block, loops, self)
            for use in mapping.inputs
            for member in mapping.members[:1]
        )

    def plans(self, block: str, mappings: Sequence[LoopMapping]) -> Sequence[TilePlan | DirectPlan]:
        return [plan_for(self.planner, tiling) for tiling in best_tilings(self.planner, block, mappings, self.threads)]


class _DeclaredIntrinsics(DeclaredTensorizer, RegisterTiles):
    """The user's instructions. One that reuses its inputs runs in tiles, and any other on its operands in place."""

    knob = None

    def __init__(self, planner: Planner, threads: int, with_epilogue: bool) -> None:
        super().__init__(planner, threads)
        self.with_epilogue = with_epilogue

    def accepts(self, mapping: LoopMapping) -> bool:
        return mapping.has_epilogue == self.with_epilogue

    def plans(self, block: str, mappings: Sequence[LoopMapping]) -> Sequence[TilePlan | DirectPlan]:
        planner = self.planner
        mappings = [fitted(planner, mapping) for mapping in mappings]
        plain = [mapping for mapping in mappings if mapping.is_plain]
        # A scalar in a term keeps padding from making that term zero. In a packed factor it does not.
        plain = [mapping for mapping in plain if not mapping.passes_scalars] or plain
        if self.with_epilogue:
            return super().plans(block, plain)
        reusing = [mapping for mapping in plain if any(is_reused(planner, mapping, use) for use in mapping.inputs)]
        others = (DirectPlan(m, direct_cycles(planner, m)) for m in mappings if m not in reusing or m.passes_scalars)
        direct = [plan for plan in others if math.isfinite(plan.cycles)]
        plans = [*super().plans(block, reusing if direct else plain), *direct]
        return sorted(plans, key=lambda plan: plan.cycles)


def _is_gathered(mapping: LoopMapping, use: MappedOperand, columns: set[str]) -> bool:
    """Says whether each instance would need its own copy of an element, since the index is clamped or wraps."""
    moving = {axis.name for axis in (*mapping.inside, *mapping.reducing) if axis.extent.constant != 1}
    atoms = (atom for load in use.loads for value in load.indices for atom in value.compounds)
    return moving <= use.value.variables and any(of_atom(atom).variables & columns for atom in atoms)


def _reducing_axis(planner: Planner, block: Block, load: Load) -> int:
    """Returns the last axis of a load that a long reducing loop has to itself, or else just its last axis.

    With the former, vectors run along a loop that the load lacks, so its results must be cheap to scatter.
    """
    assert block.store
    result = block.store.target
    if any(scatter_conflicts(planner, result, name) for name in result.variables - load.variables):
        return -1
    moving = [it.name for it in block.iterators if it.extent.constant != 1]
    steps = [it.name for it in block.iterators if it.kind == "reduce" and planner.number(it.extent) >= _LONG_REDUCTION]
    for axis, value in reversed(list(enumerate(load.indices))):
        if any(value.coefficient(name) == 1 and value.part([name]) == value.part(moving) for name in steps):
            return axis
    return -1
