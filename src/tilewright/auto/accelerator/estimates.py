"""Estimates a lowered accelerator program from the machine's rates, as modulo scheduling bounds a loop.

Each statement gets a *reservation table*, which says from when until when it holds each pipe and buffer. A statement
starts as soon as its table clears those before it, and a loop repeats at the interval of what it holds longest. No loop
is unrolled, so an estimate takes the same time at any size.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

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


@dataclass
class _Table:
    """Says when a statement first and last holds each resource, in cycles from its start."""

    spans: dict[tuple[str, str], tuple[float, float]] = field(default_factory=dict)
    """By a buffer and the pipe that uses it. A pipe itself has the empty name for a buffer."""
    totals: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    end: float = 0

    def append(self, other: "_Table") -> None:
        """Adds a later statement, which waits for its pipes and for what other pipes do with its buffers."""
        start = 0.0
        for (buffer, pipe), (first, _) in other.spans.items():
            for (held, holder), (_, last) in self.spans.items():
                if held == buffer and (holder != pipe if buffer else holder == pipe):
                    start = max(start, last - first)
        for key, (first, last) in other.spans.items():
            self.spans[key] = self.spans.get(key, (start + first, 0))[0], start + last
        for name, count in other.totals.items():
            self.totals[name] += count
        self.end = max(self.end, start + other.end)

    def repeated(self, count: float, interval: float) -> "_Table":
        """Returns the table of some iterations, which start an interval apart."""
        delay = max(count - 1, 0) * interval
        spans = {key: (first, last + delay) for key, (first, last) in self.spans.items()}
        return _Table(spans, defaultdict(float, {name: n * count for name, n in self.totals.items()}), self.end + delay)

    def lifetime(self, buffer: str) -> float:
        """Returns for how long the pipes that share a buffer hold it."""
        spans = [span for (held, _), span in self.spans.items() if held == buffer]
        return max(last for _, last in spans) - min(first for first, _ in spans) if len(spans) > 1 else 0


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
            table.append(self.statement(node))
        return table

    def statement(self, node: Stmt) -> _Table:
        match node:
            case CoreTasks():
                return self.tasks(node)
            case Loop():
                return self.loop(node)
            case If(condition, then, otherwise):
                table = self.given(self.share(condition)).body(then)
                table.append(self.given(1 - self.share(condition)).body(otherwise))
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
        totals = usual.repeated(turns, 0).totals | {"tasks": count, "turns": turns}
        return self.exclusive(first.end + max(turns - 1, 0) * usual.end, totals)

    def loop(self, node: Loop) -> _Table:
        table = self.inside(node.axes).body(node.body)
        filled = (store.buffer for store in find(Store, node) if store.buffer.memory != GLOBAL and store.indices)
        waits = (table.lifetime(buffer.name) / buffer.shape[0].offset for buffer in filled)
        pipes = (last - first for (buffer, _), (first, last) in table.spans.items() if not buffer)
        return table.repeated(self.count(node.axes), max([*waits, *pipes], default=0))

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
        return _Table({("", pipe): (0, cycles) for pipe in self.target.pipes}, defaultdict(float, totals), cycles)

    def accesses(self, body: Body) -> float:
        """Counts the loads and stores of scalar code."""
        total = 0.0
        for node in body:
            if isinstance(node, Loop):
                total += self.count(node.axes) * self.inside(node.axes).accesses(node.body)
            elif inner := bodies(node):
                total += sum(map(self.accesses, inner)) * (UNKNOWN_EXTENT if isinstance(node, While) else 1)
            else:
                total += len(find(Load, node)) + 1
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


def _holding(pipe: str, elements: Iterable[Load], cycles: float, latency: float) -> _Table:
    """Returns the table of one instruction, whose buffers are not free until its latency has passed."""
    spans = {(element.buffer.name, pipe): (0.0, cycles + latency) for element in elements}
    return _Table(spans | {("", pipe): (0, cycles)}, defaultdict(float, {f"{pipe} busy": cycles}), cycles + latency)


def _run_length(node: Instruction, loads: Sequence[Load], extents: Sequence[Any]) -> Any:
    """Counts the elements that follow each other in all of an instruction's buffers."""
    offsets = [flat_offset(load, node.axes) for load in loads]
    run: Any = 1
    for name, extent in reversed(list(zip(node.names, extents, strict=True))):
        steps = {offset.coefficient(name) for offset in offsets} - {0}
        run = np.where(math.prod(run == step for step in steps), run * np.maximum(extent, 1), run)
    return run
