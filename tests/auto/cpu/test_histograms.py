"""Threads with bins of their own give CPython's counts, and the same sums on every run."""

import copy

import irregular
import numpy as np
import pytest

import tilewright as tw

from oracle import check, floats, integers

COUNT = 50_001


def cases():
    at = integers(np.int32, COUNT, low=-40, high=39)
    x = floats(COUNT, dtype=np.float64)
    return {
        "tally": [integers(np.uint8, 251, 203), np.arange(256)],
        "density": [x, x[::-1].copy(), np.zeros((20, 30), int)],
        "add_at": [at, x, np.ones(40)],
        "max_at": [at, np.where(x > 3, np.nan, x), floats(40, dtype=np.float64) * 3],
        "kmeans_step": [floats(4001, 3, dtype=np.float64), floats(5, 3), np.zeros((5, 3)), np.zeros(5, np.int32)],
    }


@pytest.mark.parametrize("name", cases())
@pytest.mark.parametrize("dynamic", [False, True])
def test_private_bins(name, dynamic, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_THREADS", "3")
    function, args = getattr(irregular, name), cases()[name]
    kernel = tw.jit(function, dynamic=dynamic).compile(*args)
    again = copy.deepcopy(args)
    check(kernel, function, *args)
    kernel(*again)
    np.testing.assert_array_equal(args[-1], again[-1])
    assert any("for each of" in note for note in kernel.report.notes)


def test_strict_sums_keep_their_order():
    check(tw.jit(irregular.add_at, strict=True), irregular.add_at, *cases()["add_at"], exact=True)


def test_a_stray_index_is_reported():
    at, x, y = cases()["add_at"]
    at[-1] = 40
    with pytest.raises(IndexError):
        tw.jit(irregular.add_at)(at, x, y)
