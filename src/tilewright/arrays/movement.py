"""Operators that make, rearrange and join arrays without arithmetic. Most are index maps in their readers."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from tilewright.arrays.lazy import ArrayAssignment, L, LazyArray, compute, current_builder
from tilewright.arrays.shapes import (
    Extents,
    Indices,
    Shape,
    as_shape,
    axes_of,
    axis_of,
    broadcast_extent,
    check_sizes,
    decide,
    expect,
    is_one,
    quotient,
    raveled,
    replaced,
    same_extent,
    same_shape,
    shape_text,
    simplified,
    size_context,
    unraveled,
    wrapped,
)
from tilewright.arrays.terms import Number, Term, inside, number, where
from tilewright.errors import RangeError
from tilewright.ir.bounds import Ranges, simplify
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Op, at_least, conjunction, equal, less
from tilewright.ir.index import (
    ONE,
    ZERO,
    Index,
    ceil_div,
    data_index,
    exact_quotient,
    greatest,
    has_data,
    index,
    least,
    product,
)
from tilewright.ir.program import MAX_SIZE

Widths = Mapping[int, tuple[Index | int, Index | int]]
"""For some axes, the number of elements to add before and after."""

INFERRED = index(-1)
"""The extent of a new shape that follows from the others."""

_MAX_PARTS = 32
"""The most parts that one formula chooses from. More are joined in groups first."""
_MAX_OPEN_PARTS = 8
"""More parts of symbolic length are copied together once, since a reader's vectors would load from each of them."""


# New arrays


def full(shape: Extents, value: Number, dtype: DType) -> LazyArray:
    """Fills an array with one number."""
    return compute(shape, lambda _: number(value, dtype))


def arange(start: Index | int, step: int, count: Index | int, dtype: DType) -> LazyArray:
    """Counts from an integer in equal steps."""
    return compute([count], lambda at: number(at[0] * step + start, dtype))


def eye(shape: Extents, offset: Index | int, dtype: DType) -> LazyArray:
    """Makes a matrix of zeros with ones on the diagonal that starts `offset` columns to the right."""
    return compute(shape, lambda at: where(Term(equal(at[1], at[0] + offset)), number(1, dtype), 0))


def from_diagonal(x: LazyArray, offset: int) -> LazyArray:
    """Makes a square matrix of zeros with a vector on one diagonal."""
    side = x.shape[0] + abs(offset)
    return compute([side, side], lambda at: where(Term(equal(at[1], at[0] + offset)), x[at[offset < 0]], 0))


# Axes


def transpose(x: L, order: Sequence[int]) -> L:
    """Puts the axes in another order."""
    is_order = all(-x.rank <= n < x.rank for n in order) and sorted(n % x.rank for n in order) == list(range(x.rank))
    expect(is_order, f"{tuple(order)} is not an order of the {x.rank} axes of {x.label}")
    axes = [axis % x.rank for axis in order]
    return x.view([x.shape[axis] for axis in axes], lambda at: [at[axes.index(n)] for n in range(x.rank)])


def move_axes(x: L, sources: Sequence[int], targets: Sequence[int]) -> L:
    """Moves some axes to other places, and keeps the rest in order."""
    expect(len(sources) == len(targets), f"{len(sources)} axes cannot move to {len(targets)} places", RangeError)
    moved = dict(zip(axes_of(targets, x.rank), axes_of(sources, x.rank), strict=True))
    others = (n for n in range(x.rank) if n not in moved.values())
    return transpose(x, [moved[n] if n in moved else next(others) for n in range(x.rank)])


def swap_axes(x: L, first: int, second: int) -> L:
    """Exchanges two axes."""
    first, second = axis_of(first, x.rank), axis_of(second, x.rank)
    return transpose(x, [{first: second, second: first}.get(n, n) for n in range(x.rank)])


def unsqueeze(x: L, axes: Sequence[int]) -> L:
    """Inserts axes of one element, at these places of the result."""
    rank = x.rank + len(axes)
    new = axes_of(axes, rank)
    old = [n for n in range(rank) if n not in new]
    return x.view([x.shape[old.index(n)] if n in old else ONE for n in range(rank)], lambda at: [at[n] for n in old])


def squeeze(x: L, axes: Sequence[int]) -> L:
    """Removes axes of one element."""
    gone = axes_of(axes, x.rank)
    for axis in gone:
        same_extent(x.shape[axis], ONE, f"axis {axis} of {x.label} has more than one element")
    kept = [n for n in range(x.rank) if n not in gone]
    return x.view(
        [x.shape[n] for n in kept], lambda at: [at[kept.index(n)] if n in kept else ZERO for n in range(x.rank)]
    )


def unit_axes(x: LazyArray, axes: Sequence[int]) -> list[int]:
    """Returns those of some axes that have one element."""
    return [axis for axis in axes if is_one(x.shape[axis])]


def along(x: L, axis: int, rank: int) -> L:
    """Shapes a vector so that it is broadcast along one of `rank` axes."""
    return reshape(x, replaced([ONE] * rank, axis, x.size))


def broadcast_to(x: L, extents: Extents) -> L:
    """Repeats an array to fill a shape. Extra leading axes must have one element."""
    shape = as_shape(extents)
    problem = f"{x.label}, of shape {shape_text(x.shape)}, does not fit the shape {shape_text(shape)}"
    extra = x.rank - len(shape)
    for own, wanted in zip(x.shape[::-1], ((ONE,) * extra + shape)[::-1], strict=False):
        if broadcast_extent(own, wanted, problem) != wanted:
            same_extent(own, wanted, problem)
    return x.view(shape, lambda at: x.broadcast_indices((ZERO,) * extra + at))


# Reshaping


def reshape(x: L, extents: Extents) -> L:
    """Gives the elements, in row-major order, another shape. One extent may be -1."""
    shape = _completed(x, as_shape(extents))
    old, new = regrouped_axes(x.shape, shape)
    kept = [axis for axis, extent in enumerate(x.shape) if extent != ONE and axis not in old]
    sources = [axis for axis, extent in enumerate(shape) if extent != ONE and axis not in new]

    def source(at: Indices) -> list[Index]:
        position = raveled([at[n] for n in new], [shape[n] for n in new])
        found = dict(zip(old, unraveled(position, [x.shape[n] for n in old]), strict=True))
        found |= {own: at[other] for own, other in zip(kept, sources, strict=True)}
        ranges = ranges_within(at, shape)
        return [simplify(found.get(axis, ZERO), ranges) for axis in range(x.rank)]

    return x.view(shape, source)


def _completed(x: LazyArray, shape: Shape) -> Shape:
    """Fills in the inferred extent, and checks the number of elements. Equal extents cancel first."""
    problem = f"{x.label}, of shape {shape_text(x.shape)}, cannot take the shape {shape_text(shape)}"
    known = [extent for extent in shape if extent != INFERRED]
    expect(all(extent.terms or extent.offset >= 0 for extent in known), problem, RangeError)
    old = list(x.shape)
    new = []
    for extent in known:
        if extent in old:
            old.remove(extent)
        else:
            new.append(extent)
    if len(known) < len(shape):
        expect(len(known) + 1 == len(shape) and ZERO not in known, problem, RangeError)
        check_sizes(conjunction(at_least(extent, 1) for extent in known if not has_data(extent)), problem)
        whole = exact_quotient(product(old), product(new))
        new.append(simplified(product(old) // product(new)) if whole is None else whole)
        shape = replaced(shape, shape.index(INFERRED), new[-1])
    if ZERO not in shape or ZERO not in x.shape:
        same_extent(product(old), product(new), problem)
    return shape


def regrouped_axes(before: Shape, after: Shape) -> tuple[list[int], list[int]]:
    """Returns the axes of each shape that a reshape splits or merges. They lie between those that both shapes have."""
    old, new = ([axis for axis, extent in enumerate(shape) if extent != ONE] for shape in (before, after))
    for end in 0, -1:
        while old and new and before[old[end]] == after[new[end]]:
            del old[end], new[end]
    return old, new


def ranges_within(at: Indices, shape: Shape) -> Ranges:
    """Returns the ranges of the variables that index a shape, and of the sizes."""
    own = {value.name: (ZERO, extent - 1) for value, extent in zip(at, shape, strict=True) if value.name}
    return {**size_context.get().ranges, **own}


def depth_to_space(x: L, block: int, blocks_first: bool) -> L:
    """Moves channels into square blocks of pixels. With `blocks_first`, the place in a block varies slowest."""
    batch, depth, rows, columns = x.shape
    channels = depth // block**2
    parts = reshape(
        x, [batch, *((block, block, channels) if blocks_first else (channels, block, block)), rows, columns]
    )
    order = (0, 3, 4, 1, 5, 2) if blocks_first else (0, 1, 4, 2, 5, 3)
    return reshape(transpose(parts, order), [batch, channels, rows * block, columns * block])


def space_to_depth(x: L, block: int, blocks_first: bool) -> L:
    """Undoes `depth_to_space`."""
    batch, channels, rows, columns = x.shape
    parts = reshape(x, [batch, channels, rows // block, block, columns // block, block])
    order = (0, 3, 5, 1, 2, 4) if blocks_first else (0, 1, 3, 5, 2, 4)
    return reshape(transpose(parts, order), [batch, channels * block**2, rows // block, columns // block])


# Parts


class Slice(NamedTuple):
    """Evenly spaced positions inside an axis."""

    start: Index
    step: Index
    length: Index

    def position(self, number: Index) -> Index:
        """Returns one of the positions. A step that is known only at run time makes it data."""
        return self.start + (number * self.step if self.step.constant else data_index(Op("mul", (number, self.step))))


def slice_start(start: Index | None, step: int, extent: Index) -> Index:
    """Clamps the start of a slice, which counts from the front. One beyond the far end leaves no elements anyway."""
    if step > 0:
        return ZERO if start is None else _above(start, ZERO)
    return extent - 1 if start is None else _below(start, extent - 1)


def slice_stop(stop: Index | None, step: int, extent: Index) -> Index:
    """Clamps the stop of a slice in the same way."""
    if step > 0:
        return extent if stop is None else _below(stop, extent)
    return index(-1) if stop is None else _above(stop, index(-1))


def _above(value: Index, limit: Index) -> Index:
    if current_builder().decides_clamps:
        return value if decide(at_least(value, limit)) else limit
    return value if size_context.get().proves(at_least(value, limit)) else simplified(greatest(value, limit))


def _below(value: Index, limit: Index) -> Index:
    if current_builder().decides_clamps:
        return limit if value.offset > MAX_SIZE or decide(less(limit, value)) else value
    return value if size_context.get().proves(at_least(limit, value)) else simplified(least(value, limit))


def step_count(start: Index, stop: Index, step: int) -> Index:
    """Returns the length of `range(start, stop, step)`."""
    count = ceil_div(stop - start if step > 0 else start - stop, abs(step))
    if current_builder().decides_clamps:
        return _above(count, ZERO)
    return count if size_context.get().proves(at_least(count, 0)) else greatest(count, 0)


def from_front(position: Index | int, extent: Index) -> Index:
    """Turns a position that counts from the end of an axis, if it is negative, into one that counts from its front."""
    return extent + position if decide(less(position, 0)) else index(position)


def slice_of(extent: Index, start: Index | int | None, stop: Index | int | None, step: int = 1) -> Slice:
    """Returns the positions that Python's `[start:stop:step]` picks from an axis."""
    expect(step != 0, "a slice's step must not be zero")
    first = slice_start(None if start is None else from_front(start, extent), step, extent)
    last = slice_stop(None if stop is None else from_front(stop, extent), step, extent)
    length = step_count(first, last, step)
    return Slice(first, ONE if length in (ZERO, ONE) else index(step), length)


def sliced(x: L, axis: int, part: Slice) -> L:
    """Takes a part of one axis."""
    shape = replaced(x.shape, axis, part.length)
    return x.view(shape, lambda at: replaced(at, axis, part.position(at[axis])))


def with_slice(x: LazyArray, axis: int, part: Slice, source: LazyArray) -> LazyArray:
    """Replaces a part of one axis, which has a positive step, by the elements of another array."""

    def element(at: Indices) -> Term:
        offset = at[axis] - part.start
        is_replaced = inside((offset, 0, part.length * part.step), (offset % part.step, 0, 1))
        return where(is_replaced, source[replaced(at, axis, offset // part.step)], x[at])

    return x if part.length == ZERO else compute(x.shape, element)


def pick(x: L, axis: int, position: Index | int) -> L:
    """Takes one position of an axis, and removes the axis."""
    return x.view(replaced(x.shape, axis), lambda at: (*at[:axis], index(position), *at[axis:]))


def split(x: L, axis: int, lengths: Extents) -> list[L]:
    """Cuts an axis into consecutive parts."""
    counts = as_shape(lengths)
    *starts, total = accumulate(counts, initial=ZERO)
    problem = f"the lengths {shape_text(counts)} do not add up to axis {axis} of {shape_text(x.shape)}"
    check_sizes(conjunction(at_least(count, 0) for count in counts), problem)
    same_extent(total, x.shape[axis], problem)
    return [sliced(x, axis, Slice(start, ONE, count)) for start, count in zip(starts, counts, strict=True)]


def flip(x: L, axes: Sequence[int]) -> L:
    """Reverses some axes."""
    own = axes_of(axes, x.rank)
    return x.view(x.shape, lambda at: [x.shape[n] - 1 - value if n in own else value for n, value in enumerate(at)])


def diagonal(x: L, offset: int, axes: Sequence[int]) -> L:
    """Takes a diagonal of two axes, which becomes the last axis."""
    starts = dict(zip(axes_of(axes, x.rank), (max(-offset, 0), max(offset, 0)), strict=True))
    kept = [n for n in range(x.rank) if n not in starts]
    count = simplified(greatest(least(*(x.shape[n] - start for n, start in starts.items())), 0))
    shape = [*(x.shape[n] for n in kept), count]
    return x.view(shape, lambda at: [at[-1] + starts[n] if n in starts else at[kept.index(n)] for n in range(x.rank)])


def triangle(x: LazyArray, offset: Index | int, upper: bool, filling: Number = 0) -> LazyArray:
    """Keeps one diagonal of the last two axes and what lies above or below it, and fills the rest."""
    expect(x.rank >= 2, f"a triangle needs two axes, but {x.label} has {x.rank}")
    sign = 1 if upper else -1
    return compute(x.shape, lambda at: where(Term(at_least((at[-1] - at[-2] - offset) * sign, 0)), x[at], filling))


def sliding_windows(x: L, sides: Shape, axes: Sequence[int]) -> L:
    """Takes each window that fits inside some axes. The window's own axes come last."""
    expect(len(axes) == len(sides), f"a window of {len(sides)} axes does not suit {len(axes)} axes of {x.label}")
    shape = list(x.shape)
    for axis, side in zip(axes, sides, strict=True):
        check_sizes(at_least(shape[axis], side), f"the window is larger than {x.label}")
        shape[axis] -= side - 1

    def source(at: Indices) -> list[Index]:
        offsets = dict(zip(axes, at[x.rank :], strict=True))
        return [at[axis] + offsets.get(axis, 0) for axis in range(x.rank)]

    return x.view([*shape, *sides], source)


# Joining and repeating


def concatenate(parts: Sequence[LazyArray], axis: int) -> LazyArray:
    """Joins arrays of one type along an axis."""
    first = parts[0]
    builder = current_builder()
    axis = axis_of(axis, first.rank)
    for part in parts:
        expect(part.dtype == first.dtype, f"it cannot join {first.dtype} and {part.dtype}")
        one, other = (tuple(ONE if n == axis else extent for n, extent in enumerate(x.shape)) for x in (first, part))
        same_shape(one, other, "the arrays to join must agree in all other axes")
    if not builder.stores_parts:
        joined = _chosen_among([part for part in parts if part.shape[axis] != ZERO] or [first], axis)
        is_ragged = sum(bool(part.shape[axis].terms) for part in parts) > _MAX_OPEN_PARTS
        return builder.stored(joined) if is_ragged else joined

    def placing(part: LazyArray, start: Index) -> ArrayAssignment:
        return ArrayAssignment(part.shape, lambda at: replaced(at, axis, at[axis] + start), part.broadcast)

    *starts, total = accumulate((part.shape[axis] for part in parts), initial=ZERO)
    return builder.assemble(
        replaced(first.shape, axis, total), first.dtype, lambda _: list(map(placing, parts, starts))
    )


def _chosen_among(parts: Sequence[LazyArray], axis: int) -> LazyArray:
    """Joins arrays by a formula that finds the part of each element by bisection."""
    while len(parts) > _MAX_PARTS:
        parts = [_chosen_among(parts[n : n + _MAX_PARTS], axis) for n in range(0, len(parts), _MAX_PARTS)]
    starts = list(accumulate((part.shape[axis] for part in parts), initial=ZERO))

    def element(at: Indices, first: int, stop: int) -> Term:
        if stop - first == 1:
            return parts[first][replaced(at, axis, at[axis] - starts[first])]
        middle = (first + stop) // 2
        return where(Term(less(at[axis], starts[middle])), element(at, first, middle), element(at, middle, stop))

    return compute(replaced(parts[0].shape, axis, starts[-1]), partial(element, first=0, stop=len(parts)))


def stack(parts: Sequence[LazyArray], axis: int) -> LazyArray:
    """Joins arrays along a new axis."""
    return concatenate([unsqueeze(part, [axis]) for part in parts], axis)


def tile(x: L, repeats: Extents) -> L:
    """Repeats a whole array along each axis. The counts and the axes are aligned at their ends."""
    padded = unsqueeze(x, range(len(repeats) - x.rank))
    pairs = list(zip(padded.shape, (ONE,) * (x.rank - len(repeats)) + as_shape(repeats), strict=True))

    def source(at: Indices) -> list[Index]:
        return [value if count == ONE else wrapped(value, n) for value, (n, count) in zip(at, pairs, strict=True)]

    return padded.view([extent * count for extent, count in pairs], source)


def repeat(x: L, axis: int, count: Index | int) -> L:
    """Repeats each element along an axis."""
    shape = replaced(x.shape, axis, x.shape[axis] * count)
    return x.view(shape, lambda at: replaced(at, axis, quotient(at[axis], index(count))))


def roll(x: L, shifts: Sequence[Index]) -> L:
    """Shifts the elements along each axis. Those that leave at one end enter at the other."""

    def source(at: Indices) -> list[Index]:
        rows = zip(at, shifts, x.shape, strict=True)
        return [value if shift == ZERO else wrapped(value - shift, extent) for value, shift, extent in rows]

    return x.view(x.shape, source)


# Padding


def _padded_shape(x: LazyArray, widths: Widths) -> list[Index]:
    return [extent + sum(widths.get(axis, ()), ZERO) for axis, extent in enumerate(x.shape)]


def _unpadded(at: Indices, widths: Widths) -> list[Index]:
    return [value - widths[axis][0] if axis in widths else value for axis, value in enumerate(at)]


def pad(x: LazyArray, widths: Widths, filling: LazyArray | Number = 0) -> LazyArray:
    """Surrounds an array with one number. A negative width crops."""

    def element(at: Indices) -> Term:
        places = _unpadded(at, widths)
        other = filling[[0] * filling.rank] if isinstance(filling, LazyArray) else filling
        return where(inside(*((value, 0, n) for value, n in zip(places, x.shape, strict=True))), x[places], other)

    return compute(_padded_shape(x, widths), element)


def _reflected(value: Index, period: Index, top: Index) -> Index:
    is_empty = not period.terms and period.offset <= 0
    return ZERO if is_empty else least(value % period, top - value % period)


def _mirrored_once(value: Index, extent: Index) -> Index:
    return least(greatest(value, -value), extent * 2 - 2 - value)


BORDERS: dict[str, Callable[[Index, Index], Index]] = {
    "edge": lambda value, n: least(greatest(value, 0), n - 1),
    "wrap": wrapped,
    "reflect": lambda value, n: _reflected(value, n * 2 - 2, n * 2 - 2),
    "symmetric": lambda value, n: _reflected(value, n * 2, n * 2 - 1),
}
"""For each mode of `extend`, the position inside an axis of some extent that stands for any other."""


def extend(x: L, widths: Widths, mode: str) -> L:
    """Surrounds an array with its own elements, in one of the modes of `BORDERS`."""
    check_sizes(conjunction(at_least(x.shape[n], 1) for n in widths), f"{x.label} is empty, so it cannot be extended")

    is_mirror = mode == "reflect" and current_builder().decides_clamps
    is_narrow = is_mirror and decide(conjunction(less(width, x.shape[n]) for n in widths for width in widths[n]))
    border = _mirrored_once if is_narrow else BORDERS[mode]

    def source(at: Indices) -> list[Index]:
        return [border(v, x.shape[n]) if n in widths else v for n, v in enumerate(_unpadded(at, widths))]

    return x.view(_padded_shape(x, widths), source)
