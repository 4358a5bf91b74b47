"""`tw.einsum`, notebooks, and other processes."""

import multiprocessing
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import tilewright as tw
from benchmarks import arrays, kernels

from oracle import assert_same, floats, integers


@pytest.mark.parametrize(
    "arguments",
    [
        ("bhqd,bhkd->bhqk", floats(2, 3, 5, 7), floats(2, 3, 9, 7)),
        ("...ii", floats(3, 5, 5)),
        ("i...j, ...j -> ...i", floats(4, 1, 6), floats(3, 6, dtype=np.float64)),
        ("ba", floats(3, 4).T),
        ("ij,j,", integers(np.int8, 3, 4), integers(np.int8, 4), np.int8(3)),
        ("ij,jk", floats(3, 4) > 0, floats(4, 2) > 0),
        ("ij,jk", floats(3, 0), floats(0, 2)),
        (floats(3, 4), [0, 1], floats(4, 2), [1, ...], [..., 0]),
    ],
)
def test_einsum(arguments):
    assert_same(tw.einsum(*arguments), np.einsum(*arguments))


def test_einsum_contracts_in_the_cheapest_order():
    def chain(a, b, c):
        return np.einsum("ij,jk,k", a, b, c)

    assert (
        tw.jit(chain).compile(tw.Tensor((900, 900)), tw.Tensor((900, 900)), tw.Tensor(900)).report.workspace_bytes
        < 10**5
    )


@pytest.mark.parametrize(
    "arguments", [("ij,jk", floats(2, 3), floats(4, 2)), ("ij->k", floats(2, 2)), ("i",), ("i", [1j])]
)
def test_a_bad_einsum(arguments):
    with pytest.raises(tw.Error):
        tw.einsum(*arguments)


def test_functions_and_kernels_travel_to_other_processes():
    a, b, c = floats(5, 6), floats(7, 6).T, floats(5, 7)
    function = tw.jit(kernels.matmul)
    program = tw.program(kernels.matmul, a, b, c)
    for each in function.compile(a, b, c), tw.build(program):
        pickle.loads(pickle.dumps(each))(a, b, result := np.zeros_like(c))
        assert_same(result, a @ b)
    soft = tw.jit(arrays.softmax)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        for each in soft, soft.compile(a):
            assert_same(pool.apply(each, [a]), arrays.softmax(a))


def test_cells_of_ipython(tmp_path):
    pytest.importorskip("IPython")
    cells = [
        "import numpy as np, tilewright as tw",
        "%time x = 1\ndef helper(x):\n    return x + 1\n\n@tw.jit\ndef f(x):\n    return helper(x).sum()",
        "assert f(np.ones(3)) == 6 and 'table' in f.compile(np.ones(3)).report._repr_html_()",
        "def helper(x):\n    return x + 2",
        "assert f(np.ones(3)) == 9",
    ]
    script = (
        f"from IPython import InteractiveShell as S\nfor cell in {cells!r}: S.instance().run_cell(cell).raise_error()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"IPYTHONDIR": str(tmp_path)})
