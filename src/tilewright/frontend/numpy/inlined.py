"""NumPy's functions that are written as kernels, and inlined like a user's helpers."""

from typing import Any

import numpy as np

from tilewright.arrays.sorting import is_before, merged_in_parallel, sorts_in_parallel
from tilewright.frontend.python.registry import INLINED_FUNCTIONS, INLINED_METHODS, handles

_SHORT = 16
"""Up to this length, sorting compares fixed pairs and so needs no branches."""

handles(sorts_in_parallel)(lambda _: sorts_in_parallel())


def _merge_sort(keys: Any, order: Any) -> None:
    """Sorts stably, in place. `order`, unless it is None, is permuted like the keys."""
    count, width = len(keys), 1
    merged, sources = np.empty_like(keys), np.zeros(count, np.int64)
    while width < count:
        for low in range(0, count, 2 * width):
            middle, high = min(low + width, count), min(low + 2 * width, count)
            left, right = low, middle
            for place in range(low, high):
                is_left = right >= high or (left < middle and not is_before(keys[right], keys[left]))
                source = left if is_left else right
                merged[place] = keys[source]
                if order is not None:
                    sources[place] = order[source]
                left, right = (left + 1, right) if is_left else (left, right + 1)
        keys[:] = merged
        if order is not None:
            order[:] = sources
        width *= 2


def _exchange_sort(keys: Any) -> None:
    for done in range(len(keys) - 1):
        for place in range(len(keys) - 1 - done):
            a, b = keys[place], keys[place + 1]
            keys[place], keys[place + 1] = (b, a) if is_before(b, a) else (a, b)


def _of_one_type(result: Any) -> Any:
    """Makes an array writable, even if its float type depends on the path taken."""
    return result.astype(result.dtype, copy=False)


def _rows(a: Any, axis: Any) -> Any:
    if axis is None:
        return _of_one_type(np.asarray(a).flatten())
    return _of_one_type(np.moveaxis(a, axis, -1).copy())


def sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    """Stands in for `np.sort`."""
    rows = _rows(a, axis)
    if sorts_in_parallel() and rows.shape[-1] > _SHORT:
        rows[...] = merged_in_parallel(rows, is_before, rows.shape[-1])[0]
    else:
        for row in np.ndindex(rows.shape[:-1]):
            if rows.shape[-1] <= _SHORT:
                _exchange_sort(rows[row])
            else:
                _merge_sort(rows[row], None)
    return rows if axis is None else np.moveaxis(rows, -1, axis)


def sort_in_place(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> None:
    """Stands in for `a.sort()`."""
    a[...] = sort(a, axis)


def argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    """Stands in for `np.argsort`."""
    rows = _rows(a, axis)
    if sorts_in_parallel():
        order = merged_in_parallel(rows, is_before, rows.shape[-1])[1].copy()
    else:
        order = np.broadcast_to(np.arange(rows.shape[-1]), rows.shape).copy()
        for row in np.ndindex(rows.shape[:-1]):
            _merge_sort(rows[row], order[row])
    return order if axis is None else np.moveaxis(order, -1, axis)


def median(a: Any, axis: Any = None) -> Any:
    """Stands in for `np.median`."""
    rows = sort(_rows(a, axis))
    count = rows.shape[-1]
    middle = np.mean(rows[..., (count - 1) // 2 : count // 2 + 1], axis=-1)
    last = rows[..., -1]
    return np.where(last != last, last.astype(middle.dtype), middle)


def searchsorted(a: Any, v: Any, side: Any = "left") -> Any:
    """Stands in for `np.searchsorted`."""
    assert side in ("left", "right"), "the side of np.searchsorted must be 'left' or 'right'"
    keys, values = np.asarray(a), np.ravel(v)
    places = np.empty(len(values), np.int64)
    for number, value in enumerate(values):
        if np.uint64 in (keys.dtype, value.dtype) and "i" in (keys.dtype.kind, value.dtype.kind):
            value = np.float64(value)  # their common type, in which NumPy searches
        low, high = 0, len(keys)
        while low < high:
            middle = (low + high) // 2
            is_past = is_before(keys[middle], value) if side == "left" else not is_before(value, keys[middle])
            low, high = (middle + 1, high) if is_past else (low, middle)
        places[number] = low
    return places.reshape(np.shape(v)) if np.ndim(v) else places[0]


def bincount(x: Any, /, weights: Any = None, *, minlength: Any) -> Any:
    """Stands in for `np.bincount`."""
    counts = np.zeros(minlength, np.int64 if weights is None else np.float64)
    if weights is not None and len(weights) != len(x):
        raise ValueError("the weights of np.bincount must be as many as its numbers")
    for number, value in enumerate(np.asarray(x)):
        if value < 0 or value >= minlength:
            raise ValueError("in a kernel, np.bincount takes only numbers from 0 to below its minlength")
        counts[int(value) if value.dtype == np.bool_ else value] += 1 if weights is None else weights[number]
    return counts


def cross(a: Any, b: Any) -> Any:
    """Stands in for `np.cross`."""
    first, second = np.asarray(a), np.asarray(b)
    if first.shape[-1] != 3 or second.shape[-1] != 3:
        raise ValueError("np.cross takes vectors of three elements")
    parts = [first[..., j] * second[..., k] - first[..., k] * second[..., j] for j, k in ((1, 2), (2, 0), (0, 1))]
    return np.stack(parts, axis=-1)


def convolve(a: Any, v: Any, mode: Any = "full") -> Any:
    """Stands in for `np.convolve`."""
    assert mode in ("full", "same", "valid"), "the mode of np.convolve must be 'full', 'same' or 'valid'"
    signal, taps = np.asarray(a), np.asarray(v)
    longer, shorter = max(len(signal), len(taps)), min(len(signal), len(taps))
    if shorter == 0:
        raise ValueError("np.convolve takes no empty vector")
    skipped = 0 if mode == "full" else (shorter - 1) // 2 if mode == "same" else shorter - 1
    count = longer + shorter - 1 if mode == "full" else longer if mode == "same" else longer - shorter + 1
    result = np.zeros(count, np.result_type(signal.dtype, taps.dtype))
    for n in range(count):
        for tap in range(len(taps)):
            if 0 <= n + skipped - tap < len(signal):
                result[n] += result.dtype.type(signal[n + skipped - tap]) * result.dtype.type(taps[tap])
    return result


INLINED_FUNCTIONS.update(
    {getattr(np, ours.__name__): ours for ours in (sort, argsort, median, searchsorted, bincount, cross, convolve)}
)
INLINED_METHODS.update(sort=sort_in_place, argsort=argsort, searchsorted=searchsorted)
