"""Inputs that are very large, or saved in an unusual way."""

import cProfile
import json
import pstats
import subprocess

import numpy as np
import pytest
from typer.testing import CliRunner

import tilewright as tw
from tilewright.cli.main import app
from tilewright.limits import MAX_FILE_BYTES, MAX_NESTING, MAX_STATEMENTS

from oracle import define, floats, same


def run(*args):
    return CliRunner().invoke(app, list(map(str, args)))


def c_file(region):
    return f"void f(int n, float x[n], float y[n]) {{\n#pragma scop\n{region}\n#pragma endscop\n}}\n"


def test_what_lies_just_inside_the_limits_works():
    total = " + ".join(f"X[i + {n}] * {n}" for n in range(MAX_NESTING - 10))
    kernel = same(define(f"def f(X, Y):\n    for i in range(40):\n        Y[i] = {total}"), floats(300), floats(40))
    assert kernel.report.to_dict()["dependences"]
    chain = "        t = t * X[i] + 1\n" * 600
    same(define(f"def f(X):\n    for i in range(40):\n        t = X[i]\n{chain}        X[i] = t"), floats(40) / 9)


@pytest.mark.parametrize(
    "source, problem",
    [
        ("def f(X):\n    X[0] = " + "X[1] + " * 900 + "1", "levels deep"),
        ("def f(X):\n" + "    X[0] += 1\n" * (MAX_STATEMENTS + 1), "statements"),
        ("def g(n):\n    return 1 if n < 2 else g(n - 1) + g(n - 2)\ndef f(X):\n    X[0] = g(22)", "statements"),
        ("def f(X):\n    for at in np.ndindex((2,) * 50):\n        X[0] += 1", "inside more than 40 loops"),
    ],
    ids=["nesting", "length", "inlining", "loops"],
)
@pytest.mark.long
def test_a_function_past_a_limit_is_refused(source, problem):
    with pytest.raises(tw.Error, match=problem):
        tw.jit(define(source))(floats(4))


def test_a_text_past_a_limit_is_refused():
    head = 'def f(X: tw.Buffer((4,), "float32")):\n'
    texts = {
        head + "    X[0] = " + "X[1] + " * 900 + "1": "levels deep",
        head + "    X[0] = " + "-" * 100_000 + "X[1]": "levels deep",
        head + "    X[0] = X[1]\n" * (MAX_STATEMENTS + 1): "statements",
        " " * (MAX_FILE_BYTES + 1): "limit of 16 MiB",
    }
    for text, problem in texts.items():
        with pytest.raises(tw.Error, match=problem):
            tw.parse(text)
    deep = {"format": "tilewright-trace", "version": 1, "steps": [{"step": "split", "args": "@", "kwargs": {}}]}
    for text in "[" * 100_000, " " * (MAX_FILE_BYTES + 1), json.dumps(deep).replace('"@"', "[" * 700 + "]" * 700):
        with pytest.raises(tw.Error):
            tw.Trace.from_json(text)


@pytest.mark.parametrize(
    "region, problem",
    [
        ("x[0] = " + "(" * 5000 + "1" + ")" * 5000 + ";", "levels deep"),
        ("x[0] = " + "y[0] + " * 5000 + "1;", "levels deep"),
        ("x[0] += 1;\n" * (MAX_STATEMENTS + 1), "statements"),
        (" " * MAX_FILE_BYTES, "limit of 16 MiB"),
    ],
    ids=["parentheses", "terms", "length", "bytes"],
)
def test_c_past_a_limit_is_refused(region, problem, tmp_path):
    (tmp_path / "in.c").write_text(c_file(region))
    assert problem in run("opt", tmp_path / "in.c", "-o", tmp_path / "out.c").output


@pytest.mark.parametrize(
    "line", ["x = np.maximum(x @ W, 0)", "x = np.tanh(x - x.mean(1, keepdims=True))", "x[1:] += x[:-1] * W[1:]"]
)
@pytest.mark.long
def test_ten_times_the_program_takes_about_ten_times_the_work(line):
    def calls(count):
        function = define("def f(x, W):\n" + f"    {line}\n" * count + "    return x")
        with cProfile.Profile() as profile:
            tw.jit(function).compile(tw.Tensor((128, 128)), tw.Tensor((128, 128)))
        return pstats.Stats(profile).total_calls

    assert calls(20) < 20 * calls(2)


SAVED = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "tabs": lambda text: text.replace("    ", "\t").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_python_file_works_however_it_is_saved(way, tmp_path):
    text = "def glätten(größe, 和):\n    for ï in range(len(和)):\n        和[ï] += größe[ï]  # ü\n"
    (folder := tmp_path / "meine Größen").mkdir()
    (file := folder / "kern ü.py").write_bytes(SAVED[way](text))
    result = run("explain", file, "glätten(float32[40], float32[40])")
    assert "和[ï] += größe[ï]  # ü\n" in result.output
    assert "out of range" in run("explain", file, "glätten(float32[30], float32[40])").output
    assert run("export", file, "glätten(float32[40], float32[40])", "-o", folder, "--name", "smooth").exit_code == 0


@pytest.mark.parametrize("way", SAVED)
def test_a_block_program_works_however_it_is_saved(way):
    text = str(tw.program(define("def f(größe):\n    größe += 1"), floats(4)))
    tw.build(tw.parse(SAVED[way](text).decode()))(x := np.zeros(4, np.float32))
    assert (x == 1).all()


@pytest.mark.parametrize("way", SAVED)
def test_a_c_file_works_however_it_is_saved(way, tmp_path):
    text = c_file("    for (int i = 0; i < n; i++)\n    x[i] += y[i]; /* ü */").replace("y[", "größe[")
    text += "int main(void) { float a[3] = {1, 2, 3}, b[3] = {4, 5, 6}; f(3, a, b); return a[2]; }\n"
    (folder := tmp_path / "meine Größen").mkdir()
    (folder / "ein ü.c").write_bytes(SAVED[way](text))
    result = run("opt", folder / "ein ü.c", "-o", folder / "aus ü.c")
    assert result.exit_code == 0, result.output
    subprocess.run(["cc", "-O1", "aus ü.c", "-o", "program", "-lm", "-pthread"], cwd=folder, check=True)
    assert subprocess.run(folder / "program").returncode == 9
