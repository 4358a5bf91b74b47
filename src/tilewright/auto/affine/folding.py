"""Tiles a stencil whose rows wrap around over time, by folding the rows in the middle.

The first row depends on the last, so no skew makes the dependences short. In the folded order those two rows are
neighbours, like all others that depend on each other.
"""

from tilewright.analysis.bands import band_at
from tilewright.auto import cost
from tilewright.auto.affine.borders import is_clamped_or_wraps
from tilewright.auto.affine.diamonds import diamond_tiles
from tilewright.auto.context import Declined, Planner
from tilewright.ir.index import Index, index
from tilewright.ir.node import contains
from tilewright.ir.sites import Site, sites
from tilewright.ir.stmt import Loop
from tilewright.schedule.edits import blocks_in_scope

_MIN_STEPS = 4
_MAX_RADIUS = 3
_SIDES = (64, 48, 32, 24, 16)


def fold_stencils(planner: Planner) -> None:
    """Runs each time loop whose sweeps wrap around, and overflow the cache, in diamonds of steps and folded rows."""
    if not planner.options.fuses_freely or planner.options.tiles.shape == "none":
        return
    for site in sites(planner.program, Loop, _repeats_sweeps):
        name = site.node.name
        if site.loops or not planner.is_open(site) or not _gains_from_tiles(planner, site):
            continue
        if not planner.agrees(name, "folded", True, structural=True):
            continue
        for radius in range(1, _MAX_RADIUS + 1):
            with planner.attempt(f"Folding the rows in loop {name}" if radius == _MAX_RADIUS else None) as outcome:
                _tile_folded(planner, name, radius)
            if not outcome.refusal:
                break


def _repeats_sweeps(loop: Loop) -> bool:
    """Says whether a loop holds only nests of several loops, whose outer ones run through the same rows."""
    sweeps = [node for node in loop.body if isinstance(node, Loop) and any(contains(Loop, each) for each in node.body)]
    rows = {(sweep.axes[0].start, sweep.axes[0].stop) for sweep in sweeps}
    return len(sweeps) == len(loop.body) and len(rows) == 1


def _gains_from_tiles(planner: Planner, site: Site[Loop]) -> bool:
    loop, target = site.node, planner.target
    rows = {node.name for node in loop.body if isinstance(node, Loop)}
    subscripts = (value for access in site.accesses for value in access.indices if value.variables & rows)
    if not any(is_clamped_or_wraps(planner, value) for value in subscripts):
        return False
    if planner.extent(*loop.axes) * len(rows) < _MIN_STEPS or not cost.is_worth_restructuring(planner, loop):
        return False
    footprint = planner.footprint(site)
    step = footprint.bytes({loop.name: 1})
    return step > 2 * target.caches[1] * target.threads and footprint.bytes({}) <= 2 * step


def _tile_folded(planner: Planner, name: str, radius: int) -> None:
    """Folds the sweeps of a time loop, skews them for stencils of some radius, and tiles them."""
    s = planner.schedule
    for buffer in planner.loop(name).node.temporaries:
        s.hoist(buffer.name)
    for block in blocks_in_scope(planner.loop(name)):
        if block.node.init:
            s.decompose_reduction(block.node.name)
    site = planner.loop(name)
    sweeps = [node for node in site.node.body if isinstance(node, Loop)]
    if not _repeats_sweeps(site.node):
        raise Declined("its sweeps have different rows.")
    rows = sweeps[0].axes[0]
    touched = (access.buffer for access in site.accesses if len(access.private_axes) <= 1)
    row_bytes = sum(map(planner.bytes, set(touched))) // max(planner.extent(rows), 1)
    halves = [s.partition(sweep.name, (rows.start + rows.stop) // 2) for sweep in sweeps]
    times: dict[str, list[Index]] = {}
    for number, (lower, upper) in enumerate(halves):
        skew = (index(name) * len(sweeps) + number) * radius
        for half, position in (lower, index(lower) - rows.start), (upper, rows.stop - 1 - index(upper)):
            loop = planner.loop(half)
            for block in blocks_in_scope(loop):
                inside = block.context.time[len(loop.inside.time) :]
                times[block.node.name] = [index(name), skew + position, index(loop.position), *inside]
    steps, *_ = s.apply_affine(name, times)
    band = band_at(planner.loop(steps))
    if len(band.loops) < 2:
        raise Declined("its dependences stay long.")
    side = next((side for side in _SIDES if 2 * side * row_bytes <= planner.target.caches[1]), _SIDES[-1])
    diamond_tiles(planner, band, [side, side * radius // 2])
    planner.note(f"The rows in loop {name} are folded in the middle, so that they run in diamond tiles over time.")
