"""The table from ONNX's operators to functions.

Such a function takes a node's inputs by position, with None for one that is left out, and its attributes by keyword.
It may also ask for `opset`, the version in force, and for `outputs`, the number that the node has.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from onnx import TensorProto

from tilewright.arrays.lazy import LazyArray
from tilewright.arrays.movement import pick
from tilewright.arrays.shapes import as_shape, fixed, is_one, shape_text
from tilewright.errors import Error, require
from tilewright.graph.values import as_value, current_graph
from tilewright.ir.dtypes import TYPE_NAMES, DType, dtype_named, is_float
from tilewright.ir.index import ONE, ZERO, Index

F = TypeVar("F", bound=Callable[..., Any])

MAX_PARTS = 10_000


@dataclass(frozen=True, eq=False)
class Stacked:
    """Stands for any number of tensors in a sequence, which are the rows of one array.

    In the body of a native loop, what the sequence holds from earlier iterations has no array.
    """

    array: LazyArray | None

    @property
    def rows(self) -> LazyArray:
        """Returns the array, if there is one."""
        if self.array is None:
            raise Error("it reads a sequence that its loop carries")
        return self.array


@dataclass(frozen=True, eq=False)
class TensorSequence:
    """Stands for one of ONNX's sequences while a model is converted. Its tensors may differ in shape."""

    parts: tuple[LazyArray | Stacked, ...]
    dtype: DType | None
    """The type of its tensors, which an empty one may leave open."""

    @property
    def length(self) -> Index:
        """Returns the number of its tensors."""
        return sum((part.rows.shape[0] if isinstance(part, Stacked) else ONE for part in self.parts), ZERO)

    @property
    def tensors(self) -> tuple[LazyArray, ...]:
        """Returns each tensor by itself, which compiles their number in."""
        found: list[LazyArray] = []
        for part in self.parts:
            if isinstance(part, Stacked):
                count = check_count(fixed(part.rows.shape[0]))
                found += (pick(part.rows, 0, n) for n in range(count))
            else:
                found.append(part)
        return tuple(found)


def check_count(parts: int) -> int:
    """Refuses to make too many tensors, since each one is a value of the graph. Returns their number."""
    require(parts <= MAX_PARTS, f"it makes {parts} tensors, but at most {MAX_PARTS} can be compiled")
    return parts


Operand = LazyArray | TensorSequence
Ints = Sequence[int] | None
Converter = Callable[..., Operand | Sequence[Operand | None]]

CONVERTERS: dict[str, Converter] = {}
OLD_CONVERTERS: dict[tuple[str, int], Converter] = {}
"""The functions for versions of an operator that take other inputs or attributes, each by the opset that brought it."""
CONTRIB_CONVERTERS: dict[tuple[str, str], Converter] = {}
"""The functions for operators that ONNX Runtime defines and ONNX does not, each by its domain and name."""


def converts(*names: str) -> Callable[[F], F]:
    """Registers a function for the current version of some operators."""

    def register(function: F) -> F:
        CONVERTERS.update(dict.fromkeys(names, function))
        return function

    return register


def converts_old(name: str, version: int) -> Callable[[F], F]:
    """Registers a function for an older version of an operator."""

    def register(function: F) -> F:
        OLD_CONVERTERS[name, version] = function
        return function

    return register


def converts_contrib(name: str, domain: str = "com.microsoft") -> Callable[[F], F]:
    """Registers a function for one of ONNX Runtime's operators. It returns None for an output that is not supported."""

    def register(function: F) -> F:
        CONTRIB_CONVERTERS[domain, name] = function
        return function

    return register


def numbers(value: LazyArray | Sequence[Any] | None, default: Any = ()) -> list[Any]:
    """Returns the numbers of an input, which are then compiled in, or of the attribute that it has replaced."""
    if isinstance(value, LazyArray):
        array = current_graph().numbers(as_value(value)).ravel()
        return list((array.astype(float) if is_float(array.dtype) else array).tolist())
    return list(default if value is None else value)


def extents(value: LazyArray | Sequence[Any] | None, default: Any = ()) -> list[Index]:
    """Returns the integers of an input, or of the attribute that it has replaced, as expressions of sizes."""
    if isinstance(value, LazyArray):
        return current_graph().extents(as_value(value))
    return list(as_shape(numbers(value, default)))


def extent(value: LazyArray) -> Index:
    """Returns the only integer of an input, as `extents` does."""
    return extents(_one_number(value))[0]


def _one_number(value: LazyArray) -> LazyArray:
    require(is_one(value.size), f"an input of shape {shape_text(value.shape)} should be one number")
    return value


def single(value: LazyArray) -> Any:
    """Returns the only number of an input, which is then compiled in."""
    return numbers(_one_number(value))[0]


def one_of(attribute: str, value: Any, *options: Any) -> Any:
    """Checks that an attribute has one of some values, and returns it."""
    require(value in options, f"{attribute} is {value!r}, but it must be one of {', '.join(map(repr, options))}")
    return value


def element_type(code: int) -> DType:
    """Converts ONNX's number for a type."""
    name = TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else str(code)
    name = {"float": "float32", "double": "float64"}.get(name, name)
    require(name in TYPE_NAMES, f"the type {name} is not supported. The types are {', '.join(TYPE_NAMES)}")
    return dtype_named(name)
