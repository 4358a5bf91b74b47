"""The table of ATen operators. A converter takes the operator's own arguments, with values for its tensors."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch

from tilewright.arrays.lazy import ArrayAssignment, LazyArray, constant
from tilewright.arrays.movement import reshape
from tilewright.arrays.reduce import reduce_axes
from tilewright.arrays.shapes import Shape
from tilewright.errors import require
from tilewright.ir.dtypes import (
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    TYPE_NAMES,
    DType,
    dtype_named,
    is_float,
    is_integer,
    is_storage_only,
)
from tilewright.ir.index import ZERO, Index

Converter = Callable[..., Any]
C = TypeVar("C", bound=Converter)

_UINT64 = dtype_named("uint64")

CONVERTERS: dict[str, Converter] = {}
"""The converters, by the name of an operator, or of one of its overloads."""


@dataclass(frozen=True)
class OpenNumber:
    """Stands for a number of Python that may change between calls."""

    value: LazyArray
    example: float


class Update(NamedTuple):
    """Describes an array as another one after some assignments."""

    original: LazyArray
    parts: Sequence[ArrayAssignment]


@dataclass
class Notes:
    """Holds what the converters so far have noted beside their results."""

    failed: LazyArray | None = None
    """A bool that is true if eager mode raises."""
    updates: dict[LazyArray, Update] = field(default_factory=dict)
    reshaped: dict[LazyArray, LazyArray] = field(default_factory=dict)
    """The operand of each reshape."""


@dataclass(frozen=True)
class Conversion:
    """Holds what a converter knows beside its arguments."""

    result_type: DType
    """What PyTorch says of the operator's first result, which settles its rules of promotion."""
    result_shape: Shape
    notes: Notes
    is_on_cpu: bool


conversion: ContextVar[Conversion] = ContextVar("conversion")


def converts(*names: str) -> Callable[[C], C]:
    """Registers a converter for some operators, or for single overloads of them."""

    def register(converter: C) -> C:
        CONVERTERS.update(dict.fromkeys(names, converter))
        return converter

    return register


def converter_of(target: torch._ops.OpOverload) -> Converter | None:
    """Looks up the converter of an overload."""
    if target.namespace not in ("aten", "prims"):
        return None
    prefix = "" if target.namespace == "aten" else "prims."
    return CONVERTERS.get(prefix + target.__name__) or CONVERTERS.get(prefix + target.overloadpacket.__name__)


def element_type(dtype: torch.dtype) -> DType:
    """Converts one of PyTorch's types to NumPy's."""
    require((name := str(dtype).removeprefix("torch.")) in TYPE_NAMES, f"its type is {name}")
    return dtype_named(name)


def torch_type(dtype: DType) -> torch.dtype:
    """Converts one of NumPy's types to PyTorch's."""
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def result_type() -> DType:
    """Returns the type of the first result of the operator that is being converted."""
    return conversion.get().result_type


def result_shape() -> Shape:
    """Returns the shape of that result."""
    return conversion.get().result_shape


def notes() -> Notes:
    """Returns the notes on the graph that is being built."""
    return conversion.get().notes


def reshaped(x: LazyArray) -> LazyArray:
    """Gives a value the shape of the result. Undoing a reshape gives its operand again."""
    if (earlier := notes().reshaped.get(x, x)).shape == result_shape():
        return earlier
    result = reshape(x, result_shape())
    notes().reshaped[result] = x
    return result


def math_type() -> DType:
    """Returns the type that the result is computed in."""
    return FLOAT32 if is_storage_only(result_type()) else result_type()


def typed(operand: Any, dtype: DType | None = None) -> LazyArray:
    """Casts a value or a number as PyTorch does, by default to the result's type."""
    dtype = result_type() if dtype is None else dtype
    operand = operand.value if isinstance(operand, OpenNumber) else operand
    value = operand if isinstance(operand, LazyArray) else constant(operand)
    if is_float(value.dtype) and is_integer(dtype) and dtype.itemsize < INT32.itemsize:
        value = value.astype(INT64 if value.dtype == FLOAT64 else INT32)  # so that it wraps
    return value.cast(dtype)


def wide(operand: Any) -> LazyArray:
    """Rounds an operand to the result's type, and converts it to the type that it is computed with."""
    return typed(operand).widened()


def unrounded(operand: Any) -> LazyArray:
    """Converts an operand to the type that the result is computed in, which may hold more than the result's."""
    return typed(operand, math_type())


def raises_outside(integers: LazyArray, start: Index | int, stop: Index | int) -> None:
    """Notes that eager mode raises unless each element is in a range, even one that no result depends on.

    The range is taken modulo 2**64, which makes the test one maximum.
    """
    if ZERO in integers.shape:
        return
    distances = integers.astype(INT64).astype(_UINT64) - start
    found = reduce_axes(distances, "max", range(integers.rank)) >= stop - start
    if (known := found.constant_elements()) is not None:
        require(not known.any(), "its constant operands are out of range")
    else:
        found = reshape(found, [])
        failed = notes().failed
        notes().failed = found if failed is None or failed is found else failed | found
