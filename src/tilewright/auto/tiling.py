"""The cache and register model that picks a reduction's instruction and tile sizes."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tilewright.auto.feeds import Feed, Tile, streams, tile_of
from tilewright.auto.mappings import Mapping, is_dense
from tilewright.auto.planner import FORK_CYCLES, Planner
from tilewright.targets.families import Member

_TASK_CYCLES = 200
_L2_SHARE = 0.55
"""How much of the second level cache a packed block may take."""

_FAR_BYTES_PER_CYCLE = 16
"""The bandwidth from beyond the second level cache."""

_MIN_DEPTH = 128
_DIVISION_CYCLES = 5
"""What it takes to find a row of fused loops."""

_MEMBERS = 4
_TILES = 12
"""How many sizes of each instruction, and how many tiles in all, are worth a closer look."""


@dataclass(frozen=True)
class Tiling:
    tile: Tile
    row_tiles: int
    column_tiles: int
    """How many tiles a task has, each way."""
    cut: int
    """The steps before this one are outside the packed block."""
    depth: int
    """How many iterations of that step are inside it."""
    parallel: bool
    cycles: float


def _divided(count: int, parts: int) -> int:
    return -(-count // parts)


def best_tilings(planner: Planner, mappings: Iterable[Mapping], threads: int) -> list[Tiling]:
    """The best tiling of each promising tile, the fastest first."""
    tiles = []
    for mapping in mappings:
        extents = {name: max(planner.extent(*group), 1) for name, group in mapping.groups.items()}

        def compute(member: Member, extents: dict[str, int] = extents) -> float:
            return math.prod(_divided(n, member.extents[name]) for name, n in extents.items()) * member.cycles

        tiles += [tile_of(planner, mapping, member) for member in sorted(mapping.members, key=compute)[:_MEMBERS]]
    models = sorted((_Model(planner, tile) for tile in tiles), key=lambda model: model.batch * model.work(1, 1, 1))
    best = (min(model.tilings(threads), key=lambda tiling: tiling.cycles, default=None) for model in models[:_TILES])
    return sorted(filter(None, best), key=lambda tiling: tiling.cycles)


class _Model:
    def __init__(self, planner: Planner, tile: Tile) -> None:
        self.planner, self.tile, target = planner, tile, tile.mapping.target
        self.batch = math.prod(run.count(planner) for run in tile.batch)
        self.tall, self.wide = tile.rows.count(planner), tile.columns.count(planner)
        self.steps = [run.count(planner) for run in tile.steps]
        self.calls, self.thickness = math.prod(self.steps), math.prod(run.size for run in tile.steps)
        lanes = planner.target.lanes(target.value.dtype)
        is_scattered, count = (
            not is_dense(planner, target.value, tile.columns.group),
            tile.rows.size * tile.columns.size,
        )
        self.start = count * (4 if is_scattered else 2 / lanes) + 20
        self.first = -2 * count * is_scattered
        """The cycles of a tile's each pass, and what its first one, which loads nothing, adds to these."""
        if len(tile.rows.group) > 1 and any(feed.tall and feed.wide for feed in tile.feeds):
            self.start += tile.rows.size * _DIVISION_CYCLES
        self.result_bytes = self.tall * tile.rows.size * self.wide * tile.columns.size * target.value.dtype.itemsize
        self.feeds = [(feed, self._elements(feed), self._packing(feed)) for feed in tile.feeds]

    def _elements(self, feed: Feed) -> int:
        """In one iteration of the batch."""
        rows, columns = self.tall * self.tile.rows.size, self.wide * self.tile.columns.size
        return self.calls * self.thickness * (rows if feed.tall else 1) * (columns if feed.wide else 1)

    def _packing(self, feed: Feed) -> float:
        """The cycles for each element."""
        planner, tile, use = self.planner, self.tile, feed.use
        if not feed.packed or feed.frozen:
            return 0
        if feed.wide and self.thickness == 1:
            is_fast = is_dense(planner, use.value, tile.columns.group)
        else:
            is_fast = not feed.wide and self.thickness > 1 and streams(planner, tile, use)
        return (2 / planner.target.lanes(use.access.dtype) if is_fast else 1) / (self.batch if feed.once else 1)

    def work(self, passes: int, across: int, down: int) -> float:
        """The cycles of one iteration of the batch, in `across` by `down` tasks."""
        near = self.planner.target.caches[1] // 2
        work = self.tall * self.wide * (self.calls * self.tile.member.cycles + passes * self.start + self.first)
        far = self.result_bytes * (2 * passes - 1 if self.result_bytes // (across * down) > near // 2 else 1)
        for feed, elements, packing in self.feeds:
            size, repeats = elements * feed.use.access.dtype.itemsize, 1 if feed.tall else down
            repeats *= 1 if feed.wide else across
            work += elements * packing * (1 if feed.once else repeats)
            if feed.wide and feed.tall:
                size = min(size, self.result_bytes) if self.tile.member.make is None else size
            far += size * (repeats if feed.wide or size > near else 1)
        return work + far / _FAR_BYTES_PER_CYCLE / 2

    def tilings(self, threads: int) -> Iterator[Tiling]:
        """Each with an estimate of its time on this many threads."""
        tile, caches = self.tile, self.planner.target.caches
        threads = 1 if tile.overlaps(tile.columns) else threads
        free = math.prod(run.count(self.planner) for run in tile.batch if not tile.overlaps(run))
        panel, strip = (
            self.thickness * run.size * sum(f.use.access.dtype.itemsize for f in tile.feeds if f.wide == wide)
            for run, wide in ((tile.columns, True), (tile.rows, False))
        )
        for cut, depth, inside in _depths(self.steps, self.thickness):
            passes = math.prod(self.steps[:cut]) * _divided(self.steps[cut], depth)
            room = int(caches[1] * _L2_SHARE) // max(inside * panel, 1)
            for column_tiles in _block_sizes(self.wide, room, threads):
                for row_tiles in _block_sizes(self.tall, self.tall, threads)[
                    : 1 if threads == 1 or tile.overlaps(tile.rows) else None
                ]:
                    across, down = _divided(self.wide, column_tiles), _divided(self.tall, row_tiles)
                    work = self.work(passes, across, down) * (1.02 if inside * strip > caches[0] // 2 else 1)
                    serial = self.batch * (work + across * down * _TASK_CYCLES)
                    share = _largest_share(free, (self.wide, column_tiles), (self.tall, row_tiles), threads)
                    shared = serial * share + FORK_CYCLES
                    yield Tiling(tile, row_tiles, column_tiles, cut, depth, shared < serial, min(serial, shared))


def _largest_share(batch: int, columns: tuple[int, int], rows: tuple[int, int], threads: int) -> float:
    """The part of the work that the last thread to finish does. Part of a task is lost to uneven speeds."""
    tasks = batch * _divided(*columns) * _divided(*rows)
    task = columns[1] * rows[1] / (batch * columns[0] * rows[0])
    return min(1.0, task * (_divided(tasks, threads) + 0.1))


def _depths(steps: Sequence[int], thickness: int) -> Iterator[tuple[int, int, int]]:
    """(step, its iterations in a block, all calls of the instruction in a block), from the whole reduction down."""
    for cut, extent in enumerate(steps):
        inner, parts = math.prod(steps[cut + 1 :]), 1
        while True:
            depth = _divided(extent, parts)
            if cut == 0 or depth < extent:
                yield cut, depth, depth * inner
            if depth * inner * thickness < 2 * _MIN_DEPTH:
                return
            if depth == 1:
                break
            parts = max(parts + 1, math.ceil(parts * 1.4))


def _block_sizes(count: int, room: int, threads: int) -> list[int]:
    """Numbers of tiles, up to `room`, that divide `count` evenly into blocks. The largest come first."""
    if room < 1:
        return []
    least = _divided(count, room)
    parts = [
        *range(least, least + 2 * threads + 1),
        *(_divided(least, threads) * threads * n for n in (1, 2, 3, 4, 6, 8)),
    ]
    return sorted({_divided(count, part) for part in parts}, reverse=True)
