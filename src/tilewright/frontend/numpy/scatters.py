"""The functions that write to listed places, such as `np.add.at` and `np.put`, and a ufunc's `reduceat`."""

from functools import partial
from typing import Any

import numpy as np

from tilewright.frontend.numpy.calls import refuse
from tilewright.frontend.python.arrays import as_array, copy_of
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.registry import FUNCTIONS, UFUNC_METHODS, for_kernels, inlined_for
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import ListLiteral, Value, View
from tilewright.ir.dtypes import is_integer
from tilewright.ir.stmt import read_by

_WRAPPING = np.add, np.subtract, np.multiply


@for_kernels
def _apart(builder: Builder, value: Value, target: View) -> View:
    """Returns an array that writing to the target does not change."""
    view = as_array(builder, value)
    return copy_of(builder, view) if read_by(view.value) & read_by(target.value) else view


def _at(builder: Builder, function: np.ufunc, a: Value, indices: Value, b: Value = None, /) -> Value:
    if function not in FUNCTIONS or function.nout != 1 or (b is None) != (function.nin == 1):
        raise Refusal(f"np.{function.__name__}.at is not supported with these operands")
    given = indices if isinstance(indices, tuple) and not isinstance(indices, ListLiteral) else (indices,)
    target = as_array(builder, a)
    keys = tuple(_apart(builder, each, target) for each in given)
    if not all(is_integer(key.dtype) for key in keys):
        raise Refusal("the indices of a ufunc's at must be integers", "Convert a mask with np.nonzero.")
    values = None if b is None else _apart(builder, b, target)
    if values is not None and function in _WRAPPING and is_integer(np.result_type(target.dtype, values.dtype)):
        values = FUNCTIONS[np.asarray](builder, values, target.dtype)  # the same bits, and a plain update
    return partial(_update_at, function, target, keys, values)


def _update_at(function: Any, a: Any, indices: Any, b: Any) -> None:
    keys = np.broadcast_arrays(*indices)
    row = a.shape[len(keys) :]
    values = None if b is None else np.broadcast_to(b, keys[0].shape + row)
    for at in np.ndindex(keys[0].shape):
        for inner in np.ndindex(row):
            place = (*[key[at] for key in keys], *inner)
            a[place] = (function(a[place]) if values is None else function(a[place], values[at + inner])).astype(
                a.dtype
            )


def _reduce_at(function: Any, array: Any, indices: Any, axis: Any = 0, dtype: Any = None) -> Any:
    rows, starts = np.moveaxis(array, axis, 0), np.asarray(indices)
    own = function.reduce(np.ones(1, rows.dtype), 0, dtype).dtype
    result = np.empty((len(starts), *rows.shape[1:]), own)
    for n, start in enumerate(starts):
        if not 0 <= start < len(rows):
            raise IndexError("an index of reduceat is out of bounds")
        stop = min(np.int64(starts[n + 1]), len(rows)) if n + 1 < len(starts) else len(rows)
        result[n] = function.reduce(rows[start : max(stop, start + 1)], 0, dtype)
    return np.moveaxis(result, 0, axis)


UFUNC_METHODS["at"] = _at
UFUNC_METHODS["reduceat"] = lambda _, *args, **keywords: partial(_reduce_at, *args, **keywords)


@inlined_for(np.put, "put")
def _put(a: Any, ind: Any, v: Any) -> None:
    places, values = np.ravel(_apart(ind, a)), np.ravel(_apart(v, a))
    for n, place in enumerate(places):
        if len(values):
            a.flat[place] = values[n % len(values)].astype(a.dtype)


@inlined_for(np.putmask)
def _putmask(a: Any, /, mask: Any, values: Any) -> None:
    if np.size(mask) != a.size:
        raise ValueError("putmask: mask and data must be the same size")
    if not np.ndim(values):
        a[np.reshape(mask, a.shape) != 0] = values
    elif np.size(values):
        a[...] = np.where(np.reshape(mask, a.shape), np.resize(values, a.shape).astype(a.dtype), a)


@inlined_for(np.put_along_axis)
def _put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    if axis is None or indices.ndim != arr.ndim:
        refuse("np.put_along_axis takes an axis, and indices with as many axes as the array")
    rows = np.moveaxis(arr, axis, -1)
    places = np.broadcast_to(np.moveaxis(_apart(indices, arr), axis, -1), (*rows.shape[:-1], indices.shape[axis]))
    terms = np.moveaxis(np.broadcast_to(_apart(values, arr), np.moveaxis(places, -1, axis).shape), axis, -1)
    for at in np.ndindex(places.shape):
        rows[(*at[:-1], places[at])] = terms[at].astype(arr.dtype)
