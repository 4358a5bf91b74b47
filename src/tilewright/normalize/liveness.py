"""Uses liveness to remove dead stores to scalars, and to give loops private copies of those that they do not carry."""

from collections.abc import Set
from dataclasses import replace

from tilewright.ir.expr import Load, can_fail
from tilewright.ir.names import Names
from tilewright.ir.node import find
from tilewright.ir.program import Program
from tilewright.ir.stmt import Body, If, Loop, Stmt, Store, read_by
from tilewright.ir.substitute import replace_accesses


def with_private_scalars(program: Program, needed: Set[str]) -> Program:
    """Privatizes the scalars of a flat program without jumps.

    The last values of the `needed` ones are read after it.
    """
    names = Names(program)
    live = needed | _exposed(program.body, frozenset())

    def rewritten(body: Body, live: Set[str]) -> Body:
        result: list[Stmt] = []
        for node in reversed(body):
            if isinstance(node, Store) and not node.indices and node.buffer.name not in live and not can_fail(node):
                continue
            if isinstance(node, If):
                node = replace(node, then=rewritten(node.then, live), otherwise=rewritten(node.otherwise, live))
            elif isinstance(node, Loop):
                carried = _exposed((node,), live)
                node = private(replace(node, body=rewritten(node.body, carried)), carried)
            result.insert(0, node)
            live = _exposed((node,), live)
        return tuple(result)

    def private(loop: Loop, carried: Set[str]) -> Loop:
        own = {buffer for inner in find(Loop, loop) for buffer in inner.temporaries}
        for buffer in dict.fromkeys(store.buffer for store in find(Store, loop) if not store.indices):
            if buffer.name not in carried and buffer not in own:
                copy = Load(replace(buffer, name=names.value(buffer.name)), ())
                loop = replace_accesses(loop, buffer.name, lambda _, copy=copy: copy)  # type: ignore[misc]
                loop = replace(loop, temporaries=(*loop.temporaries, copy.buffer))
        return loop

    return replace(program, body=rewritten(program.body, live))


def _exposed(body: Body, live: Set[str]) -> Set[str]:
    """Returns the buffers that are live before some statements, given those that are live after them."""
    for node in reversed(body):
        if isinstance(node, Store):
            live = (live if node.indices else live - {node.buffer.name}) | read_by(node)
        elif isinstance(node, If):
            live = read_by(node.condition) | _exposed(node.then, live) | _exposed(node.otherwise, live)
        elif isinstance(node, Loop):
            live = live | read_by(*node.axes) | _exposed(node.body, frozenset())
    return live
