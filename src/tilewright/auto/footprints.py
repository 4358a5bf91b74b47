"""Estimates of how much memory a tile touches, and the tile sizes that follow."""

import math
from collections.abc import Mapping, Sequence

from tilewright.auto.planner import Planner
from tilewright.ir.accesses import Access, by_buffer
from tilewright.ir.expr import Load
from tilewright.ir.index import Index
from tilewright.ir.sites import Site
from tilewright.ir.stmt import Loop
from tilewright.targets.target import LINE_BYTES

_ROW_BYTES = 4096
"""A tile's rows are at most this long, which is enough for prefetching and to amortize a loop's start."""
_HALO = 8


def touched_bytes(planner: Planner, site: Site[Loop], counts: Mapping[str, int]) -> int:
    """What a nest touches when some of its loops run this often, and the others in full."""
    depth, total = len(site.context.axes), 0
    for group in by_buffer(site.accesses).values():
        boxes: dict[object, list[Access]] = {}
        for access in group:
            if len(access.shared_axes) <= depth:
                boxes.setdefault(tuple(value.terms for value in access.indices), []).append(access)
        total += sum(_box_bytes(planner, same, depth, counts) for same in boxes.values())
    return total


def _box_bytes(planner: Planner, found: Sequence[Access], depth: int, counts: Mapping[str, int]) -> int:
    buffer = found[0].buffer
    runs = {axis.name: counts.get(axis.name) or planner.extent(axis) for axis in found[0].context.axes[depth:]}

    def width(axis: int, value: Index) -> int:
        length, steps = planner.number(buffer.shape[axis]), [value.coefficient(name) for name in runs]
        offsets = [access.indices[axis].offset for access in found]
        reach = sum(
            abs(length if step is None else step) * (n - 1) for step, n in zip(steps, runs.values(), strict=True)
        )
        return min(length, reach + min(max(offsets) - min(offsets), _HALO) + 1)

    *outer, last = [1, *(width(axis, value) for axis, value in enumerate(found[0].indices))]
    return math.prod(outer) * max(last * buffer.dtype.itemsize, LINE_BYTES)


def strided_accesses(planner: Planner, site: Site[Loop], name: str) -> int:
    """How many of the innermost accesses jump to another cache line with each iteration of a loop."""
    deepest = max((len(access.context.axes) for access in site.accesses), default=0)
    elements = {Load(a.buffer, a.indices) for a in site.accesses if len(a.context.axes) == deepest}
    return sum(planner.stride(element, name) * element.dtype.itemsize >= LINE_BYTES for element in elements)


def tile_sizes(planner: Planner, site: Site[Loop], loops: Sequence[Loop], room: int, whole: bool = False) -> list[int]:
    """Sizes for a band such that a tile fits in `room` bytes: the `whole` of it, or an iteration of its first loop."""
    extents = {loop.name: max(planner.extent(*loop.axes), 1) for loop in loops}
    along = min(reversed(extents), key=lambda name: strided_accesses(planner, site, name))
    itemsize = max(access.buffer.dtype.itemsize for access in site.accesses)
    is_square = strided_accesses(planner, site, along) > 0
    # A skewed loop's box is wider than any row.
    row = max((planner.number(access.buffer.shape[-1]) for access in site.accesses if access.indices), default=1)
    long = extents[along] if row * itemsize <= _ROW_BYTES else _ROW_BYTES // itemsize
    for side in 256, 192, 128, 96, 64, 48, 32, 24, 16, 12, 8, 6, 4:
        sizes = {name: long if name == along and not is_square else side for name in extents}
        if touched_bytes(planner, site, sizes | ({} if is_square or whole else {loops[0].name: 1})) <= room:
            break
    return [min(sizes[name], extent) for name, extent in extents.items()]
