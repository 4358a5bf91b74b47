"""Shares a long reduction with few results among an accelerator's cores."""

from tilewright.auto.accelerator.measures import accelerator_of
from tilewright.auto.accelerator.nests import has_mapping
from tilewright.auto.accelerator.vectors import operations_in
from tilewright.auto.context import Declined, Planner
from tilewright.auto.contraction.steps import order_loops
from tilewright.ir.nests import perfect_nest
from tilewright.ir.reductions import reduction_of
from tilewright.ir.sites import Site
from tilewright.ir.stmt import Block, Stmt
from tilewright.ir.substitute import bound_store

_MIN_LATENCIES = 16
"""A reduction must take this many times the main memory's latency, of which combining costs several."""


def share_reduction(planner: Planner, root: Site[Stmt]) -> str:
    """Gives each core a partial result of a nest that is one reduction. Returns the block that computes these."""
    target = accelerator_of(planner)
    loops, body = perfect_nest(root.node)
    block = body[0] if len(body) == 1 else None
    if target.cores == 1 or not isinstance(block, Block) or not block.store or not reduction_of(block.store):
        raise Declined("it is not one reduction.")
    store = bound_store(block)
    names = [loop.name for loop in loops]
    reducing = [name for name in names if name not in store.target.variables]
    results = planner.length(*(name for name in names if name not in reducing))
    lanes = target.vector.bytes_per_cycle / store.buffer.dtype.itemsize
    cycles = planner.length(*names) * operations_in(store.value) / lanes
    is_long = cycles >= _MIN_LATENCIES * max(target.core.fork_cycles, target.core.task_cycles)
    if not reducing or not is_long or 2 * results > target.cores or has_mapping(planner, block.name):
        raise Declined("partial results do not pay.")
    loop = max(reducing, key=lambda name: min(planner.length(name), target.cores))
    parts, _ = planner.schedule.split(loop, -(-planner.length(loop) // target.cores))
    order_loops(planner, block.name, [parts, *names[: names.index(loop)]])
    return planner.schedule.rfactor(parts, block.name)
