"""New arrays lie in memory as NumPy's do, and `order` arguments mean what they mean there."""

import numpy as np
import pytest

import tilewright as tw

from oracle import assert_same, define, floats, reference

EXPRESSIONS = (
    "a * b + a, a + c, a * c[0], np.where(a > 0, b, 1), a.astype(np.int16), (c + 1).transpose(1, 2, 0)",
    "np.zeros_like(a), np.ones_like(a, order='C'), np.full_like(c, 2, order='F'), np.zeros((2, 3), order='F')",
    "a.copy(), a.copy('K'), np.copy(a), c.copy(order='F'), np.array(a), np.array(a, order='C'), a.copy('A')",
    "np.ascontiguousarray(a), np.ascontiguousarray(a + 1), np.asfortranarray(c), np.asfortranarray(c * 2)",
    "c.ravel('F'), a.ravel('K'), a.flatten('A'), c.reshape(6, -1, order='F') + 0, (a + 1).reshape(4, 6) + 0",
    "np.tile(a + 1, 2), (a + 1)[[0, 1]].copy(), a[::-1, ::2] * 2, -a[:, :1]",
)
ORDERS = (2, 1, 0), (0, 1, 2), (1, 2, 0)


def laid_out(order):
    return floats(2, 3, 4).transpose(order).copy().transpose(np.argsort(order))


def layout(array):
    return [stride for stride, extent in zip(array.strides, array.shape, strict=True) if extent > 1]


@pytest.mark.parametrize("text", EXPRESSIONS)
@pytest.mark.parametrize("order", ORDERS)
def test_results_have_numpys_strides(text, order):
    function = define(f"def arrays(a, b, c): return {text}")
    args = laid_out(order), laid_out(order), floats(2, 3, 4)
    got, expected = tw.jit(function, dynamic=order[0] == 1)(*args), reference(function, *args)[1]
    assert_same(got, expected, exact=True)
    assert list(map(layout, got)) == list(map(layout, expected))


def test_a_contiguous_array_is_not_copied():
    def change(a, b):
        np.asfortranarray(a)[0] = 1
        np.ascontiguousarray(b)[0] = 2

    a, b = np.zeros((2, 3), order="F"), np.zeros((2, 3), order="F")
    tw.jit(change)(a, b)
    assert (a.sum(), b.sum()) == (3, 0)


def test_an_exported_result_is_row_major(tmp_path):
    kernel = tw.jit(lambda x: x.T * 2).compile(floats(3, 5))
    header = next(path for path in kernel.export(tmp_path, name="doubled") if path.suffix == ".h")
    assert "result: float32[5, 3], written" in header.read_text()


def test_an_unknown_order_is_refused():
    with pytest.raises(tw.Error, match="the order must be one of 'C', 'F'"):
        tw.jit(lambda x: np.zeros(x.shape, order="K"))(floats(2, 2))
