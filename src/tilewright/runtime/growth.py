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


def first_part(axis: int, length: int) -> tuple[slice, ...]:
    """Returns the subscript for the start of one axis."""
    return (slice(None),) * axis + (slice(length),)


def with_room(array: Array, axis: int, capacity: int) -> Array:
    """Returns a new buffer that starts with an array."""
    buffer = np.zeros((*array.shape[:axis], capacity, *array.shape[axis + 1 :]), array.dtype)
    buffer[first_part(axis, array.shape[axis])] = array
    return buffer
