"""Medians and quantiles, with NumPy's roundings. Each sorts its numbers, or selects among them if they are many."""

from typing import Any

import numpy as np

from tilewright.arrays.movement import move_axes
from tilewright.arrays.sorting import is_for_gpu
from tilewright.frontend.numpy.arguments import axes_argument
from tilewright.frontend.numpy.calls import refuse
from tilewright.frontend.numpy.ordering import (
    partition_in_place,
    sort_in_place,
    sorted_items,
    suits_network,
    writable_copy,
)
from tilewright.frontend.python.arrays import as_array
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.conversions import fold_call
from tilewright.frontend.python.registry import INLINED_FUNCTIONS, for_kernels
from tilewright.frontend.python.values import Value, is_number, number, scalar
from tilewright.ir.arguments import PYTHON_TYPES
from tilewright.ir.index import product

_SHORT = 25
"""A network selects from so many numbers at most, which is a window of 5 by 5."""
_LONG = 4096
"""From so many numbers on, selecting on one thread beats sorting on several."""
_METHODS = "linear", "lower", "higher", "nearest", "midpoint"


@for_kernels
def _grouped(builder: Builder, a: Value, axis: Value) -> Value:
    """Returns an array with the reduced axes last, and the shape of its reduction without and with those."""
    view = as_array(builder, a)
    axes = sorted(axes_argument(builder, axis, view.rank))
    moved = move_axes(view, axes, range(view.rank - len(axes), view.rank))
    kept = tuple(map(number, moved.shape[: view.rank - len(axes)]))
    return moved, kept, tuple(1 if n in axes else number(extent) for n, extent in enumerate(view.shape))


@for_kernels
def _is_long(builder: Builder, a: Value) -> bool:
    """Tells whether an array is expected to be long. Inside a loop, one whose length is not known is not."""
    count = builder.hint(product(as_array(builder, a).shape))
    return not builder.context.axes if count is None else count >= _LONG


@for_kernels
def _result_type(builder: Builder, function: Any, a: Value, *q: Value, **options: Value) -> Any:
    """Returns the type that one of NumPy's functions gives for arguments of these types."""

    def sample(value: Value) -> Any:
        if not is_number(value):
            return np.ones(1, as_array(builder, value).dtype)
        own = scalar(value)
        return PYTHON_TYPES[own.dtype.name](1) if own.python else own.dtype.type(1)

    return fold_call(lambda: function(np.ones(2, as_array(builder, a).dtype), *map(sample, q), **options).dtype)


def _parts(groups: Any, kept: Any) -> Any:
    """Prepares the numbers for `_ordered`. A GPU sorts all long rows at once."""
    if not is_for_gpu() or groups.size <= _SHORT * np.empty(kept).size:
        return groups, False
    rows = writable_copy(groups, None).reshape((*kept, -1))
    sort_in_place(rows)
    return rows, True


def _ordered(part: Any, is_sorted: bool, selects: bool) -> Any:
    """Returns the numbers of a part in order, as an array or a tuple, unless it `selects` among them later."""
    if is_sorted:
        return part
    if suits_network(part, _SHORT):
        return sorted_items(part)
    keys = writable_copy(part, None)
    if not selects:
        sort_in_place(keys)
    return keys


def _pair(keys: Any, rank: Any, count: Any, selects: bool, skips_nan: bool) -> Any:
    """Returns the number of some rank and the next of `count`. That is NaN if any is, unless it `skips_nan`."""
    after = min(rank + 1, count - 1)
    if selects:
        partition_in_place(keys, rank)
        return keys[rank], np.nanmin(keys[after:]) if skips_nan else keys[after:].min()
    last = keys[-1]
    return keys[rank], last if not skips_nan and np.asarray(last).dtype.kind not in (
        "b",
        "i",
        "u",
    ) and last != last else keys[after]


def _count(part: Any, skips_nan: bool) -> Any:
    return part.size - int(np.count_nonzero(part != part)) if skips_nan else part.size


def _finished(result: Any, shape: Any) -> Any:
    return result.reshape(shape) if len(shape) else result[()]


def _median(function: Any, skips_nan: bool) -> Any:
    def median(a: Any, axis: Any = None, *, overwrite_input: Any = False, keepdims: Any = False) -> Any:
        groups, kept, whole = _grouped(a, axis)
        dtype = _result_type(function, groups)
        wide = np.result_type(dtype, np.float32).type
        parts, is_sorted = _parts(groups, kept)
        result = np.empty(kept, dtype)
        for at in np.ndindex(kept):
            part = parts[(*at, ...)]
            selects = not is_sorted and _is_long(part)
            count = _count(part, skips_nan)
            middle = wide(np.nan)
            if count:
                low, high = _pair(_ordered(part, is_sorted, selects), (count - 1) // 2, count, selects, skips_nan)
                middle = wide(low) if count % 2 and high == high else (wide(low) + wide(high)) / 2
            result[at] = middle
        return _finished(result, whole if keepdims else kept)

    return median


def _interpolated(keys: Any, share: Any, is_weak: bool, count: Any, method: str, selects: bool, skips_nan: bool) -> Any:
    place = (count - 1) * share
    if method != "linear":
        floor, ceiling = np.floor(place), np.ceil(place)
        place = floor if method == "lower" else ceiling if method == "higher" else 0.5 * (floor + ceiling)
        place = np.rint((count - 1) * share) if method == "nearest" else place
    rank = min(int(place), count - 1)
    low, high = _pair(keys, rank, count, selects, skips_nan)
    if method not in ("linear", "midpoint") or np.asarray(place).dtype.kind != "f":
        return low if high == high else high
    weight = float(place - rank) if is_weak else place - rank
    return high - (high - low) * (1 - weight) if weight >= 0.5 else low + (high - low) * weight


def _quantile(function: Any, is_percent: bool, skips_nan: bool) -> Any:
    def quantile(
        a: Any, q: Any, axis: Any = None, *, overwrite_input: Any = False, method: Any = "linear", keepdims: Any = False
    ) -> Any:
        if method not in _METHODS:
            refuse("the method of a quantile must be linear, lower, higher, nearest or midpoint")
        groups, kept, whole = _grouped(a, axis)
        shares = np.true_divide(np.asarray(q), 100) if is_percent else np.asarray(q)[()]
        if not np.all((shares >= 0) & (shares <= 1)):
            raise ValueError("Quantiles must be in the range [0, 1], and percentiles in [0, 100]")
        dtype = _result_type(function, groups, q, method=method)
        is_weak = dtype != np.float64 and not np.ndim(q)
        parts, is_sorted = _parts(groups, kept)
        result = np.empty((*np.shape(q), *kept), dtype)
        for at in np.ndindex(kept):
            part = parts[(*at, ...)]
            selects = not is_sorted and not np.ndim(q) and _is_long(part)
            count = _count(part, skips_nan)
            keys = _ordered(part, is_sorted, selects)
            for which in np.ndindex(np.shape(q)):
                share = shares[which] if len(which) else shares
                if skips_nan and not count:
                    result[(*which, *at)] = np.float64(np.nan)
                elif not count:
                    raise IndexError("there is no quantile of an empty array")
                else:
                    result[(*which, *at)] = _interpolated(keys, share, is_weak, count, method, selects, skips_nan)
        return _finished(result, (*np.shape(q), *(whole if keepdims else kept)))

    return quantile


for _prefix in "", "nan":
    _function = getattr(np, f"{_prefix}median")
    INLINED_FUNCTIONS[_function] = _median(_function, bool(_prefix))
    for _name in "quantile", "percentile":
        _function = getattr(np, _prefix + _name)
        INLINED_FUNCTIONS[_function] = _quantile(_function, _name == "percentile", bool(_prefix))
