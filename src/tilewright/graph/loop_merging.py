"""Merges the loops of a kernel that run over adjacent axes of all its arrays, and those axes with them.

A convolution of 1 x 1 on channels last, or a product over a batch of sequences, then is a product of two matrices.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any

from tilewright.ir.accesses import accesses
from tilewright.ir.buffer import Buffer
from tilewright.ir.expr import Load
from tilewright.ir.index import ZERO, Index, index
from tilewright.ir.node import find, rewrite
from tilewright.ir.program import ArrayParameter, Program
from tilewright.ir.stmt import Axis, Loop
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


def with_buffer(program: Program, new: Buffer, indices: Callable[[tuple[Index, ...]], tuple[Index, ...]]) -> Program:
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
    return with_buffer(program, new, lambda at: (*at[:axis], at[axis] * length + at[axis + 1], *at[axis + 2 :]))
