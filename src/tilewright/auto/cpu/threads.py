"""Decides which loops run on a CPU's threads."""

import math
from collections.abc import Sequence

from tilewright.analysis.updates import totals_of
from tilewright.auto import cost
from tilewright.auto.context import Declined, LoopRole, Planner
from tilewright.auto.cpu.nest_cycles import scheduled_cycles
from tilewright.ir.calls import HostCall
from tilewright.ir.nests import axes_of, perfect_nest
from tilewright.ir.node import contains, find
from tilewright.ir.sites import Site, top_sites
from tilewright.ir.stmt import Axis, Block, Loop, Stmt, While, variables_of
from tilewright.targets.base import LINE_BYTES, PAGE_BYTES

_DOUBTFUL_FORKS = 0.25, 64
"""The tuner decides about a loop whose work lies between that of so many forks."""
_SERIAL_FORKS = 2
"""An open loop stays on one thread while its work is less than that of so many forks."""
_UNEVEN_TASKS = 4
"""Iterations whose work may differ get this many times the usual number of tasks."""
_TINY_MATRIX = 36
"""The elements of a matrix that takes no longer to factorize than a contended lock takes."""
_MIN_VECTOR_TASK = PAGE_BYTES // 4
"""A task of a vector loop has at least so many iterations, which is a page of 32-bit numbers."""


def parallelize_loops(planner: Planner) -> None:
    """Makes the outermost loops that allow it parallel, if they have enough work."""
    if planner.target.threads > 1:
        for site in top_sites(planner.program):
            _visit(planner, site)


def _visit(planner: Planner, site: Site[Stmt]) -> None:
    node, target = site.node, planner.target
    if isinstance(node, Loop) and (node.kind == "parallel" or planner.has_role(LoopRole.SERIAL, node.name)):
        return
    if not _threads_pay(planner, site):
        return
    if isinstance(node, Loop) and node.kind in ("serial", "vector"):
        has_threads = any(inner.node.kind == "parallel" for inner in site.below(Loop))
        extent = planner.extent(*node.axes)
        has_tasks = extent >= (cost.wanted_tasks(target) if has_threads else 2)
        if has_tasks and planner.succeeds(_share, planner, perfect_nest(node)[0]):
            planner.note(f"Loop {node.name} is parallel.")
            return
        if extent >= 2 * target.threads and not has_threads and _share_reductions(planner, planner.loop(node.name)):
            return
        if has_tasks and not has_threads and planner.succeeds(_share_totals, planner, node.name):
            return
    if not isinstance(node, Loop) or node.kind == "serial":
        for child in site.children():
            _visit(planner, child)


def _threads_pay(planner: Planner, site: Site[Stmt]) -> bool:
    node = site.node
    work = cost.work(planner, node)
    pays = cost.threads_pay(planner.target, work)
    if not isinstance(node, Loop):
        return pays
    if pays and site.loops and _is_plain_vector_code(node):  # A repeated pass may well find its data in the cache.
        pays = cost.threads_pay(planner.target, scheduled_cycles(planner, site))
    pays = pays and not _waits_for_lapack(planner, node)
    pays = pays or (planner.options.tiles.is_demanded and planner.counts_tiles(node.name))
    least, most = _DOUBTFUL_FORKS
    if least < work / planner.target.core.fork_cycles < most and not planner.runs_once(node):
        return planner.agrees(node.name, "parallel", pays)
    return pays


def _is_plain_vector_code(loop: Loop) -> bool:
    innermost = [each for each in find(Loop, loop) if not find(Loop, *each.body)]
    is_plain = not contains(While, loop) and not any(block.intrinsic for block in find(Block, loop))
    return is_plain and all(each.kind == "vector" for each in innermost)


def _waits_for_lapack(planner: Planner, loop: Loop) -> bool:
    """Tells whether a loop does little but factorize tiny matrices, for each of which OpenBLAS takes a global lock."""
    calls = (call for call in find(HostCall, loop) if call.function.startswith("linalg."))
    tiny = [call for call in calls if math.prod(map(planner.number, call.operands[0].shape)) <= _TINY_MATRIX]
    iteration = sum(cost.work(planner, node) for node in perfect_nest(loop)[1])
    return 2 * sum(cost.work(planner, call) for call in tiny) > iteration


def _share_reductions(planner: Planner, site: Site[Loop]) -> bool:
    """Gives each task a partial result, if the iterations of a loop meet only to reduce into a few elements."""
    s = planner.schedule
    node = site.node
    depth = len(site.axes)
    writes = [a for a in site.accesses if a.write and not a.context.init and len(a.private_axes) <= depth]
    writes = [write for write in writes if node.name not in variables_of(write.indices)]
    if not writes or not all(write.accumulates for write in writes):
        return False
    result_bytes = 0
    for write in writes:
        axes = (axis for axis in write.context.axes[depth:] if axis.name in variables_of(write.indices))
        result_bytes += planner.extent(*axes) * write.buffer.dtype.itemsize
    if not cost.partial_results_pay(planner.target, cost.work(planner, node), result_bytes):
        return False
    size = math.ceil(planner.extent(*node.axes) / cost.partial_results(planner.target, result_bytes))
    blocks = list(dict.fromkeys(write.context.block.name for write in writes if write.context.block))
    with planner.attempt() as outcome:
        s.split(node.name, math.ceil(size / LINE_BYTES) * LINE_BYTES if node.kind == "vector" else size)
        # Blocks that reduce into one array get loops of their own.
        partials = [s.rfactor(s.loops(block)[len(site.loops)], block) for block in blocks]
        for tasks in dict.fromkeys(s.loops(block)[len(site.loops)] for block in partials):
            s.parallel(tasks)
        planner.note(f"The reduction over {node.name} is parallel, with a partial result for each task.")
    return not outcome.refusal


def _share_totals(planner: Planner, name: str) -> None:
    """Gives each task its own part of the scalars that a loop accumulates, in whatever statements it does so."""
    loop = planner.loop(name).node
    totals = totals_of(loop, planner.program.strict)
    if not totals or any(total.is_running for total in totals):
        raise Declined("it has no totals, or reads them")
    size = planner.extent(*loop.axes) // (_UNEVEN_TASKS * cost.wanted_tasks(planner.target))
    if loop.kind == "vector":
        size = max(size // _MIN_VECTOR_TASK, 1) * _MIN_VECTOR_TASK
    if size > 1:
        name, _ = planner.schedule.split(name, size)
    planner.schedule.factor_scan(name)
    _parallel(planner, name)
    planner.note(f"Loop {loop.name} is parallel, with a part of its totals for each task.")


def _parallel(planner: Planner, name: str) -> None:
    """Makes a loop parallel. An open one gets a grain that keeps it on one thread while it cannot repay a fork."""
    loop = planner.loop(name).node
    is_regular = not any(axis.variables for axis in find(Axis, *loop.body)) and not contains(While, loop)
    each = max(sum(cost.work(planner, node) for node in loop.body), 1)
    grain = int(_SERIAL_FORKS * planner.target.core.fork_cycles / each)
    if is_regular and len(loop.axes) == 1 and loop.axes[0].extent.terms and grain > 1:
        planner.schedule.parallel(name, grain)
    else:
        planner.schedule.parallel(name)


def _share(planner: Planner, loops: Sequence[Loop]) -> None:
    """Makes the first loop of a perfect nest parallel, fused with as many others as it takes to get enough tasks."""
    s = planner.schedule
    name = loops[0].name
    wanted = cost.wanted_tasks(planner.target)
    if loops[0].kind == "vector":
        size = max(planner.extent(*loops[0].axes) // wanted, _MIN_VECTOR_TASK)
        tasks = s.split(name, 1 << (size.bit_length() - 1))[0]
        _parallel(planner, tasks)
        return
    _parallel(planner, name)
    for count, loop in enumerate(loops[1:], 1):
        # The loops inside a tile stay apart, since the bounds of a fused loop cannot be tightened.
        is_inside_tile = planner.counts_tiles(name, loops[count - 1].name) and not planner.counts_tiles(loop.name)
        if is_inside_tile or loop.kind != "serial" or planner.extent(*axes_of(loops[:count])) >= wanted:
            return
        if not planner.succeeds(s.fuse, name, loop.name):
            return
