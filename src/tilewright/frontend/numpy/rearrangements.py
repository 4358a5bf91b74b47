"""The ways to rearrange elements that are a few lines of other NumPy functions, as kernels."""

import math
from typing import Any

import numpy as np

from tilewright.frontend.numpy.calls import refuse
from tilewright.frontend.python.registry import inlined_for


@inlined_for(np.atleast_3d)
def _atleast_3d(a: Any, /) -> Any:
    return np.atleast_2d(a)[..., None] if np.ndim(a) < 3 else np.asarray(a)


@inlined_for(np.dstack)
def _dstack(tup: Any) -> Any:
    return np.concatenate([np.atleast_3d(each) for each in tup], 2)


def _splitting(axis: int) -> Any:
    def split(ary: Any, indices_or_sections: Any) -> Any:
        return np.split(ary, indices_or_sections, 0 if axis == 1 and np.ndim(ary) == 1 else axis)

    return split


for _axis, _function in enumerate((np.vsplit, np.hsplit, np.dsplit)):
    inlined_for(_function)(_splitting(_axis))


@inlined_for(np.resize)
def _resize(a: Any, new_shape: Any) -> Any:
    values = np.ravel(a)
    result = np.zeros(math.prod(new_shape) if np.ndim(new_shape) else new_shape, values.dtype)
    for copy in range(-(-len(result) // len(values)) if len(values) else 0):
        part = result[copy * len(values) : (copy + 1) * len(values)]
        part[:] = values[: len(part)]
    return result.reshape(new_shape)


@inlined_for(np.insert)
def _insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    rows = np.ravel(arr) if axis is None else np.moveaxis(arr, axis, 0)
    if np.ndim(obj) or np.ndim(values) > max(rows.ndim - 1, 1):
        refuse("np.insert takes one position, and one row or the elements of a vector", "Use np.concatenate.")
    if not -len(rows) <= obj <= len(rows):
        raise IndexError("the position of np.insert is out of bounds")
    place = obj + len(rows) if obj < 0 else obj
    count = np.size(values) if rows.ndim == 1 else 1
    result = np.empty((len(rows) + count, *rows.shape[1:]), rows.dtype)
    result[:place], result[place : place + count], result[place + count :] = rows[:place], values, rows[place:]
    return result if axis is None else np.moveaxis(result, 0, axis)


@inlined_for(np.diagflat)
def _diagflat(v: Any, k: Any = 0) -> Any:
    return np.diag(np.ravel(v), k)
