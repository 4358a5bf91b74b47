"""Random programs on complex numbers, against CPython.

`PYTHONPATH=tests python tests/frontend/complex/test_random.py FIRST_SEED COUNT` checks as many as wanted.
"""

import random
import sys

import numpy as np
import pytest

import tilewright as tw
from tilewright.frontend.translate import translate
from tilewright.ir.interpreter import interpret

from oracle import check, complexes, define, floats, integers, reference

STARTS = ["0", "0.0", "1", "-0.5", "0j", "1j", "np.inf", "np.float32(2)", "np.complex64(1 - 1j)", "s"]


def scalar_source(draw):
    """Loops in which real and complex numbers of Python and NumPy meet in variables."""

    def value(depth):
        if not depth:
            return draw.choice(["a", "b", "a", "b", "X[i]", "Y[i]", "F[i]", "N[i]", "i", "s", "2", "0.5", "-1.5j"])
        one, other = value(depth - 1), value(draw.randrange(depth))
        forms = [f"({one} {sign} {other})" for sign in "+-**/"]
        forms += [f"({one}).{name}" for name in ("real", "imag", "conjugate()")]
        return draw.choice([*forms, f"(-{one})", f"complex({one})", f"({one} if F[i] > 0 else {other})"])

    def statement():
        guard = draw.choice(["", "", "if N[i] > 0: ", "if a != b: ", "if b.imag < 0: "])
        target = draw.choice(["a", "b", "a", "b", "X[i]", "Y[4 - i]"])
        return f"{guard}{target} {draw.choice(['=', '+=', '*='])} {value(2)}"

    body = "".join(f"\n        {statement()}" for _ in range(3))
    starts = ", ".join(draw.choices(STARTS, k=2))
    return f"def f(X, Y, F, N, s):\n    a, b = {starts}\n    for i in range(5):{body}\n    return a, b"


def check_scalars(seed):
    source = scalar_source(random.Random(seed))
    function = define(source)
    args = complexes(5), complexes(5, dtype=np.complex64), floats(5), integers(np.int32, 5, low=-2, high=3), 0.5 - 2j
    try:
        after, expected = reference(function, *args)
    except ZeroDivisionError:
        return
    got = interpret(translate(function, args, {}, strict=True).program, *args)
    mine, theirs = (
        repr(np.hstack([*results, *arrays]).tolist()) for results, arrays in ((got, args), (expected, after))
    )
    assert mine == theirs, source


def array_source(draw):
    """Statements on whole arrays and slices, which the rules fuse, vectorize and tile."""

    def value(depth):
        if not depth:
            return draw.choice(["A", "B", "T", "T", "A[::-1]", "B[:, ::-1]", "F", "A[0]", "B[:, :1]", "(A * s)"])
        one, other = value(depth - 1), value(draw.randrange(depth))
        forms = [f"({one} {sign} {other})" for sign in "+-**"]
        forms += [f"{one}.conj()", f"{one}.imag", f"({one} / (abs({other}) + 1j))", f"np.exp(1j * {one}.real)"]
        forms += [f"np.where(F > 0, {one}, {other})", f"(({one} + A) @ W / 8)", f"({one} + A).mean(0)"]
        return draw.choice([*forms, f"(({one} + A) @ W[0])[:, None]", f"((B @ W.conj().T) * {one} / 8)"])

    def statement():
        forms = ["T = T * 0.5 + {}", "A += {}", "B[:] = {}", "A[1:, 1:] *= ({} + B)[1:, :-1]", "B.real = ({}).imag"]
        return draw.choice([*forms, "T[F > 0] = ({} + A)[F > 0]"]).format(value(draw.randrange(3)))

    body = "".join(f"\n    {statement()}" for _ in range(2))
    return f"def f(A, B, W, F, s):\n    T = A * B{body}\n    return T.sum(1), T * 2"


def check_arrays(seed):
    draw = random.Random(seed)
    function = define(array_source(draw))
    rows, columns = draw.choice([(1, 3), (7, 16), (33, 37), (90, 130)])
    dtype = draw.choice([np.complex64, np.complex128])
    a, b, w = (complexes(count, columns, dtype=dtype) for count in (rows, rows, columns))
    b = draw.choice([b, np.asfortranarray(b)])
    check(tw.jit(function, dynamic=draw.random() < 0.3), function, a, b, w, floats(rows, columns), 0.5j)


@pytest.mark.parametrize("seed", range(12))
def test_scalars(seed):
    check_scalars(seed)


@pytest.mark.parametrize("seed", range(3))
def test_arrays(seed):
    check_arrays(seed)


if __name__ == "__main__":
    for number in range(int(sys.argv[1]), int(sys.argv[1]) + int(sys.argv[2])):
        check_scalars(number)
        check_arrays(number)
