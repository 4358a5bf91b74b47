"""ONNX's Resize and GridSample. Resize's positions and weights are tables, which for fixed shapes are constants."""

from collections.abc import Sequence

import numpy as np

from tilewright.arrays.elementwise import saturated
from tilewright.arrays.lazy import LazyArray, compute
from tilewright.arrays.movement import along, full, repeat
from tilewright.arrays.reduce import as_float
from tilewright.arrays.resample import filter_along, repetitions, sample, take_nearest
from tilewright.arrays.shapes import Indices, axes_of, check_sizes, decide, fixed
from tilewright.arrays.terms import Term, number, where
from tilewright.errors import require
from tilewright.frontend.onnx.registry import converts, extent, extents, numbers, one_of
from tilewright.ir.dtypes import FLOAT32, FLOAT64, INT64, DType, is_float
from tilewright.ir.expr import at_least, conjunction, constant_value, equal
from tilewright.ir.index import ZERO, Index, exact_quotient, greatest, index

_SHORT = index(3)
_TIE = 1e-6
"""ONNX Runtime takes a position this near to the middle of two pixels for a tie."""


def _origins(rule: str, length: Index, count: Index, scale: Term, region: Sequence[float], dtype: DType) -> LazyArray:
    """Returns where in the input each result lies.

    Which pixel is the nearest depends on how these are rounded, so in float32 each step rounds as in ONNX Runtime.
    """
    factor = scale.astype(dtype)
    start, end = (number(corner, dtype) for corner in region)
    last = number(length - 1, dtype)
    has_several = Term(at_least(count, 2))

    def origin(at: Indices) -> Term:
        n = number(at[0], dtype)
        centered = (n + 0.5) / factor - 0.5
        offset = number(length, dtype) / 2 * (1 - number(count, dtype) / (factor * length))
        spread = n * (end - start) * last / greatest(count - 1, 1)
        rules = {
            "half_pixel": centered,
            "half_pixel_symmetric": offset.astype(FLOAT64) + (n.astype(FLOAT64) + 0.5) / factor.astype(FLOAT64) - 0.5,
            "pytorch_half_pixel": where(has_several, centered, 0),
            "align_corners": spread,
            "asymmetric": n / factor,
            "tf_half_pixel_for_nn": (n + 0.5) / factor,
            "tf_crop_and_resize": where(has_several, start * last + spread, (start + end) / 2 * last),
        }
        return rules[one_of("coordinate_transformation_mode", rule, *rules)].astype(dtype)

    return compute([count], origin)


def _nearest(origins: LazyArray, rounding: str) -> LazyArray:
    below = origins.apply("floor")
    beyond_middle = origins - below - 0.5
    roundings = {
        "round_prefer_floor": where(beyond_middle > _TIE, below + 1, below),
        "round_prefer_ceil": where(beyond_middle >= -_TIE, below + 1, below),
        "floor": below,
        "ceil": origins.apply("ceil"),
    }
    return roundings[one_of("nearest_mode", rounding, *roundings)]


def _ratio(count: Index, length: Index) -> Term:
    """Returns the scale from one length to another, which is a number if one is a multiple of the other."""
    whole = exact_quotient(count, length) if length.terms else None
    if whole is not None and not whole.terms:
        return number(whole, FLOAT64)
    if count.terms or length.terms:
        return number(count, FLOAT64) / length
    return number(count.offset / length.offset, FLOAT64)


def _resized_nearest(
    x: LazyArray, axis: int, count: Index, scale: Term, rule: str, region: Sequence[float], rounding: str
) -> LazyArray:
    """Picks the nearest pixels. Positions for a power of two are exact, so a short axis shows what any other does."""
    length = x.shape[axis]
    factor = constant_value(scale.expr)
    rounding = rounding or ("ceil" if factor and factor < 1 else "floor")
    if length.terms and factor in (2, 4, 8, 16, 32) and rule not in ("align_corners", "tf_crop_and_resize"):
        positions = _nearest(_origins(rule, _SHORT, _SHORT * int(factor), scale, region, FLOAT32), rounding)
        if repetitions(positions, _SHORT):
            return repeat(x, axis, int(factor))
    return take_nearest(x, axis, _nearest(_origins(rule, length, count, scale, region, FLOAT32), rounding))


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
    factors, counts = numbers(scales), extents(sizes)
    is_complete = len(factors) + len(counts) == len(own) and ZERO not in x.shape
    require(is_complete, "it needs a scale or a size for each axis of an image")
    lengths = [x.shape[axis] for axis in own]
    check_sizes(conjunction(at_least(n, 1) for n in lengths), "its image is empty")
    if counts and one_of("its policy", keep_aspect_ratio_policy, "stretch", "not_larger", "not_smaller") != "stretch":
        given = [fixed(count) / fixed(length) for count, length in zip(counts, lengths, strict=True)]
        factors = [(min if keep_aspect_ratio_policy == "not_larger" else max)(given)] * len(own)
        counts = [index(int(float(np.float32(factors[0]) * np.float32(fixed(n))) + 0.5)) for n in lengths]
    counts = counts or [
        n if factor == 1 else extent((full((), n, FLOAT32) * factor).astype(INT64))
        for factor, n in zip(factors, lengths, strict=True)
    ]
    crops, is_nearest = rule == "tf_crop_and_resize", one_of("mode", mode, "nearest", "linear", "cubic") == "nearest"
    if not crops and decide(conjunction(map(equal, counts, lengths))):
        return x  # as in ONNX Runtime and PyTorch, even if the scales are not quite 1
    ratios = [number(factor, FLOAT64) for factor in factors] or list(map(_ratio, counts, lengths))
    corners = (numbers(roi) if crops else []) or [0] * len(own) + [1] * len(own)
    result = x if is_nearest else as_float(x)
    masks = []
    for axis, length, count, scale, *region in zip(
        own, lengths, counts, ratios, corners, corners[len(own) :], strict=False
    ):
        if constant_value(scale.expr) == 1 and not crops and (is_nearest or not rule.startswith("tf_")):
            continue
        if crops:
            origins = _origins(rule, length, count, scale, region, FLOAT32)
            masks.append(along((origins < 0) | (origins > length - 1), axis, x.rank))
        if is_nearest:
            result = _resized_nearest(result, axis, count, scale, rule, region, nearest_mode)
        elif repetitions(origins := _origins(rule, length, count, scale, region, FLOAT64), length) != 1:
            stretch = max(1 / (constant_value(scale.expr) or fixed(count) / fixed(length)), 1) if antialias else None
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
