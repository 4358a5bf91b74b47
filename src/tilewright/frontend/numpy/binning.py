"""Histograms, interpolation and tests of membership, as kernels. Each finds the place of a number among others."""

import builtins
from typing import Any

import numpy as np

from tilewright.frontend.numpy.calls import refuse
from tilewright.frontend.python.registry import inlined_for

_FEW = 48
"""A number is compared with each of up to so many others, which beats a search."""
_RUN = 256
"""So many numbers share a search for the points that they lie among, which are few if the numbers are in order."""
_TABLE_GROWTH = 8
"""A table of integers may be this many times as long as the arrays that it is made for."""


def _last_at_most(keys: Any, value: Any) -> Any:
    """Finds the last of some sorted keys that is at most the value, or else the first. It does not branch on data."""
    place, count = 0, len(keys)
    while count > 1:
        half = count // 2
        place = place + half if keys[place + half] <= value else place
        count -= half
    return place


def _interval_of(edges: Any, value: Any) -> Any:
    """Finds a number between the first and the last of some edges. If they are evenly spaced, a guess does that."""
    count = len(edges) - 1
    start, stop = np.float64(edges[0]), np.float64(edges[count])
    place: Any = max(min(np.int64((value - start) * (count / (stop - start))), count - 1), 0)
    if not edges[place] <= value < edges[place + 1]:
        place = _last_at_most(edges[:count], value)
    return place


def _even_edges(values: Any, count: Any, limits: Any, dtype: Any) -> Any:
    if count < 1:
        raise ValueError("a histogram needs at least one bin")
    if limits is not None:
        low, high = limits[0] * 1.0, limits[1] * 1.0
    elif len(values):
        low, high = values.min().astype(dtype), values.max().astype(dtype)
    else:
        low, high = dtype.type(0), dtype.type(1)
    if not (np.isfinite(low) and np.isfinite(high) and low <= high):
        raise ValueError("the range of a histogram must be finite, and must not end before it starts")
    margin = 0.5 if low == high else 0.0
    edges = np.linspace(low - margin, high + margin, count + 1, dtype=dtype)
    if np.any(edges[:-1] >= edges[1:]):
        raise ValueError("Too many bins for data range")
    return edges


def _edges(values: Any, bins: Any, limits: Any, dtype: Any) -> Any:
    if isinstance(bins, str):
        refuse("a histogram takes a number of bins or their edges", "Compute the number yourself.")
    if not np.ndim(bins):
        return _even_edges(values, bins, limits, dtype)
    edges = np.array(bins)
    if edges.ndim != 1 or np.any(edges[:-1] > edges[1:]):
        raise ValueError("the edges of a histogram must be a vector that does not decrease")
    return edges


def _weights(given: Any, shape: Any) -> Any:
    if given is not None and np.shape(given) != shape:
        raise ValueError("weights should have the same shape as a.")
    return None if given is None else np.ravel(given)


@inlined_for(np.histogram_bin_edges)
def _histogram_bin_edges(a: Any, bins: Any = 10, range: Any = None) -> Any:
    values = np.ravel(a)
    dtype = np.result_type(values, 1.0) if range is None else np.result_type(values, range[0], range[1], 1.0)
    return _edges(values, bins, range, dtype)


@inlined_for(np.histogram)
def _histogram(a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    values, terms = np.ravel(a), _weights(weights, np.shape(a))
    edges = np.histogram_bin_edges(values, bins, range)
    totals = np.zeros(len(edges) - 1, np.int64 if terms is None else np.float64)
    for n, value in enumerate(values):
        if len(totals) and edges[0] <= value <= edges[-1]:
            totals[_interval_of(edges, value)] += 1 if terms is None else terms[n]
    counts = totals if terms is None else totals.astype(terms.dtype, copy=False)
    return (counts / np.diff(edges).astype(np.float64) / counts.sum() if density else counts), edges


@inlined_for(np.histogram2d)
def _histogram2d(x: Any, y: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    if np.ndim(x) != 1 or np.shape(x) != np.shape(y):
        raise ValueError("x and y must be vectors of the same length.")
    terms = _weights(weights, np.shape(x))
    is_pair = (isinstance(bins, tuple | list) or np.ndim(bins) > 0) and len(bins) == 2
    across, down = (bins[0], bins[1]) if is_pair else (bins, bins)
    dtype = np.result_type(x, y, 1.0) if range is None else np.result_type(range[0][0], range[1][0], 1.0)
    rows = _edges(x, across, None if range is None else range[0], dtype)
    columns = _edges(y, down, None if range is None else range[1], dtype)
    counts = np.zeros((len(rows) - 1, len(columns) - 1))
    for n in builtins.range(len(x)):
        if counts.size and rows[0] <= x[n] <= rows[-1] and columns[0] <= y[n] <= columns[-1]:
            counts[_interval_of(rows, x[n]), _interval_of(columns, y[n])] += 1 if terms is None else terms[n]
    return (counts / np.diff(rows)[:, None] / np.diff(columns) / counts.sum() if density else counts), rows, columns


@inlined_for(np.digitize)
def _digitize(x: Any, bins: Any, right: Any = False) -> Any:
    edges = np.asarray(bins)
    rises = np.all(edges[:-1] <= edges[1:])
    if not rises and not np.all(edges[:-1] >= edges[1:]):
        raise ValueError("bins must be monotonically increasing or decreasing")
    keys = np.where(rises, edges, edges[::-1])
    places = np.searchsorted(keys, x, "left" if right else "right")
    return np.where(rises, places, len(edges) - places)


def _interpolated(x: Any, xp: Any, fp: Any, left: Any, right: Any) -> Any:
    last = len(xp) - 1
    start, stop = np.float64(xp[0]), np.float64(xp[last])
    result = left if x < start else right if x > stop else np.float64(fp[last]) if x == stop or not last else x
    if start <= x < stop:
        j = _interval_of(xp, x)
        x0, x1, y0, y1 = np.float64(xp[j]), np.float64(xp[j + 1]), np.float64(fp[j]), np.float64(fp[j + 1])
        slope = (y1 - y0) / (x1 - x0)
        forward, backward = slope * (x - x0) + y0, slope * (x - x1) + y1
        result = y0 if x == x0 else forward if forward == forward else y0 if y0 == y1 else backward
    return result


@inlined_for(np.interp)
def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Any:
    points, values = np.asarray(xp), np.asarray(fp)
    if points.ndim != 1 or points.shape != values.shape or not len(points):
        raise ValueError("np.interp takes two vectors of one length, which must not be zero")
    if period is not None:
        if period == 0:
            raise ValueError("period must be a non-zero value")
        turn = np.float64(abs(period))
        order = np.argsort(points % turn)
        ring = np.pad(points[order] % turn, 1, "wrap")
        ring[0] -= turn
        ring[-1] += turn
        return np.interp(np.asarray(x) % turn, ring, np.pad(values[order], 1, "wrap"))
    before, after = np.float64(values[0] if left is None else left), np.float64(values[-1] if right is None else right)
    if not np.ndim(x):
        return _interpolated(np.float64(x), points, values, before, after)
    places, result = np.ravel(x), np.empty(np.size(x))
    for start in range(0, len(places), _RUN):
        run = places[start : start + _RUN]
        first = max(_last_at_most(points, np.nanmin(run)) - 1, 0)
        stop = min(_last_at_most(points, np.nanmax(run)) + 2, len(points))
        for n, place in enumerate(run):
            result[start + n] = _interpolated(np.float64(place), points[first:stop], values[first:stop], before, after)
    return result.reshape(np.shape(x))


@inlined_for(np.isin)
def _isin(element: Any, test_elements: Any, assume_unique: Any = False, invert: Any = False) -> Any:
    values, keys = np.asarray(element), np.ravel(test_elements)
    if not values.ndim:
        return np.any(values == keys) != bool(invert)
    found = np.empty(values.shape, np.bool_)
    room = _TABLE_GROWTH * (values.size + len(keys))
    is_whole = np.result_type(values, keys, np.int64) == np.int64
    if len(keys) <= _FEW:
        found[...] = np.any(values[..., None] == keys, axis=-1)
    elif is_whole and np.float64(keys.max()) - np.float64(keys.min()) < room - 4096:
        low, high = np.int64(keys.min()), np.int64(keys.max())
        table = np.zeros(room, np.bool_)
        table[keys - low] = True
        for at in np.ndindex(values.shape):
            found[at] = low <= values[at] <= high and table[values[at] - low]
    else:
        ordered = np.sort(keys)
        for at in np.ndindex(values.shape):
            found[at] = ordered[_last_at_most(ordered, values[at])] == values[at]
    return found != bool(invert)


@inlined_for(np.setdiff1d)
def _setdiff1d(ar1: Any, ar2: Any, assume_unique: Any = False) -> Any:
    values = np.ravel(ar1) if assume_unique else np.unique(ar1)
    return values[np.isin(values, ar2, invert=True)]
