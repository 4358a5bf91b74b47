"""Names large contents by a SHA-256 digest of their pieces, which several threads compute at once."""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeVar

from tilewright.runtime._native import usable_cpus

T = TypeVar("T")

_PIECE_BYTES = 1 << 19
_BYTES_PER_THREAD = 4 << 20
_MAX_THREADS = 8


def digest_of(content: Any) -> str:
    """Returns the digest of bytes, or of a flat array of them."""
    view = memoryview(content)
    return _digest(len(view), lambda start, length: view[start : start + length])


def file_digest(file: Path, offset: int = 0, length: int | None = None) -> str:
    """Returns the digest of a part of a file, by default of all, without holding that in memory."""
    with file.open("rb") as stream:
        size = os.fstat(stream.fileno()).st_size - offset if length is None else length
        return _digest(size, lambda start, length: os.pread(stream.fileno(), length, offset + start))


def _digest(size: int, read: Callable[[int, int], bytes | memoryview]) -> str:
    def piece(start: int) -> bytes:
        return sha256(read(start, min(_PIECE_BYTES, size - start))).digest()

    return sha256(b"".join(map_in_threads(piece, range(0, size, _PIECE_BYTES), size))).hexdigest()


def map_in_threads(function: Callable[[Any], T], items: Sequence[Any], size: int) -> list[T]:
    """Applies a function that reads `size` bytes in all. An executor would refuse once the main thread has ended."""
    results: dict[int, T] = {}
    waiting = iter(range(len(items)))

    def work() -> None:
        for number in waiting:
            results[number] = function(items[number])

    def assist() -> None:
        with suppress(OSError):  # the caller meets it too, below
            work()

    count = min(size // _BYTES_PER_THREAD, len(items), _MAX_THREADS)
    others = [threading.Thread(target=assist) for _ in range(min(count, usable_cpus()) - 1 if count > 1 else 0)]
    for thread in others:
        thread.start()
    try:
        work()
    finally:
        deque(waiting, 0)
        for thread in others:
            thread.join()
    return [results[number] if number in results else function(item) for number, item in enumerate(items)]
