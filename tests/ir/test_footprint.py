"""The symbolic footprint holds every element that is touched, and the numeric one is close to their number."""

import itertools

import numpy as np
import pytest

import tilewright as tw
from tilewright.ir.evaluator import grid, value_at
from tilewright.ir.footprint import footprint, numeric_boxes, outer_ranges
from tilewright.ir.index import evaluate
from tilewright.ir.sites import accesses_to

from oracle import define

SUBSCRIPTS = [
    "i + j",
    "3 * i + j + 2",
    "8 * t + i",
    "(8 * t + i) // 3",
    "(t + j) % 50",
    "40 - i - 2 * j",
    "max(i - 2, 0)",
]
EXTENTS = {"t": 4, "i": 8, "j": 5}


@pytest.mark.parametrize("subscript, depth", list(itertools.product(SUBSCRIPTS, range(3))))
def test_against_enumeration(subscript, depth):
    text = f"def f(X, Y):\n    for t, i, j in np.ndindex(Y.shape):\n        Y[t, i, j] = X[{subscript}]"
    program = tw.program(define(text), tw.Tensor((64,)), tw.Tensor(tuple(EXTENTS.values())))
    (access,) = accesses_to(program, "X")
    outer = dict.fromkeys(list(EXTENTS)[:depth], 2)
    inner = {name: extent for name, extent in EXTENTS.items() if name not in outer}
    touched = value_at(access.indices[0], outer | grid({name: range(extent) for name, extent in inner.items()}))

    (span,) = footprint([access], outer_ranges(access, depth))
    assert evaluate(span.low, outer) <= touched.min() <= touched.max() <= evaluate(span.high, outer)
    assert np.ptp(touched) < span.extent.constant

    ((_, box),) = numeric_boxes([access], lambda extent: extent.constant)
    assert 0 <= box.extents(inner)[0] - (np.ptp(touched) + 1) <= 2
