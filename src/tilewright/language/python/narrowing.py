"""Python-float arithmetic whose result becomes float32, done in float32 where that loses nothing but last bits."""

from typing import cast

import numpy as np

from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.expr import Cast, Const, Op, Select, const
from tilewright.ir.index import Expr

_MODERATE = 2.0**64
_POSITIVE = ("exp", "exp2", "cosh", "sqrt", "hypot", "abs", "erfc", "sigmoid")
_SATURATING = ("erf", "tanh")
"""These reach -1 and 1, so a sum that cancels is the end of a slope that nobody looks at closely."""

_UNCHANGED = ("neg", "abs", "max", "min")


def narrowed(value: Expr) -> Expr | None:
    """A float32 expression that overflows and underflows only where converting the float64 `value` would."""
    if (exact := _exact(value)) is not None:
        return exact
    match value:
        case Const(number) if 1 / _MODERATE < abs(number) < _MODERATE:
            return const(number, FLOAT32)
        case Select(condition, then, otherwise) if (first := narrowed(then)) and (second := narrowed(otherwise)):
            return Select(condition, first, second)
        case Op("div", (Const(1.0), Op("add", (Const(1.0), Op("exp", (x,))) | (Op("exp", (x,)), Const(1.0))))):
            return (exponent := _exact(x)) and Op("sigmoid", (Op("neg", (exponent,)),))
        case Op(name, operands):
            convert = narrowed if name in _UNCHANGED or _is_harmless(value) else _exact
            parts = tuple(map(convert, operands))
            return None if None in parts else Op(name, cast(tuple[Expr, ...], parts))
    return None


def _exact(value: Expr) -> Expr | None:
    match value:
        case Cast(_, inner) if np.can_cast(inner.dtype, FLOAT32):
            return inner if inner.dtype == FLOAT32 else Cast(FLOAT32, inner)
        case Const(number) if (single := const(number, FLOAT32)) == Const(number, FLOAT32):
            return single
        case Op("neg" | "abs" as name, (operand,)) if part := _exact(operand):
            return Op(name, (part,))
    return None


def _is_harmless(op: Op) -> bool:
    """Whether an operation with a constant cannot magnify what its other operand has lost to rounding or range."""
    match op.operands:
        case (first, Op("sqrt", (radicand,))) if op.name == "div":  # the root of a float32 is a moderate number
            return bool(_exact(first) and _exact(radicand))
        case (Const(number), other) | (other, Const(number)) if isinstance(other, Op):
            if op.name == "mul":
                return abs(number) <= 1 and _is_bounded(other)
            if op.name in ("add", "sub") and abs(number) == 1 and other.name in _SATURATING:
                return True
            return op.name == "add" and 0 <= number < _MODERATE and other.name in _POSITIVE
    return False


def _is_bounded(op: Op) -> bool:
    inner = (operand for operand in op.operands if not isinstance(operand, Const))
    if op.name in ("add", "sub"):
        return all(isinstance(operand, Op) and _is_bounded(operand) for operand in inner)
    return op.name in (*_SATURATING, "sin", "cos")
