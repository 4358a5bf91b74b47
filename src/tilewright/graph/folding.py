"""Constant folding: evaluates a formula while compiling, for all its elements at once."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.ir.arguments import Array
from tilewright.ir.dtypes import FLOAT64, is_float
from tilewright.ir.evaluator import Evaluator, Points, grid
from tilewright.ir.expr import Load, Op, constant_value
from tilewright.ir.index import Expr
from tilewright.ir.node import find
from tilewright.ir.operators import reducing_ufunc
from tilewright.ir.reductions import starting_value

_MAX_SHORT_REDUCTION = 7
"""NumPy reduces a short last axis ten times slower than it combines as many whole arrays."""
_MAX_GATHERED = 1 << 22
"""A reduction that would read more elements at once is computed in parts."""
_MIN_PRODUCT_TERMS = 1 << 14
"""From so many terms on, a sum of products is left to NumPy's matrix product."""

Box = Mapping[str, range]


def evaluated(
    formula: Expr, shape: Sequence[int], combiner: str | None, depths: Sequence[int], arrays: Mapping[str, Array]
) -> Array:
    """Computes a value's elements. With a `combiner`, each reduces the formula over loops of the extents `depths`."""
    loops = {f"i{axis}": range(extent) for axis, extent in enumerate(shape)}
    steps = {f"k{axis}": range(extent) for axis, extent in enumerate(depths)}
    if 0 in shape:
        return np.empty(shape, formula.dtype)
    with np.errstate(all="ignore"):
        if not combiner:
            return np.broadcast_to(_OnConstants(arrays).value(formula, grid(loops)), shape)
        return _in_parts(formula, combiner, loops, steps, _OnConstants(arrays))


def _in_parts(formula: Expr, combiner: str, loops: Box, steps: Box, evaluator: Evaluator) -> Array:
    """Reduces a formula. It halves the result until no load gathers too much."""
    extents = {name: len(values) for name, values in {**loops, **steps}.items()}
    for load in find(Load, formula):
        own = [name for name in loops if name in load.variables and extents[name] > 1]
        if own and math.prod(extents[name] for name in load.variables) > _MAX_GATHERED:
            name = max(own, key=extents.__getitem__)
            halves = loops[name][: extents[name] // 2], loops[name][extents[name] // 2 :]
            parts = [_in_parts(formula, combiner, {**loops, name: half}, steps, evaluator) for half in halves]
            return np.concatenate(parts, list(loops).index(name))
    return np.asarray(_reduced(formula, combiner, loops, steps, evaluator)).astype(formula.dtype)


def _reduced(formula: Expr, combiner: str, loops: Box, steps: Box, evaluator: Evaluator) -> Any:
    shape, depths = ([len(values) for values in box.values()] for box in (loops, steps))
    start = constant_value(starting_value(combiner, formula))
    combine = reducing_ufunc(combiner)
    # NumPy's sums are pairwise only along the last axis.
    wide = FLOAT64 if combiner == "add" and is_float(formula.dtype) else formula.dtype
    if math.prod(depths) <= _MAX_SHORT_REDUCTION:
        total = np.full(shape, start, wide)
        for step in np.ndindex(*depths):
            points = grid(loops) | dict(zip(steps, map(np.int64, step), strict=True))
            combine(total, evaluator.value(formula, points), out=total, dtype=wide)
        return total
    points = grid({**loops, **steps})
    is_long = math.prod(shape + depths) >= _MIN_PRODUCT_TERMS
    if is_long and isinstance(formula, Op) and (combiner, formula.name) == ("add", "mul"):
        first, second = (np.asarray(evaluator.value(factor, points), wide) for factor in formula.operands)
        if np.broadcast_shapes(first.shape, second.shape) == (*shape, *depths) and first.ndim == second.ndim:
            own = [[axis for axis, extent in enumerate(factor.shape) if extent != 1] for factor in (first, second)]
            kept = [axis for axis, extent in enumerate(shape) if extent != 1]
            return np.einsum(first.squeeze(), own[0], second.squeeze(), own[1], kept, optimize=True).reshape(shape)
    terms = np.broadcast_to(evaluator.value(formula, points), (*shape, *depths))
    return combine.reduce(terms, tuple(range(len(shape), terms.ndim)), wide, initial=start)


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
    """Returns `array[*indices]`. An axis that a loop of its own runs through is sliced, and so moves as a whole."""
    loops = [[loop for loop, extent in enumerate(np.shape(value)) if extent != 1] for value in indices]
    followed = [loop for own in loops for loop in own]
    slices = {}
    for axis, (own, value) in enumerate(zip(loops, map(np.ravel, indices), strict=True)):
        if len(own) == 1 and followed.count(own[0]) == 1 and np.all(np.diff(value) == 1):
            slices[axis] = slice(value[0], value[-1] + 1)
    if not slices:
        return array[tuple(indices)]
    picked = [axis for axis in range(array.ndim) if axis not in slices]
    picks = map(np.squeeze, np.broadcast_arrays(*(indices[axis] for axis in picked)))
    key: list[Any] = [*(pick[()] for pick in picks), *slices.values()]
    found = array.transpose(*picked, *slices)[tuple(key)]
    order = [*sorted({loop for axis in picked for loop in loops[axis]}), *(loops[axis][0] for axis in slices)]
    return found.transpose(np.argsort(order)).reshape(np.broadcast_shapes(*map(np.shape, indices)))
