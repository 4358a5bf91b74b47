"""Parsing the first line of a loop or a block."""

import ast
from collections.abc import Callable, Sequence
from typing import get_args

from tilewright.dialect.expressions import conditions_of, index_of
from tilewright.dialect.literals import literal, python_value
from tilewright.dialect.scope import Scope
from tilewright.dialect.syntax import ParseError, items, keywords, new_name, positional
from tilewright.ir.index import ZERO, Index
from tilewright.ir.intrinsic import Intrinsic
from tilewright.ir.spelling import LOOPS
from tilewright.ir.stmt import Axis, Block, Iterator, IteratorKind, Loop

IntrinsicLookup = Callable[[str], Intrinsic | None]

_LOOP_KINDS = {spelled: kind for kind, spelled in LOOPS.items()}
_ITERATOR_KINDS: dict[str, IteratorKind] = {f"tw.{kind}": kind for kind in get_args(IteratorKind)}


def loop_header(node: ast.For, scope: Scope) -> Loop:
    """Parses a `for` line into a loop with an empty body."""
    call = node.iter
    function = scope.called(node.iter)
    if not isinstance(call, ast.Call) or function not in (*_LOOP_KINDS, "tw.grid"):
        advice = f"A loop runs over {', '.join(_LOOP_KINDS)} or tw.grid."
        raise ParseError(call, f"cannot loop over {ast.unparse(call)}", advice)
    kind = _LOOP_KINDS.get(function, "serial")
    options = keywords(call, ["grain"] if kind == "parallel" else [])
    grain = literal(options["grain"], scope, int) if options else 1
    if grain < 1:
        raise ParseError(call, f"the grain of a parallel loop must be positive, but it is {grain}")
    given = call.args
    thread = None
    if kind == "thread":
        if len(given) < 2:
            raise ParseError(call, "tw.thread takes a hardware axis and bounds", 'Write tw.thread("threadIdx.x", 32).')
        thread = literal(given[0], scope, str)
        given = given[1:]
    spaces = _bounds_by_axis([call] if function == "tw.grid" else given, scope)
    axes: list[Axis] = []
    for name, bounds in zip(_names(node.target, len(spaces), node, scope), spaces, strict=True):
        axes.append(Axis(name, *_bounds(bounds, call, scope)))
        scope = scope.with_variables([name])
    return Loop(tuple(axes), (), kind, thread, grain=grain)


def _bounds_by_axis(given: list[ast.expr], scope: Scope) -> list[list[ast.expr]]:
    """Returns the arguments that bound each axis. There is one axis, unless the only argument is a `tw.grid`."""
    match given:
        case [ast.Call() as grid] if scope.called(grid) == "tw.grid" and positional(grid):
            return [positional(a) if isinstance(a, ast.Call) and scope.called(a) == "range" else [a] for a in grid.args]
    return [given]


def _bounds(given: Sequence[ast.expr], call: ast.Call, scope: Scope) -> tuple[Index, Index]:
    match given:
        case [stop]:
            return ZERO, index_of(stop, scope)
        case [start, stop]:
            return index_of(start, scope), index_of(stop, scope)
    advice = "There is no step: count by one, and scale the variable where it is used."
    raise ParseError(call, f"the bounds in {ast.unparse(call)} must be a stop, or a start and a stop", advice)


def _names(target: ast.expr | None, count: int, node: ast.stmt, scope: Scope) -> list[str]:
    names = [new_name(item) for item in items(target)] if target else []
    if len(names) != count:
        raise ParseError(
            target or node, f"this line needs {count} {'name' if count == 1 else 'names'}, not {len(names)}"
        )
    for position, name in enumerate(names):
        scope.require_free(name, node)
        if name in names[:position]:
            raise ParseError(node, f"{name} is named twice")
    return names


def block_header(node: ast.With, call: ast.Call, scope: Scope, lookup: IntrinsicLookup) -> Block:
    """Parses a `with tw.block(...)` line into a block with an empty body."""
    if not call.args:
        raise ParseError(call, "a block needs a name", 'Write tw.block("name", ...).')
    name = literal(call.args[0], scope, str)
    iterators: list[Iterator] = []
    names = _names(node.items[0].optional_vars, len(call.args) - 1, node, scope)
    for own, argument in zip(names, call.args[1:], strict=True):
        iterators.append(_iterator(own, argument, scope, [iterator.name for iterator in iterators]))
    options = keywords(call, ("where", "copy", "intrinsic"))
    return Block(
        name,
        tuple(iterators),
        (),
        predicate=conditions_of(options["where"], scope) if "where" in options else (),
        copy="copy" in options and literal(options["copy"], scope, bool),
        intrinsic=_intrinsic(options["intrinsic"], scope, lookup) if "intrinsic" in options else None,
    )


def _iterator(name: str, node: ast.expr, scope: Scope, earlier: Sequence[str]) -> Iterator:
    if not isinstance(node, ast.Call) or scope.called(node) not in _ITERATOR_KINDS or len(positional(node)) < 2:
        advice = "Write tw.spatial, tw.reduce or tw.ordered, with a binding and bounds: tw.spatial(4 * a + b, 16)."
        raise ParseError(node, f"{ast.unparse(node)} is not an iterator", advice)
    start, stop = _bounds(node.args[1:], node, scope.with_variables(earlier))
    return Iterator(name, start, stop, index_of(node.args[0], scope), _ITERATOR_KINDS[scope.called(node)])


def _intrinsic(node: ast.expr, scope: Scope, lookup: IntrinsicLookup) -> Intrinsic:
    value = python_value(node, scope)
    found = lookup(value) if isinstance(value, str) else value
    if not isinstance(found, Intrinsic):
        raise ParseError(node, f"{ast.unparse(node)} is not a known intrinsic", "Pass it to tw.parse in intrinsics.")
    return found
