"""Hand-written block programs: what is accepted, and why the rest is not."""

import textwrap

import numpy as np
import pytest

import tilewright as tw

from oracle import assert_same, floats

HEADER = """
def kernel(X, Y):
    X = tw.array((8, 6), "float32")
    Y = tw.array((8,), "float32")
"""

ROW_SUMS = """
for outer in tw.parallel(3):
    for inner in range(3):
        for step in tw.vectorized(6):
            with tw.block(
                "Y", tw.spatial(3 * outer + inner, 8), tw.reduce(step, 6), where=3 * outer + inner < 8
            ) as (i, k):
                tw.reads(X[i, k], Y[i])
                tw.writes(Y[i])
                with tw.init():
                    Y[i] = 0
                Y[i] += X[i, k]
"""


def parse(body):
    return tw.parse(HEADER + textwrap.indent(body, "    "))


def test_a_hand_written_program_runs_and_prints_back():
    program, x, y = parse(ROW_SUMS), floats(8, 6), floats(8)
    tw.build(program)(x, y)
    assert_same(y, x.sum(1))
    assert tw.parse(str(program)) == program


def test_a_decorated_function_nests_opaque_and_schedulable_blocks():
    width = 6

    @tw.blocks
    def halve(X):
        n = tw.size(8)
        X = tw.array((n, width), "float32")
        for row in range(n):
            with tw.block("rows", tw.spatial(row, n)) as i:
                while X[i, 0] > 1.0:
                    for column in range(width):
                        with tw.block("X", tw.spatial(i, n), tw.spatial(column, width)) as (y, x):
                            X[y, x] *= 0.5

    s, x = tw.Schedule(halve), np.repeat(np.float32([[8], [1], [3]]), 6, axis=1)
    s.parallel("row")
    s.vectorize(s.split("column", 4)[1])
    tw.build(s.program)(x)
    assert x.tolist() == [[1] * 6, [1] * 6, [0.75] * 6]


@pytest.mark.parametrize(
    "old, new, problem",
    [
        (", where=3 * outer + inner < 8", "", "takes i out of its range, at i=8"),
        ("inner < 8", "inner < 7", "never runs the instance i=7"),
        ("spatial(3 * outer", "spatial(2 * outer", "runs the instance i=[24], k=. more than once"),
        ("tw.reduce(step", "tw.spatial(step", r"declares k as spatial, but Y\[\d\] is written at"),
        ("tw.vectorized(6)", "tw.parallel(6)", "loop step cannot be parallel"),
        ("tw.reads(X[i, k], Y[i])", "tw.reads(X[i, 0:3], Y[i])", r"reads X\[\d, [345]\], which tw.reads leaves out"),
        ("tw.writes(Y[i])", "tw.writes(X)", r"writes Y\[\d\]"),
        ("Y[i] += X[i, k]", "Y[i] += X[i, step]", "step cannot be used here"),
        ("Y[i] += X[i, k]", "Y[i] += X[i, k] * Y[i]", "but Y|cannot read the target"),
        ("Y[i] += X[i, k]", "Y[i] += open('file')", "open"),
        ("tw.parallel(3)", 'tw.thread("lane", 3)', "not one of blockIdx.x"),
    ],
)
def test_a_broken_rule_is_named(old, new, problem):
    with pytest.raises(tw.Error, match=problem):
        parse(ROW_SUMS.replace(old, new))


@pytest.mark.parametrize(
    "body, problem",
    [
        ("for i in range(8):\n    Y[i] = X[i, i]", "index [67] is out of range for axis 1 of X"),
        ("Y[np.int64(X[0, 0])] = 0", "may be out of range"),
        ('T = tw.alloc((8,), "float32")\nfor i in range(7):\n    T[i] = 0\nY[0] = T[7]', r"T\[7\] is read"),
        ('T = tw.alloc((4, 4), "float32", layout=lambda i, j: (i + j,))', "in one place"),
        (
            'for i in tw.thread("threadIdx.x", 8):\n    for j in tw.thread("threadIdx.x", 6):\n        X[i, j] = 0',
            "inside loop i",
        ),
        (
            'for i in tw.thread("blockIdx.x", 8):\n    for j in tw.thread("threadIdx.x", 6):\n        X[i, j] = 0\n'
            '    for k in tw.thread("threadIdx.x", 4):\n        X[i, k] = 1',
            "another extent",
        ),
        ('with tw.block("B", intrinsic="outer_add_float32_2x1x4"):\n    Y[0] = 0', "cannot run on its intrinsic"),
    ],
)
def test_accesses_layouts_and_threads_are_checked(body, problem):
    with pytest.raises(tw.Error, match=problem):
        parse(body)


def test_parsing_runs_nothing(tmp_path):
    with pytest.raises(tw.Error):
        parse(f"Y[0] = __import__('pathlib').Path({str(tmp_path / 'ran')!r}).touch()")
    assert not (tmp_path / "ran").exists()
