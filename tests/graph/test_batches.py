"""Loops over parts of a batch give what the whole batch does, and are used only where each item stands alone."""

import numpy as np
import pytest

import tilewright as tw

from networks import agrees, expected, model_of
from oracle import assert_same, floats

_LAYERS = """g (float[{batch}, 4, 64, 64] x) => (float[{batch}, 48, 64, 64] wide, float[{batch}, 48] y) {{
    first = Conv (x, w)
    wide = Relu (first)
    {middle}
    y = ReduceMean <keepdims = 0> (deep, axes)
}}"""
_DEPTHWISE = "deep = Conv <group = 48, pads = [1, 1, 1, 1]> (wide, d)"


def _layers(batch, middle=_DEPTHWISE):
    text = _LAYERS.format(batch=batch, middle=middle)
    return model_of(text, w=(48, 4, 1, 1), d=(48, 1, 3, 3), axes=[2, 3], zero=[0], one=[1])


def _is_tiled(compiled):
    return any(call.step.wholes for call in compiled.report.calls)


def test_early_layers_take_a_part_of_the_batch():
    assert _is_tiled(agrees(_layers(6)))


def test_a_symbolic_batch():
    model = _layers("n")
    compiled = tw.load_onnx(model).compile({"x": floats(5, 4, 64, 64)}, dynamic=True)
    assert _is_tiled(compiled)
    for batch in 2, 3:
        feeds = {"x": floats(batch, 4, 64, 64)}
        assert_same(tuple(compiled(feeds)), tuple(expected(model, feeds)))


@pytest.mark.parametrize("source", ["wide", "x"])
def test_items_that_read_another_item(source):
    middle = f"""item = Slice ({source}, zero, one, zero)
        plane = Slice (item, zero, one, one)
        deep = Sub (wide, plane)"""
    agrees(_layers(6, middle), {"x": floats(6, 4, 64, 64, dtype=np.float32)})
