"""The versions of operators whose inputs or attributes have changed since, in terms of today's."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.arrays.elementwise import clip
from tilewright.arrays.lazy import LazyArray, constant
from tilewright.arrays.movement import Slice, full, pad, pick, reshape, sliced, stack
from tilewright.arrays.shapes import fixed
from tilewright.frontend.onnx import control, loops, reductions, resampling, shapes
from tilewright.frontend.onnx.registry import converts_old, numbers, one_of
from tilewright.ir.dtypes import FLOAT32, INT64
from tilewright.ir.index import ONE, ZERO, index

_LARGEST = float(np.finfo(np.float32).max)


@converts_old("Clip", 6)
def _clip_by_attributes(x: LazyArray, *, min: float = -_LARGEST, max: float = _LARGEST) -> LazyArray:
    return clip(x, min, max)


@converts_old("Dropout", 7)
def _dropout_with_typed_mask(x: LazyArray, *, ratio: float = 0.5) -> list[LazyArray]:
    return [x, full(x.shape, 1, x.dtype)]


@converts_old("Pad", 2)
def _pad_by_attributes(x: LazyArray, *, pads: Sequence[int], value: float = 0.0, mode: str = "constant") -> LazyArray:
    return shapes.pad(x, constant(pads, INT64), constant(value, x.dtype), mode=mode)


@converts_old("Slice", 1)
def _slice_by_attributes(
    x: LazyArray, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] | None = None
) -> LazyArray:
    own = None if axes is None else constant(axes, INT64)
    return shapes.slice_axes(x, constant(starts, INT64), constant(ends, INT64), own)


@converts_old("TopK", 1)
def _top_k_by_attribute(x: LazyArray, *, k: int, axis: int = -1) -> list[LazyArray]:
    return reductions.top_k(x, constant(k, INT64), axis=axis)


@converts_old("Scatter", 9)
def _scatter(x: LazyArray, indices: LazyArray, updates: LazyArray, *, axis: int = 0) -> LazyArray:
    return shapes.scatter_elements(x, indices, updates, axis=axis)


@converts_old("Upsample", 7)
def _upsample_by_attribute(x: LazyArray, *, scales: Sequence[float], mode: str = "nearest") -> LazyArray:
    return _resize_from_the_corner(x, constant(scales, FLOAT32), mode=mode)


@converts_old("Upsample", 9)
@converts_old("Resize", 10)
def _resize_from_the_corner(x: LazyArray, scales: LazyArray, *, mode: str = "nearest") -> LazyArray:
    one_of("mode", mode, "nearest", "linear")
    return resampling.resize(x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="")


@converts_old("BatchNormalization", 7)
def _batch_normalization_by_element(
    x: LazyArray, *given: LazyArray, outputs: int, spatial: int = 1, **others: Any
) -> LazyArray:
    """Converts `BatchNormalization`. Without `spatial`, each element of a sample has statistics of its own."""
    flat = x if spatial else reshape(x, [x.shape[0], given[0].size])
    vectors = (reshape(each, [each.size]) for each in given)
    return reshape(reductions.batch_normalization(flat, *vectors, outputs=outputs, opset=7, **others)[0], x.shape)


@converts_old("Scan", 8)
def _scan_a_batch(
    lengths: LazyArray | None,
    *inputs: LazyArray,
    body: control.Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] | None = None,
) -> list[LazyArray]:
    """Converts a `Scan` whose inputs have the batch as their first axis. A short sequence gives zeros at its end."""
    states = len(inputs) - num_scan_inputs
    batch, longest = map(fixed, inputs[-1].shape[:2])
    rows = []
    for n, length in zip(range(batch), numbers(lengths, [longest] * batch), strict=True):
        own = [pick(x, 0, n) for x in inputs]
        own[states:] = (sliced(x, 0, Slice(ZERO, ONE, index(length))) for x in own[states:])
        row = loops.scan(*own, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions)
        row[states:] = (pad(y, {0: (0, longest - length)}) for y in row[states:])
        rows.append(row)
    return [stack(column, 0) for column in zip(*rows, strict=True)]
