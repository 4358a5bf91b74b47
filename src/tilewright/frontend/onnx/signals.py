"""ONNX's operators for spectra. Its windows need no converter, since it defines them by other operators."""

import numpy as np

from tilewright.arrays.fourier import dft
from tilewright.arrays.lazy import LazyArray, constant
from tilewright.arrays.movement import reshape
from tilewright.arrays.shapes import axis_of, check_sizes, fixed, is_one, same_extent
from tilewright.errors import require
from tilewright.frontend.onnx.registry import converts, converts_old, element_type, single
from tilewright.ir.arguments import Array
from tilewright.ir.dtypes import is_float
from tilewright.ir.expr import conjunction, in_range
from tilewright.ir.expr_printer import index_text
from tilewright.ir.index import index

_MAX_MEL_WEIGHTS = 1 << 24


def _spectrum(x: LazyArray, given: LazyArray | None, axis: int, inverse: bool, onesided: bool) -> LazyArray:
    require(is_float(x.dtype), f"it does not take {x.dtype}")
    axis = axis_of(axis, x.rank)
    require(axis < x.rank - 1, "the last axis holds the real and imaginary parts, and cannot be transformed")
    if onesided and inverse:
        require(not is_one(x.shape[-1]), "a one-sided inverse transform needs a complex spectrum")
    elif onesided:
        require(is_one(x.shape[-1]), "a one-sided transform needs a real signal")
    count = fixed(x.shape[axis])
    default = 2 * (count - 1) if inverse and onesided else count
    return dft(x, axis, default if given is None else single(given), inverse, onesided)


@converts("DFT")
def _dft(
    x: LazyArray, length: LazyArray | None = None, axis: LazyArray | None = None, *, inverse: int = 0, onesided: int = 0
) -> LazyArray:
    return _spectrum(x, length, -2 if axis is None else single(axis), bool(inverse), bool(onesided))


@converts_old("DFT", 17)
def _dft_17(
    x: LazyArray, length: LazyArray | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> LazyArray:
    return _spectrum(x, length, axis, bool(inverse), bool(onesided))


@converts("STFT")
def _stft(
    signal: LazyArray,
    frame_step: LazyArray,
    window: LazyArray | None = None,
    frame_length: LazyArray | None = None,
    *,
    onesided: int = 1,
) -> LazyArray:
    if signal.rank == 2:  # PyTorch exports a real signal like this, and ONNX Runtime takes it
        signal = reshape(signal, [*signal.shape, 1])
    require(signal.rank == 3, "its signal needs the axes batch, time and parts")
    require(window is None or window.rank == 1, "its window must be a vector")
    batch, samples, parts = signal.shape
    default = samples if window is None else window.size
    length = fixed(default) if frame_length is None else single(frame_length)
    step = single(frame_step)
    if window is not None:
        same_extent(default, index(length), f"its window has {index_text(default)} elements, but a frame has {length}")
    problem = f"a frame has {length} samples, but it must have from 1 to {index_text(samples)}"
    check_sizes(conjunction(in_range(index(length), 1, samples + 1)), problem)
    require(step > 0, f"its step is {step}, but it must be positive")
    shape = [batch, (samples - length) // step + 1, length, parts]
    frames = signal.widened().view(shape, lambda at: [at[0], at[1] * step + at[2], at[3]])
    if window is not None:
        frames *= reshape(window.widened(), [length, 1])
    return _spectrum(frames, None, 2, False, bool(onesided)).astype(signal.dtype)


def _mel_corners(bands: int, length: int, rate: int, lowest: float, highest: float) -> Array:
    """Returns the bins at which the triangles start, peak and end. As ONNX has it, the last is short of `highest`."""
    low, high = 2595 * np.log10(1 + np.array([lowest, highest]) / 700)
    mels = low + np.arange(bands + 2) * ((high - low) / (bands + 2))
    return np.asarray(np.floor((length + 1) * (700 * (10 ** (mels / 2595) - 1)) / rate))


@converts("MelWeightMatrix")
def _mel_weight_matrix(*inputs: LazyArray, output_datatype: int = 1) -> LazyArray:
    bands, length, rate, lowest, highest = map(single, inputs)
    bins = length // 2 + 1
    require(bands >= 0 and length > 0 and rate > 0, "its bands, its length and its sample rate must be positive")
    require(bins * max(bands, 1) <= _MAX_MEL_WEIGHTS, f"a table of {bins} by {bands} weights is too large")
    require(
        0 <= lowest <= highest and (length + 1) * highest / rate < bins + 1,
        f"its edges are {lowest} and {highest} Hz, but they must rise from 0 to half the sample rate of {rate} Hz",
    )
    corners = _mel_corners(bands, length, rate, lowest, highest)
    start, peak, end = corners[:-2], corners[1:-1], corners[2:]
    at = np.arange(bins)[:, None]
    rising = (at - start) / np.maximum(peak - start, 1)
    falling = (end - at) / np.maximum(end - peak, 1)
    weights = np.where(at == peak, 1, np.maximum(np.where(at < peak, rising, falling), 0))
    return constant(weights, element_type(output_datatype))
