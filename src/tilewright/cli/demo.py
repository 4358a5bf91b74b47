"""Implements `tilewright demo`, which times plain loops beside NumPy."""

import inspect
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from rich.console import Console
from rich.syntax import Syntax
from rich.table import Table
from threadpoolctl import threadpool_limits

from tilewright.api.function import jit
from tilewright.errors import Error
from tilewright.ir.arguments import Array
from tilewright.targets.host import host_target

_SECONDS = 0.3
"""How long each side is timed for."""
_SETTLING_SECONDS = 0.25
"""BLAS threads spin for about this long after a call, and would slow whatever comes next."""


def matmul(A: Array, B: Array, C: Array) -> None:
    """Multiplies two matrices."""
    for i in range(A.shape[0]):
        for j in range(B.shape[1]):
            C[i, j] = 0
            for k in range(A.shape[1]):
                C[i, j] += A[i, k] * B[k, j]


def _scores(Q: Array, K: Array, S: Array) -> None:
    for head, i, j in np.ndindex(S.shape):
        S[head, i, j] = sum(Q[head, i, d] * K[head, j, d] for d in range(Q.shape[2]))


def _convolution(X: Array, W: Array, Y: Array) -> None:
    for y, x, out in np.ndindex(Y.shape):
        total = 0.0
        for dy, dx, channel in np.ndindex(W.shape[:3]):
            total += X[y + dy, x + dx, channel] * W[dy, dx, channel, out]
        Y[y, x, out] = total


@dataclass(frozen=True)
class _DemoKernel:
    """Pairs a kernel with its shapes and with NumPy's way to compute the same."""

    title: str
    kernel: Callable[[Array, Array, Array], None]
    shapes: tuple[tuple[int, ...], ...]
    with_numpy: Callable[[Array, Array], Array]


def _cases() -> Iterator[_DemoKernel]:
    def patches_times_weights(x: Array, w: Array) -> Array:
        return np.tensordot(sliding_window_view(x, w.shape[:2], (0, 1)), w, ([3, 4, 2], [0, 1, 2]))

    yield _DemoKernel("matmul, 768 cubed", matmul, ((768, 768),) * 3, np.matmul)
    yield _DemoKernel(
        "attention scores, 12 heads", _scores, ((12, 256, 64), (12, 256, 64), (12, 256, 256)), lambda q, k: q @ k.mT
    )
    yield _DemoKernel(
        "3 x 3 convolution, 64 channels",
        _convolution,
        ((58, 58, 64), (3, 3, 64, 64), (56, 56, 64)),
        patches_times_weights,
    )


def _milliseconds(function: Callable[..., object], *args: Array) -> float:
    time.sleep(_SETTLING_SECONDS)
    times: list[float] = []
    while sum(times) < _SECONDS:
        start = time.perf_counter()
        function(*args)
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def run_demo() -> None:
    """Compiles, checks and times each case, and prints a table."""
    console = Console()
    target = host_target()
    generator = np.random.default_rng(0)
    console.print("Tilewright compiles functions like this one:\n")
    console.print(Syntax("@tw.jit\n" + inspect.getsource(matmul), "python", background_color="default"))
    table = Table("kernel", title=f"float32 on {target.name}, {target.threads} threads")
    for heading in "first call", "Tilewright", "NumPy", "speed-up":
        table.add_column(heading, justify="right")
    with threadpool_limits(target.threads), console.status("Compiling, checking and timing"):
        for case in _cases():
            first, second, result = (generator.standard_normal(shape, np.float32) for shape in case.shapes)
            compiled = jit(case.kernel)
            start = time.perf_counter()
            compiled(first, second, result)
            first_call = time.perf_counter() - start
            expected = case.with_numpy(first, second)
            if not np.allclose(result, expected, rtol=0, atol=1e-4 * np.abs(expected).max()):
                raise Error(f"the result of {case.title} differs from NumPy's")
            ours = _milliseconds(compiled, first, second, result)
            theirs = _milliseconds(case.with_numpy, first, second)
            table.add_row(
                case.title, f"{first_call:.2f} s", f"{ours:.2f} ms", f"{theirs:.2f} ms", f"{theirs / ours:.2f}"
            )
    console.print(table)
    console.print("Each result matches NumPy's.")
