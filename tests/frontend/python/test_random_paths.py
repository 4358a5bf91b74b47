"""Random programs whose variables are unset, None, numbers or arrays by path, against CPython."""

import random

import numpy as np
import pytest

import tilewright as tw
from tilewright.frontend.translate import translate
from tilewright.ir.interpreter import interpret
from tilewright.normalize.blocks import normalize

from oracle import assert_same, define

SIMPLE = """\
a = x[{k}]; b = None; b = x[{k}] + 1; a = None; c = x[{k}] * 2; c += 1; c = a; a, b = b, a
p = x; p = y; p = x[1:]; p = y * 2; p = None; q = p; q = y[:{k} + 1]; p, q = q, p; q = tail(x)
p[0] += 1; q[-1] = t; t += q.sum(); t += len(p); t += a * 2; t += c; t += 0.5 if b is None else b
return p; return t, a; y[0] += t""".replace("\n", "; ").split("; ")
TESTS = "x[{k}] > 0", "y[{k}] > t", "{k} == 0", "{k} > 1", "a is None", "p is not None", "len(x) > 3"


def tail(x):
    for i in range(len(x)):
        if x[i] > 0.5:
            return x[i:]
    return x * 3


def statements(rng, depth, k):
    for _ in range(rng.randint(1, 3) if depth else 6):
        kind = rng.random() if depth < 3 else 1
        if kind < 0.35:
            is_loop = kind < 0.14
            yield f"for i{depth} in range(len(x) - 1):" if is_loop else f"if {rng.choice(TESTS).format(k=k)}:"
            yield from (f" {line}" for line in statements(rng, depth + 1, f"i{depth}" if is_loop else k))
            if not is_loop and k != "1" and rng.random() < 0.3:
                yield rng.choice([" break", " continue"])
            if rng.random() < 0.4:
                yield "else:"
                yield from (f" {line}" for line in statements(rng, depth + 1, k))
        else:
            yield rng.choice(SIMPLE).format(k=k)


def compare(seed):
    """Returns whether the program is accepted."""
    rng = random.Random(seed)
    start = rng.sample(["a = None", "b = 1.5", "c = 0.5", "p = y", "q = x"], 4)
    lines = ["t = 0.0", *start, *statements(rng, 0, "1"), "return t"]
    source = "def kernel(x, y):\n" + "".join(f" {line}\n" for line in lines)
    function = define(source, tail=tail)
    try:
        translation = translate(function, (np.zeros(4), np.zeros(4)), {}, dynamic=seed % 2 == 0)
        program = normalize(translation.program)
    except tw.Error:
        return False
    for values in np.random.default_rng(seed).standard_normal((4, 2, 4)):
        theirs, ours = tuple(values.copy()), tuple(values)
        try:
            expected = function(*theirs)
        except (TypeError, UnboundLocalError, AttributeError, IndexError):
            with pytest.raises(tw.Error):
                interpret(program, *ours)
        else:
            assert_same(
                (*ours, (translation.result_form or (lambda own: own))(interpret(program, *ours))), (*theirs, expected)
            )
    return True


def test_random_paths():
    assert sum(map(compare, range(40))) > 20
