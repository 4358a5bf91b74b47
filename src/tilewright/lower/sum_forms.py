"""Rewrites other spellings of a floating-point sum into a store that adds to its own target."""

from collections import Counter
from dataclasses import replace
from functools import cache

from tilewright.ir.expr import Load, Select, can_fail, is_affine
from tilewright.ir.node import find
from tilewright.ir.program import Program
from tilewright.ir.reductions import addends, term_of
from tilewright.ir.stmt import Body, If, Stmt, Store, map_bodies


def expose_sums(program: Program) -> Program:
    """Turns `Y = a if k == 0 else Y + b` into a branch, so that the addition is a statement of its own."""

    def visit(node: Stmt) -> Stmt:
        if isinstance(node, Store) and isinstance(value := node.value, Select) and is_affine(value.condition):
            then, otherwise = replace(node, value=value.then), replace(node, value=value.otherwise)
            if term_of(then) or term_of(otherwise):
                return If(value.condition, (then,), (otherwise,))
        return map_bodies(node, lambda body: tuple(map(visit, body)))

    return replace(program, body=tuple(map(visit, program.body)))


def forward_sums(program: Program) -> Program:
    """Turns `T = Y + a; Y = T` into `Y = Y + a`, if nothing else reads `T`."""
    arguments = {buffer.name for buffer in program.arguments}
    reads = cache(lambda: Counter(load.buffer.name for load in find(Load, program)))

    def visit(body: Body) -> Body:
        result: list[Stmt] = []
        for node in body:
            match node, result[-1:]:
                case Store(), [Store(buffer) as first] if node.value == first.target and buffer.name not in arguments:
                    merged = replace(node, value=first.value)
                    if addends(merged) and not can_fail(first.target) and reads()[buffer.name] == 1:
                        result[-1] = merged
                        continue
            result.append(map_bodies(node, visit))
        return tuple(result)

    return map_bodies(program, visit)
