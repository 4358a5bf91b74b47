"""Each instruction set, under each compiler."""

import math
import platform
import subprocess

import numpy as np
import pytest

import tilewright as tw
from benchmarks import kernels
from tilewright.codegen.c.module import emit
from tilewright.targets.cpu import AVX2, AVX512, NEON

from emulation import on_arm, require, scheduled_for
from oracle import check, floats, integers, same


def mixed(X, N, Y):
    for i in range(len(X)):
        if N[i] > 0:
            Y[i] = max(np.sqrt(abs(X[i])), X[i - 1] if i else -math.inf) + np.floor(X[i]) * min(N[i], np.int8(5))


def examples():
    return {
        "float32": (kernels.matmul, floats(19, 23), floats(23, 70), floats(19, 70)),
        "float64": (
            kernels.matmul_transposed_result,
            *(floats(*s, dtype=np.float64) for s in ((9, 7), (7, 21), (21, 9))),
        ),
        "int32": (kernels.matmul, integers(np.int32, 9, 5), integers(np.int32, 5, 19), integers(np.int32, 9, 19)),
        "convolution": (kernels.convolution(2, 1), floats(1, 7, 7, 3), floats(3, 3, 3, 18), floats(1, 4, 4, 18)),
        "softmax": (kernels.softmax, floats(3, 301), floats(3, 301)),
        "mixed": (mixed, floats(1001), integers(np.int8, 1001), floats(1001)),
    }


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("isa", ["avx512", "avx2", "neon", "portable"])
def test_on_this_processor(isa, compiler, monkeypatch):
    require(compiler)
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("TILEWRIGHT_ISA", isa)
    try:
        tw.host_target()
    except tw.Error as error:
        pytest.skip(str(error))
    for example in examples().values():
        same(*example)


@pytest.mark.parametrize("name", examples())
def test_neon_under_qemu(name):
    function, *args = examples()[name]
    check(on_arm(emit(scheduled_for(NEON, function, *args), NEON)), function, *args)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 compiler")
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("target, register", [(AVX2, "%ymm"), (AVX512, "%zmm")], ids=["avx2", "avx512"])
def test_x86_code_assembles_and_uses_full_vectors(target, register, compiler, tmp_path):
    require(compiler)
    for function, *args in examples().values():
        module = emit(scheduled_for(target, function, *args), target)
        (tmp_path / "kernel.c").write_text(module.source)
        subprocess.run([compiler, *module.flags, "-save-temps", "-c", "kernel.c"], cwd=tmp_path, check=True)
        assert register in (tmp_path / "kernel.s").read_text()
