"""Chains of reductions keep no whole intermediate array, however they are written and on every target."""

from dataclasses import replace

import attention
import numpy as np
import pytest

import tilewright as tw
from benchmarks import kernels
from tilewright.auto.context import Planner
from tilewright.auto.fusion.temporaries import room_for
from tilewright.auto.options import DEFAULTS, Options
from tilewright.auto.rules import apply_rules, default_schedule
from tilewright.ir.node import find
from tilewright.ir.stmt import Loop
from tilewright.targets.chips import CHIPS
from tilewright.targets.cpu import CPUS
from tilewright.targets.host import host_target

from gpus import on_gpu
from networks import agrees, model_of
from oracle import check, floats

_HOST = host_target()
SMALL_CACHES = replace(
    _HOST, levels=(replace(_HOST.levels[0], capacity=2048), replace(_HOST.levels[1], capacity=16384), *_HOST.levels[2:])
)


def scheduled(function, args, target=SMALL_CACHES, options=DEFAULTS, decisions=None, **flags):
    planner = Planner(tw.Schedule(tw.program(function, *args, **flags)), target, frozenset(), options, decisions or {})
    return planner, apply_rules(planner)


def is_online(plan):
    return any(step.name == "merge_reductions" for step in plan.trace)


def products(notes):
    return sum("with rows over" in note for note in notes)


@pytest.mark.parametrize("function", attention.SPELLINGS, ids=lambda function: function.__name__)
def test_every_spelling_keeps_one_tile_of_scores(function):
    args = attention.arguments(20, 150, 8)
    planner, plan = scheduled(function, args)
    assert is_online(plan)
    assert products(plan.notes) >= (1 if function in (attention.log_sum_exp, attention.cross_entropy) else 2)
    scores = [name for name, b in plan.program.buffers.items() if planner.bytes(b) == args[3].nbytes and name != "bias"]
    assert all(room_for(planner, name) < args[3].nbytes / 4 for name in scores)
    check(tw.build(plan.program), function, *args)


def test_strict_and_the_options_and_the_tuner_turn_it_off():
    function, args = attention.normalized_first, attention.arguments(20, 150, 8)
    assert not is_online(scheduled(function, args, strict=True)[1])
    assert not is_online(scheduled(function, args, options=Options(fusion="none"))[1])
    assert not is_online(scheduled(function, args, decisions={"scores.key tile": 0})[1])


def test_short_rows_stay_whole():
    _, plan = scheduled(attention.normalized_first, attention.arguments(200, 128, 16), _HOST)
    assert not is_online(plan) and any("runs in strips" in note for note in plan.notes)


def half_attention(q, k, v, bias):
    scores = q.astype(np.float32) @ k.astype(np.float32).T / 4 + bias
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    rounded = (weights / weights.sum(-1, keepdims=True)).astype(np.float16)
    return (rounded.astype(np.float32) @ v.astype(np.float32)).astype(np.float16)


def halves(keys):
    *operands, bias = attention.arguments(40, keys, 16)
    return *(operand.astype(np.float16) for operand in operands), bias


def test_a_gpu_runs_attention_as_one_kernel_on_tensor_cores():
    kernel = on_gpu(half_attention, *halves(300))
    assert (kernel.counts["launches"], kernel.counts["stored_bytes"]) == (1, 40 * 16 * 2)
    assert "mma_float16" in kernel.report.intrinsics and not any("register tiles" in n for n in kernel.report.notes)


def layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


@pytest.mark.parametrize("shape", [(30, 200), (200,)])
def test_a_gpu_normalizes_rows_in_one_kernel(shape):
    assert on_gpu(layer_norm, floats(*shape)).counts["launches"] == 1


def test_an_accelerator_keeps_long_rows_on_the_chip():
    args = halves(2100)
    kernel = tw.jit(half_attention, target="davinci", simulate=True).compile(*args)
    check(kernel, half_attention, *args)
    assert kernel.report.traffic["UB->GM"] == 40 * 16 * 2 and products(kernel.report.notes) == 2


def test_a_tpu_keeps_long_rows_on_the_chip():
    args = [tw.Tensor(shape, np.float32) for shape in ((512, 16), (20000, 16), (20000, 16), (512, 20000))]
    _, plan = scheduled(attention.normalized_last, args, CHIPS["tpu"]())
    assert is_online(plan) and products(plan.notes) == 2


def test_a_model_fuses_a_chain_of_any_length_as_a_function_does():
    def function(q, k, v, w):
        return np.maximum(np.maximum(q @ k, 0) @ v, 0) @ w

    shapes = {"q": (200, 16), "k": (16, 128), "v": (128, 16), "w": (16, 16)}
    inputs = ", ".join(f"float{list(shape)} {name}" for name, shape in shapes.items())
    body = "a = MatMul (q, k)  b = Relu (a)  c = MatMul (b, v)  d = Relu (c)  y = MatMul (d, w)"
    (kernel,) = agrees(model_of(f"g ({inputs}) => (float[200, 16] y) {{ {body} }}")).kernels
    _, plan = scheduled(function, [floats(*shape) for shape in shapes.values()], _HOST)
    for notes in kernel.report.notes, plan.notes:
        assert sum("runs in strips" in note for note in notes) == 1 and products(notes) == 3


@pytest.mark.parametrize("operator", ["Softmax (x)", "LayerNormalization (x, gain)"])
def test_a_model_normalizes_a_single_row_in_one_kernel(operator):
    model = model_of(f"g (float[1, 200] x) => (float[1, 200] y) {{ y = {operator} }}", gain=floats(200))
    (kernel,) = agrees(model, target="cuda", simulate=True).kernels
    assert kernel.source.count("__global__") == 1


def test_the_mean_of_a_cross_entropy_stores_no_logits():
    body = "logits = MatMul (x, w)  y = SoftmaxCrossEntropyLoss <ignore_index = 3> (logits, labels)"
    model = model_of(f"g (float[100, 8] x, int64[100] labels) => (float y) {{ {body} }}", w=(8, 500))
    compiled = agrees(model, {"x": floats(100, 8), "labels": np.arange(100) * 3})
    assert any("runs in strips" in note for kernel in compiled.kernels for note in kernel.report.notes)


def test_a_loop_over_heads_keeps_one_tile_and_reduces_it_along_its_rows():
    def heads(q, k, v, out):
        for h in range(len(q)):
            scores = q[h] @ k[h].T
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            out[h] = (weights / weights.sum(-1, keepdims=True)) @ v[h]

    args = floats(30, 20, 8), floats(30, 150, 8), floats(30, 150, 8), floats(30, 20, 8)
    _, plan = scheduled(heads, args)
    assert is_online(plan) and not any("at the same time" in line for line in plan.alternatives)
    check(tw.build(plan.program), heads, *args)


def test_few_heads_share_the_threads_with_their_strips():
    program = tw.program(kernels.attention, *(tw.Tensor((5, 326, 128)) for _ in range(4)))
    scheduled = default_schedule(program, replace(CPUS["znver5"], threads=2)).program
    assert any(
        loop.kind == "parallel" and loop.names[0] == "head" and len(loop.axes) == 2 for loop in find(Loop, scheduled)
    )


@pytest.mark.parametrize("group", [1, 3])
def test_one_query_on_an_open_number_of_keys_forks_once(group):
    model = tw.load_onnx(
        model_of(f"""g (float[{3 * group}, 1, 32] q, float[3, 1, n, 32] k) => (float[{3 * group}, 1, 32] y) {{
            repeats = Constant <value = int64[4] {{1, {group}, 1, 1}}> ()
            shape = Constant <value = int64[3] {{{3 * group}, -1, 32}}> ()
            wide = Expand (k, repeats)
            keys = Reshape (wide, shape)
            columns = Transpose <perm = [0, 2, 1]> (keys)
            scores = MatMul (q, columns)
            weights = Softmax (scores)
            y = MatMul (weights, keys)
        }}""")
    )
    q = floats(3 * group, 1, 32)
    compiled = model.compile({"q": q, "k": floats(3, 1, 1000, 32)}, dynamic=True)
    assert [kernel.source.count("->parallel_for") for kernel in compiled.kernels] == [1]
    for count in 1, 17, 1500:
        k = floats(3, 1, count, 32)
        keys = k[:, 0].repeat(group, 0)
        weights = np.exp(q @ keys.swapaxes(1, 2))
        expected = weights / weights.sum(-1, keepdims=True) @ keys
        np.testing.assert_allclose(compiled({"q": q, "k": k})[0], expected, atol=1e-4)
