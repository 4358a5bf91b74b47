"""The index algebra against enumeration."""

import itertools
import operator
import random

import pytest

from tilewright.ir.bounds import interval, simplify, spread, symbolic_bound
from tilewright.ir.expr import at_least, equal
from tilewright.ir.index import evaluate, greatest, index, least
from tilewright.ir.substitute import substitute
from tilewright.polyhedra.sets import project, solve

NAMES = "ijk"


def random_index(draw, depth=3, products=True):
    """An index, and the plain Python function that it stands for."""
    if depth == 0 or draw.random() < 0.15:
        name, number = draw.choice(NAMES), draw.randint(-6, 9)
        return (index(name), lambda at: at[name]) if draw.random() < 0.8 else (index(number), lambda _: number)
    (a, f), (b, g), n = (
        random_index(draw, depth - 1, products),
        random_index(draw, depth - 1, products),
        draw.choice([2, 3, 4, 6, 8]),
    )
    forms = [
        (op(a, b), lambda at, op=op: op(f(at), g(at)))
        for op in [operator.add, operator.sub, operator.mul][: 2 + products]
    ]
    forms += [(op(a, n), lambda at, op=op: op(f(at), n)) for op in (operator.mul, operator.floordiv, operator.mod)]
    forms += [(least(a, b), lambda at: min(f(at), g(at))), (greatest(a, b), lambda at: max(f(at), g(at)))]
    forms += [(a // n * n + a % n, f), (a * n + b, lambda at: f(at) * n + g(at))]
    return draw.choice(forms)


def random_box(draw):
    box = {name: range(low := draw.randint(-4, 4), low + draw.randint(1, 6)) for name in NAMES}
    points = [dict(zip(NAMES, values, strict=True)) for values in itertools.product(*box.values())]
    return {name: (index(values[0]), index(values[-1])) for name, values in box.items()}, points


@pytest.mark.parametrize("seed", range(8))
def test_forms_bounds_and_simplifications_hold_at_every_point(seed):
    draw = random.Random(seed)
    for _ in range(80):
        (value, meaning), (ranges, points) = random_index(draw), random_box(draw)
        (other, replacement), over, context = random_index(draw, 1), {"k": ranges["k"]}, {n: ranges[n] for n in "ij"}
        low, high = interval(value, ranges)
        first, last = (symbolic_bound(value, over, context, upper) for upper in (False, True))
        simple, replaced, width = simplify(value, ranges), substitute(value, {"i": other}), spread(value, over, context)
        for point in points:
            assert evaluate(value, point) == evaluate(simple, point) == meaning(point)
            assert evaluate(replaced, point) == meaning(point | {"i": replacement(point)})
            assert low <= meaning(point) <= high
            assert evaluate(first, point) <= meaning(point) <= evaluate(last, point)
            assert abs(meaning(point) - meaning(point | {"k": points[0]["k"]})) <= width


@pytest.mark.parametrize("seed", range(4))
def test_the_solver_finds_a_point_exactly_when_there_is_one(seed):
    draw = random.Random(seed)
    for _ in range(60):
        (a, f), (b, g), (ranges, points) = random_index(draw, 2, False), random_index(draw, 2, False), random_box(draw)
        box = [c for n, (low, high) in ranges.items() for c in (at_least(index(n), low), at_least(high, index(n)))]
        conditions = [equal(a, 1), at_least(b, 0), *box]
        solutions = [point for point in points if f(point) == 1 and g(point) >= 0]
        assert solve(conditions) in (solutions or [None])
        shadow = project(conditions, ["i"])
        for i in {point["i"] for point in points}:
            assert substitute(shadow, {"i": index(i)}).value == any(point["i"] == i for point in solutions)
