"""Functions of single elements, beyond the IR's own operators. They take terms and arrays alike."""

import math

from tilewright.arrays.terms import A, Number, Term, operator_for, where
from tilewright.ir.dtypes import BOOL, FLOAT64, INT64, DType, is_float, limits
from tilewright.ir.expr import constant_value


def maximum(x: A, y: A | Number) -> A:
    """Takes the greater of two numbers, or a NaN if either is one."""
    return x.apply(operator_for("maximum", x.dtype), y)


def minimum(x: A, y: A | Number) -> A:
    """Takes the lesser of two numbers, or a NaN if either is one."""
    return x.apply(operator_for("minimum", x.dtype), y)


def clip(x: A, low: A | Number | None, high: A | Number | None) -> A:
    """Limits a number to a range. A NaN in `x` stays one, and a limit that is None or NaN has no effect."""
    x = x if low is None else x.apply("max", low)
    return x if high is None else x.apply("min", high)


def _is_rounded_down(x: A, y: A) -> A:
    return x.apply("mod", y).apply("ne", 0) & (x < 0).apply("ne", y < 0)


def divide(x: A, y: A) -> A:
    """Divides as C does: integers are rounded toward zero."""
    return x / y if is_float(x.dtype) else x.apply("floordiv", y) + _is_rounded_down(x, y).astype(x.dtype)


def remainder(x: A, y: A) -> A:
    """Takes the remainder of `divide`, which has the sign of `x`."""
    return x.apply("fmod", y) if is_float(x.dtype) else x - divide(x, y) * y


def power(x: A, y: A) -> A:
    """Raises to a power of any type, and gives the type of `x`."""

    def element(base: Term, exponent: Term) -> Term:
        if (count := constant_value(exponent.expr)) in (2, 3):
            return (base.widened() * base.widened() * (base.widened() if count == 3 else 1)).astype(x.dtype)
        if is_float(x.dtype) == is_float(y.dtype) and x.dtype.itemsize >= y.dtype.itemsize:
            return base.apply("pow", exponent.astype(x.dtype))
        wide = FLOAT64 if is_float(x.dtype) or is_float(y.dtype) else INT64
        return base.astype(wide).apply("pow", exponent.astype(wide)).astype(x.dtype)

    return x.lift(element, x, y)


def sign(x: A) -> A:
    """Gives 1, 0 or -1 by the sign of a number, and NaN for NaN."""
    rest = where(x.apply("eq", 0), 0, x)
    return where(x > 0, 1, rest if x.dtype.kind == "u" else where(x < 0, -1, rest))


def truth(x: A) -> A:
    """Tests whether a number is not zero."""
    return x if x.dtype == BOOL else x.apply("ne", 0)


def log_add_exp(x: A, y: A) -> A:
    """Computes `log(exp(x) + exp(y))` without overflow."""
    gap = where(x.apply("eq", y), 0, -(x - y).apply("abs"))  # equal infinities have no difference
    return maximum(x, y) + gap.apply("exp").apply("log1p")


def log_add_exp2(x: A, y: A) -> A:
    """Computes `log2(2**x + 2**y)` without overflow."""
    gap = where(x.apply("eq", y), 0, -(x - y).apply("abs"))
    return maximum(x, y) + gap.apply("exp2").apply("log1p") * math.log2(math.e)


def heaviside(x: A, at_zero: A) -> A:
    """Gives 0 for a negative number, 1 for a positive one, and NaN for NaN."""
    return where(x > 0, 1, where(x < 0, 0, where(x.apply("eq", 0), at_zero, x)))


def relu(x: A) -> A:
    """Replaces negative numbers by zero."""
    return clip(x, 0, None)


def leaky_relu(x: A, slope: A | Number) -> A:
    """Scales the numbers that are not positive."""
    return where(x > 0, x, x * slope)


def elu(x: A, alpha: float, scale: float, input_scale: float) -> A:
    """Computes the exponential linear unit, which with a `scale` is SELU."""
    return where(x > 0, x * scale, (x * input_scale).apply("expm1") * (alpha * scale))


def softplus(x: A) -> A:
    """Computes `log(1 + exp(x))` without overflow."""
    wide = x.widened()
    return (relu(wide) + wide.apply("abs").apply("neg").apply("exp").apply("log1p")).astype(x.dtype)


def gelu(x: A, by_tanh: bool) -> A:
    """Computes the Gaussian error linear unit, exactly or by its usual approximation."""
    wide = x.widened()
    if by_tanh:
        curve = ((wide * wide * 0.044715 + 1) * wide * math.sqrt(2 / math.pi)).apply("tanh")
    else:
        curve = (wide * math.sqrt(0.5)).apply("erf")
    return (wide * 0.5 * (curve + 1)).astype(x.dtype)


def saturated(x: A, dtype: DType) -> A:
    """Converts a whole number to the nearest of a narrow integer type. NaN becomes the least."""
    low, high = limits(dtype)
    return x.apply("fmax", low).apply("min", high).astype(dtype)
