"""Estimates how long code takes on a target. It is the cost model that the rules of all targets share.

Every time is in cycles of one core, and every rate, latency and capacity comes from the target's description. The first
half of this file works on numbers, and the second on statements.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.auto.context import UNKNOWN_EXTENT, Planner
from tilewright.ir.callees import Route, route_of
from tilewright.ir.calls import HostCall
from tilewright.ir.expr import Constraint, Load, Op, conjuncts
from tilewright.ir.index import Index
from tilewright.ir.memoization import remembered
from tilewright.ir.nests import has_data_bounds
from tilewright.ir.node import Node, contains, find
from tilewright.ir.sites import named
from tilewright.ir.stmt import Block, If, Loop, Stmt, Store, While, bodies, read_by
from tilewright.lower.vectorize.obstacles import has_varying_data
from tilewright.targets.base import LINE_BYTES, PAGE_BYTES, MemoryLevel, Target
from tilewright.targets.gpu import Gpu

_TASKS_PER_WORKER = 8
_PARTIAL_RESULTS_MARGIN = 7
"""The work must be this many times that of combining, which runs on one core and changes the rounding."""
_STRAGGLING = 0.1
"""The part of a task for which the other cores wait at the end, since their speeds differ.

Beyond half of `_TASKS_PER_WORKER`, smaller tasks no longer shorten that wait.
"""
_LOOKAHEAD_CYCLES = 150
"""About how far a core runs ahead of a load that it waits for."""
_MAX_EXPOSED = 1 / 4
"""Prefetching hides all but this part of a stream's time, however far its source is."""


def room(target: Target, level: int) -> int:
    """Returns how many bytes stay in a memory level, of which 0 is the nearest, while others stream through it."""
    return target.levels[level].capacity // 2


def level_holding(target: Target, size: float) -> MemoryLevel:
    """Returns the nearest memory level in which a working set of `size` bytes stays."""
    return next((level for n, level in enumerate(target.levels) if size <= room(target, n)), target.levels[-1])


def source_level(target: Target, size: float) -> MemoryLevel:
    """Returns where a kernel finds operands of this total size. Other cores wrote them, so that is a shared level."""
    return level_holding(target, max(size, room(target, -2)))


def level_holding_runs(target: Target, count: int, run: int, stride: int) -> MemoryLevel:
    """Returns the nearest level in which `count` runs of `run` bytes stay, if they lie `stride` bytes apart.

    A stride that is a multiple of a large power of two puts all runs into a few of a cache's sets.
    """
    for number, level in enumerate(target.levels):
        if count * max(run, math.gcd(stride, level.capacity // level.ways)) <= room(target, number):
            return level
    return target.levels[-1]


def runs_conflict(level: MemoryLevel, count: int, stride: int) -> bool:
    """Says whether `count` runs that are read side by side, `stride` bytes apart, evict each other from a cache."""
    return stride > 0 and count * math.gcd(stride, level.capacity // level.ways) > level.capacity


def in_lines(size: float, run: float) -> float:
    """Returns the bytes that move for `size` bytes in unaligned runs, each of which touches one more cache line."""
    return size * (1 + LINE_BYTES / run)


def transfer_cycles(target: Target, size: float, working_set: float | None = None) -> float:
    """Estimates the time to stream `size` bytes to or from the level that holds a working set, by default just them."""
    return size / level_holding(target, size if working_set is None else working_set).bytes_per_cycle


def copy_cycles(target: Target, size: float) -> float:
    """Estimates the time that one core takes to copy some of a kernel's operands."""
    return size / source_level(target, size).bytes_per_cycle + transfer_cycles(target, size)


def handover_cycles(target: Target, size: float) -> float:
    """Estimates the time to fetch bytes that another core has just written, which is about that from main memory."""
    return size / target.levels[-1].bytes_per_cycle


def overlapped(computing: float, fetching: float, source: MemoryLevel) -> float:
    """Estimates the time of computing while data streams in.

    That is about the longer of the two. They overlap less the further the source is, and as it nears its bandwidth.
    """
    exposed = min(source.latency / _LOOKAHEAD_CYCLES, _MAX_EXPOSED)
    return math.pow(computing**4 + fetching**4, 1 / 4) + exposed * min(computing, fetching)


def staging_cycles(target: Target) -> float:
    """Estimates the time to store a value and load it again, which also takes a second loop."""
    return 2 * (1 / target.core.store_ports + 1 / target.core.load_ports)


def is_noticeable(part: float, whole: float) -> bool:
    """Says whether saving a part of some time would be worth more code, and the time to compile that."""
    return part >= whole / 20


def element_cycles(target: Target, is_write: bool) -> float:
    """Estimates the time to move one element between memory and a lane of a vector, as a gather or a scatter does."""
    return 1.5 / target.core.load_ports + (1 / target.core.store_ports if is_write else 0)


def jam_factor(target: Target) -> int:
    """Returns how many steps of a reduction it takes to outweigh loading and storing their result once."""
    core = target.core
    return 1 << math.ceil(math.log2((1 / core.load_ports + 1 / core.store_ports) * core.arithmetic_ports))


def wanted_tasks(target: Target) -> int:
    """Returns how many tasks a parallel loop should have, so that the uneven speeds of the cores cost little."""
    return _TASKS_PER_WORKER * target.workers


def parallel_cycles(target: Target, cycles: float, tasks: int | None = None) -> float:
    """Estimates the time of work that is shared among the cores, in equal tasks or else evenly."""
    if tasks is None:
        return cycles / target.workers + target.core.fork_cycles
    rounds = math.ceil(tasks / target.workers)
    straggling = _STRAGGLING * max(1, 2 * rounds / _TASKS_PER_WORKER)
    return cycles / max(tasks, 1) * (rounds + straggling) + target.core.fork_cycles


def shared_cycles(target: Target, cycles: float) -> float:
    """Estimates the time of work that all cores share if that is faster."""
    return min(cycles, parallel_cycles(target, cycles))


def streaming_cycles(target: Target, size: float) -> float:
    """Estimates the time that all cores together take to move some bytes to or from main memory."""
    return size / target.levels[-1].bytes_per_cycle / target.workers


def parts_cycles(target: Target, parts: int, moving: float, repeated: float, all_repeated: float) -> float:
    """Estimates what a kernel loses to forks and far memory, if it runs once for each of some parts of a batch.

    The `moving` bytes are divided among the parts, and stay near as far as the caches hold a part. The
    `repeated` ones are prefetched for each part, from the level that holds those of all kernels.
    """
    rooms = room(target, 1) * target.workers, room(target, -2)
    spilling = sum(streaming_cycles(target, max(moving - parts * size, 0)) for size in rooms) / len(rooms)
    fetching = _MAX_EXPOSED * transfer_cycles(target, repeated, all_repeated) / target.workers
    return parts * (target.core.fork_cycles + fetching) + spilling


def conversion_cycles(target: Target, count: int, itemsize: int) -> float:
    """Estimates the time to copy an array into another order of its axes, which moves its elements one by one.

    Each core reads and writes other parts than it does in the kernels before and after, so the data changes hands.
    A GPU needs a launch, and passes the elements through shared memory.
    """
    if isinstance(target, Gpu):
        return target.core.fork_cycles + 1.5 * streaming_cycles(target, 2 * count * itemsize)
    moving = count * element_cycles(target, is_write=True) + handover_cycles(target, count * itemsize)
    return target.core.task_cycles + shared_cycles(target, moving)


def threads_pay(target: Target, cycles: float) -> bool:
    """Says whether sharing some work saves clearly more than it costs, even if only two cores take part."""
    return target.workers > 1 and cycles / 2 >= 1.5 * target.core.fork_cycles


def partial_results(target: Target, size: float) -> int:
    """Returns how many tasks should share a reduction into `size` bytes, each with a partial result of its own."""
    return wanted_tasks(target) if size <= PAGE_BYTES // 4 else 2 * target.workers


def partial_results_pay(target: Target, cycles: float, size: float) -> bool:
    """Says whether the cores should share a reduction into `size` bytes."""
    combining = handover_cycles(target, partial_results(target, size) * size) + target.core.fork_cycles
    return target.workers > 1 and cycles >= _PARTIAL_RESULTS_MARGIN * combining


_SIMPLE_OPERATIONS = frozenset(
    """add sub mul neg abs max min maximum minimum fmax fmin lt le gt ge eq ne
    not bitand bitor bitxor invert lshift rshift wrap reinterpret isnan isinf isfinite floor ceil""".split()  # noqa: SIM905
)
_RESTRUCTURING_CYCLES = 500_000
_CALL_CYCLES = {
    Route.PYTHON: (5000, 1.2),
    Route.SORT: (100, 1.1),
    Route.ARGSORT: (150, 1.25),
    Route.UFUNC: (600, 1.3),
    Route.DRAW: (10, 1),
}
"""The cycles that a call takes to start, and the power of its largest operand's size with which its time grows."""
_PINNED_SHARE = 1 / 64
"""How often a block is taken to run if an equation fixes one of its loops."""
_BRANCH_SHARE = 1 / 4
"""How often a branch is taken to lead to a `while` loop in it."""
_PART_OF_LIMIT = 32
"""A `while` loop is taken to stop this many times sooner than its limit says."""
_VECTOR_GAIN = 4
"""How much faster a vector loop typically runs, since memory bounds it before its lanes do."""
_MISSES_IN_FLIGHT = 4


@remembered
def _operation_counts(node: Node) -> tuple[int, int, int]:
    """Counts the simple operations, the divisions and the calls of other functions."""
    names = Counter(op.name for op in find(Op, node))
    simple = sum(count for name, count in names.items() if name in _SIMPLE_OPERATIONS)
    divisions = names["div"] + names["sqrt"]
    return simple, divisions, names.total() - simple - divisions


def instruction_count(target: Target, node: Node) -> float:
    """Estimates how many simple operations take as long as those in an expression or a statement."""
    return arithmetic_cycles(target, node) * target.core.arithmetic_ports


def arithmetic_cycles(target: Target, node: Node) -> float:
    """Estimates the time of the operations in an expression or a statement, each done once on a number or a vector."""
    simple, divisions, functions = _operation_counts(node)
    core = target.core
    return simple / core.arithmetic_ports + divisions * core.division_cycles + functions * core.function_cycles


@dataclass(frozen=True)
class IterationCycles:
    """Holds the estimates for one iteration of an innermost loop."""

    scalar: float
    lanes: int
    vector: float
    """Its share of a step, if the loop runs in vectors."""
    misses: float
    """What either form loses because the loop runs across more rows than the first-level cache keeps a line of."""
    overhead: float
    """Its share of entering and leaving the loop."""


def iteration_cycles(
    planner: Planner, block: Stmt, elements: Mapping[Load, bool], loop: str, extent: int, is_recurrence: bool
) -> IterationCycles:
    """Estimates a statement with some loop innermost. `elements` says which of those in memory are written."""
    target, core = planner.target, planner.target.core
    lanes = min(target.vector_bytes // max((element.dtype.itemsize for element in elements), default=4), extent)
    # Lines at arbitrary addresses start to evict each other long before the cache is full.
    keeps_lines = extent * LINE_BYTES <= room(target, 0) / 4
    arithmetic = arithmetic_cycles(target, block) + 1 / core.arithmetic_ports
    scalar = arithmetic + (2 * core.latency if is_recurrence else 0)
    vector = arithmetic / lanes
    misses = 0.0
    for element, is_written in elements.items():
        step = planner.stride(element, loop)
        if any(has_varying_data(value, loop, ()) for value in element.indices):
            scalar += 1 / core.load_ports
            vector += 3 * element_cycles(target, is_written)  # its offset has to leave a vector first
        elif step == 2 and element.buffer.shape[-1].constant == 2:  # pairs move in whole vectors, with a permute
            scalar += 1 / core.load_ports
            vector += 2 / core.load_ports / lanes
        elif step:
            scalar += 1 / core.load_ports
            vector += element_cycles(target, is_written) if step > 1 else 1 / core.load_ports / lanes
        elif is_written and not is_recurrence:
            scalar += core.latency  # one accumulator
        stride = step * element.dtype.itemsize
        if stride >= LINE_BYTES and (not keeps_lines or runs_conflict(target.levels[0], extent, stride)):
            misses += target.levels[1].latency / _MISSES_IN_FLIGHT
    return IterationCycles(scalar, lanes, vector, misses, core.branch_cycles / 2 / extent)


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
    if isinstance(node, HostCall):
        elements = max((math.prod(map(planner.number, operand.shape)) for operand in node.operands), default=1)
        start, exponent = _CALL_CYCLES[route_of(node.callee)]
        return float(start + 4 * max(elements, 0) ** exponent)
    if isinstance(node, Block) and node.intrinsic:
        return node.intrinsic.cycles
    inside = sum(work(planner, child) for body in bodies(node) for child in body)
    if isinstance(node, Block):
        equations = (c for c in (*node.domain, *node.predicate) if isinstance(c, Constraint) and c.equality)
        return inside * _PINNED_SHARE if any(not each.index.compounds for each in equations) else inside
    if isinstance(node, Loop):
        return inside * length(planner, node) / (_VECTOR_GAIN if node.kind == "vector" else 1)
    if isinstance(node, If) and contains(While, node):
        return inside * _BRANCH_SHARE
    return inside * length(planner, node) if isinstance(node, While) else inside


def length(planner: Planner, loop: Loop | While) -> int:
    """Estimates the iterations of a loop. Where data decides them, a large limit or array hints that they are many."""
    if isinstance(loop, While):
        tests = (part for part in conjuncts(loop.condition) if isinstance(part, Op) and part.name in ("lt", "le"))
        limits = [planner.number(test.operands[1]) for test in tests if isinstance(test.operands[1], Index)]
        return max(min(limits, default=0) // _PART_OF_LIMIT, UNKNOWN_EXTENT)
    if not has_data_bounds(loop) or not (site := named(planner.program, Loop, loop.name)):
        return planner.extent(*loop.axes)
    # The runs of such a loop usually share an array among them, as the rows of a sparse matrix do.
    sides = (side for load in find(Load, loop) for side in zip(load.indices, load.buffer.shape, strict=True))
    lengths = (
        planner.number(size) for at, size in sides if loop.name in at.variables and read_by(at) <= read_by(*loop.axes)
    )
    return max(min(lengths, default=0) // max(planner.extent(*site.axes), 1), UNKNOWN_EXTENT)
