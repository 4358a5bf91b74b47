"""Variables, branches, jumps, helpers and results."""

import random

import numpy as np
import pytest

import tilewright as tw
from tilewright.ir.interpreter import interpret

from oracle import check, define, floats, integers, same


def random_control_flow(seed):
    """A function of nested loops, branches and jumps over three integer variables."""
    draw, lines, counters = random.Random(seed), [], iter("ijklmnopqrstuvw")

    def value(loops):
        atoms = ["a", "b", "c", *loops, "X[a % 9]", "helper(X, b)", *(f"X[{name}]" for name in loops), "2"]
        first, second = draw.choices(atoms, k=2)
        return draw.choice([first, f"({first} + {second}) % 11", f"{first} - {second}", f"max({first}, {second})"])

    def condition(loops):
        simple = [f"{value(loops)} {draw.choice(['<', '>', '!='])} {value(loops)}" for _ in range(2)]
        return draw.choice([simple[0], " and ".join(simple), " or ".join(simple), *(f"{n} == 2" for n in loops)])

    def body(depth, loops, in_loop):
        for _ in range(draw.randint(1, 3)):
            pad, roll = "    " * depth, draw.random() * (1 if depth < 4 and len(lines) < 25 else 0.5)
            if roll < 0.25:
                lines.append(f"{pad}{draw.choice(['a', 'b', 'c', 'X[c % 9]'])} = {value(loops)}")
            elif roll < 0.32:
                lines.append(f"{pad}a, X[b % 9], b = b, {value(loops)}, a")
            elif roll < 0.5:
                jumps = ["break", "continue"] * 2 * in_loop + [f"return {value(loops)}, c"]
                lines.append(f"{pad}if {condition(loops)}:\n{pad}    {draw.choice(jumps)}")
            elif roll < 0.7:
                for heading in [f"if {condition(loops)}:", "else:"][: draw.randint(1, 2)]:
                    lines.append(pad + heading)
                    body(depth + 1, loops, in_loop)
            elif name := next(counters, None):
                if roll < 0.9:
                    space = draw.choice(["range(4)", "range(a % 5)", "(3, 1)", "range(5, 0, -2)"])
                    lines.append(f"{pad}for {name} in {space}:")
                else:
                    lines.append(
                        f"{pad}{name} = 0\n{pad}while {name} < 3 and ({condition(loops)}):\n{pad}    {name} += 1"
                    )
                body(depth + 1, [*loops, name], True)
            else:
                lines.append(f"{pad}pass")

    body(1, [], False)
    helper = "def helper(X, n):\n    X[0] = (X[0] + 1) % 7\n    if n > 3:\n        return X[1]\n    return n\n"
    return (
        f"{helper}def kernel(X):\n    a, b, c = X[0], X[1], np.int64(0)\n" + "\n".join(lines) + "\n    return a + b, c"
    )


@pytest.mark.parametrize("seed", range(24))
def test_random_control_flow(seed):
    function = define(random_control_flow(seed))
    program = tw.program(function, tw.Tensor(9, np.int64))
    for run in tw.jit(function), tw.build(tw.parse(str(program))), lambda X: interpret(program, X):
        for _ in range(4):
            check(run, function, integers(np.int64, 9, low=0, high=8))


def test_a_variable_takes_the_promotion_of_its_values():
    def kernel(X, Y):
        total, count = 0, 0
        for x in X:
            total += x
            count += 1
        return total, count, total + Y[0], count / 2

    result = tw.jit(kernel)(np.ones(5, np.float32), np.ones(1))
    assert list(map(type, result)) == [np.float32, int, np.float64, float]
    assert result == (5, 5, 6, 2.5)


def test_a_loop_variable_keeps_its_last_value():
    def find(X, wanted):
        for i in range(len(X)):
            if X[i] == wanted:
                break
        return i

    for wanted in 3, 99:
        same(find, np.arange(7), wanted)


def test_a_break_can_keep_an_index_in_range():
    def first_rise(X):
        for i in range(len(X)):
            if X[i] < X[i + 1]:
                return i
        return -1

    same(first_rise, np.array([3, 2, 5, 1]))
    with pytest.raises(IndexError, match="axis 0 of X"):
        tw.jit(first_rise)(np.array([4, 3, 2, 1]))


def test_sparse_rows_have_bounds_that_depend_on_data():
    def product(starts, columns, values, X, Y):
        for row in range(len(Y)):
            Y[row] = sum(values[n] * X[columns[n]] for n in range(starts[row], starts[row + 1]))

    starts = np.array([0, 2, 2, 5], np.int32)
    same(product, starts, np.array([0, 3, -1, 1, 2]), floats(5), floats(4), floats(3))
    with pytest.raises(IndexError):
        tw.jit(product)(starts + 1, np.zeros(5, np.int64), floats(5), floats(4), floats(3))


def test_views_and_whole_array_assignments():
    def kernel(A, order):
        B = A.copy()
        B[1:, ::2] = A[:-1, 1::2]
        B[0] = 7
        row = A[order[0]]
        order[0] = 0
        row[::-1] = row
        A.T[2, 1:3].fill(row[-1])
        C = np.full((2, A.shape[1]), 2.5)
        C[...] = B[None, 2]
        return B, C, A

    same(kernel, floats(5, 6), np.array([-2]))


def test_tuples_tables_and_keyword_arguments():
    weights = (0.25, 0.5, 0.25)

    def scaled(x, by=2.0, *, plus=0):
        return x * by + plus, -x

    def kernel(X, Y, mode="same", shift=None):
        for i in range(1, len(X) - 1):
            Y[i] = sum(weights[d] * X[i + d - 1] for d in range(3))
            for step, sign in (-1, 1), (1, -1):
                first, second = scaled(X[i + step], plus=sign)
                Y[i] += first if mode == "same" and shift is None and i not in (2, 4) else second

    same(kernel, floats(9), floats(9))
    same(kernel, floats(9), floats(9), "other")


def test_a_jitted_function_can_be_a_helper():
    twice = tw.jit(lambda x: 2 * x)

    def kernel(X):
        for i in range(len(X)):
            X[i] = twice(X[i])

    same(kernel, floats(5))


def test_a_while_loop_can_hold_schedulable_loops():
    def relax(A):
        change, rounds = 1.0, 0
        while change > 1e-3:
            change, rounds = 0.0, rounds + 1
            for i in range(len(A)):
                change = max(change, abs(A[i]) / 2)
                A[i] /= 2
        return rounds

    assert "tw.vectorized" in str(same(relax, floats(100, dtype=np.float64)).program)


def test_assertions_hold_at_compile_time_and_at_run_time():
    def kernel(X, Y):
        assert X.shape == Y.shape, "the shapes differ"
        for i in range(len(X)):
            if X[i] < 0:
                raise ValueError("negative input")
            Y[i] = X[i]

    for dynamic in False, True:
        compiled = tw.jit(kernel, dynamic=dynamic)
        check(compiled, kernel, np.ones(3), np.zeros(3))
        with pytest.raises(AssertionError, match="the shapes differ"):
            compiled(np.ones(3), np.ones(4))
        with pytest.raises(ValueError, match="negative input"):
            compiled(-np.ones(3), np.ones(3))


REFUSED = {
    "X[0] = yield 1": "is not supported",
    "t = [0] * 20; X[0] = t[0, 0]": "one integer or a slice",
    "t = [0] * 20; t = t - 1": "not supported for a list",
    "f = lambda: 1; g = f": "can only be called",
    "X[0.5] = 1": "must be an integer",
    "X[0, 0] = 1": "has 1 axes",
    "X[9] = 1": "out of range for axis 0 of X",
    "X[0] = X.tobytes()": "attribute tobytes",
    "X[0] = missing": "missing is not defined",
    "T = np.empty(3); X[0] = T[1]": r"T\[1\] is read",
    "import os": "Import it outside",
    "X[0] = table[0]": "could change",
}


@pytest.mark.parametrize("line", REFUSED)
def test_a_refusal_names_the_cause_and_the_line(line):
    function = define(f"def kernel(X, Y):\n    {line}", table=[1, 2])
    with pytest.raises(tw.Error, match=REFUSED[line]) as caught:
        tw.jit(function)(floats(4), floats(4))
    assert function.__code__.co_filename in str(caught.value)


def test_a_file_that_changed_after_its_import_is_not_compiled(tmp_path, monkeypatch):
    file = tmp_path / "edited.py"
    file.write_text("def kernel(X):\n    X[0] = 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    kernel = __import__("edited").kernel
    file.write_text("def kernel(X):\n    X[0] = 22\n")
    with pytest.raises(tw.Error, match="has changed"):
        tw.jit(kernel)(floats(1))
