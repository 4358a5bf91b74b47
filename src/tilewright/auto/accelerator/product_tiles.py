"""Sizes the tiles of a product on a matrix unit, so that they fit all its operands' memories at once."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.auto.accelerator.measures import Allowance, accelerator_of
from tilewright.auto.accelerator.tiles import granule
from tilewright.auto.context import Planner
from tilewright.auto.contraction.mappings import LoopMapping, MappedOperand

RESULT_STRIPS = 4
"""Results leave in this many strips, so that the links on their way overlap."""
_MAX_OPTIONS = 48


@dataclass(frozen=True)
class ProductTile:
    """The size of a tile along each of an instruction's loops."""

    sizes: dict[str, int]
    cycles: float
    options: dict[str, list[int]]
    """The sizes that were compared."""


def best_tile(planner: Planner, mapping: LoopMapping, allowance: Allowance, is_summed: bool) -> ProductTile:
    """Finds the fastest tile that fits. Its time is that of the busiest pipe, plus filling and draining the pipes once.

    `is_summed` says that the vector unit adds the results to something else. Arrays hold all sizes at once.
    """
    target, member, spatial = accelerator_of(planner), mapping.members[0], mapping.target.axes
    options = {name: _sizes(planner, mapping, name) for name in mapping.groups}
    size = dict(zip(options, np.ix_(*(np.array(own, float) for own in options.values())), strict=True))
    count = {name: np.ceil(planner.extent(*group) / size[name]) for name, group in mapping.groups.items()}
    tiles = planner.extent(*mapping.batch) * math.prod(count[name] for name in count if name in spatial)
    steps = planner.extent(*mapping.passes) * math.prod(count[name] for name in count if name not in spatial)
    turns = np.ceil(tiles / allowance.cores)
    once = math.prod(size[name] / member.extents[name] for name in size) * member.cycles
    busy: dict[str, Any] = {"": turns * steps * (once + 1)}
    room: dict[str, Any] = {}
    ends = once
    for use in mapping.uses:
        tile = math.prod(size[str(name)] for name in use.axes) * use.access.dtype.itemsize
        own, home = use.operand.memory, use.loads[0].buffer.memory
        links = target.route(own, home) if use.written else target.route(home, own)
        is_in_vector_memory = is_summed if use.written else len(links) < 2
        for memory in {own, target.vector.memory} if is_in_vector_memory else {own}:
            room[memory] = room.get(memory, 0) + tile * (1 + (len(links) < 2))
        for link, following in zip(links, [*links[1:], None], strict=False):
            time = tile / link.bytes_per_cycle
            waste = max(link.burst / _run_bytes(planner, mapping, use), 1)
            reuse = 1 if use.written or link is links[-1] else _distinct(planner, mapping, use, size, turns)
            busy[link.pipe] = busy.get(link.pipe, 0) + turns * (1 if use.written else steps) * (
                time * waste * reuse + 1
            )
            use_time = tile / following.bytes_per_cycle + following.latency if following else once
            # With two copies of a buffer, only two of its transfers can be under way.
            busy[f"{link} {own}"] = turns * (1 if use.written else steps) * (time + link.latency + use_time) / 2
            ends = ends + time / (RESULT_STRIPS if use.written and link is not links[-1] else 1)
    cycles = np.maximum.reduce(np.broadcast_arrays(*busy.values())) + ends
    cycles = cycles * (1 + sum(_is_transposed(planner, mapping, use) for use in mapping.uses) / 50)
    for memory, taken in room.items():
        cycles = np.where(taken <= target.memory(memory).capacity * allowance.share, cycles, math.inf)
    best = np.unravel_index(np.argmin(cycles), cycles.shape)
    return ProductTile({n: own[k] for (n, own), k in zip(options.items(), best, strict=True)}, cycles[best], options)


def _is_transposed(planner: Planner, mapping: LoopMapping, use: MappedOperand) -> bool:
    return planner.stride(use.loads[0], mapping.groups[str(use.axes[-1])][-1].name) != 1


def _run_bytes(planner: Planner, mapping: LoopMapping, use: MappedOperand) -> int:
    groups = (group for name, group in mapping.groups.items() if name in use.axes)
    runs = (planner.extent(*group) for group in groups if planner.stride(use.loads[0], group[-1].name) == 1)
    return max(runs, default=1) * use.access.dtype.itemsize


def _distinct(planner: Planner, mapping: LoopMapping, use: MappedOperand, size: dict[str, Any], turns: Any) -> Any:
    """Estimates what part of an operand's tiles is fetched, given that windows overlap and that a core can keep one."""
    used = planner.extent(*(axis for axis in mapping.axes if axis.name in use.value.variables))
    whole = math.prod(map(planner.number, use.loads[0].buffer.shape))
    part = min(whole / used, 1)
    is_kept = not mapping.batch
    for name in (str(name) for name in use.axes if name in mapping.target.axes):
        extent, row = planner.extent(*mapping.groups[name]), planner.extent(*mapping.groups[name][1:])
        box = np.minimum((np.ceil(size[name] / row) + 2 * (whole < used)) * row, extent)
        part, is_kept = part * np.maximum(box / size[name], 1), is_kept & (size[name] >= extent)
    return part / np.where(is_kept, turns, 1)


def _sizes(planner: Planner, mapping: LoopMapping, name: str) -> list[int]:
    """Lists the sizes along a loop of the instruction that divide the workload's loops into nearly equal parts.

    If possible, they divide a fused reduction into boxes, and end where the results of another batch begin.
    """
    group, unit = mapping.groups[name], mapping.members[0].extents[name]
    extent = planner.extent(*group)
    last = group[-1].name
    part = math.lcm(unit, granule(planner, planner.loop(last), last))
    count = -(-extent // part)
    whole = -(-extent // unit) * unit
    sizes = sorted({whole, *(part * -(-count // parts) for parts in range(2, count + 1))})[:_MAX_OPTIONS]
    if name not in mapping.target.axes:
        ends = [planner.extent(*group[n:]) for n in range(1, len(group))]
        return [n for n in sizes if all(n % end == 0 or end % n == 0 for end in ends)] or sizes
    subscripts = (value.variables for value in mapping.target.loads[0].indices if last in value.variables)
    if any(axis.name in names for names in subscripts for axis in mapping.batch):
        return [n for n in sizes if extent % n == 0] or sizes
    return sizes
