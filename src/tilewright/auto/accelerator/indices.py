"""Keeps searches for positions on a vector unit that lacks int64."""

from tilewright.auto.accelerator.measures import accelerator_of
from tilewright.auto.context import Planner
from tilewright.ir.dtypes import INT64


def narrow_positions(planner: Planner) -> None:
    """Stores in int32 each temporary that holds indices which fit."""
    types, program = accelerator_of(planner).vector.dtypes, planner.program
    if "int32" in types and "int64" not in types:
        for name, buffer in program.buffers.items():
            is_wide = buffer.dtype == INT64 and buffer not in program.arguments
            if is_wide and planner.succeeds(planner.schedule.narrow_indices, name):
                planner.note(f"{name} holds its indices in int32.")
