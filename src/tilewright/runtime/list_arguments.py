"""Copies an argument that is a list into arrays, in named tuples that say how its items lie in them."""

from collections.abc import MutableSequence, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from tilewright.errors import Error
from tilewright.runtime.tuples import items_in, with_items


class Numbers(NamedTuple):
    """Holds a list of numbers."""

    numbers: Any
    module: str
    """The module of their class, which tells Python's from NumPy's. An empty list has none."""


class Tuples(NamedTuple):
    """Holds a list of tuples, as one tuple of lists."""

    columns: Any


class Arrays(NamedTuple):
    """Holds a list of arrays, with all their elements in one pool."""

    pool: Any
    starts: Any
    extents: Any
    """A vector for each axis."""


class Lists(NamedTuple):
    """Holds a list of lists, as one list of all their items."""

    items: Any
    starts: Any


PackedList = Numbers | Tuples | Arrays | Lists


def with_packed_lists(subject: str, value: Any) -> Any:
    """Packs a list, or those in a tuple."""
    lists = {path: item for path, item in items_in(value) if isinstance(item, MutableSequence)}
    return with_items(value, {path: _packed(subject, list(item)) for path, item in lists.items()})


def _packed(subject: str, items: Sequence[Any]) -> PackedList:
    kinds = set(map(type, items))
    if not items or (len(kinds) == 1 and isinstance(items[0], float | int | complex | np.number | np.bool_)):
        numbers = np.array(items, np.int64 if not items or type(items[0]) is int else None)
        return Numbers(numbers, type(items[0]).__module__ if items else "")
    if all(issubclass(kind, MutableSequence) for kind in kinds):
        return Lists(_packed(subject, list(chain(*items))), np.cumsum([0, *map(len, items)]))
    if len(kinds) == 1 and isinstance(items[0], tuple) and len(set(map(len, items))) == 1 and items[0]:
        return Tuples(tuple.__new__(type(items[0]), (_packed(subject, each) for each in zip(*items, strict=True))))
    if kinds == {np.ndarray} and len({(item.dtype, item.ndim) for item in items}) == 1:
        extents = tuple(map(np.array, zip(*(item.shape for item in items), strict=True)))
        return Arrays(np.concatenate(items, axis=None), np.cumsum([0, *(item.size for item in items)]), extents)
    found = ", ".join(sorted({f"{i.ndim}-d {i.dtype}" if type(i) is np.ndarray else type(i).__name__ for i in items}))
    raise Error(f"the items of {subject} must be numbers, arrays, tuples or lists of one type, but they are: {found}")
