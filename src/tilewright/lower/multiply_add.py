"""Marks the products that may fuse into an addition: those that are terms of a sum over a loop.

Any other product is rounded first, as in NumPy. Otherwise `z - z.max()` or `a * a - b * b` would not cancel.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewright.ir.expr import Load, Op
from tilewright.ir.interning import immutable
from tilewright.ir.node import find
from tilewright.ir.program import Program
from tilewright.ir.reductions import term_of
from tilewright.ir.stmt import Block, Loop, Stmt, Store, While, map_bodies
from tilewright.lower.flatten import IntrinsicCall
from tilewright.lower.sums import is_apart, other_accesses, split_operands


@immutable
class FusedProduct(Op):
    """Marks a `mul` that need not be rounded before the `add` or `sub` that takes it."""


def mark_fused_products(program: Program) -> Program:
    """Marks the products and the intrinsic calls of a flat program that may fuse."""
    if program.strict:
        return program
    return replace(program, body=tuple(_marked(node, (), {}) for node in program.body))


def _marked(node: Stmt, loops: tuple[Loop | While, ...], depths: Mapping[str, int]) -> Stmt:
    """Marks one statement. `depths` tells how many of the `loops` are around the declaration of each temporary."""

    def is_summed(target: Load, factors: Sequence[Load]) -> bool:
        return _is_summed(target, factors, loops[depths.get(target.buffer.name, 0) :])

    match node:
        case Store(_, _, Op(combiner)) if isinstance(term := term_of(node), Op) and term.name == "mul":
            if is_summed(node.target, find(Load, term)):
                return replace(node, value=Op(combiner, (node.target, FusedProduct("mul", term.operands))))
        case IntrinsicCall():
            totals, factors = split_operands(node)
            return replace(node, may_fuse=bool(totals) and is_summed(totals[0], factors))
    if isinstance(node, Loop | While):
        loops = (*loops, node)
    if isinstance(node, Loop | Block) and node.temporaries:
        depths = {**depths, **{buffer.name: len(loops) for buffer in node.temporaries}}
    return map_bodies(node, lambda body: tuple(_marked(child, loops, depths) for child in body))


def _is_summed(target: Load, factors: Sequence[Load], loops: Sequence[Loop | While]) -> bool:
    """Tells whether a loop keeps adding to the element, while nothing else looks at it."""
    moving = frozenset[str]()
    if target in factors:
        return False
    for loop in reversed(loops):
        axes = loop.axes if isinstance(loop, Loop) else ()
        moving = moving.union(axis.name for axis in axes)
        if not axes or any(axis.name not in target.variables and axis.extent.constant != 1 for axis in axes):
            others = other_accesses(loop).get(target.buffer.name, ())
            return all(other in factors or is_apart(other, target, moving) for other in others)
    return False
