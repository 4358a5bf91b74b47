"""Reductions over axes, and scans along one.

A reduction keeps its axes, with one element each.
"""

from collections.abc import Callable, Sequence

from tilewright.arrays.lazy import ArrayAssignment, LazyArray, current_builder, reduced
from tilewright.arrays.shapes import Indices, Shape, axes_of, check_sizes, raveled, replaced, simplified
from tilewright.arrays.terms import Term, operator_for, where
from tilewright.ir.dtypes import FLOAT64, INT64, is_float, limits
from tilewright.ir.expr import at_least, conjunction
from tilewright.ir.index import ONE, Index, greatest, least, product
from tilewright.ir.reductions import starting_value

NO_EXTREME = "there is no maximum or minimum of no elements"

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
