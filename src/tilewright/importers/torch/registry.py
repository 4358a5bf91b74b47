"""The table of ATen operators. A converter takes the operator's own arguments, with values for its tensors."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

from tilewright.errors import require
from tilewright.graph.values import Value, constant
from tilewright.ir.dtypes import TYPE_NAMES, DType, dtype_named

Converter = Callable[..., Any]
C = TypeVar("C", bound=Converter)

CONVERTERS: dict[str, Converter] = {}
"""By the name of an operator, or of one of its overloads."""

result_type: ContextVar[DType] = ContextVar("result_type")
"""What PyTorch says of the current operator's first result, which settles its rules of promotion."""


def converts(*names: str) -> Callable[[C], C]:
    def register(converter: C) -> C:
        CONVERTERS.update(dict.fromkeys(names, converter))
        return converter

    return register


def converter_of(target: object) -> Converter | None:
    if not isinstance(target, torch._ops.OpOverload) or target.namespace != "aten":
        return None
    return CONVERTERS.get(target.__name__) or CONVERTERS.get(target.__name__.partition(".")[0])


def element_type(dtype: torch.dtype) -> DType:
    require((name := str(dtype).removeprefix("torch.")) in TYPE_NAMES, f"its type is {name}")
    return dtype_named(name)


def typed(operand: Any, dtype: DType | None = None) -> Value:
    """A value or a number in a type, by default the result's."""
    dtype = result_type.get() if dtype is None else dtype
    return (operand if isinstance(operand, Value) else constant(operand)).astype(dtype)


def wide(operand: Any) -> Value:
    """In the type that the result is computed with."""
    return typed(operand, typed(0).widened().dtype) if not isinstance(operand, Value) else typed(operand).widened()
