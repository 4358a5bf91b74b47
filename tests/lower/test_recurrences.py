"""A scalar recurrence keeps its last element in a variable."""

import pytest

import tilewright as tw

from oracle import check, floats, same


def eliminate(A, B):
    for i in range(1, len(A)):
        factor = A[i - 1] * 0.5
        A[i] -= factor * B[i - 1]
        B[i] += A[i - 1] * A[i]
    for i in range(len(A) - 2, -1, -1):
        B[i] -= 0.5 * B[i + 1]


def guarded(A, B):
    for i in range(len(A)):
        A[i] = B[i] + (0.5 * A[i - 1] if i > 0 else A[i])


@pytest.mark.parametrize("function", [eliminate, guarded])
def test_results_at_each_length(function):
    kernel = tw.jit(function, dynamic=True, strict=True)
    for length in 20, 2, 1, 0:
        check(kernel, function, floats(length), floats(length))
    assert ("previous" in kernel.compile(floats(20), floats(20)).source) == (function is eliminate)


def test_a_lanes_total_is_held_in_a_variable():
    def kernel(A, totals):
        for p in range(len(totals)):
            for s in range(len(A)):
                totals[p] = totals[p] * 0.5 + A[s, p]
            while totals[p] > 1:
                totals[p] /= 2

    assert "totals_held" in same(kernel, floats(9, 45), floats(45), exact=True).source
