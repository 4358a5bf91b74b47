"""ONNX's convolutions and pools."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.arrays import windows as ops
from tilewright.arrays.indexing import scatter_rows
from tilewright.arrays.shapes import along, full, reshape
from tilewright.arrays.transposed import convolve_transposed
from tilewright.arrays.windows import Window
from tilewright.arrays.winograd import fastest_convolution
from tilewright.errors import require
from tilewright.frontend.onnx.registry import converts, numbers, one_of
from tilewright.graph.values import Value
from tilewright.ir.dtypes import DType, is_float

Ints = Sequence[int] | None

_AUTOMATIC = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def windows_for(
    extents: Sequence[int] | None,
    *,
    kernel_shape: Sequence[int],
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> list[Window]:
    """Without the input's `extents`, padding that depends on them is left out."""
    rank, is_given = len(kernel_shape), one_of("auto_pad", auto_pad, *_AUTOMATIC) == "NOTSET"
    amounts = numbers(pads if is_given else None, [0] * 2 * rank)
    columns = kernel_shape, numbers(strides, [1] * rank), numbers(dilations, [1] * rank), amounts[:rank], amounts[rank:]
    require(all(len(column) == rank for column in columns), f"its strides, dilations and pads must suit {rank} axes")
    found = [Window(*row, rounds_up=bool(ceil_mode) and is_given) for row in zip(*columns, strict=True)]
    if extents is None or not auto_pad.startswith("SAME"):
        return found
    totals = (max((n - 1) // w.stride * w.stride + w.reach - n, 0) for w, n in zip(found, extents, strict=True))
    return [_padded(window, total, auto_pad == "SAME_UPPER") for window, total in zip(found, totals, strict=True)]


def _padded(window: Window, total: int, more_after: bool) -> Window:
    before = total // 2 if more_after else total - total // 2
    return replace(window, before=before, after=total - before)


def _biased(total: Value, bias: Value | None, dtype: DType) -> Value:
    return (total if bias is None else total + along(bias.widened(), 1, total.rank)).astype(dtype)


@converts("Conv")
def conv(x: Value, w: Value, bias: Value | None = None, *, group: int = 1, **geometry: Any) -> Value:
    windows = windows_for(x.shape[2:], **{"kernel_shape": w.shape[2:], **geometry})
    return _biased(fastest_convolution(x, w, windows, group), bias, x.dtype)


@converts("ConvTranspose")
def conv_transpose(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    output_padding: Ints = None,
    output_shape: Ints = None,
    **geometry: Any,
) -> Value:
    windows, rule = windows_for(None, **{"kernel_shape": w.shape[2:], **geometry}), geometry.get("auto_pad", "")
    extra = numbers(output_padding, [0] * len(windows))
    if output_shape or rule.startswith("SAME"):
        wanted = numbers(output_shape, [n * w.stride for n, w in zip(x.shape[2:], windows, strict=True)])[-len(extra) :]
        rows = zip(windows, x.shape[2:], extra, wanted, strict=True)
        totals = [(window, (n - 1) * window.stride + window.reach + more - size) for window, n, more, size in rows]
        windows = [
            _padded(w, total, rule == "SAME_UPPER") if total > 0 else replace(w, before=0, after=total)
            for w, total in totals
        ]
    windows = [replace(window, after=window.after - more) for window, more in zip(windows, extra, strict=True)]
    return _biased(convolve_transposed(x, w, windows, group), bias, x.dtype)


@converts("MaxPool")
def max_pool(x: Value, *, outputs: int, storage_order: int = 0, **geometry: Any) -> list[Value]:
    """As in ONNX's reference, a NaN is passed over unless a window holds nothing else."""
    windows = windows_for(x.shape[2:], **geometry)
    tops = ops.pool(x, windows, "fmax" if is_float(x.dtype) else "max")
    return [tops, ops.pooled_positions(x, windows, tops, bool(storage_order))] if outputs > 1 else [tops]


@converts("AveragePool")
def average_pool(x: Value, *, count_include_pad: int = 0, **geometry: Any) -> Value:
    windows = windows_for(x.shape[2:], **geometry)
    for window, extent in zip(windows, x.shape[2:], strict=True) if count_include_pad else ():
        overhangs = window.count(extent) > replace(window, rounds_up=False).count(extent)
        dispute = "ONNX's tests and ONNX Runtime disagree on whether its taps there count. Set count_include_pad to 0."
        require(not overhangs or window.dilation == 1, f"a dilated window reaches beyond the padding, and {dispute}")
    return ops.average_pool(x, windows, bool(count_include_pad))


@converts("LpPool")
def lp_pool(x: Value, *, p: int = 2, **geometry: Any) -> Value:
    total = ops.pool(abs(x.widened()).apply("pow", p), windows_for(x.shape[2:], **geometry), "add")
    return total.apply("pow", 1 / p).astype(x.dtype)


@converts("MaxUnpool")
def max_unpool(x: Value, positions: Value, output_shape: Value | None = None, **geometry: Any) -> Value:
    rows = zip(x.shape[2:], windows_for(None, **geometry), strict=True)
    shape = numbers(output_shape, [*x.shape[:2], *((n - 1) * w.stride + w.taps - w.before - w.after for n, w in rows)])
    zeros = full((math.prod(shape), 1), 0, x.dtype)
    return reshape(scatter_rows(zeros, reshape(positions, [x.size]), reshape(x, [x.size, 1]), None), shape)
