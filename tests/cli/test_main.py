import inspect
import sys

import numpy as np
from typer.testing import CliRunner

import tilewright as tw
from benchmarks import kernels
from tilewright.cli.main import app


def run(*args):
    return CliRunner().invoke(app, args)


def test_the_demo_checks_and_times_its_kernels_and_fills_the_cache():
    result = run("demo")
    assert result.exit_code == 0, result.output
    assert "Each result matches" in result.output
    assert "3 kernels" in run("cache").output
    assert "0 kernels" in run("cache", "--clear").output


def test_a_refusal_is_a_message(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    result = run("demo")
    assert result.exit_code == 1
    assert "cannot find the C compiler no-such-compiler" in result.output


def test_a_file_that_is_not_python_is_named(tmp_path):
    (file := tmp_path / "broken.py").write_text("x = 1\ndef f(:")
    assert f"cannot read {file}:2 as Python" in run("explain", str(file), "f()").output


def test_the_version():
    assert run("--version").output.startswith("tilewright 0.")


def test_tune_and_records(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (file := tmp_path / "my kernels.py").write_text(inspect.getsource(kernels.matmul))
    np.save(tmp_path / "b.npy", np.ones((8, 20), np.float32))
    call = f"3 * matmul(float32[9, 8], {str(tmp_path / 'b.npy')!r}, float32[9, 20])"

    def output(*words, status=0):
        result = run(*map(str, words))
        assert result.exit_code == status, result.output
        return result.output

    assert "C.tile: outer_add_float32" in output("tune", file, call, "--sketches")
    assert "matmul: 3 trials" in output("tune", file, call, "--trials", 3, "--freeze", "B")
    output("cache", "--clear")
    assert "exported 3 records" in output("records", "--export", tmp_path / "out.jsonl")
    assert "3 trials" in output("records", "--import", tmp_path / "out.jsonl")
    frozen = tw.jit(kernels.matmul).freeze(B=np.zeros((8, 20), np.float32))
    assert frozen.compile(tw.Tensor((9, 8)), tw.Tensor((9, 20))).report.trials == 3
    assert "no function gemm" in output("tune", file, "gemm()", status=1)
    assert "cannot read the argument print(1)" in output("tune", file, "matmul(print(1), 2, 3)", status=1)
    assert "no parameter" in output("tune", file, call, "--freeze", "Z", status=1)
