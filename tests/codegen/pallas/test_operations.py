"""Types and reductions that a TPU lacks, and that are computed from those it has."""

import ml_dtypes
import numpy as np
import pytest

from oracle import floats, integers, same

pytest.importorskip("jax")


def exactly(function, *args):
    return same(function, *args, exact=True, target="tpu", simulate=True)


def test_16_bit_floats_round_as_in_numpy():
    def rounded(x, y):
        return x.astype(np.float16), y * y + y

    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)[::97].astype(np.float32)
    edges = np.float32([65519.996, 65520, -1e30, np.inf, -0.0, 2**-25, 1.5 * 2**-24, 1 + 2**-11, 1 + 3 * 2**-11])
    with np.errstate(all="ignore"):
        exactly(rounded, np.hstack([edges, halves * np.float32(1.0004)]), floats(9, 5, dtype=ml_dtypes.bfloat16))


def test_narrow_integers_wrap():
    def wrapped(a, b, c):
        return (a * a - a) // a, (b + b) >> b.dtype.type(1), (c * c).astype(np.int8).astype(np.float32)

    arrays = (integers(dtype, 3, 7, low=1, high=127) for dtype in (np.int8, np.uint8, np.int16))
    exactly(wrapped, *arrays)


def test_reductions_by_halves():
    def reduced(n, u, x):
        return n.prod(1, np.int32), u.max(0), (x > 1).any(1), x.min()

    exactly(reduced, integers(np.int32, 3, 7, low=1, high=9), -integers(np.uint32, 5, 3, low=0, high=3), floats(4, 11))


def test_an_element_is_broadcast_in_two_steps():
    assert "in_rows" in exactly(lambda x, y: x + y[:, None, None], floats(3, 4, 5), floats(3)).source


def test_empty_arrays():
    exactly(lambda x, y: (x + x, y.sum(1)), floats(0, 3), floats(3, 0))
