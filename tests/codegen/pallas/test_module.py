"""Each kernel runs in Pallas's interpreter, which looks for races, after it was lowered and checked for a TPU."""

import math
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from benchmarks import accelerators, kernels
from tilewright.runtime.pallas import PallasKernel

from networks import agrees, model_of
from oracle import floats, integers, same

jax = pytest.importorskip("jax")


def on_tpu(function, *args, target="tpu"):
    return same(function, *args, target=target, simulate=True)


def with_room(size):
    base = tw.chip("tpu")
    return replace(base, memories=[base.memories[0], replace(base.memories[1], capacity=size)])


@pytest.mark.parametrize("target", ["tpu-v2", "tpu-v3"])
def test_a_float32_product_keeps_its_precision(target):
    kernel = on_tpu(kernels.matmul, floats(20, 30), floats(30, 40), floats(20, 40), target=target)
    assert "Precision.HIGHEST" in kernel.source and kernel.report.intrinsics == ("mxu_float32",)
    assert kernel.report.traffic == {"HBM->VMEM": 4 * 30 * (20 + 40), "VMEM->HBM": 4 * 20 * 40}


def test_bfloat16():
    a, b = (floats(*shape, dtype=ml_dtypes.bfloat16) for shape in ((16, 40), (40, 24)))
    assert on_tpu(accelerators.matmul, a, b, floats(16, 24)).report.intrinsics == ("mxu_bfloat16",)


def test_ragged_tiles_are_fetched_ahead():
    a, b, c = floats(100, 300), floats(300, 140), floats(100, 140)
    kernel = tw.jit(kernels.matmul, target=with_room(600 << 10), simulate=True).compile(a, b, c)
    kernel(a, b, c)
    np.testing.assert_allclose(c, a @ b, atol=1e-3)
    assert "DMA((2,))" in kernel.source
    assert "_staged" not in kernel.source
    module = kernel._executable.library.module
    with pytest.raises(tw.Error, match="race"):
        PallasKernel(replace(module, source=module.source.replace("dma.wait()", "pass"))).compute(
            {"A": a, "B": b, "C": c}
        )


@pytest.mark.parametrize(
    "function, shapes",
    [
        (kernels.softmax, [(20, 140)] * 2),
        (kernels.layer_norm, [(9, 37), (37,), (37,), (9, 37)]),
        (kernels.convolution(stride=2, padding=1), [(1, 9, 9, 8), (3, 3, 8, 16), (1, 5, 5, 16)]),
        (kernels.planar_convolution, [(1, 3, 7, 9), (4, 3, 3, 3), (1, 4, 7, 9)]),
        (kernels.attention, [(2, 11, 8)] * 4),
        (kernels.unsharp_mask, [(21, 39), (19, 37)]),
    ],
)
def test_operators(function, shapes):
    on_tpu(function, *(floats(*shape) for shape in shapes))


def test_numbers_bools_integers_and_a_result():
    def mixed(X, N, scale, flags):
        total = np.float32(0)
        for i in range(len(X)):
            flags[i] = X[i] > 0 and N[i] % 3 != N[i] // 5
            total += np.float32(math.erf(X[i])) * (scale / 2) + np.float32(i)
        return total

    on_tpu(mixed, floats(200), integers(np.int32, 200, low=-20, high=20), 0.3, np.zeros(200, bool))


def test_gelu_and_a_starting_value_that_float32_would_round():
    def smallest(X):
        best = 1e30
        for i in range(len(X)):
            X[i] = 0.5 * X[i] * (1 + math.erf(X[i] * 0.7))
            best = min(best, X[i])
        return best

    on_tpu(smallest, floats(200))


def test_refusals():
    def gather(X, where, Y):
        for i in range(len(Y)):
            Y[i] = X[where[i]]

    wide = floats(4, 4, dtype=np.float64)
    with pytest.raises(tw.Error, match=r"(?s)computes in float64.*kernels.py"):
        tw.jit(kernels.softmax, target="tpu", simulate=True)(wide, wide.copy())
    with pytest.raises(tw.Error, match="depends on data"):
        tw.jit(gather, target="tpu", simulate=True)(floats(4), np.zeros(4, np.int32), floats(4))
    if jax.default_backend() != "tpu":
        with pytest.raises(tw.Error, match="finds no TPU"):
            tw.jit(kernels.softmax, target="tpu")(floats(4, 4), floats(4, 4))


def test_the_maximum_of_a_long_row_keeps_a_nan():
    def largest(X):
        return X.max(1)

    x = floats(40, 400)
    x[2, 2] = np.nan
    on_tpu(largest, x)


def test_rows_of_an_image_are_stacked_into_one_product():
    shapes = (1, 37, 13, 8), (3, 3, 8, 16), (1, 37, 13, 16)
    kernel = on_tpu(kernels.convolution(stride=1, padding=1), *(floats(*shape) for shape in shapes))
    assert ".reshape(-1, 128)" in kernel.source


def test_padding_counts_toward_each_memory():
    doubled = tw.jit(lambda x: x + x, target="tpu", simulate=True)
    assert "pl.loop" in doubled.compile(np.empty((100_000, 3), np.float32)).source
    with pytest.raises(tw.Error, match="overflow HBM"):
        doubled.compile(np.empty((3_000_000, 2, 2), np.float32))


def test_a_network_stays_on_the_chip():
    text = """g (float[1, 3, 9, 9] x) => (float[1, 8, 3, 3] y) {
        c = Conv<strides=[2, 2], pads=[1, 1, 1, 1]>(x, w)  r = Relu(c)  y = Conv<group=8>(r, d) }"""
    model = model_of(text, w=(8, 3, 3, 3), d=(8, 1, 3, 3))
    assert not agrees(model, {"x": floats(1, 3, 9, 9)}, target="tpu", simulate=True).report.host_parts


def test_weights_that_end_in_their_taps_fit():
    shapes = (1, 64, 28, 28), (64, 64, 3, 3), (1, 64, 28, 28)
    convolve = tw.jit(kernels.planar_convolution, target="tpu", simulate=True)
    assert "pallas_call" in convolve.compile(*(floats(*shape) for shape in shapes)).source
