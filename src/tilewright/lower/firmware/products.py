"""Turns a matrix unit's instructions into single calls of its intrinsics."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.analysis.matching import Match, coordinate_name, match
from tilewright.analysis.messages import message
from tilewright.errors import Error
from tilewright.ir.accesses import Context
from tilewright.ir.bounds import Ranges, ranges_of, simplify
from tilewright.ir.expr import Load
from tilewright.ir.index import ZERO
from tilewright.ir.interning import immutable
from tilewright.ir.intrinsic import DISTANCE, PLACEHOLDER, Intrinsic
from tilewright.ir.node import find
from tilewright.ir.stmt import Axis, Block, Body, If, Loop, Store
from tilewright.ir.substitute import substitute
from tilewright.lower.accelerator.instructions import InstructionSelector
from tilewright.lower.accelerator.nodes import Instruction
from tilewright.lower.firmware.nodes import ChipCall
from tilewright.lower.flatten import flatten, when
from tilewright.targets.accelerator import Link, MatrixUnit, VectorUnit


@immutable
class TileInstruction(Instruction):
    """Runs an intrinsic on one tile."""

    calls: Body = ()
    """The call under its conditions, with plain loops for a tile that is not full."""
    operands: tuple[Load, ...] = ()
    """The element of each of the intrinsic's operands, in terms of its coordinates."""


class TileSelector(InstructionSelector):
    """Selects instructions as usual, but leaves all loops around an intrinsic."""

    def instruction(
        self, loops: Sequence[Loop], block: Block, place: Link | VectorUnit | MatrixUnit, context: Context
    ) -> Body:
        if not (intrinsic := block.intrinsic):
            return super().instruction(loops, block, place, context)
        if loops:
            return (replace(loops[0], body=self.instruction(loops[1:], block, place, context.inside(loops[0]))),)
        (one,) = super().instruction((), block, place, context)
        found = match(block, intrinsic, self.program.strict, self.program.fastmath)
        assert isinstance(one, Instruction) and isinstance(found, Match)
        operands = tuple(substitute(found.elements[own.name], block.bindings) for own in intrinsic.operands)
        calls = flatten(replace(self.program, body=(block,))).body
        return (
            TileInstruction(one.name, place, one.axes, one.conditions, one.body, calls, operands, origin=one.origin),
        )


def tile_calls(node: TileInstruction, ranges: Ranges) -> Body:
    """Returns the call that runs an instruction, whose accesses are flat. Refuses a tile that its code cannot take."""
    assert isinstance(node.place, MatrixUnit)
    intrinsic = next(each for each in node.place.intrinsics if each.name == node.name)
    if not intrinsic.code:
        return (ChipCall(f"c, for the intrinsic {intrinsic.name}", ""),)
    for operand, element in zip(intrinsic.operands, node.operands, strict=True):
        if problem := _layout_problem(intrinsic, operand.name, element, ranges):
            raise Error(
                message(f"the code of {intrinsic.name} cannot take its operand {operand.name}", node.origin, problem)
            )
    calls = _decided(node.calls, ranges)
    if find(Store, *calls):
        problem = f"{intrinsic.name} would run on part of a tile"
        raise Error(message(problem, node.origin, "Pad the block with s.pad, or give the intrinsic extents."))
    return calls


def _decided(body: Body, ranges: Ranges) -> Body:
    match body:
        case [If(condition, then, otherwise)]:
            return when(simplify(condition, ranges), _decided(then, ranges), _decided(otherwise, ranges))
    return body


def _layout_problem(intrinsic: Intrinsic, name: str, element: Load, ranges: Ranges) -> str | None:
    """Says how an operand's elements do not lie where the code expects them, unless it names their addresses itself."""
    if any(found["name"] == name for found in PLACEHOLDER.finditer(DISTANCE.sub("", intrinsic.code))):
        return None
    buffer = intrinsic.meaning.buffers[name]
    axes = [Axis(coordinate_name(axis), ZERO, extent) for axis, extent in enumerate(buffer.shape)]
    offset = simplify(element.indices[0], {**ranges, **ranges_of(axes)})
    given = {position for own, position in intrinsic.placeholders if own == name}
    advice = f"Give {element.buffer.memory} the rows and row_bytes of this operand"
    if intrinsic.operand(name).layout:
        return f"It has a layout, but a unit's operand is stored as its memory says. {advice}."
    dense = 1
    for axis, extent in reversed(list(enumerate(buffer.shape))):
        step = offset.coefficient(axes[axis].name) if extent.offset > 1 else dense
        if step is None:
            return f"Along axis {axis}, its elements are not evenly spaced. {advice}."
        if step != dense and intrinsic.stride_ends(name, axis)[1] not in given:
            return f"Along axis {axis}, its elements are {step} apart. {advice}, or use ${{{name}.stride[{axis}]}}."
        dense = step * extent.offset
    return None
