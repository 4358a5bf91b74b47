"""The functions of `np.fft`. NumPy makes each transform along one axis, and the rest is ours."""

from typing import Any

import numpy as np

from tilewright.frontend.numpy.calls import call_out, refuse
from tilewright.frontend.python.registry import INLINED_FUNCTIONS

_AXES = tuple(range(-64, 0))
_ROWS = 32
"""One call transforms so many rows, which share its table of roots and its vectors. Threads share the calls."""


def _transformed(function: str, a: Any, n: Any, axis: Any, norm: Any, out: Any = None) -> Any:
    """Transforms along one axis. As in NumPy, that is in single precision only if the factor has that precision too."""
    given = np.asarray(a)
    if function == "fft.rfft" and given.dtype.kind == "c":
        refuse("this transform takes real numbers", "Use np.fft.fft, or pass .real.")
    if norm not in (None, "backward", "ortho", "forward"):
        raise ValueError('the norm of a transform must be "backward", "ortho" or "forward"')
    length = np.moveaxis(given, axis, -1).shape[-1]
    points = n if n is not None else 2 * (length - 1) if function == "fft.irfft" else length
    if points < 1:
        raise ValueError("Invalid number of FFT data points specified.")
    real = np.result_type(given.real.dtype, 1.0)
    is_scaled = norm == "ortho" or (norm == "forward") == (function in ("fft.fft", "fft.rfft"))
    factor = 1 / (np.sqrt(real.type(points)) if norm == "ortho" else real.type(points)) if is_scaled else 1
    is_single = is_scaled and given.dtype == (np.float32 if function == "fft.rfft" else np.complex64)
    parts, pairs = (np.float32, np.complex64) if is_single else (np.float64, np.complex128)
    own = axis % given.ndim
    shape = *given.shape[:own], points // 2 + 1 if function == "fft.rfft" else points, *given.shape[own + 1 :]
    result = np.empty(shape, parts if function == "fft.irfft" else pairs)
    sources = np.moveaxis(np.asarray(given, parts if function == "fft.rfft" else pairs), axis, -1)
    if function != "fft.rfft":
        _by_rows(function, sources, parts(factor), np.moveaxis(result, axis, -1))
    elif points % 2:
        _by_rows("fft.rfft_n_odd", sources, parts(factor), np.moveaxis(result, axis, -1))
    else:
        _by_rows("fft.rfft_n_even", sources, parts(factor), np.moveaxis(result, axis, -1))
    if out is None:
        return result.astype(real if function == "fft.irfft" else np.result_type(given.dtype, 1j), copy=False)
    np.copyto(out, result)
    return out


def _by_rows(function: str, sources: Any, factor: Any, targets: Any) -> None:
    if sources.ndim == 1:
        call_out(function, sources, factor, writes=(targets,))
        return
    for at in np.ndindex(sources.shape[:-2]):
        for first in range(0, sources.shape[-2], _ROWS):
            call_out(function, sources[at][first : first + _ROWS], factor, writes=(targets[at][first : first + _ROWS],))


def _along_one_axis(function: str) -> Any:
    def transform(a: Any, n: Any = None, axis: Any = -1, norm: Any = None, out: Any = None) -> Any:
        return _transformed(function, a, n, axis, norm, out)

    return transform


def _opposite(norm: Any) -> Any:
    return "forward" if norm in (None, "backward") else "backward" if norm == "forward" else norm


def hfft(a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Any:
    """Stands in for `np.fft.hfft`."""
    return _transformed("fft.irfft", np.conj(a), n, axis, _opposite(norm))


def ihfft(a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Any:
    """Stands in for `np.fft.ihfft`."""
    return np.conj(_transformed("fft.rfft", a, n, axis, _opposite(norm)))


def _in_turn(function: str, a: Any, lengths: Any, axes: Any, norm: Any) -> Any:
    """Transforms along some axes, from the first to the last."""
    if not axes:
        return a
    return _in_turn(function, _transformed(function, a, lengths[0], axes[0], norm), lengths[1:], axes[1:], norm)


def _along_axes(function: str, last: str, default: Any) -> Any:
    """Returns a transform along several axes, in NumPy's order. The last axis may get another function."""

    def transform(a: Any, s: Any = None, axes: Any = default, norm: Any = None) -> Any:
        given = np.asarray(a)
        own = _AXES[len(_AXES) - (given.ndim if s is None else len(s)) :] if axes is None else axes
        if s is not None and len(s) != len(own):
            raise ValueError("Shape and axes have different lengths.")
        lengths = [None for _ in own] if s is None else [given.shape[x] if n == -1 else n for n, x in zip(s, own)]  # noqa: B905
        if last == "fft.irfft":
            return _transformed(
                last, _in_turn(function, given, lengths[:-1], own[:-1], norm), lengths[-1], own[-1], norm
            )
        first = _transformed(last, given, lengths[-1], own[-1], norm)
        return _in_turn(function, first, lengths[-2::-1], own[-2::-1], norm)

    return transform


def _shifted(sign: int) -> Any:
    def shift(x: Any, axes: Any = None) -> Any:
        given = np.asarray(x)
        result = given
        for axis in _AXES[len(_AXES) - given.ndim :] if axes is None else axes if np.ndim(axes) else (axes,):
            result = np.roll(result, sign * (given.shape[axis] // 2), axis)
        return result

    return shift


def fftfreq(n: Any, d: Any = 1.0) -> Any:
    """Stands in for `np.fft.fftfreq`."""
    counts = np.arange(n)
    return np.where(counts <= (n - 1) // 2, counts, counts - n) * (1.0 / (n * d))


def rfftfreq(n: Any, d: Any = 1.0) -> Any:
    """Stands in for `np.fft.rfftfreq`."""
    return np.arange(n // 2 + 1) * (1.0 / (n * d))


_OURS = {
    **{name: _along_one_axis(f"fft.{name}") for name in ("fft", "ifft", "rfft", "irfft")},
    "hfft": hfft,
    "ihfft": ihfft,
    **{
        last + suffix: _along_axes(f"fft.{last.replace('r', '')}", f"fft.{last}", default)
        for last in ("fft", "ifft", "rfft", "irfft")
        for suffix, default in (("2", (-2, -1)), ("n", None))
    },
    "fftshift": _shifted(1),
    "ifftshift": _shifted(-1),
    "fftfreq": fftfreq,
    "rfftfreq": rfftfreq,
}
INLINED_FUNCTIONS.update({getattr(np.fft, name): ours for name, ours in _OURS.items()})
