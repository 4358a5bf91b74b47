"""ONNX's operators that make, measure and rearrange tensors."""

from typing import Any

import numpy as np

from tilewright.arrays import indexing, movement
from tilewright.arrays.elementwise import clip
from tilewright.arrays.lazy import LazyArray, constant
from tilewright.arrays.shapes import axes_of, axis_of, broadcast_shape, decide, fixed
from tilewright.errors import require
from tilewright.frontend.onnx.registry import Ints, converts, element_type, extent, extents, numbers, one_of, single
from tilewright.frontend.onnx.small_types import tensor_of
from tilewright.graph.values import current_graph
from tilewright.ir.arguments import Array
from tilewright.ir.dtypes import FLOAT32, FLOAT64, INT64, is_float
from tilewright.ir.expr import at_least, less
from tilewright.ir.index import ZERO, Index, ceil_div, index, least, product
from tilewright.ir.program import MAX_SIZE


@converts("Constant")
def _make_constant(**attribute: Any) -> LazyArray:
    require(len(attribute) == 1, "it needs exactly one attribute")
    ((name, value),) = attribute.items()
    kind = one_of("its attribute", name.removesuffix("s"), "value", "value_int", "value_float", "sparse_value")
    return tensor_of(np.asarray(value, {"value_int": INT64, "value_float": FLOAT32}.get(kind)))


@converts("ConstantOfShape")
def _constant_of_shape(shape: LazyArray, *, value: Array | None = None) -> LazyArray:
    return movement.broadcast_to(constant(np.float32(0) if value is None else value.reshape(())), extents(shape))


@converts("Range")
def _arange(start: LazyArray, limit: LazyArray, delta: LazyArray, *, stash_type: int = 1) -> LazyArray:
    step = single(delta)
    require(step, "its step is zero")
    if not is_float(start.dtype):
        first = extent(start)
        return movement.arange(first, step, movement.step_count(first, extent(limit), step), start.dtype)
    span = movement.reshape(limit, ()).astype(FLOAT64) - movement.reshape(start, ()).astype(FLOAT64)
    count = movement.step_count(ZERO, extent((span / step).apply("ceil").astype(INT64)), 1)
    steps = movement.arange(0, 1, count, start.widened().dtype).apply("mul", step)
    return (steps + movement.reshape(start, ()).widened()).astype(start.dtype)


@converts("EyeLike")
def _eye_like(x: LazyArray, *, dtype: int | None = None, k: int = 0) -> LazyArray:
    require(x.rank == 2, "it needs a matrix")
    return movement.eye(x.shape, k, x.dtype if dtype is None else element_type(dtype))


@converts("Shape")
def _shape_of(x: LazyArray, *, start: int = 0, end: int | None = None) -> LazyArray:
    return current_graph().of_sizes([len(x.shape[start:end])], x.shape[start:end])


@converts("Size")
def _size_of(x: LazyArray) -> LazyArray:
    return current_graph().of_sizes([], [x.size])


@converts("Reshape")
def _reshape(x: LazyArray, shape: LazyArray, *, allowzero: int = 0) -> LazyArray:
    def meant(axis: int, given: Index) -> Index:
        """Returns what an entry stands for: 0 may copy the input's extent, and -1 is inferred."""
        if given in x.shape[axis : axis + 1] or decide(at_least(given, 0 if allowzero else 1)):
            return given
        return x.shape[axis] if fixed(given) == 0 else index(fixed(given))

    new = [meant(axis, given) for axis, given in enumerate(extents(shape))]
    if ZERO in new:  # any extent could be inferred
        new = [ZERO if own == movement.INFERRED else own for own in new]
    return movement.reshape(x, new)


@converts("Flatten")
def _flatten(x: LazyArray, *, axis: int = 1) -> LazyArray:
    require(abs(axis) <= x.rank, f"there is no axis {axis} among {x.rank}")
    return movement.reshape(x, [product(x.shape[:axis]), product(x.shape[axis:])])


@converts("Squeeze")
def _squeeze(x: LazyArray, given: LazyArray | None = None, *, axes: Ints = None) -> LazyArray:
    is_all = given is None and axes is None
    return movement.squeeze(x, movement.unit_axes(x, range(x.rank)) if is_all else numbers(given, axes))


@converts("Unsqueeze")
def _unsqueeze(x: LazyArray, given: LazyArray | None = None, *, axes: Ints = None) -> LazyArray:
    return movement.unsqueeze(x, numbers(given, numbers(axes)))


@converts("Transpose")
def _transpose(x: LazyArray, *, perm: Ints = None) -> LazyArray:
    return movement.transpose(x, numbers(perm, reversed(range(x.rank))))


@converts("Expand")
def _expand(x: LazyArray, shape: LazyArray) -> LazyArray:
    return movement.broadcast_to(x, broadcast_shape(x.shape, tuple(extents(shape))))


@converts("Tile")
def _tile(x: LazyArray, repeats: LazyArray) -> LazyArray:
    require(repeats.size == index(x.rank), f"it needs a count for each of {x.rank} axes")
    return movement.tile(x, extents(repeats))


@converts("Concat")
def _concat(*parts: LazyArray, axis: int) -> LazyArray:
    return movement.concatenate(parts, axis)


@converts("Split")
def _split(
    x: LazyArray,
    given: LazyArray | None = None,
    *,
    outputs: int,
    axis: int = 0,
    split: Ints = None,
    num_outputs: int = 0,
) -> list[LazyArray]:
    length = x.shape[axis := axis_of(axis, x.rank)]
    if lengths := extents(given, numbers(split)):
        return movement.split(x, axis, lengths)
    size = ceil_div(length, outputs)
    return [movement.sliced(x, axis, movement.slice_of(length, size * n, size * (n + 1))) for n in range(outputs)]


@converts("Slice")
def slice_axes(
    x: LazyArray, starts: LazyArray, ends: LazyArray, axes: LazyArray | None = None, steps: LazyArray | None = None
) -> LazyArray:
    """Converts `Slice`."""
    own = axes_of(numbers(axes, range(fixed(starts.size))), x.rank)
    for axis, start, end, step in zip(own, extents(starts), extents(ends), numbers(steps, [1] * len(own)), strict=True):
        # Unlike in Python, a start before the first element still takes that one when going backward.
        is_before = step < 0 and decide(less(start, -x.shape[axis]))
        first = -x.shape[axis] if is_before else start
        stop = _capped(end, x.shape[axis]) if step > 0 else end
        x = movement.sliced(x, axis, movement.slice_of(x.shape[axis], first, stop, step))
    return x


def _capped(stop: Index, length: Index) -> Index:
    """Clamps a stop as in `boxes[:100]`, where data decide the length, and one graph should serve on both sides."""
    graph = current_graph()
    is_cap = stop.constant and 0 < stop.offset <= MAX_SIZE and graph.sizes.are_measured(length)
    return extent(graph.of_sizes([], [least(stop, length)])) if is_cap else stop


@converts("Pad")
def pad(
    x: LazyArray,
    pads: LazyArray,
    filling: LazyArray | None = None,
    axes: LazyArray | None = None,
    *,
    mode: str = "constant",
) -> LazyArray:
    """Converts `Pad`."""
    own = axes_of(numbers(axes, range(x.rank)), x.rank)
    amounts = extents(pads)
    require(len(amounts) == 2 * len(own), f"it has {len(amounts)} pads for {len(own)} axes")
    widths = dict(zip(own, zip(amounts[: len(own)], amounts[len(own) :], strict=True), strict=True))
    if one_of("mode", mode, "constant", "edge", "reflect", "wrap") == "constant":
        return movement.pad(x, widths, 0 if filling is None else filling)
    added = {axis: [n if decide(at_least(n, 0)) else ZERO for n in pair] for axis, pair in widths.items()}
    cropped = movement.pad(x, {axis: (a - added[axis][0], b - added[axis][1]) for axis, (a, b) in widths.items()})
    return movement.extend(cropped, {axis: (a, b) for axis, (a, b) in added.items() if {a, b} != {ZERO}}, mode)


@converts("DepthToSpace")
def _depth_to_space(x: LazyArray, *, blocksize: int, mode: str = "DCR") -> LazyArray:
    return movement.depth_to_space(x, blocksize, one_of("mode", mode, "DCR", "CRD") == "DCR")


@converts("SpaceToDepth")
def _space_to_depth(x: LazyArray, *, blocksize: int, mode: str = "DCR") -> LazyArray:
    return movement.space_to_depth(x, blocksize, one_of("mode", mode, "DCR", "CRD") == "DCR")


@converts("Trilu")
def _trilu(x: LazyArray, k: LazyArray | None = None, *, upper: int = 1) -> LazyArray:
    offset = 0 if k is None else clip(movement.reshape(k, ()).astype(INT64), -MAX_SIZE, MAX_SIZE)[()].as_index()
    return movement.triangle(x, offset, bool(upper))


@converts("Gather")
def _gather(x: LazyArray, indices: LazyArray, *, axis: int = 0) -> LazyArray:
    return indexing.take(x, indices, axis_of(axis, x.rank))


@converts("GatherElements")
def _gather_elements(x: LazyArray, indices: LazyArray, *, axis: int = 0) -> LazyArray:
    return indexing.take_along_axis(x, indices, axis_of(axis, x.rank))


@converts("GatherND")
def _gather_nd(x: LazyArray, indices: LazyArray, *, batch_dims: int = 0) -> LazyArray:
    return indexing.take_tuples(x, indices, batch_dims)


def _combiner(reduction: str) -> str | None:
    return None if one_of("reduction", reduction, "none", "add", "mul", "max", "min", "mean") == "none" else reduction


@converts("ScatterElements")
def scatter_elements(
    x: LazyArray, indices: LazyArray, updates: LazyArray, *, axis: int = 0, reduction: str = "none"
) -> LazyArray:
    """Converts `ScatterElements`."""
    return indexing.scatter_along_axis(x, indices, updates, axis_of(axis, x.rank), _combiner(reduction))


@converts("ScatterND")
def _scatter_nd(x: LazyArray, indices: LazyArray, updates: LazyArray, *, reduction: str = "none") -> LazyArray:
    return indexing.scatter_tuples(x, indices, updates, _combiner(reduction))


@converts("TensorScatter")
def _tensor_scatter(
    cache: LazyArray, update: LazyArray, starts: LazyArray | None = None, *, axis: int = -2, mode: str = "linear"
) -> LazyArray:
    is_ring = one_of("mode", mode, "linear", "circular") == "circular"
    return indexing.overwritten(cache, update, starts, axis_of(axis, cache.rank), is_ring)


@converts("OneHot")
def _one_hot(indices: LazyArray, depth: LazyArray, values: LazyArray, *, axis: int = -1) -> LazyArray:
    return indexing.one_hot(indices, axis_of(axis, indices.rank + 1), extent(depth.astype(INT64)), values[0], values[1])


@converts("ReverseSequence")
def _reverse_sequence(x: LazyArray, lengths: LazyArray, *, batch_axis: int = 1, time_axis: int = 0) -> LazyArray:
    require({batch_axis, time_axis} == {0, 1}, "its axes must be the first two")
    return indexing.reverse_sequences(x, lengths, batch_axis, time_axis)
