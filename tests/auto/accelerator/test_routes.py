"""Operands find a way to their units, whatever the links can do."""

import random
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

import tilewright as tw

from firmware import built, with_templates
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


def padded_convolution(x, w):
    y = np.empty((x.shape[1], len(w), x.shape[2]), np.float32)
    for i, o, j in np.ndindex(y.shape):
        total = np.float32(0)
        for c, r, s in np.ndindex(w.shape[1:]):
            is_inside = 0 <= i + r - 1 < x.shape[1] and 0 <= j + s - 1 < x.shape[2]
            total += (x[c, i + r - 1, j + s - 1] if is_inside else np.float32(0)) * w[o, c, r, s]
        y[i, o, j] = max(total, 0)
    return y


@pytest.mark.parametrize("cores", [1, 2])
def test_weights_stay_in_the_unit_for_all_rows(cores):
    def product(x, w):
        return np.maximum(x @ w, 0)

    x, w = floats(1024, 32), floats(32, 16)
    counts = run_frozen(product, chip("Main A", "Main B", cores=cores), x, w).counts
    assert counts["Main->A"] + counts["Main->B"] == x.nbytes + cores * w.nbytes


@pytest.mark.parametrize("ways", [("Main A", "Main B"), ("Main Near A", "Near B")])
def test_taps_share_the_reduction_without_img2col(ways):
    kernel = run_frozen(padded_convolution, chip(*ways, pads=True, cores=1), floats(2, 3, 14), floats(40, 2, 3, 3))
    assert kernel.counts["array busy"] < 3 * 10 * 9 * 4 / 2  # A call for each tap would take twice this.


def recurrence(x, w):
    state = x.copy()
    for _ in range(3):
        state[:] = np.maximum(state @ w, 0)
    return state


def random_layer(draw):
    m, k, n = (draw.choice([1, 3, 8, 21, 40]) for _ in range(3))
    return draw.choice(
        [
            (lambda x, w: x @ w, floats(m, k), floats(k, n)),
            (lambda x, w: np.maximum(w.T @ x.T, 0), floats(m, k), floats(k, n)),
            (lambda x, w: x @ w[1:, ::-1], floats(2, m, k), floats(k + 1, n)),
            (lambda x, w: x * w.transpose(2, 0, 1), floats(n, 2, m), floats(2, m, n)),
            (recurrence, floats(m, k), floats(k, k) / k),
            (padded_convolution, floats(k % 5 + 1, 3, m), floats(n % 19, k % 5 + 1, 3, 3)),
        ]
    )


@pytest.mark.parametrize("seed", range(12))
def test_frozen_layers_on_random_links(seed, tmp_path):
    draw = random.Random(seed)
    function, x, w = random_layer(draw)
    ways = draw.choice([("Main A", "Main B"), ("Main Near A", "Near B"), ("Main A", "Main Near B")])
    abilities = {name: draw.random() < 0.6 for name in ("strides", "pads")}
    target = chip(*ways, cores=draw.choice([1, 3]), windows=all(abilities.values()) and seed % 2 == 0, **abilities)
    main, *others = target.memories
    memories = [main, *(replace(own, capacity=draw.choice([2048, 16384])) for own in others)]
    target = with_templates(replace(target, memories=memories, flag_ids=draw.choice([1, 4, 8])), draw)
    kernel = run_frozen(function, target, x, w)
    if seed % 4 == 0:
        exported = np.empty(function(x, w).shape, np.float32)
        assert built(kernel, target, tmp_path)(x, exported) == 0
        assert_same(exported, function(x, w))
