"""Holds an array that grows along one axis in a buffer with room to spare, so that a kernel can append in place."""

from dataclasses import dataclass

import numpy as np

from tilewright.ir.arguments import Array
from tilewright.ir.index import Index

_LEAST_CAPACITY = 64


@dataclass(frozen=True)
class Growth:
    """Describes how an input grows in one run of a network."""

    axis: int
    length: Index
    """The extent of that axis afterwards."""
    spare: str
    """The network's size that says how much more room the buffer has."""


def capacity_for(length: int) -> int:
    """Returns the extent of the buffer for a length. It doubles, so each element is moved about once."""
    return max(_LEAST_CAPACITY, 1 << length.bit_length())


def first_part(buffer: Array, axis: int, length: int) -> Array:
    """Returns a view of the start of one axis."""
    return buffer[(slice(None),) * axis + (slice(length),)]


def with_room(array: Array, buffer: Array | None, axis: int, length: int) -> Array:
    """Returns a buffer for a new length that starts with an array. That is the array's own `buffer` if it suits."""
    shape = (*array.shape[:axis], capacity_for(length), *array.shape[axis + 1 :])
    if buffer is None or buffer.shape != shape:
        buffer = np.zeros(shape, array.dtype)
        first_part(buffer, axis, array.shape[axis])[...] = array
    return buffer
