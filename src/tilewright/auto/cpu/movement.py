"""The movement scheduler: the order, vectors and threads of a copy block's own loops."""

import math
from collections.abc import Sequence

from tilewright.auto.context import Declined, Planner
from tilewright.auto.contraction.direct import direct_cycles, run_directly
from tilewright.auto.contraction.mappings import family_of, fits, is_copy, is_dense, mappings, workload
from tilewright.ir.buffer import REGISTER
from tilewright.ir.expr import Load
from tilewright.ir.nests import axes_of
from tilewright.ir.node import find
from tilewright.ir.stmt import Loop
from tilewright.targets.intrinsics.catalog import copy_intrinsics

_COPIED_BYTES_PER_CYCLE = 8
_SHORT = 8
_PANEL_ROWS = 16
"""So many short runs fill whole cache lines, and so many rows can be read side by side."""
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
    planner.finish(block)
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
        others = _use_instruction(planner, block, [*others, last])
    if outcome.refusal:
        *others, last = _lengthened(planner, block, sources, [*others, last])
        s.vectorize(last)
        for load in dict.fromkeys(sources):
            _prefetch(planner, load, [*others, last])
    if (
        others
        and len(site.loops) == len(loops)
        and planner.target.threads > 1
        and cycles > 3 * planner.target.core.fork_cycles
    ):
        count = next(
            (
                n
                for n in range(1, len(others))
                if planner.extent(*(planner.loop(o).node.axes[0] for o in others[:n])) >= 8 * planner.target.threads
            ),
            len(others),
        )
        s.parallel(s.fuse(*others[:count]) if count > 1 else others[0])


def _use_instruction(planner: Planner, block: str, loops: Sequence[str]) -> list[str]:
    """Uses the first copy instruction that can take both sides where they are. Returns the loops around it."""
    site, target = planner.block(block), planner.target
    nest = workload([site], [axis for axis in site.axes if axis.name in loops])
    assert nest
    for intrinsic in filter(is_copy, (*target.intrinsics, *copy_intrinsics(target, nest.stores[0].buffer.dtype))):
        for mapping in mappings(planner, nest, family_of(intrinsic)):
            if all(fits(planner, use, mapping, mapping.members[0]) for use in mapping.uses):
                count = len(planner.program.buffers)
                with planner.attempt():
                    if math.isfinite(direct_cycles(planner, mapping)):
                        outer = run_directly(planner, [block], loops, mapping)
                        if len(planner.program.buffers) > count:
                            raise Declined("its operands would need copies of their own")
                        return outer
    raise Declined("no copy instruction fits")


def _lengthened(planner: Planner, block: str, sources: Sequence[Load], loops: Sequence[str]) -> list[str]:
    """The loops, changed so that the last one is worth vectorizing."""
    s, site, (*others, last) = planner.schedule, planner.block(block), loops
    assert site.node.store
    target, extent = site.context.inside(site.node).resolve(site.node.store.target), site.axes[-1].extent.constant
    if not others or extent is None or extent >= planner.target.lanes(site.node.store.buffer.dtype) or extent > _SHORT:
        return list(loops)
    group = (*planner.loop(others[-1]).node.axes, site.axes[-1])
    if not site.node.store.buffer.layout and all(
        last in load.variables and is_dense(planner, load, group) for load in (*find(Load, target), *sources)
    ):
        return [*others[:-1], s.shift(s.fuse(others[-1], last), 0)]
    assert isinstance(target, Load)
    if jumping := _panel_loop(planner, target, sources, loops):
        others[others.index(jumping)], inner = s.split(jumping, _PANEL_ROWS)
        s.reorder(*others, inner)
        return [*others, inner, last]
    if planner.extent(*group[:-1]) <= extent:
        return list(loops)
    s.reorder(last, others[-1])
    s.unroll(last)
    return [*others[:-1], others[-1]]


def _panel_loop(planner: Planner, target: Load, sources: Sequence[Load], loops: Sequence[str]) -> str | None:
    """Where short runs are read in order and written far apart: the long loop along which they would be adjacent."""
    *outer, _, last = loops
    run = planner.extent(*planner.loop(last).node.axes)
    if target.buffer.layout or any(planner.stride(load, last) != 1 for load in (target, *sources)):
        return None
    adjacent = (name for name in outer if planner.stride(target, name) == run)
    return next((name for name in adjacent if planner.extent(*planner.loop(name).node.axes) > _PANEL_ROWS), None)


def _prefetch(planner: Planner, load: Load, loops: Sequence[str]) -> None:
    """Fetches ahead along the innermost loop that jumps, where a copy reads short runs of a large array."""
    itemsize, room = load.dtype.itemsize, planner.target.caches[1]
    extents = [planner.extent(*planner.loop(name).node.axes) for name in loops]
    is_large = math.prod(map(planner.number, load.buffer.shape)) * itemsize > room
    is_large &= not planner.runs_once(load)
    if load.buffer not in planner.program.arguments or not is_large or math.prod(extents) * itemsize < room // 32:
        return
    run = 1
    for name, extent in sorted(zip(loops, extents, strict=True), key=lambda loop: planner.stride(load, loop[0])):
        run *= extent if planner.stride(load, name) == run else 1
    jumps = [n for n, name in enumerate(loops[:-1]) if planner.stride(load, name) > run and extents[n] > 1]
    if jumps and run * itemsize < _STREAM_BYTES:
        distance = -(-_STREAM_BYTES // (math.prod(extents[jumps[-1] + 1 :]) * itemsize))
        if distance := planner.pick(loops[jumps[-1]], "prefetch", distance, (0, 2, 4, 8, 16, 32)):
            planner.schedule.prefetch(loops[jumps[-1]], load.buffer.name, distance)
