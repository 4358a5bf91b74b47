"""Runs contractions on an accelerator's matrix units, with copies along its links."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright.analysis.matching import FlatNest
from tilewright.auto.accelerator.measures import Allowance, accelerator_of, is_consecutive, reaches_main_memory
from tilewright.auto.accelerator.product_cycles import Epilogue, TileEstimate, result_strips
from tilewright.auto.accelerator.product_inputs import (
    Reuse,
    can_stay,
    flat_staging,
    is_gathered_by_rows,
    is_packed_input,
    sliding_passes,
)
from tilewright.auto.accelerator.product_tiles import ProductTile, ranked_tiles
from tilewright.auto.accelerator.routes import route, route_new, stage_fused_rows, stage_packed
from tilewright.auto.accelerator.tiles import bind_to_cores, share_among_cores
from tilewright.auto.context import Declined, Planner
from tilewright.auto.contraction.driver import find_mappings, open_blocks, tensorize, through_branch
from tilewright.auto.contraction.factoring import factor_sum
from tilewright.auto.contraction.hooks import Staging, Tensorizer, TiledNest, TilePlan
from tilewright.auto.contraction.mappings import LoopMapping, MappedOperand, family_of, mappings, workload
from tilewright.auto.contraction.meanings import mapped_part
from tilewright.auto.contraction.normalization import normalize
from tilewright.auto.contraction.steps import current_value, run_on, split_group
from tilewright.ir.buffer import GLOBAL
from tilewright.ir.expr import Load, constant_value
from tilewright.ir.index import Expr
from tilewright.ir.intrinsic import Intrinsic
from tilewright.ir.nests import axes_of
from tilewright.ir.node import find
from tilewright.ir.reductions import keeps_order, reduction_of
from tilewright.ir.stmt import Axis, If, read_by, written_by
from tilewright.ir.substitute import substitute
from tilewright.lower.accelerator.boxes import padded_source
from tilewright.lower.accelerator.instructions import scalars_of, vector_problem
from tilewright.targets.intrinsics.families import Family, Member

_MAX_WASTE = 512
"""A product that fills less than this part of the unit is left to the vector unit."""
_STEP = 8


def normalize_contractions(planner: Planner) -> None:
    """Normalizes products before any nest is placed, since that adds nests which have to be placed too."""
    tensorizer = MatrixUnits(planner, Allowance(1, 1), with_epilogue=None)
    has_scalar_unit = reaches_main_memory(accelerator_of(planner))

    def normalizes(block: str, loops: list[str]) -> bool:
        is_mapped = any(find_mappings(planner, block, loops, tensorizer, is_normalized=False))
        before = planner.copy()
        with planner.attempt() as outcome:
            if not is_mapped and not (loops := factor_sum(planner, block, loops, tensorizer)):
                raise Declined("no matrix unit can take it.")
            loops = normalize(planner, block, loops, tensorizer)
            if not any(mapping.has_regular_tiles for mapping in find_mappings(planner, block, loops, tensorizer)):
                raise Declined("no matrix unit can take it afterwards.")
            if not has_scalar_unit and len(find(If, planner.program)) > len(find(If, before.program)):
                _leave_versions_to_vectors(planner, before, block)
        return not outcome.refusal

    for block, loops in open_blocks(planner):
        site = planner.block(block)
        if len(site.path) == len(site.scope):
            # Without a scalar unit, a branch has to be converted even if only the vector unit can run the product.
            through_branch(planner, block, loops, tensorizer, lambda *own: normalizes(*own) or not has_scalar_unit)


def _leave_versions_to_vectors(planner: Planner, before: Planner, product: str) -> None:
    """Has the vector unit test the data and run the version for unusual ones, or declines if it cannot."""
    target, scalars = accelerator_of(planner), scalars_of(planner.program)
    added = set(planner.schedule.blocks()).difference(before.schedule.blocks())
    problems = (vector_problem(planner.block(name).node, target.vector, scalars) for name in added)
    if target.language != "pipes" or any(problems):
        raise Declined(f"choosing between two versions of {product} needs a scalar unit.")
    planner.progress = replace(planner.progress, finished=before.progress.finished)


def matrix_mappings(planner: Planner, block: str, loops: Sequence[str]) -> list[LoopMapping]:
    """Lists the ways in which a matrix unit could run some loops of a block."""
    return list(find_mappings(planner, block, loops, MatrixUnits(planner, Allowance(1, 1))))


def map_product(
    planner: Planner, block: str, loops: Sequence[str], allowance: Allowance, tile: ProductTile | None = None
) -> bool:
    """Runs a block's innermost loops on a matrix unit. Returns whether one can take them.

    Their results may be just one `tile`, which was chosen for the loops around them.
    """
    units = MatrixUnits(planner, allowance, tile)
    if tensorize(planner, block, loops, [units]):
        return True
    if obstacle := units.obstacle_in(block, loops):
        planner.note(f"{block} does not run {units.where}: {obstacle}")
    return False


def split_into_strips(
    planner: Planner, loops: Sequence[str], multiple: int, point_bytes: float, allowance: Allowance
) -> None:
    """Splits the rows of a tile of results, so that strips fit the vector unit's memory and their copies overlap."""
    target = accelerator_of(planner)
    rows, *others = loops
    room = allowance.room(target.memory(target.vector.memory))
    fitting = max(room // max(planner.length(*others) * point_bytes, 1), 1)
    wanted = math.ceil(planner.length(rows) / result_strips(target, planner.length(*loops)) / multiple) * multiple
    strip = int(min(wanted, fitting // multiple * multiple or fitting))
    if strip < planner.length(rows):
        planner.schedule.split(rows, strip)


def _family(intrinsic: Intrinsic) -> Family:
    """Returns the unit of an instruction's tiles. That is a short step along a loop whose extent each call gives."""
    (whole,) = family_of(intrinsic).members
    extents = {name: min(n, _STEP) if intrinsic.extent_of(name) else n for name, n in whole.extents.items()}
    share = math.prod(extents.values()) / math.prod(whole.extents.values())
    return Family(intrinsic, [Member(extents, whole.cycles * share, whole.make)])


def _roles(mapping: LoopMapping) -> list[object]:
    """Returns what stays the same about a mapping when the loops of its results are tiled."""
    steps = [group for name, group in mapping.groups.items() if name not in mapping.target.axes]
    return [mapping.family.sample, steps, [use.loads[0].buffer.name for use in mapping.inputs]]


class MatrixUnits(Tensorizer):
    """The instructions of an accelerator's matrix units: those `with_epilogue`, those without, or for None all."""

    where = "on a matrix unit"
    is_normalized = True

    def __init__(
        self,
        planner: Planner,
        allowance: Allowance,
        tile: ProductTile | None = None,
        with_epilogue: bool | None = False,
    ) -> None:
        super().__init__(planner)
        self.with_epilogue = with_epilogue
        self.allowance = allowance
        self.tile = tile

    def families(self, nest: FlatNest) -> Sequence[Family]:
        if keeps_order(nest.stores[0], self.planner.program.strict):
            return []
        intrinsics = self.planner.target.intrinsics
        return [_family(each) for each in intrinsics if self.with_epilogue in (None, mapped_part(each).has_epilogue)]

    def accepts(self, mapping: LoopMapping) -> bool:
        return not self.obstacle(mapping)

    def obstacle(self, mapping: LoopMapping) -> str | None:
        """Returns why a mapping cannot be run or is not worth an estimate, if that is so."""
        target = accelerator_of(self.planner)
        extents = {name: self.planner.extent(*group) for name, group in mapping.groups.items()}
        if not mapping.is_plain or mapping.overlapping:
            return "its operands are not plain tiles."
        filled = math.prod(min(extent / mapping.members[0].extents[name], 1) for name, extent in extents.items())
        if min(extents.values()) < 2 or filled * _MAX_WASTE < 1:
            return f"its {' x '.join(map(str, extents.values()))} multiply-adds would fill too little of the unit."
        for use in mapping.uses:
            ends = (use.operand.memory, GLOBAL) if use.written else (GLOBAL, use.operand.memory)
            if not target.route(*ends):
                return f"no links lead from {' to '.join(map(target.named, ends))}."
            if not self._can_copy(mapping, use):
                return f"no link can gather the rows of its operand {use.operand.name}."
        return None

    def obstacle_in(self, block: str, loops: Sequence[str]) -> str | None:
        """Returns why a block that matches an instruction has no acceptable mapping of some loops, if that is so."""
        site = self.planner.block(block)

        def obstacles(axes: Sequence[Axis]) -> list[str | None]:
            if not (nest := workload([site], axes)):
                return []
            return [self.obstacle(own) for each in self.families(nest) for own in mappings(self.planner, nest, each)]

        if not site.node.store or not reduction_of(site.node.store):
            return None
        if found := obstacles(axes_of(loop for loop in site.loops if loop.name in loops)):
            return found[0] if all(found) else None
        shared = ", ".join(loop.name for loop in site.loops if loop.name not in loops)
        if shared and obstacles(site.axes):
            return (
                f"it needs some of the loops {shared}, which it shares with other blocks or which carry a dependence."
            )
        return None

    def _can_copy(self, mapping: LoopMapping, use: MappedOperand) -> bool:
        """Says whether links can move an operand. Fused loops have to be gathered, or in a target be consecutive."""
        fused = [group for name, group in mapping.groups.items() if name in use.axes and len(group) > 1]
        source = padded_source(use.value)
        if use.written:
            return all(is_consecutive(self.planner, use.loads[0], group) for group in fused)
        if not fused or is_packed_input(self.planner, use) or is_gathered_by_rows(self.planner, mapping, use):
            return True
        if not source:
            return False
        links = accelerator_of(self.planner).route(source.buffer.memory, use.operand.memory)
        return bool(links and links[-1].copy(frozenset(["windows"])))

    def plans(self, block: str, mappings: Sequence[LoopMapping]) -> Sequence[TilePlan]:
        planner, init = self.planner, self.planner.block(block).node.init
        # A matrix unit starts from a constant. The vector unit adds its sums to anything else.
        is_summed = not self.with_epilogue and (not init or constant_value(init.value) is None)
        if self.tile:
            tiles = [replace(self.tile, mapping=own) for own in mappings if _roles(own) == _roles(self.tile.mapping)]
            tiles = [own for own in tiles if not own.stack or own.stack.loop in (a.name for a in own.mapping.batch)]
        else:
            results = mappings[0].target.loads
            epilogue = Epilogue(1, results, results) if is_summed else Epilogue()
            if not (tiles := ranked_tiles(planner, block, mappings, self.allowance, epilogue)):
                raise Declined(self._lack_of_room(mappings[0], epilogue))
        return [_AcceleratorPlan(planner, tile, self.allowance, is_summed) for tile in tiles]

    def _lack_of_room(self, mapping: LoopMapping, epilogue: Epilogue) -> str:
        """Names the memory that is tightest for the tile of one call."""
        estimate = TileEstimate(self.planner, mapping, mapping.members[0].extents, self.allowance)
        estimate.cycles([Reuse.STEP] * len(mapping.inputs), epilogue)
        needs = {accelerator_of(self.planner).memory(name): size for name, size in estimate.room.items()}
        memory = max(needs, key=lambda each: needs[each] / max(self.allowance.room(each), 1))
        share = min(2 * self.allowance.room(memory), memory.capacity)
        left = f", of which {share:.0f} are left for it" if needs[memory] <= memory.capacity > share else ""
        size = f"{needs[memory]:.0f} bytes or more"
        return f"its smallest tile takes {size} of {memory.name}, which has {memory.capacity}{left}."


class _AcceleratorPlan(TilePlan):
    """A tile whose operands are in the matrix unit's memories."""

    def __init__(self, planner: Planner, tile: ProductTile, allowance: Allowance, is_summed: bool) -> None:
        mapping = tile.mapping
        super().__init__(planner, mapping, mapping.label(mapping.members[0]), tile.cycles)
        self.sizes = tile.sizes
        self.reuse = dict(zip(mapping.inputs, tile.reuse, strict=True))
        self.depth = tile.depth
        self.stack = tile.stack
        self.stacked: list[str] = []
        """The loop over the tiles of a stack, if there is one."""
        self.call = family_of(mapping.family.sample).members[0].extents
        self.allowance = allowance
        self.is_summed = is_summed
        self.core_loop: str | None = None
        self.sum_block: str | None = None
        """The block that adds the matrix unit's sums to the results, if there is one."""

    def split(self, nest: TiledNest) -> None:
        mapping = self.mapping
        # The results stay in their accumulators during a reducing loop of one iteration too.
        nest.steps = [name for name in nest.tasks if name not in mapping.target.value.variables]
        nest.tasks = [name for name in nest.tasks if name not in nest.steps] + [axis.name for axis in mapping.batch]
        sliding = sliding_passes(mapping)
        nest.steps += [axis.name for axis in mapping.passes if axis not in sliding]
        for name, group in mapping.groups.items():
            count, nest.points[name] = split_group(self.planner, nest.block, group, self.sizes[name])
            (nest.tasks if name in mapping.target.axes else nest.steps).append(count)
        nest.steps += [axis.name for axis in sliding]
        if stack := self.stack:
            count, *self.stacked = self.planner.schedule.split(stack.loop, stack.size)
            nest.tasks[nest.tasks.index(stack.loop)] = count
            nest.steps += self.stacked  # which orders it just outside the points

    def before_staging(self, nest: TiledNest) -> None:
        s = self.planner.schedule
        self.core_loop, self.allowance = share_among_cores(self.planner, nest.tasks, self.allowance)
        nest.tasks = s.loops(nest.block)[nest.depth : -len(nest.steps) - len(nest.points)]
        nest.steps = [name for name in nest.steps if name not in self.stacked]
        if self.is_summed:
            nest.steps[:1] = s.split(nest.steps[0], self.planner.length(nest.steps[0]))
            self.sum_block = nest.block
            nest.block = s.rfactor(nest.steps[0], nest.block)
        self._stage_fused_rows(nest)
        self._stage_unpadded(nest)

    def _stage_unpadded(self, nest: TiledNest) -> None:
        """Fetches the packed inputs whose padding can wait for the last link."""
        for use in self.reuse:
            value, links = self._value(nest, use), accelerator_of(self.planner).route(GLOBAL, use.operand.memory)
            can_wait = len(links) > 1 and links[-1].copy(frozenset(["pads"])) and value.dtype == use.access.dtype
            if can_wait and is_packed_input(self.planner, use):
                tile = [nest.points[name] for name in dict.fromkeys([*map(str, use.axes), *nest.points])]
                levels = self._levels(nest, use)
                stage_packed(self.planner, nest.block, value, links[-1].source, tile, self.allowance, levels)

    def _levels(self, nest: TiledNest, use: MappedOperand) -> int | None:
        """Returns for how many loops of steps an input stays in a memory on its way, or None if for longer."""
        levels = {Reuse.STEP: 0, Reuse.WINDOW: len(sliding_passes(self.mapping)), Reuse.TILE: len(nest.steps)}
        return levels.get(self.reuse[use])

    def _stage_fused_rows(self, nest: TiledNest) -> None:
        """Fetches the inputs whose fused rows are consecutive by just those rows, which a box would round up."""
        planner = self.planner
        first_step = planner.schedule.loops(nest.block).index(nest.steps[0])
        for use, reuse in self.reuse.items():
            value = self._value(nest, use)
            if not isinstance(value, Load) or not (memory := flat_staging(planner, use)):
                continue
            kept = self._kept_depth(nest, value, self.allowance.floor)
            depth = {Reuse.TILE: first_step, Reuse.TASK: kept}.get(reuse, first_step + len(nest.steps))
            planner.succeeds(stage_fused_rows, planner, nest.block, value, memory, depth, self.allowance)

    def _value(self, nest: TiledNest, use: MappedOperand) -> Expr:
        """Returns an input in terms of the loops around the product."""
        value = current_value(self.planner, nest.block, self.mapping, use)
        return substitute(value, self.planner.block(nest.block).node.bindings)

    def _kept_depth(self, nest: TiledNest, value: Expr, least: int) -> int:
        """Returns how many loops lie around the outermost one over tiles whose iterations all read the same input."""
        planner, loops = self.planner, self.planner.block(nest.block).loops
        first_step = [loop.name for loop in loops].index(nest.steps[0])
        for depth, loop in enumerate(loops[least:first_step], least):
            is_same = loop.name not in value.variables and read_by(value).isdisjoint(written_by(loop))
            if is_same and planner.length(loop.name) > 1:
                return depth
        return first_step

    def staging(self, nest: TiledNest, operand: MappedOperand) -> Staging:
        at = nest.innermost() if operand.written or self.mapping.has_epilogue else nest.steps[-1]
        axes = [*self._stacked(operand), *(nest.points[str(name)] for name in operand.axes)]
        if self.reuse.get(operand) == Reuse.TASK and can_stay(self.planner, self.mapping, operand):
            value, loops = self._value(nest, operand), self.planner.schedule.loops(nest.block)
            depth = self._kept_depth(nest, value, max(self.allowance.floor, self.depth))
            at = loops[depth - 1] if depth else None
            between = value.variables.intersection(loops[depth : -len(nest.points)])
            axes[:0] = (name for name in loops if name in between and self.planner.length(name) > 1)
        return Staging(at, axes, operand.operand.memory)

    def _stacked(self, operand: MappedOperand) -> list[str]:
        return self.stacked if self.stack and self.stack.loop in operand.value.variables else []

    def before_epilogue(self, nest: TiledNest) -> None:
        """Splits a tile into calls, each of which takes all the steps."""
        s, results = self.planner.schedule, [str(name) for name in self.mapping.target.axes]
        nest.tiles, own = map(list, zip(*(s.split(nest.points[n], self.call[n]) for n in results), strict=True))
        s.reorder(*nest.tiles, *nest.steps, *own, *(loop for n, loop in nest.points.items() if n not in results))

    def compute(self, nest: TiledNest) -> None:
        planner, s = self.planner, self.planner.schedule
        if nest.epilogue:
            call = s.blockize(nest.steps[0], nest.epilogue)
            known = s.blocks()
            s.tensorize(call, self.mapping.family.sample)
            route_new(planner, known, self.allowance)
            return
        repeats, own = zip(*(s.split(loop, self.call[n]) for n, loop in nest.points.items()), strict=True)
        s.reorder(*repeats, *own)
        run_on(planner, own[0], self.mapping.family.sample)

    def schedule_copies(self, nest: TiledNest) -> None:
        planner, s = self.planner, self.planner.schedule
        for use in self.reuse:
            levels = self._levels(nest, use)
            rows = len(use.axes) - 1 if is_gathered_by_rows(planner, self.mapping, use) else 0
            rank = len(self._stacked(use)) + len(use.axes) - rows
            route(planner, nest.copies[use], rank, self.allowance, None if levels is None else levels + rows)
        if self.sum_block:
            (sums,) = written_by(planner.block(nest.store).node)
            s.set_scope(sums, accelerator_of(planner).vector.memory)
        if nest.store:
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
            loops = planner.schedule.loops(block)[-len(axes) :]
            rows = target.memory(source.buffer.memory).rows
            split_into_strips(planner, loops, rows, 2 * source.dtype.itemsize, self.allowance)
        route(planner, block, len(axes) + len(self.stacked), replace(self.allowance, share=0))

    def parallelize(self, nest: TiledNest) -> None:
        bind_to_cores(self.planner, self.core_loop)

    def describe(self) -> tuple[str, str]:
        intrinsic = self.mapping.family.sample
        unit = accelerator_of(self.planner).matrix_unit(intrinsic)
        sides = " x ".join(map(str, self.sizes.values()))
        sides += f", in stacks of {self.stack.size}" if self.stack else ""
        return f"{intrinsic.name} of the {unit and unit.name} unit", f"Its tiles have the size {sides}."
