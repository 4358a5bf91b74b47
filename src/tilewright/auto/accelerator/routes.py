"""Adds the copies along an accelerator's links that a block needs, each in the loop where it costs least."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.auto.accelerator.measures import Allowance, accelerator_of, box_bytes
from tilewright.auto.context import Planner
from tilewright.errors import ScheduleError
from tilewright.ir.buffer import Buffer
from tilewright.ir.inits import from_anchor
from tilewright.ir.nests import axes_of
from tilewright.ir.stmt import Block, read_by, temporaries_of, written_by
from tilewright.ir.substitute import bound_conditions, bound_store
from tilewright.lower.accelerator.boxes import copy_needs, padded_source
from tilewright.lower.accelerator.instructions import operands_of, scalars_of, vector_problem

_SLACK = 1.15
"""A copy stays in an inner loop, where it is small and overlaps with the work, for this much more traffic."""


def route(planner: Planner, block: str, rank: int, allowance: Allowance, spare_cycles: float = 0) -> None:
    """Adds the copies that a block needs, whose innermost `rank` loops are one tile.

    Its links have `spare_cycles` for each tile, in which traffic costs nothing.
    """
    target = accelerator_of(planner)
    site = planner.block(block)
    store = site.node.store
    assert store
    source = padded_source(store.value) if site.node.copy else None
    links = target.route(source.buffer.memory, store.buffer.memory) if source else ()
    if source and links:
        axes = axes_of(site.loops[len(site.loops) - rank :])
        if links[-1].copy(copy_needs(bound_store(site.node), axes, bound_conditions(site.node)) or frozenset()):
            if len(links) > 1:
                spare = spare_cycles * min(link.bytes_per_cycle for link in links[:-1])
                _stage(planner, block, source.buffer, target.scope(links[-1].source), rank, allowance, spare)
            return
    scalars = scalars_of(planner.program)
    if problem := vector_problem(site.node, target.vector, scalars):
        raise ScheduleError(f"the {target.vector.name} unit cannot run {block}, since {problem}.")
    for buffer in operands_of(site.node, scalars):
        if buffer.memory != target.vector.memory:
            _stage(planner, block, buffer, target.vector.memory, rank, allowance, 0)


def route_new(planner: Planner, known: Sequence[str], allowance: Allowance) -> None:
    """Routes the copies that are not among the `known` blocks."""
    for name in [name for name in planner.schedule.blocks() if name not in known]:
        route(planner, name, len(planner.block(name).private_loops), replace(allowance, share=0))


def _stage(
    planner: Planner, block: str, buffer: Buffer, memory: str, rank: int, allowance: Allowance, spare: float
) -> None:
    s = planner.schedule
    site = planner.block(block)
    target = accelerator_of(planner)
    is_written = buffer.name in written_by(site.node)
    directions = [(memory, buffer.memory)] if is_written else []
    if buffer.name in read_by(site.node):
        directions.append((buffer.memory, memory))
    for source, destination in directions:
        if not target.route(source, destination):
            raise ScheduleError(f"no links lead from {target.named(source)} to {target.named(destination)}.")
    depth = _depth(planner, site.node, buffer, memory, rank, allowance, spare)
    known = s.blocks()
    at = site.loops[depth - 1].name if depth else None
    if is_written:
        s.cache(buffer.name, memory, block, at=at)
    else:
        s.cache_read(block, buffer.name, memory, at=at)
    route_new(planner, known, allowance)


def _depth(
    planner: Planner, block: Block, buffer: Buffer, memory: str, rank: int, allowance: Allowance, spare: float
) -> int:
    """Chooses how many loops lie around the copy of an operand."""
    site = planner.block(block.name)
    loops = site.loops
    is_written = buffer.name in written_by(block)
    deepest = len(loops) - rank
    if block.init and (is_written or buffer.name in read_by(block.init)):
        deepest = min(deepest, len(loops) - len(from_anchor(block, loops)))
    depths = [deepest]
    for depth in range(deepest - 1, max(allowance.floor, (len(loops) - len(site.private_loops)) * is_written) - 1, -1):
        if buffer in temporaries_of(loops[depth]) or (not is_written and buffer.name in written_by(loops[depth])):
            break
        depths.append(depth)
    found = [access for access in site.accesses if access.buffer == buffer]
    room = accelerator_of(planner).memory(memory).capacity * allowance.share
    traffic = {}
    for depth in depths:
        size = box_bytes(planner, found, len(axes_of(loops[:depth])), memory)
        copies = min(planner.extent(*axes_of(loops[allowance.floor : depth])), 2)
        if depth == deepest or size * copies <= room:
            traffic[depth] = size / planner.extent(*axes_of(loops[depth:deepest]))
    enough = max(_SLACK * min(traffic.values()), spare)
    best = next(depth for depth, size in traffic.items() if size <= enough)
    return deepest - planner.pick(
        block.name, f"levels of {buffer.name}", deepest - best, [deepest - n for n in traffic]
    )
