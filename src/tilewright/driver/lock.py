"""Lets one thread at a time into the compiler, so that a kernel is compiled once however many call it."""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.limits import within_stack

_ALLOCATIONS_PER_COLLECTION = 100_000

_lock = threading.RLock()


@contextmanager
def compiler_lock() -> Iterator[None]:
    with _lock, within_stack(), _collecting_seldom():
        yield


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Searching the many nodes of a long program for cycles so often would add a tenth to its compile time."""
    before = gc.get_threshold()
    gc.set_threshold(before[0] and max(before[0], _ALLOCATIONS_PER_COLLECTION))
    try:
        yield
    finally:
        gc.set_threshold(*before)


def _renew() -> None:
    """A thread that held the lock does not exist in a forked child. Its work is published only when complete."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew)
