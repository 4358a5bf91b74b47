"""Firmware is exported, built and run as a hardware team would."""

import ctypes
import random
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from examples.heron.description import heron, multiply_16x16
from examples.small_accelerator import convolve, pebble

from firmware import Style, built, with_templates
from networks import expected, feeds_for, model_of
from oracle import assert_same, check, floats, integers, reference

HERON = Path(__file__).parents[3] / "examples" / "heron"
ON_HERON = "-I", HERON, HERON / "heron_model.c", "-Wall", "-Werror", "-O2"


def product(A, B, C):
    for i, j in np.ndindex(C.shape):
        C[i, j] = sum(np.int32(A[i, k]) * np.int32(B[k, j]) for k in range(len(B)))


def bytes_for(m, k, n):
    return integers(np.int8, m, k), integers(np.int8, k, n), np.zeros((m, n), np.int32)


def compiled(function, chip, *args):
    return tw.jit(function, target=chip, simulate=True).compile(*args)


def small_davinci(seed):
    return with_templates(replace(tw.chip("davinci"), cores=3), random.Random(seed))


def test_the_example_agrees_with_onnx_runtime():
    output = subprocess.run([sys.executable, HERON / "run_network.py"], capture_output=True, text=True, check=True)
    assert "0 calls, for which 0 bytes cross" in output.stdout


def test_weights_are_stored_in_the_tiles_of_the_scratchpad(tmp_path):
    a, b, c = bytes_for(37, 64, 48)
    kernel = tw.jit(product, target=heron, simulate=True).freeze(B=b).compile(a, c)
    assert built(kernel, heron, tmp_path, *ON_HERON)(a, c) == 0
    assert_same(c, a.astype(np.int32) @ b)
    tiles = np.fromfile(tmp_path / "exported.c.weights", np.int8).reshape(-1, 16, 16)
    assert any(np.array_equal(tile, b[16:32, 32:]) for tile in tiles)
    source = "".join(path.read_text() for path in tmp_path.glob("*.c"))
    assert not re.search("pthread|alloc|memalign", source)


def test_the_model_of_the_chip_notices_missing_flags(tmp_path):
    chip = replace(
        heron, firmware=replace(heron.firmware, set_flag="// $source $target $id", wait_flag="// $source $target $id")
    )
    a, b, c = bytes_for(64, 64, 64)
    built(compiled(product, chip, a, b, c), chip, tmp_path, *ON_HERON)(a, b, c)
    assert not np.array_equal(c, a.astype(np.int32) @ b)


@pytest.mark.parametrize("seed", range(2))
def test_a_padded_convolution_on_two_cores(seed, tmp_path):
    chip = with_templates(pebble, random.Random(seed))
    args = integers(np.int8, 5, 11, 12), integers(np.int8, 3, 3, 12, 10), np.zeros((5, 11, 10), np.int8)
    wanted, _ = reference(convolve, *args)
    assert built(compiled(convolve, chip, *args), chip, tmp_path)(*args) == 0
    assert_same(args, wanted)


def test_a_network_with_patches_and_a_part_on_the_control_core(tmp_path):
    text = """g (int8[1, 5, 9, 7] x, int64[3] keys) => (int32[1, 3, 5, 4] y) {
        sums = ConvInteger <pads = [1, 1, 1, 1], strides = [2, 2]> (x, w)
        y = Gather <axis = 1> (sums, keys) }"""
    model, davinci = model_of(text, w=integers(np.int8, 20, 5, 3, 3)), tw.chip("davinci")
    chip = with_templates(replace(davinci, cores=2, units=davinci.units[:2]), random.Random(0))
    feeds = feeds_for(model) | {"keys": np.array([19, 0, -2])}
    network, y = tw.load_onnx(model, target=chip, simulate=True).compile(feeds), np.zeros((1, 3, 5, 4), np.int32)
    assert len(network.report.host_parts) == 1 and "load_img2col" in network.kernels[0].source
    function = built(network, chip, tmp_path)
    assert function(*feeds.values(), y) == 0
    assert_same(y, expected(model, feeds)[0])
    assert function(feeds["x"], np.array([0, 20, 0]), y) > 0


def row_statistics(x, y, totals):
    shifted = x - x.max(axis=1)[:, None]
    y[:] = shifted * (shifted * shifted).sum(axis=1)[:, None]
    for i, j in np.ndindex(x.shape):
        totals[j] -= x[i, j] * x[i, 0]


def test_a_unit_without_steps_or_reductions_doubles_and_halves_rows(tmp_path):
    chip, plain = small_davinci(0), Style(random.Random(0))
    plain.levels, plain.has_steps = 1, False
    templates = {
        "fill": plain.call("$value"),
        "copy": plain.call("@a"),
        "add sub mul maximum": plain.call("OP_$op(@a, @b)"),
    }
    counted = {key: f"calls++; {text}" for key, text in templates.items()}
    chip = replace(chip, units=[replace(own, c=counted) if own is chip.vector else own for own in chip.units])
    args = floats(5, 333), floats(5, 333), floats(333)
    kernel, (wanted, _) = compiled(row_statistics, chip, *args), reference(row_statistics, *args)
    check(kernel, row_statistics, *map(np.copy, args))
    assert built(kernel, chip, tmp_path)(*args) == 0
    assert_same(args, wanted)
    bound = int(re.search(r"at most (\d+) instructions", (tmp_path / "exported.h").read_text())[1])
    assert 0 < ctypes.c_int.in_dll(ctypes.CDLL(tmp_path / "firmware.so"), "calls").value < bound < 2000


def test_a_failed_check_leaves_no_flag_set(tmp_path):
    def pick(table, keys, scale, out):
        for i in range(len(keys)):
            out[i] = table[keys[i]]
        out[:] = out * scale + np.float32(1)

    chip, table, keys, out = small_davinci(1), floats(9), np.int32([3, 9, 0]), floats(3)
    function = built(compiled(pick, chip, table, keys, np.float32(2), out), chip, tmp_path)
    assert function(table, keys, np.float32(2), out) > 0
    keys[1] = -1
    assert function(table, keys, np.float32(3), out) == 0
    assert_same(out, table[keys] * 3 + 1)


def test_extents_that_calls_give_and_a_setup(tmp_path):
    code = """EACH(8, ${m}, ${k}) *(int32_t *)IN_Sums($C, 4 * (R * ${C.stride[0]} + P), 4) +=
        *(int8_t *)IN_Inputs($A, R * pitch + N, 1) * *(int8_t *)IN_Weights($B, N * ${B.stride[0]} + P, 1);"""

    def multiply(A, B, C):
        for i, j, k in np.ndindex(8, 8, 8):
            C[i, j] += np.int32(A[i, k]) * np.int32(B[k, j])

    operands = {name: tw.Operand(memory=own) for name, own in zip("ABC", ("Inputs", "Weights", "Sums"), strict=True)}
    options = {
        "extents": {"m": ("A", 0), "k": ("A", 1)},
        "setup": "pitch = ${A.stride[0]};",
        "definitions": "static int pitch;",
    }
    array = tw.intrinsic(multiply, *bytes_for(8, 8, 8), operands=operands, c=code, **options)
    chip = with_templates(
        replace(pebble, units=[replace(pebble.units[0], intrinsics=[array]), pebble.units[1]]), random.Random(0)
    )
    a, b, c = bytes_for(21, 19, 13)
    assert built(compiled(product, chip, a, b, c), chip, tmp_path)(a, b, c) == 0
    assert_same(c, a.astype(np.int32) @ b)


def test_each_missing_template_is_named_and_nothing_is_written(tmp_path):
    args = integers(np.int8, 5, 11, 12), integers(np.int8, 3, 3, 12, 10), np.zeros((5, 11, 10), np.int8)
    with pytest.raises(tw.Error, match="lacks these C templates") as error:
        compiled(convolve, pebble, *args).export(tmp_path)
    words = (
        "barrier",
        "launch",
        "set_flag",
        "clear",
        "fill, for Copy('fetch') on the link DRAM->Inputs",
        "multiply_8x8",
        "rshift",
    )
    assert all(word in str(error.value) for word in words) and not list(tmp_path.glob("*.c"))


def test_code_that_expects_other_strides_is_refused(tmp_path):
    memories = [replace(own, rows=1) for own in heron.memories]
    with pytest.raises(tw.Error, match=rf"(?s){multiply_16x16.__name__} cannot take .* use \$\{{\w+.stride\[0\]\}}"):
        compiled(product, replace(heron, memories=memories), *bytes_for(32, 32, 32)).export(tmp_path)


@pytest.mark.parametrize(
    "describe, problem",
    [
        (lambda: tw.Copy(c="move($to, $count);"), r"Copy\(.copy.\) needs \$from"),
        (lambda: tw.Copy(c="move($to, $from, $length);"), r"has \$length. It can have: \$to \$from"),
        (lambda: tw.Copy(c="move($to, $from, $count, $);"), "each \\$ starts a name"),
        (lambda: replace(heron.vector, c={"plus": "f($to, $a, $b, $count);"}), "no operation 'plus'"),
        (lambda: replace(heron.vector, c="add"), "must be a dictionary"),
        (lambda: replace(heron.vector, lacks=["expo"]), "lacks 'expo', which is none of: add"),
        (lambda: tw.Firmware(include="a.h"), "include must be a list of str"),
        (lambda: tw.Firmware(include=['a.h"\n#error']), "not the name of a header"),
        (lambda: replace(heron, firmware=tw.Firmware(set_flag="set($source, $target);")), r"need \$id"),
    ],
)
def test_a_bad_template(describe, problem):
    with pytest.raises(tw.Error, match=problem):
        describe()
