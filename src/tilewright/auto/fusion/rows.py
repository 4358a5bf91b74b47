"""Merging neighbouring nests along their rows, so that what passes between them is only one row long."""

from collections.abc import Sequence

from tilewright.analysis.bands import band_at
from tilewright.auto.context import Declined, Planner
from tilewright.auto.fusion.stages import MAX_FUSED
from tilewright.ir.expr import Load
from tilewright.ir.nests import perfect_nest
from tilewright.ir.reductions import reduction_of
from tilewright.ir.sites import Site, named, sites
from tilewright.ir.stmt import Block, Loop, Stmt, read_by, written_by

_MIN_ROW = 16


def merge_parallel(planner: Planner, *nests: Sequence[Loop]) -> int:
    """Merges the loops of adjacent nests from the outside, while they are alike and stay parallel. Returns how many."""
    for count, loops in enumerate(zip(*nests, strict=False)):
        with planner.attempt() as outcome:
            if len({tuple((axis.start, axis.stop) for axis in loop.axes) for loop in loops}) > 1:
                raise Declined("their bounds differ")
            merged = planner.schedule.merge(*(loop.name for loop in loops))
            if not band_at(planner.loop(merged)).coincident[0]:
                raise Declined("they are not parallel together")
        if outcome.refusal:
            return count
    return min(map(len, nests))


def merge_rows(planner: Planner) -> None:
    """It is for a chain of passes of which some reduce along the rows, such as a softmax in NumPy's style."""
    if planner.options.fusion != "auto" or planner.options.tiles.is_demanded:
        return
    for name in [site.node.name for site in sites(planner.program, Loop)]:
        site = named(planner.program, Loop, name)
        while (
            site
            and (pair := _passes(planner, site))
            and planner.agrees(pair[1][0].name, "merged", True, structural=True)
        ):
            if not merge_parallel(planner, *pair):
                break
            planner.note(f"The passes from {name} on run a row at a time.")
            site = planner.loop(name)


def _passes(planner: Planner, site: Site[Loop]) -> tuple[Sequence[Loop], Sequence[Loop]] | None:
    """The loops over the rows of a nest and of the next one, if that reads a temporary that the first writes."""
    if site.position + 1 == len(site.siblings) or not isinstance(site.siblings[site.position + 1], Loop):
        return None
    pair = site, site.sibling(site.position + 1)
    passed = (written_by(site.node) & read_by(pair[1].node)).difference(b.name for b in planner.program.arguments)
    if len(site.below(Block)) >= MAX_FUSED:
        return None
    if not passed or not all(map(planner.is_open, pair)) or not any(_reduces_rows(planner, each) for each in pair):
        return None
    first, second = (_rows(planner, each) for each in pair)
    return (
        (first, second) if first and second and not planner.counts_tiles(*(n.name for n in (*first, *second))) else None
    )


def _rows(planner: Planner, site: Site[Stmt]) -> Sequence[Loop]:
    """All its perfect loops but the one along a row."""
    loops, body = perfect_nest(site.node)
    has_passes = any(isinstance(node, Loop) for node in body)
    return loops if has_passes or planner.extent(*loops[-1].axes) < 2 else loops[:-1] or loops


def _reduces_rows(planner: Planner, site: Site[Stmt]) -> bool:
    for inner in site.below(Block):
        store, last = inner.node.store, inner.loops[-1]
        if store and reduction_of(store) and planner.extent(*last.axes) >= _MIN_ROW:
            target = next(access for access in inner.accesses if access.write and not access.context.init)
            steps = [planner.stride(Load(a.buffer, a.indices), last.name) for a in inner.accesses]
            if all(last.name not in value.variables for value in target.indices) and 1 in steps:
                return True
    return False
