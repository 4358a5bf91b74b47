"""Operators that keep some elements of an array, so that the data decide the length of the result."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilewright.arrays.elementwise import truth
from tilewright.arrays.indexing import take
from tilewright.arrays.lazy import LazyArray, compute, constant, looped, measured
from tilewright.arrays.movement import Slice, full, move_axes, reshape, sliced, stack
from tilewright.arrays.shapes import Shape, replaced, simplified, unraveled
from tilewright.arrays.sorting import arrange, is_before
from tilewright.arrays.terms import Term
from tilewright.ir.arguments import Array
from tilewright.ir.dtypes import INT64
from tilewright.ir.index import ONE, ZERO, Index, least, product


def leading(x: LazyArray, count: Index) -> LazyArray:
    """Takes the first elements of a vector."""
    return sliced(x, 0, Slice(ZERO, ONE, count))


def true_positions(mask: LazyArray) -> LazyArray:
    """Lists the positions of the elements that are not zero, in row-major order."""
    if (known := truth(mask).constant_elements()) is not None:
        return constant(np.flatnonzero(known), INT64)

    def compact(M: Array, positions: Array, count: Array) -> None:
        """Writes each position, and moves on only from those that count. So it needs no branch."""
        found = seen = np.int64(0)
        for at in np.ndindex(M.shape):
            positions[found] = seen
            found += int(M[at])
            seen += 1
        count[0] = found

    positions, count = looped(compact, [truth(mask)], ((mask.size,), INT64), ((ONE,), INT64))
    return leading(positions, measured(count))


def coordinates(positions: LazyArray, shape: Shape, axis: int) -> LazyArray:
    """Turns positions in row-major order into indices of a shape, which lie along a new axis."""

    def along(own: int) -> LazyArray:
        return compute(positions.shape, lambda at: Term(unraveled(positions[at].as_index(), shape)[own]))

    return stack([along(own) for own in range(len(shape))], axis)


def nonzero(x: LazyArray) -> LazyArray:
    """Lists the indices of the elements that are not zero, with a row for each axis."""
    positions = true_positions(x)
    return coordinates(positions, x.shape, 0) if x.rank else full([0, *positions.shape], 0, INT64)


def compress(x: LazyArray, mask: LazyArray, axis: int) -> LazyArray:
    """Keeps the parts along an axis for which a vector is true. What lies beyond the end of either is left out."""
    return take(x, true_positions(leading(mask, simplified(least(mask.size, x.shape[axis])))), axis)


class Distinct(NamedTuple):
    """Describes the distinct parts of an array along one axis."""

    firsts: LazyArray
    """Where each occurs first."""
    inverse: LazyArray
    """For each position of the axis, the number of the distinct part there."""
    counts: LazyArray


def distinct(x: LazyArray, axis: int, is_sorted: bool) -> Distinct:
    """Finds the distinct parts along an axis, sorted or in the order of their first occurrence. NaN equals NaN."""
    length = x.shape[axis]
    rows = reshape(move_axes(x.widened(), [axis], [0]), [length, product(replaced(x.shape, axis))])

    is_scalar = rows.shape[1] == ONE

    def group(X: Array, firsts: Array, inverse: Array, counts: Array, total: Array) -> None:
        """Numbers the rows, each of which stands for itself if it is a single element, and is else its position."""

        def precedes(a: Any, b: Any) -> Any:
            return is_before(a, b) if is_scalar else np.bool_(_compare(X[a], X[b]) < 0)

        total[0] = _number_distinct(X[:, 0] if is_scalar else np.arange(len(X)), inverse, precedes)
        counts[:] = 0
        for n in range(len(X) - 1, -1, -1):
            firsts[inverse[n]] = n
        if not is_sorted:
            numbers, seen = np.full(len(X), -1), 0
            for n in range(len(X)):
                if numbers[inverse[n]] < 0:
                    numbers[inverse[n]], firsts[seen] = seen, n
                    seen += 1
                inverse[n] = numbers[inverse[n]]
        for n in range(len(X)):
            counts[inverse[n]] += 1

    firsts, inverse, counts, total = looped(group, [rows], *[((length,), INT64)] * 3, ((ONE,), INT64))
    count = measured(total)
    return Distinct(leading(firsts, count), inverse, leading(counts, count))


def _number_distinct(keys: Array, numbers: Array, precedes: Callable[[Any, Any], Any]) -> Any:
    """Gives each key the number of distinct ones that come before it, and returns how many are distinct."""
    ordered = keys.copy()
    arrange(ordered, None, len(keys), 0, len(keys), precedes)
    count = np.int64(min(len(keys), 1))
    for n in range(1, len(keys)):
        key = ordered[n]
        is_new = precedes(ordered[count - 1], key)
        ordered[count] = key
        count += np.int64(is_new)
    for n in range(len(keys)):
        low, width = np.int64(0), count
        while width > 1:
            low += (width >> 1) * np.int64(~precedes(keys[n], ordered[low + (width >> 1)]))
            width -= width >> 1
        numbers[n] = low
    return count


def _compare(first: Array, second: Array) -> int:
    """Returns -1, 0 or 1, as a row comes before another, equals it, or comes after it."""
    sign = 0
    for n in range(len(first)):
        sign = int(is_before(second[n], first[n])) - int(is_before(first[n], second[n]))
        if sign:
            break
    return sign
