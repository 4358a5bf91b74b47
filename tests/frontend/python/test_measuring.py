"""Arrays whose sizes depend on data."""

import numpy as np
import pytest

import tilewright as tw

from oracle import check, define, floats, integers, interpreted, same

VALUES = """
x[x > 0] * 2, x[x > 9], A[A[:, 0] > 0].mean(axis=0), A[1:, A[0] > 0]
np.where(x > 0)[0], np.argwhere(A > 0), np.repeat(x, labels), np.delete(x, [1, 4])
*np.unique(labels, True, True, True), np.bincount(labels), np.zeros(labels.max() + 1)
""".strip().splitlines()


def arguments(n):
    return floats(n, dtype=float), floats(n // 2, 7), integers(int, n, low=0, high=8)


@pytest.mark.parametrize("values", VALUES)
def test_selections_at_any_size(values):
    function = define(f"def select(x, A, labels):\n return {values}")
    kernel = same(function, *arguments(50), dynamic=True)
    check(kernel, function, *arguments(70_000))
    interpreted(function, *arguments(20))


def test_a_returned_view_shares_memory():
    def kernel(x, A):
        out, n = np.empty(len(x)), 0
        for v in x:
            if v > 0:
                out[n] = v
                n += 1
        return out[:n], A[::-2, 1]

    x, A, _ = arguments(50)
    assert np.shares_memory(same(kernel, x, A)(x, A)[1], A)


def test_sizes_that_change_in_a_loop():
    def kernel(x, labels):
        sums, kept = np.zeros(len(labels)), np.empty(0)
        for i, label in enumerate(labels):
            sums[i] = np.full(label + 2, x[i]).sum()
            if label > 4:
                kept = np.append(kept, x[i])
        while len(x) > 3:
            x = x[x > x.mean()]
        return sums, kept, x

    same(kernel, *arguments(50)[::2])


def test_impossible_sizes_fail_cleanly():
    kernel = tw.jit(lambda sizes: np.ones(sizes[0]))
    with pytest.raises(ValueError, match="negative"):
        kernel(np.array([-1]))
    with pytest.raises(MemoryError):
        kernel(np.array([1 << 60]))
