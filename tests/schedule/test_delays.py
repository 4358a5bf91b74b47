"""A variable that only hands a value to the next iteration is computed again."""

import pytest

import tilewright as tw

from oracle import check, floats


def curvature(X, Y):
    last = before = X.dtype.type(0)
    for row in range(len(X)):
        for i in range(X.shape[1]):
            Y[row, i] = X[row, i] - 2 * last + before
            before = last
            last = X[row, i]
    return last, before


def feedback(X, Y):
    last = X.dtype.type(0)
    for i in range(X.shape[1]):
        Y[0, i] = X[0, i] - last
        last = Y[0, i]


def test_rows_of_any_length_hand_on_their_last_values():
    kernel = tw.jit(curvature, dynamic=True)
    assert any("vectorized" in note for note in kernel.compile(floats(3, 50), floats(3, 50)).report.notes)
    for length in 50, 2, 1, 0:
        check(kernel, curvature, floats(3, length), floats(3, length), exact=True)


def test_a_true_recurrence_is_refused():
    s = tw.Schedule(tw.program(feedback, floats(1, 9), floats(1, 9)))
    with pytest.raises(tw.ScheduleError, match="read nothing that the loop writes"):
        s.recompute_previous(s.blocks()[-1])
