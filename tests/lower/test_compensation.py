"""A long sum is accurate whatever its form. Constant terms are the worst case, since every rounding errs one way."""

import itertools
import os

import numpy as np
import pytest

import tilewright as tw
from tilewright.auto.cpu import register_tiles as feeds
from tilewright.lower import compensation

from generators import check_schedules, random_program
from oracle import define, floats, same

TERM = np.float32(0.1)
TOLERANCE = 1e-5
"""Adding a million terms in order is off by a hundredth."""

LOOPS = """
def sums(X, K):
    n, out = len(X), np.zeros(9, np.float32)
    total, count = 0.0, 0
    for x in X:
        if not np.isnan(x):
            total += x
            count += 1
    out[0] = total
    total, k = np.float32(0), 0
    while k < n:
        total -= X[k]
        k += 1
    out[1] = -total
    for k in range(n):
        if X[k] < 0:
            break
        out[2] += X[k]
    for k in range(K[0], K[1]):
        out[3] += X[k]
    for k in range(n):
        if k % 2 == 1:
            out[4] += X[k] + X[k - 1]
    for k in range(n):
        out[5] += X[K[k % 2] - 1]
        out[6] += X[k] * (out[7] + 1)
    for k in range(n):
        out[8] += X[k]
        if K[k % 2] == k + 1:
            return out
    out[8] = 0
    return out
"""


@pytest.mark.parametrize("dynamic", [False, True])
def test_loops(dynamic):
    function, count = tw.jit(define(LOOPS), dynamic=dynamic), 1_000_000
    for n in (100, count) if dynamic else (count,):
        out = function(np.full(n, TERM), np.array([0, n]))
        np.testing.assert_allclose(np.delete(out, 7), n * float(TERM), rtol=TOLERANCE)


@pytest.mark.parametrize("options", [{}, {"dynamic": True}, {"strict": True}], ids=str)
def test_arrays(options):
    def sums(x):
        return x.sum(), x.sum(axis=(0, 1)), x.mean(axis=(0, 2)), np.einsum("ijk,ijl->kl", x, x)

    function = tw.jit(sums, **options)
    if options.get("dynamic"):
        function(floats(5, 6, 7))
    x = np.full((200_000, 3, 20), TERM)
    for got, expected in zip(function(x), sums(x.astype(np.float64)), strict=True):
        np.testing.assert_allclose(got, expected, rtol=4 * TOLERANCE)


def test_other_spellings():
    def sums(X):
        pairs, chosen, signed, rows = 0, 0, 0, np.zeros(50, X.dtype)
        for k in range(0, len(X), 2):
            pairs = pairs + X[k] + X[k + 1]
        for x in X:
            chosen = chosen + x if x > 0 else chosen
        for x in X:
            if x > 1:
                signed -= x
            else:
                signed = x + signed
        for row in X.reshape(-1, 50):
            rows = rows + row
        return pairs, chosen, signed, rows.sum()

    np.testing.assert_allclose(tw.jit(sums)(np.full(3_000_000, TERM)), 3e6 * float(TERM), rtol=TOLERANCE)


def test_float64_too():
    np.testing.assert_allclose(tw.jit(lambda x: x.sum())(np.full(10_000_000, 0.1)), 1e6, rtol=2e-14)


@pytest.mark.parametrize("target", ["cuda", "davinci"])
def test_devices(target):
    x = np.full((100_000, 2), TERM)
    total, columns = tw.jit(lambda x: (x.sum(), x.sum(axis=0)), target=target, simulate=True)(x)
    np.testing.assert_allclose([total / 2, *columns], len(x) * float(TERM), rtol=TOLERANCE)


def test_a_long_product_with_few_results_on_a_gpu():
    x = np.full((20_000, 8), TERM)
    gram = tw.jit(lambda x: x.T @ x, target="cuda", simulate=True)(x)
    np.testing.assert_allclose(gram, len(x) * float(TERM) ** 2, rtol=TOLERANCE)


def test_infinities_and_nans_survive():
    def sums(x):
        return x.sum(axis=0), x[:, 0].sum()

    x = floats(3000, 5)
    x[10, :4], x[2000, 1], x[:, 2] = [np.inf, np.inf, 0, np.nan], -np.inf, -3e38
    same(sums, x)


def test_elements_that_get_no_term_are_not_touched():
    def band(X, Y):
        for k in range(len(X)):
            for j in range(k // 200, k // 200 + 3):
                if j % 4 and X[k] > -1:
                    Y[j] += X[k]

    y = np.full(20, -0.0, np.float32)
    same(band, floats(3000), y)
    assert np.signbit(y[::4]).all()


def test_a_total_that_is_watched_keeps_its_order():
    def running(X, Y):
        total = np.float32(0)
        for k in range(len(X)):
            total += X[k]
            Y[k] = total

    same(running, floats(3000), floats(3000), exact=True)


def test_strict_loops_keep_their_order():
    same(
        define("def f(X):\n total = 0.0\n for x in X:\n  total += x\n return total"),
        floats(3000),
        exact=True,
        strict=True,
    )


def float_seeds(count):
    return list(
        itertools.islice((seed for seed in itertools.count() if random_program(seed)[2][0].dtype == float), count)
    )


@pytest.mark.parametrize("seed", float_seeds(int(os.environ.get("SEEDS", 6))))
def test_random_programs_in_which_every_sum_counts_as_long(seed, monkeypatch):
    for name, limit in ("_LONG_SUM", 1), ("LONG_TILE_SUM", 1), ("_RUN", 3), ("_TILE_RUN", 3):
        monkeypatch.setattr(compensation, name, limit)
    monkeypatch.setattr(feeds, "LONG_TILE_SUM", 1)
    monkeypatch.setattr(compensation, "_vector_run", lambda _: 4)
    _, function, args = random_program(seed)
    same(function, *args, dynamic=seed % 2 == 0)
    check_schedules(seed, steps=4, thorough=False)
