"""Convolution and pooling, for any number of axes after the batch and the channels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.errors import require
from tilewright.graph.folding import starting_value
from tilewright.graph.operators.products import Widening, widened
from tilewright.graph.operators.shapes import concatenate, full, linear_position, pad, reshape, unraveled
from tilewright.graph.terms import Number, Term, inside, number, where
from tilewright.graph.values import Indices, Value, compute, current_graph, reduced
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
    """`w` has the axes (input, output of the group, taps...), and the windows' padding is cropped."""
    rank = len(windows)
    fits = x.rank == w.rank == rank + 2 and groups > 0 and x.shape[1] == w.shape[0] and w.shape[0] % groups == 0
    require(fits, f"weights of shape {w.shape} in {groups} groups do not suit an input of shape {x.shape}")
    is_dilated = any(window.dilation > 1 for window in windows)
    overlaps = any(window.taps > window.stride for window in windows)
    # Phases that overlap multiply weights by zeros beyond the border, which is harmless only for finite weights.
    if is_dilated or (overlaps and not (w.is_constant and np.isfinite(current_graph().elements(w)).all())):
        whole = _by_taps(x, w, windows, groups)
    else:
        whole = _by_phases(x, w, windows, groups)
    ends = [(extent - 1) * n.stride + n.reach - n.after for extent, n in zip(x.shape[2:], windows, strict=True)]
    after = [end - extent for end, extent in zip(ends, whole.shape[2:], strict=True)]
    return pad(whole, [0, 0, *(-window.before for window in windows)], [0, 0, *after])


def _by_phases(x: Value, w: Value, windows: Sequence[Window], groups: int) -> Value:
    """A phase is the results that leave one remainder by the strides. Each is a plain convolution."""
    strides, outputs = [window.stride for window in windows], w.shape[1]

    def joined(chosen: list[range]) -> Value:
        if (axis := len(chosen)) == len(windows):
            return _phases(x, w, windows, groups, chosen)
        longer = windows[axis].taps % strides[axis]
        parts = [joined([*chosen, own]) for own in (range(longer), range(longer, strides[axis])) if own]
        return concatenate(parts, 2 + axis)

    dense = joined([])

    def element(at: Indices) -> Term:
        group, output = unraveled(at[1], [groups, outputs])
        phase = [value % stride for value, stride in zip(at[2:], strides, strict=True)]
        pixel = [value // stride for value, stride in zip(at[2:], strides, strict=True)]
        return dense[(at[0], group, *phase, output, *pixel)]

    extents = map(math.prod, zip(dense.shape[3 + len(windows) :], strides, strict=True))
    return compute([x.shape[0], groups * outputs, *extents], element)


def _phases(x: Value, w: Value, windows: Sequence[Window], groups: int, chosen: Sequence[range]) -> Value:
    """Phases with equally many taps, as one convolution. Its axes are (batch, group, phase..., output, pixel...)."""
    inputs, channels = w.shape[0] // groups, [groups, *map(len, chosen), w.shape[1]]
    taps = [len(range(own.start, n.taps, n.stride)) for n, own in zip(windows, chosen, strict=True)]
    margins = [(n.taps - 1) // n.stride for n in windows]
    shape = [x.shape[0], *channels, *map(sum, zip(x.shape[2:], margins, strict=True))]
    if not all(taps):
        return full(shape, 0, x.widened().dtype)

    def weight(at: Indices) -> Term:
        group, *phase, output = unraveled(at[0], channels)
        rows = zip(windows, chosen, taps, phase, at[2:], strict=True)
        places = ((count - 1 - tap) * n.stride + own.start + rest for n, own, count, rest, tap in rows)
        return w[(group * inputs + at[1], output, *places)]

    plain = [Window(count, before=count - 1, after=margin) for count, margin in zip(taps, margins, strict=True)]
    return reshape(convolve(x, compute([math.prod(channels), inputs, *taps], weight), plain, groups), shape)


def _by_taps(x: Value, w: Value, windows: Sequence[Window], groups: int) -> Value:
    """A transposed convolution as a product of each pixel with each tap, and a sum of those that meet in a result."""
    inputs, outputs, rank = w.shape[0] // groups, w.shape[1], len(windows)
    channels, taps = groups * outputs, w.shape[2:]

    def product(at: Indices, step: Indices) -> Term:
        group, output = unraveled(at[rank + 1], [groups, outputs])
        source = group * inputs + step[0]
        return x[(at[rank], source, *at[rank + 2 :])].widened() * w[(source, output, *at[:rank])].widened()

    products = reduced([*taps, x.shape[0], channels, *x.shape[2:]], "add", [inputs], product)

    def term(at: Indices, steps: Indices) -> Term:
        own, pixels, bounds = [], [], list[tuple[Index, int, int]]()
        for n, extent, result, step in zip(windows, x.shape[2:], at[2:], steps, strict=True):
            distance = result % n.stride + step * n.stride
            own.append(distance // n.dilation)
            pixels.append(result // n.stride - step)
            bounds += (distance, 0, n.reach), (distance % n.dilation, 0, 1), (pixels[-1], 0, extent)
        return where(inside(*bounds), products[(*own, *at[:2], *pixels)], 0)

    depths = [-(-n.reach // n.stride) for n in windows]
    extents = [(extent + depth - 1) * n.stride for n, extent, depth in zip(windows, x.shape[2:], depths, strict=True)]
    return reduced([x.shape[0], channels, *extents], "add", depths, term)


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
