"""Quantized graphs stay in integers. Most scales are powers of two, so that every rewrite must give the same bits."""

import re
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tilewright.graph.quantized import signs

from networks import agrees, expected, model_of
from oracle import assert_same, floats, integers

U8, I8, F32 = np.uint8, np.int8, np.float32


def powers(*shape, around=-6):
    return np.ldexp(F32(1), integers(np.int32, *shape, low=around - 1, high=around))


def stored_types(compiled):
    return [kernel.program.inputs[-1].dtype.name for kernel in compiled.kernels]


def text_of(compiled):
    return "".join(str(kernel.program) for kernel in compiled.kernels)


def has_integer_product(compiled):
    return bool(re.search(r"np\.int32\(.*\) \* np\.int32\(", text_of(compiled)))


_BLOCK = """g ({a}[1, 4, 5, 5] x) => ({a}[1, 4, 2, 2] y) {{
    xf = DequantizeLinear (x, s, z)
    wf = DequantizeLinear <axis = 0> (w, ws, wz)
    df = DequantizeLinear <axis = 0> (d, ws, wz)
    c = Conv <pads = [1, 1, 1, 1], group = 2> (xf, wf, bias)
    r = Relu (c)
    rq = QuantizeLinear (r, t, z)
    rf = DequantizeLinear (rq, t, z)
    p = Pad (rf, pads)
    pq = QuantizeLinear (p, t, z)
    pf = DequantizeLinear (pq, t, z)
    e = Conv <group = 4> (pf, df)
    eq = QuantizeLinear (e, t, z)
    ef = DequantizeLinear (eq, t, z)
    sum = Add (ef, xf)
    sq = QuantizeLinear (sum, t, z)
    sf = DequantizeLinear (sq, t, z)
    m = MaxPool <kernel_shape = [3, 3], strides = [2, 2]> (sf)
    y = QuantizeLinear (m, t, z)
}}"""


@pytest.mark.parametrize("a, b, is_symmetric", [(U8, I8, True), (I8, I8, True), (U8, U8, False), (I8, U8, False)])
def test_a_block_keeps_bytes_between_its_layers(a, b, is_symmetric):
    weights = {"w": integers(b, 4, 2, 3, 3), "d": integers(b, 4, 1, 3, 3), "ws": powers(4, around=-8)}
    weights |= {"wz": integers(b, 4) * b(not is_symmetric), "bias": powers(4, around=0), "pads": [0, 0, 1, 1] * 2}
    model = model_of(_BLOCK.format(a=a.__name__), s=F32(0.25), t=F32(0.5), z=a(19), **weights)
    compiled = agrees(model, {"x": integers(a, 1, 4, 5, 5)}, exact=True)
    assert has_integer_product(compiled)
    assert "float32" not in stored_types(compiled)
    assert " / " not in text_of(compiled)
    assert (a, b) != (U8, I8) or stored_types(compiled) == ["uint8"] * 3


_PRODUCT = """g (uint8[m, k] a, uint8[k, n] b, float s, uint8 z) => (float[m, n] y) {
    af = DequantizeLinear (a, s, z)
    bf = DequantizeLinear (b, t, w)
    y = MatMul (af, bf)
}"""


def product_feeds(m, k, n):
    return {"a": integers(U8, m, k), "b": integers(U8, k, n), "s": np.array(0.5, F32), "z": integers(U8)[...]}


def test_both_factors_and_their_parameters_may_come_with_each_run():
    model = model_of(_PRODUCT, t=F32(0.25), w=U8(131))
    loaded = tw.load_onnx(model)
    assert has_integer_product(loaded.compile(product_feeds(5, 6, 7), dynamic=True))
    for shape in (5, 6, 7), (2, 33, 3), (2, 0, 3):
        feeds = product_feeds(*shape)
        assert_same(tuple(loaded.run(None, feeds)), tuple(expected(model, feeds)), True)


def test_a_sum_that_could_leave_int32_is_one_of_floats():
    loaded = tw.load_onnx(model_of(_PRODUCT, t=F32(1), w=U8(0)))
    loaded.compile(product_feeds(2, 6, 2), dynamic=True)
    a = np.full((2, 40_000), 255, U8)
    (y,) = loaded.run(None, {"a": a, "b": a.T.copy(), "s": np.array(1, F32), "z": np.array(0, U8)})
    np.testing.assert_allclose(y, 255.0**2 * 40_000, 1e-4)


def test_a_strict_model_stays_as_written():
    model = model_of(_PRODUCT, t=F32(0.25), w=U8(131))
    assert not has_integer_product(agrees(model, product_feeds(3, 4, 5), exact=True, strict=True))


def test_a_scale_along_the_sum_stays_inside_it():
    text = """g (int8[3, 4] x) => (float[3, 5] y) {
        xf = DequantizeLinear (x, s)
        wf = DequantizeLinear <axis = 0> (w, ws)
        y = MatMul (xf, wf)
    }"""
    model = model_of(text, s=F32(2), w=integers(I8, 4, 5), ws=F32([1, 2, 4, 8]))
    assert not has_integer_product(agrees(model, {"x": integers(I8, 3, 4)}, exact=True))


def test_huge_scales_are_not_combined():
    model = model_of(_PRODUCT, t=F32(1e30), w=U8(0))
    feeds = product_feeds(2, 3, 2) | {"a": np.zeros((2, 3), U8), "s": np.array(1e30, F32), "z": np.array(0, U8)}
    assert not tw.load_onnx(model).run(None, feeds)[0].any()


@pytest.mark.parametrize("name, types", [("avx512_vnni_us", {"uint8", "int8"}), ("sdot", {"int8"})])
def test_factors_get_the_signs_that_the_instructions_take(name, types, monkeypatch):
    text = """g (float[3, 4] x) => (float[3, 5] y) {
        q = QuantizeLinear (x, s, z)
        xf = DequantizeLinear (q, s, z)
        wf = DequantizeLinear (w, s)
        y = MatMul (xf, wf)
    }"""
    monkeypatch.setattr(signs, "PRODUCTS", {name: replace(signs.PRODUCTS[name], feature=tw.host_target().features[0])})
    for zero in U8(100), I8(-3):
        compiled = agrees(model_of(text, s=F32(1 / 64), z=zero, w=integers(I8, 4, 5)), exact=True)
        _, product = compiled.kernels
        assert {buffer.dtype.name for buffer in product.program.inputs[:2]} == types


def test_quantizing_moves_ahead_of_views_and_maxima():
    text = """g (float[1, 2, 4, 4] x, uint8[1, 3, 2, 2] other) => (uint8[1, 5, 2, 2] y) {
        r = Neg (x)
        m = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (r)
        f = DequantizeLinear (other, t, z)
        c = Concat <axis = 1> (m, f)
        y = QuantizeLinear (c, s, z)
    }"""
    model = model_of(text, s=F32(1 / 32), t=F32(1 / 16), z=U8(77))
    compiled = agrees(model, {"x": floats(1, 2, 4, 4), "other": integers(U8, 1, 3, 2, 2)}, exact=True)
    assert set(stored_types(compiled)) == {"uint8"}


def test_clips_narrow_the_range_of_bytes():
    text = """g (int8[256] x) => (int8[256] y) {
        f = DequantizeLinear (x, s)
        r = Relu (f)
        c = Clip (r, low, high)
        y = QuantizeLinear (c, t, z)
    }"""
    for low, high in (-1, 6), (2, 1e9), (-3, -2):
        model = model_of(text, s=F32(0.125), t=F32(0.25), z=I8(-7), low=F32(low), high=F32(high))
        agrees(model, {"x": np.arange(256).astype(I8)}, exact=True)


def test_a_quantized_product_in_a_branch():
    text = """g (float[1] test, float[3, 4] x) => (float[3, 5] y) {
        is_taken = Greater (test, s)
        q = QuantizeLinear (x, s, z)
        y = If (is_taken) <then_branch = a () => (float[3, 5] p) {
            xf = DequantizeLinear (q, s, z)
            wf = DequantizeLinear (w, s)
            p = MatMul (xf, wf)
        }, else_branch = b () => (float[3, 5] e) { e = Identity (other) }>
    }"""
    model = model_of(text, s=F32(1 / 64), z=I8(3), w=integers(I8, 4, 5), other=(3, 5))
    for test in 0, 1:
        assert has_integer_product(agrees(model, {"test": F32([test]), "x": floats(3, 4)}, exact=True))


def test_bytes_may_be_wanted_with_both_signs():
    text = """g (float[4, 4] x) => (float[4, 4] y) {
        q = QuantizeLinear (x, s, z)
        xf = DequantizeLinear (q, s, z)
        wf = DequantizeLinear (w, s)
        first = MatMul (xf, wf)
        second = MatMul (xf, xf)
        y = Add (first, second)
    }"""
    agrees(model_of(text, s=F32(1 / 64), z=I8(3), w=integers(I8, 4, 4)), exact=True)


def test_a_product_of_two_bytes_needs_no_division():
    text = """g (uint8[2, 9] a, uint8[2, 1] b) => (uint8[2, 9] y) {
        af = DequantizeLinear (a, s, z)
        bf = DequantizeLinear (b, s)
        p = Mul (af, bf)
        r = Mul (s, p)
        y = QuantizeLinear (r, s, z)
    }"""
    feeds = {"a": integers(U8, 2, 9), "b": integers(U8, 2, 1)}
    assert " / " not in text_of(agrees(model_of(text, s=F32(1 / 16), z=U8(120)), feeds, exact=True))


def test_a_depthwise_convolution_converts_its_bytes_in_registers():
    text = """g (uint8[1, 8, 8, 32] x) => (uint8[1, 8, 8, 32] y) {
        t = Transpose <perm = [0, 3, 1, 2]> (x)
        c = QLinearConv <group = 32, pads = [1, 1, 1, 1]> (t, s, z, w, ws, wz, s, z)
        y = Transpose <perm = [0, 2, 3, 1]> (c)
    }"""
    model = model_of(text, s=F32(0.5), z=U8(9), w=integers(I8, 32, 1, 3, 3), ws=F32(1 / 256), wz=I8(0))
    compiled = agrees(model, {"x": integers(U8, 1, 8, 8, 32)}, exact=True)
    assert "X0_padded is read in place" in " ".join(note for kernel in compiled.kernels for note in kernel.report.notes)
