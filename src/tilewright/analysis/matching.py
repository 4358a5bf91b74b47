"""Decides whether a block computes what an intrinsic's meaning does, and with which operands."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import permutations
from typing import Any

from tilewright.analysis.dependences import any_conflict, carried_dependence, determined_variables
from tilewright.ir.accesses import accesses, block_context
from tilewright.ir.bounds import Ranges, fits_type, ranges_of, simplify
from tilewright.ir.expr import Cast, Load, Op, Select, conjuncts, is_affine
from tilewright.ir.expr_printer import expr_text
from tilewright.ir.index import ZERO, Expr, Index, has_data, index
from tilewright.ir.intrinsic import Intrinsic
from tilewright.ir.nests import axes_of, perfect_nest
from tilewright.ir.node import Node, find, rewrite
from tilewright.ir.reductions import commutes, keeps_order
from tilewright.ir.stmt import Axis, Block, Body, Store, variables_of
from tilewright.ir.substitute import substitute

Pairs = list[tuple[Load, Expr]]
"""Accesses of a meaning, each with what the workload has in its place."""


@dataclass(frozen=True)
class FlatNest:
    """A perfect nest, with the stores of its blocks in terms of its loops."""

    axes: tuple[Axis, ...]
    """The loops, without those of extent 1."""
    stores: tuple[Store, ...]
    inits: tuple[Store | None, ...]
    conditions: tuple[Expr, ...]
    assumed: tuple[Expr, ...] = ()
    """The conditions under which `stores` describe the nest."""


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


@dataclass(frozen=True)
class Mismatch:
    """Says why a block does not match an intrinsic."""

    reason: str


def flat_nest(body: Body) -> FlatNest | None:
    """Describes a body as a `FlatNest`, or returns None unless it is one perfect nest around stores."""
    loops, inner = perfect_nest(body[0]) if len(body) == 1 else ([], body)
    units = {axis.name: axis.start for axis in axes_of(loops) if axis.extent.constant == 1}
    stores: list[Store] = []
    inits: list[Store | None] = []
    guards: set[tuple[Expr, ...]] = set()
    for node in inner:
        block = node if isinstance(node, Block) else Block("", (), (node,))
        if not block.store or block.temporaries or any(loop.temporaries for loop in loops):
            return None
        values = {name: substitute(binding, units) for name, binding in block.bindings.items()} or units
        stores.append(substitute(block.store, values))
        inits.append(block.init and substitute(block.init, values))
        guards.add(
            conjuncts(*(substitute(c, units) for c in block.predicate), *(substitute(c, values) for c in block.domain))
        )
    axes = tuple(axis for axis in axes_of(loops) if axis.name not in units)
    return FlatNest(axes, tuple(stores), tuple(inits), guards.pop()) if len(guards) == 1 else None


@lru_cache(maxsize=256)
def match(block: Block, intrinsic: Intrinsic, strict: bool) -> Match | Mismatch:
    """Matches a block with an intrinsic. Loops, and the operands of commutative operators, may be in any order."""
    meaning, nest = flat_nest(intrinsic.meaning.body), flat_nest(block.body)
    if meaning is None or nest is None:
        return Mismatch(f"{'The block' if meaning else 'Its meaning'} is not one perfect nest of loops around stores.")
    if not any(isinstance(store.value, Select) for store in meaning.stores):
        nest = inside_borders(nest)
    extents = [sorted(expr_text(axis.extent) for axis in side.axes) for side in (meaning, nest)]
    if extents[0] != extents[1] or any(axis.variables & set(ranges_of(nest.axes)) for axis in nest.axes):
        wanted, got = (" x ".join(side) or "1" for side in extents)
        return Mismatch(f"The instruction's loops have the extents {wanted}, and the block's {got}.")
    if len(meaning.stores) != len(nest.stores):
        return Mismatch(f"The instruction has {len(meaning.stores)} statements, and the block {len(nest.stores)}.")
    for order in permutations(nest.axes):
        if all(a.extent == b.extent for a, b in zip(meaning.axes, order, strict=True)):
            for pairs in readings(meaning, nest):
                if found := _operands(pairs, meaning, nest, order):
                    return _hazard(block, found, strict) or found
    return Mismatch(f"The instruction computes {formula(meaning)}, and the block {formula(nest)}.")


def without_divisions(store: Store, ranges: Ranges) -> Store:
    """Returns a store without the quotients and remainders in its subscripts that the loops' ranges decide."""

    def simpler(value: Index) -> Index:
        is_divided = any(atom.form in ("//", "%") for atom in value.compounds)
        return simple if is_divided and not (simple := simplify(value, ranges)).compounds else value

    def visit(node: Any) -> Any:
        return replace(node, indices=tuple(map(simpler, node.indices))) if isinstance(node, Load | Store) else node

    return rewrite(store, visit) if any(value.compounds for value in find(Index, store)) else store


def has_gather(*roots: Node) -> bool:
    """Says whether the subscript of some access depends on data."""
    found: list[Load | Store] = [*find(Load, *roots), *find(Store, *roots)]
    return any(has_data(value) for access in found for value in access.indices)


def formula(nest: FlatNest) -> str:
    """Prints a nest's statements and types, for a message."""
    types = dict.fromkeys(load.dtype.name for store in nest.stores for load in (store.target, *find(Load, store)))
    inits = [f"starting from {expr_text(init.value)}" for init in nest.inits if init]
    statements = "; ".join(f"{expr_text(store.target)} = {expr_text(store.value)}" for store in nest.stores)
    return " ".join([statements, "in", " and ".join(types), *inits])


def inside_borders(nest: FlatNest) -> FlatNest:
    """Views a padded copy as a plain one, assuming that its whole tile lies inside the source."""
    match nest.stores:
        case [Store(_, _, Select(condition, then, _)) as store] if is_affine(condition):
            inner = replace(nest, stores=(replace(store, value=then),), assumed=conjuncts(*nest.assumed, condition))
            return inside_borders(inner)
    return nest


def readings(meaning: FlatNest, nest: FlatNest) -> Iterator[Pairs]:
    """Yields each way to unify the nest's statements with the meaning's.

    An operand may stand for a whole expression, which a copy could compute. If the meaning widens an integer operand,
    that expression has the wider type, and all its values fit the operand's.
    """

    def parts(stores: Sequence[tuple[Store, Store | None]]) -> list[Expr]:
        return [part for store, init in stores for part in (store.target, store.value, *([init.value] if init else []))]

    wanted = list(zip(meaning.stores, meaning.inits, strict=True))
    for order in permutations(zip(nest.stores, nest.inits, strict=True)):
        if all((a[1] is None) == (b[1] is None) for a, b in zip(wanted, order, strict=True)):
            yield from _unify_all(parts(wanted), parts(order))


def _unify_all(patterns: Sequence[Expr], values: Sequence[Expr]) -> Iterator[Pairs]:
    if not patterns:
        yield []
        return
    for first in _unify(patterns[0], values[0]):
        for rest in _unify_all(patterns[1:], values[1:]):
            yield first + rest


def _unify(pattern: Expr, value: Expr) -> Iterator[Pairs]:
    if pattern.dtype != value.dtype:
        return
    match pattern, value:
        case Load() as wanted, _:
            yield [(wanted, value)]
        case Cast(_, Load() as wanted), Cast(_, inner) if wanted.dtype == inner.dtype:
            yield [(wanted, inner)]
        case Cast(_, Load() as wanted), _:
            if fits_type(value, wanted.dtype):
                yield [(wanted, value)]
        case Op(name, wanted_operands) as op, Op(other, operands) if name == other:
            yield from _unify_all(wanted_operands, operands)
            if commutes(op):
                yield from _unify_all(wanted_operands, operands[::-1])
        case (Cast(), Cast()) | (Select(), Select()):
            yield from _unify_all(
                *([child for child in side.children() if isinstance(child, Expr)] for side in (pattern, value))
            )
        case _ if pattern == value and not pattern.variables:
            yield []


def _operands(pairs: Pairs, meaning: FlatNest, nest: FlatNest, order: Sequence[Axis]) -> Match | None:
    """Solves for each operand's elements, given which of the nest's axes stands for each of the meaning's."""
    in_loops = {a.name: index(b.name) - b.start + a.start for a, b in zip(meaning.axes, order, strict=True)}
    starts = {axis.name: axis.start for axis in nest.axes}
    ranges = ranges_of(nest.axes)
    elements: dict[str, Load] = {}
    own: dict[str, Load] = {}
    places: dict[str, tuple[Index, ...]] = {}
    for wanted, got in pairs:
        if not isinstance(got, Load) or got.dtype != wanted.dtype:
            return None
        name = wanted.buffer.name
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
    return Match(nest, elements, own, places)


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
            return Mismatch("The instruction may reorder a floating-point reduction, which strict=True forbids.")
        if not determined_variables(store.indices, ranges, (), names).issuperset(used):
            return Mismatch(f"Different results of the instruction may be one element of {store.buffer.name}.")
    inside = accesses(block.body, context)
    updates = [access for access in inside if not (access.context.init and access.write)]
    if conflict := carried_dependence(updates, len(context.axes), names, lambda pair: pair.commutes(False)):
        return Mismatch(f"The block's iterations depend on each other through {conflict.first.buffer.name}.")
    written = [access for access in inside if access.write]
    for store in nest.stores:
        if sum(load.buffer == store.buffer for load in found.accesses.values()) > 1:
            mine = [access for access in written if access.buffer == store.buffer]
            others = [a for a in inside if a.buffer == store.buffer and not a.write and not a.accumulates]
            if len(mine) > 1 or any_conflict(mine, others, len(context.axes)):
                return Mismatch(f"Two operands of the instruction may share an element of {store.buffer.name}.")
    return None


def coordinate_name(axis: int) -> str:
    """Returns the variable for an axis of an operand. No program can have that name."""
    return f"'axis{axis}"


def coordinates_at(position: Sequence[Index | int]) -> dict[str, Index]:
    """Returns the substitution that puts an operand's coordinates at a position."""
    return {coordinate_name(axis): index(value) for axis, value in enumerate(position)}
