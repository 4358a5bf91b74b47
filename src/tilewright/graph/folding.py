"""Evaluating a formula while compiling, for all its elements at once."""

from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from tilewright.ir.calls import Array
from tilewright.ir.dtypes import FLOAT64, is_float
from tilewright.ir.expr import Cast, Const, Constraint, Junction, Load, Op, Select, Within, const, constant_value
from tilewright.ir.index import Atom, Expr, Index
from tilewright.ir.operators import INDEX_FORMS, folding, on_arrays
from tilewright.ir.reductions import Reduction


def starting_value(combiner: str, term: Expr) -> Expr:
    return const(0, term.dtype) if combiner == "add" else Reduction(combiner, term).identity


def evaluated(
    formula: Expr, shape: Sequence[int], combiner: str | None, depths: Sequence[int], arrays: Mapping[str, Array]
) -> Array:
    names = [*(f"i{axis}" for axis in range(len(shape))), *(f"k{axis}" for axis in range(len(depths)))]
    grid = dict(zip(names, np.ix_(*map(np.arange, (*shape, *depths))), strict=True))
    with np.errstate(all="ignore"):
        terms = np.broadcast_to(_Evaluation(grid, arrays).value(formula, True), (*shape, *depths))
        if combiner:
            start, steps = constant_value(starting_value(combiner, formula)), tuple(range(len(shape), terms.ndim))
            # NumPy's sums are pairwise only along the last axis.
            wide = FLOAT64 if combiner == "add" and is_float(formula.dtype) else formula.dtype
            terms = folding(combiner).reduce(terms, steps, wide, initial=start).astype(formula.dtype)
    return np.asarray(terms)


class _Evaluation:
    """Both sides of a choice are computed. `active` says where the result of one is wanted."""

    def __init__(self, grid: Mapping[str, Array], arrays: Mapping[str, Array]) -> None:
        self._grid, self._arrays = grid, arrays

    def value(self, expr: Expr, active: Any) -> Any:
        match expr:
            case Index(terms, offset):
                return sum((factor * self._atom(atom, active) for atom, factor in terms), np.int64(offset))
            case Const(number, dtype):
                return dtype.type(number)
            case Load(buffer, indices):
                array = self._arrays[buffer.name]
                if not array.size:
                    return [self.value(value, active) for value in indices] and np.zeros((), array.dtype)
                places = zip(indices, array.shape, strict=True)
                return array[tuple(np.clip(self.value(value, active), 0, extent - 1) for value, extent in places)]
            case Cast(dtype, inner):
                return np.asarray(self.value(inner, active)).astype(dtype)
            case Op(name, operands):
                meaning = partial(on_arrays, name)
                return np.asarray(meaning(*(self.value(operand, active) for operand in operands)), expr.dtype)
            case Select(condition, then, otherwise):
                test = np.asarray(self.value(condition, active))
                return np.where(test, self.value(then, active & test), self.value(otherwise, active & ~test))
            case Constraint(inner, equality):
                return self.value(inner, active) == 0 if equality else self.value(inner, active) >= 0
            case Junction(word, operands):
                combine = np.logical_and if word == "and" else np.logical_or
                return reduce(combine, (self.value(operand, active) for operand in operands))
            case Within(inner, low, high, failure):
                result = self.value(inner, active)
                if np.any(active & ((result < self.value(low, active)) | (result > self.value(high, active)))):
                    raise failure.exception()
                return result
        raise TypeError(f"cannot evaluate {expr!r}")

    def _atom(self, atom: Atom, active: Any) -> Any:
        if isinstance(atom, str):
            return self._grid[atom]
        operands = [self.value(operand, active) for operand in atom.operands]
        return operands[0] if atom.form == "data" else reduce(INDEX_FORMS[atom.form], operands)
