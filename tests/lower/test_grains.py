"""Parallel loops with a grain run each iteration once, at any size."""

import numpy as np
import pytest

import tilewright as tw

from oracle import floats


def count(X):
    for i in range(2, X.shape[0]):
        for j in range(X.shape[1]):
            X[i, j] += 1


@pytest.mark.parametrize("is_fused", [False, True])
def test_each_iteration_runs_once(is_fused):
    s = tw.Schedule(tw.program(count, floats(9, 4), dynamic=True))
    s.parallel(s.fuse("i", "j") if is_fused else "i", grain=3)
    assert "grain=3" in str(tw.parse(str(s.program)))
    kernel = tw.build(s.program)
    for rows in *range(2, 16), 500:
        X = np.zeros((rows, 3), np.float32)
        kernel(X)
        assert (X[2:] == 1).all()
        assert not X[:2].any()


def test_a_grain_is_positive():
    with pytest.raises(tw.ScheduleError, match="grain"):
        tw.Schedule(tw.program(count, floats(9, 4))).parallel("i", grain=0)
