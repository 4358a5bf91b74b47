"""The cache and register model that picks a contraction's tile sizes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewright.auto.contractions import Mapping
from tilewright.auto.planner import FORK_CYCLES, Planner
from tilewright.ir.expr import Load
from tilewright.ir.index import Expr
from tilewright.ir.node import find
from tilewright.ir.stmt import Axis, read_by
from tilewright.targets.tiles import tile_cycles, tile_shapes

_TASK_CYCLES = 200
_L2_SHARE = 0.55
"""How much of the second level cache a packed block may take."""
_FAR_BYTES_PER_CYCLE = 16
"""The bandwidth from beyond the second level cache."""
_MIN_DEPTH = 128


@dataclass(frozen=True)
class Tiling:
    mapping: Mapping
    rows: int
    vectors: int
    """The register tile has `rows` rows of this many vectors."""
    row_tiles: int
    column_tiles: int
    """How many register tiles a task has, each way."""
    cut: int
    """The reducing loops before this one are outside the packed block."""
    depth: int
    """How many iterations of that loop are inside it."""
    parallel: bool
    cycles: float


def _divided(count: int, parts: int) -> int:
    return -(-count // parts)


def is_frozen(planner: Planner, operand: Expr) -> bool:
    return bool(planner.frozen) and read_by(operand) <= planner.frozen


def is_contiguous(planner: Planner, operand: Expr, axes: Sequence[Axis]) -> bool:
    """Whether the operand's loads are consecutive in memory along the last of some fused axes."""
    loads = [load for load in find(Load, operand) if axes[-1].name in load.variables]
    return all(planner.stride(load, axes[-1].name) == 1 for load in loads)


def is_dense(planner: Planner, operand: Expr, axes: Sequence[Axis]) -> bool:
    """Whether they are consecutive along all of them."""
    loads = [load for load in find(Load, operand) if axes[-1].name in load.variables]
    steps = [(axis.name, planner.extent(*axes[n + 1 :])) for n, axis in enumerate(axes)]
    return all(planner.stride(load, name) == step for load in loads for name, step in steps)


def reads_in_place(planner: Planner, mapping: Mapping) -> bool:
    """Whether the broadcast factor can be read where it is: a plain load whose reduction stays on a cache line."""
    scalar = mapping.scalar
    if not isinstance(scalar, Load):
        return not read_by(scalar)
    step = planner.stride(scalar, mapping.reducing[-1].name) * scalar.dtype.itemsize
    return step <= 16 or step * planner.extent(*mapping.reducing) <= planner.target.caches[0] // 2


def is_packed_whole(planner: Planner, mapping: Mapping) -> bool:
    """Whether a broadcast factor that needs packing is packed before the tiles start, rather than by each task."""
    axes = [
        axis for axis in (*mapping.batch, *mapping.rows, *mapping.reducing) if axis.name in mapping.scalar.variables
    ]
    largest = max(math.prod(map(planner.number, load.buffer.shape)) for load in find(Load, mapping.scalar))
    return is_frozen(planner, mapping.scalar) or (not mapping.batch and planner.extent(*axes) <= largest)


def tilings(planner: Planner, mapping: Mapping, threads: int) -> Iterator[Tiling]:
    """The candidates, each with an estimate of its time on this many threads."""
    target, dtype = planner.target, mapping.target.dtype
    lanes, size = target.lanes(dtype), dtype.itemsize
    batch, m, n, k = (
        max(planner.extent(*axes), 1) for axes in (mapping.batch, mapping.rows, mapping.columns, mapping.reducing)
    )

    def compute(shape: tuple[int, int]) -> float:
        return _divided(m, shape[0]) * _divided(n, shape[1] * lanes) * tile_cycles(dtype, *shape)

    frozen = is_frozen(planner, mapping.vector)
    pack = 0 if frozen else (2 / lanes if is_dense(planner, mapping.vector, mapping.columns) else 1)
    gather = 0 if reads_in_place(planner, mapping) or is_frozen(planner, mapping.scalar) else 1
    repeats = gather and not is_packed_whole(planner, mapping)
    spill = 2 / lanes if is_dense(planner, mapping.target, mapping.columns) else 2
    for rows, vectors in sorted(tile_shapes(target), key=compute)[:4]:
        columns = vectors * lanes
        tall, wide = _divided(m, rows), _divided(n, columns)
        for cut, depth, inside in _depths(planner, mapping.reducing):
            passes = _divided(k, inside)
            room = int(target.caches[1] * _L2_SHARE) // (inside * columns * size)
            for column_tiles in _block_sizes(wide, room, threads):
                for row_tiles in _block_sizes(tall, tall, threads)[: 1 if threads == 1 else None]:
                    across, down = _divided(wide, column_tiles), _divided(tall, row_tiles)
                    a, b, c = m * k * size, k * wide * columns * size, m * n * size
                    near = target.caches[1] // 2
                    far = (
                        a * (across if a > near else 1)
                        + b * down
                        + c * (2 * passes - 1 if c // (across * down) > near // 2 else 1)
                    )
                    work = (
                        tall * wide * (k * tile_cycles(dtype, rows, vectors) + passes * (rows * columns * spill + 20))
                    )
                    work += (
                        k * wide * columns * down * pack
                        + m * k * (across if repeats else 1) * gather
                        + far / _FAR_BYTES_PER_CYCLE / 2
                    )
                    work *= 1.02 if inside * rows * size > target.caches[0] // 2 else 1
                    serial = batch * (work + across * down * _TASK_CYCLES)
                    share = _largest_share(batch, (wide, column_tiles), (tall, row_tiles), threads)
                    shared = serial * share + FORK_CYCLES
                    yield Tiling(
                        mapping,
                        rows,
                        vectors,
                        row_tiles,
                        column_tiles,
                        cut,
                        depth,
                        shared < serial,
                        min(serial, shared),
                    )


def _largest_share(batch: int, columns: tuple[int, int], rows: tuple[int, int], threads: int) -> float:
    """The part of the work that the last thread to finish does. Part of a task is lost to uneven speeds."""
    tasks = batch * _divided(*columns) * _divided(*rows)
    task = columns[1] * rows[1] / (batch * columns[0] * rows[0])
    return min(1.0, task * (_divided(tasks, threads) + 0.1))


def _depths(planner: Planner, reducing: Sequence[Axis]) -> Iterator[tuple[int, int, int]]:
    """(loop, its iterations in a block, all the reduction's steps in a block), from the whole reduction down."""
    for cut, axis in enumerate(reducing):
        extent, inner = max(planner.extent(axis), 1), max(planner.extent(*reducing[cut + 1 :]), 1)
        parts = 1
        while True:
            depth = _divided(extent, parts)
            if cut == 0 or depth < extent:
                yield cut, depth, depth * inner
            if depth * inner < 2 * _MIN_DEPTH:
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
