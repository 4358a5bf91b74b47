"""A variable's type never changes a value, and a view stays where it was made."""

import math

import numpy as np
import pytest
from mixed_programs import bits, check_seed

import tilewright as tw
from tilewright.ir.interpreter import interpret

from oracle import define, reference

TIMES = [1_700_000_000_123_456_790, 1_700_000_000_123_456_789, 1_700_000_000_123_456_791]


def kernel(body):
    return define("def kernel(X, Y):\n    " + body.strip().replace("\n", "\n    "))


def agree(body, x, y=(0.0, 0.0, 0.0), *, compiled=False, **options):
    """The same numbers as CPython, bit for bit."""
    function, args = kernel(body), (np.array(x), np.array(y))
    after, expected = reference(function, *args)
    if compiled:
        result = tw.jit(function, **options)(*args)
    else:
        result = interpret(tw.program(function, *args, **options), *args)
    assert bits((*args, result)) == bits((*after, expected))
    return result


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed):
    check_seed(seed, compiles=seed < 2)


CASES = {
    "return min(X[0], 100) * 3, min(X[1], 100) * 3, max(X[0], -1), min(X[0], 1000)": np.uint8([200, 90]),
    "for i in range(2):\n v = X[i]\n if v >= 0: v = int(v)\n Y[i] = v * 1000": np.int32([3_000_000, -3_000_000]),
    "for i in range(2): Y[i] = (X[i] if i else np.int64(X[i])) * 1000": np.int32([3_000_000] * 2),
    "for i in range(2): Y[i] = (X[i] if i else np.float32(0.1)) + 1": np.int32([2**24 + 1] * 2),
    "for i in range(2): Y[i] = (X[i] or 0.1) * 3": np.float32([0, 0.1]),
    "for i in range(2): Y[i] = -max(X[i], 0)": np.float32([-1, 0]),
    "for i in range(2): Y[i] = (X[i] or i > 0) + True": np.array([False, True]),
    "for i in range(2): Y[i] = (X[i] > 0 and i >= 0) + True": np.array([0, 1]),
    "def f(v):\n if v > 9: return 300\n return v\nreturn f(X[0]) * 2, f(X[1]) * 100": np.uint8([10, 3]),
    "t = [250] * 12\nt[1] = X[0]\nu = t[:]\nreturn u[0] * 2, u[1] * 2, max(u), min(t)": np.uint8([200]),
    "return (0.1, X[0], 2**53 + 1)[int(Y[0])], (0.1, X[0], 2**53 + 1)[int(Y[0]) + 2]": np.float32([1]),
    "n = int(X[0])\nreturn n > float(n), n == 2.0**53, max(float(n), n), min(n, math.inf)": [2**53 + 1],
    "k = 1 if Y[0] == 0 else np.int64(1)\nZ = X * k\nreturn Z * 2, Z[0] * 2": np.uint8([200]),
    "t = [250] * 12\nt[1] = X[0]\nreturn max(t) * 2, min(t) * 2, sum(t, 0.5)": np.uint8([200]),
    "return max(x if x > 1 else 0.1 for x in X), min(x or 0.1 for x in X)": np.float32([0, 0.5]),
    "Y[:] = [x or 0.1 for x in X]": np.float32([0, 0.1, 2]),
    "return sum(X), sum(X, 0.5), sum(X, np.int64(0))": np.int32([2**31 - 1, 2]),
}


@pytest.mark.parametrize("body", CASES)
def test_each_path_gives_pythons_value(body):
    agree(body, CASES[body])


@pytest.mark.parametrize("start", ["np.inf", "1e30", "2**63 - 1"])
@pytest.mark.parametrize("step", ["best = min(best, x)", "if x < best: best = x", "if x <= best: best, k = x, k + 1"])
def test_a_search_keeps_the_type_of_what_it_finds(start, step):
    body = f"best, k = {start}, 0\nfor x in X:\n if x > 5:\n  {step}\nreturn best, k"
    for x in np.array(TIMES), np.uint64(TIMES), np.float32([9, 7]), np.float32([1]), np.array([1]):
        assert type(agree(body, x)[0]) is x.dtype.type or len(x) == 1


def test_a_total_of_capped_terms_has_pythons_type_until_another_comes():
    body = "t = 0\nfor x in X: t += min(x, 1000)\nreturn t * 10**6"
    for x in np.int32([2000] * 9), np.int32([2000] * 8 + [5]):
        agree(body, x)


def test_a_constant_case_is_not_cut_to_64_bits():
    with pytest.raises(OverflowError):
        agree("return int(X[0] or 1e30)", [0.0])
    with pytest.raises(tw.Error, match="does not fit 64 bits"):
        agree("return 5 if X[0] else 10**30", [0.0])


def test_integer_arguments_get_narrow_types_only_while_they_fit():
    function = define("def kernel(X, low, high):\n    return min(max(X[0], low), high) * 2")
    compiled, x = tw.jit(function), np.uint8([200])
    assert "max(X[0], np.uint8(low))" in str(tw.program(function, x, 0, 150))
    for limits in (0, 150), (0, 255), (300, 1000), (-5, -1), (0, 150):
        assert compiled(x, *limits) == reference(function, x, *limits)[1]


def test_a_result_has_the_type_of_its_path():
    search = tw.jit(kernel("best = np.inf\nfor x in X:\n if 0 < x < best: best = x\nreturn 1, best, 2"), dynamic=True)
    for _ in range(2):
        assert repr(search(np.array(TIMES), 0)) == repr((1, np.int64(min(TIMES)), 2))
        assert repr(search(-np.array(TIMES), 0)) == "(1, inf, 2)"
    agree("return X[0] if X[0] > 1 else float(X[1]) / 3", np.float32([0, 1]), compiled=True)
    program = tw.program(search.__wrapped__, np.array(TIMES), 0)
    assert interpret(tw.parse(str(program)), -np.array(TIMES), 0) == (1, math.inf, 2)


@pytest.mark.parametrize(
    "body, dtype",
    [
        ("t = 0\nfor x in X: t += x\nreturn t", np.int32),
        ("t = 0.0\nfor x in X: t += x\nreturn math.sqrt(t / len(X) + 1e-5)", np.float32),
        ("t, n = 0.0, 0\nfor x in X:\n if x > 0: t, n = t + x, n + 1\nreturn t / n", np.float32),
        ("t = 0\nfor x in X: t += min(x, 1.5)\nreturn t / 3", np.float32),
        ("best = -np.inf\nfor x in X: best = max(best, x)\nreturn best", np.float32),
        ("best = -1\nfor x in X:\n if x > best: best = x\nreturn best", np.uint8),
        ("for i in range(len(X)): Y[i] = min(max(X[i], 0), 255) * 2", np.float32),
    ],
)
def test_ordinary_programs_need_no_flags(body, dtype):
    array = tw.Tensor(99, dtype)
    assert "_is_" not in str(tw.program(kernel(body), array, array, dynamic=True))


@pytest.mark.parametrize("start, dtype", [("np.inf", np.int64), ("1e30", np.float32), ("256", np.uint8)])
def test_a_search_with_flags_is_still_vectorized(start, dtype):
    function = kernel(f"best = {start}\nfor x in X:\n if x < best: best = x\nreturn best")
    compiled, x = tw.jit(function, dynamic=True), np.arange(200, 9, -1).astype(dtype)
    assert any("is vectorized" in note for note in compiled.compile(x, 0).report.notes)
    assert (compiled(x, 0), compiled(x[:0], 0)) == (10, function(x[:0], 0))


NEW_ARRAYS = [
    "Z = np.array([max(x, 0) for x in X])\nreturn Z * Z, (Z * Z).max(), Z[0] * Z[0], len(Z), Z.shape[0]",
    "return np.asarray([x if x > 0 else 0.0 for x in X]) / 3, np.array([x if x > 0 else np.nan for x in X]) / 3",
    "t = [max(x, 0) for x in X]\nreturn X * t, np.multiply(t, t), np.where(X > 9, t, X) * X",
    "return np.array([max(X[0], 0), max(X[1], 0)]) * X[0], np.array([[max(X[1], 0)], [X[0]]]) * X[0]",
    "return np.full(2, max(X[1], 0)) * X[0], np.asarray(max(X[1], 0)) * X[0]",
    "return np.array([[max(x, 0) for x in X] for _ in range(2)]).min(0) * X[0]",
    "return np.array([(max(x, 0), x) for x in X]) * X[0], np.argmax([max(x, 0) for x in X])",
    "for i, z in enumerate(np.array([max(x, 0) for x in X])): Y[i] = z * z",
    "Z = np.array([max(x, 0) for x in X], dtype=X.dtype)\nZ[0] += 1\nreturn Z * Z",
]


@pytest.mark.parametrize("body", NEW_ARRAYS)
@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_a_new_array_has_the_type_that_its_items_promote_to(body, dtype):
    for x in [50_001, -3, 70_001], [50_001, 7, 70_001]:
        agree(body, np.array(x, dtype))


def test_a_returned_array_has_the_type_of_its_path():
    body = "t = [0.0] * 3\nfor i, x in enumerate(X): t[i] += x\nZ = np.array(t)\nreturn Z, Z / Z.sum(), Z.mean()"
    function = kernel(body)
    compiled = tw.jit(function, dynamic=True)
    for x in [np.float32([1, 2, 3]), np.float32([1, 2])] * 2:
        assert repr(compiled(x, 0)) == repr(function(x, 0))
        assert repr(interpret(tw.parse(str(tw.program(function, x, 0))), x, 0)) == repr(function(x, 0))


def test_a_sum_of_an_array_of_either_integer_type():
    body = "Z = np.array([max(x, 0) for x in X])\nreturn (Z * Z).sum()"
    agree(body, np.int32([50_000, -3, 70_000]), compiled=True)
    agree(body, np.int32([50_000, 3, 70_000]))


def test_one_certain_float_decides_the_type_of_an_array():
    agree("return np.array([X[i] - X[i - 1] if i else np.nan for i in range(len(X))])", TIMES, dynamic=True)
    agree("return np.array([X[i] if i < 2 else 0.5 for i in range(3)]), np.array([0.5, X[0] or 0.1])", TIMES)
    with pytest.raises(tw.Error, match=r"as in np\.float64\(\.\.\.\)\.$"):
        agree("return np.array([x if x > 0 else np.nan for x in X])", TIMES)
    agree("return np.array([np.float64(x if x > 0 else np.nan) for x in X])", TIMES)


@pytest.mark.parametrize(
    "body",
    [
        "Z = np.array([min(x, 100) for x in X])\nZ[0] = 300",
        "Z = np.full(3, X[0] or 100)\nZ += 200",
        "Z = np.array([max(y, 0) for y in Y])\nZ[0] = 0.5",
        "Y[:] = np.stack([min(X[0], 100), X[1], X[2]]) * 3",
        "Y[:] = np.concatenate([X[:1], [min(x, 100) for x in X[1:]]]) * 3",
        "return np.zeros(3, np.array([X[0] or 1]).dtype)",
        "return (X * (1 if X[0] else np.int64(2))).sum()",
    ],
)
def test_an_array_must_have_one_type(body):
    with pytest.raises(tw.Error, match=r"(?s)depending on the path taken.*as in np\."):
        tw.program(kernel(body), np.uint8([1, 2, 3]), np.zeros(3))


@pytest.mark.parametrize(
    "body",
    [
        "t = 0\nfor x in X: t += x",
        "t = 0\nfor x in X: t = x + t",
        "t = 0\nfor x in X: t -= x",
        "t, n = 0, 0\nfor x in X: t, n = t + x, n + 1",
        "t = 0\nfor x in X: t = t + x if x > 3 else t",
        "t = i = 0\nwhile i < 2: t += X[i] & 1; i += 1",
        "t = 0\nt += X[0]\nt += X[1]",
        "t = 0\nfor row in X.reshape(3, 3): t = t + row",
        "t = [0] * 3\nfor i, x in enumerate(X): t[i % 3] += x",
        "t = 0\nfor x in X: t += min(x, 100)",
        "t = 0\nfor x in X:\n if x > 3: t += x\n else: t += 1",
        "t = 0\nfor x in X: t += x\nt = t & 0x1FFFF",
        "t = 0\nfor x in X: t += x\nt = t // 9 & 127",
        "t = 0\nfor x in X: t += x\nt //= 9\nt &= 127",
        "t = 0\nfor x in X: t += x\nX[0] = t",
        "t = 0\nfor x in X: t += x\nt %= 127",
        "t = 0\nfor i in range(9): t += (X[i] & 1) << 2 * i",
        "t = sum(X) % 127",
        "t = sum(X)",
        "t = sum(X.reshape(3, 3), 1)",
        "t = sum(x for x in X)",
        "t = sum([x for x in X])",
        "t = sum([X[0], X[1]])",
        "t = sum((X[0], X[1]), 0)",
    ],
)
@pytest.mark.parametrize("dtype", ["uint8", "int16"])
def test_a_narrow_total_that_can_wrap_is_refused(body, dtype):
    with pytest.raises(tw.Error, match=rf"(?s)could wrap around.*int\(x\).*np\.{dtype}\(0\)"):
        tw.program(kernel(body + "\nY[:] = t"), tw.Tensor(9, dtype), tw.Tensor(3))


def test_a_narrow_total_works_if_it_says_what_it_means_or_cannot_wrap():
    body = """
wide, wrapped, odd, masked, real = 0, np.uint8(0), 0, 0, 0.0
for x in X:
    wide += int(x)
    wrapped += x
    odd += x & 1
    masked = (masked + x) & 0xFF
    real += x
top = 0
for x in X: top = max(top, x)
for x in X: top -= x
return top, wide, wrapped, odd, masked, real, sum(X, np.uint8(0)), sum(X >> 6), sum(X > 3), sum(int(x) for x in X)
"""
    agree(body, np.uint8([200, 101, 255]))


HARMLESS_TOTALS = [
    "t, v = 0, X[0]\nwhile v: t += v & 1; v >>= 1\nreturn t",
    "t, v = 0, X[0]\nwhile v > 0: t += v % 10; v = v // 10\nreturn t",
    "t = 0\nfor i in range(7): t += (X[i] & 1) << i\nreturn t",
    "t = 0\nfor x in X: t += (x - t) >> 3\nreturn t",
    "t = 0\nfor x in X:\n gap = x - t\n t = t + gap // 8\nreturn t",
    "t, mask = 0, 0xFF\nfor x in X: t += x\nreturn t & mask, int(t) % 256, -t & 15",
    "t = 0\nfor x in X:\n t += x\n t &= 0xFF\nreturn t",
    "t = 0\nfor i, x in enumerate(X):\n t += x\n X[i] = t",
    "return sum(X) & 0xFF, sum(x for x in X) % 16, sum((X[0], X[1])) & 1",
]


@pytest.mark.parametrize("body", HARMLESS_TOTALS)
def test_a_narrow_total_works_if_wrapping_can_have_no_effect(body):
    for dtype in np.uint8, np.int16:
        agree(body, np.array([201, 101, 255, 3, 77, 254, 9], dtype))


def test_a_product_that_is_narrow_on_some_paths_only_is_not_refused():
    agree("for i in range(3): Y[i] = min(X[i], 2.5) * 100 + (X[i] or 2.5)", np.uint8([0, 2, 200]))


def test_searching_and_counting_convert_as_numpy_does():
    body = f"return np.searchsorted(X, {min(TIMES) + 1}), np.searchsorted(X.astype(np.int64), X, 'right')"
    agree(body, np.uint64(sorted(TIMES)))
    agree("return np.bincount(X > 1, minlength=2), np.searchsorted(X, max(X[1], 2))", np.int32([1, 2, 3]))


def test_angles():
    agree("return math.radians(X[0]), math.degrees(X[1]), math.radians(45)", np.float32([33.3, 0.7]))


VIEWS = [
    "k = int(Y[0]) > 0\nfor _ in range(3):\n old = X[int(k)]\n k = not k\n X[int(k)] += old",
    "old = X[int(X[0, 0] > 0)]\nX[0, 0] = 0\nreturn old[1]",
    "X[int(X[0, 0] == 0)] = 0\nX[int(X[0, 0] != 0)] = 5",
    "for x in X[int(X[1, 0] > 0)]:\n X[1, 0] = 0\n Y[0] += x",
    "part = X[int(X[0, 0]) :, :: int(X[0, 1])]\nX[0] = 0\nreturn part.sum()",
    "def clear():\n X[0, 0] = 0\n return 1\nreturn X[X[0, 0] :, clear()].sum()",
    "def clear():\n X[0] = 0\n return X[1]\nreturn (X[0] + 1).dot(clear())",
    "total = (X + 1).sum\nX[:] = 0\nreturn total()",
    "pair = X[0, 0], X[0] * 2, X[0] > 1, X[X[0, :1]]\nX[:] = 0\nreturn pair",
    "for i in range(X[0, 2]):\n X[0, 2] = 0\n Y[i] = 1",
]


@pytest.mark.parametrize("body", VIEWS)
def test_a_value_is_fixed_when_it_is_made(body):
    agree(body, [[1, 2, 3], [4, 5, 6]])


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint64, np.float32])
def test_clip_ignores_limits_beyond_the_type(dtype):
    body = """
low, high = int(Y[0]), int(Y[1])
ways = np.clip(X, -70000, 70000), X.clip(None, 2**70), np.clip(X, low, high), X.clip(min=low), np.clip(X, None, None)
return *ways, np.clip(X[2], -1, 256), np.clip(X, 0.5, high), np.clip(X, 9, 3), np.clip(low, 0, 5)
"""
    for limits in [-70000, 70000], [1, 100]:
        function, x = kernel(body), np.array([0, 7, 200], dtype)
        assert [each.dtype for each in agree(body, x, limits)] == [each.dtype for each in function(x, limits)]


def test_rounding_to_digits():
    body = """
for i, x in enumerate(X):
    Y[0, i], Y[1, i], Y[2, i] = round(float(x), 2), round(float(x), -2), round(float(x), ndigits=i % 45 - 22)
    Y[3, i], Y[4, i], Y[5, i] = round(x, 2), round(np.float32(x), -1), np.round(x, i % 5 - 2)
    if abs(x) < 1e9:
        Y[6, i], Y[7, i], Y[8, i] = round(int(x), -1), round(np.int32(x), -1), round(int(x), i % 5 - 3)
"""
    generator = np.random.default_rng(0)
    special = [2.675, -0.001, 0.125, 0.375, 250, -350, 15, 25, -25, 1e300, 5e-324, math.inf, math.nan, 2.0**52 + 1]
    scattered = generator.standard_normal(900) * 10.0 ** generator.integers(-22, 25, 900)
    x = np.concatenate(
        [special, np.arange(-500, 500) / 100 + 0.005, np.nextafter(np.arange(50, 900, 100.0), 0), scattered]
    )
    agree(body, x, np.zeros((9, len(x))), compiled=True)


def test_a_quotient_of_long_integers_is_rounded_once():
    body = "for i in range(len(X)): Y[i] = int(X[i, 0]) / int(X[i, 1])"
    generator = np.random.default_rng(0)
    x = generator.integers(-(2**63), 2**63, (3000, 2)) >> generator.integers(0, 50, (3000, 2))
    x[:4] = [2**63 - 1, 1], [-(2**63), 3], [2**53 + 1, 2], [0, -(2**60)]
    agree(body, x, np.zeros(len(x)), compiled=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_squares_and_roots_have_numpys_bits(dtype):
    body = "return X**2, X**0.5, X**-1, np.power(X, 0.5), np.power(X, 2), X[0] ** 0.5, X[1] ** 0.5, X[2] ** 2"
    agree(body, np.array([-0.0, -np.inf, 0.1, 3, 1e-30, np.nan] * 4, dtype), compiled=True)
