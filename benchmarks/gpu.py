"""For a machine with a GPU: the tests that need one, and then speed beside cuBLAS, cuDNN and Triton.

All arrays are on the GPU already. The peers run through PyTorch, whose `torch.compile` writes the Triton kernels.
"""

import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import tilewright as tw
from benchmarks import kernels

ROOT = Path(__file__).parents[1]
TURNS, CALLS = 7, 20


@dataclass(frozen=True)
class Case:
    kernel: Callable
    args: tuple
    """The last receives the result."""
    peers: dict[str, Callable]
    """The first is what the target refers to."""
    target: float
    expected: Callable | None = None
    """If the first peer does not give the result."""


def cases(torch, device="cuda"):
    def arrays(dtype, *shapes):
        return tuple(torch.randn(shape, dtype=dtype, device=device) for shape in shapes)

    def triton(function, *args, **options):
        compiled = torch.compile(function, dynamic=False, options=options)
        return lambda: compiled(*args)

    def product(kernel, dtype, target):
        a, b, c = arrays(dtype, *[(4096, 4096)] * 3)
        only_triton = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "TRITON"}
        return Case(
            kernel, (a, b, c), {"cuBLAS": lambda: a @ b, "Triton": triton(torch.mm, a, b, **only_triton)}, target
        )

    def convolution(side, inputs, outputs, taps):
        x, w, y = arrays(
            torch.float16, (64, side, side, inputs), (taps, taps, inputs, outputs), (64, side, side, outputs)
        )
        images, weights = x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
        cudnn = {"cuDNN": lambda: torch.conv2d(images, weights, padding=taps // 2).permute(0, 2, 3, 1)}
        return Case(kernels.half_convolution, (x, w, y), cudnn, 0.8)

    def streaming(kernel, function, *shapes):
        x, y = arrays(torch.float32, *shapes)
        source, target = torch.empty_like(y), torch.empty_like(y)
        peers = {"a copy": lambda: target.copy_(source), "Triton": triton(function, x)}
        return Case(kernel, (x, y), peers, 0.8, lambda: function(x))

    def star(x):
        return 0.2 * (x[1:-1, 1:-1] + x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:])

    # On Hopper, mma.sync reaches only part of what the instructions that cuBLAS uses do.
    is_hopper = device == "cuda" and torch.cuda.get_device_capability()[0] >= 9
    yield "matmul float16", product(kernels.half_matmul, torch.float16, 0.55 if is_hopper else 0.9)
    yield "matmul float32", product(kernels.matmul, torch.float32, 0.8)
    for shape in (56, 64, 64, 3), (28, 128, 128, 3), (14, 256, 256, 3), (7, 512, 512, 3), (14, 1024, 256, 1):
        yield "conv {0}x{0}, {1} to {2}, {3}x{3}".format(*shape), convolution(*shape)
    yield "softmax", streaming(kernels.softmax, lambda x: x.softmax(1), (16384, 4096), (16384, 4096))
    yield "stencil", streaming(five_points, star, (8194, 8194), (8192, 8192))


def five_points(X, Y):
    for i in range(Y.shape[0]):
        for j in range(Y.shape[1]):
            Y[i, j] = 0.2 * (X[i + 1, j + 1] + X[i, j + 1] + X[i + 2, j + 1] + X[i + 1, j] + X[i + 1, j + 2])


def seconds(torch, call):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()
    start.record()
    for _ in range(CALLS):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / CALLS / 1e3


def run_suite(only):
    tests = [sys.executable, "-m", "pytest", "-q", "-n", "auto", "--maxprocesses=8", "-k", "hardware", "tests"]
    torch = import_module("torch")
    if not torch.cuda.is_available():
        sys.exit("the suite gpu needs an NVIDIA GPU, and a build of PyTorch for it")
    met = bool(only) or not subprocess.call(tests, cwd=ROOT)
    torch.backends.cudnn.benchmark = True
    print(f"\n{torch.cuda.get_device_name():32}{'ours, ms':>10}{'target':>8}  ratio to each peer")
    for name, case in cases(torch):
        if not only or any(word in name for word in only):
            kernel = tw.jit(case.kernel, target="cuda").compile(*case.args)
            calls = [lambda kernel=kernel, case=case: kernel(*case.args), *case.peers.values()]
            calls[0]()
            expected = (case.expected or calls[1])()
            tolerance = (1e-2 if expected.itemsize == 2 else 1e-4) * expected.abs().max().item()
            torch.testing.assert_close(case.args[-1], expected, rtol=0, atol=tolerance)
            turns = [[seconds(torch, call) for call in calls] for _ in range(TURNS)]
            ours, *theirs = map(statistics.median, zip(*turns, strict=True))
            ratios = ", ".join(f"{peer} {time / ours:.2f}" for peer, time in zip(case.peers, theirs, strict=True))
            met &= (is_met := theirs[0] / ours >= case.target)
            print(f"{name:32}{ours * 1e3:10.3f}{case.target:8.2f}  {ratios}{'  missed' * (not is_met)}", flush=True)
    return met
