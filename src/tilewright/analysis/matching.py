"""Decides whether a block computes what an intrinsic's meaning does, and with which operands."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import permutations
from typing import Any

from tilewright.analysis.dependences import any_conflict, carried_dependence, determined_variables
from tilewright.analysis.flat_nests import FlatNest as FlatNest
from tilewright.analysis.flat_nests import composed_nest, formula, single_nest
from tilewright.analysis.unification import Pairs, Unifier
from tilewright.ir.accesses import Access, accesses, block_context
from tilewright.ir.bounds import Ranges, ranges_of, simplify
from tilewright.ir.expr import Constraint, Fold, Load, Select, at_least, can_fail, cast_to, conjuncts, is_affine
from tilewright.ir.expr_printer import expr_text
from tilewright.ir.index import ONE, ZERO, Expr, Index, has_data, index, least
from tilewright.ir.intrinsic import Intrinsic
from tilewright.ir.nests import nest as nest_of
from tilewright.ir.node import find, rewrite
from tilewright.ir.reductions import keeps_order, reduction_of
from tilewright.ir.stmt import Axis, Block, Store, read_by, variables_of, written_by
from tilewright.ir.substitute import substitute

_KEEPS_ORDER = "The instruction may reorder a floating-point reduction, which strict=True forbids."


@dataclass(frozen=True)
class Match:
    """Says which of a block's accesses stand for the operands of an intrinsic."""

    nest: FlatNest
    elements: Mapping[str, Load]
    """For each operand, the workload's element in terms of the operand's coordinates."""
    accesses: Mapping[str, Load]
    """For each operand, the workload's element in terms of the nest's loops."""
    positions: Mapping[str, tuple[Index, ...]]
    """For each operand, the coordinates of that access in terms of the nest's loops."""
    values: Mapping[str, Expr]
    """The value of each scalar and of each extent that a call gives."""
    loops: Mapping[Axis, Axis]
    """For each loop of the meaning, the nest's. One that the nest lacks has the extent 1."""
    is_composed: bool = False
    """Whether `nest` is a formula for several nests."""


@dataclass(frozen=True)
class Mismatch:
    """Says why a block does not match an intrinsic."""

    reason: str


@lru_cache(maxsize=256)
def match(block: Block, intrinsic: Intrinsic, strict: bool, fastmath: bool = False) -> Match | Mismatch:
    """Matches a block with an intrinsic, whatever the order of its loops and however its nests divide the work."""
    unifier = Unifier(intrinsic.scalars, True, fastmath and not strict, strict)
    meaning, nest = single_nest(intrinsic.meaning), single_nest(block)
    found: Match | Mismatch | None = None
    if meaning and nest:
        if not any(isinstance(store.value, Select) for store in meaning.stores):
            nest = inside_borders(nest)
        found = _match_nests(meaning, nest, intrinsic, unifier)
        if isinstance(found, Match):
            return _hazard(block, found, strict) or _with_extents(found, intrinsic, may_skip=not any(nest.inits))
        if not intrinsic.scalars:
            return found
    meaning, nest = composed_nest(intrinsic.meaning), composed_nest(block)
    if not meaning or not nest:
        return found or Mismatch("The block is not a series of rectangular nests that each finish their results.")
    if isinstance(found := _match_nests(meaning, nest, intrinsic, unifier), Mismatch):
        return found
    found = replace(found, is_composed=True)
    return _composed_hazard(block, found, strict) or _with_extents(found, intrinsic, may_skip=False)


def match_box(axes: Sequence[Axis], store: Store, intrinsic: Intrinsic) -> Match:
    """Matches the store of a matrix unit's instruction, whose box may take any number of calls."""
    box = FlatNest(tuple(axes), (store,), (None,), ())
    folded = box if find(Fold, store) else composed_nest(Block("", (), nest_of(axes, store)))
    unifier = Unifier(intrinsic.scalars, True, True)
    for meaning, nest in (single_nest(intrinsic.meaning), box), (composed_nest(intrinsic.meaning), folded):
        for pairs in unifier.readings(meaning, nest) if meaning and nest else ():
            assert meaning and nest
            for order in permutations(_with_absent(axes, len(meaning.axes) - len(axes))):
                if found := _operands(pairs, meaning, nest, order, intrinsic):
                    return found
    raise AssertionError(f"{intrinsic.name} does not compute {formula(box)}")


def _with_absent(axes: Sequence[Axis], count: int) -> tuple[Axis, ...]:
    """Adds loops of one iteration, for those of an instruction that a nest lacks."""
    return (*axes, *(Axis(f"'absent{n}", ZERO, ONE) for n in range(count)))


def _match_nests(meaning: FlatNest, nest: FlatNest, intrinsic: Intrinsic, unifier: Unifier) -> Match | Mismatch:
    def takes(wanted: Axis, axis: Axis) -> bool:
        if intrinsic.extent_of(wanted.name):
            return bool(axis.extent.terms) or axis.extent.offset <= wanted.extent.offset
        return wanted.extent == axis.extent

    axes = _with_absent(nest.axes, min(len(meaning.axes) - len(nest.axes), len(intrinsic.extents)))

    def orders() -> Iterator[Sequence[Axis]]:
        if len(meaning.axes) == len(axes) and variables_of(nest.axes).isdisjoint(ranges_of(nest.axes)):
            yield from (order for order in permutations(axes) if all(map(takes, meaning.axes, order)))

    if next(orders(), None) is None:
        wanted = sorted(("up to " if intrinsic.extent_of(a.name) else "") + expr_text(a.extent) for a in meaning.axes)
        got = sorted(expr_text(axis.extent) for axis in nest.axes)
        first, second = (" x ".join(side) or "1" for side in (wanted, got))
        return Mismatch(f"The instruction's loops have the extents {first}, and the block's {second}.")
    if len(meaning.stores) != len(nest.stores):
        return Mismatch(f"The instruction has {len(meaning.stores)} statements, and the block {len(nest.stores)}.")
    for order in orders():
        for pairs in unifier.readings(meaning, nest):
            if found := _operands(pairs, meaning, nest, order, intrinsic):
                return found
    return Mismatch(f"The instruction computes {formula(meaning)}, and the block {formula(nest)}.")


def _with_extents(found: Match, intrinsic: Intrinsic, may_skip: bool) -> Match:
    """Takes the conditions that only cut a loop short into its extent, if calls give that.

    `may_skip` says whether an empty loop leaves the block nothing to do.
    """
    nest, values = found.nest, dict(found.values)
    inner = ranges_of(nest.axes)
    for own, axis in found.loops.items():
        if not (given := intrinsic.extent_of(own.name)):
            continue
        ends = {
            condition: condition.index + index(axis.name) + 1
            for condition in nest.conditions
            if isinstance(condition, Constraint) and not condition.equality
            if condition.index.coefficient(axis.name) == -1 and condition.variables & inner.keys() == {axis.name}
        }
        values[given.name] = extent = least(axis.stop, *ends.values()) - axis.start
        filled = conjuncts(*(at_least(end - axis.start, 1) for end in (axis.stop, *ends.values())))
        conditions = (*(c for c in nest.conditions if c not in ends), *(filled if may_skip else ()))
        fits = [at_least(given.most, extent)] if axis.extent.terms else []
        nest = replace(
            nest, conditions=conditions, assumed=conjuncts(*nest.assumed, *fits, *(() if may_skip else filled))
        )
    return replace(found, nest=nest, values=values)


def without_divisions(store: Store, ranges: Ranges) -> Store:
    """Returns a store without the quotients and remainders in its subscripts that the loops' ranges decide."""

    def simpler(value: Index) -> Index:
        is_divided = any(atom.form in ("//", "%") for atom in value.compounds)
        return simple if is_divided and not (simple := simplify(value, ranges)).compounds else value

    def visit(node: Any) -> Any:
        return replace(node, indices=tuple(map(simpler, node.indices))) if isinstance(node, Load | Store) else node

    return rewrite(store, visit) if any(value.compounds for value in find(Index, store)) else store


def inside_borders(nest: FlatNest) -> FlatNest:
    """Views a padded copy as a plain one, assuming that its whole tile lies inside the source."""
    match nest.stores:
        case [Store(_, _, Select(condition, then, _)) as store] if is_affine(condition):
            inner = replace(nest, stores=(replace(store, value=then),), assumed=conjuncts(*nest.assumed, condition))
            return inside_borders(inner)
    return nest


def _operands(
    pairs: Pairs, meaning: FlatNest, nest: FlatNest, order: Sequence[Axis], intrinsic: Intrinsic
) -> Match | None:
    """Solves for each operand's elements, given which of the nest's axes stands for each of the meaning's."""
    partners = dict(zip(meaning.axes, order, strict=True))
    in_loops = {a.name: index(b.name) - b.start + a.start if b in nest.axes else a.start for a, b in partners.items()}
    starts = {axis.name: axis.start for axis in nest.axes}
    ranges = ranges_of(nest.axes)
    elements: dict[str, Load] = {}
    own: dict[str, Load] = {}
    places: dict[str, tuple[Index, ...]] = {}
    scalars: dict[str, Expr] = {}
    for wanted, got in pairs:
        if isinstance(wanted, Fold):
            folded = variables_of(substitute(wanted, in_loops).axes).intersection(ranges)
            if not isinstance(got, Fold) or folded != variables_of(got.axes):
                return None
            continue
        name = wanted.buffer.name
        if name in intrinsic.scalars:
            value = cast_to(wanted.dtype, got)
            if not is_uniform(got, nest) or scalars.setdefault(name, value) != value:
                return None
            continue
        if not isinstance(got, Load) or got.dtype != wanted.dtype:
            return None
        positions = [substitute(value, in_loops) for value in wanted.indices]
        if name not in elements:
            along = [_widest(position, nest.axes) for position in positions]
            values = dict(starts)
            for axis, (loop, position) in enumerate(zip(along, positions, strict=True)):
                if loop:
                    values[loop] = index(coordinate_name(axis)) - substitute(position, starts | {loop: ZERO})
            elements[name] = substitute(got, values)
            own[name] = got
            places[name] = tuple(positions)
        there = substitute(elements[name], coordinates_at(positions))
        if any(map(has_data, got.indices)) or simplify(there, ranges) != simplify(got, ranges):
            return None
    return Match(nest, elements, own, places, scalars, partners)


def is_uniform(value: Expr, nest: FlatNest) -> bool:
    """Tells whether a value is the same throughout a nest, so that it can be computed before."""
    is_changed = not read_by(value).isdisjoint(written_by(*nest.stores))
    return value.variables.isdisjoint(ranges_of(nest.axes)) and not is_changed and not can_fail(value)


def _widest(position: Index, axes: Sequence[Axis]) -> str | None:
    steps = [axis for axis in axes if position.coefficient(axis.name) == 1]
    return max(steps, key=lambda axis: axis.extent.offset).name if steps else None


def _hazard(block: Block, found: Match, strict: bool) -> Mismatch | None:
    """Returns why a match is unsafe, or None. The code accesses its operands in any order, and assumes no overlap."""
    nest = found.nest
    context = block_context(block)
    names = [axis.name for axis in nest.axes]
    ranges = {**context.ranges, **ranges_of(nest.axes)}
    for store in nest.stores:
        used = variables_of(store.indices).intersection(names)
        if keeps_order(store, strict) and len(used) < len(names):
            return Mismatch(_KEEPS_ORDER)
        if not determined_variables(store.indices, ranges, (), names).issuperset(used):
            return Mismatch(f"Different results of the instruction may be one element of {store.buffer.name}.")
    inside = accesses(block.body, context)
    updates = [access for access in inside if not (access.context.init and access.write)]
    if conflict := carried_dependence(updates, len(context.axes), names, lambda pair: pair.commutes(False)):
        return Mismatch(f"The block's iterations depend on each other through {conflict.first.buffer.name}.")
    return _shared_element(inside, found, len(context.axes))


def _shared_element(inside: Sequence[Access], found: Match, depth: int) -> Mismatch | None:
    for buffer in (store.buffer for store in found.nest.stores):
        if sum(load.buffer == buffer for load in found.accesses.values()) > 1:
            mine = [access for access in inside if access.write and access.buffer == buffer]
            others = [a for a in inside if a.buffer == buffer and not a.write and not a.accumulates]
            if len(mine) > 1 or any_conflict(mine, others, depth):
                return Mismatch(f"Two operands of the instruction may share an element of {buffer.name}.")
    return None


def _composed_hazard(block: Block, found: Match, strict: bool) -> Mismatch | None:
    """Returns why the match of a formula is unsafe, or None. Composing has checked the order of the iterations."""
    context = block_context(block)
    if find(Fold, *found.nest.stores) and any(reduction_of(s) and keeps_order(s, strict) for s in find(Store, block)):
        return Mismatch(_KEEPS_ORDER)
    names = [axis.name for axis in found.nest.axes]
    ranges = {**context.ranges, **ranges_of(found.nest.axes)}
    for store in found.nest.stores:
        used = variables_of(store.indices).intersection(names)
        if not determined_variables(store.indices, ranges, (), used).issuperset(used):
            return Mismatch(f"Different results of the instruction may be one element of {store.buffer.name}.")
    return _shared_element(accesses(block.body, context), found, len(context.axes))


def coordinate_name(axis: int) -> str:
    """Returns the variable for an axis of an operand. No program can have that name."""
    return f"'axis{axis}"


def coordinates_at(position: Sequence[Index | int]) -> dict[str, Index]:
    """Returns the substitution that puts an operand's coordinates at a position."""
    return {coordinate_name(axis): index(value) for axis, value in enumerate(position)}
