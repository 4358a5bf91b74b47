"""Operators that keep some elements of an array, so that the data decide the length of the result."""

from typing import NamedTuple

import numpy as np

from tilewright.arrays.elementwise import truth
from tilewright.arrays.indexing import scatter_flat, take
from tilewright.arrays.lazy import LazyArray, compute, constant, looped, measured, reduced
from tilewright.arrays.movement import Slice, arange, concatenate, full, move_axes, reshape, sliced, stack
from tilewright.arrays.reduce import scan
from tilewright.arrays.shapes import Indices, Shape, replaced, simplified, unraveled
from tilewright.arrays.sorting import merge_sort
from tilewright.arrays.terms import Term, where
from tilewright.ir.arguments import Array
from tilewright.ir.dtypes import INT64
from tilewright.ir.expr import equal
from tilewright.ir.index import ONE, ZERO, Index, greatest, least, product


def leading(x: LazyArray, count: Index) -> LazyArray:
    """Takes the first elements of a vector."""
    return sliced(x, 0, Slice(ZERO, ONE, count))


def true_positions(mask: LazyArray) -> LazyArray:
    """Lists the positions of the elements that are not zero, in row-major order."""
    if (known := truth(mask).constant_elements()) is not None:
        return constant(np.flatnonzero(known), INT64)

    def compact(M: Array, positions: Array, count: Array) -> None:
        """Writes each position, and moves on only from those that count. So it needs no branch."""
        found = 0
        for n in range(len(M)):
            positions[found] = n
            found += int(M[n])
        count[0] = found

    positions, count = looped(compact, [reshape(truth(mask), [mask.size])], ((mask.size,), INT64), ((ONE,), INT64))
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
    order = _sorting_order(rows)
    ordered = take(rows, order, 0)

    def differs(at: Indices, column: Indices) -> Term:
        own, previous = ordered[*at, *column], ordered[greatest(at[0] - 1, 0), *column]
        return own.apply("ne", previous) & (own.apply("eq", own) | previous.apply("eq", previous))

    changes = reduced([length], "bitor", rows.shape[1:], differs)
    is_start = compute([length], lambda at: where(Term(equal(at[0], 0)), True, changes[at]))
    starts = true_positions(is_start)
    stops = sliced(concatenate([starts, full([1], length, INT64)], 0), 0, Slice(ONE, ONE, starts.size))
    groups = scan(is_start.astype(INT64), "add", 0) - 1
    found = Distinct(take(order, starts, 0), _placed(groups, order), stops - starts)
    if is_sorted:
        return found
    seen = _sorting_order(reshape(found.firsts, [starts.size, 1]))
    numbers = _placed(arange(0, 1, starts.size, INT64), seen)
    return Distinct(take(found.firsts, seen, 0), take(numbers, found.inverse, 0), take(found.counts, seen, 0))


def _sorting_order(rows: LazyArray) -> LazyArray:
    """Returns the permutation that sorts the rows of a matrix stably, with the first column counting most."""

    def sort_rows(X: Array, order: Array) -> None:
        order[:] = np.arange(len(order))
        for column in range(X.shape[1] - 1, -1, -1):
            merge_sort(X[order, column], order)

    return looped(sort_rows, [rows], (rows.shape[:1], INT64))[0]


def _placed(x: LazyArray, permutation: LazyArray) -> LazyArray:
    """Moves each element of a vector to its own position."""
    return scatter_flat(x, permutation, x, None, 1)
