"""Functions that were written for Numba compile as they are."""

import numba
import numpy as np
import pytest

import tilewright as tw

from oracle import check, floats, same


@numba.njit
def squared(v):
    return v * v


@numba.njit("i4(i8)")
def scrambled(state):
    return state * 2654435761


@numba.vectorize(["f4(f4, f4)", "f8(f8, f8)"])
def gap(a, b):
    return a - b if a > b else 0


@numba.vectorize
def step(a):
    return 1 if a > 0 else 0.5


def test_numbas_names_and_helpers():
    def kernel(x, helper):
        totals = np.zeros(numba.get_num_threads())
        for i in numba.prange(len(x)):
            totals[numba.get_thread_id()] += helper(x[i]) + numba.float64(scrambled(i) % 7)
        return totals, gap(x, x[:, None]), gap(x[0], 0.5), step(x)

    same(kernel, floats(5, dtype=np.float64), squared)


def test_numbas_keywords_and_signatures():
    def half(x, scale):
        return x[0] * scale / 2

    x = np.array([7.0])
    options = {"nopython": True, "parallel": True, "cache": True, "fastmath": {"nnan"}, "locals": {"a": numba.int8}}
    assert tw.jit(**options)(half).py_func is half
    for declared in "i8(f8[:], i4)", ["f4(f4[:], f4)", "i8(f8[::1], i4)"], numba.int64(numba.float64[:], numba.int32):
        assert tw.jit(declared, **options)(half)(x, 1.9) == 3
    check(tw.jit(scrambled), scrambled, 12345)
    with pytest.raises(tw.Error, match="expected a signature"):
        tw.jit("f8(")
    with pytest.raises(TypeError, match="paralel"):
        tw.jit(paralel=True)


def test_print_shows_what_cpython_shows(capsys):
    def kernel(x, verbose):
        for i, v in enumerate(x):
            if verbose and v > 0:
                print(i, v, f"{v:.2f} of {len(x)}", (i, "a"), x[:2], sep="; ")

    x = np.array([0.1, -1, 2.5], np.float32)
    kernel(x, True)
    expected = capsys.readouterr().out
    tw.jit(kernel)(x, True)
    assert capsys.readouterr().out == expected
    program = str(tw.program(kernel, x, True))
    assert str(tw.parse(program)) == program
