"""Checks for overflow are dropped only where they cannot fail."""

import numpy as np
import pytest

import tilewright as tw

from oracle import check


def count_runs(text):
    runs = 0
    length = 1
    longest = 0
    for i in range(1, len(text)):
        if text[i] == text[i - 1]:
            length += 1
        else:
            runs += 1
            length = 1
        longest = max(longest, length)
    return runs, longest


def hashed(text):
    state = 7
    for i in range(len(text)):
        state = (state * 31 + int(text[i])) % 1_000_003
    return state, (state - 500_000) % 8, (state - 500_000) // 8


def doubled(text):
    total = 1
    for _ in range(len(text)):
        total += total
    return total


def long_steps(text):
    total = 0
    for i in range(len(text)):
        total -= int(text[i]) << 54
    return total


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", [count_runs, hashed])
def test_bounded_variables_need_no_check(function, dynamic):
    text = np.random.default_rng(0).integers(0, 3, 300, np.uint8)
    kernel = tw.jit(function, dynamic=dynamic)
    check(kernel, function, text)
    assert "overflow" not in kernel.compile(text).source


@pytest.mark.parametrize("function", [doubled, long_steps])
def test_other_variables_keep_theirs(function):
    with pytest.raises(OverflowError):
        tw.jit(function)(np.full(300, 255, np.uint8))
