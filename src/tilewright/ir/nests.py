"""Builds and reshapes loop nests without changing what runs, or in which order."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from tilewright.ir.bounds import Ranges, simplify, symbolic_bound
from tilewright.ir.buffer import Buffer
from tilewright.ir.conditions import unproven
from tilewright.ir.expr import Load, conjunction, conjuncts
from tilewright.ir.index import ONE, Expr, Index, has_data, index
from tilewright.ir.names import Names
from tilewright.ir.node import find
from tilewright.ir.stmt import Axis, Block, Body, If, Iterator, Leave, Loop, Origin, Stmt, Store, bounds_of, jumps_out
from tilewright.ir.substitute import substitute


def nest(axes: Sequence[Axis], *body: Stmt, origin: Origin | None = None) -> Body:
    """Wraps statements in one loop for each axis, the first one outermost."""
    for axis in reversed(axes):
        body = (Loop((axis,), body, origin=origin or body[0].origin),)
    return body


def perfect_nest(root: Stmt) -> tuple[list[Loop], Body]:
    """Returns the loops from `root` down for as long as each holds only the next, and the innermost one's body."""
    loops: list[Loop] = []
    body: Body = (root,)
    while len(body) == 1 and isinstance(loop := body[0], Loop):
        loops.append(loop)
        body = loop.body
    return loops, body


def axes_of(loops: Iterable[Loop]) -> list[Axis]:
    """Lists the axes of some loops."""
    return [axis for loop in loops for axis in loop.axes]


def unrolled_variables(root: Stmt) -> list[str]:
    """Lists the variables of the unrolled loops at or under a statement."""
    return [name for loop in find(Loop, root) if loop.kind == "unrolled" for name in loop.names]


def unflattened(axes: Sequence[Axis], position: Index) -> dict[str, Index]:
    """Returns the values of some nested loops' variables in the iteration with this number."""
    values = {}
    for axis in axes[:0:-1]:
        divisor = axis.extent if axis.extent.constant is None or axis.extent.offset > 0 else ONE
        values[axis.name] = axis.start + position % divisor
        position //= divisor
    return values | {axes[0].name: axes[0].start + position}


def guarded(body: Body, conditions: Sequence[Expr]) -> Body:
    """Makes statements run only where some conditions hold. These become the predicates of the blocks among them."""
    if not conditions:
        return body

    def guard(node: Stmt) -> Stmt:
        if isinstance(node, Block):
            return replace(node, predicate=conjuncts(*node.predicate, *conditions))
        if isinstance(node, Loop) and not has_data_bounds(node):
            return replace(node, body=guarded(node.body, conditions))
        return If(conjunction(conditions), (node,), origin=node.origin)

    return tuple(map(guard, body))


def has_data_bounds(loop: Loop) -> bool:
    """Tells whether a loop's bounds depend on the contents of memory."""
    return any(has_data(axis.start) or has_data(axis.stop) for axis in loop.axes)


def movable_nest(root: Stmt) -> list[Loop]:
    """Returns the loops of a perfect nest, up to the first that a jump leaves or whose bounds depend on data."""
    return list(takewhile(lambda loop: not has_data_bounds(loop) and not jumps_out(loop), perfect_nest(root)[0]))


def bounding_axis(axis: Axis, over: Ranges, context: Ranges) -> tuple[Axis, tuple[Expr, ...]] | None:
    """Returns an axis whose bounds do not depend on the variables of `over`, and the conditions that cut it back."""
    start, stop = symbolic_bound(axis.start, over, context, False), symbolic_bound(axis.stop, over, context, True)
    if start is None or stop is None:
        return None
    box = Axis(axis.name, simplify(start, context), simplify(stop, context))
    ranges = {**context, **over, axis.name: (box.start, box.stop - 1)}
    return box, unproven(bounds_of([axis]), ranges)


def own_iterators(axes: Iterable[Axis]) -> tuple[Iterator, ...]:
    """Returns an iterator for each axis, with its name and range, that is bound to it."""
    return tuple(Iterator(axis.name, axis.start, axis.stop, index(axis.name)) for axis in axes)


def renamed_copy(body: Body, names: Names, suffix: str) -> Body:
    """Copies statements, with new names for the loops, blocks and temporaries that they define."""
    labels: dict[str, str] = {}
    buffers: dict[str, Buffer] = {}

    def visit(node: Any) -> Any:
        if isinstance(node, Loop | Block):
            fresh = tuple(replace(buffer, name=names.value(f"{buffer.name}_{suffix}")) for buffer in node.temporaries)
            buffers.update((old.name, new) for old, new in zip(node.temporaries, fresh, strict=True))
            node = replace(node, temporaries=fresh)
        if isinstance(node, Loop):
            new = {name: names.value(f"{name}_{suffix}") for name in node.names}
            inner = {name: index(fresh_name) for name, fresh_name in new.items()}
            axes = tuple(replace(substitute(axis, inner), name=new[axis.name]) for axis in node.axes)
            node = replace(node, axes=axes, body=tuple(substitute(child, inner) for child in node.body))
        elif isinstance(node, Block):
            labels[node.name] = names.block(f"{node.name}_{suffix}")
            node = replace(node, name=labels[node.name])
        elif isinstance(node, Leave):
            node = replace(node, block=labels.get(node.block, node.block))
        elif isinstance(node, Load | Store):
            node = replace(node, buffer=buffers.get(node.buffer.name, node.buffer))
        return node.map(visit)

    return tuple(map(visit, body))
