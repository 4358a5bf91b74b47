"""ONNX's quantized operators. Sums are exact in 32 bits, and ties round to even."""

from typing import Any

import numpy as np

from tilewright.arrays.elementwise import saturated
from tilewright.arrays.products import Widening, matmul
from tilewright.arrays.shapes import along, axis_of, changed, reshape
from tilewright.arrays.windows import convolve
from tilewright.errors import require
from tilewright.frontend.onnx.registry import converts, element_type, numbers
from tilewright.frontend.onnx.windows import windows_for
from tilewright.graph.values import Value, compute, constant
from tilewright.ir.dtypes import FLOAT32, FLOAT64, INT32, is_float, is_integer


def _spread(parameter: Value, x: Value, axis: int, block_size: int) -> Value:
    """A scale or a zero point, which is for a whole tensor, for each index of an axis, or for blocks along one."""
    if block_size:
        axis = axis_of(axis, x.rank)
        return compute(x.shape, lambda at: parameter[changed(at, axis, at[axis] // block_size)])
    return reshape(parameter, ()) if parameter.size == 1 else along(parameter, axis_of(axis, x.rank), x.rank)


@converts("QuantizeLinear")
def quantize(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = zero.dtype if zero is not None else element_type(output_dtype) if output_dtype else np.dtype(np.uint8)
    require(is_integer(dtype) and dtype.itemsize <= 2, f"it does not give {dtype}")
    own = element_type(precision) if precision else scale.dtype if is_float(scale.dtype) else FLOAT64
    steps = (x.cast(own).widened() / _spread(scale, x, axis, block_size).cast(own).widened()).cast(own)
    steps = steps.widened().apply("rint")
    return saturated(steps if zero is None else steps + _spread(zero, x, axis, block_size).astype(steps.dtype), dtype)


@converts("DequantizeLinear")
def dequantize(
    x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Value:
    dtype = element_type(output_dtype) if output_dtype else scale.dtype
    steps = x if zero is None else x.astype(INT32) - _spread(zero, x, axis, block_size).astype(INT32)
    return (steps.astype(FLOAT32) * _spread(scale, x, axis, block_size).astype(FLOAT32)).astype(dtype)


def _centering(zero: Value | None) -> Widening:
    if zero is None or (zero.is_constant and not any(numbers(zero))):
        return lambda term, _: term.astype(INT32)
    return lambda term, at: term.astype(INT32) - zero.broadcast(at).astype(INT32)


def _by_rows(parameter: Value | None) -> Value | None:
    if parameter is None or parameter.rank > 1:
        return parameter
    return reshape(parameter, () if parameter.size == 1 else (-1, 1))


def _requantized(total: Value, scale: Value, zero: Value) -> Value:
    steps = (total.astype(FLOAT64) * scale.astype(FLOAT64)).apply("rint")
    return saturated(steps + reshape(zero, ()).astype(FLOAT64), zero.dtype)


@converts("MatMulInteger")
def matmul_integer(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    return matmul(a, b, _centering(_by_rows(a_zero)), _centering(b_zero))


@converts("QLinearMatMul")
def qlinear_matmul(
    a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, scale: Value, zero: Value
) -> Value:
    rows = _by_rows(a_scale)
    assert rows is not None
    return _requantized(matmul_integer(a, b, a_zero, b_zero), rows * b_scale / reshape(scale, ()), zero)


@converts("ConvInteger")
def conv_integer(
    x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, *, group: int = 1, **geometry: Any
) -> Value:
    windows = windows_for(x.shape[2:], **{"kernel_shape": w.shape[2:], **geometry})
    border = constant(0, x.dtype) if x_zero is None else reshape(x_zero, ())
    weights = _centering(None if w_zero is None else along(w_zero, 0, w.rank))
    return convolve(x, w, windows, group, _centering(border), weights, border[()])


@converts("QLinearConv")
def qlinear_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    **attributes: Any,
) -> Value:
    total = conv_integer(x, w, x_zero, w_zero, **attributes)
    total = total if bias is None else total + along(bias, 1, total.rank)
    return _requantized(total, reshape(x_scale, ()) * along(w_scale, 1, total.rank) / reshape(scale, ()), zero)
