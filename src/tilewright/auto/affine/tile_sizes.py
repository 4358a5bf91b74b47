"""Chooses the sizes of a band's tiles from their footprints."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.auto.choices import Choice, Decisions, Features, sizes_up_to
from tilewright.auto.context import Planner
from tilewright.ir.footprint import NumericFootprint
from tilewright.ir.sites import Site
from tilewright.ir.stmt import Loop
from tilewright.targets.base import LINE_BYTES, PAGE_BYTES


@dataclass(frozen=True)
class _TileFeatures:
    """Describes the tile sizes that the tuner proposes, for its cost model."""

    footprint: NumericFootprint
    sizes: Mapping[str, int]
    extents: Mapping[str, int]
    caches: tuple[int, ...]
    threads: int

    def __call__(self, values: Decisions) -> Features:
        sizes = {name: min(int(values.get(name, size)), self.extents[name]) for name, size in self.sizes.items()}
        counts = [-(-self.extents[name] // size) for name, size in sizes.items()]
        whole, first = self.footprint.bytes(sizes), self.footprint.bytes(sizes | {next(iter(sizes)): 1})
        return {
            **{f"size {n}": size for n, size in enumerate(sizes.values())},
            **{f"tasks {n}": count / self.threads for n, count in enumerate(counts)},
            "instances": math.prod(sizes.values()),
            "tile": whole / self.caches[1],
            "slice": first / self.caches[1],
            "traffic": whole * math.prod(counts) / math.prod(self.extents.values()),
        }


def given_sizes(sizes: Sequence[int], loops: Sequence[Loop]) -> list[int]:
    """Gives each loop one of the user's sizes, if there are any. The last size also stands for any further loops."""
    return [sizes[min(position, len(sizes) - 1)] for position in range(len(loops))] if sizes else []


def chosen_sizes(planner: Planner, site: Site[Loop], loops: Sequence[Loop], sizes: Sequence[int]) -> list[int]:
    """Offers a rule's tile sizes to the tuner, and returns them with its decisions applied."""
    extents = {loop.name: max(planner.extent(*loop.axes), 1) for loop in loops}
    own = dict(zip(extents, sizes, strict=True))
    features = _TileFeatures(planner.footprint(site), own, extents, planner.target.caches, planner.target.threads)
    knobs = {name: sizes_up_to(extent, 2) for name, extent in extents.items()}
    values = planner.choose(Choice(f"tiles of {site.node.name}", knobs, describe=features, defaults=own))
    return [int(values.get(name, size)) for name, size in own.items()]


def strided_accesses(planner: Planner, site: Site[Loop], name: str) -> int:
    """Counts the innermost accesses that jump to another cache line with each iteration of a loop."""
    deepest = max((len(access.context.axes) for access in site.accesses), default=0)
    elements = {a.element for a in site.accesses if len(a.context.axes) == deepest}
    return sum(planner.stride(element, name) * element.dtype.itemsize >= LINE_BYTES for element in elements)


def tile_sizes(planner: Planner, site: Site[Loop], loops: Sequence[Loop], room: int, whole: bool = False) -> list[int]:
    """Finds sizes at which a tile fits in `room` bytes: the `whole` tile, or one iteration of its first loop.

    A loop along which all accesses are dense gets rows of up to a page. Without one, the tile is square.
    """
    extents = {loop.name: max(planner.extent(*loop.axes), 1) for loop in loops}
    along = min(reversed(extents), key=lambda name: strided_accesses(planner, site, name))
    itemsize = max(access.buffer.dtype.itemsize for access in site.accesses)
    is_square = strided_accesses(planner, site, along) > 0
    # A skewed loop's box is wider than any row.
    row = max((planner.number(access.buffer.shape[-1]) for access in site.accesses if access.indices), default=1)
    long = extents[along] if row * itemsize <= PAGE_BYTES else PAGE_BYTES // itemsize
    footprint = planner.footprint(site)
    for side in 256, 192, 128, 96, 64, 48, 32, 24, 16, 12, 8, 6, 4:
        sizes = {name: long if name == along and not is_square else side for name in extents}
        if footprint.bytes(sizes | ({} if is_square or whole else {loops[0].name: 1})) <= room:
            break
    return [min(sizes[name], extent) for name, extent in extents.items()]
