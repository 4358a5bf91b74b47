"""Schedules copies on a CPU: the order, the vectors and the threads of a copy block's own loops."""

import math
from collections.abc import Sequence

from tilewright.auto import cost
from tilewright.auto.context import Declined, Planner
from tilewright.auto.contraction.direct import direct_cycles, run_directly
from tilewright.auto.contraction.mappings import family_of, fits, is_copy, is_dense, mappings, workload
from tilewright.auto.contraction.steps import fuse_loops, order_loops
from tilewright.ir.buffer import REGISTER
from tilewright.ir.expr import Load
from tilewright.ir.nests import axes_of
from tilewright.ir.node import find
from tilewright.ir.stmt import variables_of
from tilewright.ir.substitute import bound_store
from tilewright.lower.vectorize.widening import WORD_BYTES
from tilewright.targets.base import LINE_BYTES, PAGE_BYTES
from tilewright.targets.intrinsics.catalog import copy_intrinsics

_SHORT_RUN = 8
"""An innermost loop of up to so many elements is made longer."""
_PANEL_ROWS = LINE_BYTES // 4
"""So many short runs fill whole cache lines, and so many rows can be read side by side."""


def schedule_copy(planner: Planner, block: str) -> None:
    """Schedules the innermost loops that hold nothing but a copy block."""
    s = planner.schedule
    site = planner.block(block)
    store = bound_store(site.node)
    loops = site.private_loops
    planner.finish(block)
    if not loops:
        return
    *others, last = (loop.name for loop in loops)
    sources = find(Load, store.value)
    if REGISTER in (store.buffer.memory, *(load.buffer.memory for load in sources)):
        for name in others:
            s.unroll(name)
        s.vectorize(last)
        return
    # Reading in the source's order keeps its prefetching going; the destination is small or written just once.
    ordered = planner.by_stride(store.value, others)
    itemsize = store.buffer.dtype.itemsize
    is_word = itemsize < WORD_BYTES == planner.length(last) * itemsize
    is_consecutive = all(planner.stride(load, last) <= 1 for load in sources)
    if is_word and not is_consecutive:  # the words are written side by side
        ordered = planner.by_stride(store.value, others[:-1]) + others[-1:]
    if ordered != others and (is_word or is_consecutive):
        s.reorder(*ordered)
        others = ordered
    is_outermost = len(site.loops) == len(loops)
    with planner.attempt() as outcome:
        others = _use_instruction(planner, block, [*others, last])
    if outcome.refusal:
        *others, last = _lengthened(planner, block, sources, [*others, last])
        s.vectorize(last)
        for load in dict.fromkeys(sources):
            _prefetch(planner, load, [*others, last])
    elif not is_outermost:
        _read_ahead(planner, block, others[:-1] if is_word else others)  # the last counts a single word
    size = planner.extent(*axes_of(loops)) * itemsize
    if others and is_outermost and cost.threads_pay(planner.target, cost.copy_cycles(planner.target, size)):
        s.parallel(fuse_loops(planner, _enough_for_threads(planner, others)))


def _enough_for_threads(planner: Planner, loops: Sequence[str]) -> Sequence[str]:
    """Returns the fewest outer loops that together have enough iterations."""
    outermost = (loops[:count] for count in range(1, len(loops)))
    return next((own for own in outermost if planner.length(*own) >= cost.wanted_tasks(planner.target)), loops)


def _use_instruction(planner: Planner, block: str, loops: Sequence[str]) -> list[str]:
    """Uses the first copy instruction that can take both sides where they are. Returns the loops around it."""
    site = planner.block(block)
    target = planner.target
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


def _read_ahead(planner: Planner, block: str, loops: Sequence[str]) -> None:
    """Has a transposing copy of a large argument finish its rows before it starts others, and prefetch the next."""
    value = bound_store(planner.block(block).node).value
    source = find(Load, value)[0].buffer
    is_large = planner.bytes(source) > cost.room(planner.target, 1) // 2 or variables_of(source.shape)
    if source in planner.program.arguments and is_large and len(loops) > 1:
        rows, along = planner.by_stride(value, loops[-2:])
        with planner.attempt():
            order_loops(planner, block, [rows, along])
            planner.schedule.prefetch(rows, source.name)


def _lengthened(planner: Planner, block: str, sources: Sequence[Load], loops: Sequence[str]) -> list[str]:
    """Changes the loops so that the last one is worth vectorizing, and returns them."""
    s = planner.schedule
    site = planner.block(block)
    (*others, last) = loops
    target = bound_store(site.node).target
    extent = site.axes[-1].extent.constant
    if not others or extent is None or extent > _SHORT_RUN or extent >= planner.target.lanes(target.dtype):
        return list(loops)
    group = (*planner.loop(others[-1]).node.axes, site.axes[-1])
    if not target.buffer.layout and all(
        last in load.variables and is_dense(planner, load, group) for load in (*find(Load, target), *sources)
    ):
        return [*others[:-1], s.shift(s.fuse(others[-1], last), 0)]
    if jumping := _panel_loop(planner, target, sources, loops):
        others[others.index(jumping)], inner = s.split(jumping, _PANEL_ROWS)
        s.reorder(*others, inner)
        return [*others, inner, last]
    if planner.extent(*group[:-1]) <= extent:
        return list(loops)
    fills_words = extent * target.dtype.itemsize == WORD_BYTES and is_dense(planner, target, group)
    if target.buffer.layout or not fills_words:  # otherwise a vector's lanes each store a word
        s.reorder(last, others[-1])
    s.unroll(last)
    return [*others[:-1], others[-1]]


def _panel_loop(planner: Planner, target: Load, sources: Sequence[Load], loops: Sequence[str]) -> str | None:
    """Finds the long loop along which short runs are written side by side, if they are read in another order."""
    *outer, _, last = loops
    run = planner.length(last)
    if target.buffer.layout or any(planner.stride(load, last) != 1 for load in (target, *sources)):
        return None
    adjacent = (name for name in outer if planner.stride(target, name) == run)
    return next((name for name in adjacent if planner.length(name) > _PANEL_ROWS), None)


def _prefetch(planner: Planner, load: Load, loops: Sequence[str]) -> None:
    """Fetches a page ahead along the innermost loop that jumps, where a copy reads short runs of a large array."""
    itemsize = load.dtype.itemsize
    room = planner.target.caches[1]
    extents = [planner.length(name) for name in loops]
    is_large = planner.bytes(load.buffer) > room and not planner.runs_once(load)
    if load.buffer not in planner.program.arguments or not is_large or math.prod(extents) * itemsize < room // 32:
        return
    run = 1
    for name, extent in sorted(zip(loops, extents, strict=True), key=lambda loop: planner.stride(load, loop[0])):
        run *= extent if planner.stride(load, name) == run else 1
    jumps = [n for n, name in enumerate(loops[:-1]) if planner.stride(load, name) > run and extents[n] > 1]
    if jumps and run * itemsize < PAGE_BYTES:
        distance = -(-PAGE_BYTES // (math.prod(extents[jumps[-1] + 1 :]) * itemsize))
        if distance := planner.pick(loops[jumps[-1]], "prefetch", distance, (0, 2, 4, 8, 16, 32)):
            planner.schedule.prefetch(loops[jumps[-1]], load.buffer.name, distance)
