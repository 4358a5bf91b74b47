"""Tiles bands for a CPU's caches, and arranges the tiles so that some of them can run at once."""

from collections.abc import Iterable, Sequence
from itertools import compress

from tilewright.analysis.bands import Band, band_at
from tilewright.analysis.dependences import carried_dependence
from tilewright.auto import cost
from tilewright.auto.affine.diamonds import diamond_tiles
from tilewright.auto.affine.tile_sizes import chosen_sizes, given_sizes, strided_accesses, tile_sizes
from tilewright.auto.affine.wavefronts import wavefront
from tilewright.auto.context import LoopRole, Planner
from tilewright.auto.cpu.blocked import block_band
from tilewright.ir.nests import has_data_bounds
from tilewright.ir.sites import Site, top_sites
from tilewright.ir.stmt import Loop, Stmt, jumps_out
from tilewright.lower.vectorize.obstacles import has_varying_data
from tilewright.targets.base import LINE_BYTES

_MAX_OUTER = 128
"""The largest tile along a loop of a band that has further loops inside."""
_MAX_SKEWED = 32
"""The largest tile along a loop that others are skewed by. Longer ones make the wavefronts too narrow."""
_FORKS_FOR_WAVEFRONTS = 1400
"""Each diagonal forks the threads, so wavefronts need the work of this many forks."""
_LINE_ELEMENTS = LINE_BYTES // 4


def tile_bands(planner: Planner) -> None:
    """Tiles each band whose reuse misses the cache, or that has no parallel loop without tiles."""
    _visit(planner, top_sites(planner.program), wants_threads=planner.target.threads > 1)


def _visit(planner: Planner, siblings: Iterable[Site[Stmt]], wants_threads: bool) -> None:
    """Looks for bands from the outside in. `wants_threads` says that no outer loop has work for all threads."""
    for sibling in siblings:
        node = sibling.node
        if not isinstance(node, Loop):
            _visit(planner, list(sibling.children()), wants_threads)
            continue
        if node.kind != "serial" or planner.counts_tiles(node.name):
            continue
        site = planner.loop(node.name)
        if not cost.is_worth_restructuring(planner, site.node) and not planner.options.tiles.is_demanded:
            continue
        if not planner.is_open(site) or jumps_out(node) or has_data_bounds(node):
            _visit(planner, list(site.children()), wants_threads)
            continue
        band = band_at(site)
        inner = list(planner.loop(band.loops[-1].name).children())
        with planner.attempt() as outcome:
            if len(band.loops) > 1 and _tile(planner, site, band, wants_threads):
                continue
        if outcome.refusal:
            planner.note(f"The band of {node.name} is not tiled: {outcome.refusal}")
        _visit(planner, inner, wants_threads and not _occupies_threads(planner, band))


def _occupies_threads(planner: Planner, band: Band) -> bool:
    return any(planner.extent(*loop.axes) >= planner.target.threads for loop in compress(band.loops, band.coincident))


def _tile(planner: Planner, site: Site[Loop], band: Band, wants_threads: bool) -> bool:
    """Chooses the shape and the sizes of a band's tiles. Returns whether it is tiled."""
    options = planner.options.tiles
    shape = options.shape
    is_parallel = any(band.coincident)
    if shape == "auto" and not options.sizes:
        shapes = ("none", "rectangular") if is_parallel else ("none", "rectangular", "wavefront", "diamond")
        shape = planner.pick(site.node.name, "tile shape", "auto", shapes, structural=True)
        if shape == "auto" and block_band(planner, band, wants_threads):
            return True
    is_demanded = options.is_demanded or shape not in ("auto", "none")
    reason = "that was asked for" if is_demanded else _reason_to_tile(planner, site, band, wants_threads)
    names = ", ".join(loop.name for loop in band.loops)
    if not reason:
        planner.note_alternative(f"Tiles would gain nothing for {names}: what these reuse stays in the cache anyway.")
    if shape == "none" or not reason:
        if wants_threads:
            _hoist_parallel_loop(planner, band)
        return False
    sizes = given_sizes(options.sizes, band.loops)
    sizes = sizes or chosen_sizes(planner, site, band.loops, _outer_sizes(planner, site, band, wants_threads))
    if shape == "diamond" or (shape == "auto" and wants_threads and not is_parallel):
        with planner.attempt() as outcome:
            diamond_tiles(planner, band, sizes)
        if not outcome.refusal:
            planner.note(f"Loops {names} run in diamond tiles that start concurrently, since {reason}.")
            planner.note_alternative("Wavefronts of skewed tiles would leave threads idle at the start and the end.")
            return True
        note = planner.note if shape == "diamond" else planner.note_alternative
        note(f"Loops {names} have no diamond tiles: {outcome.refusal}")
    tiles, points = planner.schedule.tile([loop.name for loop in band.loops], sizes)
    planner.assign(LoopRole.TILES, *tiles)
    inner_sizes = given_sizes(options.inner_sizes, band.loops) or _inner_sizes(planner, site, band)
    if inner_sizes:
        inner_tiles, _ = planner.schedule.tile(points, inner_sizes)
        planner.assign(LoopRole.TILES, *inner_tiles)
    levels = " and then ".join(" x ".join(map(str, level)) for level in (sizes, inner_sizes) if level)
    planner.note(f"Loops {names} run in tiles of {levels}, since {reason}.")
    counts = [-(-planner.extent(*loop.axes) // size) for loop, size in zip(band.loops, sizes, strict=True)]
    _order_tiles(planner, dict(zip(tiles, counts, strict=True)), band.coincident, shape, wants_threads)
    return True


def _order_tiles(
    planner: Planner, counts: dict[str, int], coincident: Sequence[bool], shape: str, wants_threads: bool
) -> None:
    """Moves the parallel tile loops outermost, or else runs the two longest in wavefronts."""
    parallel = [name for name in compress(counts, coincident) if counts[name] > 1]
    if parallel and shape != "wavefront":
        planner.schedule.reorder(*parallel, *(name for name in counts if name not in parallel))
    elif shape == "wavefront" or (wants_threads and shape != "rectangular"):
        longest = sorted(counts, key=lambda name: -counts[name])[:2]
        wavefront(planner, *(name for name in counts if name in longest))


def _reason_to_tile(planner: Planner, site: Site[Loop], band: Band, wants_threads: bool) -> str | None:
    names = [loop.name for loop in band.loops]
    footprint = planner.footprint(site)
    capacity = planner.target.caches[1]
    # No tile shrinks what a gather may touch.
    gathers = any(has_varying_data(value, names[-1], ()) for access in site.accesses for value in access.indices)
    for position, loop in enumerate(band.loops[:-1]):
        outside = dict.fromkeys(names[:position], 1)
        one_iteration, eight = (footprint.bytes(outside | {loop.name: count}) for count in (1, 8))
        if one_iteration > capacity and eight < 3 * one_iteration and planner.extent(*loop.axes) > 1 and not gathers:
            return f"what {loop.name} reuses does not fit the second level cache"
    if not _has_inner_loops(band) and _is_always_strided(planner, site, band) and footprint.bytes({}) > capacity:
        return "some access is strided whichever loop is innermost"
    is_long = cost.work(planner, site.node) > _FORKS_FOR_WAVEFRONTS * planner.target.core.fork_cycles
    is_shared = wants_threads and is_long
    if (is_shared or not _has_inner_loops(band)) and not any(band.coincident):
        strict = planner.program.strict
        if carried_dependence(site.accesses, len(site.context.axes), names, lambda pair: pair.commutes(strict)):
            return "only wavefronts of tiles are parallel" if is_shared else "only iterations on a diagonal overlap"
    return None


def _has_inner_loops(band: Band) -> bool:
    return any(isinstance(node, Loop) for node in band.loops[-1].body)


def _is_always_strided(planner: Planner, site: Site[Loop], band: Band) -> bool:
    return all(strided_accesses(planner, site, loop.name) for loop in band.loops)


def _outer_sizes(planner: Planner, site: Site[Loop], band: Band, wants_threads: bool) -> list[int]:
    """Sizes the tiles for the second-level cache, leaving each thread several of them."""
    sizes = tile_sizes(planner, site, band.loops, planner.target.caches[1] * 2 // 3)
    if _has_inner_loops(band):
        # Those loops are not tiled, so they decide a tile's footprint whatever its shape.
        sizes = [
            max(min(size, _MAX_OUTER), min(_MAX_SKEWED, planner.extent(*loop.axes)))
            for size, loop in zip(sizes, band.loops, strict=True)
        ]
    if not band.coincident[0]:
        sizes[0] = min(sizes[0], _MAX_SKEWED)
    if wants_threads and any(band.coincident):
        position = band.coincident.index(True)
        sizes[position] = min(sizes[position], _share_of(planner, band.loops[position], 4 * planner.target.threads))
    return sizes


def _inner_sizes(planner: Planner, site: Site[Loop], band: Band) -> list[int]:
    """Sizes a second level of tiles for the first-level cache, if every loop order has strided accesses."""
    if _is_always_strided(planner, site, band) and not planner.options.tiles.sizes:
        return tile_sizes(planner, site, band.loops, cost.room(planner.target, 0))
    return []


def _share_of(planner: Planner, loop: Loop, tasks: int) -> int:
    """Divides a loop's iterations among some tasks, in whole cache lines if there are enough."""
    share = max(-(-planner.extent(*loop.axes) // tasks), 1)
    return share if share <= _LINE_ELEMENTS else -(-share // _LINE_ELEMENTS) * _LINE_ELEMENTS


def _hoist_parallel_loop(planner: Planner, band: Band) -> None:
    """Gives each thread a strip of the longest parallel loop, outside the loops that are sequential."""
    if band.coincident[0] or not _occupies_threads(planner, band):
        return
    loop = max(compress(band.loops, band.coincident), key=lambda loop: planner.extent(*loop.axes))
    strips, _ = planner.schedule.split(loop.name, _share_of(planner, loop, planner.target.threads))
    planner.schedule.reorder(strips, *(outer.name for outer in band.loops[: band.loops.index(loop)]))
    planner.assign(LoopRole.TILES, strips)
