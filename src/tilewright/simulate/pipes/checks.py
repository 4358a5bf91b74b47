"""Checking tasks and instructions against a machine's description, and timing the instructions."""

import math
from itertools import pairwise

from tilewright.ir.expr import Load
from tilewright.ir.index import Index
from tilewright.ir.node import find
from tilewright.lower.accelerator.boxes import copy_needs, flat_offset
from tilewright.lower.accelerator.nodes import CoreTasks, Instruction
from tilewright.lower.accelerator.useful_work import points_of
from tilewright.simulate.pipes.execution import Execution
from tilewright.simulate.pipes.memory import AcceleratorFault
from tilewright.targets.accelerator import Accelerator, Link, VectorUnit


def check_allocations(tasks: CoreTasks, target: Accelerator) -> None:
    """Checks that a task's buffers are aligned, do not overlap, and fit their memories."""
    for scope in {room.buffer.memory for room in tasks.rooms}:
        memory = target.memory(scope)
        rooms = sorted((room for room in tasks.rooms if room.buffer.memory == scope), key=lambda room: room.address)
        for room, following in pairwise([*rooms, None]):
            assert room
            size = room.copies * memory.room([n.offset for n in room.buffer.shape[1:]], room.buffer.dtype.itemsize)
            if room.address + size > (following.address if following else memory.capacity):
                raise AcceleratorFault(
                    f"{room.buffer.name} overflows {following.buffer.name if following else memory.name}"
                )
            if room.address % memory.alignment:
                raise AcceleratorFault(f"{room.buffer.name} is not aligned to {memory.alignment} bytes")


def check_instruction(node: Instruction, scalars: frozenset[str], target: Accelerator) -> None:
    """Checks that an instruction's link or unit exists, reaches its operands, and can make its accesses."""
    place, store = node.place, node.store
    loads = [load for load in find(Load, store.value) if load.buffer.name not in scalars]
    memories = {target.named(load.buffer.memory) for load in (store.target, *loads)}
    if isinstance(place, Link):
        needs = copy_needs(store, node.axes, node.conditions)
        if needs is None or place != target.link(loads[0].buffer.memory, store.buffer.memory):
            raise AcceleratorFault(
                f"{node.name} into {store.buffer.name} needs a link that {target.name} does not have"
            )
        if not any(copy.name == node.name and all(getattr(copy, need) for need in needs) for copy in place.copies):
            raise AcceleratorFault(f"{node.name} on {place} cannot make the copy into {store.buffer.name}")
    elif isinstance(place, VectorUnit):
        if place != target.vector or memories != {place.memory}:
            raise AcceleratorFault(
                f"the {place.name} unit has no link to {min(memories - {target.vector.memory}, default='it')}"
            )
    elif place not in target.units or memories - {own.memory for each in place.intrinsics for own in each.operands}:
        raise AcceleratorFault(f"the {place.name} unit has no link to the operands of {node.name}")
    elif node.name != "clear":
        for load in store.target, *loads:
            sides = target.memory(load.buffer.memory).tile(load.dtype.itemsize)
            if any(
                not _starts_at(value, side, node) for value, side in zip(load.indices[::-1], sides[::-1], strict=False)
            ):
                raise AcceleratorFault(f"{node.name} starts in the middle of a fractal of {load.buffer.name}")


def _starts_at(value: Index, multiple: int, node: Instruction) -> bool:
    corner = value - value.part(node.names)
    return corner == value or not any(n % multiple for n in (corner.offset, *(factor for _, factor in corner.terms)))


def cycles(done: Execution, target: Accelerator) -> int:
    """Returns for how many cycles an instruction keeps its pipe busy."""
    node = done.node
    place = node.place
    loads = [node.store.target, *find(Load, node.store.value)]
    size = max(load.dtype.itemsize for load in loads)
    if isinstance(place, Link):
        return math.ceil(_moved(done, loads, size, place.burst) / place.bytes_per_cycle)
    if isinstance(place, VectorUnit):
        return math.ceil(_moved(done, loads, size, target.memory(place.memory).row_bytes) / place.bytes_per_cycle)
    if intrinsic := next((each for each in place.intrinsics if each.name == node.name), None):
        calls = done.points / points_of(intrinsic)
        return math.ceil((calls if intrinsic.extents else math.ceil(calls)) * intrinsic.cycles)
    return 1


def _moved(done: Execution, loads: list[Load], size: int, unit: int) -> int:
    """Returns the bytes moved, with each run that is contiguous in all buffers rounded up to a multiple of `unit`."""
    places = [flat_offset(load, done.node.axes) for load in loads]
    run = 1
    for name, extent in reversed(list(zip(done.node.names, done.extents, strict=True))):
        if all(place.coefficient(name) in (0, run) for place in places):
            run *= extent
    return done.points // run * math.ceil(run * size / unit) * unit
