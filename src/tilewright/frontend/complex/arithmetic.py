"""Arithmetic on the two parts of complex numbers, in the steps that NumPy and CPython take.

The formulas have no branches, so that they vectorize, and may repeat a term, which is later computed only once.
"""

import math
from dataclasses import dataclass

import numpy as np

from tilewright.arrays.terms import Term, number, where

_WHOLE_POWERS = 100
"""Up to about this exponent, NumPy and CPython raise to a whole power by repeated squaring."""


@dataclass(frozen=True)
class Pair:
    """A complex number as two real terms."""

    real: Term
    imag: Term

    def __add__(self, other: "Pair") -> "Pair":
        return Pair(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: "Pair") -> "Pair":
        return Pair(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: "Pair") -> "Pair":
        return Pair(self.real * other.real - self.imag * other.imag, self.real * other.imag + self.imag * other.real)

    def __neg__(self) -> "Pair":
        return Pair(-self.real, -self.imag)

    def conjugate(self) -> "Pair":
        """Negates its imaginary part."""
        return Pair(self.real, -self.imag)

    def scaled(self, factor: Term | float) -> "Pair":
        """Multiplies each part by a real number."""
        return Pair(self.real * factor, self.imag * factor)

    def constant(self, value: complex) -> "Pair":
        """Returns a constant of the same type."""
        return Pair(number(value.real, self.real.dtype), number(value.imag, self.real.dtype))

    @property
    def size(self) -> Term:
        """Its absolute value."""
        return self.real.apply("hypot", self.imag)

    @property
    def angle(self) -> Term:
        """Its argument, from -pi to pi."""
        return self.imag.apply("arctan2", self.real)

    @property
    def is_zero(self) -> Term:
        """Whether both parts are zero."""
        return equals(self.real, 0) & equals(self.imag, 0)


def equals(first: Term, second: Term | float) -> Term:
    """Compares two real terms."""
    return first.apply("eq", second)


def either(condition: Term, then: Pair, otherwise: Pair) -> Pair:
    """Chooses between two complex numbers."""
    return Pair(where(condition, then.real, otherwise.real), where(condition, then.imag, otherwise.imag))


def are_equal(a: Pair, b: Pair) -> Term:
    """Compares two complex numbers."""
    return equals(a.real, b.real) & equals(a.imag, b.imag)


def ordered(name: str, a: Pair, b: Pair) -> Term:
    """Applies `lt`, `le`, `gt` or `ge` as NumPy does: to the real parts, or where those are equal to the others."""
    decides = a.real.apply(name[0] + "t", b.real) & ~(a.imag.apply("isnan") | b.imag.apply("isnan"))
    return decides | (equals(a.real, b.real) & a.imag.apply(name, b.imag))


def _by_larger_part(a: Pair, b: Pair) -> tuple[Pair, Term]:
    """Returns a quotient with a real divisor that equals `a / b`, by Smith's method, which squares nothing."""
    is_wide = abs(b.real) >= abs(b.imag)
    top, bottom = (either(is_wide, each, Pair(each.imag, each.real)) for each in (a, b))
    ratio = bottom.imag / bottom.real
    cross = top.real * ratio
    dividend = Pair(top.real + top.imag * ratio, where(is_wide, top.imag - cross, cross - top.imag))
    return dividend, bottom.real + bottom.imag * ratio


def divide(a: Pair, b: Pair) -> Pair:
    """Divides as NumPy does, which multiplies by a reciprocal."""
    dividend, divisor = _by_larger_part(a, b)
    return either(b.is_zero, a, dividend).scaled(where(b.is_zero, math.inf, 1 / divisor))


def python_divide(a: Pair, b: Pair) -> Pair:
    """Divides as CPython does. Where that raises an exception, the result is NumPy's."""
    dividend, divisor = _by_larger_part(a, b)
    dividend, divisor = either(b.is_zero, a, dividend), where(b.is_zero, 0, divisor)
    return Pair(dividend.real / divisor, dividend.imag / divisor)


def reciprocal(z: Pair) -> Pair:
    """Computes `np.reciprocal`, whose zeros and infinities differ from those of `1 / z`."""
    is_wide = abs(z.imag) <= abs(z.real)
    turned = either(is_wide, z, Pair(z.imag, z.real))
    ratio = turned.imag / turned.real
    divisor = turned.real + turned.imag * ratio
    return Pair(where(is_wide, 1, ratio) / divisor, -where(is_wide, ratio, 1) / divisor)


def sign(z: Pair) -> Pair:
    """Computes `np.sign`, the number of size 1 in the same direction."""
    x, y = z.real, z.imag
    along_x = Pair(number(1, x.dtype).apply("copysign", x), number(0, x.dtype))
    along_y = Pair(along_x.imag, number(1, x.dtype).apply("copysign", y))
    infinite = either(
        x.apply("isinf"), either(y.apply("isinf"), z.constant(complex(math.nan, math.nan)), along_x), along_y
    )
    return either(z.size.apply("isinf"), infinite, either(z.is_zero, z.constant(0), Pair(x / z.size, y / z.size)))


def is_whole(exponent: Pair, python: bool) -> Term:
    """Tests whether a power is computed by `whole_power`."""
    is_small = abs(exponent.real) <= _WHOLE_POWERS - (not python)
    return equals(exponent.imag, 0) & equals(exponent.real, exponent.real.apply("floor")) & is_small


def whole_power(base: Pair, exponent: Term, python: bool) -> Pair:
    """Raises to a small whole power by repeated squaring. For the first three, NumPy leaves out the factor 1."""
    count = where(abs(exponent) <= _WHOLE_POWERS, abs(exponent), 0).astype(np.dtype(np.int32))
    result, square = base.constant(1), base
    for bit in range(_WHOLE_POWERS.bit_length()):
        result = either((count & 1 << bit) > 0, result * square, result)
        square *= square
    if python:
        return either(exponent > 0, result, python_divide(base.constant(1), result))
    for power, product in (1, base), (2, base * base), (3, base * (base * base)):
        result = either(equals(exponent, power), product, result)
    return either(exponent < 0, divide(base.constant(1), result), result)
