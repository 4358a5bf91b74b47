"""ATen's reductions, normalizations, products and windows."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from tilewright.arrays import normalization, window
from tilewright.arrays.contract import matmul
from tilewright.arrays.convolutions import fastest_convolution
from tilewright.arrays.elementwise import log_add_exp, truth
from tilewright.arrays.indexing import take_along_axis
from tilewright.arrays.lazy import LazyArray
from tilewright.arrays.movement import reshape, squeeze, unsqueeze
from tilewright.arrays.normalization import affine, moments, standardized
from tilewright.arrays.reduce import Combiner, count_along, extreme_and_position, mean, norm, reduce_axes, scan
from tilewright.arrays.shapes import axis_of, decide
from tilewright.arrays.top import top_positions
from tilewright.arrays.transposed import convolve_transposed
from tilewright.arrays.window import Window
from tilewright.errors import require
from tilewright.frontend.torch.registry import (
    CONVERTERS,
    conversion,
    converts,
    notes,
    reshaped,
    result_type,
    typed,
    unrounded,
    wide,
)
from tilewright.ir.dtypes import FLOAT32, FLOAT64, is_float
from tilewright.ir.expr import equal
from tilewright.ir.index import ONE, Index, index


def _axes(x: LazyArray, dims: Any) -> list[int]:
    given = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return [axis_of(axis, x.rank) for axis in given] if x.rank else []


def _kept(result: LazyArray, axes: Sequence[int], keepdim: bool) -> LazyArray:
    return result if keepdim else squeeze(result, axes)


def _reduce(combiner: str, x: LazyArray, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> LazyArray:
    axes = _axes(x, dim)
    return _kept(reduce_axes(wide(x), combiner, axes), axes, keepdim)


@converts("mean")
def _mean(x: LazyArray, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> LazyArray:
    axes = _axes(x, dim)
    return _kept(mean(unrounded(x), axes), axes, keepdim)


def _position(
    combiner: str, x: LazyArray, dim: int | None = None, keepdim: bool = False
) -> tuple[LazyArray, LazyArray]:
    axes = _axes(x, dim)
    extreme, place = extreme_and_position(x, combiner, axes)
    return _kept(extreme, axes, keepdim), _kept(place, axes, keepdim)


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
        "_softmax": lambda x, dim, _: normalization.softmax(x, _axes(x, dim)),
        "_log_softmax": lambda x, dim, _: normalization.log_softmax(x, _axes(x, dim)),
    }
)


def _ordered(x: LazyArray, dim: int, count: Index, largest: bool, is_stable: bool) -> list[LazyArray | None]:
    """Returns the first values in order, and their positions only if the order of ties is defined."""
    require(conversion.get().is_on_cpu and x.rank and is_float(x.dtype), "PyTorch is quicker on integers and on a GPU")
    places = top_positions(x, axis_of(dim, x.rank), count, largest)
    return [take_along_axis(x, places, axis_of(dim, x.rank)), places if is_stable else None]


@converts("sort.default", "sort.stable")
def _sort(x: LazyArray, dim: int = -1, descending: bool = False, stable: bool | None = None) -> list[LazyArray | None]:
    return _ordered(x, dim, x.shape[dim] if x.rank else ONE, descending, bool(stable))


@converts("topk.default")
def _top(x: LazyArray, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[LazyArray | None]:
    require(sorted, "its results are in an order of PyTorch's own")
    return _ordered(x, dim, index(k), largest, False)


def _cumulate(combiner: Combiner, x: LazyArray, dim: int, dtype: Any = None) -> LazyArray:
    """Accumulates as eager mode does: float32 in float64 and 16-bit floats in float32."""
    terms = typed(x).astype(FLOAT64) if result_type() == FLOAT32 else wide(x)
    return scan(terms, combiner, axis_of(dim, x.rank))


_SCANS: dict[str, Combiner] = {"cumsum": "add", "cumprod": "mul", "logcumsumexp": log_add_exp}
CONVERTERS.update({name: partial(_cumulate, combiner) for name, combiner in _SCANS.items()})


@converts("any")
def _any(x: LazyArray, dim: Any = None, keepdim: bool = False) -> LazyArray:
    require(dim != [], "it has no axes")
    axes = _axes(x, dim)
    return _kept(reduce_axes(truth(x), "bitor", axes), axes, keepdim)


@converts("linalg_vector_norm")
def _norm(x: LazyArray, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> LazyArray:
    require(ord in (1, 2, math.inf), f"its order is {ord}")
    axes = _axes(x, dim)
    is_single = decide(equal(count_along(x, axes), 1))  # its square may overflow
    return _kept(norm(wide(x), 1 if is_single else ord, axes), axes, keepdim)


@converts("var.correction", "var_mean.correction")
def _variance(
    x: LazyArray, dim: Any = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[LazyArray, LazyArray]:
    """Returns the variance and the mean, which eager mode computes in float64."""
    axes = _axes(x, dim)
    _, middle, variance = moments(x.astype(FLOAT64), axes, 1 if correction is None else correction)
    return _kept(variance, axes, keepdim), _kept(middle, axes, keepdim)


@converts("std.correction", "std_mean.correction")
def _deviation(*args: Any, **options: Any) -> tuple[LazyArray, LazyArray]:
    variance, middle = _variance(*args, **options)
    return variance.apply("sqrt"), middle


def _unmerged(x: LazyArray, kept: int) -> LazyArray:
    """Undoes the reshape that has merged symbolic axes into the first one, and has kept so many others.

    Tracing does that to the operands of a product, which could then not be fused with its neighbours.
    """
    source = notes().reshaped.get(x, x)
    return source if x.shape[0].terms and source.rank > x.rank and source.shape[-kept:] == x.shape[-kept:] else x


@converts("mm.default")
def _product(a: LazyArray, b: LazyArray) -> LazyArray:
    return reshaped(matmul(_unmerged(a, 1), b))


@converts("bmm.default")
def _batched_product(a: LazyArray, b: LazyArray) -> LazyArray:
    first, second = _unmerged(a, 2), _unmerged(b, 2)
    return reshaped(matmul(first, second)) if first.shape[:-2] == second.shape[:-2] else matmul(a, b)


@converts("addmm.default")
def _add_product(bias: LazyArray, a: LazyArray, b: LazyArray, *, beta: float = 1, alpha: float = 1) -> LazyArray:
    product = matmul(_unmerged(a, 1) if bias.rank < 2 else a, b)
    total = product if alpha == 1 else product * alpha
    return reshaped(total + (wide(bias) if beta == 1 else wide(bias) * beta) if beta else total)


@converts("native_layer_norm")
def _layer_norm(
    x: LazyArray, shape: Sequence[int], weight: LazyArray | None, bias: LazyArray | None, eps: float
) -> tuple[LazyArray, ...]:
    result, *statistics = standardized(x, range(x.rank - len(shape), x.rank), eps)
    return affine(result, weight, bias), *statistics


@converts("native_group_norm")
def _group_norm(
    x: LazyArray, weight: LazyArray | None, bias: LazyArray | None, n: int, _: int, __: int, groups: int, eps: float
) -> list[LazyArray]:
    return normalization.group_normalized(x, groups, eps, weight, bias)


@converts("_native_batch_norm_legit_no_training")
def _batch_norm(
    x: LazyArray,
    weight: LazyArray | None,
    bias: LazyArray | None,
    middle: LazyArray,
    variance: LazyArray,
    _: float,
    eps: float,
) -> LazyArray:
    return normalization.batch_normalized(x, middle, variance, eps, weight, bias, folds_mean=True)


@converts("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    q: LazyArray,
    k: LazyArray,
    v: LazyArray,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    attn_mask: LazyArray | None = None,
    scale: float | None = None,
) -> LazyArray:
    require(not dropout_p, "it draws random numbers")
    return normalization.attention(q, k, v, scale, attn_mask, is_causal)


@converts("_scaled_dot_product_flash_attention")
def _flash_attention(
    q: LazyArray, k: LazyArray, v: LazyArray, dropout_p: float = 0, is_causal: bool = False, *_: bool, **options: Any
) -> LazyArray:
    require(not is_causal or q.shape[-2] == k.shape[-2], "its causal mask ends at the last key")
    return _attention(q, k, v, dropout_p, is_causal, **options)


@converts("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")
def _biased_attention(
    q: LazyArray,
    k: LazyArray,
    v: LazyArray,
    bias: LazyArray | None,
    _: bool,
    dropout_p: float = 0,
    is_causal: bool = False,
    *__: bool,
    scale: float | None = None,
) -> LazyArray:
    return _attention(q, k, v, dropout_p, is_causal, attn_mask=bias, scale=scale)


def _for_each(values: Any, rank: int) -> list[int]:
    own = [values] if isinstance(values, int) else list(values)
    return own * (rank // len(own))


@converts("convolution")
def _convolution(
    x: LazyArray,
    w: LazyArray,
    bias: LazyArray | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    extra: Any,
    groups: int,
) -> LazyArray:
    settings = zip(
        w.fixed_shape[2:], *(_for_each(each, w.rank - 2) for each in (stride, dilation, padding, extra)), strict=True
    )
    own = [
        Window(taps, step, gap, side, side - more if transposed else side) for taps, step, gap, side, more in settings
    ]
    return affine((convolve_transposed if transposed else fastest_convolution)(x, w, own, groups), None, bias, 1)


def _pooling(rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> list[Window]:
    settings = zip(*(_for_each(each, rank) for each in (kernel, stride or kernel, dilation, padding)), strict=True)
    return [Window(taps, step, gap, side, side, ceil_mode) for taps, step, gap, side in settings]


def _batched(rank: int, x: LazyArray) -> LazyArray:
    return unsqueeze(x, [0]) if x.rank < rank + 2 else x


def _like(x: LazyArray, result: LazyArray) -> LazyArray:
    return reshape(result, result.shape[-x.rank :])


def _max_pool(
    rank: int, x: LazyArray, kernel: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> tuple[LazyArray]:
    own = _pooling(rank, kernel, stride, padding, dilation, ceil_mode)
    return (_like(x, window.pool(_batched(rank, x), own, "maximum")),)


def _average_pool(
    rank: int,
    x: LazyArray,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> LazyArray:
    own = _pooling(rank, kernel, stride, padding, 1, ceil_mode)
    image = _batched(rank, x)
    if divisor_override:
        return _like(x, window.pool(wide(image), own, "add") / divisor_override)
    return _like(x, window.average_pool(image, own, count_include_pad))


for _rank in 2, 3:
    CONVERTERS[f"max_pool{_rank}d_with_indices"] = partial(_max_pool, _rank)
    CONVERTERS[f"avg_pool{_rank}d"] = partial(_average_pool, _rank)
    CONVERTERS[f"_adaptive_avg_pool{_rank}d"] = lambda x, size: window.adaptive_average_pool(wide(x), size)
