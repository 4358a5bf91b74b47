"""Convolutions of 3 x 3 with fewer multiplications, by Winograd's minimal filtering.

A tile of results is `A (U * V)`, where `V = B d` comes from a patch of the image and `U = G g` from the weights.

With tiles of 2 x 2, `A` and `B` only add and subtract, and each result is computed from its own window alone. With
tiles of 4 x 4, the pixels outside a window only cancel up to rounding, so those need `fastmath=True`.
Bytes take the small tiles in 16-bit integers, which is exact.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import add

import numpy as np

from tilewright.arrays.lazy import LazyArray, compute, constant, current_builder, reduced
from tilewright.arrays.movement import along
from tilewright.arrays.shapes import Extents, Indices, as_shape, expected
from tilewright.arrays.terms import Term, inside, where
from tilewright.arrays.window import Window, convolve, result_extents
from tilewright.ir.arguments import Array
from tilewright.ir.dtypes import FLOAT32, FLOAT64, INT32, limits
from tilewright.ir.index import Index, ceil_div, greatest, least

_Image = Callable[[Index, Index, Index, Index], Term]
"""Reads a pixel of the input with its border."""

_INT16 = np.dtype(np.int16)

_POINTS = (0, 1, -1, 2, -0.5)
"""A large tile evaluates the filter here and at infinity. Mixing 2 and 1/2 keeps rounding errors small."""

_TERMS_PER_BYTE = 4
"""Multiply-adds that a core does while a byte of weights comes from memory."""
_TERMS_PER_ELEMENT = 16
"""And while it stores an element between two steps and loads it again."""
_CACHE_BYTES = 16 << 20
"""If those of one image exceed this, they take twice as long."""
_STRIP_WEIGHT_BYTES = 1 << 20
"""With no more weights than this, an image of a fixed size is taken in strips, which stay in the cache."""
_TRANSFORM_TERMS = {2: (4, 3), 4: (72, 32)}
"""By the side of a tile, what a point costs in each transform. The large tile's run at half a product's rate."""
_MIN_GAIN = 1.15

_MAX_NORM = 2.0**16
"""The limit on the norm of an output's weights. Scaling larger ones down would let small products underflow."""


def convolve_in_tiles(x: LazyArray, w: LazyArray, windows: Sequence[Window]) -> LazyArray:
    """Convolves in one group, in tiles where that is faster on a CPU and the builder's mode allows it."""
    shapes = [(window.taps, window.stride, window.dilation) for window in windows]
    if x.rank != 4 or shapes != [(3, 1, 1)] * 2 or x.dtype != FLOAT32 or w.shape[1:] != as_shape([x.shape[1], 3, 3]):
        return convolve(x, w, windows, 1)
    shape = [x.shape[0], w.shape[0], *result_extents(x, windows)]
    mode = current_builder().mode
    side = _tile_side(shape, w.shape[1], () if mode.strict else (2, 4) if mode.fastmath else (2,))
    if side is None or (weights := w.constant_elements()) is None:
        return convolve(x, w, windows, 1)
    norms = np.abs(weights).sum((1, 2, 3), FLOAT64)
    if not np.all(norms <= _MAX_NORM):
        return convolve(x, w, windows, 1)

    def image(n: Index, channel: Index, y: Index, z: Index) -> Term:
        y, z = y - windows[0].before, z - windows[1].before
        return where(inside((y, 0, x.shape[2]), (z, 0, x.shape[3])), x[n, channel, y, z], 0)

    if side == 4:
        return _in_large_tiles(image, w, shape)
    # Powers of two keep every partial sum below the largest pixel, so that only a result can overflow.
    scales = np.ldexp(8.0, np.frexp(norms)[1].clip(-100))
    scaled = w.astype(FLOAT64) / along(constant(scales), 0, 4)
    return _in_small_tiles(image, scaled, shape, np.float32(0.5)) * along(constant(scales * 4, FLOAT32), 1, 4)


def convolve_bytes_in_tiles(image: _Image, w: LazyArray, shape: Extents) -> LazyArray | None:
    """Sums the products of bytes and constant 3 x 3 weights in int32, if tiles are faster and cannot overflow."""
    if not _tile_side(shape, w.shape[1], (2,)) or (weights := w.constant_elements()) is None:
        return None
    if 4 * limits(np.dtype(np.uint8))[1] * np.abs(weights.astype(INT32)).sum((1, 2, 3)).max() > limits(INT32)[1]:
        return None
    quadrupled = _in_small_tiles(lambda *at: image(*at).astype(_INT16), w.astype(FLOAT32) * 4, shape, np.int16(1))
    return quadrupled.apply("rshift", 2)


def _tile_side(shape: Extents, channels: Index, sides: Sequence[int]) -> int | None:
    """Chooses the side of a tile for a result's expected shape, or None if tiles are not clearly faster."""
    inputs, batch, outputs, *counts = map(expected, as_shape([channels, *shape]))
    is_fixed = not any(extent.terms for extent in as_shape(shape[1:]))

    def cost(side: int | None) -> float:
        if side is None:
            return 9 * inputs * outputs * _weight_terms(batch * math.prod(counts)) / _MIN_GAIN
        tiles, points = batch * math.prod(-(-count // side) for count in counts), (side + 2) ** 2
        into, back = _TRANSFORM_TERMS[side]
        is_cached = tiles * points * (inputs + outputs) * FLOAT32.itemsize <= batch * _CACHE_BYTES
        is_cached |= is_fixed and points * inputs * outputs * FLOAT32.itemsize <= _STRIP_WEIGHT_BYTES
        passing = _TERMS_PER_ELEMENT if is_cached else 2 * _TERMS_PER_ELEMENT
        transforms = inputs * (into + passing) + outputs * (back + passing)
        return points * (inputs * outputs * _weight_terms(tiles) + tiles * transforms)

    return min([None, *sides], key=cost)


def _grid(shape: Extents, side: int) -> list[Index]:
    """Returns the batch, and the numbers of rows and columns of tiles."""
    batch, _, *counts = as_shape(shape)
    return [batch, *(ceil_div(count, side) for count in counts)]


def _weight_terms(uses: int) -> float:
    """Estimates the multiply-adds in whose time a weight is fetched and used. The two mostly overlap."""
    return math.hypot(uses, FLOAT32.itemsize * _TERMS_PER_BYTE)


def _products(points: LazyArray, wide: LazyArray, g: Array) -> LazyArray:
    """Sums `U * V` over the inputs. `points` is `V`, with the axes (batch, point, point, row, column, input)."""
    factors = constant(g, wide.dtype)
    patch = len(g)
    outputs, inputs, _, _ = wide.shape
    rows = reduced(
        [patch, 3, inputs, outputs], "add", [3], lambda at, k: factors[at[0], *k] * wide[at[3], at[2], *k, at[1]]
    )
    weights = reduced(
        [patch, patch, inputs, outputs], "add", [3], lambda at, k: factors[at[1], *k] * rows[at[0], *k, *at[2:]]
    ).astype(points.dtype)
    dtype = INT32 if points.dtype == _INT16 else points.dtype

    def term(at: Indices, k: Indices) -> Term:
        return points[*at[:5], *k].astype(dtype) * weights[*at[1:3], *k, at[5]].astype(dtype)

    return reduced([*points.shape[:5], outputs], "add", [inputs], term)


def _in_small_tiles(image: _Image, w: LazyArray, shape: Extents, scale: np.generic) -> LazyArray:
    """Convolves in tiles of 2 x 2. Pixels are multiplied by `scale` along each axis, and the points have its type.

    Along one axis the points are d0 - d2, d1 + d2, d1 - d2 and d1 - d3. The results are m0 + m1 + m2 and m1 - m2 - m3.
    No term has the coefficient zero, which would pass a NaN on.
    """
    g = np.array([[2, 0, 0], [1, 1, 1], [-1, 1, -1], [0, 0, 2]]) / 2
    spread = constant(np.array([[1, -1], [1, 1], [1, -1], [1, -1]]) * scale, scale.dtype)
    grid = _grid(shape, 2)

    def pixel(tile: Index, point: Index, term: Index) -> Index:
        return tile * 2 + greatest(least(point, term * 2 + 1), term * 2)

    def to_points(at: Indices, k: Indices) -> Term:
        n, p, q, y, z, channel = at
        return spread[p, k[0]] * spread[q, k[1]] * image(n, channel, pixel(y, p, k[0]), pixel(z, q, k[1]))

    extents: Extents = [grid[0], 4, 4, *grid[1:], w.shape[1]]
    if scale.dtype == _INT16:  # which no register tile sums
        steps = [as_shape(step) for step in np.ndindex(2, 2)]
        points = current_builder().stored(compute(extents, lambda at: reduce(add, (to_points(at, k) for k in steps))))
    else:
        points = reduced(extents, "add", [2, 2], to_points)
    sums = _products(points, w, g)
    gathered = constant([[1, 1, 1], [1, -1, -1]], sums.dtype)

    def to_results(at: Indices, k: Indices) -> Term:
        n, channel, y, z = at
        point = y % 2 + k[0], z % 2 + k[1]
        return gathered[y % 2, k[0]] * gathered[z % 2, k[1]] * sums[n, *point, y // 2, z // 2, channel]

    return reduced(shape, "add", [3, 3], to_results)


def _in_large_tiles(image: _Image, w: LazyArray, shape: Extents) -> LazyArray:
    """Convolves in tiles of 4 x 4. The matrices evaluate and interpolate polynomials, for both axes at once."""

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])

    grid = _grid(shape, 4)
    a = evaluation(4).T
    b = np.linalg.inv(evaluation(6)).T.round(12)
    spread, gathered = constant(np.kron(b, b), FLOAT32), constant(np.kron(a, a), FLOAT32)

    def to_points(at: Indices, k: Indices) -> Term:
        n, p, q, y, z, channel = at
        return spread[p * 6 + q, k[0] * 6 + k[1]] * image(n, channel, y * 4 + k[0], z * 4 + k[1])

    points = reduced([grid[0], 6, 6, *grid[1:], w.shape[1]], "add", [6, 6], to_points)
    sums = _products(points, w.astype(FLOAT64), evaluation(3))

    def to_results(at: Indices, k: Indices) -> Term:
        n, channel, y, z = at
        return gathered[y % 4 * 4 + z % 4, k[0] * 6 + k[1]] * sums[n, *k, y // 4, z // 4, channel]

    return reduced(shape, "add", [6, 6], to_results)
