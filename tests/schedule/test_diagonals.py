"""What `diagonalize` and `hold_in_scalar` keep, and what they refuse."""

import numpy as np
import pytest

import tilewright as tw

from oracle import check, floats


def windows(X, W, Y):
    for i, c in np.ndindex(Y.shape):
        Y[i, c] = 0
        for r in range(3):
            Y[i, c] += X[i + r, c] * W[r, c]
        Y[i, c] = 2 * Y[i, c]


def running(W, Y):
    for c in range(1, len(Y)):
        Y[c] += Y[c - 1] * W[c]


def triangle(X, W, Y):
    for c in range(len(Y)):
        for r in range(c):
            Y[c] += X[r, c] * W[r, c]


def test_a_partial_group_and_an_infinity():
    args = floats(6, 7), floats(3, 7), floats(4, 7)
    s = tw.Schedule(tw.program(windows, *args))
    _, inner = s.split("c", 4)
    s.diagonalize(s.blocks(reads="W")[0], inner, "W")
    kernel = tw.build(s.program)
    check(kernel, windows, *args)
    args[0][2, 5] = np.inf
    check(kernel, windows, *args)


@pytest.mark.parametrize(
    "function, shapes, strict, problem",
    [
        (windows, [(6, 4), (3, 4), (4, 4)], True, "order is free"),
        (running, [(4,), (4,)], False, "must not write Y|sum of products"),
    ],
)
def test_diagonalize_refuses(function, shapes, strict, problem):
    s = tw.Schedule(tw.program(function, *map(tw.Tensor, shapes), strict=strict))
    with pytest.raises(tw.Error, match=problem):
        s.diagonalize(s.blocks(reads="W")[0], "c", "W")


def test_a_triangle_stays_one():
    args = floats(5, 5), floats(5, 5), floats(5)
    s = tw.Schedule(tw.program(triangle, *args))
    s.diagonalize("Y", "c", "W")
    check(tw.build(s.program), triangle, *args)


def test_only_one_element_is_held_in_a_scalar():
    s = tw.Schedule(tw.program(windows, *map(tw.Tensor, [(6, 4), (3, 4), (4, 4)])))
    with pytest.raises(tw.Error, match="must end with a block"):
        s.hold_in_scalar("i", "Y")
    s.hold_in_scalar("c", "Y")
    assert len(s.blocks(writes="Y")) == 1
    with pytest.raises(tw.Error, match="one fixed element"):
        tw.Schedule(tw.program(running, floats(4), floats(4))).hold_in_scalar("c", "Y")


def test_an_element_that_may_be_read_starts_its_scalar():
    def sometimes(X, Y):
        for i in range(len(Y)):
            Y[i] = Y[i] + 1 if X[i] > 0 else X[i]
            Y[i] *= 2

    args = floats(16), floats(16)
    s = tw.Schedule(tw.program(sometimes, *args))
    s.hold_in_scalar("i", "Y")
    assert "Y_scalar = Y[i]" in str(s)
