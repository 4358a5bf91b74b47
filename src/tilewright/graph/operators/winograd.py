"""Convolutions of 3 x 3 with fewer multiplications, by Winograd's minimal filtering.

A tile of results is `A (U * V)`, where `V = B d` comes from a patch of the image and `U = G g` from the weights. All
three steps are plain products, with constant matrices for both axes of a tile at once.
"""

import math
from collections.abc import Sequence

import numpy as np

from tilewright.graph.operators.shapes import pad
from tilewright.graph.operators.windows import Window, convolve
from tilewright.graph.terms import Term
from tilewright.graph.values import Indices, Value, compute, constant, current_graph, reduced
from tilewright.ir.calls import Array
from tilewright.ir.dtypes import FLOAT32, FLOAT64

_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 2, -0.5)}
"""By the side of a tile. The filter is evaluated here and at infinity. Mixing 2 and 1/2 keeps rounding errors small."""

_TERMS_PER_BYTE = 4
"""Multiply-adds that a core does while a byte of weights comes from memory."""
_TERMS_PER_ELEMENT = 16
"""And while it stores an element between two steps and loads it again."""
_MIN_GAIN = 1.3


def _matrices(side: int) -> tuple[Array, Array, Array]:
    """A, G and B for one axis: evaluations of polynomials, and the transposed interpolation."""

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(_POINTS[side], terms, increasing=True), np.eye(terms)[-1]])

    return evaluation(side).T, evaluation(3), np.linalg.inv(evaluation(side + 2)).T.round(12)


def fastest_convolution(x: Value, w: Value, windows: Sequence[Window], groups: int) -> Value:
    if current_graph().saves_products and groups == 1 and x.rank == 4 and (side := _tile_side(x, w, windows)):
        return _in_tiles(x, w, windows, side)
    return convolve(x, w, windows, groups)


def _tile_side(x: Value, w: Value, windows: Sequence[Window]) -> int | None:
    """None if that does not apply, or is not clearly faster."""
    shapes = [(window.taps, window.stride, window.dilation) for window in windows]
    if shapes != [(3, 1, 1)] * 2 or x.dtype != FLOAT32 or not w.is_constant or w.shape[1:] != (x.shape[1], 3, 3):
        return None
    (outputs, inputs, _, _), counts = w.shape, [n.count(extent) for n, extent in zip(windows, x.shape[2:], strict=True)]

    def cost(side: int | None) -> float:
        if side is None:
            return 9 * inputs * outputs * max(x.shape[0] * math.prod(counts), 4 * _TERMS_PER_BYTE) / _MIN_GAIN
        tiles, points = x.shape[0] * math.prod(-(-count // side) for count in counts), (side + 2) ** 2
        transforms = inputs * (points + _TERMS_PER_ELEMENT) + outputs * (side**2 + _TERMS_PER_ELEMENT)
        return points * (inputs * outputs * (tiles + 4 * _TERMS_PER_BYTE) + tiles * transforms)

    mode = current_graph().mode
    sides = () if mode.strict else (2, 4) if mode.fastmath else (2,)
    return min([None, *sides], key=cost)


def _in_tiles(x: Value, w: Value, windows: Sequence[Window], side: int) -> Value:
    (a, g, b), patch, (outputs, inputs, _, _) = _matrices(side), side + 2, w.shape
    counts = [window.count(extent) for window, extent in zip(windows, x.shape[2:], strict=True)]
    grid, before = [x.shape[0], *(-(-count // side) for count in counts)], [window.before for window in windows]
    after = [tiles * side + 2 - low - extent for tiles, low, extent in zip(grid[1:], before, x.shape[2:], strict=True)]
    image, spread, gathered = (
        pad(x, [0, 0, *before], [0, 0, *after]),
        *(constant(np.kron(m, m), x.dtype) for m in (b, a)),
    )
    factors, wide = constant(g), w.astype(FLOAT64)
    rows = reduced(
        [patch, 3, inputs, outputs], "add", [3], lambda at, k: factors[at[0], *k] * wide[at[3], at[2], *k, at[1]]
    )
    weights = reduced(
        [patch**2, inputs, outputs],
        "add",
        [3],
        lambda at, k: factors[at[0] % patch, *k] * rows[at[0] // patch, *k, *at[1:]],
    ).astype(x.dtype)

    def to_points(at: Indices, k: Indices) -> Term:
        n, y, z, point, channel = at
        return spread[point, k[0] * patch + k[1]] * image[n, channel, y * side + k[0], z * side + k[1]]

    points = reduced([*grid, patch**2, inputs], "add", [patch, patch], to_points)
    sums = reduced(
        [*grid, patch**2, outputs], "add", [inputs], lambda at, k: points[*at[:4], *k] * weights[at[3], *k, at[4]]
    )

    def to_results(at: Indices, k: Indices) -> Term:
        n, channel, y, z = at
        return gathered[y % side * side + z % side, *k] * sums[n, y // side, z // side, *k, channel]

    whole = reduced([grid[0], outputs, grid[1] * side, grid[2] * side], "add", [patch**2], to_results)
    return compute([grid[0], outputs, *counts], whole.__getitem__)
