"""Finds and replaces the numbers inside an argument that is a tuple, so that they can be passed at run time."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

Path = tuple[int, ...]
"""The position of an item in nested tuples."""


def numbers_in(value: Any, path: Path = ()) -> Iterator[tuple[Path, float | np.floating]]:
    """Yields the floats and Python's integers in plain and named tuples, at any depth."""
    for position, item in enumerate(value if type(value) is tuple or is_named(value) else ()):
        if type(item) in (int, float) or isinstance(item, np.floating):
            yield (*path, position), item
        yield from numbers_in(item, (*path, position))


def blanked(value: Any, paths: Iterable[Path]) -> Any:
    """Returns a tuple with `...` in place of some items. In a kernel's own tuple, that stands for any number."""
    return with_items(value, dict.fromkeys(paths, ...))


def with_items(value: Any, items: Mapping[Path, Any], path: Path = ()) -> Any:
    """Returns a tuple of the same class, in which some items are replaced."""
    if path in items or not any(each[: len(path)] == path for each in items):
        return items.get(path, value)
    replaced = (with_items(item, items, (*path, position)) for position, item in enumerate(value))
    return tuple.__new__(type(value), replaced)


def is_named(value: Any) -> bool:
    """Tells whether a value is a named tuple, and not of a subclass that could give its fields another meaning."""
    return type(value).__bases__ == (tuple,) and hasattr(value, "_fields") and not hasattr(value, "__dict__")
