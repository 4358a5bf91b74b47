"""Finds the temporaries of a vector loop that differ between its lanes (divergence analysis).

The others stay scalars, so that a counter which all lanes share indexes with a broadcast and not with a gather.
"""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass

from tilewright.ir.buffer import Buffer
from tilewright.ir.index import Expr, index
from tilewright.ir.stmt import Block, Body, If, Loop, Store, jump_targets, temporaries_of
from tilewright.lower.vectorize.obstacles import varies
from tilewright.normalize.liveness import live_before

_Waiting = tuple[tuple[Expr, Set[str]], ...]
"""The conditions that may have made lanes wait, each with the temporaries that those lanes will read again."""


@dataclass(frozen=True)
class Divergence:
    """Classifies the temporaries of a vector loop."""

    varying: frozenset[str]
    """Those that need a value for each lane."""
    masked: frozenset[str]
    """Those whose stores must spare the idle lanes. In any other, no idle lane reads its old value again."""


def divergence_of(body: Body, temporaries: Sequence[Buffer], name: str) -> Divergence:
    """Analyzes the body of the loop over `name`, whose inner loops are in lockstep."""
    private = [*temporaries, *temporaries_of(*body)]
    names = {buffer.name for buffer in private}
    found = _stores(body, frozenset(), (), {}, index(name)) if names else ()
    stores = [(store, conditions) for store, conditions in found if store.buffer.name in names]
    varying = {buffer.name for buffer in private if buffer.shape}
    masked = set[str]()
    count = -1
    while count < (count := len(varying)):
        for store, conditions in reversed(stores):
            if any(varies(condition, name, varying) for condition in conditions):
                masked.add(store.buffer.name)
            if store.buffer.name in masked or varies(store.value, name, varying):
                varying.add(store.buffer.name)
    return Divergence(frozenset(varying), frozenset(masked))


def is_jumped_to(block: Block) -> bool:
    """Tells whether some jump inside a block goes to its end."""
    return any(block.name in jump_targets(node) for node in block.body)


def _stores(
    body: Body, live: Set[str], waiting: _Waiting, exits: Mapping[str, Set[str]], lane: Expr
) -> Iterator[tuple[Store, list[Expr]]]:
    """Yields the stores from the last to the first, each with the conditions under which idle lanes need its target."""
    for node in reversed(body):
        before = live_before((node,), live, exits)
        match node:
            case Store():
                yield node, [condition for condition, needed in waiting if node.buffer.name in needed]
            case If(condition, then, otherwise):
                yield from _stores(otherwise, live, (*waiting, (condition, live)), exits, lane)
                yield from _stores(
                    then, live, (*waiting, (condition, live_before(otherwise, live, exits))), exits, lane
                )
            case Loop():
                yield from _stores(node.body, before, waiting, exits, lane)
            case Block():
                inner = (*waiting, (lane, live)) if is_jumped_to(node) else waiting
                yield from _stores(node.body, live, inner, {**exits, node.name: live}, lane)
        live = before
