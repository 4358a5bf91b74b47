"""ONNX's quantized operators. Sums are exact in 32 bits, and ties round to even."""

from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.arrays.contract import Widening, matmul
from tilewright.arrays.elementwise import relu
from tilewright.arrays.lazy import LazyArray, constant, current_builder
from tilewright.arrays.movement import along, pad, pick, reshape, stack
from tilewright.arrays.reduce import reduce_axes
from tilewright.arrays.shapes import axis_of, is_one, replaced
from tilewright.arrays.terms import Term, where
from tilewright.arrays.window import convolve
from tilewright.errors import require
from tilewright.frontend.onnx.registry import converts, element_type
from tilewright.frontend.onnx.windows import windows_for
from tilewright.graph.quantized.forms import Quantized
from tilewright.ir.dtypes import FLOAT32, FLOAT64, INT32, DType, is_float, is_integer, limits
from tilewright.ir.expr import cast_to
from tilewright.ir.index import ZERO


def spread(parameter: LazyArray, x: LazyArray, axis: int, block_size: int) -> LazyArray:
    """Broadcasts a scale or a zero point that is for a whole tensor, for each index of an axis, or for blocks."""
    if block_size:
        axis = axis_of(axis, x.rank)
        return parameter.view(x.shape, lambda at: replaced(at, axis, at[axis] // block_size))
    return reshape(parameter, ()) if is_one(parameter.size) else along(parameter, axis_of(axis, x.rank), x.rank)


@converts("QuantizeLinear")
def quantize(
    x: LazyArray,
    scale: LazyArray,
    zero: LazyArray | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> LazyArray:
    """Converts `QuantizeLinear` to an integer type of 8 or 16 bits."""
    dtype = zero.dtype if zero is not None else element_type(output_dtype) if output_dtype else np.dtype(np.uint8)
    require(is_integer(dtype) and dtype.itemsize <= 2, f"it does not give {dtype}")
    own = element_type(precision) if precision else scale.dtype if is_float(scale.dtype) else FLOAT64

    def element(number: Term, step: Term, zero: Term | None) -> Term:
        return _rounded((number.cast(own).widened() / step.cast(own).widened()).cast(own).widened(), zero, dtype)

    return x.lift(element, x, spread(scale, x, axis, block_size), zero and spread(zero, x, axis, block_size))


def _rounded(steps: Term, zero: Term | None, dtype: DType) -> Term:
    offset = cast_to(steps.dtype, ZERO if zero is None else zero.expr)
    return Term(Quantized(steps.expr, offset, dtype, *limits(dtype)).formula)


@converts("DequantizeLinear")
def dequantize(
    x: LazyArray,
    scale: LazyArray,
    zero: LazyArray | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> LazyArray:
    """Converts `DequantizeLinear`."""
    dtype = element_type(output_dtype) if output_dtype else scale.dtype

    def element(raw: Term, step: Term, zero: Term | None) -> Term:
        steps = raw if zero is None else raw.astype(INT32) - zero.astype(INT32)
        return (steps.astype(FLOAT32) * step.astype(FLOAT32)).astype(dtype)

    return x.lift(element, x, spread(scale, x, axis, block_size), zero and spread(zero, x, axis, block_size))


@converts("DynamicQuantizeLinear")
def quantize_dynamically(x: LazyArray) -> list[LazyArray]:
    """Converts `DynamicQuantizeLinear`. As in ONNX Runtime, an input of zeros gets the scale 1.

    Both ends of the range are first found for each row, so that one parallel pass finds them together.
    """
    kept = max(min(x.rank - 1, 2), 0)
    low, high = (reduce_axes(x, combiner, range(kept, x.rank)) for combiner in ("minimum", "maximum"))
    ends = current_builder().stored(stack([-low, high], x.rank))
    below, above = (reshape(relu(reduce_axes(pick(ends, x.rank, n), "maximum", range(x.rank))), ()) for n in range(2))
    scale = where((above + below).apply("eq", 0), 1, (above + below) / 255)
    zero = quantize(below, scale)
    return [quantize(x, scale, zero), scale, zero]


def _centering(zero: LazyArray | None) -> Widening:
    if zero is None or ((known := zero.constant_elements()) is not None and not known.any()):
        return lambda term, _: term.astype(INT32)
    return lambda term, at: term.astype(INT32) - zero.broadcast(at).astype(INT32)


def _by_rows(parameter: LazyArray | None) -> LazyArray | None:
    if parameter is None or parameter.rank > 1:
        return parameter
    return reshape(parameter, () if is_one(parameter.size) else (-1, 1))


def requantized(total: LazyArray, scale: LazyArray, zero: LazyArray) -> LazyArray:
    """Scales a sum in float32, as ONNX Runtime does, or in a strict model in float64, as ONNX's reference does."""
    own = FLOAT64 if current_builder().mode.strict else FLOAT32

    def element(steps: Term, step: Term, zero: Term) -> Term:
        return _rounded(steps.astype(own) * step.astype(own), zero, zero.dtype)

    return total.lift(element, total, scale, reshape(zero, ()))


@converts("MatMulInteger")
def matmul_integer(
    a: LazyArray, b: LazyArray, a_zero: LazyArray | None = None, b_zero: LazyArray | None = None
) -> LazyArray:
    """Converts `MatMulInteger`, whose zero points may be for each row of `a` and each column of `b`."""
    return matmul(a, b, _centering(_by_rows(a_zero)), _centering(b_zero))


@converts("QLinearMatMul")
def _qlinear_matmul(
    a: LazyArray,
    a_scale: LazyArray,
    a_zero: LazyArray,
    b: LazyArray,
    b_scale: LazyArray,
    b_zero: LazyArray,
    scale: LazyArray,
    zero: LazyArray,
) -> LazyArray:
    rows = _by_rows(a_scale)
    assert rows is not None
    return requantized(matmul_integer(a, b, a_zero, b_zero), rows * b_scale / reshape(scale, ()), zero)


@converts("ConvInteger")
def _conv_integer(
    x: LazyArray,
    w: LazyArray,
    x_zero: LazyArray | None = None,
    w_zero: LazyArray | None = None,
    *,
    group: int = 1,
    **geometry: Any,
) -> LazyArray:
    windows = windows_for(x.shape[2:], **{"kernel_shape": w.fixed_shape[2:], **geometry})
    border = constant(0, x.dtype) if x_zero is None else reshape(x_zero, ())
    if border.constant_elements() is None:  # a kernel's own copy with a border needs a number for it
        x = pad(x, {axis: (window.before, window.after) for axis, window in enumerate(windows, 2)}, border)
        windows = [replace(window, before=0, after=0) for window in windows]
    weights = _centering(None if w_zero is None else along(w_zero, 0, w.rank))
    return convolve(x, w, windows, group, _centering(border), weights, border[()])


@converts("QLinearConv")
def _qlinear_conv(
    x: LazyArray,
    x_scale: LazyArray,
    x_zero: LazyArray,
    w: LazyArray,
    w_scale: LazyArray,
    w_zero: LazyArray,
    scale: LazyArray,
    zero: LazyArray,
    bias: LazyArray | None = None,
    **attributes: Any,
) -> LazyArray:
    total = _conv_integer(x, w, x_zero, w_zero, **attributes)
    total = total if bias is None else total + along(bias, 1, total.rank)
    return requantized(total, reshape(x_scale, ()) * along(w_scale, 1, total.rank) / reshape(scale, ()), zero)
