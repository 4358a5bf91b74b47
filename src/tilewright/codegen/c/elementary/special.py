"""Computes the error function and the gamma function, and their relatives."""

import math
from functools import cache

import numpy as np

from tilewright.codegen.c.elementary.coefficients import ERF_FAR, ERF_NEAR, ERFC_SERIES, LOG_GAMMA, STIRLING
from tilewright.codegen.c.elementary.exponentials import exp, exp_in_parts
from tilewright.codegen.c.elementary.logarithms import log
from tilewright.codegen.c.elementary.steps import Steps, Vector
from tilewright.codegen.c.instructions import TABLE_LENGTH
from tilewright.ir.dtypes import FLOAT32

_ERF_STEP = 17 / 64
"""Sixteen pieces of this width reach to where erf rounds to 1 in float32."""


@cache
def _erf_pieces() -> list[list[float]]:
    """Fits `erf(c + t) - t` by a polynomial for each multiple `c` of `_ERF_STEP`. Returns a table for each power.

    Leaving `t` out keeps the error small near zero. Each coefficient makes up for the rounding of those before it.
    """
    rows = np.zeros((TABLE_LENGTH, 6))
    for number, row in enumerate(rows):
        offsets = np.polynomial.chebyshev.chebpts1(64) * _ERF_STEP / 2
        offsets = offsets if number else abs(offsets)
        values = np.array([math.erf(number * _ERF_STEP + offset) for offset in offsets])
        terms = np.vander(offsets, len(row), increasing=True) / values[:, None]
        for power in range(0 if number else 1, len(row)):
            row[power] = np.float32(np.linalg.lstsq(terms[:, power:], 1 - terms[:, 1] - terms @ row)[0][0])
    return list(rows.T.tolist())


def erf(s: Steps, x: Vector) -> Vector:
    """Computes erf(x)."""
    size = s.min(abs(x), 4 if s.dtype == FLOAT32 else 6)
    if s.dtype == FLOAT32 and s.vectors.has_lookups:
        count, piece = s.nearest(size, 1 / _ERF_STEP)
        offset = s.fma(count, -_ERF_STEP, size)
        tables = enumerate(_erf_pieces())
        start, *rest = (s.let(s.vectors.lookup(f"erf_table{n}", table, piece.text)) for n, table in tables)
        return s.flipped(start + s.fma(offset, s.polynomial(offset, rest), offset), x)
    near = s.fma(size, s.polynomial(size * size, ERF_NEAR[s.dtype]), size)
    q, scale = exp_in_parts(s, s.polynomial(size - 1, ERF_FAR[s.dtype]))
    return s.flipped(s.where(size < 1, near, s.fma(-q, scale, 1 - scale)), x)


def erfc(s: Steps, x: Vector) -> Vector:
    """Computes erfc(x). It carries the rounding error of the square along, which the exponential would magnify."""
    size = s.min(abs(x), 10.5 if s.dtype == FLOAT32 else 27.5)
    square = size * size
    inverse = 1 / (size + 2)
    factor = s.polynomial((size - 2) * inverse, ERFC_SERIES[s.dtype])
    small = factor * inverse * exp(s, -square, s.exact_fma(-size, size, square))
    return s.where(x < 0, 2 - small, small)


def _gamma_in_parts(s: Steps, x: Vector) -> tuple[Vector, Vector, Vector]:
    """Returns g, a and b with `gamma(x) = exp(g) * a / b`, by steps of 1 from near 2 to x. One of a and b is 1."""
    count = s.nearest(x)[0]
    offset = x - count
    below = s.where(count < 1, s.fma(x, x, x), s.where(count < 2, x, 1))
    above, error = s.let(s.text(1)), s.let(s.text(0))
    goes_on = count > 2
    with s.while_any(goes_on):
        s.assign(count, count - 1)
        factor = s.where(goes_on, count + offset, 1)
        product = above * factor
        s.assign(error, s.fma(error, factor, s.exact_fma(above, factor, -product)))
        s.assign(above, product)
        s.assign(goes_on, count > 2)
    return offset * s.series(offset, LOG_GAMMA), above + error, below


def gamma(s: Steps, x: Vector) -> Vector:
    """Computes gamma(x)."""
    is_rare = x.has_sign | (x > (35 if s.dtype == FLOAT32 else 171))
    logarithm, above, below = _gamma_in_parts(s, s.where(is_rare, 1, x))
    return s.ask_library(is_rare, exp(s, logarithm) * above / below, "gamma", x)


def lgamma(s: Steps, x: Vector) -> Vector:
    """Computes log(abs(gamma(x))), from 8 on by Stirling's series."""
    is_large = x >= 8
    near, above, below = _gamma_in_parts(s, s.where(is_large, 2, x))
    logarithm = log(s, s.where(is_large, x, above * below))
    inverse = 1 / x
    rest = s.fma(inverse, s.series(inverse * inverse, STIRLING), math.log(math.tau) / 2 - 0.5)
    small = s.where(above > 1, near + logarithm, near - logarithm)
    return s.ask_library(x < 0, s.where(is_large, s.fma(x - 0.5, logarithm - 1, rest), small), "lgamma", x)
