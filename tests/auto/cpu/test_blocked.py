"""Algorithms that update a matrix in place run their products in register tiles, also under a batch."""

import numpy as np
import pytest

import tilewright as tw
from benchmarks import kernels
from tilewright.auto.cpu import blocked

from oracle import assert_same, floats, generator, same


def back_substitution(U, B):
    for b in range(len(U)):
        for i in reversed(range(U.shape[1])):
            for k in range(i + 1, U.shape[1]):
                for j in range(B.shape[2]):
                    B[b, i, j] -= U[b, i, k] * B[b, k, j]
            for j in range(B.shape[2]):
                B[b, i, j] /= U[b, i, i]


def choleskys(A):
    for b in range(len(A)):
        kernels.cholesky(A[b])


def longest_paths(D):
    for b, k, j, i in np.ndindex(*D.shape, D.shape[1]):
        D[b, i, j] = max(D[b, i, j], D[b, k, j] + D[b, i, k])


def dominant(batch, n):
    a = generator.random((batch, n, n))
    return a + a.mT + 2 * n * np.eye(n)


def run_in_tiles(function, *args, **options):
    kernel = tw.jit(function, **options).compile(*args)
    kernel(*args)
    assert "register tiles of" in " ".join(kernel.report.notes)


@pytest.mark.parametrize("batch, n, order", [(1, 203, "C"), (5, 61, "C"), (1, 157, "F")])
def test_back_substitution(batch, n, order):
    upper, b = np.triu(dominant(batch, n)), floats(batch, n, 77, dtype=np.float64)
    run_in_tiles(back_substitution, upper, x := b.copy(order))
    assert_same(upper @ x, b)


@pytest.mark.parametrize("batch, n", [(3, 171), (20, 45)])
def test_cholesky_under_a_batch(batch, n):
    a = dominant(batch, n)
    expected = np.linalg.cholesky(a) + np.triu(a, 1)
    run_in_tiles(choleskys, a)
    assert_same(a, expected)


@pytest.mark.parametrize("batch, dtype, dynamic", [(1, np.int32, False), (2, np.float64, True)])
def test_saved_pivots_change_no_result_even_if_the_diagonal_grows(batch, dtype, dynamic, monkeypatch):
    monkeypatch.setattr(blocked, "_MIN_PIVOT_INSTANCES", 0)
    d = generator.integers(-(10**6), 0, (batch, 139, 139)).astype(dtype)
    d[:, [40, 97, 138], [40, 97, 138]] = 3
    tw.build(tw.program(longest_paths, d))(expected := d.copy())
    run_in_tiles(longest_paths, d, dynamic=dynamic)
    assert_same(d, expected, exact=True)


def test_open_sizes_add_little_code():
    a = dominant(1, 400)[0]
    kernel = tw.jit(kernels.cholesky, dynamic=True).compile(a)
    assert max(map(len, kernel.source.splitlines())) < 1000
    assert "_carried" not in kernel.source + tw.jit(kernels.lu, dynamic=True).compile(a).source
    for n in 1, 9, 97, 400:
        kernel(factor := a[:n, :n].copy())
        assert_same(np.tril(factor), np.linalg.cholesky(a[:n, :n]))


def test_both_triangles_of_a_row_wise_lu_reach_register_tiles():
    def by_rows(A):
        for i in range(len(A)):
            for j in range(i):
                for k in range(j):
                    A[i, j] -= A[i, k] * A[k, j]
                A[i, j] /= A[j, j]
            for j in range(i, len(A)):
                for k in range(i):
                    A[i, j] -= A[i, k] * A[k, j]

    kernel = same(by_rows, floats(203, 203, dtype=np.float64) + 203 * np.eye(203), dynamic=True)
    assert "The instruction computes" not in " ".join(kernel.report.notes)
