"""Estimates lowered code, scalar or vector, by its instructions, its chains of dependences and its branches.

Blocks do not show the masks, gathers and transpositions that decide whether irregular code gains from vectors.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tilewright.auto import cost
from tilewright.auto.context import UNKNOWN_EXTENT, Planner
from tilewright.ir.buffer import LOCAL
from tilewright.ir.dtypes import is_float
from tilewright.ir.evaluator import value_at
from tilewright.ir.expr import Cast, Constraint, Exact, Load, Op, Select, Within, constant_value, is_affine
from tilewright.ir.index import ONE, Expr, Index, evaluate, index
from tilewright.ir.nests import has_data_bounds
from tilewright.ir.node import Node, contains, find, walk
from tilewright.ir.program import Program
from tilewright.ir.stmt import Body, Fail, If, Loop, Stmt, Store, While, bodies, jumps_out, read_by, statements
from tilewright.ir.substitute import substitute
from tilewright.lower.branch_free import BranchFree
from tilewright.lower.flatten import IntrinsicCall
from tilewright.lower.vectorize.lockstep import ENDLESS
from tilewright.lower.vectorize.nodes import (
    AnyLane,
    Assign,
    Blend,
    Broadcast,
    Gather,
    HorizontalReduction,
    Lane,
    Let,
    LikelyIf,
    Scatter,
    SteppedLoop,
    VectorLoad,
    VectorStore,
    VectorVariable,
    shape_of,
)
from tilewright.lower.vectorize.widening import is_math_function
from tilewright.targets.base import Target

_DIVERGENCE = 2
"""How many times as long as the mean the slowest of a vector's lanes stays in a loop that data ends."""
_MISPREDICTED = 1 / 8
"""How often a branch on data is predicted wrongly."""
_WINDOW_CYCLES = 48
"""A core overlaps the chains of dependences within so many cycles' worth of instructions."""
_GATHER_LATENCY = 12
"""How many times as long as a load a gather takes to deliver."""
_SLOW_MASK_CYCLES = 8
"""What a masked store takes without mask registers."""


def code_cycles(planner: Planner, lowered: Program, on_threads: bool = False) -> float:
    """Estimates the time of some of a planner's loops once lowered, with their data in the caches.

    They run on one core, unless `on_threads` says that the cores share the parallel loops.
    """
    bounds: dict[str, int] = {}
    for loop in filter(has_data_bounds, find(Loop, planner.program)):
        names = read_by(*loop.axes)
        point = defaultdict(int, planner.program.hints)
        for name in names:  # A variable that lengthens the loop holds its length, and any other zero.
            least, more = (_value(loop.axes[0].extent, point, dict.fromkeys(names, 0) | {name: n}) for n in (0, 1))
            bounds[name] = cost.length(planner, loop) if more > least else 0
    return _Estimate(planner.target, lowered.hints, bounds, on_threads).body(lowered.body)


def _value(value: Index, point: Mapping[str, int], variables: Mapping[str, int]) -> int:
    return evaluate(value, point, lambda data: max((variables[name] for name in read_by(data)), default=0))


@dataclass(frozen=True)
class _Estimate:
    """Estimates statements at one point of their loops, which is the middle of each."""

    target: Target
    point: Mapping[str, int]
    bounds: Mapping[str, int]
    """What the variables that bound loops are taken to hold."""
    on_threads: bool

    def body(self, body: Body) -> float:
        return sum(map(self.statement, body))

    def statement(self, node: Stmt) -> float:
        match node:
            case Loop(kind="parallel"):
                return self.tasks(node)
            case Loop([axis]):
                return self.loop(node, axis.name, axis.start, axis.stop, 1)
            case SteppedLoop(axis, start, stop, step):
                return self.loop(node, axis.name, start, stop, step)
            case While(condition):
                return self.repeated(node, "", UNKNOWN_EXTENT, self.value(condition)) + self.target.core.branch_cycles
            case Let(name, value, body):
                return self.at(name, self.number(value) or 0).body(body)
            case If(condition, then, otherwise):
                return self.value(condition) + self.branch(node, condition, then, otherwise)
            case IntrinsicCall(intrinsic):
                return intrinsic.cycles
            case Store():
                return self.access(node, node.target, is_write=True) + self.value(*node.children())
            case Assign(_, value):
                return self.value(value)
        return sum(map(self.body, bodies(node)))

    # Control flow

    def at(self, name: str, value: int) -> "_Estimate":
        return replace(self, point={**self.point, name: value})

    def number(self, value: Index) -> int | None:
        if value == ENDLESS or not (value.variables <= self.point.keys() and read_by(value) <= self.bounds.keys()):
            return None
        return _value(value, self.point, self.bounds)

    def loop(self, node: Loop | SteppedLoop, name: str, start: Index, stop: Index, step: int) -> float:
        first, last = self.number(start), self.number(stop)
        has_lanes_leaving = jumps_out(node) and contains(AnyLane, node)
        if first is None or last is None:
            count: float = UNKNOWN_EXTENT * (_DIVERGENCE if has_lanes_leaving else 1) / step
            return self.repeated(node, name, count, 0) + self.target.core.branch_cycles
        count = max(-((first - last) // step), 0)
        inside = self.at(name, first + int(count) // 2 * step)
        if jumps_out(node) and not has_lanes_leaving:
            count /= _DIVERGENCE
        ending = self.target.core.branch_cycles if jumps_out(node) or read_by(start, stop) else 0
        return inside.repeated(node, name, count, 0) + ending if count else 0

    def tasks(self, node: Loop) -> float:
        inside, count = self, 1
        for axis in node.axes:
            extent = inside.number(axis.extent)
            extent = UNKNOWN_EXTENT if extent is None else max(extent, 0)
            inside = inside.at(axis.name, (inside.number(axis.start) or 0) + (extent - 1) // 2)
            count *= extent
        cycles = count * replace(inside, on_threads=False).body(node.body)
        return cost.parallel_cycles(self.target, cycles, count) if self.on_threads and count > 1 else cycles

    def repeated(self, node: Loop | SteppedLoop | While, name: str, count: float, test: float) -> float:
        """Estimates a loop, whose iterations take the longer of their instructions and their wait for each other."""
        each = test + self.body(node.body) + 2 / self.target.core.issue_width
        if any(isinstance(inner, Loop | SteppedLoop | While) for inner in statements(*node.body)):
            return count * each
        exposed = 1 if isinstance(node, While) or jumps_out(node) else min(count * each / _WINDOW_CYCLES, 1)
        return count * max(each, exposed * _Chains(self.target, name).step(node.body))

    def branch(self, node: If, condition: Expr, then: Body, otherwise: Body) -> float:
        if is_affine(condition) and condition.variables <= self.point.keys():
            return self.body(then if value_at(condition, self.point) else otherwise)
        if isinstance(condition, Constraint) and (margin := self.number(condition.index)) is not None:
            return self.body(then if margin == 0 or (margin > 0 and not condition.equality) else otherwise)
        if isinstance(node, LikelyIf) or contains(AnyLane, condition):
            return self.body(then)
        if jumps_out(node) or any(isinstance(each, Fail) for each in then):
            return self.body(otherwise)
        return (self.body(then) + self.body(otherwise)) / 2 + _MISPREDICTED * self.target.core.branch_cycles

    # Instructions

    def value(self, *roots: Node) -> float:
        """Estimates some expressions, whose equal parts are computed once."""
        return sum(self.instruction(node) for node in dict.fromkeys(walk(*roots)) if isinstance(node, Expr))

    def instruction(self, expr: Expr) -> float:
        core, shape = self.target.core, shape_of(expr)
        match expr:
            case Load():
                return self.access(expr, expr, is_write=False)
            case Op() if shape or is_float(expr.operands[0].dtype) or _is_division(expr):
                return (shape.count if shape else 1) * _operation_cycles(self.target, expr)
            case Blend() | Cast() | AnyLane() | Lane() | BranchFree():
                return (shape.count if shape else 1) / core.arithmetic_ports
            case Op() | Within() | Exact():
                return 2 / core.issue_width
            case Select(condition) if read_by(condition) and not shape:
                return _MISPREDICTED * core.branch_cycles
            case HorizontalReduction():
                return 3 * core.latency
        return 0

    def access(self, node: Load | Store, element: Load, is_write: bool) -> float:
        target = self.target
        plain = 1 / (target.core.store_ports if is_write else target.core.load_ports)
        shape = shape_of(node.value if isinstance(node, Store) else node)
        if not shape:
            return 1 / target.core.load_ports if element.indices else 0
        one_by_one = shape.width * cost.element_cycles(target, is_write)
        if isinstance(node, Gather | Scatter):
            return 3 * one_by_one  # Each offset has to leave its vector first.
        assert isinstance(node, VectorLoad | VectorStore)
        is_slow_mask = node.mask and not target.has_mask_registers
        if (
            node.stride not in (ONE, -ONE)
            or (node.mask and node.stride != ONE)
            or (is_slow_mask and element.dtype.itemsize < 4)
        ):
            return one_by_one * (2 if node.mask else 1)
        if element.buffer.memory == LOCAL:
            size = (self.number(element.buffer.shape[0]) or 0) * shape.width * element.dtype.itemsize
            plain = max(plain, cost.transfer_cycles(target, target.vector_bytes, 2 * size))
        return shape.count * (_SLOW_MASK_CYCLES if is_slow_mask and is_write else plain)


def _is_division(op: Op) -> bool:
    """Tells whether an operator needs the divider. An integer's division by a constant does not."""
    if op.name not in ("floordiv", "mod"):
        return op.name in ("div", "sqrt")
    divisor = op.operands[1]
    return constant_value(divisor.value if isinstance(divisor, Broadcast) else divisor) is None


def _operation_cycles(target: Target, op: Op) -> float:
    """Estimates the time from one operation on a float or a vector register to the next."""
    core, shape = target.core, shape_of(op)
    if is_math_function(op):
        return core.function_cycles
    if is_float(op.operands[0].dtype):
        return core.division_cycles if _is_division(op) else 1 / core.arithmetic_ports
    if shape and (op.name == "pow" or (_is_division(op) and not target.has_mask_registers)):
        return shape.lanes * 2 * core.division_cycles
    if _is_division(op):
        return 2 * core.division_cycles
    is_composed = op.name in ("mul", "floordiv", "mod") and not target.has_mask_registers
    return (4 if is_composed else 1) / core.arithmetic_ports


class _Chains:
    """Follows when the values of an innermost loop are ready, to find how long each iteration waits for the last."""

    def __init__(self, target: Target, name: str) -> None:
        self.target = target
        self.name = name
        self.iteration = 0
        self.ready: dict[object, float] = {}

    def step(self, body: Body) -> float:
        ends = []
        for iteration in range(3):
            self.iteration = iteration
            for node in statements(*body):
                if isinstance(node, Assign):
                    self.ready[node.variable.name] = self.time(node.value)
                elif isinstance(node, Store):
                    through_memory = self.target.levels[0].latency * 2 if self.name in node.target.variables else 0
                    self.ready[self.place(node.target)] = self.time(node.value) + through_memory
            ends.append(max(self.ready.values(), default=0))
        return ends[2] - ends[1]

    def place(self, element: Load) -> Load:
        return substitute(Load(element.buffer, element.indices), {self.name: index(self.name) + self.iteration})

    def time(self, expr: Node) -> float:
        core = self.target.core
        start = max(map(self.time, expr.children()), default=0)
        match expr:
            case VectorVariable(name=name):
                return self.ready.get(name, 0)
            case Load():
                loading = (
                    self.target.levels[0].latency * (_GATHER_LATENCY if isinstance(expr, Gather) else 1)
                    if expr.indices
                    else 0
                )
                return max(start + loading, self.ready.get(self.place(expr), 0))
            case Op() if is_float(expr.operands[0].dtype) or shape_of(expr) or _is_division(expr):
                return start + core.latency / 2 + 2 * _operation_cycles(self.target, expr)
            case Op() | Exact() | Blend() | Select():
                return start + 1
        return start
