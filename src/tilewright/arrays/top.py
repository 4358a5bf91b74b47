"""Selects the largest or the smallest elements along an axis, in order."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.arrays.lazy import LazyArray, looped
from tilewright.arrays.movement import move_axes, reshape
from tilewright.arrays.shapes import check_sizes, expected, replaced
from tilewright.arrays.sorting import arrange, is_after, is_before, is_for_gpu, merged_in_parallel
from tilewright.ir.arguments import Array
from tilewright.ir.dtypes import INT64
from tilewright.ir.expr import conjunction, in_range
from tilewright.ir.index import Index, index, product

_LANES = 16
"""So many keys are tested at once."""
_FEW = 32
"""So many keys are put in order by counting, for each, those that come before it."""
_SPARSE = 8
"""A bound is worth finding if the keys are so many times as many as are wanted."""
_SHORT_ROW = 128
"""On a GPU, one thread takes a row of at most this length."""

Order = Callable[[Any, Any], Any]


def top_positions(x: LazyArray, axis: int, count: Index | int, largest: bool) -> LazyArray:
    """Finds the positions of the largest or smallest elements along an axis, in order. The earlier of a tie wins."""
    count = index(count)
    check_sizes(conjunction(in_range(count, 0, x.shape[axis] + 1)), f"its axis {axis} has too few elements")
    others = replaced(x.shape, axis)
    keys = reshape(move_axes(x.widened(), [axis], [x.rank - 1]), [product(others), x.shape[axis]])
    precedes = is_after if largest else is_before

    def select_top(X: Array, ranks: Array) -> None:
        for row in range(len(X)):
            _select(X[row], ranks[row], largest, precedes)

    def insert_top(X: Array, ranks: Array) -> None:
        for row in range(len(X)):
            _insert(X[row], ranks[row], precedes)

    def sort_top(X: Array, ranks: Array) -> None:
        ranks[...] = merged_in_parallel(X, precedes, ranks.shape[1])[1]

    on_gpu = sort_top if expected(x.shape[axis]) > _SHORT_ROW else insert_top
    (ranks,) = looped(on_gpu if is_for_gpu() else select_top, [keys], ((keys.shape[0], count), INT64))
    return move_axes(reshape(ranks, [*others, count]), [x.rank - 1], [axis])


def _insert(row: Array, ranks: Array, precedes: Order) -> None:
    """Keeps the best so far sorted, and inserts each further element. It needs no memory of its own."""
    for n in range(len(row)):
        place = min(n, len(ranks))
        while place > 0 and precedes(row[n], row[ranks[place - 1]]):
            if place < len(ranks):
                ranks[place] = ranks[place - 1]
            place -= 1
        if place < len(ranks):
            ranks[place] = n


def _select(row: Array, ranks: Array, largest: bool, precedes: Order) -> None:
    """Collects the keys that may be among the best, and puts the best of those in order."""
    wanted = len(ranks)
    keys, places = np.empty(len(row) + _FEW, row.dtype), np.empty(len(row) + _FEW, np.int64)
    found = np.int64(len(row))
    if len(row) > _FEW and 0 < wanted <= len(row) // _SPARSE:
        found = _collect(row, _bound(row, wanted, largest, precedes), wanted, keys, places, largest)
    else:
        keys[: len(row)], places[: len(row)] = row, np.arange(len(row))
    if found > _FEW:
        arrange(keys, places, found, 0, wanted, precedes)
        ranks[:] = places[:wanted]
        return
    keys[found : found + _FEW] = row.dtype.type(0)
    before = np.zeros(_FEW, np.int32)
    for other in range(found):
        key, place = keys[other], np.int32(other)
        for n in range(_FEW):
            before[n] += np.int32(precedes(key, keys[n]) | ((place < np.int32(n)) & ~precedes(keys[n], key)))
    order = np.zeros(_FEW, np.int64)
    for n in range(found):
        order[before[n]] = places[n]
    for n in range(min(wanted, _FEW)):
        ranks[n] = order[n]


def _better(a: Any, b: Any, largest: bool) -> Any:
    return np.maximum(a, b) if largest else np.fmin(a, b)


def _bound(row: Array, wanted: int, largest: bool, precedes: Order) -> Any:
    """Returns a key that as many are at least as good as are wanted, and few more. It is the best of one group of keys.

    The groups are interleaved, so the bound is as close for a row that rises or falls as for any other.
    """
    tops = row[: min(max(4, wanted // 4 + 1), len(row) // _LANES) * _LANES].copy()
    for first in range(len(tops), len(row) - len(tops) + 1, len(tops)):
        part = row[first:][: len(tops)]
        for n in range(len(tops)):
            tops[n] = _better(tops[n], part[n], largest)
    if wanted > _FEW // 4:
        arrange(tops, None, len(tops), wanted - 1, wanted, precedes)
        return tops[wanted - 1]
    run = len(tops) // wanted
    bound = tops[0]
    for group in range(wanted):
        best = tops[group * run]
        for n in range(1, run):
            best = _better(best, tops[group * run + n], largest)
        bound = _better(bound, best, not largest) if group else best
    return bound


def _collect(row: Array, bound: Any, wanted: int, keys: Array, places: Array, largest: bool) -> Any:
    """Copies the keys that are not worse than a bound, but none of its equals once there are enough. Counts them."""

    def may_count(key: Any, takes_ties: Any) -> Any:
        return (~(key < bound) if largest else (key <= bound) | (bound != bound)) & (takes_ties | (key != bound))

    found = np.int64(0)
    for block in range((len(row) + _LANES - 1) // _LANES):
        first, takes_ties = block * _LANES, found < wanted
        hits = np.int32(first + _LANES > len(row))
        if first + _LANES <= len(row):
            for n in range(_LANES):
                hits |= np.int32(may_count(row[first + n], takes_ties))
        if hits:
            for n in range(first, min(first + _LANES, len(row))):
                keys[found], places[found] = row[n], n
                found += np.int64(may_count(row[n], takes_ties))
    return found
