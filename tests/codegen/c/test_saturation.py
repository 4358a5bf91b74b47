"""Conversions to and from narrow integers against NumPy, on each instruction set."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.codegen.c.module import emit
from tilewright.targets.cpu import NEON

from emulation import on_arm, scheduled_for


def quantized(x):
    return np.int8(min(np.fmax(np.rint(x) + np.float32(-7), np.float32(-128)), np.float32(127)))


def conversions(X, N, U, S, R, B, H, W):
    for i in range(len(X)):
        U[i] = np.uint8(min(np.fmax(np.rint(X[i]), np.float32(0)), np.float32(255)))
        S[i] = quantized(X[i])
        R[i] = np.uint8(min(np.fmax(np.rint(X[i]) + np.float32(9), np.float32(9)), np.float32(200)))
        B[i] = np.int8(N[i])
        H[i] = np.int16(N[i])
        W[i] = np.int32(B[i]) + np.int32(quantized(X[i])) + np.int32(H[i]) * np.int32(U[i])


@pytest.mark.parametrize(("isa", "length"), [("avx512", 117), ("avx2", 61), ("neon", 31)])
def test_rounding_saturates_and_casts_wrap(isa, length, monkeypatch):
    rng = np.random.default_rng(0)
    x = (rng.integers(-600, 600, length) / 2).astype(np.float32)
    x[1:22:3] = np.nan, np.inf, -np.inf, 3e9, -3e9, 4e4, -4e4
    n = rng.integers(-(1 << 31), 1 << 31, length, np.int32)
    got, wanted = ([np.zeros(length, kind) for kind in "BbBbhi"] for _ in range(2))
    if isa == "neon":
        run = on_arm(emit(scheduled_for(NEON, conversions, x, n, *got), NEON))
    else:
        monkeypatch.setenv("TILEWRIGHT_ISA", isa)
        try:
            tw.host_target()
        except tw.Error as error:
            pytest.skip(str(error))
        run = tw.jit(conversions).compile(x, n, *got)
        assert "vpackuswb" in run.source
        assert "tw_rounded" in run.source
    run(x, n, *got)
    conversions(x, n, *wanted)
    np.testing.assert_equal(got, wanted)
