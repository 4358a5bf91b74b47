"""Giving each buffer of a task its footprint's room, twice where that lets its pipes overlap."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.analysis.messages import message
from tilewright.errors import Error
from tilewright.ir.accesses import Access, Context
from tilewright.ir.bounds import Ranges, interval, simplify
from tilewright.ir.buffer import Buffer
from tilewright.ir.expr import Load
from tilewright.ir.footprint import outer_ranges, span
from tilewright.ir.index import ZERO, Index, index
from tilewright.ir.node import find, rewrite
from tilewright.ir.program import MAX_SIZE
from tilewright.ir.stmt import Axis, Loop, Stmt, Store, statements, temporaries_of
from tilewright.ir.substitute import redirect
from tilewright.lower.accelerator.nodes import Room, Serial, Tasks, uses
from tilewright.lower.accelerator.operations import SCRATCH
from tilewright.targets.accelerator import Accelerator


@dataclass
class Place:
    """A buffer's box, in terms of the loops around its declaration."""

    buffer: Buffer
    lows: Sequence[Index]
    extents: Sequence[int]
    loops: Sequence[Axis] = ()
    """Those inside the task."""
    is_shared: bool = False
    """Whether several pipes use it."""
    copies: int = 1


def turn(loops: Sequence[Axis], ranges: Ranges) -> Index | None:
    """0 and 1 by turns, over all iterations of some nested loops. None if they have only one."""
    total, count = ZERO, 1
    for axis in loops:
        extent = max(int(min(interval(axis.extent, ranges)[1], MAX_SIZE)), 1)
        total, count = total * extent + index(axis.name) - axis.start, count * extent
    return simplify(total % 2, ranges) if count > 1 else None


def _side(found: Sequence[Access], axis: int, outer: Ranges, overhangs: bool) -> tuple[Index, int]:
    """Without masked loads, the room must hold all of each box, even what lies outside the buffer."""
    values, length = [(a.indices[axis], a.context.ranges) for a in found], found[0].buffer.shape[axis].offset
    spans = (span(values, given, index(MAX_SIZE)) for given in (outer, {}))
    sides = [(each.low, each.extent.offset) for each in spans if each.extent.offset < MAX_SIZE]
    sides += [(ZERO, length)] * (not overhangs or not sides)
    low, extent = min(reversed(sides), key=lambda side: side[1])
    return low, max(extent, 1)


def _places(tasks: Tasks, own: Sequence[Buffer], context: Context, target: Accelerator) -> Iterator[Place]:
    inner = context.declaring(own)
    found = [use for node in tasks.body for use in uses(node, inner)]
    hidden = temporaries_of(*(node for node in statements(tasks) if isinstance(node, Serial)))
    for buffer in (buffer for buffer in (*own, *temporaries_of(tasks)) if buffer not in hidden):
        if not (mine := [(pipe, access) for pipe, access in found if access.buffer == buffer]):
            continue
        accesses, first = [access for _, access in mine], mine[0][1]
        outer = outer_ranges(first)
        sides = [_side(accesses, axis, outer, target.language == "pallas") for axis in range(len(buffer.shape))]
        loops, is_shared = first.shared_axes[len(context.axes) :], len({pipe for pipe, _ in mine}) > 1
        yield Place(buffer, [low for low, _ in sides], [extent for _, extent in sides], loops, is_shared)
    scratch = [store.buffer for store in find(Store, tasks) if store.buffer.name.startswith(SCRATCH)]
    for buffer in {b.name: b for b in sorted(scratch, key=lambda b: math.prod(n.offset for n in b.shape))}.values():
        yield Place(buffer, (), [math.prod(extent.offset for extent in buffer.shape)])


def place_buffers(tasks: Tasks, own: Sequence[Buffer], context: Context, target: Accelerator) -> dict[str, Place]:
    """`own` are the buffers that exist once in each task, and `context` is that of its body."""
    places = list(_places(tasks, own, context, target))
    for scope in dict.fromkeys(place.buffer.memory for place in places):
        memory, here = target.memory(scope), [place for place in places if place.buffer.memory == scope]
        sizes = [memory.room(place.extents, place.buffer.dtype.itemsize) for place in here]
        if (free := memory.capacity - sum(sizes)) < 0:
            parts = ", ".join(f"{place.buffer.name} takes {size}" for place, size in zip(here, sizes, strict=True))
            origin = next((node.origin for node in statements(*tasks.body) if node.origin), None)
            raise Error(message(f"the buffers overflow {memory.name}", origin, f"Of {memory.capacity} bytes, {parts}."))
        for place, size in sorted(zip(here, sizes, strict=True), key=lambda pair: (-len(pair[0].loops), pair[1])):
            repeats = any(axis.extent.constant != 1 for axis in place.loops)
            if place.is_shared and repeats and size <= free:
                place.copies, free = 2, free - size
    return {place.buffer.name: place for place in places}


def in_rooms(tasks: Tasks, places: Mapping[str, Place], ranges: Ranges, target: Accelerator) -> Tasks:
    """With indices into the rooms."""
    rooms, ends = [], dict[str, int]()
    for name, place in places.items():
        old, size = place.buffer, target.memory(place.buffer.memory).room(place.extents, place.buffer.dtype.itemsize)
        new = Buffer(name, old.dtype, tuple(map(index, (place.copies, *place.extents))), old.memory)
        rooms.append(Room(new, ends.get(old.memory, 0), size * place.copies))
        ends[old.memory] = rooms[-1].address + rooms[-1].size
        slot = (place.copies > 1 and turn(place.loops, ranges)) or ZERO

        def moved(
            at: tuple[Index, ...], new: Buffer = new, slot: Index = slot, lows: Sequence[Index] = place.lows
        ) -> Load:
            return Load(new, (slot, *(value - low for value, low in zip(at, lows, strict=True))))

        tasks = tasks if name.startswith(SCRATCH) else redirect(tasks, name, moved)

    def undeclared(node: Stmt) -> Stmt:
        if not isinstance(node, Loop):
            return node
        return replace(node, temporaries=tuple(buffer for buffer in node.temporaries if buffer.name not in places))

    return replace(rewrite(tasks, undeclared), rooms=tuple(rooms))
