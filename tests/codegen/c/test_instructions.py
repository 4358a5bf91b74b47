"""Vector instructions against NumPy."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.ir.dtypes import dtype_named


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_every_16_bit_float_is_widened(name):
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype_named(name))
    for part in x, x[5:42]:
        np.testing.assert_array_equal(tw.jit(lambda x: x.astype(np.float32))(part), part.astype(np.float32))
