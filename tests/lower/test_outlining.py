"""Programs whose loop nests become C functions of their own, against CPython."""

import pytest

from benchmarks import kernels
from tilewright.lower import outlining

from generators import has_sums, random_program
from oracle import define, floats, same


@pytest.fixture
def everything_is_large(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_HOME", str(tmp_path))
    monkeypatch.setattr(outlining, "_LARGE", 0)
    monkeypatch.setattr(outlining, "_SMALLEST_FUNCTION", 1)


@pytest.mark.usefixtures("everything_is_large")
@pytest.mark.parametrize("seed", range(300, 310))
def test_random_programs(seed):
    source, function, args = random_program(seed)
    same(function, *args, exact=not has_sums(source), dynamic=seed % 2 == 0)


@pytest.mark.usefixtures("everything_is_large")
def test_partial_tiles_and_their_packing():
    kernel = same(kernels.matmul, floats(70, 90), floats(90, 150), floats(70, 150), dynamic=True)
    assert "_partial[" in kernel.source
    assert "tw_matmul_part(" in kernel.source


@pytest.mark.usefixtures("everything_is_large")
def test_equal_nests_share_a_function_and_report_failures():
    steps = "    for i in range(1, len(X)):\n        X[i] = X[i - 1] * X[P[i]] / 2\n" * 6
    function = define(f"def f(X, P):\n{steps}")
    positions = (floats(30) > 0).astype(int)
    kernel = same(function, floats(30), positions)
    with pytest.raises(IndexError):
        kernel(floats(30), positions + 29)
    sweeps = "    for i in range(1, len(X)):\n        X[i] += X[i - 1]\n"
    sweeps += "    for i in range(len(X) - 1, 0, -1):\n        X[i - 1] -= X[i]\n"
    source = same(define(f"def f(X):\n{sweeps * 3}"), floats(30)).source
    assert source.count("int tw_f_part") < source.count("  tw_f_part")
