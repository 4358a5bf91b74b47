"""Dissolves blocks into guarded statements and calls of intrinsics."""

from dataclasses import replace

from tilewright.analysis.matching import Match, coordinates_at, match
from tilewright.analysis.messages import message
from tilewright.errors import Error
from tilewright.ir.bounds import ranges_of
from tilewright.ir.conditions import project_out, unproven
from tilewright.ir.expr import FALSE, TRUE, Load, conjunction, negation
from tilewright.ir.expr_printer import expr_text
from tilewright.ir.index import ZERO, Expr, index
from tilewright.ir.inits import separate_inits
from tilewright.ir.interning import immutable
from tilewright.ir.intrinsic import STEP, Intrinsic
from tilewright.ir.names import Names
from tilewright.ir.node import N, find, splice
from tilewright.ir.program import Program
from tilewright.ir.stmt import Block, Body, If, Leave, Loop, Stmt, map_bodies, statements, written_by
from tilewright.ir.substitute import substitute
from tilewright.targets.base import Target
from tilewright.targets.gpu import THREAD_LEVEL
from tilewright.targets.intrinsics.catalog import lacking


@immutable
class IntrinsicCall(Stmt):
    """Runs an intrinsic's code, with the element that each of its placeholders stands for."""

    intrinsic: Intrinsic
    elements: tuple[Load, ...]
    may_fuse: bool = False
    """Whether its products are terms of a sum over a loop, and so need not be rounded."""
    values: tuple[Expr, ...] = ()
    """The extents and the scalars, in the order of the intrinsic's `values`."""

    @property
    def arguments(self) -> tuple[Expr, ...]:
        """The values for which `$0` and so on stand in the code of a built-in intrinsic."""
        return ()


@immutable
class Synchronization(Stmt):
    """Only orders other statements, so it is not needed in the first or last iterations of a loop that run none."""


def is_task(loop: Loop) -> bool:
    """Tells whether a CPU shares the iterations of a loop among its threads. It runs a GPU block's threads in turn."""
    return loop.kind in ("parallel", "thread") and loop.thread not in THREAD_LEVEL


def written_in(*roots: Stmt) -> set[str]:
    """Returns the buffers that flat statements write, with those that their intrinsics write."""
    written = set(written_by(*roots))
    for call in find(IntrinsicCall, *roots):
        outputs = written_by(call.intrinsic.meaning)
        uses = zip(call.intrinsic.placeholders, call.elements, strict=True)
        written.update(element.buffer.name for (name, _), element in uses if name in outputs)
    return written


def without_missing_intrinsics(node: N, target: Target) -> N:
    """Makes each instruction that the target lacks run through its meaning, which is its block's own body."""
    if not any(block.intrinsic and lacking(target, block.intrinsic) for block in find(Block, node)):
        return node
    node = map_bodies(node, lambda body: tuple(without_missing_intrinsics(child, target) for child in body))
    if isinstance(node, Block) and node.intrinsic and lacking(target, node.intrinsic):
        return replace(node, intrinsic=None)
    return node


def flatten(program: Program) -> Program:
    """Replaces each block by its guarded body or by a call of its intrinsic, and splits fused serial loops."""
    names = Names(program)

    def body(nodes: Body) -> Body:
        return splice(nodes, visit)

    def visit(node: Stmt) -> Stmt | Body:
        if isinstance(node, Loop) and len(node.axes) > 1 and node.kind not in ("parallel", "thread"):
            inner = replace(node, axes=node.axes[1:])
            kind = "serial" if node.kind == "vector" else node.kind
            node = replace(node, axes=node.axes[:1], body=(inner,), kind=kind, temporaries=())
        if not isinstance(node, Block):
            return map_bodies(node, body)
        # Matching needs the inits where they are.
        inside = _called(node, body(separate_inits(node, names).body), program) if node.intrinsic else body(node.body)
        inside = tuple(substitute(child, node.bindings) for child in inside)
        if node.temporaries or any(isinstance(s, Leave) and s.block == node.name for s in statements(*inside)):
            inside = (Block(node.name, (), inside, temporaries=node.temporaries),)
        return when(conjunction([*node.predicate, *(substitute(c, node.bindings) for c in node.domain)]), inside)

    return replace(program, body=body(program.body))


def when(condition: Expr, then: Body, otherwise: Body = ()) -> Body:
    """Returns a branch, or just one side of it if the condition is a constant."""
    if condition in (TRUE, FALSE):
        return then if condition == TRUE else otherwise
    return (If(condition, then, otherwise),) if then or otherwise else ()


def _called(block: Block, loops: Body, program: Program) -> Body:
    """Runs the instruction where its tile is full, and the block's own loops elsewhere."""
    intrinsic = block.intrinsic
    assert intrinsic
    found = match(block, intrinsic, program.strict, program.fastmath)
    assert isinstance(found, Match)
    elements = []
    for name, position in intrinsic.placeholders:
        corner = (ZERO,) * len(intrinsic.meaning.buffers[name].shape)
        start = intrinsic.operand(name).start
        corner = (*start[:-1], start[-1] + index(STEP)) if start else corner
        elements.append(substitute(found.elements[name], coordinates_at(corner if position is None else position)))
    inner, outer = ranges_of(found.nest.axes), ranges_of(block.iterators)
    whole = conjunction(c for c in found.nest.conditions if c.variables.isdisjoint(inner))
    edges = [*found.nest.assumed, *(c for c in found.nest.conditions if not c.variables.isdisjoint(inner))]
    full = conjunction(negation(project_out(negation(condition), inner, outer)) for condition in edges)
    if intrinsic.lanes > 1 and (partial := unproven([full], outer)):
        problem = f"Its tile is full only if {' and '.join(map(expr_text, partial))}. Try s.pad."
        raise Error(message(f"a warp cannot run a part of block {block.name}", block.origin, problem))
    values = tuple(found.values[name] for name in intrinsic.values)
    call = IntrinsicCall(intrinsic, tuple(elements), False, values, origin=block.origin)
    return when(whole, when(TRUE if intrinsic.lanes > 1 else full, (call,), loops))
