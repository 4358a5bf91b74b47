"""Stacks the tiles of several iterations of a batch loop, so that a TPU multiplies them as one taller matrix.

A TPU's DMAs cannot gather the pixels of an image into rows, so a convolution's tile has just one row of the image. But
tiles that lie behind one another in VMEM are one matrix, and then share the right factor and each DMA's latency.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.auto.accelerator.measures import Allowance, accelerator_of
from tilewright.auto.context import Planner
from tilewright.auto.contraction.mappings import LoopMapping

_MAX_ROWS = 512
"""Taller matrices gain little, since filling the unit with a factor takes about as long as 128 rows."""
_BUFFERS = 3
"""How many buffers hold a row of a factor or of the results on its way."""


@dataclass(frozen=True)
class Stack:
    """Says how many iterations of a batch loop make one tile."""

    loop: str
    size: int


def stack_for(planner: Planner, mapping: LoopMapping, sizes: Mapping[str, int], allowance: Allowance) -> Stack | None:
    """Returns the tallest stack that fits, along the innermost batch loop that the right factor does not depend on."""
    target = accelerator_of(planner)
    if target.language != "pallas" or mapping.has_epilogue or len(mapping.target.axes) != 2:
        return None
    rows, columns = map(str, mapping.target.axes)
    left, right = mapping.input_along(rows), mapping.input_along(columns)
    shared = (axis for axis in mapping.batch if axis.name in left.value.variables - right.value.variables)
    if not (axis := max(shared, key=lambda axis: -planner.stride(left.loads[0], axis.name), default=None)):
        return None
    memory, extent = target.memory(target.vector.memory), planner.extent(axis)
    left_room, right_room, results_room = (
        memory.room([sizes[str(name)] for name in use.axes], 4) for use in (left, right, mapping.target)
    )
    fitting = (allowance.room(memory) - right_room) // (_BUFFERS * (left_room + results_room))
    most = int(min(fitting, _MAX_ROWS // sizes[rows], extent))
    return Stack(axis.name, math.ceil(extent / math.ceil(extent / most))) if most > 1 else None
