"""Exactly the live elements travel between the host and the device."""

import numpy as np
import pytest

import tilewright as tw
from benchmarks import kernels
from tilewright.analysis.transfers import transfers
from tilewright.ir.arguments import address
from tilewright.runtime.cuda.copies import strided_copies

from gpus import everywhere, on_gpu
from oracle import assert_same, define, floats

CASES = {
    "for i in range(10):\n  B[i, 0] = A[2 * i, 3]": (10, 10),
    "for i in range(20):\n  for j in range(i):\n   B[i, j] += A[j, i]": (380, 190),
    "for i in range(20):\n  B[i, 0] = 1\n for i in range(15):\n  B[i, 1] = B[i + 5, 0] + B[i, 2]": (15, 35),
    "for i in range(20):\n  if A[i, 0] > 0:\n   B[i, 0] = 1": (40, 20),
    "T = np.zeros(30, A.dtype)\n for i, j in np.ndindex(20, 30):\n  T[j] += A[i, j]\n B[0, 0] = T[3]": (600, 1),
    "B[2, 5] = 1\n B[0, 0] = B[2, int(A[0, 0] > 0) + 7]": (1 + 29, 2),
    "for i in range(1, 20):\n  B[i, 0] = B[i - 1, 0] * 2": (1, 19),
}


@everywhere
@pytest.mark.parametrize("body", CASES)
def test_the_elements_that_travel(body, simulate):
    kernel = on_gpu(define(f"def kernel(A, B):\n {body}"), floats(20, 30), floats(20, 30), simulate=simulate)
    for link, elements in zip(("host->device", "device->host"), CASES[body], strict=True):
        assert kernel.report.traffic[link] == 4 * elements
        assert not simulate or kernel.counts[link] == 4 * (elements + ("tw_status" in kernel.source))


def test_the_schedule_tree():
    tree = on_gpu(kernels.rank_k_update, floats(20, 9), floats(20, 20)).report.schedule_tree
    words = (
        "extension: to_device(A)[a0, a1]\n",
        "mark: kernel",
        "mark: thread",
        "extension: from_device(C)[a0, a1] : a1 <= a0",
    )
    assert sorted(words, key=tree.index) == list(words)


@everywhere
def test_a_frozen_array_travels_once(simulate):
    a, b, c = floats(20, 30), floats(30, 10), floats(20, 10)
    kernel = tw.jit(kernels.matmul, target="cuda", simulate=simulate).freeze(B=b).compile(a, c)
    for _ in range(2):
        kernel(a, c)
        assert_same(c, a @ b)
    assert kernel.report.traffic["host->device"] == a.nbytes
    assert not simulate or kernel.counts["host->device"] == a.nbytes


@pytest.mark.parametrize("seed", range(40))
def test_pieces_cover_the_same_bytes_as_enumeration(seed):
    draw, whole = np.random.default_rng(seed), floats(9, 12, 14)
    view = whole[tuple(slice(None, None, draw.choice([1, 1, 1, 2, -1])) for _ in range(3))].transpose(
        draw.permutation(3)
    )
    if seed % 5 == 0:
        view = np.lib.stride_tricks.sliding_window_view(whole[0], 3, 1)
    test = draw.choice(
        ["True", "i <= j", "k >= 1", "(i + k) % 2 == 0", "i > 1 and j < 2", "i == j or k == 1", "j > 99"]
    )
    function = define(f"def f(A, s):\n for i, j, k in np.ndindex(A.shape):\n  if {test}:\n   s[0] += A[i, j, k]")
    found = [each for each in transfers(tw.program(function, view, floats(1))) if each.buffer.name == "A"]
    runs = (
        p.start + row * p.pitch + np.arange(0, p.width, 4)
        for t in found
        for p in strided_copies(t, {})
        for row in range(p.height)
    )
    wanted = (stream for stream in np.ndindex(view.shape) if eval(test, dict(zip("ijk", stream, strict=True))))
    expected = {address(view[i:, j:, k:]) - address(view) for i, j, k in wanted}
    assert sorted(int(offset) for run in runs for offset in run) == sorted(expected)
