"""What the passes make of a graph. Each model is also compared with ONNX Runtime."""

import itertools
import random

import numpy as np
import pytest
from exact_networks import check_exact_network

from tilewright.auto import layouts
from tilewright.graph.arena import lifetimes, plan_arena
from tilewright.ir.index import ONE, evaluate, index

from networks import agrees, check_network, model_of
from oracle import floats, same

RESIDUAL = """g (float[1, 3, 32, 32] x) => (float[1, 10] y) {
    a = Conv <pads = [1, 1, 1, 1]> (x, first)
    b = BatchNormalization (a, gain, bias, bias, variance)
    c = Relu (b)
    d = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (c)
    e = Conv <pads = [1, 1, 1, 1]> (d, second, bias)
    f = Add (e, d)
    h = Relu (f)
    i = Conv <pads = [1, 1, 1, 1]> (h, third, bias)
    j = Add (i, h)
    k = Relu (j)
    l = GlobalAveragePool (k)
    m = Flatten (l)
    y = Gemm <transB = 1> (m, dense)
}"""


def residual():
    filters = {"first": (32, 3, 3, 3), "second": (32, 32, 3, 3), "third": (32, 32, 3, 3), "dense": (10, 32)}
    return model_of(RESIDUAL, gain=(32,), bias=(32,), variance=abs(floats(32)) + 1, **filters)


def names(compiled):
    return [kernel._executable.program.name for kernel in compiled.kernels]


def test_layouts_are_chosen_across_the_graph():
    across, alone = agrees(residual()), agrees(residual(), layouts="operator")
    assert across.report.layout_conversions <= 1
    assert across.kernels[-3].program.arguments[0].shape[-1].constant == 32
    assert all(kernel.program.arguments[-1].shape[0].constant != 3 for kernel in across.kernels)
    assert alone.report.layout_conversions != 1 or alone.kernels[-3].program.arguments[0].shape[0].constant == 32


def test_epilogues_residuals_and_batch_normalization_leave_no_kernels():
    compiled = agrees(residual())
    found = [name for name in names(compiled) if name != "convert"]
    assert len(found) == 6
    assert found[:3] == ["conv_batchnormalization_relu", "maxpool", "conv_add_relu"]


@pytest.mark.parametrize("batch, side, pads", [(1, 23, [0, 2, 1, 0]), (4, 12, [1, 1, 1, 1])])
def test_a_wide_convolution_saves_multiplications(batch, side, pads):
    node = f"y = Conv <pads = {pads}> (x, f, bias)"
    text = f"g (float[{batch}, 128, {side}, {side}] x) => (float[n, c, h, w] y) {{ {node} }}"
    compiled = agrees(model_of(text, f=(128, 128, 3, 3), bias=(128,)))
    shapes = ([n.constant for n in buffer.shape] for kernel in compiled.kernels for buffer in kernel.program.inputs)
    assert [4, 4, 128, 128] in shapes, "the weights are transformed"


def test_a_transformer_layer_in_old_operators():
    text = """g (float[1, 96, 64] x) => (float[1, 96, 64] y) {
        middle = ReduceMean <axes = [-1]> (x)
        centered = Sub (x, middle)
        squares = Pow (centered, two)
        variance = ReduceMean <axes = [-1]> (squares)
        padded = Add (variance, half)
        deviation = Sqrt (padded)
        n = Div (centered, deviation)
        size = Shape (x)
        rows = Slice (size, zero, pair)
        heads = Concat <axis = 0> (rows, split)
        q0 = MatMul (n, wq)
        q1 = Reshape (q0, heads)
        q2 = Transpose <perm = [0, 2, 1, 3]> (q1)
        q = Mul (q2, half)
        n1 = Reshape (n, heads)
        k = Transpose <perm = [0, 2, 3, 1]> (n1)
        v = Transpose <perm = [0, 2, 1, 3]> (n1)
        scores = MatMul (q, k)
        weights = Softmax <axis = 3> (scores)
        c0 = MatMul (weights, v)
        c1 = Transpose <perm = [0, 2, 1, 3]> (c0)
        c = Reshape (c1, size)
        h = MatMul (c, wq)
        g0 = Div (h, two)
        g1 = Erf (g0)
        g2 = Add (g1, half)
        y = Mul (h, g2)
    }"""
    numbers = {"two": np.float32(2), "half": np.float32(0.5), "zero": [0], "pair": [2], "split": [4, -1]}
    compiled = agrees(model_of(text, 11, wq=(64, 64), **numbers))
    assert [name.split("_")[:2] for name in names(compiled)] == [
        ["reducemean", "sub"], ["matmul", "mul"], ["matmul", "softmax"], ["matmul", "div"]
    ]  # fmt: skip
    assert "holds only one strip" in " ".join(compiled.kernels[2].report.notes)


def test_dead_equal_and_constant_nodes_cost_nothing():
    text = """g (float[40, 90] x) => (float[40, 90] y) {
        unused = MatMul (x, w)
        folded = MatMul (w, w)
        a = MatMul (x, folded)
        b = MatMul (x, folded)
        there = Transpose (b)
        back = Transpose (there)
        y = Mul (a, back)
    }"""
    assert names(agrees(model_of(text, w=(90, 90)))) == ["matmul_mul"]


def test_equal_kernels_are_compiled_once_and_share_room(home):
    layers = "\n".join(f"p{n} = MatMul (x{n}, w{n})\nx{n + 1} = Tanh (p{n})" for n in range(6))
    text = f"g (float[32, 64] x0) => (float[32, 64] x6) {{ {layers} }}"
    compiled = agrees(model_of(text, **{f"w{n}": (64, 64) for n in range(6)}))
    assert len({kernel.source for kernel in compiled.kernels}) == 1
    assert len(list(home.glob("kernels/*"))) == 4, "its offers and its code, and the model's runner and index"
    assert compiled.report.arena_bytes == 2 * 32 * 64 * 4


def test_a_jitted_function_lays_out_its_temporaries():
    def twice(X, V, W, Y):
        T = np.empty((32, 9, 9, 32), X.dtype)
        for o, y, x, n in np.ndindex(T.shape):
            T[o, y, x, n] = sum(X[n, y, x, c] * V[c, o] for c in range(2))
        for y, x, n in np.ndindex(T.shape[1:]):
            for o in range(32):
                Y[y, x, n, o] = sum(T[o, y, x, n] * W[k, o] for k in range(4))

    kernel = same(twice, floats(32, 9, 9, 2), floats(2, 32), floats(4, 32), floats(9, 9, 32, 32), fusion="none")
    assert 's.transpose("T", [1, 2, 3, 0])' in kernel.report.trace


def test_an_entangled_graph_is_solved_with_small_tables(monkeypatch):
    monkeypatch.setattr(layouts, "_MAX_TABLE", 4)
    assert agrees(residual()).report.layout_conversions <= 1


def test_short_rows_are_not_worth_two_transposes():
    text = "g (float[4096, 16] x) => (float[4096, 16] y) { y = LayerNormalization (x, gain, bias) }"
    assert agrees(model_of(text, gain=(16,), bias=(16,))).report.layout_conversions == 0


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("length", [0, 1, 7, 100])
def test_values_that_are_alive_together_do_not_overlap(seed, length):
    draw = random.Random(seed)
    lives = lifetimes([draw.sample(range(30), 2) for _ in range(25)])
    n = index("n")
    symbolic = {key: draw.choice([ONE, n, n * n // 50]) * draw.randrange(100) for key in lives}
    planned, size = plan_arena(symbolic, lives, lambda size: evaluate(size, {"n": 7}), lambda offset: offset)
    sizes, offsets = ({key: evaluate(each[key], {"n": length}) for key in lives} for each in (symbolic, planned))
    total = evaluate(size, {"n": length})
    rooms = {key: set(range(offsets[key], offsets[key] + sizes[key])) for key in lives}
    assert all(offsets[key] % 64 == 0 and offsets[key] + sizes[key] <= total for key in lives)
    assert not any(rooms[a] & rooms[b] and set(lives[a]) & set(lives[b]) for a, b in itertools.combinations(lives, 2))


@pytest.mark.parametrize("seed", range(16))
def test_a_random_model(seed):
    check_network(seed)


@pytest.mark.parametrize("seed", range(4))
def test_a_random_model_bit_for_bit(seed):
    check_exact_network(seed)


@pytest.mark.parametrize("seed", range(100, 104))
def test_a_random_model_on_the_simulated_gpu(seed):
    check_network(seed, target="cuda", simulate=True)
