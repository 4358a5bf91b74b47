"""Computing 16-bit floats in float32 between a kernel's loads and its stores.

Each operator casts its result back to 16 bits. Where a kernel goes on computing with that result, the cast is dropped.
Constants are folded by the same rule. With `strict=True`, each such cast is a `Rounding`.
"""

from collections.abc import Container
from dataclasses import replace
from typing import Any

from tilewright.arrays.terms import Rounding
from tilewright.ir.dtypes import FLOAT32, is_float, is_storage_only
from tilewright.ir.expr import Cast, Load, Select, cast_to
from tilewright.ir.index import Expr
from tilewright.ir.node import rewrite


def without_narrowing(formula: Expr) -> Expr:
    """Drops the casts to 16 bits whose results are only converted again. A `Rounding` becomes a plain cast."""
    return rewrite(skip_narrowing(formula), _plain)


def skip_narrowing(formula: Expr) -> Expr:
    """Drops the same casts, and leaves each `Rounding` as it is."""
    return rewrite(formula, _skip_narrowing)


def always_rounding(formula: Expr) -> Expr:
    """Makes each cast to 16 bits take place."""

    def visit(node: Any) -> Any:
        return Rounding(node.type, node.value) if isinstance(node, Cast) and is_storage_only(node.type) else node

    return rewrite(formula, visit)


def with_wide_loads(formula: Expr, names: Container[str]) -> Expr:
    """Reads some 16-bit buffers as ones that hold their elements in float32."""

    def visit(node: Any) -> Any:
        if isinstance(node, Load) and node.buffer.name in names:
            return Cast(node.dtype, Load(replace(node.buffer, dtype=FLOAT32), node.indices))
        return node

    return rewrite(formula, visit)


def has_excess_precision(formula: Expr) -> bool:
    """Returns whether a formula gives a 16-bit float that is known more precisely than its type holds."""
    return _before_narrowing(formula) is not None


def _skip_narrowing(node: Any) -> Any:
    if not isinstance(node, Cast) or (wide := _before_narrowing(node.value)) is None:
        return node
    return wide if node.type == FLOAT32 else replace(node, value=wide)


def _before_narrowing(value: Expr) -> Expr | None:
    """Returns a 16-bit result in float32, or None if it has no more precision than its type."""
    if not is_storage_only(value.dtype):
        return None
    match value:
        case Rounding():
            return None
        case Cast(_, inner) if is_float(inner.dtype) and not is_storage_only(inner.dtype):
            return cast_to(FLOAT32, inner)
        case Select(condition, then, otherwise):
            first, second = _before_narrowing(then), _before_narrowing(otherwise)
            if first is not None or second is not None:
                first = cast_to(FLOAT32, then) if first is None else first
                second = cast_to(FLOAT32, otherwise) if second is None else second
                return Select(condition, first, second)
    return None


def _plain(node: Any) -> Any:
    return cast_to(node.type, node.value) if isinstance(node, Rounding) else node
