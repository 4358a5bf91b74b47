"""Merges the loops of a kernel that run over adjacent axes of all its arrays, and those axes with them.

A convolution of 1 x 1 on channels last, or a product over a batch of sequences, then is a product of two matrices.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from itertools import pairwise, permutations
from typing import Any

from tilewright.graph.programs import BoundProgram
from tilewright.ir.accesses import accesses
from tilewright.ir.buffer import Buffer
from tilewright.ir.expr import Load
from tilewright.ir.index import ZERO, Index, index
from tilewright.ir.node import find, rewrite
from tilewright.ir.program import ArrayParameter, Program, Size, SizeParameter
from tilewright.ir.stmt import Axis, Loop, Store
from tilewright.ir.substitute import replace_accesses, replace_declaration, substitute


def with_merged_loops(program: Program) -> Program:
    """Returns a program that does the same to the same memory. One with several nests or open sizes is left alone."""
    if len(program.body) > 1 or len(program.parameters) > len(program.inputs):
        return program
    for outer in find(Loop, program):
        inner, *others = outer.body
        is_pair = isinstance(inner, Loop) and not others and not outer.temporaries
        if is_pair and (merged := _merged(program, outer.name, inner.axes[0])):  # type: ignore[attr-defined]
            return with_merged_loops(merged)
    return program


def with_merged_sizes(call: BoundProgram) -> BoundProgram:
    """Returns a call with one size for each two, such as a batch and a length, that always occur side by side."""
    values = dict(zip(call.program.hints, call.sizes, strict=True))
    for outer, inner in permutations(values, 2):
        if program := _with_one_size(call.program, outer, inner):
            own = values | {inner: values[outer] * values[inner]}
            return with_merged_sizes(replace(call, program=program, own_sizes=own))
    return call


def with_plain_names(call: BoundProgram, measured: Collection[str]) -> BoundProgram:
    """Numbers a call's `measured` sizes from 0, so that calls which differ only in these share a kernel."""
    program = call.program
    names = {old: f"measured{n}" for n, old in enumerate(name for name in program.hints if name in measured)}
    if not names:
        return call
    renamed = partial(substitute, values={old: index(new) for old, new in names.items()})
    for old in tuple(program.buffers.values()):
        program = _with_buffer(program, replace(old, shape=tuple(map(renamed, old.shape))), lambda at: at)
    program = replace(
        program,
        parameters=tuple(SizeParameter(names[own.name]) if own.name in names else own for own in program.parameters),
        body=tuple(map(renamed, program.body)),
        sizes=tuple(Size(names.get(name, name), hint) for name, hint in program.hints.items()),
        requirements=tuple(replace(each, condition=renamed(each.condition)) for each in program.requirements),
    )
    return replace(call, program=program, own_sizes=dict(zip(program.hints, call.sizes, strict=True)))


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
    return _with_buffer(program, new, kept)


def _with_buffer(program: Program, new: Buffer, indices: Callable[[tuple[Index, ...]], tuple[Index, ...]]) -> Program:
    """Replaces the parameter or the temporary of the same name, and the indices of its elements."""
    parameters = tuple(ArrayParameter(new.name, new) if own.name == new.name else own for own in program.parameters)
    program = replace_accesses(program, new.name, lambda at: Load(new, indices(at)))
    return replace(replace_declaration(program, new.name, new), parameters=parameters)


def _merged(program: Program, outer: str, inner: Axis) -> Program | None:
    """Merges a loop with the one inside it, unless an index would need a division then."""
    places = {
        (access.buffer.name, axis)
        for access in accesses(program.body)
        for axis, (first, second) in enumerate(pairwise(access.indices))
        if first.coefficient(outer) and second.coefficient(inner.name)
    }
    if len(dict(places)) < len(places) or not dict(places).keys() <= {buffer.name for buffer in program.inputs}:
        return None
    for name, axis in sorted(places):
        program = _with_merged_axes(program, program.buffers[name], axis)
    for value in find(Index, program):
        factors = dict(value.terms)  # the indices inside its data come by themselves
        is_divided = any(atom.form != "data" for atom in value.compounds) and value.variables & {outer, inner.name}
        if is_divided or factors.get(outer, 0) != factors.get(inner.name, 0) * inner.extent.offset:
            return None

    def visit(node: Any) -> Any:
        if not isinstance(node, Loop) or node.name != outer:
            return node
        (loop,) = node.body
        assert isinstance(loop, Loop)
        body = tuple(substitute(each, {outer: ZERO, inner.name: index(outer)}) for each in loop.body)
        return Loop((Axis(outer, ZERO, node.axes[0].extent * inner.extent),), body, temporaries=loop.temporaries)

    return rewrite(program, visit)


def _with_merged_axes(program: Program, old: Buffer, axis: int) -> Program:
    """Makes one axis of a parameter out of one and the next."""
    length = old.shape[axis + 1]
    new = Buffer(old.name, old.dtype, (*old.shape[:axis], old.shape[axis] * length, *old.shape[axis + 2 :]))
    return _with_buffer(program, new, lambda at: (*at[:axis], at[axis] * length + at[axis + 1], *at[axis + 2 :]))
