"""Softmax, attention, and the operators that normalize by a mean and a variance. They compute in at least float32."""

import math
from collections.abc import Sequence

import numpy as np

from tilewright.arrays.contract import matmul
from tilewright.arrays.lazy import LazyArray, compute, current_builder
from tilewright.arrays.movement import along, broadcast_to, repeat, reshape, swap_axes, triangle
from tilewright.arrays.reduce import count_along, extreme_and_position, mean, reduce_axes, reduce_elements
from tilewright.arrays.shapes import Indices, axes_of, decide, fixed, quotient, raveled, simplified
from tilewright.arrays.terms import Term, where
from tilewright.arrays.window import Window, pool
from tilewright.ir.dtypes import is_storage_only
from tilewright.ir.expr import at_least, conjunction
from tilewright.ir.index import ONE, ZERO, Index, greatest, index, product
from tilewright.targets.cpu import Cpu
from tilewright.targets.gpu import Gpu
from tilewright.targets.intrinsics.catalog import multiplies


def _shifted(x: LazyArray, axes: Sequence[int]) -> LazyArray:
    """Subtracts the maximum, so that no exponential overflows."""
    return x.widened() - reduce_axes(x.widened(), "max", axes)


def _divided(x: LazyArray, divisor: LazyArray) -> LazyArray:
    """Divides by a number that many elements share, and whose inverse is a normal float."""
    return x / divisor if current_builder().mode.strict else x * (1 / divisor)


def softmax(x: LazyArray, axes: Sequence[int]) -> LazyArray:
    """Scales exponentials so that they add up to 1 along some axes."""
    weights = _shifted(x, axes).apply("exp")
    total = reduce_axes(weights, "add", axes)
    result = _divided(weights, total).astype(x.dtype)
    current_builder().note_nans(result, total)
    return result


def log_softmax(x: LazyArray, axes: Sequence[int]) -> LazyArray:
    """Takes the logarithm of `softmax`, without underflow."""
    shifted = _shifted(x, axes)
    return (shifted - reduce_axes(shifted.apply("exp"), "add", axes).apply("log")).astype(x.dtype)


def hardmax(x: LazyArray, axes: Sequence[int]) -> LazyArray:
    """Puts 1 at the first maximum along some ascending axes, and 0 elsewhere."""
    _, best = extreme_and_position(x, "maximum", axes)

    def is_best(at: Indices) -> Term:
        return best.broadcast(at).apply("eq", raveled([at[n] for n in axes], [x.shape[n] for n in axes]))

    return compute(x.shape, is_best).astype(x.dtype)


def attention(
    q: LazyArray, k: LazyArray, v: LazyArray, scale: float | None, mask: LazyArray | None, is_causal: bool
) -> LazyArray:
    """Computes scaled dot-product attention on the axes (batch, head, position, feature).

    Several heads of `q` may share one of `k` and `v`. The `mask` is added to the scores, and a row that is masked
    altogether gives zeros. The weights are rounded to the type of `v`, as in fused kernels, if instructions take that.
    """

    def for_each_head(x: LazyArray) -> LazyArray:
        group = ONE if x.shape[1] == q.shape[1] else quotient(q.shape[1], x.shape[1])
        return broadcast_to(repeat(x, 1, group), (*q.shape[:2], *x.shape[2:]))

    k, v = for_each_head(k), for_each_head(v)
    scores = matmul(q, swap_axes(k, -1, -2)) * (fixed(q.shape[-1]) ** -0.5 if scale is None else scale)
    if mask is not None:
        scores += mask.astype(scores.dtype)
    if is_causal:
        scores = triangle(scores, 0, upper=False, filling=-math.inf)
    top = reduce_axes(scores, "max", [-1]).apply("max", float(np.finfo(scores.dtype).min))
    weights = (scores - top).apply("exp")
    total = reduce_axes(weights, "add", [-1])
    inverse = where(total.apply("eq", 0), total, 1 / total)
    target = current_builder().target
    has_products = isinstance(target, Cpu | Gpu) and is_storage_only(v.dtype) and multiplies(target, v.dtype.name)
    if not has_products or q.shape[-2] == ONE:
        return matmul(weights * inverse, v)
    if isinstance(target, Gpu):
        return matmul(weights.astype(v.dtype), v) * inverse
    return matmul((weights * inverse).astype(v.dtype), v)


def centered(x: LazyArray, axes: Sequence[int]) -> tuple[LazyArray, LazyArray]:
    """Subtracts the mean from floats, and also returns it.

    Equal elements must give exactly zero, since a normalization magnifies what is left. So if the first element equals
    the middle one, the sum is taken of the differences from it. Those from an outlier would make the sum less accurate.
    """
    wide = x.widened()
    axes = axes_of(axes, x.rank)
    if not decide(conjunction(at_least(x.shape[axis], 1) for axis in axes)):
        return wide, mean(wide, axes)

    def row_start(at: Indices) -> list[Index]:
        return [ZERO if axis in axes else value for axis, value in enumerate(at)]

    def pivot(at: Indices) -> Term:
        first = wide[row_start(at)]
        second = wide[[x.shape[axis] // 2 if axis in axes else value for axis, value in enumerate(at)]]
        return where((first - second).apply("eq", 0), first, 0)  # false for infinities

    pivots = compute([ONE if axis in axes else extent for axis, extent in enumerate(x.shape)], pivot)
    total = reduce_elements(x.shape, "add", axes, lambda at: wide[at] - pivots[row_start(at)])
    middle = compute(total.shape, lambda at: pivots[at] + total[at] / count_along(x, axes))
    return wide - middle, middle


def moments(x: LazyArray, axes: Sequence[int], correction: float = 0) -> tuple[LazyArray, LazyArray, LazyArray]:
    """Returns the differences from the mean, the mean and the variance. `correction` lessens the variance's divisor."""
    gaps, middle = centered(x, axes)
    squares = reduce_axes(gaps * gaps, "add", axes)
    count = count_along(x, axes)
    if correction % 1:
        return gaps, middle, squares / max(fixed(count) - correction, 0)
    return gaps, middle, squares / simplified(greatest(count - int(correction), 0))


def standardized(x: LazyArray, axes: Sequence[int], epsilon: float) -> tuple[LazyArray, LazyArray, LazyArray]:
    """Normalizes to mean 0 and variance 1. Also returns the mean, and the inverse of the standard deviation."""
    gaps, middle, variance = moments(x, axes)
    deviation = (variance + epsilon).apply("sqrt")
    return _divided(gaps, deviation), middle, 1 / deviation


def rms_normalized(x: LazyArray, axes: Sequence[int], epsilon: float) -> tuple[LazyArray, LazyArray]:
    """Divides by the root of the mean square. Also returns the inverse of that root."""
    wide = x.widened()
    root = (mean(wide * wide, axes) + epsilon).apply("sqrt")
    return _divided(wide, root), 1 / root


def affine(x: LazyArray, scale: LazyArray | None, bias: LazyArray | None, axis: int | None = None) -> LazyArray:
    """Applies a scale and a bias, where given, in the type of `x`. With an `axis`, they are vectors along it."""
    for name, operand in ("mul", scale), ("add", bias):
        if operand is not None:
            x = x.apply(name, (operand if axis is None else along(operand, axis, x.rank)).astype(x.dtype))
    return x


def group_normalized(
    x: LazyArray, groups: Index | int, epsilon: float, scale: LazyArray | None, bias: LazyArray | None
) -> list[LazyArray]:
    """Normalizes each group of a sample's channels. Also returns the statistics that `standardized` gives."""
    batch, channels, *image = x.shape
    grouped = reshape(x, [batch, groups, quotient(channels, index(groups)), *image])
    result, *statistics = standardized(grouped, range(2, grouped.rank), epsilon)
    return [affine(reshape(result, x.shape), scale, bias, 1), *(reshape(each, [batch, groups]) for each in statistics)]


def batch_normalized(
    x: LazyArray,
    middle: LazyArray,
    variance: LazyArray,
    epsilon: float,
    scale: LazyArray | None,
    bias: LazyArray | None,
    folds_mean: bool = False,
) -> LazyArray:
    """Normalizes each channel with given statistics. All operands but `x` have an element for each channel.

    With `folds_mean` or `fastmath=True`, the mean becomes a part of the bias, which is faster but may cancel. On a GPU
    that would take one more kernel unless the mean is a constant.
    """
    wide = x.widened()
    axis = min(x.rank - 1, 1)
    mode = current_builder().mode
    middle = middle.astype(wide.dtype)
    deviation = (variance.astype(wide.dtype) + epsilon).apply("sqrt")
    needs_kernel = isinstance(current_builder().target, Gpu) and middle.constant_elements() is None
    if (folds_mean or mode.fastmath) and not needs_kernel:
        factor = affine(1 / deviation, scale, None)
        return affine(wide, factor, affine(-middle * factor, None, bias), axis)
    gaps = wide - along(middle, axis, x.rank)
    if mode.strict or scale is None:
        return affine(gaps / along(deviation, axis, x.rank), scale, bias, axis)
    return affine(gaps, scale.astype(wide.dtype) / deviation, bias, axis)


def response_normalized(x: LazyArray, size: int, alpha: float, beta: float, bias: float) -> LazyArray:
    """Divides each element by a power of the sum of squares of `size` neighbouring channels."""
    wide = x.widened()
    squares = reshape(wide * wide, [x.shape[0], 1, x.shape[1], product(x.shape[2:])])
    sums = pool(squares, [Window(size, before=(size - 1) // 2, after=size // 2), Window(1)], "add")
    return wide / (bias + alpha / size * reshape(sums, x.shape)).apply("pow", beta)
