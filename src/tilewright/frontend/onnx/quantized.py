"""ONNX's quantized operators. Sums are exact in 32 bits, and ties round to even."""

from typing import Any

import numpy as np

from tilewright.arrays.contract import Widening, matmul
from tilewright.arrays.elementwise import saturated
from tilewright.arrays.lazy import LazyArray, constant
from tilewright.arrays.movement import along, reshape
from tilewright.arrays.shapes import axis_of, is_one, replaced
from tilewright.arrays.window import convolve
from tilewright.errors import require
from tilewright.frontend.onnx.registry import converts, element_type
from tilewright.frontend.onnx.windows import windows_for
from tilewright.ir.dtypes import FLOAT32, FLOAT64, INT32, is_float, is_integer


def _spread(parameter: LazyArray, x: LazyArray, axis: int, block_size: int) -> LazyArray:
    """Broadcasts a scale or a zero point that is for a whole tensor, for each index of an axis, or for blocks."""
    if block_size:
        axis = axis_of(axis, x.rank)
        return parameter.view(x.shape, lambda at: replaced(at, axis, at[axis] // block_size))
    return reshape(parameter, ()) if is_one(parameter.size) else along(parameter, axis_of(axis, x.rank), x.rank)


@converts("QuantizeLinear")
def _quantize(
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
    dtype = zero.dtype if zero is not None else element_type(output_dtype) if output_dtype else np.dtype(np.uint8)
    require(is_integer(dtype) and dtype.itemsize <= 2, f"it does not give {dtype}")
    own = element_type(precision) if precision else scale.dtype if is_float(scale.dtype) else FLOAT64
    steps = (x.cast(own).widened() / _spread(scale, x, axis, block_size).cast(own).widened()).cast(own)
    steps = steps.widened().apply("rint")
    return saturated(steps if zero is None else steps + _spread(zero, x, axis, block_size).astype(steps.dtype), dtype)


@converts("DequantizeLinear")
def _dequantize(
    x: LazyArray,
    scale: LazyArray,
    zero: LazyArray | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> LazyArray:
    dtype = element_type(output_dtype) if output_dtype else scale.dtype
    steps = x if zero is None else x.astype(INT32) - _spread(zero, x, axis, block_size).astype(INT32)
    return (steps.astype(FLOAT32) * _spread(scale, x, axis, block_size).astype(FLOAT32)).astype(dtype)


def _centering(zero: LazyArray | None) -> Widening:
    if zero is None or ((known := zero.constant_elements()) is not None and not known.any()):
        return lambda term, _: term.astype(INT32)
    return lambda term, at: term.astype(INT32) - zero.broadcast(at).astype(INT32)


def _by_rows(parameter: LazyArray | None) -> LazyArray | None:
    if parameter is None or parameter.rank > 1:
        return parameter
    return reshape(parameter, () if is_one(parameter.size) else (-1, 1))


def _requantized(total: LazyArray, scale: LazyArray, zero: LazyArray) -> LazyArray:
    steps = (total.astype(FLOAT64) * scale.astype(FLOAT64)).apply("rint")
    return saturated(steps + reshape(zero, ()).astype(FLOAT64), zero.dtype)


@converts("MatMulInteger")
def _matmul_integer(
    a: LazyArray, b: LazyArray, a_zero: LazyArray | None = None, b_zero: LazyArray | None = None
) -> LazyArray:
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
    return _requantized(_matmul_integer(a, b, a_zero, b_zero), rows * b_scale / reshape(scale, ()), zero)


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
    return _requantized(total, reshape(x_scale, ()) * along(w_scale, 1, total.rank) / reshape(scale, ()), zero)
