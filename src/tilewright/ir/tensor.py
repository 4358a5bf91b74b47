"""Defines `tw.Tensor`, which stands for an array when compiling without one."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from tilewright.errors import Error
from tilewright.ir.dtypes import TYPE_NAMES, DType, is_supported, part_type


@dataclass(frozen=True, init=False)
class Tensor:
    """The shape and type of a dense, row-major array, for compiling without one."""

    shape: tuple[int, ...]
    dtype: DType

    def __init__(self, shape: int | Iterable[int], dtype: DTypeLike = np.float32) -> None:
        try:
            extents = tuple(map(operator.index, shape if isinstance(shape, Iterable) else (shape,)))
            element = np.dtype(dtype)
        except TypeError as error:
            raise Error(f"tw.Tensor takes a shape and a dtype: {error}") from None
        if min(extents, default=0) < 0:
            raise Error(f"the shape {extents} has a negative extent")
        if not is_supported(part_type(element)):
            raise Error(f"{element} is not supported; the types are {', '.join(TYPE_NAMES)}")
        object.__setattr__(self, "shape", extents)
        object.__setattr__(self, "dtype", element)
