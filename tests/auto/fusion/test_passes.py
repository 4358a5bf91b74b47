"""Nests that run through the same large array make one pass, unless one needs another's whole result."""

import numpy as np
import pytest

from oracle import define, floats, same

PASSES = {
    "x += A @ y; y += x @ A": 1,
    "return x @ A, A @ y": 1,
    "return A.T @ x, y @ A.T": 1,
    "A += np.outer(x, y); y += 2 * x @ A; return A @ y": 1,
    "return A.min(), A.sum(0), A.max(1), A.std()": 3,
    "return A @ (x @ A)": 0,
}


@pytest.mark.parametrize("body", PASSES)
def test_shared_passes(body, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_THREADS", "2")
    A = floats(1303, 1501, dtype=np.float64)
    kernel = same(define(f"def passes(A, x, y): {body}"), A, A[:, 0].copy(), A[0].copy())
    assert sum("make one pass over A" in note for note in kernel.report.notes) == PASSES[body]


def test_rows_that_are_summed_side_by_side_stay_accurate():
    A = np.full((67, 200_003), 0.1, np.float32)
    kernel = same(define("def rows(A): return A.sum(1)"), A)
    np.testing.assert_allclose(kernel(A), np.float64(A[0, 0]) * A.shape[1], rtol=1e-5)
