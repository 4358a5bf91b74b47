"""Lets one thread at a time into the compiler, so that a kernel is compiled once however many call it."""

import os
import threading

_lock = threading.RLock()


def compiler_lock() -> threading.RLock:
    return _lock


def _renew() -> None:
    """A thread that held the lock does not exist in a forked child. Its work is published only when complete."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew)
