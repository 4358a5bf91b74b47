"""Describes the inputs and outputs that a model declares. It does not load `onnx`."""

from dataclasses import dataclass

from tilewright.ir.dtypes import DType


@dataclass(frozen=True)
class DeclaredTensor:
    """Describes an input or an output. An extent is a number, a symbol's name, or None if it may be anything."""

    name: str
    dtype: DType | None
    shape: tuple[int | str | None, ...] | None
