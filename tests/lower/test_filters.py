"""Loops whose condition is tested in vectors do what they do as written."""

import numpy as np
import pytest

import tilewright as tw

from oracle import check, generator, same


def listed(x, limit, out, places, n):
    for i, v in enumerate(x):
        if v < limit:
            out[n] = v * 2
            places[n] = i
            n += 1
    return n


def until_repeat(x, limit):
    found = [-1]
    for i in range(1, len(x)):
        if x[i] < limit and x[i - 1] != 7:
            if i - found[-1] == 150:
                break
            found.append(i)
    return np.array(found)


@pytest.mark.parametrize("isa", ["", "portable"])
@pytest.mark.parametrize("dtype", [np.float64, np.int16])
def test_any_share_of_iterations_passes(dtype, isa, monkeypatch):
    if isa:
        monkeypatch.setenv("TILEWRIGHT_ISA", isa)
    x = generator.integers(0, 100, 5000).astype(dtype)
    outputs = np.zeros(6000, dtype), np.zeros(6000, int)
    first, second = same(listed, x, dtype(0), *outputs, 0, dynamic=True), same(until_repeat, x, dtype(0), dynamic=True)
    assert "compress" in first.source and "ctz" in second.source
    for limit in 1, 30, 97, 100:
        check(first, listed, x[:-limit], dtype(limit), *outputs, 3)
        check(first, listed, x, dtype(limit), *outputs, -200)
        check(second, until_repeat, x[:-limit], dtype(limit))


def test_a_full_array_is_filled_before_the_error():
    x, out = np.arange(1000.0), np.zeros(400)
    with pytest.raises(IndexError):
        tw.jit(listed)(x, 900.0, out[:300], np.zeros(1000), 0)
    assert (out == np.append(2 * x[:300], np.zeros(100))).all()
