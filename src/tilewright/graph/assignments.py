"""The program for an array that an operator defines by ordered assignments, such as a cumulative sum."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tilewright.arrays.lazy import ArrayAssignment
from tilewright.arrays.shapes import unclamped
from tilewright.ir.buffer import Buffer
from tilewright.ir.expr import Load
from tilewright.ir.index import ONE, ZERO, index
from tilewright.ir.names import Namespace
from tilewright.ir.nests import nest
from tilewright.ir.node import find
from tilewright.ir.program import ArrayParameter, Program
from tilewright.ir.stmt import Axis, Body, Store
from tilewright.ir.substitute import replace_accesses


def assignments_program(name: str, result: Buffer, parts: Sequence[ArrayAssignment]) -> tuple[Program, list[Buffer]]:
    """Returns the program, whose last parameter is the result, and the buffers that its others stand for."""
    names = Namespace()
    body: Body = ()
    for part in parts:
        if ZERO not in part.shape:
            at = tuple(ZERO if extent == ONE else index(names.new("i")) for extent in part.shape)
            axes = [Axis(own.name, ZERO, unclamped(n)) for own, n in zip(at, part.shape, strict=True) if own.name]
            body += nest(axes, Store(result, tuple(part.target(at)), part.value(at).expr))
    inputs = list(dict.fromkeys(load.buffer for load in find(Load, *body) if load.buffer != result))
    renamed = {buffer: replace(buffer, name=names.new("X")) for buffer in inputs} | {result: replace(result, name="Y")}
    for old, new in renamed.items():
        body = tuple(replace_accesses(statement, old.name, partial(Load, new)) for statement in body)
    return Program(name, tuple(ArrayParameter(buffer.name, buffer) for buffer in renamed.values()), body), inputs
