"""Replaces variables, expressions and buffers throughout a subtree."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

from tilewright.ir.buffer import Buffer, Layout, addresses, coordinate
from tilewright.ir.expr import (
    Constraint,
    Junction,
    Load,
    Op,
    Select,
    at_least,
    conjunction,
    conjuncts,
    disjunction,
    equal,
    negation,
    select,
)
from tilewright.ir.index import Expr, Index, of_atom
from tilewright.ir.interning import Interned
from tilewright.ir.memoization import memoized
from tilewright.ir.node import N, Node
from tilewright.ir.program import Program
from tilewright.ir.stmt import Block, Loop, Store, read_by, temporaries_of, touched_by


def fold(node: Node) -> Node:
    """Puts a condition or a select whose children have changed into canonical form again."""
    match node:
        case Constraint(value, equality):
            return (equal if equality else at_least)(value, 0)
        case Junction(word, operands):
            return (conjunction if word == "and" else disjunction)(operands)
        case Op("not", (operand,)):
            return negation(operand)
        case Select(condition, then, otherwise):
            return select(condition, then, otherwise)
    return node


def substitute(root: N, values: Mapping[str, Index]) -> N:
    """Replaces free variables, all at once. A block with iterators has them only in its bindings and predicate."""
    node: Any = root
    if not values or not (names := values.keys() & node.variables):
        return root
    if isinstance(node, Interned):
        node = _substitute_interned(root, *names, *map(values.__getitem__, names))
    elif isinstance(node, Block) and node.iterators:
        iterators = tuple([each.bound_to(substitute(each.binding, values)) for each in node.iterators])
        predicate = conjuncts(*[substitute(condition, values) for condition in node.predicate])
        node = replace(node, iterators=iterators, predicate=predicate)
    else:
        node = node.map(partial(substitute, values=values))
    return node  # type: ignore[no-any-return]


@memoized
def _substitute_interned(node: Node, *items: Any) -> Node:
    """Substitutes into an expression, given some names and then their values, which makes a key without nesting."""
    values = dict(zip(items, items[len(items) // 2 :], strict=False))
    visit = partial(substitute, values=values)
    if isinstance(node, Index):
        return node.replace_atoms(lambda atom: values.get(atom) if isinstance(atom, str) else of_atom(atom).map(visit))
    return fold(node.map(visit))


def bound_store(block: Block) -> Store:
    """Returns the single store that a block holds, in terms of the loops around the block."""
    assert block.store
    return substitute(block.store, block.bindings)


def bound_conditions(block: Block) -> tuple[Expr, ...]:
    """Returns a block's predicate and its domain, in terms of the loops around the block."""
    return *block.predicate, *(substitute(condition, block.bindings) for condition in block.domain)


def replace_accesses(root: N, name: str, change: Callable[[tuple[Index, ...]], Load]) -> N:
    """Sends every load from and store to the named buffer to the element that `change` gives for its indices."""

    def visit(node: Node) -> Node:
        match node := node.map(visit) if name in touched_by(node) else node:
            case Load(buffer, indices) if buffer.name == name:
                return change(indices)
            case Store(buffer, indices) if buffer.name == name:
                target = change(indices)
                return replace(node, buffer=target.buffer, indices=target.indices)
        return node

    return cast(N, visit(root))


def replace_loads(root: N, name: str, change: Callable[[Load], Expr]) -> N:
    """Replaces every load from the named buffer by the value that `change` gives for it."""

    def visit(node: Node) -> Node:
        if name not in read_by(node):
            return node
        node = node.map(visit)
        return change(node) if isinstance(node, Load) and node.buffer.name == name else node

    return cast(N, visit(root))


def replace_expr(root: N, old: Expr, new: Expr) -> N:
    """Replaces every occurrence of a value expression."""

    def visit(node: Any) -> Any:
        return new if node == old else node.map(visit)

    return cast(N, visit(root))


def redeclare(root: N, buffer: Buffer) -> N:
    """Replaces the temporary of the same name, in its declaration and in every access."""
    return replace_declaration(replace_accesses(root, buffer.name, partial(Load, buffer)), buffer.name, buffer)


def replace_declaration(root: N, name: str, *new: Buffer) -> N:
    """Replaces the declaration of a temporary by those of some others, or just removes it."""

    def visit(node: Node) -> Node:
        if isinstance(node, Program | Loop | Block) and any(old.name == name for old in node.temporaries):
            kept = (buffer for old in node.temporaries for buffer in (new if old.name == name else [old]))
            return replace(node, temporaries=tuple(kept))
        return node.map(visit) if any(old.name == name for old in temporaries_of(node)) else node

    return cast(N, visit(root))


def transposed(program: Program, name: str, order: Sequence[int]) -> Program:
    """Puts the axes of a dense buffer in another order, throughout a program."""
    new = replace(old := program.buffers[name], shape=tuple(old.shape[axis] for axis in order))
    return redeclare(replace_accesses(program, name, lambda at: Load(new, tuple(at[axis] for axis in order))), new)


def stored_at(layout: Layout, indices: Iterable[Index]) -> list[Index]:
    """Returns the stored coordinates of the element with these logical ones."""
    logical = {str(coordinate(axis).name): value for axis, value in enumerate(indices)}
    return [substitute(value, logical) for value in layout.indices]


def with_leading_axes(count: int, layout: Layout, rank: int) -> Layout:
    """Extends a layout of `rank` axes to a buffer in which `count` plain axes come before them."""
    indices = (*map(coordinate, range(count)), *stored_at(layout, map(coordinate, range(count, count + rank))))
    return Layout(indices, addresses(count) + layout.roles)
