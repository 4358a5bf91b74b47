"""Folds arithmetic on symbolic sizes, such as a model does on the result of `Shape`, into index expressions.

It is constant folding for the small values that depend on sizes and on nothing else. Each element is an expression
without loads, and an integer one is an `Index` wherever the index algebra can express it.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from typing import Any

import numpy as np

from tilewright.arrays.shapes import raveled
from tilewright.graph.sizes import GraphSizes
from tilewright.ir.bounds import interval, simplify
from tilewright.ir.conditions import holds_at, is_on_sizes
from tilewright.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType, is_float, is_integer, limits
from tilewright.ir.evaluator import value_at
from tilewright.ir.expr import (
    Cast,
    Const,
    Load,
    Op,
    Select,
    at_least,
    cast_to,
    conjunction,
    const,
    constant_value,
    disjunction,
    equal,
    in_range,
    less,
    negation,
    select,
)
from tilewright.ir.index import ZERO, Expr, Index, ceil_div, exact_quotient, greatest, has_data, index, least
from tilewright.ir.node import find
from tilewright.ir.substitute import fold, substitute

MAX_TERMS = 64
"""The most evaluations of a formula that are folded. Shapes, pads and slices need far fewer."""

_MAX_FACTOR = 1 << 32
"""A size times more than this may wrap, which an index does not."""
_EXACT_FLOATS = {FLOAT32: 1 << 24, FLOAT64: 1 << 53}
_ON_INDICES: dict[str, Callable[..., Expr]] = {
    "add": Index.__add__,
    "sub": Index.__sub__,
    "neg": Index.__neg__,
    "mul": Index.__mul__,
    "abs": lambda a: greatest(a, -a),
    "min": least,
    "max": greatest,
    "lt": less,
    "le": lambda a, b: at_least(b, a),
    "gt": lambda a, b: less(b, a),
    "ge": at_least,
    "eq": equal,
    "ne": lambda a, b: negation(equal(a, b)),
}
_ON_CONDITIONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "bitand": lambda a, b: conjunction([a, b]),
    "bitor": lambda a, b: disjunction([a, b]),
    "ne": lambda a, b: disjunction([conjunction([a, negation(b)]), conjunction([negation(a), b])]),
}


class _NotFolded(Exception):
    """Gives up on a formula that reads at a position which depends on sizes."""


def folded_elements(
    formula: Expr,
    shape: Sequence[int],
    combiner: str | None,
    depths: Sequence[int],
    read: Callable[[str, Sequence[int]], Expr],
    sizes: GraphSizes,
) -> list[Expr] | None:
    """Computes a value's elements in row-major order, as `evaluated` does. `read` gives an operand's element."""
    folder = _Folder(sizes, read)

    def term(at: Sequence[int], step: Sequence[int]) -> Expr:
        loops = {f"{stem}{axis}": index(n) for stem, own in (("i", at), ("k", step)) for axis, n in enumerate(own)}
        return folder.folded(substitute(formula, loops))

    try:
        rows = ([term(at, step) for step in np.ndindex(*depths)] for at in product(*map(range, shape)))
        return [reduce(lambda a, b: folder.folded(Op(str(combiner), (a, b))), row) for row in rows]
    except _NotFolded:
        return None


def chosen_by(at: Sequence[Index], shape: Sequence[Index], elements: Sequence[Expr]) -> Expr:
    """Returns the expression that picks one of the elements of an array."""
    position = raveled(at, shape)
    result = elements[-1]
    for number in reversed(range(len(elements) - 1)):
        result = select(less(position, number + 1), elements[number], result)
    return result


def as_extent(element: Expr, sizes: GraphSizes) -> Index | None:
    """Returns a folded integer as an index, if it has one. Each choice in it is made as for the hints, and required."""

    def decided(node: Any) -> Any:
        if isinstance(node, Expr) and node.dtype == BOOL and is_on_sizes(node, sizes.hints):
            holds = holds_at(node, sizes.hints)
            sizes.assume(node if holds else negation(node))
            return Const(holds, BOOL)
        if isinstance(node, Select) and isinstance(test := folder.folded(decided(node.condition)), Const):
            return decided(node.then if test.value else node.otherwise)
        return folder.folded(node.map(decided))

    folder = _Folder(sizes, None)
    found = folder.folded(cast_to(INT64, element if isinstance(element, Index) else decided(element)))
    return found if isinstance(found, Index) and not has_data(found) else None


class _Folder:
    """Rewrites expressions from their leaves up. An integer of another type than int64 is a cast of an index."""

    def __init__(self, sizes: GraphSizes, read: Callable[[str, Sequence[int]], Expr] | None) -> None:
        self._sizes = sizes
        self._read = read

    def folded(self, node: Any) -> Expr:
        if isinstance(node, Select) and isinstance(test := self.folded(node.condition), Const):
            return self.folded(node.then if test.value else node.otherwise)
        node = fold(node.map(self.folded))
        if isinstance(node, Load):
            if not self._read or any(at.terms for at in node.indices):
                raise _NotFolded
            return self._read(node.buffer.name, [at.offset for at in node.indices])
        if not node.variables and not find(Load, node):
            with np.errstate(all="ignore"):
                return const(value_at(node, {}), node.dtype)
        return simplify(self._on_indices(node), self._sizes.ranges)

    def _on_indices(self, node: Expr) -> Expr:
        match node:
            case Op(name, (a, b)) if a.dtype == BOOL and name in _ON_CONDITIONS:
                return _ON_CONDITIONS[name](a, b)
            case Op(name, operands) if is_integer(operands[0].dtype):
                result = self._applied(name, [own for each in operands if (own := self._integer(each)) is not None])
                return node if result is None or None in map(self._integer, operands) else cast_to(node.dtype, result)
            case Cast(dtype, inner) if is_integer(dtype):
                whole = self._rounded(inner) if is_float(inner.dtype) else self._integer(inner)
                return node if whole is None else cast_to(dtype, whole)
        return node

    def _applied(self, name: str, operands: Sequence[Index]) -> Expr | None:
        match name, operands:
            case "floordiv" | "mod", [a, b]:
                if not self._requires(at_least(b, 1)):
                    return None
                whole = exact_quotient(a, b)
                if whole is not None:
                    return whole if name == "floordiv" else ZERO
                return a // b if name == "floordiv" else a % b
            case "mul", [a, b] if max(abs(a.offset), abs(b.offset)) > _MAX_FACTOR:
                return None
            case ("neg" | "abs", [_]) | (_, [_, _]) if name in _ON_INDICES:
                return _ON_INDICES[name](*operands)
        return None

    def _requires(self, claim: Expr) -> bool:
        """Requires a claim if it holds at the hints, and says whether it does."""
        if holds := holds_at(claim, self._sizes.hints):
            self._sizes.assume(claim)
        return holds

    def _fits(self, value: Index, low: int, high: int) -> bool:
        least, most = interval(value, self._sizes.ranges)
        return (low <= least and most <= high) or self._requires(conjunction(in_range(value, low, high + 1)))

    def _integer(self, value: Expr) -> Index | None:
        match value:
            case Index() if not has_data(value):
                return value
            case Const(number, dtype) if is_integer(dtype) and number <= limits(INT64)[1]:
                return index(int(number))
            case Cast(dtype, Index() as inner) if is_integer(dtype) and not has_data(inner):
                return inner if self._fits(inner, *map(int, limits(dtype))) else None
        return None

    def _rounded(self, value: Expr) -> Index | None:
        """Converts a float to an integer, where that is exactly a quotient of a size by a number."""
        rounding = "trunc"
        if isinstance(value, Op) and value.name in ("floor", "ceil"):
            rounding, (value,) = value.name, value.operands
        if not (fraction := self._fraction(value, value.dtype, is_last=True)):
            return None
        top, bottom = fraction
        if rounding == "trunc" and bottom > 1 and not self._requires(at_least(top, 0)):
            return None
        return ceil_div(top, bottom) if rounding == "ceil" else top // bottom

    def _fraction(self, value: Expr, dtype: DType, is_last: bool = False) -> tuple[Index, int] | None:
        """Returns the numerator and the denominator of a float that is computed without rounding.

        The last step may be a division that rounds, since that never reaches the next integer.
        """
        found = None
        match value:
            case Const(number) if np.isfinite(number):
                top, bottom = float(number).as_integer_ratio()
                found = index(top), bottom
            case Cast(_, inner) if is_float(inner.dtype):
                found = self._fraction(inner, inner.dtype)
            case Cast(_, inner) if (whole := self._integer(inner)) is not None:
                found = whole, 1
            case Op("floor" | "ceil") if (whole := self._rounded(value)) is not None:
                found = whole, 1
            case Op("add" | "sub" | "mul" | "div" as name, (first, second)):
                if (a := self._fraction(first, dtype)) and (b := self._fraction(second, dtype)):
                    found = _combined(name, a, b, is_last)
        exact = _EXACT_FLOATS.get(dtype, 0)
        return found if found and found[1] < exact and self._fits(found[0], -exact, exact) else None


def _combined(name: str, a: tuple[Index, int], b: tuple[Index, int], may_round: bool) -> tuple[Index, int] | None:
    if name == "mul":
        return a[0] * b[0], a[1] * b[1]
    if name != "div":
        bottom = max(a[1], b[1])  # both are powers of two
        return a[0] * (bottom // a[1]) + b[0] * (bottom // b[1] * (1 if name == "add" else -1)), bottom
    divisor = constant_value(b[0])
    is_exact = isinstance(divisor, int) and divisor > 0 and (may_round or divisor.bit_count() == 1)
    return (a[0] * b[1], a[1] * b[0].offset) if is_exact else None
