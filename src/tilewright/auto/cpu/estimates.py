"""The cache and register model of a tiled reduction. It holds only numbers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewright.auto.choices import Features
from tilewright.auto.context import Planner
from tilewright.auto.contraction.mappings import is_dense
from tilewright.auto.cpu.register_tiles import RegisterTile, TileInput, streams

_TASK_CYCLES = 200
_L2_SHARE = 0.55
"""How much of the second level cache a packed block may take."""

_FAR_BYTES_PER_CYCLE = 16
"""The bandwidth from beyond the second level cache."""

_MIN_DEPTH = 128
_MAX_LONG_DEPTH = 2048
"""The terms in one pass of a long sum."""
_DIVISION_CYCLES = 5
"""What it takes to find a row of fused loops."""


@dataclass(frozen=True)
class Blocking:
    row_tiles: int
    column_tiles: int
    """How many tiles a task has, each way."""
    cut: int
    """The steps before this one are outside the packed block."""
    depth: int
    """How many iterations of that step are inside it."""
    parallel: bool
    cycles: float


@dataclass(frozen=True)
class Input:
    wide: bool
    tall: bool
    once: bool
    packed: bool
    can_stay: bool
    frozen: bool
    itemsize: int
    elements: int
    """In one iteration of the batch."""
    packing: float
    """The cycles for each element."""


def divided(count: int, parts: int) -> int:
    return -(-count // parts)


class Estimate:
    def __init__(self, planner: Planner, tile: RegisterTile, threads: int) -> None:
        target, self.caches = tile.mapping.target.value, planner.target.caches
        self.core = planner.target.core
        self.rows, self.columns, self.call_cycles = tile.rows.size, tile.columns.size, tile.member.cycles
        self.batch = math.prod(run.count(planner) for run in tile.batch)
        self.tall, self.wide = tile.rows.count(planner), tile.columns.count(planner)
        self.steps = [run.count(planner) for run in tile.steps]
        self.calls, self.thickness = math.prod(self.steps), math.prod(run.size for run in tile.steps)
        self.most_terms = _MAX_LONG_DEPTH if tile.is_long_sum else math.inf
        self.instances = planner.extent(*(axis for run in tile.runs for axis in run.group))
        self.threads = 1 if tile.overlaps(tile.columns) else threads
        self.free_batch = math.prod(run.count(planner) for run in tile.batch if not tile.overlaps(run))
        self.splits_rows = self.threads > 1 and not tile.overlaps(tile.rows)
        self.is_scattered, count = not is_dense(planner, target, tile.columns.group), self.rows * self.columns
        self.start = count * (4 if self.is_scattered else 2 / planner.target.lanes(target.dtype)) + 20
        """The cycles that a tile spends on each pass. The first one loads nothing."""
        if len(tile.rows.group) > 1 and any(feed.tall and feed.wide for feed in tile.feeds):
            self.start += self.rows * _DIVISION_CYCLES
        self.result_bytes = self.tall * self.wide * count * target.dtype.itemsize
        self.inputs = [self._input(planner, tile, feed) for feed in tile.feeds]
        self.panel, self.strip = (
            self.thickness * size * sum(each.itemsize for each in self.inputs if each.wide == wide)
            for size, wide in ((self.columns, True), (self.rows, False))
        )
        """The bytes that one call reads along the columns, and of its other inputs."""

    def _input(self, planner: Planner, tile: RegisterTile, feed: TileInput) -> Input:
        use, elements = feed.use, self.calls * self.thickness
        elements *= (self.tall * self.rows if feed.tall else 1) * (self.wide * self.columns if feed.wide else 1)
        lanes = planner.target.lanes(use.access.dtype)
        if self.thickness > 1:
            is_fast = not feed.wide and streams(planner, tile, use)
        elif feed.wide:
            is_fast = is_dense(planner, use.value, tile.columns.group)
        else:
            is_fast, lanes = feed.tall and is_dense(planner, use.value, tile.rows.group), min(lanes, self.rows)
        packing = (2 / lanes if is_fast else 1) / (self.batch if feed.once else 1)
        packing *= feed.packed and not feed.frozen
        return Input(
            feed.wide,
            feed.tall,
            feed.once,
            feed.packed,
            feed.can_stay,
            feed.frozen,
            use.access.dtype.itemsize,
            elements,
            packing,
        )

    def _movement(self, passes: int, across: int, down: int) -> tuple[float, int]:
        """The cycles of packing, and the bytes from beyond the second level cache."""
        near, packing = self.caches[1] // 2, 0.0
        far = self.result_bytes * (2 * passes - 1 if self.result_bytes // (across * down) > near // 2 else 1)
        for each in self.inputs:
            size, repeats = each.elements * each.itemsize, (1 if each.tall else down) * (1 if each.wide else across)
            packing += each.elements * each.packing * (1 if each.once else repeats)
            size = min(size, self.result_bytes) if each.wide and each.tall else size  # a window's rows overlap
            far += size * (repeats if each.wide or size > near else 1)
        return packing, far

    def work(self, passes: int = 1, across: int = 1, down: int = 1) -> float:
        """The cycles of one iteration of the batch, in `across` by `down` tasks."""
        packing, far = self._movement(passes, across, down)
        tile = self.calls * self.call_cycles + passes * self.start - 2 * self.rows * self.columns * self.is_scattered
        return self.tall * self.wide * tile + packing + far / _FAR_BYTES_PER_CYCLE / 2

    def _counts(self, row_tiles: int, column_tiles: int, cut: int, depth: int) -> tuple[int, int, int]:
        passes = math.prod(self.steps[:cut]) * divided(self.steps[cut], depth)
        return passes, divided(self.wide, column_tiles), divided(self.tall, row_tiles)

    def inside(self, cut: int, depth: int) -> int:
        """The calls in one block."""
        return depth * math.prod(self.steps[cut + 1 :])

    def blocking(self, row_tiles: int, column_tiles: int, cut: int, depth: int) -> Blocking:
        """Part of a task is lost to uneven speeds."""
        passes, across, down = self._counts(row_tiles, column_tiles, cut, depth)
        work = self.work(passes, across, down) * (
            1.02 if self.inside(cut, depth) * self.strip > self.caches[0] // 2 else 1
        )
        serial = self.batch * (work + across * down * _TASK_CYCLES)
        task = column_tiles * row_tiles / (self.free_batch * self.wide * self.tall)
        shared = (
            serial * min(1.0, task * (divided(self.free_batch * across * down, self.threads) + 0.1))
            + self.core.fork_cycles
        )
        return Blocking(row_tiles, column_tiles, cut, depth, shared < serial, min(serial, shared))

    def best(self) -> Blocking | None:
        """Of those whose packed block fits the second level cache."""
        found = (
            self.blocking(row_tiles, column_tiles, cut, depth)
            for cut, depth in self.depths(2 * _MIN_DEPTH)
            for room in [int(self.caches[1] * _L2_SHARE) // max(self.inside(cut, depth) * self.panel, 1)]
            for column_tiles in _block_sizes(self.wide, room, self.threads)
            for row_tiles in _block_sizes(self.tall, self.tall, self.threads)[: None if self.splits_rows else 1]
        )
        return min(found, key=lambda blocking: blocking.cycles, default=None)

    def depths(self, least: int) -> Iterator[tuple[int, int]]:
        """(step, its iterations in a block), from the whole reduction down to less than `least` terms."""
        for cut, extent in enumerate(self.steps):
            parts = 1
            while True:
                depth = divided(extent, parts)
                if (cut == 0 or depth < extent) and self.inside(cut, depth) * self.thickness <= self.most_terms:
                    yield cut, depth
                if self.inside(cut, depth) * self.thickness < least:
                    return
                if depth == 1:
                    break
                parts = max(parts + 1, math.ceil(parts * 1.4))

    def features(self, blocking: Blocking) -> Features:
        """The instruction, the footprints as shares of the caches, and the traffic for each instance."""
        passes, across, down = self._counts(blocking.row_tiles, blocking.column_tiles, blocking.cut, blocking.depth)
        inside, (packing, far) = self.inside(blocking.cut, blocking.depth), self._movement(passes, across, down)
        calls, tasks, instances = (
            self.batch * self.tall * self.wide * self.calls,
            self.free_batch * across * down,
            max(self.instances, 1),
        )
        return {
            "cycles": blocking.cycles,
            "instances": instances,
            "rows": self.rows,
            "columns": self.columns,
            "call cycles": self.call_cycles * calls / instances,
            "padding": calls * self.rows * self.columns * self.thickness / instances,
            "scattered": self.is_scattered,
            "depth": inside * self.thickness,
            "passes": passes,
            "strip": inside * self.strip / self.caches[0],
            "panel": inside * self.panel / self.caches[0],
            "strips": inside * self.strip * blocking.row_tiles / self.caches[1],
            "panels": inside * self.panel * blocking.column_tiles / self.caches[1],
            "results": self.result_bytes / (across * down) / self.caches[1],
            "packing": self.batch * packing / instances,
            "traffic": self.batch * far / instances,
            "across": across,
            "down": down,
            "parallel": blocking.parallel,
            "tasks": tasks / self.threads,
            "imbalance": divided(tasks, self.threads) * self.threads / tasks,
        }


def _block_sizes(count: int, room: int, threads: int) -> Sequence[int]:
    """Numbers of tiles, up to `room`, that divide `count` evenly into blocks. The largest come first."""
    if room < 1:
        return []
    least = divided(count, room)
    parts = [
        *range(least, least + 2 * threads + 1),
        *(divided(least, threads) * threads * n for n in (1, 2, 3, 4, 6, 8)),
    ]
    return sorted({divided(count, part) for part in parts}, reverse=True)
