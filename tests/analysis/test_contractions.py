"""The loops of a reduction get their roles from the operands that they index."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.analysis.contractions import Contraction, block_contraction
from tilewright.ir.sites import sites
from tilewright.ir.stmt import Block


def batched(A, B, C):
    for k, j, b, i in np.ndindex(4, 4, 4, 4):
        C[i, b, j] += A[b, i, k] * B[k, j, b]


def triangle(A, B, C):
    for i in range(4):
        for j in range(i + 1):
            total = 0.0
            for k in range(j):
                total += A[0, i, k] * A[0, j, k]
            C[0, i, j] = total


def min_plus(A, B, C):
    for i, j, k in np.ndindex(4, 4, 4):
        C[0, i, j] = min(C[0, i, j], A[0, i, k] + B[0, k, j])


def grouped(A, B, C):
    for i, j, k in np.ndindex(4, 4, 4):
        C[0, i, j] += A[i, j // 2, k] * B[0, k, j]


def window(A, B, C):
    for i, k in np.ndindex(2, 3):
        C[0, 0, i] += A[0, 0, i + k]


def row_products(A, B, C):
    for i, k in np.ndindex(4, 4):
        C[0, 0, i] += A[0, i, k] * B[0, i, k]


@pytest.mark.parametrize(
    "function, roles",
    [
        (batched, ("b", "i", "j", "k")),
        (triangle, ("", "i", "j", "k")),
        (min_plus, ("", "i", "j", "k")),
        (grouped, ("", "i", "j", "k")),
        (window, ("i", "", "", "k")),
        (row_products, None),
    ],
)
def test_roles(function, roles):
    program = tw.program(function, *(np.zeros((4, 4, 4)) for _ in range(3)))
    found = [contraction for site in sites(program, Block) if (contraction := block_contraction(site))]

    def names(contraction: Contraction):
        return tuple(map("".join, (contraction.batch, contraction.rows, contraction.columns, contraction.reducing)))

    assert list(map(names, found)) == ([roles] if roles else [])
