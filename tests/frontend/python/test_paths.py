"""Variables and results that are different things, or nothing, on different paths."""

import numpy as np
import pytest

import tilewright as tw

from oracle import check, define, floats, same

BODIES = {
    "set on the first pass": """
        total = 0.0
        for i in range(len(x)):
            if i == 0:
                first = x[i]
            else:
                total += x[i] - first
        return total
    """,
    "set by data, and read in later iterations": """
        total = 0.0
        for v in x:
            if v < -1:
                total += last[0] * last[1]
            if v > 0:
                last = v, 2
        return total, last[0]
    """,
    "an array that a loop makes first": """
        for i in range(len(x)):
            if x[i] < 0:
                x[i] = row[0]
            row = x * i
        return row
    """,
    "the else of loops": """
        for i, v in enumerate(x):
            n = 0
            while n < 3:
                n += 1
                if v * n > 2:
                    break
            else:
                continue
            break
        else:
            return -1
        return i * n
    """,
    "arrays keep their other names": """
        y = np.ones(len(x))
        target = x if x[0] > 0 else y
        for i in range(len(x)):
            target[i] += i
        if x[1] > 0:
            part = x[:2]
        else:
            part = y[1:]
        part *= 2
        return y.sum(), len(part)
    """,
    "a helper returns an array or None": """
        def after_positive(a):
            for i in range(len(a)):
                if a[i] > 0:
                    return a[i:]
        rest = after_positive(x)
        if rest is None:
            return 0.5
        rest[0] = 9
        return after_positive(-x * x + 80).sum() + len(rest)
    """,
    "None until a loop finds something": """
        best = place = None
        for repeat in range(2):
            for i, v in enumerate(x):
                earlier = best
                if best is None or v > best:
                    best = v
                if earlier is not None and v < -1:
                    place, best = (repeat, i), None
        while x[0] < 2:
            x[0] += 1
            if x[0] == 2:
                place = None
        return -1.0 if best is None else best, -1 if place is None else place[1]
    """,
    "None is used": """
        scale = None if x[0] > 0 else x[1]
        return scale * 2
    """,
    "ranges and tuples of arrays": """
        steps = range(1, 3) if x[0] > 0 else range(len(x) - 1, -1, -1)
        pair, total = (x, np.arange(9)), 0.0
        for i in steps:
            total = total / 2 + pair[i % 2][i]
        return total
    """,
    "any exception": """
        if (least := x.min()) < -1:
            raise RuntimeError(f"{least} is too small")
        first, *rest = x[0], x[1], x[2]
        del least
        return first + rest[1]
    """,
}
INPUTS = [1.0, -2, 3, 0.5], [-2.0, 1, -3, 0.25], [-0.5, -0.25, -0.5, -0.5], [0.5, 0.25, 0.1, 0.2]


@pytest.mark.parametrize("name", BODIES)
def test_each_path_does_what_cpython_does(name):
    function = define("def kernel(x):" + BODIES[name])
    jitted = tw.jit(function, dynamic=len(name) % 2 == 0)
    for values in INPUTS:
        try:
            function(np.array(values))
        except Exception as error:
            with pytest.raises(type(error)):
                jitted(np.array(values))
        else:
            check(jitted, function, np.array(values))
    program = tw.program(function, np.array(INPUTS[0]))
    assert str(tw.parse(str(program))) == str(program)


def test_a_variable_that_provably_has_a_value_is_not_checked():
    function = define("def kernel(x):" + BODIES["set on the first pass"])
    assert "UnboundLocalError" not in str(tw.program(function, np.zeros(9), dynamic=True))


def test_flags_and_modes_are_compiled_in_where_they_select_other_code():
    def kernel(x, keep=False, mode=0):
        kept = np.zeros(len(x)) if keep else None
        if mode == 1:
            open("a file")  # noqa: SIM115
        for i in range(len(x)):
            if keep:
                kept[i] = x[i]
        return kept.sum() if keep else x.max()

    assert "if" not in str(tw.program(kernel, np.ones(3)))
    check(tw.jit(kernel), kernel, np.ones(3), True)
    with pytest.raises(tw.Error, match="call of open"):
        tw.jit(kernel)(np.ones(3), mode=1)


def test_a_short_loop_that_cannot_carry_a_variable_is_unrolled():
    def kernel(x):
        found = None
        for fills in range(2):
            count = 0
            with np.errstate(invalid="ignore"):
                for v in x[x > 0]:
                    if fills:
                        found[count] = v
                    count += 1
            if not fills:
                found = np.zeros(count)
        return found

    same(kernel, floats(9))


@pytest.mark.parametrize("loop", ["while True", "while steps < limit[0]", "for _ in range(limit[0])"])
def test_a_loop_that_swaps_an_argument_may_end_anywhere(loop):
    function = define(f"""
        def relax(u, limit):
            v, steps = u.copy(), 0
            {loop}:
                v[1:-1] = 0.5 * (u[2:] + u[:-2])
                u, v, steps = v, u, steps + 1
                if steps == limit[1]:
                    break
            v[0] = steps
            return u, v * 2
    """)
    compiled = tw.jit(function)
    for limit in (0, 1), (1, 9), (2, 9), (9, 3), (9, 4), (5, 6):
        check(compiled, function, floats(9), np.array(limit), exact=True)
