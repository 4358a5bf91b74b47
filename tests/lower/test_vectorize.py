"""Vector loops against CPython, on each kind of target, and what the report says about loops that stay scalar."""

import random

import divergent
import numpy as np
import pytest

import tilewright as tw
from tilewright.ir.node import contains
from tilewright.lower.pipeline import lower
from tilewright.lower.vectorize.nodes import Gather, HorizontalReduction, Scatter, VectorLoad
from tilewright.targets.cpu import AVX512

from oracle import check, define, floats, integers, same

TARGETS = ["avx512", "avx2", "portable"]
STATEMENTS = [
    "Y[{r}, i] = X[i] + X[n - 1 - i]",
    "Y[{r}, n - 1 - i] = X[2 * i] - X[3 * i + 1]",
    "Y[{r}, 2 * i] = X[i // 2] + X[min(i + 3, n - 1)]",
    "Y[{r}, i] = X[i - 2] if i >= 2 and i < n - 1 else X[(i + 5) % n]",
    "Y[{r}, i] = X[P[i]] + X[Q[P[i]] // 2]",
    "Y[{r}, i] = X[W[i]] if W[i] < n else X[P[0] + i]",
    "if X[i] > 0: Y[{r}, i] = X[Q[i]]",
    "if 3 <= i < n - 4: Y[{r}, i] += X[i]",
    "Y[{r}, i] = X[i] if B[i] or X[i + 1] > 1 else X[P[1]]",
    "Y[{r}, 0] = max(Y[{r}, 0], X[P[i]])",
    "if i != 4: Y[{r}, 0] += X[Q[i]]",
    "for k in range(3): Y[{r}, i] = Y[{r}, i] * X[k] + X[i + k]",
    "if i < Q[0] + 2 and i != Q[1]: Y[{r}, i] = X[i]",
    "S[P[i]] = X[i]",
    "if B[i]: T[Q[i]] += X[i]",
    "if W[i] < n: U[W[i]] = i",
]


def vectorized(function, *args, **options):
    s = tw.Schedule(tw.program(function, *args))
    s.vectorize("i")
    return s.program, tw.build(s.program, **options)


@pytest.fixture(params=TARGETS)
def each_instruction_set(request, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_ISA", request.param)
    try:
        tw.host_target()
    except tw.Error as error:
        pytest.skip(str(error))


def random_loop(seed, extent=None):
    """Returns a function with one loop of several statements, and arguments whose sums are exact."""
    rng = random.Random(seed)
    n = extent or rng.choice([3, 4, 8, 21, 64, 67, 300])
    dtype = rng.choice([np.float32, np.float64, np.int16])
    lines = "\n".join(f"        {text.format(r=row)}" for row, text in enumerate(rng.sample(STATEMENTS, 4)))
    bounds = "n" if extent else rng.choice(["n", "1, n"])
    function = define(f"def f(X, P, Q, W, B, S, T, U, Y):\n    n = len(P)\n    for i in range({bounds}):\n{lines}")
    values = np.random.default_rng(seed).integers
    indices = values(-n, n, n), values(0, n, n, np.int32), values(0, 2 * n, n), values(0, 2, n) > 0
    outputs = *np.zeros((3, n), dtype), np.zeros((4, 2 * n), dtype)
    return function, (values(-4, 5, 3 * n + 3).astype(dtype), *indices, *(array.copy() for array in outputs))


@pytest.mark.usefixtures("each_instruction_set")
@pytest.mark.parametrize("seed", range(8))
def test_random_loops(seed):
    function, args = random_loop(seed)
    _, kernel = vectorized(function, *args)
    assert not [note for note in kernel.report.notes if "stays scalar" in note]
    check(kernel, function, *args, exact=True)


@pytest.mark.parametrize(
    "each_instruction_set, seed", [(TARGETS[n % 3], n) for n in range(5)], indirect=["each_instruction_set"]
)
def test_random_loops_whose_lanes_part_ways(each_instruction_set, seed):
    divergent.compare(seed)


@pytest.mark.parametrize("seed", range(4))
def test_random_loops_on_a_gpu(seed):
    function, args = random_loop(seed, extent=8)
    check(vectorized(function, *args, target="cuda", simulate=True)[1], function, *args, exact=True)


def row_sums(starts, columns, X, Y):
    for row in range(len(Y)):
        total = 0.0
        for i in range(starts[row], starts[row + 1]):
            total += X[columns[i]] * X[i]
        Y[row] = total


@pytest.mark.usefixtures("each_instruction_set")
def test_bounds_may_be_data():
    starts = np.array([-50, -3, 2, 2, 1, 9, 80, 200])
    args = starts, integers(np.int32, 200, low=-200, high=199), floats(200, dtype=np.float64), np.zeros(7)
    _, kernel = vectorized(row_sums, *args)
    check(kernel, row_sums, *args)
    with pytest.raises(IndexError):
        kernel(starts + 1, *args[1:])


def permuted_sum(X, P, Y, Z):
    total = 0.0
    for i in range(len(P)):
        Y[P[i]] = X[i]
        total += X[P[i]]
    Z[0] = total


def test_the_pass_gives_explicit_vectors():
    program, _ = vectorized(permuted_sum, floats(40), integers(np.int64, 40, low=0, high=39), floats(40), floats(1))
    lowered = lower(program, AVX512)
    assert all(contains(kind, lowered) for kind in (VectorLoad, Gather, Scatter, HorizontalReduction))


@pytest.mark.usefixtures("each_instruction_set")
def test_every_lane_is_checked():
    positions = np.zeros(43, np.int64)
    _, kernel = vectorized(permuted_sum, floats(43), positions, floats(43), floats(1))
    for lane in range(len(positions)):
        wrong = positions.copy()
        wrong[lane] = (43, -44, 1 << 60)[lane % 3]
        with pytest.raises(IndexError, match=r"[XY]"):
            kernel(floats(43), wrong, floats(43), floats(1))


@pytest.mark.parametrize(
    "body", ["Y[P[i]] = Y[i]", "Y[P[i]] += Y[0]", "Y[P[i]] = 1; Y[P[i] // 2] = 2", "for k in range(2): Y[P[i] + k] = i"]
)
def test_a_scatter_must_be_the_only_use_of_its_array(body):
    function = define(f"def f(P, Y):\n    for i in range(8):\n        {body}")
    with pytest.raises(tw.ScheduleError):
        vectorized(function, np.zeros(8, np.int64), floats(8))


def test_the_report_says_why_the_pass_leaves_a_loop_scalar():
    def spread(X):
        for i in range(len(X)):
            scratch = np.zeros(5000)
            scratch[int(X[i] > 0)] = 1
            X[i] = scratch[1]

    _, kernel = vectorized(spread, floats(20))
    assert any("stays scalar, since each iteration has a large array" in note for note in kernel.report.notes)
    check(kernel, spread, floats(20))


@pytest.mark.parametrize(
    "body, reason", [("Y[i] = Y[i - 1] * X[i]", "depend on an earlier one"), ("Y[3 * i] = X[3 * i]", "no faster")]
)
def test_the_report_says_why_the_rules_leave_a_loop_scalar(body, reason):
    function = define(f"def f(X, Y):\n    for i in range(1, 100):\n        {body}")
    notes = tw.jit(function).compile(floats(300), floats(300)).report.notes
    assert any("stays scalar" in note and reason in note for note in notes)


def test_stores_under_a_uniform_condition_are_aligned():
    kernel = same(define("def f(X): return np.pad(X, ((2, 2), (0, 0)))"), floats(20, 497), exact=True)
    assert "_aligned" in kernel.source


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_neighbours_along_a_long_row(dtype):
    def smooth(A, B):
        for i, j in np.ndindex(len(A), A.shape[1] - 12):
            B[i, j] = A[i, j] - A[i, j + 2] * A[i, j + 3] + A[i, j + 4] * A[i, j + 12]

    kernel = same(smooth, floats(3, 300, dtype=dtype), floats(3, 300, dtype=dtype), exact=True, dynamic=True)
    for width in 13, 20, 85, 147, 421:
        check(kernel, smooth, floats(2, width, dtype=dtype), floats(2, width, dtype=dtype), exact=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_short_rows_that_are_updated_in_place_take_no_masks(dynamic):
    def lean(A):
        for i, j in np.ndindex(len(A) - 1, A.shape[1] - 1):
            A[i + 1, j] += A[i, j + 1]

    compiled = tw.jit(lean, dynamic=dynamic)
    assert "tw_store_" not in compiled.compile(floats(5, 32)).source
    for width in range(1, 35, 1 if dynamic else 11):
        check(compiled, lean, floats(5, width), exact=True)
