"""Computing 16-bit floats in float32 between a kernel's loads and its stores.

Each operator casts its result back to 16 bits. Where a kernel goes on computing with that result, the cast is dropped.
"""

from dataclasses import replace
from typing import Any

from tilewright.ir.dtypes import FLOAT32, is_float, is_storage_only
from tilewright.ir.expr import Cast, Select, cast_to
from tilewright.ir.index import Expr
from tilewright.ir.node import record, rewrite


@record
class Rounding(Cast):
    """A cast to 16 bits that the model asks for, and that therefore always takes place."""


def without_narrowing(formula: Expr) -> Expr:
    """Drops the casts to 16 bits whose results are only converted again. A `Rounding` becomes a plain cast."""
    return rewrite(rewrite(formula, _skip_narrowing), _plain)


def _skip_narrowing(node: Any) -> Any:
    if not isinstance(node, Cast) or (wide := _before_narrowing(node.value)) is None:
        return node
    return wide if node.type == FLOAT32 else replace(node, value=wide)


def _before_narrowing(value: Expr) -> Expr | None:
    """A 16-bit result in float32, or None if it has no more precision than its type."""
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
