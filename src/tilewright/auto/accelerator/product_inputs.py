"""Says in which ways the inputs of a product can reach a matrix unit, for its estimate and its schedule alike."""

from enum import IntEnum

from tilewright.auto.accelerator.measures import accelerator_of, is_packed
from tilewright.auto.context import Planner
from tilewright.auto.contraction.mappings import Group, LoopMapping, MappedOperand
from tilewright.ir.buffer import GLOBAL
from tilewright.lower.accelerator.boxes import padded_source

ANY_BOX = frozenset(["strides", "pads"])
"""What a link needs to make a tile of any box of an array."""


class Reuse(IntEnum):
    """Says how long an input's copy in a memory on its way to the matrix unit lasts.

    An input without such a memory is kept in the unit's own, for a step or for the task.
    """

    STEP = 0
    WINDOW = 1
    """For the steps that slide a window over it."""
    TILE = 2
    TASK = 3
    """For all of a core's tiles that read it."""


def sliding_passes(mapping: LoopMapping) -> Group:
    """Returns the reducing loops outside the instruction that share a subscript with a loop of the results."""
    spatial = {axis.name for axis in mapping.axes if axis not in mapping.reducing}
    subscripts = (value.variables for use in mapping.inputs for value in use.loads[0].indices)
    sliding = set[str]().union(*(names for names in subscripts if names & spatial))
    return tuple(axis for axis in mapping.passes if axis.name in sliding)


def is_packed_input(planner: Planner, use: MappedOperand) -> bool:
    """Says whether the host makes an input's tiles, just as the unit takes them."""
    return is_packed(planner, use.value, use.access.dtype, use.operand.memory)


def is_gathered_by_rows(planner: Planner, mapping: LoopMapping, use: MappedOperand) -> bool:
    """Says whether a link without img2col gathers an input along fused loops, with one copy for each row of a tile."""
    target, source = accelerator_of(planner), padded_source(use.value)
    *rows, columns = (mapping.groups[str(name)] for name in use.axes)
    if not source or len(columns) != 1 or all(len(group) == 1 for group in rows) or target.language != "pipes":
        return False
    links = target.route(source.buffer.memory, use.operand.memory)
    if not links or links[-1].copy(frozenset(["windows"])) or is_packed_input(planner, use):
        return False
    return bool(links[-1].copy(frozenset(["pads"] if planner.stride(source, columns[0].name) == 1 else ANY_BOX)))


def can_stay(planner: Planner, mapping: LoopMapping, use: MappedOperand) -> bool:
    """Says whether an input may stay in the unit's memory for several tiles, for lack of a memory on its way."""
    target = accelerator_of(planner)
    links = target.route(use.loads[0].buffer.memory, use.operand.memory)
    return len(links) == 1 and target.language == "pipes" and not mapping.has_epilogue


def flat_staging(planner: Planner, use: MappedOperand) -> str | None:
    """Returns the last memory on an input's way, if the links up to it can copy fused rows as they lie in an array."""
    load = use.loads[0]
    links = accelerator_of(planner).route(load.buffer.memory, use.operand.memory)
    if use.value != load or load.buffer.memory != GLOBAL or len(links) < 2 or is_packed_input(planner, use):
        return None
    is_able = links[-2].copy(frozenset(["strides"])) and links[-1].copy(ANY_BOX)
    return links[-1].source if is_able else None
