"""Describes what some loops compute as stores in one box of loops, which is the form in which they are matched."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import permutations
from typing import Any

from tilewright.analysis.dependences import carried_dependence
from tilewright.ir.accesses import accesses, block_context, contexts
from tilewright.ir.expr import Fold, Load, Op, can_fail, conjuncts, constant_value, is_affine
from tilewright.ir.expr_printer import expr_text
from tilewright.ir.index import Expr, Index, has_data, index
from tilewright.ir.inits import separate_inits
from tilewright.ir.intrinsic import Intrinsic
from tilewright.ir.names import Names
from tilewright.ir.nests import axes_of, has_data_bounds, perfect_nest
from tilewright.ir.node import Node, find, rewrite
from tilewright.ir.program import Program
from tilewright.ir.reductions import reduction_of
from tilewright.ir.stmt import Axis, Block, Body, Loop, Store, temporaries_of, variables_of
from tilewright.ir.substitute import bound_conditions, bound_store, replace_accesses, substitute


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


def single_nest(owner: Block | Program) -> FlatNest | None:
    """Describes a block or a program that is one perfect nest, and has no temporaries."""
    return None if owner.temporaries else flat_nest(owner.body)


def meaning_nest(intrinsic: Intrinsic) -> FlatNest:
    """Describes all that an intrinsic computes."""
    nest = single_nest(intrinsic.meaning) or composed_nest(intrinsic.meaning)
    assert nest
    return nest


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


def with_leading_indices(store: Store, name: str, axes: Sequence[Axis]) -> Store:
    """Gives a buffer a leading axis for each of some loops, as if each iteration had its own part of it."""

    def behind(wide: Any, indices: tuple[Index, ...]) -> Load:
        return Load(wide, (*(index(axis.name) for axis in axes), *indices))

    for buffer in {load.buffer for load in (store.target, *find(Load, store)) if load.buffer.name == name}:
        wide = replace(buffer, shape=(*(axis.extent for axis in axes), *buffer.shape))
        store = replace_accesses(store, name, partial(behind, wide))
    return store


class _NoFormula(Exception):
    """Says that statements cannot be composed."""


@dataclass(frozen=True)
class _Statement:
    """A store for each point of a box that meets some conditions."""

    axes: tuple[Axis, ...]
    store: Store
    conditions: tuple[Expr, ...]


@dataclass
class _Definition:
    """The value that some elements of a buffer hold, in terms of what the buffers held at the start."""

    axes: tuple[Axis, ...]
    """The loops that index the elements."""
    store: Store
    folded: list[Axis] = field(default_factory=list)
    """The loops of the `Fold`s in the value."""
    guards: list[tuple[frozenset[str], tuple[Expr, ...]]] = field(default_factory=list)
    """The loops and the conditions of each statement that has gone into the value."""


@lru_cache(maxsize=256)
def composed_nest(owner: Block | Program) -> FlatNest | None:
    """Composes any number of nests into one formula for each result, in which a reduction is a `Fold`.

    The owner's temporaries vanish. Returns None unless each statement reads whole what an earlier one has finished.
    """
    block = owner if isinstance(owner, Block) else Block("", (), owner.body, temporaries=owner.temporaries)
    program = Program("", (), (replace(block, intrinsic=None),))
    (block,) = find(Block, separate_inits(program, Names(program)))[:1]
    known: dict[str, _Definition] = {}
    try:
        for statement in _statements(block.body, ()):
            known[statement.store.buffer.name] = _defined(statement, known)
    except _NoFormula:
        return None
    own = {buffer.name for buffer in temporaries_of(block)}
    results = [definition for name, definition in known.items() if name not in own]
    stores = tuple(result.store for result in results)
    if not stores or any(load.buffer.name in own for load in find(Load, *stores)) or not _can_distribute(block):
        return None
    axes = tuple(dict.fromkeys(axis for result in results for axis in (*result.axes, *result.folded)))
    guards = [guard for result in results for guard in result.guards]
    names = {axis.name for axis in axes}
    everything = dict.fromkeys(condition for _, conditions in guards for condition in conditions)
    common = [c for c in everything if all(c in given for loops, given in guards if c.variables & names <= loops)]
    return FlatNest(axes, stores, (None,) * len(stores), tuple(common), tuple(c for c in everything if c not in common))


def _can_distribute(block: Block) -> bool:
    """Tells whether each statement could have all its loops to itself, and only reductions order their iterations."""
    return not any(
        carried_dependence(accesses((node,), context), len(context.axes), node.names, lambda pair: pair.commutes(False))
        for node, context in contexts(block.body, block_context(block))
        if isinstance(node, Loop)
    )


def _statements(body: Body, loops: tuple[Loop, ...]) -> Iterator[_Statement]:
    for node in body:
        if isinstance(node, Loop) and not has_data_bounds(node):
            yield from _statements(node.body, (*loops, node))
            continue
        block = node if isinstance(node, Block) else Block("", (), (node,))
        axes = axes_of(loops)
        is_box = variables_of(axes).isdisjoint(axis.name for axis in axes)
        if not block.store or block.temporaries or can_fail(block) or has_gather(block) or not is_box:
            raise _NoFormula
        store = bound_store(block)
        for depth, loop in enumerate(loops):
            for buffer in loop.temporaries:
                store = with_leading_indices(store, buffer.name, axes_of(loops[: depth + 1]))
        units = {axis.name: axis.start for axis in axes if axis.extent.constant == 1}
        conditions = conjuncts(*(substitute(condition, units) for condition in bound_conditions(block)))
        if not all(map(is_affine, conditions)):
            raise _NoFormula
        yield _Statement(tuple(axis for axis in axes if axis.name not in units), substitute(store, units), conditions)


def _defined(statement: _Statement, known: dict[str, _Definition]) -> _Definition:
    """Returns what a statement's target holds afterwards."""
    store = statement.store
    spatial = tuple(axis for axis in statement.axes if axis.name in store.target.variables)
    reducing = [axis for axis in statement.axes if axis not in spatial]
    guard = frozenset(axis.name for axis in statement.axes), statement.conditions
    result = _Definition(spatial, store, list(reducing), [guard])

    def inlined(node: Any) -> Any:
        if not isinstance(node, Load) or not (source := known.get(node.buffer.name)):
            return node
        names = _renaming(source, node, statement.axes)
        result.folded += source.folded
        for loops, conditions in source.guards:
            renamed = frozenset(str(names[name].name) if name in names else name for name in loops)
            result.guards.append((renamed, tuple(substitute(condition, names) for condition in conditions)))
        return substitute(source.store.value, names)

    start = inlined(store.target)  # Even if it is not read, all of the earlier value has to be overwritten.
    if not reducing:
        result.store = replace(store, value=rewrite(store.value, inlined))
    elif (reduction := reduction_of(store)) and store.target not in find(Load, reduction.term):
        term = rewrite(reduction.term, inlined)
        total = Fold(reduction.family, term, tuple(index(axis.name) for axis in reducing))
        is_from_zero = reduction.combiner == "add" and constant_value(start) == 0
        result.store = replace(store, value=total if is_from_zero else Op(reduction.combiner, (start, total)))
    else:
        raise _NoFormula
    if set(result.folded) & set(spatial):
        raise _NoFormula
    return result


def _renaming(source: _Definition, element: Load, axes: Sequence[Axis]) -> dict[str, Index]:
    """Finds the loops of a reader that go through just the elements of a definition."""
    for order in permutations(axes, len(source.axes)):
        pairs = list(zip(source.axes, order, strict=True))
        names = {old.name: index(new.name) for old, new in pairs}
        is_alike = all((old.start, old.stop) == (new.start, new.stop) for old, new in pairs)
        if is_alike and substitute(source.store.target, names) == element:
            return names
    raise _NoFormula
