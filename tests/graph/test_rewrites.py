"""A rewrite keeps each output a function of its own inputs, small integers exact, and finite results finite."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tilewright as tw
from tilewright.arrays.convolutions import fastest_convolution
from tilewright.arrays.shapes import as_shape
from tilewright.arrays.window import Window
from tilewright.graph.values import Graph
from tilewright.ir.float_mode import FloatMode
from tilewright.targets.cpu import PORTABLE

from networks import agrees, model_of
from oracle import assert_same, floats, integers

WIDE = "g (float[1, 96, 21, 22] x) => (float[1, 96, 21, 22] y) { y = Conv <pads = [1, 1, 1, 1]> (x, w) }"
LOWEST = np.finfo(np.float32).min


def patches(x):
    return sliding_window_view(np.pad(x[0].astype(float), [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2))


def convolved(x, w):
    return np.tensordot(w.astype(float), patches(x), [(1, 2, 3), (0, 3, 4)])[None]


def points_in_a_tile(w, side=22, **options):
    """It is 0 without tiles. Nothing is compiled."""
    graph = Graph(target=PORTABLE, mode=FloatMode(**options))
    with graph.building():
        x = graph.add(None, (1, w.shape[1], side - 1, side), w.dtype)
        fastest_convolution(x, graph.constant(w), [Window(3, before=1, after=1)] * 2, 1)
    return max((value.fixed_shape[1] ** 2 for value in graph.values.values() if value.rank == 6), default=0)


def test_small_tiles_are_exact_and_spread_no_pixel():
    x, w = floats(1, 96, 21, 22), integers(np.int8, 96, 96, 3, 3, low=-9, high=9).astype(np.float32) / 2**13
    model = tw.load_onnx(model_of(WIDE, w=w))
    (clean,) = model.run(None, {"x": x})
    assert points_in_a_tile(w) == 16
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
    largest = 2**18 // np.abs(w * 2**13).sum((1, 2, 3)).max()  # the manual's bound
    counts = largest - integers(np.int8, *x.shape, low=0, high=9).astype(np.float32)
    assert_same(model.run(None, {"x": counts})[0], convolved(counts, w).astype(np.float32), exact=True)


def test_who_gets_tiles():
    w = floats(192, 192, 3, 3)
    assert [points_in_a_tile(w, 33, **mode) for mode in ({"strict": True}, {}, {"fastmath": True})] == [0, 16, 36]
    w[3, 4, 1, 1] = np.inf
    assert not points_in_a_tile(w, 33)


def test_large_tiles_with_fastmath():
    text = "g (float[1, 192, 34, 34] x) => (float[1, 192, 32, 32] y) { y = Conv (x, w) }"
    compiled = agrees(model_of(text, w=(192, 192, 3, 3)), fastmath=True)
    assert any(b.shape[:2] == as_shape([6, 6]) for kernel in compiled.kernels for b in kernel.program.arguments)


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


@pytest.mark.parametrize(
    "node",
    [
        "LayerNormalization <axis = 2> (x, one)",
        "InstanceNormalization (x, ones, zeros)",
        "GroupNormalization <num_groups = 6> (x, ones, zeros)",
        "MeanVarianceNormalization (x)",
    ],
)
def test_a_flat_input_is_normalized_to_zero(node):
    text = f"g (float[1, 6, 30, 100] x) => (float[1, 6, 30, 100] y) {{ y = {node} }}"
    model = tw.load_onnx(model_of(text, one=np.ones(100, "f"), ones=np.ones(6, "f"), zeros=np.zeros(6, "f")))
    x = np.float32([0.7, 254.9, -1234.567, 101325.3, 1e20, LOWEST]).repeat(3000).reshape(1, 6, 30, 100)
    assert not model.run(None, {"x": x})[0].any()


def test_the_mean_of_a_row_that_starts_with_an_outlier():
    text = "g (float[3, 50000] x) => (float[3, 1] middle) { y, middle = LayerNormalization (x, one) }"
    x = np.zeros((3, 50_000), np.float32)
    x[:2, 0], x[2] = [1234.567, 1e36], np.inf
    (middle,) = tw.load_onnx(model_of(text, one=np.ones(50_000, "f"))).run(None, {"x": x})
    assert_same(middle, x[:, :1] / 50_000, exact=True)


def test_a_long_chain_of_choices():
    """Each step adds to a number or takes from it, exactly, so that no step can be lost unnoticed."""
    step = "c{n} = Greater (v{n}, top)  a{n} = Sub (v{n}, down)  b{n} = Add (v{n}, up)  v{m} = Where (c{n}, a{n}, b{n})"
    nodes = "\n".join(step.format(n=n, m=n + 1) for n in range(80))
    numbers = {"top": np.float32(500), "down": np.float32(484), "up": np.float32(37)}
    model = model_of(f"g (float[999] v0) => (float[999] v80) {{ {nodes} }}", **numbers)
    agrees(model, {"v0": np.arange(999, dtype=np.float32)}, exact=True)
