"""Gives the loops inside a vector loop bounds that all lanes share. A lane that is done earlier jumps out.

while c:                              with block("done"):
    ...                                   for step in range(ENDLESS):
                                              if not c: leave("done")
                                              ...
for k in range(P[i], P[i + 1]):       with block("done"):
    f(k)                                  for step in range(ENDLESS):
                                              if P[i] + step >= P[i + 1]: leave("done")
                                              f(P[i] + step)
"""

from dataclasses import replace
from typing import Any

from tilewright.ir.bounds import Ranges, ranges_of
from tilewright.ir.dtypes import INT64
from tilewright.ir.expr import Op, conjunction, negation
from tilewright.ir.index import ZERO, Expr, Index, data_index, has_data, index
from tilewright.ir.names import Names
from tilewright.ir.nests import bounding_axis, has_data_bounds
from tilewright.ir.node import contains, find, rewrite
from tilewright.ir.stmt import Axis, Block, Body, If, Leave, Loop, Stmt, Store, While
from tilewright.ir.substitute import substitute
from tilewright.lower.carries import assign, new_scalar
from tilewright.lower.flatten import when
from tilewright.lower.vectorize.divergence import divergence_of
from tilewright.lower.vectorize.obstacles import varies

ENDLESS = index(1 << 62)
"""The bound of a loop that only a jump ends."""


def in_lockstep(loop: Loop, ranges: Ranges, names: Names) -> Loop:
    """Rewrites the `while` loops in a vector loop, and the loops whose bounds differ between its lanes."""

    def simpler(node: Any) -> Any:
        match node:
            case If(condition, [*_, Leave()] as then, otherwise) if otherwise:
                return If(condition, then), *otherwise  # No lane waits for the other side.
            case If(condition, then, [*_, Leave()] as otherwise):
                return If(negation(condition), otherwise), *then
            case While(condition, body):
                return _until(negation(condition), names.value("step"), body, names)
        return node

    if contains(While, loop) or contains(Leave, loop):
        loop = rewrite(loop, simpler)
    while inner := _first_uneven(loop):
        loop = _replaced(loop, inner, _evened(inner, loop, ranges, names))
    return loop


def _first_uneven(loop: Loop) -> Loop | None:
    if not (loops := find(Loop, *loop.body)):
        return None
    varying = divergence_of(loop.body, loop.temporaries, loop.name).varying
    return next((inner for inner in loops if varies(inner.axes[0], loop.name, varying)), None)


def _replaced(root: Loop, old: Loop, new: Stmt) -> Loop:
    return rewrite(root, lambda node: new if node is old else node)


def _evened(loop: Loop, vector: Loop, ranges: Ranges, names: Names) -> Stmt:
    """Counts from each lane's own start, except in a triangle, where the lanes can share the variable itself."""
    (axis,) = loop.axes

    def counting_from(start: Index) -> Body:
        return tuple(substitute(node, {axis.name: start + index(axis.name)}) for node in loop.body)

    if not has_data_bounds(loop):
        if vector.name not in axis.extent.variables:
            return replace(loop, axes=(Axis(axis.name, ZERO, axis.extent),), body=counting_from(axis.start))
        if boxed := bounding_axis(axis, ranges_of(vector.axes), ranges):
            return replace(loop, axes=(boxed[0],), body=when(conjunction(boxed[1]), loop.body))
    saved: list[Store] = []

    def on_entry(stem: str, bound: Index) -> Index:
        if not has_data(bound):
            return bound
        saved.append(assign(new_scalar(names, f"{axis.name}_{stem}", INT64), bound))
        return data_index(saved[-1].target)

    start, stop = on_entry("start", axis.start), on_entry("stop", axis.stop)
    body = Block(names.block(axis.name), (), counting_from(start), temporaries=loop.temporaries)
    block = _until(Op("ge", (start + index(axis.name), stop)), axis.name, (body,), names)
    return replace(block, body=(*saved, *block.body), temporaries=tuple(store.buffer for store in saved))


def _until(is_done: Expr, counter: str, body: Body, names: Names) -> Block:
    label = names.block("loop")
    return Block(label, (), (Loop((Axis(counter, ZERO, ENDLESS),), (If(is_done, (Leave(label),)), *body)),))
