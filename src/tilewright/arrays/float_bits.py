"""The functions of single numbers that work on their bits."""

import math

import numpy as np

from tilewright.arrays.terms import Term, where
from tilewright.errors import require
from tilewright.ir.dtypes import DTYPES, FLOAT32, FLOAT64, INT32, INT64, DType, is_float, reinterpreted
from tilewright.ir.expr import Op


def viewed(x: Term, dtype: DType) -> Term:
    """Takes the bits of a number for another type of the same width."""
    if is_float(x.dtype) == is_float(dtype):
        return x.astype(dtype)
    real = x.dtype if is_float(x.dtype) else dtype
    require(real in (FLOAT32, FLOAT64), f"the bits of {real} are not accessible")
    source = x if is_float(x.dtype) else x.astype(reinterpreted(real))
    return Term(Op("reinterpret", (source.expr,))).astype(dtype)


def _bits(x: Term) -> Term:
    return viewed(x, reinterpreted(x.dtype))


def _clipped(x: Term, low: int, high: int) -> Term:
    return x.apply("max", low).apply("min", high)


def ldexp(x: Term, exponent: Term) -> Term:
    """Computes `x * 2**exponent` in three products, of which only the last can round."""
    info = np.finfo(x.dtype)
    bias = info.maxexp - 1
    total = _clipped(exponent.astype(INT64), -3 * (bias - 1), 3 * bias).astype(reinterpreted(x.dtype))
    last, last_two = _clipped(total, 1 - bias, bias), _clipped(total, 2 - 2 * bias, 2 * bias)
    for part in total - last_two, last_two - last, last:
        x = x * viewed((part + bias).apply("lshift", info.nmant), x.dtype)
    return x


def frexp(x: Term) -> tuple[Term, Term]:
    """Splits a number into a mantissa from 1/2 to 1 and an exponent. Zero, infinity and NaN have the exponent 0."""
    info = np.finfo(x.dtype)
    is_tiny = abs(x) < float(info.smallest_normal)
    bits = _bits(where(is_tiny, x * 2.0**info.nmant, x))
    exponent = (bits.apply("rshift", info.nmant) & 2 * info.maxexp - 1) - (info.maxexp - 2)
    mantissa = viewed(bits - exponent.apply("lshift", info.nmant), x.dtype)
    is_ordinary = (abs(x) > 0) & (abs(x) < math.inf)
    exponent = where(is_tiny, exponent - info.nmant, exponent)
    return where(is_ordinary, mantissa, x), where(is_ordinary, exponent, 0).astype(INT32)


def modf(x: Term) -> tuple[Term, Term]:
    """Splits a number into its fraction and its whole part, which both have its sign."""
    whole = x.apply("trunc")
    return where(x.apply("isinf"), 0, x - whole).apply("copysign", x), whole


def next_after(x: Term, goal: Term) -> Term:
    """Returns the neighbouring float in the direction of another."""
    start = where(x.apply("eq", 0), x.apply("copysign", goal), x)
    moves_out = (x < goal).apply("ne", start.apply("signbit"))
    neighbour = viewed(where(moves_out, _bits(start) + 1, _bits(start) - 1), x.dtype)
    return where((x < goal) | (x > goal), neighbour, where(x.apply("isnan"), x, goal))


def spacing(x: Term) -> Term:
    """Returns the step to the next float away from zero."""
    return viewed(_bits(x + 0) + 1, x.dtype) - x


def bit_count(x: Term) -> Term:
    """Counts the ones in an integer's absolute value, by adding ever longer groups of bits."""
    width = 8 * x.dtype.itemsize
    ones = (1 << width) - 1
    count = (abs(x) if x.dtype.kind == "i" else x).astype(DTYPES[f"uint{width}"])
    count = count - (count.apply("rshift", 1) & ones // 3)
    count = (count & ones // 5) + (count.apply("rshift", 2) & ones // 5)
    count = (count + count.apply("rshift", 4)) & ones // 17
    return (count * (ones // 255)).apply("rshift", width - 8).astype(DTYPES["uint8"])
