"""Vector instructions against NumPy."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.codegen.c.module import emit
from tilewright.ir.dtypes import dtype_named
from tilewright.targets.cpu import NEON

from emulation import on_arm, scheduled_for


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_every_16_bit_float_is_widened(name):
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype_named(name))
    for part in x, x[5:42]:
        np.testing.assert_array_equal(tw.jit(lambda x: x.astype(np.float32))(part), part.astype(np.float32))


def round_and_widen(x, narrow, wide):
    for i in range(len(x)):
        narrow[i] = x[i]
        wide[i] = narrow[i]


@pytest.mark.parametrize("isa", ["", "portable", "neon"])
@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_floats_are_rounded_to_nearest_even(name, isa, monkeypatch):
    lows = np.uint32([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    x = (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | lows).ravel()[3:].view(np.float32)
    arrays = x, np.zeros(len(x), dtype_named(name)), np.zeros_like(x)
    if isa == "neon":
        on_arm(emit(scheduled_for(NEON, round_and_widen, *arrays), NEON))(*arrays)
    else:
        monkeypatch.setenv("TILEWRIGHT_ISA", isa)
        tw.jit(round_and_widen)(*arrays)
    with np.errstate(all="ignore"):
        wanted = x.astype(dtype_named(name)).astype(np.float32)
    np.testing.assert_array_equal(arrays[1].astype(np.float32), wanted)
    np.testing.assert_array_equal(arrays[2], wanted)
