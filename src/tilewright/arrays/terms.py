"""Arithmetic in Python's notation, on single elements and on whole arrays alike."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar

from tilewright.errors import require
from tilewright.ir.dtypes import BOOL, FLOAT32, INT64, DType, is_float, is_storage_only, part_type
from tilewright.ir.expr import Cast, Const, Op, cast_to, conjunction, const, in_range, select
from tilewright.ir.index import Expr, Index, data_index
from tilewright.ir.interning import immutable
from tilewright.ir.operators import OPERATORS

Number = bool | int | float | Index
"""A Python number, a size or an index. As an operand, it takes on the type of the others."""

_ON_BOOLS = {"add": "bitor", "mul": "bitand", "invert": "not"}
_ON_INTEGERS = {"maximum": "max", "minimum": "min", "fmax": "max", "fmin": "min"}


def operator_for(name: str, dtype: DType) -> str:
    """Returns the IR's operator for one of NumPy's functions on a type."""
    if is_float(dtype):
        return name
    return _ON_INTEGERS.get(name, _ON_BOOLS.get(name, name) if dtype == BOOL else name)


@immutable
class Rounding(Cast):
    """A cast to 16 bits that a model asks for, and that therefore takes place even inside a kernel."""


class Arithmetic(ABC):
    """Gives terms and arrays Python's operators. Operands must have one type: promotion is a front end's job."""

    @property
    @abstractmethod
    def dtype(self) -> DType:
        """The type of its elements."""

    @abstractmethod
    def lift(self, function: Callable[..., "Term"], *operands: Any) -> Self:
        """Applies a function of terms to operands of this kind, and numbers."""

    def apply(self, name: str, *others: Self | Number) -> Self:
        """Applies one of the IR's operators."""
        return self.lift(partial(_operation, name), self, *others)

    def astype(self, dtype: DType) -> Self:
        """Converts an operator's operand or result. A wider float is rounded to 16 bits only if it is stored."""
        return self if dtype == self.dtype else self.lift(partial(_converted, dtype), self)

    def cast(self, dtype: DType) -> Self:
        """Converts as the model asks, which always rounds."""
        if dtype == self.dtype or not is_storage_only(dtype):
            return self.astype(dtype)
        return self.lift(lambda term: Term(Rounding(dtype, term.expr)), self)

    def widened(self) -> Self:
        """Converts a float of 16 bits to float32, which it is computed in."""
        return self.astype(FLOAT32) if is_storage_only(self.dtype) else self

    def __add__(self, other: Self | Number) -> Self:
        return self.apply("add", other)

    def __sub__(self, other: Self | Number) -> Self:
        return self.apply("sub", other)

    def __mul__(self, other: Self | Number) -> Self:
        return self.apply("mul", other)

    def __truediv__(self, other: Self | Number) -> Self:
        return self.apply("div", other)

    def __and__(self, other: Self | Number) -> Self:
        return self.apply("bitand", other)

    def __or__(self, other: Self | Number) -> Self:
        return self.apply("bitor", other)

    def __lt__(self, other: Self | Number) -> Self:
        return self.apply("lt", other)

    def __le__(self, other: Self | Number) -> Self:
        return self.apply("le", other)

    def __gt__(self, other: Self | Number) -> Self:
        return self.apply("gt", other)

    def __ge__(self, other: Self | Number) -> Self:
        return self.apply("ge", other)

    def __radd__(self, other: Number) -> Self:
        return self + other

    def __rmul__(self, other: Number) -> Self:
        return self * other

    def __rsub__(self, other: Number) -> Self:
        return self.lift(partial(_operation, "sub"), other, self)

    def __rtruediv__(self, other: Number) -> Self:
        return self.lift(partial(_operation, "div"), other, self)

    def __neg__(self) -> Self:
        return self.apply("neg")

    def __abs__(self) -> Self:
        return self.apply("abs")

    def __invert__(self) -> Self:
        return self.apply(operator_for("invert", self.dtype))


A = TypeVar("A", bound=Arithmetic)


@dataclass(frozen=True)
class Term(Arithmetic):
    """One element of an array, as an expression."""

    expr: Expr

    @property
    def dtype(self) -> DType:
        """The type of its expression."""
        return self.expr.dtype

    def lift(self, function: Callable[..., "Term"], *operands: Any) -> "Term":
        """Applies a function of terms."""
        return function(*operands)

    def __bool__(self) -> bool:
        raise TypeError("a term has no truth while a program is built")

    def as_index(self) -> Index:
        """Turns an integer that is in range by construction into an index."""
        return data_index(cast_to(INT64, self.expr))


def number(value: Number, dtype: DType) -> Term:
    """Makes a term of a given type from a number."""
    return Term(cast_to(dtype, value) if isinstance(value, Index) else const(value, dtype))


def _converted(dtype: DType, term: Term) -> Term:
    """Converts a term. A constant that 16 bits do not hold stays unrounded."""
    result = cast_to(dtype, term.expr)
    if is_storage_only(dtype) and isinstance(term.expr, Const) and cast_to(term.dtype, result) != term.expr:
        return Term(Cast(dtype, term.expr))
    return Term(result)


def _alike(*operands: Term | Number) -> list[Expr]:
    dtypes = list(dict.fromkeys(operand.dtype for operand in operands if isinstance(operand, Term)))
    require(len(dtypes) == 1, f"its operands must have one type, but they are {' and '.join(map(str, dtypes))}")
    return [operand.expr if isinstance(operand, Term) else number(operand, dtypes[0]).expr for operand in operands]


def _operation(name: str, *operands: Term | Number) -> Term:
    values = _alike(*operands)
    dtype = values[0].dtype
    operator = OPERATORS[name]
    wide = FLOAT32 if is_storage_only(dtype) else dtype
    require(part_type(wide).kind in operator.kinds, f"it does not take {dtype}")
    if not operator.predicate:
        values = [each.expr if isinstance(each, Term) else number(each, wide).expr for each in operands]
    result = Op(name, tuple(cast_to(wide, value) for value in values))
    return Term(result if operator.predicate else cast_to(dtype, result))


def where(condition: A, then: A | Number, otherwise: A | Number) -> A:
    """Chooses between two values. For terms, only the side that is picked is evaluated."""
    require(condition.dtype == BOOL, f"a condition must be bool, but it is {condition.dtype}")
    return condition.lift(lambda test, *sides: Term(select(test.expr, *_alike(*sides))), condition, then, otherwise)


def inside(*bounds: tuple[Index, Index | int, Index | int]) -> Term:
    """Tests whether each index lies from a start up to a stop."""
    return Term(conjunction(condition for value, start, stop in bounds for condition in in_range(value, start, stop)))
