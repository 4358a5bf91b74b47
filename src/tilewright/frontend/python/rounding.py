"""Rounding to integers and to decimal digits, in which Python and NumPy differ."""

import math
from functools import partial

from tilewright.frontend.complex.expressions import complex_operation
from tilewright.frontend.python.arithmetic import math_function, operate, to_type, ufunc
from tilewright.frontend.python.arrays import fixed_index, steady
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.conversions import fold_call, truth
from tilewright.frontend.python.extended_precision import product_error
from tilewright.frontend.python.mixed_types import by_cases, conditional_value
from tilewright.frontend.python.registry import handles
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import Scalar, Value, has_complex, is_known, number, scalar, type_of
from tilewright.ir.dtypes import BOOL, INT64, is_complex, is_float
from tilewright.ir.expr import conjunction

_MAX_DIGITS = 22
"""Up to here, a power of ten is a float64."""


def to_integer(name: str, builder: Builder, value: Value, /) -> Value:
    """Translates `math.floor`, `math.ceil`, `math.trunc` or `round` without digits, which return Python integers."""

    def one(each: Value) -> Value:
        if is_known(each):
            return fold_call(round if name == "rint" else getattr(math, name), each)
        is_whole = not is_float(scalar(each).dtype)
        return to_type(builder, each if is_whole else math_function(builder, name, each), INT64, True)

    return by_cases(builder, one, value)


@handles(round)
def _round(builder: Builder, /, number: Value, ndigits: Value = None) -> Value:
    if has_complex(number):
        raise Refusal("round takes no complex number", "Use np.round.")
    if ndigits is None:
        return to_integer("rint", builder, number)
    if is_known(number) and is_known(ndigits):
        return fold_call(round, number, ndigits)
    digits, scale = rounding_scale(builder, ndigits)

    def one(value: Value) -> Value:
        if not type_of(value).python:
            return round_as_numpy(builder, digits, scale, value)
        return (_round_float if is_float(type_of(value).dtype) else _round_integer)(builder, digits, scale, value)

    return by_cases(builder, one, steady(builder, scalar(number)))


def rounding_scale(builder: Builder, given: Value) -> tuple[Value, Value]:
    """Returns the number of digits, and ten to the power of its absolute value."""
    digits = number(fixed_index(builder, given, "the number of digits"))
    size = operate(builder, "abs", digits)
    problem = f"a kernel rounds to at most {_MAX_DIGITS} digits on either side of the point"
    builder.check(truth(operate(builder, "le", size, _MAX_DIGITS)), "range", problem)
    scale: Value = 1.0
    size = size if is_known(size) else Scalar(builder.keep("digits", size.expr), True)
    for bit in range(_MAX_DIGITS.bit_length()):
        is_set = truth(operate(builder, "bitand", size, 1 << bit))
        scale = operate(builder, "mul", scale, conditional_value(builder, is_set, float(10 ** (1 << bit)), 1.0))
    return digits, steady(builder, scale)


def round_as_numpy(builder: Builder, digits: Value, scale: Value, value: Value) -> Value:
    """Rounds as NumPy does: it scales, rounds to an integer and scales back, with a rounding error in each step."""
    do = partial(operate, builder)
    dtype = type_of(value).dtype
    if dtype == BOOL:
        raise Refusal("np.round is not supported for bool", "Convert it to a float first.")
    value = Scalar(scalar(value).expr, False)
    rint = partial(ufunc, builder, "rint")
    if is_complex(dtype):
        parts = (number(complex_operation(name, value.expr), False) for name in ("real", "imag"))
        rounded = (scalar(round_as_numpy(builder, digits, scale, part)).expr for part in parts)
        return number(complex_operation("complex", *rounded), False)
    if is_known(digits) and digits == 0:
        return rint(value) if is_float(dtype) else value
    to_tens = to_type(builder, do("mul", rint(do("div", value, scale)), scale), dtype, False)
    to_tenths = do("div", rint(do("mul", value, scale)), scale) if is_float(dtype) else value
    return conditional_value(builder, truth(do("lt", digits, 0)), to_tens, to_tenths)


def _round_integer(builder: Builder, digits: Value, scale: Value, value: Value) -> Value:
    """Translates Python's `round` of an integer. A tie goes to the even multiple."""
    do = partial(operate, builder)
    value = to_type(builder, value, INT64, True)
    if is_known(digits) and digits >= 0:
        return value
    unit = to_type(builder, scale, INT64, True)
    count, rest = do("floordiv", value, unit), do("mod", value, unit)
    goes_up = do("gt", do("add", do("mul", rest, 2), do("bitand", count, 1)), unit)
    return conditional_value(builder, truth(do("lt", digits, 0)), do("mul", do("add", count, goes_up), unit), value)


def _round_float(builder: Builder, digits: Value, scale: Value, value: Value) -> Value:
    """Translates Python's `round` of a float, which rounds the float's exact value.

    Scaling the value rounds it once. That matters only where the scaled value looks like a tie, which the error of the
    scaling then decides.
    """
    do, call = partial(operate, builder), partial(math_function, builder)

    def result(scaled: Value, error: Value, back: str) -> Value:
        error = steady(builder, error)
        nearest = call("rint", scaled)
        is_tie = do("eq", call("abs", do("sub", scaled, nearest)), 0.5)
        decided = call("copysign", do("add", scaled, call("copysign", 0.5, error)), scaled)
        whole = conditional_value(builder, conjunction([truth(is_tie), truth(error)]), decided, nearest)
        return conditional_value(builder, truth(do("lt", call("abs", scaled), 2.0**53)), do(back, whole, scale), value)

    def error_of(factor: Value) -> Value:
        return number(product_error(scalar(factor).expr, scalar(scale).expr))

    product, quotient = (steady(builder, do(name, value, scale)) for name in ("mul", "div"))
    to_tenths = result(product, error_of(value), "div")
    rest = do("sub", do("sub", value, do("mul", quotient, scale)), error_of(quotient))
    return conditional_value(builder, truth(do("lt", digits, 0)), result(quotient, rest, "mul"), to_tenths)
