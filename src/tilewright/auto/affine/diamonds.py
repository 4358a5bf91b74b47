"""Diamond tiling: tiles for a time loop and a space loop, such that a whole row of tiles can start at once.

A band gives one side of the dependence cone: its second loop. The other side is the steepest
`slope * first - second + shift` along which no dependence runs backwards, with a shift for each block.
"""

import math
from collections.abc import Sequence
from itertools import product

from tilewright.analysis.bands import Band
from tilewright.analysis.dependences import pairs, precedes
from tilewright.auto.context import Declined, LoopRole, Planner
from tilewright.ir.index import Index, index
from tilewright.ir.sites import Site
from tilewright.ir.stmt import Loop
from tilewright.polyhedra.sets import minimum
from tilewright.schedule.edits import blocks_in_scope

_MAX_SLOPE = 8


def diamond_tiles(planner: Planner, band: Band, sizes: Sequence[int]) -> None:
    """Tiles the first two loops of a band in diamonds, and any others in rectangles of the given sizes."""
    if any(band.coincident) or any(len(loop.axes) > 1 for loop in band.loops):
        raise Declined("one of them is parallel as it is.")
    for block in blocks_in_scope(planner.loop(band.loops[0].name)):
        if block.node.init:
            planner.schedule.decompose_reduction(block.node.name)
    site = planner.loop(band.loops[0].name)
    first, second, *others = (index(loop.name) for loop in band.loops)
    for slope in range(1, _MAX_SLOPE + 1):
        if (shifts := _shifts(site, first * slope - second)) is not None:
            break
    else:
        raise Declined("their dependences do not lie in a narrow cone.")
    side = sizes[1] if planner.options.tiles.sizes else _side(planner, band, sizes)
    rectangles = [value // size for value, size in zip(others, sizes[2:], strict=True)]
    times = {}
    for block in blocks_in_scope(site):
        rising = second // side
        falling = (first * slope - second + shifts[block.node.name]) // side
        points = block.context.time[len(site.context.time) :]
        times[block.node.name] = [rising + falling, rising, *rectangles, *points]
    loops = planner.schedule.apply_affine(site.node.name, times)
    planner.assign(LoopRole.TILES, *loops[: len(band.loops)])


def _side(planner: Planner, band: Band, sizes: Sequence[int]) -> int:
    """Chooses a side that gives each thread a few diamonds, whose mean width is half of it."""
    limit = planner.extent(*band.loops[1].axes) // (4 * planner.target.threads)
    return max(min(2 * sizes[1], limit), 4)


def _shifts(site: Site[Loop], side: Index) -> dict[str, int] | None:
    """Finds a shift for each block that keeps `side` from falling along any dependence, by Bellman-Ford."""
    level = len(site.context.blocks)
    shifts = {block.node.name: 0 for block in blocks_in_scope(site)}
    slack: dict[tuple[str, str], float] = {}
    for pair in pairs(site.accesses, len(site.context.axes)):
        first, second = pair.first.context, pair.second.context
        order = precedes(first.time, pair.primed_time(second.time))
        edge = first.blocks[level].name, second.blocks[level].name
        slack[edge] = min(slack.get(edge, math.inf), minimum(pair.primed(side) - side, (order, *pair.meeting)))
        if slack[edge] < -_MAX_SLOPE * 4:
            return None
    for _, ((source, sink), room) in product(range(len(shifts)), slack.items()):
        shifts[sink] = int(max(shifts[sink], shifts[source] - room))
    return shifts if all(room + shifts[sink] >= shifts[source] for (source, sink), room in slack.items()) else None
