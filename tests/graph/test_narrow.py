"""Constants that are decoded from narrower ones stay narrow where that pays."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest

import tilewright as tw

from networks import agrees, model_of
from oracle import floats, integers

DEPTH, WIDTH = 512, 187


def bytes_for_each_weight(compiled):
    return round(sum(compiled._network.weight_bytes.values()) / (DEPTH * WIDTH))


def product(rows, weights, **arrays):
    header = f"g (float[{rows}, {DEPTH}] x) => (float[{rows}, {WIDTH}] y)"
    return model_of(f"{header} {{ {weights} y = MatMul (x, w) }}", **arrays)


@pytest.mark.parametrize("rows", [1, 19])
def test_float16_weights(rows):
    model = product(rows, "w = Cast <to = 1> (half)", half=floats(DEPTH, WIDTH, dtype=np.float16))
    assert bytes_for_each_weight(agrees(model)) == 2


@pytest.mark.parametrize(("options", "shape"), [("axis = 1", (WIDTH,)), ("axis = 0, block_size = 64", (8, WIDTH))])
def test_dequantized_bytes(options, shape):
    arrays = {"q": integers(np.int8, DEPTH, WIDTH), "s": floats(*shape) / 99, "z": integers(np.int8, *shape)}
    assert bytes_for_each_weight(agrees(product(45, f"w = DequantizeLinear <{options}> (q, s, z)", **arrays))) == 1


def test_float32_weights_that_bfloat16_holds_give_the_same_bits():
    exact = floats(DEPTH, WIDTH).astype(ml_dtypes.bfloat16).astype(np.float32)
    other = exact.copy()
    other[-1, -1] = 0.1
    feeds = {"x": floats(2, DEPTH)}
    halved, whole = (tw.load_onnx(product(2, "", w=w)).compile(feeds) for w in (exact, other))
    assert (bytes_for_each_weight(halved), bytes_for_each_weight(whole)) == (2, 4)
    assert np.array_equal(halved(feeds)[0][:, :-1], whole(feeds)[0][:, :-1])


def test_a_gather_decodes_only_the_rows_that_it_picks():
    text = f"""g (int64[5] ids) => (float[5, {WIDTH}] y) {{
        table = DequantizeLinear <axis = 0> (q, s)
        y = Gather (table, ids) }}"""
    model = model_of(text, q=integers(np.int8, DEPTH, WIDTH), s=floats(DEPTH))
    compiled = agrees(model, {"ids": np.array([0, -1, 7, 7, 300])}, exact=True)
    assert bytes_for_each_weight(compiled) == 1
    with pytest.raises(tw.Error, match="range"):
        compiled({"ids": np.array([0, 1, 2, 3, DEPTH])})


def test_a_halved_model_starts_from_the_cache_without_ml_dtypes(tmp_path):
    text = f"g (int64[2] ids) => (float[2, {WIDTH}] y) {{ y = Gather (table, ids) }}"
    table = integers(np.int8, DEPTH, WIDTH).astype(np.float32)
    onnx.save(model_of(text, table=table), path := tmp_path / "table.onnx")
    assert bytes_for_each_weight(tw.load_onnx(path).compile({"ids": np.array([3, 1])})) == 2
    script = f"""import sys, numpy, tilewright
(y,) = tilewright.load_onnx({str(path)!r}).run(None, {{"ids": numpy.array([3, 1])}})
print(y[0, 0], "ml_dtypes" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == [str(table[3, 0]), "False"]
