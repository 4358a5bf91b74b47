"""Sorting, as functions in Python that kernels inline."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.arrays.lazy import current_builder
from tilewright.ir.arguments import Array
from tilewright.targets.gpu import Gpu

_FEW = 12
"""So many keys are sorted by insertion."""


def is_for_gpu() -> bool:
    """Tells whether the target is a GPU, whose threads repay the further comparisons of `merged_in_parallel`."""
    return isinstance(current_builder().target, Gpu)


def is_before(a: Any, b: Any) -> Any:
    """Compares in the order of sorting, where NaN comes last."""
    return (a < b) | ((b != b) & (a == a))


def is_after(a: Any, b: Any) -> Any:
    """Compares in the opposite order, where NaN comes first."""
    return is_before(b, a)


def arrange(keys: Array, places: Any, count: Any, first: Any, stop: Any, precedes: Callable[[Any, Any], Any]) -> None:
    """Moves to the positions from `first` to `stop` what a sort of `count` keys would put there, and no more.

    The `places`, unless they are None, move with their keys and break ties. It is a quicksort that skips the parts
    which are not wanted, so it selects in linear time.
    """
    pending = np.empty((64, 2), np.int64)
    low, high, depth, dice = np.int64(0), np.int64(count), np.int64(0), np.uint64(0)
    while True:
        is_wanted = low < stop and first < high
        if is_wanted and high - low > _FEW:
            dice = dice * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
            left, right = _partitioned(keys, places, low, high, dice, precedes)
            is_left = left - low < high - right
            pending[depth, 0], pending[depth, 1] = (right, high) if is_left else (low, left)
            low, high = (low, left) if is_left else (right, high)
            depth += 1
            continue
        if is_wanted:
            _insert_each(keys, places, low, high, precedes)
        if not depth:
            break
        depth -= 1
        low, high = pending[depth, 0], pending[depth, 1]


def _entry(keys: Array, places: Any, at: Any) -> Any:
    return keys[at], 0 if places is None else places[at]


def _put(keys: Array, places: Any, at: Any, entry: Any) -> None:
    keys[at] = entry[0]
    if places is not None:
        places[at] = entry[1]


def _wins(a: Any, b: Any, precedes: Callable[[Any, Any], Any]) -> Any:
    """Compares two entries, each a key and its place."""
    return precedes(a[0], b[0]) | ((a[1] < b[1]) & ~precedes(b[0], a[0]))


def _insert_each(keys: Array, places: Any, low: Any, high: Any, precedes: Callable[[Any, Any], Any]) -> None:
    for start in range(low + 1, high):
        entry = _entry(keys, places, start)
        hole = np.int64(start)
        while hole > low and _wins(entry, _entry(keys, places, hole - 1), precedes):
            _put(keys, places, hole, _entry(keys, places, hole - 1))
            hole -= 1
        _put(keys, places, hole, entry)


def _partitioned(keys: Array, places: Any, low: Any, high: Any, dice: Any, precedes: Callable[[Any, Any], Any]) -> Any:
    """Partitions a range without branches, around the median of three random entries. Returns where that is, or those.

    A pivot that equals the key before the range is the least in it. Its equals then go to the front, and are done.
    """
    third = (high - low) // 3
    a = low + np.int64(dice >> np.uint64(33)) % third
    b, c = a + third, a + 2 * third
    one, two, three = _entry(keys, places, a), _entry(keys, places, b), _entry(keys, places, c)
    is_rising = _wins(one, two, precedes)
    chosen = b if is_rising == _wins(two, three, precedes) else c if is_rising == _wins(one, three, precedes) else a
    pivot = _entry(keys, places, chosen)
    _put(keys, places, chosen, _entry(keys, places, high - 1))
    is_least = places is None and bool(low > 0) and not precedes(keys[low - 1], pivot[0])
    middle = low
    for at in range(low, high - 1):
        entry = _entry(keys, places, at)
        _put(keys, places, at, _entry(keys, places, middle))
        _put(keys, places, middle, entry)
        middle += np.int64(~precedes(pivot[0], entry[0]) if is_least else _wins(entry, pivot, precedes))
    _put(keys, places, high - 1, _entry(keys, places, middle))
    _put(keys, places, middle, pivot)
    return low if is_least else middle, middle + 1


def make_heap(keys: Array, places: Array, count: int, precedes: Callable[[Any, Any], Any]) -> None:
    """Arranges the first `count` keys and their places for `pop_heap`, in linear time."""
    for root in range(count // 2 - 1, -1, -1):
        sift_down(keys, places, root, count, precedes)


def pop_heap(keys: Array, places: Array, count: int, precedes: Callable[[Any, Any], Any]) -> Any:
    """Removes the first key in order from a heap of `count`, and returns its place. The earlier place wins a tie."""
    first = places[0]
    keys[0], places[0] = keys[count - 1], places[count - 1]
    sift_down(keys, places, 0, count - 1, precedes)
    return first


def sift_down(keys: Array, places: Array, root: int, count: int, precedes: Callable[[Any, Any], Any]) -> None:
    """Moves the key at `root` down to where it belongs in a heap."""

    def wins(a: Any, a_place: Any, b: Any, b_place: Any) -> Any:
        return precedes(a, b) | ((a_place < b_place) & ~precedes(b, a))

    key, place = keys[root], places[root]
    hole = root
    while 2 * hole + 1 < count:
        left = 2 * hole + 1
        right = min(left + 1, count - 1)
        child = left + int(wins(keys[right], places[right], keys[left], places[left]))
        if wins(key, place, keys[child], places[child]):
            break
        keys[hole], places[hole] = keys[child], places[child]
        hole = child
    keys[hole], places[hole] = key, place


def merged_in_parallel(rows: Array, precedes: Callable[[Any, Any], Any], wanted: int) -> tuple[Array, Array]:
    """Sorts along the last axis, stably. Returns the first `wanted` keys of each row, and their positions.

    It is a merge sort for GPUs, in which each element of a pass finds by bisection which key belongs there.
    """
    count = rows.shape[-1]
    keys, order = np.empty((2, *rows.shape), rows.dtype), np.empty((2, *rows.shape), np.int64)
    keys[0], order[0] = rows, np.arange(count)
    passes = math.ceil(math.log2(max(count, 1)))
    for done in range(passes):
        for row in np.ndindex(rows.shape[:-1]):
            for place in range(count):
                if place & ((2 << done) - 1) < wanted:
                    source = _merged_from(keys[done % 2][row], precedes, place, 1 << done, wanted)
                    keys[1 - done % 2][row][place] = keys[done % 2][row][source]
                    order[1 - done % 2][row][place] = order[done % 2][row][source]
    return keys[passes % 2, ..., :wanted], order[passes % 2, ..., :wanted]


def _merged_from(keys: Array, precedes: Callable[[Any, Any], Any], place: int, width: int, wanted: int) -> int:
    """Returns where the key for a place is, if pairs of sorted runs are merged. Only their first `wanted` count."""
    low = place & -2 * width
    rank = place - low
    middle = min(low + width, len(keys))
    lefts, rights = min(middle - low, wanted), min(len(keys) - middle, width, wanted)
    least, most = max(rank - rights, 0), min(rank, lefts)
    while least < most:
        taken = (least + most) >> 1
        if precedes(keys[middle + rank - taken - 1], keys[low + taken]):
            most = taken
        else:
            least = taken + 1
    left, right = low + least, middle + rank - least
    is_left = rank - least >= rights or (least < lefts and not precedes(keys[right], keys[left]))
    return left if is_left else right
