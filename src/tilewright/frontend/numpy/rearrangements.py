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


@inlined_for(np.rollaxis)
def _rollaxis(a: Any, axis: Any, start: Any = 0) -> Any:
    source, before = axis % a.ndim, start + a.ndim if start < 0 else start
    return np.moveaxis(a, source, before - (source < before))


@inlined_for(np.apply_along_axis)
def _apply_along_axis(func1d: Any, axis: Any, arr: Any, *args: Any) -> Any:
    rows = np.moveaxis(arr, axis, -1)
    results = np.array([func1d(row, *args) for row in rows.reshape(math.prod(rows.shape[:-1]), rows.shape[-1])])
    if results.ndim > 2:
        refuse("the function of np.apply_along_axis must return a number or a vector", "Write a loop.")
    results = results.reshape(rows.shape[:-1] + results.shape[1:])
    return np.moveaxis(results, -1, axis) if results.ndim == rows.ndim else results


@inlined_for(np.choose, "choose")
def _choose(a: Any, choices: Any) -> Any:
    picks, *options = np.broadcast_arrays(a, *choices)
    if np.any((picks < 0) | (picks >= len(options))):
        raise ValueError("invalid entry in choice array")
    return np.take_along_axis(np.stack(options), picks[None], 0)[0]


@inlined_for(np.place)
def _place(arr: Any, mask: Any, vals: Any) -> None:
    places = np.flatnonzero(mask)
    np.put(arr, places, np.ravel(vals)[np.arange(len(places)) % np.size(vals)])


@inlined_for(np.fromiter)
def _fromiter(items: Any, /, dtype: Any, count: Any = -1) -> Any:
    values = np.array([item for item in items], dtype)  # noqa: C416 (it takes any iterable)
    if count > len(values):
        raise ValueError("the iterator of np.fromiter is too short")
    return values if count < 0 else values[:count].copy()


@inlined_for(np.packbits)
def _packbits(a: Any, /, axis: Any = None, bitorder: Any = "big") -> Any:
    rows = np.ravel(a) if axis is None else np.moveaxis(a, axis, -1)
    count = (rows.shape[-1] + 7) // 8
    bits = np.zeros((*rows.shape[:-1], 8 * count), np.uint8)
    bits[..., : rows.shape[-1]] = rows != 0
    packed = (bits.reshape((*rows.shape[:-1], count, 8)) << _bit_places(bitorder)).sum(-1, np.uint8)
    return packed if axis is None else np.moveaxis(packed, -1, axis)


@inlined_for(np.unpackbits)
def _unpackbits(a: Any, /, axis: Any = None, *, bitorder: Any = "big") -> Any:
    rows = np.ravel(a) if axis is None else np.moveaxis(a, axis, -1)
    bits = (rows[..., None] >> _bit_places(bitorder) & 1).reshape((*rows.shape[:-1], 8 * rows.shape[-1]))
    return bits if axis is None else np.moveaxis(bits, -1, axis)


def _bit_places(order: Any) -> Any:
    assert order in ("big", "little"), "the bitorder must be 'big' or 'little'"
    return np.arange(8, dtype=np.uint8)[:: -1 if order == "big" else 1]


_SYNONYMS: dict[Any, Any] = {
    np.asanyarray: lambda a, dtype=None: np.asarray(a, dtype),
    np.astype: lambda x, dtype, /, *, copy=True: x.astype(dtype, copy=copy),
    np.fix: lambda x: np.trunc(x),
    np.isfortran: lambda a: a.flags.f_contiguous and not a.flags.c_contiguous,
    np.matrix_transpose: lambda x, /: x.mT,
}
for _function, _kernel in _SYNONYMS.items():
    inlined_for(_function)(_kernel)
