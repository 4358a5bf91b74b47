"""What Numba's names and decorated functions mean in a kernel. Numba itself is never imported."""

import sys
from types import FunctionType
from typing import Any

import numpy as np

from tilewright.frontend.python.registry import for_lists
from tilewright.frontend.python.values import Value


def _unchanged(value: Any) -> Any:
    return value


def _first_thread() -> int:
    return 0


@for_lists
def _declare(_: object, owner: Value, *kinds: Value) -> Value:
    """Gives the items of an empty list, or a dictionary's keys and values, the types to which they are converted."""
    for items, kind in zip(owner.storage[2:4] if len(kinds) > 1 else [owner], kinds, strict=True):
        items.declared = kind
    return owner


def _typed_list(items: Any = ()) -> Any:
    return list(items)


def _empty_list(item_type: Any, allocated: int = 0) -> Any:
    items: list[Any] = []
    items.clear()  # which makes it one that grows
    return _declare(items, item_type)


def _typed_dict(pairs: Any = ()) -> Any:
    return dict(pairs)


def _empty_dict(key_type: Any, value_type: Any, n_keys: int = 0) -> Any:
    return _declare({}, key_type, value_type)


def _other_type(*parts: Any) -> None:
    return None


def _uniform_tuple(dtype: Any, count: int) -> Any:
    return (dtype,) * count


vars(_typed_list)["empty_list"] = _empty_list
vars(_typed_dict)["empty"] = _empty_dict

_COUNTERPARTS: dict[str, dict[str, Value]] = {
    "numba": {
        "prange": range,
        "pndindex": np.ndindex,
        "literal_unroll": _unchanged,
        "literally": _unchanged,
        "get_thread_id": _first_thread,
        "typeof": _other_type,
    },
    "numba.typed": {"List": _typed_list, "Dict": _typed_dict},
    "numba.core.types": {
        "Tuple": _unchanged,
        "UniTuple": _uniform_tuple,
        "ListType": _other_type,
        "Array": _other_type,
    },
}


def is_numbas(value: object, name: str) -> bool:
    """Tells whether a value is an instance of the class of Numba's that has this name."""
    return any(kind.__name__ == name and kind.__module__.startswith("numba.") for kind in type(value).__mro__)


def counterpart(value: Value) -> Value:
    """Returns what Python or NumPy has for one of Numba's names, such as `range` for `prange`, or else the value."""
    if is_numbas(value, "Number") or is_numbas(value, "Boolean"):
        return np.dtype(value.name).type
    if is_numbas(value, "BaseTuple"):
        return tuple(map(counterpart, value))
    loaded = ((sys.modules[name], table) for name, table in _COUNTERPARTS.items() if name in sys.modules)
    pairs = ((getattr(module, name), ours) for module, table in loaded for name, ours in table.items())
    return next((ours for theirs, ours in pairs if theirs is value), value)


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
