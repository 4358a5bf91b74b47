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
from tilewright.ir.expr import equal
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


def _nearest(operator: Any, x: LazyArray, sizes: Extents, *scales: float | None) -> LazyArray:
    for axis, wanted, scale in _axes(x, sizes, scales):
        if wanted == x.shape[axis] * 2 and scale in (None, 2):
            x = repeat(x, axis, 2)
            continue
        length, count = fixed(x.shape[axis]), fixed(wanted)
        require(length <= 1 << 24, "float32 cannot number its pixels")
        # Only some of PyTorch's kernels ignore the scale if the length stays or doubles, or compute in float64.
        require(not scale or count not in (length, 2 * length) or scale * length == count, _AMBIGUOUS)
        positions = _nearest_positions(operator, length, count, scale, FLOAT32)
        if x.dtype == FLOAT64:
            require(np.array_equal(positions, _nearest_positions(operator, length, count, scale, FLOAT64)), _AMBIGUOUS)
        x = take_nearest(x, axis, constant(positions))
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
            step = full((), 1 / scale, x.dtype) if scale else full((), length, x.dtype) / count
            places = relu(step * (places + 0.5) - 0.5)
        x = interpolate(x, axis, places)
    return x
