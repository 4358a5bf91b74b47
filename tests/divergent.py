"""Random loops whose iterations are independent but take different paths.

`python tests/divergent.py FIRST_SEED COUNT` compares as many as wanted with CPython.
"""

import random
import sys

import numpy as np

import tilewright as tw

from oracle import assert_same, define

COLUMNS = 43
INTEGERS, FLOATS = ("a", "b", "c"), ("x", "y")


class _Writer:
    """Writes the statements of one iteration of the loop over `i`."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.loops = 0

    def pick(self, *options):
        chosen = self.random.choice(options)
        return chosen() if callable(chosen) else chosen

    def integer(self, counters):
        name, other = self.pick(*INTEGERS), self.pick("i", *INTEGERS, *counters, *counters)
        forms = (
            other,
            "2",
            f"({name} + {other}) % 23",
            f"({name} * 3 + 1) % 17",
            f"({name} // 2 - {other}) % 19 - 3",
            f"{name} * {other} % 11",
        )
        return self.pick(*forms, f"int(P[{other} % n])", f"first_above(Q, {name})", f"min({name}, {other}) + 1")

    def element(self, counters):
        t = self.pick(*counters or ["3"])
        dense = f"X[i, {t}]", f"X[i, {t} + 1]", f"X[i, {COLUMNS - 1} - {t}]", f"V[{t}]", f"V[i + {t}]", f"own[{t} % 5]"
        return self.pick(*dense, *dense, "V[P[i]]", f"own[{self.pick(*INTEGERS)} % 5]", f"X[i, b % {COLUMNS}]")

    def number(self, counters):
        name, element = self.pick(*FLOATS), self.element(counters)
        return self.pick(element, f"{name} * real(0.5) + {element}", f"max({name}, {element})", f"{name} - {element}")

    def condition(self, counters):
        first = self.pick(
            lambda: f"{self.integer(counters)} > {self.pick('3', *INTEGERS)}",
            lambda: f"{self.element(counters)} > {self.pick('0', *FLOATS)}",
            lambda: f"{self.pick('i', *INTEGERS, *counters)} % 3 == 0",
        )
        return self.pick(first, first, lambda: f"{first} {self.pick('and', 'or')} {self.condition(counters)}")

    def body(self, depth, counters, in_loop):
        return [line for _ in range(self.random.randint(1, 3)) for line in self.statement(depth, counters, in_loop)]

    def statement(self, depth, counters, in_loop):
        def assignment():
            t = self.pick(*counters or ["0"])
            target = self.pick(*FLOATS, *FLOATS, f"Y[i, {t}]", f"Y[i, {t} + 1]", f"own[{self.pick(t, 'a')} % 5]")
            integer = f"{self.pick(*INTEGERS)} = {self.integer(counters)}"
            recurrence = f"Y[i, {t} + 1] = Y[i, {t}] * real(0.5) + {self.element(counters)}"
            return [self.pick(f"{target} = {self.number(counters)}", integer, integer, recurrence, "count += 1")]

        def branch():
            sides = [f"if {self.condition(counters)}:", *_indented(self.body(depth - 1, counters, in_loop))]
            if self.random.random() < 0.4:
                return [*sides, "else:", *_indented(self.body(depth - 1, counters, in_loop))]
            return sides

        def jump():
            return [
                f"if {self.condition(counters)}:",
                f"    {self.pick('break', 'continue') if in_loop else 'continue'}",
            ]

        def loop():
            self.loops += 1
            t = f"t{self.loops}"
            short = (
                "3",
                "i % 4",
                "Q[0] % 5",
                "P[i] % 3, P[i] % 7",
                "a % 6",
                "min(i, 9)",
                "i % 5, i % 5 + 2",
                "min(i, 8), 9",
            )
            long = (f"{COLUMNS - 1}", f"{COLUMNS - 2}, 0, -1", "2, 13") if len(counters) < 2 else ()
            inside = _indented(self.body(depth - 1, (*counters, t), True))
            if self.random.random() < 0.7:
                return [f"for {t} in range({self.pick(*short, *long, *long)}):", *inside]
            return [f"{t} = 0", f"while {t} < 6 and ({self.condition(counters)}):", f"    {t} += 1", *inside]

        def check():
            name = self.pick(*INTEGERS)
            return [
                self.pick(
                    f"assert {name} != 16",
                    f"x = V[{name} * 9]",
                    f"c = fitting({name} << 59) % 7",
                    f"b = fitting(fitting({name} * {1 << 59}) {self.pick(*'+-')} {1 << 62}) % 5",
                )
            ]

        simple = (assignment,) * 5 + (jump, check)
        return self.pick(*simple, *((branch, loop) * 3 if depth else ()))


def _indented(lines):
    return [f"    {line}" for line in lines]


def fitting(number):
    """Makes CPython raise where a kernel does."""
    return int(np.int64(number))


def first_above(table, limit):
    for position in range(len(table)):
        if table[position] > limit:
            return position
    return -1


def random_program(seed):
    """Returns a function with one loop over `i`, and its arguments."""
    writer = _Writer(seed)
    n = writer.pick(3, 16, 37, 70)
    real = writer.pick("float32", "float64")
    start = ["a, b, c = int(P[i]), i, 1", "x, y = X[i, 0], V[i]", "own = np.zeros(5, real)"]
    steps = [line for _ in range(2) for line in writer.body(3, (), False)]
    end = ["Z[i] = a + b + c", f"Y[i, {COLUMNS}] = x + y + own[1]"]
    lines = ["n = len(P)", "count = 0", "for i in range(n):", *_indented([*start, *steps, *end]), "return count"]
    function = define(
        "\n".join(["def f(P, Q, V, X, Y, Z):", *_indented(lines)]).replace("real", f"np.{real}"),
        fitting=fitting,
        first_above=first_above,
    )
    values = np.random.default_rng(seed).integers
    floats = (values(-8, 9, shape).astype(real) for shape in (n + 99, (n, COLUMNS), (n, COLUMNS + 1)))
    return function, (values(-n, n, n), np.sort(values(0, 20, 6)), *floats, np.zeros(n, np.int64))


def outcome(function, args):
    """Returns all that a call leaves behind, or else the kind of its exception."""
    copies = [array.copy() for array in args]
    try:
        return function(*copies), *copies[-2:]
    except (IndexError, OverflowError, AssertionError) as error:
        return next(kind for kind in (IndexError, OverflowError, AssertionError) if isinstance(error, kind))


def compare(seed):
    """Checks a random program with its loop in lanes, and as the rules schedule it."""
    function, args = random_program(seed)
    program = tw.program(function, *args, strict=True)
    schedule = tw.Schedule(program)
    schedule.drop_checks()
    schedule.vectorize("i")
    in_lanes = tw.build(schedule.program)
    assert not [note for note in in_lanes.report.notes if "stays scalar" in note]
    expected = outcome(function, args)
    for kernel in in_lanes, tw.jit(function, strict=True, dynamic=seed % 2 == 1):
        got = outcome(kernel, args)
        if isinstance(expected, type) or isinstance(got, type):
            assert got is expected
        else:
            assert_same(got, expected, exact=True)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for number in range(first, first + count):
        compare(number)
