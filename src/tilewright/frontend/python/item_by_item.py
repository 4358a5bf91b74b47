"""Python's `max`, `min` and `sum` as kernels, which are inlined for a list whose items have several types, and `in`."""

from collections.abc import Callable
from typing import Any

import numpy as np


def first_extreme(items: Any, function: Any) -> Any:
    """Stands in for `max` or `min` of numbers, whichever `function` is."""
    if len(items) == 0:
        raise ValueError("there is no maximum or minimum of no elements")
    best = items[0]
    for item in items:
        best = function(best, item)
    return best


def extreme_by_key(items: Any, key: Any, is_max: bool) -> Any:
    """Stands in for `max` and `min` with a key, of tuples, or of a range."""
    if len(items) == 0:
        raise ValueError("there is no maximum or minimum of no elements")
    best = items[0]
    score = best if key is None else key(best)
    for item in items[1:]:
        own = item if key is None else key(item)
        if own > score if is_max else own < score:
            best, score = item, own
    return best


def _sum_in_turn(items: Any, start: Any) -> Any:
    total = start
    for item in items:
        total = total + item
    return total


def contains(wanted: Any, items: Any) -> bool:
    """Stands in for `wanted in items`."""
    if isinstance(items, np.ndarray):
        return bool((items == wanted).any())
    return any(item == wanted for item in items)


ITEM_BY_ITEM: dict[object, Callable[..., Any]] = {
    max: lambda items: first_extreme(items, max),
    min: lambda items: first_extreme(items, min),
    sum: _sum_in_turn,
}
