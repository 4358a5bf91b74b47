"""Contractions reach the register tiles however they are spelled, and stay right at any size."""

import random

import numpy as np
import pytest

import tilewright as tw
from benchmarks import kernels

from oracle import assert_same, check, floats, integers, same

M, K, N = 19, 23, 37
PLAIN = (M, K), (K, N), (M, N)
SPELLINGS = {
    kernels.matmul: PLAIN,
    kernels.matmul_by_rows: PLAIN,
    kernels.matmul_by_outer_products: PLAIN,
    kernels.matmul_with_accumulator: PLAIN,
    kernels.matmul_with_helper: PLAIN,
    kernels.matmul_flat: (M, N, K, (M * K,), (K * N,), (M * N,)),
    kernels.matmul_transposed_left: ((K, M), (K, N), (M, N)),
    kernels.matmul_transposed_right: ((M, K), (N, K), (M, N)),
    kernels.matmul_transposed_result: ((M, K), (K, N), (N, M)),
    kernels.gemm: (1.5, -0.5, *PLAIN),
    kernels.batched_matmul: ((3, 7, 9), (3, 9, 17), (3, 7, 17)),
    kernels.convolution(2, 1): ((2, 9, 9, 5), (3, 3, 5, 18), (2, 5, 5, 18)),
    kernels.convolution(1, 2, 2): ((1, 5, 6, 8), (3, 3, 4, 20), (1, 5, 6, 20)),
}


def is_tensorized(kernel):
    return bool(kernel.report.to_dict()["intrinsics"])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", SPELLINGS, ids=lambda function: function.__name__)
def test_every_spelling_is_tensorized(function, dynamic):
    args = [floats(*shape) if isinstance(shape, tuple) else shape for shape in SPELLINGS[function]]
    kernel = same(function, *args, dynamic=dynamic)
    if not dynamic:
        assert is_tensorized(kernel)
        check(tw.build(tw.parse(str(kernel.program))), function, *args)


@pytest.mark.parametrize("m, k, n, dynamic", [(768, 768, 768, False), (70, 1001, 515, False), (70, 1001, 515, True)])
def test_transposed_factors_that_are_large_enough_to_be_packed(m, k, n, dynamic):
    a, b = floats(k, m), floats(k, n)
    tw.jit(kernels.matmul_transposed_left, dynamic=dynamic)(a, b, c := floats(m, n))
    np.testing.assert_allclose(c, a.T @ b, atol=2e-3)
    tw.jit(kernels.matmul_transposed_result, dynamic=dynamic)(a.T.copy(), b, c := floats(n, m))
    np.testing.assert_allclose(c, b.T @ a, atol=2e-3)


@pytest.mark.parametrize("seed", range(16))
def test_random_sizes_types_and_thread_counts(seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setenv("TILEWRIGHT_THREADS", str(draw.choice([1, 2, 3, 8])))
    m, k, n = (draw.choice([draw.randint(2, 20), draw.randint(20, 200), draw.randint(200, 1100)]) for _ in range(3))
    dtype = draw.choice([np.float32, np.float64, np.int32])
    a, b, c = (integers(np.int32, *shape, low=-9, high=9).astype(dtype) for shape in ((m, k), (k, n), (m, n)))
    f = tw.jit(kernels.matmul)
    f.freeze(B=b)(a, c) if seed % 2 else f(a, b, c)
    assert_same(c, (a.astype(np.float64) @ b).astype(dtype), exact=True)


@pytest.mark.parametrize(
    "m, k, n", [(0, 4, 5), (4, 0, 5), (4, 5, 0), (1, 1, 1), (1, 70, 1), (9, 1, 40), (1, 9, 40), (40, 9, 1)]
)
def test_empty_and_unit_extents(m, k, n):
    for function in kernels.matmul, kernels.matmul_with_accumulator:
        same(function, floats(m, k), floats(k, n), floats(m, n))


def test_spare_lanes_do_not_leak_infinities():
    a, b = floats(7, 9), floats(9, 19)
    a[6, 8], b[8, 18] = np.inf, np.nan
    assert is_tensorized(same(kernels.matmul, a, b, floats(7, 19)))


def test_strict_tiles_keep_every_bit():
    assert is_tensorized(same(kernels.matmul, floats(9, 300), floats(300, 19), floats(9, 19), strict=True, exact=True))
    same(kernels.convolution(1, 1), floats(1, 4, 4, 9), floats(3, 3, 9, 8), floats(1, 4, 4, 8), strict=True, exact=True)


def test_a_product_in_place_is_not_reordered():
    a = floats(12, 12, dtype=np.float64) / 12
    same(kernels.matmul, a, floats(12, 12, dtype=np.float64), a)


def test_the_trace_of_an_automatic_schedule_replays():
    args = floats(70, 50), floats(50, 60), floats(70, 60)
    kernel, s = tw.jit(kernels.matmul).compile(*args), tw.Schedule(tw.program(kernels.matmul, *args))
    exec(kernel.report.to_dict()["trace"], {"s": s})
    assert s.program == kernel.program
