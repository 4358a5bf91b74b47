"""Lets one thread at a time into the compiler, so that a kernel is compiled once however many call it."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.limits import within_stack

_lock = threading.RLock()


@contextmanager
def compiler_lock() -> Iterator[None]:
    with _lock, within_stack():
        yield


def _renew() -> None:
    """A thread that held the lock does not exist in a forked child. Its work is published only when complete."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew)
