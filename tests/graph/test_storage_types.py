"""Factors are rounded to bfloat16 on request, and 16-bit results stay wide between a CPU's kernels."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.lib.stride_tricks import sliding_window_view

import tilewright as tw
from tilewright.targets.host import host_target
from tilewright.targets.intrinsics.catalog import multiplies

from networks import model_of
from oracle import assert_same, floats

GPU = {"target": "cuda", "simulate": True}
ROUNDS = multiplies(host_target(), "bfloat16")


def rounded(x, rounds=ROUNDS):
    return x.astype(bfloat16).astype(np.float32) if rounds else x


def integers(*shape, top=4):
    """Returns numbers whose sums are exact in any order, so that only the roundings of factors show."""
    return np.random.default_rng(shape).integers(-top, top, shape).astype(np.float32)


@pytest.mark.parametrize("options", [{}, GPU, {"dynamic": True}])
def test_only_factors_are_rounded(options):
    text = """g (float[n, 33] x) => (float[n, 33] y) {
        a = MatMul (x, u)
        h = Add (a, x)
        b = MatMul (h, v)
        r = Relu (b)
        c = MatMul (r, w)
        y = Add (c, h)
    }"""
    x, u, v, w = integers(19, 33, top=900), integers(33, 33), integers(33, 40, top=2), integers(40, 33, top=2)
    model = tw.load_onnx(model_of(text, u=u, v=v, w=w), precision="bfloat16", **GPU if options is GPU else {})
    compiled = model.compile({"x": x}, dynamic="dynamic" in options)
    rounds = ROUNDS or options is GPU
    h = rounded(x, rounds) @ u + x
    assert_same(compiled({"x": x})[0], rounded(np.maximum(rounded(h, rounds) @ v, 0), rounds) @ w + h, exact=True)
    assert "unusual" not in "".join(kernel.source for kernel in compiled.kernels)


def test_convolutions_round_unless_they_are_depthwise():
    text = """g (float[1, 16, 9, 9] x) => (float[1, 32, 9, 9] y) {
        d = Conv <group = 16> (x, v)
        y = Conv <pads = [1, 1, 1, 1]> (d, w)
    }"""
    x, v, w = integers(1, 16, 9, 9, top=900), integers(16, 1, 1, 1), integers(32, 16, 3, 3)
    (y,) = tw.load_onnx(model_of(text, v=v, w=w), precision="bfloat16").run(None, {"x": x})
    windows = sliding_window_view(np.pad(rounded(x[0] * v[:, 0]), [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2))
    assert_same(y[0], np.einsum("cyxrs,ocrs->oyx", windows, w), exact=True)


def test_products_in_loops_and_branches_round():
    text = """g (float[16, 16] x, int64 n, bool[1] c) => (float[16, 16] y) {
        e = Add (x, x)
        y = Loop (n, , x) <body = body (int64 i, bool go, float[16, 16] s) => (bool more, float[16, 16] t) {
            more = Identity (go)
            p = MatMul (s, w)
            q = If (c) <then_branch = a () => (float[16, 16] o) { o = MatMul (e, w) },
                        else_branch = b () => (float[16, 16] o) { o = Identity (e) }>
            t = Add (p, q)
        }>
    }"""
    x, w = integers(16, 16, top=900), np.eye(16, dtype=np.float32)[::-1].copy()
    model = tw.load_onnx(model_of(text, w=w), precision="bfloat16")
    wanted = x
    for _ in range(6):
        wanted = rounded(wanted) @ w + rounded(2 * x) @ w
    feeds = {"x": x, "n": np.array(6), "c": np.array([True])}
    assert_same(model.compile(feeds, dynamic=True)(feeds)[0], wanted, exact=True)


def test_a_fourier_transform_keeps_its_precision():
    x = floats(16, 32, 1)
    model = model_of("g (float[16, 32, 1] x) => (float[16, 32, 2] y) { y = DFT (x) }", 17)
    (y,) = tw.load_onnx(model, precision="bfloat16").run(None, {"x": x})
    np.testing.assert_allclose(y[..., 0], np.fft.fft(x[..., 0]).real, atol=1e-4)


def test_without_the_instructions_products_stay_in_float32(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_ISA", "portable")
    x, w = integers(8, 16, top=900), integers(16, 8)
    model = model_of("g (float[8, 16] x) => (float[8, 8] y) { y = MatMul (x, w) }", w=w)
    compiled = tw.load_onnx(model, precision="bfloat16").compile({"x": x})
    assert_same(compiled({"x": x})[0], x @ w, exact=True)
    assert "products stay float32" in str(compiled.report)


@pytest.mark.parametrize(
    "options", [{"precision": "int8"}, {"precision": None}, {"precision": "bfloat16", "strict": True}]
)
def test_bad_precisions_are_refused(options):
    with pytest.raises(tw.Error, match="precision"):
        tw.load_onnx(model_of("g (float[2] x) => (float[2] y) { y = Relu (x) }"), **options)


def test_float16_is_not_rounded_between_the_kernels_of_a_cpu():
    text = """g (float16[16, 64] x) => (float16[16, 16] y) {
        large = MatMul (x, u)
        y = MatMul (large, v)
    }"""
    x, u, v = integers(16, 64, top=900), integers(64, 48, top=40), integers(48, 16, top=2) / 1024
    model = tw.load_onnx(model_of(text, u=u.astype(np.float16), v=v.astype(np.float16)))
    assert_same(model.run(None, {"x": x.astype(np.float16)})[0], (x @ u @ v).astype(np.float16), exact=True)


def test_a_residual_stream_is_rounded_by_the_kernels_that_compute_it():
    text = """g (float[1, 3, 13, 13] x) => (float[1, 16, 13, 13] y) {
        h = Conv <pads = [2, 2, 2, 2]> (x, v)
        c = Conv (h, w)
        y = Add (c, h)
    }"""
    x, v, w = integers(1, 3, 13, 13, top=300), integers(16, 3, 5, 5), integers(16, 16, 1, 1)
    x[0, 2, 0, 0] = np.inf  # the channel that is added must not meet it
    compiled = tw.load_onnx(model_of(text, v=v, w=w), precision="bfloat16").compile({"x": x})
    windows = sliding_window_view(np.pad(rounded(x[0]), [(0, 0), (2, 2), (2, 2)]), (5, 5), (1, 2))
    with np.errstate(invalid="ignore"):
        h = np.einsum("cyxrs,ocrs->oyx", windows, v)
        assert_same(compiled({"x": x})[0][0], np.einsum("cyx,oc->oyx", rounded(h), w[:, :, 0, 0]) + h, exact=True)
    assert sum(kernel.program.name == "cast" for kernel in compiled.kernels) == ROUNDS  # that of the input


@pytest.mark.parametrize("batch", [1, 6])
def test_residuals_overwrite_only_what_is_needed_no_more(batch):
    block = "a{n} = Conv <pads = [1, 1, 1, 1]> (h{n}, v)  h{m} = Add (a{n}, h{n})"
    text = f"""g (float[{batch}, 16, 96, 96] x) => (float[{batch}, 16, 48, 48] y, float[{batch}, 16, 96, 96] h2) {{
        h0 = Conv (x, w)
        {"  ".join(block.format(n=n, m=n + 1) for n in range(5))}
        top = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (h5)
        y = Conv (top, w)
    }}"""
    x, w, v = integers(batch, 16, 96, 96, top=900), np.eye(16, dtype=np.float32), np.zeros((16, 16, 3, 3), np.float32)
    v[:, :, 1, 1] = w[::-1]
    compiled = tw.load_onnx(model_of(text, v=v, w=w[..., None, None]), precision="bfloat16").compile({"x": x})
    h = [rounded(x)]
    for _ in range(5):
        h.append(rounded(h[-1])[:, ::-1] + h[-1])
    top = h[5].reshape(batch, 16, 48, 2, 48, 2).max((3, 5))
    if ROUNDS:  # Winograd's algorithm would round
        assert_same(tuple(compiled({"x": x})), (rounded(top), h[2]), exact=True)
        assert any(
            [b.name for b in kernel.program.arguments] == ["X0", "W0", "Y0", "Y1"] for kernel in compiled.kernels[2:]
        )
