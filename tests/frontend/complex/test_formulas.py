"""Each function of complex numbers, on ordinary and special values, against NumPy and CPython."""

import cmath
import itertools

import numpy as np
import pytest

import tilewright as tw
from tilewright.frontend.translate import translate
from tilewright.ir.interpreter import interpret

from oracle import complexes, define, generator

FUNCTIONS = "sqrt exp log sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh sign reciprocal abs"
SPECIAL = [0.0, -0.0, 1.0, -2.5, np.inf, -np.inf, np.nan]


def special(dtype):
    return np.array([complex(*parts) for parts in itertools.product(SPECIAL, repeat=2)], dtype)


def extremes(dtype):
    info = np.finfo(dtype)
    parts = [info.max, -info.max / 3, info.smallest_subnormal * 5, np.log(info.max) + 0.2, -30, 1e-9, -1, 0.8]
    return np.array([complex(*pair) for pair in itertools.product(parts, repeat=2)], dtype)


def assert_close(got, expected, given, ulp=8):
    """Infinities and NaN must be the same, and the rest close. So must the signs of zeros, for finite arguments."""
    assert got.dtype == expected.dtype
    info = np.finfo(got.dtype)
    with np.errstate(all="ignore"):
        size = np.maximum(*(np.nan_to_num(abs(part), posinf=0) for part in (expected.real, expected.imag)))
        for mine, theirs in (got.real, expected.real), (got.imag, expected.imag):
            agrees = (mine == theirs) | (abs(mine - theirs) <= ulp * (info.eps * size + info.smallest_subnormal))
            agrees &= (np.signbit(mine) == np.signbit(theirs)) | (theirs != 0) | ~np.isfinite(given)
            agrees |= np.isnan(mine) & np.isnan(theirs)
            agrees |= (np.isnan(given) | np.isnan(expected)) & (abs(mine) == abs(theirs))
            assert agrees.all(), list(zip(given[~agrees], got[~agrees], expected[~agrees], strict=True))


def interpreted(function, *args):
    return interpret(translate(function, args, {}).program, *args)


@pytest.mark.parametrize("name", [*FUNCTIONS.split(), "log2", "log10", "angle"])
def test_functions(name):
    dtype = np.complex64 if len(name) % 2 else np.complex128
    z = np.concatenate([special(dtype), extremes(dtype), complexes(8, dtype=dtype)])
    function = define(f"def f(z): return np.{name}(z)")
    with np.errstate(all="ignore"):
        assert_close(interpreted(function, z), function(z), z)


def test_functions_in_vectors():
    z = np.concatenate([special(complex), extremes(complex), complexes(50)])
    function = define("def f(z): return np.exp(z), np.sqrt(z), np.log(z), np.tanh(z), abs(z)")
    with np.errstate(all="ignore"):
        for got, expected in zip(tw.jit(function)(z), function(z), strict=True):
            assert_close(got, expected, z)


@pytest.mark.parametrize("kind", ["complex", "np.complex128", "np.complex64"])
def test_arithmetic_has_the_same_bits(kind):
    function = define(f"""
        def f(a, b, out):
            for i in range(len(a)):
                x, y = {kind}(a[i]), {kind}(b[i])
                out[i, :4] = x * y - 2, -x + 0.5 * y.conjugate(), x**2, +x if x == y else x**7
                if y:
                    out[i, 4:] = x / y, 3 / y, y / 3
    """)
    values = np.concatenate([special(complex)[::2], complexes(20), [1e-200 + 1e-160j]])
    if kind == "complex":
        values = values[~np.isinf(values)]  # whose powers raise an exception
    a, b = generator.choice(values, (2, 150))
    got, expected = np.zeros((2, 150, 7), complex)
    with np.errstate(all="ignore"):
        function(a, b, expected)
    tw.jit(function)(a, b, got)
    assert repr(got.tolist()) == repr(expected.tolist())


@pytest.mark.parametrize("kind", ["complex", "np.complex128"])
def test_powers(kind):
    function = define(f"def f(a, b): return np.array([{kind}(x) ** {kind}(y) for x, y in zip(a, b)])")
    pairs = itertools.product([*complexes(2), -1, 2j], [0, 1, 3, -2, 13, 0.5, -1.5, 1 - 2j])
    a, b = np.array([*pairs, (0, 0), (0, 2), (0, 0.5)]).T.copy()
    assert_close(interpreted(function, a, b), function(a, b), a, ulp=16)


def test_cmath():
    calls = "sqrt exp log log10 sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh phase isnan isinf isfinite"
    results = ", ".join(f"cmath.{name}(z)" for name in calls.split()) + ", cmath.isclose(z, z + 1e-12)"
    source = f"def f(z): return {results}, cmath.log(z, 2), *cmath.polar(z), cmath.rect(2, z.real), cmath.sqrt(-4)"
    function = define(source, cmath=cmath)
    got, expected = interpreted(function, 0.3 - 2j), function(0.3 - 2j)
    assert list(map(type, got)) == list(map(type, expected))
    np.testing.assert_allclose(got, expected, rtol=1e-14)
