"""Estimates how long code takes on a target. It is the cost model that the rules of all targets share.

Every time is in cycles of one core, and every rate, latency and capacity comes from the target's description. The first
half of this file works on numbers, and the second on statements.
"""

import math
from collections import Counter

from tilewright.auto.context import Planner
from tilewright.ir.expr import Constraint, Op
from tilewright.ir.node import Node, find, remembered
from tilewright.ir.stmt import Block, Loop, Stmt, Store, bodies
from tilewright.targets.base import MemoryLevel, Target

TASKS_PER_WORKER = 8
"""A parallel loop should have this many tasks for each core, so that uneven speeds cost little."""


def room(target: Target, level: int) -> int:
    """Returns how many bytes stay in a memory level, of which 0 is the nearest, while others stream through it."""
    return target.levels[level].capacity // 2


def level_holding(target: Target, size: float) -> MemoryLevel:
    """Returns the nearest memory level in which a working set of `size` bytes stays."""
    return next((level for n, level in enumerate(target.levels) if size <= room(target, n)), target.levels[-1])


def transfer_cycles(target: Target, size: float, working_set: float | None = None) -> float:
    """Estimates the time to stream `size` bytes to or from the level that holds a working set, by default just them."""
    return size / level_holding(target, size if working_set is None else working_set).bytes_per_cycle


def chains(target: Target) -> int:
    """Returns how many independent accumulators it takes to keep the arithmetic ports busy."""
    return math.ceil(target.core.latency * target.core.arithmetic_ports)


def parallel_cycles(target: Target, cycles: float, tasks: int | None = None) -> float:
    """Estimates the time of work that is shared among the cores, in equal tasks or else evenly."""
    share = 1 / target.workers if tasks is None else math.ceil(tasks / target.workers) / max(tasks, 1)
    return cycles * share + target.core.fork_cycles


def threads_pay(target: Target, cycles: float) -> bool:
    """Says whether sharing some work saves clearly more than it costs, even if only two cores take part."""
    return target.workers > 1 and cycles / 2 >= 2 * target.core.fork_cycles


_SIMPLE_OPERATIONS = frozenset(
    "add sub mul neg abs max min maximum minimum fmax fmin lt le gt ge eq ne not bitand bitor bitxor".split()  # noqa: SIM905
)
_RESTRUCTURING_CYCLES = 500_000
_PINNED_SHARE = 1 / 64
"""How often a block is taken to run if an equation fixes one of its loops."""


@remembered
def _operation_counts(node: Node) -> tuple[int, int, int]:
    """Counts the simple operations, the divisions and the calls of other functions."""
    names = Counter(op.name for op in find(Op, node))
    simple = sum(count for name, count in names.items() if name in _SIMPLE_OPERATIONS)
    divisions = names["div"] + names["sqrt"]
    return simple, divisions, names.total() - simple - divisions


def arithmetic_cycles(target: Target, node: Node) -> float:
    """Estimates the time of the operations in an expression or a statement, each done once on a number or a vector."""
    simple, divisions, functions = _operation_counts(node)
    core = target.core
    return simple / core.arithmetic_ports + divisions * core.division_cycles + functions * core.function_cycles


def work(planner: Planner, node: Stmt) -> float:
    """Estimates the time of one run of a statement on one core, as it is scheduled so far, without cache misses."""
    if (cycles := planner.estimates.get(node)) is None:
        cycles = planner.estimates[node] = _work(planner, node)
    return cycles


def is_worth_restructuring(planner: Planner, *nodes: Stmt) -> bool:
    """Says whether statements run long enough to repay the compile time of affine plans and tiles."""
    return sum(work(planner, node) for node in nodes) >= _RESTRUCTURING_CYCLES


def _work(planner: Planner, node: Stmt) -> float:
    if isinstance(node, Store):
        return 1 + arithmetic_cycles(planner.target, node)
    if isinstance(node, Block) and node.intrinsic:
        return node.intrinsic.cycles
    inside = sum(work(planner, child) for body in bodies(node) for child in body)
    if isinstance(node, Block):
        equations = (c for c in (*node.domain, *node.predicate) if isinstance(c, Constraint) and c.equality)
        return inside * _PINNED_SHARE if any(not each.index.compounds for each in equations) else inside
    if isinstance(node, Loop):
        return inside * planner.extent(*node.axes) / (4 if node.kind == "vector" else 1)
    return inside
