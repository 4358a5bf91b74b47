"""ATen's reductions, normalizations, products and windows."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewright.arrays import reductions, windows
from tilewright.arrays.products import matmul
from tilewright.arrays.reductions import centered, mean, reduce_axes, standardized
from tilewright.arrays.shapes import along, axis_of, changed, move_axis, reshape, squeeze, unsqueeze
from tilewright.arrays.terms import Term, inside, where
from tilewright.arrays.transposed import convolve_transposed
from tilewright.arrays.windows import Window
from tilewright.arrays.winograd import fastest_convolution
from tilewright.errors import require
from tilewright.frontend.torch.registry import CONVERTERS, converts, result_type, typed, unrounded, wide
from tilewright.graph.values import Indices, Value, compute, constant, reduced
from tilewright.ir.dtypes import BOOL, FLOAT32, FLOAT64, is_float


def _axes(x: Value, dims: Any) -> list[int]:
    given = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return [axis_of(axis, x.rank) for axis in given] if x.rank else []


def _kept(result: Value, axes: Sequence[int], keepdim: bool) -> Value:
    return result if keepdim else squeeze(result, axes)


def _reduce(combiner: str, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    axes = _axes(x, dim)
    return _kept(reduce_axes(wide(x), combiner, axes), axes, keepdim)


@converts("mean")
def _mean(x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    axes = _axes(x, dim)
    return _kept(mean(unrounded(x), axes), axes, keepdim)


def _position(combiner: str, x: Value, dim: int | None = None, keepdim: bool = False) -> tuple[Value, Value]:
    own = reshape(x, [-1]) if dim is None else x
    extreme = reduce_axes(own, combiner, axes := [axis_of(dim or 0, own.rank)])
    place = reductions.position_of(own, extreme, axes[0], False)
    shape = [1] * x.rank * keepdim if dim is None else _kept(extreme, axes, keepdim).shape
    return reshape(extreme, shape), reshape(place, shape)


_COMBINERS = {"sum": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}
CONVERTERS.update({name: partial(_reduce, combiner) for name, combiner in _COMBINERS.items()})
CONVERTERS.update(
    {
        "max.default": partial(_reduce, "maximum"),
        "min.default": partial(_reduce, "minimum"),
        "max.dim": partial(_position, "maximum"),
        "min.dim": partial(_position, "minimum"),
        "argmax": lambda *args, **options: _position("maximum", *args, **options)[1],
        "argmin": lambda *args, **options: _position("minimum", *args, **options)[1],
        "_softmax": lambda x, dim, _: reductions.softmax(x, _axes(x, dim)),
        "_log_softmax": lambda x, dim, _: reductions.log_softmax(x, _axes(x, dim)),
        "mm.default": matmul,
        "bmm.default": matmul,
    }
)


def _cumulate(multiplies: bool, x: Value, dim: int, dtype: Any = None) -> Value:
    """As in eager mode, float32 is accumulated in float64 and 16-bit floats in float32."""
    terms = typed(x).astype(FLOAT64) if result_type() == FLOAT32 else typed(x)
    return reductions.running(terms, axis_of(dim, x.rank), multiplies, False, False)


CONVERTERS.update({"cumsum": partial(_cumulate, False), "cumprod": partial(_cumulate, True)})


@converts("any")
def _any(x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    require(dim != [], "it has no axes")
    return _kept(reduce_axes(x if x.dtype == BOOL else x.apply("ne", 0), "bitor", axes := _axes(x, dim)), axes, keepdim)


@converts("linalg_vector_norm")
def _norm(x: Value, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    require(ord in (1, 2, math.inf), f"its order is {ord}")
    axes = _axes(x, dim)
    if ord == 2 and math.prod(x.shape[axis] for axis in axes) != 1:
        return _kept(reduce_axes(wide(x) * wide(x), "add", axes).apply("sqrt"), axes, keepdim)
    return _kept(reduce_axes(abs(wide(x)), "maximum" if ord == math.inf else "add", axes), axes, keepdim)


@converts("var.correction", "var_mean.correction")
def _variance(
    x: Value, dim: Any = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Value, Value]:
    """Also the mean. Eager mode computes both in float64."""
    axes = _axes(x, dim)
    gaps, middle = centered(x.astype(FLOAT64), axes)
    count = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    return _kept(reduce_axes(gaps * gaps, "add", axes) / max(count, 0), axes, keepdim), _kept(middle, axes, keepdim)


@converts("std.correction", "std_mean.correction")
def _deviation(*args: Any, **options: Any) -> tuple[Value, Value]:
    variance, middle = _variance(*args, **options)
    return variance.apply("sqrt"), middle


@converts("addmm.default")
def _add_product(bias: Value, a: Value, b: Value, *, beta: float = 1, alpha: float = 1) -> Value:
    total = matmul(a, b) if alpha == 1 else matmul(a, b) * alpha
    return total + (wide(bias) if beta == 1 else wide(bias) * beta) if beta else total


def _affine(x: Value, weight: Value | None, bias: Value | None, axis: int | None = None) -> Value:
    for name, own in ("mul", weight), ("add", bias):
        if own is not None:
            x = x.apply(name, (own if axis is None else along(own, axis, x.rank)).astype(x.dtype))
    return x


@converts("native_layer_norm")
def _layer_norm(
    x: Value, shape: Sequence[int], weight: Value | None, bias: Value | None, eps: float
) -> tuple[Value, ...]:
    result, *statistics = standardized(x, range(x.rank - len(shape), x.rank), eps)
    return _affine(result, weight, bias), *statistics


@converts("native_group_norm")
def _group_norm(
    x: Value, weight: Value | None, bias: Value | None, n: int, _: int, __: int, groups: int, eps: float
) -> tuple[Value, ...]:
    result, *statistics = standardized(reshape(x, (n, groups, -1, *x.shape[2:])), range(2, x.rank + 1), eps)
    return _affine(reshape(result, x.shape), weight, bias, 1), *(reshape(each, (n, groups)) for each in statistics)


@converts("_native_batch_norm_legit_no_training")
def _batch_norm(
    x: Value, weight: Value | None, bias: Value | None, middle: Value, variance: Value, _: float, eps: float
) -> tuple[Value]:
    scale = _affine(1 / (variance.astype(x.widened().dtype) + eps).apply("sqrt"), weight, None)
    return (_affine(x.widened(), scale, _affine(-middle.astype(scale.dtype) * scale, None, bias), 1),)


@converts("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    q: Value,
    k: Value,
    v: Value,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> tuple[Value]:
    """A row that is masked altogether gives zeros."""
    require(not dropout_p, "it draws random numbers")
    k, v = (compute((*q.shape[:2], *x.shape[2:]), partial(_of_group, x, q.shape[1] // x.shape[1])) for x in (k, v))
    scores = matmul(q, move_axis(k, -1, -2)) * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores if attn_mask is None else scores + attn_mask.astype(scores.dtype)
    if is_causal:
        whole = scores
        scores = compute(
            whole.shape, lambda at: where(inside((at[-2] - at[-1], 0, whole.shape[-2])), whole[at], -math.inf)
        )
    top = reduce_axes(scores, "max", [-1]).apply("max", float(np.finfo(scores.dtype).min))
    total = reduce_axes(weights := (scores - top).apply("exp"), "add", [-1])
    return (matmul(weights * where(total.apply("eq", 0), total, 1 / total), v.widened()),)


def _of_group(x: Value, size: int, at: Indices) -> Term:
    return x.broadcast((at[0], at[1] // size, *at[2:]))


def _for_each(values: Any, rank: int) -> list[int]:
    own = [values] if isinstance(values, int) else list(values)
    return own * (rank // len(own))


@converts("convolution")
def _convolution(
    x: Value,
    w: Value,
    bias: Value | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    extra: Any,
    groups: int,
) -> Value:
    settings = zip(
        w.shape[2:], *(_for_each(each, w.rank - 2) for each in (stride, dilation, padding, extra)), strict=True
    )
    own = [Window(taps, step, gap, side, side - more * transposed) for taps, step, gap, side, more in settings]
    return _affine((convolve_transposed if transposed else fastest_convolution)(x, w, own, groups), None, bias, 1)


def _pooling(rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> list[Window]:
    settings = zip(*(_for_each(each, rank) for each in (kernel, stride or kernel, dilation, padding)), strict=True)
    return [Window(taps, step, gap, side, side, ceil_mode) for taps, step, gap, side in settings]


def _batched(rank: int, x: Value) -> Value:
    return unsqueeze(x, [0]) if x.rank < rank + 2 else x


def _like(x: Value, result: Value) -> Value:
    return reshape(result, result.shape[-x.rank :])


def _max_pool(
    rank: int, x: Value, kernel: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> tuple[Value]:
    own = _pooling(rank, kernel, stride, padding, dilation, ceil_mode)
    return (_like(x, windows.pool(_batched(rank, x), own, "maximum" if is_float(x.dtype) else "max")),)


def _average_pool(
    rank: int,
    x: Value,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    own, image = _pooling(rank, kernel, stride, padding, 1, ceil_mode), _batched(rank, x)
    if divisor_override:
        return _like(x, windows.pool(wide(image), own, "add") / divisor_override)
    return _like(x, windows.average_pool(image, own, count_include_pad))


def _adaptive_pool(x: Value, size: Sequence[int]) -> Value:
    result = wide(x)
    for axis, count in zip(range(x.rank - len(size), x.rank), size, strict=True):
        places, length = np.arange(count)[:, None], x.shape[axis]
        starts, stops = places * length // count, -(-(places + 1) * length // count)
        result = _mean_between(result, axis, starts, stops)
    return result


def _mean_between(x: Value, axis: int, starts: Any, stops: Any) -> Value:
    taps, count, length = int((stops - starts).max()), len(starts), x.shape[axis]

    def term(at: Indices, step: Indices) -> Term:
        place, stop = at[axis] * length // count + step[0], ((at[axis] + 1) * length + count - 1) // count
        return where(inside((stop - place, 1, length + 1), (place, 0, length)), x[changed(at, axis, place)], 0)

    return reduced(changed(x.shape, axis, count), "add", [taps], term) / along(
        constant(stops - starts, x.dtype), axis, x.rank
    )


for _rank in 2, 3:
    CONVERTERS[f"max_pool{_rank}d_with_indices"] = partial(_max_pool, _rank)
    CONVERTERS[f"avg_pool{_rank}d"] = partial(_average_pool, _rank)
    CONVERTERS[f"_adaptive_avg_pool{_rank}d"] = _adaptive_pool
