"""The inline elementary functions against wider arithmetic. Run as a script, it prints the errors of a longer run."""

import ctypes
import ctypes.util
import math
import re
import sys

import numpy as np
import pytest

import tilewright as tw
from tilewright.codegen.c.elementary.definitions import FUNCTIONS
from tilewright.ir import spelling
from tilewright.ir.expr import Op
from tilewright.ir.node import find
from tilewright.ir.operators import OPERATORS

from oracle import define, floats, same

BOUNDS = {
    0: "fmod mod floordiv",
    1: "cbrt pow",
    1.5: "exp exp2 log log1p hypot",
    2: "log10 erf arctan arctan2 arccos sin cos",
    2.5: "log2 cosh expm1 arcsin sinh arcsinh arccosh arctanh",
    3.5: "tanh sigmoid",
    4.5: "tan",
    5.5: "erfc gamma",
    11: "lgamma",
}
"""In units of the last place. docs/floats.md has the measured errors."""

SPECIAL = [0.0, 1.0, 2.0, 3.0, 0.5, 1.5, math.inf, math.nan, 88.72, 88.73, 89.41, 89.42, 103.9, 104.1]
SPECIAL += [709.7, 709.8, 710.47, 710.48, 745.1, 745.2]


def reference(name, x, y):
    """Computes in a wider type. NumPy lacks the special functions, whose references have only float64."""
    wide = np.float64 if x.dtype == np.float32 else np.longdouble
    operator = OPERATORS[name]
    if name == "sigmoid":
        return np.exp(np.minimum(x.astype(wide), 0)) / (1 + np.exp(-abs(x.astype(wide))))
    if name in ("gamma", "lgamma"):
        function = getattr(ctypes.CDLL(ctypes.util.find_library("m")), "tgamma" if name == "gamma" else name)
        function.restype, function.argtypes = ctypes.c_double, [ctypes.c_double]
        return np.array([*map(function, x.tolist())])
    return operator.meaning(*(v if name in BOUNDS[0].split() else v.astype(wide) for v in (x, y)[: operator.arity]))


def applied(names, x, y, lanes=16):
    """Applies each function to its own row of the arguments, in one kernel."""
    array = f'tw.array({x.shape}, "{x.dtype.name}")'
    text = f"def apply(X, Y, Z):\n X = {array}\n Y = {array}\n Z = {array}\n"
    for row, name in enumerate(names):
        place = f"[{row}, {lanes} * n{row} + k{row}]"
        operands = ", ".join(each + place for each in "XY"[: OPERATORS[name].arity])
        text += f" for n{row} in range({x.shape[1] // lanes}):\n  for k{row} in tw.vectorized({lanes}):\n"
        text += f"   Z{place} = {spelling.FUNCTIONS[name]}({operands})\n"
    kernel, results = tw.build(tw.parse(text)), np.empty_like(x)
    assert all(re.search(rf"tw_{name}\d_", kernel.source) for name in names)
    kernel(x, y, results)
    return results


def arguments(name, dtype, count):
    """Every pair of special values, random bits, and the ranges in which results are neither tiny nor huge."""
    generator, info = np.random.default_rng(1), np.finfo(dtype)
    special = [*SPECIAL, info.max, info.smallest_normal, info.smallest_subnormal, 2.0**info.nmant + 1, 1 + info.eps]
    special = np.array([*special, 1 - info.epsneg], dtype)
    special = np.concatenate([special, -special])
    parts = [
        np.frombuffer(generator.bytes(count * info.dtype.itemsize), dtype),
        *(generator.uniform(-top, top, count) for top in (0.5, 1, 2, 9, 0.75 * info.maxexp, 1e6)),
        generator.uniform(0, 2.0 ** (info.nmant - 7), count),
        1 + 0.5 ** generator.uniform(0, info.nmant, count) * generator.choice([-1, 1], count),
        np.arange(count) * (np.pi / 2),
    ]
    x = np.concatenate(parts).astype(dtype)
    if name == "pow":
        y = generator.uniform(-0.75, 0.75, len(x)) * info.maxexp / np.log(abs(x)) * generator.choice([1, 0.01], len(x))
        y = np.where(x < 0, np.rint(y), y)
    else:
        y = np.where(generator.random(len(x)) < 0.5, generator.permutation(x), x * generator.uniform(-3, 3, len(x)))
    return np.append(np.repeat(special, len(special)), x), np.append(np.tile(special, len(special)), y.astype(dtype))


def errors(name, x, y, got):
    """Measures in units of the last place. A wrong infinity, NaN or sign has an infinite error."""
    exact = reference(name, x, y)
    rounded = exact.astype(x.dtype)
    spacing = np.spacing(np.minimum(abs(rounded), np.finfo(x.dtype).max / 1.5))
    is_same = np.where(np.isnan(rounded), np.isnan(got), np.signbit(got) == np.signbit(rounded))
    error = np.where(np.isfinite(rounded), abs(got - exact) / spacing, np.where(got == rounded, 0, np.inf))
    return np.where(is_same, np.where(np.isnan(rounded), 0, np.nan_to_num(error, nan=np.inf)), np.inf)


def worst_errors(dtype, count, lanes=16):
    with np.errstate(all="ignore"):
        x, y = map(np.array, zip(*(arguments(name, dtype, count) for name in FUNCTIONS), strict=True))
        rows = zip(FUNCTIONS, x, y, applied(FUNCTIONS, x, y, lanes), strict=True)
        return {row[0]: float(errors(*row).max()) for row in rows}


@pytest.mark.parametrize("isa", ["", "portable"], ids=["native", "portable-unfused"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_errors_are_bounded(dtype, isa, monkeypatch):
    if np.finfo(dtype).eps <= np.finfo(np.longdouble).eps:
        pytest.skip("this platform has no type wider than float64 to compare with")
    monkeypatch.setenv("TILEWRIGHT_ISA", isa)
    bounds = {name: bound for bound, names in BOUNDS.items() for name in names.split()}
    errors = worst_errors(dtype, 2000, 16 // np.dtype(dtype).itemsize if isa else 16)
    assert {name: error for name, error in errors.items() if error > bounds[name]} == {}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_round_numbers_are_exact(dtype):
    k = np.arange(1.0, 65)
    tens = np.resize(np.arange(-10.0, 11), 64)
    x, y = np.resize([0.0, 1, 1, 1, 0, -1, -1, -1], 64), np.resize([1.0, 1, 0, -1, -1, -1, 0, 1], 64)
    cases = {
        "exp2": (k - 30, k, 2 ** (k - 30)),
        "log2": (2 ** (k - 30), k, k - 30),
        "log10": (10**tens, k, tens),
        "cbrt": (k**3, k, k),
        "pow": (k, k % 5, k ** (k % 5)),
        "hypot": (3 * k, 4 * k, 5 * k),
        "gamma": (k % 13 + 1, k, [math.factorial(int(n)) for n in k % 13]),
        "arctan2": (x, y, np.arctan2(x, y)),
        **{name: (x, y, getattr(np, name)(x)) for name in ("arcsin", "arccos", "arctan")},
    }
    first, second, expected = (np.array(part, dtype) for part in zip(*cases.values(), strict=True))
    np.testing.assert_array_equal(applied(cases, first, second), expected)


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
    single, double = (worst_errors(dtype, int(sys.argv[1])) for dtype in (np.float32, np.float64))
    for name in FUNCTIONS:
        print(f"{name} {single[name]:.2f} {double[name]:.2f}")
