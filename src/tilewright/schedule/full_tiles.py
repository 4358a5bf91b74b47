"""Defines the primitives that choose what the bounds of a tile's loops look like."""

from dataclasses import replace

from tilewright.ir.bounds import ranges_of
from tilewright.ir.conditions import project_out
from tilewright.ir.expr import FALSE, TRUE, conjunction, conjuncts, negation
from tilewright.ir.names import Names
from tilewright.ir.nests import guarded, renamed_copy
from tilewright.ir.node import find
from tilewright.ir.program import Program
from tilewright.ir.stmt import Axis, Loop
from tilewright.schedule.edits import bind_all_to_loops, blocks_in_scope, drop_implied_conditions, without_inits
from tilewright.schedule.handles import find_loop, movable_loop, refusal
from tilewright.schedule.steps import ScheduleState, primitive


def separate(program: Program, loop: str) -> tuple[Program, tuple[str, str]]:
    """Gives the full tiles a copy of a loop nest without any predicate. Returns the loops for full and partial tiles.

    Before:
        for i in range(10):
            Y[i] = X[i]

    After s.split("i", 4); s.separate("i_inner"):
        for i_outer in range(3):
            for i_inner in range(4):
                if 4 * i_outer < 7:
                    Y[4 * i_outer + i_inner] = X[4 * i_outer + i_inner]  # Y
            for i_inner_partial in range(4):
                if 4 * i_outer + i_inner_partial < 10 and 4 * i_outer >= 7:
                    Y[4 * i_outer + i_inner_partial] = X[4 * i_outer + i_inner_partial]  # Y_partial
    """
    action = f"separate the full tiles of loop {loop}"
    site = without_inits(movable_loop(program, loop, action))
    inner = ranges_of(find(Axis, site.node))
    known = len(site.context.conditions)
    edges = [c for block in blocks_in_scope(site) for c in block.inside.conditions[known:]]
    cutting = (condition for condition in edges if not condition.variables.isdisjoint(inner))
    full = conjunction(negation(project_out(negation(condition), inner, site.context.ranges)) for condition in cutting)
    if full in (TRUE, FALSE):
        raise refusal(action, site, f"{'Every' if full == TRUE else 'No'} tile is known to be full.")
    (copy,) = renamed_copy((site.node,), Names(site.program), "partial")
    assert isinstance(copy, Loop)
    parts = [
        replace(node, body=guarded(node.body, conjuncts(condition)), part=part)
        for node, condition, part in ((site.node, full, "full tiles"), (copy, negation(full), "partial tiles"))
    ]
    program = site.replaced(*(bind_all_to_loops(part, site.axes, deep=True) for part in parts))
    return drop_implied_conditions(program, site.node.name), (site.node.name, copy.name)


def keep_bounds(program: Program, loop: str) -> tuple[Program, None]:
    """Keeps the bounds of a loop and of the loops in it as they are.

    Predicates then become tests and masks in the generated code, rather than a `min` or `max` in a bound.

    Before:
        for i in range(10):
            Y[i] = X[i]

    After s.split("i", 4); s.keep_bounds("i_inner"):
        for i_outer in range(3):
            for i_inner in tw.guarded(4):
                if 4 * i_outer + i_inner < 10:
                    Y[4 * i_outer + i_inner] = X[4 * i_outer + i_inner]  # Y
    """
    site = find_loop(program, loop)
    return site.replaced(replace(site.node, kind="guarded", thread=None)), None


class FullTileSteps(ScheduleState):
    """The methods of `Schedule` that choose the bounds of a tile's loops."""

    separate = primitive(separate)
    keep_bounds = primitive(keep_bounds)
