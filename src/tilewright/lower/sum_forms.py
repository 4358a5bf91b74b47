"""Rewrites other spellings of a floating-point sum into a store that adds to its own target."""

from collections import Counter
from dataclasses import replace
from functools import cache

from tilewright.ir.expr import Load, Op, Select, can_fail, const, is_affine
from tilewright.ir.names import Names
from tilewright.ir.node import find
from tilewright.ir.program import Program
from tilewright.ir.reductions import addends, term_of
from tilewright.ir.stmt import Body, If, Loop, Stmt, Store, While, map_bodies, statements, temporaries_of
from tilewright.ir.substitute import replace_accesses
from tilewright.lower.carries import assign, new_scalar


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


def sum_each_lane(program: Program) -> Program:
    """Has the loops inside a vector loop add to a variable of their iteration, in place of a total that all share.

    Unlike the lanes of that total, the variable can be compensated.
    """
    names = Names(program)

    def visit(node: Stmt) -> Stmt:
        if not isinstance(node, Loop) or node.kind != "vector":
            return map_bodies(node, lambda body: tuple(map(visit, body)))
        inner = (
            each for each in statements(*node.body) if isinstance(each, While) or getattr(each, "kind", "") == "serial"
        )
        totals = {store.target: None for store in find(Store, *inner) if term_of(store)}
        for total in totals:
            stores = [store for store in find(Store, node) if store.buffer == total.buffer]
            is_shared = total.variables <= node.variables and total.buffer not in temporaries_of(node)
            is_only_added_to = all(term_of(store) and store.target == total for store in stores)
            if (
                is_shared
                and is_only_added_to
                and sum(load.buffer == total.buffer for load in find(Load, node)) == len(stores)
            ):
                own = new_scalar(names, f"{total.buffer.name}_own", total.dtype)
                body = replace_accesses(node, total.buffer.name, lambda _, own=own: own).body  # type: ignore[misc]
                body = (assign(own, const(-0.0, own.dtype)), *body, assign(total, Op("add", (total, own))))
                node = replace(node, body=body, temporaries=(*node.temporaries, own.buffer))
        return node

    return map_bodies(program, lambda body: tuple(map(visit, body)))
