"""Estimates a lowered accelerator program from the machine's rates.

Each statement gets a *reservation table*, which says from when until when it holds each pipe and buffer. A statement
starts as soon as its table clears those before it. A loop goes on at the pace of its first few iterations, so an
estimate takes the same time at any size.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from tilewright.auto.context import UNKNOWN_EXTENT
from tilewright.ir.buffer import GLOBAL
from tilewright.ir.evaluator import Points, value_at
from tilewright.ir.expr import Load, conjunction, is_affine
from tilewright.ir.index import Expr, has_data
from tilewright.ir.node import find
from tilewright.ir.program import Program
from tilewright.ir.stmt import Axis, Body, If, Loop, Stmt, Store, While, bodies
from tilewright.lower.accelerator.boxes import box_bounds, flat_offset
from tilewright.lower.accelerator.nodes import CoreTasks, Instruction, PipeBarrier, ScalarCode
from tilewright.targets.accelerator import Accelerator, Link, MatrixUnit

_SAMPLES = np.random.default_rng(0).permuted(np.tile((np.arange(240) + 0.5) / 240, (32, 1)), axis=1)
"""Fixed points in a unit cube, which stand for the iterations of the loops around a statement."""
_LAID_OUT = 8
"""How many iterations it takes for a loop to settle into its pace."""


def accelerator_features(program: Program, target: Accelerator) -> dict[str, float]:
    """Returns the estimated `cycles`, the load of each pipe and link, and how the memories and cores are used."""
    table = _Estimate(target, {}, np.True_).body(program.body)
    features = {**table.totals, "cycles": table.end}
    busiest = max(table.totals[f"{pipe} busy"] for pipe in target.pipes)
    features["cycles per 100 of the busiest pipe"] = 100 * table.end / max(busiest, 1)
    for room in (room for tasks in find(CoreTasks, program) for room in tasks.rooms):
        memory = f"bytes in {room.buffer.memory}"
        features[memory] = max(features.get(memory, 0), room.address + room.size)
        features["double buffers"] = features.get("double buffers", 0) + room.copies - 1
    return features


class _Use(NamedTuple):
    """Names a pipe's use of a buffer, or of itself if there is no buffer."""

    pipe: str
    buffer: str = ""
    copy: int | None = None
    """None stands for all copies."""

    def waits_for(self, other: "_Use") -> bool:
        if self.buffer != other.buffer or (self.copy != other.copy and None not in (self.copy, other.copy)):
            return False
        return self.pipe != other.pipe if self.buffer else self.pipe == other.pipe


@dataclass
class _Table:
    """Says when each of a statement's uses starts and ends, in cycles from its own start."""

    spans: dict[_Use, tuple[float, float]] = field(default_factory=dict)
    totals: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def end(self) -> float:
        return max((last for _, last in self.spans.values()), default=0)

    def append(self, other: "_Table", copies: Mapping[str, int]) -> None:
        """Adds a later statement, which works on the given copies of some buffers."""
        spans = {
            use._replace(copy=copies[use.buffer]) if use.copy is None and use.buffer in copies else use: span
            for use, span in other.spans.items()
        }
        pairs = product(spans.items(), self.spans.items())
        start = max([0, *(last - first for (use, (first, _)), (held, (_, last)) in pairs if use.waits_for(held))])
        for use, (first, last) in spans.items():
            self.spans[use] = self.spans.get(use, (start + first, 0))[0], start + last
        for name, count in other.totals.items():
            self.totals[name] += count

    def extended(self, factor: float, delay: float) -> "_Table":
        """Returns the table of `factor` times the work, which ends later by a delay."""
        spans = {use: (first, last + delay) for use, (first, last) in self.spans.items()}
        return _Table(spans, defaultdict(float, {name: count * factor for name, count in self.totals.items()}))


@dataclass(frozen=True)
class _Estimate:
    """Estimates statements by their mean over some points of the loops around them."""

    target: Accelerator
    points: Points
    active: Any
    """The share of each point that meets the conditions around the statement."""

    def body(self, body: Body) -> _Table:
        table = _Table()
        for node in body:
            table.append(self.statement(node), {})
        return table

    def statement(self, node: Stmt) -> _Table:
        match node:
            case CoreTasks():
                return self.tasks(node)
            case Loop():
                return self.loop(node)
            case If(condition, then, otherwise):
                table = self.given(self.share(condition)).body(then)
                table.append(self.given(1 - self.share(condition)).body(otherwise), {})
                return table
            case Instruction():
                return self.instruction(node)
            case ScalarCode(pipe, body) if self.target.scalar:
                cycles = self.mean(self.accesses(body) * self.target.scalar.cycles_per_access)
                return _holding(pipe, [*find(Load, node), *(store.target for store in find(Store, node))], cycles, 0)
            case PipeBarrier():
                return self.exclusive(0, {"barriers": 1})
        return _Table()

    def tasks(self, node: CoreTasks) -> _Table:
        """Estimates the first core, whose first task has a full tile."""
        count = self.count(node.axes)
        turns = math.ceil(count / self.target.cores)
        first = self.inside(node.axes, spread=0).body(node.body)
        usual = self.inside(node.axes).body(node.body) if turns > 1 else first
        totals = usual.extended(turns, 0).totals | {"tasks": count, "turns": turns}
        return self.exclusive(first.end + max(turns - 1, 0) * usual.end, totals)

    def loop(self, node: Loop) -> _Table:
        count = self.count(node.axes)
        parts = list(map(self.inside(node.axes).statement, node.body))
        copies = {store.buffer.name: n for store in find(Store, node) if (n := _copies(store, node)) > 1}
        table = _Table()
        ends = []
        for iteration in range(min(max(int(count), 1), _LAID_OUT)):
            for part in parts:
                table.append(part, {name: iteration % n for name, n in copies.items()})
            ends.append(table.end)
        interval = np.diff(ends[-_LAID_OUT // 2 - 1 :]).mean() if len(ends) > 1 else table.end
        return table.extended(count / len(ends), max(count - len(ends), 0) * interval)

    def instruction(self, node: Instruction) -> _Table:
        bounds = box_bounds(node.axes, node.conditions)
        here = self.given(self.share(conjunction(bounds.guards)))
        extents = [self.extent(axis) for axis in bounds.axes]
        elements = math.prod(extents)
        loads = [node.store.target, *find(Load, node.store.value)]
        place = node.place
        if isinstance(place, MatrixUnit):
            intrinsic = next((each for each in place.intrinsics if each.name == node.name), None)
            once = math.prod(self.count(loop.axes) for loop in find(Loop, intrinsic.meaning)) if intrinsic else 1
            cycles = np.ceil(elements / once) * intrinsic.cycles if intrinsic else 1
        else:
            size = max(load.dtype.itemsize for load in loads)
            run = _run_length(node, loads, extents)
            unit = place.burst if isinstance(place, Link) else self.target.memory(place.memory).row_bytes
            cycles = np.ceil(elements / run * np.ceil(run * size / unit) * unit / place.bytes_per_cycle)
        runs = here.mean(elements > 0)
        table = _holding(node.pipe, loads, here.mean(cycles), runs * place.latency)
        table.totals["instructions"] = runs
        if isinstance(place, Link):
            table.totals[f"elements {place}"] = here.mean(elements)
        return table

    def exclusive(self, cycles: float, totals: dict[str, float]) -> _Table:
        """Returns the table of a statement that holds all pipes."""
        return _Table({_Use(pipe): (0, cycles) for pipe in self.target.pipes}, defaultdict(float, totals))

    def accesses(self, body: Body) -> float:
        """Counts the loads and stores of scalar code."""
        total = 0.0
        for node in body:
            if isinstance(node, Loop):
                total += self.count(node.axes) * self.inside(node.axes).accesses(node.body)
            elif isinstance(node, Store):
                total += len(find(Load, node)) + 1
            else:
                total += sum(map(self.accesses, bodies(node))) * (UNKNOWN_EXTENT if isinstance(node, While) else 1)
        return total

    def inside(self, axes: Sequence[Axis], spread: float = 1) -> "_Estimate":
        """Spreads the points over the iterations of some more loops."""
        for axis in axes:
            start = 0 if has_data(axis.start) else value_at(axis.start, self.points)
            steps = _SAMPLES[len(self.points) % len(_SAMPLES)] * self.extent(axis) * spread
            self = replace(self, points={**self.points, axis.name: start + steps.astype(np.int64)})
        return self

    def given(self, share: Any) -> "_Estimate":
        return replace(self, active=self.active * share)

    def share(self, condition: Expr) -> Any:
        return value_at(condition, self.points) * 1.0 if is_affine(condition) else 0.5

    def extent(self, axis: Axis) -> Any:
        return UNKNOWN_EXTENT if has_data(axis.extent) else np.maximum(value_at(axis.extent, self.points), 0)

    def count(self, axes: Sequence[Axis]) -> float:
        return math.prod(float(np.mean(self.inside(axes[:n]).extent(axis))) for n, axis in enumerate(axes))

    def mean(self, values: Any) -> float:
        return float(np.mean(values * self.active))


def _copies(store: Store, loop: Loop) -> int:
    """Counts the iterations of a loop that may be under way with what a store writes."""
    if store.buffer.memory == GLOBAL:
        return 1 if store.target.variables.isdisjoint(loop.names) else 2
    alternates = store.indices and not store.indices[0].variables.isdisjoint(loop.names)
    return store.buffer.shape[0].offset if alternates else 1


def _holding(pipe: str, elements: Iterable[Load], cycles: float, latency: float) -> _Table:
    """Returns the table of one instruction, whose buffers are not free until its latency has passed."""
    spans = {_Use(pipe, element.buffer.name): (0.0, cycles + latency) for element in elements}
    return _Table(spans | {_Use(pipe): (0, cycles)}, defaultdict(float, {f"{pipe} busy": cycles}))


def _run_length(node: Instruction, loads: Sequence[Load], extents: Sequence[Any]) -> Any:
    """Counts the elements that follow each other in all of an instruction's buffers."""
    offsets = [flat_offset(load, node.axes) for load in loads]
    run: Any = 1
    for name, extent in reversed(list(zip(node.names, extents, strict=True))):
        steps = {offset.coefficient(name) for offset in offsets} - {0}
        run = np.where(math.prod(run == step for step in steps), run * np.maximum(extent, 1), run)
    return run
