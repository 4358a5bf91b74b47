"""Estimates the cycles of a tiled product on one core's pipes. NumPy arrays hold all the sizes of a tile at once.

The work passes through three stages: the fetches from a far memory, the steps of the matrix unit with the copies that
feed it, and all that happens to the results. Each pipe needs its busy time, and the time that the other stages take
before its first instruction and after its last. The slowest pipe decides.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import permutations
from typing import Any

import numpy as np

from tilewright.auto.accelerator.measures import Allowance, accelerator_of, is_consecutive
from tilewright.auto.accelerator.product_inputs import (
    ANY_BOX,
    Reuse,
    can_stay,
    flat_staging,
    is_gathered_by_rows,
    is_packed_input,
    sliding_passes,
)
from tilewright.auto.context import Planner
from tilewright.auto.contraction.mappings import Group, LoopMapping, MappedOperand, family_of
from tilewright.ir.buffer import GLOBAL
from tilewright.ir.expr import Load
from tilewright.lower.accelerator.allocation import MAX_COPIES
from tilewright.targets.accelerator import Accelerator, Link, Memory

_RING = MAX_COPIES // 2
"""The copies of a small buffer that can be in use, if it shares a pair of pipes and their flags with another."""
_STEP_CYCLES = 2
"""What each step is taken to cost beside its work, so that the largest of equally good tiles wins."""
_CALL_CYCLES = 8
"""What a call that gives its extents is taken to cost beside its work, so that few and full ones win."""

Grid = Any
"""A number for each size of a tile."""


@dataclass(frozen=True)
class Epilogue:
    """Says what the vector unit does with each result, and which elements it reads and writes in the main memory."""

    operations: int = 0
    reads: Sequence[Load] = ()
    writes: Sequence[Load] = ()


def result_strips(target: Accelerator, points: Grid) -> Grid:
    """Returns in how many strips some results leave, so that the pipes on their way overlap.

    Each has a copy of their buffer and a flag, and is large enough for all together to cover the last link's latency.
    """
    link = target.route(target.vector.memory, GLOBAL)[-1]
    ring = min(_RING, max(target.flag_ids // 2, 2))
    return np.clip(np.floor(4 * points * ring / max(link.bytes_per_cycle * link.latency, 1)), 1, ring)


def _largest(values: Any) -> Grid:
    return reduce(np.maximum, values, 0)


def _rounded(count: Grid, multiple: int) -> Grid:
    return np.ceil(count / multiple) * multiple


def _transfer_cycles(link: Link, size: Grid, run: Grid) -> Grid:
    """Returns the time of `size` bytes that lie in consecutive runs of `run` bytes."""
    return np.ceil(size / run * _rounded(run, link.burst) / link.bytes_per_cycle)


def _room(memory: Memory, shape: Sequence[Grid], itemsize: int) -> Grid:
    *outer, rows, columns = 1, 1, *shape
    height, width = memory.tile(itemsize)
    return _rounded(math.prod(outer) * _rounded(rows, height) * _rounded(columns, width) * itemsize, memory.alignment)


def _core_splits(loops: int, cores: int) -> Iterator[tuple[int, ...]]:
    """Yields the ways to share some loops among all cores, those that give more to the outer loops first."""
    if loops == 1:
        yield (cores,)
        return
    for first in sorted({cores // n for n in range(1, cores + 1)}, reverse=True):
        yield from ((first, *rest) for rest in _core_splits(loops - 1, cores // first))


class TileEstimate:
    """Adds up the work of each pipe and the room in each memory, for a mapping with tiles of some `sizes`."""

    def __init__(self, planner: Planner, mapping: LoopMapping, sizes: Mapping[str, Grid], allowance: Allowance) -> None:
        self.planner = planner
        self.target = accelerator_of(planner)
        self.mapping = mapping
        self.sizes = sizes
        self.allowance = allowance
        self.packed = [use for use in mapping.inputs if is_packed_input(planner, use)]
        member = mapping.members[0]
        counts = {name: np.ceil(planner.extent(*group) / sizes[name]) for name, group in mapping.groups.items()}
        spatial = {name: count for name, count in counts.items() if name in mapping.target.axes}
        self.turns = self._turns({"": planner.extent(*mapping.batch), **spatial}, allowance.cores)
        """How many tiles a core has along the batch, whose name is empty, and along each loop of the results."""
        self.tiles = math.prod(self.turns.values())
        self.steps = planner.extent(*mapping.passes) * math.prod(counts[n] for n in counts if n not in spatial)
        self.lengths = {
            name: planner.extent(*group) / counts[name] if mapping.is_exact(name) else sizes[name]
            for name, group in mapping.groups.items()
        }
        """The sizes of the mean tile, which is smaller where partial ones are not padded."""
        self.step_cycles = math.prod(self.lengths[name] / member.extents[name] for name in sizes) * member.cycles
        if mapping.family.sample.extents:
            (call,) = family_of(mapping.family.sample).members
            calls = (np.ceil(planner.extent(*mapping.groups[n]) / np.minimum(sizes[n], call.extents[n])) for n in sizes)
            self.step_cycles = self.step_cycles + _CALL_CYCLES * math.prod(calls) / math.prod(counts.values())
        self.fetching = defaultdict[str, Grid](int)
        self.stepping = defaultdict[str, Grid](int)
        self.finishing = defaultdict[str, Grid](int)
        """For each stage, how long each pipe or ring of buffers is busy with one tile."""
        self.room = defaultdict[str, Grid](int)
        self.preloading: Grid = 0
        """The time before the first step in which inputs are fetched that stay in the unit's memories."""

    @staticmethod
    def _turns(counts: Mapping[str, Grid], cores: int) -> dict[str, Grid]:
        grids = np.stack(np.broadcast_arrays(*counts.values()), -1)
        turns = np.ceil(grids[..., None, :] / np.array([*_core_splits(len(counts), cores)]))
        best = np.take_along_axis(turns, turns.prod(-1).argmin(-1)[..., None, None], -2)
        return {name: best[..., 0, n] for n, name in enumerate(counts)}

    def cycles(self, reuse: Sequence[Grid], epilogue: Epilogue) -> Grid:
        """Returns the time of the product, or infinity where its tiles do not fit."""
        unit = self.target.matrix_unit(self.mapping.family.sample)
        assert unit
        self.stepping[unit.pipe] += self.steps * self.step_cycles
        feed = fetch_latency = feed_latency = 0
        fetches = []
        for use, level in zip(self.mapping.inputs, reuse, strict=True):
            links = self.target.route(use.loads[0].buffer.memory, use.operand.memory)
            far = links[:-1]
            stays = (level == Reuse.TASK) & can_stay(self.planner, self.mapping, use)
            time = self._feed(use, links, stays)
            feed = feed + time
            feed_latency = max(feed_latency, sum(link.latency for link in links[-1:]))
            fetch_latency = max(fetch_latency, sum(link.latency for link in far))
            for link in far:
                fetches.append(self._fetch(use, link, level, time + 2 * feed_latency))
        step = feed + feed_latency + self.step_cycles + unit.latency
        # With two copies of its buffers, only two steps can be under way.
        self.stepping["buffers"] = self.steps * step / 2
        drain = self._finish(epilogue)
        one_tile = _largest(self.stepping.values())
        # A long fetch holds up the short ones behind it, and the steps run out of their input.
        for (time, served), (_, others) in permutations(fetches, 2):
            stall = np.maximum(time + fetch_latency - (_RING - 1) * others * one_tile / self.steps, 0)
            count = np.where(served > others, np.maximum(self.steps / served - 1 / self.tiles, 0), 0)
            self.stepping["stalls"] = np.maximum(self.stepping["stalls"], one_tile + count * stall)
        fill = sum(time for time, _ in fetches) + fetch_latency + step - one_tile / self.steps
        last_fetch = reduce(np.minimum, [served for _, served in fetches], self.steps)
        after_fetch = fetch_latency + step + (last_fetch - 1) * one_tile / self.steps
        first_tile = np.maximum(fill + one_tile, _largest(self.fetching.values()) + after_fetch)
        stages = self.fetching, self.stepping, self.finishing
        times = []
        for pipe in {pipe: None for stage in stages for pipe in stage}:
            busy = self.tiles * sum(stage.get(pipe, 0) for stage in stages)
            last = drain - self.finishing.get(pipe, 0)
            if pipe in self.fetching:
                times.append(busy + after_fetch + last)
            else:
                times.append(busy + (fill if pipe in self.stepping else first_tile) + last)
        total = self.preloading + _largest(times) + self.tiles * (self.steps + _RING) * _STEP_CYCLES
        total = total * (1 + sum(map(self._is_transposed, self.mapping.inputs)) / 100)
        for memory, taken in self.room.items():
            room = self.allowance.room(self.target.memory(memory))
            # The smallest tile may do without second copies.
            total = np.where(taken <= np.clip(np.min(taken), room, 2 * room), total, math.inf)
        return total

    def _is_transposed(self, use: MappedOperand) -> bool:
        last = self.mapping.groups[str(use.axes[-1])][-1]
        return use not in self.packed and self.planner.stride(use.loads[0], last.name) != 1

    def _needs(self, use: MappedOperand) -> frozenset[str]:
        """Returns what a link may have to do to an input's tile, beside copying a box."""
        is_whole = use.value == use.loads[0] and all(map(self.mapping.is_exact, self.mapping.groups))
        return frozenset() if use in self.packed or (is_whole and not self._is_transposed(use)) else ANY_BOX

    def _share(self, is_refilled: Grid) -> Grid:
        """Returns how much a buffer counts against the room for one copy: half, if only it needs no second one."""
        return np.where(is_refilled | (len(self.target.pipes) == 1), 1, 0.5)

    def _tile_room(self, use: MappedOperand, memory: str) -> Grid:
        shape = [self.sizes[str(name)] for name in use.axes]
        return _room(self.target.memory(memory), shape, use.access.dtype.itemsize)

    def _feed(self, use: MappedOperand, links: Sequence[Link], stays: Grid) -> Grid:
        """Counts the copy that gives a step an input, and returns its time. That is none where the input `stays`."""
        own, vector = use.operand.memory, self.target.vector.memory
        held, uses = self._kept(use)
        fetches = self.tiles / held / uses
        tiles = np.where(stays, self.steps * held * self._share(fetches > 1), 1)
        self.room[own] = self.room[own] + tiles * self._tile_room(use, own)
        if not links or not links[-1].copy(self._needs(use)):  # the vector unit may have to rearrange it
            self.room[vector] = self.room[vector] + (1 + (own != vector)) * self._tile_room(use, vector)
        if links and self.target.language == "pallas" and use not in self.packed:
            self.room[vector] = self.room[vector] + self._padding_room(use)
        if not links:
            return 0
        link = links[-1]
        size = math.prod(self.lengths[str(name)] for name in use.axes) * use.access.dtype.itemsize
        time = _transfer_cycles(link, size, self._box(use, ())[1])
        if is_gathered_by_rows(self.planner, self.mapping, use):
            row = self.lengths[str(use.axes[-1])] * use.access.dtype.itemsize
            run = use.access.dtype.itemsize if self._is_transposed(use) else row
            time = size / row * (_transfer_cycles(link, row, run) + _STEP_CYCLES)
        later = np.where(stays, (fetches - 1) * held / self.tiles, 1)
        self.stepping[link.pipe] = self.stepping[link.pipe] + later * self.steps * time
        self.preloading = self.preloading + stays * (held * self.steps * time + link.latency)
        return np.where(stays, 0, time)

    def _padding_room(self, use: MappedOperand) -> Grid:
        """Returns how much more than its tile an input takes while it has its array's axes, as short last ones do."""
        load, memory = use.loads[0], self.target.memory(use.operand.memory)
        sizes = {group[-1].name: self.sizes[name] for name, group in self.mapping.groups.items()}
        shape = [_largest([1, *(sizes.get(name, 1) for name in value.variables)]) for value in load.indices]
        return np.maximum(_room(memory, shape, load.dtype.itemsize) - self._tile_room(use, memory.name), 0)

    def _box(self, use: MappedOperand, whole: Group) -> tuple[list[Grid], Grid]:
        """Returns the box that an access covers in a step and in some `whole` loops, and its consecutive bytes."""
        load = use.loads[0]
        if use in self.packed:
            passes = self.planner.extent(*(axis for axis in whole if axis.name in use.value.variables))
            tile = [self.steps if whole == self.mapping.reducing else passes, *(self.sizes[str(n)] for n in use.axes)]
            return tile, math.prod(tile) * load.dtype.itemsize
        counts: dict[str, Grid] = {}
        flat = set[str]()
        for name, group in self.mapping.groups.items():
            size = self.sizes[name]
            is_rows = len(group) > 1 and name in self.mapping.target.axes and name in use.axes
            if is_rows and flat_staging(self.planner, use) and is_consecutive(self.planner, load, group):
                counts[group[-1].name] = size
                flat.add(group[-1].name)
                continue
            wraps: Grid = False
            for n, axis in enumerate(group):
                row = self.planner.extent(*group[n + 1 :])
                is_aligned = (size % row == 0) | (row % size == 0)
                count = np.where(is_aligned, np.ceil(size / row), np.ceil((size - 1) / row) + 1)
                counts[axis.name] = np.where(wraps, self.planner.extent(axis), count)
                wraps = counts[axis.name] > 1
        counts |= {axis.name: self.planner.extent(axis) for axis in whole}
        shape: list[Grid] = []
        run: Grid = load.dtype.itemsize
        is_dense: Grid = True
        for value, side in zip(load.indices[::-1], map(self.planner.number, load.buffer.shape[::-1]), strict=True):
            steps = ((value.coefficient(name), counts[name]) for name in value.variables.intersection(counts))
            span = 1 + sum(side if step is None else abs(step) * (n - 1) for step, n in steps)
            span = span if value.variables & flat else np.minimum(span, side)
            run = run * np.where(is_dense, span, 1)
            is_dense = is_dense & (span == side) & value.variables.isdisjoint(flat)
            shape.insert(0, span)
        # The host packs the boxes of a frozen array even if the vector unit has to convert them.
        return shape, math.prod(shape) * load.dtype.itemsize if load.buffer.name in self.planner.frozen else run

    def _fetch(self, use: MappedOperand, link: Link, level: Grid, feeding: Grid) -> tuple[Grid, Grid]:
        """Counts an input's copies into a memory on its way. Returns the time of one, and the steps that it serves.

        It takes `feeding` cycles more until a step has its part.
        """
        load, memory = use.loads[0], self.target.memory(link.target)
        sliding = sliding_passes(self.mapping)
        boxes = [self._box(use, whole) for whole in ((), sliding, self.mapping.reducing)]
        times = [_transfer_cycles(link, math.prod(shape) * load.dtype.itemsize, run) for shape, run in boxes]
        rooms = [_room(memory, shape, load.dtype.itemsize) for shape, _ in boxes]
        held, uses = self._kept(use)
        time = np.choose(level, [*times, times[-1] * held])
        room = np.choose(level, [*rooms, rooms[-1] * held])
        steps = np.choose(level, [1, self.planner.extent(*sliding), self.steps, self.steps * held * uses])
        count = self.steps / steps
        is_repeated = count * self.tiles > 1
        self.room[memory.name] = self.room[memory.name] + room * self._share(is_repeated)
        self.fetching[link.pipe] = self.fetching[link.pipe] + count * time
        # A copy of the buffer is filled again only when its last use is over.
        copies = np.where(room * _RING <= self.allowance.room(memory), _RING, 2)
        cycle = time + link.latency + feeding + steps * self.step_cycles
        self.fetching[f"buffers of {use.operand.name} in {memory.name}"] = is_repeated * count * cycle / copies
        return time, steps

    def _kept(self, use: MappedOperand) -> tuple[Grid, Grid]:
        """Returns how many tiles' inputs a core must hold to fetch each once, and how often it then uses them."""
        in_batch = any(axis.name in use.value.variables for axis in self.mapping.batch)
        held: Grid = 1
        uses: Grid = 1
        for name, turns in self.turns.items():
            if name in use.axes or (not name and in_batch):
                held = held * np.where(uses > 1, turns, 1)
            else:
                uses = uses * turns
        return held, uses

    def _finish(self, epilogue: Epilogue) -> Grid:
        """Counts all that happens to the results, and returns how long that takes for the last tile."""
        target, results = self.target, self.mapping.target
        own, vector = results.operand.memory, target.vector
        self.room[own] = self.room[own] + self._tile_room(results, own)
        points = math.prod(self.sizes[str(name)] for name in results.axes)
        size = points * results.access.dtype.itemsize
        if epilogue.operations:
            self.room[vector.memory] = self.room[vector.memory] + 2 * self._tile_room(results, vector.memory)
            self.finishing[vector.pipe] = epilogue.operations * size / vector.bytes_per_cycle
            links = target.route(own, vector.memory)
            for link in links:
                self.finishing[link.pipe] = self.finishing[link.pipe] + size / link.bytes_per_cycle
            latency = sum(link.latency for link in links) + vector.latency
            latency += max((self._move(load, vector.memory, GLOBAL) for load in epilogue.writes), default=0)
        else:
            latency = self._move(results.loads[0], own, results.loads[0].buffer.memory)
        slowest = _largest(self.finishing.values())
        strips = result_strips(target, points)
        drain = slowest + (sum(self.finishing.values()) - slowest) / strips + latency
        self.finishing["buffers of results"] = drain * strips / MAX_COPIES / 2
        for load in epilogue.reads:
            self._move(load, GLOBAL, vector.memory)
        return drain

    def _move(self, load: Load, source: str, destination: str) -> int:
        """Counts the copies of one element for each result, and returns their latency."""
        groups = {str(name): self.mapping.groups[str(name)] for name in self.mapping.target.axes}
        sides = [self.sizes[name] for name, group in groups.items() if group[-1].name in load.variables]
        inner = next((group[-1].name for group in reversed(groups.values()) if group[-1].name in load.variables), "")
        is_consecutive = self.planner.stride(load, inner) == 1
        size = math.prod(sides) * load.dtype.itemsize
        links = self.target.route(source, destination)
        for link in links:
            run = (sides[-1] if is_consecutive else 1) * load.dtype.itemsize
            stage = self.fetching if source == GLOBAL else self.finishing
            stage[link.pipe] = stage[link.pipe] + _transfer_cycles(link, size, run)
        return sum(link.latency for link in links)
