"""ONNX's convolutions and pools."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.arrays.convolutions import fastest_convolution
from tilewright.arrays.indexing import scatter_flat
from tilewright.arrays.lazy import LazyArray
from tilewright.arrays.movement import full
from tilewright.arrays.normalization import affine
from tilewright.arrays.shapes import Shape, decide
from tilewright.arrays.transposed import convolve_transposed
from tilewright.arrays.window import Window, average_pool, convolve, pool, pooled_positions
from tilewright.errors import require
from tilewright.frontend.onnx.registry import Ints, converts, extents, numbers, one_of
from tilewright.graph.quantized.forms import is_dequantized
from tilewright.graph.values import as_value, current_graph
from tilewright.ir.expr import at_least
from tilewright.ir.index import Index, greatest
from tilewright.targets.cpu import Cpu

_AUTOMATIC = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
_DISPUTED = (
    "a dilated window reaches beyond the padding, and ONNX's tests and ONNX Runtime disagree on whether its taps there"
    " count. Set count_include_pad to 0."
)


def windows_for(
    image: Shape | None,
    *,
    kernel_shape: Sequence[int],
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> list[Window]:
    """Converts the attributes of a window. Without the `image`'s extents, padding that depends on them is left out."""
    rank = len(kernel_shape)
    is_given = one_of("auto_pad", auto_pad, *_AUTOMATIC) == "NOTSET"
    amounts = numbers(pads if is_given else None, [0] * 2 * rank)
    columns = kernel_shape, numbers(strides, [1] * rank), numbers(dilations, [1] * rank), amounts[:rank], amounts[rank:]
    require(all(len(column) == rank for column in columns), f"its strides, dilations and pads must suit {rank} axes")
    found = [Window(*row, rounds_up=bool(ceil_mode) and is_given) for row in zip(*columns, strict=True)]
    if image is None or not auto_pad.startswith("SAME"):
        return found
    totals = (greatest((n - 1) // w.stride * w.stride + w.reach - n, 0) for w, n in zip(found, image, strict=True))
    return [_padded(window, total, auto_pad == "SAME_UPPER") for window, total in zip(found, totals, strict=True)]


def _padded(window: Window, total: Index, more_after: bool) -> Window:
    before = total // 2 if more_after else total - total // 2
    return replace(window, before=before, after=total - before)


@converts("Conv")
def _conv(x: LazyArray, w: LazyArray, bias: LazyArray | None = None, *, group: int = 1, **geometry: Any) -> LazyArray:
    windows = windows_for(x.shape[2:], **{"kernel_shape": w.fixed_shape[2:], **geometry})
    graph = current_graph()
    is_integer = isinstance(graph.target, Cpu) and all(is_dequantized(graph, as_value(each)) for each in (w, x))
    total = (convolve if is_integer else fastest_convolution)(x, w, windows, group)
    return affine(total, None, bias, 1).astype(x.dtype)


@converts("ConvTranspose")
def _conv_transpose(
    x: LazyArray,
    w: LazyArray,
    bias: LazyArray | None = None,
    *,
    group: int = 1,
    output_padding: Ints = None,
    output_shape: Ints = None,
    **geometry: Any,
) -> LazyArray:
    windows = windows_for(None, **{"kernel_shape": w.fixed_shape[2:], **geometry})
    rule = geometry.get("auto_pad", "")
    extra = numbers(output_padding, [0] * len(windows))
    if output_shape or rule.startswith("SAME"):
        wanted = numbers(output_shape, [n * w.stride for n, w in zip(x.shape[2:], windows, strict=True)])[-len(extra) :]
        rows = zip(windows, x.shape[2:], extra, wanted, strict=True)
        totals = [(window, (n - 1) * window.stride + window.reach + more - size) for window, n, more, size in rows]
        windows = [
            _padded(w, total, rule == "SAME_UPPER") if decide(at_least(total, 1)) else replace(w, before=0, after=total)
            for w, total in totals
        ]
    windows = [replace(window, after=window.after - more) for window, more in zip(windows, extra, strict=True)]
    return affine(convolve_transposed(x, w, windows, group), None, bias, 1).astype(x.dtype)


@converts("MaxPool")
def _max_pool(x: LazyArray, *, outputs: int, storage_order: int = 0, **geometry: Any) -> list[LazyArray]:
    """Converts `MaxPool`. As in ONNX's reference, a NaN is passed over unless a window holds nothing else."""
    windows = windows_for(x.shape[2:], **geometry)
    tops = pool(x, windows, "fmax")
    return [tops, pooled_positions(x, windows, tops, bool(storage_order))] if outputs > 1 else [tops]


@converts("AveragePool")
def _average(x: LazyArray, *, count_include_pad: int = 0, **geometry: Any) -> LazyArray:
    windows = windows_for(x.shape[2:], **geometry)
    if count_include_pad:
        for own, extent in zip(windows, x.shape[2:], strict=True):
            is_inside = at_least(replace(own, rounds_up=False).count(extent), own.count(extent))
            require(own.dilation == 1 or decide(is_inside), _DISPUTED)
    return average_pool(x, windows, bool(count_include_pad))


@converts("LpPool")
def _lp_pool(x: LazyArray, *, p: int = 2, **geometry: Any) -> LazyArray:
    total = pool(abs(x.widened()).apply("pow", p), windows_for(x.shape[2:], **geometry), "add")
    return total.apply("pow", 1 / p).astype(x.dtype)


@converts("MaxUnpool")
def _max_unpool(
    x: LazyArray, positions: LazyArray, output_shape: LazyArray | None = None, **geometry: Any
) -> LazyArray:
    rows = zip(x.shape[2:], windows_for(None, **geometry), strict=True)
    shape = extents(output_shape, [*x.shape[:2], *((n - 1) * w.stride + w.taps - w.before - w.after for n, w in rows)])
    return scatter_flat(full(shape, 0, x.dtype), positions, x, None, len(shape))
