"""Affine plans: isl's scheduler interchanges, skews, shifts and fuses the loops of a region into bands."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from tilewright.analysis.bands import band_at, is_recurrence
from tilewright.analysis.dataflow import as_statements
from tilewright.analysis.dependences import Pair, carried
from tilewright.auto import cost
from tilewright.auto.affine.tile_sizes import strided_accesses
from tilewright.auto.context import Declined, Planner
from tilewright.auto.fusion.updates import are_aligned
from tilewright.ir.index import ZERO, Index
from tilewright.ir.nests import has_data_bounds, perfect_nest
from tilewright.ir.sites import Site, top_sites
from tilewright.ir.stmt import Block, Loop, Stmt, escapes
from tilewright.polyhedra.remote import Limits, NoAnswer
from tilewright.polyhedra.scop import affine_times
from tilewright.schedule.reshape import blocks_in_scope

LIMITS = Limits(operations=10_000_000, cpu_seconds=30)
"""For each attempt of the scheduler. No kernel of PolyBench takes a quarter of these operations."""
WORTHWHILE_CYCLES = 500_000
_MAX_STATEMENTS = 40
_MAX_ELEMENTWISE = 8
"""More nests over the same elements have so many dependences that the scheduler takes seconds."""
_MAX_RING = 8
"""A smaller modulus picks one of a few arrays, as in `grids[t % 2]`."""

_COMMON = {"max_coefficient": 4, "outer_coincidence": 0}
_STRATEGIES = {
    "none": {"serialize_sccs": 1},
    "maximal": {"whole_component": 1, "maximize_band_depth": 0, "maximize_coincidence": 0},
    "parallel": {"whole_component": 0, "maximize_band_depth": 1, "maximize_coincidence": 1},
}


def plan_regions(planner: Planner) -> None:
    for first, last in list(_regions(planner, top_sites(planner.program))):
        work = sum(cost.work(planner, root.node) for root in _roots(planner, first, last))
        chosen = planner.options.fusion != "auto" or planner.options.tiles.is_demanded
        is_open = chosen or work >= WORTHWHILE_CYCLES or planner.explores or planner.decisions
        if not is_open or _is_one_band(planner, first, last):
            continue
        reason = None if chosen or work < WORTHWHILE_CYCLES else _reason_to_keep(planner, first, last)
        if reason:
            planner.note_alternative(f"isl is not asked to plan the loops from {first} on, since {reason}.")
        pays = chosen or (work >= WORTHWHILE_CYCLES and not reason)
        fusion = (planner.options.fusion if planner.options.fusion in _STRATEGIES else "parallel") if pays else "source"
        if not chosen:
            fusion = planner.pick(first, "affine plan", fusion, ("source", *_STRATEGIES), structural=True)
        if fusion != "source":
            _plan(planner, first, last, fusion)


def plan_nest(planner: Planner, loop: str) -> None:
    """Plans one nest for parallelism, if it is affine and not a band already."""
    if _is_nest(planner, planner.loop(loop)) and not _is_one_band(planner, loop, loop):
        _plan(planner, loop, loop, "parallel")


def _is_nest(planner: Planner, site: Site[Stmt]) -> bool:
    if not isinstance(site.node, Loop):
        return isinstance(site.node, Block) and planner.is_open(site)
    own = not planner.counts_tiles(site.node.name) and site.node.kind == "serial" and not has_data_bounds(site.node)
    return own and not escapes(site.node) and all(_is_nest(planner, child) for child in site.children())


def _regions(planner: Planner, siblings: Sequence[Site[Stmt]]) -> Iterator[tuple[str, str]]:
    """The first and last loop of each run of nests that hold nothing but loops and blocks."""
    for is_nest, group in groupby(siblings, lambda site: isinstance(site.node, Loop) and _is_nest(planner, site)):
        run = list(group)
        if is_nest:
            names = [site.node.name for site in run if isinstance(site.node, Loop)]
            yield names[0], names[-1]
        for site in () if is_nest else run:
            if not isinstance(site.node, Loop) or (
                site.node.kind == "serial" and not planner.counts_tiles(site.node.name)
            ):
                for _, children in groupby(site.children(), lambda child: child.branch):
                    yield from (
                        _regions(planner, list(children))
                        if planner.is_open(site) or isinstance(site.node, Loop)
                        else ()
                    )


def _roots(planner: Planner, first: str, last: str) -> list[Site[Stmt]]:
    start, stop = planner.loop(first), planner.loop(last)
    return [start.sibling(position) for position in range(start.position, stop.position + 1)]


def _reason_to_keep(planner: Planner, first: str, last: str) -> str | None:
    """Why a plan would gain nothing."""
    roots = _roots(planner, first, last)
    if first == last and _is_row_wise(planner, first):
        return "they already work on a row at a time"
    if first == last and _sweeps_in_cache(planner, first):
        return "their sweeps are parallel and stay in the cache"
    if len(roots) > _MAX_ELEMENTWISE and are_aligned(planner, roots):
        return "they are elementwise, and can be merged as they are"
    if any(_wraps(planner, value) for root in roots for access in root.accesses for value in access.indices):
        return "an index is clamped or wraps around, which the scheduler cannot skew across"
    if _is_ready(planner, roots):
        return "their work vectorizes as it is, and what it reuses stays in the cache"
    return None


def _wraps(planner: Planner, value: Index) -> bool:
    return any(
        atom.form in ("min", "max") or (atom.form == "%" and planner.number(atom.indices[1]) > _MAX_RING)
        for atom in value.compounds
    )


def _is_ready(planner: Planner, roots: Sequence[Site[Stmt]]) -> bool:
    """Whether nearly all the work is in innermost loops with scalar variables, which a plan would make arrays of."""
    loops = [planner.loop(site.node.name) for root in roots for site in root.below(Loop)]
    total, ready = sum(cost.work(planner, root.node) for root in roots), 0.0
    room = planner.target.caches[1] * planner.target.threads

    def commutes(pair: Pair) -> bool:
        return pair.commutes(planner.program.strict)

    for site in (site for site in loops if len(site.below(Loop)) == 1):
        name, nest = site.node.name, [planner.loop(loop.name) for loop in site.loops] or [site]
        if not site.node.temporaries or strided_accesses(planner, site, name) or planner.extent(*site.node.axes) < 16:
            continue
        ordered = [s for s in nest if carried(s.accesses, len(s.context.axes), s.node.names, commutes)]
        if len(ordered) == len(nest) or is_recurrence(site.accesses, name, planner.program.strict):
            continue
        if not site.loops or all(planner.footprint(each).bytes({}) <= room for each in (*ordered, site)):
            ready += cost.work(planner, site.node) * planner.extent(*site.axes[len(roots[0].axes) :])
    return ready > 0.9 * total


def _sweeps_in_cache(planner: Planner, name: str) -> bool:
    """Whether a loop repeats parallel nests over arrays that stay in the cache, so that skewing would gain nothing."""
    site, target = planner.loop(name), planner.target
    if len(site.node.body) < 2 or planner.footprint(site).bytes({}) > target.caches[1] * target.threads:
        return False
    nests = [(perfect_nest(node), planner.loop(node.name)) for node in site.node.body if isinstance(node, Loop)]
    return bool(nests) and all(
        len(body) == 1 and not body[0].domain and sum(band_at(inner).coincident) == len(loops)  # type: ignore[attr-defined]
        for (loops, body), inner in nests
    )


def _is_row_wise(planner: Planner, name: str) -> bool:
    """Whether a nest makes several passes over each of its independent rows, while that stays in the cache."""
    loops, body = perfect_nest(planner.loop(name).node)
    passes = [planner.loop(node.name) for node in body if isinstance(node, Loop)]
    if len(passes) < 2 or any(
        len(site.below(Loop)) > 1 or strided_accesses(planner, site, site.node.name) for site in passes
    ):
        return False
    site, names = planner.loop(name), [loop.name for loop in loops]
    fits = planner.footprint(site).bytes(dict.fromkeys(names, 1)) <= planner.target.caches[1]
    return fits and not carried(site.accesses, len(site.context.axes), names)


def _is_one_band(planner: Planner, first: str, last: str) -> bool:
    """Whether the loops as written are already all that the scheduler could make them."""
    site = planner.loop(first)
    loops, body = perfect_nest(site.node)
    return first == last and len(body) == 1 and len(band_at(site).loops) == len(loops)


def _plan(planner: Planner, first: str, last: str, fusion: str) -> None:
    attempts = dict.fromkeys([(fusion, False), (fusion, True), ("none", True)])
    problem = f"it has more than {_MAX_STATEMENTS} statements"
    for strategy, simplify in (
        attempts if sum(len(blocks_in_scope(r)) for r in _roots(planner, first, last)) <= _MAX_STATEMENTS else ()
    ):
        with planner.attempt() as outcome:
            _apply(planner, first, last, strategy, simplify)
        if not outcome.refusal:
            fallback = f" That is a fallback: {problem}." if (strategy, simplify) != (fusion, False) else ""
            planner.note_alternative(f"As written, the loops from {first} on are no band, so they could not be tiled.")
            planner.note(f"isl scheduled the loops from {first} on, with fusion={strategy!r}.{fallback}")
            return
        problem = outcome.refusal.rstrip(".")
    planner.note(f"The loops from {first} on fall back to their source order: {problem}.")


def _reuse_arrays(planner: Planner, first: str, last: str) -> None:
    """A plan gives a temporary a copy for each iteration. In a time loop, a large one is better off with just one."""
    largest = max(map(planner.bytes, planner.program.buffers.values()))
    for name in [site.node.name for root in _roots(planner, first, last) for site in root.below(Loop)][::-1]:
        site = planner.loop(name)
        count = planner.extent(*site.axes[len(planner.loop(first).axes) :], *site.node.axes)
        large = [b.name for b in site.node.temporaries if b.shape and count * planner.bytes(b) > 2 * largest]
        for buffer in large if large and not band_at(site).coincident[0] else ():
            planner.schedule.hoist(buffer)


def _apply(planner: Planner, first: str, last: str, strategy: str, simplify: bool) -> None:
    _reuse_arrays(planner, first, last)
    s, start = planner.schedule, planner.loop(first)
    after = len(start.siblings) - planner.loop(last).position - 1
    for site in [site for root in _roots(planner, first, last) for site in blocks_in_scope(root) if site.node.init]:
        s.decompose_reduction(site.node.name)
    # An init that has moved out of a whole nest has loops of its own, or none.
    stop = planner.loop(last)
    roots = [stop.sibling(position) for position in range(start.position, len(stop.siblings) - after)]
    roots = roots if isinstance(roots[0].node, Loop) else roots[1:]
    statements = as_statements(site for root in roots for site in blocks_in_scope(root))
    try:
        times = affine_times(statements, len(stop.context.axes), _COMMON | _STRATEGIES[strategy], simplify, LIMITS)
    except NoAnswer as error:
        raise Declined(str(error)) from None
    times = {name: time or [ZERO] for name, time in times.items()}
    s.apply_affine(next(root.node.name for root in roots if isinstance(root.node, Loop)), times, last)
