"""Separates full tiles from partial ones, where `tw.Tiles(bounds=...)` asks for that."""

from tilewright.auto.context import Planner
from tilewright.ir.sites import sites
from tilewright.ir.stmt import Loop


def separate_full_tiles(planner: Planner) -> None:
    """Gives the full tiles of each innermost level of tiling point loops of their own, with constant bounds."""
    bounds = planner.options.tiles.bounds
    if bounds == "tight":
        return
    for site in sites(planner.program, Loop, lambda loop: not planner.counts_tiles(loop.name)):
        is_first = bool(site.loops) and planner.counts_tiles(site.loops[-1].name)
        if is_first and not any(planner.counts_tiles(inner.node.name) for inner in site.below(Loop)):
            parts: tuple[str, ...] = (site.node.name,)
            with planner.attempt(f"Separating the full tiles of {site.node.name}"):
                parts = planner.schedule.separate(site.node.name)
                planner.note(f"The full tiles of {site.node.name} have loops of their own.")
            if bounds == "plain" and site.node.kind == "serial":
                planner.schedule.keep_bounds(parts[-1])
