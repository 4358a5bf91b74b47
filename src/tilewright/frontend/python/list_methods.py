"""The methods of lists and the functions of `heapq` and `bisect`, as kernels that are inlined like a user's helpers."""

import bisect
import heapq
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.conversions import as_index
from tilewright.frontend.python.growing import StoredList, as_growing
from tilewright.frontend.python.item_by_item import extreme_by_key, first_extreme
from tilewright.frontend.python.registry import INLINED_FUNCTIONS, for_lists
from tilewright.frontend.python.values import Value
from tilewright.ir.expr import Within
from tilewright.ir.index import ZERO, data_index
from tilewright.ir.program import MAX_SIZE


@for_lists
def set_length(builder: Builder, items: Value, length: Value) -> None:
    """Drops a list's last items, or adds some that have no value yet."""
    size = as_index(builder, length)
    failure = builder.failure("index", "the list is empty")
    as_growing(builder, items).resize(
        size if size == ZERO else data_index(Within(size, ZERO, ZERO + MAX_SIZE, failure))
    )


@for_lists
def tuple_length(builder: Builder, items: Value) -> int:
    """Returns how long the items of a list are if they are tuples, and otherwise 0."""
    if isinstance(items, StoredList):
        with builder.nested(builder.context, branch=True):
            items = (items.item(0),) if items.column else ()
    return max((len(item) for item in items if isinstance(item, tuple)), default=0) if isinstance(items, tuple) else 0


def pop(items: Any, index: Any = -1, /) -> Any:
    """Stands in for `list.pop`."""
    item = items[index]
    if index != -1:
        for place in range(index + len(items) if index < 0 else index, len(items) - 1):
            items[place] = items[place + 1]
    set_length(items, len(items) - 1)
    return item


def insert(items: Any, index: Any, item: Any, /) -> None:
    """Stands in for `list.insert`."""
    count = len(items)
    items.append(item)
    item = items[count]
    first = max(int(index) + count, 0) if index < 0 else min(int(index), count)
    for place in range(count, first, -1):
        items[place] = items[place - 1]
    items[first] = item


def index(items: Any, wanted: Any, /) -> int:
    """Stands in for `list.index`."""
    for place, item in enumerate(items):
        if item == wanted:
            return place
    raise ValueError("the item is not in the list")


def remove(items: Any, unwanted: Any, /) -> None:
    """Stands in for `list.remove`."""
    items.pop(items.index(unwanted))


def count(items: Any, wanted: Any, /) -> int:
    """Stands in for `list.count`."""
    return sum(1 for item in items if item == wanted)


def reverse(items: Any, /) -> None:
    """Stands in for `list.reverse`."""
    for place in range(len(items) // 2):
        items[place], items[-1 - place] = items[-1 - place], items[place]


def clear(items: Any, /) -> None:
    """Stands in for `list.clear`."""
    set_length(items, 0)


def sort(items: Any, /, *, key: Any = None, reverse: Any = False) -> None:
    """Stands in for `list.sort`."""
    ordered = sorted(items, key=key, reverse=reverse)
    items.clear()
    items.extend(ordered)


def repeated(items: Any, times: Any) -> Any:
    """Stands in for `items * times`."""
    result = list(items)
    length = len(result)
    for place in range(length * (times - 1)):
        result.append(result[place])
    if times <= 0:
        result.clear()
    return result


def are_equal(first: Any, second: Any) -> bool:
    """Stands in for `first == second`."""
    return len(first) == len(second) and all(a == b for a, b in zip(first, second, strict=False))


def _concatenate(items: Any, axis: Any = 0) -> Any:
    if len(items) == 0:
        raise ValueError("there are no arrays to concatenate")
    first = items[0]
    along = axis % first.ndim
    total = sum(item.shape[axis] for item in items)
    result = np.empty((*first.shape[:along], total, *first.shape[along + 1 :]), first.dtype)
    rows, end = np.moveaxis(result, axis, 0), 0
    for item in items:
        part = np.moveaxis(item, axis, 0)
        if part.shape[1:] != rows.shape[1:]:
            raise ValueError("the arrays to concatenate must agree along their other axes")
        rows[end : end + len(part)] = part
        end += len(part)
    return result


def _stack(items: Any, axis: Any = 0) -> Any:
    if len(items) == 0:
        raise ValueError("there are no arrays to stack")
    return np.moveaxis(np.array(items), 0, axis)


def _max(items: Any, /, *, key: Any = None) -> Any:
    return extreme_by_key(items, key, True) if key or tuple_length(items) else first_extreme(items, max)


def _min(items: Any, /, *, key: Any = None) -> Any:
    return extreme_by_key(items, key, False) if key or tuple_length(items) else first_extreme(items, min)


# Binary heaps, whose items lie in the same order as CPython's


def _raise(heap: Any, item: Any, hole: Any, top: Any) -> None:
    """Puts an item into a hole, or into the highest place up to `top` that it belongs in."""
    while hole > top and item < heap[(hole - 1) >> 1]:
        heap[hole] = heap[(hole - 1) >> 1]
        hole = (hole - 1) >> 1
    heap[hole] = item


def _sink(heap: Any, item: Any, top: Any) -> None:
    """Puts an item in place of the one at `top`. The hole first moves down to a leaf, along the smaller children."""
    hole, length = top, len(heap)
    while 2 * hole + 1 < length:
        child = 2 * hole + 1
        if child + 1 < length:
            child += not heap[child] < heap[child + 1]
        heap[hole] = heap[child]
        hole = child
    _raise(heap, item, hole, top)


def heappush(heap: Any, item: Any, /) -> None:
    """Stands in for `heapq.heappush`."""
    heap.append(item)
    _raise(heap, heap[-1], len(heap) - 1, 0)


def heapreplace(heap: Any, item: Any, /) -> Any:
    """Stands in for `heapq.heapreplace`."""
    smallest = heap[0]
    _sink(heap, item, 0)
    return smallest


def heappop(heap: Any, /) -> Any:
    """Stands in for `heapq.heappop`."""
    smallest = heap[0]
    last = heap.pop()
    if heap:
        _sink(heap, last, 0)
    return smallest


def heappushpop(heap: Any, item: Any, /) -> Any:
    """Stands in for `heapq.heappushpop`."""
    if heap and heap[0] < item:
        return heapreplace(heap, item)
    return item


def heapify(heap: Any, /) -> None:
    """Stands in for `heapq.heapify`."""
    for top in range(len(heap) // 2 - 1, -1, -1):
        _sink(heap, heap[top], top)


# Sorted lists


def _bisection(is_right: bool) -> Callable[..., int]:
    def search(a: Any, x: Any, lo: int = 0, hi: Any = None) -> int:
        low, high = lo, len(a) if hi is None else hi
        while low < high:
            middle = (low + high) // 2
            if not x < a[middle] if is_right else a[middle] < x:
                low = middle + 1
            else:
                high = middle
        return low

    return search


INLINED_FUNCTIONS[bisect.bisect_left] = _bisection(False)
INLINED_FUNCTIONS[bisect.bisect_right] = _bisection(True)
INLINED_FUNCTIONS[bisect.insort] = lambda a, x: a.insert(bisect.bisect(a, x), x)

INLINED_FUNCTIONS[heapq.nsmallest] = lambda n, iterable, key=None: sorted(iterable, key=key)[: max(n, 0)]
INLINED_FUNCTIONS[heapq.nlargest] = lambda n, iterable, key=None: sorted(iterable, key=key, reverse=True)[: max(n, 0)]

READING_METHODS: dict[str, Callable[..., Any]] = {"index": index, "count": count}
CHANGING_METHODS: dict[str, Callable[..., Any]] = {
    each.__name__: each for each in (pop, insert, remove, reverse, clear, sort)
}
OF_GROWING_LISTS: dict[object, Callable[..., Any]] = {
    max: _max,
    min: _min,
    np.concatenate: _concatenate,
    np.stack: _stack,
    np.hstack: lambda items: _concatenate(items, min(items[0].ndim - 1, 1)),
    np.vstack: lambda items: _concatenate([np.atleast_2d(item) for item in items]),
}
"""The functions that have kernels of their own for a growing list as their first argument."""

_HEAPS = heappush, heapreplace, heappop, heappushpop, heapify
INLINED_FUNCTIONS.update({getattr(heapq, ours.__name__): ours for ours in _HEAPS})
