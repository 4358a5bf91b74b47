"""Replaces variables, expressions and buffers throughout a subtree."""

from collections.abc import Callable, Mapping, Sequence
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

    def visit(node: Node) -> Node:
        if isinstance(node, Program | Loop | Block) and any(old.name == buffer.name for old in node.temporaries):
            return replace(node, temporaries=tuple(buffer if b.name == buffer.name else b for b in node.temporaries))
        return node.map(visit) if any(old.name == buffer.name for old in temporaries_of(node)) else node

    return cast(N, visit(replace_accesses(root, buffer.name, lambda indices: Load(buffer, indices))))


def transposed(program: Program, name: str, order: Sequence[int]) -> Program:
    """Puts the axes of a dense buffer in another order, throughout a program."""
    new = replace(old := program.buffers[name], shape=tuple(old.shape[axis] for axis in order))
    return redeclare(replace_accesses(program, name, lambda at: Load(new, tuple(at[axis] for axis in order))), new)


def with_leading_axes(count: int, layout: Layout, rank: int) -> Layout:
    """Extends a layout of `rank` axes to a buffer in which `count` plain axes come before them."""
    moved = {str(coordinate(axis).name): coordinate(axis + count) for axis in range(rank)}
    indices = (*map(coordinate, range(count)), *(substitute(value, moved) for value in layout.indices))
    return Layout(indices, addresses(count) + layout.roles)
