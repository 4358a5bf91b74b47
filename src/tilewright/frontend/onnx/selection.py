"""ONNX's operators whose results have as many elements as the data decide, and those of object detectors."""

from tilewright.arrays import boxes, selection
from tilewright.arrays.indexing import take
from tilewright.arrays.lazy import LazyArray, constant
from tilewright.arrays.movement import reshape
from tilewright.arrays.shapes import axis_of
from tilewright.errors import require
from tilewright.frontend.onnx.registry import CONVERTERS, converts, one_of
from tilewright.ir.dtypes import INT64

CONVERTERS.update(NonZero=selection.nonzero)


def _along(x: LazyArray, axis: int | None) -> tuple[LazyArray, int]:
    """Checks an axis. Without one, it flattens the tensor."""
    return (reshape(x, [x.size]), 0) if axis is None else (x, axis_of(axis, x.rank))


@converts("Compress")
def _compress(x: LazyArray, condition: LazyArray, *, axis: int | None = None) -> LazyArray:
    require(condition.rank == 1, "its condition must be a vector")
    x, axis = _along(x, axis)
    return selection.compress(x, condition, axis)


@converts("Unique")
def _unique(x: LazyArray, *, axis: int | None = None, sorted: int = 1) -> list[LazyArray]:
    x, axis = _along(x, axis)
    found = selection.distinct(x, axis, bool(sorted))
    return [take(x, found.firsts, axis), *found]


@converts("NonMaxSuppression")
def _non_max_suppression(
    corners: LazyArray,
    scores: LazyArray,
    most: LazyArray | None = None,
    overlap: LazyArray | None = None,
    threshold: LazyArray | None = None,
    *,
    center_point_box: int = 0,
) -> LazyArray:
    require(corners.rank == scores.rank == 3, "its boxes and its scores must have three axes")
    edges = boxes.box_edges(corners, bool(one_of("center_point_box", center_point_box, 0, 1)))
    most = constant(0, INT64) if most is None else most
    overlap = constant(0, corners.dtype) if overlap is None else overlap
    return boxes.unsuppressed(edges, scores, most, overlap, threshold)


@converts("RoiAlign")
def _roi_align(
    x: LazyArray,
    regions: LazyArray,
    images: LazyArray,
    *,
    opset: int,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> LazyArray:
    """Converts `RoiAlign`. Before opset 16, its boxes are never shifted by half a pixel."""
    require(x.rank == 4 and images.rank == 1, "it needs images of four axes, and a vector of their numbers")
    require(sampling_ratio >= 0, f"its sampling_ratio is {sampling_ratio}, but it must not be negative")
    rule = one_of("coordinate_transformation_mode", coordinate_transformation_mode, "half_pixel", "output_half_pixel")
    is_aligned = opset >= 16 and rule == "half_pixel"
    bins = output_height, output_width
    scaled = regions.widened() * spatial_scale
    return boxes.pooled_regions(x, scaled, images, bins, sampling_ratio, is_aligned, one_of("mode", mode, "avg", "max"))
