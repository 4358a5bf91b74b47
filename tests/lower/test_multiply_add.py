"""A product is rounded before it is added, unless it is a term of a sum over a loop."""

import numpy as np
import pytest

import tilewright as tw

from oracle import floats, same


def elementwise(a, b, c):
    z = a * 3.3e10
    y = c.copy()
    y += a * b
    for i, j in np.ndindex(c.shape):
        c[i, j] -= a[i, 0] * b[0, j]
    return np.sqrt(z - z.min()), np.sqrt(a * a - a * a), a * b + a * a - b / 2, y


def integrate(x, v):
    for _ in range(9):
        for i in range(len(x)):
            x[i] += 0.3 * v[i]
            v[i] -= 0.7 * x[i]


@pytest.mark.parametrize("options", [{}, {"target": "cuda", "simulate": True}], ids=["cpu", "cuda"])
def test_elementwise_arithmetic_has_the_bits_of_numpy(options):
    same(elementwise, *floats(3, 37, 41), exact=True, **options)
    same(integrate, *floats(2, 37), exact=True, **options)


def test_a_simulated_tpu_rounds_each_product():
    pytest.importorskip("jax")
    same(lambda a, b: a * a - b * b + a / 3, *floats(2, 8, 128), exact=True, target="tpu", simulate=True)


def test_terms_of_sums_fuse():
    if not tw.host_target().has_fma:
        pytest.skip("this processor has no fused multiply-add")
    function, arrays = lambda a, v: (a @ a, a @ v), (floats(64, 64), floats(64))
    assert "tw_fused_add" in same(function, *arrays).source
    assert "fused" not in same(function, *arrays, strict=True).source


def test_fastmath_fuses_anywhere():
    if not tw.host_target().has_fma:
        pytest.skip("this processor has no fused multiply-add")
    a = floats(64)
    errors = tw.jit(lambda a, square: a * a - square, fastmath=True)(a, a * a)
    np.testing.assert_array_equal(errors, a.astype(np.float64) ** 2 - a * a)


def test_a_function_has_the_same_bits_in_vectors_and_alone():
    def gaps(x, y):
        y[:] = np.tanh(x) + np.exp(x)
        k = 0
        while k < len(x):
            y[k] -= np.tanh(x[k]) + np.exp(x[k])
            k += 1

    y = floats(500)
    tw.jit(gaps)(floats(500), y)
    assert not y.any()
