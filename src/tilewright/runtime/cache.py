"""Keeps compiled code and weights on disk. Each file is checksummed and replaced atomically, so no lock is needed."""

import hashlib
import logging
import math
import os
import pickle
import stat
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import platformdirs

from tilewright.errors import Error
from tilewright.polyhedra.losses import lost_answers

T = TypeVar("T")

SUFFIX = ".kernel"
WEIGHTS_SUFFIX = ".weights"
"""Such a file is named by the digest of its content. `weights.py` maps it."""
UNFINISHED_SUFFIX = ".partial"
CHECKSUM_BYTES = hashlib.sha256().digest_size

_DEFAULT_MIB = 4096
_CHECKS = 32
"""A process looks at the cache's size on its first write, and then this often while it writes as much as the limit."""
_ABANDONED_SECONDS = 3600

_unchecked: float = math.inf

logger = logging.getLogger("tilewright.cache")


def _fingerprint(package: Path) -> str:
    """Returns a digest of the source files under a folder."""
    digest = hashlib.sha256()
    for parent, inner, names in os.walk(package):
        inner[:] = sorted(set(inner) - {"__pycache__"})
        for name in sorted(names):
            if name.endswith((".py", ".c", ".h")) and not name.startswith("."):
                digest.update(name.encode() + hashlib.sha256(Path(parent, name).read_bytes()).digest())
    return digest.hexdigest()


FINGERPRINT = _fingerprint(Path(__file__).parents[1])
"""Taken once, so that it still describes the loaded code if the files change later."""


def cached(inputs: tuple[object, ...], make: Callable[[], T]) -> T:
    """Returns what `make` returns, or has returned before. The `repr` of `inputs` must show all that it depends on."""
    result: T | None = lookup(inputs)
    return make_and_store([inputs], lambda: [make()])[0] if result is None else result


def make_and_store(inputs: Sequence[tuple[object, ...] | None], make: Callable[[], list[T]]) -> list[T]:
    """Returns the results of `make`, and keeps each under its inputs, unless those are None.

    Results that lack one of isl's answers by accident are not kept, since another run would do better.
    """
    lost = lost_answers()
    results = make()
    if lost_answers() == lost:
        for own, result in zip(inputs, results, strict=True):
            if own:
                write(entry_key(own), pickle.dumps(result))
    return results


def lookup(inputs: tuple[object, ...]) -> Any:
    """Returns what is kept under some inputs, or None. An entry is the user's own, and holds native code anyway."""
    return pickle.loads(content) if (content := read(entry_key(inputs))) else None


def entry_key(inputs: tuple[object, ...]) -> str:
    """Returns the key of what this version of the source makes from some inputs."""
    return hashlib.sha256(ascii((inputs, FINGERPRINT)).encode()).hexdigest()


def folder() -> Path:
    """Returns the folder of the entries."""
    home = os.environ.get("TILEWRIGHT_HOME") or platformdirs.user_cache_dir("tilewright")
    return Path(os.path.expanduser(home), "kernels")


def read(key: str) -> bytes | None:
    """Returns what is stored under the key, unless it is damaged or someone else could have written it."""
    try:
        with opened(key + SUFFIX) as file:
            checksum, content = file.read(CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    return content if checksum == _checksum(key, content) else None


def write(key: str, content: bytes) -> None:
    """Stores `content` if it can: a kernel runs just as well without its entry."""
    try:
        publish(key + SUFFIX, _checksum(key, content) + content)
    except OSError as error:
        logger.info("a kernel is not cached in %s: %s", folder(), error)


@contextmanager
def opened(name: str) -> Iterator[BinaryIO]:
    """Opens a file of the cache and marks it as used. Raises an `OSError` if someone else could have written it."""
    with (folder() / name).open("rb") as file:
        status = os.fstat(file.fileno())
        if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise PermissionError(f"{file.name} is not this user's alone")
        with suppress(OSError):
            os.utime(file.fileno())
        yield file


def publish(name: str, content: bytes | memoryview) -> None:
    """Puts a file into the cache, and makes room for it. No file is ever changed in place, since it may be mapped."""
    global _unchecked
    most = limit()
    _replace(make_folder() / name, content)
    if (_unchecked := _unchecked + len(content)) > most // _CHECKS:
        _unchecked = 0
        _trim()


def make_folder() -> Path:
    """Creates the folder of the entries, for this user alone, and returns it."""
    kernels = folder()
    for path in kernels.parent, kernels:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return kernels


def limit() -> int:
    """Returns the most bytes that the cache may hold."""
    setting = os.environ.get("TILEWRIGHT_CACHE_MIB") or str(_DEFAULT_MIB)
    if not setting.strip().isdecimal():
        raise Error(f"TILEWRIGHT_CACHE_MIB must be a whole number of MiB, but it is {setting!r}")
    return int(setting) << 20


def room() -> int:
    """Returns the bytes that trimming leaves. The rest of the limit is for what is written before the next trim."""
    return limit() - limit() // _CHECKS


def _files(*suffixes: str) -> dict[Path, os.stat_result]:
    """Lists the files with some suffixes, while other processes may be removing some."""
    found = {}
    for path in (path for suffix in suffixes for path in folder().glob(f"*{suffix}")):
        with suppress(FileNotFoundError):
            found[path] = path.stat()
    return found


def entry_sizes(suffix: str = SUFFIX) -> list[int]:
    """Returns the bytes of each entry, or of each file of weights."""
    return [status.st_size for status in _files(suffix).values()]


def _trim() -> None:
    """Removes the files that have gone unused the longest, and what killed processes have left unfinished."""
    for path, status in _files(UNFINISHED_SUFFIX).items():
        if status.st_mtime < time.time() - _ABANDONED_SECONDS:
            path.unlink(missing_ok=True)
    left = room()
    for path, status in sorted(_files(SUFFIX, WEIGHTS_SUFFIX).items(), key=lambda entry: -entry[1].st_mtime_ns):
        if (left := left - status.st_size) < 0:
            path.unlink(missing_ok=True)


def clear() -> None:
    """Removes the entries and nothing else. Kernels and models that are loaded keep running."""
    try:
        for suffix in SUFFIX, WEIGHTS_SUFFIX, UNFINISHED_SUFFIX:
            for path in folder().glob(f"*{suffix}"):
                path.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"cannot clear the cache: {error}") from None


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _replace(path: Path, content: bytes | memoryview) -> None:
    descriptor, unfinished = tempfile.mkstemp(UNFINISHED_SUFFIX, dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        os.replace(unfinished, path)
    except BaseException:
        Path(unfinished).unlink(missing_ok=True)
        raise
