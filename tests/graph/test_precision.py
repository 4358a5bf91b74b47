"""16-bit floats are computed in float32 inside a kernel."""

import numpy as np
import pytest

import tilewright as tw

from networks import model_of
from oracle import assert_same, floats

TARGETS = [{}, {"target": "cuda", "simulate": True}, {"target": "davinci", "simulate": True}]


@pytest.mark.parametrize("options", TARGETS)
def test_only_stores_and_casts_round(options):
    text = """g (float16[8, 64] x, float[8, 64] v) => (float16[8, 64] y, float16[8, 64] z, float[8, 64] rounded) {
        squares = Mul (x, x)
        variance = ReduceMean <axes = [1]> (squares)
        deviation = Sqrt (variance)
        y = Div (x, deviation)
        large = Mul (x, thousand)
        is_positive = Greater (large, thousand)
        picked = Where (is_positive, large, x)
        z = Div (picked, thousand)
        narrow = Cast <to = 10> (v)
        rounded = Cast <to = 1> (narrow)
    }"""
    x, v = (floats(8, 64) * 400).astype(np.float16), floats(8, 64)
    model = tw.load_onnx(model_of(text, 17, thousand=np.float16(1000)), **options)
    y, z, rounded = model.run(None, {"x": x, "v": v})
    wide = x.astype(np.float32)
    assert_same(y, (wide / np.sqrt((wide * wide).mean(1, keepdims=True))).astype(np.float16))
    assert_same(z, np.where(x > 1, x, wide / 1000).astype(np.float16), exact=True)
    assert_same(rounded, v.astype(np.float16).astype(np.float32), exact=True)


def test_the_factors_of_attention_stay_narrow_for_matrix_units():
    text = """g (float16[64, 64] q, float16[64, 64] k) => (float16[64, 64] y) {
        scores = MatMul (q, k)
        weights = Softmax (scores)
        y = MatMul (weights, k)
    }"""
    q = np.diag(np.full(64, 400, np.float16))
    compiled = tw.load_onnx(model_of(text), target="davinci", simulate=True).compile(feeds := {"q": q, "k": q})
    assert_same(compiled(feeds)[0], q, exact=True)
    (kernel,) = compiled.kernels
    assert kernel.report.trace.count("tensorize") == 2


@pytest.mark.parametrize(
    "nodes, shape, wanted",
    [
        ("y = Div (x, a)", (2, 4), 1 / 3),
        ("y = Div (x, a)", (), 1 / 3),
        ("s = ReduceSum (a)  n = Sqrt (s)  y = Div (x, n)", (4,), 50),
        ("s = ReduceSum (a)  n = Sqrt (s)  y = Div (x, n)", (10_000,), 1),
        ("t = Transpose (a)  c = Concat <axis = 0> (t, t)  y = Div (x, c)", (5000, 1), 1 / 3),
    ],
)
@pytest.mark.parametrize("strict", [False, True])
def test_constants_are_folded_as_kernels_compute(nodes, shape, wanted, strict):
    k, x = np.full(shape, 300, np.float16), np.full((2, 1), 30000, np.float16)
    model = model_of(f"g (float16[2, 1] x) => (float16[m, n] y) {{ a = Mul (k, k)  {nodes} }}", k=k)
    (y,) = tw.load_onnx(model, strict=strict).run(None, {"x": x})
    assert_same(y, np.full_like(y, 0 if strict else wanted), exact=True)


@pytest.mark.parametrize("options", TARGETS)
def test_folded_constants_are_rounded_for_casts_outputs_and_factors(options):
    text = """g (float16[64, 64] x) => (float16[64, 64] y, float16[64, 64] z, float16[64, 64] w, float16[64, 64] rest) {
        w = Mul (v, tenth)
        y = MatMul (x, w)
        z = Sin (w)
        wide = Cast <to = 1> (w)
        rounded = Cast <to = 10> (wide)
        gap = Sub (w, rounded)
        rest = Mul (gap, x)
    }"""
    v, tenth, x = (floats(64, 64) * 999).astype(np.float16), np.float16(0.1), np.eye(64, dtype=np.float16)
    compiled = tw.load_onnx(model_of(text, v=v, tenth=tenth), **options).compile({"x": x})
    wide = v.astype(np.float32) * tenth
    wanted = wide, np.sin(wide), wide, (wide - v * tenth) * x
    assert_same(tuple(compiled({"x": x})), tuple(each.astype(np.float16) for each in wanted), exact=True)
    (product,) = (kernel for kernel in compiled.kernels if "matmul" in kernel.program.name)
    assert {buffer.dtype.name for buffer in product.program.arguments} == {"float16"}


@pytest.mark.parametrize("options", TARGETS)
def test_strict_rounds_after_every_node(options):
    text = """g (float16[8, 64] x, float16[8, 64] big) => (float16[8, 64] y) {
        raised = Add (x, big)
        top = ReduceMax <axes = [1]> (raised)
        y = Sub (raised, top)
    }"""
    x, big = floats(8, 64).astype(np.float16), np.full((8, 64), 999, np.float16)
    (y,) = tw.load_onnx(model_of(text, 17), strict=True, **options).run(None, {"x": x, "big": big})
    assert_same(y, x + big - (x + big).max(1, keepdims=True), exact=True)
