"""ONNX's Resize and GridSample. Resize's positions and weights follow from the shapes, so they are tables."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.errors import require
from tilewright.graph.operators.elementwise import saturated
from tilewright.graph.operators.resampling import filter_along, sample, take_along
from tilewright.graph.operators.shapes import along, axes_in
from tilewright.graph.terms import where
from tilewright.graph.values import Value, constant
from tilewright.importers.onnx.registry import converts, numbers, one_of
from tilewright.ir.calls import Array
from tilewright.ir.dtypes import FLOAT64, is_float

_ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _origins(rule: str, extent: int, count: int, scale: float, region: tuple[float, float]) -> Array:
    """Where in the input each result lies."""
    n, length, (start, end) = np.arange(count), extent * scale, region
    centered = (n + 0.5) / scale - 0.5
    spread = n * (extent - 1) / (count - 1) if count != 1 else np.zeros(count)
    rules = {
        "half_pixel": centered,
        "half_pixel_symmetric": centered + extent / 2 * (1 - count / length),
        "pytorch_half_pixel": centered * (count > 1),
        "align_corners": spread,
        "asymmetric": n / scale,
        "tf_half_pixel_for_nn": centered + 0.5,
        "tf_crop_and_resize": start * (extent - 1) + (end - start) * (spread + (extent - 1) / 2 * (count == 1)),
    }
    return np.asarray(rules[one_of("coordinate_transformation_mode", rule, *rules)])


def _filter(origins: Array, extent: int, a: float | None, stretch: float, excludes: bool) -> tuple[Array, Array]:
    """A cubic one with the coefficient `a`, or else a linear one."""
    radius = math.ceil((1 if a is None else 2) * stretch)
    positions = np.floor(origins)[:, None] + np.arange(1 - radius, radius + 1)
    d = abs(positions - origins[:, None]) / stretch
    if a is None:
        weights = np.maximum(1 - d, 0)
    else:
        weights = np.select([d <= 1, d < 2], [((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)])
    weights *= (not excludes) | ((positions >= 0) & (positions < extent))
    totals = weights.sum(1, keepdims=True)
    return positions.clip(0, extent - 1), weights / np.where(totals, totals, 1)


@converts("Resize")
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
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
) -> Value:
    own, rule = axes_in(numbers(axes, range(x.rank)), x.rank), coordinate_transformation_mode
    extents, factors, counts = [x.shape[axis] for axis in own], numbers(scales), numbers(sizes)
    require(len(factors) + len(counts) == len(own) and x.size, "it needs a scale or a size for each axis of an image")
    if counts:
        factors = [count / extent for count, extent in zip(counts, extents, strict=True)]
        if one_of("its policy", keep_aspect_ratio_policy, "stretch", "not_larger", "not_smaller") != "stretch":
            factors = [(min if keep_aspect_ratio_policy == "not_larger" else max)(factors)] * len(own)
            counts = [int(factors[0] * extent + 0.5) for extent in extents]
    counts = counts or [int(np.float32(factor) * np.float32(n)) for factor, n in zip(factors, extents, strict=True)]
    crops, is_nearest = rule == "tf_crop_and_resize", one_of("mode", mode, "nearest", "linear", "cubic") == "nearest"
    corners = (numbers(roi) if crops else []) or [0] * len(own) + [1] * len(own)
    result, masks = x if is_nearest else x.widened() if is_float(x.dtype) else x.astype(FLOAT64), []
    for axis, extent, count, scale, *region in zip(
        own, extents, counts, factors, corners, corners[len(own) :], strict=False
    ):
        origins = _origins(rule, extent, count, scale, (region[0], region[1]))
        masks += [along(constant((origins < 0) | (origins > extent - 1)), axis, x.rank)] * crops
        if is_nearest:
            rounding = _ROUNDINGS[one_of("nearest_mode", nearest_mode, *_ROUNDINGS)]
            result = take_along(result, axis, rounding(origins).clip(0, extent - 1)) if scale != 1 or crops else result
        elif not np.array_equal(origins, np.arange(extent)):
            stretch, a = max(1 / scale, 1) if antialias else 1, cubic_coeff_a if mode == "cubic" else None
            result = filter_along(result, axis, *_filter(origins, extent, a, stretch, bool(exclude_outside)))
    for outside in masks:
        result = where(outside, extrapolation_value, result)
    return result.astype(x.dtype) if is_nearest or is_float(x.dtype) else saturated(result.apply("rint"), x.dtype)


@converts("GridSample")
def grid_sample(
    x: Value, grid: Value, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Value:
    kind = one_of("mode", mode.removeprefix("bi"), "nearest", "linear", "cubic")
    return sample(
        x, grid, kind, one_of("padding_mode", padding_mode, "zeros", "border", "reflection"), bool(align_corners)
    )
