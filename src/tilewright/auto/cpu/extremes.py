"""Turns a long search for an extreme and its position, as in `if x < best: best, at = x, i`, into reductions."""

from tilewright.auto.context import Declined, Planner
from tilewright.auto.cpu.nest_cycles import vectors_pay
from tilewright.ir.index import has_data
from tilewright.ir.nests import perfect_nest
from tilewright.ir.node import contains, find
from tilewright.ir.sites import Site, sites
from tilewright.ir.stmt import If, Loop, jumps_out

_MIN_VECTORS = 16
"""A search through fewer vectors than this does not repay a second pass."""


def narrow_long_searches(planner: Planner) -> None:
    """Finds the extreme in one pass and its position in another, if both run in vectors."""
    for site in sites(planner.program, Loop, _has_branch):
        if planner.is_open(site) and not any(has_data(value) for access in site.accesses for value in access.indices):
            any(planner.succeeds(_narrow, planner, loop.name) for loop in (*site.private_loops, site.node))


def _has_branch(loop: Loop) -> bool:
    is_innermost = loop.kind == "serial" and not find(Loop, *loop.body)
    return is_innermost and contains(If, loop) and not jumps_out(loop)


def _narrow(planner: Planner, name: str) -> None:
    if planner.extent(*_innermost(planner, name).node.axes) < _MIN_VECTORS * planner.target.lanes("float64"):
        raise Declined("it is short")
    passes = planner.schedule.narrow_search(name)
    if not all(vectors_pay(planner, _innermost(planner, each)) for each in passes):
        raise Declined("its passes would be scalar")
    planner.note(f"Reductions find the iteration of loop {name} that decides its result.")


def _innermost(planner: Planner, name: str) -> Site[Loop]:
    return planner.loop(perfect_nest(planner.loop(name).node)[0][-1].name)
