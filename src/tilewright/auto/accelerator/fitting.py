"""Places nests with ever less room, until their buffers fit an accelerator's memories."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tilewright.auto.accelerator.measures import Allowance, accelerator_of
from tilewright.auto.context import Declined, Planner
from tilewright.codegen.pallas.module import emit_pallas
from tilewright.errors import CapacityError, Error
from tilewright.ir.program import Program
from tilewright.ir.sites import Site, top_sites
from tilewright.ir.stmt import Block, If, Stmt
from tilewright.lower.accelerator.packing import pack_frozen
from tilewright.lower.accelerator.pipeline import lower_for_accelerator

_SHARE = 0.5
"""The part of each memory for one copy of a nest's buffers. The rest is for further copies."""
_SHRINKING = (1, 0.6, 0.24, 0.06)
"""How much of that a nest tries to use, in turn."""


def top_nests(planner: Planner) -> Iterator[Site[Stmt]]:
    """Yields the program's outermost statements, and those in the sides of its outermost branches."""
    return _without_branches(top_sites(planner.program))


def _without_branches(found: Sequence[Site[Stmt]]) -> Iterator[Site[Stmt]]:
    for site in found:
        yield from _without_branches(list(site.children())) if isinstance(site.node, If) else [site]


def outer_blocks(site: Site[Stmt]) -> list[str]:
    """Returns the outermost blocks at or under a statement."""
    if isinstance(site.node, Block):
        return [site.node.name]
    return [name for child in site.children() for name in outer_blocks(child)]


def place_to_fit(planner: Planner, place: Callable[[Allowance], None], others: set[str]) -> Error | None:
    """Calls `place` with ever less room, until the nests can be lowered and fit the memories.

    The nests of some `others` blocks are left out of that check. If no room does, it returns the last refusal.
    A memory that overflows shrinks alone at first, so that a small one does not cost the others their tiles.
    """
    target = accelerator_of(planner)
    factors = _SHRINKING if len(target.pipes) > 1 else (1 / _SHARE, *_SHRINKING)  # One pipe needs no further copies.
    steps = Counter[str]()
    while True:
        refusal: Error | None = None
        with planner.attempt() as outcome:
            shrunk = {memory.name: factors[steps[memory.name]] for memory in target.memories}
            place(Allowance(_SHARE, target.cores, shrunk=shrunk))
            nests = (site.node for site in top_nests(planner) if not others.issuperset(outer_blocks(site)))
            try:
                _require_fit(planner, replace(planner.program, body=tuple(nests)))
            except Error as error:
                refusal = error
                raise Declined(str(error)) from None
        if not outcome.refusal:
            return None
        left = [memory.name for memory in target.memories[1:] if steps[memory.name] + 1 < len(factors)]
        if not left:
            return refusal or Error(outcome.refusal)
        full = [name for name in left if isinstance(refusal, CapacityError) and name == refusal.memory]
        steps.update(full or left)


def _require_fit(planner: Planner, program: Program) -> None:
    """Raises an error unless a program can be lowered. On a TPU, only the printer knows all that takes room."""
    target = accelerator_of(planner)
    if target.language == "pallas":
        emit_pallas(program, target, planner.frozen)
    else:
        lower_for_accelerator(pack_frozen(program, planner.frozen)[0], target)
