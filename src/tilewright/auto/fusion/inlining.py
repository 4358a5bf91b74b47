"""Inlining the producers of temporaries into their readers."""

from collections.abc import Sequence

from tilewright.auto.context import Declined, Planner
from tilewright.auto.cost import arithmetic_cycles
from tilewright.auto.fusion.producers import open_producers
from tilewright.ir.accesses import Access
from tilewright.ir.expr import Load
from tilewright.ir.growth import grows_too_much
from tilewright.ir.node import find
from tilewright.ir.sites import accesses_to
from tilewright.ir.stmt import Block, read_by

_STAGING_CYCLES = 3
"""What it costs to store a value and load it again, in the units of `arithmetic_cycles`."""
_MAX_LOADS = 24
_TOO_LARGE = "its readers would grow too much"


def inline_producers(planner: Planner) -> None:
    """Inlines a producer where computing it again for each use costs less than keeping it.

    Where that would make a formula too large, the value gets a variable in its reader's loop. From there on, so does
    each value of the chain that is used more than once.
    """
    if planner.options.fusion != "auto" or planner.options.tiles.shape == "overlapped":
        return
    variables: set[str] = set()
    for name in open_producers(planner):
        site = planner.block(name)
        assert site.node.store
        buffer, value = site.node.store.buffer, site.node.store.value
        if site.node.init or buffer.name in read_by(value):
            continue
        reads = [access for access in accesses_to(planner.program, buffer.name) if not access.write]
        in_chain = any(block.name in variables for block in _readers(reads))
        distinct = {(a.indices, a.context.names if in_chain else a.context.time): a for a in reads}.values()
        uses = sum(planner.extent(*access.context.axes) for access in distinct) / max(planner.extent(*site.axes), 1)
        loads = len(set(find(Load, value)))
        cost = arithmetic_cycles(planner.target, value) + (loads - 1) / 2
        is_cheap = (uses - 1) * cost <= _STAGING_CYCLES * min(uses, 3) and (uses < 4 or not cost)
        if not planner.agrees(name, "inline", is_cheap and len(distinct) * loads <= _MAX_LOADS, structural=True):
            if uses > 1:
                planner.note_alternative(f"Inlined, each element of {buffer.name} would be computed {uses:.3g} times.")
            continue
        for named in (True,) if in_chain and len(reads) > len(distinct) else (False, True):
            with planner.attempt() as outcome:
                variables.update(_inline(planner, site.node, reads, named))
            if outcome.refusal != _TOO_LARGE:
                break


def _readers(reads: Sequence[Access]) -> list[Block]:
    return list(dict.fromkeys(read.context.block for read in reads if read.context.block))


def _inline(planner: Planner, producer: Block, reads: Sequence[Access], named: bool) -> Sequence[str]:
    """Returns the blocks that set variables."""
    assert producer.store
    schedule, readers = planner.schedule, _readers(reads)
    new = schedule.compute_inline(producer.name, named=True) if named else schedule.compute_inline(producer.name)
    changes = [*((old, old.name) for old in readers), *((readers[0], name) for name in new)]
    if any(grows_too_much(old, planner.block(name).node, producer.store.value) for old, name in changes):
        raise Declined(_TOO_LARGE)
    how = "becomes a variable in its readers' loops" if new else "is inlined"
    planner.note(f"{producer.store.buffer.name} {how}, which costs less than storing it.")
    return new
