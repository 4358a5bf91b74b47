"""Constant folding agrees with plain NumPy, whichever way it indexes and reduces."""

import itertools
import random

import numpy as np
import pytest

from tilewright.graph.folding import evaluated
from tilewright.ir.buffer import Buffer
from tilewright.ir.expr import Load
from tilewright.ir.index import evaluate, index


@pytest.mark.parametrize("depths", [(), (0,), (1,), (3,), (2, 3), (9,)])
def test_random_subscripts(depths):
    draw, shape = random.Random(str(depths)), (4, 1, 3)
    array = np.random.default_rng(0).integers(-99, 99, (4, 3, 1, 13))
    buffer = Buffer("c", array.dtype, tuple(map(index, array.shape)))
    names = ["i0", "i1", "i2", *(f"k{n}" for n in range(len(depths)))]
    for combiner in ("add", "max") * 15 if depths else [None] * 30:
        terms = [draw.sample(names, draw.choice([0, 1, 1, 1, 2])) for _ in array.shape]
        indices = [
            sum(map(index, own), index(draw.randrange(2))) % n for own, n in zip(terms, array.shape, strict=True)
        ]
        elements = np.zeros((*shape, *depths), array.dtype)
        for point in itertools.product(*map(range, elements.shape)):
            elements[point] = array[tuple(evaluate(each, dict(zip(names, point, strict=True))) for each in indices)]
        rows = elements.reshape(*shape, int(np.prod(depths)))
        expected = rows.max(-1, initial=-(2**63)) if combiner == "max" else rows.sum(-1)
        assert np.array_equal(evaluated(Load(buffer, tuple(indices)), shape, combiner, depths, {"c": array}), expected)
