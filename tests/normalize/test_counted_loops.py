"""A `while` loop that only counts becomes a `for` loop."""

import pytest

import tilewright as tw

from oracle import check, define, floats

LOOPS = {
    "up": ("1", "i < len(X)", "i += 1"),
    "up to": ("0", "i <= len(X) - 3", "i += 2"),
    "down": ("len(X) - 1", "i > 0", "i -= 3"),
    "down to": ("len(X) - 1", "i >= 0", "i = i - 1"),
}


@pytest.mark.parametrize("name", LOOPS)
def test_results_and_last_values(name):
    start, test, step = LOOPS[name]
    function = define(f"""
        def count(X, Y):
            last = X.dtype.type(0)
            i = {start}
            while {test}:
                term = X[i] * X[i - 1]
                last = Y[i] = term + term * term
                {step}
                Y[0] += i
            return i, last
    """)
    kernel = tw.jit(function, dynamic=True)
    assert "while" not in str(kernel.compile(floats(40), floats(40)).program)
    for length in 40, 4, 3, 2, 1, 0:
        check(kernel, function, floats(length), floats(length))


def test_an_index_that_leaves_its_array_still_fails():
    def overrun(X):
        i = 0
        while i <= len(X):
            X[i] = 0
            i += 1

    with pytest.raises(IndexError):
        tw.jit(overrun)(floats(40))
