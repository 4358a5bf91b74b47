"""Reductions over axes, and the normalizations that are made of them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.arrays.shapes import axes_in, changed, reshape
from tilewright.arrays.terms import Term, where
from tilewright.errors import require
from tilewright.graph.values import Indices, Shape, Value, compute, current_graph, looped, reduced
from tilewright.ir.calls import Array
from tilewright.ir.dtypes import FLOAT64, INT64, is_float
from tilewright.ir.index import Index


def reduce_axes(x: Value, combiner: str, axes: Sequence[int]) -> Value:
    """The axes stay, with one element each."""
    if combiner in ("maximum", "minimum") and not is_float(x.dtype):
        combiner = combiner[:3]
    return _reduce_elements(x.shape, combiner, sorted(axes_in(axes, x.rank)), x.__getitem__)


def _reduce_elements(shape: Shape, combiner: str, axes: Sequence[int], element: Callable[[Indices], Term]) -> Value:
    def term(at: Indices, step: Indices) -> Term:
        return element(tuple(step[axes.index(axis)] if axis in axes else value for axis, value in enumerate(at)))

    kept = [1 if axis in axes else extent for axis, extent in enumerate(shape)]
    return reduced(kept, combiner, [shape[axis] for axis in axes], term)


def mean(x: Value, axes: Sequence[int]) -> Value:
    wide = x.widened() if is_float(x.dtype) else x.astype(FLOAT64)
    return (reduce_axes(wide, "add", axes) / math.prod(x.shape[axis] for axis in axes_in(axes, x.rank))).astype(x.dtype)


def centered(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """Subtracts the mean from floats, and also returns it. Both are at least float32.

    Equal elements must give exactly zero, since a normalization magnifies what is left. So if the first element equals
    the middle one, the sum is taken of the differences from it. Those from an outlier would make the sum less accurate.
    """
    wide, axes = x.widened(), sorted(axes_in(axes, x.rank))
    if not wide.size:
        return wide, mean(wide, axes)
    count = math.prod(x.shape[axis] for axis in axes)

    def pivot(at: Indices) -> Term:
        first = wide[_outside(at, axes)]
        second = wide[[x.shape[axis] // 2 if axis in axes else value for axis, value in enumerate(at)]]
        return where((first - second).apply("eq", 0), first, 0)  # false for infinities

    pivots = compute([1 if axis in axes else extent for axis, extent in enumerate(x.shape)], pivot)
    total = _reduce_elements(x.shape, "add", axes, lambda at: wide[at] - pivots[_outside(at, axes)])
    middle = compute(total.shape, lambda at: pivots[at] + total[at] / count)
    return wide - middle, middle


def _outside(at: Indices, axes: Sequence[int]) -> list[Index | int]:
    return [0 if axis in axes else value for axis, value in enumerate(at)]


def _lowered(x: Value, axes: Sequence[int]) -> Value:
    return x.widened() - reduce_axes(x.widened(), "max", axes)


def _quotient(x: Value, divisor: Value) -> Value:
    """Divides by a value that many elements share, and whose inverse is a normal number."""
    return x / divisor if current_graph().mode.strict else x * (1 / divisor)


def softmax(x: Value, axes: Sequence[int]) -> Value:
    weights = _lowered(x, axes).apply("exp")
    return _quotient(weights, reduce_axes(weights, "add", axes)).astype(x.dtype)


def log_softmax(x: Value, axes: Sequence[int]) -> Value:
    lowered = _lowered(x, axes)
    return (lowered - reduce_axes(lowered.apply("exp"), "add", axes).apply("log")).astype(x.dtype)


def log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    wide = x.widened() if is_float(x.dtype) else x.astype(FLOAT64)
    top = reduce_axes(wide, "max", axes)
    top = where(top.apply("isfinite"), top, 0)
    return (reduce_axes((wide - top).apply("exp"), "add", axes).apply("log") + top).astype(x.dtype)


def standardized(x: Value, axes: Sequence[int], epsilon: float) -> tuple[Value, Value, Value]:
    """Also the mean, and the inverse of the standard deviation. All are at least float32."""
    gaps, middle = centered(x, axes)
    deviation = (mean(gaps * gaps, axes) + epsilon).apply("sqrt")
    return _quotient(gaps, deviation), middle, 1 / deviation


def batch_normalized(x: Value, middle: Value, variance: Value, epsilon: float, scale: Value, bias: Value) -> Value:
    """Normalizes with given statistics. The operands have one type, and are broadcast."""
    mode, deviation = current_graph().mode, (variance + epsilon).apply("sqrt")
    if mode.strict:
        return (x - middle) / deviation * scale + bias
    factor = scale / deviation
    if mode.fastmath:
        return x * factor + (bias - middle * factor)
    return (x - middle) * factor + bias


def position_of(x: Value, extreme: Value, axis: int, last: bool) -> Value:
    """Where along an axis each extreme is. A NaN counts as one."""
    require(x.shape[axis], "its axis is empty")

    def term(at: Indices, step: Indices) -> Term:
        own = x[changed(at, axis, *step)]
        hits = own.apply("eq", extreme[at]) | own.apply("ne", own)
        return where(hits, Term(step[0]), 0 if last else x.shape[axis] - 1)

    return reduced(extreme.shape, "max" if last else "min", [x.shape[axis]], term)


def _as_columns(x: Value, axis: int) -> Value:
    return reshape(x, [math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])])


def running(x: Value, axis: int, multiplies: bool, exclusive: bool, backward: bool) -> Value:
    """Cumulative sums or products."""
    source, count = _as_columns(x.widened(), axis), x.shape[axis]
    first, step = (count - 1, -1) if backward else (0, 1)

    def cumulate(X: Array, Y: Array) -> None:
        for i in range(X.shape[0]):
            for j in range(X.shape[2]):
                Y[i, first, j] = multiplies if exclusive else X[i, first, j]
            for n in range(1, count):
                for j in range(X.shape[2]):
                    k = first + n * step
                    term = X[i, k - step * exclusive, j]
                    Y[i, k, j] = Y[i, k - step, j] * term if multiplies else Y[i, k - step, j] + term

    return (
        reshape(looped(cumulate, [source], (source.shape, source.dtype))[0], x.shape).astype(x.dtype) if x.size else x
    )


def _is_above(a: Any, b: Any) -> Any:
    """Compares as sorting does, where NaN lies above infinity."""
    return not a <= b and b == b


def top_positions(x: Value, axis: int, count: int, largest: bool) -> Value:
    require(0 <= count <= x.shape[axis], f"it cannot take {count} of {x.shape[axis]} elements")
    keys = _as_columns(x.widened(), axis)

    def precedes(a: Any, b: Any) -> Any:
        return _is_above(a, b) if largest else _is_above(b, a)

    def select_top(X: Array, ranks: Array) -> None:
        """Keeps the best so far sorted. Among equal ones the earlier stays ahead."""
        for i in range(X.shape[0]):
            for j in range(X.shape[2]):
                for n in range(X.shape[1]):
                    place = min(n, count)
                    while place > 0 and precedes(X[i, n, j], X[i, ranks[i, place - 1, j], j]):
                        if place < count:
                            ranks[i, place, j] = ranks[i, place - 1, j]
                        place -= 1
                    if place < count:
                        ranks[i, place, j] = n

    (ranks,) = looped(select_top, [keys], (changed(keys.shape, 1, count), INT64))
    return reshape(ranks, changed(x.shape, axis, count))
