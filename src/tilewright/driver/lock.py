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
    """Holds the lock, and refuses a program that would overflow Python's stack meanwhile."""
    with _lock, within_stack(), _collecting_seldom():
        yield


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Collects garbage less often, since searching a long program for cycles would add a tenth to its compile time."""
    before = gc.get_threshold()
    gc.set_threshold(before[0] and max(before[0], _ALLOCATIONS_PER_COLLECTION))
    try:
        yield
    finally:
        gc.set_threshold(*before)


def _renew() -> None:
    """Gives a forked child a free lock, since the thread that held the old one does not exist there."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew)
