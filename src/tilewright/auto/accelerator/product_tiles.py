"""Sizes the tiles of a product on a matrix unit, so that they fit all its operands' memories at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright.auto.accelerator.measures import Allowance
from tilewright.auto.accelerator.product_cycles import Epilogue, TileEstimate
from tilewright.auto.accelerator.product_inputs import Reuse
from tilewright.auto.accelerator.stacks import Stack, stack_for
from tilewright.auto.accelerator.tiles import granule
from tilewright.auto.context import Planner
from tilewright.auto.contraction.mappings import LoopMapping, family_of

_MAX_OPTIONS = 48
_MAPPINGS = 3
"""How many of the best mappings the tuner may choose from."""


@dataclass(frozen=True)
class ProductTile:
    """The size of a tile along each of an instruction's loops, and how long the copy of each input lasts."""

    mapping: LoopMapping
    sizes: dict[str, int]
    reuse: list[Reuse]
    cycles: float
    options: dict[str, list[int]]
    """The sizes that were compared."""
    depth: int = 0
    """How many of the loops around the product lie outside those that it was chosen for."""
    stack: Stack | None = None


def ranked_tiles(
    planner: Planner, block: str, mappings: Sequence[LoopMapping], allowance: Allowance, epilogue: Epilogue
) -> list[ProductTile]:
    """Returns the best tile of each mapping that has one, the fastest or the tuner's first."""
    found: list[ProductTile] = []
    for mapping in sorted(mappings, key=lambda mapping: _unit_cycles(planner, mapping)):
        if len(found) >= _MAPPINGS and _unit_cycles(planner, mapping) / allowance.cores > found[0].cycles:
            break
        if (tile := _best_tile(planner, mapping, allowance, epilogue)).cycles < math.inf:
            found = sorted([*found, tile], key=lambda tile: tile.cycles)
    if found:
        tile = found.pop(planner.pick(block, "mapping", 0, range(len(found[:_MAPPINGS])), structural=True))
        sizes = {name: planner.pick(block, f"tile {name}", n, tile.options[name]) for name, n in tile.sizes.items()}
        found.insert(0, replace(tile, sizes=sizes))
    own = {axis.name for mapping in mappings for axis in mapping.axes}
    depth = next((n for n, loop in enumerate(planner.schedule.loops(block)) if loop in own), 0)
    return [replace(tile, depth=depth, stack=stack_for(planner, tile.mapping, tile.sizes, allowance)) for tile in found]


def _unit_cycles(planner: Planner, mapping: LoopMapping) -> float:
    """Returns the time that one matrix unit needs at least, with its padding."""
    member = mapping.members[0]
    calls = math.prod(-(-planner.extent(*group) // member.extents[name]) for name, group in mapping.groups.items())
    return calls * planner.extent(*mapping.batch, *mapping.passes) * member.cycles


def _best_tile(planner: Planner, mapping: LoopMapping, allowance: Allowance, epilogue: Epilogue) -> ProductTile:
    options = {name: _sizes(planner, mapping, name) for name in mapping.groups}
    axes = np.ix_(*(np.array(own, float) for own in options.values()), *(np.array(Reuse) for _ in mapping.inputs))
    estimate = TileEstimate(planner, mapping, dict(zip(options, axes, strict=False)), allowance)
    cycles = estimate.cycles(axes[len(options) :], epilogue)
    cycles = np.broadcast_to(cycles, [axis.size for axis in axes])
    best = np.unravel_index(np.argmin(cycles), cycles.shape)
    sizes = {name: own[n] for (name, own), n in zip(options.items(), best, strict=False)}
    return ProductTile(mapping, sizes, [Reuse(int(n)) for n in best[len(options) :]], float(cycles[best]), options)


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
    if mapping.has_epilogue and name not in mapping.target.axes:
        return [extent if mapping.is_exact(name) else whole]
    sizes = sorted({whole, *(part * -(-count // parts) for parts in range(2, count + 1))})[:_MAX_OPTIONS]
    if mapping.is_exact(name):  # A tile is part of one call, or some whole calls, or all of the loop.
        call = family_of(mapping.family.sample).members[0].extents[name]
        calls = -(-extent // call)
        larger = sorted({call * -(-calls // parts) for parts in range(1, calls + 1)})[:_MAX_OPTIONS]
        sizes = sorted({min(n, extent) for n in (*(n for n in sizes if n < call), *larger)})
    if name not in mapping.target.axes:
        ends = [planner.extent(*group[n:]) for n in range(1, len(group))]
        return [n for n in sizes if all(n % end == 0 or end % n == 0 for end in ends)] or sizes
    subscripts = (value.variables for value in mapping.target.loads[0].indices if last in value.variables)
    if any(axis.name in names for names in subscripts for axis in mapping.batch):
        return [n for n in sizes if extent % n == 0] or sizes
    return sizes
