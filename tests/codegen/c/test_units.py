"""A kernel that is compiled as several translation units."""

import shutil

import pytest

import tilewright as tw
from tilewright.codegen.c import units
from tilewright.driver import backends
from tilewright.runtime.compiler import Compiler

from oracle import floats, integers, same


def passes(x, y, picks):
    y[1:] = x[:-1] * 2
    x[:-1] = y[1:] + y[:-1]
    y[:] = x[picks]


@pytest.fixture
def counts(monkeypatch):
    """The number of units in each library."""
    monkeypatch.setattr(units, "_MIN_CHARACTERS", 1)
    monkeypatch.setattr(backends, "usable_cores", lambda: 3)
    monkeypatch.setenv("TILEWRIGHT_THREADS", "2")
    found, build = [], Compiler.build
    monkeypatch.setattr(Compiler, "build", lambda *args: found.append(1 + len(args[4])) or build(*args))
    return found


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_results_and_failures_cross_units(compiler, counts, monkeypatch):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    monkeypatch.setenv("CC", compiler)
    x, y, picks = floats(200_000), floats(200_000), integers("int32", 200_000) % 1000
    kernel = same(passes, x, y, picks)
    assert counts == [3]
    picks[777] = 10**6
    with pytest.raises(IndexError):
        kernel(x, y, picks)


def test_definitions_with_state_stay_in_one_unit(counts):
    def double(X):
        for i in range(4):
            X[i] *= 2

    def twice(x, y):
        for i in range(len(x)):
            x[i] *= 2
        y[1:] = x[:-1]

    code = "for (int n = 0; n < 4; n++) $X[n] *= factor;"
    own = tw.intrinsic(double, tw.Tensor(4), c=code, definitions="float factor = 2;")
    assert same(twice, floats(200_000), floats(200_000), intrinsics=[own]).report.intrinsics == ("double",)
    assert counts == [1]
