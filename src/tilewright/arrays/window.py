"""Convolution and pooling, for any number of axes after the batch and the channels."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.arrays.contract import Widening, widened
from tilewright.arrays.lazy import LazyArray, compute, reduced
from tilewright.arrays.shapes import (
    Extents,
    Indices,
    as_shape,
    check_sizes,
    expect,
    fixed,
    quotient,
    raveled,
    replaced,
    same_extent,
    same_shape,
    shape_text,
    simplified,
    unraveled,
)
from tilewright.arrays.terms import Number, Term, inside, number, operator_for, where
from tilewright.ir.expr import at_least
from tilewright.ir.expr_printer import index_text
from tilewright.ir.index import ZERO, Index, ceil_div, greatest, index, least
from tilewright.ir.reductions import starting_value


@dataclass(frozen=True)
class Window:
    """Describes how a convolution or a pool slides along one axis, with the padding `before` and `after` that."""

    taps: int
    stride: int = 1
    dilation: int = 1
    before: Index | int = 0
    after: Index | int = 0
    rounds_up: bool = False
    """Whether a last window may reach beyond the padding, as long as it does not start in it."""

    def __post_init__(self) -> None:
        expect(min(self.taps, self.stride, self.dilation) > 0, "its window, strides and dilations must be positive")

    @property
    def reach(self) -> int:
        """The number of positions from its first tap to its last."""
        return (self.taps - 1) * self.dilation + 1

    def count(self, extent: Index) -> Index:
        """Returns the number of results along an axis."""
        room = extent + self.before + self.after - self.reach
        count = (ceil_div(room, self.stride) if self.rounds_up else room // self.stride) + 1
        problem = f"a window of {self.reach} does not fit an axis of {index_text(extent)} and its padding"
        check_sizes(at_least(count, 1), problem)
        if not self.rounds_up:
            return count
        starts_before_the_end = ceil_div(extent + self.before, self.stride)
        return simplified(greatest(count - 1, least(count, starts_before_the_end)))

    def position(self, result: Index, tap: Index) -> Index:
        """Returns the position in the image that a tap of a result reads."""
        return result * self.stride + tap * self.dilation - self.before


def result_extents(x: LazyArray, windows: Sequence[Window]) -> list[Index]:
    """Returns the number of results along each axis of an image."""
    problem = f"an input of shape {shape_text(x.shape)} does not suit a window with {len(windows)} axes"
    expect(x.rank == len(windows) + 2, problem)
    return [window.count(extent) for window, extent in zip(windows, x.shape[2:], strict=True)]


def unsuited_weights(x: LazyArray, w: LazyArray, groups: int) -> str:
    """Words the error for weights that do not fit an input."""
    return f"weights of shape {shape_text(w.shape)} in {groups} groups do not suit the shape {shape_text(x.shape)}"


def _tap(x: LazyArray, windows: Sequence[Window], at: Indices, taps: Indices) -> tuple[Term, list[Index]]:
    """Returns whether a tap is inside the image, and where."""
    places = [window.position(*pair) for window, *pair in zip(windows, at[2:], taps, strict=True)]
    return inside(*((place, 0, extent) for place, extent in zip(places, x.shape[2:], strict=True))), places


def convolve(
    x: LazyArray,
    w: LazyArray,
    windows: Sequence[Window],
    groups: int,
    first: Widening = widened,
    second: Widening = widened,
    border: Term | Number = 0,
) -> LazyArray:
    """Convolves with weights of the axes (output, input of the group, taps...). The result has the factors' type."""
    counts = result_extents(x, windows)
    problem = unsuited_weights(x, w, groups)
    outputs, inputs, *taps = w.shape
    expect(groups > 0, problem)
    same_shape(tuple(taps), as_shape(window.taps for window in windows), "its weights must have the window's shape")
    same_extent(x.shape[1], inputs * groups, problem)
    same_extent(outputs % groups, ZERO, problem)

    def term(at: Indices, step: Indices) -> Term:
        is_inside, places = _tap(x, windows, at, step[1:])
        group = quotient(at[1], outputs // groups) if groups > 1 else ZERO
        pixel, weight = (at[0], group * inputs + step[0], *places), (at[1], *step)
        return first(where(is_inside, x[pixel], border), pixel) * second(w[weight], weight)

    return reduced([x.shape[0], outputs, *counts], "add", w.shape[1:], term)


def pool(x: LazyArray, windows: Sequence[Window], combiner: str) -> LazyArray:
    """Combines the taps of each window that lie inside the image."""

    def term(at: Indices, taps: Indices) -> Term:
        is_inside, places = _tap(x, windows, at, taps)
        element = x[(*at[:2], *places)]
        start = starting_value(operator_for(combiner, x.dtype), element.widened().expr)
        return where(is_inside, element, Term(start).astype(x.dtype))

    return reduced([*x.shape[:2], *result_extents(x, windows)], combiner, [window.taps for window in windows], term)


def average_pool(x: LazyArray, windows: Sequence[Window], counts_padding: bool) -> LazyArray:
    """Averages each window. With `counts_padding`, the padding takes part as zeros."""
    total = pool(x.widened(), windows, "add")

    def counted(at: Indices, taps: Indices) -> Term:
        _, places = _tap(x, windows, at, taps)
        sides = [(n.before, n.after) if counts_padding else (0, 0) for n in windows]
        bounds = zip(places, sides, x.shape[2:], strict=True)
        return where(inside(*((place, -low, n + high) for place, (low, high), n in bounds)), number(1, total.dtype), 0)

    return (total / reduced([1, 1, *total.shape[2:]], "add", [n.taps for n in windows], counted)).astype(x.dtype)


def adaptive_average_pool(x: LazyArray, counts: Extents) -> LazyArray:
    """Averages the last axes down to given extents, in windows that cover them as evenly as possible."""
    for axis, count in enumerate(as_shape(counts), x.rank - len(counts)):
        x = _average_in_parts(x, axis, fixed(count))
    return x


def _average_in_parts(x: LazyArray, axis: int, count: int) -> LazyArray:
    extent = x.shape[axis]
    lengths = [ceil_div(extent * (n + 1), count) - extent * n // count for n in range(count)]

    def bounds(at: Indices) -> tuple[Index, Index]:
        return at[axis] * extent // count, ceil_div((at[axis] + 1) * extent, count)

    def term(at: Indices, step: Indices) -> Term:
        start, stop = bounds(at)
        place = start + step[0]
        is_inside = inside((stop - place, 1, extent + 1), (place, 0, extent))
        if extent.terms:  # the condition is then not affine, and proves nothing about the index
            place = least(place, extent - 1)
        return where(is_inside, x[replaced(at, axis, place)], 0)

    def length(at: Indices) -> Term:
        start, stop = bounds(at)
        return number(stop - start, x.dtype)

    total = reduced(replaced(x.shape, axis, index(count)), "add", [greatest(ZERO, *lengths)], term)
    return total / compute(replaced([1] * x.rank, axis, count), length)


def pooled_positions(x: LazyArray, windows: Sequence[Window], tops: LazyArray, reverses: bool) -> LazyArray:
    """Finds the flat position in `x` of each window's first maximum. With `reverses`, images are column-major."""

    def first(at: Indices, taps: Indices) -> Term:
        is_inside, places = _tap(x, windows, at, taps)
        own = Term(raveled((*at[:2], *places), x.shape))
        element, top = x[(*at[:2], *places)], tops[at]
        is_top = element.apply("eq", top) | (element.apply("ne", element) & top.apply("ne", top))
        return where(is_inside, where(is_top, own, x.size - 1), x.size - 1)

    found = reduced(tops.shape, "min", [window.taps for window in windows], first)

    def reversed_position(at: Indices) -> Term:
        batch, channel, *places = unraveled(found[at].as_index(), x.shape)
        return Term(raveled((batch, channel, *places[::-1]), (*x.shape[:2], *x.shape[:1:-1])))

    return compute(tops.shape, reversed_position) if reverses else found
