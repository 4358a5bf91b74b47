"""Sorting, medians and quantiles in kernels, against NumPy."""

from functools import partial

import numpy as np
import pytest

import tilewright as tw
from tilewright.driver.generated_calls import without_calls
from tilewright.frontend.numpy.ordering import _comparators
from tilewright.ir.interpreter import interpret

from oracle import check, floats, integers, interpreted, same


def with_gaps(*shape, dtype=np.float32):
    x = floats(*shape, dtype=dtype).round(1)
    x.flat[::7] = np.nan
    x.flat[3::11] = np.inf
    return x


def test_networks_sort_all_rows_of_zeros_and_ones():
    for count in range(1, 18):
        rows = list(np.arange(1 << count) >> np.arange(count)[:, None] & 1)
        for low, high in _comparators(count):
            rows[low], rows[high] = rows[low] & rows[high], rows[low] | rows[high]
        assert (np.diff(rows, axis=0) >= 0).all()


def test_ties_come_in_the_order_of_numpy():
    def orders(x):
        x[1].sort()
        return np.argsort(x), np.argsort(x, 0, "stable"), np.sort(x, 0), np.argpartition(x, 9), np.partition(x, [2, -3])

    same(orders, with_gaps(20, 300), exact=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (np.sort(x), np.sort(x, None, stable=True), x.argsort(None, "heapsort"), np.lexsort((x[0], x[1]))),
        lambda x: (np.median(x), np.median(x, 0), np.median(x, (0, 1), keepdims=True), np.nanmedian(x, 1)),
        lambda x: (
            np.percentile(x, 30),
            np.quantile(x, [0.1, 1.0], 1),
            np.nanpercentile(x, 75.0, 0),
            np.quantile(x, 1),
        ),
        lambda x: (*[np.quantile(x, 0.4, 1, method=m) for m in ("lower", "higher", "nearest", "midpoint")],),
    ],
)
@pytest.mark.parametrize("x", [with_gaps(3, 4), integers(np.int16, 2, 5, low=-99, high=99)], ids=["float", "int"])
def test_meaning(function, x):
    interpreted(function, x, exact=True)


def test_sorted():
    def ordered(x):
        return np.array(sorted(x)), np.array(sorted(x, key=lambda v: v % 3, reverse=True))

    interpreted(ordered, integers(np.int32, 6))


def test_long_rows_are_only_partitioned():
    def middles(x, y):
        return np.median(x), np.median(x[1:]), np.percentile(x, 12.5), np.median(y), np.nanmedian(y)

    kernel = same(middles, floats(5000), with_gaps(5001), exact=True)
    assert '"sort"' not in str(kernel.program)


def test_threads_share_a_long_sort():
    same(lambda x: np.sort(x), with_gaps(40_001), exact=True)


def test_a_median_filter_runs_in_vectors():
    def filtered(image, out):
        for i in range(out.shape[0]):
            for j in range(out.shape[1]):
                out[i, j] = np.median(image[i : i + 3, j : j + 3])

    image = floats(9, 42)
    image[4, 7] = np.nan
    program = str(same(filtered, image, np.zeros((7, 40), np.float32), exact=True).program)
    assert "tw.vectorized" in program
    assert "tw.call" not in program


def test_rows_whose_length_is_data():
    def middles(x, counts, out):
        for i in range(len(x)):
            out[i] = np.median(x[i, : counts[i]])

    same(middles, floats(6, 5), np.arange(6), np.zeros(6), exact=True)


def test_generated_code_stands_in_for_calls():
    def ordered(x, k):
        rows = np.sort(x[:, 1:]), np.sort(x[1, :k], stable=True)[3], np.argsort(x, 1, "stable")
        return *rows, np.partition(x, 20)[:, 20], x[0][np.argpartition(x[0], -4)[-4]]

    args = with_gaps(2, 60).round(), np.int16(50)
    program = without_calls(tw.program(ordered, *args), "a test")
    assert "tw.call" not in str(program)
    check(partial(interpret, program), ordered, *args, exact=True)
