"""Computes checksums of memory, which show that PyTorch's weights have changed."""

import ctypes
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from tilewright.driver.definition import Definition
from tilewright.driver.variants import compile_function
from tilewright.ir.arguments import Array
from tilewright.ir.tensor import Tensor
from tilewright.runtime.tensors import addresses_of

_SHARED_BYTES = 1 << 16


def _checksum(words: Array) -> Any:
    """Sums the words, each mixed with its position, so that neither a swap nor opposite changes cancel.

    It takes two rounds for a change of the high bits alone, as of the signs, to reach all the others.
    """
    total = np.uint64(0)
    for n in range(len(words)):
        word = words[n] + np.int64(n).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        once = (word ^ word >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
        twice = (once ^ once >> np.uint64(29)) * np.uint64(0xD6E8FEB86659FD93)
        total += twice ^ twice >> np.uint64(32)
    return total


@cache
def _checksum_kernel(typical: int) -> Callable[[Array], Any]:
    return compile_function(Definition(_checksum, dynamic=True), words=Tensor(typical, np.uint64))


def _parts(span: range) -> list[Callable[[], Hashable]]:
    """Returns functions whose results change with the bytes at some addresses. They keep no memory alive."""
    if not span:
        return []
    flat = np.asarray((ctypes.c_uint8 * len(span)).from_address(span.start))
    start = min(-span.start % 8, len(flat))
    stop = start + (len(flat) - start) // 8 * 8
    kernel = _checksum_kernel(1 << 20 if stop - start > _SHARED_BYTES else 1 << 8)
    ends = (end.tobytes for end in (flat[:start], flat[stop:]) if end.size)
    return [partial(kernel, flat[start:stop].view(np.uint64)), *ends]


class Checksums:
    """Remembers the contents of the tensors at some positions. Later ones must have the same shapes and strides."""

    def __init__(self, tensors: Sequence[Any], positions: Sequence[int]) -> None:
        self._positions = positions
        self._parts: tuple[list[int], list[Callable[[], Hashable]]] = [], []
        """The addresses of the latest tensors, and the functions for those."""
        self._sums = self._of(tensors)

    def hold(self, tensors: Sequence[Any]) -> bool:
        """Says whether the contents are still the same."""
        return not self._positions or self._of(tensors) == self._sums

    def _of(self, tensors: Sequence[Any]) -> list[Hashable]:
        starts = [tensors[n].data_ptr() for n in self._positions]
        known, parts = self._parts
        if starts != known:
            parts = [part for n in self._positions for part in _parts(addresses_of(tensors[n]))]
            self._parts = starts, parts
        return [part() for part in parts]
