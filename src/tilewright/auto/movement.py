"""The movement scheduler: the order, vectors and threads of a copy block's own loops."""

import math
from collections.abc import Sequence

from tilewright.auto.planner import FORK_CYCLES, Planner
from tilewright.errors import ScheduleError
from tilewright.ir.buffer import REGISTER
from tilewright.ir.expr import Load
from tilewright.ir.nests import axes_of
from tilewright.ir.node import find
from tilewright.ir.stmt import Loop
from tilewright.targets.tiles import TILE_TYPES, transposing_copy

_COPIED_BYTES_PER_CYCLE = 8
_STREAM_BYTES = 4096
"""The processor's own prefetching needs about this many consecutive bytes. It is also how far ahead to fetch."""


def schedule_copy(planner: Planner, block: str) -> None:
    s, site = planner.schedule, planner.block(block)
    store = site.node.store
    loops: list[Loop] = []
    assert store
    for outer in site.scope[-2::-1]:
        if not isinstance(outer.node, Loop) or len(outer.node.body) > 1:
            break
        loops.insert(0, outer.node)
    planner.finished.add(block)
    if not loops:
        return
    *others, last = (loop.name for loop in loops)
    sources = find(Load, site.context.inside(site.node).resolve(store.value))
    if REGISTER in (store.buffer.memory, *(load.buffer.memory for load in sources)):
        for name in others:
            s.unroll(name)
        s.vectorize(last)
        return
    # Reading in the source's order keeps its prefetching going; the destination is small or written just once.
    ordered = sorted(others, key=lambda name: -max((planner.stride(load, name) for load in sources), default=0))
    if ordered != others and all(planner.stride(load, last) <= 1 for load in sources):
        s.reorder(*ordered)
        others = ordered
    cycles = planner.extent(*axes_of(loops)) * store.buffer.dtype.itemsize / _COPIED_BYTES_PER_CYCLE
    with planner.attempt() as outcome:
        others = _transpose(planner, block, sources, others, last)
    if outcome.refusal:
        s.vectorize(last)
        for load in dict.fromkeys(sources):
            _prefetch(planner, load, [*others, last])
    if others and len(site.loops) == len(loops) and planner.target.threads > 1 and cycles > 3 * FORK_CYCLES:
        count = next(
            (
                n
                for n in range(1, len(others))
                if planner.extent(*(planner.loop(o).node.axes[0] for o in others[:n])) >= 8 * planner.target.threads
            ),
            len(others),
        )
        s.parallel(s.fuse(*others[:count]) if count > 1 else others[0])


def _transpose(planner: Planner, block: str, sources: Sequence[Load], others: Sequence[str], last: str) -> list[str]:
    """Copies squares of vectors where the source is dense along another loop than the last. Returns the outer loops."""
    s, source = planner.schedule, sources[0] if len(sources) == 1 else None
    along = next((name for name in others if source and planner.stride(source, name) == 1), None)
    if source is None or along is None or planner.stride(source, last) == 1 or source.dtype not in TILE_TYPES:
        raise ScheduleError("it is not a transposition")
    lanes = planner.target.lanes(source.dtype)
    if min(planner.extent(*planner.loop(name).node.axes) for name in (along, last)) < lanes:
        raise ScheduleError("it is smaller than a square of vectors")
    (rows, row), (columns, column) = s.split(along, lanes), s.split(last, lanes)
    outer = [*(name for name in others if name != along), rows, columns]
    s.reorder(*outer, row, column)
    s.vectorize(column)
    square, count = s.blockize(row), len(planner.program.buffers)
    s.tensorize(square, transposing_copy(source.dtype, lanes))
    if len(planner.program.buffers) > count:
        raise ScheduleError("its rows would need a copy of their own")
    planner.finished.add(square)
    return outer


def _prefetch(planner: Planner, load: Load, loops: Sequence[str]) -> None:
    """Fetches ahead along the innermost loop that jumps, where a copy reads short runs of a large array."""
    itemsize, room = load.dtype.itemsize, planner.target.caches[1]
    extents = [planner.extent(*planner.loop(name).node.axes) for name in loops]
    is_large = math.prod(map(planner.number, load.buffer.shape)) * itemsize > room
    if load.buffer not in planner.program.arguments or not is_large or math.prod(extents) * itemsize < room // 32:
        return
    run = 1
    for name, extent in sorted(zip(loops, extents, strict=True), key=lambda loop: planner.stride(load, loop[0])):
        run *= extent if planner.stride(load, name) == run else 1
    jumps = [n for n, name in enumerate(loops[:-1]) if planner.stride(load, name) > run and extents[n] > 1]
    if jumps and run * itemsize < _STREAM_BYTES:
        distance = -(-_STREAM_BYTES // (math.prod(extents[jumps[-1] + 1 :]) * itemsize))
        planner.schedule.prefetch(loops[jumps[-1]], load.buffer.name, distance)
