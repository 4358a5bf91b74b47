"""Chooses the form of a convolution that suits the builder's target."""

import math
from collections.abc import Sequence

from tilewright.arrays.lazy import LazyArray, compute, current_builder
from tilewright.arrays.shapes import Indices, as_shape
from tilewright.arrays.terms import Term, inside, where
from tilewright.arrays.window import Window, convolve, result_extents
from tilewright.arrays.winograd import convolve_in_tiles
from tilewright.targets.cpu import Cpu
from tilewright.targets.gpu import ACCESS_BYTES, SECTOR_BYTES, Gpu
from tilewright.targets.intrinsics.catalog import multiplies

_MIN_OUTPUTS = 16
"""With fewer output channels, packing the image costs more than it saves."""


def fastest_convolution(x: LazyArray, w: LazyArray, windows: Sequence[Window], groups: int) -> LazyArray:
    """Convolves as `convolve` does, in a faster way where there is one that the builder's mode allows."""
    builder = current_builder()
    if groups == 1 and isinstance(builder.target, Cpu) and not builder.rounds_factors:
        if not builder.mode.strict and not multiplies(builder.target, x.dtype.name):
            x, w = x.widened(), w.widened()  # a type of 16 bits that no instruction takes runs as float32 does
        return convolve_in_tiles(x, w, windows)
    if groups == 1 and isinstance(builder.target, Gpu) and not builder.mode.strict and _is_thin(x, w, windows):
        return _with_packed_rows(x, w, windows)
    return convolve(x, w, windows, groups)


def _is_thin(x: LazyArray, w: LazyArray, windows: Sequence[Window]) -> bool:
    """Returns whether a thread could fetch a whole vector of terms neither along the channels nor along a row."""
    result_extents(x, windows)
    channels, size = x.shape[1].constant, x.dtype.itemsize
    if not (channels and windows) or w.shape[1:] != as_shape([channels, *(window.taps for window in windows)]):
        return False
    row = windows[-1]
    has_vectors = not math.gcd(row.taps, row.stride) * size % ACCESS_BYTES and (row.before, row.dilation) == (0, 1)
    is_wide = (w.shape[0].constant or 0) >= _MIN_OUTPUTS
    return is_wide and channels * size < ACCESS_BYTES and row.taps > 1 and not has_vectors


def _with_packed_rows(x: LazyArray, w: LazyArray, windows: Sequence[Window]) -> LazyArray:
    """Turns the taps along the last axis into more channels, and adds zeros to both factors up to whole sectors."""
    *others, row = windows
    channels = x.shape[1].offset
    terms = channels * row.taps
    depth = terms + -terms % (SECTOR_BYTES // x.dtype.itemsize)

    def pixel(at: Indices) -> Term:
        place = row.position(at[-1], at[1] // channels)
        is_inside = inside((at[1], 0, terms), (place, 0, x.shape[-1]))
        return where(is_inside, x[at[0], at[1] % channels, *at[2:-1], place], 0)

    def weight(at: Indices) -> Term:
        return where(inside((at[1], 0, terms)), w[at[0], at[1] % channels, *at[2:-1], at[1] // channels], 0)

    image = compute([x.shape[0], depth, *x.shape[2:-1], row.count(x.shape[-1])], pixel)
    weights = compute([w.shape[0], depth, *w.shape[2:-1], 1], weight)
    stored = current_builder().stored
    return convolve(stored(image), stored(weights), [*others, Window(1)], 1)
