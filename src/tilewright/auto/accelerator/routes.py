"""Adds the copies along an accelerator's links that a block needs, each in the loop where it costs least.

Routing ends, since each kind of copy adds only simpler ones. An operand's copy in the shape of a tile may need a box
around it, a box must go on links, and a copy on links leaves one with a link fewer.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tilewright.auto.accelerator.measures import Allowance, accelerator_of, box_bytes, is_packed
from tilewright.auto.context import Declined, Planner
from tilewright.auto.contraction.steps import loop_around
from tilewright.errors import ScheduleError
from tilewright.ir.buffer import GLOBAL, Buffer
from tilewright.ir.expr import Load
from tilewright.ir.index import Expr
from tilewright.ir.inits import from_anchor
from tilewright.ir.nests import axes_of
from tilewright.ir.node import find
from tilewright.ir.sites import Site
from tilewright.ir.stmt import Block, read_by, temporaries_of, written_by
from tilewright.ir.substitute import bound_conditions, bound_store
from tilewright.lower.accelerator.boxes import copy_needs, flat_offset, padded_source, rectangle
from tilewright.lower.accelerator.instructions import operands_of, scalars_of, vector_problem
from tilewright.lower.accelerator.packing import packed_copy
from tilewright.schedule.reindexing import occurrences, subexpressions

_SLACK = 1.15
"""A copy stays in an inner loop, where it is small and overlaps with the work, for this much more traffic."""


def route(planner: Planner, block: str, rank: int, allowance: Allowance, levels: int | None = None) -> None:
    """Adds the copies that a block needs, whose innermost `rank` loops are one tile.

    A copy into a memory on the way lies outside so many `levels` of the other loops, if that is given and fits.
    """
    if _route_on_links(planner, block, rank, allowance, levels):
        return
    for buffer in _far_operands(planner, block):
        if not _stage_by_loops(planner, block, buffer, rank, allowance):
            _stage_box(planner, block, buffer, accelerator_of(planner).vector.memory, rank, allowance)


def _far_operands(planner: Planner, block: str) -> Iterator[Buffer]:
    """Yields the operands that have to be staged before the vector unit can run a block."""
    vector, node, scalars = accelerator_of(planner).vector, planner.block(block).node, scalars_of(planner.program)
    if problem := vector_problem(node, vector, scalars):
        raise ScheduleError(f"the {vector.name} unit cannot run {block}, since {problem}.")
    for buffer in operands_of(node, scalars):
        # The copy of a target may have taken the init along, with what only that reads.
        if buffer.memory != vector.memory and buffer in operands_of(planner.block(block).node, scalars):
            yield buffer


def _route_on_links(planner: Planner, block: str, rank: int, allowance: Allowance, levels: int | None = None) -> bool:
    """Stages a copy in the memories on its way. Returns False unless the block is a copy that links can make."""
    target = accelerator_of(planner)
    site = planner.block(block)
    store = site.node.store
    assert store
    if is_packed(planner, store.value, store.buffer.dtype, store.buffer.memory) and packed_copy(site):
        links, value = target.route(GLOBAL, store.buffer.memory), bound_store(site.node).value
        tile = _tile_loops(site, rank)
        if len(links) == 1 or (
            links and stage_packed(planner, block, value, links[-1].source, tile, allowance, levels)
        ):
            return True
    source = padded_source(store.value) if site.node.copy else None
    if not source or not (links := target.route(source.buffer.memory, store.buffer.memory)):
        return False
    axes = axes_of(site.loops[len(site.loops) - rank :])
    if not links[-1].copy(copy_needs(bound_store(site.node), axes, bound_conditions(site.node)) or frozenset()):
        return False
    if len(links) > 1:
        _stage_box(planner, block, source.buffer, target.scope(links[-1].source), rank, allowance, levels)
    return True


def stage_packed(
    planner: Planner,
    block: str,
    value: Expr,
    memory: str,
    tile: Sequence[str],
    allowance: Allowance,
    levels: int | None = None,
) -> bool:
    """Copies a part of a block's value to a memory, in tiles that the host packs. Returns whether it can.

    `tile` has the block's innermost loops, in the order in which the copy is to have those that it needs.
    """
    site = planner.block(block)
    buffer = find(Load, value)[0].buffer
    outer = [loop.name for loop in site.loops[: len(site.loops) - len(tile)]]

    def axes(depth: int) -> list[str]:
        return [name for name in (*outer[depth:], *tile) if name in value.variables and planner.length(name) > 1]

    def size(depth: int) -> int:
        return accelerator_of(planner).memory(memory).room([*map(planner.length, axes(depth))], value.dtype.itemsize)

    with planner.attempt() as outcome:
        depth = _depth(planner, site, buffer, memory, len(tile), allowance, levels, size)
        path = next(path for path, own in subexpressions(bound_store(site.node).value) if own == value)
        at = outer[depth - 1] if depth else None
        copy = planner.schedule.reindex(block, buffer.name, at=at, axes=axes(depth), memory=memory, factor=path)
        if not _route_on_links(planner, copy, len(planner.block(copy).private_loops), replace(allowance, share=0)):
            raise Declined("the host cannot pack it.")
    return not outcome.refusal


def route_new(planner: Planner, known: Sequence[str], allowance: Allowance) -> None:
    """Routes the copies that are not among the `known` blocks."""
    for name, rank in _new_copies(planner, known):
        route(planner, name, rank, replace(allowance, share=0))


def _new_copies(planner: Planner, known: Sequence[str]) -> list[tuple[str, int]]:
    return [(name, len(planner.block(name).private_loops)) for name in planner.schedule.blocks() if name not in known]


def _stage_by_loops(planner: Planner, block: str, buffer: Buffer, rank: int, allowance: Allowance) -> bool:
    """Gives each access to an operand a copy in the shape of the tile, where a box around them all would not do."""
    s, site = planner.schedule, planner.block(block)
    uses = occurrences(bound_store(site.node), buffer)
    if buffer.memory != GLOBAL or not uses:
        return False
    memory = accelerator_of(planner).vector.memory
    if is_packed(planner, uses[0], buffer.dtype, memory) and _is_read_across(planner, site, uses[0], rank):
        return stage_packed(planner, block, uses[0], memory, _tile_loops(site, rank), allowance)
    if not (_is_fused(planner, site, uses[0], rank) if len(uses) == 1 else _lie_apart(planner, site, buffer, rank)):
        return False
    allowance = replace(allowance, share=0)
    with planner.attempt() as outcome:
        known = s.blocks()
        for _ in uses:
            s.reindex(block, buffer.name, at=loop_around(planner, block, rank), memory=memory)
        for name, own in _new_copies(planner, known):
            if _route_on_links(planner, name, own, allowance):
                continue
            if len(uses) == 1:
                raise Declined("its copy would need the same box.")
            for far in _far_operands(planner, name):
                _stage_box(planner, name, far, memory, own, allowance)
    return not outcome.refusal


def _tile_loops(site: Site[Block], rank: int) -> list[str]:
    return [axis.name for axis in axes_of(site.loops[len(site.loops) - rank :])]


def _is_read_across(planner: Planner, site: Site[Block], load: Load, rank: int) -> bool:
    """Says whether a tile reads a box of an array, but its last loop does not run along the array's last axis."""
    names = _tile_loops(site, rank)
    return bool(names) and planner.stride(load, names[-1]) > 1 and rectangle(load, names) is not None


def _is_fused(planner: Planner, site: Site[Block], load: Load, rank: int) -> bool:
    """Says whether only fused loops keep an access from being a box, and links can copy it as it lies in memory."""
    names = _tile_loops(site, rank)
    is_divided = any(atom.variables.intersection(names) for value in load.indices for atom in value.compounds)
    is_even = is_divided and all(flat_offset(load, site.axes).coefficient(name) is not None for name in names)
    return is_even and can_reshape(planner)


def stage_fused_rows(planner: Planner, block: str, load: Load, memory: str, depth: int, allowance: Allowance) -> None:
    """Copies an input to a memory on its way, inside `depth` loops, with one axis for the subscripts of fused loops."""
    s, site = planner.schedule, planner.block(block)
    if not _is_fused(planner, site, load, len(site.loops) - depth):
        raise Declined("its tile is a box.")
    inner = {axis.name for axis in axes_of(site.loops[depth:]) if axis.extent.constant != 1}
    offset = flat_offset(load, site.axes)
    parts = [offset.part(own) for value in load.indices if (own := value.variables & inner)]
    axes = [part // math.gcd(*(step for _, step in part.terms)) for part in dict.fromkeys(parts) if part.terms]
    known = s.blocks()
    at = loop_around(planner, block, len(site.loops) - depth)
    s.reindex(block, load.buffer.name, at=at, axes=axes, memory=memory)
    for name, rank in _new_copies(planner, known):
        if not _route_on_links(planner, name, rank, allowance):
            raise Declined("no link can copy its rows.")


def can_reshape(planner: Planner) -> bool:
    """Says whether the links between the main memory and the vector unit can give a box another shape."""
    target = accelerator_of(planner)
    routes = target.route(GLOBAL, target.vector.memory), target.route(target.vector.memory, GLOBAL)
    return all(links[-1].copy(frozenset(["strides"])) for links in routes)


def _lie_apart(planner: Planner, site: Site[Block], buffer: Buffer, rank: int) -> bool:
    """Says whether most of the box around a tile's reads of a buffer is unused."""
    found = [access for access in site.accesses if access.buffer == buffer]
    depth = len(axes_of(site.loops[: len(site.loops) - rank]))
    memory = accelerator_of(planner).vector.memory
    apart = sum(box_bytes(planner, [access], depth, memory) for access in found)
    return buffer.name not in written_by(site.node) and 2 * apart < box_bytes(planner, found, depth, memory)


def _stage_box(
    planner: Planner,
    block: str,
    buffer: Buffer,
    memory: str,
    rank: int,
    allowance: Allowance,
    levels: int | None = None,
) -> None:
    """Has links copy the box around a block's accesses to a buffer into a memory, and back if it is written."""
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
    found = [access for access in site.accesses if access.buffer == buffer]

    def size(depth: int) -> int:
        return box_bytes(planner, found, len(axes_of(site.loops[:depth])), memory)

    depth = _depth(planner, site, buffer, memory, rank, allowance, levels, size)
    known = s.blocks()
    at = loop_around(planner, block, len(site.loops) - depth)
    if is_written:
        s.cache(buffer.name, memory, block, at=at, clipped=True)
    else:
        s.cache_read(block, buffer.name, memory, at=at)
    for name, own in _new_copies(planner, known):
        if not _route_on_links(planner, name, own, replace(allowance, share=0)):
            raise ScheduleError(f"no link can copy the part of {buffer.name} that {block} needs.")


def _unhidden_bytes(planner: Planner) -> float:
    """Returns what starting a copy costs, as traffic. A TPU fetches only one copy ahead, so small ones are waited for.

    A copy whose bytes take as long as its latency is then within the slack.
    """
    target = accelerator_of(planner)
    link = target.links[0]
    return (_SLACK - 1) * link.latency * link.bytes_per_cycle if target.language == "pallas" else 0


def _depth(
    planner: Planner,
    site: Site[Block],
    buffer: Buffer,
    memory: str,
    rank: int,
    allowance: Allowance,
    levels: int | None,
    size_at: Callable[[int], int],
) -> int:
    """Chooses how many loops lie around the copy of an operand, given its bytes for each such number."""
    block, loops = site.node, site.loops
    is_written = buffer.name in written_by(block)
    deepest = len(loops) - rank
    if block.init and (is_written or buffer.name in read_by(block.init)):
        deepest = min(deepest, len(loops) - len(from_anchor(block, loops)))
    depths = [deepest]
    for depth in range(deepest - 1, max(allowance.floor, (len(loops) - len(site.private_loops)) * is_written) - 1, -1):
        if buffer in temporaries_of(loops[depth]) or (not is_written and buffer.name in written_by(loops[depth])):
            break
        depths.append(depth)
    room = allowance.room(accelerator_of(planner).memory(memory))
    traffic = {}
    for depth in depths:
        size = size_at(depth)
        copies = min(planner.extent(*axes_of(loops[allowance.floor : depth])), 2)
        if depth == deepest or size * copies <= room * (1 if memory == accelerator_of(planner).vector.memory else 2):
            traffic[depth] = (size + _unhidden_bytes(planner)) / planner.extent(*axes_of(loops[depth:deepest]))
    best = next(depth for depth, size in traffic.items() if size <= _SLACK * min(traffic.values()))
    if levels is not None:
        best = min(depth for depth in traffic if depth >= deepest - levels)
    return deepest - planner.pick(
        block.name, f"levels of {buffer.name}", deepest - best, [deepest - n for n in traffic]
    )
