"""Operators that only move elements. They become index maps in their readers."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import TypeVar

from tilewright.arrays.terms import Number, Term, inside, number, where
from tilewright.errors import require
from tilewright.graph.values import Indices, Value, broadcast_shape, compute
from tilewright.ir.dtypes import INT64, DType
from tilewright.ir.expr import less
from tilewright.ir.index import ZERO, Index, greatest, least

T = TypeVar("T")

_MAX_PARTS = 32
"""That one formula chooses from. More are joined in groups first."""


def axis_of(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"there is no axis {axis} among {rank}")
    return axis % rank


def axes_in(axes: Sequence[int], rank: int) -> list[int]:
    found = [axis_of(axis, rank) for axis in axes]
    require(len(set(found)) == len(found), f"the axes {list(axes)} are not distinct")
    return found


def changed(items: Sequence[T], axis: int, *new: T) -> tuple[T, ...]:
    """With one item replaced by any number of others."""
    return *items[:axis], *new, *items[axis + 1 :]


def linear_position(indices: Sequence[Index], shape: Sequence[int]) -> Index:
    return sum((value * math.prod(shape[axis + 1 :]) for axis, value in enumerate(indices)), ZERO)


def unraveled(position: Index, shape: Sequence[int]) -> list[Index]:
    return [position // max(math.prod(shape[axis + 1 :]), 1) % max(extent, 1) for axis, extent in enumerate(shape)]


def full(shape: Sequence[int], value: Number, dtype: DType) -> Value:
    return compute(shape, lambda _: number(value, dtype))


def reshape(x: Value, shape: Sequence[int]) -> Value:
    """One extent may be -1."""
    known = math.prod(extent for extent in shape if extent != -1)
    new = [x.size // max(known, 1) if extent == -1 else extent for extent in shape]
    fits = math.prod(new) == x.size and list(shape).count(-1) <= 1 and min(new, default=0) >= 0
    require(fits, f"an operand of shape {x.shape} cannot take the shape {tuple(shape)}")
    return compute(new, lambda at: x[unraveled(linear_position(at, new), x.shape)])


def along(x: Value, axis: int, rank: int) -> Value:
    """A vector, to be broadcast along one axis of some others."""
    return reshape(x, changed([1] * rank, axis, x.size))


def transpose(x: Value, order: Sequence[int]) -> Value:
    require(sorted(order) == list(range(x.rank)), f"{list(order)} is not an order of {x.rank} axes")
    return compute([x.shape[axis] for axis in order], lambda at: x[[at[order.index(n)] for n in range(x.rank)]])


def move_axis(x: Value, source: int, target: int) -> Value:
    order = [axis for axis in range(x.rank) if axis != axis_of(source, x.rank)]
    order.insert(axis_of(target, x.rank), source % x.rank)
    return transpose(x, order)


def expand(x: Value, shape: Sequence[int]) -> Value:
    require(min(shape, default=0) >= 0, f"{tuple(shape)} is not a shape")
    return compute(broadcast_shape(x.shape, tuple(shape)), x.broadcast)


def unsqueeze(x: Value, axes: Sequence[int]) -> Value:
    new, extents = axes_in(axes, x.rank + len(axes)), iter(x.shape)
    return reshape(x, [1 if axis in new else next(extents) for axis in range(x.rank + len(axes))])


def squeeze(x: Value, axes: Sequence[int]) -> Value:
    gone = axes_in(axes, x.rank)
    require(all(x.shape[axis] == 1 for axis in gone), f"the axes {list(axes)} of {x.shape} do not have one element")
    return reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in gone])


def sliced(x: Value, axis: int, part: range) -> Value:
    step = part.step if len(part) > 1 else 1
    return compute(changed(x.shape, axis, len(part)), lambda at: x[changed(at, axis, at[axis] * step + part.start)])


def pick(x: Value, axis: int, position: int) -> Value:
    return squeeze(sliced(x, axis, range(position, position + 1)), [axis])


def split(x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    require(sum(sizes) == x.shape[axis] and min(sizes) >= 0, f"{list(sizes)} do not add up to {x.shape[axis]}")
    return [sliced(x, axis, range(stop - size, stop)) for size, stop in zip(sizes, accumulate(sizes), strict=True)]


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    axis = axis_of(axis, parts[0].rank)
    kinds = {(part.rank, changed(part.shape, axis), part.dtype) for part in parts}
    require(len(kinds) == 1, f"it cannot join {' and '.join(f'{p.dtype}{list(p.shape)}' for p in parts)}")
    parts = [part for part in parts if part.shape[axis]] or parts[:1]
    while len(parts) > _MAX_PARTS:
        parts = [concatenate(parts[n : n + _MAX_PARTS], axis) for n in range(0, len(parts), _MAX_PARTS)]
    starts = [0, *accumulate(part.shape[axis] for part in parts)]

    def element(at: Indices, first: int, stop: int) -> Term:
        if stop - first == 1:
            return parts[first][changed(at, axis, at[axis] - starts[first])]
        middle = (first + stop) // 2
        return where(Term(less(at[axis], starts[middle])), element(at, first, middle), element(at, middle, stop))

    return compute(changed(parts[0].shape, axis, starts[-1]), lambda at: element(at, 0, len(parts)))


def stack(parts: Sequence[Value], axis: int) -> Value:
    return concatenate([unsqueeze(part, [axis]) for part in parts], axis)


def tile(x: Value, repeats: Sequence[int]) -> Value:
    require(len(repeats) == x.rank, f"it has {len(repeats)} counts for {x.rank} axes")
    shape = [extent * count for extent, count in zip(x.shape, repeats, strict=True)]
    return compute(shape, lambda at: x[[value % max(extent, 1) for value, extent in zip(at, x.shape, strict=True)]])


def pad(x: Value, before: Sequence[int], after: Sequence[int], filling: Value | Number = 0) -> Value:
    """A negative amount crops."""

    def element(at: Indices) -> Term:
        places = [value - amount for value, amount in zip(at, before, strict=True)]
        other = filling[[0] * filling.rank] if isinstance(filling, Value) else filling
        return where(inside(*((value, 0, n) for value, n in zip(places, x.shape, strict=True))), x[places], other)

    return compute(list(map(sum, zip(x.shape, before, after, strict=True))), element)


def extend(x: Value, before: Sequence[int], after: Sequence[int], mode: str) -> Value:
    """Pads with its own elements. `mode` is "edge", "reflect" or "wrap"."""
    x = pad(x, [min(n, 0) for n in before], [min(n, 0) for n in after])
    before, after = ([max(n, 0) for n in side] for side in (before, after))

    def place(value: Index, extent: int) -> Index:
        if mode == "edge" or extent <= 1:
            return least(greatest(value, 0), extent - 1)
        period = 2 * extent - 2
        return value % extent if mode == "wrap" else least(value % period, period - value % period)

    shape = list(map(sum, zip(x.shape, before, after, strict=True)))
    return compute(shape, lambda at: x[[place(v - low, n) for v, low, n in zip(at, before, x.shape, strict=True)]])


def triangle(x: Value, diagonal: Value, upper: bool) -> Value:
    require(x.rank >= 2, "it needs at least two axes")

    def element(at: Indices) -> Term:
        distance, limit = Term(at[-1] - at[-2]), diagonal[[0] * diagonal.rank].astype(INT64)
        return where(distance >= limit if upper else distance <= limit, x[at], 0)

    return compute(x.shape, element)
