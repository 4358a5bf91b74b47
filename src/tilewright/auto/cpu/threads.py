"""Sharing loops among the threads."""

from collections.abc import Sequence

from tilewright.auto import cost
from tilewright.auto.context import LoopRole, Planner
from tilewright.ir.nests import axes_of, perfect_nest
from tilewright.ir.sites import Site, top_sites
from tilewright.ir.stmt import Loop, Stmt, variables_of

_TASKS_PER_THREAD = 8


def share_loops(planner: Planner) -> None:
    """Makes the outermost loops that allow it parallel, if they have enough work."""
    if planner.target.threads > 1:
        for site in top_sites(planner.program):
            _visit(planner, site)


def _visit(planner: Planner, site: Site[Stmt]) -> None:
    node = site.node
    demanded = planner.options.tiles.is_demanded and isinstance(node, Loop) and planner.counts_tiles(node.name)
    if isinstance(node, Loop) and planner.has_role(LoopRole.SERIAL, node.name):
        return
    work = cost.work(planner, site.node)
    pays = demanded or work >= 4 * planner.target.core.fork_cycles
    if (
        isinstance(node, Loop)
        and node.kind != "parallel"
        and planner.target.core.fork_cycles / 4 < work < 100 * planner.target.core.fork_cycles
        and not planner.runs_once(node)
    ):
        pays = planner.agrees(node.name, "parallel", pays)
    if not pays or (isinstance(node, Loop) and node.kind == "parallel"):
        return
    has_threads = any(inner.node.kind == "parallel" for inner in site.below(Loop))
    if isinstance(node, Loop) and node.kind in ("serial", "vector"):
        extent = planner.extent(*node.axes)
        if extent >= (_TASKS_PER_THREAD * planner.target.threads if has_threads else 2):
            with planner.attempt() as outcome:
                _share(planner, perfect_nest(node)[0])
            if not outcome.refusal:
                planner.note(f"Loop {node.name} is parallel.")
                return
        if extent >= 2 * planner.target.threads and not has_threads and _share_reductions(planner, site):
            return
    if not isinstance(node, Loop) or node.kind == "serial":
        for child in site.children():
            _visit(planner, child)


def _share_reductions(planner: Planner, site: Site[Stmt]) -> bool:
    """Gives each task a partial result, if all that a nest does is to reduce into a few elements."""
    s, node = planner.schedule, site.node
    assert isinstance(node, Loop)
    writes = [a for a in site.accesses if a.write and not a.context.init and len(a.shared_axes) <= len(site.axes)]
    blocks = list(dict.fromkeys(write.context.block.name for write in writes if write.context.block))
    cells = sum(
        planner.extent(*(a for a in w.context.axes[len(site.axes) :] if a.name in variables_of(w.indices)))
        for w in writes
    )
    if not writes or not all(w.accumulates and node.name not in variables_of(w.indices) for w in writes):
        return False
    if (
        cost.work(planner, site.node)
        < 10 * planner.target.core.fork_cycles + 20 * _TASKS_PER_THREAD * planner.target.threads * cells
    ):
        return False
    size = -(-planner.extent(*node.axes) // (_TASKS_PER_THREAD * planner.target.threads))
    with planner.attempt() as outcome:
        s.split(node.name, -(-size // 64) * 64 if node.kind == "vector" else size)
        # Blocks that reduce into one array get loops of their own.
        partials = [s.rfactor(s.loops(block)[len(site.loops)], block) for block in blocks]
        for tasks in dict.fromkeys(s.loops(block)[len(site.loops)] for block in partials):
            s.parallel(tasks)
        planner.note(f"The reduction over {node.name} is parallel, with a partial result for each task.")
    return not outcome.refusal


def _share(planner: Planner, loops: Sequence[Loop]) -> None:
    s, name, wanted = planner.schedule, loops[0].name, _TASKS_PER_THREAD * planner.target.threads
    if loops[0].kind == "vector":
        s.parallel(s.split(name, 1 << (max(planner.extent(*loops[0].axes) // wanted, 1024).bit_length() - 1))[0])
        return
    s.parallel(name)
    for count, loop in enumerate(loops[1:], 1):
        # Only a plain box of tiles or rows gains from more tasks; a fused loop's bounds cannot be tightened.
        is_plain = (planner.counts_tiles(loop.name)) == (planner.counts_tiles(name)) and loop.kind == "serial"
        if not is_plain or planner.extent(*axes_of(loops[:count])) >= wanted:
            return
        with planner.attempt() as outcome:
            s.fuse(name, loop.name)
        if outcome.refusal:
            return
