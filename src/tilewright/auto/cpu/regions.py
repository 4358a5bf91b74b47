"""Decides which affine regions are worth a plan from isl's scheduler on a CPU."""

from collections.abc import Sequence

from tilewright.analysis.bands import band_at, is_recurrence
from tilewright.analysis.dependences import carried_dependence
from tilewright.auto import cost
from tilewright.auto.affine.borders import is_clamped_or_wraps
from tilewright.auto.affine.plans import STRATEGIES, AffineRegion, affine_regions, plan_region
from tilewright.auto.affine.tile_sizes import strided_accesses
from tilewright.auto.context import Planner
from tilewright.auto.fusion.merging import are_aligned
from tilewright.ir.expr import distinct_loads
from tilewright.ir.nests import perfect_nest
from tilewright.ir.reductions import reduction_of
from tilewright.ir.sites import Site, top_sites
from tilewright.ir.stmt import Block, Loop, Stmt, read_by, variables_of

_MAX_ELEMENTWISE = 8
"""More nests than this over the same elements have so many dependences that the scheduler takes seconds."""
_MAX_SHARED = 1.1
"""Rows share little if their footprints add up to at most so many times that of all together."""
_MIN_VECTOR_LOOP = 16


def plan_regions(planner: Planner) -> None:
    """Has isl schedule each region where that pays, or where the user's options ask for it."""
    options = planner.options
    strategy = options.fusion if options.fusion in STRATEGIES else "parallel"
    is_demanded = options.fusion != "auto" or options.tiles.is_demanded
    for region in list(affine_regions(planner, top_sites(planner.program))):
        is_large = cost.is_worth_restructuring(planner, *(root.node for root in region.roots(planner)))
        if not (is_demanded or is_large or planner.explores or planner.decisions) or region.is_one_band(planner):
            continue
        if is_demanded:
            plan_region(planner, region, strategy)
            continue
        reason = _reason_to_keep(planner, region) if is_large else None
        if reason:
            planner.note_alternative(f"isl is not asked to plan the loops from {region.first} on, since {reason}.")
        default = strategy if is_large and not reason else "source"
        chosen = planner.pick(region.first, "affine plan", default, ("source", *STRATEGIES), structural=True)
        if chosen != "source":
            plan_region(planner, region, chosen)


def _reason_to_keep(planner: Planner, region: AffineRegion) -> str | None:
    """Says why a plan would gain nothing, if it would not."""
    roots = region.roots(planner)
    if len(roots) == 1 and _is_row_wise(planner, planner.loop(region.first)):
        return "they already work on a row at a time"
    if _reduces_streams(planner, region, roots):
        return "they reduce arrays whose elements they use only once"
    if len(roots) == 1 and _sweeps_in_cache(planner, planner.loop(region.first)):
        return "their sweeps are parallel and stay in the cache"
    if len(roots) > _MAX_ELEMENTWISE and are_aligned(planner, roots):
        return "they are elementwise, and can be merged as they are"
    subscripts = (value for root in roots for access in root.accesses for value in access.indices)
    if any(is_clamped_or_wraps(planner, value) for value in subscripts):
        return "an index is clamped or wraps around, which the scheduler cannot skew across"
    if _vectorizes_as_written(planner, region, roots):
        return "their work vectorizes as it is, and what it reuses stays in the cache"
    return None


def _reduces_streams(planner: Planner, region: AffineRegion, roots: Sequence[Site[Stmt]]) -> bool:
    """Whether nearly all the work is in reductions that use each element of an operand once, as `A @ x` does."""
    depth = len(roots[0].axes)
    streaming = (site for site in region.blocks(planner) if _reduces_a_stream(site.node))
    work = sum(cost.work(planner, site.node) * planner.extent(*site.axes[depth:]) for site in streaming)
    return work > 0.9 * sum(cost.work(planner, root.node) for root in roots)


def _reduces_a_stream(block: Block) -> bool:
    if not block.store or block.domain or not (reduction := reduction_of(block.store)):
        return False
    loads = distinct_loads(reduction.term)
    moving = variables_of([block.store.target, *loads]).intersection(block.bindings)
    is_reduced = not moving <= block.store.target.variables and block.store.buffer.name not in read_by(*loads)
    return is_reduced and any(moving <= {value.name for value in load.indices} for load in loads)


def _stays_in_cache(planner: Planner, site: Site[Loop]) -> bool:
    """Whether all that a loop touches fits the second-level caches of the threads that share it."""
    return planner.footprint(site).bytes({}) <= planner.target.caches[1] * planner.target.threads


def _vectorizes_as_written(planner: Planner, region: AffineRegion, roots: Sequence[Site[Stmt]]) -> bool:
    """Whether nearly all the work is in vector loops with scalar variables, of which a plan would make arrays."""
    depth = len(roots[0].axes)
    loops = map(planner.loop, region.loops(planner))
    ready = sum(
        cost.work(planner, site.node) * planner.extent(*site.axes[depth:])
        for site in loops
        if site.node.temporaries and _is_good_vector_loop(planner, site)
    )
    return ready > 0.9 * sum(cost.work(planner, root.node) for root in roots)


def _is_good_vector_loop(planner: Planner, site: Site[Loop]) -> bool:
    """Whether a loop is innermost, dense and free of recurrences, in a parallel nest whose reuse stays in the cache."""
    name, strict = site.node.name, planner.program.strict
    if len(site.below(Loop)) > 1 or planner.extent(*site.node.axes) < _MIN_VECTOR_LOOP:
        return False
    if strided_accesses(planner, site, name):
        return False
    outer = [planner.loop(loop.name) for loop in site.loops] or [site]
    sequential = [
        each
        for each in outer
        if carried_dependence(
            each.accesses, len(each.context.axes), each.node.names, lambda pair: pair.commutes(strict)
        )
    ]
    if len(sequential) == len(outer) or is_recurrence(site.accesses, name, strict):
        return False
    return not site.loops or all(_stays_in_cache(planner, each) for each in (*sequential, site))


def _sweeps_in_cache(planner: Planner, site: Site[Loop]) -> bool:
    """Whether a loop repeats parallel nests over arrays that stay in the cache, so that skewing would gain nothing."""

    def is_parallel_sweep(nest: Loop) -> bool:
        match perfect_nest(nest):
            case loops, [Block(domain=())]:
                return sum(band_at(planner.loop(nest.name)).coincident) == len(loops)
        return False

    nests = [node for node in site.node.body if isinstance(node, Loop)]
    if len(site.node.body) < 2 or not nests:
        return False
    return _stays_in_cache(planner, site) and all(map(is_parallel_sweep, nests))


def _is_row_wise(planner: Planner, site: Site[Loop]) -> bool:
    """Whether a nest makes several passes over each of its independent rows, while the row stays in the cache.

    The passes must be dense, unless the rows share so little data that no other order of them could gain.
    """
    loops, body = perfect_nest(site.node)
    passes = [planner.loop(node.name) for node in body if isinstance(node, Loop)]
    if len(passes) < 2:
        return False
    rows = [loop.name for loop in loops]
    footprint = planner.footprint(site)
    row_bytes = footprint.bytes(dict.fromkeys(rows, 1))
    is_dense = not any(len(each.below(Loop)) > 1 or strided_accesses(planner, each, each.node.name) for each in passes)
    shares_little = row_bytes * planner.length(*rows) <= _MAX_SHARED * footprint.bytes({})
    fits = row_bytes <= planner.target.caches[1]
    return (is_dense or shares_little) and fits and not carried_dependence(site.accesses, len(site.context.axes), rows)
