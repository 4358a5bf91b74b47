"""Transposed convolution. No pixel is multiplied by a weight that is not there, which would spread a NaN."""

from collections.abc import Sequence

import numpy as np

from tilewright.arrays.lazy import LazyArray, compute, reduced
from tilewright.arrays.movement import concatenate, full, pad, reshape
from tilewright.arrays.shapes import Indices, as_shape, expect, fixed, same_extent, unraveled
from tilewright.arrays.terms import Term, inside, where
from tilewright.arrays.window import Window, convolve, unsuited_weights
from tilewright.ir.index import Index, index, product


def convolve_transposed(x: LazyArray, w: LazyArray, windows: Sequence[Window], groups: int) -> LazyArray:
    """Convolves with weights of the axes (input, output of the group, taps...), and crops the windows' padding."""
    problem = unsuited_weights(x, w, groups)
    expect(x.rank == w.rank == len(windows) + 2 and groups > 0 and fixed(w.shape[0]) % groups == 0, problem)
    same_extent(x.shape[1], w.shape[0], problem)
    is_dilated = any(window.dilation > 1 for window in windows)
    overlaps = any(window.taps > window.stride for window in windows)
    # Phases that overlap multiply weights by zeros beyond the border, which is harmless only for finite weights.
    if is_dilated or (overlaps and not _is_finite(w)):
        whole = _by_taps(x, w, windows, groups)
    else:
        whole = _by_phases(x, w, windows, groups)
    ends = [(extent - 1) * n.stride + n.reach - n.after for extent, n in zip(x.shape[2:], windows, strict=True)]
    widths = [(-n.before, end - extent) for n, end, extent in zip(windows, ends, whole.shape[2:], strict=True)]
    return pad(whole, dict(enumerate(widths, 2)))


def _is_finite(w: LazyArray) -> bool:
    elements = w.constant_elements()
    return elements is not None and bool(np.isfinite(elements).all())


def _by_phases(x: LazyArray, w: LazyArray, windows: Sequence[Window], groups: int) -> LazyArray:
    """Computes each phase, the results that leave one remainder by the strides, as a plain convolution."""
    strides = [window.stride for window in windows]
    outputs = w.shape[1]

    def joined(chosen: list[range]) -> LazyArray:
        if (axis := len(chosen)) == len(windows):
            return _phases(x, w, windows, groups, chosen)
        longer = windows[axis].taps % strides[axis]
        parts = [joined([*chosen, own]) for own in (range(longer), range(longer, strides[axis])) if own]
        return concatenate(parts, 2 + axis)

    dense = joined([])

    def element(at: Indices) -> Term:
        group, output = unraveled(at[1], [index(groups), outputs])
        phase = [value % stride for value, stride in zip(at[2:], strides, strict=True)]
        pixel = [value // stride for value, stride in zip(at[2:], strides, strict=True)]
        return dense[(at[0], group, *phase, output, *pixel)]

    extents = [n * stride for n, stride in zip(dense.shape[3 + len(windows) :], strides, strict=True)]
    return compute([x.shape[0], groups * outputs, *extents], element)


def _phases(x: LazyArray, w: LazyArray, windows: Sequence[Window], groups: int, chosen: Sequence[range]) -> LazyArray:
    """Convolves phases with equally many taps at once, into the axes (batch, group, phase..., output, pixel...)."""
    inputs = w.shape[0] // groups
    channels = as_shape([groups, *map(len, chosen), w.shape[1]])
    taps = [len(range(own.start, n.taps, n.stride)) for n, own in zip(windows, chosen, strict=True)]
    margins = [(n.taps - 1) // n.stride for n in windows]
    shape = [x.shape[0], *channels, *(n + margin for n, margin in zip(x.shape[2:], margins, strict=True))]
    if not all(taps):
        return full(shape, 0, x.widened().dtype)

    def weight(at: Indices) -> Term:
        group, *phase, output = unraveled(at[0], channels)
        rows = zip(windows, chosen, taps, phase, at[2:], strict=True)
        places = ((count - 1 - tap) * n.stride + own.start + rest for n, own, count, rest, tap in rows)
        return w[(group * inputs + at[1], output, *places)]

    plain = [Window(count, before=count - 1, after=margin) for count, margin in zip(taps, margins, strict=True)]
    return reshape(convolve(x, compute([product(channels), inputs, *taps], weight), plain, groups), shape)


def _by_taps(x: LazyArray, w: LazyArray, windows: Sequence[Window], groups: int) -> LazyArray:
    """Multiplies each pixel with each tap, and then sums the products that meet in a result."""
    inputs = w.shape[0] // groups
    outputs = w.shape[1]
    rank = len(windows)
    channels = groups * outputs
    taps = w.shape[2:]

    def weighted(at: Indices, step: Indices) -> Term:
        group, output = unraveled(at[rank + 1], [index(groups), outputs])
        source = group * inputs + step[0]
        return x[(at[rank], source, *at[rank + 2 :])].widened() * w[(source, output, *at[:rank])].widened()

    products = reduced([*taps, x.shape[0], channels, *x.shape[2:]], "add", [inputs], weighted)

    def term(at: Indices, steps: Indices) -> Term:
        own = []
        pixels = []
        bounds: list[tuple[Index, int, Index | int]] = []
        for n, extent, result, step in zip(windows, x.shape[2:], at[2:], steps, strict=True):
            distance = result % n.stride + step * n.stride
            own.append(distance // n.dilation)
            pixels.append(result // n.stride - step)
            bounds += (distance, 0, n.reach), (distance % n.dilation, 0, 1), (pixels[-1], 0, extent)
        return where(inside(*bounds), products[(*own, *at[:2], *pixels)], 0)

    depths = [-(-n.reach // n.stride) for n in windows]
    extents = [(extent + depth - 1) * n.stride for n, extent, depth in zip(windows, x.shape[2:], depths, strict=True)]
    return reduced([x.shape[0], channels, *extents], "add", depths, term)
