"""The tiles for 4-bit factors, in the product with scaled blocks that they are for."""

import platform
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tilewright.auto.rules import default_schedule
from tilewright.codegen.c.module import emit
from tilewright.driver import verify_intrinsics
from tilewright.frontend.translate import translate
from tilewright.normalize.blocks import normalize
from tilewright.runtime.compiler import Compiler
from tilewright.targets.cpu import AVX2, AVX512, NEON
from tilewright.targets.intrinsics.nibble_products import NIBBLE_PRODUCTS, nibble_families

from emulation import on_arm
from oracle import assert_same, floats, integers


def scaled_blocks(X, W, S, Y):
    T = np.zeros((X.shape[0], W.shape[0], W.shape[1]), np.int32)
    for i, j, b, k in np.ndindex(X.shape[0], *W.shape):
        low, high = W[j, b, k] & np.uint8(15), W[j, b, k] >> np.uint8(4)
        T[i, j, b] += np.int32(X[i, b, 0, k]) * np.int32(low) + np.int32(X[i, b, 1, k]) * np.int32(high)
    for i, j, b in np.ndindex(T.shape):
        Y[i, j] += np.float32(T[i, j, b]) * S[j, b]


@pytest.mark.parametrize("stem", NIBBLE_PRODUCTS)
def test_each_kind_of_processor(stem):
    row = NIBBLE_PRODUCTS[stem]
    base = {16: NEON, 32: AVX2, 64: AVX512}[row.vector_bytes[0]]
    target = replace(base, features=(*base.features, row.feature))
    x, w, s, y = integers(np.int8, 9, 3, 2, 16), integers(np.uint8, 37, 3, 16), floats(37, 3), np.zeros((9, 37), "f")
    x[0], w[0] = -128, 255
    program = normalize(translate(scaled_blocks, (x, w, s, y), {}).program)
    program = default_schedule(program, target, ["W", "S"]).program
    assert stem in str(program)
    run = on_arm(emit(program, target)) if base is NEON else tw.build(tw.parse(str(program)), simulate=True)
    run(x, w, s, y)
    sums = np.einsum("ibhk,hjbk->ijb", x.astype(int), np.array([w & 15, w >> 4]))
    assert_same(y, (sums * s).sum(-1).astype(np.float32))
    if base is not NEON and platform.machine() == "x86_64":
        tile = nibble_families(target)[-1].members[-1].make()
        module = emit(verify_intrinsics.trial(tile)[1], target)
        assert Compiler(("gcc",), ()).build(module.source, module.flags)
