"""Each operator is built once on symbolic extents, and its kernels are run at several sizes against NumPy."""

import math
import warnings
from functools import cache

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tilewright as tw
from tilewright.api.kernel import Kernel
from tilewright.arrays import contract, indexing, movement, normalization, recurrent, reduce, resample, window
from tilewright.arrays.convolutions import fastest_convolution
from tilewright.arrays.elementwise import log_add_exp, sign
from tilewright.arrays.lazy import constant
from tilewright.arrays.shapes import fixed
from tilewright.arrays.top import top_positions
from tilewright.arrays.transposed import convolve_transposed
from tilewright.arrays.window import Window
from tilewright.auto.options import DEFAULTS
from tilewright.driver.jobs import automatic_job
from tilewright.driver.machine import HOST
from tilewright.driver.pipeline import compile_kernel
from tilewright.frontend.translate import translate_routine
from tilewright.graph.fusion import cut_kernels
from tilewright.graph.programs import call_of
from tilewright.graph.stages import stages_of
from tilewright.graph.values import Graph
from tilewright.ir.conditions import holds_at
from tilewright.ir.dtypes import FLOAT32, INT32, INT64
from tilewright.ir.index import ONE, evaluate, index
from tilewright.ir.interpreter import interpret
from tilewright.runtime.interface import Interface, signature_of
from tilewright.targets.cpu import PORTABLE

from oracle import assert_same, floats, integers

HINTS = {"n": 5, "m": 4}
OTHER_SIZES = [{"n": 3, "m": 8}, {"n": 4, "m": 3}]
EDGE_SIZES = [{"n": 1, "m": 1}, {"n": 0, "m": 2}, {"n": 2, "m": 0}]


class SymbolicModel:
    """An operator's kernels. Each operand is a shape such as "n m 2", with a leading "int" for positions."""

    def __init__(self, operator, operands, hints=HINTS, **options):
        self.graph = graph = Graph(translate=translate_routine, **options)

        def extent(word):
            return int(word) if word.isdigit() else graph.sizes.new(word, hints[word])

        def fill():
            kinds = [(text.removeprefix("int").split(), INT64 if "int" in text else FLOAT32) for text in operands]
            inputs = [graph.add(None, list(map(extent, words)), dtype) for words, dtype in kinds]
            return inputs, operator(*inputs)

        self.inputs, self.output = graph.build(fill)
        kernels = cut_kernels(graph, stages_of(graph, [self.output], {}), [self.output], ())
        self.calls = [call_of(graph, kernel, {}) for kernel in kernels]

    def admits(self, sizes):
        return all(holds_at(claim, sizes) for claim in self.graph.sizes.requirements)

    def operands(self, sizes):
        shapes = ([evaluate(extent, sizes) for extent in x.shape] for x in self.inputs)
        return [
            floats(*shape) if x.dtype == FLOAT32 else integers(np.int64, *shape, low=-2, high=1)
            for x, shape in zip(self.inputs, shapes, strict=True)
        ]

    def run(self, operands, sizes, execute=interpret):
        arrays = dict(zip(self.inputs, operands, strict=True))
        for call in self.calls:
            arguments = []
            for value, buffer in zip(call.values, call.program.inputs, strict=True):
                if value not in arrays:
                    shape = [evaluate(extent, sizes) for extent in value.shape]
                    arrays[value] = (
                        self.graph.elements(value).copy() if value.is_constant else np.empty(shape, value.dtype)
                    )
                squeezed = [n for n, own in zip(arrays[value].shape, value.shape, strict=True) if own != ONE]
                arguments.append(arrays[value].reshape(squeezed) if len(buffer.shape) < value.rank else arrays[value])
            execute(call.program, *arguments, *(sizes[own.name] for own in call.program.parameters[len(arguments) :]))
        return arrays[self.output]


@cache
def compiled(program):
    return Kernel(
        compile_kernel(automatic_job(program, HOST, (), DEFAULTS), Interface(signature_of(program)), {}), None
    )


def run_compiled(program, *arguments):
    compiled(program)(*arguments)


def softmax(x, axis):
    weights = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return weights / weights.sum(axis, keepdims=True)


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + np.float32(0.1))


def causal_attention(q, k, v):
    scores = np.where(np.tri(q.shape[2], k.shape[2], dtype=bool), q @ k.mT / 2, -np.inf)
    return softmax(scores, -1) @ v


def convolved(x, w, stride=1):
    patches = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    return np.einsum("bcyxij,ocij->boyx", patches[:, :, ::stride, ::stride], w)


def spread(x, w):
    result = np.zeros((len(x), w.shape[1], 2 * x.shape[2] + 1), x.dtype)
    for pixel in range(x.shape[2]):
        result[:, :, 2 * pixel : 2 * pixel + 3] += np.einsum("bc,cot->bot", x[:, :, pixel], w)
    return result


def windows_of(function, x, bounds):
    return np.stack([function(x[..., max(start, 0) : stop], -1) for start, stop in bounds], -1)


def scattered(x, places, updates):
    result = x.copy()
    np.add.at(result, (np.arange(len(x))[:, None], places), updates)
    return result


def plain_recurrence(driven, weights, state):
    states = [state]
    for step in driven:
        states.append(np.tanh(step[:, 0] + states[-1] @ weights[0].T))
    return np.stack(states)[1:]


def recurrence(driven, weights, state):
    lengths = movement.full(state.shape[:1], driven.shape[0], INT32)
    operands = [driven, weights, lengths, state, state, movement.full([3, 2], 0, FLOAT32)]
    return recurrent.recur("RNN", operands, [math.tanh], math.inf, False, False)[0]


def nearest_samples(x, grid):
    places = np.rint((grid[..., 0] + 1) / 2 * (x.shape[2] - 1)).clip(0, x.shape[2] - 1).astype(int)
    return np.take_along_axis(x, places[:, None], 2)


TAPS = np.arange(-6, 6, dtype=np.float32).reshape(2, 2, 3)
PADDED = Window(3, before=1, after=1)

# Each has the operands, the operator, and the same in NumPy.
OPERATORS = {
    "broadcast": (["n 1", "m"], lambda a, b: sign(a) * log_add_exp(a, b), lambda a, b: np.sign(a) * np.logaddexp(a, b)),
    "transpose": (["n m 2"], lambda x: movement.move_axes(x, [0], [-1]), lambda x: np.moveaxis(x, 0, -1)),
    "flatten": (["n 2 m"], lambda x: movement.reshape(x, [-1]), np.ravel),
    "split_heads": (
        ["n m 6"],
        lambda x: movement.reshape(x, [*x.shape[:2], 2, -1]),
        lambda x: x.reshape(*x.shape[:2], 2, 3),
    ),
    "regroup": (["n m"], lambda x: movement.reshape(x, x.shape[::-1]), lambda x: x.reshape(x.shape[::-1])),
    "depth_to_space": (
        ["1 4 n m"],
        lambda x: movement.depth_to_space(x, 2, True),
        lambda x: x.reshape(2, 2, *x.shape[2:]).transpose(2, 0, 3, 1).reshape(1, 1, 2 * x.shape[2], 2 * x.shape[3]),
    ),
    "slice": (["n m"], lambda x: movement.sliced(x, 0, movement.slice_of(x.shape[0], 1, -1, 2)), lambda x: x[1:-1:2]),
    "slice_back": (
        ["n m"],
        lambda x: movement.sliced(x, 1, movement.slice_of(x.shape[1], 9, 0, -1)),
        lambda x: x[:, 9:0:-1],
    ),
    "flip": (["n m"], lambda x: movement.flip(x, [0, 1]), np.flip),
    "diagonal": (["n m"], lambda x: movement.diagonal(x, 1, [0, 1]), lambda x: np.diagonal(x, 1)),
    "triangle": (
        ["n m"],
        lambda x: movement.triangle(x, 1, True) + movement.eye(x.shape, 0, FLOAT32),
        lambda x: np.triu(x, 1) + np.eye(*x.shape, dtype="f"),
    ),
    "windows": (["n"], lambda x: movement.sliding_windows(x, (ONE * 3,), [0]), lambda x: sliding_window_view(x, 3)),
    "concatenate": (["n 2", "m 2"], lambda a, b: movement.concatenate([a, b, a], 0), lambda a, b: np.vstack([a, b, a])),
    "tile": (["n", "m"], lambda a, b: movement.tile(a, b.shape), lambda a, b: np.tile(a, len(b))),
    "repeat": (["n", "m"], lambda a, b: movement.repeat(a, 0, b.size), lambda a, b: np.repeat(a, len(b))),
    "roll": (["n m"], lambda x: movement.roll(x, [ONE * 7, -ONE]), lambda x: np.roll(x, (7, -1), (0, 1))),
    "pad": (
        ["n m"],
        lambda x: movement.pad(x, {0: (1, 2)}, 7),
        lambda x: np.pad(x, [(1, 2), (0, 0)], constant_values=7),
    ),
    "reflect": (
        ["n m"],
        lambda x: movement.extend(x, {1: (9, 2)}, "reflect"),
        lambda x: np.pad(x, [(0, 0), (9, 2)], "reflect"),
    ),
    "mean": (["n m"], lambda x: reduce.mean(x, [0]), lambda x: x.sum(0, keepdims=True) / len(x)),
    "norm": (["n m"], lambda x: reduce.norm(x, 3, [1]), lambda x: np.linalg.norm(x, 3, 1, keepdims=True)),
    "argmax": (
        ["n m"],
        lambda x: reduce.extreme_and_position(x, "maximum", [0, 1])[1],
        lambda x: x.argmax(keepdims=True),
    ),
    "cumsum": (["n m"], lambda x: reduce.scan(x, "add", 0), lambda x: x.cumsum(0)),
    "cumsum_of_rows": (["n 2 m"], lambda x: reduce.scan(x, "add", 2), lambda x: x.cumsum(2)),
    "products_after": (
        ["n m"],
        lambda x: reduce.scan(x, "mul", 1, True, True),
        lambda x: x[:, ::-1].cumprod(1)[:, ::-1] / x,
    ),
    "top_k": (["n m"], lambda x: top_positions(x, 0, 2, False), lambda x: x.argsort(0)[:2]),
    "matmul": (["2 n m", "m n"], contract.matmul, np.matmul),
    "einsum": (
        ["n m", "m 3", "n"],
        lambda *x: contract.einsum("ij,jk,i->k", x),
        lambda *x: np.einsum("ij,jk,i->k", *x),
    ),
    "softmax": (["n m"], lambda x: normalization.softmax(x, [1]), lambda x: softmax(x, 1)),
    "group_norm": (
        ["n 4 m"],
        lambda x: normalization.group_normalized(x, 2, 0.1, None, None)[0],
        lambda x: standardized(x.reshape(len(x), 2, 2, x.shape[2]), (2, 3)).reshape(x.shape),
    ),
    "attention": (
        ["1 2 n 4", "1 1 m 4", "1 1 m 2"],
        lambda *x: normalization.attention(*x, None, None, True),
        causal_attention,
    ),
    "convolution": (
        ["1 2 n m", "2 2 3 3"],
        lambda x, w: window.convolve(x, w, [Window(3, 2, 1, 1, 1)] * 2, 1),
        lambda x, w: convolved(x, w, 2),
    ),
    "transposed_by_taps": (["n 2 m", "2 2 3"], lambda x, w: convolve_transposed(x, w, [Window(3, 2)], 1), spread),
    "transposed_by_phases": (
        ["n 2 m"],
        lambda x: convolve_transposed(x, constant(TAPS), [Window(3, 2)], 1),
        lambda x: spread(x, TAPS),
    ),
    "max_pool": (
        ["n 1 m"],
        lambda x: window.pool(x, [Window(2, 2, rounds_up=True)], "maximum"),
        lambda x: windows_of(np.max, x, [(start, start + 2) for start in range(0, x.shape[2], 2)]),
    ),
    "average_pool": (
        ["n 1 m"],
        lambda x: window.average_pool(x, [PADDED], False),
        lambda x: windows_of(np.mean, x, [(middle - 1, middle + 2) for middle in range(x.shape[2])]),
    ),
    "adaptive_pool": (
        ["n m"],
        lambda x: window.adaptive_average_pool(x, [3]),
        lambda x: windows_of(np.mean, x, [(n * x.shape[1] // 3, -(-(n + 1) * x.shape[1] // 3)) for n in range(3)]),
    ),
    "take": (["n 3", "int m 2"], lambda x, at: indexing.take(x, at, 0), lambda x, at: x[at]),
    "take_last": (["n m"], lambda x: indexing.take(x, constant([-2, -1]), 1), lambda x: x[:, -2:]),
    "take_together": (
        ["n 2 m", "int m"],
        lambda x, at: indexing.take_together(x, {0: at, 2: at}),
        lambda x, at: x[at, :, at],
    ),
    "scatter": (["n m", "int n 3", "n 3"], lambda *x: indexing.scatter_along_axis(*x, 1, "add"), scattered),
    "resize": (
        ["n 3"],
        lambda x: resample.interpolate(x, 1, constant(np.float32([0, 1.5]))),
        lambda x: x @ np.float32([[1, 0], [0, 0.5], [0, 0.5]]),
    ),
    "grid_sample": (
        ["n 2 m", "n 3 1"],
        lambda x, grid: resample.sample(x, grid, "nearest", "border", True),
        nearest_samples,
    ),
    "recurrence": (["n m 1 2", "1 2 2", "m 2"], recurrence, plain_recurrence),
}


def check(model, reference, sizes, execute=interpret):
    operands = model.operands(sizes)
    with warnings.catch_warnings(action="ignore"):
        assert_same(model.run(operands, sizes, execute), reference(*operands))


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_at_several_sizes(name):
    operands, operator, reference = OPERATORS[name]
    model = SymbolicModel(operator, operands)
    for sizes in HINTS, *OTHER_SIZES:
        assert model.admits(sizes)
        check(model, reference, sizes)
    has_positions = any("int" in operand for operand in operands)  # which are out of range for the shortest axes
    for sizes in EDGE_SIZES:
        if model.admits(sizes) and not has_positions:
            check(model, reference, sizes)


@pytest.mark.parametrize("name", ["attention", "concatenate", "regroup", "cumsum"])
def test_compiled_kernels_take_other_sizes(name):
    operands, operator, reference = OPERATORS[name]
    model = SymbolicModel(operator, operands)
    for sizes in {"n": 37, "m": 50}, {"n": 1, "m": 3}, {"n": 2, "m": 0}:
        check(model, reference, sizes, run_compiled)


def test_winograd_tiles_for_any_image():
    w = floats(96, 96, 3, 3)
    hints = {"n": 21, "m": 22}
    model = SymbolicModel(
        lambda x: fastest_convolution(x, constant(w), [PADDED] * 2, 1), ["1 96 n m"], hints, target=PORTABLE
    )
    assert len(model.calls) > 2
    for sizes in {"n": 9, "m": 30}, {"n": 2, "m": 1}:
        assert model.admits(sizes)
        check(model, lambda x: convolved(x, w), sizes, run_compiled)


def test_sizes_that_must_agree_become_one():
    model = SymbolicModel(contract.matmul, ["2 n", "m 3"], {"n": 4, "m": 4})
    assert model.graph.sizes.hints == {"n": 4}
    assert not model.graph.sizes.requirements
    check(model, np.matmul, {"n": 7})


def test_a_size_that_is_broadcast_becomes_one():
    model = SymbolicModel(lambda a, b: a + b, ["n", "m"], {"n": 1, "m": 4})
    assert model.inputs[0].shape == (ONE,)
    check(model, np.add, {"m": 6})


def test_an_operator_that_needs_a_number_fixes_only_that_size():
    model = SymbolicModel(lambda x: x * (1 / fixed(x.shape[1])), ["n m"])
    assert model.inputs[0].shape == (index("n"), index(4))


def test_reading_beyond_an_operand_is_ruled_out():
    model = SymbolicModel(lambda x, at: indexing.take_along_axis(x, at, 1), ["n 2", "int m 2"])
    assert model.admits({"n": 3, "m": 3})
    assert not model.admits({"n": 3, "m": 4})
    with pytest.raises(tw.Error, match="too small"):
        SymbolicModel(lambda x, at: indexing.take_along_axis(x, at, 1), ["m 2", "int n 2"])


def test_sizes_that_disagree_at_their_hints_are_refused():
    with pytest.raises(tw.Error, match=r"the shapes \(n,\) and \(m,\) cannot be broadcast"):
        SymbolicModel(lambda a, b: a + b, ["n", "m"])
