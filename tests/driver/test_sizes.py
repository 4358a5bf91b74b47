"""Whichever calls came before it, a call does what it does in CPython, or what it does as a first call.

`python tests/driver/test_sizes.py FIRST_SEED COUNT`, with tests/ on PYTHONPATH, draws as many as wanted.
"""

import collections
import copy
import random
import sys

import numpy as np
import pytest

import tilewright as tw
from tilewright.driver import sizes
from tilewright.runtime import cache

from oracle import assert_same, define, reference

BOUNDS = ["", "", "", "1", "2", "-1", "-2", "5", "k", "-k", "k + 1", "n // 2", "n - 1", "m"]
COUNTS = ["k", "n", "m", "abs(k)", "n - 2", "n // 2", "min(n, m)", "k % 3", "n - k", "1"]
TESTS = ["n > 3", "k", "k < 0", "n == m", "n % 2", "not m", "n > k and m", "flag", "flag and n", "x.sum() > 0"]
NUMBERS = [
    "2",
    "0.5",
    "n",
    "k",
    "1 / (n + 1)",
    "n / m",
    "max(n, 1.5)",
    "2 ** abs(k)",
    "n ** 3 * m ** 9 / 7",
    "np.int32(k)",
]
VECTORS = """
{v}[{b}:{b}] | {v}[{b}:{b}] | {v}[:1] | {v}[-1:] | {v}[::2] | {v}[::-1] | {v}[::k] | {v} + {v} | {v} * {v}
{v} - {v}[:1] | {v} * {s} | A[{c}] | A[:, {c}] | A[{b}:{b}].sum(0) | A.sum(1) | A.ravel() | (A * {v}).sum(1)
(A - A[:1]).sum(0) | A @ {v} | np.ones({c}) | np.arange({c}) | np.concatenate(({v}, {v})) | np.diff({v})
np.cumsum({v}) | np.roll({v}, k) | np.sort({v}) | {v}.reshape(-1, 2).sum(1) | {v}.reshape(k, -1).sum(0)
np.pad({v}, {c}) | np.pad({v}, 2, mode="{mode}") | np.tile({v}, {c}) | np.repeat({v}, {c})
np.where({v} > 0, {v}, {v}) | A[:k].squeeze() | np.diagonal(A) | A.max(1) | A.mean(0) | np.triu(A, k).sum(0)
np.broadcast_to({v}, ({c},)) | np.linspace(0, 1, {c}) | np.convolve({v}, {v}) | np.outer({v}, {v}).sum(0)
np.eye({c}).sum(1) | np.einsum("ij,j->i", A, {v}) | np.lib.stride_tricks.sliding_window_view({v}, {c}).sum(1)
{v}[np.arange({c})] | A[:, :1].ravel()
"""
STATEMENTS = [
    "v = {v}",
    "if {t}:\n    s = s + {v}.sum()",
    "if {t}:\n    s = {s}",
    "if {t}:\n    y[{b}:{b}] = {v}",
    "if {t}:\n    v = v * 2",
    "s = {s} if {t} else {s}",
    "s = {v}.max()",
    "s = s + x[{c}]",
    "y[{b}:{b}] += {v}",
    "for i in range({c}):\n    s = s + x[i]",
    "for i in range({c}, {c}):\n    y[i] = x[i - k]",
    "for i in range({c}):\n    s = s + (x[i : i + 1] * y).sum()",
    "for i in range(0, n, 2):\n    s = s + x[i : i + 2].sum()",
    "for each in {v}:\n    s = s + each",
    "for i in range({c}):\n    if x[i] > 1:\n        break\n    s = s + 1",
    "assert {t}",
]


class Drawn(dict):
    """Gives `format_map` a new random piece for each field."""

    def __init__(self, rng, depth):
        self.rng, self.depth = rng, depth

    def __missing__(self, field):
        if field != "v":
            modes = ["edge", "wrap", "reflect", "symmetric"]
            return self.rng.choice({"b": BOUNDS, "c": COUNTS, "t": TESTS, "s": NUMBERS, "mode": modes}[field])
        if not self.depth or self.rng.random() < 0.3:
            return self.rng.choice("xxyv")
        form = self.rng.choice(VECTORS.strip().replace("\n", " | ").split(" | "))
        return f"({form.format_map(Drawn(self.rng, self.depth - 1))})"


def random_source(rng):
    middle = (rng.choice(STATEMENTS).format_map(Drawn(rng, rng.randint(1, 2))) for _ in range(rng.randint(1, 2)))
    body = "\n".join(["n, m, v, s = len(x), len(y), x, 0", *middle, "return v * 1, s"])
    return "def kernel(x, y, A, k, flag):\n    " + body.replace("\n", "\n    ")


def random_calls(rng, count):
    """Sizes often agree, and are often 0 or 1."""
    data, integer = np.random.default_rng(rng.randrange(99)), rng.choice([int, int, np.int64, np.int32])
    dtype, step = rng.choice([np.float64, np.float32, np.int32]), rng.choice([1, 1, 2])
    for _ in range(count):
        n = rng.choice([0, 1, 2, 3, rng.randint(4, 12), rng.randint(4, 12), rng.randint(4, 150)])
        m, rows, columns = (rng.choice([n, n, n, n, 1, rng.randint(0, 6)]) for _ in range(3))
        x, y, A = (data.integers(-3, 4, shape).astype(dtype) for shape in (n * step, m, (rows, columns)))
        yield x[::step], y, A, integer(rng.choice([-3, -1, 0, 1, 1, 2, 2, 3, 4, n])), rng.random() < 0.5


def outcome(function, args):
    """The arguments afterwards and the result, or the exception."""
    x, *others = copy.deepcopy(args)
    after = x if args[0].flags.c_contiguous else np.repeat(x, 2)[::2], *others
    try:
        with np.errstate(all="ignore"):
            return after, function(*after)
    except tw.Error as error:
        return error


def is_same(got, expected):
    if isinstance(got, Exception) or isinstance(expected, Exception):
        return type(got) is type(expected)
    try:
        assert_same(got, expected)
    except AssertionError:
        return False
    return [type(each) for each in got[1]] == [type(each) for each in expected[1]]


def check_calls(function, calls, dynamic, **frozen):
    compiled = tw.jit(function, dynamic=dynamic).freeze(**frozen)
    for args in calls:
        got = outcome(compiled, args)
        try:
            expected = reference(lambda *own: function(*own, **frozen), *args)
        except (ArithmeticError, AssertionError, IndexError, TypeError, ValueError):
            expected = None
        if expected is None or not is_same(got, expected):
            first = outcome(tw.jit(function).freeze(**frozen), args)
            assert is_same(got, first), f"for {[np.shape(a) or a for a in args]}: {got!r} instead of {first!r}"


def check_seed(seed, count):
    rng = random.Random(seed)
    source = random_source(rng)
    print(f"seed {seed}\n{source}")
    check_calls(define(source), random_calls(rng, count), dynamic=seed % 3 == 0)


@pytest.fixture
def opened_early(monkeypatch):
    monkeypatch.setattr(sizes, "MAX_STATIC_VALUES", 1)


@pytest.mark.parametrize("seed", range(3))
def test_a_random_sequence_of_calls(seed, opened_early):
    check_seed(seed, 8)


def paths(x, k, flag, weights):
    total = 0
    for i in range(len(x) - 2):
        total += x[i]
    if flag:
        x[:k] = x[k:] * weights[: len(x[k:])]
    return x - x[:1], total, 1 if k > 0 else 0.5, len(x) ** 12 / 3


@pytest.mark.parametrize("dynamic", [False, True])
def test_each_path_through_the_sizes_keeps_its_meaning(dynamic, opened_early):
    calls = (4, 2, True), (6, 3, True), (2, 1, True), (7, -1, True), (9, -1, True), (0, 0, False), (50, 25, False)
    weights = np.arange(1.0, 31)
    check_calls(paths, [(np.arange(n, dtype=np.float32), k, flag) for n, k, flag in calls], dynamic, weights=weights)


@pytest.mark.parametrize("integer", [int, np.int64])
def test_sizes_and_negative_integers_that_take_one_path_share_a_kernel(integer, opened_early):
    compiled = tw.jit(lambda x, k: x[k:] - x[:1])
    for n in range(5, 15):
        x = np.arange(float(n))
        assert (compiled(x, integer(3 - n)) == x[3:]).all()
    assert len(cache.entry_sizes()) == 2
    with pytest.raises(tw.Error, match="compiled for sizes with"):
        compiled.compile(x, integer(-4))(x, integer(-99))


def test_strides_that_keep_changing_share_a_kernel(opened_early):
    compiled = tw.jit(lambda x: x * 2 + x[::-1])
    for n in range(2, 9):
        x = np.arange(30.0 * n).reshape(5, 6, n)[:, ::2, 1]
        assert_same(compiled(x), x * 2 + x[::-1])
    assert len(cache.entry_sizes()) == 2


Line = collections.namedtuple("Line", "slope offset")


def along(x, line, more=(1, (2.0, "no"))):
    slope, offset = line
    return line.slope * x + offset * more[1][0] + max(slope, more[0]) + sum(line) + (line == (1.0, 1.0))


def test_floats_in_tuples_that_keep_changing_share_a_kernel(opened_early):
    compiled = tw.jit(along)
    x = np.arange(5, dtype=np.float32)
    calls = [(x, Line(n / 4, 1.0), (1, (n + 0.5, "no"))) for n in range(9)]
    for args in calls:
        assert_same(compiled(*args), along(*args))
    assert len(cache.entry_sizes()) == 2
    for args in (x, Line(2, 1.0)), (x, Line(np.float64(3), 1.0)), (x, Line(0.5, 3.0)), (x, Line(np.nan, 1.0)):
        assert_same(compiled(*args), along(*args))


def cropped(x, box, scale=(1.0,)):
    (top, left), shift = box
    return x[top:, left:] * scale[0] + shift * top


def test_integers_in_tuples_that_keep_changing_share_a_kernel(opened_early, monkeypatch):
    compiled = tw.jit(cropped)
    x = np.arange(900, dtype=np.float32).reshape(30, 30)
    for n in range(2, 12):
        args = x, ((n, n + 1), -n), (n / 2,)
        assert_same(compiled(*args), cropped(*args))
    assert len(cache.entry_sizes()) == 2
    for box in ((-3, 40), 5), ((2, 3), 0.5), ((2, 3), 1 << 70):
        assert_same(compiled(x, box, (0.5,)), cropped(x, box, (0.5,)))
    monkeypatch.setattr(type(compiled), "_call_slowly", None)
    assert_same(compiled(*args), cropped(*args))


def test_an_axis_in_a_tuple_stays_compiled_in(opened_early):
    def total(x, options):
        return x.sum(options[0]) * options[1]

    compiled = tw.jit(total)
    x = np.arange(12.0).reshape(3, 4)
    for n in range(10):
        assert_same(compiled(x, (n % 2, n / 3)), total(x, (n % 2, n / 3)))
    assert len(cache.entry_sizes()) == 3


def rotated(u, v, w, first, steps):
    total = 0
    for t in range(first, steps):
        w[1:-1] = u[2:] - v[:-2] + t
        total += w[1]
        u, v, w = v, w, u
    return u + 1, total


def test_step_counts_of_a_loop_that_swaps_arrays_share_kernels(opened_early):
    compiled = tw.jit(rotated)
    for steps in [*range(-2, 12), *range(20, 30), 0, 1, 2, 3, 4]:
        ours, theirs = ([np.arange(9, dtype=np.float32) * n for n in (1, 2, 3)] for _ in range(2))
        for got, wanted in zip(compiled(*ours, 1, steps), rotated(*theirs, 1, steps), strict=True):
            assert_same(got, wanted)
        assert_same(np.stack(ours), np.stack(theirs))
        if steps == 11:
            settled = len(cache.entry_sizes())
    assert len(cache.entry_sizes()) == settled


def test_a_dynamic_function_compiles_once_for_paths_that_agree():
    def smooth(x):
        y = np.zeros(len(x))
        for i in range(1, len(x) - 1):
            y[i] = x[i - 1] + x[i + 1] if len(x) % 2 else x[i]
        return y

    compiled = tw.jit(smooth, dynamic=True)
    for n in 9, 0, 1, 2, 8, 3:
        assert_same(compiled(np.arange(float(n))), smooth(np.arange(float(n))))
    assert len(cache.entry_sizes()) == 1


def test_an_unknown_extent_beside_a_zero_is_refused_for_open_sizes_too():
    compiled = tw.jit(lambda x, k: x.reshape(k, -1) * 1, dynamic=True)
    assert compiled(np.ones(6), 2).shape == (2, 3)
    with pytest.raises(ValueError, match="cannot take the shape"):
        compiled(np.ones(0), 0)


def test_a_negative_count_fails_only_in_a_branch_that_is_taken():
    compiled = tw.jit(lambda x, k, flag: np.repeat(x, k).sum() if flag else x[0])
    assert compiled(np.ones(3), -1, False) == 1
    with pytest.raises(ValueError, match="negative extent"):
        compiled(np.ones(3), -1, True)


if __name__ == "__main__":
    sizes.MAX_STATIC_VALUES, start = 1, int(sys.argv[1])
    for number in range(start, start + int(sys.argv[2])):
        check_seed(number, 20)
