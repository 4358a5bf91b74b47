"""Layers that pass large values on run in strips of rows, and give what they do one by one."""

import pytest

from networks import agrees, model_of


def _in_strips(compiled):
    return ["Each strip of" in str(kernel.report) for kernel in compiled.kernels]


@pytest.mark.parametrize(("height", "width", "stride"), [(96, 96, 1), (101, 89, 2)])
def test_an_inverted_residual_block(height, width, stride):
    text = f"""g (float[1, {height}, {width}, 8] x) => (float[1, h, w, 16] y) {{
        image = Transpose <perm = [0, 3, 1, 2]> (x)
        a = Conv (image, expansion)
        wide = Relu (a)
        b = Conv <group = 256, pads = [1, 1, 1, 1], strides = [{stride}, {stride}]> (wide, depthwise)
        deep = Relu (b)
        c = Conv (deep, projection)
        y = Transpose <perm = [0, 2, 3, 1]> (c)
    }}"""
    weights = {"expansion": (256, 8, 1, 1), "depthwise": (256, 1, 3, 3), "projection": (16, 256, 1, 1)}
    assert any(_in_strips(agrees(model_of(text, **weights))))


@pytest.mark.parametrize(("height", "width"), [(92, 100), (91, 101)])
def test_the_transforms_and_the_products_of_winograd(height, width):
    text = f"""g (float[1, {height}, {width}, 64] x) => (float[1, {height}, {width}, 64] y) {{
        image = Transpose <perm = [0, 3, 1, 2]> (x)
        a = Conv <pads = [1, 1, 1, 1]> (image, w)
        b = Relu (a)
        y = Transpose <perm = [0, 2, 3, 1]> (b)
    }}"""
    assert any(_in_strips(agrees(model_of(text, w=(64, 64, 3, 3)))))
