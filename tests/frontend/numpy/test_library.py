"""The functions of NumPy and `math` that are written as kernels or formulas, against the originals."""

import bisect
import math
from functools import partial

import numpy as np
import pytest

import tilewright as tw
from tilewright.ir.interpreter import interpret

from oracle import assert_same, define, reference

generator = np.random.default_rng(0)
SPECIAL = [0.0, -0.0, 1.0, -2.5, 3.5, 5e-324, -1e-310, 1.7976931348623157e308, math.inf, -math.inf, math.nan]
ARRAYS = {
    "x": generator.standard_normal(9),
    "y": generator.standard_normal(9).astype(np.float32),
    "up": np.sort(generator.standard_normal(9)),
    "m": generator.standard_normal((3, 4)),
    "gaps": np.array([[np.nan, 1, 4, -2], [np.nan, np.nan, 3, np.nan], [np.nan, 0.5, -1, 7]], np.float32),
    "k": generator.integers(-3, 3, 9),
    "small": generator.integers(-128, 128, 9).astype(np.int8),
    "many": generator.integers(0, 200, 700),
    "tenths": np.arange(11) / 10,
    "odd": np.array(SPECIAL),
    "none": np.zeros(0),
}

CLOSE = """
np.nansum(gaps), np.nanprod(gaps, 0), np.nancumsum(gaps, 1), np.nancumprod(gaps), np.nansum(small), np.nansum(none)
np.nanmean(gaps), np.nanmean(gaps, 0), np.nanmean(gaps, -1, keepdims=True), np.nanmean(k), np.nanmean(none)
np.nanvar(gaps), np.nanstd(gaps, 0, ddof=1), np.nanvar(gaps, 1, keepdims=True), np.nanstd(small), np.nanvar(odd)
np.nanargmax(gaps), np.nanargmin(gaps, 1), np.nanargmax(k)
np.nanargmax(gaps, 0)
np.average(m), np.average(y, weights=y), np.average(m, 0, x[:3]), np.average(k, weights=abs(k) + 1)
np.average(x, weights=x * 0)
np.cov(m), np.cov(y), np.cov(x, y, bias=True), np.cov(m, rowvar=False, ddof=2), np.cov(k, x, False)
np.corrcoef(m), np.corrcoef(x, y), np.corrcoef(x)
*np.histogram(x, 4, density=True), *np.histogram(x, 3, (-1, 1), weights=y), *np.histogram(k, weights=k)
*np.histogram2d(x, y, 3)
*np.histogram2d(x, y, (2, up), density=True), *np.histogram2d(x, k, 2, ((0, 1), (-2, 2)), weights=y)
np.trapezoid(y), np.trapezoid(m, dx=0.5, axis=0), np.trapezoid(k, up), np.trapezoid(m, m), np.trapezoid(none)
np.gradient(y), *np.gradient(m, 0.5, 2.0), np.gradient(k, up), np.gradient(m, axis=1, edge_order=2)
np.gradient(x[:1])
np.polyfit(up, x, 2), np.polyfit(k[:3] + [0, 9, 20], m, 1)
np.unwrap(x * 5), np.unwrap(m * 9, axis=0, period=4), np.unwrap(y * 5, 4.0)
np.correlate(x, y[:4]), np.correlate(x, y[:4], "same"), np.correlate(x[:4], y, "same"), np.correlate(k[:3], k, "full")
np.polyval(x, y), np.polyval([1, 2, 3], k), np.polyval(y, 0.5), np.vander(x, 3), np.vander(small[:4], increasing=True)
np.kron(m, m.T), np.kron(k, y), np.kron(x[:2], m), np.kron(2, y), np.vecdot(m, x[:4]), np.vecdot(x, y)
np.sinc(y), np.sinc(k), np.sinc(0.0), np.i0(x * 9), np.logaddexp2(x, y), np.float_power(y, k)
np.hanning(len(x)), np.hamming(4), np.blackman(6), np.bartlett(5), np.kaiser(6, 8.6), np.hanning(1), np.hanning(0)
np.logspace(0, x[0], 5), np.logspace(1, 3, 4, False, 2)
np.geomspace(1, 1000, 4), np.geomspace(-5, -x[0] ** 2, 3, False)
np.fromfunction(lambda i, j: i * 2 + j, m.shape), np.fromfunction(lambda i, j: i, (2, 3), dtype=int)
np.add.reduceat(x, np.array([0, 4, 1, 5])), np.maximum.reduceat(m, [0, 2], 1), np.add.reduceat(small, [2])
np.add.reduceat(x, [0, 9])
math.lgamma(x[0]), math.gamma(x[1]), math.hypot(x[0], x[1], y[2]), math.dist(x, y), math.dist((x[0], 1e200), (0, 0))
"""
EXACT = """
np.rollaxis(m[None], 2, 1), np.choose(k % 2, (x, 0.5)), np.fix(x), np.astype(x, int), np.polyder(k), np.isfortran(m.T)
np.packbits(k), np.packbits(m > 0, 0, "little"), np.unpackbits(small.view(np.uint8)), np.fromiter((v for v in k), float)
np.apply_along_axis(lambda row, n: row[::-1] * n, 0, m, 2), np.apply_along_axis(lambda row: row.max(), 1, m)
bisect.bisect(up, up[3]), bisect.bisect_left(up, up[3]), bisect.bisect(up, 9.0, 2, 5)
*np.histogram(tenths), *np.histogram(y, 7), *np.histogram(small, 5), *np.histogram(none, 2), *np.histogram(k * 0, 3)
*np.histogram(odd, 4, (-2.5, 3.5)), *np.histogram(y, 3, (0.1, 0.7))
*np.histogram(odd, [-3, 0, 0, 1, 3.5]), *np.histogram(m, up)
*np.histogram(odd)
*np.histogram(x, x)
np.digitize(x, up), np.digitize(up, up[::-1], True), np.digitize(x[0], up), np.digitize(odd, [0, 1])
np.interp(x, up, y), np.interp(odd, tenths, odd, -1, 7), np.interp(tenths, tenths, odd), np.interp(m, [0, 1], [2, 5])
np.interp(x[0], up, k), np.interp(odd, up[:1], x[:1])
np.interp(x * 9, x, y, period=2), np.interp(tenths + 0.05, tenths, odd)
np.isin(k, [1, -2]), np.isin(small, many), np.isin(k * 0.5, many, invert=True), np.isin(k[0], k), np.isin(k, many << 40)
np.isclose(odd, odd[:, None]), np.isclose(y, 0.1, atol=1), np.isclose(odd, odd, equal_nan=True), np.isclose(k[0], 1)
np.allclose(x, x + 1e-9), np.allclose(x, y), np.array_equal(x, x), np.array_equal(x, m), np.array_equal(odd, odd, True)
np.nan_to_num(odd), np.nan_to_num(gaps, False, 2), np.nan_to_num(odd[8], posinf=1), np.nan_to_num(k)
np.asarray_chkfinite(odd)
np.ediff1d(m), np.ediff1d(x, 1, y[:2]), np.diff(k, prepend=0), np.diff(m, axis=0, append=m[:1])
np.select([x > 1, x > 0], [y, 2], -1), np.select([k > 0], [k]), np.heaviside(odd, 0.5), np.isposinf(odd), np.isneginf(k)
np.nextafter(odd, odd[:, None]), np.spacing(odd[:8]), np.spacing(y)
np.nextafter(y, 0), *np.frexp(odd), *np.frexp(y), *np.modf(odd)
np.ldexp(odd[:, None], np.array([0, -1, 1074, -1075, 2090, -2098, 9999])), np.ldexp(y, small)
*np.divmod(k, 2), *divmod(x, y)
x.view(np.int64), y.view(np.uint32)
(y.view(np.int32) >> 1).view(np.float32), small.view(np.uint8), x[0].view(np.uint64)
np.bitwise_count(small), np.bitwise_count(many * -977), np.gcd(k, small)
np.lcm(small, 6), np.gcd(k[0], 4), m.item(5), m.item(1, 2)
np.indices(m.shape), *np.indices((2, 3), sparse=True), m[np.ix_(k[:2], [0, 3])], *np.diag_indices(3)
*np.unravel_index(np.argmax(m), m.shape), *np.unravel_index(k + 3, (2, 3)), np.ravel_multi_index((k + 3, k % 2), (6, 2))
*np.unravel_index(k, (2, 3))
*np.triu_indices(4, 1), *np.tril_indices_from(m), np.setdiff1d(k, [0, 1])
np.dstack((m, m)), np.dstack([x, y]), np.hsplit(m, 2)[1] + 0, np.array_split(x, 4)[2] + 0, np.diagflat(m[:1], 1)
np.resize(k, (4, 5)), np.resize(none, 2), np.insert(x, k[0], 7), np.insert(m, 1, x[:3], 1), np.insert(k, 9, k[:2])
math.gcd(k[0], 12), math.lcm(k[1], 4, 6), math.isqrt(many[0] ** 8 - 1), math.factorial(k[0] + 17), math.perm(many[1], 3)
math.comb(k[0] + 63, 31), math.comb(3, many[0]), math.prod(x), math.prod(m.shape), math.prod(v for v in k + 4)
math.factorial(k[0] - 9)
np.array([[math.remainder(a, b) for a in np.arange(-7.0, 8)] for b in odd[2:10]])
math.fsum(x), math.fsum([1e100, x[0], -1e100])
math.fsum((1.0, 2**-53, abs(x[0]) * 1e-60)), math.fsum(odd[:9]), math.fsum(none)
*math.frexp(x[0]), math.ldexp(x[0], int(k[0]))
*math.modf(x[1]), math.nextafter(x[0], 9), np.array([math.ulp(v) for v in odd])
np.array([[math.isclose(a, b, abs_tol=1) for a in odd] for b in odd])
"""
UPDATES = """
np.add.at(x, k, y), np.subtract.at(small, k, 100)
np.maximum.at(m, (k, k), x), np.add.at(m, k, up[:4]), np.negative.at(y, [0, 0, 1])
np.add.at(k, k, k), np.multiply.at(k, 2, 1.5)
np.put(m, [0, -1, 5], [7, 8]), x.put(k, x), np.putmask(y, k > 0, 1.5), np.putmask(k, k > 0, small[:2])
np.put_along_axis(m, np.argmax(m, 1, keepdims=True), 0, 1)
"""


def function_of(text):
    names = [name for name in ARRAYS if name in compile(f"[{text}]", "", "eval").co_names]
    function = define(f"def f({', '.join(names)}):\n {'' if text in UPDATES else 'return '}{text},", bisect=bisect)
    return function, [ARRAYS[name].copy() for name in names]


def check(text, run):
    function, args = function_of(text)
    try:
        after, expected = reference(function, *args)
    except (ValueError, IndexError, ZeroDivisionError) as error:
        with pytest.raises(type(error)):
            run(function, *args)
        return
    assert_same((run(function, *args), *args), (expected, *after), exact=text not in CLOSE)


def interpreted(function, *args, dynamic):
    return interpret(tw.program(function, *args, dynamic=dynamic), *args)


LINES = [line for line in (CLOSE + EXACT + UPDATES).splitlines() if line]


@pytest.mark.parametrize("number", range(len(LINES)))
def test_interpreted(number):
    check(LINES[number], partial(interpreted, dynamic=number % 2 == 0))


@pytest.mark.parametrize(
    "name", ["histogram(tenths", "interp(x, up", "nextafter(odd", "view(np.int64", "add.at(x", "fsum(x"]
)
def test_compiled(name):
    check(next(line for line in LINES if name in line), lambda function, *args: tw.jit(function)(*args))


def test_a_view_in_another_type_is_not_written():
    def cleared(x):
        x.view(np.int64)[0] = 0

    with pytest.raises(tw.Error, match="view as int64 is changed"):
        tw.program(cleared, np.ones(3))
