"""NumPy's functions that are written as kernels, and inlined like a user's helpers."""

from typing import Any

import numpy as np

from tilewright.arrays.sorting import is_before
from tilewright.frontend.python.registry import inlined_for


@inlined_for(np.searchsorted, "searchsorted")
def _searchsorted(a: Any, v: Any, side: Any = "left") -> Any:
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


@inlined_for(np.bincount)
def _bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    values = np.asarray(x)
    if weights is not None and len(weights) != len(values):
        raise ValueError("the weights of np.bincount must be as many as its numbers")
    if minlength < 0:
        raise ValueError("the minlength of np.bincount must not be negative")
    length = minlength if minlength or not len(values) else max(int(values.max()) + 1, 0)
    counts = np.zeros(length, np.int64 if weights is None else np.float64)
    for number, value in enumerate(values):
        if value < 0 or value >= length:
            raise ValueError("np.bincount takes no negative numbers, and in a kernel none from a given minlength on")
        counts[int(value) if value.dtype == np.bool_ else value] += 1 if weights is None else weights[number]
    return counts


@inlined_for(np.cross)
def _cross(a: Any, b: Any) -> Any:
    first, second = np.asarray(a), np.asarray(b)
    if first.shape[-1] != 3 or second.shape[-1] != 3:
        raise ValueError("np.cross takes vectors of three elements")
    parts = [first[..., j] * second[..., k] - first[..., k] * second[..., j] for j, k in ((1, 2), (2, 0), (0, 1))]
    return np.stack(parts, axis=-1)


@inlined_for(np.convolve)
def _convolve(a: Any, v: Any, mode: Any = "full") -> Any:
    return _convolution(a, v, mode, 0)


@inlined_for(np.correlate)
def _correlate(a: Any, v: Any, mode: Any = "valid") -> Any:
    return _convolution(a, np.flip(v), mode, min(max(len(v) - len(a), 0), 1))


def _convolution(a: Any, v: Any, mode: Any, lag: Any) -> Any:
    """Convolves two vectors. With a `lag` of 1, the mode 'same' takes the later of two middles."""
    assert mode in ("full", "same", "valid"), "the mode of a convolution must be 'full', 'same' or 'valid'"
    signal, taps = np.asarray(a), np.asarray(v)
    longer, shorter = max(len(signal), len(taps)), min(len(signal), len(taps))
    if shorter == 0:
        raise ValueError("a convolution takes no empty vector")
    skipped = 0 if mode == "full" else (shorter - 1 + lag) // 2 if mode == "same" else shorter - 1
    count = longer + shorter - 1 if mode == "full" else longer if mode == "same" else longer - shorter + 1
    result = np.zeros(count, np.result_type(signal.dtype, taps.dtype))
    for n in range(count):
        for tap in range(len(taps)):
            if 0 <= n + skipped - tap < len(signal):
                result[n] += result.dtype.type(signal[n + skipped - tap]) * result.dtype.type(taps[tap])
    return result


@inlined_for("tolist")
def _tolist(a: Any) -> Any:
    return [_tolist(row) for row in a] if np.ndim(a) else a.item()
