"""ATen's operators that make and move elements."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from tilewright.arrays import indexing, movement
from tilewright.arrays.lazy import LazyArray, constant
from tilewright.arrays.shapes import axis_of
from tilewright.errors import require
from tilewright.frontend.torch.registry import CONVERTERS, converts, raises_outside, result_type, torch_type, typed
from tilewright.ir.dtypes import INT64, is_integer
from tilewright.ir.index import ONE, ZERO
from tilewright.runtime.tensors import array_of

_EXACT_FLOATS = 1 << 24
"""float32 holds each integer below this."""


def _filled(shape: Sequence[int], number: Any) -> LazyArray:
    return movement.broadcast_to(typed(number), shape)


CONVERTERS.update(
    {
        "view.default": movement.reshape,
        "_unsafe_view": movement.reshape,
        "reshape": movement.reshape,
        "permute": movement.transpose,
        "flip": movement.flip,
        "unsqueeze": lambda x, dim: movement.unsqueeze(x, [dim]),
        "split_with_sizes": lambda x, sizes, dim=0: movement.split(x, axis_of(dim, x.rank), sizes),
        "repeat": movement.tile,
        "full": lambda size, fill_value, **_: _filled(size, fill_value),
        "full_like": lambda x, fill_value, **_: _filled(x.shape, fill_value),
        "fill": lambda x, value: _filled(x.shape, value),
        "scalar_tensor": lambda number, **_: typed(number),
        "empty_like": lambda x, **_: _filled(x.shape, 0),
        "empty.memory_format": lambda size, **_: _filled(size, 0),
        "embedding": lambda weight, indices, *_: _index_select(weight, 0, indices),
        "index_select": lambda x, dim, index: _index_select(x, dim, movement.reshape(index, [-1])),
    }
)


def _index_select(x: LazyArray, dim: int, index: LazyArray) -> LazyArray:
    axis = axis_of(dim, x.rank)
    raises_outside(index, 0, x.shape[axis])
    return indexing.take(x, index, axis)


@converts("gather")
def _gather(x: LazyArray, dim: int, index: LazyArray, sparse_grad: bool = False) -> LazyArray:
    axis = axis_of(dim, x.rank)
    raises_outside(index, 0, x.shape[axis])
    return indexing.take_along_axis(x, index, axis)


@converts("expand")
def _expand(x: LazyArray, size: Sequence[int], implicit: bool = False) -> LazyArray:
    return movement.broadcast_to(
        x, [x.shape[n - len(size)] if extent == -1 else extent for n, extent in enumerate(size)]
    )


@converts("squeeze")
def _squeeze(x: LazyArray, dims: Any = None) -> LazyArray:
    axes = range(x.rank) if dims is None or not x.rank else [dims] if isinstance(dims, int) else dims
    return movement.squeeze(x, movement.unit_axes(x, axes))


@converts("select")
def _select(x: LazyArray, dim: int, index: int) -> LazyArray:
    return movement.pick(x, axis_of(dim, x.rank), movement.from_front(index, x.shape[dim]))


@converts("slice")
def _slice(x: LazyArray, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> LazyArray:
    return movement.sliced(x, axis_of(dim, x.rank), movement.slice_of(x.shape[dim], start, end, step))


@converts("cat")
def _concatenate(parts: Sequence[LazyArray], dim: int = 0) -> LazyArray:
    return movement.concatenate([typed(part) for part in [p for p in parts if p.shape != (ZERO,)] or parts[:1]], dim)


@converts("constant_pad_nd")
def _pad(x: LazyArray, pad: Sequence[int], value: float = 0) -> LazyArray:
    widths = {x.rank - 1 - n: pair for n, pair in enumerate(zip(pad[::2], pad[1::2], strict=True))}
    return movement.pad(x, widths, typed(value))


@converts("slice_scatter")
def _slice_scatter(
    x: LazyArray, source: LazyArray, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> LazyArray:
    axis = axis_of(dim, x.rank)
    return movement.with_slice(x, axis, movement.slice_of(x.shape[axis], start, end, step), typed(source))


@converts("select_scatter")
def _select_scatter(x: LazyArray, source: LazyArray, dim: int, index: int) -> LazyArray:
    axis = axis_of(dim, x.rank)
    part = movement.Slice(movement.from_front(index, x.shape[axis]), ONE, ONE)
    return movement.with_slice(x, axis, part, movement.unsqueeze(typed(source), [axis]))


def _evaluated(function: Any, *args: Any, **_: Any) -> LazyArray:
    """Lets PyTorch compute a constant, since its roundings depend on the type and on the width of the vectors."""
    require(not any(isinstance(each, LazyArray) for each in args), "its ends are tensors")
    return constant(array_of(function(*args, dtype=torch_type(result_type()), device="cpu")))


CONVERTERS.update({name: partial(_evaluated, getattr(torch, name)) for name in ("linspace", "logspace")})


@converts("arange")
def _arange(*numbers: Any, **_: Any) -> LazyArray:
    is_exact = is_integer(result_type()) or result_type().itemsize >= 4
    if not is_exact or not all(type(each) is int and abs(each) < _EXACT_FLOATS for each in numbers):
        return _evaluated(torch.arange, *numbers)
    places = range(*numbers)
    return movement.arange(places.start, places.step, len(places), INT64)


@converts("index.Tensor", "_unsafe_index")
def _index(x: LazyArray, indices: Sequence[LazyArray | None]) -> LazyArray:
    picks = {axis: each for axis, each in enumerate(indices) if each is not None}
    require(all(each.dtype.kind == "i" for each in picks.values()), "a mask makes its shape depend on data")
    for axis, each in picks.items():
        raises_outside(each, -x.shape[axis], x.shape[axis])
    return indexing.take_together(x, picks)
