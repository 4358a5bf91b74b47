"""The functions that give arrays of indices, as kernels."""

import math
from typing import Any

import numpy as np

from tilewright.frontend.numpy.arguments import numbered
from tilewright.frontend.numpy.calls import refuse
from tilewright.frontend.python.registry import inlined_for


def _along(vector: Any, axis: Any, rank: Any) -> Any:
    return vector[(None,) * axis + (...,) + (None,) * (rank - 1 - axis)]


@inlined_for(np.ix_)
def _ix(*args: Any) -> Any:
    vectors = [np.flatnonzero(each) if np.asarray(each).dtype == np.bool_ else np.asarray(each) for each in args]
    return (*[_along(vectors[n], n, len(args)) for n in numbered(args)],)


@inlined_for(np.indices)
def _indices(dimensions: Any, dtype: Any = int, sparse: Any = False) -> Any:
    axes = np.ix_(*[np.arange(extent, dtype=dtype) for extent in dimensions])
    return axes if sparse else np.stack(np.broadcast_arrays(*axes))


@inlined_for(np.fromfunction)
def _fromfunction(function: Any, shape: Any, *, dtype: Any = float) -> Any:
    return function(*[each.copy() for each in np.broadcast_arrays(*np.indices(shape, dtype, sparse=True))])


def _inner_size(shape: Any, axis: Any) -> Any:
    return math.prod(shape[axis + 1 :])


@inlined_for(np.unravel_index)
def _unravel_index(indices: Any, shape: Any) -> Any:
    places, extents = np.asarray(indices, np.int64), shape if np.ndim(shape) else (shape,)
    if np.asarray(indices).dtype.kind == "f":
        refuse("np.unravel_index takes integers")
    if np.any((places < 0) | (places >= math.prod(extents))):
        raise ValueError("an index is out of bounds for the array")
    return (*[places // _inner_size(extents, n) % extents[n] for n in numbered(extents)],)


@inlined_for(np.ravel_multi_index)
def _ravel_multi_index(multi_index: Any, dims: Any) -> Any:
    if len(multi_index) != len(dims) or np.asarray(multi_index[0]).dtype.kind == "f":
        refuse("np.ravel_multi_index takes integers for each axis")
    for n in numbered(dims):
        if np.any((multi_index[n] < 0) | (multi_index[n] >= dims[n])):
            raise ValueError("invalid entry in coordinates array")
    return sum([np.asarray(multi_index[n], np.int64) * _inner_size(dims, n) for n in numbered(dims)])


def _runs(starts: Any, stops: Any) -> Any:
    """Lists the rows and the columns of the elements that lie from a start up to a stop in each row."""
    count = (stops - starts).sum()
    rows, columns, done = np.empty(count, np.int64), np.empty(count, np.int64), 0
    for row, start in enumerate(starts):
        end = done + stops[row] - start
        rows[done:end] = row
        columns[done:end] = np.arange(start, stops[row])
        done = end
    return rows, columns


@inlined_for(np.tril_indices)
def _tril_indices(n: Any, k: Any = 0, m: Any = None) -> Any:
    return _runs(np.zeros(n, np.int64), np.clip(np.arange(n) + (k + 1), 0, n if m is None else m))


@inlined_for(np.triu_indices)
def _triu_indices(n: Any, k: Any = 0, m: Any = None) -> Any:
    return _runs(np.clip(np.arange(n) + k, 0, n if m is None else m), np.full(n, n if m is None else m, np.int64))


@inlined_for(np.tril_indices_from)
def _tril_indices_from(arr: Any, k: Any = 0) -> Any:
    return np.tril_indices(arr.shape[0], k, arr.shape[1])


@inlined_for(np.triu_indices_from)
def _triu_indices_from(arr: Any, k: Any = 0) -> Any:
    return np.triu_indices(arr.shape[0], k, arr.shape[1])


@inlined_for(np.diag_indices)
def _diag_indices(n: Any, ndim: Any = 2) -> Any:
    return (np.arange(n),) * ndim
