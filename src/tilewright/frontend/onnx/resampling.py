"""ONNX's Resize and GridSample. Resize's positions and weights follow from the shapes, so they are tables."""

from collections.abc import Sequence

import numpy as np

from tilewright.arrays.elementwise import saturated
from tilewright.arrays.lazy import LazyArray, constant
from tilewright.arrays.movement import along
from tilewright.arrays.reduce import as_float
from tilewright.arrays.resample import filter_along, sample, take_nearest
from tilewright.arrays.shapes import axes_of, fixed
from tilewright.arrays.terms import where
from tilewright.errors import require
from tilewright.frontend.onnx.registry import converts, numbers, one_of
from tilewright.ir.arguments import Array
from tilewright.ir.dtypes import FLOAT32, FLOAT64, DType, is_float
from tilewright.ir.index import ZERO

_TIE = np.float32(1e-6)
"""ONNX Runtime takes a position this near to the middle of two pixels for a tie."""


def _origins(rule: str, extent: int, count: int, scale: float, region: Sequence[float], dtype: DType) -> Array:
    """Returns where in the input each result lies.

    Which pixel is the nearest depends on how these are rounded, so in float32 each step rounds as in ONNX Runtime.
    """
    n = np.arange(count, dtype=dtype)
    factor, last, start, end = np.array([scale, extent - 1, *region], dtype)
    centered = (n + 0.5) / factor - 0.5
    offset = extent / 2 * (1 - count / (factor * extent))
    spread = n * (end - start) * last / max(count - 1, 1)
    rules = {
        "half_pixel": centered,
        "half_pixel_symmetric": offset + (n.astype(FLOAT64) + 0.5) / factor - 0.5,
        "pytorch_half_pixel": centered * (count > 1),
        "align_corners": spread,
        "asymmetric": n / factor,
        "tf_half_pixel_for_nn": (n + 0.5) / factor,
        "tf_crop_and_resize": start * last + spread if count > 1 else n + (start + end) / 2 * last,
    }
    return np.asarray(rules[one_of("coordinate_transformation_mode", rule, *rules)], dtype)


def _nearest(origins: Array, rounding: str) -> Array:
    below = np.floor(origins)
    beyond_middle = origins - below - 0.5
    roundings = {
        "round_prefer_floor": below + (beyond_middle > _TIE),
        "round_prefer_ceil": below + (beyond_middle >= -_TIE),
        "floor": below,
        "ceil": np.ceil(origins),
    }
    return np.asarray(roundings[one_of("nearest_mode", rounding, *roundings)])


@converts("Resize")
def resize(
    x: LazyArray,
    roi: LazyArray | None = None,
    scales: LazyArray | None = None,
    sizes: LazyArray | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> LazyArray:
    """Converts `Resize`. An empty `nearest_mode` rounds as before opset 11."""
    own = axes_of(numbers(axes, range(x.rank)), x.rank)
    rule = coordinate_transformation_mode
    factors, counts = numbers(scales), numbers(sizes)
    is_complete = len(factors) + len(counts) == len(own) and ZERO not in x.shape
    require(is_complete, "it needs a scale or a size for each axis of an image")
    if factors and not rule.startswith("tf_"):  # an axis with the scale 1 needs no table, and may stay symbolic
        own = [axis for axis, factor in zip(own, factors, strict=True) if factor != 1]
        factors = [factor for factor in factors if factor != 1]
    extents = [fixed(x.shape[axis]) for axis in own]
    if counts:
        factors = [count / extent for count, extent in zip(counts, extents, strict=True)]
        if one_of("its policy", keep_aspect_ratio_policy, "stretch", "not_larger", "not_smaller") != "stretch":
            factors = [(min if keep_aspect_ratio_policy == "not_larger" else max)(factors)] * len(own)
            counts = [int(float(np.float32(factors[0]) * np.float32(extent)) + 0.5) for extent in extents]
    counts = counts or [int(np.float32(factor) * np.float32(n)) for factor, n in zip(factors, extents, strict=True)]
    crops, is_nearest = rule == "tf_crop_and_resize", one_of("mode", mode, "nearest", "linear", "cubic") == "nearest"
    if counts == extents and not crops:
        return x  # as in ONNX Runtime and PyTorch, even if the scales are not quite 1
    corners = (numbers(roi) if crops else []) or [0] * len(own) + [1] * len(own)
    result = x if is_nearest else as_float(x)
    masks = []
    for axis, extent, count, scale, *region in zip(
        own, extents, counts, factors, corners, corners[len(own) :], strict=False
    ):
        origins = _origins(rule, extent, count, scale, region, FLOAT32)
        if crops:
            masks.append(along(constant((origins < 0) | (origins > extent - 1)), axis, x.rank))
        if is_nearest:
            if scale != 1 or crops:
                rounding = nearest_mode or ("ceil" if scale < 1 else "floor")
                result = take_nearest(result, axis, _nearest(origins, rounding).clip(0, extent - 1))
            continue
        origins = _origins(rule, extent, count, scale, region, FLOAT64)
        if not np.array_equal(origins, np.arange(extent)):
            stretch = max(1 / scale, 1) if antialias else None
            cubic = cubic_coeff_a if mode == "cubic" else None
            result = filter_along(result, axis, origins, cubic, stretch, bool(exclude_outside))
    for outside in masks:
        result = where(outside, extrapolation_value, result)
    return result.astype(x.dtype) if is_nearest or is_float(x.dtype) else saturated(result.apply("rint"), x.dtype)


@converts("GridSample")
def _grid_sample(
    x: LazyArray, grid: LazyArray, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> LazyArray:
    kind = one_of("mode", mode.removeprefix("bi"), "nearest", "linear", "cubic")
    return sample(
        x, grid, kind, one_of("padding_mode", padding_mode, "zeros", "border", "reflection"), bool(align_corners)
    )
