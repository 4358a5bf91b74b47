"""What Numba's names and decorated functions mean in a kernel. Numba itself is never imported."""

import sys
from types import FunctionType
from typing import Any

import numpy as np

from tilewright.frontend.python.values import Value


def _unchanged(value: Any) -> Any:
    return value


def _first_thread() -> int:
    return 0


_COUNTERPARTS = {
    "prange": range,
    "pndindex": np.ndindex,
    "literal_unroll": _unchanged,
    "literally": _unchanged,
    "get_thread_id": _first_thread,
}


def is_numbas(value: object, name: str) -> bool:
    """Tells whether a value is an instance of the class of Numba's that has this name."""
    return any(kind.__name__ == name and kind.__module__.startswith("numba.") for kind in type(value).__mro__)


def counterpart(value: Value) -> Value:
    """Returns what Python or NumPy has for one of Numba's names, such as `range` for `prange`, or else the value."""
    if is_numbas(value, "Number") or is_numbas(value, "Boolean"):
        return np.dtype(value.name).type
    numba = sys.modules.get("numba")
    return next((ours for name, ours in _COUNTERPARTS.items() if numba and getattr(numba, name) is value), value)


def undecorated(function: Value) -> Value:
    """Returns the Python function behind one that `@njit` or `@vectorize` has made, or else the value itself."""
    inner = getattr(function, "__wrapped__", None)
    is_decorated = is_numbas(function, "Dispatcher") or is_numbas(function, "DUFunc")
    return inner if is_decorated and isinstance(inner, FunctionType) else function


class ThreadCount:
    """Has `numba.get_num_threads()` as an attribute, so that a guard can watch it."""

    @property
    def value(self) -> int:
        """The present count."""
        return int(sys.modules["numba"].get_num_threads())


THREAD_COUNT = ThreadCount()


def counts_threads(function: Value) -> bool:
    """Tells whether a function is `numba.get_num_threads`."""
    return "numba" in sys.modules and function is sys.modules["numba"].get_num_threads
