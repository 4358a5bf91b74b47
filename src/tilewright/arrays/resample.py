"""Resampling: the values between the elements of an image."""

import math
from functools import reduce
from typing import cast

import numpy as np

from tilewright.arrays.elementwise import clip, relu, truth
from tilewright.arrays.lazy import LazyArray, current_builder, reduced
from tilewright.arrays.movement import along, arange, pick, repeat, stack, unsqueeze
from tilewright.arrays.reduce import reduce_axes
from tilewright.arrays.shapes import Indices, check_sizes, expect, fixed, replaced, same_extent, shape_text
from tilewright.arrays.terms import A, Number, Term, number, where
from tilewright.ir.dtypes import BOOL, INT64
from tilewright.ir.expr import at_least, conjunction
from tilewright.ir.index import Index, index


def take_nearest(x: LazyArray, axis: int, positions: LazyArray) -> LazyArray:
    """Takes the elements at a table of whole positions, which are clamped. Plain repetition needs no table."""
    table = clip(positions.astype(INT64), 0, x.shape[axis] - 1)
    if factor := repetitions(table, x.shape[axis]):
        return repeat(x, axis, factor)
    current_builder().stored(table)
    return x.view(replaced(x.shape, axis, table.size), lambda at: replaced(at, axis, table[at[axis]].as_index()))


def repetitions(positions: LazyArray, extent: Index) -> int:
    """Returns how often a constant table names each position of an axis in turn, or 0 if it does something else."""
    if not extent.constant or (known := positions.constant_elements()) is None:
        return 0
    factor = len(known) // extent.constant
    return factor if np.array_equal(known, np.arange(extent.constant).repeat(factor)) else 0


def interpolate(x: LazyArray, axis: int, origins: LazyArray) -> LazyArray:
    """Interpolates linearly along an axis, at a table of fractional positions that are not negative."""
    below = clip(origins.astype(INT64), None, x.shape[axis] - 1)
    weights = along(clip(origins - below.astype(origins.dtype), 0, 1).astype(x.dtype), axis, x.rank)
    return take_nearest(x, axis, below) * (1 - weights) + take_nearest(x, axis, below + 1) * weights


def filter_along(
    x: LazyArray, axis: int, origins: LazyArray, cubic: float | None, stretch: float | None, excludes_outside: bool
) -> LazyArray:
    """Resamples an axis at a table of fractional positions, by a linear filter or one with a `cubic` coefficient.

    A `stretch` widens the filter against aliasing. Taps outside the axis take its ends, unless they are excluded.
    """
    extent = x.shape[axis]
    width = stretch or 1
    radius = math.ceil((1 if cubic is None else 2) * width)
    origins = unsqueeze(origins, [1])
    positions = origins.apply("floor") + arange(1 - radius, 1, 2 * radius, origins.dtype)
    gaps = abs(positions - origins) / width
    if cubic is None:
        weights = relu(1 - gaps)
    else:
        weights = where(gaps <= 1, _cubic(gaps, True, cubic), where(gaps < 2, _cubic(gaps, False, cubic), 0))
    if excludes_outside:
        weights = where((positions >= 0) & (positions < extent), weights, 0)
    totals = reduce_axes(weights, "add", [1])
    stored = current_builder().stored
    table = stored(clip(positions.astype(INT64), 0, extent - 1))
    factors = stored((weights / where(truth(totals), totals, 1)).astype(x.dtype))

    def term(at: Indices, tap: Indices) -> Term:
        element, factor = x[replaced(at, axis, table[at[axis], *tap].as_index())], factors[at[axis], *tap]
        if stretch is not None:  # a weight of zero only fills its row up, and must not pass a NaN on
            element = where(factor.apply("ne", 0), element, 0)
        return element * factor

    return reduced(replaced(x.shape, axis, origins.size), "add", table.shape[1:], term)


def _cubic(distance: A, near: bool, a: float = -0.75) -> A:
    if near:
        return ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a


def _taps(place: Term, mode: str) -> list[tuple[Term, Term | Number]]:
    """Returns the whole positions around a fractional one, with their weights."""
    if mode == "nearest":
        return [(place.apply("rint"), 1)]
    low = place.apply("floor")
    part = place - low
    if mode == "linear":
        return [(low, 1 - part), (low + 1, part)]
    return [(low + n, _cubic(part - n if n < 1 else n - part, n in (0, 1))) for n in range(-1, 3)]


def sample(x: LazyArray, grid: LazyArray, mode: str, padding: str, aligned: bool) -> LazyArray:
    """Samples images at the points of a grid, whose coordinates run from -1 to 1 and start with the last axis."""
    extents = x.shape[2:]
    wide = grid.widened().dtype
    problem = f"a grid of shape {shape_text(grid.shape)} does not suit an input of shape {shape_text(x.shape)}"
    expect(grid.rank == x.rank, problem)
    same_extent(grid.shape[0], x.shape[0], problem)
    same_extent(grid.shape[-1], index(len(extents)), problem)
    check_sizes(conjunction(at_least(extent, 1) for extent in extents), problem)

    def folded(place: Term, extent: Index) -> Term:
        if padding != "reflection":
            return place
        low, length = (0, fixed(extent) - 1) if aligned else (-0.5, fixed(extent))
        return low + length - abs((place - low).apply("mod", 2 * length) - length) if length else place

    def coordinates(axis: int, extent: Index) -> LazyArray:
        own = pick(grid, grid.rank - 1, len(extents) - 1 - axis).widened()
        return (own + 1) / 2 * (extent - 1) if aligned else ((own + 1) * extent - 1) / 2

    def tables(places: LazyArray, extent: Index) -> list[LazyArray]:
        """Returns for each tap its position in range, its weight, and whether it counts."""

        def column(which: int, tap: int) -> LazyArray:
            def element(place: Term) -> Term:
                is_moved = mode != "cubic" and padding != "zeros"
                place = clip(folded(place, extent), 0, extent - 1) if is_moved else place
                position, weight = _taps(place, mode)[tap]
                safe = folded(position, extent).apply("fmax", 0).apply("min", extent - 1).astype(INT64)
                counts = (position >= 0) & (position <= extent - 1) if padding == "zeros" else number(True, BOOL)
                return [clip(safe, None, extent - 1), number(1, wide) * weight, counts][which]

            return places.lift(element, places)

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
