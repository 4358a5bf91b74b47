"""Removes the scalar temporaries of a flat program that only name a value or accumulate an output."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, cast

from tilewright.ir.buffer import Buffer
from tilewright.ir.expr import Cast, Const, Load, Op, Select, can_fail, is_affine
from tilewright.ir.index import Expr, Index, has_data
from tilewright.ir.inlining_limits import has_complex_index
from tilewright.ir.memoization import remembered
from tilewright.ir.node import N, Node, contains, find, height, node_count
from tilewright.ir.sections import sections, shared_buffers
from tilewright.ir.stmt import (
    Body,
    Loop,
    Measure,
    Stmt,
    Store,
    While,
    bodies,
    header,
    jumps_out,
    map_bodies,
    read_by,
    statements,
    touched_by,
    written_by,
)
from tilewright.ir.substitute import replace_accesses, replace_loads
from tilewright.limits import MAX_NESTING

_CHEAP = ("add", "sub", "mul", "neg")
_MAX_OPERATORS = 48
"""A larger value keeps its variable, so that a chain of them does not become one deep expression."""
_MAX_STATEMENTS = 256
"""A longer body is treated in sections, since each scalar costs a search through the statements."""
_MAX_SHARED = 32
"""How many of the scalars that sections share are tried."""


def without_scalars(owner: N) -> N:
    """Removes as many scalar temporaries as possible from a program or a statement."""
    node: Any = map_bodies(owner, lambda body: tuple(map(without_scalars, body)))
    if scalars := [buffer for buffer in getattr(node, "temporaries", ()) if not buffer.shape]:
        used = touched_by(*(body := _without(node.body, scalars)))
        node = replace(node, body=body, temporaries=tuple(b for b in node.temporaries if b.shape or b.name in used))
    return cast(N, node)


def _without(body: Body, scalars: Sequence[Buffer]) -> Body:
    """Removes those that it can of some scalars, which are used nowhere but in this body."""
    if scalars and _is_long(body):
        body, scalars = _in_parts(body, scalars)
    for rule in _inlined, _accumulated_in_place:
        for buffer in scalars:
            if (changed := _apply(rule, body, buffer)) is not None:
                body = changed
    return body


def _in_parts(body: Body, scalars: Sequence[Buffer]) -> tuple[Body, Sequence[Buffer]]:
    """Treats each section or branch with the scalars that it alone uses. Also returns some of the others."""
    if len(body) == 1 and isinstance(body[0], Loop | While):
        return body, ()
    parts = sections(body, _MAX_STATEMENTS, _length, lambda _: 1) if len(body) > 1 else bodies(body[0])
    shared = shared_buffers(parts if len(body) > 1 else [*parts, (header(body[0]),)])

    def treated(part: Body) -> Body:
        own = touched_by(*part) - shared
        return _without(part, [buffer for buffer in scalars if buffer.name in own])

    body = tuple(node for part in parts for node in treated(part)) if len(body) > 1 else (map_bodies(body[0], treated),)
    return body, [buffer for buffer in scalars if buffer.name in shared][:_MAX_SHARED]


def _is_long(body: Body) -> bool:
    return len(body) > _MAX_STATEMENTS or any(map(_holds_long_body, body))


@remembered
def _holds_long_body(node: Stmt) -> bool:
    return any(map(_is_long, bodies(node)))


def _length(node: Stmt) -> int:
    """Weighs a statement for cutting sections. One that holds a long body fills a section."""
    return _MAX_STATEMENTS if _holds_long_body(node) else 1


def _apply(rule: Any, body: Body, buffer: Buffer) -> Body | None:
    """Applies a rule to the shortest run of statements that holds every access to the buffer."""
    users = [n for n, node in enumerate(body) if buffer.name in touched_by(node)]
    if not users:
        return body
    before = body[: users[0]]
    run = body[users[0] : users[-1] + 1]
    after = body[users[-1] + 1 :]
    if len(run) == 1 and not isinstance(run[0], Store | Loop | While):
        outcomes: list[Body | None] = []

        def inside(inner: Body) -> Body:
            outcomes.append(_apply(rule, inner, buffer))
            return outcomes[-1] or ()

        changed = map_bodies(run[0], inside)
        return None if None in outcomes or buffer.name in touched_by(changed) else (*before, changed, *after)
    new: Body | None = None if any(contains(Measure, node) for node in run) else rule(run, buffer)
    return None if new is None else before + new + after


def _inlined(run: Body, buffer: Buffer) -> Body | None:
    """Replaces a variable that is assigned once by its value, where that is safe and costs little."""
    definition, *users = run
    if not isinstance(definition, Store) or definition.buffer != buffer or buffer.name in written_by(*users):
        return None
    value = definition.value
    if len(find(Op, value)) > _MAX_OPERATORS or height(value) > MAX_NESTING // 2 or can_fail(value):
        return None
    readers = [node for node in users if buffer.name in read_by(node)]
    loops = [node for node in statements(*readers) if isinstance(node, Loop | While) and buffer.name in read_by(node)]
    if any(isinstance(loop, Loop) and buffer.name in read_by(*loop.axes) for loop in loops):
        return None
    # The last user may overwrite what the value reads if it is a store, which reads first.
    if read_by(value) & written_by(*(users[:-1] if users and isinstance(users[-1], Store) else users)):
        return None
    if _cost(value) > 2 and (loops or _load_count(readers, buffer) > 1):
        return None
    return tuple(replace_loads(node, buffer.name, lambda _: value) for node in users)


def _load_count(roots: Iterable[Node], buffer: Buffer) -> int:
    readers = (node for node in roots if buffer.name in read_by(node))
    return sum(1 if isinstance(n, Load) and n.buffer == buffer else _load_count(n.children(), buffer) for n in readers)


def _cost(value: Expr) -> float:
    """Counts the cheap operations that it takes to compute a value again."""
    match value:
        case Load(_, indices) if not any(map(has_data, indices)):
            return 0
        case Const():
            return 0
        case Index() if node_count(value) <= _MAX_OPERATORS and not has_complex_index(value):
            return 0
        case Cast(_, inner):
            return _cost(inner)
        case Op(name, operands) if name in _CHEAP:
            return 1 + sum(map(_cost, operands))
        case Select(condition, then, otherwise) if is_affine(condition):
            return 1 + _cost(then) + _cost(otherwise)
    return float("inf")


def _accumulated_in_place(run: Body, buffer: Buffer) -> Body | None:
    """Keeps a variable whose only reader stores it into an array in that element all along."""
    *writers, last = run
    if not isinstance(last, Store) or not last.indices or last.buffer.dtype != buffer.dtype or not writers:
        return None
    if last.buffer.name in touched_by(*writers, last.value) or any(map(has_data, last.indices)) or jumps_out(*run):
        return None
    stores = [node for node in statements(*writers) if isinstance(node, Store)]
    if any(store.buffer != buffer for store in stores) or not any(isinstance(node, Loop) for node in writers):
        return None
    moved = tuple(replace_accesses(node, buffer.name, lambda _: last.target) for node in run)
    return moved[:-1] if last.value == Load(buffer, ()) else moved
