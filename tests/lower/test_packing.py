"""An accelerator's frozen arrays are stored tile by tile."""

from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tilewright.ir.node import find
from tilewright.ir.stmt import read_by
from tilewright.lower.accelerator.boxes import flat_offset
from tilewright.lower.accelerator.nodes import Instruction

from oracle import assert_same, floats


def product(A, B, C):
    for i, j in np.ndindex(C.shape):
        C[i, j] = sum(np.float32(A[i, k]) * np.float32(B[k, j]) for k in range(len(B)))


def small_davinci():
    chip = tw.chip("davinci")
    memories = [replace(each, capacity=8192) if each.name[0] == "L" else each for each in chip.memories]
    return replace(chip, memories=memories, cores=2)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(16, 128, 128), (20, 70, 150), (3, 1, 200), (4, 0, 40)])
def test_whole_and_partial_tiles(rows, depth, columns):
    a, b = floats(rows, depth, dtype=np.float16), floats(depth, columns, dtype=np.float16)
    c = np.empty((rows, columns), np.float32)
    kernel = tw.jit(product, target=small_davinci(), simulate=True).freeze(B=b).compile(a, c)
    kernel(a, c)
    assert_same(c, a.astype(np.float32) @ b.astype(np.float32))
    assert kernel.report.traffic == {link: count for link, count in kernel.counts.items() if "->" in link}


def test_a_tile_is_one_run():
    a, b, c = floats(16, 128, dtype=np.float16), floats(128, 256, dtype=np.float16), floats(16, 256)
    kernel = tw.jit(product, target=small_davinci(), simulate=True).freeze(B=b).compile(a, c)
    copies = [each for each in find(Instruction, kernel._executable.library.program) if "B" in read_by(each)]
    assert copies
    for copy in copies:
        offset = flat_offset(copy.store.value, copy.axes)
        rows, columns = copy.axes
        assert columns.extent.offset < 256
        assert (offset.coefficient(rows.name), offset.coefficient(columns.name)) == (columns.extent.offset, 1)


def test_overlapping_tiles_stay_as_they_are():
    def differences(A, C):
        for i, j in np.ndindex(C.shape):
            C[i, j] = A[i + 1, j + 1] - A[i, j]

    a, c = floats(65, 4097), floats(64, 4096)
    tw.jit(differences, target="davinci", simulate=True).freeze(A=a)(c)
    assert_same(c, a[1:, 1:] - a[:-1, :-1])
