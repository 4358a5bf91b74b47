"""Uses liveness to remove dead stores to scalars, and to give loops private copies of those that they do not carry."""

from collections.abc import Mapping, Set
from dataclasses import replace

from tilewright.ir.expr import Load, can_fail
from tilewright.ir.names import Names
from tilewright.ir.node import find
from tilewright.ir.program import Program
from tilewright.ir.stmt import Block, Body, If, Leave, Loop, Stmt, Store, read_by
from tilewright.ir.substitute import replace_accesses


def with_private_scalars(program: Program, needed: Set[str]) -> Program:
    """Privatizes the scalars of a flat program without jumps.

    The last values of the `needed` ones are read after it.
    """
    names = Names(program)
    live = needed | live_before(program.body, frozenset())

    def rewritten(body: Body, live: Set[str]) -> Body:
        result: list[Stmt] = []
        for node in reversed(body):
            if isinstance(node, Store) and not node.indices and node.buffer.name not in live and not can_fail(node):
                continue
            if isinstance(node, If):
                node = replace(node, then=rewritten(node.then, live), otherwise=rewritten(node.otherwise, live))
            elif isinstance(node, Loop):
                carried = live_before((node,), live)
                node = private(replace(node, body=rewritten(node.body, carried)), carried)
            result.insert(0, node)
            live = live_before((node,), live)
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


def live_before(body: Body, live: Set[str], exits: Mapping[str, Set[str]] | None = None) -> Set[str]:
    """Returns the buffers that are live before some statements without a `while`, given those live after them.

    `exits` has those that are live at the end of each block around them.
    """
    exits = exits or {}
    for node in reversed(body):
        match node:
            case Store():
                live = (live if node.indices else live - {node.buffer.name}) | read_by(node)
            case If(condition, then, otherwise):
                live = read_by(condition) | live_before(then, live, exits) | live_before(otherwise, live, exits)
            case Loop():
                live = live | read_by(*node.axes) | (live_before(node.body, frozenset(), exits) - _declared(node))
            case Block():
                live = live_before(node.body, live, {**exits, node.name: live}) - _declared(node)
            case Leave(block):
                live = exits[block]
            case _:
                live = live | read_by(node)
    return live


def _declared(node: Loop | Block) -> set[str]:
    return {buffer.name for buffer in node.temporaries}
