"""Tiling bands, and arranging the tiles so that some of them can run at once."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.analysis.bands import Band, band_at
from tilewright.analysis.dependences import carried
from tilewright.auto.affine.diamonds import diamond_tiles
from tilewright.auto.affine.plans import WORTHWHILE_CYCLES
from tilewright.auto.affine.tile_sizes import chosen_sizes, strided_accesses, tile_sizes
from tilewright.auto.context import LoopRole, Planner
from tilewright.auto.contraction.blocked import block_contraction
from tilewright.auto.cost import work
from tilewright.auto.cpu.threads import wavefront
from tilewright.ir.nests import has_data_bounds
from tilewright.ir.sites import Site, top_sites
from tilewright.ir.stmt import Loop, Stmt, escapes

_MAX_OUTER = 128
_MAX_SKEWED = 32
"""The largest tile along a loop that others are skewed by. Longer ones make the wavefronts too narrow."""


def tile_bands(planner: Planner) -> None:
    _visit(planner, top_sites(planner.program), shared=False)


def _visit(planner: Planner, children: Sequence[Site[Stmt]], shared: bool) -> None:
    """`shared` says that an outer loop already has work for all threads."""
    for child in children:
        node = child.node
        if not isinstance(node, Loop):
            _visit(planner, list(child.children()), shared)
        elif node.kind == "serial" and not planner.counts_tiles(node.name):
            site = planner.loop(node.name)
            if work(planner, site.node) < WORTHWHILE_CYCLES and not planner.options.tiles.is_demanded:
                continue
            if not planner.is_open(site) or escapes(node) or has_data_bounds(node):
                _visit(planner, list(site.children()), shared)
                continue
            band = band_at(site)
            inner = list(planner.loop(band.loops[-1].name).children())
            with planner.attempt() as outcome:
                if _tile(planner, site, band, shared):
                    continue
            if outcome.refusal:
                planner.note(f"The band of {node.name} is not tiled: {outcome.refusal}")
            _visit(planner, inner, shared or _has_threads(planner, band))


def _has_threads(planner: Planner, band: Band) -> bool:
    free = (loop for loop, coincident in zip(band.loops, band.coincident, strict=True) if coincident)
    return any(planner.extent(*loop.axes) >= planner.target.threads for loop in free)


def _tile(planner: Planner, site: Site[Loop], band: Band, shared: bool) -> bool:
    """Returns whether the band is tiled."""
    options, target = planner.options.tiles, planner.target
    wants_threads = target.threads > 1 and not shared
    if len(band.loops) < 2:
        return False
    if options.shape == "auto" and not options.sizes:
        shapes = ("none", "rectangular", *("wavefront", "diamond") * (not any(band.coincident)))
        options = replace(options, shape=planner.pick(site.node.name, "tile shape", "auto", shapes, structural=True))
    if options.shape == "auto" and not options.sizes and block_contraction(planner, band, wants_threads):
        return True
    reason = "that was asked for" if options.is_demanded else _reason(planner, site, band, wants_threads)
    if not reason:
        loops = ", ".join(loop.name for loop in band.loops)
        planner.note_alternative(f"Tiles would gain nothing for {loops}: what these reuse stays in the cache anyway.")
    if options.shape == "none" or not reason:
        if wants_threads:
            _hoist_coincident(planner, band)
        return False
    sizes = _given(options.sizes, band) or chosen_sizes(
        planner, site, band.loops, _sizes(planner, site, band, wants_threads)
    )
    names = [loop.name for loop in band.loops]
    counts = [-(-planner.extent(*loop.axes) // size) for loop, size in zip(band.loops, sizes, strict=True)]
    if options.shape == "diamond" or (options.shape == "auto" and wants_threads and not any(band.coincident)):
        with planner.attempt() as outcome:
            diamond_tiles(planner, band, sizes)
        if not outcome.refusal:
            planner.note(f"Loops {', '.join(names)} run in diamond tiles that start concurrently, since {reason}.")
            planner.note_alternative("Wavefronts of skewed tiles would leave threads idle at the start and the end.")
            return True
        note = planner.note if options.shape == "diamond" else planner.note_alternative
        note(f"Loops {', '.join(names)} have no diamond tiles: {outcome.refusal}")
    outer, points = planner.schedule.tile(names, sizes)
    planner.assign(LoopRole.TILES, *outer)
    inner = _given(options.inner_sizes, band) or _inner_sizes(planner, site, band)
    if inner:
        planner.assign(LoopRole.TILES, *(planner.schedule.tile(points, inner)[0]))
    levels = " and then ".join(" x ".join(map(str, level)) for level in (sizes, inner) if level)
    planner.note(f"Loops {', '.join(names)} run in tiles of {levels}, since {reason}.")
    free = [name for name, count, flag in zip(outer, counts, band.coincident, strict=True) if flag and count > 1]
    if free and options.shape != "wavefront":
        planner.schedule.reorder(*free, *(name for name in outer if name not in free))
    elif options.shape == "wavefront" or (wants_threads and options.shape != "rectangular"):
        widest = sorted(outer, key=lambda name: -counts[outer.index(name)])[:2]
        wavefront(planner, *(name for name in outer if name in widest))
    return True


def _given(sizes: Sequence[int], band: Band) -> list[int]:
    return [sizes[min(position, len(sizes) - 1)] for position in range(len(band.loops))] if sizes else []


def _reason(planner: Planner, site: Site[Loop], band: Band, wants_threads: bool) -> str | None:
    names, room = [loop.name for loop in band.loops], planner.target.caches[1]
    for position, loop in enumerate(band.loops[:-1]):
        outside = dict.fromkeys(names[:position], 1)
        once, twice = (planner.footprint(site).bytes(outside | {loop.name: n}) for n in (1, 8))
        if once > room and twice < 3 * once and planner.extent(*loop.axes) > 1:
            return f"what {loop.name} reuses does not fit the second level cache"
    is_leaf = not any(isinstance(node, Loop) for node in band.loops[-1].body)
    if (
        is_leaf
        and all(strided_accesses(planner, site, name) for name in names)
        and planner.footprint(site).bytes({}) > room
    ):
        return "some access is strided whichever loop is innermost"
    if wants_threads and not any(band.coincident) and work(planner, site.node) > 2000 * planner.target.core.fork_cycles:
        strict = planner.program.strict
        is_reduction = not carried(site.accesses, len(site.context.axes), names, lambda pair: pair.commutes(strict))
        return None if is_reduction else "only wavefronts of tiles are parallel"
    return None


def _sizes(planner: Planner, site: Site[Loop], band: Band, wants_threads: bool) -> list[int]:
    sizes = tile_sizes(planner, site, band.loops, planner.target.caches[1] * 2 // 3)
    if any(isinstance(node, Loop) for node in band.loops[-1].body):
        # Loops inside the band are not tiled, so a tile's footprint is theirs whatever its shape.
        sizes = [
            max(min(size, _MAX_OUTER), min(_MAX_SKEWED, planner.extent(*loop.axes)))
            for size, loop in zip(sizes, band.loops, strict=True)
        ]
    if not band.coincident[0]:
        sizes[0] = min(sizes[0], _MAX_SKEWED)
    if wants_threads and any(band.coincident):
        position = band.coincident.index(True)
        share = -(-planner.extent(*band.loops[position].axes) // (4 * planner.target.threads))
        sizes[position] = min(sizes[position], -(-share // 16) * 16 if share > 16 else max(share, 1))
    return sizes


def _inner_sizes(planner: Planner, site: Site[Loop], band: Band) -> list[int]:
    """A second level for the first cache, where rows are crossed."""
    if all(strided_accesses(planner, site, loop.name) for loop in band.loops) and not planner.options.tiles.sizes:
        return tile_sizes(planner, site, band.loops, planner.target.caches[0] // 2)
    return []


def _hoist_coincident(planner: Planner, band: Band) -> None:
    """Moves strips of a parallel loop outside the ones that are not."""
    if band.coincident[0] or not _has_threads(planner, band):
        return
    loop = max(
        (loop for loop, flag in zip(band.loops, band.coincident, strict=True) if flag),
        key=lambda loop: planner.extent(*loop.axes),
    )
    share = -(-planner.extent(*loop.axes) // planner.target.threads)
    strips, _ = planner.schedule.split(loop.name, -(-share // 16) * 16 if share > 16 else share)
    planner.schedule.reorder(strips, *(other.name for other in band.loops[: band.loops.index(loop)]))
    planner.assign(LoopRole.TILES, strips)
