"""Numerical recipes as kernels: tolerances, calculus on samples, polynomials, windows and ranges."""

from typing import Any

import numpy as np

from tilewright.frontend.numpy.arguments import numbered
from tilewright.frontend.numpy.calls import refuse
from tilewright.frontend.python.registry import inlined_for


def _operand(value: Any) -> Any:
    """Converts to an array, but leaves a Python number to take the type of the other operands."""
    return np.asarray(value) if np.ndim(value) else value


# Comparisons


@inlined_for(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: Any = False) -> Any:
    x, y = _operand(a), _operand(b)
    is_near = np.less_equal(abs(x - y * 1.0), atol + rtol * abs(y * 1.0)) & np.isfinite(y)
    return is_near | (x == y) | (np.isnan(x) & np.isnan(y) & bool(equal_nan))


@inlined_for(np.allclose)
def _allclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: Any = False) -> Any:
    return bool(np.all(np.isclose(a, b, rtol, atol, equal_nan)))


@inlined_for(np.array_equal)
def _array_equal(a1: Any, a2: Any, equal_nan: Any = False) -> Any:
    x, y = np.asarray(a1), np.asarray(a2)
    return x.shape == y.shape and bool(np.all((x == y) | ((x != x) & (y != y)) if equal_nan else x == y))


@inlined_for(np.nan_to_num)
def _nan_to_num(x: Any, copy: Any = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    values = np.asarray(x)
    if values.dtype.kind != "f":
        return (values.copy() if copy else values)[()]
    own, top = values.dtype.type, np.finfo(values.dtype).max
    high, low = own(top if posinf is None else posinf), own(-top if neginf is None else neginf)
    result = np.where(values != values, own(nan), np.where(np.isinf(values), np.where(values > 0, high, low), values))
    if copy or not values.ndim:
        return result
    values[...] = result
    return values


@inlined_for(np.asarray_chkfinite)
def _asarray_chkfinite(a: Any, dtype: Any = None) -> Any:
    values = np.asarray(a, dtype)
    if not np.all(np.isfinite(values)):
        raise ValueError("array must not contain infs or NaNs")
    return values


# Calculus on samples


@inlined_for(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Any:
    heights = np.moveaxis(y, axis, -1)
    widths = dx if x is None else np.diff(x) if np.ndim(x) == 1 else np.moveaxis(np.diff(x, axis=axis), axis, -1)
    return np.sum(widths * (heights[..., 1:] + heights[..., :-1]) / 2.0, axis=-1)


def _slopes(values: Any, axis: Any, spacing: Any, edge_order: Any) -> Any:
    result = np.empty(values.shape, np.result_type(values, 1.0))
    f, out = np.moveaxis(np.asarray(values, result.dtype), axis, -1), np.moveaxis(result, axis, -1)
    if f.shape[-1] <= edge_order or (np.ndim(spacing) and np.shape(spacing) != f.shape[-1:]):
        raise ValueError("np.gradient needs more points than its edge_order, and a coordinate for each")
    if np.ndim(spacing):
        steps = np.diff(np.asarray(spacing, np.result_type(np.asarray(spacing), 1.0)))
        a, b, first, last = steps[:-1], steps[1:], steps[0], steps[-1]
        out[..., 1:-1] = (
            -b / (a * (a + b)) * f[..., :-2] + (b - a) / (a * b) * f[..., 1:-1] + a / (b * (a + b)) * f[..., 2:]
        )
    else:
        first = last = spacing
        out[..., 1:-1] = (f[..., 2:] - f[..., :-2]) / (2.0 * spacing)
    if edge_order == 1:
        out[..., 0] = (f[..., 1] - f[..., 0]) / first
        out[..., -1] = (f[..., -1] - f[..., -2]) / last
    elif edge_order == 2 and not np.ndim(spacing):
        out[..., 0] = -1.5 / first * f[..., 0] + 2.0 / first * f[..., 1] + -0.5 / first * f[..., 2]
        out[..., -1] = 0.5 / last * f[..., -3] + -2.0 / last * f[..., -2] + 1.5 / last * f[..., -1]
    else:
        refuse("the edge_order of np.gradient must be 1, or 2 for evenly spaced points")
    return result


@inlined_for(np.gradient)
def _gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: Any = 1) -> Any:
    values = np.asarray(f)
    axes = numbered(values.shape) if axis is None else axis if np.ndim(axis) else (axis,)
    if len(varargs) not in (0, 1, len(axes)):
        refuse("np.gradient takes one spacing, or one for each axis")
    spacings = varargs if len(varargs) == len(axes) else (varargs or (1.0,)) * len(axes)
    slopes = [_slopes(values, axes[n], spacings[n], edge_order) for n in numbered(axes)]
    return slopes[0] if len(axes) == 1 else (*slopes,)


@inlined_for(np.ediff1d)
def _ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Any:
    values = np.ravel(ary)
    start = values[:0] if to_begin is None else np.ravel(to_begin).astype(values.dtype)
    end = values[:0] if to_end is None else np.ravel(to_end).astype(values.dtype)
    return np.concatenate((start, values[1:] - values[:-1], end))


@inlined_for(np.unwrap)
def _unwrap(p: Any, discont: Any = None, axis: Any = -1, *, period: Any = 2 * np.pi) -> Any:
    angles = np.moveaxis(p, axis, -1)
    result = angles.astype(np.result_type(angles, period))
    if result.dtype.kind != "f":
        refuse("np.unwrap takes floats, or a period that is one")
    half, steps = period / 2, np.diff(angles)
    shortest = (steps + half) % period - half
    jumps = np.where((shortest == -half) & (steps > 0), half, shortest) - steps
    result[..., 1:] += np.cumsum(np.where(abs(steps) < (half if discont is None else discont), 0, jumps), -1)
    return np.moveaxis(result, -1, axis)


# Polynomials and products


@inlined_for(np.polyder)
def _polyder(p: Any) -> Any:
    return np.asarray(p)[:-1] * np.arange(len(p) - 1, 0, -1)


@inlined_for(np.polyfit)
def _polyfit(x: Any, y: Any, deg: Any) -> Any:
    powers = np.vander(np.asarray(x) + 0.0, deg + 1)
    norms = np.sqrt((powers * powers).sum(0))  # Columns of one length keep the problem well conditioned.
    return (np.linalg.lstsq(powers / norms, np.asarray(y) + 0.0, len(x) * np.finfo(powers.dtype).eps)[0].T / norms).T


@inlined_for(np.polyval)
def _polyval(p: Any, x: Any) -> Any:
    coefficients, places = np.asarray(p), np.asarray(x)
    result = np.empty(places.shape, np.result_type(coefficients, places))
    for at in np.ndindex(places.shape):
        total = result.dtype.type(0)
        for coefficient in coefficients:
            total = total * places[at] + coefficient
        result[at] = total
    return result[()]


@inlined_for(np.vander)
def _vander(x: Any, N: Any = None, increasing: Any = False) -> Any:
    bases = np.asarray(x)
    result = np.empty((len(bases), len(bases) if N is None else N), np.result_type(bases, np.int64))
    for row, base in enumerate(bases):
        power = result.dtype.type(1)
        for n in range(result.shape[1]):
            result[row, n if increasing else -1 - n] = power
            power *= base
    return result


@inlined_for(np.kron)
def _kron(a: Any, b: Any) -> Any:
    if np.ndim(a) > 2 or np.ndim(b) > 2:
        refuse("np.kron takes vectors and matrices")
    x, y = np.atleast_2d(a), np.atleast_2d(b)
    result = np.empty((x.shape[0] * y.shape[0], x.shape[1] * y.shape[1]), np.result_type(x, y))
    for i, k, j, m in np.ndindex(x.shape[0], y.shape[0], x.shape[1], y.shape[1]):
        result[i * y.shape[0] + k, j * y.shape[1] + m] = x[i, j] * y[k, m]
    return result[(0,) * (2 - max(np.ndim(a), np.ndim(b)))]


@inlined_for(np.vecdot)
def _vecdot(x1: Any, x2: Any, /, *, axis: Any = -1) -> Any:
    return (np.moveaxis(x1, axis, -1)[..., None, :] @ np.moveaxis(x2, axis, -1)[..., None])[..., 0, 0][()]


# Special functions, windows and ranges


@inlined_for(np.sinc)
def _sinc(x: Any) -> Any:
    angle = np.pi * np.asarray(x)
    return np.where(angle == 0, 1, np.sin(angle) / angle)


@inlined_for(np.i0)
def _i0(x: Any) -> Any:
    """Sums the power series, whose terms are all positive."""
    values = np.asarray(x)
    result = np.empty(values.shape, np.result_type(values, 1.0))
    for at in np.ndindex(values.shape):
        half = np.float64(values[at]) / 2
        count, term, total = 1.0, half * half, 1 + half * half
        while term > total * 1e-17:
            count += 1
            term *= (half / count) ** 2
            total += term
        result[at] = total
    return result[()]


def _window_places(count: Any) -> Any:
    """Spreads a window's samples from -1 to 1, or puts a single one in the middle."""
    return (2 * np.arange(count) + (1 - count)) / max(count - 1, 1)


@inlined_for(np.hanning)
def _hanning(M: Any) -> Any:
    return 0.5 + 0.5 * np.cos(np.pi * _window_places(M))


@inlined_for(np.hamming)
def _hamming(M: Any) -> Any:
    return 0.54 + 0.46 * np.cos(np.pi * _window_places(M))


@inlined_for(np.blackman)
def _blackman(M: Any) -> Any:
    return 0.42 + 0.5 * np.cos(np.pi * _window_places(M)) + 0.08 * np.cos(2 * np.pi * _window_places(M))


@inlined_for(np.bartlett)
def _bartlett(M: Any) -> Any:
    return 1 - abs(_window_places(M))


@inlined_for(np.kaiser)
def _kaiser(M: Any, beta: Any) -> Any:
    return np.i0(beta * np.sqrt(1 - _window_places(M) ** 2)) / np.i0(np.float64(beta))


@inlined_for(np.logspace)
def _logspace(start: Any, stop: Any, num: Any = 50, endpoint: Any = True, base: Any = 10.0, dtype: Any = None) -> Any:
    return np.asarray(np.power(base, np.linspace(start, stop, num, endpoint)), dtype)


@inlined_for(np.geomspace)
def _geomspace(start: Any, stop: Any, num: Any = 50, endpoint: Any = True, dtype: Any = None) -> Any:
    if start == 0 or stop == 0:
        raise ValueError("Geometric sequence cannot include zero")
    sign = np.sign(np.float64(start))
    result = sign * np.logspace(np.log10(start * sign), np.log10(stop * sign), num, endpoint)
    if endpoint:
        result[-1:] = stop
    result[:1] = start
    return np.asarray(result, dtype)
