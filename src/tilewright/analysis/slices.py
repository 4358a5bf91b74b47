"""Cuts a loop down to what some of its statements need, which is known as a program slice."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright.analysis.dependences import Conflict, Pair, precedes
from tilewright.ir.accesses import Context, accesses_of, by_buffer
from tilewright.ir.calls import HostCall
from tilewright.ir.node import contains, splice
from tilewright.ir.stmt import (
    Block,
    Body,
    Fail,
    Leave,
    Loop,
    Stmt,
    Store,
    bodies,
    jumps_out,
    map_bodies,
    read_by,
    temporaries_of,
    touched_by,
)

Replacement = Callable[[Stmt], Sequence[Stmt] | None]
"""Gives what stands for a statement in a slice, or None if the statement is not one of those that are wanted."""


def sliced(loop: Loop, replacement: Replacement) -> Loop:
    """Keeps of a loop the wanted statements, its `raise`s, and the control flow and own temporaries that these need."""
    private = {buffer.name for buffer in temporaries_of(loop)}
    needed: set[str] = set()

    def pruned(node: Stmt) -> Stmt:
        node = map_bodies(node, lambda body: splice(body, visit))
        if not isinstance(node, Loop | Block):
            return node
        return replace(node, temporaries=tuple(b for b in node.temporaries if b.name in touched_by(*node.body)))

    def visit(node: Stmt) -> Stmt | Body:
        if (new := replacement(node)) is not None:
            return tuple(new)
        if isinstance(node, Store):
            return node if node.buffer.name in needed else ()
        if isinstance(node, Leave | Fail | HostCall):
            return node
        node = pruned(node)
        acts = any(contains(kind, inner) for body in bodies(node) for inner in body for kind in (Store, Fail, HostCall))
        return node if acts or jumps_out(node) else ()

    while not (wanted := private & read_by(result := pruned(loop))) <= needed:
        needed |= wanted
    assert isinstance(result, Loop)
    return result


def flow_into(part: Loop, loop: Loop, context: Context) -> Conflict | None:
    """Finds a value that a loop writes and its slice may read, which keeps the slice from running before the loop."""
    inputs = read_by(part).difference(buffer.name for buffer in temporaries_of(loop))
    for group in by_buffer(access for access in accesses_of(loop, context) if access.buffer.name in inputs).values():
        for write in (access for access in group if access.write):
            for read in (access for access in group if not access.write):
                pair = Pair(write, read, len(context.axes))
                if conflict := pair.conflict(precedes(write.context.time, pair.primed_time(read.context.time))):
                    return conflict
    return None
