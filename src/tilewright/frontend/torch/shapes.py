"""ATen's operators that make and move elements."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from tilewright.arrays import indexing, movement
from tilewright.arrays.lazy import LazyArray, constant
from tilewright.arrays.shapes import Extents, axis_of, decide, fixed
from tilewright.errors import require
from tilewright.frontend.torch.registry import (
    CONVERTERS,
    converts,
    raises_outside,
    reshaped,
    result_shape,
    result_type,
    torch_type,
    typed,
)
from tilewright.ir.dtypes import INT64, is_integer
from tilewright.ir.expr import conjunction, in_range
from tilewright.ir.index import ZERO, Expr, Index, index
from tilewright.runtime.tensors import array_of

_EXACT_FLOATS = 1 << 24
"""float32 holds each integer below this."""


def _filled(shape: Extents, number: Any) -> LazyArray:
    return movement.broadcast_to(typed(number), shape)


CONVERTERS.update(
    {
        **dict.fromkeys(("view.default", "_unsafe_view", "reshape"), lambda x, _: reshaped(x)),
        "expand": lambda x, *_, **__: movement.broadcast_to(x, result_shape()),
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
        "index_select": lambda x, dim, index: _index_select(x, dim, movement.reshape(index, [index.size])),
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


@converts("squeeze")
def _squeeze(x: LazyArray, dims: Any = None) -> LazyArray:
    axes = range(x.rank) if dims is None or not x.rank else [dims] if isinstance(dims, int) else dims
    return movement.squeeze(x, movement.unit_axes(x, axes))


@converts("select")
def _select(x: LazyArray, dim: int, position: Index | int) -> LazyArray:
    return movement.pick(x, axis_of(dim, x.rank), movement.from_front(position, x.shape[dim]))


@converts("slice")
def _slice(
    x: LazyArray, dim: int = 0, start: Index | None = None, end: Index | None = None, step: int = 1
) -> LazyArray:
    return movement.sliced(x, axis_of(dim, x.rank), movement.slice_of(x.shape[dim], start, end, step))


@converts("cat")
def _concatenate(parts: Sequence[LazyArray], dim: int = 0) -> LazyArray:
    return movement.concatenate([typed(part) for part in [p for p in parts if p.shape != (ZERO,)] or parts[:1]], dim)


@converts("constant_pad_nd")
def _pad(x: LazyArray, pad: Extents, value: Any = 0) -> LazyArray:
    widths = {x.rank - 1 - n: pair for n, pair in enumerate(zip(pad[::2], pad[1::2], strict=True))}
    return movement.pad(x, widths, typed(value))


def _evaluated(function: Any, *args: Any, **_: Any) -> LazyArray:
    """Lets PyTorch compute a constant, since its roundings depend on the type and on the width of the vectors."""
    require(not any(isinstance(each, LazyArray) for each in args), "its ends are tensors")
    numbers = (fixed(each) if isinstance(each, Index) else each for each in args)
    return constant(array_of(function(*numbers, dtype=torch_type(result_type()), device="cpu")))


CONVERTERS.update({name: partial(_evaluated, getattr(torch, name)) for name in ("linspace", "logspace")})


@converts("arange")
def _arange(*numbers: Any, **_: Any) -> LazyArray:
    start, stop, step = [(0, *numbers, 1), (*numbers, 1), numbers][len(numbers) - 1]
    is_whole = all(type(each) in (int, Index) for each in numbers)
    is_exact = is_integer(result_type()) or result_type().itemsize >= 4
    if is_whole and is_exact and decide(conjunction(_exact_in_float32(start) + _exact_in_float32(stop))):
        return movement.arange(start, step, result_shape()[0], INT64)
    return _evaluated(torch.arange, *numbers)


def _exact_in_float32(number: Index | int) -> list[Expr]:
    return list(in_range(index(number), 1 - _EXACT_FLOATS, _EXACT_FLOATS))


@converts("index.Tensor", "_unsafe_index")
def _index(x: LazyArray, indices: Sequence[LazyArray | None]) -> LazyArray:
    picks = {axis: each for axis, each in enumerate(indices) if each is not None}
    require(all(each.dtype.kind == "i" for each in picks.values()), "a mask makes its shape depend on data")
    for axis, each in picks.items():
        raises_outside(each, -x.shape[axis], x.shape[axis])
    return indexing.take_together(x, picks)
