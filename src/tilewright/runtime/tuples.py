"""Finds and replaces the items of an argument that is a tuple, so that they can be passed at run time."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tilewright.ir.tensor import Tensor

Path = tuple[int, ...]
"""The position of an item in nested tuples."""


def items_in(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yields the items of plain and named tuples at any depth. Any other value is its own only item."""
    if type(value) is tuple or is_named(value):
        for position, item in enumerate(value):
            yield from items_in(item, (*path, position))
    else:
        yield path, value


def numbers_in(value: Any) -> Iterator[tuple[Path, float | np.floating]]:
    """Yields the floats and Python's integers in a tuple that holds no arrays, which are compiled in at first."""
    items = () if holds_arrays(value) else items_in(value)
    return (
        (path, item) for path, item in items if path and (type(item) in (int, float) or isinstance(item, np.floating))
    )


def holds_arrays(value: Any) -> bool:
    """Tells whether a value is an array or a tuple with one. Such a tuple's items count as arguments of their own."""
    return any(isinstance(item, np.ndarray | Tensor) for _, item in items_in(value))


def item_label(name: str, path: Path) -> str:
    """Names an item of an argument as Python would, as in `pair[0]`."""
    return name + "".join(f"[{position}]" for position in path)


def flattened(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the items of all arguments by their labels."""
    return {item_label(name, path): item for name, value in arguments.items() for path, item in items_in(value)}


def with_labelled(arguments: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces the items of some arguments that have these labels."""
    return {
        name: with_items(
            value, {path: new[label] for path, _ in items_in(value) if (label := item_label(name, path)) in new}
        )
        for name, value in arguments.items()
    }


def blanked(value: Any, paths: Iterable[Path]) -> Any:
    """Returns a tuple with `...` in place of some items. In a kernel's own tuple, that stands for any item."""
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
