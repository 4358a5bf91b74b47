"""Places each of a program's nests on an accelerator, in the form in which it fits and is fastest."""

import math
from collections.abc import Collection
from dataclasses import replace
from functools import partial

from tilewright.auto.accelerator.diagonals import make_block_diagonal
from tilewright.auto.accelerator.estimates import accelerator_features
from tilewright.auto.accelerator.fitting import outer_blocks, place_to_fit, top_nests
from tilewright.auto.accelerator.measures import Allowance, accelerator_of, reaches_main_memory
from tilewright.auto.accelerator.nests import (
    can_distribute,
    count_products,
    has_mapping,
    place_nest,
    place_on_scalar_units,
)
from tilewright.auto.accelerator.partial_results import share_reduction
from tilewright.auto.accelerator.scalar_staging import stage_for_scalar_unit
from tilewright.auto.context import Declined, Planner
from tilewright.errors import CapacityError, Error
from tilewright.ir.buffer import GLOBAL
from tilewright.ir.node import find, rewrite
from tilewright.ir.sites import Site, top_sites
from tilewright.ir.stmt import Block, If, Loop, Stmt
from tilewright.lower.accelerator.packing import pack_frozen
from tilewright.lower.accelerator.pipeline import lower_for_accelerator

_NEST_LATENCIES = 3
"""Even a short nest takes this many times the main memory's latency."""


def place_nests(planner: Planner) -> None:
    """Gives each nest to the matrix and vector units, or else to the scalar unit.

    The last nest comes first, since it may take in its producers.
    """
    for name in _first_blocks(planner):
        if name not in planner.schedule.blocks() or planner.is_finished(name):
            continue
        if refusal := _place_fastest(planner, name):
            _leave_to_scalar_unit(planner, name, refusal)


def _leave_to_scalar_unit(planner: Planner, block: str, refusal: Error) -> None:
    """Gives the scalar unit a nest that the other units have refused, or raises an error that says why it cannot."""
    target, root = accelerator_of(planner), _nest_of(planner, block)
    problem = f"cannot compile {planner.program.name}: {refusal}"
    if not target.scalar:
        raise CapacityError(problem) if isinstance(refusal, CapacityError) else Error(problem)
    for name in (name for name in outer_blocks(root) if name == block or has_mapping(planner, name)):
        planner.note(f"{name} is left to the scalar unit: {str(refusal).splitlines()[0]}")
    if reaches_main_memory(target):
        place_on_scalar_units(planner, root, Allowance(0, target.cores))
    elif failure := place_to_fit(planner, partial(stage_for_scalar_unit, planner, root), _other_blocks(planner, root)):
        need = f"The {target.scalar.name} unit would need {target.named(GLOBAL)} among its memories"
        raise Error(f"{problem}\n{need}, since the arrays cannot be copied to it: {failure}")


def _first_blocks(planner: Planner) -> list[str]:
    """Returns the first block of each nest, that of the last nest first."""
    return [blocks[0] for site in top_nests(planner) if (blocks := outer_blocks(site))][::-1]


def _place_fastest(planner: Planner, block: str) -> Error | None:
    """Places the nest around a block, with a block-diagonal product if the estimate of that is lower."""
    root = _nest_of(planner, block)
    others = _other_blocks(planner, root)
    diagonal = _without_fusion(planner)
    refusal = _place_shared(planner, block)
    if refusal or not diagonal.succeeds(make_block_diagonal, diagonal, root):
        return refusal
    names = [name for name in _first_blocks(diagonal) if name not in others]
    separate = _cycles(planner, others)
    if separate < len(names) * _NEST_LATENCIES * planner.target.core.fork_cycles:
        return None
    if any(_place_shared(diagonal, name) for name in names):
        return None
    estimates = {"separate": separate, "block-diagonal": _cycles(diagonal, others)}
    for each in diagonal, planner:  # Whichever stays has to offer the choice.
        form = each.pick(block, "groups", min(estimates, key=estimates.__getitem__), estimates, structural=True)
    if form == "block-diagonal":
        planner.restore(diagonal)
    planner.compare(f"the groups of {block}", (form, estimates[form]), estimates.items())
    return None


def _without_fusion(planner: Planner) -> Planner:
    """Returns a copy of a planner in which nests do not take in their producers."""
    return replace(planner.copy(), options=replace(planner.options, fusion="none"))


def _cycles(planner: Planner, others: Collection[str]) -> float:
    """Estimates the nests that hold any but some `others` blocks. Of two versions, it takes the usual one."""
    target = accelerator_of(planner)
    nests = (site.node for site in top_sites(planner.program) if set(outer_blocks(site)).difference(others))
    try:
        packed, _ = pack_frozen(replace(planner.program, body=tuple(nests)), planner.frozen)
        lowered = lower_for_accelerator(packed, target)
    except Error:  # They share a branch with a nest that is still to be placed.
        return math.inf
    body = rewrite(lowered, lambda node: node.then if isinstance(node, If) and node.otherwise else node)
    return accelerator_features(body, target)["cycles"]


def _place_shared(planner: Planner, block: str) -> Error | None:
    """Places the nest around a block. One long reduction becomes two nests, so that all cores have a part of it."""
    with planner.attempt() as outcome:
        partial_block = share_reduction(planner, _nest_of(planner, block))
        for name in block, partial_block:
            if refusal := _place_together(planner, name):
                raise Declined(str(refusal))
    return _place_or_split(planner, block) if outcome.refusal else None


def _nest_of(planner: Planner, block: str) -> Site[Stmt]:
    return next(site for site in top_nests(planner) if block in outer_blocks(site))


def _place_together(planner: Planner, block: str) -> Error | None:
    """Places the nest around a block as a whole, or returns why it cannot be."""
    root = _nest_of(planner, block)

    def place(allowance: Allowance) -> None:
        place_nest(planner, root, replace(allowance, floor=len(root.loops)))

    return place_to_fit(planner, place, _other_blocks(planner, root))


def _other_blocks(planner: Planner, root: Site[Stmt]) -> set[str]:
    return set(planner.schedule.blocks()).difference(block.name for block in find(Block, root.node))


def _place_or_split(planner: Planner, block: str) -> Error | None:
    """Places the nest around a block, or returns why it cannot be.

    If its blocks do not fit together, or crowd each other out of a matrix unit, each gets the memories to itself.
    """
    root = _nest_of(planner, block)
    blocks = outer_blocks(root)
    apart = _without_fusion(planner)
    refusal = _place_together(planner, block)
    gained = count_products(planner) - count_products(apart)
    if not refusal and (len(blocks) == 1 or gained >= sum(has_mapping(apart, name) for name in blocks)):
        return None
    if not isinstance(root.node, Loop) or not can_distribute(apart, root.node.name):
        return refusal
    for name in [name for name in blocks if name in apart.schedule.blocks()]:
        if failure := _place_together(apart, name):
            return refusal and failure
    if refusal or count_products(apart) > count_products(planner):
        planner.restore(apart)
        planner.finish(*blocks)
        planner.note(f"The nest of {block} is split up, since its blocks do not fit the memories together.")
    return None
