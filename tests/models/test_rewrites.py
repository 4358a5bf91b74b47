"""A rewrite keeps each output a function of its own inputs, small integers exact, and finite results finite."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tilewright as tw

from networks import agrees, model_of
from oracle import assert_same, floats, integers

WIDE = "g (float[1, 96, 21, 22] x) => (float[1, 96, 21, 22] y) { y = Conv <pads = [1, 1, 1, 1]> (x, w) }"
LOWEST = np.finfo(np.float32).min


def patches(x):
    return sliding_window_view(np.pad(x[0].astype(float), [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2))


def convolved(x, w):
    return np.tensordot(w.astype(float), patches(x), [(1, 2, 3), (0, 3, 4)])[None]


def multiplications(weights, **options):
    """How many kernels convolve, which is one without Winograd's tiles."""
    compiled = tw.load_onnx(model_of(WIDE, w=weights), **options).compile({"x": tw.Tensor((1, 96, 21, 22))})
    return sum(kernel._job.program.name == "conv" for kernel in compiled.kernels)


def test_a_pixel_reaches_only_the_windows_that_hold_it():
    x, w = floats(1, 96, 21, 22), floats(96, 96, 3, 3) / 2000
    model = tw.load_onnx(model_of(WIDE, w=w))
    (clean,) = model.run(None, {"x": x})
    assert multiplications(w) > 1
    for filler in np.nan, np.inf, -9999, 1e20, LOWEST:
        spoilt = x.copy()
        spoilt[0, :, [0, 4, 9, 14, 20], [0, 9, 4, 14, 21]] = spoilt[0, 5, 17, 7] = filler
        is_reached = (patches(spoilt) != patches(x)).any((0, 3, 4))
        (y,) = model.run(None, {"x": spoilt})
        assert_same(y[..., ~is_reached], clean[..., ~is_reached], exact=True)
        if np.isfinite(filler):
            assert_same(y, convolved(spoilt, w).astype(np.float32))
        else:
            assert not np.isfinite(y[..., is_reached]).any()
    no_data = np.full_like(x, LOWEST)
    assert_same(model.run(None, {"x": no_data})[0], convolved(no_data, w).astype(np.float32))


def test_sums_of_small_integers_are_exact():
    x, w = (integers(np.int8, *shape, low=-9, high=9).astype(np.float32) for shape in [(1, 96, 21, 22), (96, 96, 3, 3)])
    assert_same(tw.load_onnx(model_of(WIDE, w=w)).run(None, {"x": x})[0], convolved(x, w).astype(np.float32), True)


def test_who_gets_tiles():
    w = floats(96, 96, 3, 3)
    assert multiplications(w, strict=True) == 1
    w[3, 4, 1, 1] = np.inf
    assert multiplications(w) == 1


def test_large_tiles_with_fastmath():
    text = "g (float[1, 192, 34, 34] x) => (float[1, 192, 32, 32] y) { y = Conv (x, w) }"
    compiled = agrees(model_of(text, w=(192, 192, 3, 3)), fastmath=True)
    assert any(36 in (n.constant for n in kernel.program.arguments[-1].shape) for kernel in compiled.kernels)


def test_scales_are_folded_only_with_fastmath():
    text = "g (float[1, 2] x) => (float[1, 2] y) { p = MatMul (x, w)\n y = Mul (p, scale) }"
    model = model_of(text, w=np.float32([[1e30, 1], [0, 2]]), scale=np.float32([1e20, 1 / 3]))
    for x in [1e-30, 0], [7, 49]:
        agrees(model, {"x": np.float32([x])}, exact=True)
    (kernel,) = tw.load_onnx(model, fastmath=True).compile({"x": floats(1, 2)}).kernels
    assert len(kernel.program.arguments) == 3


@pytest.mark.parametrize("options", [{}, {"strict": True}])
def test_batch_normalization_subtracts_the_mean_first(options):
    text = "g (float[1, 2, 1] x) => (float[1, 2, 1] y) { y = BatchNormalization (x, one, one, middle, variance) }"
    middle = np.float32([1e37, 12345.678])
    model = tw.load_onnx(model_of(text, one=np.ones(2, "f"), middle=middle, variance=np.zeros(2, "f")), **options)
    assert model.run(None, {"x": middle.reshape(1, 2, 1)})[0].ravel().tolist() == [1, 1]


@pytest.mark.parametrize(
    "taps, geometry, weight",
    [
        ((3, 3), "strides = [2, 2], pads = [1, 1, 1, 1], output_padding = [1, 1]", 1),
        ((1, 5), "strides = [2, 3], group = 2", 1),
        ((3, 2), "strides = [2, 1], dilations = [2, 3], pads = [0, 1, 2, 0], group = 2", 1),
        ((4, 3), "strides = [2, 2]", np.inf),
    ],
)
def test_a_transposed_convolution_spreads_nothing(taps, geometry, weight):
    x, w = floats(1, 4, 6, 7), floats(4, 3, *taps)
    x[0, 1, 2, 3], x[0, 3, 5, 0], w[2, 1, 0, 1] = np.nan, np.inf, weight
    text = f"g (float[1, 4, 6, 7] x) => (float[n, c, h, v] y) {{ y = ConvTranspose <{geometry}> (x, w) }}"
    agrees(model_of(text, w=w), {"x": x})


def test_a_long_sum_of_constants_is_accurate():
    model = model_of("g () => (float[1, 2] y) { y = ReduceSum <axes = [0]> (w) }", 11, w=np.full((10**6, 2), 0.1, "f"))
    assert_same(tw.load_onnx(model).run(None, {})[0], np.full((1, 2), 1e5, np.float32))


@pytest.mark.parametrize("largest", [0, 1])
def test_nan_is_the_greatest_for_top_k(largest):
    x = np.float32([[np.inf, 1, np.nan, -np.inf, np.nan, 1], [0, -0.0, np.nan, 0, np.inf, np.inf]])
    text = f"g (float[2, 6] x) => (int64[2, 5] at) {{ y, at = TopK <largest = {largest}> (x, count) }}"
    wanted = [[2, 4, 0, 1, 5], [2, 4, 5, 0, 1]] if largest else np.argsort(x, kind="stable")[:, :5].tolist()
    assert tw.load_onnx(model_of(text, count=[5])).run(None, {"x": x})[0].tolist() == wanted
