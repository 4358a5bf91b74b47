"""Finds the ways to read a workload's formulas as those of an intrinsic's meaning, as far as rounding allows."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import combinations, permutations

from tilewright.analysis.flat_nests import FlatNest
from tilewright.ir.bounds import fits_type
from tilewright.ir.dtypes import FLOAT64, is_float, is_integer
from tilewright.ir.expr import Cast, Const, Fold, Load, Op, Select, const, constant_value
from tilewright.ir.index import Expr
from tilewright.ir.reductions import commutes
from tilewright.ir.stmt import Store, variables_of

Pairs = list[tuple[Load | Fold, Expr]]
"""The accesses and the reductions of a meaning, each with what the workload has in its place."""

_NEUTRAL = {"mul": 1, "div": 1, "add": -0.0, "sub": 0, "lshift": 0, "rshift": 0}
"""For some operators, the second operand with which they return the first."""
_OPPOSITE = {"add": "sub", "sub": "add"}
_EXTREMES = {"max": "maximum", "fmax": "maximum", "min": "minimum", "fmin": "minimum"}
_MAX_FACTORS = 5


def factors_of(value: Expr) -> list[Expr]:
    """Lists the factors of a product, however they are grouped. A sign is the factor -1."""
    match value:
        case Op("mul", operands):
            return [factor for operand in operands for factor in factors_of(operand)]
        case Op("neg", (operand,)):
            return [_number(-1, value), *factors_of(operand)]
    return [value]


def product_of(factors: Sequence[Expr]) -> Expr:
    """Multiplies some factors from left to right."""
    return reduce(lambda left, right: Op("mul", (left, right)), factors)


def _number(value: float, like: Expr) -> Expr:
    return const(value, like.dtype)


def _negated(value: Expr) -> Expr:
    match value:
        case Op("neg", (operand,)):
            return operand
        case Const(number):
            return _number(-number, value)
    return Op("neg", (value,))


@dataclass(frozen=True)
class Unifier:
    """Unifies formulas. Commutative operators take their operands in any order, and a scalar may be a neutral one."""

    scalars: Collection[str] = ()
    """The meaning's scalars."""
    rewrites: bool = False
    """Whether to move signs and to regroup products of integers, neither of which changes a bit."""
    fastmath: bool = False
    """Whether to regroup products of floats too, and to move their factors into or out of a sum."""
    strict: bool = False

    def readings(self, meaning: FlatNest, nest: FlatNest) -> Iterator[Pairs]:
        """Yields each way to unify the nest's statements with the meaning's.

        An operand may stand for a whole expression, which a copy could compute. If the meaning widens an integer
        operand, that expression has the wider type, and all its values fit the operand's.
        """

        def parts(stores: Sequence[tuple[Store, Store | None]]) -> list[Expr]:
            return [part for own, init in stores for part in (own.target, own.value, *([init.value] if init else []))]

        wanted = list(zip(meaning.stores, meaning.inits, strict=True))
        for order in permutations(zip(nest.stores, nest.inits, strict=True)):
            if all((a[1] is None) == (b[1] is None) for a, b in zip(wanted, order, strict=True)):
                yield from self._all(parts(wanted), parts(order))

    def _all(self, patterns: Sequence[Expr], values: Sequence[Expr]) -> Iterator[Pairs]:
        if not patterns:
            yield []
            return
        for first in self._one(patterns[0], values[0]):
            for rest in self._all(patterns[1:], values[1:]):
                yield first + rest

    def _one(self, pattern: Expr, value: Expr) -> Iterator[Pairs]:
        if pattern.dtype != value.dtype:
            return
        yield from self._as_written(pattern, value)
        if self.rewrites and (is_float(value.dtype) or is_integer(value.dtype)):
            for other in self._equivalents(pattern, value):
                yield from self._as_written(pattern, other)
        if self.scalars and isinstance(pattern, Op) and pattern.name in _NEUTRAL:
            for rest, scalar in (pattern.operands, pattern.operands[::-1])[: 1 + commutes(pattern)]:
                if self._is_scalar(scalar):
                    yield from self._all((rest, scalar), (value, _number(_NEUTRAL[pattern.name], value)))

    def _is_scalar(self, pattern: Expr) -> bool:
        load = pattern.value if isinstance(pattern, Cast) else pattern
        return isinstance(load, Load) and load.buffer.name in self.scalars

    def _as_written(self, pattern: Expr, value: Expr) -> Iterator[Pairs]:
        match pattern, value:
            case Load() as wanted, _:
                yield [(wanted, value)]
            case Cast(_, Load() as wanted), Cast(_, inner) if wanted.dtype == inner.dtype:
                yield [(wanted, inner)]
            case Cast(_, Load() as wanted), _:
                is_exact = self._is_scalar(wanted) and wanted.dtype == FLOAT64 and is_float(value.dtype)
                if is_exact or fits_type(value, wanted.dtype):
                    yield [(wanted, value)]
            case Op(_, wanted_operands) as op, Op(_, operands) as other if self._are_alike(op, other):
                yield from self._all(wanted_operands, operands)
                if commutes(op) or commutes(other):
                    yield from self._all(wanted_operands, operands[::-1])
            case Fold(combiner, wanted_term) as fold, Fold(other_combiner, term) if combiner == other_combiner:
                yield from ([(fold, value), *pairs] for pairs in self._one(wanted_term, term))
            case (Cast(), Cast()) | (Select(), Select()):
                yield from self._all(
                    *([child for child in side.children() if isinstance(child, Expr)] for side in (pattern, value))
                )
            case _ if pattern == value and not pattern.variables:
                yield []

    def _are_alike(self, first: Op, second: Op) -> bool:
        """Tells whether two operators give the same values. Spellings of a clamp may differ in the sign of a zero."""
        if first.name == second.name:
            return True
        has_zero = is_float(first.dtype) and 0 in map(constant_value, (*first.operands, *second.operands))
        return self.rewrites and _name(first) == _name(second) and not (self.strict and has_zero)

    def _equivalents(self, pattern: Expr, value: Expr) -> Iterator[Expr]:
        """Yields other forms of a value that have the pattern's outermost operator."""
        regroups = self.fastmath or is_integer(value.dtype)
        match pattern, value:
            case Op("add" | "sub" as name), Op(other, (first, second)) if other == _OPPOSITE[name]:
                yield Op(name, (first, _negated(second)))
            case Op("mul"), _:
                yield from _products(value, regroups)
            case Op("neg"), _:
                yield Op("neg", (_negated(value),))
            case Fold("add"), Op("neg", (Fold("add", term) as total,)):
                yield replace(total, term=_negated(term))
            case Fold("add"), Op("mul") if regroups:
                factors = factors_of(value)
                for n, fold in enumerate(factors):
                    if isinstance(fold, Fold) and fold.combiner == "add":
                        yield replace(fold, term=product_of([*factors[:n], *factors[n + 1 :], fold.term]))


def _name(op: Op) -> str:
    """Returns the same name for the maxima, or the minima, that treat these operands alike."""
    if is_integer(op.dtype):
        return _EXTREMES.get(op.name, op.name)
    limit = constant_value(op.operands[-1])
    is_clamp = op.name in ("max", "min") and limit is not None and not math.isnan(limit)
    return _EXTREMES[op.name] if is_clamp else op.name


def _products(value: Expr, regroups: bool) -> Iterator[Expr]:
    """Yields the ways to write a value as a product of two, other than as it is written."""
    match value:
        case Op("neg", (operand,)):
            yield Op("mul", (_number(-1, value), operand))
            if isinstance(operand, Op) and operand.name == "mul":
                first, second = operand.operands
                yield Op("mul", (_negated(first), second))
                yield Op("mul", (first, _negated(second)))
    if not regroups:
        return
    factors = [part for factor in factors_of(value) for part in _with_scales_outside(factor)]
    for count in range(1, len(factors) // 2 + 1 if len(factors) <= _MAX_FACTORS else 0):
        for chosen in combinations(range(len(factors)), count):
            groups = ([f for n, f in enumerate(factors) if (n in chosen) == side] for side in (True, False))
            yield Op("mul", tuple(map(product_of, groups)))


def _with_scales_outside(value: Expr) -> list[Expr]:
    """Returns the factors that all terms of a sum share, and then the sum of the others."""
    if not isinstance(value, Fold) or value.combiner != "add":
        return [value]
    factors = factors_of(value.term)
    shared = [factor for factor in factors if factor.variables.isdisjoint(variables_of(value.axes))]
    own = [factor for factor in factors if factor not in shared]
    return [*shared, replace(value, term=product_of(own))] if shared and own else [value]
