"""Handles a product whose results are only scaled and summed again, as those of blocks with scales of their own are.

    T[i, j, b] += A[i, b, k] * B[j, b, k]
    Y[i, j] += T[i, j, b] * S[i, b] * U[j, b]

A tile goes through all of b, and each of its partial sums is added to Y straight from the registers.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.auto.context import Declined, Planner
from tilewright.auto.contraction.isolation import isolate
from tilewright.ir.buffer import LOCAL, REGISTER
from tilewright.ir.expr import distinct_loads
from tilewright.ir.reductions import reduction_of
from tilewright.ir.sites import sites
from tilewright.ir.stmt import Block, Store, read_by, written_by
from tilewright.ir.substitute import bound_store


@dataclass(frozen=True)
class OuterSum:
    """The reduction that takes the results of a product."""

    block: str
    loop: str
    """The product's loop that it reduces over."""


def outer_sum(planner: Planner, product: Store) -> OuterSum | None:
    """Finds the only reader of a product's integer results, if that sums floats along a loop of the product's batch."""
    name, program = product.buffer.name, planner.program
    if product.buffer.dtype.kind != "i" or program.buffers[name] in program.arguments:
        return None
    readers = sites(program, Block, lambda block: bool(block.store) and name in read_by(block) - written_by(block))
    if len(readers) != 1 or not reduction_of(total := bound_store(readers[0].node)) or total.value.dtype.kind != "f":
        return None
    inner = readers[0].axes[readers[0].context.private_depth(total.buffer.name) or 0 :]
    steps = {axis.name for axis in inner} - total.target.variables
    read, *others = (load for load in distinct_loads(total.value) if load.buffer.name == name)
    pairs = zip(reversed(product.indices), reversed(read.indices), strict=False)
    loop = next((own.name for own, theirs in pairs if {theirs.name} == steps), None)
    if others or not loop or any(loop not in load.variables for load in distinct_loads(product.value)):
        return None
    return OuterSum(readers[0].node.name, loop)


def sum_in_tiles(planner: Planner, outer: OuterSum, store: str, task: str, in_registers: bool) -> Sequence[str]:
    """Moves the outer sum to the block that would `store` a tile, and gives it a tile of its own in each `task`.

    Returns the copies that it adds. The last takes the finished sums out of their tile.
    """
    s, block = planner.schedule, outer.block
    if not isolate(planner, [block], s.loops(block)):
        raise Declined("the sum of its results cannot have loops of its own.")
    s.reverse_compute_at(block, outer.loop)
    if not planner.succeeds(s.compute_inline, store):
        planner.finish(store)
    statement = planner.block(block).node.store
    assert statement
    frozen = sorted(read_by(statement) & planner.frozen)
    copies = [s.reindex(block, name) for name in frozen]
    known = s.blocks()
    copies.append(s.reindex(block, statement.buffer.name, at=task, memory=REGISTER if in_registers else LOCAL))
    copies += [name for name in s.blocks(writes=statement.buffer.name) if name not in known]
    loops = s.loops(block)
    *rows, columns = loops[loops.index(outer.loop) + 1 :]
    for name in rows:
        s.unroll(name)
    s.vectorize(columns)
    planner.finish(block)
    return copies
