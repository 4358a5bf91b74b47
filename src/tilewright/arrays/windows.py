"""Convolution and pooling, for any number of axes after the batch and the channels."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.arrays.products import Widening, widened
from tilewright.arrays.shapes import linear_position, unraveled
from tilewright.arrays.terms import Number, Term, inside, number, where
from tilewright.errors import require
from tilewright.graph.values import Indices, Value, compute, reduced
from tilewright.ir.index import Index
from tilewright.ir.reductions import starting_value


@dataclass(frozen=True)
class Window:
    """Along one axis."""

    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    rounds_up: bool = False
    """Whether a last window may reach beyond the padding, as long as it does not start in it."""

    def __post_init__(self) -> None:
        require(min(self.taps, self.stride, self.dilation) > 0, "its window, strides and dilations must be positive")

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def count(self, extent: int) -> int:
        room = extent + self.before + self.after - self.reach
        count = (room + (self.stride - 1) * self.rounds_up) // self.stride + 1
        require(count > 0, f"a window of {self.reach} does not fit an axis of {extent} and its padding")
        return count - (self.rounds_up and (count - 1) * self.stride >= extent + self.before)

    def position(self, result: Index, tap: Index) -> Index:
        return result * self.stride + tap * self.dilation - self.before


def _counts(x: Value, windows: Sequence[Window]) -> list[int]:
    require(x.rank == len(windows) + 2, f"an input of shape {x.shape} does not suit a window with {len(windows)} axes")
    return [window.count(extent) for window, extent in zip(windows, x.shape[2:], strict=True)]


def _tap(x: Value, windows: Sequence[Window], at: Indices, taps: Indices) -> tuple[Term, list[Index]]:
    """Whether it is inside the image, and where."""
    places = [window.position(*pair) for window, *pair in zip(windows, at[2:], taps, strict=True)]
    return inside(*((place, 0, extent) for place, extent in zip(places, x.shape[2:], strict=True))), places


def convolve(
    x: Value,
    w: Value,
    windows: Sequence[Window],
    groups: int,
    first: Widening = widened,
    second: Widening = widened,
    border: Term | Number = 0,
) -> Value:
    """`w` has the axes (output, input of the group, taps...). The result has the type of the factors."""
    counts, (outputs, inputs, *taps) = _counts(x, windows), w.shape
    fits = groups > 0 and x.shape[1] == inputs * groups and outputs % groups == 0 and taps == [n.taps for n in windows]
    require(fits, f"weights of shape {w.shape} in {groups} groups do not suit an input of shape {x.shape}")

    def term(at: Indices, step: Indices) -> Term:
        is_inside, places = _tap(x, windows, at, step[1:])
        pixel, weight = (at[0], at[1] // max(outputs // groups, 1) * inputs + step[0], *places), (at[1], *step)
        return first(where(is_inside, x[pixel], border), pixel) * second(w[weight], weight)

    return reduced([x.shape[0], outputs, *counts], "add", w.shape[1:], term)


def pool(x: Value, windows: Sequence[Window], combiner: str) -> Value:
    """Taps outside the image do not count."""

    def term(at: Indices, taps: Indices) -> Term:
        is_inside, places = _tap(x, windows, at, taps)
        element = x[(*at[:2], *places)]
        return where(is_inside, element, Term(starting_value(combiner, element.widened().expr)).astype(x.dtype))

    return reduced([*x.shape[:2], *_counts(x, windows)], combiner, [window.taps for window in windows], term)


def average_pool(x: Value, windows: Sequence[Window], counts_padding: bool) -> Value:
    def counted(at: Indices, taps: Indices) -> Term:
        _, places = _tap(x, windows, at, taps)
        sides = [(n.before, n.after) if counts_padding else (0, 0) for n in windows]
        bounds = zip(places, sides, x.shape[2:], strict=True)
        return where(inside(*((place, -low, n + high) for place, (low, high), n in bounds)), number(1, total.dtype), 0)

    total = pool(x.widened(), windows, "add")
    return (total / reduced([1, 1, *total.shape[2:]], "add", [n.taps for n in windows], counted)).astype(x.dtype)


def pooled_positions(x: Value, windows: Sequence[Window], tops: Value, reverses: bool) -> Value:
    """The flat position in `x` of each window's first maximum. With `reverses`, an image's first axis is fastest."""

    def first(at: Indices, taps: Indices) -> Term:
        is_inside, places = _tap(x, windows, at, taps)
        own = Term(linear_position((*at[:2], *places), x.shape))
        element, top = x[(*at[:2], *places)], tops[at]
        hits = element.apply("eq", top) | (element.apply("ne", element) & top.apply("ne", top))
        return where(is_inside, where(hits, own, x.size - 1), x.size - 1)

    found = reduced(tops.shape, "min", [window.taps for window in windows], first)

    def reversed_position(at: Indices) -> Term:
        batch, channel, *places = unraveled(found[at].as_index(), x.shape)
        return Term(linear_position((batch, channel, *places[::-1]), (*x.shape[:2], *x.shape[:1:-1])))

    return compute(tops.shape, reversed_position) if reverses else found
