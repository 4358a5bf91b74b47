"""Simplifies the control flow of a flat program: jumps become branches, and branches become selects."""

from dataclasses import replace
from typing import Any

from tilewright.ir.bounds import Ranges, ranges_of, simplify
from tilewright.ir.expr import FALSE, TRUE, Constraint, Op, can_fail, is_affine, negation, select
from tilewright.ir.index import Expr
from tilewright.ir.nests import has_data_bounds
from tilewright.ir.node import splice
from tilewright.ir.reductions import reduction_of
from tilewright.ir.stmt import Block, Body, Fail, If, Leave, Loop, Stmt, Store, jump_targets, map_bodies, read_by
from tilewright.ir.substitute import fold

_MAX_MOVES = 64
"""Each one nests the rest of a body a level deeper. Further jumps stay jumps."""


def without_jumps(body: Body, moves: int = _MAX_MOVES) -> Body:
    """Replaces jumps by branches where it can.

    What follows a branch that jumps away moves into its other side, after which many jumps do nothing.
    """
    for position, node in enumerate(body[:-1]):
        if moves and isinstance(node, If) and (_jumps(node.then) or _jumps(node.otherwise)):
            rest = body[position + 1 :]
            moves -= 1
            moved = (
                replace(node, otherwise=node.otherwise + rest)
                if _jumps(node.then)
                else replace(node, then=node.then + rest)
            )
            body = (*body[:position], moved)
            break

    def visit(node: Stmt) -> Stmt | Body:
        node = map_bodies(node, lambda inner: without_jumps(inner, moves))
        if isinstance(node, Block):
            inner = _without_last_jump(node.body, node.name)
            return replace(node, body=inner) if any(node.name in jump_targets(each) for each in inner) else inner
        return node

    return splice(body, visit)


def _jumps(body: Body) -> bool:
    match body[-1:]:
        case [If(_, then, otherwise)]:
            return _jumps(then) and _jumps(otherwise)
        case [Leave() | Fail()]:
            return True
    return False


def _without_last_jump(body: Body, block: str) -> Body:
    match body[-1:]:
        case [Leave(target)] if target == block:
            return body[:-1]
        case [If() as branch]:
            return (*body[:-1], map_bodies(branch, lambda side: _without_last_jump(side, block)))
    return body


def without_constant_tests(body: Body, ranges: Ranges) -> Body:
    """Removes the conditions that always hold, or never do, inside their loops."""

    def expression(node: Any) -> Any:
        return simplify(node, ranges) if isinstance(node, Constraint) else fold(node.map(expression))

    def visit(node: Stmt) -> Stmt | Body:
        if isinstance(node, Store):
            return node.map(expression)
        inside = {**ranges, **ranges_of(node.axes)} if isinstance(node, Loop) and not has_data_bounds(node) else ranges
        node = map_bodies(node, lambda inner: without_constant_tests(inner, inside))
        if not isinstance(node, If):
            return node
        condition = expression(node.condition)
        if condition in (TRUE, FALSE):
            return node.then if condition == TRUE else node.otherwise
        return replace(node, condition=condition)

    return splice(body, visit)


def with_selects(body: Body) -> Body:
    """Turns branches that only choose what one element gets into a single store."""
    result: list[Stmt] = []
    for node in body:
        node = map_bodies(node, with_selects)
        if isinstance(node, If) and not node.then:
            node = replace(node, condition=negation(node.condition), then=node.otherwise, otherwise=())
        match node, result[-1:]:
            case If(condition, [Store() as first], [Store() as second]), _ if first.target == second.target:
                node = replace(
                    first, value=select(condition, first.value, second.value), origin=first.origin or node.origin
                )
            case If(condition, [Store() as store], []), _ if extremum := _extremum(condition, store):
                node = replace(store, value=extremum)
            case If(condition, [Store() as store], []), [Store() as default] if _overrides(condition, store, default):
                node = replace(store, value=select(condition, store.value, default.value))
                result.pop()
            case If(condition, [Store(indices=()) as store], []), _ if total := _masked_sum(condition, store):
                node = replace(store, value=total)
            case If(condition, [], []), _ if is_affine(condition):
                continue
        result.append(node)
    return tuple(result)


def _extremum(condition: Expr, store: Store) -> Expr | None:
    """Recognizes `if x > best: best = x`, which is exactly Python's `best = max(best, x)`."""
    match condition:
        case Op("gt" | "lt" as name, operands) if operands in (
            (store.value, store.target),
            (store.target, store.value),
        ):
            greater = (name == "gt") == (operands[0] == store.value)
            return Op("max" if greater else "min", (store.target, store.value))
    return None


def _masked_sum(condition: Expr, store: Store) -> Expr | None:
    """Rewrites `if test: total += x` to add the identity where the test fails."""
    reduction = reduction_of(store)
    if is_affine(condition) or not reduction or reduction.combiner != "add" or store.buffer.name in read_by(condition):
        return None
    return Op("add", (store.target, select(condition, reduction.term, reduction.identity)))


def _overrides(condition: Expr, store: Store, default: Store) -> bool:
    unread = store.buffer.name not in read_by(condition, store.value, *store.indices)
    return store.target == default.target and unread and not can_fail(default)
