"""Functions of single elements, beyond the IR's own operators. They take terms and tensors alike."""

import math

from tilewright.arrays.terms import A, Number, Term, number, where
from tilewright.ir.dtypes import FLOAT64, INT64, DType, is_float, limits
from tilewright.ir.expr import constant_value


def maximum(x: A, y: A | Number) -> A:
    return x.apply("maximum" if is_float(x.dtype) else "max", y)


def minimum(x: A, y: A | Number) -> A:
    return x.apply("minimum" if is_float(x.dtype) else "min", y)


def clip(x: A, low: A | Number | None, high: A | Number | None) -> A:
    """A NaN in `x` stays one."""
    x = x if low is None else x.apply("max", low)
    return x if high is None else x.apply("min", high)


def _is_rounded_down(x: A, y: A) -> A:
    return x.apply("mod", y).apply("ne", 0) & (x < 0).apply("ne", y < 0)


def divide(x: A, y: A) -> A:
    """Integers are rounded toward zero."""
    return x / y if is_float(x.dtype) else x.apply("floordiv", y) + _is_rounded_down(x, y).astype(x.dtype)


def remainder(x: A, y: A) -> A:
    """With the sign of `x`."""
    return x.apply("fmod", y) if is_float(x.dtype) else x - divide(x, y) * y


def power(x: A, y: A) -> A:
    """In the type of `x`."""

    def element(base: Term, exponent: Term) -> Term:
        if (count := constant_value(exponent.expr)) in (2, 3):
            return (base.widened() * base.widened() * (base.widened() if count == 3 else 1)).astype(x.dtype)
        if is_float(x.dtype) == is_float(y.dtype) and x.dtype.itemsize >= y.dtype.itemsize:
            return base.apply("pow", exponent.astype(x.dtype))
        wide = FLOAT64 if is_float(x.dtype) or is_float(y.dtype) else INT64
        return base.astype(wide).apply("pow", exponent.astype(wide)).astype(x.dtype)

    return x.lift(element, x, y)


def sign(x: A) -> A:
    return where(x > 0, x.lift(lambda _: number(1, x.dtype), x), where(x < 0, -1, x.apply("abs")))


def softplus(x: A) -> A:
    wide = x.widened()
    return (clip(wide, 0, None) + wide.apply("abs").apply("neg").apply("exp").apply("log1p")).astype(x.dtype)


def gelu(x: A, by_tanh: bool) -> A:
    wide = x.widened()
    if by_tanh:
        curve = ((wide * wide * 0.044715 + 1) * wide * math.sqrt(2 / math.pi)).apply("tanh")
    else:
        curve = (wide * math.sqrt(0.5)).apply("erf")
    return (wide * 0.5 * (curve + 1)).astype(x.dtype)


def saturated(x: A, dtype: DType) -> A:
    """A whole number in a narrow integer type. NaN becomes the least."""
    low, high = limits(dtype)
    return x.apply("fmax", low).apply("min", high).astype(dtype)
