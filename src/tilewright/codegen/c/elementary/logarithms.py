"""Computes the logarithms, and the functions that are made of them or that also take a float apart.

An argument is split into `(1 + f) * 2**e`, with f from -1/4 to 1/2.
"""

import math
from fractions import Fraction

from tilewright.codegen.c.elementary.coefficients import ARCTANH, CBRT, LOG, LONG_ARCTANH
from tilewright.codegen.c.elementary.exponentials import LOG_2, exponent_limits, long_exp
from tilewright.codegen.c.elementary.steps import Steps, Vector
from tilewright.ir.dtypes import FLOAT32

LOG_10 = Fraction("2.30258509299404568401799145468436420760110148862877298")


def _split(s: Steps, x: Vector) -> tuple[Vector, Vector]:
    """Returns f and e. Where the logarithm is not finite, e is that logarithm."""
    mantissa, exponent = (s.vectors.exponent_instruction(name, s.dtype) for name in ("mantissa", "exponent"))
    if mantissa and exponent:
        digits = s.call(mantissa, x)
        return digits - 1, s.call(exponent, x) - s.call(exponent, digits)
    width = s.info.nmant
    unit = 2.0**width
    is_tiny = x < float(s.info.smallest_normal)
    bits = s.where(is_tiny, x * unit, x).bits + (s.pattern(1) - s.pattern(0.75))
    f = ((bits & (1 << width) - 1) + s.pattern(0.75)).floats - 1
    e = (bits >> width | s.pattern(unit)).floats - s.where(is_tiny, unit + s.bias + width, unit + s.bias)
    unusual = s.where(x.equals(0), -math.inf, s.where(x < 0, math.nan, x))
    return f, s.where((x > 0) & (x < math.inf), e, unusual)


def _curvature(s: Steps, f: Vector) -> tuple[Vector, Vector]:
    """Returns two factors of log(1 + f) - f. For float64, log(1 + f) is 2 * arctanh(f / (2 + f))."""
    if s.dtype == FLOAT32:
        return f * f, s.series(f, LOG)
    ratio = f / (2 + f)
    square = ratio * ratio
    return ratio, s.fma(square, s.series(square, ARCTANH), -f)


def log(s: Steps, x: Vector, tail: Vector | None = None, doublings: Vector | None = None) -> Vector:
    """Computes `log(x * 2**doublings) + tail`, for a tail that is a rounding error."""
    f, e = _split(s, x)
    e = e + doublings if doublings else e
    high, low = s.pieces(LOG_2, spare_bits=s.info.nexp + 1)
    return s.fma(e, high, f + s.fma(*_curvature(s, f), s.fma(e, low, tail) if tail else e * low))


def log_to_base(log_of_base: Fraction, s: Steps, x: Vector) -> Vector:
    """Computes log2(x) or log10(x), which is exact for the powers of the base."""
    f, e = _split(s, x)
    factor, factor_low = s.pieces(1 / log_of_base)
    first, second = _curvature(s, f)
    rest = s.fma(first * factor, second, f * factor_low)
    if log_of_base == LOG_2:
        return e + s.fma(f, factor, rest)
    high, low = s.pieces(LOG_2 / log_of_base, spare_bits=s.info.nexp + 1)
    return s.fma(e, high, s.fma(f, factor, s.fma(e, low, rest)))


def _log_of_one_plus(s: Steps, x: Vector, doublings: Vector | None = None) -> Vector:
    total = 1 + x
    tail = (x - (total - 1)) / total
    return log(s, total, s.max(-1, tail), doublings)  # the maximum drops the NaN from a total of 0 or infinity


def log1p(s: Steps, x: Vector) -> Vector:
    """Computes log(1 + x)."""
    return (_log_of_one_plus(s, x).bits | (x.bits & s.sign_bit)).floats


def _area(s: Steps, x: Vector, beyond_one: Vector) -> Vector:
    """Computes log(1 + beyond_one), or log(2 * x) where x is so large that the former may have overflowed."""
    is_large = x > 1 / float(s.info.eps)
    return _log_of_one_plus(s, s.where(is_large, x, beyond_one), s.where(is_large, 1, 0))


def arcsinh(s: Steps, x: Vector) -> Vector:
    """Computes log(x + sqrt(x * x + 1))."""
    size = abs(x)
    return s.flipped(_area(s, size, s.fma(size, size / (1 + s.sqrt(s.fma(x, x, 1))), size)), x)


def arccosh(s: Steps, x: Vector) -> Vector:
    """Computes log(x + sqrt(x * x - 1))."""
    gap = s.max(x, 0) - 1
    return _area(s, x, gap + s.sqrt(s.fma(gap, gap, gap + gap)))


def arctanh(s: Steps, x: Vector) -> Vector:
    """Computes log((1 + x) / (1 - x)) / 2."""
    size = s.min(abs(x), 2)
    return s.flipped(0.5 * _log_of_one_plus(s, (size + size) / (1 - size)), x)


def _long_log(s: Steps, f: Vector, e: Vector) -> tuple[Vector, Vector]:
    """Computes a logarithm with ten more bits, as a sum. The first two terms of the series keep their errors."""
    inverse = 1 / (2 + f)
    ratio = f * inverse
    twice = ratio + ratio
    ratio_low = s.exact_fma(-ratio, f, f - twice) * inverse
    square = ratio * ratio
    cube = square * ratio
    cube_low = s.fma(s.exact_fma(ratio, ratio, -square), ratio, s.exact_fma(square, ratio, -cube))
    factor, factor_low = s.pieces(Fraction(2, 3))
    near = s.fma(cube, factor, twice)
    rest = s.fma(cube_low, factor, s.exact_fma(cube, factor, twice - near))
    rest = s.fma(ratio_low, s.polynomial(square, [2] * (2 if s.dtype == FLOAT32 else 3)), rest)
    rest = s.fma(cube, s.fma(square, s.series(square, LONG_ARCTANH), factor_low), rest)
    high, low = s.pieces(LOG_2, spare_bits=s.info.nexp + 1)
    total = s.fma(e, high, near)
    return total, s.fma(e, low, rest) + (s.fma(e, high, -total) + near)


def power(s: Steps, x: Vector, y: Vector) -> Vector:
    """Computes exp(y * log(x))."""
    size = abs(x)
    rough, rest = _long_log(s, *_split(s, size))
    high = rough + rest
    product = y * high
    tail = s.fma(y, rough - high + rest, s.exact_fma(y, high, -product))
    result = long_exp(s, product, tail)
    is_moderate = abs(product + tail) < -exponent_limits(s)[0]
    with s.rarely(~is_moderate | (x < 0)):
        trend = y * rough
        value = s.where(is_moderate, result, s.where(trend < 0, 0, trend * math.inf))
        value = s.where(y.equals(0) | x.equals(1) | (size.equals(1) & y.equals(y)), 1, value)
        is_whole = _is_whole(s, abs(y))
        value = s.flipped(value, x.has_sign & is_whole & ~_is_whole(s, 0.5 * abs(y)))
        s.assign(result, s.where((x < 0) & (size < math.inf) & ~is_whole, math.nan, value))
    return result


def _is_whole(s: Steps, size: Vector) -> Vector:
    large = 2.0**s.info.nmant
    return (size >= large) | (size + large - large).equals(size)


def cbrt(s: Steps, x: Vector) -> Vector:
    """Computes a cube root by one step of Halley's method, from a guess whose square is exact."""
    f, e = _split(s, abs(x))
    count, bits = s.nearest(e, 1 / 3, s.bias)
    left = s.fma(count, -3, e)

    def raised(base: float) -> Vector:  # to the power -1, 0 or 1 that is left
        return s.polynomial(left, [1, (base - 1 / base) / 2, (base + 1 / base) / 2 - 1])

    cube = (1 + f) * raised(2)
    guess = s.head(s.series(f, CBRT) * raised(2 ** (1 / 3)))
    square = guess * guess
    step = s.exact_fma(square, -guess, cube) / s.fma(square, guess + guess, cube)
    root = s.flipped(guess * s.power_of_two(bits), x)
    return s.where(left.equals(left), s.fma(root, step, root), x)
