"""Converts between a complex array and the real one that a program has for it, whose last axis holds the two parts."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.ir.buffer import Buffer
from tilewright.ir.dtypes import complex_type, is_complex, part_type
from tilewright.ir.index import ONE, index


def interleaved(buffer: Buffer) -> Buffer:
    """Returns the real buffer that stores a complex one. Any other is returned as it is."""
    if not is_complex(buffer.dtype):
        return buffer
    strides = None if buffer.strides is None else (*(stride * 2 for stride in buffer.strides), ONE)
    shape = *buffer.shape, index(2)
    return replace(buffer, dtype=part_type(buffer.dtype), shape=shape, strides=strides, is_complex=True)


def as_passed(buffer: Buffer) -> Buffer:
    """Returns a buffer as a caller sees it, which undoes `interleaved`."""
    if not buffer.is_complex:
        return buffer
    strides = None if buffer.strides is None else tuple(stride // 2 for stride in buffer.strides[:-1])
    return replace(buffer, dtype=complex_type(buffer.dtype), shape=buffer.shape[:-1], strides=strides, is_complex=False)


def as_stored(array: NDArray[Any]) -> NDArray[Any]:
    """Returns a view of a complex array that fits its `interleaved` buffer. Any other is returned as it is."""
    return array[..., np.newaxis].view(part_type(array.dtype)) if is_complex(array.dtype) else array
