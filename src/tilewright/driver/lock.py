"""Lets one thread at a time into the compiler, so that a kernel is compiled once however many call it."""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.limits import within_stack

_OBJECTS_PER_COLLECTION = 1_000_000
_MANY_OBJECTS = 30_000

_lock = threading.RLock()
_unexamined_objects = 0


@contextmanager
def compiler_lock() -> Iterator[None]:
    """Holds the lock, and refuses a program that would overflow Python's stack meanwhile."""
    with _lock, within_stack(), collecting_seldom():
        yield


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """Collects garbage less often, since searching the compiler's nodes for cycles would add a fifth to its time."""
    before = gc.get_threshold()
    if not 0 < before[0] < _OBJECTS_PER_COLLECTION:
        yield
        return
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    try:
        yield
    finally:
        _promote_young_objects()
        gc.set_threshold(*before)


def _promote_young_objects() -> None:
    """Moves many new objects straight to the oldest generation, or the next collections would each search them all."""
    global _unexamined_objects
    young = gc.get_count()[0]
    if young < _MANY_OBJECTS or gc.get_freeze_count():
        return
    gc.freeze()
    gc.unfreeze()
    _unexamined_objects += young
    if _unexamined_objects > _OBJECTS_PER_COLLECTION:  # Python does not count them toward its next full collection
        _unexamined_objects = 0
        gc.collect()


def _renew() -> None:
    """Gives a forked child a free lock, since the thread that held the old one does not exist there."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew)
