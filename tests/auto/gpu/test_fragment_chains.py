"""Attention and other chains of 16-bit products, whose tiles stay in registers."""

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tilewright.auto.gpu import fragment_chains

from gpus import assert_compiles, everywhere, shrink

rng = np.random.default_rng(0)


def attention(mask=None, weight_type=np.float16):
    def attend(Q, K, V):
        group = len(Q) // len(K)
        keys = np.repeat(K, group, axis=0).astype(np.float32)
        values = np.repeat(V, group, axis=0).astype(np.float32)
        scores = Q.astype(np.float32) @ keys.mT * 0.125
        if mask is not None:
            rows, columns = np.arange(Q.shape[1])[:, None], np.arange(K.shape[1])
            if mask == "causal":
                scores = np.where(columns <= rows, scores, -np.inf)
            else:
                scores = np.where((columns <= rows + 5) & (columns > rows - 40), scores, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return weights.astype(weight_type).astype(np.float32) @ values / weights.sum(-1, keepdims=True)

    return attend


def operands(heads, groups, rows, keys, features, dtype=np.float16):
    shapes = (heads, rows, features), (groups, keys, features), (groups, keys, features)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def checked(function, args, simulate, tolerance, launches=1):
    kernel = tw.jit(function, target="cuda", simulate=simulate).compile(*args)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(kernel(*args), function(*args), rtol=0, atol=tolerance)
    assert any("rows in its registers" in note for note in kernel.report.notes), kernel.report
    assert not simulate or kernel.counts["launches"] >= launches
    assert launches > 1 or len(kernel.report.launches) == 1
    return kernel


@everywhere
@pytest.mark.parametrize(
    ("shape", "mask"),
    [((2, 1, 128, 256, 64), None), ((1, 1, 150, 150, 128), "causal"), ((3, 1, 7, 201, 40), "window")],
)
def test_attention_is_one_kernel(shape, mask, simulate, monkeypatch):
    shrink(monkeypatch)
    kernel = checked(attention(mask), operands(*shape), simulate, 1e-3)
    assert_compiles(kernel.source)


@everywhere
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_float32_weights_keep_their_precision(dtype, simulate):
    args = operands(2, 2, 64, 160, 64, dtype)
    args[0] *= 4
    args[2][0, 7, 3] = np.inf
    checked(attention(weight_type=np.float32), args, simulate, 1e-5)


@everywhere
@pytest.mark.parametrize("mask", ["causal", "window"])
def test_skipped_tiles_still_spread_nan(mask, simulate, monkeypatch):
    monkeypatch.setattr(fragment_chains, "_MIN_SKIPPED_KEYS", 0)
    args = operands(2, 2, 270, 270, 16)
    args[2][0, 260, 5] = np.nan
    args[2][1, 2, 9] = np.inf
    kernel = checked(attention(mask), args, simulate, 1e-3, launches=2)
    if simulate is True:
        whole = tw.jit(attention(), target="cuda", simulate=simulate).compile(*args)
        whole(*args)
        assert kernel.counts["shared_requests"] < whole.counts["shared_requests"]


@everywhere
def test_a_chain_without_a_softmax(simulate):
    def rectified(Q, K, V):
        hidden = np.maximum(Q.astype(np.float32) @ K.astype(np.float32).mT, 0).astype(np.float16)
        return hidden.astype(np.float32) @ V.astype(np.float32)

    checked(rectified, [np.round(array) for array in operands(2, 2, 100, 300, 32)], simulate, 0)


@everywhere
@pytest.mark.long
def test_one_kernel_takes_all_lengths(simulate):
    function = tw.jit(attention("causal"), target="cuda", simulate=simulate)
    for length in 130, 131, 200, 77, 260:
        args = operands(2, 2, length, length, 16)
        np.testing.assert_allclose(function(*args), attention("causal")(*args), rtol=0, atol=1e-3)
    assert any("rows in its registers" in note for note in function.compile(*args).report.notes)


def triangular(Q, K, V):
    Y = np.empty(Q.shape, np.float32)
    for h, i in np.ndindex(Q.shape[:2]):
        weights = np.empty(K.shape[1], np.float32)
        top = np.float32(-np.inf)
        for j in range(i + 1):
            weights[j] = sum(np.float32(Q[h, i, d]) * np.float32(K[h, j, d]) for d in range(Q.shape[2])) / 4
            top = max(top, weights[j])
        total = np.float32(0)
        for j in range(i + 1):
            weights[j] = np.exp(weights[j] - top)
            total += weights[j]
        for d in range(V.shape[2]):
            Y[h, i, d] = sum(weights[j] * np.float32(V[h, j, d]) for j in range(i + 1)) / total
    return Y


@everywhere
def test_terms_that_loops_skip_spread_no_nan(simulate, monkeypatch):
    monkeypatch.setattr(fragment_chains, "_MIN_SKIPPED_KEYS", 0)
    args = operands(2, 2, 140, 140, 16)
    kernel = checked(triangular, args, simulate, 1e-5, launches=2)
    args[2][1, 100, 3] = np.nan
    np.testing.assert_allclose(kernel(*args), triangular(*args), rtol=0, atol=1e-5)
