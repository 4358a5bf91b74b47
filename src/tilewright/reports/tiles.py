"""Finding the tiles of a kernel's largest loop nest, for pictures of them along two coordinates."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np

from tilewright.ir.accesses import Access, accesses, program_context
from tilewright.ir.index import ZERO, Index, has_data
from tilewright.ir.program import Program
from tilewright.ir.stmt import Loop, statements
from tilewright.reports.samples import InstanceSample, sample

_CELLS = 144
_FEW, _MANY = 1 << 15, 1 << 20
_ACROSS = 18
"""A picture shows about this many tiles along each side at most."""
_MAX_LEVELS = 3

Coordinate = tuple[str, Index]


@dataclass(frozen=True)
class TilePicture:
    """Describes the picture of one level of tiling."""

    loops: tuple[str, ...]
    """The loops that count the tiles."""
    parallel: tuple[str, ...]
    labels: tuple[str, str]
    """The names of the vertical and the horizontal coordinate."""
    window: tuple[range, range]
    is_cropped: bool
    cells: Any
    """A grid over the window, with each cell's position in `tiles`, or -1."""
    tiles: Any
    """The values of the loops for each tile, in the order in which they run."""


def tile_levels(program: Program) -> list[TilePicture]:
    """Returns the levels of tiling, outermost first. Each further level shows the inside of one tile of the last."""
    writes = [a for a in accesses(program.body, program_context(program)) if a.write and a.context.axes]
    samples = [(sample(access.context, program.hints, _FEW), access) for access in writes]
    samples = sorted((each for each in samples if each[0].instances), key=lambda each: -each[0].instances)
    nest = [each for each in samples if each[1].context.names[0] == samples[0][1].context.names[0]]
    views = [
        (_tile_loops(seen, access.context.names, pair), access, pair)
        for number, (seen, access) in enumerate(nest)
        if number < 2 or access.buffer in program.arguments
        for pair in _coordinate_pairs(access, seen, program)
    ]
    if not (views := [view for view in views if view[0]]):
        return []
    counters, access, pair = max(views, key=lambda view: _merit(view[0], view[1]))
    shared = [loop for loop in statements(program) if isinstance(loop, Loop) and loop.kind in ("parallel", "thread")]
    parallel = {name for loop in shared for name in loop.names}
    within: dict[str, range] = {}
    levels: list[TilePicture] = []
    for start in range(0, min(len(counters), 2 * _MAX_LEVELS), 2):
        loops = counters[start : start + 2]
        if not (level := _level(partial(sample, access.context, program.hints, _MANY), within, pair, loops, parallel)):
            break
        levels.append(level)
        fullest = level.tiles[np.bincount(level.cells[level.cells >= 0]).argmax()]
        within |= {name: range(value, value + 1) for name, value in zip(loops, fullest.tolist(), strict=True)}
    return levels


def _coordinate_pairs(
    access: Access, seen: InstanceSample, program: Program
) -> Iterator[tuple[Coordinate, Coordinate]]:
    """Yields the coordinates that a picture could use: axes of a written argument, and the block's iterators."""
    indices = access.indices if access.buffer in program.arguments else ()
    axes = [(f"axis {n} of {access.buffer.name}", value) for n, value in enumerate(indices)]
    plain = [
        (label, n)
        for label, n in (*axes, *access.context.bindings)
        if not has_data(n) and n.variables <= seen.points.keys()
    ]
    moving = [(label, value) for label, value in plain if np.ptp(seen.values(value))]
    for first, second in combinations([*moving, ("", ZERO)], 2):
        if first in axes or len(first[1].variables) > 1:
            yield (first, second) if second in axes or first not in axes else (second, first)


def _tile_loops(seen: InstanceSample, loops: Sequence[str], pair: Sequence[Coordinate]) -> list[str]:
    """Returns the loops whose values follow from the two coordinates, except the innermost, which count points."""
    rows, columns = (seen.values(value) for _, value in pair)
    order = np.lexsort((rows, columns))
    same = (np.diff(rows[order]) == 0) & (np.diff(columns[order]) == 0)
    steps = {name: np.diff(seen.points[name][order]) for name in loops if name in seen.points}
    decided = [name for name, own in steps.items() if own.any() and not own[same].any()]
    return decided[: -sum(bool(value.variables) for _, value in pair)]


def _merit(counters: Sequence[str], access: Access) -> tuple[int, int]:
    """Ranks a picture: it should show the outermost tiles, and then as many levels as it can."""
    depths = [access.context.names.index(name) for name in counters[:2]]
    depth = sum(depths) if len(depths) == 2 else 2 * (depths[0] + 1)
    return -depth, min(len(counters), 4)


def _level(
    draw: Callable[[Mapping[str, range]], InstanceSample],
    within: Mapping[str, range],
    pair: Sequence[Coordinate],
    loops: Sequence[str],
    parallel: set[str],
) -> TilePicture | None:
    if not (seen := draw(within)).instances:
        return None
    at = np.stack([seen.values(value) for _, value in pair])
    low, high = at.min(1), at.max(1) + 1
    in_one = np.logical_and.reduce([seen.points[name] == seen.typical()[name].start for name in loops])
    end = np.minimum(high, low + _ACROSS * (np.ptp(at[:, in_one], axis=1) + 1))
    if not (inside := (at < end[:, None]).all(0)).any():
        return None
    if not inside.all():
        seen = draw({name: range(own[inside].min(), own[inside].max() + 1) for name, own in seen.points.items()})
        at = np.stack([seen.values(value) for _, value in pair])
        inside = ((low[:, None] <= at) & (at < end[:, None])).all(0)
    values = np.stack([seen.points[name][inside] for name in loops])
    first = values.min(1)
    extents = np.ptp(values, axis=1) + 1
    keys, ranks = np.unique(np.ravel_multi_index(values - first[:, None], extents), return_inverse=True)
    shape = np.minimum(end - low, min(_CELLS, math.isqrt(len(ranks) // 8) + 1))
    cells = np.full(shape, len(keys))
    np.minimum.at(cells, tuple((at[:, inside] - low[:, None]) * shape[:, None] // (end - low)[:, None]), ranks)
    return TilePicture(
        tuple(loops),
        tuple(name for name in loops if name in parallel),
        (pair[0][0], pair[1][0]),
        (range(low[0], end[0]), range(low[1], end[1])),
        bool((end < high).any()),
        np.where(cells < len(keys), cells, -1),
        np.stack(np.unravel_index(keys, extents), 1) + first,
    )
