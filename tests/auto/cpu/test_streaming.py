"""Products with large frozen weights, for one row, for many and for an open number of them."""

import numpy as np
import pytest

import tilewright as tw

from oracle import floats, integers


def dense(x, w, b):
    return np.maximum(x @ w + b, 0)


def linear(x, w, b):
    return x @ w.T + b


def heads(x, w, b):
    return np.einsum("hik,hkj->hij", x, w) + b


def small_integers(*shape):
    return integers(np.int32, *shape, low=-3, high=3).astype(np.float32)


@pytest.mark.parametrize(
    ("function", "batch", "depth", "width"), [(dense, (), 400, 200), (dense, (), 4099, 70), (heads, (3,), 200, 130)]
)
def test_one_kernel_serves_every_number_of_rows(function, batch, depth, width):
    w, b = small_integers(*batch, depth, width), small_integers(width)
    kernel = tw.jit(function, dynamic=True).freeze(w=w, b=b).compile(floats(*batch, 100, depth))
    assert "grain=" in str(kernel.program)
    assert "__builtin_prefetch" in kernel.source
    for rows in *range(2, 20), 129, 300:
        x = small_integers(*batch, rows, depth)
        assert np.array_equal(kernel(x), function(x, w, b))


@pytest.mark.parametrize("depth", [1024, 1023])
def test_bytes_for_every_number_of_rows(depth):
    def product(x, w):
        return x.astype(np.int32) @ w.astype(np.int32)

    w = integers(np.int8, depth, 300)
    kernel = tw.jit(product, dynamic=True).freeze(w=w).compile(integers(np.uint8, 100, depth))
    for rows in 2, 3, 7, 9, 140:
        x = integers(np.uint8, rows, depth)
        assert np.array_equal(kernel(x), product(x, w))


def test_weights_are_packed_once_and_alike_for_any_rows():
    w, b = floats(576, 600), floats(600)
    cases = (False, 1), (False, 61), (True, 128)
    layers = [(tw.jit(dense, dynamic=dynamic).freeze(w=w, b=b), rows) for dynamic, rows in cases]
    kernels = [layer.compile(floats(rows, 576)) for layer, rows in layers]
    assert len({kernel.program.buffers["w_packed"].shape for kernel in kernels}) == 1
    assert all("int tw_pack(" in kernel.source for kernel in kernels)


@pytest.mark.parametrize("shape", [(1000, 200), (40, 50)])
def test_transposed_weights_with_partial_panels_are_packed_once(shape):
    w, b = small_integers(*shape), small_integers(shape[0])
    kernel = tw.jit(linear, dynamic=True).freeze(w=w, b=b).compile(floats(2, shape[1]))
    assert "int tw_pack(" in kernel.source
    x = small_integers(21, shape[1])
    assert np.array_equal(kernel(x), linear(x, w, b))
