"""Reductions over axes, scans along one, and selecting the largest elements.

A reduction keeps its axes, with one element each.
"""

from collections.abc import Callable, Sequence

import numpy as np

from tilewright.arrays.lazy import ArrayAssignment, LazyArray, current_builder, looped, reduced
from tilewright.arrays.movement import reshape
from tilewright.arrays.shapes import Indices, Shape, axes_of, check_sizes, expected, raveled, replaced, simplified
from tilewright.arrays.sorting import (
    is_after,
    is_before,
    make_heap,
    merged_in_parallel,
    pop_heap,
    sift_down,
    sorts_in_parallel,
)
from tilewright.arrays.terms import Term, operator_for, where
from tilewright.ir.arguments import Array
from tilewright.ir.dtypes import FLOAT64, INT64, is_float, limits
from tilewright.ir.expr import at_least, conjunction, in_range
from tilewright.ir.index import ONE, Index, greatest, index, least, product
from tilewright.ir.reductions import starting_value

NO_EXTREME = "there is no maximum or minimum of no elements"
_SHORT_ROW = 128
"""Up to this many elements are sorted by insertion, which on a GPU takes one thread."""

Combiner = str | Callable[[Term, Term], Term]
"""One of the IR's operators, or a function of the result so far and the next element."""


def reduce_elements(shape: Shape, combiner: str, axes: Sequence[int], element: Callable[[Indices], Term]) -> LazyArray:
    """Reduces an array that is given by its shape and a function for its elements."""
    axes = sorted(axes_of(axes, len(shape)))

    def term(at: Indices, step: Indices) -> Term:
        return element(tuple(step[axes.index(axis)] if axis in axes else value for axis, value in enumerate(at)))

    kept = [ONE if axis in axes else extent for axis, extent in enumerate(shape)]
    return reduced(kept, combiner, [shape[axis] for axis in axes], term, axes)


def reduce_axes(x: LazyArray, combiner: str, axes: Sequence[int]) -> LazyArray:
    """Combines the elements along some axes by one of the IR's operators."""
    return reduce_elements(x.shape, combiner, axes, x.__getitem__)


def count_along(x: LazyArray, axes: Sequence[int]) -> Index:
    """Returns how many elements each result of a reduction takes."""
    return product(x.shape[axis] for axis in axes)


def as_float(x: LazyArray) -> LazyArray:
    """Converts to the type that statistics are computed in: at least float32, and float64 for integers."""
    return x.widened() if is_float(x.dtype) else x.astype(FLOAT64)


def mean(x: LazyArray, axes: Sequence[int]) -> LazyArray:
    """Averages along some axes, in the operand's type."""
    return (reduce_axes(as_float(x), "add", axes) / count_along(x, axes)).astype(x.dtype)


def norm(x: LazyArray, order: float, axes: Sequence[int]) -> LazyArray:
    """Takes the vector norm of a positive order, which may be infinity. The result is at least float32 for floats."""
    wide = x.widened()
    if order in (1, float("inf")):
        return reduce_axes(abs(wide), "add" if order == 1 else "maximum", axes)
    if order == 2:
        return reduce_axes(wide * wide, "add", axes).apply("sqrt")
    return reduce_axes(abs(wide).apply("pow", order), "add", axes).apply("pow", 1 / order)


def log_sum_exp(x: LazyArray, axes: Sequence[int]) -> LazyArray:
    """Takes the logarithm of a sum of exponentials, without overflow."""
    wide = as_float(x)
    top = reduce_axes(wide, "max", axes)
    top = where(top.apply("isfinite"), top, 0)
    return (reduce_axes((wide - top).apply("exp"), "add", axes).apply("log") + top).astype(x.dtype)


def extreme_and_position(
    x: LazyArray, combiner: str, axes: Sequence[int], last: bool = False
) -> tuple[LazyArray, LazyArray]:
    """Finds the "maximum" or "minimum", and its first or last position in row-major order. A NaN counts as both."""
    axes = sorted(axes_of(axes, x.rank))
    check_sizes(conjunction(at_least(x.shape[axis], 1) for axis in axes), NO_EXTREME)
    extreme = reduce_axes(x, combiner, axes)

    def position(at: Indices) -> Term:
        own = x[at]
        is_extreme = own.apply("eq", extreme.broadcast(at)) | own.apply("ne", own)
        place = raveled([at[axis] for axis in axes], [x.shape[axis] for axis in axes])
        return where(is_extreme, Term(place), 0 if last else limits(INT64)[1])

    return extreme, reduce_elements(x.shape, "max" if last else "min", axes, position)


def first_position(mask: LazyArray, axes: Sequence[int]) -> LazyArray:
    """Finds the first position in row-major order at which a mask is true, or else zero."""
    axes = sorted(axes_of(axes, mask.rank))
    check_sizes(conjunction(at_least(mask.shape[axis], 1) for axis in axes), NO_EXTREME)
    none = limits(INT64)[1]

    def position(at: Indices) -> Term:
        return where(mask[at], Term(raveled([at[axis] for axis in axes], [mask.shape[axis] for axis in axes])), none)

    first = reduce_elements(mask.shape, "min", axes, position)
    return where(first.apply("eq", none), 0, first)


def scan(x: LazyArray, combiner: Combiner, axis: int, exclusive: bool = False, backward: bool = False) -> LazyArray:
    """Combines each element with all before it along an axis, in order and in the operand's type.

    An `exclusive` scan leaves the element itself out, so it needs an operator's identity. A `backward` one starts at
    the end.
    """
    extent = x.shape[axis]

    def combine(a: Term, b: Term) -> Term:
        return combiner(a, b) if callable(combiner) else a.apply(operator_for(combiner, x.dtype), b)

    def place(at: Indices, shift: int = 0) -> Indices:
        return replaced(at, axis, extent - 1 - at[axis] - shift if backward else at[axis] + shift)

    def first(at: Indices) -> Term:
        if not exclusive:
            return x[place(at)]
        assert isinstance(combiner, str)
        return Term(starting_value(operator_for(combiner, x.dtype), x[at].expr))

    def parts(result: LazyArray) -> list[ArrayAssignment]:
        def later(at: Indices) -> Term:
            return combine(result[place(at)], x[place(at, 0 if exclusive else 1)])

        return [
            ArrayAssignment(replaced(x.shape, axis, simplified(least(extent, 1))), place, first),
            ArrayAssignment(replaced(x.shape, axis, greatest(extent - 1, 0)), lambda at: place(at, 1), later),
        ]

    return current_builder().assemble(x.shape, x.dtype, parts)


def top_positions(x: LazyArray, axis: int, count: Index | int, largest: bool) -> LazyArray:
    """Finds the positions of the largest or smallest elements along an axis, in order. The earlier of a tie wins."""
    count = index(count)
    check_sizes(conjunction(in_range(count, 0, x.shape[axis] + 1)), f"its axis {axis} has too few elements")
    keys = reshape(x.widened(), [product(x.shape[:axis]), x.shape[axis], product(x.shape[axis + 1 :])])
    precedes, follows = (is_after, is_before) if largest else (is_before, is_after)

    def select_top(X: Array, ranks: Array) -> None:
        """Keeps the best so far sorted, and inserts each further element."""
        for i in range(X.shape[0]):
            for j in range(X.shape[2]):
                for n in range(X.shape[1]):
                    place = min(n, ranks.shape[1])
                    while place > 0 and precedes(X[i, n, j], X[i, ranks[i, place - 1, j], j]):
                        if place < ranks.shape[1]:
                            ranks[i, place, j] = ranks[i, place - 1, j]
                        place -= 1
                    if place < ranks.shape[1]:
                        ranks[i, place, j] = n

    def heap_top(X: Array, ranks: Array) -> None:
        """Keeps the best so far in a heap with the worst on top. Places are negated, so the later of a tie is worse."""
        wanted = ranks.shape[1]
        heap, places = np.empty(wanted, X.dtype), np.empty(wanted, np.int64)
        for i, j in np.ndindex(X.shape[0], X.shape[2]):
            for n in range(wanted):
                heap[n], places[n] = X[i, n, j], -n
            make_heap(heap, places, wanted, follows)
            for n in range(wanted, X.shape[1]):
                if wanted and precedes(X[i, n, j], heap[0]):
                    heap[0], places[0] = X[i, n, j], -n
                    sift_down(heap, places, 0, wanted, follows)
            for left in range(wanted, 0, -1):
                ranks[i, left - 1, j] = -pop_heap(heap, places, left, follows)

    def sort_top(X: Array, ranks: Array) -> None:
        order = merged_in_parallel(X.transpose(0, 2, 1), precedes, ranks.shape[1])[1]
        ranks[...] = order.transpose(0, 2, 1)

    if sorts_in_parallel():
        kernel = sort_top if expected(x.shape[axis]) > _SHORT_ROW else select_top
    else:
        kernel = heap_top if count.terms or count.offset > _SHORT_ROW else select_top
    (ranks,) = looped(kernel, [keys], (replaced(keys.shape, 1, count), INT64))
    return reshape(ranks, replaced(x.shape, axis, count))
