"""Integer convolutions on each kind of dot-product instruction, against NumPy."""

import random
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tilewright.codegen.c.module import emit
from tilewright.targets.cpu import AVX2, CPUS

from emulation import on_arm, scheduled_for
from oracle import define, integers

TARGETS = {"vpmaddwd": AVX2, "avx512_vnni": CPUS["znver5"], "sdot": CPUS["neoverse-n1"], "mmla": CPUS["neoverse-v1"]}


def convolution(channels, taps, stride, is_last, dtype):
    """Returns a convolution whose border holds 3, its arguments, and its result."""
    pad, side = taps // 2, 21
    count = (side - 1) // stride + 1
    y, x = f"{stride} * y + r - {pad}", f"{stride} * x + s - {pad}"
    pixel = f"X[{y}, {x}, c]" if is_last else f"X[c, {y}, {x}]"
    pixel += f" if 0 <= {y} < {side} and 0 <= {x} < {side} else np.{dtype}(3)"
    function = define(f"""def convolve(X, W, Y):
    for y, x, o, c, r, s in np.ndindex(*Y.shape, *W.shape[1:]):
        Y[y, x, o] += np.int32({pixel}) * np.int32(W[o, c, r, s])
""")
    image, weights = integers(np.dtype(dtype), side, side, channels), integers(np.int8, 40, channels, taps, taps)
    padded = np.pad(image, [(pad, pad), (pad, pad), (0, 0)], constant_values=3).astype(np.int32)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (taps, taps), (0, 1))[::stride, ::stride]
    image = image if is_last else image.transpose(2, 0, 1).copy()
    return (
        function,
        (image, weights, np.zeros((count, count, 40), np.int32)),
        np.tensordot(windows, weights, [[2, 3, 4], [1, 2, 3]]),
    )


def assert_right(program, target, args, wanted):
    run = (
        on_arm(emit(program, target)) if "neon" in target.features else tw.build(tw.parse(str(program)), simulate=True)
    )
    run(*args)
    np.testing.assert_array_equal(args[-1], wanted)


@pytest.mark.parametrize("name", ["vpmaddwd", "avx512_vnni", "sdot"])
@pytest.mark.parametrize(("channels", "taps", "is_last"), [(3, 7, False), (19, 3, True)])
def test_ragged_reductions_read_a_border_in_place(name, channels, taps, is_last):
    function, args, wanted = convolution(channels, taps, 2, is_last, "int8" if name == "sdot" else "uint8")
    program = scheduled_for(TARGETS[name], function, *args)
    assert name in str(program)
    assert "X_padded_packed" not in program.buffers
    assert_right(program, TARGETS[name], args, wanted)


@pytest.mark.parametrize("seed", range(4))
def test_random_convolutions(seed):
    choice = random.Random(seed).choice
    target = replace(list(TARGETS.values())[seed % 4], threads=choice([1, 2]))
    shape = choice([1, 2, 5, 8, 22]), choice([1, 3, 5]), choice([1, 2]), choice([True, False])
    function, args, wanted = convolution(*shape, choice(["int8", "uint8"]))
    assert_right(scheduled_for(target, function, *args), target, args, wanted)


def test_spare_terms_never_read_outside_an_array():
    def dot(X, W, Y):
        for k in range(6):
            Y[0] += X[k] * W[k]

    def padded(length, dtype):
        s = tw.Schedule(tw.program(dot, np.ones(length, dtype), np.ones(6, dtype), np.ones(1, dtype)))
        s.split("k", 4)
        s.reindex("Y", "W")
        s.pad("Y", "k_inner")

    padded(8, np.int32)
    with pytest.raises(tw.ScheduleError, match="might read outside X"):
        padded(7, np.int32)
    with pytest.raises(tw.ScheduleError, match="neutral value"):
        padded(8, np.float32)
