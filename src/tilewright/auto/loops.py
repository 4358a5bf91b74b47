"""Threads and vectors for the nests that no other rule has taken."""

from collections.abc import Sequence

from tilewright.auto.planner import Planner
from tilewright.auto.tiling import FORK_CYCLES
from tilewright.ir.expr import Load, Op, can_fail
from tilewright.ir.nests import axes_of, perfect_nest
from tilewright.ir.node import find
from tilewright.ir.sites import Site, sites, top_sites
from tilewright.ir.stmt import Block, Loop, Stmt, Store

_CHEAP = ("add", "sub", "mul", "neg", "max", "min", "abs", "lt", "le", "gt", "ge", "eq", "ne")


def schedule_loops(planner: Planner) -> None:
    for name in [
        site.node.name for site in sites(planner.program, Loop) if _is_open(planner, site) and not site.below(Loop)[1:]
    ]:
        _vectorize(planner, name)
    for site in top_sites(planner.program):
        _parallelize(planner, site)


def _is_open(planner: Planner, site: Site[Stmt]) -> bool:
    return not any(inner.node.name in planner.finished for inner in site.below(Block))


def _vectorize(planner: Planner, innermost: str) -> None:
    """Vectorizes the loop of the innermost perfect nest along which the most accesses are consecutive."""
    s, site = planner.schedule, planner.loop(innermost)
    if can_fail(site.node):
        return
    candidates = [site.node]
    for outer in site.scope[-2::-1]:
        if not isinstance(outer.node, Loop) or len(outer.node.body) > 1:
            break
        candidates.append(outer.node)
    elements = [Load(access.buffer, access.indices) for access in site.accesses if not access.context.init]

    def cost(loop: Loop) -> float:
        lanes = min(planner.extent(*loop.axes), 8) or 1
        return sum(1 / lanes if planner.stride(element, loop.name) <= 1 else 1 for element in elements)

    for loop in sorted(candidates, key=cost):
        if cost(loop) >= len(elements) or cost(loop) > cost(site.node) + 1:
            return
        with planner.attempt() as outcome:
            inner = [other.name for other in candidates[: candidates.index(loop)]][::-1]
            if inner:
                s.reorder(*inner, loop.name)
            s.vectorize(loop.name)
        if not outcome.refusal:
            planner.notes.append(f"Loop {loop.name} is vectorized.")
            return


def cycles(planner: Planner, node: Stmt) -> float:
    """A rough estimate of a statement's time."""
    if isinstance(node, Store):
        return 1 + sum(0.5 if op.name in _CHEAP else 8 for op in find(Op, node))
    inside = sum(cycles(planner, child) for child in node.children() if isinstance(child, Stmt))
    if isinstance(node, Loop):
        return inside * planner.extent(*node.axes) / (4 if node.kind == "vector" else 1)
    return inside


def _parallelize(planner: Planner, site: Site[Stmt]) -> None:
    """Shares out the outermost loops that allow it, if they have enough work."""
    node, threads = site.node, planner.target.threads
    if threads == 1 or cycles(planner, node) < 4 * FORK_CYCLES:
        return
    if isinstance(node, Loop) and _is_open(planner, site) and planner.extent(*node.axes) > 1:
        with planner.attempt() as outcome:
            _share(planner, perfect_nest(node)[0])
        if not outcome.refusal:
            planner.notes.append(f"Loop {node.name} is parallel.")
            return
    if not isinstance(node, Loop) or node.kind == "serial":
        for child in site.children():
            _parallelize(planner, child)


def _share(planner: Planner, loops: Sequence[Loop]) -> None:
    s, name, wanted = planner.schedule, loops[0].name, 8 * planner.target.threads
    if loops[0].kind == "vector":
        name, _ = s.split(name, 1 << (max(planner.extent(*loops[0].axes) // wanted, 1024).bit_length() - 1))
    s.parallel(name)
    for count, loop in enumerate(loops[1:], 1):
        if loop.kind != "serial" or loops[0].kind == "vector" or planner.extent(*axes_of(loops[:count])) >= wanted:
            return
        with planner.attempt() as outcome:
            s.fuse(name, loop.name)
        if outcome.refusal:
            return
