"""What is timed, and the least speed that each case should have beside its fastest peer."""

import inspect
import math
import random
import runpy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np

import tilewright as tw
from benchmarks import arrays as array_programs
from benchmarks import everyday, kernels, models, peers, precision, serving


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


def planar_convolution(side, inputs, outputs, taps, groups=1, target=0.85):
    shapes = (1, inputs, side, side), (outputs, inputs // groups, taps, taps), (1, outputs, side, side)
    rivals = {
        "onnxruntime": peers.onnxruntime("Conv", [1], pads=[taps // 2] * 4, group=groups),
        "torch": peers.torch(lambda torch, x, w: torch.conv2d(x, w, padding=taps // 2, groups=groups)),
    }
    return Case(kernels.planar_convolution, arrays(*shapes), rivals, target, ("W",))


def channels_last(kernel, operator, shapes, order, target=0.85, **attributes):
    """Beside ONNX Runtime on channels-first arrays. `order` gives the weights' axes that it wants first."""

    def peer(x, w, y):
        call = peers.onnxruntime(operator, [1], **attributes)(np.moveaxis(x, -1, 1), np.moveaxis(w, order, (0, 1)), y)
        return lambda: np.moveaxis(call(), 1, -1)

    return Case(kernel, arrays(*shapes), {"onnxruntime": peer}, target, ("W",))


def integer_product(m, k, n, target=0.9):
    def arguments(generator):
        a, b = generator.integers(0, 256, (m, k), np.uint8), generator.integers(-128, 128, (k, n), np.int8)
        return [a, b, np.zeros((m, n), np.int32)]

    return Case(
        kernels.widening_matmul, arguments, {"onnxruntime": peers.onnxruntime("MatMulInteger", [1])}, target, ("B",)
    )


def batched_product(batch, m, k, n, target=0.85):
    rivals = {"onnxruntime": peers.onnxruntime("MatMul"), "torch": peers.torch(lambda _, a, b: a @ b)}
    return Case(kernels.batched_matmul, arrays((batch, m, k), (batch, k, n), (batch, m, n)), rivals, target)


def softmax(rows, width, target=0.75):
    rivals = {"onnxruntime": peers.onnxruntime("Softmax"), "torch": peers.torch(lambda torch, x: torch.softmax(x, -1))}
    return Case(kernels.softmax, arrays((rows, width), (rows, width)), rivals, target)


def layer_norm(rows, width, target=0.85):
    rivals = {
        "onnxruntime": peers.onnxruntime("LayerNormalization", [1, 2]),
        "torch": peers.torch(lambda torch, x, gain, bias: torch.layer_norm(x, gain.shape, gain, bias)),
    }
    return Case(kernels.layer_norm, arrays((rows, width), (width,), (width,), (rows, width)), rivals, target)


def attention(heads, length, depth, target=0.9):
    def fused(torch, *qkv):
        return torch.nn.functional.scaled_dot_product_attention(*(part[None] for part in qkv))

    return Case(kernels.attention, arrays(*[(heads, length, depth)] * 4), {"torch": peers.torch(fused)}, target)


def sweep(count=40, target=0.7):
    """Seeded random shapes of each family, in turns. Sizes are spread evenly over their logarithms."""
    draw = random.Random(0)

    def size(least, greatest):
        return round(math.exp(draw.uniform(math.log(least), math.log(greatest))))

    families = [
        ("matmul", product, lambda: (size(8, 1024), size(32, 1024), size(32, 1024))),
        ("conv", convolution, lambda: (size(7, 80), size(8, 200), size(16, 200), draw.choice([1, 3, 3, 5]))),
        ("frozen", partial(product, frozen=True), lambda: (size(1, 256), size(128, 2048), size(128, 2048))),
        ("batched", batched_product, lambda: (size(2, 32), size(16, 200), size(16, 200), size(16, 200))),
        ("planar", planar_convolution, lambda: (size(7, 80), size(8, 200), size(16, 200), draw.choice([1, 3, 3, 5]))),
        (
            "depthwise",
            lambda side, n, taps, **options: convolution(side, n, n, taps, n, padding=taps // 2, **options),
            lambda: (size(7, 112), size(16, 500), draw.choice([3, 5])),
        ),
        ("int8", integer_product, lambda: (size(16, 512), size(64, 1024), size(64, 1024))),
        ("softmax", softmax, lambda: (size(64, 2048), size(32, 4096))),
        ("layer-norm", layer_norm, lambda: (size(64, 2048), size(32, 4096))),
        ("attention", attention, lambda: (size(1, 16), size(64, 1024), draw.choice([32, 64, 80, 128]))),
    ]
    drawn = ((name, make, sizes()) for name, make, sizes in islice(cycle(families), count))
    return {f"{name}-{'x'.join(map(str, sizes))}": make(*sizes, target=target) for name, make, sizes in drawn}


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
        "matmul-batched": batched_product(12, 128, 64, 128),
        "conv-56x64": convolution(56, 64, 64, 3, padding=1),
        "conv-14x256": convolution(14, 256, 256, 3, padding=1),
        "conv-pointwise": convolution(56, 256, 64, 1),
    },
    "operators": {
        "matmul-skinny": product(16, 768, 768, frozen=True),
        "vector-matrix": product(1, 4096, 4096),
        "matrix-vector": spelling(kernels.matrix_vector, arguments=arrays((4096, 4096), (4096,), (4096,))),
        "dot": spelling(
            kernels.inner_product, lambda x, y, _: (x @ y)[None], lambda g: [*g.random((2, 1 << 19)), np.zeros(1)]
        ),
        "matmul-int8": integer_product(512, 512, 512),
        "dense-gelu": Case(
            kernels.dense_gelu,
            arrays((128, 768), (768, 3072), (3072,), (128, 3072)),
            {"onnxruntime": peers.onnxruntime("Gemm", [1, 2], then="Gelu")},
            0.9,
            ("B", "bias"),
        ),
        "min-plus": Case(kernels.min_plus, arrays(*[(512, 512)] * 3), {"numba": peers.numba(kernels.min_plus)}, 4),
        "conv-1d": channels_last(kernels.convolution_1d, "Conv", [(1, 258, 64), (3, 64, 128), (1, 256, 128)], (-1, -2)),
        "conv-3d": channels_last(
            kernels.convolution_3d, "Conv", [(1, 10, 30, 30, 32), (3, 3, 3, 32, 32), (1, 8, 28, 28, 32)], (-1, -2)
        ),
        "conv-stem": convolution(224, 3, 64, 7, stride=2, padding=3),
        "conv-7x512": convolution(7, 512, 512, 3, padding=1),
        "conv-planar": planar_convolution(28, 128, 128, 3),
        "depthwise": convolution(112, 32, 32, 3, 32, padding=1),
        "depthwise-planar": planar_convolution(56, 144, 144, 3, 144),
        "dilated": convolution(56, 64, 64, 3, padding=2, dilation=2),
        "grouped": convolution(56, 64, 128, 3, 4, stride=2, padding=1),
        "transposed": channels_last(
            kernels.transposed_convolution,
            "ConvTranspose",
            [(1, 8, 8, 256), (4, 4, 256, 128), (1, 16, 16, 128)],
            (-2, -1),
            strides=[2, 2],
            pads=[1] * 4,
        ),
        "softmax": softmax(1024, 1024),
        "layer-norm": layer_norm(1024, 1024),
        "attention": attention(12, 512, 64),
    },
    "sweep": sweep(),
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
    "arrays": array_programs.CASES,
    "everyday": everyday.CASES,
    **models.SUITES,
    **precision.SUITES,
    **serving.SUITES,
}
