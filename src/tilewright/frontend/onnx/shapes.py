"""ONNX's operators that make, measure and rearrange tensors."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.arrays import indexing, shapes
from tilewright.arrays.elementwise import clip
from tilewright.arrays.shapes import axes_in, axis_of, changed
from tilewright.arrays.terms import Term, inside, number, where
from tilewright.errors import require
from tilewright.frontend.onnx.registry import converts, element_type, numbers, one_of, single
from tilewright.graph.values import Indices, Value, compute, constant
from tilewright.ir.calls import Array
from tilewright.ir.dtypes import FLOAT32, INT64, is_float

Ints = Sequence[int] | None


@converts("Constant")
def make_constant(**attribute: Any) -> Value:
    require(len(attribute) == 1, "it needs exactly one attribute")
    ((name, value),) = attribute.items()
    kind = one_of("its attribute", name.removesuffix("s"), "value", "value_int", "value_float", "sparse_value")
    return constant(value, {"value_int": INT64, "value_float": FLOAT32}.get(kind))


@converts("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: Array | None = None) -> Value:
    filling = constant(np.float32(0) if value is None else value.reshape(()))
    return compute(numbers(shape), lambda _: filling[()])


@converts("Range")
def arange(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    first, stop, step = map(single, (start, limit, delta))
    require(step, "its step is zero")
    count = math.ceil((stop - first) / step) if is_float(start.dtype) else len(range(first, stop, step))
    wide = start.widened().dtype
    return compute([max(count, 0)], lambda at: (Term(at[0]).astype(wide) * step + first).astype(start.dtype))


@converts("EyeLike")
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    require(x.rank == 2, "it needs a matrix")
    one = number(1, x.dtype if dtype is None else element_type(dtype))
    return compute(x.shape, lambda at: where(inside((at[1] - at[0], k, k + 1)), one, 0))


@converts("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return constant(x.shape[start:end], INT64)


@converts("Size")
def size_of(x: Value) -> Value:
    return constant(x.size, INT64)


@converts("Reshape")
def reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    return shapes.reshape(x, [n if n or allowzero else x.shape[axis] for axis, n in enumerate(numbers(shape))])


@converts("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    require(abs(axis) <= x.rank, f"there is no axis {axis} among {x.rank}")
    return shapes.reshape(x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


@converts("Squeeze")
def squeeze(x: Value, given: Value | None = None, *, axes: Ints = None) -> Value:
    return shapes.squeeze(x, numbers(given, numbers(axes, [axis for axis, n in enumerate(x.shape) if n == 1])))


@converts("Unsqueeze")
def unsqueeze(x: Value, given: Value | None = None, *, axes: Ints = None) -> Value:
    return shapes.unsqueeze(x, numbers(given, numbers(axes)))


@converts("Transpose")
def transpose(x: Value, *, perm: Ints = None) -> Value:
    return shapes.transpose(x, numbers(perm, reversed(range(x.rank))))


@converts("Expand")
def expand(x: Value, shape: Value) -> Value:
    return shapes.expand(x, numbers(shape))


@converts("Tile")
def tile(x: Value, repeats: Value) -> Value:
    return shapes.tile(x, numbers(repeats))


@converts("Concat")
def concat(*parts: Value, axis: int) -> Value:
    return shapes.concatenate(parts, axis)


@converts("Split")
def split(
    x: Value, given: Value | None = None, *, outputs: int, axis: int = 0, split: Ints = None, num_outputs: int = 0
) -> list[Value]:
    extent = x.shape[axis := axis_of(axis, x.rank)]
    size = -(-extent // outputs)
    even = [min(max(extent - n * size, 0), size) for n in range(outputs)]
    return shapes.split(x, axis, numbers(given, numbers(split, even)))


@converts("Slice")
def slice_axes(x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None) -> Value:
    own = axes_in(numbers(axes, range(starts.size)), x.rank)
    for axis, start, end, step in zip(own, numbers(starts), numbers(ends), numbers(steps, [1] * len(own)), strict=True):
        # Unlike in Python, a start before the first element still takes that one when going backward.
        x = shapes.sliced(x, axis, range(x.shape[axis])[max(start, -x.shape[axis]) : end : step])
    return x


@converts("Pad")
def pad(
    x: Value, pads: Value, filling: Value | None = None, axes: Value | None = None, *, mode: str = "constant"
) -> Value:
    own, amounts = axes_in(numbers(axes, range(x.rank)), x.rank), numbers(pads)
    require(len(amounts) == 2 * len(own), f"it has {len(amounts)} pads for {len(own)} axes")
    sides = (dict(zip(own, side, strict=True)) for side in (amounts[: len(own)], amounts[len(own) :]))
    before, after = ([side.get(axis, 0) for axis in range(x.rank)] for side in sides)
    if one_of("mode", mode, "constant", "edge", "reflect", "wrap") == "constant":
        return shapes.pad(x, before, after, 0 if filling is None else filling)
    return shapes.extend(x, before, after, mode)


def _rearranged(x: Value, parts: Sequence[int], order: Sequence[int], shape: Sequence[int]) -> Value:
    return shapes.reshape(shapes.transpose(shapes.reshape(x, parts), order), shape)


@converts("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (n, c, h, w), b = x.shape, blocksize
    if one_of("mode", mode, "DCR", "CRD") == "DCR":
        return _rearranged(x, (n, b, b, c // b**2, h, w), (0, 3, 4, 1, 5, 2), (n, c // b**2, h * b, w * b))
    return _rearranged(x, (n, c // b**2, b, b, h, w), (0, 1, 4, 2, 5, 3), (n, c // b**2, h * b, w * b))


@converts("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (n, c, h, w), b = x.shape, blocksize
    order = (0, 3, 5, 1, 2, 4) if one_of("mode", mode, "DCR", "CRD") == "DCR" else (0, 1, 3, 5, 2, 4)
    return _rearranged(x, (n, c, h // b, b, w // b, b), order, (n, c * b**2, h // b, w // b))


@converts("Trilu")
def trilu(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    return shapes.triangle(x, constant(0) if k is None else k, bool(upper))


@converts("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return indexing.gather(x, indices, axis_of(axis, x.rank))


@converts("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return indexing.gather_elements(x, indices, axis_of(axis, x.rank))


@converts("GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return indexing.gather_tuples(x, indices, batch_dims)


def _combiner(reduction: str) -> str | None:
    return None if one_of("reduction", reduction, "none", "add", "mul", "max", "min", "mean") == "none" else reduction


@converts("ScatterElements")
def scatter_elements(x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none") -> Value:
    return indexing.scatter_elements(x, indices, updates, axis_of(axis, x.rank), _combiner(reduction))


@converts("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    return indexing.scatter_tuples(x, indices, updates, _combiner(reduction))


@converts("TensorScatter")
def tensor_scatter(
    cache: Value, update: Value, starts: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    axis, is_ring = axis_of(axis, cache.rank), one_of("mode", mode, "linear", "circular") == "circular"

    def element(at: Indices) -> Term:
        place = Term(at[axis]) - (0 if starts is None else starts[at[0]])
        place = place.apply("mod", cache.shape[axis]) if is_ring else place
        is_new = (place >= 0) & (place < update.shape[axis])
        return where(is_new, update[changed(at, axis, clip(place, 0, update.shape[axis] - 1).as_index())], cache[at])

    return compute(cache.shape, element) if update.size else cache


@converts("OneHot")
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    axis, count = axis_of(axis, indices.rank + 1), int(single(depth))

    def element(at: Indices) -> Term:
        own = indices[changed(at, axis)].astype(INT64)
        return where(where(own < 0, own + count, own).apply("eq", Term(at[axis])), values[1], values[0])

    return compute((*indices.shape[:axis], count, *indices.shape[axis:]), element)


@converts("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    require({batch_axis, time_axis} == {0, 1}, "its axes must be the first two")

    def element(at: Indices) -> Term:
        now, length = Term(at[time_axis]), lengths[at[batch_axis]]
        return x[changed(at, time_axis, where(now < length, length - 1 - now, now).position(x.shape[time_axis]))]

    return compute(x.shape, element)
