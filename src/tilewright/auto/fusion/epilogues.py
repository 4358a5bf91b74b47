"""Fuses the elementwise consumers of a reduction into its tiles, while these are in the first level cache."""

from collections.abc import Mapping

from tilewright.auto.context import Declined, Planner
from tilewright.auto.fusion.nests import describe_site
from tilewright.auto.fusion.policy import FusionPolicy
from tilewright.ir.expr import can_fail
from tilewright.ir.nests import perfect_nest
from tilewright.ir.stmt import Block, Loop
from tilewright.ir.substitute import bound_store


def fuse_epilogues(planner: Planner, producer: str, places: Mapping[str, str | None], depth: int) -> None:
    """Moves the epilogues of a block that stores results into one of some `places`, which are loops around it.

    The block's own nest starts at its `depth`-th loop.
    """
    while consumer := next_consumer(planner, producer, depth):
        place = planner.pick(consumer, "place", next(iter(places)), places)
        if not (loop := places[place]):
            return
        with planner.attempt() as outcome:
            planner.schedule.reverse_compute_at(consumer, loop)
            _vectorize_densest(planner, consumer, loop)
        if outcome.refusal:
            planner.note(f"{consumer} is not fused into the tiles: {outcome.refusal}")
            return
        planner.finish(consumer)
        planner.note(f"{consumer} is computed in {place}, as soon as that is finished.")
        producer = consumer


def _vectorize_densest(planner: Planner, block: str, outer: str) -> None:
    """Vectorizes a block's innermost loop, or a longer one inside `outer` along which its results are consecutive."""
    s = planner.schedule
    site = planner.block(block)
    loops = s.loops(block)
    own = loops[loops.index(outer) + 1 :]
    if not own:
        raise Declined("the tile has one result")
    result = bound_store(site.node).target
    longer = (a.name for a in site.axes if a.name in own and planner.extent(a) > planner.extent(site.axes[-1]))
    if dense := next((name for name in longer if planner.stride(result, name) == 1), None):
        s.reorder(*(name for name in own if name != dense), dense)
    s.vectorize(s.loops(block)[-1])


def next_consumer(planner: Planner, producer: str, depth: int) -> str | None:
    """Returns the block of the next nest, if it is an epilogue of a block whose nest starts at its `depth`-th loop."""
    site = planner.block(producer)
    root = next((outer for outer in site.scope if isinstance(outer.node, Loop) and len(outer.loops) == depth), None)
    if root is None or root.position + 1 == len(root.siblings) or not site.node.store:
        return None
    following = root.sibling(root.position + 1)
    block, *others = perfect_nest(following.node)[1]
    if others or not isinstance(block, Block) or not block.store or can_fail(block) or planner.is_finished(block.name):
        return None
    consumer = describe_site(following, finds_contractions=False)
    policy = FusionPolicy(planner.target, planner.number)
    return block.name if consumer and policy.is_epilogue(consumer, [site.node.store.buffer]) else None
