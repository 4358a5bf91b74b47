"""Computing formulas of Python floats in float32, if the result becomes float32 and only its last bits can change.

One operation on float32 operands gives the same bits in both ways. Longer formulas qualify only if they have a math
function, which may be a few ulp off anyway, and do not magnify its error.
"""

from typing import cast

import numpy as np

from tilewright.frontend.python.builder import Builder
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.expr import Cast, Const, Load, Op, Select, cast_to, const
from tilewright.ir.index import Expr

_MODERATE = 2.0**64
_POSITIVE = ("exp", "exp2", "cosh", "sqrt", "hypot", "erfc", "sigmoid")
_SATURATING = ("erf", "tanh")
"""The functions that tend to -1 and 1."""

_GRID = 2.0**-30
"""A float32 of this size has the spacing that float64 has just below 1."""

_UNCHANGED = ("neg", "abs", "max", "min")


def in_float32(builder: Builder, expr: Expr) -> Expr:
    """Converts a Python float to float32, computing it in float32 where that is allowed."""
    return (None if builder.strict else float32_version(builder, expr)) or cast_to(FLOAT32, expr)


def float32_version(builder: Builder, expr: Expr) -> Expr | None:
    """Returns a float32 version of an expression, or None. Unlike `narrowed`, it also looks into variables."""
    match expr:
        case Op("div", (dividend, Load(buffer) as divisor)) if divisor in builder.singles:
            if isinstance(whole := narrowed(Op("div", (dividend, builder.definitions[buffer.name][0]))), Op):
                return Op("div", (whole.operands[0], builder.singles[divisor]))
    return builder.singles.get(expr) or narrowed(expr)


def narrowed(value: Expr) -> Expr | None:
    """Returns a float32 version of a float64 expression, or None.

    It overflows and underflows only where converting the float64 value would.
    """
    if (exact := _exact(value)) is not None:
        return exact
    match value:
        case Const(number) if 1 / _MODERATE < abs(number) < _MODERATE:
            return const(number, FLOAT32)
        case Select(condition, then, otherwise) if (first := narrowed(then)) and (second := narrowed(otherwise)):
            return Select(condition, first, second)
        case Op("div", (Const(1.0), Op("add", (Const(1.0), Op("exp", (x,))) | (Op("exp", (x,)), Const(1.0))))):
            return (exponent := _exact(x)) and Op("sigmoid", (Op("neg", (exponent,)),))
        case Op("add", (Const(1.0), Op(name, (x,))) | (Op(name, (x,)), Const(1.0))) if name in _SATURATING:
            return _complement(name, _exact(Op("neg", (x,))))
        case Op("sub", (Const(1.0), Op(name, (x,)))) if name in _SATURATING:
            return _complement(name, _exact(x))
        case Op(name, operands) if name not in ("floordiv", "reinterpret"):
            convert = narrowed if name in _UNCHANGED or _is_harmless(value) else _exact
            parts = tuple(map(convert, operands))
            return None if None in parts else Op(name, cast(tuple[Expr, ...], parts))
    return None


def _complement(name: str, x: Expr | None) -> Expr | None:
    """Computes `1 - erf(x)` or `1 - tanh(x)` without cancellation. The result becomes zero where it does in float64."""
    if x is None:
        return None
    if name == "erf":
        gap = Op("erfc", (x,))
    else:
        gap = Op("mul", (const(2, FLOAT32), Op("sigmoid", (Op("mul", (x, const(-2, FLOAT32))),))))
    return Op("sub", (Op("add", (gap, const(_GRID, FLOAT32))), const(_GRID, FLOAT32)))


def _exact(value: Expr) -> Expr | None:
    """Returns a float32 expression with exactly the same value, or None."""
    match value:
        case Cast(_, inner) if np.can_cast(inner.dtype, FLOAT32):
            return inner if inner.dtype == FLOAT32 else Cast(FLOAT32, inner)
        case Const(number) if (single := const(number, FLOAT32)) == Const(number, FLOAT32):
            return single
        case Op("neg" | "abs" as name, (operand,)) if part := _exact(operand):
            return Op(name, (part,))
    return None


def _is_harmless(op: Op) -> bool:
    """Tells whether an operation cannot magnify what its operand has lost to rounding or range."""
    match op.operands:
        case (first, Op("sqrt", (radicand,))) if op.name == "div":  # the root of a float32 is a moderate number
            return bool(_exact(first) and _exact(radicand))
        case (Const(number), other) | (other, Const(number)) if isinstance(other, Op):
            if op.name == "mul":
                return abs(number) <= 1 and _is_bounded(other)
            return op.name == "add" and 0 <= number < _MODERATE and other.name in _POSITIVE
    return False


def _is_bounded(op: Op) -> bool:
    inner = (operand for operand in op.operands if not isinstance(operand, Const))
    if op.name in ("add", "sub"):
        return all(isinstance(operand, Op) and _is_bounded(operand) for operand in inner)
    return op.name in (*_SATURATING, "sin", "cos")
