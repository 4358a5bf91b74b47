"""Evaluates expressions with NumPy, at one point or at a whole grid of points at once.

The reference interpreter, constant folding, the simulator of accelerators and the reports all evaluate through this
file. They differ only in where loads come from.
"""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np

from tilewright.ir.dtypes import INT64, limits
from tilewright.ir.expr import Cast, Const, Constraint, Exact, Junction, Load, Op, Select, Within
from tilewright.ir.index import Atom, Expr, Index
from tilewright.ir.operators import EXACT_OPERATORS, OPERATORS

Points = Mapping[str, Any]
"""The value of each variable: an integer, or an array of them. The arrays broadcast against each other."""

_INDEX_FORMS: dict[str, Any] = {
    "//": lambda dividend, divisor: dividend // np.maximum(divisor, 1),
    "%": lambda dividend, divisor: dividend % np.maximum(divisor, 1),
    "*": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}


def grid(ranges: Mapping[str, range]) -> dict[str, Any]:
    """Gives each variable an axis of its own, so that together they cover a box."""
    axes = np.ix_(*(np.arange(values.start, values.stop) for values in ranges.values()))
    return dict(zip(ranges, axes, strict=True))


def value_at(expr: Expr, points: Points) -> Any:
    """Evaluates an expression that has no loads."""
    return Evaluator().value(expr, points)


class Evaluator:
    """Evaluates expressions. A subclass says how to load.

    Where the points disagree about a condition, both sides of it are computed. `active` is then the mask of the points
    that need the result, and None stands for all points.
    """

    def load(self, load: Load, points: Points, active: Any) -> Any:
        """Returns the elements that a load reads. Its indices may be out of range at points that are not active."""
        raise TypeError(f"there is no memory to load {load.buffer.name} from")

    def short_circuits(self, expr: Select | Junction) -> bool:
        """Whether the operands of a select, `and` or `or` are evaluated only where they are needed."""
        return True

    def apply(self, op: Op, operands: list[Any]) -> Any:
        """Applies an operator to its operands' values."""
        return OPERATORS[op.name].meaning(*operands)

    def value(self, expr: Expr, points: Points, active: Any = None) -> Any:
        """Returns a NumPy scalar, or an array that broadcasts against the points."""
        match expr:
            case Index(terms, offset):
                return sum((factor * self._atom(atom, points, active) for atom, factor in terms), np.int64(offset))
            case Const(number, dtype):
                return dtype.type(number)
            case Load():
                return self.load(expr, points, active)
            case Cast(dtype, inner):
                return self.value(inner, points, active).astype(dtype)
            case Op(_, operands):
                return self.apply(expr, [self.value(operand, points, active) for operand in operands])
            case Select():
                return self._select(expr, points, active)
            case Junction():
                return self._junction(expr, points, active)
            case Constraint(inner, equality):
                number = self.value(inner, points, active)
                return number == 0 if equality else number >= 0
            case Within(inner, low, high, failure):
                result, least, most = (self.value(part, points, active) for part in (inner, low, high))
                if np.any(_within(active, ~((least <= result) & (result <= most)))):
                    raise failure.exception()
                return result
            case Exact(name, operands, failure):
                exact = np.frompyfunc(EXACT_OPERATORS[name], 2, 1)
                result = np.asarray(exact(*(self.value(operand, points, active) for operand in operands)), object)
                overflows = (result < limits(INT64)[0]) | (result > limits(INT64)[1])
                if np.any(_within(active, overflows)):
                    raise failure.exception()
                return np.where(overflows, 0, result).astype(INT64)[()]
        raise TypeError(f"cannot evaluate {expr!r}")

    def _atom(self, atom: Atom, points: Points, active: Any) -> Any:
        if isinstance(atom, str):
            return points[atom]
        operands = [self.value(operand, points, active) for operand in atom.operands]
        return operands[0].astype(INT64) if atom.form == "data" else reduce(_INDEX_FORMS[atom.form], operands)

    def _select(self, expr: Select, points: Points, active: Any) -> Any:
        test = self.value(expr.condition, points, active)
        if not self.short_circuits(expr):
            return np.where(test, self.value(expr.then, points, active), self.value(expr.otherwise, points, active))
        if not test.ndim:
            return self.value(expr.then if test else expr.otherwise, points, active)
        then = self.value(expr.then, points, _within(active, test))
        return np.where(test, then, self.value(expr.otherwise, points, _within(active, ~test)))

    def _junction(self, expr: Junction, points: Points, active: Any) -> Any:
        is_and = expr.word == "and"
        undecided: Any = np.True_
        for operand in expr.operands:
            test = self.value(operand, points, active)
            undecided = undecided & (test if is_and else ~test)
            if self.short_circuits(expr):
                if undecided.ndim:
                    active = _within(active, undecided)
                elif not undecided:
                    break
        return undecided if is_and else ~undecided


def _within(active: Any, mask: Any) -> Any:
    return mask if active is None else active & mask
