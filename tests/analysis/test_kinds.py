"""The kinds of a block's iterators, against an enumeration of its instances."""

import itertools
import random

import pytest

from tilewright.analysis.kinds import kind_conflict, with_kinds
from tilewright.ir.buffer import Buffer
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.expr import TRUE, Load, Op, at_least, conjunction, conjuncts, const, equal
from tilewright.ir.index import ZERO, evaluate, index
from tilewright.ir.stmt import Block, Iterator, Store
from tilewright.ir.substitute import substitute

NAMES = "ijk"
ARRAY = Buffer("A", FLOAT32, (index(99), index(99)))


def random_index(rng):
    return sum((index(name) * rng.choice([0, 0, 0, 1, 1, -1, 3]) for name in NAMES), index(rng.randrange(2)))


def random_block(rng):
    """Returns an accumulation under a random condition, whose term may read the target's array."""
    iterators = tuple(Iterator(name, ZERO, index(rng.choice([1, 2, 3, 3])), index(name)) for name in NAMES)
    target, other = (Load(ARRAY, (random_index(rng), random_index(rng))) for _ in range(2))
    term = other if rng.random() < 0.4 else const(1, FLOAT32)
    domain = conjuncts(*(rng.choice([at_least, equal])(random_index(rng), 1) for _ in range(rng.randrange(2))))
    return Block("b", iterators, (Store(ARRAY, target.indices, Op("add", (target, term))),), domain)


def enumerated_kind(block, name):
    box = itertools.product(*(range(iterator.stop.offset) for iterator in block.iterators))
    points = [dict(zip(NAMES, values, strict=True)) for values in box]
    points = [p for p in points if substitute(conjunction(block.domain), {n: index(p[n]) for n in p}) == TRUE]
    apart = [(first, second) for first in points for second in points if first[name] != second[name]]

    def meets_target(load):
        sides = list(zip(block.store.indices, load.indices, strict=True))
        return any(all(evaluate(a, first) == evaluate(b, second) for a, b in sides) for first, second in apart)

    target, term = block.store.value.operands
    if isinstance(term, Load) and meets_target(term):
        return "ordered"
    return "reduce" if meets_target(target) else "spatial"


@pytest.mark.parametrize("seed", range(4))
def test_each_iterator_gets_the_strongest_kind_that_holds(seed):
    rng = random.Random(seed)
    for _ in range(100):
        block = with_kinds(random_block(rng))
        for iterator in block.iterators:
            assert iterator.kind == enumerated_kind(block, iterator.name), block
            assert (kind_conflict(block, iterator.name, "spatial") is None) == (iterator.kind == "spatial")
            assert (kind_conflict(block, iterator.name, "reduce") is None) == (iterator.kind != "ordered")
