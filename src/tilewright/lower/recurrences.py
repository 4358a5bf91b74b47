"""Shortens the chain of operations for which each iteration of a scalar loop waits.

Above all, an element that the next iteration reads stays in a variable. A C compiler cannot tell that this is safe once
the strides are symbolic.

    for j in range(1, n):                    previous = D[i, 0]
        D[i, j] = f(D[i, j - 1])             for j in range(1, n):
                                                 current = f(previous)
                                                 D[i, j] = current
                                                 previous = current
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import starmap
from typing import Any

from tilewright.ir.buffer import REGISTER
from tilewright.ir.dtypes import is_integer
from tilewright.ir.expr import Junction, Load, Op, Select, can_fail, less
from tilewright.ir.index import has_data, index
from tilewright.ir.names import Names
from tilewright.ir.nests import has_data_bounds
from tilewright.ir.node import Node, find, rewrite, splice
from tilewright.ir.program import Program
from tilewright.ir.stmt import Block, Body, If, Loop, Stmt, Store, map_bodies, read_by, statements
from tilewright.ir.substitute import replace_expr, substitute
from tilewright.lower.carries import assign, new_scalar
from tilewright.lower.multiply_add import FusedProduct


def shorten_recurrences(program: Program) -> Program:
    """Rewrites each serial innermost loop of a flat program."""
    names = Names(program)

    def visit(node: Stmt) -> Stmt:
        if isinstance(node, Loop) and node.kind == "vector":
            return replace(node, body=tuple(_with_totals_held(each, node.name, names) for each in node.body))
        if isinstance(node, Loop) and _is_plain(node):
            return _carried(replace(node, body=tuple(_unfused(each, node) for each in node.body)), names)
        return map_bodies(node, lambda body: splice(body, visit))

    return map_bodies(program, lambda body: splice(body, visit))


def _with_totals_held(node: Stmt, lanes: str, names: Names) -> Stmt:
    """Keeps in a variable the element that each lane updates in a loop. A masked store is slow to reach a load."""
    if not isinstance(node, Loop) or not _is_plain(node):
        return map_bodies(node, lambda body: tuple(_with_totals_held(each, lanes, names) for each in body))
    held = {}
    for target in dict.fromkeys(each.target for each in node.body if isinstance(each, Store)):
        elements = {*find(Load, node), *(store.target for store in find(Store, node))}
        is_alone = all(each == target for each in elements if each.buffer.name == target.buffer.name)
        is_fixed = lanes in target.variables and node.name not in target.variables and not read_by(*target.indices)
        if is_alone and is_fixed and target.buffer.memory != REGISTER and target.buffer not in node.temporaries:
            held[target] = new_scalar(names, f"{target.buffer.name}_held", target.dtype)
    if not held or can_fail(node):
        return node

    def visit(part: Any) -> Any:
        if isinstance(part, Store) and part.target in held:
            return replace(part, buffer=held[part.target].buffer, indices=())
        return held.get(part, part)

    loop = rewrite(node, visit)
    steps = *(assign(own, element) for element, own in held.items()), loop, *starmap(assign, held.items())
    runs = If(less(node.axes[0].start, node.axes[0].stop), steps)
    return Block(names.block("totals"), (), (runs,), temporaries=tuple(each.buffer for each in held.values()))


def _is_plain(loop: Loop) -> bool:
    is_innermost = all(isinstance(node, Store | If) for node in statements(*loop.body))
    return is_innermost and loop.kind == "serial" and len(loop.axes) == 1 and not has_data_bounds(loop)


def _unfused(node: Stmt, loop: Loop) -> Stmt:
    """Rounds the product that a loop adds to one total, since an addition is ready sooner than a multiply-add."""
    match node:
        case Store(_, _, Op(name, (total, FusedProduct(_, factors)))) if loop.name not in total.variables:
            return replace(node, value=Op(name, (total, Op("mul", factors))))
    return node


def _carried(loop: Loop, names: Names) -> Stmt:
    (axis,) = loop.axes
    written = [node.buffer for node in statements(loop) if isinstance(node, Store)]
    # Only a load that every iteration makes is known to lie inside its array in the first one.
    certain = {load for node in loop.body if isinstance(node, Store) for load in certain_loads(node)}
    body = loop.body
    first: list[Store] = []
    last: list[Store] = []
    for store in loop.body:
        if not isinstance(store, Store) or written.count(store.buffer) > 1 or any(map(has_data, store.indices)):
            continue
        earlier = substitute(store.target, {axis.name: index(axis.name) - 1})
        moves = any(value.coefficient(axis.name) for value in store.indices)
        if moves and earlier in certain and store.buffer not in loop.temporaries:
            previous, current = (new_scalar(names, stem, earlier.dtype) for stem in ("previous", "current"))
            body = tuple(
                replace_expr(new, earlier, previous) for node in body for new in _through(current, store, node)
            )
            body = tuple(rewrite(node, partial(_taken_last, previous)) for node in body)
            first.append(assign(previous, substitute(earlier, {axis.name: axis.start})))
            last.append(assign(previous, current))
    if not first:
        return loop
    loop = replace(loop, body=(*body, *last))
    variables = tuple(load.buffer for step in last for load in (step.target, step.value) if isinstance(load, Load))
    return Block(
        names.block("recurrence"), (), (If(less(axis.start, axis.stop), (*first, loop)),), temporaries=variables
    )


def _through(variable: Load, store: Store, node: Stmt) -> Body:
    """Makes a statement pass its value through a variable, if it has the target of `store`."""
    if isinstance(node, Store) and node.target == store.target:
        return assign(variable, node.value), replace(node, value=variable)
    return (node,)


def _taken_last(variable: Load, node: Node) -> Node:
    """Regroups a minimum or maximum of three integers, so that one comparison alone waits for a variable."""
    match node:
        case Op("min" | "max" as name, (Op(inner, (a, b)), c)) if inner == name and is_integer(c.dtype):
            if not can_fail(node):
                a, b, c = sorted((a, b, c), key=lambda operand: variable.buffer.name in read_by(operand))
                return Op(name, (Op(name, (a, b)), c))
    return node


def certain_loads(node: Node) -> Iterator[Load]:
    """Yields the loads that no select or lazy condition may skip."""
    if isinstance(node, Load):
        yield node
    for child in node.children()[: 1 if isinstance(node, Select | Junction) else None]:
        yield from certain_loads(child)
