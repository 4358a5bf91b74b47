"""Fusing the elementwise consumers of a reduction into its tiles, while these are in the first level cache."""

from collections.abc import Mapping

from tilewright.auto.context import Declined, Planner
from tilewright.ir.expr import Load, can_fail
from tilewright.ir.nests import perfect_nest
from tilewright.ir.node import find
from tilewright.ir.stmt import Block, Loop, variables_of, written_by


def fuse_epilogues(planner: Planner, producer: str, places: Mapping[str, str | None], depth: int) -> None:
    """`places` names loops around the block that stores results, whose nest starts at the `depth`-th one."""
    while consumer := next_consumer(planner, producer, depth):
        if not (loop := places[place := planner.pick(consumer, "place", next(iter(places)), places)]):
            return
        with planner.attempt() as outcome:
            planner.schedule.reverse_compute_at(consumer, loop)
            if (last := planner.schedule.loops(consumer)[-1]) == loop:
                raise Declined("the tile has one result")
            planner.schedule.vectorize(last)
        if outcome.refusal:
            planner.note(f"{consumer} is not fused into the tiles: {outcome.refusal}")
            return
        planner.finish(consumer)
        planner.note(f"{consumer} is computed in {place}, as soon as that is finished.")
        producer = consumer


def next_consumer(planner: Planner, producer: str, depth: int) -> str | None:
    """The block of the next nest, if it uses each result once."""
    site = planner.block(producer)
    root = next((outer for outer in site.scope if isinstance(outer.node, Loop) and len(outer.loops) == depth), None)
    if root is None or root.position + 1 == len(root.siblings) or not site.node.store:
        return None
    loops, body = perfect_nest(root.siblings[root.position + 1])
    if not loops or len(body) > 1 or not isinstance(block := body[0], Block) or not block.store or can_fail(block):
        return None
    reads = {load for load in find(Load, block.store.value) if load.buffer.name in written_by(site.node)}
    own = [it for it in block.iterators if it.binding.variables & {n for loop in loops for n in loop.names}]
    varying = [it for it in own if it.extent.constant != 1]
    is_elementwise = len(reads) == 1 and all(it.kind == "spatial" and it.name in variables_of(reads) for it in varying)
    return block.name if is_elementwise and not planner.is_finished(block.name) else None
