"""Estimates whole loop nests on a CPU, from the figures that `cost.py` gives for iterations, transfers and forks."""

import math
from dataclasses import dataclass

import numpy as np

from tilewright.analysis.bands import is_recurrence
from tilewright.analysis.dependences import carried_dependence
from tilewright.auto import cost
from tilewright.auto.context import UNKNOWN_EXTENT, Planner
from tilewright.ir.evaluator import value_at
from tilewright.ir.expr import conjunction, is_affine
from tilewright.ir.index import has_data
from tilewright.ir.nests import has_data_bounds
from tilewright.ir.node import contains
from tilewright.ir.sites import Site
from tilewright.ir.stmt import Block, Loop, Stmt, While, jumps_out
from tilewright.ir.substitute import bound_conditions
from tilewright.lower.vectorize.obstacles import statement_obstacle

_SAMPLES = np.random.default_rng(0).random((32, 1024))
"""Fixed points in a unit cube, at which a block's domain is tried."""
_IN_TILE = 0
"""Stands for the level of a tile's data. Its rule has sized it for the cache, which its loops' boxes may not show."""
_STALL_BRANCHES = 2.5
"""A vector load waits for a scalar store into it, and its reduction for that, as long as so many mispredictions."""
_UNROLLED = 16
"""A C compiler writes out a scalar loop of at most this constant extent."""


def scheduled_cycles(planner: Planner, site: Site[Stmt]) -> float:
    """Estimates a statement with the vectors and threads that the schedule has given it."""
    return _NestEstimate(planner, as_written=False).total(site)


def written_cycles(planner: Planner, site: Site[Stmt]) -> float:
    """Estimates a statement if its loops stay as they are, but get vectors and threads where those pay."""
    return _NestEstimate(planner, as_written=True).total(site)


def vectors_pay(planner: Planner, site: Site[Loop]) -> bool:
    """Says whether an innermost loop, with all that it holds, would be faster in vectors."""
    if has_data_bounds(site.node) or statement_obstacle(site.node, site.node.names):
        return False
    scalar, vector = (_innermost_cycles(planner, site, lanes, False, False) for lanes in (None, site.node))
    return vector < scalar and not is_recurrence(site.accesses, site.node.name, planner.program.strict)


@dataclass(frozen=True)
class _NestEstimate:
    """Walks a nest. Each estimate is the mean over all the points of the boxes around a statement, idle ones too."""

    planner: Planner
    as_written: bool

    def total(self, site: Site[Stmt]) -> float:
        target = self.planner.target
        size = sum(map(self.planner.bytes, self.planner.program.arguments))
        return self.cycles(site, _level(self.planner, size), target.threads > 1, None)

    def cycles(self, site: Site[Stmt], level: int, may_fork: bool, lanes: Loop | None) -> float:
        """Estimates a statement whose data comes from some `level` of memory, inside the vector loop `lanes` if any."""
        planner, node = self.planner, site.node
        if not contains(Loop, node):
            return _share(planner, site) * cost.work(planner, node)
        if not isinstance(node, Loop):
            inside = sum(self.cycles(child, level, may_fork, lanes) for child in site.children())
            return inside * (UNKNOWN_EXTENT if isinstance(node, While) else 1)
        forks = may_fork and (self._is_parallel(site) if self.as_written else node.kind == "parallel")
        cycles = self._with_transfers(planner.loop(node.name), level, may_fork and not forks, lanes)
        if not forks:
            return cycles
        running = min(1, 2 * _share(planner, site))
        shared = running * cost.parallel_cycles(planner.target, cycles / running)
        return min(shared, cycles) if self.as_written or node.grain > 1 else shared

    def _with_transfers(self, site: Site[Loop], level: int, may_fork: bool, lanes: Loop | None) -> float:
        """Estimates a loop, which fetches its footprint once if that of one iteration stays in a nearer level."""
        planner, loop = self.planner, site.node
        if level == _IN_TILE:
            return self._iterations(site, level, may_fork, lanes)
        # Where a subscript is data, the footprint would be the whole array in any loop.
        footprint = planner.footprint(site, lambda access: not any(map(has_data, access.indices)))
        size = footprint.bytes({})
        level = max(level, _level(planner, size))
        near = _IN_TILE if planner.counts_tiles(loop.name) else _level(planner, footprint.bytes({loop.name: 1}))
        cycles = self._iterations(site, near, may_fork, lanes)
        if max(near, 1) >= level:
            return cycles
        source = planner.target.levels[level]
        return cost.overlapped(cycles, size / source.bytes_per_cycle, source)

    def _iterations(self, site: Site[Loop], level: int, may_fork: bool, lanes: Loop | None) -> float:
        planner, loop = self.planner, site.node
        is_innermost = not any(contains(Loop, node) for node in loop.body)
        if loop.kind == "vector" or (self.as_written and is_innermost and vectors_pay(planner, site)):
            lanes = loop
        if is_innermost:
            waits = not lanes and is_recurrence(site.accesses, loop.name, planner.program.strict)
            return _innermost_cycles(planner, site, lanes, waits, level == _IN_TILE)
        inside = sum(self.cycles(child, level, may_fork, lanes) for child in site.children())
        return planner.extent(*loop.axes) * inside

    def _is_parallel(self, site: Site[Stmt]) -> bool:
        planner, loop = self.planner, site.node
        if not isinstance(loop, Loop) or jumps_out(loop) or planner.extent(*loop.axes) < 2:
            return False
        if not cost.threads_pay(planner.target, cost.work(planner, loop)):
            return False
        return not carried_dependence(site.accesses, len(site.context.axes), loop.names)


def _level(planner: Planner, size: int) -> int:
    """Returns the number of the nearest level that holds some bytes, from the second cache on."""
    return 1 + sum(size > capacity for capacity in planner.target.caches[1:])


def _innermost_cycles(planner: Planner, site: Site[Loop], lanes: Loop | None, waits: bool, is_in_tile: bool) -> float:
    """Estimates an innermost loop. It is scalar, unless `lanes` is a vector loop around it or the loop itself."""
    loop, core = site.node, planner.target.core
    along = lanes or loop
    depth = len(site.context.axes)
    elements = {a.element: a.write for a in site.accesses if len(a.private_axes) <= depth}
    length = _run_length(planner, site, along)
    each = cost.iteration_cycles(planner, loop, elements, along.name, length, False)
    if lanes:
        steps = math.ceil(length / each.lanes)
        # Lanes are combined at the end, and what a partial vector stores reaches a load only through the cache.
        reduces = any(is_written and along.name not in e.variables for e, is_written in elements.items())
        ending = core.latency * math.log2(each.lanes) * reduces + core.branch_cycles * (length <= _UNROLLED // 2)
        if reduces and lanes is loop and _reads_last_result(site):
            ending += _STALL_BRANCHES * core.branch_cycles
        cycles = each.vector * steps * each.lanes / length + each.overhead + ending / length
    else:
        is_unrolled = 0 < (loop.axes[0].extent.constant or 0) <= _UNROLLED
        cycles = each.scalar
        if waits or length <= 2 * _UNROLLED:  # Other work then hides the latency of a total.
            cycles = cost.arithmetic_cycles(planner.target, loop) + len(elements) / core.load_ports
        if waits and not is_unrolled:  # The chain may pass through each store to an array.
            cycles = max(
                cycles,
                core.latency * (1 + sum(is_written for element, is_written in elements.items() if element.indices)),
            )
        cycles += 0 if is_unrolled else each.overhead
    repeats = UNKNOWN_EXTENT if contains(While, loop) else 1
    return (cycles + (0 if is_in_tile else each.misses)) * repeats * planner.extent(*loop.axes) * _share(planner, site)


def _reads_last_result(site: Site[Loop]) -> bool:
    """Says whether a loop runs along a row that the loop around it extends, as in a triangular solve."""
    moving = {(a.buffer, a.indices[:-1]) for a in site.accesses if site.node.name in a.element.variables}
    return any((a.buffer, a.indices[:-1]) in moving for a in (site.parent or site).accesses if a.write)


def _run_length(planner: Planner, site: Site[Loop], loop: Loop) -> int:
    """Estimates how many iterations of a loop run in a row, for the blocks in the innermost loop at `site`."""
    extent = planner.extent(*loop.axes)
    blocks = [node for node in site.node.body if isinstance(node, Block)]
    moving = (each for block in blocks for each in block.iterators if loop.name in each.binding.variables)
    extent = min(extent, max((planner.number(each.extent) for each in moving), default=extent))
    conditions = (c for block in blocks for c in bound_conditions(block) if loop.name in c.variables)
    share = _share(planner, site)
    is_cut = any(len(c.variables - planner.program.hints.keys()) > 1 for c in conditions)
    return max(int(extent * min(share**0.5, 0.5)) if is_cut and 0.1 < share < 0.6 else extent, 1)


def _share(planner: Planner, site: Site[Stmt]) -> float:
    """Estimates at what part of the points of the boxes around them the busiest block of a statement runs."""
    block = site.node
    if not isinstance(block, Block) or not block.iterators:
        return max((_share(planner, child) for child in site.children()), default=1)
    if not block.predicate and not block.domain:
        return 1
    points: dict[str, object] = dict(planner.program.hints)
    volume = 1.0
    for each, samples in zip(block.iterators, _SAMPLES, strict=False):
        extent = max(planner.number(each.extent), 1)
        points[each.name] = planner.number(each.start) + (samples * extent).astype(np.int64)
        volume *= extent
    known = conjunction(c for c in block.domain if is_affine(c) and c.variables <= points.keys())
    inside = max(float(np.mean(value_at(known, points))), 0.5 / _SAMPLES.shape[1])
    return min(volume * inside / max(planner.extent(*site.axes), 1), 1)
