"""Gives a contraction a perfect nest of its own, by distributing loops and by converting a branch around it."""

from collections.abc import Sequence
from typing import Any

from tilewright.analysis.contractions import contractions_under
from tilewright.analysis.dependences import carried_dependence
from tilewright.auto.context import Declined, Planner
from tilewright.auto.contraction.steps import loop_around
from tilewright.ir.nests import perfect_nest
from tilewright.ir.stmt import Block, If, Loop, written_by
from tilewright.ir.substitute import substitute

_SPARSE_STEPS = 8
_SPARSE_RESULTS = 100
"""Plain loops are faster than tiles if a branch takes fewer than one in so many steps, or one in so many results."""


def isolate(planner: Planner, blocks: Sequence[str], candidates: Sequence[str]) -> list[str]:
    """Gives some blocks a perfect nest, as far out as only a reduction links their instances. Returns its loops."""
    for position, name in enumerate(candidates):
        found = [planner.block(block) for block in blocks]
        root = planner.loop(name)
        accesses = [access for site in found for access in site.accesses if not access.context.init]
        if carried_dependence(
            accesses, len(root.context.axes), candidates[position:], lambda pair: pair.commutes(False)
        ):
            continue
        is_perfect = perfect_nest(root.node)[1] == tuple(site.node for site in found)
        if is_perfect or (len(blocks) == 1 and _distribute(planner, blocks[0], name)):
            return [loop.name for loop in perfect_nest(planner.loop(name).node)[0]]
    return []


def _distribute(planner: Planner, block: str, loop: str) -> bool:
    is_alone = planner.succeeds(planner.schedule.fission, loop, around=block)
    if written_by(planner.block(block).node).isdisjoint(buffer.name for buffer in planner.program.arguments):
        with planner.attempt():  # A scalar accumulator has become an array, with a nest that sets it.
            planner.schedule.compose_reduction(block)
    return is_alone


def hides_product(planner: Planner, block: str) -> bool:
    """Says whether a block is a branch on data that cuts through the loops of a product."""
    site = planner.block(block)
    if len(site.node.body) != 1 or not isinstance(site.node.body[0], If):
        return False
    whole, inside = (contractions_under(site, depth) for depth in (0, len(site.axes)))
    return sum(each.is_two_sided for each in whole) > sum(each.is_two_sided for each in inside)


def convert_branch(planner: Planner, block: str, candidates: Sequence[str], keeps_sparse: bool) -> dict[str, list[str]]:
    """Turns a branch into masks on the stores inside it. Returns their blocks, each with the loops that it may take.

    With `keeps_sparse`, the branch stays for masks that are seldom true, if it saves time there.
    """
    s = planner.schedule
    loops = isolate(planner, [block], candidates)
    if not loops:
        raise Declined("the instances of the branch depend on each other.")
    site = planner.block(block)
    options: dict[str, Any] = {}
    if keeps_sparse and (one_in := _break_even(planner, block)):
        options = {"one_in": one_in, "at": loop_around(planner, block, len(loops))}
        planner.note(f"The branch in {block} stays for data on which it is taken less than once in {one_in} times.")
    s.if_convert(block, **options)
    blocks = [inner.node.name for inner in planner.loop(loops[0]).below(Block)]
    return {name: s.loops(name)[len(site.loops) - len(loops) :] for name in blocks}


def _break_even(planner: Planner, block: str) -> int | None:
    """Returns how rare a branch has to be to beat tiles. None if skipping saves nothing, as in a vector loop."""
    site = planner.block(block)
    branch = site.node.body[0]
    product = next(each for each in contractions_under(site) if each.is_two_sided)
    assert isinstance(branch, If)
    tested = substitute(branch.condition, site.node.bindings).variables
    if tested.isdisjoint(product.reducing):
        return _SPARSE_RESULTS if site.below(Loop) else None
    return _SPARSE_STEPS if tested.isdisjoint(product.columns) else None
