"""Times first calls with an empty cache, each in a new process, and in turns with another checkout if one is given."""

import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np

from benchmarks import arrays, kernels, models
from tilewright import jit, load_onnx

TURNS = 3
ROOT = Path(__file__).parents[1]

generator = np.random.default_rng(0)


def gram_schmidt(A, R, Q):
    for k in range(A.shape[1]):
        R[k, k] = np.sqrt(sum(A[i, k] * A[i, k] for i in range(len(A))))
        for i in range(len(A)):
            Q[i, k] = A[i, k] / R[k, k]
        for j in range(k + 1, A.shape[1]):
            R[k, j] = sum(Q[i, k] * A[i, j] for i in range(len(A)))
            for i in range(len(A)):
                A[i, j] -= Q[i, k] * R[k, j]


def ldl(A, D):
    for i in range(len(A)):
        for j in range(i):
            for k in range(j):
                A[i, j] -= A[i, k] * A[j, k] * D[k]
            A[i, j] /= D[j]
        D[i] = A[i, i]
        for k in range(i):
            D[i] -= A[i, k] * A[i, k] * D[k]


def operand(shape, dtype):
    """Returns a number as it is, or a random array. A square one is symmetric and positive definite."""
    if not isinstance(shape, tuple):
        return shape
    array = generator.random(shape, dtype)
    if len(shape) == 2 and shape[0] == shape[1]:
        return array + array.T + 4 * len(array) * np.eye(len(array), dtype=dtype)
    return array


def function_call(function, *shapes, dtype=np.float64):
    args = [operand(shape, dtype) for shape in shapes]
    return lambda: jit(function)(*args)


def long_program():
    """Returns the first call of a function of 120 array statements."""
    lines = [f"    {a}[1:-1] = {b}[2:] * {1 / n} + {b}[:-2]" for n in range(2, 62) for a, b in ("xy", "yx")]
    file = Path(os.environ["TILEWRIGHT_HOME"], "long_program.py")
    file.write_text("\n".join(["def smooth(x, y):", *lines]))
    return function_call(runpy.run_path(file)["smooth"], (300, 200), (300, 200))


def onnx_call(name):
    """Returns the loading and the first run of a model."""
    feeds = models.NETWORKS[name][1](generator)
    path = models.onnx_file(name, feeds)
    return lambda: load_onnx(path).run(None, feeds)


def torch_call(name):
    """Returns the first call of a compiled module, of which PyTorch's own tracing is a large part."""
    import_module("torch._dynamo")
    return models.in_torch("tilewright", name, models.NETWORKS[name][1](generator))


CASES = {
    "matmul": partial(function_call, kernels.matmul, *[(512, 512)] * 3, dtype=np.float32),
    "attention": partial(function_call, kernels.attention, *[(12, 512, 64)] * 4, dtype=np.float32),
    "jacobi-2d": partial(function_call, kernels.jacobi, 20, (1500, 1500), (1500, 1500)),
    "heat-3d": partial(function_call, arrays.heat_3d, 10, (100, 100, 100)),
    "triangular-solve": partial(function_call, kernels.solve_lower, (1000, 1000), (1000, 1200)),
    "lu": partial(function_call, kernels.lu, (1000, 1000)),
    "cholesky": partial(function_call, kernels.cholesky, (1000, 1000)),
    "ldl": partial(function_call, ldl, (1000, 1000), (1000,)),
    "gram-schmidt": partial(function_call, gram_schmidt, (500, 400), (400, 400), (500, 400)),
    "long-program": long_program,
    **{name: partial(onnx_call, name) for name in ("resnet-50", "mobilenet-v2", "minilm", "bert-base")},
    "torch-resnet": partial(torch_call, "resnet-50"),
}
"""Each prepares the arguments, which is not timed, and returns the call."""


def time_first_call(name, checkout):
    """Returns the seconds of a case with the source of a checkout, whose C extension must be built in place."""
    with tempfile.TemporaryDirectory() as home:
        environment = os.environ | {"TILEWRIGHT_HOME": home, "PYTHONPATH": str(Path(checkout, "src").resolve())}
        for setting in "PYTHONDONTWRITEBYTECODE", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_":
            environment.pop(setting, None)
        command = [sys.executable, "-m", "benchmarks.first_calls", name]
        return float(subprocess.check_output(command, cwd=ROOT, env=environment, text=True).split()[-1])


def run_suite(only, against=None, turns=TURNS):
    """Prints the median time of each case, and its ratio to that of the checkout `against`."""
    checkouts = [ROOT, against] if against else [ROOT]
    print(f"\n{'first call':20}{'ours, s':>10}" + (f"{'other, s':>10}{'ratio':>7}" if against else ""))
    ratios = []
    for name in CASES:
        if only and not any(word in name for word in only):
            continue
        times = np.median([[time_first_call(name, each) for each in checkouts] for _ in range(turns)], axis=0)
        line = f"{name:20}" + "".join(f"{each:10.2f}" for each in times)
        if against:
            ratios.append(times[1] / times[0])
            line += f"{ratios[-1]:7.2f}"
        print(line, flush=True)
    if ratios:
        print(f"{'geometric mean':40}{statistics.geometric_mean(ratios):7.2f}")
    return True


if __name__ == "__main__":
    call = CASES[sys.argv[1]]()
    start = time.perf_counter()
    call()
    print(time.perf_counter() - start)
