"""Discrete Fourier transforms, as products with constant tables.

The last axis of a signal holds its parts: the real one alone, or the real and the imaginary one.
"""

import math

import numpy as np

from tilewright.arrays.contract import matmul
from tilewright.arrays.lazy import LazyArray, compute, constant, current_builder
from tilewright.arrays.movement import move_axes, pad, reshape, slice_of, sliced, swap_axes
from tilewright.arrays.shapes import Indices, expect, fixed
from tilewright.arrays.terms import Term
from tilewright.ir.arguments import Array
from tilewright.ir.index import product

_MAX_UNSPLIT = 512
"""The greatest length that is one product even if it has factors."""
_MAX_PRIME = 1 << 11
"""The greatest prime factor of a length. Its table has up to four times its square in elements."""
_MAX_LENGTH = 1 << 22


def dft(x: LazyArray, axis: int, length: int, inverse: bool = False, onesided: bool = False) -> LazyArray:
    """Transforms one axis, which is first cut or padded with zeros to a length.

    With `onesided`, the signal is real, and the spectrum leaves out the negative frequencies.
    """
    expect(fixed(x.shape[-1]) in (1, 2), "the last axis must hold a real part, or a real and an imaginary one")
    expect(1 <= length <= _MAX_LENGTH, f"the transform's length is {length}, but it must be from 1 to {_MAX_LENGTH}")
    prime = max(_prime_factors(length), default=1)
    expect(
        prime <= _MAX_PRIME,
        f"the transform's length {length} has the prime factor {prime}, and one over {_MAX_PRIME} needs too large a "
        "table. Pad the signal to a length with smaller factors.",
    )
    half = length // 2 + 1
    rows = move_axes(x.widened(), [axis], [-2])
    if not inverse:
        result = _transformed(_first(rows, length), length, -1, half if onesided else length, 2)
    elif onesided:
        result = _transformed(_with_mirror_images(_first(rows, half), length), length, 1, length, 1) / length
    else:
        result = _transformed(_first(rows, length), length, 1, length, 2) / length
    return move_axes(result, [-2], [axis]).astype(x.dtype)


def _first(x: LazyArray, count: int) -> LazyArray:
    return sliced(x, x.rank - 2, slice_of(x.shape[-2], 0, count))


def _with_mirror_images(spectrum: LazyArray, length: int) -> LazyArray:
    """Doubles the bins that also stand for a negative frequency, which adds as much to a real signal as they do."""
    bins = np.arange(fixed(spectrum.shape[-2]))
    return spectrum * constant(np.where(2 * bins % length, 2, 1)[:, None], spectrum.dtype)


def _prime_factors(number: int) -> list[int]:
    factors = []
    for candidate in range(2, math.isqrt(number) + 1):
        while number % candidate == 0:
            factors.append(candidate)
            number //= candidate
    return [*factors, number] if number > 1 else factors


def _rotations(rows: int, columns: int, length: int, sign: int) -> Array:
    """Tabulates `exp(sign * 2πi * row * column / length)` as real matrices, by row, given part, column and new part.

    The roots on the axes keep their rounding errors, so that terms hardly ever cancel to exactly 0 + 0i. Exporters
    write a bin's angle as the arc tangent of a quotient, which would then be NaN.
    """
    roots = np.exp(2j * np.pi * np.arange(length) / length)
    powers = roots[sign * np.outer(np.arange(rows), np.arange(columns)) % length]
    return np.stack([powers, 1j * powers], 1).view(np.float64).reshape(rows, 2, columns, 2)


def _transformed(x: LazyArray, length: int, sign: int, bins: int, parts: int) -> LazyArray:
    """Returns the first bins and parts of the unscaled transform of the last axis but one, which may lack a tail."""
    batch = x.shape[:-2]
    count, given = map(fixed, x.shape[-2:])
    radix = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    if length > _MAX_UNSPLIT and radix > 1:
        return _in_two_steps(pad(x, {x.rank - 2: (0, length - count)}), radix, sign, bins, parts)
    table = _rotations(count, bins, length, sign)[:, :given, :, :parts].reshape(count * given, bins * parts)
    rows = reshape(x, [product(batch), count * given])
    return reshape(current_builder().precise(matmul(rows, constant(table, x.dtype))), [*batch, bins, parts])


def _in_two_steps(x: LazyArray, radix: int, sign: int, bins: int, parts: int) -> LazyArray:
    """Transforms by Cooley and Tukey's method: the columns of the signal as a matrix of `radix` rows, then its rows."""
    batch = x.shape[:-2]
    length, given = map(fixed, x.shape[-2:])
    width = length // radix
    matrix = reshape(x, [product(batch), radix, width, given])
    stored = current_builder().stored
    columns = stored(_transformed(stored(swap_axes(matrix, 1, 2)), radix, sign, radix, 2))
    twiddles = constant(_rotations(radix, width, length, sign), x.dtype)

    def twiddled(at: Indices) -> Term:
        signal, row, column, part = at
        real, imaginary = (columns[signal, column, row, n] * twiddles[row, n, column, part] for n in range(2))
        return real + imaginary

    kept = math.ceil(bins / radix)
    rows = stored(_transformed(stored(compute([product(batch), radix, width, 2], twiddled)), width, sign, kept, parts))
    return _first(reshape(swap_axes(rows, 1, 2), [*batch, kept * radix, parts]), bins)
