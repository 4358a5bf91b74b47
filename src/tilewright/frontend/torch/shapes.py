"""ATen's operators that make and move elements."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from tilewright.arrays import indexing
from tilewright.arrays import shapes as ops
from tilewright.arrays.shapes import axis_of, changed
from tilewright.arrays.terms import Term, inside, where
from tilewright.errors import require
from tilewright.frontend.torch.registry import CONVERTERS, converts, raises_outside, result_type, torch_type, typed
from tilewright.graph.values import Indices, Value, broadcast_shape, compute, constant
from tilewright.ir.dtypes import is_integer
from tilewright.runtime.tensors import array_of

_EXACT_FLOATS = 1 << 24
"""float32 holds each integer below this."""


def _filled(shape: Sequence[int], number: Any) -> Value:
    return ops.expand(typed(number), shape)


CONVERTERS.update(
    {
        "view.default": ops.reshape,
        "_unsafe_view": ops.reshape,
        "reshape": ops.reshape,
        "permute": lambda x, dims: ops.transpose(x, ops.axes_in(dims, x.rank)),
        "unsqueeze": lambda x, dim: ops.unsqueeze(x, [dim]),
        "split_with_sizes": lambda x, sizes, dim=0: ops.split(x, axis_of(dim, x.rank), sizes),
        "repeat": lambda x, counts: ops.tile(ops.reshape(x, [1] * (len(counts) - x.rank) + [*x.shape]), counts),
        "full": lambda size, fill_value, **_: _filled(size, fill_value),
        "full_like": lambda x, fill_value, **_: _filled(x.shape, fill_value),
        "fill": lambda x, value: _filled(x.shape, value),
        "scalar_tensor": lambda number, **_: typed(number),
        "empty_like": lambda x, **_: _filled(x.shape, 0),
        "empty.memory_format": lambda size, **_: _filled(size, 0),
        "embedding": lambda weight, indices, *_: _index_select(weight, 0, indices),
        "index_select": lambda x, dim, index: _index_select(x, dim, ops.reshape(index, [-1])),
    }
)


def _index_select(x: Value, dim: int, index: Value) -> Value:
    axis = axis_of(dim, x.rank)
    raises_outside(index, 0, x.shape[axis])
    return indexing.gather(x, index, axis)


@converts("gather")
def _gather(x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    axis = axis_of(dim, x.rank)
    raises_outside(index, 0, x.shape[axis])
    return indexing.gather_elements(x, index, axis)


@converts("expand")
def _expand(x: Value, size: Sequence[int], implicit: bool = False) -> Value:
    return ops.expand(x, [x.shape[n - len(size)] if extent == -1 else extent for n, extent in enumerate(size)])


@converts("squeeze")
def _squeeze(x: Value, dims: Any = None) -> Value:
    axes = range(x.rank) if dims is None or not x.rank else [dims] if isinstance(dims, int) else dims
    return ops.squeeze(x, [axis for axis in axes if x.shape[axis] == 1])


@converts("select")
def _select(x: Value, dim: int, index: int) -> Value:
    return ops.pick(x, axis_of(dim, x.rank), axis_of(index, x.shape[dim]))


@converts("slice")
def _slice(x: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Value:
    return ops.sliced(x, axis_of(dim, x.rank), range(x.shape[dim])[start:end:step])


@converts("flip")
def _flip(x: Value, dims: Sequence[int]) -> Value:
    for axis in ops.axes_in(dims, x.rank):
        x = ops.sliced(x, axis, range(x.shape[axis])[::-1])
    return x


@converts("cat")
def _concatenate(parts: Sequence[Value], dim: int = 0) -> Value:
    return ops.concatenate([typed(part) for part in [p for p in parts if p.shape != (0,)] or parts[:1]], dim)


@converts("constant_pad_nd")
def _pad(x: Value, pad: Sequence[int], value: float = 0) -> Value:
    before, after = ([0] * (x.rank - len(pad) // 2) + [*pad[side::2]][::-1] for side in (0, 1))
    return ops.pad(x, before, after, typed(value))


@converts("slice_scatter")
def _slice_scatter(
    x: Value, source: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Value:
    axis, part = axis_of(dim, x.rank), range(x.shape[dim])[start:end:step]

    def element(at: Indices) -> Term:
        offset = at[axis] - part.start
        hits = inside((offset, 0, len(part) * step), (offset % step, 0, 1))
        return where(hits, typed(source)[changed(at, axis, offset // step)], x[at])

    return compute(x.shape, element) if part else x


@converts("select_scatter")
def _select_scatter(x: Value, source: Value, dim: int, index: int) -> Value:
    first = axis_of(index, x.shape[dim])
    return _slice_scatter(x, ops.unsqueeze(source, [axis_of(dim, x.rank)]), dim, first, first + 1)


def _evaluated(function: Any, *args: Any, **_: Any) -> Value:
    """A constant that PyTorch computes, since its roundings depend on the type and on the width of the vectors."""
    require(not any(isinstance(each, Value) for each in args), "its ends are tensors")
    return constant(array_of(function(*args, dtype=torch_type(result_type()), device="cpu")))


CONVERTERS.update({name: partial(_evaluated, getattr(torch, name)) for name in ("linspace", "logspace")})


@converts("arange")
def _arange(*numbers: Any, **_: Any) -> Value:
    is_exact = is_integer(result_type()) or result_type().itemsize >= 4
    if not is_exact or not all(type(each) is int and abs(each) < _EXACT_FLOATS for each in numbers):
        return _evaluated(torch.arange, *numbers)
    places = range(*numbers)
    return compute([len(places)], lambda at: Term(at[0] * places.step + places.start))


@converts("index.Tensor", "_unsafe_index")
def _index(x: Value, indices: Sequence[Value | None]) -> Value:
    picks = {axis: each for axis, each in enumerate(indices) if each is not None}
    require(all(each.dtype.kind == "i" for each in picks.values()), "a mask makes its shape depend on data")
    for axis, each in picks.items():
        raises_outside(each, -x.shape[axis], x.shape[axis])
    picked, others = (
        broadcast_shape(*(each.shape for each in picks.values())),
        [n for n in range(x.rank) if n not in picks],
    )
    first = min(picks) if max(picks) - min(picks) == len(picks) - 1 else 0

    def element(at: Indices) -> Term:
        own, rest = at[first : first + len(picked)], iter((*at[:first], *at[first + len(picked) :]))
        return x[[picks[n].broadcast(own).position(x.shape[n]) if n in picks else next(rest) for n in range(x.rank)]]

    extents = [x.shape[n] for n in others]
    return compute((*extents[:first], *picked, *extents[first:]), element)
