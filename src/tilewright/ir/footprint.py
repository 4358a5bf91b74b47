"""Footprints: the box of elements that some accesses touch while the inner loops run.

`footprint` gives a box that is certain to hold them, in terms of the outer loops, for primitives and for storage.
`NumericFootprint` estimates its size in bytes for any trip counts of the inner loops, for costs and for reports.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from tilewright.ir.accesses import Access, block_context, by_buffer, signature_accesses
from tilewright.ir.bounds import Ranges, interval, simplify, spread, spread_from, symbolic_bound
from tilewright.ir.buffer import Buffer
from tilewright.ir.index import ZERO, Atom, Compound, Index, greatest, has_data, index, least
from tilewright.ir.program import MAX_SIZE
from tilewright.ir.stmt import Block

_MAX_HALO = 8
"""Subscripts that differ by more than this are taken to touch separate parts of an axis, not all between them."""


@dataclass(frozen=True)
class Span:
    """The coordinates from `low` to `high` along one axis. They may overhang the buffer."""

    low: Index
    high: Index
    extent: Index
    """An upper bound on their number that depends on no loop."""


def span(values: Sequence[tuple[Index, Ranges]], outer: Ranges, length: Index) -> Span:
    """Returns the hull of indices into an axis of this length, while their variables that are not in `outer` move."""
    whole = Span(ZERO, length - 1, length)
    ends: list[tuple[Index, Index, float]] = []
    for value, ranges in values:
        inner = {name: bounds for name, bounds in ranges.items() if name not in outer}
        value = simplify(value, {**outer, **inner})
        low, high = symbolic_bound(value, inner, outer, False), symbolic_bound(value, inner, outer, True)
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
    """Returns the box that accesses to one buffer touch, for given values of the `outer` loops and the sizes."""
    return tuple(
        span([(access.indices[axis], access.context.ranges) for access in found], outer, length)
        for axis, length in enumerate(found[0].buffer.shape)
    )


def outer_ranges(access: Access, depth: int | None = None) -> Ranges:
    """Returns the ranges of the sizes and of the first `depth` loops around an access.

    By default these are the loops that pick a private copy of its buffer, so that a footprint is that of one copy.
    """
    context = access.context
    count = len(access.private_axes) if depth is None else depth
    return {name: context.ranges[name] for name in (*context.sizes, *context.names[:count])}


@dataclass(frozen=True)
class NumericBox:
    """The elements of one buffer that accesses touch whose subscripts differ only by constants."""

    buffer: Buffer
    indices: tuple[Index, ...]
    lengths: tuple[int, ...]
    halos: tuple[int, ...]
    """How far apart the constants are, along each axis."""

    def extents(self, counts: Mapping[str, int]) -> list[int]:
        """Estimates its extent along each axis, when the loops that move run this often."""

        def width(atom: Atom) -> float:
            match atom:
                case str():
                    return counts[atom] - 1
                case Compound("%", (Index() as dividend, Index() as divisor)):
                    return min(spread_from(dividend, counts, width), (divisor.constant or math.inf) - 1)
            return math.inf

        moving = {name for name, count in counts.items() if count > 1}
        sides = zip(self.indices, self.lengths, self.halos, strict=True)
        return [int(min(length, spread_from(value, moving, width) + halo + 1)) for value, length, halo in sides]

    def bytes(self, counts: Mapping[str, int], least_row: int) -> int:
        """Estimates its size, where a row takes at least `least_row` bytes, as it does of a cache."""
        *rows, last = 1, *self.extents(counts)
        return math.prod(rows) * max(last * self.buffer.dtype.itemsize, least_row)


def numeric_boxes(found: Iterable[Access], number: Callable[[Index], int]) -> list[tuple[Access, NumericBox]]:
    """Groups accesses into boxes, each with its first access. `number` evaluates an extent."""
    groups: dict[object, list[Access]] = {}
    for access in found:
        groups.setdefault((access.buffer, *(value.terms for value in access.indices)), []).append(access)
    boxes = []
    for first, *others in groups.values():
        subscripts = zip(*(access.indices for access in (first, *others)), strict=True)
        offsets = ([value.offset for value in values] for values in subscripts)
        halos = tuple(min(max(own) - min(own), _MAX_HALO) for own in offsets)
        boxes.append((first, NumericBox(first.buffer, first.indices, tuple(map(number, first.buffer.shape)), halos)))
    return boxes


class NumericFootprint:
    """The bytes that the loops from some `depth` on touch of the buffers declared outside, for any trip counts."""

    def __init__(self, found: Iterable[Access], depth: int, number: Callable[[Index], int], least_row: int) -> None:
        boxes = numeric_boxes((access for access in found if len(access.private_axes) <= depth), number)
        self._boxes = [box for _, box in boxes]
        self._counts = {axis.name: number(axis.extent) for access, _ in boxes for axis in access.context.axes[depth:]}
        self._least_row = least_row

    def bytes(self, counts: Mapping[str, int]) -> int:
        """Estimates the size when some loops run this often, and the others in full."""
        counts = {**self._counts, **counts}
        return sum(box.bytes(counts, self._least_row) for box in self._boxes)

    def room(self, counts: Mapping[str, int], measure: Callable[[Sequence[int], int], int]) -> int:
        """Adds up what `measure` gives for the extents of each box and the bytes of its elements."""
        counts = {**self._counts, **counts}
        return sum(measure(box.extents(counts), box.buffer.dtype.itemsize) for box in self._boxes)


@dataclass(frozen=True)
class Region:
    """A box in a buffer."""

    buffer: Buffer
    spans: tuple[Span, ...]


def signature(block: Block, sizes: Ranges) -> tuple[list[Region], list[Region]]:
    """Returns the regions that one instance of a block may read and write, in terms of its iterators."""
    context = block_context(block)
    visible = signature_accesses(block, context)

    def regions(write: bool) -> list[Region]:
        groups = by_buffer([access for access in visible if access.write == write])
        return [Region(group[0].buffer, footprint(group, {**sizes, **context.ranges})) for group in groups.values()]

    return regions(False), regions(True)
