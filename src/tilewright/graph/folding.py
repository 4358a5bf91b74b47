"""Constant folding: evaluates a formula while compiling, for all its elements at once."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.ir.calls import Array
from tilewright.ir.dtypes import FLOAT64, is_float
from tilewright.ir.evaluator import Evaluator, Points, grid
from tilewright.ir.expr import Load, constant_value
from tilewright.ir.index import Expr
from tilewright.ir.operators import reducing_ufunc
from tilewright.ir.reductions import starting_value


def evaluated(
    formula: Expr, shape: Sequence[int], combiner: str | None, depths: Sequence[int], arrays: Mapping[str, Array]
) -> Array:
    """Computes a value's elements. With a `combiner`, each reduces the formula over loops of the extents `depths`."""
    loops = {f"i{axis}": range(extent) for axis, extent in enumerate(shape)}
    loops |= {f"k{axis}": range(extent) for axis, extent in enumerate(depths)}
    with np.errstate(all="ignore"):
        terms = np.broadcast_to(_OnConstants(arrays).value(formula, grid(loops)), (*shape, *depths))
        if combiner:
            start = constant_value(starting_value(combiner, formula))
            # NumPy's sums are pairwise only along the last axis.
            wide = FLOAT64 if combiner == "add" and is_float(formula.dtype) else formula.dtype
            reduced = tuple(range(len(shape), terms.ndim))
            terms = reducing_ufunc(combiner).reduce(terms, reduced, wide, initial=start).astype(formula.dtype)
    return np.asarray(terms)


class _OnConstants(Evaluator):
    """Loads from the arrays of constants. An inactive point reads the nearest element."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._arrays = arrays

    def load(self, load: Load, points: Points, active: Any) -> Any:
        array = self._arrays[load.buffer.name]
        indices = [self.value(value, points, active) for value in load.indices]
        if not array.size:
            return array.dtype.type(0)
        return array[tuple(np.clip(value, 0, extent - 1) for value, extent in zip(indices, array.shape, strict=True))]
