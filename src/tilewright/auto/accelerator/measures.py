"""Measures loops and buffers for an accelerator's rules, at the hinted sizes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from tilewright.auto.context import Planner
from tilewright.ir.accesses import Access
from tilewright.ir.buffer import GLOBAL
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Load
from tilewright.ir.footprint import footprint, outer_ranges
from tilewright.ir.index import Expr
from tilewright.ir.stmt import Axis, read_by
from tilewright.lower.accelerator.boxes import flat_offset
from tilewright.lower.accelerator.packing import is_read_only_in
from tilewright.targets.accelerator import Accelerator, Memory


@dataclass(frozen=True)
class Allowance:
    """Says how much of the machine a nest may use."""

    share: float
    """The part of each memory for one copy of its buffers."""
    cores: int
    floor: int = 0
    """How many of the loops around it lie outside the task. Nothing on the chip outlives their iterations."""
    shrunk: Mapping[str, float] = field(default_factory=dict)
    """A further factor for each memory, which falls when it overflows."""

    def room(self, memory: Memory) -> float:
        """Returns the bytes for one copy of its buffers in a memory."""
        return memory.capacity * self.share * self.shrunk.get(memory.name, 1)


def accelerator_of(planner: Planner) -> Accelerator:
    """Returns the target, which is an accelerator wherever these rules run."""
    assert isinstance(planner.target, Accelerator)
    return planner.target


def reaches_main_memory(target: Accelerator) -> bool:
    """Says whether a machine has a scalar unit that can run any nest where its arrays are."""
    return bool(target.scalar and target.named(GLOBAL) in target.scalar.memories)


def box_bytes(planner: Planner, found: Sequence[Access], depth: int, memory: str) -> int:
    """Returns the room for what some accesses to a buffer touch in one iteration of their first `depth` axes."""
    extents = [planner.number(span.extent) for span in footprint(found, outer_ranges(found[0], depth))]
    return accelerator_of(planner).memory(memory).room(extents, found[0].buffer.dtype.itemsize)


def is_packed(planner: Planner, value: Expr, dtype: DType, memory: str) -> bool:
    """Says whether the host can make the tiles of a value that links then only carry to a memory, in some type.

    That takes a frozen array which nothing else reads. Widening it adds traffic, so the vector unit should do that.
    """
    target, (name, *others) = accelerator_of(planner), read_by(value) or [""]
    if others or name not in planner.frozen or not is_read_only_in(planner.program, name, value):
        return False
    onward = target.route(target.vector.memory, memory)
    is_near = memory == target.vector.memory or (onward and all(target.scope(n.target) != GLOBAL for n in onward))
    return not is_near or dtype.itemsize <= planner.program.buffers[name].dtype.itemsize


def streaming_blocks(planner: Planner, blocks: Iterable[str]) -> int:
    """Counts those of some blocks that use global memory, and so need room for copies."""
    return sum(any(access.buffer.memory == GLOBAL for access in planner.block(name).accesses) for name in blocks)


def is_consecutive(planner: Planner, load: Load, group: Sequence[Axis]) -> bool:
    """Says whether an element moves by equal steps along some loops, if they are fused."""
    steps = [flat_offset(load, ()).coefficient(axis.name) for axis in group]
    last = steps[-1]
    return last is not None and all(step == last * planner.extent(*group[n + 1 :]) for n, step in enumerate(steps))
