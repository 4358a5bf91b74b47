"""Defines the expressions for values and conditions, and the functions that build them in canonical form.

Every conversion between types is an explicit `Cast`.
"""

import math
from collections.abc import Iterable
from typing import Any, Literal, Self

import numpy as np

from tilewright import errors
from tilewright.ir.buffer import Buffer
from tilewright.ir.dtypes import BOOL, INT64, DType, is_float, reinterpreted
from tilewright.ir.failures import FailureKind, error_of
from tilewright.ir.index import Expr, Index, index
from tilewright.ir.interning import Interned, immutable, intern
from tilewright.ir.memoization import lazy_property, memoized, remembered
from tilewright.ir.node import Node, find
from tilewright.ir.operators import OPERATORS


@immutable
class Failure(Interned):
    """An error that a running kernel can report."""

    kind: FailureKind
    message: str

    def exception(self) -> errors.Error:
        """Returns the exception that the kernel's caller gets."""
        return error_of(self.kind, self.message)


@immutable
class Const(Expr):
    """A constant of any type but int64, whose constants are of class `Index`. Build one with `const`."""

    value: bool | int | float
    type: DType

    def __new__(cls, value: bool | int | float, type: DType) -> Self:
        """Skips the cache of recent values, which compares numbers as Python does."""
        return intern(cls, value, type)  # type: ignore[no-any-return]

    @property
    def dtype(self) -> DType:
        return self.type

    def identity(self) -> tuple[object, ...]:
        """Keeps -0.0 apart from 0.0 and True apart from 1. A NaN equals any other of its sign."""
        return repr(self.value), math.copysign(1, self.value.real), self.type


@immutable
class Load(Expr):
    """An element of a buffer. Its indices are always inside the buffer's shape."""

    buffer: Buffer
    indices: tuple[Index, ...]

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype


@immutable
class Cast(Expr):
    """A conversion, as by NumPy's `astype`. A float outside an integer type's range gives an unspecified value."""

    type: DType
    value: Expr

    @property
    def dtype(self) -> DType:
        return self.type


@immutable
class Op(Expr):
    """An application of one of the `OPERATORS`."""

    name: str
    operands: tuple[Expr, ...]

    @lazy_property
    def dtype(self) -> DType:
        if self.name == "reinterpret":
            return reinterpreted(self.operands[0].dtype)
        return BOOL if OPERATORS[self.name].predicate else self.operands[0].dtype


@immutable
class Fold(Expr):
    """A reduction of `term` over some loops. No program has one: only the formula of several nests does."""

    combiner: str
    term: Expr
    axes: tuple[Index, ...]

    @property
    def dtype(self) -> DType:
        return self.term.dtype


@immutable
class Select(Expr):
    """A conditional expression, which evaluates only the side that it picks."""

    condition: Expr
    then: Expr
    otherwise: Expr

    @property
    def dtype(self) -> DType:
        return self.then.dtype


@immutable
class Within(Expr):
    """A run-time check, which gives `value` if `low <= value <= high` and otherwise stops the kernel.

    All three have one type.
    """

    value: Expr
    low: Expr
    high: Expr
    failure: Failure

    @property
    def dtype(self) -> DType:
        return self.value.dtype


@immutable
class Exact(Expr):
    """One of the `EXACT_OPERATORS` on int64, which stops the kernel if its result does not fit."""

    name: str
    operands: tuple[Expr, ...]
    failure: Failure

    @property
    def dtype(self) -> DType:
        return INT64


@immutable
class Constraint(Expr):
    """The condition `index >= 0`, or `index == 0`. Build one with `at_least`, `less` or `equal`."""

    index: Index
    equality: bool = False

    @property
    def sides(self) -> tuple[Index, ...]:
        """The indices that it says are not negative."""
        return (self.index, -self.index) if self.equality else (self.index,)

    @property
    def dtype(self) -> DType:
        return BOOL


@immutable
class Junction(Expr):
    """An `and` or an `or` of bools, which stops early from left to right.

    Build one with `conjunction` or `disjunction`.
    """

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
    """Makes a constant of a number, converted as a `Cast` would."""
    with np.errstate(all="ignore"):
        converted = np.asarray(value).astype(dtype)
    if dtype == INT64:
        return index(int(converted))
    return Const(float(converted) if is_float(dtype) else converted.item(), dtype)


def constant_value(value: Expr) -> bool | int | float | None:
    """Returns the number that an expression is, or None if it is not a constant."""
    if isinstance(value, Const):
        return value.value
    return value.constant if isinstance(value, Index) else None


def cast_to(dtype: DType, value: Expr) -> Expr:
    """Converts an expression to a type. A constant is converted at once."""
    if value.dtype == dtype:
        return value
    if (number := constant_value(value)) is not None:
        return const(value.dtype.type(number).real if is_float(dtype) else value.dtype.type(number), dtype)
    return Cast(dtype, value)


def select(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    """Builds `then if condition else otherwise`, or just one side where that is the same."""
    if isinstance(condition, Const):
        return then if condition.value else otherwise
    return then if then == otherwise and not can_fail(condition) else Select(condition, then, otherwise)


@memoized
def at_least(left: Index | int, right: Index | int) -> Expr:
    """Builds the condition `left >= right`."""
    difference = index(left) - right
    return Constraint(difference) if difference.terms else truth(difference.offset >= 0)


@memoized
def less(left: Index | int, right: Index | int) -> Expr:
    """Builds the condition `left < right`."""
    return at_least(right, left + 1)


@memoized
def equal(left: Index | int, right: Index | int) -> Expr:
    """Builds the condition `left == right`."""
    difference = index(left) - right
    if not difference.terms:
        return truth(difference.offset == 0)
    return Constraint(difference if difference.terms[0][1] > 0 else -difference, True)


@memoized
def in_range(value: Index, start: Index | int, stop: Index | int) -> tuple[Expr, ...]:
    """Builds the conditions for `start <= value < stop`."""
    return conjuncts(at_least(value, start), less(value, stop))


def in_shape(indices: Iterable[Index], shape: Iterable[Index]) -> list[Expr]:
    """Builds the conditions for some indices to name an element of an array of this shape."""
    return [bound for value, extent in zip(indices, shape, strict=True) for bound in in_range(value, 0, extent)]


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
    """Builds the `and` of some conditions, without constants, repetitions or nesting."""
    return _junction("and", tuple(operands))


def disjunction(operands: Iterable[Expr]) -> Expr:
    """Builds the `or` of some conditions, without constants, repetitions or nesting."""
    return _junction("or", tuple(operands))


@memoized
def conjuncts(*conditions: Expr) -> tuple[Expr, ...]:
    """Flattens conditions into a list in which each must hold. It is empty if they always do."""
    match conjunction(conditions):
        case Junction("and", operands):
            return operands
        case condition:
            return () if condition == TRUE else (condition,)


@memoized
def negation(condition: Expr) -> Expr:
    """Builds the opposite of a condition."""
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
    """Tells whether evaluating some nodes can stop the kernel, so that they may be neither skipped nor speculated."""
    return any(map(_can_fail, roots))


@remembered
def _can_fail(node: Node) -> bool:
    return hasattr(node, "failure") or any(map(_can_fail, node.children()))


@remembered
def distinct_loads(root: Node) -> list[Load]:
    """Lists the different elements that are read at or under a node. Callers must not change the list."""
    return list(dict.fromkeys(find(Load, root)))


@remembered
def is_affine(root: Node) -> bool:
    """Tells whether an index or a condition is quasi-affine, so that the integer set solver is exact on it."""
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


def guarded_load(value: Expr) -> Load | None:
    """Returns the load in `X[i] if 0 <= i < n else 0`, or in any such choice by indices between it and a constant."""
    match value:
        case Select(condition, Load(_, indices) as load, Const()) if is_affine(condition):
            return load if all(map(is_affine, indices)) else None
    return None
