"""The solver agrees with enumeration, and takes many overlapping choices quickly."""

import random
from itertools import product

from tilewright.ir.conditions import holds_at
from tilewright.ir.expr import at_least, conjunction, disjunction, in_range, less
from tilewright.ir.index import index
from tilewright.polyhedra.sets import solve

X, Y, Z = map(index, "xyz")


def test_random_choices_agree_with_enumeration():
    pick = random.Random(0).randint

    def option():
        return at_least(X * pick(-2, 2) + Y * pick(-2, 2), pick(0, 3))

    box = [*in_range(X, -2, 3), *in_range(Y, -2, 3)]
    points = [{"x": x, "y": y} for x, y in product(range(-2, 3), repeat=2)]
    for _ in range(200):
        conditions = [*box, *(disjunction([option(), option(), option()]) for _ in range(8))]
        solutions = [point for point in points if holds_at(conjunction(conditions), point)]
        found = solve(conditions)
        assert found in solutions if solutions else found is None


def test_what_has_been_searched_is_left_out():
    names = [index(f"v{n}") for n in range(40)]
    choices = [disjunction([less(X, 0), less(Y, 0), less(Z, 0), at_least(name, 1)]) for name in names]
    signs = disjunction([conjunction([at_least(value, 0) for value in (X, Y, Z)]), at_least(X + Y + Z, 9)])
    limits = [less(value, 3) for value in (X, Y, Z)]
    assert solve([*choices, signs, *limits, less(names[-1], 1)]) is None
