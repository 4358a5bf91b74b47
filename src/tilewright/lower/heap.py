"""Gives memory to the buffers of a CPU's lowered program whose shapes depend on data.

Each has a block of the heap for each thread, which only grows until the call ends. So a kernel frees nothing, and
making an array in a loop usually costs one comparison.
"""

from collections.abc import Mapping
from typing import Any

from tilewright.ir.arguments import argument_strides, dense_strides
from tilewright.ir.buffer import Buffer
from tilewright.ir.expr import Failure
from tilewright.ir.index import Index
from tilewright.ir.interning import immutable
from tilewright.ir.program import Program
from tilewright.ir.stmt import (
    Block,
    Body,
    If,
    Loop,
    Stmt,
    While,
    header,
    map_bodies,
    measured_by,
    temporaries_of,
    touched_by,
    variables_of,
)


@immutable
class Reserve(Stmt):
    """Makes sure that a buffer has room for its current shape. Its elements stay, but may move."""

    buffer: Buffer
    factors: tuple[Index, ...]
    """Their product is the number of elements."""
    failure: Failure


def heap_blocks(program: Program) -> dict[Buffer, int]:
    """Numbers the buffers that are on the heap. A result has its position among the arguments."""
    own = [buffer for buffer in program.buffers.values() if buffer not in program.arguments]
    buffers = *program.arguments, *filter(program.has_measured_shape, own)
    return {buffer: number for number, buffer in enumerate(buffers) if program.has_measured_shape(buffer)}


def reserve_memory(program: Program) -> Program:
    """Reserves room before each statement that uses a buffer on the heap, unless that has been done for its shape."""
    reserves = {buffer.name: _reserve(program, buffer) for buffer in heap_blocks(program)}
    return _inside(program, reserves, frozenset()) if reserves else program


def _reserve(program: Program, buffer: Buffer) -> Reserve:
    failure = Failure("memory", f"{program.name} cannot allocate the memory for {buffer.name}")
    strides = argument_strides(buffer)
    factors = buffer.shape if strides == dense_strides(buffer.shape) else (buffer.shape[0], strides[0])
    return Reserve(buffer, factors, failure)


def _inside(owner: Any, reserves: Mapping[str, Reserve], ready: frozenset[str]) -> Any:
    """Adds the reservations inside a statement, at whose start the `ready` buffers have room."""

    def in_body(body: Body) -> Body:
        result: list[Stmt] = []
        known = ready
        for node in body:
            stale = {name for name, each in reserves.items() if variables_of(each.factors) & measured_by(node)}
            needed = touched_by(header(node))
            if not isinstance(node, If | Block | While):  # What may not run must not fail for lack of memory.
                needed |= touched_by(node) - stale - {buffer.name for buffer in temporaries_of(node)}
            needed = needed.intersection(reserves)
            result += (reserves[name] for name in sorted(needed - known))
            known |= needed
            if touched_by(node).intersection(reserves) - (known - stale):
                node = _inside(node, reserves, known - stale if isinstance(node, Loop | While) else known)
            result.append(node)
            known -= stale
        if isinstance(owner, While):
            result += (reserves[name] for name in sorted(touched_by(owner.condition).intersection(reserves) - known))
        return tuple(result)

    return map_bodies(owner, in_body)
