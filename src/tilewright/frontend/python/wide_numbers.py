"""Python's operations that use more digits than a float64 has."""

import operator
from itertools import product

from tilewright.frontend.python.builder import Builder
from tilewright.ir.dtypes import BOOL, FLOAT64, INT64, is_float
from tilewright.ir.expr import Cast, Exact, Load, Op, Select, Within, cast_to, conjunction, const, disjunction, select
from tilewright.ir.index import Expr, Index, has_data, index

_LARGEST_EXACT = 1 << 53
_LARGEST_STEP = 1 << 16
"""A total of steps up to this would need over 10**11 of them to lose digits as a float."""


def _do(name: str, *operands: Expr | float) -> Expr:
    return Op(name, tuple(each if isinstance(each, Expr) else const(each, FLOAT64) for each in operands))


def exact_comparison(name: str, whole: Expr, real: Expr) -> Expr:
    """Python compares an integer with a float by value, even if converting it would round."""
    rounded, top = cast_to(FLOAT64, whole), const(2.0**63, FLOAT64)
    if_tied = select(
        Op("lt", (real, top)), Op(name, (whole, cast_to(INT64, real))), const(getattr(operator, name)(0, 1), BOOL)
    )
    return select(Op("eq", (rounded, real)), if_tied, Op(name, (rounded, real)))


def product_error(first: Expr, second: Expr) -> Expr:
    """What rounding takes from a product of two floats, by Dekker's method: halves of factors multiply exactly."""

    def halves(value: Expr) -> tuple[Expr, Expr]:
        shifted = _do("mul", value, 2.0**27 + 1)
        high = _do("sub", shifted, _do("sub", shifted, value))
        return high, _do("sub", value, high)

    error = _do("neg", _do("mul", first, second))
    for pair in product(halves(first), halves(second)):
        error = _do("add", error, _do("mul", *pair))
    return error


def integer_quotient(builder: Builder, dividend: Expr, divisor: Expr) -> Expr:
    """Python's `/` on integers, which rounds only once. The quotient of their floats is corrected by its remainder."""
    top, bottom = cast_to(FLOAT64, dividend), cast_to(FLOAT64, divisor)
    quotient = _do("div", top, bottom)
    if not (large := [each for each in (dividend, divisor) if _may_be_large(builder, each)]):
        return quotient
    rest = _do("sub", _do("sub", top, _do("mul", quotient, bottom)), product_error(quotient, bottom))
    rest = _do("sub", _do("add", rest, _conversion_error(dividend)), _do("mul", quotient, _conversion_error(divisor)))
    are_exact = conjunction(_do("lt", _do("abs", cast_to(FLOAT64, each)), _LARGEST_EXACT) for each in large)
    is_final = disjunction([are_exact, _do("eq", top, 0), _do("eq", bottom, 0)])
    return select(is_final, quotient, _do("add", quotient, _do("div", rest, bottom)))


def _conversion_error(value: Expr) -> Expr:
    """What converting an int64 takes from it. Its bits above the lowest eleven convert exactly."""
    value = cast_to(INT64, value)
    low = Op("bitand", (value, index(2047)))
    high = cast_to(FLOAT64, Op("sub", (value, low)))
    return _do("add", _do("sub", high, cast_to(FLOAT64, value)), cast_to(FLOAT64, low))


def _may_be_large(builder: Builder, value: Expr) -> bool:
    """Whether an integer can have more digits than a float. A count cannot, though its type would allow it."""
    if max(map(abs, builder.interval(value))) <= _LARGEST_EXACT:
        return False

    def is_step(expr: Expr) -> bool:
        return max(map(abs, builder.interval(expr))) <= _LARGEST_STEP

    pending, seen = [value], set[Expr]()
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
