"""Names large contents by a SHA-256 digest of their pieces, which several threads compute at once."""

import os
import threading
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path
from typing import Any

from tilewright.runtime._native import usable_cpus

_PIECE_BYTES = 1 << 19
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
    pieces = dict.fromkeys(range(0, size, _PIECE_BYTES), b"")
    waiting = iter(list(pieces))

    def work() -> None:
        for start in waiting:
            pieces[start] = sha256(read(start, min(_PIECE_BYTES, size - start))).digest()

    count = min(usable_cpus(), _MAX_THREADS, len(pieces) // 2) if len(pieces) > 2 else 1
    others = [threading.Thread(target=work) for _ in range(count - 1)]
    for thread in others:
        thread.start()
    work()
    for thread in others:
        thread.join()
    return sha256(b"".join(pieces.values())).hexdigest()
