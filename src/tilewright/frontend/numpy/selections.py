"""NumPy's functions whose results have a length that depends on data."""

from typing import Any

import numpy as np

from tilewright.frontend.python.arrays import converted, true_places, typed_array
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.registry import INLINED_FUNCTIONS, INLINED_METHODS, handles
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import Value, View
from tilewright.ir.dtypes import BOOL


@handles(np.nonzero, "nonzero")
def nonzero(builder: Builder, a: Value, /) -> tuple[View, ...]:
    """Translates `np.nonzero`."""
    mask = converted(builder, typed_array(builder, a), BOOL)
    if not mask.shape:
        raise Refusal("np.nonzero takes an array with at least one axis", "Use np.atleast_1d.")
    return tuple(true_places(builder, mask.shape, mask.value))


@handles(np.flatnonzero)
def _flat_nonzero(builder: Builder, a: Value) -> View:
    mask = converted(builder, typed_array(builder, a), BOOL)
    return true_places(builder, mask.shape, mask.value, is_flat=True)[0]


def argwhere(a: Any) -> Any:
    """Stands in for `np.argwhere`."""
    return np.stack(np.nonzero(a), axis=1)


def extract(condition: Any, arr: Any) -> Any:
    """Stands in for `np.extract`."""
    return np.take(arr, np.flatnonzero(condition))


def compress(condition: Any, a: Any, axis: Any = None) -> Any:
    """Stands in for `np.compress`."""
    if np.ndim(condition) != 1:
        raise ValueError("the condition of np.compress must be a vector")
    return np.take(a, np.flatnonzero(condition), axis)


def _compress_method(a: Any, condition: Any, axis: Any = None) -> Any:
    return compress(condition, a, axis)


def delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    """Stands in for `np.delete`."""
    is_kept = np.ones(np.size(arr) if axis is None else np.shape(arr)[axis], np.bool_)
    is_kept[obj] = False
    return compress(is_kept, arr, axis)


def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    """Stands in for `np.repeat` with a number of repeats for each element."""
    counts = np.broadcast_to(repeats, (np.size(a) if axis is None else np.shape(a)[axis],))
    if (counts < 0).any():
        raise ValueError("the repeats of np.repeat must not be negative")
    sources, end = np.empty(counts.sum(), np.int64), 0
    for source, count in enumerate(counts):
        sources[end : end + int(count)] = source
        end += int(count)
    return np.take(a, sources, axis)


def unique(ar: Any, return_index: Any = False, return_inverse: Any = False, return_counts: Any = False) -> Any:
    """Stands in for `np.unique`."""
    values = np.ravel(ar)
    order = np.argsort(values, kind="stable") if return_index or return_inverse else None
    ordered = np.sort(values) if order is None else values[order]
    is_first = np.ones(len(values), np.bool_)
    is_first[1:] = (ordered[1:] != ordered[:-1]) & (ordered[:-1] == ordered[:-1])  # All NaNs count as one.
    if order is None and not return_counts:
        return ordered[is_first]
    starts = np.flatnonzero(is_first)
    results: Any = (ordered[starts],)
    if order is not None:
        if return_index:
            results += (order[starts],)
        if return_inverse:
            inverse = np.empty(len(values), np.int64)
            inverse[order] = np.cumsum(is_first) - 1
            results += (inverse.reshape(np.shape(ar)),)
    if return_counts:
        results += (np.diff(np.append(starts, len(values))),)
    return results


def union1d(ar1: Any, ar2: Any) -> Any:
    """Stands in for `np.union1d`."""
    return unique(np.concatenate((np.ravel(ar1), np.ravel(ar2))))


def intersect1d(ar1: Any, ar2: Any, assume_unique: Any = False) -> Any:
    """Stands in for `np.intersect1d`."""
    if assume_unique:
        both = np.sort(np.concatenate((np.ravel(ar1), np.ravel(ar2))))
    else:
        both = np.sort(np.concatenate((unique(ar1), unique(ar2))))
    return both[:-1][both[1:] == both[:-1]]


def trim_zeros(filt: Any, trim: Any = "fb") -> Any:
    """Stands in for `np.trim_zeros` of a vector."""
    assert trim in ("fb", "bf", "f", "b"), "np.trim_zeros trims 'f', 'b' or 'fb'"
    assert np.ndim(filt) == 1, "np.trim_zeros takes a vector"
    start, stop = 0, len(filt)
    while trim != "b" and start < stop and filt[start] == 0:
        start += 1
    while trim != "f" and start < stop and filt[stop - 1] == 0:
        stop -= 1
    return filt[start:stop]


_OURS = argwhere, extract, compress, delete, unique, union1d, intersect1d, trim_zeros
INLINED_FUNCTIONS.update({getattr(np, ours.__name__): ours for ours in _OURS})
INLINED_METHODS.update(compress=_compress_method)
