"""Constant folding: evaluates a formula while compiling, for all its elements at once."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.ir.arguments import Array
from tilewright.ir.dtypes import FLOAT64, is_float
from tilewright.ir.evaluator import Evaluator, Points, grid
from tilewright.ir.expr import Load, constant_value
from tilewright.ir.index import Expr
from tilewright.ir.operators import reducing_ufunc
from tilewright.ir.reductions import starting_value

_MAX_SHORT_REDUCTION = 7
"""NumPy reduces a short last axis ten times slower than it combines as many whole arrays."""


def evaluated(
    formula: Expr, shape: Sequence[int], combiner: str | None, depths: Sequence[int], arrays: Mapping[str, Array]
) -> Array:
    """Computes a value's elements. With a `combiner`, each reduces the formula over loops of the extents `depths`."""
    loops = {f"i{axis}": range(extent) for axis, extent in enumerate(shape)}
    steps = {f"k{axis}": range(extent) for axis, extent in enumerate(depths)}
    evaluator = _OnConstants(arrays)
    with np.errstate(all="ignore"):
        if not combiner:
            return np.broadcast_to(evaluator.value(formula, grid(loops)), shape)
        start = constant_value(starting_value(combiner, formula))
        combine = reducing_ufunc(combiner)
        # NumPy's sums are pairwise only along the last axis.
        wide = FLOAT64 if combiner == "add" and is_float(formula.dtype) else formula.dtype
        if math.prod(depths) <= _MAX_SHORT_REDUCTION:
            total = np.full(shape, start, wide)
            for step in np.ndindex(*depths):
                points = grid(loops) | dict(zip(steps, map(np.int64, step), strict=True))
                combine(total, evaluator.value(formula, points), out=total, dtype=wide)
        else:
            terms = np.broadcast_to(evaluator.value(formula, grid(loops | steps)), (*shape, *depths))
            total = combine.reduce(terms, tuple(range(len(shape), terms.ndim)), wide, initial=start)
        return np.asarray(total).astype(formula.dtype)


class _OnConstants(Evaluator):
    """Loads from the arrays of constants. An inactive point reads the nearest element."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._arrays = arrays

    def load(self, load: Load, points: Points, active: Any) -> Any:
        array = self._arrays[load.buffer.name]
        indices = [self.value(value, points, active) for value in load.indices]
        if not array.size:
            return array.dtype.type(0)
        return _gather(array, [np.clip(value, 0, n - 1) for value, n in zip(indices, array.shape, strict=True)])


def _gather(array: Array, indices: Sequence[Any]) -> Any:
    """Returns `array[*indices]`. Where each index follows a loop of its own, it copies whole rows or nothing at all."""
    loops = [[loop for loop, extent in enumerate(np.shape(value)) if extent != 1] for value in indices]
    followed = [loop for own in loops for loop in own]
    if not followed or len(set(followed)) < len(followed) or any(len(own) > 1 for own in loops):
        return array[tuple(indices)]
    for axis, value in enumerate(map(np.ravel, indices)):
        if not np.array_equal(value, np.arange(array.shape[axis])):
            array = array.take(value, axis)
    order = sorted(range(array.ndim), key=loops.__getitem__)
    return array.transpose(order).reshape(np.broadcast_shapes(*map(np.shape, indices)))
