"""Allocating the buffers of a task in the on-chip memories, with double buffering where pipes can then overlap."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.analysis.messages import message
from tilewright.errors import CapacityError
from tilewright.ir.accesses import Access, Context
from tilewright.ir.bounds import Ranges, interval, simplify
from tilewright.ir.buffer import Buffer
from tilewright.ir.expr import Load
from tilewright.ir.footprint import outer_ranges, span
from tilewright.ir.index import ZERO, Index, index
from tilewright.ir.node import find, rewrite
from tilewright.ir.program import MAX_SIZE
from tilewright.ir.stmt import Axis, Loop, Stmt, Store, statements, temporaries_of
from tilewright.ir.substitute import replace_accesses
from tilewright.lower.accelerator.nodes import Allocation, CoreTasks, ScalarCode, pipe_accesses
from tilewright.lower.accelerator.three_address import SCRATCH
from tilewright.targets.accelerator import Accelerator, Memory

MAX_COPIES = 8
"""A small buffer gets up to this many copies, so that enough transfers are under way to hide a link's latency."""
_NAMED_BUFFERS = 6


@dataclass
class BufferPlan:
    """Says which box of a buffer is stored, in terms of the loops around its declaration, and in how many copies."""

    buffer: Buffer
    lows: Sequence[Index]
    extents: Sequence[int]
    loops: Sequence[Axis] = ()
    """The loops around its declaration that lie inside the task."""
    is_shared: bool = False
    """Whether several pipes use it."""
    in_flight: int = 0
    """The most bytes that a link which reaches it has under way, which is its rate times its latency."""
    copies: int = 1


def ring_index(loops: Sequence[Axis], ranges: Ranges, copies: int) -> Index | None:
    """Returns an index that goes round some copies over nested loops, or None if they have only one iteration."""
    total = ZERO
    count = 1
    for axis in loops:
        extent = max(int(min(interval(axis.extent, ranges)[1], MAX_SIZE)), 1)
        total = total * extent + index(axis.name) - axis.start
        count *= extent
    return simplify(total % copies, ranges) if count > 1 else None


def _stored_range(found: Sequence[Access], axis: int, outer: Ranges, overhangs: bool) -> tuple[Index, int]:
    """Returns the start and the length of the part of an axis that must be stored.

    With `overhangs` there are no masked loads, so it must hold all of each box, even what lies outside the buffer.
    """
    values = [(access.indices[axis], access.context.ranges) for access in found]
    spans = (span(values, given, index(MAX_SIZE)) for given in (outer, {}))
    sides = [(each.low, each.extent.offset) for each in spans if each.extent.offset < MAX_SIZE]
    if not overhangs or not sides:
        sides.append((ZERO, found[0].buffer.shape[axis].offset))
    low, extent = min(reversed(sides), key=lambda side: side[1])
    return low, max(extent, 1)


def _buffer_plans(
    tasks: CoreTasks, own: Sequence[Buffer], context: Context, target: Accelerator
) -> Iterator[BufferPlan]:
    inner = context.declaring(own)
    found = [use for node in tasks.body for use in pipe_accesses(node, inner)]
    hidden = temporaries_of(*(node for node in statements(tasks) if isinstance(node, ScalarCode)))
    for buffer in *own, *temporaries_of(tasks):
        mine = [(pipe, access) for pipe, access in found if access.buffer == buffer]
        if buffer in hidden or not mine:
            continue
        accesses = [access for _, access in mine]
        first = accesses[0]
        outer = outer_ranges(first)
        sides = [_stored_range(accesses, axis, outer, target.language == "pallas") for axis in range(len(buffer.shape))]
        loops = first.private_axes[len(context.axes) :]
        pipes = {pipe for pipe, _ in mine}
        links = (n for n in target.links if n.pipe in pipes and target.named(buffer.memory) in (n.source, n.target))
        in_flight = max((link.bytes_per_cycle * link.latency for link in links), default=0)
        lows, extents = [low for low, _ in sides], [extent for _, extent in sides]
        yield BufferPlan(buffer, lows, extents, loops, len(pipes) > 1, in_flight)
    scratch = [store.buffer for store in find(Store, tasks) if store.buffer.name.startswith(SCRATCH)]
    for buffer in {b.name: b for b in sorted(scratch, key=lambda b: math.prod(n.offset for n in b.shape))}.values():
        yield BufferPlan(buffer, (), [math.prod(extent.offset for extent in buffer.shape)])


def plan_buffers(
    tasks: CoreTasks, own: Sequence[Buffer], context: Context, target: Accelerator
) -> dict[str, BufferPlan]:
    """Plans the box and the number of copies of each buffer of a task, and refuses buffers that do not fit.

    `own` are the buffers that exist once in each task, and `context` is that of the task's body.
    """
    places = list(_buffer_plans(tasks, own, context, target))
    for scope in dict.fromkeys(place.buffer.memory for place in places):
        memory = target.memory(scope)
        here = [place for place in places if place.buffer.memory == scope]
        sizes = [memory.room(place.extents, place.buffer.dtype.itemsize) for place in here]
        if (free := memory.capacity - sum(sizes)) < 0:
            raise overflow(tasks, memory, {place.buffer.name: size for place, size in zip(here, sizes, strict=True)})
        order = sorted(zip(here, sizes, strict=True), key=lambda pair: (-len(pair[0].loops), pair[1]))
        for copies in (2, 4, MAX_COPIES) if target.language == "pipes" else (2,):
            for place, size in order:
                repeats = math.prod(axis.extent.constant or MAX_SIZE for axis in place.loops)
                is_wanted = (
                    place.is_shared
                    and repeats > place.copies == copies // 2
                    and size * (copies - 2) <= 4 * place.in_flight
                )
                if is_wanted and (more := size * (copies - place.copies)) <= free:
                    place.copies = copies
                    free -= more
    return {place.buffer.name: place for place in places}


def overflow(tasks: CoreTasks, memory: Memory, sizes: Mapping[str, int]) -> CapacityError:
    """Returns the error for a task whose buffers, which have these sizes, do not fit a memory."""
    largest = sorted(sizes, key=lambda name: -sizes[name])
    parts = [f"{name} takes {sizes[name]}" for name in largest[:_NAMED_BUFFERS]]
    if others := largest[_NAMED_BUFFERS:]:
        parts.append(f"the other {len(others)} take {sum(sizes[name] for name in others)}")
    origin = next((node.origin for node in statements(*tasks.body) if node.origin), None)
    details = f"Of {memory.capacity} bytes, {', '.join(parts)}."
    return CapacityError(message(f"the buffers overflow {memory.name}", origin, details), memory.name, len(sizes))


def allocate_buffers(
    tasks: CoreTasks, places: Mapping[str, BufferPlan], ranges: Ranges, target: Accelerator
) -> CoreTasks:
    """Gives each planned buffer an address, and rewrites its accesses to index the stored box."""
    rooms = []
    ends: dict[str, int] = {}
    # The widest elements come first, so that each buffer is aligned to its own.
    for name, place in sorted(places.items(), key=lambda item: -item[1].buffer.dtype.itemsize):
        old = place.buffer
        size = target.memory(old.memory).room(place.extents, old.dtype.itemsize)
        new = Buffer(name, old.dtype, tuple(map(index, (place.copies, *place.extents))), old.memory)
        rooms.append(Allocation(new, ends.get(old.memory, 0), size * place.copies))
        ends[old.memory] = rooms[-1].address + rooms[-1].size
        slot = ring_index(place.loops, ranges, place.copies) or ZERO

        def moved(
            at: tuple[Index, ...], new: Buffer = new, slot: Index = slot, lows: Sequence[Index] = place.lows
        ) -> Load:
            return Load(new, (slot, *(value - low for value, low in zip(at, lows, strict=True))))

        if not name.startswith(SCRATCH):
            tasks = replace_accesses(tasks, name, moved)

    def undeclared(node: Stmt) -> Stmt:
        if not isinstance(node, Loop):
            return node
        return replace(node, temporaries=tuple(buffer for buffer in node.temporaries if buffer.name not in places))

    return replace(rewrite(tasks, undeclared), rooms=tuple(rooms))
