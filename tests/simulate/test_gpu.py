"""The simulator finds what is wrong with hand-written kernels, and agrees with CuTe about fragments."""

import importlib.util
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tilewright.codegen.cuda.scalar import HEADER
from tilewright.ir.arguments import address
from tilewright.ir.dtypes import dtype_named
from tilewright.ir.index import evaluate
from tilewright.runtime.cuda.copies import StridedCopy
from tilewright.simulate.gpu import SimulatedGpu, SimulationError, build_simulation
from tilewright.targets.intrinsics import tensor_cores as cores


def launch(body, threads=64, blocks=1, definitions=""):
    """Runs a kernel on 1024 integers that count up. Returns them, and the counts."""
    heading = 'extern "C" __global__ void __launch_bounds__(64) kernel(int *x) {'
    shared = "extern __shared__ __align__(16) char tw_shared[]; int *s = (int *)tw_shared, t = threadIdx.x;"
    gpu = SimulatedGpu(build_simulation("\n".join([HEADER, definitions, heading, shared, body, "}"])))
    x = np.arange(1024, dtype=np.int32)
    with gpu.opened(None):
        slot = np.array([gpu.allocate(x.nbytes, 4)])
        pointers = np.array([address(slot)])
        gpu.copy("in", int(slot[0]), address(x), StridedCopy(0, x.nbytes))
        gpu.launch("kernel", (blocks, 1, 1, threads, 1, 1), 8192, address(pointers))
        gpu.copy("out", address(x), int(slot[0]), StridedCopy(0, x.nbytes))
    return x, gpu.counts


@pytest.mark.parametrize(
    "body, problem",
    [
        ("s[t] = t; x[t] = s[63 - t];", "race: shared"),
        ("s[t] = t; __syncwarp(); x[t] = s[63 - t];", "race: shared"),
        ("s[t] = t; __syncthreads(); x[t] = s[63 - t]; s[t] = 0;", "race: shared"),
        ("s[t] = t; x[t] = s[t ^ 1];", "race: shared"),
        ("x[t / 2] = t;", "race: global"),
        ("if (t < 40) __syncthreads();", "divergent barrier"),
        ("if (t < 32) __syncthreads(); else __syncthreads();", "divergent barrier"),
        ("if (t % 2) x[t] = __shfl_xor_sync(0xffffffffu, t, 1);", "divergent warp"),
        ("x[t + 961] = 0;", "out of bounds"),
        ("x[t] = s[t + 2000];", "out of bounds"),
        ("x[t] = x[-1];", "out of bounds"),
        ("*(uint4 *)&s[4 * t] = *(const uint4 *)&x[4 * t + 1];", "misaligned"),
        ("tw_cp_async(&s[4 * t], &x[4 * t]); __syncthreads(); x[t + 512] = s[t];", "missing wait"),
    ],
)
def test_a_fault(body, problem):
    with pytest.raises(SimulationError, match=problem):
        launch(body, definitions=cores.cp_async(np.dtype(np.int32)).definitions)


def test_blocks_are_not_ordered():
    with pytest.raises(SimulationError, match="race: global"):
        launch("if (t == 0) x[0] += 1; __syncthreads();", blocks=2)


@pytest.mark.parametrize("stride, sectors, conflicts", [(1, 4, 0), (2, 8, 1), (3, 12, 0), (32, 32, 31)])
def test_counts(stride, sectors, conflicts):
    _, counts = launch(f"s[t * {stride}] = x[t * {stride}];", threads=32)
    assert (counts["sectors"], counts["least_sectors"], counts["bank_conflicts"]) == (sectors, 4, conflicts)


@pytest.fixture(scope="module")
def cute(tmp_path_factory):
    """CuTe's layouts, each with a row for each lane."""
    packages = [importlib.util.find_spec(name) for name in ("cutlass_library", "nvidia")]
    folders = [Path(folder) for spec in packages if spec for folder in spec.submodule_search_locations]
    headers = [path for folder in folders for end in ("include", "include/cccl") for path in folder.glob(f"*/{end}")]
    names = "cute", "cuda_runtime_api.h", "crt", "cuda/std"
    if not shutil.which("g++") or not all(any((folder / name).exists() for folder in headers) for name in names):
        pytest.skip("needs g++, and the headers in nvidia-cutlass and nvidia-cuda-runtime, -crt and -cccl")
    program, source = tmp_path_factory.mktemp("cute") / "layouts", Path(__file__).with_name("layouts.cpp")
    subprocess.run(["g++", "-std=c++17", "-w", *(f"-I{path}" for path in headers), source, "-o", program], check=True)
    lines = map(str.split, subprocess.check_output(program, text=True).splitlines())
    return {name: np.array(numbers, int).reshape(32, -1) for name, *numbers in lines}


def places(layout, rows, columns):
    """The lane and the value that hold each element."""
    return [
        [evaluate(n, {"a0": i, "a1": j}) for n in layout.indices] for i, j in zip(rows.flat, columns.flat, strict=True)
    ]


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "int8"])
def test_fragments_are_those_of_cute(cute, name):
    a, b, c = (cute[f"{name}.{part}"] for part in "ABC")
    assert places(cores.fragment("left", dtype_named(name)), a % 16, a // 16) == list(map(list, np.ndindex(a.shape)))
    for half in range(2):
        own = [[[lane, value + half * part.shape[1]] for lane, value in np.ndindex(part.shape)] for part in (b, c)]
        assert places(cores.fragment("right", dtype_named(name)), b % 8 + 8 * half, b // 8) == own[0]
        assert places(cores.ACCUMULATOR, c % 16, c // 16 + 8 * half) == own[1]


@pytest.mark.parametrize("name", ["straight", "transposed"])
def test_ldmatrix_is_emulated_as_cute_describes_it(cute, name):
    intrinsic = cores.ldmatrix("left", np.dtype(np.float16), name == "transposed")
    body = f"""uint16_t *row = (uint16_t *)&s[4 * t], own[8] __align__(16);
        for (int n = 0; n < 8; n++) row[n] = 8 * t + n;
        __syncwarp();
        {intrinsic.code.replace("$Y", "own").replace("$X", "row")}
        for (int n = 0; n < 8; n++) x[8 * t + n] = own[n];"""
    got, _ = launch(body, threads=32, definitions=intrinsic.definitions)
    source, target = (cute[f"{name}.{part}"][:, ::16].ravel() for part in ("source", "target"))
    np.testing.assert_array_equal(source[got[:256]], target)
