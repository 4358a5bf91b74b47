"""The instructions for narrow products. Those that nothing here can run are assembled, and their meaning runs."""

import platform
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from benchmarks import kernels
from tilewright.codegen.c.module import emit
from tilewright.driver import verify_intrinsics
from tilewright.driver.machine import Machine
from tilewright.ir.node import find
from tilewright.ir.stmt import Block
from tilewright.runtime.compiler import Compiler
from tilewright.targets.cpu import AVX2, AVX512, EXTENSIONS, NEON
from tilewright.targets.intrinsics.dot_products import PRODUCTS, product_family

from emulation import on_arm, require, run_on_arm, scheduled_for
from oracle import assert_same, floats, integers

ARM = [stem for stem, row in PRODUCTS.items() if row.is_arm]
X86 = [stem for stem in PRODUCTS if stem not in ARM]


def target_for(stem):
    row = PRODUCTS[stem]
    base = NEON if row.is_arm else AVX2 if 32 in row.vector_bytes else AVX512
    return replace(base, features=(*base.features, row.feature))


def example(stem):
    """A program that should use the instruction, its arguments, and its result."""
    row = PRODUCTS[stem]
    m, k, n = (150, 301, 45) if row.form == "amx" or row.first == "bfloat16" else (19, 77, 70)
    if row.first == "bfloat16":
        args = floats(m, k, dtype=ml_dtypes.bfloat16), floats(k, n, dtype=ml_dtypes.bfloat16), floats(m, n)
    else:
        args = integers(np.dtype(row.first), m, k), integers(np.dtype(row.second), k, n), integers(np.int32, m, n)
    program = scheduled_for(target_for(stem), kernels.widening_matmul, *args)
    used = [block.intrinsic for block in find(Block, program) if block.intrinsic]
    assert [each.features[0] for each in used if each.features] == [row.feature]
    return program, args


def assert_product(compiled, a, b, c):
    compiled(a, b, c)
    assert_same(c, a.astype(c.dtype) @ b.astype(c.dtype))


def some_members(stem):
    members = product_family(target_for(stem), stem).members
    return [member.make() for member in (members[0], max(members, key=lambda member: member.cycles))]


def test_the_features_that_are_looked_for_keep_the_order_that_tuning_records_name_them_in():
    assert EXTENSIONS["avx512"][:4] == ("avx512_vnni", "avx512_bf16", "amx_int8", "amx_bf16")
    assert EXTENSIONS["avx2"][:1] == ("avx_vnni",)
    assert EXTENSIONS["neon"][:3] == ("asimddp", "i8mm", "bf16")


@pytest.mark.parametrize("stem", ARM)
def test_arm_instructions_under_qemu(stem):
    program, args = example(stem)
    assert_product(on_arm(emit(program, target_for(stem))), *args)
    for intrinsic in some_members(stem):
        *programs, calls = verify_intrinsics.trial(intrinsic)
        results = [run_on_arm(emit(each, target_for(stem)), calls, verify_intrinsics.MARGIN) for each in programs]
        assert verify_intrinsics.difference(programs[0], *results) is None


@pytest.mark.parametrize("stem", PRODUCTS)
def test_on_this_processor_or_through_the_meaning(stem):
    program, args = example(stem)
    assert_product(tw.build(tw.parse(str(program)), simulate=True), *args)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 compiler")
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("stem", X86)
def test_x86_instructions_assemble(stem, compiler):
    require(compiler)
    module = emit(verify_intrinsics.trial(some_members(stem)[-1])[1], target_for(stem))
    assert PRODUCTS[stem].assembly in module.source
    assert Compiler((compiler,), ()).build(module.source, module.flags)


def test_tiny_bfloat16_numbers_are_not_flushed():
    program, (a, b, c) = example("bfmmla")
    a[:], b[:] = 1e-39, 1e30
    assert_product(on_arm(emit(program, target_for("bfmmla"))), a, b, c)
    assert c.all()


def test_an_instruction_that_fails_its_check_is_left_out(monkeypatch):
    stem = "sdot" if tw.host_target().name == "neon" else "avx_vnni_words"
    if tw.host_target().name == "portable":
        pytest.skip("this processor has no optional instructions")
    feature = PRODUCTS[stem].feature
    monkeypatch.setattr(Machine, "resolve", lambda *_: target_for(stem))

    def check_on_cpu(intrinsic, _):
        if feature in intrinsic.features:
            raise verify_intrinsics._CheckFailed("it is wrong")

    monkeypatch.setattr(verify_intrinsics, "_check_on_cpu", check_on_cpu)
    args = integers(np.int8, 9, 32), integers(np.int8, 32, 21), integers(np.int32, 9, 21)
    kernel = tw.jit(kernels.widening_matmul).compile(*args)
    assert_product(kernel, *args)
    assert f"{feature} is not used" in kernel.report.notes[-1]


def test_the_widest_float_tile_is_plain_c_that_runs_anywhere():
    args = floats(30, 20), floats(20, 70), floats(30, 70)
    program = scheduled_for(AVX512, kernels.matmul, *args)
    assert "x16" in str(program)
    assert_product(tw.build(program), *args)
