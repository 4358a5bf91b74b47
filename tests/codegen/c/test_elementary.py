"""The inline elementary functions against wider arithmetic. Run as a script, it prints the errors of a longer run."""

import math
import sys

import numpy as np
import pytest

import tilewright as tw
from tilewright.ir.expr import Op
from tilewright.ir.node import find

from oracle import define, floats, same

BOUNDS = {"exp": 1.5, "log": 1.5, "tanh": 3.5, "erf": 2, "erfc": 5.5, "sigmoid": 3, "sin": 2.5, "cos": 2.5, "pow": 1.5}
"""In units of the last place, as docs/floats.md gives them."""

SPECIAL = [0.0, 1.0, 2.0, 3.0, 0.5, 1.5, math.inf, math.nan, 88.72, 88.73, 103.9, 104.1, 709.7, 709.8, 745.1, 745.2]
REFERENCES = {
    "erf": lambda x: np.vectorize(math.erf)(x.astype(np.float64)),
    "erfc": lambda x: np.vectorize(math.erfc)(x.astype(np.float64)),
    "sigmoid": lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x))),
}


def kernel(name, dtype, count):
    function = f"{'tw' if name in REFERENCES else 'np'}.{'power' if name == 'pow' else name}"
    array = f'tw.array(({count},), "{np.dtype(dtype).name}")'
    text = f"""
def apply(X, P, Y):
    X = {array}
    P = {array}
    Y = {array}
    for i in tw.vectorized({count}):
        Y[i] = {function}(X[i]{", P[i]" * (name == "pow")})
"""
    return tw.build(tw.parse(text))


def arguments(name, dtype, count):
    """Every pair of special values, random bits, and the ranges in which results are neither tiny nor huge."""
    generator, info = np.random.default_rng(1), np.finfo(dtype)
    special = [*SPECIAL, info.max, info.smallest_normal, info.smallest_subnormal, 2.0**info.nmant + 1, 1 + info.eps]
    special = np.array([*special, *np.negative(special)], dtype)
    parts = [
        np.repeat(special, len(special)),
        np.frombuffer(generator.bytes(count * info.dtype.itemsize), dtype),
        *(generator.uniform(-top, top, count) for top in (0.5, 2, 7, 0.75 * info.maxexp, 2e6)),
        np.arange(count) * (np.pi / 2),
    ]
    x = np.concatenate(parts).astype(dtype)
    p = generator.uniform(-0.75, 0.75, len(x)) * info.maxexp / np.log(abs(x)) * generator.choice([1, 0.01], len(x))
    p = np.where(x < 0, np.rint(p), p).astype(dtype)
    p[: len(special) ** 2] = np.tile(special, len(special))
    return x, p


def worst_error(name, dtype, count):
    with np.errstate(all="ignore"):
        x, p = arguments(name, dtype, count)
        wide, got = np.float64 if dtype == np.float32 else np.longdouble, np.empty_like(x)
        compiled = kernel(name, dtype, len(x))
        assert f"tw_{name}4_" in compiled.source
        compiled(x, p, got)
        exact = x.astype(wide) ** p if name == "pow" else (REFERENCES.get(name) or getattr(np, name))(x.astype(wide))
        rounded = exact.astype(dtype)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(got[~finite], rounded[~finite])
        np.testing.assert_array_equal(np.signbit(got[finite]), np.signbit(rounded[finite]))
        spacing = np.spacing(np.minimum(abs(rounded), np.finfo(dtype).max / 1.5))
        return float(np.max((abs(got - exact) / spacing)[finite]))


@pytest.mark.parametrize("isa", ["", "portable"], ids=["native", "portable-unfused"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", BOUNDS)
def test_errors_are_bounded(name, dtype, isa, monkeypatch):
    if np.finfo(dtype).eps <= np.finfo(np.longdouble).eps:
        pytest.skip("this platform has no type wider than float64 to compare with")
    monkeypatch.setenv("TILEWRIGHT_ISA", isa)
    assert worst_error(name, dtype, 20_001) <= BOUNDS[name]


def elementwise(expression):
    return define(f"def f(X, Y):\n for i in range(len(X)):\n  x = X[i]\n  Y[i] = {expression}")


def computes_in_float64(function, **options):
    return any(op.dtype == np.float64 for op in find(Op, tw.program(function, floats(4), floats(4), **options)))


@pytest.mark.parametrize(
    "expression, narrows",
    [
        ("math.exp(x)", True),
        ("1 / (1 + math.exp(-x))", True),
        ("x / (1 + math.exp(-x))", True),
        ("x * (0.5 * (1 + math.erf(x * 0.7)))", True),
        ("math.sin(x) if x > 0 else -math.cos(x)", True),
        ("math.log(1 + math.exp(x))", False),
        ("math.exp(x) / math.exp(x - 1)", False),
        ("math.exp(x) * 1e-30", False),
        ("math.exp(x) - 1", False),
        ("1 - math.cos(x)", False),
        ("math.tanh(x) - 1", False),
        ("1 - math.tanh(x)", True),
        ("1 + math.erf(x)", True),
        ("abs(float(x)) + 0.1", False),
        ("float(x) * float(x) / float(x)", False),
    ],
)
def test_python_floats_narrow_only_where_range_and_digits_allow(expression, narrows):
    function = elementwise(expression)
    assert computes_in_float64(function) != narrows
    assert computes_in_float64(function, strict=True)
    x = np.array([-100, -95, -3.5, -1, 1e-6, 2, 8, 30, 88, 95, 140] * 5, np.float32)
    got, expected = np.empty((2, len(x)), np.float32)
    tw.jit(function)(x, got)
    with np.errstate(all="ignore"):
        function(x, expected)
    np.testing.assert_allclose(got, expected, rtol=1e-6, atol=3e-45)


def test_a_sigmoid_outside_a_vector_loop():
    def recurrence(X):
        for i in range(1, len(X)):
            X[i] = 1 / (1 + math.exp(-X[i - 1] - X[i]))

    same(recurrence, floats(20))


if __name__ == "__main__":
    for name in BOUNDS:
        errors = [worst_error(name, dtype, int(sys.argv[1])) for dtype in (np.float32, np.float64)]
        print(name, *(f"{error:.2f}" for error in errors))
