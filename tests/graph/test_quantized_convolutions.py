"""Convolutions of bytes in Winograd's tiles are exact, against NumPy."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.targets import host

from networks import model_of
from oracle import integers


@pytest.fixture(autouse=True)
def _without_vnni(monkeypatch):
    if "avx2" not in host.host_features():
        pytest.skip("this processor lacks AVX2")
    features = host.host_features() - {"avx_vnni"}
    monkeypatch.setenv("TILEWRIGHT_ISA", "avx2")
    monkeypatch.setattr(host, "host_features", lambda: features)


def convolved(x, w, zero, pad):
    """Returns whether the model has transformed weights, and checks its result."""
    text = f"""g ({x.dtype}{list(x.shape)} x) => (int32[?, ?, ?, ?] y) {{
        y = ConvInteger <pads = {[pad] * 4}> (x, w, z)
    }}"""
    compiled = tw.load_onnx(model_of(text, w=w, z=x.dtype.type(zero))).compile({"x": x})
    padded = np.pad(x.astype(np.float64) - zero, [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    wanted = np.tensordot(windows, w.astype(np.float64), [[1, 4, 5], [1, 2, 3]])
    np.testing.assert_array_equal(compiled({"x": x})[0], wanted.transpose(0, 3, 1, 2))
    return any(array.dtype == np.int16 for kernel in compiled.kernels for array in kernel.program.inputs)


@pytest.mark.parametrize(("dtype", "pad"), [(np.uint8, 1), (np.int8, 0)])
def test_odd_sizes_and_extreme_bytes(dtype, pad):
    x, w = integers(dtype, 2, 67, 13, 16), integers(np.int8, 72, 67, 3, 3)
    x[0], w[0], w[1] = np.iinfo(dtype).max, -128, 127
    assert convolved(x, w, 11, pad)


def test_sums_that_have_no_two_bits_to_spare_are_computed_directly():
    assert not convolved(np.full((1, 1840, 8, 8), 255, np.uint8), np.full((64, 1840, 3, 3), -128, np.int8), 0, 1)
