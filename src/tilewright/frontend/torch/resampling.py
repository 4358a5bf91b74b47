"""ATen's interpolation of images."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from tilewright.arrays.elementwise import relu
from tilewright.arrays.lazy import LazyArray, constant
from tilewright.arrays.movement import arange, full, repeat
from tilewright.arrays.resample import interpolate, take_nearest
from tilewright.arrays.shapes import Extents, as_shape, decide, fixed
from tilewright.errors import require
from tilewright.frontend.torch.registry import CONVERTERS, converts, torch_type
from tilewright.ir.dtypes import FLOAT32, FLOAT64, DType, is_float
from tilewright.ir.expr import at_least, equal
from tilewright.ir.index import Index, greatest

_AMBIGUOUS = "eager mode picks its pixels by their type and layout at this scale"


def _axes(x: LazyArray, sizes: Extents, scales: Sequence[float | None]) -> list[tuple[int, Index, float | None]]:
    """Returns each axis of the image with its new length and its scale, the last first."""
    padded = [*scales, *[None] * (len(sizes) - len(scales))]
    return list(zip(range(2, x.rank), as_shape(sizes), padded, strict=True))[::-1]


def _nearest_positions(operator: Any, length: int, count: int, scale: float | None, dtype: DType) -> Any:
    """Returns the pixels that PyTorch picks from a row, which depend on its roundings."""
    row = torch.arange(length, dtype=torch_type(dtype), device="cpu")
    return operator(row[None, None], [count], scale)[0, 0].long().numpy()


def _step(length: Index, count: Index, scale: float | None, dtype: DType) -> LazyArray:
    """Returns the distance between new pixels, in old ones."""
    return full((), 1 / scale, dtype) if scale else full((), length, dtype) / count


def _nearest(operator: Any, x: LazyArray, sizes: Extents, *scales: float | None) -> LazyArray:
    for axis, count, scale in _axes(x, sizes, scales):
        length = x.shape[axis]
        if factor := next((n for n in (1, 2) if count == length * n and scale in (None, n)), None):
            x = repeat(x, axis, factor)
            continue
        require(decide(at_least(1 << 24, greatest(length, count))), "float32 cannot number its pixels")
        # Only some of PyTorch's kernels ignore the scale if the length stays or doubles, or compute in float64.
        require(not scale or not any(decide(equal(count, length * n)) for n in (1, 2) if n != scale), _AMBIGUOUS)
        if operator is torch.ops.aten.upsample_nearest1d and x.dtype != FLOAT64:  # all its kernels round alike
            x = take_nearest(x, axis, arange(0, 1, count, FLOAT32) * _step(length, count, scale, FLOAT32))
            continue
        picked = partial(_nearest_positions, operator, fixed(length), fixed(count), scale)
        require(x.dtype != FLOAT64 or np.array_equal(picked(FLOAT32), picked(FLOAT64)), _AMBIGUOUS)
        x = take_nearest(x, axis, constant(picked(FLOAT32)))
    return x


for _rank in 1, 2, 3:
    CONVERTERS[f"upsample_nearest{_rank}d.default"] = partial(_nearest, torch.ops.aten.upsample_nearest1d)
    CONVERTERS[f"_upsample_nearest_exact{_rank}d.default"] = partial(_nearest, torch.ops.aten._upsample_nearest_exact1d)


@converts("upsample_linear1d.default", "upsample_bilinear2d.default", "upsample_trilinear3d.default")
def _linear(x: LazyArray, sizes: Extents, align_corners: bool, *scales: float | None) -> LazyArray:
    require(is_float(x.dtype), "eager mode interpolates integers in fixed point")
    x = x.widened()
    for axis, count, scale in _axes(x, sizes, scales):
        if decide(equal(count, length := x.shape[axis])):
            continue
        places = arange(0, 1, count, x.dtype)
        if align_corners:
            places *= full((), length - 1, x.dtype) / greatest(count - 1, 1)
        else:
            places = relu(_step(length, count, scale, x.dtype) * (places + 0.5) - 0.5)
        x = interpolate(x, axis, places)
    return x
