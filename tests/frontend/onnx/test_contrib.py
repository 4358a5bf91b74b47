"""ONNX Runtime's own operators, each against its kernel for the CPU."""

import numpy as np
import pytest

import tilewright as tw

from networks import agrees, expected, model_of, one_node
from oracle import assert_same, floats, integers


def check(*node, **attributes):
    agrees(*one_node(*node, **attributes))


def refused(message, *node, **attributes):
    model, feeds = one_node(*node, **attributes)
    with pytest.raises(tw.Error, match=message):
        tw.load_onnx(model).run(None, feeds)


X = (2, 3, 8)


def test_activations():
    check("Gelu", X)
    check("BiasGelu", X, (8,))
    check("FastGelu", X)
    check("FastGelu", X, (8,))
    check("QuickGelu", X)
    check("QuickGelu", X, alpha=-0.5)


def test_products():
    check("FusedMatMul", (2, 4, 3), (5, 4), transA=1, transB=1, alpha=0.5)
    check("FusedMatMul", (4,), (4, 5), transA=1)
    check("FusedMatMul", (3, 2, 6, 4), (5, 2, 6, 4), transBatchA=1, transBatchB=1, transB=1)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [("Relu", []), ("Tanh", []), ("Sigmoid", []), ("LeakyRelu", [0.2]), ("HardSigmoid", [0.2, 0.4])],
)
def test_a_product_with_an_activation(activation, parameters):
    named = dict(zip(["activation_alpha", "activation_beta"], parameters, strict=False))
    check("FusedGemm", (3, 4), (5, 4), (5,), transB=1, beta=0.5, activation=activation, **named)


def test_a_convolution_with_a_residual_and_an_activation():
    options = {"activation": "Clip", "activation_params": [-1.0, 2.0], "group": 2, "pads": [1, 0], "strides": [2]}
    check("FusedConv", (1, 4, 6), (2, 2, 3), (2,), (1, 2, 3), **options)
    refused("activation Elu", "FusedConv", (1, 4, 6), (2, 4, 3), activation="Elu")


def test_weights_of_few_bits():
    options, codes = {"K": 40, "N": 5, "block_size": 16}, integers(np.uint8, 5, 3, 8)
    check("MatMulNBits", (2, 40), codes, (15,), **options)
    check("MatMulNBits", (2, 40), codes, (5, 3), integers(np.uint8, 5, 2), None, (5,), **options)
    check("MatMulNBits", (2, 40), codes, (5, 3), (5, 3), **options)
    check("MatMulNBits", (2, 40), integers(np.uint8, 5, 3, 16), (5, 3), integers(np.uint8, 5, 3), bits=8, **options)


def test_normalizations():
    check("SimplifiedLayerNormalization", X, (3, 8), domain="", axis=1, epsilon=0.1)
    check("SimplifiedLayerNormalization", X, (8,), domain="", outputs="y inverse")
    check("SkipLayerNormalization", X, X, (8,), (8,), (8,), outputs="y _ _ total", epsilon=0.1)
    check("SkipLayerNormalization", floats(*X) * 1e-4, floats(3, 8) * 1e-4, (8,))
    check("SkipSimplifiedLayerNormalization", X, (1, 3, 8), (8,), (8,), outputs="y _ _ total", epsilon=0.1)
    check("SkipSimplifiedLayerNormalization", floats(*X) * 1e-4, floats(*X) * 1e-4, (8,))


def test_embeddings():
    words, segments, places = (integers(np.int32, 2, 3, low=0, high=high) for high in (8, 1, 4))
    mask = np.int32([[1, 0, 1], [1, 0, 0]])
    operator, tables = "EmbedLayerNormalization", [(9, 8), (5, 8)]
    check(operator, words, segments, *tables, (2, 8), (8,), (8,), mask, places, outputs="y n total", epsilon=0.1)
    check(operator, words, None, *tables, None, (8,), (8,), outputs="y n", mask_index_type=0)
    check(operator, words, None, *tables, None, (8,), (8,), None, places[:1], outputs="y n")
    check(operator, words, segments * 0, *tables, (1, 8), (8,), (8,), outputs="y n")


def test_what_a_converter_does_not_know_is_named():
    refused("attribute approximate is not supported", "Gelu", X, approximate="tanh")
    refused("input 1, x1, is not supported", "Gelu", X, X)
    refused("needs its input 1, bias", "BiasGelu", X)
    refused("output 1, mean, is not supported", "SkipLayerNormalization", X, X, (8,), outputs="y mean")
    refused("com.microsoft.Gelu: y", "Gelu", X, version=2)
    refused("com.microsoft.Relu: y", "Relu", X)
    refused("  BiasGelu: y", "BiasGelu", X, (8,), domain="")


def test_a_negative_token_does_not_count_from_the_end():
    tables = (9, 8), (5, 8), None, (8,), (8,)
    refused("out of range", "EmbedLayerNormalization", np.int32([[-1]]), None, *tables, outputs="y n")


MASKS = {
    "none": None,
    "ends": np.int32([2, 5]),
    "ends and starts": np.int32([4, 5, 1, 0]),
    "keys": np.int32([[1, 0, 2, 1, -1], [0, 1, 1, 1, 1]]),
    "pairs": np.int32(np.arange(30).reshape(2, 3, 5) % 4 != 1),
}
HEADS = (2, 2, 2, 4)


@pytest.mark.parametrize("form", MASKS)
def test_attention_with_a_past_and_each_mask(form):
    mask, options = MASKS[form], {"num_heads": 2, "unidirectional": 1}
    check("Attention", X, (8, 24), (24,), mask, (2, *HEADS), outputs="y present", **options)
    if form != "ends and starts":
        check("MultiHeadAttention", X, X, X, (24,), mask, (1, 2, 3, 5), HEADS, HEADS, outputs="y k v", **options)


def test_attention_without_a_past():
    mask, options = np.int32([[0, 1, 0], [0, 0, 0]]), {"num_heads": 2, "mask_filter_value": -2.0, "scale": 0.1}
    check("Attention", X, (8, 22), (22,), mask, None, (2, 1, 3, 3), qkv_hidden_sizes=[8, 8, 6], **options)
    check("Attention", X, (8, 24), (24,), mask, unidirectional=1, outputs="y present", **options)
    check("MultiHeadAttention", X, X, X, None, mask, unidirectional=1, outputs="y k v", **options)
    check("MultiHeadAttention", X, X, X, None, mask, unidirectional=1, num_heads=2, mask_filter_value=-3.4028234e38)
    check("MultiHeadAttention", X, X, X, unidirectional=1, num_heads=2)
    check("MultiHeadAttention", X, (2, 5, 8), (2, 5, 6), (22,), num_heads=2)
    check("MultiHeadAttention", X, HEADS, HEADS, (24,), num_heads=2)


def test_rotary_embeddings():
    places, tables = integers(np.int64, 2, 3, low=0, high=6), [(7, 2), (7, 2)]
    check("RotaryEmbedding", X, places, *tables)
    check("RotaryEmbedding", (2, 2, 3, 4), np.int64([4]), *tables, interleaved=1)
    check("RotaryEmbedding", (2, 3, 12), places, *tables, num_heads=2, rotary_embedding_dim=4)


def grouped(batch, length, past, last, total, packed=False, width=16, more=(), **options):
    new = [(batch, length, 8 * width), None, None] if packed else [(batch, length, n * width) for n in (4, 2, 2)]
    cache = None if past is None else (batch, 2, past, width)
    tables = [(12, 8)] * 2 if options.get("do_rotary") else []
    inputs = *new, cache, cache, np.int32(last), np.array(total, np.int32), *tables, *more
    return one_node("GroupQueryAttention", *inputs, outputs="y k v", num_heads=4, kv_num_heads=2, **options)


GROUPED = {
    "prompt": grouped(2, 3, None, [2, 2], 3, do_rotary=1),
    "empty past": grouped(1, 3, 0, [2], 3, packed=True, scale=0.1),
    "padded prompt": grouped(2, 4, 6, [3, 1], 4, do_rotary=1, rotary_interleaved=1),
    "padded window": grouped(2, 5, None, [4, 1], 5, local_window_size=2),
    "growing cache": grouped(2, 1, 4, [4, 2], 5, packed=True, width=32, do_rotary=1),
    "own positions": grouped(2, 1, 4, [4, 2], 5, do_rotary=1, more=[np.int64([[7], [1]]), (2, 1, 1, 5)]),
    "prompt's positions": grouped(2, 2, 0, [1, 1], 2, do_rotary=1, more=[np.int64([[7, 3], [1, 5]]), (1, 4, 2, 2)]),
    "fixed cache": grouped(2, 1, 8, [1, 4], 5, local_window_size=3),
    "second prompt": grouped(1, 3, 4, [6], 7, do_rotary=1, local_window_size=2, more=[np.int64([[5, 1, 8]])]),
}


@pytest.mark.parametrize("form", GROUPED)
def test_grouped_queries(form):
    agrees(*GROUPED[form])


def test_forms_of_attention_that_are_refused():
    projected = "Attention", X, (8, 24), (24,)
    refused("do_rotary is 1", *projected, num_heads=2, do_rotary=1)
    refused(r"mask of shape \(8,\)", *projected, np.ones(8, np.int32), num_heads=2)
    refused(r"mask of shape \(2, 1, 3, 3\)", *projected, np.ones((2, 1, 3, 3), np.int32), num_heads=2)
    refused("packed", "MultiHeadAttention", (2, 3, 2, 3, 4), num_heads=2)
    refused("as many new keys", "MultiHeadAttention", X, HEADS, HEADS, num_heads=2, unidirectional=1)
    refused("a past needs the outputs", "MultiHeadAttention", X, X, X, None, None, None, HEADS, HEADS, num_heads=2)
    wrong = {"softcap is 2": grouped(1, 1, 4, [4], 5, softcap=2.0), "seqlens_k does not": grouped(1, 1, 2, [4], 5)}
    for message, (model, feeds) in wrong.items():
        with pytest.raises(tw.Error, match=message):
            tw.load_onnx(model).run(None, feeds)


def test_an_lstm_with_quantized_weights():
    text = """g (float[5, 2, 6] x) => (float[] y) {
        y = com.microsoft.DynamicQuantizeLSTM<hidden_size=4>(x, w, r, , , , , , scale, zero, scale, zero) }"""
    w, r = (np.random.default_rng(n).integers(-60, 60, (1, n, 16), np.int8) for n in (6, 4))
    scale, zero = np.float32([0.01]), np.int8([3])
    quantized = model_of(text, imports=', "com.microsoft" : 1', w=w, r=r, scale=scale, zero=zero)
    plain = "g (float[5, 2, 6] x) => (float[] y) { y = LSTM<hidden_size=4>(x, w, r) }"
    w, r = (((each - zero) * scale).swapaxes(1, 2) for each in (w, r))
    feeds = {"x": floats(5, 2, 6)}
    assert_same(tw.load_onnx(quantized).run(None, feeds)[0], expected(model_of(plain, w=w, r=r), feeds)[0])


def test_nodes_out_of_order_as_the_float16_converter_leaves_them():
    agrees(model_of("g (float[3] x) => (float[3] y) { y = Add(b, a)  b = Neg(a)  a = Exp(x) }"))
