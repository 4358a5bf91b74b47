"""Finds the temporaries of a kernel of which each element is used by one thread only."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.ir.accesses import Context, contexts_of
from tilewright.ir.bounds import simplify
from tilewright.ir.buffer import LOCAL, REGISTER, SHARED, AxisRole, Buffer, Layout, addresses, coordinate
from tilewright.ir.expr import Load
from tilewright.ir.index import ZERO
from tilewright.ir.node import rewrite
from tilewright.ir.stmt import Block, Loop, Store
from tilewright.lower.gpu.nodes import is_collective, is_warp_wide
from tilewright.lower.gpu.threads import ThreadAccess, Threads
from tilewright.lower.storage import stored_indices
from tilewright.targets.gpu import LANE_AXIS


def with_registers(kernel: Loop, context: Context) -> Loop:
    """Puts a temporary in register memory exactly if each thread has a copy of its own.

    One that is asked to be there, but that all threads declare together, needs a stored axis for each axis of threads.
    Those stored axes then take no room.
    """
    threads = Threads(kernel, context)
    uses = threads.uses(kernel, context)
    changed = {}
    for node, where in contexts_of(kernel, context):
        if not isinstance(node, Loop | Block):
            continue
        for buffer in node.temporaries:
            free = threads.free(where.inside(node)) if is_collective(node) else []
            own = [use for use in uses if use.access.buffer == buffer]
            changed[buffer.name] = _private(buffer, own, free) or (
                replace(buffer, memory=LOCAL) if buffer.memory == REGISTER else buffer
            )

    def visit(node: Any) -> Any:
        if isinstance(node, Load | Store) and node.buffer.name in changed:
            return replace(node, buffer=changed[node.buffer.name])
        if isinstance(node, Loop | Block) and node.temporaries:
            return replace(node, temporaries=tuple(changed[buffer.name] for buffer in node.temporaries))
        return node

    return rewrite(kernel, visit)


def _private(buffer: Buffer, uses: Sequence[ThreadAccess], free: Sequence[str]) -> Buffer | None:
    if buffer.memory == SHARED:
        return None
    rank = len(buffer.shape)
    layout = buffer.layout or Layout(tuple(map(coordinate, range(rank))), addresses(rank))
    indices = list(layout.indices)
    for thread in (thread for thread in free if any(use.threads[thread] != ZERO for use in uses)):
        owners = (n for n, role in enumerate(layout.roles) if all(_owns(use, thread, n, role) for use in uses))
        if buffer.memory != REGISTER or (axis := next(owners, None)) is None:
            return None
        indices[axis] = ZERO
    is_same = tuple(indices) == layout.indices
    return replace(buffer, memory=REGISTER, layout=buffer.layout if is_same else Layout(tuple(indices), layout.roles))


def _owns(use: ThreadAccess, thread: str, axis: int, role: AxisRole) -> bool:
    """Tells whether a stored coordinate is the number of the thread."""
    access = use.access
    position = use.threads[thread]
    if position is None:
        return role == "warp" and thread == LANE_AXIS and any(map(is_warp_wide, access.context.blocks))
    return simplify(stored_indices(access.buffer, access.indices)[axis] - position, access.context.ranges) == ZERO
