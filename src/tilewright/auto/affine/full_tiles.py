"""Giving full tiles loops of their own, where that is asked for."""

from tilewright.auto.context import Planner
from tilewright.ir.sites import sites
from tilewright.ir.stmt import Loop


def shape_tiles(planner: Planner) -> None:
    bounds = planner.options.tiles.bounds
    if bounds == "tight":
        return
    for site in sites(planner.program, Loop, lambda loop: not planner.counts_tiles(loop.name)):
        is_first = bool(site.loops) and planner.counts_tiles(site.loops[-1].name)
        if is_first and not any(planner.counts_tiles(inner.node.name) for inner in site.below(Loop)):
            parts: tuple[str, ...] = (site.node.name,)
            with planner.attempt():
                parts = planner.schedule.separate(site.node.name)
                planner.note(f"The full tiles of {site.node.name} have loops of their own.")
            if bounds == "plain" and site.node.kind == "serial":
                planner.schedule.keep_bounds(parts[-1])
