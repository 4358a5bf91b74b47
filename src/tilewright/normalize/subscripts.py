"""Gives one assignment to a subscript that a few tests correct at the ends of its axis.

    k = j + d                  k = -j - d if j + d < 0 else j + d
    if k < 0:
        k = -k

The variable can then be inlined, and its conditions are affine.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tilewright.ir.bounds import Ranges, interval, ranges_of, size_ranges
from tilewright.ir.conditions import INDEX_COMPARISONS
from tilewright.ir.dtypes import INT64, limits
from tilewright.ir.expr import Exact, Load, Op, Select, Within, is_affine, select
from tilewright.ir.index import Expr, Index, data_index, greatest, least
from tilewright.ir.nests import has_data_bounds
from tilewright.ir.node import find, rewrite
from tilewright.ir.program import Program
from tilewright.ir.stmt import Body, If, Loop, Stmt, Store, jumps_out, map_bodies, read_by, touched_by
from tilewright.ir.substitute import fold

_MAX_CORRECTIONS = 3
_ARITHMETIC: dict[str, Callable[..., Index]] = {
    "add": Index.__add__,
    "sub": Index.__sub__,
    "mul": Index.__mul__,
    "neg": Index.__neg__,
    "abs": lambda value: greatest(value, -value),
    "max": greatest,
    "min": least,
}


def with_corrected_subscripts(flat: Program) -> Program:
    """Merges the corrections of each variable in a subscript into its first assignment."""
    accesses: list[Load | Store] = [*find(Load, flat), *find(Store, flat)]
    variables = read_by(*(value for access in accesses for value in access.indices))

    def visit(body: Body, ranges: Ranges) -> Body:
        pending = list(body)
        done = []
        while pending:
            node = pending.pop(0)
            if isinstance(node, Store) and node.buffer.name in variables and not node.indices:
                node = _with_corrections(node, pending, ranges)
            inside = (
                {**ranges, **ranges_of(node.axes)} if isinstance(node, Loop) and not has_data_bounds(node) else ranges
            )
            done.append(map_bodies(node, lambda inner, inside=inside: visit(inner, inside)))  # type: ignore[misc]
        return tuple(done)

    return replace(flat, body=visit(flat.body, size_ranges(flat))) if variables else flat


def _with_corrections(store: Store, following: list[Stmt], ranges: Ranges) -> Store:
    """Takes the statements that only correct a variable out of those that follow its assignment."""
    steps: Body = (store,)
    merged = store
    for node in list(following):
        if jumps_out(node) or len(steps) > _MAX_CORRECTIONS:
            break
        if store.buffer.name in touched_by(node):
            steps = (*steps, node)
            if (value := _outcome(steps, store.target, store.target, ranges)) is None:
                break
            merged = replace(store, value=value)
            following.remove(node)
    return merged


def _outcome(body: Body, variable: Load, value: Expr, ranges: Ranges) -> Expr | None:
    """Returns the affine cases of a variable after statements that store nothing else, given its value before."""

    def evaluated(expr: Expr) -> Expr:
        return rewrite(expr, lambda node: value if node == variable else as_index(node, ranges))

    match body:
        case []:
            return value
        case [Store(value=Select(condition, then, otherwise)) as store, *rest]:
            branch = If(condition, (replace(store, value=then),), (replace(store, value=otherwise),))
            return _outcome((branch, *rest), variable, value, ranges)
        case [Store() as store, *rest] if store.target == variable:
            new = evaluated(store.value)
            return _outcome(tuple(rest), variable, new, ranges) if isinstance(new, Index) and is_affine(new) else None
        case [If(condition, then, otherwise), *rest] if is_affine(test := evaluated(condition)):
            first, second = (_outcome((*side, *rest), variable, value, ranges) for side in (then, otherwise))
            return first and second and select(test, first, second)
    return None


def as_index(node: Any, ranges: Ranges) -> Any:
    """Rewrites an operation on indices as an index or a constraint, unless it may overflow or fail."""
    match node:
        case Op(name, operands) | Exact(name, operands) if all(isinstance(each, Index) for each in operands):
            if name in INDEX_COMPARISONS:
                return INDEX_COMPARISONS[name](*map(data_index, operands))
            if name in _ARITHMETIC and _lies_in(result := _ARITHMETIC[name](*operands), *limits(INT64), ranges):
                return result
        case Within(Index() as value, Index((), low), Index((), high)) if _lies_in(value, low, high, ranges):
            return value
    return fold(node)


def _lies_in(value: Index, low: int, high: int, ranges: Ranges) -> bool:
    first, last = interval(value, ranges)
    return low <= first and last <= high
