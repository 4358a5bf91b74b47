"""Legality follows the dependences both ways, and a refusal shows why and what to try."""

import re

import numpy as np
import pytest

import tilewright as tw
from benchmarks import kernels

from oracle import check, define, floats


def scheduled(source, *shapes, **options):
    function, args = define(source), [floats(*shape) for shape in shapes]
    s = tw.Schedule(tw.program(function, *args, **options))
    return s, lambda: check(tw.build(s.program), function, *args)


def refusal(s, step, *args, **kwargs):
    before = s.program, s.trace
    with pytest.raises(tw.ScheduleError) as caught:
        getattr(s, step)(*args, **kwargs)
    assert (s.program, s.trace) == before
    return str(caught.value)


def follow_advice(s, message):
    eval(re.search(r"Try (s\.\w+\(.*?\))", message)[1], {"s": s})


SMOOTH = """
def smooth(A):
    for i in range(1, 8):
        for j in range(1, 7):
            A[i, j] = A[i - 1, j + 1] + A[i, j - 1]
"""


def test_an_interchange_that_breaks_a_dependence_teaches_the_skew():
    s, verify = scheduled(SMOOTH, (8, 8))
    message = refusal(s, "reorder", "j", "i")
    heading, line, conflict, _ = message.splitlines()
    assert re.fullmatch(r"cannot reorder loops i and j of smooth \(.*:5\)", heading)
    assert line == "    A[i, j] = A[i - 1, j + 1] + A[i, j - 1]"
    pattern = r"A\[(\d), (\d)\] is written at i=\1, j=\2 and read at i=(\d), j=(\d); the new order would read it first."
    row, column, i, j = map(int, re.fullmatch(pattern, conflict).groups())
    assert (i - 1, j + 1) == (row, column)
    follow_advice(s, message)
    s.reorder("j", "i")
    verify()


def test_a_merge_across_a_write_after_read_teaches_the_shift():
    source = (
        "def f(A, B):\n    for i in range(2, 9):\n        B[i] = A[i - 2]\n    for j in range(9):\n        A[j] = 0"
    )
    s, verify = scheduled(source, (9,), (9,))
    message = refusal(s, "merge", "i", "j")
    assert 's.shift("j", 2)' in message
    follow_advice(s, message)
    s.merge("i", "j")
    verify()


def test_a_parallel_reduction_teaches_rfactor():
    s, verify = scheduled("def f(X, Y):\n    for k in range(50):\n        Y[0] -= X[k]", (50,), (1,))
    outer, _ = s.split("k", 8)
    follow_advice(s, refusal(s, "parallel", outer))
    s.parallel(outer)
    verify()


def test_a_later_step_cannot_break_a_parallel_loop():
    s, _ = scheduled(
        "def f(A):\n    for i in range(1, 8):\n        for j in range(1, 8):\n            A[i, j] = A[i - 1, j - 1]",
        (8, 8),
    )
    s.parallel("j")
    assert "cannot parallelize loop j" in refusal(s, "reorder", "j", "i")


def test_strict_programs_keep_the_order_of_their_sums():
    source = "def f(X, Y):\n    for i in range(4):\n        for j in range(4):\n            Y[0] += X[i, j]"
    s, _ = scheduled(source, (4, 4), (1,), strict=True)
    for step, *args in ("reorder", "j", "i"), ("reverse", "j"), ("vectorize", "j"), ("rfactor", "i"):
        assert refusal(s, step, *args)
    s, verify = scheduled(source, (4, 4), (1,))
    s.reorder("j", "i")
    s.vectorize("i")
    verify()


def test_a_maximum_is_padded_with_minus_infinity():
    source = "def f(X, Y):\n    Y[0] = -9\n    for i in range(6):\n        Y[0] = max(Y[0], X[i])"
    function, x = define(source), -1 - np.abs(floats(6))
    s = tw.Schedule(tw.program(function, x, floats(1)))
    _, inner = s.split("i", 4)
    follow_advice(s, refusal(s, "pad", "Y", inner))
    s.pad("Y", inner)
    assert "else -np.inf" in str(s)
    check(tw.build(s.program), function, x, floats(1))


def test_triangular_loops_tile_and_prefix_sums_run_by_rows():
    source = "def f(A):\n    for i in range(11):\n        for j in range(1, i + 1):\n            A[i, j] += A[i, j - 1]"
    s, verify = scheduled(source, (11, 11))
    (i_outer, j_outer), (i_inner, j_inner) = s.tile(["i", "j"], [4, 3])
    s.reorder(j_inner, i_inner)
    s.parallel(i_outer)
    s.vectorize(i_inner)
    assert "same time" in refusal(s, "parallel", j_outer)
    verify()


PIPELINE = """
def f(X, Y):
    T = np.empty(9, np.float32)
    for i in range(9):
        T[i] = X[i]
    for a in range(2):
        for b in range(8):
            {} = T[b]
        for c in range(8):
            Y[c] += T[c + 1]
"""


def test_a_refused_compute_at_lists_the_legal_loops():
    s, verify = scheduled(PIPELINE.format("Y[b]"), (9,), (9,))
    assert refusal(s, "compute_at", "T", "b").endswith("Such loops are: a.")
    s.compute_at("T", "a")
    verify()


UPDATED = """
def updated(X, Y):
    T = np.empty(9, np.float32)
    for i in range(9):
        T[i] = X[i] * X[i]
    for j in range({}):
        T[j] = T[j] + 1
    for a in range(8):
        Y[a] = T[a] + T[a + 1]
"""


def test_an_update_in_place_moves_only_if_it_covers_what_is_read():
    s, verify = scheduled(UPDATED.format(9), (9,), (9,))
    s.compute_at("T_1", "a")
    assert len(s.program.body) == 1
    verify()
    s, _ = scheduled(UPDATED.format(5), (9,), (9,))
    assert refusal(s, "compute_at", "T_1", "a")


def test_a_producer_does_not_move_past_a_write_of_its_input():
    s, _ = scheduled(PIPELINE.format("X[b + 1]"), (9,), (9,))
    assert re.search(r"X\[\d\] is read at .* and written at", refusal(s, "compute_at", "T", "a"))
    assert "another value" in refusal(s, "compute_inline", "T")


def test_loops_that_control_leaves_early_stay_as_they_are():
    s, _ = scheduled(
        "def f(X):\n    for i in range(9):\n        if X[i] > 0:\n            break\n        X[i] = 0", (9,)
    )
    assert "jumps out" in refusal(s, "split", "i", 2)
    assert "break out" in refusal(s, "parallel", "i")


@pytest.mark.parametrize(
    "step, args, problem",
    [
        ("split", ("x", 2), "no loop 'x'. Its loops are: i, j, k"),
        ("split", ("i", 0), "must be from 1"),
        ("split", ("i", 2.5), "must be an integer"),
        ("split", ("i",), "missing a required argument"),
        ("reorder", ("i", "i"), "named twice"),
        ("fuse", ("i", "k"), "not directly inside"),
        ("skew", ("i", "j"), "not around it"),
        ("partition", ("j", "k + 1"), "The variables here are: i"),
        ("cache_read", ("C", "B", "tape"), "no memory 'tape'"),
        ("cache_read", ("D", "B"), "no block 'D'"),
        ("set_scope", ("A", "local"), "belongs to the caller"),
        ("compute_at", ("C", "i"), "is an output"),
        ("apply_affine", ("i", {"C": "j, i, k"}), "decompose_reduction"),
        ("tensorize", ("C", "outer_add_float32_2x1x4"), "extents 2 x 4"),
        ("tensorize", ("C", "missing"), "not an intrinsic"),
        ("bind", ("i", "gridIdx"), "not one of"),
        ("vectorize", (object(),), "must be a name"),
    ],
)
def test_a_malformed_step_says_what_is_wrong(step, args, problem):
    s = tw.Schedule(tw.program(kernels.matmul, floats(4, 5), floats(5, 6), floats(4, 6)))
    assert problem in refusal(s, step, *args)


def test_a_footprint_that_overhangs_its_buffer_still_covers_it():
    source = "def f(A, B):\n    for i in range(7):\n        for j in range(7):\n            B[i, j] = A[j, i]"
    s, verify = scheduled(source, (7, 7), (7, 7))
    s.skew("j", by="i")
    s.cache_read("B", "A", at="i")
    verify()


def test_a_part_without_terms_keeps_its_init():
    s, verify = scheduled(
        """
        def f(X, Y):
            for i in range(6):
                Y[i] = 7
                for k in range(i, 3):
                    Y[i] += X[k]
        """,
        (3,),
        (6,),
    )
    s.partition("i", 4)
    verify()


def test_spare_terms_cannot_move_the_target():
    source = "def f(X, Y):\n    for i in range(10):\n        for k in range(4):\n            Y[i] += X[i, k]"
    s, _ = scheduled(source, (10, 4), (10,))
    outer, inner = s.split("i", 3)
    s.reindex("Y", "X", at=outer)
    assert "Spare results need somewhere to go" in refusal(s, "pad", "Y", inner)


def test_lanes_cannot_accumulate_into_an_element_that_their_own_iteration_reads():
    def one_iteration(A):
        for j in range(9):
            for k in range(4):
                if j == 2:
                    A[1] += A[k]

    s = tw.Schedule(tw.program(one_iteration, np.arange(4)))
    with pytest.raises(tw.ScheduleError, match=r"A\[1\]"):
        s.vectorize("j")


def test_a_reduction_that_starts_again_has_no_partial_results():
    def last_row(A, V):
        for i in range(4):
            V[0] = 0
            for k in range(4):
                V[0] += A[i, k]

    with pytest.raises(tw.ScheduleError, match="No block reduces"):
        tw.Schedule(tw.program(last_row, np.ones((4, 4)), np.ones(1))).rfactor("i")


def test_a_parallel_loop_at_the_edge_of_a_vector_loop():
    def copy(X, Y):
        for i in range(3):
            for j in range(4):
                Y[j, i] = X[j, i]

    x, y = np.arange(12).reshape(4, 3), np.zeros((4, 3), np.int64)
    s = tw.Schedule(tw.program(copy, x, y))
    s.vectorize("i")
    s.parallel("j")
    tw.build(s.program)(x, y)
    assert (x == y).all()


def test_an_affine_schedule_takes_no_time_for_a_block_inside_another():
    text = """
@tw.blocks
def kernel(A):
    A = tw.array((4, 4), "float64")
    for i in range(4):
        with tw.block("outer"):
            for j in range(4):
                with tw.block("inner", tw.spatial(i, 4), tw.spatial(j, 4)) as (i, j):
                    A[i, j] += 1.0
"""
    s, a = tw.Schedule(tw.parse(text)), np.zeros((4, 4))
    with pytest.raises(tw.ScheduleError, match=r"a time for each of: outer\."):
        s.apply_affine("i", {"outer": "-i", "inner": "j"})
    s.apply_affine("i", {"outer": "-i"})
    tw.build(s.program)(a)
    assert (a == 1).all()
