"""The box of elements that accesses touch while the inner loops run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.ir.accesses import Access, accesses, block_context, by_buffer, own_accesses
from tilewright.ir.bounds import Ranges, extreme, interval, simplify, spread
from tilewright.ir.buffer import Buffer
from tilewright.ir.index import ZERO, Index, greatest, has_data, index, least
from tilewright.ir.program import MAX_SIZE
from tilewright.ir.stmt import Block


@dataclass(frozen=True)
class Span:
    """The coordinates from `low` to `high` along one axis. They may overhang the buffer."""

    low: Index
    high: Index
    extent: Index
    """An upper bound on their number that depends on no loop."""


def span(values: Sequence[tuple[Index, Ranges]], outer: Ranges, length: Index) -> Span:
    """The hull of indices into an axis of this length, each over the variables in its ranges but not in `outer`."""
    whole = Span(ZERO, length - 1, length)
    ends: list[tuple[Index, Index, float]] = []
    for value, ranges in values:
        inner = {name: bounds for name, bounds in ranges.items() if name not in outer}
        value = simplify(value, {**outer, **inner})
        low, high = extreme(value, inner, outer, False), extreme(value, inner, outer, True)
        if low is None or high is None:
            return whole
        ends.append(
            (simplify(low, outer), simplify(high, outer), math.inf if has_data(value) else spread(value, inner, outer))
        )
    low = simplify(least(*(end[0] for end in ends)), outer)
    high = simplify(greatest(*(end[1] for end in ends)), outer)
    widest = max(
        min(interval(a[1] - b[0], outer)[1], interval(a[0] - b[0], outer)[1] + a[2]) for a in ends for b in ends
    )
    if not math.isfinite(widest) or widest >= MAX_SIZE // 1024 or interval(length, outer)[1] <= widest + 1:
        low = simplify(greatest(low, 0), outer)
        return Span(low, high, length) if (low.variables | high.variables) - length.variables else whole
    return Span(low, high, index(max(int(widest) + 1, 0)))


def footprint(found: Sequence[Access], outer: Ranges) -> tuple[Span, ...]:
    """What some accesses to one buffer touch for given values of the `outer` variables (sizes among them)."""
    return tuple(
        span([(access.indices[axis], access.context.ranges) for access in found], outer, length)
        for axis, length in enumerate(found[0].buffer.shape)
    )


@dataclass(frozen=True)
class Region:
    buffer: Buffer
    spans: tuple[Span, ...]


def signature(block: Block, sizes: Ranges) -> tuple[list[Region], list[Region]]:
    """The regions that one instance of a block may read and write, in terms of its iterators."""
    context = block_context(block)
    found = [*(own_accesses(block.init, context) if block.init else ()), *accesses(block.body, context)]
    visible = [access for access in found if access.context.private_depth(access.buffer.name) is None]

    def regions(write: bool) -> list[Region]:
        groups = by_buffer([access for access in visible if access.write == write])
        return [Region(group[0].buffer, footprint(group, {**sizes, **context.ranges})) for group in groups.values()]

    return regions(False), regions(True)
