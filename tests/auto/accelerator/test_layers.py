"""Random layers of networks on random machines, against NumPy. As a script, it takes a first seed and a count."""

import random
import sys
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tilewright.errors import CapacityError

from oracle import define

DAVINCI = tw.chip("davinci")

LAYER = """
def layer(X, W, B, R, Y):
    for {result} in np.ndindex(Y.shape):
        total = {start}
        for r, s, c in np.ndindex(W.shape[:3]):
            v, u, k = {stride} * y + r - {border}, {stride} * x + s - {border}, o // {outputs} * {inputs} + c
            pixel = X[{pixel}] if 0 <= v < {side} and 0 <= u < {side} else X.dtype.type(0)
            total += B.dtype.type(pixel) * B.dtype.type(W[r, s, c, o])
        Y[{result}] = {epilogue}
"""


def sized(base=DAVINCI, **capacities):
    """Returns a chip with other capacities and without a scalar unit."""
    memories = [replace(each, capacity=capacities.get(each.name, each.capacity)) for each in base.memories]
    return replace(base, memories=memories, units=base.units[:2])


def one_scratchpad(capacity, copy):
    """Returns a chip whose units all work in one memory."""

    def multiply(A, B, C):
        for i, j, k in np.ndindex(8, 8, 8):
            C[i, j] += np.int32(A[i, k]) * np.int32(B[k, j])

    tensors = [tw.Tensor((8, 8), dtype) for dtype in (np.int8, np.int8, np.int32)]
    product = tw.intrinsic(multiply, *tensors, operands=dict.fromkeys("ABC", tw.Operand(memory="Pad")), cycles=8)
    dtypes = ["int8", "int32", "float16", "float32"]
    return tw.Target(
        "One",
        memories=[tw.Memory("DRAM"), tw.Memory("Pad", capacity)],
        links=[
            tw.Link(*ends, pipe=pipe, bytes_per_cycle=16, latency=20, copies=[copy])
            for pipe, ends in (("load", ("DRAM", "Pad")), ("store", ("Pad", "DRAM")))
        ],
        units=[
            tw.MatrixUnit("array", pipe="array", intrinsics=[product]),
            tw.VectorUnit("simd", pipe="simd", memory="Pad", bytes_per_cycle=32, dtypes=dtypes),
        ],
    )


def run_layer(target, dtype, side, groups, inputs, outputs, taps=3, stride=1, seed=0, spoil=False):
    """Checks a convolution with a random layout and epilogue, and returns its kernel."""
    draw, generator = random.Random(seed), np.random.default_rng(seed)
    wide, border, count = np.int32 if dtype is np.int8 else np.float32, taps // 2, (side - 1) // stride + 1
    shapes = (side, side, groups * inputs), (taps, taps, inputs, groups * outputs), (count, count, groups * outputs)
    image, weights, residual = (generator.integers(-3, 4, shape).astype(dtype) for shape in shapes)
    bias = generator.integers(-3, 4, groups * outputs).astype(wide)
    if spoil:
        image[1, 1, 1] = np.inf
    padded = np.pad(image, [(border, border), (border, border), (0, 0)]).astype(wide)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (taps, taps), (0, 1))[::stride, ::stride]
    windows = windows.reshape(count, count, groups, inputs, taps, taps)
    with np.errstate(invalid="ignore"):
        total = np.einsum("yxgcrs,rscgo->yxgo", windows, weights.reshape(taps, taps, inputs, groups, outputs))
    total = total.reshape(residual.shape)
    result, pixel, order = draw.choice([("y, x, o", "v, u, k", (0, 1, 2)), ("o, y, x", "k, v, u", (2, 0, 1))])
    start, epilogue, expected = draw.choice(
        [
            ("B.dtype.type(0)", "total", total),
            ("B[o]", "total", total + bias),
            ("B.dtype.type(0)", "total + B[o]", total + bias),
            ("B[o]", f"abs(total + R[{result}])", abs(total + bias + residual)),
        ]
    )
    image, residual, expected = (own.transpose(order).copy() for own in (image, residual, expected))
    found = np.empty(expected.shape, draw.choice([wide, np.float32]))
    function = tw.jit(define(LAYER.format(**locals())), target=target, simulate=True)
    kernel = function.compile(image, weights, bias, residual, found)
    kernel(image, weights, bias, residual, found)
    np.testing.assert_array_equal(found, expected)
    return kernel


def check_random_layer(seed):
    draw = random.Random(seed)
    rich = tw.Copy(strides=True, pads=True, windows=True)
    small = sized(L1=8192, L0A=draw.choice([512, 4096]), L0B=2048, L0C=draw.choice([1024, 8192]), UB=4096)
    chips = DAVINCI, tw.chip("davinci-910b"), small, one_scratchpad(4096, draw.choice([tw.Copy(), rich]))
    target = replace(draw.choice(chips), cores=draw.choice([1, 3]), flag_ids=draw.choice([1, 3, 8]))
    channels = draw.choice([(1, 19, 24), (1, 32, 16), (draw.choice([16, 19, 24]), 1, 1), (6, 4, 4), (5, 1, 2)])
    window = draw.choice([1, 3]), draw.choice([1, 2])
    return run_layer(target, draw.choice([np.int8, np.float16]), draw.choice([1, 6, 9]), *channels, *window, seed)


@pytest.mark.parametrize("seed", range(1, 7))
def test_random_layers(seed):
    check_random_layer(seed)


def test_a_depthwise_convolution_is_a_block_diagonal_product_where_that_pays():
    kernel = run_layer(replace(DAVINCI, cores=1), np.int8, 14, 32, 1, 1)
    assert kernel.counts["multiply-adds"] == 14 * 14 * 32 * 9
    assert not run_layer(DAVINCI, np.int8, 4, 32, 1, 1).report.intrinsics


@pytest.mark.parametrize("spoil", [False, True])
def test_an_infinity_stays_in_its_channel(spoil):
    kernel = run_layer(replace(DAVINCI, cores=1), np.float16, 16, 16, 1, 1, taps=7, spoil=spoil)
    assert kernel.report.intrinsics and ("M busy" in kernel.counts) != spoil


def test_a_small_memory_does_not_cost_a_layer_its_matrix_unit():
    assert run_layer(replace(sized(UB=512, L0C=1024), cores=1), np.float16, 4, 1, 16, 16, 1, seed=4).report.intrinsics


def test_what_cannot_fit_names_its_buffers_and_the_capacity():
    with pytest.raises(CapacityError, match=r"(?s)overflow UB.*Of 32 bytes, \w+ takes \d+"):
        run_layer(sized(UB=32), np.float32, 4, 1, 2, 2)


def test_elements_that_lie_far_apart_get_a_copy_each():
    def ends(X, Y):
        for i in range(len(Y)):
            Y[i] = X[i] - X[i + 5000]

    x, y = np.arange(5008, dtype=np.float32) ** 2, np.empty(8, np.float32)
    tw.jit(ends, target=sized(UB=512), simulate=True)(x, y)
    np.testing.assert_array_equal(y, x[:8] - x[5000:])


def test_all_cores_share_a_long_sum():
    def total(X):
        return X.sum()

    x = np.ones((1, 70, 3000), np.float32)
    kernel = tw.jit(total, target="davinci", simulate=True).compile(x)
    assert kernel(x) == x.size and kernel.counts["cycles"] < x.nbytes / 128 / 4


def test_the_scalar_units_of_all_cores_share_a_lookup():
    def lookup(table, rows, found):
        for i, j in np.ndindex(found.shape):
            found[i, j] = table[rows[i], j]

    table, rows, found = np.arange(40.0).reshape(5, 8), np.array([4, 0, 2, 2]), np.empty((4, 8))
    kernel = tw.jit(lookup, target="davinci", simulate=True).compile(table, rows, found)
    kernel(table, rows, found)
    np.testing.assert_array_equal(found, table[rows])
    assert kernel.counts["cycles"] < 8 * found.size
    with pytest.raises(IndexError):
        kernel(table, rows + 1, found)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for seed in range(first, first + count):
        try:
            check_random_layer(seed)
        except Exception as error:
            print(f"seed {seed}: {error!r:.300}")
