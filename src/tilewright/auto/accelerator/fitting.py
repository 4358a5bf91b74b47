"""Places nests with ever less room, until their buffers fit an accelerator's memories."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import replace

from tilewright.analysis.uninitialized import unwritten_read
from tilewright.auto.accelerator.measures import Allowance, accelerator_of
from tilewright.auto.context import Declined, Planner
from tilewright.codegen.pallas.module import emit_pallas
from tilewright.errors import CapacityError, Error
from tilewright.ir.node import find, splice
from tilewright.ir.program import Program
from tilewright.ir.sites import Site, top_sites
from tilewright.ir.stmt import Block, Body, If, Stmt, map_bodies, touched_by
from tilewright.lower.accelerator.packing import pack_frozen
from tilewright.lower.accelerator.pipeline import has_open_branch, lower_for_accelerator

_SHARE = 0.5
"""The part of each memory for one copy of a nest's buffers. The rest is for further copies."""
_SHRINKING = (1, 0.6, 0.24, 0.06)
"""How much of that a nest tries to use, in turn."""


def top_nests(planner: Planner) -> Iterator[Site[Stmt]]:
    """Yields the program's outermost statements, apart from the branches and loops that the control core runs."""
    return _without_branches(top_sites(planner.program))


def _without_branches(found: Sequence[Site[Stmt]]) -> Iterator[Site[Stmt]]:
    for site in found:
        yield from _without_branches(list(site.children())) if _is_control(site.node) else [site]


def _is_control(node: Stmt) -> bool:
    return isinstance(node, If) or has_open_branch(node)


def without_nests(program: Program, blocks: Set[str]) -> Program:
    """Leaves out of a program the nests that have only some given blocks."""

    def kept(body: Body) -> Body:
        nodes = (node for node in body if any(block.name not in blocks for block in find(Block, node)))
        return tuple(map_bodies(node, kept) if _is_control(node) else node for node in nodes)

    return replace(program, body=kept(program.body))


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
            try:
                _require_fit(planner, without_nests(planner.program, others))
            except Error as error:
                refusal = error
                raise Declined(str(error)) from None
        if not outcome.refusal:
            return None
        left = [memory.name for memory in target.memories[1:] if steps[memory.name] + 1 < len(factors)]
        if not left or _has_too_many_buffers(planner, refusal):
            return refusal or Error(outcome.refusal)
        full = [name for name in left if isinstance(refusal, CapacityError) and name == refusal.memory]
        steps.update(full or left)


def _has_too_many_buffers(planner: Planner, refusal: Error | None) -> bool:
    """Says whether the vector unit's memory would overflow even if each of its buffers had just one element."""
    target = accelerator_of(planner)
    memory = target.memory(target.vector.memory)
    if not isinstance(refusal, CapacityError) or refusal.memory != memory.name:
        return False
    return refusal.buffers * memory.room([1], 1) > memory.capacity


def _all_sides(body: Body) -> Body:
    """Puts both sides of each of the control core's branches in its place."""

    def opened(node: Stmt) -> Stmt | Body:
        if isinstance(node, If):
            return _all_sides((*node.then, *node.otherwise))
        return map_bodies(node, _all_sides) if _is_control(node) else node

    return splice(body, opened)


def _require_fit(planner: Planner, program: Program) -> None:
    """Raises an error unless a program can be lowered. On a TPU, only the printer knows all that takes room."""
    target = accelerator_of(planner)
    if any(map(_is_control, program.body)):
        # The primitives let a copy read unwritten elements if it might not run, but the simulator does not.
        taken = replace(planner.program, body=_all_sides(planner.program.body))
        if problem := unwritten_read(taken, touched_by(*program.body)):
            raise Error(problem)
    if target.language == "pallas":
        emit_pallas(program, target, planner.frozen)
    else:
        lower_for_accelerator(pack_frozen(program, planner.frozen)[0], target)
