"""The layout solver against enumeration."""

import itertools
import random

import pytest

from tilewright.auto import layouts
from tilewright.auto.offers import Offer

ORDERS = [(0, 1, 2), (1, 2, 0), (2, 0, 1)]


def random_problem(seed, arrays=6, kernels=7):
    draw = random.Random(seed)
    offers = [
        [Offer(draw.randint(0, 9), {n: draw.choice(ORDERS) for n in scope}) for _ in range(draw.randint(1, 3))]
        for scope in (draw.sample(range(arrays), 3) for _ in range(kernels))
    ]
    return offers, {0: ORDERS[0]}, {n: draw.randint(1, 9) for n in range(arrays)}


def price(offer, chosen, conversions):
    return offer.cycles + sum(conversions[n] for n, order in offer.orders.items() if order != chosen[n])


def solved(kernels, fixed, conversions):
    chosen, taken = layouts.choose_layouts(kernels, fixed, conversions)
    assert all(chosen.get(n, order) == order for n, order in fixed.items())
    assert all(offer in offers for offer, offers in zip(taken, kernels, strict=True))
    return sum(price(offer, chosen, conversions) for offer in taken)


def enumerated(kernels, fixed, conversions):
    options = ([fixed[n]] if n in fixed else ORDERS for n in conversions)
    return min(
        sum(min(price(offer, chosen, conversions) for offer in offers) for offers in kernels)
        for chosen in itertools.product(*options)
    )


@pytest.mark.parametrize("seed", range(20))
def test_it_finds_the_best_layouts(seed):
    assert solved(*random_problem(seed)) == enumerated(*random_problem(seed))


def test_tables_that_are_too_small_cost_little(monkeypatch):
    monkeypatch.setattr(layouts, "_MAX_TABLE", 9)
    problems = [random_problem(seed) for seed in range(20)]
    assert sum(solved(*each) for each in problems) <= 1.05 * sum(enumerated(*each) for each in problems)


def test_a_dense_graph_is_solved_within_the_limit(monkeypatch):
    monkeypatch.setattr(layouts, "_MAX_TABLE", 1 << 10)
    kernels, fixed, conversions = random_problem(0, arrays=60, kernels=200)
    plain = dict.fromkeys(conversions, ORDERS[0])
    assert solved(kernels, fixed, conversions) < sum(min(price(o, plain, conversions) for o in own) for own in kernels)


def test_a_kernel_may_have_hundreds_of_operands():
    producers = [[Offer(5, {n: ORDERS[0]}), Offer(1, {n: ORDERS[1]})] for n in range(300)]
    consumer = [Offer(cycles, dict.fromkeys(range(300), order)) for cycles, order in zip((0, 7), ORDERS, strict=False)]
    assert solved([*producers, consumer], {}, dict.fromkeys(range(300), 3)) == 307
