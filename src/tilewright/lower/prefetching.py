"""Writes the prefetches for the operands of a CPU's intrinsics. Those of vector loops come with their loads."""

from collections.abc import Sequence

from tilewright.ir.expr import Load
from tilewright.ir.index import Index, index
from tilewright.ir.node import N, contains, splice
from tilewright.ir.program import Program
from tilewright.ir.stmt import Body, Loop, Stmt, map_bodies, read_by
from tilewright.ir.substitute import substitute
from tilewright.lower.flatten import IntrinsicCall
from tilewright.lower.storage import offset_of
from tilewright.lower.vectorize.nodes import Prefetch
from tilewright.targets.base import LINE_BYTES

_PARTS_OF_A_LINE = 4
"""Over how many repetitions the prefetches are spread if a call reads only one cache line."""


def prefetch_operands(program: Program) -> Program:
    """Puts before each call of a flat program the prefetches that the loops around it ask for."""
    return _visit(program, ())


def _visit(node: N, loops: tuple[Loop, ...]) -> N:
    inside: tuple[Loop, ...] = (*loops, node) if isinstance(node, Loop) else loops

    def statement(child: Stmt) -> Stmt | Body:
        if isinstance(child, IntrinsicCall):
            return (*_prefetches(child, inside), child)
        return _visit(child, inside) if contains(IntrinsicCall, child) else child

    return map_bodies(node, lambda body: splice(body, statement))


def _prefetches(call: IntrinsicCall, loops: Sequence[Loop]) -> list[Prefetch]:
    found: list[Prefetch] = []
    for position, loop in enumerate(loops):
        for name, distance in loop.prefetches:
            elements = [each for each in call.elements if each.buffer.name == name and not read_by(*each.indices)]
            later = {loop.names[-1]: index(loop.names[-1]) + distance}
            offsets = [substitute(offset, later) for offset in _one_in_each_line(elements)]
            if offsets and loop.grain > 1 and loop.name not in offsets[0].variables:
                offsets = [_spread(offsets, loop.name, loops[position + 1 :])]
            found += [Prefetch(elements[0].buffer, offset) for offset in offsets]
    return found


def _one_in_each_line(elements: Sequence[Load]) -> list[Index]:
    lines: dict[object, Index] = {}
    for element in elements:
        offset = offset_of(element)
        lines.setdefault((offset.terms, offset.offset * element.dtype.itemsize // LINE_BYTES), offset)
    return list(lines.values())


def _spread(offsets: Sequence[Index], repetition: str, inner: Sequence[Loop]) -> Index:
    """Returns one offset for each call, for a run of elements that a task reads again and again.

    Each repetition then asks for one part of the run, so that memory works all the time and not just during the first.
    """
    axes = [axis for loop in inner for axis in loop.axes]
    moving = offsets[0].part([axis.name for axis in axes])
    length = max((axis.extent.offset * (moving.coefficient(axis.name) or 0) for axis in axes), default=0)
    parts = len(offsets) if len(offsets) > 1 else _PARTS_OF_A_LINE
    return offsets[0] - moving + (index(repetition) % parts * length + moving) // parts
