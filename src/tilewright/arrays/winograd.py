"""Convolutions of 3 x 3 with fewer multiplications, by Winograd's minimal filtering.

A tile of results is `A (U * V)`, where `V = B d` comes from a patch of the image and `U = G g` from the weights.

With tiles of 2 x 2, `A` and `B` only add and subtract, and each result is computed from its own window alone. With
tiles of 4 x 4, the pixels outside a window only cancel up to rounding, so those need `fastmath=True`.
"""

import math
from collections.abc import Sequence

import numpy as np

from tilewright.arrays.lazy import LazyArray, constant, current_builder, reduced
from tilewright.arrays.movement import along, pad
from tilewright.arrays.shapes import Indices, as_shape, expected
from tilewright.arrays.terms import Term
from tilewright.arrays.window import Window, convolve, result_extents
from tilewright.ir.arguments import Array
from tilewright.ir.dtypes import FLOAT32, FLOAT64
from tilewright.ir.index import Index, ceil_div, greatest, least

_POINTS = (0, 1, -1, 2, -0.5)
"""A large tile evaluates the filter here and at infinity. Mixing 2 and 1/2 keeps rounding errors small."""

_TERMS_PER_BYTE = 4
"""Multiply-adds that a core does while a byte of weights comes from memory."""
_TERMS_PER_ELEMENT = 16
"""And while it stores an element between two steps and loads it again."""
_CACHE_BYTES = 16 << 20
"""If those of one image exceed this, they take twice as long."""
_TRANSFORM_TERMS = {2: (4, 3), 4: (72, 32)}
"""By the side of a tile, what a point costs in each transform. The large tile's run at half a product's rate."""
_MIN_GAIN = 1.3

_MAX_NORM = 2.0**16
"""The limit on the norm of an output's weights. Scaling larger ones down would let small products underflow."""


def convolve_in_tiles(x: LazyArray, w: LazyArray, windows: Sequence[Window]) -> LazyArray:
    """Convolves in one group, in tiles where that is faster on a CPU and the builder's mode allows it."""
    side = _tile_side(x, w, windows) if x.rank == 4 else None
    if side is None or (weights := w.constant_elements()) is None:
        return convolve(x, w, windows, 1)
    norms = np.abs(weights).sum((1, 2, 3), FLOAT64)
    if not np.all(norms <= _MAX_NORM):
        return convolve(x, w, windows, 1)
    counts = result_extents(x, windows)
    grid = [x.shape[0], *(ceil_div(count, side) for count in counts)]
    rows = zip(windows, grid[1:], x.shape[2:], strict=True)
    image = pad(x, dict(enumerate(((n.before, tiles * side + 2 - n.before - extent) for n, tiles, extent in rows), 2)))
    whole = _in_small_tiles(image, w, grid, norms) if side == 2 else _in_large_tiles(image, w, grid)
    return whole.view([*whole.shape[:2], *counts], tuple)


def _tile_side(x: LazyArray, w: LazyArray, windows: Sequence[Window]) -> int | None:
    """Chooses the side of a tile at the expected sizes, or None if tiles do not apply or are not clearly faster."""
    shapes = [(window.taps, window.stride, window.dilation) for window in windows]
    if shapes != [(3, 1, 1)] * 2 or x.dtype != FLOAT32 or w.shape[1:] != as_shape([x.shape[1], 3, 3]):
        return None
    batch, outputs, inputs, *counts = map(expected, [x.shape[0], *w.shape[:2], *result_extents(x, windows)])

    def cost(side: int | None) -> float:
        if side is None:
            return 9 * inputs * outputs * max(batch * math.prod(counts), 4 * _TERMS_PER_BYTE) / _MIN_GAIN
        tiles, points = batch * math.prod(-(-count // side) for count in counts), (side + 2) ** 2
        into, back = _TRANSFORM_TERMS[side]
        is_cached = tiles * points * (inputs + outputs) * x.dtype.itemsize <= batch * _CACHE_BYTES
        passing = _TERMS_PER_ELEMENT if is_cached else 2 * _TERMS_PER_ELEMENT
        transforms = inputs * (into + passing) + outputs * (back + passing)
        return points * (inputs * outputs * (tiles + 4 * _TERMS_PER_BYTE) + tiles * transforms)

    mode = current_builder().mode
    sides = () if mode.strict else (2, 4) if mode.fastmath else (2,)
    return min([None, *sides], key=cost)


def _products(points: LazyArray, wide: LazyArray, g: Array) -> LazyArray:
    """Sums `U * V` over the inputs. `points` is `V`, with the axes (batch, point, row, column, input)."""
    factors = constant(g, FLOAT64)
    patch = len(g)
    outputs, inputs, _, _ = wide.shape
    rows = reduced(
        [patch, 3, inputs, outputs], "add", [3], lambda at, k: factors[at[0], *k] * wide[at[3], at[2], *k, at[1]]
    )
    weights = reduced(
        [patch**2, inputs, outputs],
        "add",
        [3],
        lambda at, k: factors[at[0] % patch, *k] * rows[at[0] // patch, *k, *at[1:]],
    ).astype(points.dtype)
    return reduced(
        [*points.shape[:4], outputs], "add", [inputs], lambda at, k: points[*at[:4], *k] * weights[at[1], *k, at[4]]
    )


def _in_small_tiles(image: LazyArray, w: LazyArray, grid: Sequence[Index], norms: Array) -> LazyArray:
    """Convolves in tiles of 2 x 2. `norms` has the sum of each output's absolute weights.

    Along one axis the points are d0 - d2, d1 + d2, d1 - d2 and d1 - d3. The results are m0 + m1 + m2 and m1 - m2 - m3.
    No term has the coefficient zero, which would pass a NaN on. Powers of two keep every partial sum below the largest
    pixel, so that only a result can overflow.
    """
    g = np.array([[2, 0, 0], [1, 1, 1], [-1, 1, -1], [0, 0, 2]]) / 2
    spread = constant([[0.5, -0.5], [0.5, 0.5], [0.5, -0.5], [0.5, -0.5]], FLOAT32)
    gathered = constant([[1, 1, 1], [1, -1, -1]], FLOAT32)
    scales = np.ldexp(8.0, np.frexp(norms)[1].clip(-100))

    def pixel(tile: Index, point: Index, term: Index) -> Index:
        return tile * 2 + greatest(least(point, term * 2 + 1), term * 2)

    def to_points(at: Indices, k: Indices) -> Term:
        n, point, y, z, channel = at
        sign = spread[point // 4, k[0]] * spread[point % 4, k[1]]
        return sign * image[n, channel, pixel(y, point // 4, k[0]), pixel(z, point % 4, k[1])]

    points = reduced([grid[0], 16, *grid[1:], w.shape[1]], "add", [2, 2], to_points)
    sums = _products(points, w.astype(FLOAT64) / along(constant(scales), 0, 4), g)

    def to_results(at: Indices, k: Indices) -> Term:
        n, channel, y, z = at
        point = (y % 2 + k[0]) * 4 + z % 2 + k[1]
        return gathered[y % 2, k[0]] * gathered[z % 2, k[1]] * sums[n, point, y // 2, z // 2, channel]

    whole = reduced([grid[0], w.shape[0], grid[1] * 2, grid[2] * 2], "add", [3, 3], to_results)
    return whole * along(constant(scales * 4, FLOAT32), 1, 4)


def _in_large_tiles(image: LazyArray, w: LazyArray, grid: Sequence[Index]) -> LazyArray:
    """Convolves in tiles of 4 x 4. The matrices evaluate and interpolate polynomials, for both axes at once."""

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])

    a = evaluation(4).T
    b = np.linalg.inv(evaluation(6)).T.round(12)
    spread, gathered = constant(np.kron(b, b), FLOAT32), constant(np.kron(a, a), FLOAT32)

    def to_points(at: Indices, k: Indices) -> Term:
        n, point, y, z, channel = at
        return spread[point, k[0] * 6 + k[1]] * image[n, channel, y * 4 + k[0], z * 4 + k[1]]

    points = reduced([grid[0], 36, *grid[1:], w.shape[1]], "add", [6, 6], to_points)
    sums = _products(points, w.astype(FLOAT64), evaluation(3))

    def to_results(at: Indices, k: Indices) -> Term:
        n, channel, y, z = at
        return gathered[y % 4 * 4 + z % 4, *k] * sums[n, *k, y // 4, z // 4, channel]

    return reduced([grid[0], w.shape[0], grid[1] * 4, grid[2] * 4], "add", [36], to_results)
