"""Gives each point of some parallel loops, or each few of them, a thread of its own."""

import math
from collections.abc import Sequence

from tilewright.auto.context import Declined, Planner
from tilewright.auto.contraction.steps import fuse_loops
from tilewright.auto.gpu.measures import (
    by_scatter,
    gpu_of,
    inner_loops,
    max_length,
    power_above,
    vector_length,
)
from tilewright.auto.gpu.movement import cooperate
from tilewright.ir.accesses import Access, by_buffer
from tilewright.ir.buffer import REGISTER, SHARED
from tilewright.ir.footprint import footprint
from tilewright.ir.reductions import reduction_of
from tilewright.ir.sites import Site
from tilewright.ir.stmt import Block, Loop, written_by
from tilewright.ir.substitute import bound_store
from tilewright.targets.gpu import LANE_AXIS, SECTOR_BYTES, WARP

_THREADS = 256
_TILE = 32
"""The side of a tile whose operands are staged in shared memory."""
_MAX_STAGED_BYTES = 16 << 10
_MIN_REUSE = 3
_MIN_VECTOR_POINTS = 1 << 14


def map_points(planner: Planner, nest: str, free: Sequence[str], others: Sequence[str]) -> None:
    """Tiles the `free` loops of a nest's band into blocks of threads, each of which runs the `others`."""
    s = planner.schedule
    order = by_scatter(planner, nest, free)
    across = _second_loop(planner, nest, order)
    if across:
        order.remove(across)
        order.insert(-1, across)
    s.reorder(*order, *others)
    is_staged = across and planner.agrees(nest, "shared memory", True, structural=True)
    if is_staged and planner.succeeds(_in_staged_tiles, planner, order):
        return
    points = max_length(planner, *order)
    threads = min(max(power_above(points // gpu_of(planner).multiprocessors), 2 * WARP), _THREADS)
    threads = planner.pick(nest, "threads", threads, (64, 128, 256, 512))
    run = 1 if inner_loops(planner.loop(order[-1])) else vector_length(planner, order[0], order[-1])
    if run > 1 and planner.agrees(nest, "vectors", points >= _MIN_VECTOR_POINTS):
        order[-1], lanes = s.split(order[-1], run)
        s.vectorize(lanes)
    sizes: list[int] = []
    for name in reversed(order):
        sizes.insert(0, _block_extent(max_length(planner, name), threads // math.prod(sizes), 1 if sizes else WARP))
    outer, inner = s.tile(order, sizes)
    _accumulate_in_registers(planner, inner[-1])
    _bind(planner, nest, outer, inner)


def _bind(planner: Planner, nest: str, outer: Sequence[str], inner: Sequence[str]) -> None:
    planner.note(f"Each point of the loops from {nest} on has a thread, in blocks of {max_length(planner, *inner)}.")
    planner.schedule.bind(fuse_loops(planner, inner), LANE_AXIS)
    planner.schedule.bind(fuse_loops(planner, outer), "blockIdx.x")


def _block_extent(extent: int, room: int, least: int) -> int:
    """Decides how much of a loop goes into one block: all that has room, unless many threads would be idle."""
    if extent <= room:
        return max(extent, 1)
    size = power_above(room + 1) // 2
    while size > least and -extent % size > extent // 8:
        size //= 2
    return size


def _accumulate_in_registers(planner: Planner, loop: str) -> None:
    for site in planner.loop(loop).below(Block):
        store = site.node.store
        inner = [outer.name for outer in site.loops]
        if store and store.indices and reduction_of(store) and loop in inner[:-1]:
            used = bound_store(site.node).target.variables
            at = max([loop, *used.intersection(inner)], key=inner.index)
            if at != inner[-1]:
                with planner.attempt():
                    planner.schedule.reindex(site.node.name, store.buffer.name, at=at, memory=REGISTER)


def _inputs(site: Site[Loop]) -> list[tuple[str, list[Access]]]:
    """Returns each block's reads of each array that the nest leaves unchanged."""
    return [
        (block.node.name, reads)
        for block in site.below(Block)
        if block.node.store
        for name, reads in by_buffer(block.accesses).items()
        if name not in written_by(site.node) and reads[0].indices and all(read.exact for read in reads)
    ]


def _is_strided(planner: Planner, reads: Sequence[Access], lanes: str, rows: str) -> bool:
    load = reads[0].element
    return planner.stride(load, lanes) * load.dtype.itemsize >= SECTOR_BYTES and planner.stride(load, rows) == 1


def _second_loop(planner: Planner, nest: str, order: Sequence[str]) -> str | None:
    """Finds a second loop for a tile: one along which an input is consecutive, or along which a window slides."""
    if max_length(planner, order[-1]) < _TILE // 2:
        return None
    for rows in (name for name in order[-2::-1] if max_length(planner, name) >= _TILE // 2):
        for _, reads in _inputs(planner.loop(nest)):
            places = {value for read in reads for value in read.indices if rows in value.variables}
            has_window = any(value.variables.difference(order, planner.program.hints) for value in places)
            if len(places) > 1 or has_window or _is_strided(planner, reads, order[-1], rows):
                return rows
    return None


def _in_staged_tiles(planner: Planner, order: Sequence[str]) -> None:
    """Gives each block a square tile, and stages in shared memory what it reads across rows or several times."""
    s = planner.schedule
    copies: list[tuple[str, int]] = []
    outer, (*units, rows, lanes) = s.tile(order, [*[1] * (len(order) - 2), _TILE, _TILE])
    site = planner.loop(outer[-1])
    for block, reads in _inputs(site):
        buffer = reads[0].buffer
        spans = footprint(reads, site.inside.ranges)
        count = math.prod(planner.number(span.extent) for span in spans)
        distinct = {read.indices: read.context.axes[len(site.context.axes) + 1 :] for read in reads}
        is_strided = _is_strided(planner, reads, lanes, rows) and count <= _TILE * _TILE
        is_reused = sum(planner.extent(*axes) for axes in distinct.values()) >= _MIN_REUSE * count > _TILE * _TILE
        fits = count * buffer.dtype.itemsize <= _MAX_STAGED_BYTES and not any(span.extent.terms for span in spans)
        if fits and (is_strided or is_reused) and len(copies) < 3:
            copies.append((name := s.cache_read(block, buffer.name, SHARED, outer[-1]), len(spans)))
            if is_strided and len(spans) > 1:
                words = max(4 // buffer.dtype.itemsize, 1)
                s.storage_align(name, -2, 2 * words, words)
            why = "is read across its rows" if is_strided else "is read several times"
            planner.note(f"{buffer.name} {why}, so each block stages its part in shared memory.")
    if not copies:
        raise Declined("nothing is worth staging")
    turns, rows = s.split(rows, _THREADS // _TILE)
    s.reorder(*units, rows, lanes, turns)
    _accumulate_in_registers(planner, turns)
    s.unroll(turns)
    for name, rank in copies:
        cooperate(planner, name, rank, {LANE_AXIS: _THREADS})
    _bind(planner, order[0], outer, [rows, lanes])
