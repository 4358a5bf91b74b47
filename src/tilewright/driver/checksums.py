"""Computes checksums of arrays, which show that PyTorch's weights have changed."""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import numpy as np

from tilewright.driver.definition import Definition
from tilewright.driver.variants import compile_function
from tilewright.ir.arguments import Array, address
from tilewright.ir.tensor import Tensor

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


def checksum(array: Array) -> Hashable:
    """Returns the checksum of an array in C order."""
    flat = array.reshape(-1).view(np.uint8)
    start = min(-address(flat) % 8, len(flat))
    stop = start + (len(flat) - start) // 8 * 8
    kernel = _checksum_kernel(1 << 20 if stop - start > _SHARED_BYTES else 1 << 8)
    return int(kernel(flat[start:stop].view(np.uint64))), flat[:start].tobytes(), flat[stop:].tobytes()
