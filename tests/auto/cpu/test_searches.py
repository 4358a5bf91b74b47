"""Searches stop early and test vectors, and find what CPython finds wherever the hit lies."""

import numpy as np
import pytest

import tilewright as tw

from oracle import check, define

LOOPS = {
    "return": "for i in range(len(x)):\n        if x[i] > 2:\n            return i\n    return -1",
    "variable": "i = 0\n    for i in range(len(x)):\n        if x[i] > 2:\n            break\n    return i",
    "backward": "for i in range(len(x) - 1, 0, -1):\n        d = x[i] - x[i - 1]\n        if d == 3:\n"
    "            return i\n    return 0",
    "two exits": "for i in range(1, len(x)):\n        if x[i] == 0:\n            continue\n        if x[i - 1] == 9:\n"
    "            return -i\n        if x[i] > 2:\n            return i\n    return 0",
    "counting": "n = 0\n    for v in x:\n        if v > 2:\n            break\n        n += 2\n    return n",
    "previous": "last = 0\n    for i in range(len(x)):\n        if x[i] > 2:\n            break\n        last = i\n"
    "    return last",
    "reductions": "return (x > 2).any(), (x < 2).all(), np.argmax(x > 2), (x < 2).argmin(), x.argmax()",
    "generator": "return any(v > 2 for v in x)",
}


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize(("dtype", "dynamic"), [(np.int8, False), (np.float64, True)])
def test_a_hit_is_found_at_any_place(name, dtype, dynamic):
    function = define(f"def search(x):\n    {LOOPS[name]}")
    kernel = tw.jit(function, dynamic=dynamic).compile(np.zeros(701, dtype))
    for length in (1, 32, 701) if dynamic else (701,):
        for place in 0, 1, 15, 16, 31, 32, 255, 256, 511, 512, 699, 700, 701:
            x = np.zeros(length, dtype)
            x[place : place + 40 : 7] = 3
            check(kernel, function, x, exact=True)
    if name in ("return", "variable", "backward", "reductions", "generator"):
        assert any("iterations at once" in note for note in kernel.report.notes)


def test_threads_search_a_long_array():
    def first(x):
        return np.isnan(x).argmax()

    x = np.zeros((1500, 1001))
    kernel = tw.jit(first).compile(x)
    assert kernel(x) == 0
    for place in x.size - 1, 1 << 20, (1 << 19) - 1, 5:
        x.flat[place] = np.nan
        assert kernel(x) == place


@pytest.mark.parametrize("axis", [0, 1, None])
def test_masks_along_an_axis(axis):
    def hits(x):
        return (x > 0.995).any(axis), (x[:, ::2] < 0.99).all(axis), (x.T > 0.995).argmax(axis)

    check(tw.jit(hits), hits, np.random.default_rng(0).random((70, 300)))
