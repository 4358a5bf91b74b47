"""Removing the scalar temporaries of a flat program that only name a value or accumulate an output."""

from dataclasses import replace
from typing import Any, cast

from tilewright.ir.buffer import Buffer
from tilewright.ir.expr import Cast, Const, Load, Op, Select, can_fail, is_affine
from tilewright.ir.index import Expr, Index, has_data
from tilewright.ir.node import N, find
from tilewright.ir.stmt import (
    Axis,
    Body,
    Loop,
    Store,
    While,
    escapes,
    map_bodies,
    read_by,
    statements,
    touched_by,
    written_by,
)
from tilewright.ir.substitute import exchange, redirect

_CHEAP = ("add", "sub", "mul", "neg")
_MAX_OPERATORS = 48
"""A larger value keeps its variable, so that a chain of them does not become one deep expression."""


def without_scalars(owner: N) -> N:
    """A program or statement with as few scalar temporaries as possible."""
    node: Any = map_bodies(owner, lambda body: tuple(map(without_scalars, body)))
    for rule in _inlined, _accumulated_in_place:
        for buffer in getattr(node, "temporaries", ()):
            if not buffer.shape and (body := _apply(rule, node.body, buffer)) is not None:
                node = replace(node, body=body, temporaries=tuple(b for b in node.temporaries if b != buffer))
    return cast(N, node)


def _apply(rule: Any, body: Body, buffer: Buffer) -> Body | None:
    """Applies a rule to the shortest run of statements that holds every access to the buffer."""
    users = [n for n, node in enumerate(body) if buffer.name in touched_by(node)]
    if not users:
        return body
    before, run, after = body[: users[0]], body[users[0] : users[-1] + 1], body[users[-1] + 1 :]
    if len(run) == 1 and not isinstance(run[0], Store | Loop | While):
        outcomes: list[Body | None] = []

        def inside(inner: Body) -> Body:
            outcomes.append(_apply(rule, inner, buffer))
            return outcomes[-1] or ()

        changed = map_bodies(run[0], inside)
        return None if None in outcomes or buffer.name in touched_by(changed) else (*before, changed, *after)
    new: Body | None = rule(run, buffer)
    return None if new is None else before + new + after


def _inlined(run: Body, buffer: Buffer) -> Body | None:
    definition, *users = run
    if not isinstance(definition, Store) or definition.buffer != buffer or buffer.name in written_by(*users):
        return None
    value, variable = definition.value, definition.target
    if (
        len(find(Op, value)) > _MAX_OPERATORS
        or can_fail(value)
        or any(buffer.name in read_by(axis) for axis in find(Axis, *users))
    ):
        return None
    # The last user may overwrite what the value reads if it is a store, which reads first.
    if read_by(value) & written_by(*(users[:-1] if users and isinstance(users[-1], Store) else users)):
        return None
    repeated = any(isinstance(node, Loop | While) and buffer.name in read_by(node) for node in statements(*users))
    if (repeated or find(Load, *users).count(variable) > 1) and _cost(value) > 2:
        return None
    return tuple(exchange(node, variable, value) for node in users)


def _cost(value: Expr) -> float:
    """The number of cheap operations that it takes to compute a value again."""
    match value:
        case Load(_, indices) if not any(map(has_data, indices)):
            return 0
        case Const() | Index():
            return 0
        case Cast(_, inner):
            return _cost(inner)
        case Op(name, operands) if name in _CHEAP:
            return 1 + sum(map(_cost, operands))
        case Select(condition, then, otherwise) if is_affine(condition):
            return 1 + _cost(then) + _cost(otherwise)
    return float("inf")


def _accumulated_in_place(run: Body, buffer: Buffer) -> Body | None:
    """A variable whose only reader stores into an array can live in that element all along."""
    *writers, last = run
    if not isinstance(last, Store) or not last.indices or last.buffer.dtype != buffer.dtype or not writers:
        return None
    if last.buffer.name in touched_by(*writers, last.value) or any(map(has_data, last.indices)) or escapes(*run):
        return None
    stores = [node for node in statements(*writers) if isinstance(node, Store)]
    if any(store.buffer != buffer for store in stores) or not any(isinstance(node, Loop) for node in writers):
        return None
    moved = tuple(redirect(node, buffer.name, lambda _: last.target) for node in run)
    return moved[:-1] if last.value == Load(buffer, ()) else moved
