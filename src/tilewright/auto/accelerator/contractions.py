"""Runs contractions on an accelerator's matrix units, with copies along its links."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright.analysis.matching import FlatNest
from tilewright.auto.accelerator.measures import Allowance, accelerator_of
from tilewright.auto.accelerator.product_tiles import RESULT_STRIPS, ProductTile, best_tile
from tilewright.auto.accelerator.routes import route
from tilewright.auto.accelerator.tiles import bind_to_cores, share_among_cores
from tilewright.auto.context import Declined, Planner
from tilewright.auto.contraction.driver import find_mappings, open_blocks, tensorize, through_branch
from tilewright.auto.contraction.hooks import Staging, Tensorizer, TiledNest, TilePlan
from tilewright.auto.contraction.mappings import Group, LoopMapping, MappedOperand, family_of
from tilewright.auto.contraction.normalization import normalize
from tilewright.auto.contraction.steps import run_on, split_group
from tilewright.ir.expr import constant_value
from tilewright.ir.node import find
from tilewright.ir.reductions import keeps_order
from tilewright.ir.stmt import If, written_by
from tilewright.lower.accelerator.boxes import flat_offset, padded_source
from tilewright.targets.intrinsics.families import Family

_MAX_WASTE = 512
"""A product that fills less than this part of the unit is left to the vector unit."""
_MAPPINGS = 3
"""How many of the best mappings the tuner may choose from."""


def normalize_contractions(planner: Planner) -> None:
    """Normalizes products before any nest is placed, since that adds nests which have to be placed too."""
    tensorizer = _MatrixUnits(planner, Allowance(1, 1))
    has_scalar_unit = bool(accelerator_of(planner).scalar)

    def normalizes(block: str, loops: list[str]) -> bool:
        if not any(find_mappings(planner, block, loops, tensorizer, is_normalized=False)):
            return False
        with planner.attempt() as outcome:
            loops = normalize(planner, block, loops, tensorizer)
            if not any(mapping.has_regular_tiles for mapping in find_mappings(planner, block, loops, tensorizer)):
                raise Declined("no matrix unit can take it afterwards.")
            if find(If, planner.program) and not has_scalar_unit:
                raise Declined("choosing between two versions needs a scalar unit.")
        return not outcome.refusal

    for block, loops in open_blocks(planner):
        site = planner.block(block)
        if len(site.path) == len(site.scope):
            # Without a scalar unit, a branch has to be converted even if only the vector unit can run the product.
            through_branch(planner, block, loops, tensorizer, lambda *own: normalizes(*own) or not has_scalar_unit)


def matrix_mappings(planner: Planner, block: str, loops: Sequence[str]) -> list[LoopMapping]:
    """Lists the ways in which a matrix unit could run some loops of a block."""
    return list(find_mappings(planner, block, loops, _MatrixUnits(planner, Allowance(1, 1))))


def map_product(planner: Planner, block: str, loops: Sequence[str], allowance: Allowance) -> bool:
    """Runs a block's innermost loops on a matrix unit. Returns whether one can take them."""
    return tensorize(planner, block, loops, [_MatrixUnits(planner, allowance)])


class _MatrixUnits(Tensorizer):
    """The instructions of an accelerator's matrix units."""

    where = "on a matrix unit"
    is_normalized = True

    def __init__(self, planner: Planner, allowance: Allowance) -> None:
        super().__init__(planner)
        self.allowance = allowance

    def families(self, nest: FlatNest) -> Sequence[Family]:
        if keeps_order(nest.stores[0], self.planner.program.strict):
            return []
        return [family_of(intrinsic) for intrinsic in self.planner.target.intrinsics]

    def accepts(self, mapping: LoopMapping) -> bool:
        extents = {name: self.planner.extent(*group) for name, group in mapping.groups.items()}
        if not mapping.is_plain or mapping.overlapping or min(extents.values()) < 2:
            return False
        filled = math.prod(min(extent / mapping.members[0].extents[name], 1) for name, extent in extents.items())
        return filled * _MAX_WASTE >= 1 and all(self._can_copy(mapping, use) for use in mapping.uses)

    def _can_copy(self, mapping: LoopMapping, use: MappedOperand) -> bool:
        """Says whether links can move an operand. Fused loops need img2col, or a target that is consecutive."""
        fused = [group for name, group in mapping.groups.items() if name in use.axes and len(group) > 1]
        source = padded_source(use.value)
        if not fused or not source:
            return not fused
        if use.written:
            return all(self._is_consecutive(use, group) for group in fused)
        links = accelerator_of(self.planner).route(source.buffer.memory, use.operand.memory)
        return bool(links and links[-1].copy(frozenset(["windows"])))

    def _is_consecutive(self, use: MappedOperand, group: Group) -> bool:
        steps = [flat_offset(use.loads[0], ()).coefficient(axis.name) or 0 for axis in group]
        return all(step == steps[-1] * self.planner.extent(*group[n + 1 :]) for n, step in enumerate(steps))

    def plans(self, block: str, mappings: Sequence[LoopMapping]) -> Sequence[TilePlan]:
        planner, init = self.planner, self.planner.block(block).node.init
        # A matrix unit starts from a constant. The vector unit adds its sums to anything else.
        is_summed = not init or constant_value(init.value) is None
        tiles = ((mapping, best_tile(planner, mapping, self.allowance, is_summed)) for mapping in mappings)
        found = sorted((pair for pair in tiles if pair[1].cycles < math.inf), key=lambda pair: pair[1].cycles)
        if found:
            mapping, tile = found.pop(planner.pick(block, "mapping", 0, range(len(found[:_MAPPINGS])), structural=True))
            sizes = {name: planner.pick(block, f"tile {name}", n, tile.options[name]) for name, n in tile.sizes.items()}
            found.insert(0, (mapping, replace(tile, sizes=sizes)))
        return [_AcceleratorPlan(planner, mapping, tile, self.allowance, is_summed) for mapping, tile in found]


class _AcceleratorPlan(TilePlan):
    """A tile whose operands are in the matrix unit's memories."""

    def __init__(
        self, planner: Planner, mapping: LoopMapping, tile: ProductTile, allowance: Allowance, is_summed: bool
    ) -> None:
        super().__init__(planner, mapping, mapping.label(mapping.members[0]), tile.cycles)
        self.sizes = tile.sizes
        self.member = mapping.members[0]
        self.allowance = allowance
        self.is_summed = is_summed
        self.core_loop: str | None = None
        self.sum_block: str | None = None
        """The block that adds the matrix unit's sums to the results, if there is one."""

    def split(self, nest: TiledNest) -> None:
        mapping = self.mapping
        nest.tasks += [axis.name for axis in mapping.batch]
        nest.steps = [axis.name for axis in mapping.passes]
        for name, group in mapping.groups.items():
            count, nest.points[name] = split_group(self.planner, nest.block, group, self.sizes[name])
            (nest.tasks if name in mapping.target.axes else nest.steps).append(count)

    def before_staging(self, nest: TiledNest) -> None:
        s = self.planner.schedule
        self.core_loop, self.allowance = share_among_cores(self.planner, nest.tasks, self.allowance)
        nest.tasks = s.loops(nest.block)[nest.depth : -len(nest.steps) - len(nest.points)]
        if self.is_summed:
            nest.steps[:1] = s.split(nest.steps[0], self.planner.length(nest.steps[0]))
            self.sum_block = nest.block
            nest.block = s.rfactor(nest.steps[0], nest.block)

    def staging(self, nest: TiledNest, operand: MappedOperand) -> Staging:
        at = nest.innermost() if operand.written else nest.steps[-1]
        return Staging(at, [nest.points[str(name)] for name in operand.axes], operand.operand.memory)

    def compute(self, nest: TiledNest) -> None:
        s = self.planner.schedule
        repeats, own = zip(*(s.split(loop, self.member.extents[n]) for n, loop in nest.points.items()), strict=True)
        s.reorder(*repeats, *own)
        run_on(self.planner, own[0], self.mapping.family.sample)

    def schedule_copies(self, nest: TiledNest) -> None:
        planner, s, inputs = self.planner, self.planner.schedule, self.mapping.inputs
        calls = math.prod(self.sizes[name] / extent for name, extent in self.member.extents.items())
        for use in inputs:
            route(planner, nest.copies[use], len(use.axes), self.allowance, calls * self.member.cycles / len(inputs))
        if self.sum_block:
            (sums,) = written_by(planner.block(nest.store).node)
            s.set_scope(sums, accelerator_of(planner).vector.memory)
        self._send_results(nest.store)
        if self.sum_block:
            rank = len(s.loops(self.sum_block)) - nest.depth - len(nest.tasks)
            route(planner, self.sum_block, rank, self.allowance)

    def _send_results(self, block: str) -> None:
        """Copies a tile of results out, in strips if they pass through another memory."""
        planner, target, axes = self.planner, accelerator_of(self.planner), self.mapping.target.axes
        store = planner.block(block).node.store
        source = store and padded_source(store.value)
        assert store and source
        if len(target.route(source.buffer.memory, store.buffer.memory)) > 1:
            rows, *others = planner.schedule.loops(block)[-len(axes) :]
            room = target.memory(target.vector.memory).capacity * self.allowance.share / 2
            fitting = room // (planner.length(*others) * source.dtype.itemsize)
            unit = self.member.extents[str(axes[0])]
            strip = max(int(min(fitting, planner.length(rows) // RESULT_STRIPS)) // unit, 1) * unit
            if strip < planner.length(rows):
                planner.schedule.split(rows, strip)
        route(planner, block, len(axes), replace(self.allowance, share=0))

    def parallelize(self, nest: TiledNest) -> None:
        bind_to_cores(self.planner, self.core_loop)

    def describe(self) -> tuple[str, str]:
        intrinsic = self.mapping.family.sample
        unit = accelerator_of(self.planner).matrix_unit(intrinsic)
        sides = " x ".join(map(str, self.sizes.values()))
        return f"{intrinsic.name} of the {unit and unit.name} unit", f"Its tiles have the size {sides}."
