"""Operands find a way to their units, whatever the links can do."""

from itertools import pairwise

import numpy as np
import pytest

import tilewright as tw

from oracle import assert_same, floats, same


def multiply(A, B, C):
    for i, j, k in np.ndindex(4, 16, 8):
        C[i, j] += A[i, k] * B[k, j]


def chip(*ways, cores=2, **abilities):
    """A machine whose factors take some `ways`, on links with some `abilities`."""
    operands = {name: tw.Operand(memory=name) for name in "ABC"}
    intrinsic = tw.intrinsic(multiply, *map(tw.Tensor, [(4, 8), (8, 16), (4, 16)]), operands=operands, cycles=4)
    inward = [("Main", "Work"), *(ends for way in ways for ends in pairwise(way.split()))]
    return tw.Target(
        "Test",
        memories=[tw.Memory("Main"), *(tw.Memory(name, 16384) for name in ("Near", "A", "B", "C", "Work"))],
        links=[
            *(
                tw.Link(*ends, pipe="in", bytes_per_cycle=32, latency=40, copies=[tw.Copy(**abilities)])
                for ends in inward
            ),
            tw.Link("C", "Work", pipe="vector", bytes_per_cycle=64),
            tw.Link("Work", "Main", pipe="out", bytes_per_cycle=32, latency=40, copies=[tw.Copy(strides=True)]),
        ],
        units=[
            tw.MatrixUnit("array", pipe="array", intrinsics=[intrinsic]),
            tw.VectorUnit("simd", pipe="vector", memory="Work", bytes_per_cycle=64, dtypes=["float32"]),
        ],
        cores=cores,
    )


def run_frozen(function, target, x, w):
    """Checks a function with a frozen `w`, its predicted traffic, and returns its kernel."""
    kernel = tw.jit(function, target=target, simulate=True).freeze(w=w).compile(x)
    assert_same(kernel(x), function(x, w))
    assert kernel.report.traffic == {link: count for link, count in kernel.counts.items() if "->" in link}
    return kernel


@pytest.mark.parametrize("ways", [("Main A", "Main B"), ("Main Near A", "Near B")])
@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_the_host_transposes_pads_and_converts_frozen_factors(ways, dtype):
    def product(x, w):
        return x @ w.T.astype(np.float32)

    kernel = run_frozen(product, chip(*ways), floats(8, 24), (floats(21, 24) * 9).astype(dtype))
    assert kernel.report.intrinsics == ("multiply",)
    assert "Main->Work" not in kernel.counts


def test_the_host_transposes_a_frozen_operand_of_the_vector_unit():
    x, w = floats(40, 40), floats(40, 40)
    across = run_frozen(lambda x, w: x + w.T, chip(), x, w)
    assert across.counts == run_frozen(lambda x, w: x + w, chip(), x, w).counts


def test_a_frozen_array_that_is_read_in_two_ways_stays_as_it_is():
    target = chip("Main A", "Main B", strides=True, pads=True)
    run_frozen(lambda x, w: np.maximum(x @ w, 0) @ w.T, target, floats(8, 24), floats(24, 21))


def test_a_target_that_no_link_can_scatter_goes_through_a_box():
    def convolution(X, W):
        Y = np.zeros((7, 9, 20), np.float32)
        for i, j, r, s in np.ndindex(7, 9, 3, 3):
            Y[i, j] += X[i + r, j + s] @ W[r, s]
        return Y

    target = chip("Main Near A", "Near B", strides=True, pads=True, windows=True)
    kernel = same(convolution, floats(9, 11, 8), floats(3, 3, 8, 20), target=target, simulate=True)
    assert kernel.report.intrinsics == ("multiply",)
