"""Splits off the statements of a lowered program that depend only on frozen arrays, so that they can run once."""

from collections.abc import Callable, Collection, Set
from dataclasses import replace

from tilewright.ir.expr import can_fail
from tilewright.ir.program import Program
from tilewright.ir.stmt import Body, If, Stmt, read_by, temporaries_of
from tilewright.lower.flatten import written_in

Buffers = Callable[..., Set[str]]


def split_packing(
    program: Program, frozen: Collection[str], reads: Buffers = read_by, writes: Buffers = written_in
) -> tuple[Body, Program]:
    """Returns the statements that fill temporaries from frozen arrays alone, and the program without them.

    `reads` and `writes` return the buffers that some statements use, in all ways that the target has.
    """
    if not frozen or program.measured:
        return (), program
    order = _in_order(program.body, reads, writes)
    chosen = [node for node in order if not node.variables and not can_fail(node) and not isinstance(node, If)]
    temporaries = {buffer.name for buffer in program.temporaries if not any(n.variables for n in buffer.shape)}
    while True:
        rest = [node for node in order if not any(node is other for other in chosen)]
        constant = temporaries - writes(*rest)
        kept = []
        for node in chosen:
            known = constant.union(buffer.name for buffer in temporaries_of(node))
            earlier = [other for other in order[: order.index(node)] if other in rest]
            written = writes(node)
            if written <= known and reads(node) <= known.union(frozen) and written.isdisjoint(reads(*earlier)):
                kept.append(node)
        if len(kept) == len(chosen):
            return tuple(kept), replace(program, body=_without(program.body, tuple(kept)))
        chosen = kept


def _without(body: Body, gone: Body) -> Body:
    kept = (node for node in body if not any(node is other for other in gone))
    return tuple(replace(node, then=_without(node.then, gone)) if isinstance(node, If) else node for node in kept)


def _in_order(body: Body, reads: Buffers, writes: Buffers) -> list[Stmt]:
    """Lists the statements of a body. Those of a branch count too, if nothing outside it sees what they write."""
    order: list[Stmt] = []
    for node in body:
        if isinstance(node, If) and not node.condition.variables:
            others = node.condition, *node.otherwise, *(other for other in body if other is not node)
            outside = reads(*others) | writes(*others)
            order.append(replace(node, then=()))
            order += (s if writes(s).isdisjoint(outside) else If(node.condition, (s,)) for s in node.then)
        else:
            order.append(node)
    return order
