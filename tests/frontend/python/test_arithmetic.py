"""Every operator on every pair of types does what NumPy does, in scalar code and in vectors."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tilewright.ir.dtypes import DTYPES, is_float
from tilewright.ir.interpreter import interpret

from oracle import check, define, floats, integers, reference, same

TYPES = [*DTYPES.values(), np.dtype(ml_dtypes.bfloat16)]
BINARY = [
    f"x {symbol} y"
    for symbol in ["+", "-", "*", "/", "//", "%", "&", "|", "^", "<<", ">>", "<", "<=", "==", "!=", ">=", ">"]
]
BINARY += [f"np.{name}(x, y)" for name in ("maximum", "minimum", "fmax", "fmin", "logical_and", "copysign")]
UNARY = ["-x", "~x", "abs(x)", "not x", "+x", "x ** 2", "np.sign(x)", "np.isnan(x)", "np.floor(x)", "np.rint(x)"]
UNARY += ["x + 3", "2.5 * x", "x // 3", "x % 5", "x > 300", "x == -1", "7 / x", "x + True", "np.sqrt(x)", "float(x)"]
UNARY += ["np.float16(x)", "np.float32(x)", "np.bool_(x)", "x if x > 1 else x * x", "np.clip(x, 1, 5)", "np.trunc(x)"]


def samples(dtype):
    """Thirteen values, with the awkward ones among them."""
    if is_float(dtype):
        values = [0.0, -0.0, 1, -1, 2.5, -7.25, 0.1, 3, 1e-7, 60000, math.inf, -math.inf, math.nan]
    elif dtype.kind == "b":
        values = [True, False] * 6 + [True]
    else:
        info = np.iinfo(dtype)
        values = [0, 1, 2, 3, 7, 9, 64, 100, info.max, info.max - 1, info.min, max(-1, info.min), max(-7, info.min)]
    return np.array(values, dtype)


def check_expressions(expressions, first, second):
    x, y = (array.ravel().copy() for array in np.meshgrid(samples(first), samples(second)))
    typed = {}
    for text in expressions:
        try:
            _, values = reference(define(f"def f(X, Y):\n    return [{text} for x, y in zip(X, Y)]"), x, y)
        except (TypeError, OverflowError, ValueError):
            continue
        typed[text] = np.zeros(len(x), np.array(values).dtype)
    names = [f"R{n}" for n in range(len(typed))]
    loops = [
        f"    for i in range(len(X)):\n        x, y = X[i], Y[i]\n        {r}[i] = {text}"
        for r, text in zip(names, typed, strict=True)
    ]
    function = define(f"def f(X, Y, {', '.join(names)}):\n" + "\n".join(loops))
    args = x, y, *typed.values()
    expected, _ = reference(function, *args)
    program = tw.program(function, *args, strict=True)
    for run in tw.jit(function, strict=True), tw.build(program), lambda *arrays: interpret(program, *arrays):
        results = [np.zeros_like(array) for array in typed.values()]
        run(x, y, *results)
        for text, got, wanted in zip(typed, results, expected[2:], strict=True):
            wide = np.float64 if is_float(got.dtype) else got.dtype
            np.testing.assert_array_equal(got.astype(wide), wanted.astype(wide), err_msg=text)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_operators_on_one_type(dtype):
    check_expressions([*BINARY, *UNARY, "max(x, y)", "min(x, y)"], dtype, dtype)


MIXED = "int8-uint8 int64-uint64 uint64-int8 int32-float32 uint8-float16 float32-float64 bool-int16 int64-float16"


@pytest.mark.parametrize("pair", MIXED.split())
def test_operators_on_two_types(pair):
    check_expressions(BINARY, *map(np.dtype, pair.split("-")))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_math_functions(dtype):
    names = [
        "exp",
        "expm1",
        "log",
        "log2",
        "log1p",
        "sqrt",
        "cbrt",
        "sin",
        "cos",
        "tan",
        "atan",
        "tanh",
        "erf",
        "erfc",
        "fabs",
    ]
    calls = [
        *(f"math.{name}(x)" for name in names),
        "math.atan2(x, 2)",
        "math.hypot(x, x)",
        "math.log(x, 3)",
        "x ** 1.5",
    ]
    calls += ["np.exp(x)", "np.tanh(x)", "np.arcsinh(x)", "math.floor(x)", "math.ceil(x)", "round(x)", "int(x)"]
    lines = "".join(f"        Y[{n}, i] = {call}\n" for n, call in enumerate(calls))
    function = define(f"def f(X, Y):\n    for i, x in enumerate(X):\n{lines}")
    same(function, np.linspace(0.1, 1.5, 37, dtype=dtype), floats(len(calls), 37, dtype=dtype))


def test_every_half_precision_value_converts_both_ways():
    def convert(X, Y):
        for i in range(len(X)):
            Y[i] = X[i]

    for dtype in np.float16, ml_dtypes.bfloat16:
        halves = np.arange(1 << 16, dtype=np.uint16).view(dtype)
        same(convert, halves, np.zeros(1 << 16, np.float32), exact=True)
        with np.errstate(all="ignore"):
            values = np.unique(halves.astype(np.float64))
            ties = (values[1:] + values[:-1]) / 2
            near = np.concatenate([ties, ties * (1 + 1e-12), ties * (1 - 1e-12), [65520, 1e300]])
            for source in np.float32, np.float64:
                same(convert, near.astype(source), np.zeros(len(near), dtype), exact=True)


@pytest.mark.parametrize(
    "source, target", list(itertools.product(["int64", "uint8", "float32", "float64"], ["int8", "uint8", "int64"]))
)
def test_a_store_raises_where_numpy_does(source, target):
    def store(X, Y):
        Y[0] = X[0]

    compiled = tw.jit(store)
    for value in samples(np.dtype(source)):
        args = np.array([value]), np.zeros(1, target)
        try:
            reference(store, *args)
        except (OverflowError, ValueError) as error:
            with pytest.raises(type(error)):
                compiled(*args)
        else:
            if target != "uint8" or np.isfinite(value):
                check(compiled, store, *args)


@pytest.mark.parametrize(
    "text", ["a + b", "a - b", "a * b", "a // b", "a % b", "a << b", "a >> b", "a ** b", "-a", "abs(a)"]
)
def test_python_integers_are_exact_or_raise(text):
    function = define(f"def f(a, b):\n    return {text}")
    compiled = tw.jit(function)
    for a, b in itertools.product([0, 1, -1, 7, -7, 2**31, 2**62, 2**63 - 1, -(2**63)], [1, 2, 3, 40, 63, 64]):
        if -(2**63) <= (expected := function(a, b)) < 2**63:
            assert compiled(a, b) == expected
        else:
            with pytest.raises(OverflowError):
                compiled(a, b)


def test_a_python_integer_must_fit_the_type_that_it_meets():
    def add(X):
        for i in range(len(X)):
            X[i] += i

    same(add, integers(np.int8, 128))
    with pytest.raises(OverflowError, match="int8"):
        tw.jit(add)(integers(np.int8, 129))


def test_division_by_zero_gives_numpy_values():
    def divide(a, b):
        return a / b, a // b, a % b, math.sqrt(a - 9), 1 / 0

    assert repr(tw.jit(divide)(1.0, 0.0)) == "(inf, inf, nan, nan, inf)"
    assert tw.jit(divide)(np.int64(9), 0) == (math.inf, 0, 0, 0, math.inf)


@pytest.mark.parametrize("text", ["a // b", "a % b", "divmod(a, b)[0]", "a // 0 if a else 0"])
def test_a_python_integer_divided_by_zero_raises(text):
    compiled = tw.jit(define(f"def f(a, b):\n    return {text}"))
    assert compiled(0, -2) == 0
    with pytest.raises(ZeroDivisionError, match="divided by zero"):
        compiled(9, 0)


@pytest.mark.parametrize(
    "body", ["Y[0] += X[i] * X[i]", "p = X[i] * X[i]; Y[0] = Y[0] + p", "t += X[i] * X[i]; Y[0] = t"]
)
def test_a_narrow_product_is_not_accumulated_into_a_wider_type(body):
    function = define(f"def f(X, Y):\n    t = np.int16(0)\n    for i in range(len(X)):\n        {body}")
    with pytest.raises(tw.Error, match=r"np\.int32\(a\) \* np\.int32\(b\)"):
        tw.jit(function)(integers(np.int16, 5), integers(np.int32, 1))
    same(function, integers(np.int16, 5), integers(np.int16, 1))
