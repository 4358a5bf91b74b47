"""Products with weights of a few bits, against NumPy, for each kind of instruction."""

import numpy as np
import pytest

import tilewright as tw

from networks import model_of
from oracle import floats, integers


def product(depth, width, bits=4, block=32, level=4, has_zeros=False):
    """Returns a model of one `MatMulNBits` with a bias, its weights as floats, and that bias."""
    blocks, per_byte = -(-depth // block), 8 // bits
    codes = integers(np.uint8, width, blocks, block // per_byte)
    scales, bias = floats(width, blocks) / 2**bits, floats(width)
    zeros = integers(np.uint8, width, -(-blocks // per_byte))

    def numbers(packed):
        return ((packed[..., None] >> np.arange(0, 8, bits)) & (2**bits - 1)).reshape(*packed.shape[:-1], -1)

    centers = numbers(zeros)[:, :blocks, None] if has_zeros else 2 ** (bits - 1)
    weights = ((numbers(codes) - centers) * scales[..., None]).reshape(width, -1)[:, :depth].T
    options = f"K = {depth}, N = {width}, bits = {bits}, block_size = {block}, accuracy_level = {level}"
    text = f"""g (float[batch, rows, {depth}] x) => (float[batch, rows, {width}] y) {{
        p = com.microsoft.MatMulNBits <{options}> (x, codes, scales{", zeros" * has_zeros})
        y = Add (p, bias) }}"""
    model = model_of(text, imports=', "com.microsoft" : 1', codes=codes, scales=scales, zeros=zeros, bias=bias)
    return model, weights, bias


def rounded(x, block):
    padded = np.pad(x, [(0, 0), (0, 0), (0, -x.shape[-1] % block)])
    blocks = padded.reshape(*x.shape[:2], padded.shape[-1] // block, block)
    units = np.abs(blocks).max(-1, keepdims=True) * np.float32(1 / 127)
    return (np.rint(blocks / np.where(units > 0, units, 1)) * units).reshape(padded.shape)[..., : x.shape[-1]]


def check(run, weights, bias, shape, block=None):
    x = floats(*shape, len(weights))
    x[..., :32] = 0
    (y,) = run({"x": x})
    np.testing.assert_allclose(y, (rounded(x, block) if block else x) @ weights + bias, atol=2e-4)


@pytest.mark.parametrize(
    ("shape", "depth", "width", "bits", "block", "has_zeros"),
    [
        ((1, 1), 256, 96, 4, 32, False),
        ((2, 5), 200, 70, 4, 64, True),
        ((1, 1), 96, 40, 8, 16, True),
        ((1, 1), 64, 33, 2, 32, False),
        ((1, 2), 32, 20, 4, 32, False),
        ((1, 4), 96, 1, 4, 32, True),
    ],
)
def test_blocks_are_multiplied_as_integers(shape, depth, width, bits, block, has_zeros):
    model, weights, bias = product(depth, width, bits, block, has_zeros=has_zeros)
    compiled = tw.load_onnx(model).compile({"x": floats(*shape, depth)})
    check(compiled, weights, bias, shape, block)


@pytest.mark.parametrize("level", [0, 4])
def test_all_numbers_of_rows_share_one_narrow_pack(level):
    proto, weights, bias = product(512, 200, level=level)
    model = tw.load_onnx(proto)
    variants = model.compile({"x": floats(2, 30, 512)}, dynamic=True), model.compile({"x": floats(1, 1, 512)})
    for compiled, shape in zip((*variants, variants[0]), [(3, 7), (1, 1), (2, 2)], strict=True):
        check(compiled, weights, bias, shape, level and 32)
    first, second = (each._network.weight_bytes for each in variants)
    assert first == second
    assert sum(first.values()) < weights.size
    assert model.run(None, {"x": floats(0, 3, 512)})[0].shape == (0, 3, 200)


def test_strict_rounds_no_factor_and_a_nan_stays_in_its_row():
    model, weights, bias = product(64, 20)
    check(tw.load_onnx(model, strict=True).compile({"x": floats(1, 2, 64)}), weights, bias, (1, 2))
    x = floats(1, 3, 64)
    x[0, 0, 5], x[0, 1, 40] = np.nan, np.inf
    assert np.isfinite(tw.load_onnx(model).run(None, {"x": x})[0]).sum(-1).tolist() == [[0, 0, 20]]
