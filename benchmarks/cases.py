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
        "dynamic": spelling(kernels.matmul, compile=lambda kernel, *_: tw.jit(kernel, dynamic=True), target=0.8),
    },
    "tutorial": {"matmul-by-hand": spelling(kernels.matmul, compile=tutorial_schedule)},
}
