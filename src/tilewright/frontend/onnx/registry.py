"""The table from ONNX's operators to functions.

Such a function takes a node's inputs by position, with None for one that is left out, and its attributes by keyword.
It may also ask for `opset`, the version in force, and for `outputs`, the number that the node has.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from onnx import TensorProto

from tilewright.errors import require
from tilewright.graph.values import Value, current_graph
from tilewright.ir.dtypes import TYPE_NAMES, DType, dtype_named, is_float

F = TypeVar("F", bound=Callable[..., Any])

Converter = Callable[..., Value | Sequence[Value | None]]

CONVERTERS: dict[str, Converter] = {}
OLD_CONVERTERS: dict[tuple[str, int], Converter] = {}
"""For the versions of an operator that take other inputs or attributes, each by the opset that brought it."""


def converts(*names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        CONVERTERS.update(dict.fromkeys(names, function))
        return function

    return register


def converts_old(name: str, *versions: int) -> Callable[[F], F]:
    def register(function: F) -> F:
        OLD_CONVERTERS.update({(name, version): function for version in versions})
        return function

    return register


def numbers(value: Value | Sequence[Any] | None, default: Any = ()) -> list[Any]:
    """Those of an input, which are then compiled in, or of an attribute that it has replaced in later opsets."""
    if isinstance(value, Value):
        array = current_graph().elements(value).ravel()
        return list((array.astype(float) if is_float(array.dtype) else array).tolist())
    return list(default if value is None else value)


def single(value: Value) -> Any:
    require(value.size == 1, f"an input of shape {value.shape} should be one number")
    return numbers(value)[0]


def one_of(attribute: str, value: Any, *options: Any) -> Any:
    require(value in options, f"{attribute} is {value!r}, but it must be one of {', '.join(map(repr, options))}")
    return value


def element_type(code: int) -> DType:
    name = TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else str(code)
    name = {"float": "float32", "double": "float64"}.get(name, name)
    require(name in TYPE_NAMES, f"the type {name} is not supported. The types are {', '.join(TYPE_NAMES)}")
    return dtype_named(name)
