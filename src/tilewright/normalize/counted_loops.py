"""Turns each `while` loop that only counts into a `for` loop, whose subscripts are affine and need no checks.

i = 1                      i = 1
while i < n:               for step in range(n - 1):
    Y[i] = X[i - 1]            Y[step + 1] = X[step]
    i += 1                 i = 1 + max(n - 1, 0)
"""

from collections.abc import Set
from dataclasses import replace
from typing import Any

from tilewright.ir.bounds import Ranges, interval, ranges_of, simplify, size_ranges
from tilewright.ir.buffer import Buffer
from tilewright.ir.expr import Exact, Load, Op, can_fail, is_affine
from tilewright.ir.index import ZERO, Index, ceil_div, greatest, index
from tilewright.ir.names import Names
from tilewright.ir.nests import has_data_bounds
from tilewright.ir.node import N, contains, rewrite, splice
from tilewright.ir.program import MAX_SIZE, Program
from tilewright.ir.stmt import (
    Axis,
    Body,
    Loop,
    Stmt,
    Store,
    While,
    bodies,
    jumps_out,
    map_bodies,
    read_by,
    touched_by,
    written_by,
)
from tilewright.ir.substitute import replace_loads
from tilewright.normalize.subscripts import as_index

_TESTS = {"lt": (1, 0), "le": (1, 1), "gt": (-1, 0), "ge": (-1, 1)}
"""The direction in which each test lets a counter go, and whether it includes the limit."""


def with_counted_loops(flat: Program) -> Program:
    """Converts the loops whose counters take constant steps from an affine start to an affine limit."""
    names = Names(flat)

    def visit(owner: Any, ranges: Ranges) -> Any:
        if not contains(While, owner):
            return owner
        if isinstance(owner, Loop) and not has_data_bounds(owner):
            ranges = {**ranges, **ranges_of(owner.axes)}

        def converted(body: Body) -> Body:
            done: Body = ()
            for node in body:
                done += _counted(node, done, ranges, names) or (node,)
            return done

        old = {node for body in bodies(owner) for node in body}
        owner = map_bodies(owner, converted)
        if isinstance(owner, Program | Loop):
            for loop in (node for node in owner.body if isinstance(node, Loop) and node not in old):
                owner = _with_private_variables(owner, loop)
        return map_bodies(owner, lambda body: tuple(visit(node, ranges) for node in body))

    program: Program = visit(flat, size_ranges(flat))
    unread = read_by(flat) - read_by(program) - {buffer.name for buffer in flat.arguments}
    return _without_stores(program, unread) if unread else program


def _without_stores(owner: N, variables: Set[str]) -> N:
    """Drops the assignments of counters that nothing reads any more, which would stand between the loops of a nest."""

    def visit(node: Stmt) -> Stmt | Body:
        is_dead = isinstance(node, Store) and node.buffer.name in variables and not can_fail(node)
        return () if is_dead else _without_stores(node, variables)

    return map_bodies(owner, lambda body: splice(body, visit))


def _counted(loop: Stmt, before: Body, ranges: Ranges, names: Names) -> Body:
    """Returns a `for` loop and the counter's last assignment, or nothing if the statement is no such `while` loop."""
    match loop:
        case While(Op(test, (Load(buffer, ()) as counter, Index() as limit)), body) if test in _TESTS:
            direction, includes = _TESTS[test]
        case _:
            return ()
    start = next((node for node in reversed(before) if buffer.name in written_by(node)), None)
    steps = [node for node in body if buffer.name in written_by(node)]
    match start, steps:
        case Store(value=Index() as first), [Store(value=Exact(name, (old, by)) | Op(name, (old, by))) as step]:
            size = {"add": direction, "sub": -direction}.get(name, 0) * (isinstance(by, Index) and (by.constant or 0))
        case _:
            return ()
    ends = (end for value in (first, limit) for end in interval(value, ranges))
    is_bounded = is_affine(first) and is_affine(limit) and max(*map(abs, ends), size) <= 16 * MAX_SIZE
    if old != counter or size <= 0 or not is_bounded or jumps_out(loop):
        return ()
    axis = Axis(names.value(buffer.name), ZERO, ceil_div((limit - first) * direction + includes, size))
    inside = {**ranges, **ranges_of([axis])}

    def at(count: Index, nodes: Body) -> Body:
        value = first + count * size * direction
        known = (replace_loads(node, buffer.name, lambda _: value) for node in nodes)
        return tuple(rewrite(node, lambda each: _simplest(each, inside)) for node in known)

    position = body.index(step)
    body = (*at(index(axis.name), body[:position]), *at(index(axis.name) + 1, body[position + 1 :]))
    last = replace(step, value=first + greatest(axis.stop, 0) * size * direction)
    return (Loop((axis,), body, origin=loop.origin), last) if body else (last,)


def _simplest(node: Any, ranges: Ranges) -> Any:
    node = as_index(node, ranges)
    return simplify(node, ranges) if isinstance(node, Index) and not read_by(node) else node


def _with_private_variables(owner: Program | Loop, loop: Loop) -> Program | Loop:
    """Moves the variables of a loop's owner into it, if it alone uses them and each iteration first sets them."""
    elsewhere = touched_by(*(node for node in owner.body if node is not loop))
    own = tuple(each for each in owner.temporaries if each.name not in elsewhere and _is_set_first(each, loop.body))
    body = tuple(replace(loop, temporaries=own) if node is loop else node for node in owner.body)
    return replace(owner, body=body, temporaries=tuple(each for each in owner.temporaries if each not in own))


def _is_set_first(variable: Buffer, body: Body) -> bool:
    first = next((node for node in body if variable.name in touched_by(node)), None)
    if isinstance(first, While):
        is_alone = sum(variable.name in touched_by(node) for node in body) == 1
        return is_alone and variable.name not in read_by(first.condition) and _is_set_first(variable, first.body)
    return not variable.shape and isinstance(first, Store) and variable.name not in read_by(first)
