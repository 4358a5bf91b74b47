"""Partial register tiles run on smaller instructions, and give the same results."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.ir.node import find
from tilewright.lower.flatten import IntrinsicCall
from tilewright.lower.pipeline import lower
from tilewright.targets.host import host_target

from oracle import integers


def product(A, B, C):
    for i in range(A.shape[0]):
        for j in range(B.shape[1]):
            for k in range(B.shape[0]):
                C[i, j] += C.dtype.type(A[i, k]) * C.dtype.type(B[k, j])


@pytest.mark.parametrize(("narrow", "wide"), [(np.float32, np.float32), (np.int16, np.int32)])
def test_every_remainder_of_rows_and_columns(narrow, wide):
    def operands(rows, columns):
        factors = (integers(np.int16, *shape, low=-9, high=9).astype(narrow) for shape in [(rows, 32), (32, columns)])
        return *factors, np.ones((rows, columns), wide)

    kernel = tw.jit(product, dynamic=True).compile(*operands(96, 144))
    assert len({call.intrinsic for call in find(IntrinsicCall, lower(kernel.program, host_target()))}) > 1
    for rows in range(2, 18):
        for columns in range(rows, 100, 7):
            A, B, C = operands(rows, columns)
            kernel(A, B, C)
            assert np.array_equal(C, A.astype(wide) @ B + 1)
