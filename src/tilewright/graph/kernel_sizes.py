"""Gives a kernel sizes of its own, which are simpler than the graph's, so that its loops have plain extents.

A late layer of an image network then sees its own height, and not a quotient of the input's. Layers that differ only in
such sizes share a kernel.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from itertools import pairwise, permutations
from typing import Any

from tilewright.graph.loop_merging import with_buffer
from tilewright.graph.programs import BoundProgram
from tilewright.ir.accesses import accesses
from tilewright.ir.bounds import simplify, size_ranges
from tilewright.ir.buffer import Buffer
from tilewright.ir.index import ZERO, Compound, Index, evaluate, index
from tilewright.ir.node import find, rewrite
from tilewright.ir.program import Program, Size, SizeParameter
from tilewright.ir.stmt import Loop, Store
from tilewright.ir.substitute import substitute

_REST = "rest of the division"


def with_plain_extents(call: BoundProgram) -> BoundProgram:
    """Lets a size stand for a quotient of itself, wherever the kernel depends on nothing finer."""
    values = dict(zip(call.program.hints, call.sizes, strict=True))
    program = call.program
    extents = dict.fromkeys(extent for buffer in program.buffers.values() for extent in buffer.shape)
    for extent in sorted(extents, key=lambda own: -evaluate(own, program.hints)):
        match extent.terms:
            case [(Compound("//", (Index([(str(name), 1)], shift), Index((), divisor))), 1)]:
                inverse = (index(name) - extent.offset) * divisor - shift + index(_REST)
                if simpler := _with_quotient(program, name, inverse, divisor):
                    hints = program.hints | {name: evaluate(extent, program.hints)}
                    simpler = replace(simpler, sizes=tuple(Size(*pair) for pair in hints.items()))
                    own = values | {name: substitute(extent, values)}
                    return with_plain_extents(replace(call, program=simpler, own_sizes=own))
    return call


def _with_quotient(program: Program, name: str, inverse: Index, divisor: int) -> Program | None:
    """Replaces a size by a multiple of it and a rest, unless the rest then matters."""
    ranges = size_ranges(program) | {_REST: (ZERO, index(divisor - 1))}

    def change(node: Any) -> Any:
        return rewrite(substitute(node, {name: inverse}), lambda n: simplify(n, ranges) if _is_doubtful(n) else n)

    new = _with_sizes_changed(program, change)
    shapes = (extent for buffer in new.buffers.values() for extent in buffer.shape)
    if any(_REST in node.variables for node in (*new.body, *shapes)):
        return None
    return replace(new, requirements=tuple(each for each in new.requirements if _REST not in each.variables))


def _is_doubtful(node: Any) -> bool:
    return isinstance(node, Index) and _REST in node.variables


def with_merged_sizes(call: BoundProgram) -> BoundProgram:
    """Returns a call with one size for each two, such as a batch and a length, that always occur side by side."""
    values = dict(zip(call.program.hints, call.sizes, strict=True))
    for outer, inner in permutations(values, 2):
        if program := _with_one_size(call.program, outer, inner):
            own = values | {inner: values[outer] * values[inner]}
            return with_merged_sizes(replace(call, program=program, own_sizes=own))
    return call


def with_plain_names(call: BoundProgram) -> BoundProgram:
    """Numbers a call's sizes from 0, so that calls which differ only in their names share a kernel."""
    program = call.program
    if not (names := {old: f"n{n}" for n, old in enumerate(program.hints)}):
        return call
    program = replace(
        _with_sizes_changed(program, partial(substitute, values={old: index(new) for old, new in names.items()})),
        sizes=tuple(Size(names[name], hint) for name, hint in program.hints.items()),
    )
    parameters = tuple(SizeParameter(names[own.name]) if own.name in names else own for own in program.parameters)
    own = dict(zip(program.hints, call.sizes, strict=True))
    return replace(call, program=replace(program, parameters=parameters), own_sizes=own)


def _with_sizes_changed(program: Program, change: Callable[[Any], Any]) -> Program:
    """Applies a substitution to a program's shapes, statements and requirements."""
    for old in tuple(program.buffers.values()):
        program = with_buffer(program, replace(old, shape=tuple(map(change, old.shape))), lambda at: at)
    requirements = tuple(replace(each, condition=change(each.condition)) for each in program.requirements)
    return replace(program, body=tuple(map(change, program.body)), requirements=requirements)


def _with_one_size(program: Program, outer: str, inner: str) -> Program | None:
    """Makes `inner` stand for the product of two sizes, if all loops and axes over them are pairs that can merge."""
    extents = index(outer), index(inner)
    pairs = [
        (index(loop.name), index(child.name))
        for loop in find(Loop, program)
        if len(loop.body) == 1 and isinstance(child := loop.body[0], Loop) and not loop.temporaries
        if (loop.axes[0].stop, child.axes[0].stop) == extents
    ]
    merging = {outer, inner}.union(*(value.variables for pair in pairs for value in pair))
    rest = program
    for old in tuple(program.buffers.values()):
        if (axis := next((n for n, pair in enumerate(pairwise(old.shape)) if pair == extents), None)) is not None:
            if any(own.buffer == old and own.indices[axis : axis + 2] not in pairs for own in accesses(program.body)):
                return None
            program = _without_axes(program, old, [axis])
            rest = _without_axes(rest, old, [axis, axis + 1])
    others = [loop.axes[0] for loop in find(Loop, rest) if loop.name not in merging]
    shapes = [extent for buffer in rest.buffers.values() for extent in buffer.shape]
    if not pairs or any(node.variables & merging for node in (*find(Store, rest), *others, *shapes)):
        return None
    outermost = {first.name for first, _ in pairs}
    program = rewrite(program, lambda node: node.body[0] if isinstance(node, Loop) and node.name in outermost else node)
    hints = program.hints | {inner: program.hints[outer] * program.hints[inner]}
    return replace(
        program,
        parameters=tuple(each for each in program.parameters if each.name != outer),
        sizes=tuple(Size(name, hint) for name, hint in hints.items() if name != outer),
        requirements=tuple(each for each in program.requirements if merging.isdisjoint(each.variables)),
    )


def _without_axes(program: Program, old: Buffer, axes: Collection[int]) -> Program:
    def kept(values: tuple[Index, ...]) -> tuple[Index, ...]:
        return tuple(value for axis, value in enumerate(values) if axis not in axes)

    new = replace(old, shape=kept(old.shape))
    return with_buffer(program, new, kept)
