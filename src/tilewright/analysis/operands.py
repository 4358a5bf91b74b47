"""Checks that a block's buffers are stored in the way that an intrinsic needs."""

from tilewright.analysis.matching import Mismatch, coordinate_name, match
from tilewright.ir.arguments import dense_strides, element_offset
from tilewright.ir.bounds import Ranges, coordinate_ranges, simplify, size_ranges, symbolic_bound
from tilewright.ir.buffer import GLOBAL, Layout
from tilewright.ir.expr import Load
from tilewright.ir.index import ZERO, index
from tilewright.ir.intrinsic import Intrinsic, Operand
from tilewright.ir.sites import Site
from tilewright.ir.stmt import Block, variables_of
from tilewright.ir.substitute import stored_at, substitute, with_leading_axes


def intrinsic_problem(site: Site[Block]) -> str | None:
    """Returns why a block cannot run on the intrinsic that it names, or None if it can."""
    if (intrinsic := site.node.intrinsic) is None:
        return None
    found = match(site.node, intrinsic, site.program.strict, site.program.fastmath)
    if isinstance(found, Mismatch):
        return found.reason
    for operand in intrinsic.operands:
        element = found.elements[operand.name]
        if not suits(site, element, operand, intrinsic):
            return f"{intrinsic.name} needs {element.buffer.name} in {operand.memory} memory, stored as it declares."
    return None


def suits(site: Site[Block], element: Load, operand: Operand, intrinsic: Intrinsic) -> bool:
    """Tells whether an operand is in the right memory, and is dense where required, however lowering shrinks it."""
    buffer, shape = element.buffer, intrinsic.meaning.buffers[operand.name].shape
    if operand.memory not in (GLOBAL, buffer.memory):
        return False
    if operand.swizzle != buffer.swizzle and (operand.swizzle or _takes_rows_in_order(operand, intrinsic)):
        return False
    dense = [axis for axis in range(len(shape) - operand.contiguous, len(shape)) if shape[axis].constant != 1]
    # An axis whose extent calls give may have no loop in the block.
    dense = [n for n in dense if coordinate_name(n) in element.variables or not intrinsic.extent_along(operand.name, n)]
    box = {coordinate_name(axis): (ZERO, extent - 1) for axis, extent in enumerate(shape)}
    indices = substitute(element, site.node.bindings).indices
    if operand.layout:
        return _is_laid_out(site, Load(buffer, indices), operand.layout, box, is_panel=bool(operand.swizzle))
    if buffer in site.program.arguments:
        steps = [simplify(element_offset(Load(buffer, indices)), box).coefficient(name) for name in box]
        is_even = not operand.strided or None not in steps
        return is_even and all(steps[n] == dense_strides(shape)[n].constant for n in dense)
    if buffer.layout:
        indices = tuple(simplify(value, box) for value in stored_at(buffer.layout, indices))
    if operand.strided and any(value.coefficient(name) is None for value in indices for name in box):
        return False
    if len(dense) > len(indices) or (
        dense and (buffer.alignment and (len(dense) > 1 or buffer.alignment[-1][0] == len(indices) - 1))
    ):
        return False
    lead = len(indices) - len(dense)
    for n, axis in enumerate(dense):
        slopes = [value.coefficient(coordinate_name(axis)) for value in indices]
        whole = not n or (not buffer.layout and buffer.shape[lead + n] == shape[axis])
        if slopes != [int(position == lead + n) for position in range(len(indices))] or not whole:
            return False
    return True


def _takes_rows_in_order(operand: Operand, intrinsic: Intrinsic) -> bool:
    """Whether the code steps from one element of an operand to others, beyond an aligned run."""
    is_pointer = (operand.name, None) in intrinsic.placeholders and operand.contiguous > 0
    return is_pointer or operand.strided or (operand.contiguous > 0 and not intrinsic.is_cuda)


def _is_laid_out(site: Site[Block], element: Load, wanted: Layout, box: Ranges, is_panel: bool) -> bool:
    """Whether the last stored axes hold just the operand, in its layout. A panel may be part of a longer one."""
    buffer, layout = element.buffer, element.buffer.layout
    if not layout or buffer.alignment or (lead := len(layout.indices) - len(wanted.indices)) < 0:
        return False

    sizes = size_ranges(site.program)
    ranges = {**site.context.ranges, **box}
    stored = [simplify(value, ranges) for value in stored_at(layout, element.indices)]
    own = [simplify(value, ranges) for value in stored_at(wanted, map(index, box))]
    tops = [symbolic_bound(value, coordinate_ranges(buffer), sizes, True) for value in layout.indices[lead:]]
    if is_panel and (stored[lead] - own[0]).variables.isdisjoint(box):
        stored[lead] = own[0]
    is_tight = tops[is_panel:] == [symbolic_bound(value, box, sizes, True) for value in own[is_panel:]] or (
        layout == with_leading_axes(lead, wanted, len(box))
        and buffer.shape[lead:] == tuple(high + 1 for _, high in box.values())
    )
    is_same = (stored[lead:], layout.roles[lead:]) == (own, wanted.roles)
    return is_same and is_tight and variables_of(stored[:lead]).isdisjoint(box)
