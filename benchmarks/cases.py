"""What is timed, and the least speed that each case should have beside its fastest peer."""

import inspect
import runpy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import tilewright as tw
from benchmarks import kernels, peers


@dataclass(frozen=True)
class Case:
    kernel: Callable
    arguments: Callable
    """From a random generator to the arguments, of which the last receives the result."""
    peers: dict[str, Callable]
    target: float = 0.85
    frozen: tuple[str, ...] = ()
    compile: Callable = lambda kernel, *_: tw.jit(kernel)
    restore: bool = False
    """Whether the kernel works in place, so that each call needs the original arguments again."""

    compared: Callable = np.asarray
    """The part of the result that all contenders compute."""

    def ours(self, *args):
        named = dict(zip(inspect.signature(self.kernel).parameters, args, strict=True))
        function = self.compile(self.kernel, *args)
        if self.frozen:
            function = function.freeze(**{name: named.pop(name) for name in self.frozen})

        def call():
            function(*named.values())
            return args[-1]

        return call


def arrays(*shapes, dtype=np.float32):
    return lambda generator: [generator.standard_normal(shape, dtype) for shape in shapes]


def product(m, k, n, dtype=np.float32, frozen=False, kernel=kernels.matmul, **options):
    rivals = {
        "numpy": peers.numpy(lambda a, b, c: np.matmul(a, b, out=c)),
        "onnxruntime": peers.onnxruntime("MatMul", [1] if frozen else []),
    }
    return Case(kernel, arrays((m, k), (k, n), (m, n), dtype=dtype), rivals, frozen=("B",) * frozen, **options)


def convolution(side, inputs, outputs, taps, groups=1, batch=1, target=0.85, **geometry):
    reach = geometry.get("dilation", 1) * (taps - 1) + 1
    result = (side + 2 * geometry.get("padding", 0) - reach) // geometry.get("stride", 1) + 1
    shapes = (batch, side, side, inputs), (taps, taps, inputs // groups, outputs), (batch, result, result, outputs)
    rivals = {"onnxruntime": peers.onnxruntime_convolution(**geometry), "torch": peers.torch_convolution(**geometry)}
    return Case(kernels.convolution(**geometry), arrays(*shapes), rivals, target, ("W",))


def spelling(kernel, with_numpy=lambda a, b, c: np.matmul(a, b, out=c), arguments=None, **options):
    return Case(kernel, arguments or arrays(*[(768, 768)] * 3), {"numpy": peers.numpy(with_numpy)}, **options)


def grids(steps, *shapes):
    return lambda generator: [steps, *(generator.random(shape) for shape in shapes)]


def dominant(side, *others):
    def arguments(generator):
        matrix = generator.random((side, side))
        return [matrix + matrix.T + 2 * side * np.eye(side), *(generator.random(shape) for shape in others)]

    return arguments


def in_place(kernel, arguments, target, with_scipy=None, **options):
    rivals = {"scipy": peers.scipy(with_scipy)} if with_scipy else {"numba": peers.numba(kernel)}
    return Case(kernel, arguments, rivals, target, restore=True, **options)


def dynamic(kernel, arguments):
    """Compiled for sizes a tenth larger than those that it is timed at."""

    def compile(kernel, *args):
        hints = (tw.Tensor([n + n // 10 for n in a.shape], a.dtype) if isinstance(a, np.ndarray) else a for a in args)
        return tw.jit(kernel, dynamic=True).compile(*hints)

    return Case(kernel, arguments, {"specialized": peers.specialized(kernel)}, 0.8, compile=compile, restore=True)


def tutorial_schedule(kernel, *args):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "schedule_matmul.py"))
    return tw.build(example["schedule"](tw.program(kernel, *args)).program)


SUITES = {
    "core": {
        "matmul-1024": product(1024, 1024, 1024, target=0.9),
        "matmul-float64": product(1000, 1200, 1100, np.float64),
        "matmul-ragged": product(127, 255, 511),
        "matmul-frozen": product(128, 768, 3072, frozen=True),
        "matmul-batched": Case(
            kernels.batched_matmul,
            arrays((12, 128, 64), (12, 64, 128), (12, 128, 128)),
            {"onnxruntime": peers.onnxruntime("MatMul"), "torch": peers.torch(lambda _, a, b: a @ b)},
        ),
        "conv-56x64": convolution(56, 64, 64, 3, padding=1),
        "conv-14x256": convolution(14, 256, 256, 3, padding=1),
        "conv-pointwise": convolution(56, 256, 64, 1),
    },
    "spellings": {
        "i-j-k": spelling(kernels.matmul),
        "i-k-j": spelling(kernels.matmul_by_rows),
        "k-j-i": spelling(kernels.matmul_by_outer_products),
        "accumulator": spelling(kernels.matmul_with_accumulator),
        "helper": spelling(kernels.matmul_with_helper),
        "flat": spelling(
            kernels.matmul_flat,
            lambda m, n, k, a, b, c: np.matmul(a.reshape(m, k), b.reshape(k, n), out=c.reshape(m, n)),
            lambda generator: [768, 768, 768, *arrays(*[768 * 768] * 3)(generator)],
        ),
        "left-transposed": spelling(kernels.matmul_transposed_left, lambda a, b, c: np.matmul(a.T, b, out=c)),
        "right-transposed": spelling(kernels.matmul_transposed_right, lambda a, b, c: np.matmul(a, b.T, out=c)),
        "result-transposed": spelling(kernels.matmul_transposed_result, lambda a, b, c: np.matmul(b.T, a.T, out=c)),
        "scaled": spelling(
            kernels.gemm,
            lambda alpha, beta, a, b, c: np.matmul(a, b, out=c),
            lambda generator: [1.0, 0.0, *arrays(*[(768, 768)] * 3)(generator)],
        ),
    },
    "loops": {
        "jacobi-2d": in_place(kernels.jacobi, grids(20, *[(2800, 2800)] * 2), 2.5),
        "gauss-seidel": in_place(kernels.gauss_seidel, grids(12, (2000, 2000)), 4),
        "unsharp-mask": in_place(kernels.unsharp_mask, arrays((3002, 4002), (3000, 4000)), 3),
        "shortest-paths": in_place(kernels.shortest_paths, lambda g: [g.integers(1, 1000, (700, 700), np.int32)], 4),
        "rank-k-update": in_place(
            kernels.rank_k_update,
            arrays((1200, 1000), (1200, 1200), dtype=np.float64),
            0.85,
            lambda linalg, a, c: linalg.blas.dsyrk(1, a.T, 1, c.T, trans=1, overwrite_c=1).T,
        ),
        "triangular-solve": in_place(
            kernels.solve_lower,
            dominant(1200, (1200, 1000)),
            0.8,
            lambda linalg, lower, x: linalg.blas.dtrsm(1, lower.T, x.T, side=1, overwrite_b=1).T,
        ),
        "lu": in_place(kernels.lu, dominant(1500), 0.8, lambda linalg, a: linalg.lapack.dgetrf(a.T, overwrite_a=1)[0]),
        "cholesky": in_place(
            kernels.cholesky,
            dominant(1500),
            0.8,
            lambda linalg, a: linalg.lapack.dpotrf(a.T, clean=0, overwrite_a=1)[0].T,
            compared=np.tril,
        ),
    },
    "dynamic": {
        "matmul": dynamic(kernels.matmul, arrays(*[(700, 700)] * 3)),
        "jacobi-2d": dynamic(kernels.jacobi, grids(20, *[(1500, 1500)] * 2)),
        "lu": dynamic(kernels.lu, dominant(1000)),
    },
    "tutorial": {"matmul-by-hand": spelling(kernels.matmul, compile=tutorial_schedule)},
}
