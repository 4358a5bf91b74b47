"""Gives vectors to loops whose iterations are independent, but too irregular to run in vectors themselves.

Such an iteration holds a `while`, a jump, a loop whose length is data, or a recurrence. It becomes one lane.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

from tilewright.analysis.bands import is_recurrence
from tilewright.analysis.contractions import contractions_under
from tilewright.auto import cost
from tilewright.auto.context import Planner
from tilewright.auto.cpu.code_cycles import code_cycles
from tilewright.auto.cpu.nest_cycles import vectors_pay
from tilewright.ir.nests import has_data_bounds
from tilewright.ir.node import contains, find, node_count, rewrite
from tilewright.ir.program import Program
from tilewright.ir.sites import Site, sites, top_sites
from tilewright.ir.stmt import (
    Block,
    If,
    Loop,
    Stmt,
    While,
    jumps_out,
    map_bodies,
    statements,
    temporaries_of,
    with_body,
    written_by,
)
from tilewright.lower.pipeline import lower
from tilewright.lower.vectorize.loops import FEWEST_LANES
from tilewright.lower.vectorize.nodes import SteppedLoop
from tilewright.lower.vectorize.obstacles import statement_obstacle
from tilewright.targets.base import LINE_BYTES

_MARGIN = 1.25
"""Lanes are taken only if the loop is estimated to take this many times as long without, since data decides much."""
_MAX_NODES = 2000
"""A larger loop would take the C compiler seconds."""
_LONG_STRIP = 64
"""A task gets up to so many vectors, over which it learns whether they pay, if each thread has as many tasks."""
_TASK_SWITCHES = 16
"""A task does the work of at least so many times what it costs to take one."""


@dataclass(frozen=True)
class _Lanes:
    """Describes how a loop would run in lanes."""

    loop: str
    width: int
    """How many of its iterations run at once."""
    gain: float


def vectorize_irregular_loops(planner: Planner) -> None:
    """Runs the iterations of an irregular loop in lanes, where that is estimated to beat the loops inside it."""
    if planner.options.fuses_freely:
        for lanes in [each for site in top_sites(planner.program) for each in _chosen(planner, site)]:
            _run_in_lanes(planner, lanes)
        for site in sites(planner.program, Block, _has_own_loops):
            # The statements around such a block cost less than the arrays that would pass their values on.
            beside = (node for node in site.siblings if isinstance(node, Block) and not find(Block, *node.body))
            planner.finish(*(node.name for node in beside if site.loops))


def _has_own_loops(block: Block) -> bool:
    """Tells whether a block holds loops that data ends, and no block that a rule could schedule."""
    is_irregular = contains(While, block) or any(map(has_data_bounds, find(Loop, block)))
    return is_irregular and not find(Block, *block.body)


def _chosen(planner: Planner, site: Site[Stmt]) -> list[_Lanes]:
    """Returns the loops at or under a statement that should run in lanes."""
    inner = [each for child in site.children(lambda node: contains(Loop, node)) for each in _chosen(planner, child)]
    if not isinstance(site.node, Loop) or not _is_candidate(planner, loop := planner.loop(site.node.name)):
        return inner
    name = loop.node.name
    trial = planner.copy()
    _privatize(trial, name)
    if not trial.succeeds(trial.schedule.vectorize, name):
        return inner
    innermost = (each for each in loop.below(Loop) if not find(Loop, *each.node.body))
    others = [*(each.loop for each in inner), *(each.node.name for each in innermost if vectors_pay(planner, each))]
    without, in_lanes = _lowered(planner, loop, others), _lowered(trial, trial.loop(name), [name])
    if not (steps := find(SteppedLoop, in_lanes)):
        return inner
    width = max(each.step for each in steps)
    gain = code_cycles(planner, without) / max(code_cycles(planner, in_lanes), 1)
    gain *= _busy_threads(planner, loop, width) / _busy_threads(planner, loop, 1)
    if planner.agrees(name, "lanes", gain >= _MARGIN, structural=True):
        return [_Lanes(name, width, gain)]
    planner.note_alternative(f"In lanes, loop {name} would run an estimated {gain:.2f} times as fast.")
    return inner


def _is_candidate(planner: Planner, site: Site[Loop]) -> bool:
    loop = site.node
    if loop.kind != "serial" or len(loop.axes) > 1 or jumps_out(loop):
        return False
    if planner.extent(*loop.axes) < FEWEST_LANES or node_count(loop) > _MAX_NODES or not planner.is_open(site):
        return False
    if statement_obstacle(loop, loop.names) or any(map(has_data_bounds, find(Loop, loop))):
        return True
    inner = site.below(Loop)[1:]
    slow = [each for each in inner if _branches(each) or is_recurrence(each.accesses, each.node.name, False)]
    return not all(_goes_down_columns(planner, each, loop) for each in slow)


def _branches(site: Site[Loop]) -> bool:
    """Tells whether a loop holds a branch, other than a mask on a contraction, which register tiles take."""
    return any(not contractions_under(branch) for branch in site.below(If))


def _goes_down_columns(planner: Planner, site: Site[Loop], lanes: Loop) -> bool:
    """Tells whether a loop crosses the rows of large arrays, which stream faster if the two loops change places."""
    large = (a.element for a in site.accesses if planner.bytes(a.buffer) > planner.target.caches[1])
    own = (element for element in large if planner.stride(element, lanes.name))
    steps = {planner.stride(element, site.node.name) * element.dtype.itemsize for element in own} - {0}
    return min(steps, default=0) >= LINE_BYTES


def _privatize(planner: Planner, name: str) -> None:
    """Gives each iteration its own copy of the temporaries that carry nothing from one to the next."""
    loop = planner.loop(name).node
    shared = {buffer.name for buffer in (*planner.program.arguments, *temporaries_of(loop))}
    for buffer in sorted(written_by(loop) - shared):
        planner.succeeds(planner.schedule.privatize, buffer, name)


def _lowered(planner: Planner, site: Site[Loop], vectors: Collection[str]) -> Program:
    """Lowers a loop with just the statements that lie around it, and with some loops in vectors."""
    node: Stmt = rewrite(
        site.node, lambda n: replace(n, kind="vector") if isinstance(n, Loop) and n.name in vectors else n
    )
    for inner in site.path[:0:-1]:
        assert inner.parent
        node = with_body(map_bodies(inner.parent.node, lambda _: ()), inner.branch, (node,))
    return lower(replace(planner.program, body=(node,)), planner.target)


def _busy_threads(planner: Planner, site: Site[Loop], width: int) -> float:
    """Returns how many threads have work, if each takes at least some iterations of a loop."""
    if not cost.threads_pay(planner.target, cost.work(planner, site.node)):
        return 1
    return min(planner.target.workers, planner.extent(*site.axes) * math.ceil(planner.extent(*site.node.axes) / width))


def _run_in_lanes(planner: Planner, lanes: _Lanes) -> None:
    """Vectorizes a loop, in strips if threads may want to share it."""
    name = lanes.loop
    _privatize(planner, name)
    loop = planner.loop(name).node
    work, extent = cost.work(planner, loop), planner.extent(*loop.axes)
    repaying = _TASK_SWITCHES * planner.target.core.task_cycles * lanes.gain * extent / max(work, 1)
    length = max(repaying, min(extent / (_LONG_STRIP * planner.target.workers), _LONG_STRIP * lanes.width))
    is_nest = any(isinstance(node, Loop | While) for node in statements(*loop.body)) and not has_data_bounds(loop)
    if (
        is_nest
        and cost.threads_pay(planner.target, work)
        and extent > (strip := math.ceil(length / lanes.width) * lanes.width)
    ):
        _, name = planner.schedule.split(name, strip)
    planner.schedule.vectorize(name)
    planner.finish(*(block.name for block in find(Block, planner.loop(name).node)))
    planner.note(f"The iterations of loop {name} run in lanes, an estimated {lanes.gain:.1f} times as fast.")
