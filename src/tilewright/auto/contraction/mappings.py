"""Enumerates the ways to map the loops around some blocks, the workload, onto an instruction's loops.

Loops are told apart only by which operands they index: a workload's loop can run along an instruction's loop if
both index the same ones. Several may, and are then fused. The others stay outside.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, product

from tilewright.analysis.dependences import determined_variables
from tilewright.analysis.flat_nests import FlatNest, formula, has_gather, with_leading_indices
from tilewright.analysis.matching import inside_borders, is_uniform, without_divisions
from tilewright.analysis.unification import Pairs, Unifier
from tilewright.auto.context import Planner
from tilewright.auto.contraction.meanings import mapped_part, meaning_of
from tilewright.ir.bounds import ranges_of
from tilewright.ir.buffer import GLOBAL
from tilewright.ir.dtypes import is_integer
from tilewright.ir.expr import Cast, Constraint, Load, Select, can_fail, guarded_load
from tilewright.ir.index import Expr, index
from tilewright.ir.intrinsic import Intrinsic, Operand
from tilewright.ir.node import find
from tilewright.ir.reductions import is_free_sum, term_of
from tilewright.ir.sites import Site
from tilewright.ir.stmt import Axis, Block, Loop, read_by, variables_of
from tilewright.ir.substitute import bound_conditions, bound_store, substitute
from tilewright.targets.intrinsics.families import Family, Member

_MAX_CHOSEN = 4
"""Any subset of this many loops may be fused. Of more, only the innermost ones."""
_DEPTHS = 2048, 512, 128
"""The limits that are tried for an extent that calls give. Caches hold no more, and longer sums lose accuracy."""
_CALL_CYCLES = 20

Group = tuple[Axis, ...]


@dataclass(frozen=True)
class MappedOperand:
    """An access of an instruction's meaning, and what the workload has in its place."""

    operand: Operand
    access: Load
    value: Expr
    written: bool

    @cached_property
    def axes(self) -> list[str | None]:
        """The instruction's loop along each of the operand's axes, but None for a sliding window."""
        return [value.name for value in self.access.indices if value.terms]

    @property
    def loads(self) -> list[Load]:
        return find(Load, self.value)


@dataclass(frozen=True, eq=False)
class LoopMapping:
    """A way to run some loops of a workload along those of an instruction."""

    family: Family
    meaning: FlatNest
    workload: FlatNest
    uses: tuple[MappedOperand, ...]
    """The operands, of which the first is a target."""
    groups: dict[str, Group]
    """For each of the instruction's loops, those that are fused along it."""
    batch: Group
    """The other loops that index a target."""
    reducing: Group
    """All loops that do not, in the order in which they should run."""
    overlapping: frozenset[str]
    """The loops that index a target, but whose iterations may share elements of it, as in a scatter."""
    is_free_sum: bool
    """Whether the workload adds floats whose terms may be grouped for accuracy."""

    def label(self, member: Member | None = None) -> str:
        """Names the instruction and the loops along each of its own, for reports and for the tuner."""
        extents = {name: f":{member.extents[name]}" if member else "" for name in self.groups}
        groups = (f"{'*'.join(a.name for a in group) or 1}{extents[n]}" for n, group in self.groups.items())
        return " ".join([self.family.stem, *groups])

    @property
    def target(self) -> MappedOperand:
        return self.uses[0]

    @property
    def inputs(self) -> list[MappedOperand]:
        return [use for use in self.uses if not use.written]

    def input_along(self, loop: str) -> MappedOperand:
        """Returns the first input that one of the instruction's loops indexes."""
        return next(use for use in self.inputs if loop in use.axes)

    @property
    def rows(self) -> Group:
        """The loops along the last axis but one of the instruction's target."""
        return self.groups[str(self.target.axes[-2])] if len(self.target.axes) > 1 else ()

    @property
    def columns(self) -> Group:
        """The loops along the last axis of the instruction's target."""
        return self.groups[str(self.target.axes[-1])] if self.target.axes else ()

    @cached_property
    def inside(self) -> Group:
        """The loops that run along one of the instruction's."""
        return tuple(axis for group in self.groups.values() for axis in group)

    @property
    def passes(self) -> Group:
        """The reducing loops that do not."""
        return tuple(axis for axis in self.reducing if axis not in self.inside)

    @property
    def axes(self) -> Group:
        """All the loops that have a role."""
        return (*self.batch, *self.passes, *self.inside)

    @property
    def has_regular_tiles(self) -> bool:
        """Whether all results of a tile take the same steps, and no tile has holes. Padding can mend only edges."""
        reducing, inside = {axis.name for axis in self.reducing}, {axis.name for axis in self.inside}
        return all(
            isinstance(condition, Constraint)
            and not (condition.variables & reducing and condition.variables & (inside - reducing))
            for condition in self.workload.conditions
            if condition.variables & inside
        )

    @property
    def is_plain(self) -> bool:
        """Whether it is one reduction whose operands can each be staged and padded."""
        once = len({use.operand for use in self.uses}) == len(self.uses) and len(self.meaning.stores) == 1
        is_whole = all(None not in use.axes and len(set(use.axes)) == len(use.axes) for use in self.uses)
        accumulates = self.meaning.stores[0].target in find(Load, self.meaning.stores[0].value)
        return once and is_whole and accumulates and bool(self.reducing) and not any(self.meaning.inits)

    @property
    def has_epilogue(self) -> bool:
        """Whether the instruction also does the work of blocks after the reduction, which it then takes whole."""
        return mapped_part(self.family.sample).has_epilogue

    @property
    def passes_scalars(self) -> bool:
        """Whether a scalar of the instruction stands for something that the workload reads."""
        return not read_by(*self.workload.stores) <= read_by(*(use.value for use in self.uses))

    def is_exact(self, loop: str | None) -> bool:
        """Says whether each call gives the extent of one of the instruction's loops, which then needs no padding."""
        return bool(loop and self.family.sample.extent_of(loop))

    @property
    def members(self) -> list[Member]:
        """The sizes of the instruction that need no loop which the workload lacks."""
        empty = [name for name, group in self.groups.items() if not group and not self.is_exact(name)]
        return [member for member in self.family.members if all(member.extents[name] == 1 for name in empty)]


def family_of(intrinsic: Intrinsic) -> Family:
    """Returns the family whose only member is an intrinsic."""
    extents = {axis.name: axis.extent.offset for axis in meaning_of(intrinsic).axes}
    return Family(intrinsic, [Member(extents, intrinsic.cycles, lambda: intrinsic)])


def is_copy(intrinsic: Intrinsic) -> bool:
    """Says whether an intrinsic only moves data."""
    return all(isinstance(store.value, Load) for store in meaning_of(intrinsic).stores)


def companions(site: Site[Block]) -> list[Site[Block]]:
    """Returns all that a block's innermost loop holds, if that is several blocks."""
    blocks = site.parent.below(Block) if site.parent and isinstance(site.parent.node, Loop) else []
    return blocks if len(blocks) == len(site.siblings) > 1 and all(b.parent is site.parent for b in blocks) else []


def workload(blocks: Sequence[Site[Block]], axes: Sequence[Axis]) -> FlatNest | None:
    """Describes blocks that lie side by side in some loops as one nest. Returns None unless each is a plain store."""
    stores = [bound_store(site.node) for site in blocks if site.node.store]
    if len(stores) < len(blocks) or can_fail(*stores) or has_gather(*stores):
        return None
    stores = [without_divisions(store, blocks[0].context.ranges) for store in stores]
    # A loop that declares a temporary will give it an axis, once the blocks have that loop to themselves.
    context = blocks[0].context
    for name in dict.fromkeys(store.buffer.name for store in stores):
        if own := [axis for axis in context.axes[: context.private_depth(name) or 0] if axis in axes]:
            stores = [with_leading_indices(store, name, own) for store in stores]
    conditions = [condition for site in blocks for condition in bound_conditions(site.node)]
    return FlatNest(tuple(axes), tuple(stores), (None,) * len(stores), tuple(conditions))


def residues(nest: FlatNest) -> dict[str, int]:
    """Finds the loops whose remainders decide which instances run, with the divisors."""
    equations = (c.index for c in nest.conditions if isinstance(c, Constraint) and c.equality)
    atoms = [atom.indices for value in equations for atom in value.compounds if atom.form == "%"]
    return {a.name: n.offset for value, n in atoms for a in nest.axes if a.name in value.variables and not n.terms}


def _uses(intrinsic: Intrinsic, meaning: FlatNest, nest: FlatNest) -> Iterator[tuple[MappedOperand, ...]]:
    """Yields each way to pair the instruction's operands with the workload's. `tensorize` compares the inits."""
    targets, own = [store.target for store in meaning.stores], [store.target for store in nest.stores]
    bare = FlatNest(meaning.axes, meaning.stores, (None,) * len(targets), ())

    def on_arrays(pairs: Pairs) -> tuple[tuple[Load, Expr], ...]:
        """Leaves out the scalars, or everything if one of them is not the same throughout."""
        loads = [(access, value) for access, value in dict.fromkeys(pairs) if isinstance(access, Load)]
        if not all(is_uniform(value, nest) for access, value in loads if access.buffer.name in intrinsic.scalars):
            return ()
        return tuple((access, value) for access, value in loads if access.buffer.name not in intrinsic.scalars)

    def is_usable(pairs: Sequence[tuple[Load, Expr]]) -> bool:
        computed = [value for access, value in pairs if not isinstance(value, Load) or value.dtype != access.dtype]
        if not pairs or (computed and (len(targets) > 1 or is_copy(intrinsic))):
            return False
        return len(dict(pairs)) == len(pairs) and all(
            read_by(value) and (access in targets or set(own).isdisjoint(find(Load, value))) for access, value in pairs
        )

    if len(targets) == len(own):
        found = Unifier(intrinsic.scalars).readings(bare, inside_borders(nest) if is_copy(intrinsic) else nest)
        for pairs in filter(is_usable, dict.fromkeys(map(on_arrays, found))):
            yield tuple(MappedOperand(intrinsic.operand(a.buffer.name), a, value, a in targets) for a, value in pairs)


def _alike(axis: Axis, uses: Sequence[MappedOperand], axes: Sequence[Axis]) -> list[Axis]:
    """Returns the workload's loops that index the same operands as a loop of the instruction."""
    return [a for a in axes if all((a.name in u.value.variables) == (axis.name in u.access.variables) for u in uses)]


def _groups(family: Family, axis: Axis, uses: Sequence[MappedOperand], axes: Sequence[Axis]) -> list[Group]:
    """Lists the groups of loops that could run along a loop of the instruction, the largest first."""
    alike = _alike(axis, uses, axes)
    long = [other for other in alike if other.extent.constant != 1]
    if not alike and family.sample.extent_of(axis.name):
        return [()]
    if not long:
        return [()] if any(member.extents[axis.name] == 1 for member in family.members) else [(a,) for a in alike[-1:]]
    if any(None in use.axes and axis.name in use.access.variables for use in uses) or is_copy(family.sample):
        return [(other,) for other in reversed(long)]
    if len(long) > _MAX_CHOSEN:
        return [tuple(long[n:]) for n in range(len(long))]
    return [group for n in range(len(long), 0, -1) for group in reversed(list(combinations(long, n)))]


def _slides(use: MappedOperand, groups: dict[str, Group]) -> bool:
    """Says whether steps along two loops that cancel in the instruction's index do so in the workload's."""
    for position in use.access.indices:
        for first, second in combinations([name for name in groups if position.coefficient(name)], 2):
            steps = {first: position.coefficient(second) or 0, second: -(position.coefficient(first) or 0)}
            moved = {axis.name: index(axis.name) + step for name, step in steps.items() for axis in groups[name]}
            if substitute(use.value, moved) != use.value:
                return False
    return True


def mappings(planner: Planner, nest: FlatNest, family: Family) -> Iterator[LoopMapping]:
    """Yields each way to run a nest on a family of instructions."""
    meaning = meaning_of(family.sample)
    store = nest.stores[0]
    axes = {axis.name: axis for axis in nest.axes}
    ranges = ranges_of(nest.axes)
    targets = variables_of(each.target for each in nest.stores).intersection(ranges)
    distinct = determined_variables(store.indices, ranges, (), targets)
    is_free = bool(term_of(store)) and is_free_sum(store, planner.program.strict)
    # A loop over the remainders that a condition tests stays outside, since its iterations take different steps.
    divisors = residues(nest)
    remainders = [axis for axis in nest.axes if (axis.extent.constant or math.inf) <= divisors.get(axis.name, 0)]
    takes_all_terms = mapped_part(family.sample).has_epilogue
    for uses in _uses(family.sample, meaning, nest):
        spatial = [axes[name] for name in planner.by_stride(uses[0].value, axes) if name in targets]
        reducing = [axis for axis in nest.axes if axis.name not in targets]
        if not planner.program.strict:
            # An input that is the same along the target's last axis is read element by element, so it sets the order.
            narrow = [use for use in uses if not use.written and use.access.variables.isdisjoint(uses[0].axes[-1:])]
            reducing = [axes[n] for n in planner.by_stride((narrow or uses[::-1])[0].value, axes) if n not in targets]
        usable = [axis for axis in spatial + reducing if axis not in remainders]
        for chosen in product(*(_groups(family, axis, uses, usable) for axis in meaning.axes)):
            groups = {axis.name: group for axis, group in zip(meaning.axes, chosen, strict=True)}
            used = [axis for group in chosen for axis in group]
            along = targets.intersection(axis.name for axis in used)
            if len(set(used)) < len(used) or not all(_slides(use, groups) for use in uses):
                continue
            if takes_all_terms and not _holds_all(reducing, groups, family):
                continue
            if determined_variables(store.indices, ranges, (), along) == along:
                batch = tuple(axis for axis in spatial if axis not in used and axis.extent.constant != 1)
                steps = tuple(axis for axis in reducing if axis in used or axis.extent.constant != 1)
                overlapping = along.union(axis.name for axis in batch) - distinct
                yield LoopMapping(family, meaning, nest, uses, groups, batch, steps, overlapping, is_free)


def _holds_all(reducing: Sequence[Axis], groups: dict[str, Group], family: Family) -> bool:
    """Says whether one call can run all of some loops."""
    left = {axis for axis in reducing if axis.extent.constant != 1}
    for own in meaning_of(family.sample).axes:
        if math.prod(axis.extent.constant or math.inf for axis in groups[own.name]) <= own.extent.offset:
            left -= set(groups[own.name])
    return not left


def fitted(planner: Planner, mapping: LoopMapping) -> LoopMapping:
    """Sizes the loops whose extents calls give: as long as the workload's, or an even share of a longer reduction."""
    (largest,) = mapping.family.members
    intrinsic = mapping.family.sample
    members = {}
    for depth in _DEPTHS:
        extents = dict(largest.extents)
        for name in filter(mapping.is_exact, mapping.groups):
            group, is_spatial = mapping.groups[name], name in mapping.target.axes
            most = extents[name] if mapping.has_epilogue and not is_spatial else min(extents[name], depth)
            if not variables_of(group):
                length = max(planner.extent(*group), 2 if group else 1)
                most = min(most, length) if is_spatial else -(-length // -(-length // most))
            extents[name] = most
        share = math.prod(extents.values()) / math.prod(largest.extents.values())
        members[*extents.values()] = Member(extents, largest.cycles * share + _CALL_CYCLES, largest.make)
    return replace(mapping, family=Family(intrinsic, list(members.values()))) if intrinsic.extents else mapping


def mismatch(planner: Planner, nest: FlatNest, intrinsic: Intrinsic) -> str | None:
    """Says why a nest has no mapping, as the end of a sentence about its blocks. Returns None if it has one."""
    family = family_of(intrinsic)
    meaning = meaning_of(intrinsic)
    if any(mappings(planner, nest, family)):
        return None
    if not (found := list(_uses(intrinsic, meaning, nest))):
        return f"computes {formula(nest)}"
    for axis in meaning.axes:
        if not _alike(axis, found[0], nest.axes):
            names = " and ".join(
                dict.fromkeys(u.loads[0].buffer.name for u in found[0] if axis.name in u.access.variables)
            )
            return f"has no loop that indexes just {names}, to run along the instruction's {axis.name}"
    if mapped_part(intrinsic).has_epilogue:
        return "has a reduction that one call cannot take whole, since it is too long or its length is symbolic"
    return "has too few loops, or none that slide as the instruction's window does"


def is_dense(planner: Planner, value: Expr, group: Group, step: int = 1) -> bool:
    """Says whether the loads that move with some fused loops are `step` elements apart along them."""
    loads = [load for load in find(Load, value) if group and group[-1].name in load.variables]
    steps = [(axis.name, step * planner.extent(*group[n + 1 :])) for n, axis in enumerate(group)]
    return all(planner.offset(load).coefficient(name) == wanted for load in loads for name, wanted in steps)


def fits(planner: Planner, use: MappedOperand, mapping: LoopMapping, member: Member) -> bool:
    """Says whether a full tile of an operand can be expected to serve where it lies."""
    load, operand = use.value, use.operand
    if not member.make and len(use.axes) > 1:  # its own loops can test for a border, or convert what they load
        if isinstance(load, Select) and load.condition.variables.isdisjoint(axis.name for axis in mapping.columns):
            load = guarded_load(load) or load
        elif isinstance(load, Cast) and is_integer(load.value.dtype):
            load = load.value
    if not isinstance(load, Load) or use.value.dtype != use.access.dtype or operand.layout or load.buffer.layout:
        return False
    if operand.memory not in (GLOBAL, load.buffer.memory):
        return False
    step = 1
    is_argument = load.buffer in planner.program.arguments
    for distance, position in enumerate(reversed(use.access.indices)):
        names = [name for name in mapping.groups if name in position.variables and member.extents[name] > 1]
        for group in (mapping.groups[name] for name in names):
            if distance < operand.contiguous:
                keeps_strides = is_argument or (len(group) == 1 and (step == 1 or is_copy(mapping.family.sample)))
                if not is_dense(planner, load, group, step) or not keeps_strides:
                    return False
            elif operand.strided and len(group) > 1:
                return False
        step *= sum(member.extents[name] - 1 for name in names) + 1
    return True
