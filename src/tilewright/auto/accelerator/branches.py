"""Leaves branches on data to an accelerator's control core, so that the nests in them reach the other units."""

from tilewright.auto.accelerator.contractions import matrix_mappings
from tilewright.auto.accelerator.measures import accelerator_of, reaches_main_memory
from tilewright.auto.context import Planner
from tilewright.ir.sites import Site, sites
from tilewright.ir.stmt import Block, If, Loop
from tilewright.lower.accelerator.instructions import is_uniform, scalars_of


def open_branches(planner: Planner) -> None:
    """Opens each branch in which that pays, from the outside inwards."""
    tried = set[str]()
    while found := [
        s for s in sites(planner.program, Block) if isinstance(s.node.body[0], If) and s.node.name not in tried
    ]:
        tried.add(found[0].node.name)
        if _pays(planner, found[0]):
            with planner.attempt(f"Opening the branch in {found[0].node.name}"):
                planner.schedule.open_branch(found[0].node.name)


def _pays(planner: Planner, site: Site[Block]) -> bool:
    """Says whether a branch is worth tasks of its own. One in a loop has to hold a product for the matrix unit."""
    target, branch = accelerator_of(planner), site.node.body[0]
    assert isinstance(branch, If)
    if target.language == "pallas":  # A kernel has no control core, and only gets the numbers of a call.
        return not site.loops and is_uniform(branch.condition, scalars_of(planner.program))
    if not site.loops:
        return bool(site.below(Loop)) or not reaches_main_memory(target)
    own = {inner.node.name: [loop.name for loop in inner.loops] for inner in site.below(Block)[1:]}
    return any(matrix_mappings(planner, block, loops) for block, loops in own.items())
