"""Exported C is compiled and run as a user would."""

import ctypes
import subprocess

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import tilewright as tw
from benchmarks import kernels
from tilewright.cli.main import app

from emulation import require
from networks import branch_feeds, expected, feeds_for, model_of, nested_branches
from oracle import assert_same, define, floats, integers


def loaded(files, compiler="cc"):
    """It is built from another folder."""
    require(compiler)
    library, sources = files[0].parent / f"{compiler}.so", [path for path in files if path.suffix == ".c"]
    command = [compiler, "-O2", "-march=native", "-shared", "-fPIC", "-o", library, *sources, "-lm", "-pthread"]
    subprocess.run(command, check=True, cwd="/")
    return ctypes.CDLL(library)


def at(array):
    return ctypes.c_void_p(array.ctypes.data)


def run_program(folder, name, inputs, output, compiler=("cc", "-march=native"), emulator=()):
    """A C program reads the inputs from a pipe, and writes the output."""
    arrays = [*inputs, output]
    lines = [f'#include "{name}.h"', "#include <stdio.h>"]
    lines += [f"static _Alignas(8) char a{n}[{array.nbytes}];" for n, array in enumerate(arrays)]
    lines += ["int main(void) {", *(f"if (!fread(a{n}, sizeof a{n}, 1, stdin)) return 9;" for n in range(len(inputs)))]
    lines += [f"int status = {name}({', '.join(f'(void *)a{n}' for n in range(len(arrays)))});"]
    lines += [f"fwrite(a{len(inputs)}, {output.nbytes}, 1, stdout);", "return status; }"]
    (folder / "main.c").write_text("\n".join(lines))
    subprocess.run([*compiler, "-O2", *folder.glob("*.c"), "-o", folder / "main", "-lm", "-pthread"], check=True)
    given = b"".join(array.tobytes() for array in inputs)
    result = subprocess.run([*emulator, folder / "main"], input=given, capture_output=True, check=True).stdout
    return np.frombuffer(result, output.dtype).reshape(output.shape)


@pytest.mark.parametrize("compiler", ["cc", "clang"])
def test_frozen_weights_are_built_in(tmp_path, compiler):
    a, b, c = floats(70, 90), floats(90, 80), floats(70, 80)
    files = tw.jit(kernels.matmul).freeze(B=b).compile(a, c).export(tmp_path / "a folder")
    assert loaded(files, compiler).matmul(at(a), at(c)) == 0
    assert_same(c, a @ b)


@pytest.mark.parametrize("compiler", ["cc", "clang"])
def test_numbers_sizes_results_wrapping_and_failures(tmp_path, compiler):
    function = define(
        """
        def pick(keys, scale):
            return table[keys] * scale, keys.max() + np.int32(2**31 - 1) < 0  # "*/ ??/
        """,
        table=(table := floats(20)[::-2]),
    )
    library = loaded(tw.jit(function, dynamic=True).compile(tw.Tensor(5, np.int32), 1.0).export(tmp_path), compiler)
    keys, picked, wraps = np.int32([3, 9, 0]), floats(3), np.zeros((), bool)
    arguments = at(keys), ctypes.c_double(2), at(picked), at(wraps), ctypes.c_int64(3)
    assert library.pick(*arguments) == 0 and wraps
    assert_same(picked, table[keys] * 2)
    keys[1], library.pick_error.restype = 10, ctypes.c_char_p
    assert b'"*/ ??/' in library.pick_error(library.pick(*arguments))


def test_an_integer_that_is_compiled_in_is_checked(tmp_path):
    grids = np.ones((2, 9, 9))
    library = loaded(tw.jit(kernels.jacobi).compile(3, *grids).export(tmp_path))
    assert [library.jacobi(ctypes.c_int64(steps), *map(at, grids)) for steps in (3, 4)] == [0, -2]


def test_for_an_arm_processor(tmp_path):
    require("aarch64-linux-gnu-gcc", "qemu-aarch64")
    a, b, c = integers(np.int8, 20, 64), integers(np.int8, 64, 24), np.zeros((20, 24), np.int32)
    files = tw.jit(kernels.widening_matmul).freeze(B=b).compile(a, c).export(tmp_path, cpu="cortex-a76", name="product")
    assert "sdot" in files[2].read_text() and "+dotprod" in files[0].read_text()
    compiler = "aarch64-linux-gnu-gcc", "-static", "-march=armv8.2-a+dotprod"
    assert_same(run_program(tmp_path, "product", [a], c, compiler, ["qemu-aarch64", "-cpu", "max"]), a.astype("i") @ b)


def test_a_model_from_the_command_line(tmp_path):
    text = """g (float[1, 8, 10, 10] x) => (float[1, 16] y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, first)
        b = Relu (a)
        c = Conv <pads = [1, 1, 1, 1]> (b, second)
        d = Add (c, b)
        e = GlobalAveragePool (d)
        y = Flatten (e)
    }"""
    onnx.save(model := model_of(text, first=(16, 8, 3, 3), second=(16, 16, 3, 3)), tmp_path / "tiny-net.onnx")
    assert CliRunner().invoke(app, ["export", str(tmp_path / "tiny-net.onnx"), "-o", str(tmp_path)]).exit_code == 0
    (wanted,) = expected(model, feeds := feeds_for(model))
    assert_same(run_program(tmp_path, "tiny_net", [feeds["x"]], wanted), wanted)


def test_refusals(tmp_path):
    kernel = tw.jit(lambda x: x + 1).compile(floats(3))
    for options, problem in ({}, "cannot be called"), ({"name": "exp"}, "taken"), ({"name": "f", "cpu": "z80"}, "z80"):
        with pytest.raises(tw.Error, match=problem):
            kernel.export(tmp_path, **options)
    (tmp_path / "mine.c").write_text("int mine;")
    with pytest.raises(tw.Error, match="not from an earlier export"):
        kernel.export(tmp_path, name="mine")
    assert [path.name for path in tmp_path.glob("*.*")] == ["mine.c"]
    x, y = floats(3), floats(3)
    assert loaded(kernel.export(tmp_path, name="work")).work(at(x), at(y)) == 0
    assert_same(y, x + 1)


def test_exported_branches(tmp_path):
    files = tw.load_onnx(model := nested_branches()).compile(branch_feeds(0, 0)).export(tmp_path, name="choose")
    library, y = loaded(files), np.empty((12, 64), np.float32)
    for feeds in branch_feeds(1, 1, 3), branch_feeds(-1, 1), branch_feeds(1, -1):
        assert library.choose(*map(at, feeds.values()), at(y)) == 0
        assert_same(y, expected(model, feeds)[0])
    feeds = branch_feeds(1, 1)
    assert library.choose(*map(at, feeds.values()), at(y)) > 0


def test_an_exported_constant_stays_unrounded(tmp_path):
    text = "g (float16[2] x) => (float16[2] y) { square = Mul (k, k)  y = Div (x, square) }"
    x, y = np.float16([45000, 40000]), np.empty(2, np.float16)
    files = tw.load_onnx(model_of(text, k=np.float16([300, 400]))).compile({"x": x}).export(tmp_path, name="divide")
    assert loaded(files).divide(at(x), at(y)) == 0
    assert_same(y, np.float16([0.5, 0.25]))


def test_an_exported_model_takes_the_key_of_its_random_numbers(tmp_path):
    text = "g (float[8] x) => (float[8] y) { noise = RandomNormalLike <seed = 1.0> (x)  y = Add (x, noise) }"
    model, x, y = tw.load_onnx(model_of(text)), floats(8), np.empty(8, np.float32)
    library = loaded(model.compile({"x": x}).export(tmp_path, name="noisy"))
    for key in np.uint64([[7, 0], [8, 1]]):
        assert library.noisy(at(x), at(key), at(y)) == 0
        assert_same(y, model.run(None, {"x": x})[0])


def test_open_sizes_and_an_output_whose_shape_depends_on_data(tmp_path):
    text = """g (float[n, 4] x) => (float[n, 4] y, int64[2, ?] places, int64[2, ?] again) {
        count = Shape <end = 1> (x)
        rows = Slice (table, zero, count)
        y = Add (x, rows)
        positive = Relu (y)
        places = NonZero (positive)
        again = Identity (places)
    }"""
    model = model_of(text, table=(20, 4), zero=[0])
    files = tw.load_onnx(model).compile({"x": floats(5, 4)}, dynamic=True).export(tmp_path, name="find")
    assert all(words in files[0].read_text() for words in ("x: float32[n0, 4]", "n0 < 21", "int64[2, any]"))
    function = loaded(files).find
    for n, status in (3, 0), (20, 0), (1, 0), (21, -2):
        x, y, pointers, shapes = floats(n, 4), floats(n, 4), np.ones(2, np.intp), np.zeros((2, 2), np.int64)
        arguments = x, y, pointers, shapes, pointers[1:], shapes[1]
        assert function(*map(at, arguments), ctypes.c_int64(n)) == status
        if status:
            assert not pointers.any()
            continue
        arrays = (ctypes.cast(int(pointer), ctypes.POINTER(ctypes.c_int64)) for pointer in pointers)
        assert_same((y, *map(np.ctypeslib.as_array, arrays, shapes)), tuple(expected(model, {"x": x})))


def test_an_exported_loop(tmp_path):
    text = """g (float x) => (float[?] rows) {
        last, rows = Loop ("", yes, x) <body = step (int64 i, bool goes, float left) => (again, next, row) {
            next = Sub (left, one)  again = Greater (next, one)  row = Identity (left)
        }>
    }"""
    compiled = tw.load_onnx(model_of(text, one=np.float32(1), yes=True)).compile({"x": np.array(3, "f")})
    function = loaded(compiled.export(tmp_path, name="countdown")).countdown
    for n in 2, 1000:
        x, rows, shape = np.array(n, "f"), ctypes.POINTER(ctypes.c_float)(), np.zeros(1, np.int64)
        assert function(at(x), ctypes.byref(rows), at(shape)) == 0
        assert_same(np.ctypeslib.as_array(rows, shape), np.arange(n, 1, -1, dtype="f"))
