"""Random programs in which Python's numbers and NumPy's types meet, and views outlive their indices.

`python tests/mixed_programs.py FIRST_SEED COUNT` checks as many as wanted.
"""

import math
import random
import sys

import numpy as np

import tilewright as tw
from tilewright.ir.interpreter import interpret

from oracle import define, reference

TYPES = ["uint8", "int8", "int16", "int32", "int64", "uint64", "float32", "float32", "float64", "float16", "bool"]
STARTS = ["0", "0", "0.0", "-1", "1", "np.inf", "-np.inf", "1e30", "0.1", "100", "False", "np.nan", "n", "s"]
CONSTANTS = ["0", "1", "2", "3", "100", "0.0", "0.5", "0.1", "-1.5", "True", "n", "s"]
LENGTH = 6


def random_source(draw):
    lines, counters = [], iter("ijklm")

    def atom(loops):
        place = draw.choice([*loops, *loops, str(draw.randrange(LENGTH))])
        own = ["a", "b", "c", f"X[{place}]", f"X[{place}]", f"Y[{place}]", "row[1]", f"items[{place} % 3]"]
        return draw.choice([*own, *own, *loops, *draw.choices(CONSTANTS, k=4)])

    def value(loops, depth=2):
        if not depth or draw.random() < 0.25:
            return atom(loops)
        x, y = value(loops, depth - 1), value(loops, depth - 1)
        forms = [f"({x} {symbol} {y})" for symbol in "++-**/"]
        forms += [f"max({x}, {y})", f"min({x}, {y})", f"({x} if {condition(loops)} else {y})"] * 2
        forms += [f"({x} or {y})", f"({x} and {y})", f"pick({x}, {y})", f"({x} > {y})", f"({x}, {y})[int(flip)]"]
        return draw.choice([*forms, f"abs({x})", f"(-{x})", f"float({x})", f"int({x})", f"np.float32({x})"])

    def condition(loops):
        return f"{atom(loops)} {draw.choice(['<', '>', '>=', '=='])} {atom(loops)}"

    def statement(loops):
        name, new, place = draw.choice("abc"), atom(loops), draw.choice([*loops, "0"])
        return draw.choice(
            [
                *[f"{name} = {value(loops)}"] * 4,
                f"{name} += {value(loops, 1)}",
                f"if {new} {draw.choice('<>')} {name}: {name} = {new}",
                f"a, b = b, {value(loops, 1)}",
                f"out[{draw.randrange(3)}, {place}] = {value(loops)}",
                f"out[3] = X * {name}",
                f"items[{place} % 3] = {value(loops, 1)}",
                "flip = not flip",
                f"old = grid[int(flip)]; flip = not flip; out[4, {place}] = old[1]; old[0] = row[0]",
                f"part = Y[int(flip):]; flip = {condition(loops)}; flip = bool(flip); out[5, {place}] = part[0]",
            ]
        )

    def body(depth, loops):
        for _ in range(draw.randint(2, 4) if depth == 1 else draw.randint(1, 3)):
            pad, roll = "    " * depth, draw.random() if depth < 4 and len(lines) < 10 else 0
            if roll < 0.5:
                lines.append(pad + statement(loops))
            elif roll < 0.7:
                for heading in [f"if {condition(loops)}:", "else:"][: draw.randint(1, 2)]:
                    lines.append(pad + heading)
                    body(depth + 1, loops)
            elif roll < 0.76 and loops:
                lines.append(f"{pad}if {condition(loops)}: {draw.choice(['break', 'continue', 'return c, b, a'])}")
            else:
                name = next(counters, "z")
                lines.append(f"{pad}for {name} in {draw.choice(['range(len(X))'] * 3 + ['range(K[0])', '(1, 4)'])}:")
                body(depth + 1, [*loops, name])

    body(1, [])
    starts, item = ", ".join(draw.choices(STARTS, k=3)), draw.choice(STARTS)
    return (
        "def pick(x, y):\n    if x > y:\n        return x\n    if x == y:\n        return 0\n    return y\n"
        "def kernel(X, Y, K, grid, out, n, s):\n"
        f"    a, b, c = {starts}\n    flip, items = bool(K[1]), [{item}] * 3\n    row = grid[int(flip)]\n"
        + "\n".join(lines)
        + "\n    out[6, 0] = items[1]\n    return a, b, c"
    )


def awkward(draw, dtype, count):
    """Small numbers, and those at the ends of the type or too long for another."""
    if dtype.kind == "f":
        values = [0.0, -0.0, 0.1, 1 / 3, 1e-30, 3e4, 1e30, 2.0**24, math.inf, -math.inf, math.nan, -2.5]
    elif dtype.kind == "b":
        values = [True, False]
    else:
        info = np.iinfo(dtype)
        values = [info.min, info.max, info.max - 1, info.max // 3, min(info.max, 2**53 + 1), min(info.max, 2**24 + 1)]
    with np.errstate(all="ignore"):
        return np.array(
            [draw.choice(values if draw.random() < 0.5 else [0, 1, 2, 7, 100]) for _ in range(count)], dtype
        )


def bits(value):
    """Equal for the same numbers, whatever their types. Only a float's zero has a sign."""
    if isinstance(value, tuple | np.ndarray):
        return [bits(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return "nan" if value != value else "-0.0" if repr(value) == "-0.0" else value


def check_seed(seed, compiles=True):
    """Returns how many calls were compared. Only the translation may refuse."""
    draw = random.Random(seed)
    function, types = define(source := random_source(draw)), list(map(np.dtype, draw.choices(TYPES, k=2)))
    result_type = draw.choice([np.float64, np.float64, np.float32, np.int64])
    integer = draw.choice([0, 3, 100, -2, 1000, 2**53 + 1])
    options = {"dynamic": seed % 3 == 0, "strict": "+=" in source}  # a sum over a loop may round otherwise

    def arguments():
        x, y = (awkward(draw, dtype, LENGTH) for dtype in types)
        counts, grid = np.array([draw.randrange(3), draw.randrange(2)]), awkward(draw, types[0], 4).reshape(2, 2)
        numbers = integer, draw.choice([0.1, -2.0, 1e300, 2.0**53])
        return x, y, counts, grid, np.zeros((7, LENGTH), result_type), *numbers

    try:
        program = tw.program(function, *arguments(), **options)
        run = tw.jit(function, **options) if compiles else lambda *args: interpret(program, *args)
    except tw.Error:
        return 0
    compared = 0
    for args in (arguments() for _ in range(12)):
        try:
            after, expected = reference(function, *args)
        except (ArithmeticError, ValueError, TypeError):
            continue
        given = repr(args)
        try:
            result = run(*args)
        except OverflowError as error:
            if "64 bits" in str(error) or "does not fit int64" in str(error):  # the limit of Python's integers here
                continue
            raise AssertionError(f"seed {seed}\n{source}\n{given}") from error
        assert bits((*args, result)) == bits((*after, expected)), (
            f"seed {seed}\n{source}\n{given}\n{result}\n{expected}"
        )
        compared += 1
    return compared


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    print(sum(map(check_seed, range(first, first + count))), "calls agree with CPython")
