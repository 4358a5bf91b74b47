"""Values between the elements of an image."""

from functools import reduce
from typing import cast

import numpy as np

from tilewright.arrays.elementwise import clip
from tilewright.arrays.shapes import changed, pick, stack
from tilewright.arrays.terms import Number, Term, number, where
from tilewright.errors import require
from tilewright.graph.values import Indices, Value, compute, constant, pointwise, reduced
from tilewright.ir.calls import Array
from tilewright.ir.dtypes import BOOL, INT64


def take_along(x: Value, axis: int, positions: Array) -> Value:
    """`positions` are in range. Plain repetition needs no table."""
    factor, shape = len(positions) // max(x.shape[axis], 1), changed(x.shape, axis, len(positions))
    if factor and np.array_equal(positions, np.arange(x.shape[axis]).repeat(factor)):
        return compute(shape, lambda at: x[changed(at, axis, at[axis] // factor)])
    table = constant(positions, INT64)
    return compute(shape, lambda at: x[changed(at, axis, table[at[axis]].as_index())])


def filter_along(x: Value, axis: int, positions: Array, weights: Array, is_ragged: bool = False) -> Value:
    """Each result is a weighted sum of some elements. Both tables have a row for each.

    With `is_ragged`, a weight of zero only fills its row up, and must not pass a NaN on.
    """
    table, factors = constant(positions, INT64), constant(weights, x.dtype)

    def term(at: Indices, tap: Indices) -> Term:
        element, factor = x[changed(at, axis, table[at[axis], *tap].as_index())], factors[at[axis], *tap]
        return (where(factor.apply("ne", 0), element, 0) if is_ragged else element) * factor

    return reduced(changed(x.shape, axis, len(positions)), "add", positions.shape[1:], term)


def _cubic(distance: Term, near: bool) -> Term:
    a = -0.75
    if near:
        return ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a


def _taps(place: Term, mode: str) -> list[tuple[Term, Term | Number]]:
    """The whole positions around one, with their weights."""
    if mode == "nearest":
        return [(place.apply("rint"), 1)]
    low = place.apply("floor")
    part = place - low
    if mode == "linear":
        return [(low, 1 - part), (low + 1, part)]
    return [(low + n, _cubic(part - n if n < 1 else n - part, n in (0, 1))) for n in range(-1, 3)]


def sample(x: Value, grid: Value, mode: str, padding: str, aligned: bool) -> Value:
    """At the points of a grid, whose coordinates run from -1 to 1 and start with the last axis."""
    extents, wide = x.shape[2:], grid.widened().dtype
    fits = grid.rank == x.rank and (grid.shape[0], grid.shape[-1]) == (x.shape[0], len(extents)) and x.size
    require(fits, f"a grid of shape {grid.shape} does not suit an input of shape {x.shape}")

    def folded(place: Term, extent: int) -> Term:
        low, length = (0, extent - 1) if aligned else (-0.5, extent)
        if padding != "reflection" or not length:
            return place
        return low + length - abs((place - low).apply("mod", 2 * length) - length)

    def coordinates(axis: int, extent: int) -> Value:
        own = pick(grid, grid.rank - 1, len(extents) - 1 - axis).widened()
        return (own + 1) / 2 * (extent - 1) if aligned else ((own + 1) * extent - 1) / 2

    def tables(places: Value, extent: int) -> list[Value]:
        """For each tap its position in range, its weight, and whether it counts."""

        def column(which: int, tap: int) -> Value:
            def element(place: Term) -> Term:
                is_moved = mode != "cubic" and padding != "zeros"
                place = clip(folded(place, extent), 0, extent - 1) if is_moved else place
                position, weight = _taps(place, mode)[tap]
                safe = folded(position, extent).apply("fmax", 0).apply("min", extent - 1).astype(INT64)
                counts = (position >= 0) & (position <= extent - 1) if padding == "zeros" else number(True, BOOL)
                return [clip(safe, None, extent - 1), number(1, wide) * weight, counts][which]

            return pointwise(element, places)

        count = {"nearest": 1, "linear": 2, "cubic": 4}[mode]
        return [stack([column(which, tap) for tap in range(count)], -1) for which in range(3)]

    axes = [tables(coordinates(axis, extent), extent) for axis, extent in enumerate(extents)]

    def term(at: Indices, taps: Indices) -> Term:
        rows = [[table[(at[0], *at[2:], tap)] for table in own] for own, tap in zip(axes, taps, strict=True)]
        positions, weights, counts = zip(*rows, strict=True)
        element = x[(*at[:2], *(position.as_index() for position in positions))].astype(wide)
        return where(cast(Term, reduce(Term.__and__, counts)), element, 0) * cast(Term, reduce(Term.__mul__, weights))

    depths = [own[0].shape[-1] for own in axes]
    return reduced((*x.shape[:2], *grid.shape[1:-1]), "add", depths, term).astype(x.dtype)
