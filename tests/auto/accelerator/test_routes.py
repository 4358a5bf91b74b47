"""Operands find a way to their units, whatever the links can do."""

from itertools import pairwise

import numpy as np

import tilewright as tw

from oracle import floats, same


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


def test_a_target_that_no_link_can_scatter_goes_through_a_box():
    def convolution(X, W):
        Y = np.zeros((7, 9, 20), np.float32)
        for i, j, r, s in np.ndindex(7, 9, 3, 3):
            Y[i, j] += X[i + r, j + s] @ W[r, s]
        return Y

    target = chip("Main Near A", "Near B", strides=True, pads=True, windows=True)
    kernel = same(convolution, floats(9, 11, 8), floats(3, 3, 8, 20), target=target, simulate=True)
    assert kernel.report.intrinsics == ("multiply",)
