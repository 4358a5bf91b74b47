"""Appends in place to an input that a stream carries, such as a key-value cache, instead of rewriting it.

The input becomes the first part of a buffer with room to spare. A routine writes the new part behind it, and the
output becomes a longer part of the same buffer.
"""

from collections.abc import Mapping

from tilewright.arrays.lazy import ArrayAssignment, compute
from tilewright.arrays.shapes import Indices, replaced
from tilewright.arrays.terms import Term
from tilewright.graph.values import Graph, Value
from tilewright.ir.bounds import simplify
from tilewright.ir.expr import Load, at_least
from tilewright.ir.index import Index, index
from tilewright.runtime.growth import Growth


def growths_of(graph: Graph, inputs: Mapping[str, Value], carried: Mapping[str, Value]) -> dict[str, Growth]:
    """Finds the inputs that their `carried` values only extend, and declares a size for the room that each has left."""
    found = {}
    spares: dict[Index, str] = {}
    for name, present in carried.items():
        axis = _growing_axis(graph, inputs[name], present)
        if axis is not None and list(carried.values()).count(present) == 1:
            length = present.shape[axis]
            found[name] = Growth(axis, length, spares.setdefault(length, f"spare{len(spares)}"))
    for length, spare in spares.items():
        graph.sizes.new(spare, graph.sizes.hint(length))
    return found


def _growing_axis(graph: Graph, past: Value, present: Value) -> int | None:
    """Returns the axis along which an output extends an input, if it has that input as its first part."""
    if present.formula is None or present.combiner or present.guard or past in graph.shape_inputs:
        return None
    if past.rank != present.rank or not present.size.variables.issubset(graph.sizes.given):
        return None
    axes = [axis for axis in range(past.rank) if past.shape[axis] != present.shape[axis]]
    if len(axes) != 1 or not graph.sizes.proves(at_least(present.shape[axes[0]], past.shape[axes[0]])):
        return None
    first_part = simplify(present.at(past.own), {**graph.sizes.ranges, **past.ranges})
    return axes[0] if first_part == Load(past.buffer, past.own) else None


def append_in_place(graph: Graph, past: Value, present: Value, growth: Growth) -> tuple[Value, Value]:
    """Rewrites both values as parts of one buffer. Returns that as the new input, and as it is after a run."""
    axis = growth.axis
    seen = past.shape[axis]
    graph.label = past.label
    before = graph.add(None, replaced(past.shape, axis, growth.length + index(growth.spare)), past.dtype)
    graph.label = present.label
    graph.operator = "append"

    def place(at: Indices) -> Indices:
        return replaced(at, axis, at[axis] + seen)

    new = compute(replaced(past.shape, axis, growth.length - seen), lambda at: Term(present.at(place(at))))
    after = graph.assemble(before.shape, past.dtype, lambda _: [ArrayAssignment(new.shape, place, new.broadcast)])
    after.overwrites = before
    past.formula = Load(before.buffer, past.own)
    present.formula = Load(after.buffer, present.own)
    return before, after
