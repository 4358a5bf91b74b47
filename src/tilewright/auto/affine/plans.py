"""Affine plans: isl's scheduler interchanges, skews, shifts and fuses the loops of a region into bands."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from tilewright.analysis.bands import band_at
from tilewright.analysis.dataflow import as_statements
from tilewright.auto.context import Declined, Planner
from tilewright.ir.index import ZERO, index
from tilewright.ir.nests import has_data_bounds, perfect_nest
from tilewright.ir.sites import Site
from tilewright.ir.stmt import Block, Loop, Stmt, jumps_out, touched_by, written_by
from tilewright.polyhedra.remote import Limits, NoAnswer
from tilewright.polyhedra.scop import affine_times
from tilewright.schedule.edits import blocks_in_scope

LIMITS = Limits(operations=10_000_000, cpu_seconds=30)
"""The limits of each run of the scheduler. No kernel of PolyBench takes a quarter of these operations."""

STRATEGIES = {
    "none": {"serialize_sccs": 1},
    "maximal": {"whole_component": 1, "maximize_band_depth": 0, "maximize_coincidence": 0},
    "parallel": {"whole_component": 0, "maximize_band_depth": 1, "maximize_coincidence": 1},
}
"""The scheduler's options for each value of `fusion`."""

_COMMON_OPTIONS = {"max_coefficient": 4, "outer_coincidence": 0}
_MAX_STATEMENTS = 40
_MAX_CONFLICTS = 256
"""The most pairs of a writer and a user of one array. At 400 the scheduler takes twenty times as long."""


@dataclass(frozen=True)
class AffineRegion:
    """Adjacent nests that hold nothing but affine loops and blocks, named by their first and last outer loop."""

    first: str
    last: str

    def roots(self, planner: Planner) -> list[Site[Stmt]]:
        """Returns the outermost loop of each nest."""
        return planner.loop(self.first).through(planner.loop(self.last))

    def loops(self, planner: Planner) -> list[str]:
        """Returns all loops of the region, each before those inside it."""
        return [site.node.name for root in self.roots(planner) for site in root.below(Loop)]

    def blocks(self, planner: Planner) -> list[Site[Block]]:
        """Returns the blocks that the scheduler would order."""
        return [site for root in self.roots(planner) for site in blocks_in_scope(root)]

    def is_one_band(self, planner: Planner) -> bool:
        """Whether the loops as written are already all that the scheduler could make of them."""
        site = planner.loop(self.first)
        loops, body = perfect_nest(site.node)
        return self.first == self.last and len(body) == 1 and len(band_at(site).loops) == len(loops)


def affine_regions(planner: Planner, siblings: Sequence[Site[Stmt]]) -> Iterator[AffineRegion]:
    """Finds the largest regions among some statements, and inside those that belong to none."""
    for is_region, group in groupby(siblings, lambda site: isinstance(site.node, Loop) and _is_affine(planner, site)):
        if is_region:
            names = [site.node.name for site in group if isinstance(site.node, Loop)]
            yield AffineRegion(names[0], names[-1])
            continue
        for site in group:
            if _is_untouched(planner, site.node) if isinstance(site.node, Loop) else planner.is_open(site):
                for _, branch in groupby(site.children(), lambda child: child.branch):
                    yield from affine_regions(planner, list(branch))


def _is_untouched(planner: Planner, loop: Loop) -> bool:
    return loop.kind == "serial" and not planner.counts_tiles(loop.name)


def _is_affine(planner: Planner, site: Site[Stmt]) -> bool:
    node = site.node
    if not isinstance(node, Loop):
        return isinstance(node, Block) and planner.is_open(site)
    if not _is_untouched(planner, node) or has_data_bounds(node) or jumps_out(node):
        return False
    return all(_is_affine(planner, child) for child in site.children())


def plan_nest(planner: Planner, loop: str) -> None:
    """Plans one nest for parallelism, if it is affine and not a band already."""
    region = AffineRegion(loop, loop)
    if _is_affine(planner, planner.loop(loop)) and not region.is_one_band(planner):
        plan_region(planner, region, "parallel")


def plan_region(planner: Planner, region: AffineRegion, fusion: str) -> None:
    """Gives a region the order that isl finds with one of the `STRATEGIES`.

    If isl does not answer, it is asked again with simplified dependences, and then without fusion.
    """
    subject = f"loops from {region.first} on"
    if problem := _size_problem(region.blocks(planner)):
        planner.note(f"The {subject} fall back to their source order: {problem}.")
        return
    for strategy, simplify in dict.fromkeys([(fusion, False), (fusion, True), ("none", True)]):
        with planner.attempt() as outcome:
            _apply_plan(planner, region, strategy, simplify)
        if not outcome.refusal:
            fallback = f" That is a fallback: {problem}." if problem else ""
            planner.note_alternative(f"As written, the {subject} form no band, so they could not be tiled.")
            planner.note(f"isl scheduled the {subject}, with fusion={strategy!r}.{fallback}")
            return
        problem = outcome.refusal.rstrip(".")
    planner.note(f"The {subject} fall back to their source order: {problem}.")


def _size_problem(blocks: Sequence[Site[Block]]) -> str | None:
    """Says why the scheduler would take too long on some blocks, if it would."""
    if len(blocks) > _MAX_STATEMENTS:
        return f"they have more than {_MAX_STATEMENTS} statements"
    writers = Counter(name for site in blocks for name in written_by(site.node))
    if sum(writers[name] for site in blocks for name in touched_by(site.node)) > _MAX_CONFLICTS:
        return "too many of their statements update the same arrays"
    return None


def _apply_plan(planner: Planner, region: AffineRegion, strategy: str, simplify: bool) -> None:
    _hoist_large_temporaries(planner, region)
    roots = _separate_inits(planner, region)
    statements = as_statements(site for root in roots for site in blocks_in_scope(root))
    depth = len(planner.loop(region.last).context.axes)
    try:
        times = affine_times(statements, depth, _COMMON_OPTIONS | STRATEGIES[strategy], simplify, LIMITS)
    except NoAnswer as error:
        raise Declined(str(error)) from None
    first = next(root.node.name for root in roots if isinstance(root.node, Loop))
    # isl leaves out a loop of one iteration, which would then end up innermost, between the band and its blocks.
    shared = perfect_nest(roots[0].node)[0] if len(roots) == 1 else []
    units = [index(axis.name) for loop in shared for axis in loop.axes if axis.extent.constant == 1]
    times = {block: [*units, *time] or [ZERO] for block, time in times.items()}
    planner.schedule.apply_affine(first, times, region.last)


def _hoist_large_temporaries(planner: Planner, region: AffineRegion) -> None:
    """Moves large temporaries out of sequential loops, since a plan would give them a copy for each iteration."""
    largest = max(map(planner.bytes, planner.program.buffers.values()))
    depth = len(planner.loop(region.first).axes)
    for name in reversed(region.loops(planner)):
        site = planner.loop(name)
        copies = planner.extent(*site.axes[depth:], *site.node.axes)
        large = [each for each in site.node.temporaries if each.shape and copies * planner.bytes(each) > 2 * largest]
        if large and not band_at(site).coincident[0]:
            for buffer in large:
                planner.schedule.hoist(buffer.name)


def _separate_inits(planner: Planner, region: AffineRegion) -> list[Site[Stmt]]:
    """Makes each init a block that the scheduler can place. Returns the region's nests, with those that this adds."""
    start = planner.loop(region.first)
    following = len(start.siblings) - planner.loop(region.last).position - 1
    for site in region.blocks(planner):
        if site.node.init:
            planner.schedule.decompose_reduction(site.node.name)
    stop = planner.loop(region.last)
    roots = [stop.sibling(position) for position in range(start.position, len(stop.siblings) - following)]
    # An init that has left the first nest without loops of its own stays where it is.
    return roots if isinstance(roots[0].node, Loop) else roots[1:]
