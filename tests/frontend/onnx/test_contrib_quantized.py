"""ONNX Runtime's quantized operators, each against its kernel for the CPU. A byte may be off by one step."""

import numpy as np
import pytest
from onnx import numpy_helper

import tilewright as tw

from networks import agrees, expected, one_node
from oracle import floats, integers

U8, I8 = np.uint8, np.int8


def scale(*numbers):
    return np.float32(numbers).reshape(() if len(numbers) == 1 else -1)


def parameters(dtype=U8, step=0.037):
    return scale(step), integers(dtype, low=60, high=90)[...]


def tensor(*shape, dtype=U8, step=0.021):
    return integers(dtype, *shape), *parameters(dtype, step)


def check(operator, *inputs, **attributes):
    """Makes all inputs but the first constants."""
    model, feeds = one_node(operator, *inputs, **attributes)
    others = model.graph.input[1:]
    model.graph.initializer.extend(numpy_helper.from_array(feeds.pop(info.name), info.name) for info in others)
    del model.graph.input[1:]
    for ours, theirs in zip(tw.load_onnx(model).run(None, feeds), expected(model, feeds), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_allclose(ours.astype(float), theirs, 1e-4, 1e-4 if ours.dtype.kind == "f" else 1)


@pytest.mark.parametrize("dtype", [U8, I8])
def test_elementwise_operators(dtype):
    x, result = tensor(2, 3, 4, dtype=dtype), parameters(dtype)
    check("QLinearAdd", *x, *tensor(3, 1, dtype=dtype), *result)
    check("QLinearMul", *x, *tensor(4, dtype=dtype), result[0])
    check("QLinearSigmoid", *x, *parameters(dtype, 0.01))
    check("QLinearLeakyRelu", *x, *result, alpha=0.3)
    check("QLinearConcat", *result, *x, integers(dtype, 2, 1, 4), *result, axis=1)


def test_conversions_and_choices():
    check("QuantizeLinear", floats(2, 3), *parameters())
    check("DequantizeLinear", integers(I8, 2, 3), scale(1, 2), integers(I8, 2), axis=0)
    check("QLinearWhere", floats(2, 3) > 0, *tensor(2, 3), *tensor(3), *parameters())


def test_reductions():
    x = tensor(1, 3, 5, 4)
    check("QLinearSoftmax", *x, scale(1 / 256), np.array(0, U8), axis=2, opset=11)
    check("QLinearSoftmax", *x, scale(1 / 256), np.array(0, U8), axis=2, opset=13)
    check("QLinearGlobalAveragePool", *x, *parameters(), channels_last=1)
    check("QLinearAveragePool", *x, *parameters(), kernel_shape=[3, 2], pads=[1, 0, 1, 1], strides=[2, 1])
    check("QLinearAveragePool", *x, *parameters(), kernel_shape=[2, 2], channels_last=1)


def test_products():
    a, b = tensor(3, 4), (integers(I8, 4, 2), scale(0.01, 0.02), np.zeros(2, I8))
    check("QGemm", *a, *b, np.int32([700, -900]), *parameters(step=0.1), alpha=0.5)
    check("QGemm", *tensor(4, 3), *tensor(2, 4), transA=1, transB=1)
    check("MatMulIntegerToFloat", a[0], b[0], a[1], b[1], a[2], b[2], floats(2))
    check("DynamicQuantizeMatMul", floats(2, 3, 4), *tensor(4, 2), floats(2))


def test_transformer_layers():
    x, weights = tensor(2, 3, 4), tensor(4, 12, dtype=I8, step=0.003)
    mask = np.int32([[1, 1, 0], [1, 1, 1]])
    check("QAttention", x[0], weights[0], floats(12), x[1], weights[1], mask, x[2], weights[2], num_heads=2)
    tables, scales, zeros = zip(tensor(5, 4), tensor(3, 4), tensor(2, 4), tensor(4), tensor(4), strict=True)
    check("QEmbedLayerNormalization", mask * 4, mask, *tables, mask, *scales, *zeros, outputs="y counts")


@pytest.mark.parametrize("x", [floats(2, 3, 4, 5), abs(floats(7)), np.zeros((2, 3), np.float32)])
def test_dynamic_quantization_is_exact(x):
    agrees(*one_node("DynamicQuantizeLinear", x, outputs="y scale zero", domain=""), exact=True)


def test_missing_inputs_are_named():
    model, feeds = one_node("QLinearAdd", *tensor(3), *tensor(3))
    with pytest.raises(tw.Error, match="it needs its input C_scale"):
        tw.load_onnx(model).run(None, feeds)
