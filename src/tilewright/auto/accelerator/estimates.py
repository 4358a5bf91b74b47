"""Estimates a lowered accelerator program from the machine's rates, without running it or unrolling its loops.

An instruction starts when its pipe is free and the other pipes are done with its buffers. So the times at which pipes
and buffers become free after a statement are maxima of those before it plus constants: a matrix in *max-plus* algebra.
A loop is a power of the matrix of its mean iteration, and takes hardly longer to estimate at any size.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.auto.context import UNKNOWN_EXTENT
from tilewright.ir.buffer import GLOBAL
from tilewright.ir.evaluator import Points, value_at
from tilewright.ir.expr import Load, conjunction, is_affine
from tilewright.ir.index import Expr, has_data
from tilewright.ir.node import find
from tilewright.ir.program import Program
from tilewright.ir.stmt import Axis, Body, If, Loop, Stmt, Store, While, bodies, touched_by, written_by
from tilewright.lower.accelerator.boxes import box_bounds, flat_offset
from tilewright.lower.accelerator.nodes import CoreTasks, Instruction, PipeBarrier, ScalarCode
from tilewright.lower.accelerator.useful_work import points_of
from tilewright.targets.accelerator import Accelerator, Link, MatrixUnit

_SAMPLES = np.random.default_rng(0).permuted(np.tile((np.arange(240) + 0.5) / 240, (32, 1)), axis=1)
"""Fixed points in a unit cube, which stand for the iterations of the loops around a statement."""

_Delays = NDArray[np.float32]
"""At `[i, j]`, the cycles from when resource `j` is free before some statements until `i` is free after them."""

_END = 0
"""The resource that is free when all instructions are done."""


def accelerator_features(program: Program, target: Accelerator) -> dict[str, float]:
    """Returns the estimated `cycles`, the load of each pipe and link, and how the memories and cores are used."""
    features = defaultdict[str, float](float, cycles=0)
    _add_host_code(program.body, _Iterations(), target, features)
    busiest = max(features.get(f"{pipe} busy", 0) for pipe in target.pipes)
    features["cycles per 100 of the busiest pipe"] = 100 * features["cycles"] / max(busiest, 1)
    for room in (room for tasks in find(CoreTasks, program) for room in tasks.rooms):
        memory = f"bytes in {room.buffer.memory}"
        features[memory] = max(features[memory], room.address + room.size)
        features["further copies"] += room.copies - 1
    return dict(features)


@dataclass(frozen=True)
class _Iterations:
    """Stands for the iterations of the loops around a statement, by some points among them."""

    points: Points = field(default_factory=dict)
    active: Any = 1
    """The share of each point that meets the conditions around the statement."""
    repeats: float = 1
    """How many iterations there are."""

    def inside(self, axes: Sequence[Axis], spread: float = 1) -> "_Iterations":
        """Spreads the points over some more loops, or with a `spread` of 0 puts them at their start."""
        for axis in axes:
            start = 0 if has_data(axis.start) else value_at(axis.start, self.points)
            extent = self.extent(axis)
            steps = _SAMPLES[len(self.points) % len(_SAMPLES)] * extent * spread
            points = {**self.points, axis.name: start + steps.astype(np.int64)}
            self = _Iterations(points, self.active, self.repeats * float(np.mean(extent)))
        return self

    def given(self, condition: Expr, holds: bool = True) -> "_Iterations":
        share = (value_at(condition, self.points) == holds) if is_affine(condition) else 0.5
        return replace(self, active=self.active * share)

    def extent(self, axis: Axis) -> Any:
        return UNKNOWN_EXTENT if has_data(axis.extent) else np.maximum(value_at(axis.extent, self.points), 0)

    def count(self, axes: Sequence[Axis]) -> int:
        return round(replace(self, repeats=1).inside(axes).repeats)

    def mean(self, values: Any) -> float:
        return float(np.mean(values * self.active))


def _add_host_code(body: Body, around: _Iterations, target: Accelerator, totals: dict[str, float]) -> None:
    """Adds up the tasks of the first core, whose first one has a full tile."""
    for node in body:
        match node:
            case Loop(axes, inner):
                _add_host_code(inner, around.inside(axes), target, totals)
            case If(condition, then, otherwise):
                _add_host_code(then, around.given(condition), target, totals)
                _add_host_code(otherwise, around.given(condition, False), target, totals)
            case CoreTasks(axes):
                totals["tasks"] += around.repeats * around.count(axes)
                turns = math.ceil(around.count(axes) / target.cores)
                task = _Task(node, target, totals)
                for spread, count in (0, min(turns, 1)), (1, turns - 1):
                    if count > 0:
                        own = replace(around.inside(axes, spread), repeats=around.repeats * count)
                        totals["cycles"] += own.repeats * float(task.delays(node.body, own)[_END].max())


class _Task:
    """Estimates the statements of a task, and adds what they do to some totals.

    Its resources are the pipes, and each pipe's use of each copy of a buffer that another pipe uses too. Instructions
    work on the first copy, and a loop that alternates between the copies rotates them after each iteration.
    """

    def __init__(self, tasks: CoreTasks, target: Accelerator, totals: dict[str, float]) -> None:
        self.target = target
        self.totals = totals
        self.pipes = {pipe: n for n, pipe in enumerate(target.pipes, _END + 1)}
        self.size = 1 + len(self.pipes)
        users = defaultdict[str, set[str]](set)
        nodes: list[Instruction | ScalarCode] = [*find(Instruction, tasks), *find(ScalarCode, tasks)]
        for node in nodes:
            for name in touched_by(node):
                users[name].add(node.pipe)
        copies = {room.buffer.name: room.copies for room in tasks.rooms}
        self.uses: dict[str, Mapping[str, range]] = {}
        """The resources of each shared buffer's copies, for each of its pipes."""
        for name in (name for name in written_by(tasks) if len(users[name]) > 1):
            self.uses[name] = {pipe: self._resources(copies.get(name, 1)) for pipe in users[name]}

    def _resources(self, count: int) -> range:
        self.size += count
        return range(self.size - count, self.size)

    def delays(self, body: Body, around: _Iterations) -> _Delays:
        """Returns the matrix of some statements."""
        delays = np.where(np.eye(self.size), 0, -np.inf).astype(np.float32)
        for node in body:
            self.append(node, around, delays)
        return delays

    def append(self, node: Stmt, around: _Iterations, delays: _Delays) -> None:
        """Extends a matrix by a statement."""
        match node:
            case Loop():
                delays[:] = _repeated(self.iteration(node, around), around.count(node.axes), delays)
            case If(condition):
                for body, holds in zip(bodies(node), (True, False), strict=True):
                    for child in body:
                        self.append(child, around.given(condition, holds), delays)
            case Instruction(_, place):
                bounds = box_bounds(node.axes, node.conditions)
                here = around.given(conjunction(bounds.guards))
                extents = list(map(around.extent, bounds.axes))
                runs = here.mean(math.prod(extents) > 0)
                self.totals["instructions"] += around.repeats * runs
                if isinstance(place, Link):
                    self.totals[f"elements {place}"] += around.repeats * here.mean(math.prod(extents))
                cycles = here.mean(_instruction_cycles(node, extents, self.target))
                self.occupy(node, around, cycles, runs * place.latency, delays)
            case ScalarCode(_, body) if self.target.scalar:
                cycles = around.mean(_accesses(body, around) * self.target.scalar.cycles_per_access)
                self.occupy(node, around, cycles, 0, delays)
            case PipeBarrier():
                self.totals["barriers"] += around.repeats
                delays[list(self.pipes.values())] = delays[_END]

    def occupy(
        self, node: Instruction | ScalarCode, around: _Iterations, cycles: float, latency: float, delays: _Delays
    ) -> None:
        """Holds a pipe for some cycles, and the buffers until the latency has passed too."""
        self.totals[f"{node.pipe} busy"] += around.repeats * cycles
        buffers = [self.uses[name] for name in touched_by(node) if name in self.uses]
        others = (copies[0] for uses in buffers for pipe, copies in uses.items() if pipe != node.pipe)
        end = delays[[self.pipes[node.pipe], *others]].max(axis=0) + cycles
        delays[self.pipes[node.pipe]] = end
        for resource in _END, *(uses[node.pipe][0] for uses in buffers):
            delays[resource] = np.maximum(delays[resource], end + latency)

    def iteration(self, loop: Loop, around: _Iterations) -> _Delays:
        inside = around.inside(loop.axes)
        delays = self.delays(loop.body, inside)
        for name, store in {store.buffer.name: store for store in find(Store, loop)}.items():
            is_global = store.buffer.memory == GLOBAL
            moving = {name for at in store.indices[: None if is_global else 1] for name in at.variables}
            if moving.isdisjoint(loop.names):
                continue
            for copies in self.uses.get(name, {}).values():
                if is_global:  # The iterations work on different elements, so none waits for the last.
                    delays[np.arange(self.size) != copies[0], copies[0]] = -np.inf
                elif moving <= inside.points.keys():
                    delays[copies] = np.roll(delays[copies], -1, axis=0)
        return delays


def _repeated(step: _Delays, count: int, before: _Delays) -> _Delays:
    """Extends a matrix by `count` iterations, by squaring."""
    while count:
        count, is_odd = divmod(count, 2)
        if is_odd:
            before = (step[:, :, None] + before).max(axis=1)
        if count:
            step = (step[:, :, None] + step).max(axis=1)
    return before


def _accesses(body: Body, around: _Iterations) -> float:
    """Counts the loads and stores of scalar code."""
    total = 0.0
    for node in body:
        if isinstance(node, Loop):
            total += around.count(node.axes) * _accesses(node.body, around.inside(node.axes))
        elif isinstance(node, Store):
            total += len(find(Load, node)) + 1
        else:
            repeats = UNKNOWN_EXTENT if isinstance(node, While) else 1
            total += repeats * sum(_accesses(inner, around) for inner in bodies(node))
    return total


def _instruction_cycles(node: Instruction, extents: Sequence[Any], target: Accelerator) -> Any:
    """Returns for how long an instruction keeps its pipe busy, for boxes with some extents."""
    place = node.place
    elements = math.prod(extents)
    if isinstance(place, MatrixUnit):
        intrinsic = next((each for each in place.intrinsics if each.name == node.name), None)
        if not intrinsic:
            return 1
        calls = elements / points_of(intrinsic)
        return (calls if intrinsic.extents else np.ceil(calls)) * intrinsic.cycles
    loads = [node.store.target, *find(Load, node.store.value)]
    size = max(load.dtype.itemsize for load in loads)
    run = _run_length(node, loads, extents)
    unit = place.burst if isinstance(place, Link) else target.memory(place.memory).row_bytes
    return np.ceil(elements / run * np.ceil(run * size / unit) * unit / place.bytes_per_cycle)


def _run_length(node: Instruction, loads: Sequence[Load], extents: Sequence[Any]) -> Any:
    """Counts the elements that follow each other in all of an instruction's buffers."""
    offsets = [flat_offset(load, node.axes) for load in loads]
    run: Any = 1
    for name, extent in reversed(list(zip(node.names, extents, strict=True))):
        steps = {offset.coefficient(name) for offset in offsets} - {0}
        run = np.where(math.prod(run == step for step in steps), run * np.maximum(extent, 1), run)
    return run
