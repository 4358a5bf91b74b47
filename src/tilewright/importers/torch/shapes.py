"""ATen's operators that make and move elements."""

import math
from collections.abc import Sequence
from typing import Any

from tilewright.errors import require
from tilewright.graph.operators import indexing
from tilewright.graph.operators import shapes as ops
from tilewright.graph.operators.shapes import axis_of, changed
from tilewright.graph.terms import Term, inside, where
from tilewright.graph.values import Indices, Value, broadcast_shape, compute
from tilewright.importers.torch.registry import CONVERTERS, converts, result_type, typed
from tilewright.ir.dtypes import FLOAT64, INT64, is_integer


def _filled(shape: Sequence[int], number: Any) -> Value:
    return ops.expand(typed(number), shape)


CONVERTERS.update(
    {
        "view.default": ops.reshape,
        "_unsafe_view": ops.reshape,
        "permute": lambda x, dims: ops.transpose(x, ops.axes_in(dims, x.rank)),
        "unsqueeze": lambda x, dim: ops.unsqueeze(x, [dim]),
        "split_with_sizes": lambda x, sizes, dim=0: ops.split(x, axis_of(dim, x.rank), sizes),
        "repeat": lambda x, counts: ops.tile(ops.reshape(x, [1] * (len(counts) - x.rank) + [*x.shape]), counts),
        "full": lambda size, fill_value, **_: _filled(size, fill_value),
        "full_like": lambda x, fill_value, **_: _filled(x.shape, fill_value),
        "fill": lambda x, value: _filled(x.shape, value),
        "scalar_tensor": lambda number, **_: typed(number),
        "empty.memory_format": lambda size, **_: _filled(size, 0),
        "gather": lambda x, dim, index, sparse_grad=False: indexing.gather_elements(
            x, _from_zero(index), axis_of(dim, x.rank)
        ),
        "embedding": lambda weight, indices, *_: indexing.gather(weight, _from_zero(indices), 0),
        "index_select": lambda x, dim, index: indexing.gather(
            x, _from_zero(ops.reshape(index, [-1])), axis_of(dim, x.rank)
        ),
    }
)


def _from_zero(indices: Value) -> Value:
    """These may not count from the end, so a negative one becomes one that is out of range."""
    return where(indices < 0, 1 << 62, indices.astype(INT64))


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
    return ops.pad(x, before, after, value)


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


@converts("arange.start_step")
def _arange(start: Any, end: Any, step: Any = 1, **_: Any) -> Value:
    is_whole = all(isinstance(number, int) for number in (start, end, step))
    require(is_whole or not is_integer(result_type.get()), "it counts integers in fractions")
    own, count = (
        INT64 if is_whole else FLOAT64,
        len(range(start, end, step)) if is_whole else math.ceil((end - start) / step),
    )
    return compute([max(count, 0)], lambda at: Term(at[0]).astype(own) * step + start)


@converts("index.Tensor", "_unsafe_index")
def _index(x: Value, indices: Sequence[Value | None]) -> Value:
    picks = {axis: each for axis, each in enumerate(indices) if each is not None}
    require(all(each.dtype.kind == "i" for each in picks.values()), "a mask makes its shape depend on data")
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
