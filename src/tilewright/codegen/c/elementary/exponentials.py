"""Computes the exponential, and the functions that are made of it.

An argument is split into `n * log(2) + r`. A polynomial gives `exp(r)`, and `n` goes into the result's exponent.
"""

from fractions import Fraction

from tilewright.codegen.c.elementary.coefficients import EXP
from tilewright.codegen.c.elementary.steps import Operand, Steps, Vector
from tilewright.ir.dtypes import FLOAT32

LOG_2 = Fraction("0.69314718055994530941723212145817656807550013436025525")


def exponent_limits(s: Steps) -> tuple[int, int]:
    """Returns the arguments beyond which the exponential is zero, and its half is infinite."""
    return (-104, 90) if s.dtype == FLOAT32 else (-746, 711)


def _reduced(s: Steps, x: Vector, offset: int) -> tuple[Vector, Vector, Vector]:
    """Returns r, n, and bits that end in n plus `offset`."""
    count, bits = s.nearest(x, float(1 / LOG_2), offset)
    for piece in s.pieces(LOG_2, spare_bits=s.info.nexp + 1):
        x = s.fma(count, -piece, x)
    return x, count, bits


def _growth(s: Steps, r: Vector) -> Vector:
    """Computes exp(r) - 1."""
    return s.fma(r * r, s.series(r, EXP), r)


def _scaled(s: Steps, start: Operand, rest: Vector, count: Vector, bits: Vector) -> Vector:
    """Computes `(start + rest) * 2**count`. The bits end in the count plus twice the bias.

    Scaling in two halves, if no instruction does it, reaches subnormal numbers and infinity.
    """
    if scale := s.vectors.exponent_instruction("scale", s.dtype):
        return s.call(scale, rest + start, count)
    half = bits >> 1
    first = s.power_of_two(half)
    return s.fma(rest, first, first * start) * s.power_of_two(bits - half)


def exp_in_parts(s: Steps, x: Vector, offset: int = 0) -> tuple[Vector, Vector]:
    """Returns q and a power of two p, with `exp(x) * 2**offset = (1 + q) * p`. That must be a normal number."""
    r, _, bits = _reduced(s, x, s.bias + offset)
    return _growth(s, r), s.power_of_two(bits)


def exp(s: Steps, x: Vector, tail: Vector | None = None) -> Vector:
    """Computes exp(x + tail)."""
    low, high = exponent_limits(s)
    r, count, bits = _reduced(s, s.min(s.max(x, low), high), 2 * s.bias)
    return _scaled(s, 1, _growth(s, r + tail if tail else r), count, bits)


def long_exp(s: Steps, x: Vector, tail: Vector) -> Vector:
    """Computes exp(x + tail) inside the limits, so closely that a result which is a float comes out exactly."""
    count, bits = s.nearest(x, float(1 / LOG_2), 2 * s.bias)
    high, low = s.pieces(LOG_2)
    r = s.exact_fma(count, -high, x)
    start = 1 + r
    rest = s.fma(r * r, s.series(r, EXP), 1 - start + r)
    return _scaled(s, start, s.fma(s.fma(count, -low, tail), start + rest, rest), count, bits)


def exp2(s: Steps, x: Vector) -> Vector:
    """Computes 2**x."""
    x = s.min(s.max(x, s.info.minexp - s.info.nmant - 2), s.info.maxexp + 1)
    count, bits = s.nearest(x, 1, 2 * s.bias)
    return _scaled(s, 1, _growth(s, (x - count) * float(LOG_2)), count, bits)


def expm1(s: Steps, x: Vector) -> Vector:
    """Computes exp(x) - 1 from its half, whose power of two cannot overflow."""
    q, scale = exp_in_parts(s, s.min(s.max(x, -40), (s.info.maxexp + 0.25) * float(LOG_2)), -1)
    half = s.fma(q, scale, scale - 0.5)
    return s.where(abs(x) < float(s.info.eps) / 4, x, half + half)


def sigmoid(s: Steps, x: Vector) -> Vector:
    """Computes 1 / (1 + exp(-x))."""
    small = exp(s, -abs(x))
    return s.where(x < 0, small, 1) / (1 + small)


def tanh(s: Steps, x: Vector) -> Vector:
    """Computes tanh(x) from exp(2 * x) - 1."""
    size = s.min(abs(x), 20)
    q, scale = exp_in_parts(s, size + size)
    grown = s.fma(q, scale, scale - 1)
    return s.flipped(grown / (grown + 2), x)


def hyperbolic(is_sine: bool, s: Steps, x: Vector) -> Vector:
    """Computes sinh(x) or cosh(x) by the addition theorems. The terms of exp(r) are those of cosh(r) and sinh(r)."""
    size = s.min(abs(x), exponent_limits(s)[1])
    r, count, bits = _reduced(s, size, 2 * s.bias)
    square = r * r
    even = square * s.polynomial(square, EXP[s.dtype][::2])
    odd = s.fma(square * r, s.polynomial(square, EXP[s.dtype][1::2]), r)
    mirrored = s.where(size < 22, s.power_of_two(5 * s.bias - 1 - (bits + bits)), 0)  # 2**(-2 * n - 1)
    sine, cosine = 0.5 - mirrored, 0.5 + mirrored
    own, other = (sine, cosine) if is_sine else (cosine, sine)
    result = _scaled(s, own, s.fma(other, odd, own * even), count, bits)
    return s.flipped(result, x) if is_sine else result
