"""Runs histograms and other updates at indices from data on threads, each with bins of its own, and in vectors."""

import math
from collections.abc import Sequence

from tilewright.analysis.dependences import carried_dependence
from tilewright.analysis.updates import outputs_of
from tilewright.auto import cost
from tilewright.auto.context import Declined, LoopRole, Planner
from tilewright.ir.dtypes import is_float
from tilewright.ir.expr import Cast
from tilewright.ir.index import ZERO, Index, has_data, product
from tilewright.ir.names import defined_names
from tilewright.ir.nests import has_data_bounds
from tilewright.ir.node import find
from tilewright.ir.reductions import update_of
from tilewright.ir.sites import Site, top_sites
from tilewright.ir.stmt import Block, Loop, Stmt, Store, jumps_out, read_by, written_by
from tilewright.lower.vectorize.obstacles import has_varying_data, statement_obstacle
from tilewright.schedule.histograms import steady_indices
from tilewright.targets.base import LINE_BYTES

_UPDATES_PER_BIN = 2
"""A task needs this many updates for each bin that it clears and passes on."""
_OPEN_TASK_FORKS = 16
"""Where sizes are symbolic, a task has the work of at least so many forks."""
_SHORT_BODY = 8
"""A loop of at most so many operations is unrolled, since counting its iterations takes much of its time."""
_UNROLLED = 4


def schedule_histograms(planner: Planner) -> None:
    """Looks for the outermost loops whose iterations meet only on updates, some of them at indices from data."""
    for site in top_sites(planner.program, _has_bins):
        _visit(planner, site)


def _has_bins(node: Stmt) -> bool:
    stores = (store for store in find(Store, node) if any(map(has_data, store.indices)))
    return any(store.buffer.name in read_by(node) for store in stores)


def _updates_bins(node: Stmt) -> bool:
    return any(update_of(store) and any(map(has_data, store.indices)) for store in find(Store, node))


def _visit(planner: Planner, site: Site[Stmt], wants_threads: bool = True) -> None:
    node = site.node
    if not isinstance(node, Loop):
        for child in site.children(_has_bins):
            _visit(planner, child, wants_threads)
        return
    if not planner.is_open(site) or node.kind != "serial" or has_data_bounds(node) or jumps_out(node):
        return
    if not _updates_bins(node):
        with planner.attempt() as outcome:
            planner.schedule.expose_reductions(node.name)
            if not _updates_bins(planner.loop(node.name).node):
                raise Declined("it has no grouped minimum or maximum")
        if outcome.refusal:
            return
    site = planner.loop(node.name)
    depth = len(site.context.axes)
    contended = [b for b in outputs_of(site.node) if carried_dependence(site.uses({b}), depth, node.names)]
    if contended and wants_threads and planner.target.threads > 1:
        with planner.attempt(f"Giving each task of loop {node.name} its own bins") as outcome:
            versions = _share(planner, node.name, contended)
        if not outcome.refusal:
            for name in versions:
                _visit(planner, planner.loop(name), False)
            return
    if len(site.below(Loop)) == 1:
        _shape(planner, node.name)
        return
    is_parallel = not contended and planner.length(node.name) >= planner.target.threads
    for child in site.children(_has_bins):
        _visit(planner, child, wants_threads and not is_parallel)


def _share(planner: Planner, name: str, buffers: Sequence[str]) -> list[str]:
    """Shares a loop among tasks with private copies of some buffers, which are then combined in order.

    With symbolic sizes that repeats in rounds, and a second version serves few updates. Returns the versions' loops.
    """
    s, target = planner.schedule, planner.target
    site = planner.loop(name)
    (axis,) = site.node.axes
    bins = sum((_bins(site, buffer) for buffer in buffers), ZERO)
    count = cost.partial_results(target, planner.number(bins) * 8) // 2
    each = max(cost.work(planner, site.node) / max(planner.extent(axis), 1), 1)
    inner = _updates_per_iteration(site)
    is_open = bool((axis.extent * inner + bins).variables)
    least = _UPDATES_PER_BIN * planner.number(bins) / max(planner.number(inner), 1)
    if is_open:
        share = math.ceil(max(2 * least, _OPEN_TASK_FORKS * target.core.fork_cycles / each))
    else:
        share = math.ceil(planner.extent(axis) / count)
    pays = is_open or (share >= max(least, 1) and cost.partial_results_pay(target, count * share * each, 0))
    if not planner.agrees(name, "private bins", pays, structural=True):
        raise Declined("there are too few updates for each bin")
    others = []
    if is_open:
        others.append(s.specialize(name, margins=[axis.extent - 2 * share, inner * share - bins * _UPDATES_PER_BIN]))
        rounds, tasks, own = s.split(name, count, share)
        planner.assign(LoopRole.TILES, rounds)
    else:
        tasks, own = s.split(name, share)
    depth = len(planner.loop(tasks).loops)
    for buffer in buffers:
        clear, flush = s.cache_updates(planner.loop(own).loops[depth].name, buffer, "global")
        (cache,) = written_by(planner.block(clear).node)
        s.fission(s.loops(flush)[depth], around=flush)
        s.storage_align(cache, 0, 2 * LINE_BYTES // planner.program.buffers[cache].dtype.itemsize)
        planner.assign(LoopRole.TILES, s.loops(flush)[depth])
    tasks = planner.loop(own).loops[depth].name
    s.parallel(tasks)
    planner.assign(LoopRole.TILES, tasks)
    planner.note(f"Loop {name} is parallel, with a copy of {' and '.join(buffers)} for each of {count} tasks.")
    return [own, *others]


def _bins(site: Site[Loop], buffer: str) -> Index:
    """Counts the elements of a buffer that a loop may update."""
    writes = [access for access in site.uses({buffer}) if access.write]
    steady = steady_indices(writes, {*site.context.names, *site.context.sizes})
    return product(extent for axis, extent in enumerate(writes[0].buffer.shape) if axis not in steady)


def _updates_per_iteration(site: Site[Loop]) -> Index:
    """Counts the iterations of the deepest box of loops inside a loop."""
    deepest = max(site.below(Block), key=lambda block: len(block.path))
    inner = (each.node for each in deepest.path[len(site.path) :] if isinstance(each.node, Loop))
    extents = (loop.axes[0].extent for loop in inner if not has_data_bounds(loop))
    return product(extent for extent in extents if extent.variables <= site.program.hints.keys())


def _shape(planner: Planner, name: str) -> None:
    """Computes the indices of an innermost loop in vectors if they come from floats, or else unrolls a short body."""
    s = planner.schedule
    site = planner.loop(name)
    private = {buffer.name for buffer in site.node.temporaries}
    bins = (access for access in site.accesses if access.write and access.buffer.name not in private)
    if not any(has_varying_data(value, name, private) for access in bins for value in access.indices):
        return
    converts = any(is_float(cast.value.dtype) and not is_float(cast.type) for cast in find(Cast, site.node))
    if converts and not statement_obstacle(site.node, [name]) and planner.succeeds(s.vectorize, name):
        planner.note(f"Loop {name} computes its indices in vectors, and updates the elements in order.")
    elif cost.instruction_count(planner.target, site.node) <= _SHORT_BODY and planner.length(name) > 4 * _UNROLLED:
        name, steps = s.split(name, _UNROLLED)
        planner.succeeds(s.separate, steps)
        s.unroll(steps)
    planner.finish(*defined_names(planner.loop(name).node)[1])
