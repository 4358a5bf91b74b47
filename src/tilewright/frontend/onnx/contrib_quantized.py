"""The quantized operators that ONNX Runtime's tools write.

Most are an ordinary operator between `DequantizeLinear` and `QuantizeLinear`, and `graph/quantized` keeps those in
integers.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import add, mul

from tilewright.arrays.elementwise import leaky_relu
from tilewright.arrays.lazy import LazyArray, constant
from tilewright.arrays.movement import concatenate, move_axes, reshape, swap_axes
from tilewright.arrays.normalization import affine, softmax
from tilewright.arrays.reduce import mean
from tilewright.arrays.shapes import axis_of
from tilewright.arrays.terms import where
from tilewright.errors import Error, require
from tilewright.frontend.onnx.contrib import embed_layer_normalization, standard_operator
from tilewright.frontend.onnx.contrib_attention import fused_attention
from tilewright.frontend.onnx.quantized import dequantize, matmul_integer, quantize, quantize_dynamically, requantized
from tilewright.frontend.onnx.recurrent import recurrent_layer
from tilewright.frontend.onnx.registry import Ints, converts_contrib
from tilewright.ir.dtypes import FLOAT32

Optional = LazyArray | None


def _like(x: LazyArray, result: LazyArray, scale: LazyArray, zero: Optional) -> LazyArray:
    """Quantizes a result to the type of an operand."""
    return quantize(result, scale, constant(0, x.dtype) if zero is None else zero)


@converts_contrib("QuantizeLinear")
def _quantize(x: LazyArray, scale: LazyArray, zero: Optional = None, *, axis: int = 1) -> LazyArray:
    return quantize(x, scale, zero, axis=axis)


@converts_contrib("DequantizeLinear")
def _dequantize(x: LazyArray, scale: LazyArray, zero: Optional = None, *, axis: int = 1) -> LazyArray:
    return dequantize(x, scale, zero, axis=axis)


def _binary(
    function: Callable[[LazyArray, LazyArray], LazyArray],
    a: LazyArray,
    a_scale: LazyArray,
    a_zero: Optional = None,
    b: Optional = None,
    b_scale: Optional = None,
    b_zero: Optional = None,
    scale: Optional = None,
    zero: Optional = None,
) -> LazyArray:
    result = function(dequantize(a, a_scale, a_zero), dequantize(_given(b, "B"), _given(b_scale, "B_scale"), b_zero))
    return _like(a, result, _given(scale, "C_scale"), zero)


def _given(x: Optional, name: str) -> LazyArray:
    """Checks an input that is required, although it follows an optional one."""
    require(x is not None, f"it needs its input {name}")
    assert x is not None
    return x


converts_contrib("QLinearAdd")(partial(_binary, add))
converts_contrib("QLinearMul")(partial(_binary, mul))


@converts_contrib("QLinearWhere")
def _where(
    condition: LazyArray,
    a: LazyArray,
    a_scale: LazyArray,
    a_zero: LazyArray,
    b: LazyArray,
    b_scale: LazyArray,
    b_zero: LazyArray,
    scale: LazyArray,
    zero: LazyArray,
) -> LazyArray:
    return _binary(partial(where, condition), a, a_scale, a_zero, b, b_scale, b_zero, scale, zero)


@converts_contrib("QLinearConcat")
def _concat(scale: LazyArray, zero: LazyArray, *parts: LazyArray, axis: int) -> LazyArray:
    require(parts and len(parts) % 3 == 0 and all(parts), "each tensor needs a scale and a zero point")
    return concatenate([quantize(dequantize(*parts[n : n + 3]), scale, zero) for n in range(0, len(parts), 3)], axis)


@converts_contrib("QLinearSigmoid")
def _sigmoid(
    x: LazyArray, x_scale: LazyArray, x_zero: Optional = None, scale: Optional = None, zero: Optional = None
) -> LazyArray:
    return _like(x, dequantize(x, x_scale, x_zero).apply("sigmoid"), _given(scale, "Y_scale"), zero)


@converts_contrib("QLinearLeakyRelu")
def _leaky_relu(
    x: LazyArray,
    x_scale: LazyArray,
    x_zero: Optional = None,
    scale: Optional = None,
    zero: Optional = None,
    *,
    alpha: float = 0.01,
) -> LazyArray:
    return _like(x, leaky_relu(dequantize(x, x_scale, x_zero), alpha), _given(scale, "Y_scale"), zero)


@converts_contrib("QLinearSoftmax")
def _softmax(
    x: LazyArray,
    x_scale: LazyArray,
    x_zero: Optional = None,
    scale: Optional = None,
    zero: Optional = None,
    *,
    opset: int,
    axis: int = -1,
) -> LazyArray:
    first = axis_of(axis, x.rank)
    axes = range(first, x.rank if opset < 13 else first + 1)
    return _like(x, softmax(dequantize(x, x_scale, x_zero), axes), _given(scale, "y_scale"), zero)


@converts_contrib("QLinearGlobalAveragePool")
def _global_average_pool(
    x: LazyArray, x_scale: LazyArray, x_zero: LazyArray, scale: LazyArray, zero: LazyArray, *, channels_last: int = 0
) -> LazyArray:
    axes = range(1, x.rank - 1) if channels_last else range(2, x.rank)
    return quantize(mean(dequantize(x, x_scale, x_zero), axes), scale, zero)


@converts_contrib("QLinearAveragePool")
def _average_pool(
    x: LazyArray,
    x_scale: LazyArray,
    x_zero: Optional = None,
    scale: Optional = None,
    zero: Optional = None,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Ints = None,
    strides: Ints = None,
) -> LazyArray:
    channels = -1 if channels_last else 1
    result = standard_operator(
        "AveragePool",
        dequantize(move_axes(x, [channels], [1]), x_scale, x_zero),
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        pads=pads,
        strides=strides,
    )
    return move_axes(_like(x, result, _given(scale, "y_scale"), zero), [1], [channels])


@converts_contrib("QGemm")
def _gemm(
    a: LazyArray,
    a_scale: LazyArray,
    a_zero: LazyArray,
    b: LazyArray,
    b_scale: LazyArray,
    b_zero: LazyArray,
    c: Optional = None,
    scale: Optional = None,
    zero: Optional = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> LazyArray:
    require(a.rank == b.rank == 2, "its operands must be matrices")
    require((scale is None) == (zero is None), "y_scale and y_zero_point go together")
    total = matmul_integer(swap_axes(a, 0, transA and 1), swap_axes(b, 0, transB and 1), a_zero, b_zero)
    total = affine(total, None, c)
    step = a_scale * alpha * b_scale
    return total.astype(FLOAT32) * step if scale is None or zero is None else requantized(total, step / scale, zero)


@converts_contrib("MatMulIntegerToFloat")
def _matmul_to_float(
    a: LazyArray,
    b: LazyArray,
    a_scale: LazyArray,
    b_scale: LazyArray,
    a_zero: Optional = None,
    b_zero: Optional = None,
    bias: Optional = None,
) -> LazyArray:
    total = matmul_integer(a, b, a_zero, b_zero).astype(FLOAT32)
    return affine(total, a_scale.widened() * b_scale.widened(), bias).astype(a_scale.dtype)


@converts_contrib("DynamicQuantizeMatMul")
def _dynamic_matmul(
    a: LazyArray, b: LazyArray, b_scale: LazyArray, b_zero: Optional = None, bias: Optional = None
) -> LazyArray:
    raw, a_scale, a_zero = quantize_dynamically(a)
    return _matmul_to_float(raw, b, a_scale, b_scale, a_zero, b_zero, bias)


@converts_contrib("QAttention")
def _attention(
    x: LazyArray,
    weights: LazyArray,
    bias: LazyArray,
    x_scale: LazyArray,
    weight_scale: LazyArray,
    mask_index: Optional = None,
    x_zero: Optional = None,
    weight_zero: Optional = None,
    past: Optional = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Optional]:
    return fused_attention(
        dequantize(x, x_scale, x_zero),
        dequantize(weights, weight_scale, weight_zero),
        bias,
        mask_index,
        past,
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )


@converts_contrib("QEmbedLayerNormalization")
def _embed_layer_normalization(
    input_ids: LazyArray, segment_ids: Optional = None, *inputs: Optional, epsilon: float = 1e-12
) -> list[LazyArray]:
    """Converts `QEmbedLayerNormalization`. Its five tables are followed by the mask, their scales and zero points."""
    require(len(inputs) == 16, "it needs a scale and a zero point for each table")
    parts = zip(inputs[:5], inputs[6:11], inputs[11:], strict=True)
    word, position, segment, gamma, beta = (x and dequantize(x, _given(s, "for a scale"), z) for x, s, z in parts)
    tables = word, position, segment, gamma, beta
    return embed_layer_normalization(input_ids, segment_ids, *tables, inputs[5], epsilon=epsilon)[:2]


@converts_contrib("DynamicQuantizeLSTM")
def _lstm(
    x: LazyArray,
    w: LazyArray,
    r: LazyArray,
    bias: Optional = None,
    lengths: Optional = None,
    state: Optional = None,
    cell: Optional = None,
    peepholes: Optional = None,
    w_scale: Optional = None,
    w_zero: Optional = None,
    r_scale: Optional = None,
    r_zero: Optional = None,
    *,
    hidden_size: int = 0,
    direction: str = "forward",
    activations: Sequence[str] | None = None,
    clip: float = math.inf,
    input_forget: int = 0,
) -> list[LazyArray]:
    """Converts an LSTM with weights of 8 bits. Unlike in ONNX Runtime, its inputs and states are not rounded too."""

    def weights(raw: LazyArray, scale: Optional, zero: Optional) -> LazyArray:
        if scale is None or zero is None:
            raise Error("it needs a scale and a zero point for each of its weights")
        shape = raw.shape[0], 1, -1
        centered = raw.astype(FLOAT32) - reshape(zero, shape).astype(FLOAT32)
        return swap_axes(centered * reshape(scale, shape), 1, 2)

    operands = x, weights(w, w_scale, w_zero), weights(r, r_scale, r_zero), bias, lengths, state, cell, peepholes
    return recurrent_layer(
        "LSTM", *operands, direction=direction, activations=activations, clip=clip, input_forget=input_forget
    )
