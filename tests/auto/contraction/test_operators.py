"""Each family of operators is right at sizes that no tile divides, and takes the path that makes it fast."""

import math

import numpy as np
import pytest

import tilewright as tw
from benchmarks import kernels

from oracle import assert_same, floats, integers, same


def notes(kernel):
    return " ".join(kernel.report.notes)


def requantize(A, B, scale, C):
    for i, j in np.ndindex(C.shape):
        total = np.int32(0)
        for k in range(len(B)):
            total += (np.int32(A[i, k]) - 128) * np.int32(B[k, j])
        C[i, j] = np.int8(min(max(np.rint(total * scale[j]), -128), 127))


def distances(P, Q, D):
    for i, j in np.ndindex(D.shape):
        D[i, j] = math.sqrt(sum((P[i, k] - Q[j, k]) ** 2 for k in range(P.shape[1])))


def normalized_product(A, mean, B, C):
    for i, j, k in np.ndindex(*C.shape, len(B)):
        C[i, j] += max(A[i, k] - mean[i], 0) * (B[k, j] / 2)


def pool(X, Y):
    for y, x, channel in np.ndindex(Y.shape):
        Y[y, x, channel] = -math.inf
        for dy, dx in np.ndindex(3, 3):
            Y[y, x, channel] = max(Y[y, x, channel], X[y + dy, x + dx, channel])


def filter_1d(X, W, Y):
    for i in range(len(Y)):
        Y[i] = sum(X[i + r] * W[r] for r in range(len(W)))


def gather_transposed(X, W, Y):
    """Stride 2 and padding 1, with each result gathering the taps that reach it."""
    for y, x, out in np.ndindex(Y.shape):
        total = 0.0
        for dy, dx, channel in np.ndindex(W.shape[:3]):
            row, column = y + 1 - dy, x + 1 - dx
            if row % 2 == 0 and column % 2 == 0 and 0 <= row // 2 < X.shape[0] and 0 <= column // 2 < X.shape[1]:
                total += X[row // 2, column // 2, channel] * W[dy, dx, channel, out]
        Y[y, x, out] = total


def staged_attention(Q, K, V, Y):
    S = np.empty((len(Q), Q.shape[1], K.shape[1]), Q.dtype)
    for h, i, j in np.ndindex(S.shape):
        S[h, i, j] = sum(Q[h, i, d] * K[h, j, d] for d in range(Q.shape[2])) * 0.25
    for h, i in np.ndindex(S.shape[:2]):
        total = 0.0
        for j in range(S.shape[2]):
            S[h, i, j] = math.exp(S[h, i, j])
            total += S[h, i, j]
        for j in range(S.shape[2]):
            S[h, i, j] /= total
    for h, i, d in np.ndindex(Y.shape):
        Y[h, i, d] = sum(S[h, i, j] * V[h, j, d] for j in range(S.shape[2]))


TILED = {
    "1-d": (kernels.convolution_1d, (2, 13, 5), (3, 5, 19), (2, 11, 19)),
    "3-d": (kernels.convolution_3d, (1, 4, 5, 6, 3), (2, 3, 3, 3, 9), (1, 3, 3, 4, 9)),
    "dilated": (kernels.convolution(1, 2, 2), (1, 7, 6, 3), (3, 3, 3, 10), (1, 7, 6, 10)),
    "grouped": (kernels.convolution(2, 1), (1, 7, 7, 6), (3, 3, 2, 27), (1, 4, 4, 27)),
    "depthwise": (kernels.convolution(1, 1), (2, 6, 7, 19), (3, 3, 1, 19), (2, 6, 7, 19)),
    "planar": (kernels.planar_convolution, (1, 17, 5, 9), (10, 17, 3, 3), (1, 10, 5, 9)),
    "planar-depthwise": (kernels.planar_convolution, (1, 3, 9, 21), (3, 1, 3, 3), (1, 3, 9, 21)),
    "transposed": (kernels.transposed_convolution, (2, 3, 4, 5), (4, 4, 5, 9), (2, 6, 8, 9)),
    "transposed-gather": (gather_transposed, (3, 4, 5), (4, 4, 5, 9), (6, 8, 9)),
    "filter": (filter_1d, (105,), (7,), (99,)),
    "pool": (pool, (7, 9, 11), (5, 7, 11)),
    "min-plus": (kernels.min_plus, (9, 7), (7, 21), (9, 21)),
    "distances": (distances, (9, 7), (21, 7), (9, 21)),
    "prologues": (normalized_product, (9, 7), (9,), (7, 21), (9, 21)),
    "attention": (kernels.attention, *[(2, 19, 7)] * 4),
}


@pytest.mark.parametrize("name", TILED)
def test_operators_run_in_register_tiles(name):
    function, *shapes = TILED[name]
    assert "tiles of" in notes(same(function, *(floats(*shape) for shape in shapes)))


@pytest.mark.parametrize("name", ["depthwise", "planar", "transposed", "min-plus", "attention"])
def test_operators_with_symbolic_sizes(name):
    function, *shapes = TILED[name]
    same(function, *(floats(*shape) for shape in shapes), dynamic=True)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("weight", [1.0, math.inf, math.nan])
def test_a_skipped_tap_ignores_its_weight(weight, frozen):
    x, w, y = floats(1, 3, 5, 6), floats(9, 3, 3, 3), floats(1, 9, 5, 6)
    w[4, 1, 0, 0], expected = weight, y.copy()
    with np.errstate(all="ignore"):
        kernels.planar_convolution(x, w, expected)
    function = tw.jit(kernels.planar_convolution)
    function.freeze(W=w)(x, y) if frozen else function(x, w, y)
    assert np.isfinite(y[0, 4, 0]).all()
    assert_same(y, expected)


def test_frozen_weights_are_packed_once_inside_a_version():
    function = tw.jit(kernels.planar_convolution).freeze(W=floats(64, 64, 3, 3))
    report = function.compile(floats(1, 64, 5, 6), floats(1, 64, 5, 6)).report
    assert "W is packed once" in " ".join(report.notes)
    assert report.workspace_bytes < 64 * 64 * 9


def test_a_branch_does_not_become_part_of_packing():
    def chosen(W, flag, Y):
        T = np.zeros(4, np.float32)
        if flag[0] > 0:
            for i in range(4):
                T[i] = W[i]
        for i in range(4):
            Y[i] = T[i] + T[3 - i]

    y, function = floats(4), tw.jit(chosen).freeze(W=np.ones(4, np.float32))
    for flag in 0, 1, 0:
        function(np.array([flag]), y)
        assert (y == 2 * flag).all()


def test_epilogues_are_computed_in_the_tile():
    assert "computed in each tile" in notes(
        same(kernels.dense_gelu, floats(7, 9), floats(9, 19), floats(19), floats(7, 19))
    )
    a, b = integers(np.uint8, 9, 35), integers(np.int8, 35, 18)
    kernel = same(requantize, a, b, floats(18) / 500, integers(np.int8, 9, 18))
    assert "computed in each tile" in notes(kernel)


@pytest.mark.parametrize("first, second", [(np.uint8, np.int8), (np.int8, np.int8), (np.int16, np.uint8)])
@pytest.mark.parametrize("depth", [64, 35])
def test_narrow_products_are_exact(first, second, depth):
    a, b = integers(first, 13, depth), integers(second, depth, 37)
    a[0], b[:, 0], b[:, 1] = np.iinfo(first).max, np.iinfo(second).min, np.iinfo(second).max
    assert same(kernels.widening_matmul, a, b, integers(np.int32, 13, 37)).report.intrinsics


@pytest.mark.parametrize("function", [kernels.attention, staged_attention])
def test_the_scores_of_attention_are_never_whole(function, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_THREADS", "2")
    q, k, v, y = (floats(2, 650, 16) for _ in range(4))
    kernel = tw.jit(function).compile(q, k, v, y)
    kernel(q, k, v, y)
    scores = np.exp(q.astype(np.float64) @ k.transpose(0, 2, 1) / 4)
    assert_same(y, (scores / scores.sum(-1, keepdims=True) @ v).astype(np.float32))
    assert notes(kernel).count("tiles of outer") == 2
    assert kernel.report.workspace_bytes < 650 * 650 * 4 / 2


def test_a_large_border_is_added_by_each_task(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_THREADS", "2")
    x, w, y = floats(1, 150, 150, 40), floats(3, 3, 1, 40), floats(1, 150, 150, 40)
    kernel = tw.jit(kernels.convolution(1, 1)).compile(x, w, y)
    kernel(x, w, y)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x[0], ((1, 1), (1, 1), (0, 0))), (3, 3), (0, 1))
    assert_same(y[0], np.einsum("yxcrs,rsc->yxc", windows, w[:, :, 0]))
    assert kernel.report.workspace_bytes < x.nbytes / 2


def test_reductions_are_shared_among_threads(monkeypatch):
    def statistics(X):
        total, largest = 0.0, -math.inf
        for x in X:
            total += x
            largest = max(largest, x)
        return total, largest

    monkeypatch.setenv("TILEWRIGHT_THREADS", "3")
    x = floats(300_001, dtype=np.float64)
    x[77] = np.abs(x).max() + 1
    assert "partial result" in notes(kernel := same(statistics, x))
    assert len({kernel(x) for _ in range(20)}) == 1
    assert "partial result" not in notes(same(statistics, x, strict=True, exact=True))


def test_rows_stay_whole_in_softmax_and_layer_norm():
    x = tw.Tensor((512, 1000), np.float32)
    row = tw.Tensor((1000,), np.float32)
    for kernel in tw.jit(kernels.softmax).compile(x, x), tw.jit(kernels.layer_norm).compile(x, row, row, x):
        assert len(kernel.program.body) == 1
        assert notes(kernel).count("is vectorized") == 3
    same(kernels.layer_norm, floats(5, 37), floats(37), floats(37), floats(5, 37))
