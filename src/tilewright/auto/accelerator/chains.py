"""Runs each strip of a chain of reductions on one core, with all that it passes on in the vector unit's memory."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tilewright.auto.accelerator.fitting import place_to_fit
from tilewright.auto.accelerator.measures import Allowance, accelerator_of, box_bytes, streaming_blocks
from tilewright.auto.accelerator.nests import count_products, has_mapping, place_blocks
from tilewright.auto.accelerator.tiles import bind_to_cores, share_among_cores
from tilewright.auto.context import Declined, Planner
from tilewright.auto.contraction.driver import open_blocks
from tilewright.auto.contraction.isolation import isolate
from tilewright.auto.fusion.strips import fuse_strips
from tilewright.ir.sites import accesses_to
from tilewright.ir.stmt import temporaries_of


def place_chains(planner: Planner) -> None:
    """Keeps each chain that the fusion policy wants in strips, such as attention, on the chip."""
    fuse_strips(planner, _place_strips)


def _place_strips(planner: Planner, loops: Sequence[str]) -> None:
    if planner.loop(loops[0]).parent:
        raise Declined("another loop lies around them")
    for block, own in open_blocks(planner, loops[-1]):
        isolate(planner, [block], own)
    counts = {block: len(own) for block, own in open_blocks(planner, loops[-1])}
    others = set(planner.schedule.blocks()).difference(counts)
    free = 1 - _keep_on_chip(planner, loops[-1])
    if refusal := place_to_fit(planner, partial(_place, planner, loops, counts, free), others):
        raise Declined(str(refusal).splitlines()[0])
    planner.finish(*set(planner.schedule.blocks()).difference(others))


def _keep_on_chip(planner: Planner, strips: str) -> float:
    """Moves a strip's temporaries to the vector unit's memory, and returns the part of it that they take."""
    target = accelerator_of(planner)
    memory = target.memory(target.vector.memory)
    total = 0
    for buffer in temporaries_of(planner.loop(strips).node):
        if found := accesses_to(planner.program, buffer.name):
            planner.schedule.set_scope(buffer.name, memory.name)
            total += box_bytes(planner, found, len(found[0].private_axes), memory.name)
    if total >= memory.capacity:
        raise Declined(f"a strip does not fit into {memory.name}")
    return total / memory.capacity


def _place(planner: Planner, loops: Sequence[str], counts: dict[str, int], free: float, whole: Allowance) -> None:
    """Gives the strips to the cores, and each block to a unit. `counts` says how many loops each has to itself."""
    s = planner.schedule
    cores, allowance = share_among_cores(planner, loops, replace(whole, share=whole.share * free))
    even = replace(allowance, share=2 * allowance.share / max(streaming_blocks(planner, counts), 2))
    for block, count in counts.items():
        if block in s.blocks():
            _place_block(planner, block, len(s.loops(block)) - count, even, whole.share)
    bind_to_cores(planner, cores)


def _place_block(planner: Planner, block: str, depth: int, allowance: Allowance, most: float) -> None:
    """Gives a block to a unit. A product may double its share up to `most`, until it has room on the matrix unit."""
    before = planner.copy()
    place_blocks(planner, [block], depth, allowance)
    if count_products(planner) > count_products(before) or not has_mapping(before, block):
        return
    while allowance.share < most:
        allowance = replace(allowance, share=min(2 * allowance.share, most))
        larger = before.copy()
        place_blocks(larger, [block], depth, allowance)
        if count_products(larger) > count_products(before):
            planner.restore(larger)
            return
