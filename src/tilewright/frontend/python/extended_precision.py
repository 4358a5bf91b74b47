"""Python's operations that need more precision than float64 has: comparing and dividing large integers."""

import operator
from itertools import product

from tilewright.frontend.python.builder import Builder
from tilewright.ir.dtypes import BOOL, FLOAT64, INT64, is_float
from tilewright.ir.expr import Cast, Exact, Load, Op, Select, Within, cast_to, conjunction, const, disjunction, select
from tilewright.ir.index import Expr, Index, has_data, index

_LARGEST_EXACT = 1 << 53
_LARGEST_STEP = 1 << 16
"""A total of steps up to this size would need over 10**11 of them to lose digits as a float."""


def _op(name: str, *operands: Expr | float) -> Expr:
    return Op(name, tuple(each if isinstance(each, Expr) else const(each, FLOAT64) for each in operands))


def exact_comparison(name: str, whole: Expr, real: Expr) -> Expr:
    """Compares an integer with a float by value, as Python does, even if converting the integer would round."""
    rounded = cast_to(FLOAT64, whole)
    top = const(2.0**63, FLOAT64)
    if_tied = select(
        Op("lt", (real, top)), Op(name, (whole, cast_to(INT64, real))), const(getattr(operator, name)(0, 1), BOOL)
    )
    return select(Op("eq", (rounded, real)), if_tied, Op(name, (rounded, real)))


def product_error(first: Expr, second: Expr) -> Expr:
    """Returns the rounding error of a product of two floats, by Dekker's method: halves of factors multiply exactly."""

    def halves(value: Expr) -> tuple[Expr, Expr]:
        shifted = _op("mul", value, 2.0**27 + 1)
        high = _op("sub", shifted, _op("sub", shifted, value))
        return high, _op("sub", value, high)

    error = _op("neg", _op("mul", first, second))
    for pair in product(halves(first), halves(second)):
        error = _op("add", error, _op("mul", *pair))
    return error


def integer_quotient(builder: Builder, dividend: Expr, divisor: Expr) -> Expr:
    """Translates `/` on Python integers, which rounds only once.

    The quotient of their floats is corrected by its remainder.
    """
    top, bottom = cast_to(FLOAT64, dividend), cast_to(FLOAT64, divisor)
    quotient = _op("div", top, bottom)
    if not (large := [each for each in (dividend, divisor) if _may_be_large(builder, each)]):
        return quotient
    rest = _op("sub", _op("sub", top, _op("mul", quotient, bottom)), product_error(quotient, bottom))
    rest = _op("sub", _op("add", rest, _conversion_error(dividend)), _op("mul", quotient, _conversion_error(divisor)))
    are_exact = conjunction(_op("lt", _op("abs", cast_to(FLOAT64, each)), _LARGEST_EXACT) for each in large)
    is_final = disjunction([are_exact, _op("eq", top, 0), _op("eq", bottom, 0)])
    return select(is_final, quotient, _op("add", quotient, _op("div", rest, bottom)))


def _conversion_error(value: Expr) -> Expr:
    """Returns the rounding error of converting an int64 to float64.

    Its bits above the lowest eleven convert exactly.
    """
    value = cast_to(INT64, value)
    low = Op("bitand", (value, index(2047)))
    high = cast_to(FLOAT64, Op("sub", (value, low)))
    return _op("add", _op("sub", high, cast_to(FLOAT64, value)), cast_to(FLOAT64, low))


def _may_be_large(builder: Builder, value: Expr) -> bool:
    """Tells whether an integer can have more digits than a float. A counter cannot, though its type would allow it."""
    if max(map(abs, builder.interval(value))) <= _LARGEST_EXACT:
        return False

    def is_step(expr: Expr) -> bool:
        return max(map(abs, builder.interval(expr))) <= _LARGEST_STEP

    pending = [value]
    seen: set[Expr] = set()
    while pending:
        if (expr := pending.pop()) in seen:
            continue
        seen.add(expr)
        match expr:
            case _ if is_float(expr.dtype):
                return True
            case _ if is_step(expr):
                pass
            case Index() if not has_data(expr) and not expr.constant:
                pass
            case Load(buffer, ()) if buffer.name in builder.definitions:
                pending += builder.definitions[buffer.name]
            case Exact("add" | "sub", terms) | Op("add" | "sub", terms) if any(is_step(each) for each in terms):
                pending += terms
            case Select(_, first, second):
                pending += first, second
            case Cast(_, inner) | Within(inner):
                pending.append(inner)
            case _:
                return True
    return False
