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
