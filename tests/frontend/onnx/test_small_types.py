"""The 8-bit floats and the types of fewer bits, against ml_dtypes and ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

import tilewright as tw
from tilewright.frontend.onnx.small_types import SMALL_TYPES

from networks import agrees, model_of
from oracle import floats, integers

FLOATS = {code: dtype for code, dtype in SMALL_TYPES.items() if dtype.name.startswith("float")}


def assert_identical(got, wanted):
    assert got.dtype == wanted.dtype
    got, wanted = got.astype(np.float32), wanted.astype(np.float32)
    assert np.array_equal(got, wanted, equal_nan=True)
    assert np.array_equal(np.signbit(got[got == 0]), np.signbit(wanted[got == 0]))


@pytest.mark.parametrize("code", FLOATS)
def test_casts_of_all_codes_and_of_all_ties(code):
    dtype = FLOATS[code]
    codes = np.arange(2 ** ml_dtypes.finfo(dtype).bits, dtype=np.uint8).view(dtype)
    with np.errstate(all="ignore"):
        halves = np.arange(1 << 16, step=16, dtype=np.uint16).view(np.float16).astype(np.float32)
        x = np.concatenate([halves, np.nextafter(halves, np.inf), np.nextafter(halves, -np.inf)])
    x = x[~np.isnan(x)] if codes.size < 256 else x
    nodes = [
        helper.make_node("Cast", ["codes"], ["wide"], to=TensorProto.FLOAT),
        helper.make_node("Cast", ["x"], ["saturated"], to=code),
        helper.make_node("CastLike", ["x", "codes"], ["plain"], saturate=0),
    ]
    types = {"codes": code, "x": 1, "wide": 1, "saturated": code, "plain": code}
    infos = [helper.make_tensor_value_info(name, kind, None) for name, kind in types.items()]
    model = tw.load_onnx(helper.make_model(helper.make_graph(nodes, "g", infos[:2], infos[2:])))
    wide, saturated, plain = model.run(None, {"codes": codes, "x": x})
    largest = float(ml_dtypes.finfo(dtype).max)
    assert_identical(wide, codes.astype(np.float32))
    with np.errstate(all="ignore"):
        assert_identical(saturated, np.clip(x, -largest, largest).astype(dtype))
        assert_identical(plain, x.astype(dtype))


def small(name, *shape):
    dtype = np.dtype(getattr(ml_dtypes, name))
    if name.startswith("float"):
        return (floats(*shape) * 9).astype(dtype)
    return integers(np.int8, *shape).astype(dtype)


@pytest.mark.parametrize(
    ("name", "options", "shape", "size"),
    [
        ("int4", "axis = 0, block_size = 128", (4, 192), 0.6),
        ("uint4", "axis = 1", (192,), 0.6),
        ("float8_e4m3fn", "axis = 1", (192,), 1.1),
    ],
)
def test_weights_keep_their_size(name, options, shape, size):
    text = f"""g (float[2, 512] x) => (float[2, 192] y) {{
        w = DequantizeLinear <{options}> (q, s{", z" * ("int" in name)})
        y = MatMul (x, w) }}"""
    compiled = agrees(model_of(text, q=small(name, 512, 192), s=floats(*shape) / 99, z=small(name, *shape)))
    assert sum(compiled._network.weight_bytes.values()) < size * 512 * 192


@pytest.mark.parametrize("name", ["int4", "uint4", "float8_e5m2"])
def test_activations_are_rounded_by_blocks(name):
    text = """g (float[5, 37] x) => (float[5, 37] y) {
        q = QuantizeLinear <block_size = 16> (x, s, z)
        y = DequantizeLinear <block_size = 16> (q, s, z) }"""
    zeros = small(name, 5, 3)
    model = model_of(text, s=np.abs(floats(5, 3)) / 4, z=zeros if "int" in name else np.zeros_like(zeros))
    agrees(model, exact=True)


@pytest.mark.parametrize(("name", "has_zeros"), [("int4", True), ("uint4", False), ("uint8", True), ("uint8", False)])
def test_gathers_from_blocks(name, has_zeros):
    text = f"""g (int64[2, 2] ids) => (float[2, 2, 96] y) {{
        y = com.microsoft.GatherBlockQuantized <block_size = 32> (q, ids, s{", z" * has_zeros}) }}"""
    q, z = (integers(np.uint8, 700, n) for n in (48, 2)) if name == "uint8" else (small(name, 700, n) for n in (96, 3))
    model = model_of(text, imports=', "com.microsoft" : 1', q=q, s=floats(700, 3), z=z)
    compiled = agrees(model, {"ids": np.array([[0, 699], [-2, 5]])}, exact=True)
    assert sum(compiled._network.weight_bytes.values()) < 700 * 96


def test_arithmetic_on_a_small_type_is_refused():
    model = model_of("g (float[3] x) => (float[3] y) { n = Neg (q)  y = Cast <to = 1> (n) }", q=small("int4", 3))
    with pytest.raises(tw.Error, match=r"Neg\(int4\[3\]\): it does not take"):
        tw.load_onnx(model).run(None, {"x": floats(3)})
