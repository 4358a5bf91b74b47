"""Isolates a tile as a block."""

from dataclasses import replace
from typing import Any

from tilewright.analysis.operands import intrinsic_problem
from tilewright.ir.index import ONE, ZERO
from tilewright.ir.inits import from_anchor
from tilewright.ir.intrinsic import Intrinsic
from tilewright.ir.names import Names
from tilewright.ir.nests import guarded, own_iterators
from tilewright.ir.program import Program
from tilewright.ir.sites import Site
from tilewright.ir.stmt import Axis, Block, Loop, touched_by
from tilewright.ir.substitute import bound_conditions, replace_declaration
from tilewright.schedule.edits import bind_to_loops, blocks_in_scope, decompose_inits, substituted
from tilewright.schedule.handles import find_block, find_loop, movable_loop, refusal, require_movable


def blockize(program: Program, loop: str, last: str | None = None) -> tuple[Program, str]:
    """Wraps a loop in a new block, whose iterators are the enclosing loops, and returns the block.

    With the block `last`, the statements beside the loop are wrapped too, up to the one that holds it. Temporaries that
    only they use become the new block's own.

    Before:
        for i in range(8):
            Y[i] = X[i]

    After s.split("i", 4); s.blockize("i_inner"):
        for i_outer in range(2):
            with tw.block("Y_block"):
                for i_inner in range(4):
                    Y[4 * i_outer + i_inner] = X[4 * i_outer + i_inner]  # Y
    """
    site = movable_loop(program, loop, f"blockize loop {loop}")
    inner = [block for part in _parts(site, last) for block in blocks_in_scope(part)]
    outer = [b.node.name for b in inner if b.node.init and set(from_anchor(b.node, b.loops)) & set(site.loops)]
    site = find_loop(decompose_inits(program, outer), loop)
    name = Names(site.program).block(f"{inner[0].node.name if inner else loop}_block")
    return wrapped(site, name, last), name


def _parts(site: Site[Loop], last: str | None) -> list[Site[Any]]:
    """Returns a loop and the statements after it, up to the one that holds a block."""
    if last is None:
        return [site]
    action = f"blockize loop {site.node.name}"
    path = find_block(site.program, last).path
    end = path[len(site.path) - 1] if len(path) >= len(site.path) else None
    if end is None or end.siblings is not site.siblings or end.position < site.position:
        raise refusal(action, site, f"Block {last} must be in it, or in a later statement beside it.")
    parts = [site.sibling(position) for position in range(site.position, end.position + 1)]
    for part in parts:
        require_movable(part, action)
    return parts


def wrapped(site: Site[Loop], name: str, last: str | None = None) -> Program:
    """Puts a loop into a block of this name, perhaps with the statements up to the block `last`."""
    origin = next((inner.node.origin for inner in site.below(Block)), site.node.origin)
    branches = site.context.conditions[len(site.scope[0].context.conditions) :]
    body = tuple(part.node for part in _parts(site, last))
    owner = site.parent.node if site.parent else site.program
    elsewhere = touched_by(site.replaced(count=len(body))) if last else set()
    declared = getattr(owner, "temporaries", ()) if last else ()
    own = tuple(buffer for buffer in declared if buffer.name in touched_by(*body) - elsewhere)
    program = site.program
    for buffer in own:
        program = replace_declaration(program, buffer.name)
    block = Block(name, own_iterators(site.axes), body, branches, temporaries=own, origin=origin)
    return (find_loop(program, site.node.name) if own else site).replaced(block, count=len(body))


def unwrapped(site: Site[Block]) -> Site[Loop] | None:
    """Replaces a block by its loop. Several statements get a loop of one iteration, as do the block's temporaries."""
    block = site.node
    body = guarded(substituted(block.body, block.bindings), bound_conditions(block))
    inner = [other.node.name for other in site.below(Block)[1:]]
    if not inner or not isinstance(body[0], Loop):
        return None
    loop = body[0]
    if len(body) > 1 or block.temporaries:
        loop = Loop((Axis(Names(site.program).value("once"), ZERO, ONE),), body, temporaries=block.temporaries)
    program = site.replaced(loop)
    for name in inner:
        program = bind_to_loops(program, name).program
    return find_loop(program, loop.name)


def run_on(program: Program, loop: str, intrinsic: Intrinsic) -> Program | None:
    """Has an instruction run a loop, or returns None unless it can do so on the operands as they are."""
    site = find_block(*blockize(program, loop))
    program = site.replaced(replace(site.node, intrinsic=intrinsic))
    return None if intrinsic_problem(find_block(program, site.node.name)) else program
