"""Computes the functions of angles, and those that give an angle or a distance."""

import math
from fractions import Fraction

from tilewright.codegen.c.elementary.coefficients import ARCSIN, ARCTAN, COS, SIN
from tilewright.codegen.c.elementary.steps import Steps, Vector
from tilewright.ir.dtypes import FLOAT32, FLOAT64

_HALF_PI = Fraction("1.57079632679489661923132169163975144209858469968755291")
_LARGEST_ANGLE = {FLOAT32: 2.0**20, FLOAT64: 2.0**45}
"""Beyond this, neighbouring floats are at least half a degree apart, and three pieces of pi are too few."""


def circular(name: str, s: Steps, x: Vector) -> Vector:
    """Computes `sin`, `cos` or `tan`. The three share their first steps, which a C compiler then does once."""
    size = abs(x)
    count, quadrant = s.nearest(size, float(1 / _HALF_PI))
    r = size
    for piece in s.pieces(_HALF_PI, 3):
        r = s.exact_fma(count, -piece, r)
    square = r * r
    sine = s.fma(r * square, s.series(square, SIN), r)
    cosine = s.fma(square, s.series(square, COS), 1)
    odd_sign = quadrant << s.info.bits - 1
    is_odd = odd_sign.has_sign
    if name == "sin":
        value = s.flipped(s.where(is_odd, cosine, sine), quadrant << s.info.bits - 2 ^ x.bits)
    elif name == "cos":
        value = s.flipped(s.where(is_odd, sine, cosine), quadrant << s.info.bits - 2 ^ odd_sign)
    else:
        value = s.flipped(s.where(is_odd, cosine, sine) / s.where(is_odd, sine, cosine), odd_sign ^ x.bits)
    return s.ask_library(size > _LARGEST_ANGLE[s.dtype], value, name, x)


def _turned(s: Steps, eighths: Vector, angle: Vector) -> Vector:
    """Adds up to four eighths of a turn to an angle."""
    high, low = s.pieces(_HALF_PI / 2, spare_bits=2)
    return s.fma(eighths, high, s.fma(eighths, low, angle))


def _arctan_near(s: Steps, r: Vector) -> Vector:
    square = r * r
    return s.fma(r * square, s.series(square, ARCTAN), r)


def arctan(s: Steps, x: Vector) -> Vector:
    """Computes arctan(x) from the nearest of the angles 0, pi / 4 and pi / 2."""
    size = abs(x)
    is_flat, is_steep = size < 0.5, size > 2
    top = s.where(is_flat, size, s.where(is_steep, -1, size - 1))
    bottom = s.where(is_flat, 1, s.where(is_steep, size, size + 1))
    eighths = s.where(is_flat, 0, s.where(is_steep, 2, 1))
    return s.flipped(_turned(s, eighths, _arctan_near(s, top / bottom)), x)


def arctan2(s: Steps, y: Vector, x: Vector) -> Vector:
    """Computes the angle of a point from the nearest axis or diagonal."""
    height, width = abs(y), abs(x)
    is_steep = height > width
    short, long = s.min(height, width), s.max(width, height)
    is_flat = long - short >= short
    scale = s.where(long > 1, 0.5, 1)  # keeps the sum finite
    top = s.where(is_flat, short, (short - long) * scale)
    bottom = s.where(is_flat, long, s.fma(short, scale, long * scale))
    angle = _arctan_near(s, s.where(short.equals(long), 0, top / bottom))
    eighths = s.where(is_flat, s.where(is_steep, 2, 0), 1)
    eighths = s.where(x.has_sign, 4 - eighths, eighths)
    return s.flipped(_turned(s, eighths, s.flipped(angle, is_steep.bits ^ x.bits)), y)


def _arcsin_near(s: Steps, x: Vector) -> tuple[Vector, Vector]:
    """Tells where |x| is over 1/2. Returns arccos(|x|) there, and arcsin(|x|) elsewhere."""
    size = abs(x)
    is_large = size > 0.5
    square = s.where(is_large, s.fma(size, -0.5, 0.5), x * x)
    root = s.sqrt(square)
    r = s.where(is_large, root + root, size)
    return is_large, s.fma(r * square, s.series(square, ARCSIN), r)


def arcsin(s: Steps, x: Vector) -> Vector:
    """Computes arcsin(x)."""
    is_large, angle = _arcsin_near(s, x)
    high, low = s.pieces(_HALF_PI)
    return s.flipped(s.where(is_large, high - (angle - low), angle), x)


def arccos(s: Steps, x: Vector) -> Vector:
    """Computes arccos(x)."""
    is_large, angle = _arcsin_near(s, x)
    eighths = s.where(is_large, s.where(x < 0, 4, 0), 2)
    return _turned(s, eighths, s.flipped(angle, x.bits ^ ~is_large.bits))


def hypot(s: Steps, x: Vector, y: Vector) -> Vector:
    """Computes sqrt(x * x + y * y), in a unit that keeps the squares in range."""
    width, height = abs(x), abs(y)
    short, long = s.min(height, width), s.max(width, height)
    smallest = float(s.info.smallest_normal)
    unit = s.min(s.max(long, smallest), 1 / smallest).bits & s.pattern(math.inf)
    inverse = (2 * s.pattern(1) - unit).floats
    short, long = short * inverse, long * inverse
    length = s.sqrt(s.fma(long, long, short * short)) * unit.floats
    return s.where(width.equals(math.inf) | height.equals(math.inf), math.inf, length)
