"""Counts the steps and the traffic of a reduction that runs in register tiles, and has the cost model price them.

A task takes a block of results, and goes over it in passes. Each pass packs a panel of the *wide* input, which changes
along the columns, for each column of tiles. A *strip* of rows of the *narrow* input then meets all those panels. So the
panels should stay in the second-level cache and the strip in the first, and everything else streams from further away.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from tilewright.auto import cost
from tilewright.auto.choices import Features
from tilewright.auto.context import Planner
from tilewright.auto.contraction.mappings import is_dense
from tilewright.auto.cpu.register_tiles import RegisterTile, TileInput, scatter_conflicts, streams
from tilewright.auto.cpu.streaming import MAX_OPEN_ROWS, panel_depth, row_grain, streams_weights
from tilewright.ir.expr import Load
from tilewright.ir.stmt import variables_of, written_by
from tilewright.lower.vectorize.widening import WORD_BYTES
from tilewright.targets.base import LINE_BYTES

_MAX_LONG_DEPTH = 2048
"""The most terms in one pass of a long sum, whose accuracy depends on it."""
_SHORTER_PASS_GAIN = 0.99
"""Shorter passes have to take at most this part of the time, since they also need more code."""
_OPEN_COLUMNS_RISK = 1.3
"""Along an axis that may turn out to be short, whole vectors waste more than single rows do."""
_OPEN_ROWS_RISK = 1.08
"""Open rows cost more in a tall tile, whose addresses spill, or if they are fused with other loops."""
_MIN_DEPTH = 64
"""A pass with fewer terms never repays loading and storing the results again."""


@dataclass(frozen=True)
class Blocking:
    """Says how the tiles of a reduction are grouped into tasks and passes."""

    row_tiles: int
    column_tiles: int
    """How many tiles a task has, each way."""
    cut: int
    """The reducing loops before this one count passes."""
    depth: int
    """How many iterations of that loop are in one pass."""
    parallel: bool
    cycles: float
    streams: bool = False
    """Whether a task takes one panel of frozen weights for one pass, and up to `row_tiles`, as `streaming.py` says."""


@dataclass(frozen=True)
class InputTraffic:
    """Holds the numbers about an input that its traffic depends on. The flags are those of `TileInput`."""

    wide: bool
    tall: bool
    packed: bool
    once: bool
    frozen: bool
    can_stay: bool
    call_bytes: int
    """What one call of the instruction reads."""
    bytes: int
    """What all calls of one iteration of the batch read, without repeats along the rows and the columns."""
    distinct_bytes: int
    """Those bytes without the overlaps of a sliding window."""
    sharers: int
    """How many iterations of the batch read the same elements."""
    step_bytes: int
    row_bytes: int
    """How far apart the elements of consecutive steps are where the input lies, and those of consecutive rows."""
    copy_cycles: float
    """The time of the instructions that pack all of `bytes`."""


class TileEstimate:
    """Estimates the time of one register tile under any blocking. It holds only numbers, so the tuner can keep it."""

    def __init__(self, planner: Planner, tile: RegisterTile, threads: int) -> None:
        self.target = planner.target
        self.rows, self.columns = tile.rows.size, tile.columns.size
        self.row_count, self.column_count = tile.rows.count(planner), tile.columns.count(planner)
        self.batch = math.prod(loop.count(planner) for loop in tile.batch)
        self.free_batch = math.prod(loop.count(planner) for loop in tile.batch if not tile.overlaps(loop))
        self.steps = [loop.count(planner) for loop in tile.steps]
        self.calls = math.prod(self.steps)
        self.terms = math.prod(loop.size for loop in tile.steps)
        """How many terms one call adds to each result."""
        self.most_terms = _MAX_LONG_DEPTH if tile.is_long_sum else math.inf
        self.call_cycles = tile.member.cycles
        self.instances = planner.extent(*(axis for loop in tile.runs for axis in loop.group))
        self.threads = 1 if tile.overlaps(tile.columns) else threads
        self.splits_rows = self.threads > 1 and not tile.overlaps(tile.rows)
        self.streams = streams_weights(planner, tile, threads)
        self.has_open_rows = tile.rows.is_open
        self.fixed_batch = math.prod(n.count(planner) for n in tile.batch if not tile.overlaps(n) and not n.is_open)
        self.is_open = tile.rows.is_open or any(loop.is_open for loop in tile.batch)
        limits = (each for each in tile.mapping.workload.conditions if each.variables & planner.program.hints.keys())
        is_cut = tile.rows.is_open or not variables_of(limits).isdisjoint(axis.name for axis in tile.rows.group)
        is_involved = is_cut and (self.rows > MAX_OPEN_ROWS or len(tile.rows.group) > 1) and not self.streams
        self.risk = (_OPEN_COLUMNS_RISK if tile.columns.is_open else 1) * (_OPEN_ROWS_RISK if is_involved else 1)
        """How much longer than at the hinted sizes it is taken to run, when tiles are compared."""
        result = tile.mapping.target.value
        self.is_scattered = not is_dense(planner, result, tile.columns.group)
        self.result_bytes = self.row_count * self.column_count * self.rows * self.columns * result.dtype.itemsize
        outputs = (b for b in planner.program.arguments if b.name in written_by(planner.program))
        self.ends_in_bytes = all(buffer.dtype.itemsize == 1 for buffer in outputs)
        """Whether an epilogue narrows the results so far that a row of a tile is only a part of a cache line."""
        core = self.target.core
        count = self.rows * self.columns
        finding_row = core.division_cycles if len(tile.rows.group) > 1 else 0  # in loops that are fused
        self.load_cycles = count / self.target.lanes(result.dtype) / core.store_ports
        """The time to load the results of a tile, or to store them."""
        if self.is_scattered:
            self.load_cycles = count * (cost.element_cycles(self.target, is_write=True) + finding_row / 2)
            if tile.columns.group and scatter_conflicts(planner, result, tile.columns.group[-1].name):
                self.load_cycles += count * self.target.levels[1].latency
        self.entry_cycles = core.branch_cycles
        if any(each.tall and each.wide for each in tile.feeds):
            self.entry_cycles += self.rows * finding_row
        self.inputs = [self._traffic(planner, tile, each) for each in tile.feeds]
        self.panel = sum(each.call_bytes for each in self.inputs if each.wide)
        self.strip = sum(each.call_bytes for each in self.inputs if not each.wide)
        operands = self.result_bytes + sum(each.distinct_bytes / each.sharers for each in self.inputs)
        self.source = cost.source_level(self.target, self.batch * operands)

    def _traffic(self, planner: Planner, tile: RegisterTile, own: TileInput) -> InputTraffic:
        use, itemsize = own.use, own.use.access.dtype.itemsize
        per_call = self.terms * (self.rows if own.tall else 1) * (self.columns if own.wide else 1)
        elements = per_call * self.calls * (self.row_count if own.tall else 1) * (self.column_count if own.wide else 1)
        lanes: float = self.target.lanes(use.access.dtype)
        if self.terms > 1:
            lanes = _grouped_lanes(planner, tile, own)
        elif own.wide:
            is_transposed = isinstance(use.value, Load) and streams(planner, tile, use) and self.steps[-1] >= lanes
            lanes = lanes if is_dense(planner, use.value, tile.columns.group) else lanes // 4 if is_transposed else 1
        else:
            lanes = min(lanes, self.rows) if own.tall and is_dense(planner, use.value, tile.rows.group) else 1
        step, row = (
            planner.stride(use.loads[0], loop.group[-1].name) * use.value.dtype.itemsize if loop.group else 0
            for loop in (tile.steps[-1], tile.rows)
        )
        sharers = math.prod(loop.count(planner) for loop in tile.batch if not loop.moves(use))
        stored = sum(planner.bytes(load.buffer) for load in use.loads)
        return InputTraffic(
            own.wide,
            own.tall,
            own.packed,
            own.once,
            own.frozen,
            own.can_stay,
            call_bytes=itemsize * (per_call // self.rows if own.wide and own.tall else per_call),
            bytes=elements * itemsize,
            distinct_bytes=min(elements * itemsize, stored * sharers // self.batch),
            sharers=sharers,
            step_bytes=step,
            row_bytes=row,
            copy_cycles=elements / (lanes or 1) / self.target.core.store_ports,
        )

    def inside(self, cut: int, depth: int) -> int:
        """Returns how many calls a tile makes in one pass."""
        return depth * math.prod(self.steps[cut + 1 :])

    def _passes(self, cut: int, depth: int) -> int:
        return math.prod(self.steps[:cut]) * math.ceil(self.steps[cut] / depth)

    def _step_cycles(self, inside: int, row_tiles: int, column_tiles: int) -> float:
        """Estimates one call, together with fetching whatever of its operands has left the first-level cache."""
        target = self.target
        fetching = 0.0
        first, second = target.levels[:2]
        for each in self.inputs:
            if each.wide and not each.packed and not each.tall:
                level = cost.level_holding_runs(target, inside, each.call_bytes * column_tiles, each.step_bytes)
                if level is not first:
                    again = cost.in_lines(each.call_bytes, each.call_bytes) * (row_tiles - 1) / row_tiles
                    fetching += again / level.bytes_per_cycle
            elif each.wide:
                if inside * (self.panel * column_tiles + self.strip) > cost.room(target, 0):
                    fetching += each.call_bytes / second.bytes_per_cycle
            elif not each.packed and cost.runs_conflict(first, self.rows, each.row_bytes):
                fetching += self.rows * LINE_BYTES / second.bytes_per_cycle
            else:
                uses = column_tiles if inside * (self.panel + self.strip) <= first.capacity else 1
                fetching += each.call_bytes / uses / second.bytes_per_cycle
        return cost.overlapped(self.call_cycles, fetching, second)

    def _tile_cycles(self, step_cycles: float, passes: int) -> float:
        """Estimates all tiles of one iteration of the batch. The first pass loads no results."""
        tile = self.calls * step_cycles + passes * self.entry_cycles + (2 * passes - 1) * self.load_cycles
        return self.row_count * self.column_count * tile

    def _movement(self, passes: int, across: int, down: int) -> tuple[float, float]:
        """Estimates the packing and waiting, during which no tile runs, and the streaming that goes on meanwhile."""
        target, far = self.target, self.source.bytes_per_cycle
        near = cost.room(target, 1)
        stays = self.result_bytes / (across * down) <= near / 2
        waiting = self.row_count * self.rows * (across - 1) * LINE_BYTES / far if self.ends_in_bytes else 0.0
        streaming = self.result_bytes * (1 if stays else 2 * passes - 1) / far
        for each in self.inputs:
            readers = (1 if each.tall else down) * (1 if each.wide else across)
            size: float = each.distinct_bytes
            if each.wide and not each.tall and not each.frozen and across > 1:
                size = cost.in_lines(size, each.call_bytes * self.column_count / across)
            # What fits the cache, beside a strip or a panel, is fetched just once by each thread.
            fetches = readers if size > near * 3 / 2 else min(readers, self.threads / each.sharers)
            if each.frozen:
                streaming += size * fetches / far
            elif not each.packed and (each.tall or not each.wide):
                streaming += size * fetches / far
                waiting += self.row_count * passes * fetches * self.source.latency  # until prefetching has caught on
                if size <= target.caches[1] and not each.wide:  # it is still in the cache of the core that wrote it
                    waiting += cost.handover_cycles(target, size * max(min(fetches, self.threads) - 1, 0))
            elif not each.packed:
                waiting += size * fetches / far / 2  # the first strip reads short runs, and hides only half of that
            elif each.once:
                handover = cost.handover_cycles(target, each.bytes) if self.threads > 1 else 0
                waiting += (self._copy_cycles(each, size, each.bytes) + handover) / self.batch
                streaming += each.bytes * fetches / far
            else:
                block = each.bytes / passes / (self.row_count if each.tall else 1) / (across if each.wide else 1)
                waiting += self._copy_cycles(each, size, block) * readers
        return waiting, streaming

    def _copy_cycles(self, traffic: InputTraffic, read_bytes: float, block: float) -> float:
        """Estimates packing an input once, `block` bytes at a time. What is read takes room in the caches too."""
        writing = cost.transfer_cycles(self.target, traffic.bytes, max(2 * block, self.target.caches[0]))
        return max(traffic.copy_cycles, read_bytes / self.source.bytes_per_cycle + writing)

    @cached_property
    def least_rank(self) -> float:
        """Returns a lower bound on the time under any blocking, times the `risk`."""
        packing = sum(
            self._copy_cycles(each, each.distinct_bytes, 0) / (self.batch if each.once else 1)
            for each in self.inputs
            if each.packed and not each.frozen
        )
        return self.risk * self.batch * (self._tile_cycles(self.call_cycles, 1) + packing) / self.threads

    def blocking(self, row_tiles: int, column_tiles: int, cut: int, depth: int, streams: bool = False) -> Blocking:
        """Estimates one blocking, on one thread or on all of them, whichever is faster."""
        passes = self._passes(cut, depth)
        across, down = math.ceil(self.column_count / column_tiles), math.ceil(self.row_count / row_tiles)
        # Tasks that stream weights follow each other along the rows, whose strips thus stay in the cache.
        waiting, streaming = self._movement(passes, math.ceil(self.threads / down) if streams else across, down)
        tiles = self._tile_cycles(self._step_cycles(self.inside(cut, depth), row_tiles, column_tiles), passes)
        each = cost.overlapped(tiles, streaming, self.source) + waiting + across * down * self.target.core.task_cycles
        serial = self.batch * each
        if streams:
            forks = (passes - 1) * self.target.core.fork_cycles
            shared = cost.parallel_cycles(self.target, serial, self.batch * across * down) + forks
            return Blocking(row_tiles, column_tiles, cut, depth, True, shared, streams)
        shared = math.inf
        if self.threads > 1:
            # Threads that work on the same rows of results take the lines at their borders from each other.
            borders = 0 if self.free_batch >= self.threads else min(across, self.threads) - 1
            sharing = cost.handover_cycles(self.target, LINE_BYTES * borders * self.row_count * self.rows * passes)
            task = (serial + self.batch * sharing) * row_tiles * column_tiles / (self.row_count * self.column_count)
            shared = cost.parallel_cycles(self.target, task * across * down, self.free_batch * across * down)
            if self.is_open and self.fixed_batch * across * (1 if self.has_open_rows else down) % self.threads:
                shared += task / self.free_batch / 2  # at other sizes, the tasks do not come out even
        return Blocking(row_tiles, column_tiles, cut, depth, shared < serial, min(serial, shared))

    def best(self) -> Blocking | None:
        """Returns the fastest blocking whose panels fit the second-level cache. Passes get shorter while that helps."""
        if self.streams:
            cut, depth = panel_depth(self.target, self.steps, self.panel, self.most_terms / self.terms)
            sharers = next(each.sharers for each in self.inputs if each.wide)
            grain = row_grain(self.row_count * sharers, self.batch // sharers * self.column_count, self.threads)
            return self.blocking(grain, 1, cut, depth, streams=True)
        best, failures = None, 0
        heights = _block_sizes(self.row_count, 1, self.threads if self.splits_rows else 1)
        for cut, depth in self.depths(_MIN_DEPTH):
            fitting = cost.room(self.target, 1) // max(self.inside(cut, depth) * self.panel, 1)
            if not fitting:
                continue
            widths = _block_sizes(self.column_count, math.ceil(self.column_count / fitting), self.threads)
            found = (self.blocking(height, width, cut, depth) for width in widths for height in heights)
            own = min(found, key=lambda blocking: blocking.cycles)
            if best is None or own.cycles < best.cycles * _SHORTER_PASS_GAIN:
                best = own
            elif (failures := failures + 1) == 2:
                break
        return best

    def depths(self, least: int) -> Iterator[tuple[int, int]]:
        """Yields the `cut` and the `depth` of ever shorter passes, down to the first with under `least` terms."""
        for cut, extent in enumerate(self.steps):
            parts = 1
            while True:
                depth = math.ceil(extent / parts)
                terms = self.inside(cut, depth) * self.terms
                if (cut == 0 or depth < extent) and terms <= self.most_terms:
                    yield cut, depth
                if terms < least:
                    return
                if depth == 1:
                    break
                parts = max(parts + 1, math.ceil(parts * 1.4))

    def features(self, blocking: Blocking) -> Features:
        """Describes a blocking for the tuner: the instruction, footprints as shares of the caches, and traffic."""
        passes = self._passes(blocking.cut, blocking.depth)
        inside = self.inside(blocking.cut, blocking.depth)
        across = math.ceil(self.column_count / blocking.column_tiles)
        down = math.ceil(self.row_count / blocking.row_tiles)
        waiting, streaming = self._movement(passes, across, down)
        first, second = self.target.caches[:2]
        calls = self.batch * self.row_count * self.column_count * self.calls
        tasks = self.free_batch * across * down
        instances = max(self.instances, 1)
        return {
            "cycles": blocking.cycles,
            "instances": instances,
            "rows": self.rows,
            "columns": self.columns,
            "call cycles": self.call_cycles * calls / instances,
            "padding": calls * self.rows * self.columns * self.terms / instances,
            "scattered": self.is_scattered,
            "depth": inside * self.terms,
            "passes": passes,
            "strip": inside * self.strip / first,
            "panel": inside * self.panel / first,
            "strips": inside * self.strip * blocking.row_tiles / second,
            "panels": inside * self.panel * blocking.column_tiles / second,
            "results": self.result_bytes / (across * down) / second,
            "packing": self.batch * waiting / instances,
            "traffic": self.batch * streaming * self.source.bytes_per_cycle / instances,
            "across": across,
            "down": down,
            "parallel": blocking.parallel,
            "tasks": tasks / self.threads,
            "imbalance": math.ceil(tasks / self.threads) * self.threads / tasks,
        }


def _grouped_lanes(planner: Planner, tile: RegisterTile, own: TileInput) -> float:
    """Estimates how many elements are packed in the time of one store, if a call takes several terms of each result."""
    terms = next(loop for loop in tile.steps if loop.size > 1)
    itemsize = own.use.access.dtype.itemsize
    is_consecutive = is_dense(planner, own.use.value, terms.group)
    if is_consecutive and terms is tile.steps[-1] and not own.wide:
        return min(planner.target.lanes(own.use.access.dtype), planner.extent(*terms.group))
    is_window = any(len(at.variables) > 1 for load in own.use.loads for at in load.indices)
    is_plain = len(terms.group) == 1 and not is_window  # a copy with a border has its channels last
    if own.wide and is_plain and is_dense(planner, own.use.value, tile.columns.group):  # rows are interleaved
        return planner.target.vector_bytes / WORD_BYTES
    if is_consecutive and not terms.is_ragged:
        is_transposed = own.wide and isinstance(own.use.value, Load) and terms.size * itemsize == WORD_BYTES
        return (planner.target.vector_bytes / 4 if is_transposed else WORD_BYTES) / itemsize
    return 1 / (planner.target.core.division_cycles if len(terms.group) > 1 else 2)


def _block_sizes(count: int, least_blocks: int, threads: int) -> list[int]:
    """Lists numbers of tiles that divide `count` into even blocks, which threads can share. The largest comes first."""
    parts = [least_blocks]
    if threads > 1:
        rounded = math.ceil(least_blocks / threads) * threads
        parts += [least_blocks + 1, least_blocks + 2, rounded + threads, *(rounded * n for n in (1, 2, 4, 8, 16))]
        parts += [least_blocks * divisor for divisor in range(2, threads) if threads % divisor == 0]
    return sorted({math.ceil(count / part) for part in parts}, reverse=True)
