"""Value expressions and conditions. Every conversion is an explicit `Cast`."""

import math
from collections.abc import Iterable
from typing import Any, Literal, Self

import numpy as np

from tilewright import errors
from tilewright.ir.buffer import Buffer
from tilewright.ir.caching import lazy_property, memoized, remembered
from tilewright.ir.dtypes import BOOL, INT64, DType, is_float
from tilewright.ir.index import Expr, Index, index
from tilewright.ir.node import Node
from tilewright.ir.operators import OPERATORS
from tilewright.ir.records import Interned, intern, record

FailureKind = Literal["index", "range", "division", "assert"]
FAILURES: dict[FailureKind, type[errors.Error]] = {
    "index": errors.BoundsError,
    "range": errors.RangeError,
    "division": errors.DivisionError,
    "assert": errors.KernelAssertionError,
}


@record
class Failure(Interned):
    """An error that a running kernel can report."""

    kind: FailureKind
    message: str

    def exception(self) -> errors.Error:
        return FAILURES[self.kind](self.message)


@record
class Const(Expr):
    """Made by `const`. An int64 constant is an `Index` instead."""

    value: bool | int | float
    type: DType

    def __new__(cls, value: bool | int | float, type: DType) -> Self:
        """Skips the cache of recent records, which compares numbers as Python does."""
        return intern(cls, value, type)  # type: ignore[no-any-return]

    @property
    def dtype(self) -> DType:
        return self.type

    def identity(self) -> tuple[object, ...]:
        """Keeps -0.0 apart from 0.0 and True apart from 1. A NaN equals any other of its sign."""
        return repr(self.value), math.copysign(1, self.value), self.type


@record
class Load(Expr):
    """An element of a buffer. Indices are always inside the buffer's shape."""

    buffer: Buffer
    indices: tuple[Index, ...]

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype


@record
class Cast(Expr):
    """NumPy's `astype`. A float outside an integer type's range gives an unspecified value."""

    type: DType
    value: Expr

    @property
    def dtype(self) -> DType:
        return self.type


@record
class Op(Expr):
    """One of `OPERATORS`."""

    name: str
    operands: tuple[Expr, ...]

    @lazy_property
    def dtype(self) -> DType:
        return BOOL if OPERATORS[self.name].predicate else self.operands[0].dtype


@record
class Select(Expr):
    """Evaluates only the side that it picks."""

    condition: Expr
    then: Expr
    otherwise: Expr

    @property
    def dtype(self) -> DType:
        return self.then.dtype


@record
class Within(Expr):
    """`value` if `low <= value <= high`; otherwise the kernel stops. All three have one type."""

    value: Expr
    low: Expr
    high: Expr
    failure: Failure

    @property
    def dtype(self) -> DType:
        return self.value.dtype


@record
class Exact(Expr):
    """One of `EXACT_OPERATORS` on int64; the kernel stops if the result does not fit."""

    name: str
    operands: tuple[Expr, ...]
    failure: Failure

    @property
    def dtype(self) -> DType:
        return INT64


@record
class Constraint(Expr):
    """`index >= 0`, or `index == 0`. Made by `at_least`, `less` and `equal`."""

    index: Index
    equality: bool = False

    @property
    def dtype(self) -> DType:
        return BOOL


@record
class Junction(Expr):
    """`and` or `or` over bools, left to right, stopping early. Made by `conjunction` and `disjunction`."""

    word: Literal["and", "or"]
    operands: tuple[Expr, ...]

    @property
    def dtype(self) -> DType:
        return BOOL


TRUE = Const(True, BOOL)
FALSE = Const(False, BOOL)


def truth(holds: bool) -> Const:
    """Returns `TRUE` or `FALSE`."""
    return TRUE if holds else FALSE


def const(value: Any, dtype: DType) -> Expr:
    """A number as a constant, converted as `Cast` would."""
    with np.errstate(all="ignore"):
        converted = np.asarray(value).astype(dtype)
    if dtype == INT64:
        return index(int(converted))
    return Const(float(converted) if is_float(dtype) else converted.item(), dtype)


def constant_value(value: Expr) -> bool | int | float | None:
    if isinstance(value, Const):
        return value.value
    return value.constant if isinstance(value, Index) else None


def cast_to(dtype: DType, value: Expr) -> Expr:
    if value.dtype == dtype:
        return value
    if (number := constant_value(value)) is not None:
        return const(value.dtype.type(number), dtype)
    return Cast(dtype, value)


def select(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    if isinstance(condition, Const):
        return then if condition.value else otherwise
    return then if then == otherwise and not can_fail(condition) else Select(condition, then, otherwise)


@memoized
def at_least(left: Index | int, right: Index | int) -> Expr:
    difference = index(left) - right
    return Constraint(difference) if difference.terms else truth(difference.offset >= 0)


@memoized
def less(left: Index | int, right: Index | int) -> Expr:
    return at_least(right, left + 1)


@memoized
def equal(left: Index | int, right: Index | int) -> Expr:
    difference = index(left) - right
    if not difference.terms:
        return truth(difference.offset == 0)
    return Constraint(difference if difference.terms[0][1] > 0 else -difference, True)


@memoized
def in_range(value: Index, start: Index | int, stop: Index | int) -> tuple[Expr, ...]:
    return conjuncts(at_least(value, start), less(value, stop))


@memoized
def _junction(word: Literal["and", "or"], operands: tuple[Expr, ...]) -> Expr:
    neutral, decisive = (TRUE, FALSE) if word == "and" else (FALSE, TRUE)
    kept: dict[Expr, None] = {}
    for operand in operands:
        if operand == decisive:
            return Junction(word, (*kept, decisive)) if can_fail(*kept) else decisive
        if isinstance(operand, Junction) and operand.word == word:
            kept.update(dict.fromkeys(operand.operands))
        else:
            kept[operand] = None
    kept.pop(neutral, None)
    return Junction(word, tuple(kept)) if len(kept) > 1 else next(iter(kept), neutral)


def conjunction(operands: Iterable[Expr]) -> Expr:
    return _junction("and", tuple(operands))


def disjunction(operands: Iterable[Expr]) -> Expr:
    return _junction("or", tuple(operands))


@memoized
def conjuncts(*conditions: Expr) -> tuple[Expr, ...]:
    """The conditions as a flat list in which each must hold; empty if they always do."""
    match conjunction(conditions):
        case Junction("and", operands):
            return operands
        case condition:
            return () if condition == TRUE else (condition,)


@memoized
def negation(condition: Expr) -> Expr:
    match condition:
        case Const(value):
            return truth(not value)
        case Constraint(value, False):
            return less(value, 0)
        case Junction(word, operands):
            return _junction("or" if word == "and" else "and", tuple(map(negation, operands)))
        case Op("not", (operand,)):
            return operand
    return Op("not", (condition,))


def can_fail(*roots: Node) -> bool:
    """Whether evaluating these can stop the kernel, so that they may be neither skipped nor speculated."""
    return any(map(_can_fail, roots))


@remembered
def _can_fail(node: Node) -> bool:
    return hasattr(node, "failure") or any(map(_can_fail, node.children()))


@remembered
def is_affine(root: Node) -> bool:
    """Whether an index or a condition is quasi-affine, so that the integer set solver is exact on it."""
    match root:
        case Index():
            for atom in root.compounds:
                if atom.form in ("*", "data") or (atom.form in ("//", "%") and atom.indices[1].terms):
                    return False
        case Constraint() | Junction() | Op("not") | Const():
            pass
        case _:
            return False
    return all(map(is_affine, root.children()))
