"""Convolution and pooling, for any number of axes after the batch and the channels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.errors import require
from tilewright.graph.folding import starting_value
from tilewright.graph.operators.products import Widening, widened
from tilewright.graph.operators.shapes import linear_position, pad, unraveled
from tilewright.graph.terms import Number, Term, inside, number, where
from tilewright.graph.values import Indices, Value, compute, reduced
from tilewright.ir.index import Index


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


def convolve_transposed(x: Value, w: Value, windows: Sequence[Window], groups: int) -> Value:
    """`w` has the axes (input, output of the group, taps...), and the windows' padding is cropped.

    The results that leave one remainder by the strides are a plain convolution, so all are one with more channels.
    """
    rank, strides = len(windows), [window.stride for window in windows]
    fits = x.rank == w.rank == rank + 2 and groups > 0 and x.shape[1] == w.shape[0] and w.shape[0] % groups == 0
    require(fits, f"weights of shape {w.shape} in {groups} groups do not suit an input of shape {x.shape}")
    inputs, outputs, phases = w.shape[0] // groups, w.shape[1], math.prod(strides)
    plain = [Window(taps := -(-n.reach // n.stride), before=taps - 1, after=taps - 1) for n in windows]

    def weight(at: Indices) -> Term:
        group, *phase, output = unraveled(at[0], [groups, *strides, outputs])
        ends = zip(windows, plain, phase, at[2:], strict=True)
        places = [(window, (own.taps - 1 - tap) * window.stride + rest) for window, own, rest, tap in ends]
        hits = inside(*(bound for n, place in places for bound in ((place, 0, n.reach), (place % n.dilation, 0, 1))))
        return where(hits, w[(group * inputs + at[1], output, *(place // n.dilation for n, place in places))], 0)

    weights = compute([groups * phases * outputs, inputs, *(n.taps for n in plain)], weight)
    dense = convolve(x, weights, plain, groups)

    def element(at: Indices) -> Term:
        phase = linear_position([value % stride for value, stride in zip(at[2:], strides, strict=True)], strides)
        channel = (at[1] // max(outputs, 1) * phases + phase) * outputs + at[1] % max(outputs, 1)
        return dense[(at[0], channel, *(value // stride for value, stride in zip(at[2:], strides, strict=True)))]

    whole = compute(
        [x.shape[0], groups * outputs, *map(math.prod, zip(dense.shape[2:], strides, strict=True))], element
    )
    ends = [(extent - 1) * n.stride + n.reach - n.after for extent, n in zip(x.shape[2:], windows, strict=True)]
    after = [end - extent for end, extent in zip(ends, whole.shape[2:], strict=True)]
    return pad(whole, [0, 0, *(-window.before for window in windows)], [0, 0, *after])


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
        return where(is_inside, where(x[(*at[:2], *places)].apply("eq", tops[at]), own, x.size - 1), x.size - 1)

    found = reduced(tops.shape, "min", [window.taps for window in windows], first)

    def reversed_position(at: Indices) -> Term:
        batch, channel, *places = unraveled(found[at].as_index(), x.shape)
        return Term(linear_position((batch, channel, *places[::-1]), (*x.shape[:2], *x.shape[:1:-1])))

    return compute(tops.shape, reversed_position) if reverses else found
