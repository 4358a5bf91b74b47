"""What a variable can hold while a function is translated.

A value that is known now is the Python object itself. The classes here stand for the others.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, cast

import numpy as np

from tilewright.arrays.lazy import IndexFunction, LazyArray
from tilewright.arrays.shapes import Extents, as_shape
from tilewright.frontend.python.source import Refusal
from tilewright.ir.arguments import PYTHON_TYPES
from tilewright.ir.buffer import Buffer
from tilewright.ir.dtypes import (
    INT64,
    DType,
    is_complex,
    is_integer,
    is_supported,
    limits,
    part_type,
)
from tilewright.ir.expr import TRUE, Load, const, constant_value, is_affine
from tilewright.ir.index import Expr, Index, has_data, index
from tilewright.ir.substitute import substitute

Value = Any


@dataclass(frozen=True)
class Type:
    """Describes the type of a number, which is Python's or NumPy's."""

    dtype: DType
    python: bool
    """Whether it is Python's bool, int, float or complex, which gives way to a NumPy type."""

    def __str__(self) -> str:
        return PYTHON_TYPES[self.dtype.name].__name__ if self.python else self.dtype.name

    def join(self, other: "Type") -> "Type":
        """Returns the type that NumPy promotes two to."""
        if self.python == other.python:
            try:
                return Type(np.promote_types(self.dtype, other.dtype), self.python)
            except TypeError:
                return Type(np.add.resolve_dtypes((self.dtype, other.dtype, None))[0], False)
        weak, strong = (self, other) if self.python else (other, self)
        return Type(np.result_type(strong.dtype, PYTHON_TYPES[weak.dtype.name](0)), False)


@dataclass(frozen=True)
class Case:
    """Describes one of the things that a number may be, if its type depends on the path taken."""

    condition: Expr
    value: Value
    """A number of one type."""
    is_exact: bool = True
    """Whether the storage type holds it exactly."""


@dataclass(frozen=True)
class Variant:
    """Holds what is known of a case wherever it occurs: its type, and its value if that is a Python constant."""

    type: Type
    spelling: str = ""
    constant: Value = field(default=None, compare=False)

    @classmethod
    def of(cls, value: Value) -> "Variant":
        """Returns the variant of a number."""
        is_constant = not isinstance(value, Scalar | np.generic)
        return cls(type_of(value), repr(value), value) if is_constant else cls(type_of(value))

    @property
    def is_constant(self) -> bool:
        """Whether it has a value."""
        return self.constant is not None

    def among(self, others: Collection["Variant"], limit: int) -> "Variant":
        """Drops its constant if the others have any number of its type already, or `limit` other constants."""
        count = sum(other.is_constant and other.type == self.type and other != self for other in others)
        return Variant(self.type) if count >= limit or Variant(self.type) in others else self


@dataclass(frozen=True)
class Scalar:
    """Holds a number that is known only at run time, as an expression."""

    expr: Expr
    python: bool
    cases: tuple[Case, ...] = field(default=(), compare=False)
    """The cases, if its type depends on the path taken. `expr` then has a storage type: see `mixed_types`."""

    @property
    def dtype(self) -> DType:
        """The type of its expression."""
        return self.expr.dtype

    @property
    def type(self) -> Type:
        """Its type, which says whether it is Python's."""
        return Type(self.dtype, self.python)

    @property
    def pure(self) -> bool:
        """Whether it depends only on loop variables and sizes, so that it can be repeated wherever it is used."""
        return not has_data(self.expr) if isinstance(self.expr, Index) else is_affine(self.expr)


def position(axis: int) -> Index:
    """Returns the variable that stands for an axis in a view's formula."""
    return index(f"n{axis}'")


def positions(rank: int) -> tuple[Index, ...]:
    """Returns the variables of all axes of a view."""
    return tuple(map(position, range(rank)))


@dataclass(frozen=True)
class View(LazyArray):
    """An array inside a kernel, as a formula for the element at `positions`."""

    label: str
    shape: tuple[Index, ...]
    value: Expr
    is_stored: bool = False
    """Whether it is part of a buffer. Otherwise it is still to be computed, before its statement ends."""
    is_writable: bool = True
    mask: Expr | None = None
    """If given, the view stands for just the elements at which this holds, as `x[x > 0]` does."""
    types: tuple[tuple[Expr, DType], ...] = ()
    """The types with their conditions, if they depend on the path taken. `value` then has one that holds all."""
    mask_rank: int = 0
    """How many of the first axes the mask has."""
    offset: Index | None = field(default=None, compare=False)
    """Until it is stored, a formula that orders its elements as NumPy's memory would. None stands for row-major."""

    @classmethod
    def of(cls, buffer: Buffer, label: str | None = None) -> "View":
        """Returns the whole of a buffer."""
        return cls(label or buffer.name, buffer.shape, Load(buffer, positions(len(buffer.shape))), True)

    @property
    def dtype(self) -> DType:
        """The type of its elements."""
        return self.value.dtype

    @property
    def buffer(self) -> Buffer:
        """The buffer that a stored view is part of."""
        assert isinstance(self.value, Load)
        return self.value.buffer

    def selects_like(self, other: "View") -> bool:
        """Tells whether two views have one mask, or none, so that their elements pair up where they lie."""
        return self.mask == other.mask and (
            self.mask is None or (self.mask_rank, self.rank) == (other.mask_rank, other.rank)
        )

    def element(self, at: Sequence[Index]) -> Expr:
        """Returns its formula for other indices."""
        return placed(self.value, at)

    def view(self, shape: Extents, source: IndexFunction) -> "View":
        """Rearranges it. The result shares its elements if they are stored."""
        return self.mapped(as_shape(shape), source(positions(len(shape))))

    def mapped(self, shape: Sequence[Index], at: Sequence[Index]) -> "View":
        """Returns the view whose element at `positions` is this one's at `at`."""
        offset = None if self.offset is None else cast(Index, placed(self.offset, at))
        return replace(self, shape=tuple(shape), value=self.element(at), offset=offset)

    def with_parts(self, change: Callable[[Any], Any]) -> "View":
        """Returns the view in which each extent, formula and condition is changed."""
        types = tuple((change(condition), dtype) for condition, dtype in self.types)
        mask = self.mask and change(self.mask)
        return replace(self, shape=tuple(map(change, self.shape)), value=change(self.value), mask=mask, types=types)


def as_view(array: LazyArray) -> View:
    """Narrows the type of an array that an operator has built inside a kernel."""
    assert isinstance(array, View)
    return array


def placed(formula: Expr, at: Sequence[Index]) -> Expr:
    """Replaces the positions in a view's formula by other indices."""
    return substitute(formula, {str(position(axis).name): value for axis, value in enumerate(at)})


@dataclass(frozen=True)
class Iteration:
    """Describes what a `for` runs over: loops from each start up to each stop, and the item for their variables."""

    bounds: tuple[tuple[Index, Index], ...]
    item: Callable[..., Value]
    reusable: bool = False
    """Whether iterating leaves it as it was, like a range."""
    ends: Callable[[Index], Expr] | None = None
    """Gives the condition under which the loop ends before an iteration, whatever its bounds."""


class ListLiteral(tuple[Value, ...]):
    """Holds a list that is written out, and that nothing changes."""

    site: Hashable = None
    """Where it is made."""


class Container(ABC):
    """Stands for a list, a dictionary or a set whose length may change."""

    name: str
    """The temporary that counts as stored to when it changes."""
    temporaries: Collection[str]

    @abstractmethod
    def length(self) -> Value:
        """Translates `len`."""


class GrowingList(Container):
    """Stands for a list whose length may change. `growing.py` implements it."""

    temporaries: Collection[str] = ()

    def __str__(self) -> str:
        return "a list"

    @abstractmethod
    def iteration(self, may_change: bool = False) -> Iteration:
        """Returns the loop over its items. If it `may_change`, the loop's body is allowed to change its length."""

    @abstractmethod
    def as_array(self, dtype: DType | None = None) -> View:
        """Returns the array that NumPy makes of it. Numbers of several types are each converted to a given `dtype`."""


def like(model: tuple[Value, ...], items: Iterable[Value]) -> tuple[Value, ...]:
    """Makes a tuple, a named tuple or a written list of some items, whichever the model is."""
    result = tuple.__new__(type(model), items)
    if isinstance(model, ListLiteral) and isinstance(result, ListLiteral):
        result.site = model.site
    return result


@dataclass(frozen=True, eq=False)
class Closure:
    """Holds a function that is defined inside a kernel. `run` takes the place of the call, and the arguments."""

    name: str
    run: Callable[..., Value]


@dataclass(frozen=True, eq=False)
class RandomGenerator:
    """Stands for a generator of random numbers, which is a parameter or is made by the kernel."""

    name: str
    kind: str

    def __repr__(self) -> str:
        return f"a {self.kind}"


@dataclass(frozen=True)
class Method:
    """Holds a method together with the array, list, generator or ufunc that it is called on."""

    owner: Value
    name: str


@dataclass(frozen=True, eq=False)
class Choice:
    """Holds a value that is one of two, which are not both numbers. No later store changes the condition."""

    condition: Expr
    then: Value
    otherwise: Value


@dataclass(frozen=True)
class Field:
    """Holds a value that is put into a text."""

    value: Value
    form: str
    """What follows the value in an f-string's braces, such as `!r` or `:.3f`."""
    source: str = ""


@dataclass(frozen=True)
class Template:
    """Holds an f-string with values of the running kernel. It can be printed, or be an exception's message."""

    parts: tuple[str | Field, ...]


def is_number(value: Value) -> bool:
    """Returns whether a value is a single number of a supported type."""
    if isinstance(value, np.generic):
        return is_supported(part_type(value.dtype))
    return isinstance(value, Scalar | int | float | complex)


def has_complex(value: Value) -> bool:
    """Returns whether a number, an array or some item of a tuple may be complex."""
    if isinstance(value, tuple):
        return any(map(has_complex, value))
    return is_complex(value.dtype) if isinstance(value, Scalar | View | np.generic) else isinstance(value, complex)


def is_known(value: Value) -> bool:
    """Returns whether a value is the Python object itself, and so known when compiling."""
    if isinstance(value, tuple):
        return all(map(is_known, value))
    if isinstance(value, slice):
        return is_known((value.start, value.stop, value.step))
    return not isinstance(value, Scalar | View | Iteration | Method | Closure | Choice | Container | Template)


def scalar(value: Value) -> Scalar:
    """Converts any number to an expression, and refuses other values."""
    if isinstance(value, Scalar):
        return value
    if not is_number(value):
        advice = (
            "Use any(), all(), a function of NumPy, or a loop over its elements." if isinstance(value, View) else ""
        )
        raise Refusal(f"expected a number, but got {describe(value)}", advice)
    if isinstance(value, np.generic):
        return Scalar(const(value, value.dtype), False)
    if isinstance(value, int) and not limits(INT64)[0] <= value <= limits(INT64)[1]:
        raise Refusal(
            f"the integer {value} does not fit 64 bits", "Give it a type, as in np.uint64(...) or float(...)."
        )
    name = next(name for name, kind in PYTHON_TYPES.items() if isinstance(value, kind))
    return Scalar(const(value, np.dtype(name)), True)


def type_of(value: Value) -> Type:
    """Returns the type of a number."""
    return Type(INT64, True) if type(value) is int else scalar(value).type


def common_type(values: Iterable[Value]) -> Type:
    """Returns the type that NumPy promotes some numbers to."""
    return reduce(Type.join, map(type_of, values))


def is_narrow(dtype: DType) -> bool:
    """Returns whether a type is an 8- or 16-bit integer."""
    return is_integer(dtype) and dtype.itemsize <= 2


def is_mixed(value: Value) -> bool:
    """Returns whether a value is a number whose type depends on the path taken."""
    return isinstance(value, Scalar) and bool(value.cases)


def cases_of(value: Value) -> tuple[Case, ...]:
    """Returns the cases of a number, of which one of a single type has one."""
    return value.cases if is_mixed(value) else (Case(TRUE, value),)


def number(expr: Expr, python: bool = True) -> Value:
    """Returns the value for an expression, which is the number itself if it is a constant."""
    known = constant_value(expr)
    return Scalar(expr, python) if known is None else known if python else expr.dtype.type(known)


def describe(value: Value) -> str:
    """Words a value for a message."""
    match value:
        case View():
            return f"the array {value.label}"
        case Scalar():
            types = dict.fromkeys(str(type_of(case.value)) for case in cases_of(value))
            return f"a value of type {' or '.join(types)} that is known only at run time"
        case Iteration() | Method():
            return "an iterator" if isinstance(value, Iteration) else f"the method {value.name}"
        case Container():
            return str(value)
        case Template():
            return "a text that is known only at run time"
        case Choice():
            return f"{describe(value.then)} or {describe(value.otherwise)}"
        case Closure() | ListLiteral():
            return "a list" if isinstance(value, ListLiteral) else f"the function {value.name}"
    return repr(value) if is_known(value) else "a tuple"
