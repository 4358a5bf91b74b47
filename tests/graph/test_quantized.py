"""Quantized graphs stay in integers. Scales are powers of two, so that every rewrite must give the same bits."""

import numpy as np
import pytest

import tilewright as tw

from networks import agrees, model_of
from oracle import integers

U8, I8 = np.uint8, np.int8


def powers(*shape, around=-6):
    return np.ldexp(np.float32(1), np.random.default_rng(0).integers(around - 1, around + 1, shape)).astype(np.float32)


def stored_types(compiled):
    return [kernel.program.inputs[-1].dtype.name for kernel in compiled.kernels]


def sums_bytes(compiled):
    return "np.int32(W" in "".join(str(kernel.program) for kernel in compiled.kernels)


_BLOCK = """g ({a}[1, 8, 9, 9] x) => ({a}[1, 8, 4, 4] y) {{
    xf = DequantizeLinear (x, s, z)
    wf = DequantizeLinear <axis = 0> (w, ws, wz)
    df = DequantizeLinear <axis = 0> (d, ws, wz)
    c = Conv <pads = [1, 1, 1, 1]> (xf, wf, bias)
    r = Relu (c)
    rq = QuantizeLinear (r, t, z)
    rf = DequantizeLinear (rq, t, z)
    p = Pad (rf, pads)
    pq = QuantizeLinear (p, t, z)
    pf = DequantizeLinear (pq, t, z)
    e = Conv <group = 8> (pf, df)
    eq = QuantizeLinear (e, t, z)
    ef = DequantizeLinear (eq, t, z)
    sum = Add (ef, xf)
    sq = QuantizeLinear (sum, t, z)
    sf = DequantizeLinear (sq, t, z)
    m = MaxPool <kernel_shape = [3, 3], strides = [2, 2]> (sf)
    y = QuantizeLinear (m, t, z)
}}"""


@pytest.mark.parametrize("a, b, is_symmetric", [(U8, I8, True), (I8, I8, True), (U8, U8, False), (I8, U8, False)])
def test_a_block_keeps_bytes_between_its_layers(a, b, is_symmetric):
    weights = {"w": integers(b, 8, 8, 3, 3), "d": integers(b, 8, 1, 3, 3), "ws": powers(8, around=-8)}
    weights |= {"wz": integers(b, 8) * b(not is_symmetric), "bias": powers(8, around=0), "pads": [0, 0, 1, 1] * 2}
    model = model_of(_BLOCK.format(a=a.__name__), s=np.float32(0.25), t=np.float32(0.5), z=a(19), **weights)
    compiled = agrees(model, {"x": integers(a, 1, 8, 9, 9)}, exact=True)
    assert sums_bytes(compiled)
    assert "float32" not in stored_types(compiled)
    if (a, b) == (U8, I8) and "avx512_vnni" in tw.host_target().features:
        assert stored_types(compiled) == ["uint8"] * 3
