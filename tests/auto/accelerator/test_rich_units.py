"""Matrix units whose instructions have scalars, extents that calls give, or an epilogue."""

import re

import numpy as np
import pytest

import tilewright as tw
from tilewright.analysis.matching import match_box
from tilewright.ir.node import find
from tilewright.lower.accelerator.nodes import Instruction
from tilewright.lower.accelerator.pipeline import lower_for_accelerator

from oracle import check, integers, same

EXTENTS = {"m": ("A", 0), "k": ("A", 1)}
MEMORIES = {"A": "Left", "B": "Right", "C": "Sums", "bias": "Biases", "Y": "Bytes"}


def accumulate(A, B, C):
    for i, j, k in np.ndindex(*C.shape, len(B)):
        C[i, j] += np.int32(A[i, k]) * np.int32(B[k, j])


def gemm(alpha, A, B, beta, C):
    C[:] = alpha * (A.astype(np.int32) @ B.astype(np.int32)) + beta * C


def requantize(A, B, bias, shift, Y):
    sums = np.zeros(Y.shape, np.int32)
    accumulate(A, B, sums)
    for i, j in np.ndindex(Y.shape):
        Y[i, j] = min(max((sums[i, j] + bias[j]) >> shift, -128), 127)


def subtract_scaled(A, B, C, alpha):
    for i, j, k in np.ndindex(*C.shape, len(B)):
        C[i, j] -= np.int32(A[i, k]) * alpha * np.int32(B[k, j])


def arguments(meaning, m, k, n):
    a, b, c = integers(np.int8, m, k), integers(np.int8, k, n), integers(np.int16, m, n).astype(np.int32)
    if meaning is requantize:
        return a, b, c[0].copy(), np.int32(9), integers(np.int8, m, n)
    return (np.int32(3), a, b, np.int32(-2), c) if meaning is gemm else (a, b, c)


def instruction(meaning, **options):
    names = meaning.__code__.co_varnames[: meaning.__code__.co_argcount]
    operands = {name: tw.Operand(memory=MEMORIES[name]) for name in names if name in MEMORIES}
    return tw.intrinsic(meaning, *arguments(meaning, 8, 32, 8), operands=operands, cycles=32, **options)


def chip(*intrinsics):
    fetch = [tw.Copy(strides=True, pads=True)]
    inward = [("DRAM", name) for name in ("Left", "Right", "Biases", "Work")]
    outward = [("Sums", "Work"), ("Work", "DRAM"), ("Bytes", "DRAM")]
    return tw.Target(
        "Rich",
        memories=[tw.Memory("DRAM"), *(tw.Memory(name, 8192) for name in (*MEMORIES.values(), "Work"))],
        links=[
            *(tw.Link(*ends, pipe="load", bytes_per_cycle=16, copies=fetch) for ends in inward),
            *(tw.Link(*ends, pipe="store", bytes_per_cycle=16) for ends in outward),
        ],
        units=[
            tw.MatrixUnit("array", pipe="array", intrinsics=list(intrinsics)),
            tw.VectorUnit("simd", pipe="simd", memory="Work", bytes_per_cycle=32, dtypes=["int8", "int32"]),
        ],
    )


def run(target, function, *args):
    kernel = same(function, *args, target=target, simulate=True)
    for node in find(Instruction, lower_for_accelerator(kernel.program, target)):
        for intrinsic in (each for each in target.intrinsics if each.name == node.name):
            elements = match_box(node.axes, node.store, intrinsic).elements
            assert all(elements[own.name].buffer.memory == own.memory for own in intrinsic.operands)
    return kernel


def test_extents_that_calls_give_need_no_padding():
    kernel = run(chip(instruction(accumulate, extents=EXTENTS)), accumulate, *arguments(accumulate, 11, 45, 16))
    assert kernel.report.intrinsics == ("accumulate",)
    assert " else 0" not in kernel.source


def test_tiles_add_no_calls_if_calls_give_the_extents():
    def by_rows(A, B, C):
        for i, j, k in np.ndindex(*C.shape, A.shape[1]):
            C[i, j] += np.int32(A[i, k]) * np.int32(B[j, k])

    def operands(m, n, k):
        return integers(np.int8, m, k), integers(np.int8, n, k), np.zeros((m, n), np.int32)

    memories = {name: tw.Operand(memory=MEMORIES[name]) for name in "ABC"}
    extents = {**EXTENTS, "n": ("B", 0)}
    intrinsic = tw.intrinsic(by_rows, *operands(8, 12, 64), operands=memories, cycles=48, extents=extents)
    kernel = same(by_rows, *operands(37, 29, 150), target=chip(intrinsic), simulate=True)
    sizes = re.search(r"size (\d+) x (\d+) x (\d+)", " ".join(kernel.report.notes)).groups()
    for size, call, extent in zip(map(int, sizes), (8, 12, 64), (37, 29, 150), strict=True):
        assert sum(-(-min(size, extent - start) // call) for start in range(0, extent, size)) == -(-extent // call)


def test_scalars_of_an_instruction_are_made_neutral():
    assert run(chip(instruction(gemm)), gemm, *arguments(gemm, 11, 45, 9)).report.intrinsics == ("gemm",)


def test_a_sign_and_a_scale_leave_the_sum():
    args = *arguments(accumulate, 11, 45, 9), np.int32(5)
    assert run(chip(instruction(accumulate)), subtract_scaled, *args).report.intrinsics == ("accumulate",)


@pytest.mark.parametrize("extents", [{}, EXTENTS])
def test_one_instruction_multiplies_and_requantizes(extents):
    target = chip(instruction(accumulate), instruction(requantize, extents=extents))
    args = arguments(requantize, 19, 21, 13)
    kernel = run(target, requantize, *args)
    assert kernel.report.intrinsics == ("requantize",), kernel.report.notes
    assert kernel.counts["multiply-adds"] == 19 * 21 * 13
    parsed = tw.parse(str(kernel.program), intrinsics=target.intrinsics)
    check(tw.build(parsed, target=target, simulate=True), requantize, *args)


def test_a_longer_sum_is_accumulated_and_requantized_apart():
    target = chip(instruction(accumulate), instruction(requantize))
    kernel = run(target, requantize, *arguments(requantize, 9, 40, 9))
    assert kernel.report.intrinsics == ("accumulate",)
    assert "one call cannot take whole" in kernel.report.notes[-1]
