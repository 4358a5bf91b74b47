"""Decides when and how a product streams its frozen weights from far away, one panel at a time.

The panels depend on the weights alone. So kernels for one row, for many and for an open number pack the same bytes.
"""

import math
from collections.abc import Sequence

from tilewright.auto import cost
from tilewright.auto.context import Planner
from tilewright.auto.contraction.mappings import LoopMapping, MappedOperand
from tilewright.auto.cpu.partial_sums import outer_sum
from tilewright.auto.cpu.register_tiles import RegisterTile, tile_of
from tilewright.ir.dtypes import FLOAT16, FLOAT32
from tilewright.ir.expr import Cast, Op
from tilewright.ir.node import find
from tilewright.lower.vectorize.widening import WORD_BYTES
from tilewright.targets.base import Target
from tilewright.targets.intrinsics.families import Member

_MANY_PIXELS = 128
"""For more pixels, a convolution's tasks gain more by making their own parts of the copy with a border."""
_OPEN_MARGIN = 8
"""An open number of them may well be this many times less than its hint."""
MAX_OPEN_ROWS = 8
"""The addresses of so many rows stay in registers, even if each is clamped to the last row."""
_MANY_ROWS = 64
"""From so many rows on, widening float16 weights in each run takes longer than fetching them in float32."""
_MAX_GRAIN = 16
"""So many tiles of rows hide the fetching of a panel, and their strips stay in the second-level cache."""
_MAX_REPEATED_DECODING = 16
"""Repeating so many instructions for each vector of weights takes no longer than storing it and loading it again."""


def streams_weights(planner: Planner, tile: RegisterTile, threads: int) -> bool:
    """Says whether a tile's wide input is frozen and large, and its tasks need no copies of their own."""
    wide = [feed for feed in tile.feeds if feed.wide]
    if len(wide) != 1 or not wide[0].frozen or wide[0].tall or threads < planner.target.threads:
        return False
    is_plain = tile.member.make and tile.rows.axis and not tile.mapping.overlapping
    if not is_plain or any(feed.packed and not feed.once for feed in tile.feeds):
        return False
    use = wide[0].use
    moving = [axis for axis in tile.mapping.axes if axis.name in use.value.variables]
    others = [axis for axis in tile.mapping.axes if axis not in moving]
    per_word = max(WORD_BYTES // use.access.dtype.itemsize, 1)  # narrow elements are multiplied so much faster
    is_large = planner.extent(*moving) * use.access.dtype.itemsize * per_word > cost.room(planner.target, 1) // 2
    is_large = is_large or bool(outer_sum(planner, tile.mapping.workload.stores[0]))
    is_tall = planner.extent(*others) > _MANY_PIXELS * per_word * (
        _OPEN_MARGIN if any(a.extent.terms for a in others) else 1
    )
    subscripts = (at.variables for each in tile.mapping.inputs for load in each.loads for at in load.indices)
    steps, pixels = ({axis.name for axis in axes} for axes in (tile.mapping.reducing, others))
    return is_large and not (is_tall and any(names & steps and names & pixels for names in subscripts))


def is_decoded(weights: MappedOperand) -> bool:
    """Says whether streamed weights are floats that are computed from narrower arrays, which can be packed instead."""
    loads = set(weights.loads)
    sizes = [buffer.dtype.itemsize for buffer in {load.buffer for load in loads}]
    return weights.access.dtype == FLOAT32 and len(sizes) == len(loads) and min(sizes) < FLOAT32.itemsize


def widens_once(planner: Planner, tile: RegisterTile, weights: MappedOperand) -> bool:
    """Says whether float16 weights are packed in float32, since a fixed and large number of rows hides their bytes."""
    is_many = not tile.rows.is_open and planner.extent(*tile.rows.group) >= _MANY_ROWS
    return is_many and all(load.dtype == FLOAT16 for load in weights.loads)


def decodes_panels(weights: MappedOperand, row_tiles: int) -> bool:
    """Says whether some tiles of rows should share a decoded panel. Otherwise each decodes in its registers."""
    instructions = len(find(Op, weights.value)) + len(find(Cast, weights.value))
    return (row_tiles - 1) * (instructions - 0.5) > _MAX_REPEATED_DECODING  # the first hides on an idle port in part


def with_common_panels(
    planner: Planner, mappings: Sequence[LoopMapping], threads: int
) -> list[tuple[LoopMapping, list[Member]]]:
    """Lists mappings with their sizes. One that streams weights keeps a single width, and displaces its likes."""
    usable = [mapping for mapping in mappings if mapping.members]
    streaming = [m for m in usable if streams_weights(planner, tile_of(planner, m, m.members[0]), threads)]
    if streaming and outer_sum(planner, streaming[0].workload.stores[0]):
        usable = streaming  # no other plan avoids storing all partial sums
    found = []
    for mapping in usable:
        if mapping in streaming:
            best, columns = _best_for_many_rows(planner, mapping), str(mapping.target.axes[-1])
            alike = [each for each in mapping.members if each.extents[columns] == best.extents[columns]]
            found.append((mapping, [best] if any(axis.extent.terms for axis in mapping.rows) else alike))
        elif all((mapping.rows, mapping.columns) != (other.rows, other.columns) for other in streaming):
            found.append((mapping, mapping.members))
    return found


def _best_for_many_rows(planner: Planner, mapping: LoopMapping) -> Member:
    """Returns the size of tile that is best for very many rows, if two threads share the panels."""
    target = planner.target
    rows, columns = map(str, mapping.target.axes[-2:])
    weights = mapping.input_along(columns)
    batch = planner.extent(*(axis for axis in mapping.batch if axis.name in weights.value.variables))
    lanes = min(member.extents[columns] for member in mapping.family.members)
    vectors = math.ceil(planner.extent(*mapping.columns) / lanes)

    def cycles(member: Member) -> float:
        height, width = member.extents[rows], member.extents[columns]
        terms = math.prod(member.extents.values()) // (height * width)
        size = width * terms * weights.access.dtype.itemsize
        call = cost.overlapped(member.cycles, size / target.levels[1].bytes_per_cycle, target.levels[1])
        panels = math.ceil(vectors * lanes / width) if batch > 1 else vectors * lanes / width  # the last may be narrow
        half = math.ceil(batch * panels) // 2
        return max(half, batch * panels - half) * call / (height * terms)

    return min(mapping.family.members, key=lambda member: (member.extents[rows] > MAX_OPEN_ROWS, cycles(member)))


def panel_depth(target: Target, steps: Sequence[int], step_bytes: int, most_steps: float) -> tuple[int, int]:
    """Returns the `cut` and the `depth` of even passes in which a panel and the next fit the second-level cache."""
    most = max(int(min(cost.room(target, 1) * 3 // 4 // step_bytes, most_steps)), 1)
    cut = next(n for n in range(len(steps)) if math.prod(steps[n + 1 :]) <= most)
    parts = math.ceil(steps[cut] / (most // math.prod(steps[cut + 1 :])))
    parts = next((n for n in range(parts, 2 * parts) if steps[cut] % n == 0), parts)
    return cut, math.ceil(steps[cut] / parts)


def row_grain(row_tiles: int, panels: int, threads: int) -> int:
    """Returns how many tiles of rows a task may take: as many as leave two tasks for each thread."""
    size = _MAX_GRAIN
    while size > 1 and math.ceil(row_tiles / size) * panels < 2 * threads:
        size //= 2
    return size
