"""The distributions of the random operators, and what is new or the same between nodes, readers and runs."""

import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw

from networks import model_of

COUNT = 1 << 16
PAIR = """g () => (float[8] seeded, float[8] free) {
    seeded = RandomUniform <shape = [8], seed = 3.0> ()
    free = RandomUniform <shape = [8]> ()
}"""


def run(text, feeds=None, **options):
    return tw.load_onnx(model_of(text, 22), **options).run(None, feeds or {})


def assert_uniform(fractions):
    """Kolmogorov and Smirnov's test, at a level of 0.001."""
    ordered = np.sort(fractions.ravel())
    assert np.abs(ordered - np.linspace(0, 1, ordered.size)).max() < 1.95 / math.sqrt(ordered.size)


@pytest.mark.parametrize(("kind", "code"), [("float", 1), ("double", 11)])
def test_distributions_and_independence(kind, code):
    text = f"""g () => ({kind}[] a, {kind}[] b, {kind}[] c) {{
        a = RandomUniform <shape = [256, 256], dtype = {code}, low = -1.0, high = 3.0, seed = 1.0> ()
        b = RandomUniform <shape = [256, 256], dtype = {code}, low = -1.0, high = 3.0, seed = 1.0> ()
        c = RandomNormalLike <mean = 2.0, scale = 0.5, seed = 1.0> (a)
    }}"""
    model = tw.load_onnx(model_of(text))
    samples = []
    for a, b, c in (model.run(None, {}) for _ in range(2)):
        samples += (a + 1) / 4, (b + 1) / 4, np.vectorize(math.erfc)((2 - c) * math.sqrt(2)) / 2
    for sample in samples:
        assert_uniform(sample)
    shifted = [np.roll(sample, shift) for sample in samples for shift in (0, 1, 256)]
    correlations = np.corrcoef(np.reshape(shifted, (-1, COUNT))) - np.eye(len(shifted))
    assert np.abs(correlations).max() < 4.5 / math.sqrt(COUNT)


@pytest.mark.parametrize(("kind", "code"), [("float16", 10), ("bfloat16", 16)])
def test_rounding_never_reaches_the_upper_limit(kind, code):
    (y,) = run(f"g () => ({kind}[] y) {{ y = RandomUniform <shape = [{COUNT}], dtype = {code}, seed = 0.0> () }}")
    y = y.astype(float)
    assert 0 <= y.min() < y.max() < 1
    assert abs(y.mean() - 0.5) < 0.005


def test_only_a_seed_repeats_the_runs():
    model = tw.load_onnx(model_of(PAIR))
    first = np.array([model.run(None, {}) for _ in range(3)])
    for other in tw.load_onnx(model_of(PAIR)), pickle.loads(pickle.dumps(model)):
        second = np.array([other.compile({})({}) for _ in range(3)])
        np.testing.assert_array_equal(first[:, 0], second[:, 0])
        assert len({row.tobytes() for row in [*first[:, 0], *first[:, 1], *second[:, 1]]}) == 9


def test_threads_get_different_runs():
    model = tw.load_onnx(model_of(PAIR))
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(lambda _: model.run(None, {}), range(100)))
    assert len({row.tobytes() for outputs in runs for row in outputs}) == 200


def test_a_gpu_draws_the_same_numbers():
    cpu, gpu = tw.load_onnx(model_of(PAIR)), tw.load_onnx(model_of(PAIR), target="cuda", simulate=True)
    for _ in range(3):
        np.testing.assert_array_equal(cpu.run(None, {})[0], gpu.run(None, {})[0])


def test_all_readers_see_the_same_numbers():
    negated, turned = run("""g () => (float[] negated, float[] turned) {
        x = RandomNormal <shape = [67, 45]> ()
        negated = Neg (x)
        turned = Transpose (x)
    }""")
    np.testing.assert_array_equal(-negated, turned.T)


def test_each_step_of_a_loop_draws_again():
    text = """g () => (float[3, 4] y) {
        y = Loop (steps, "") <body = step (int64 n, bool goes) => (bool again, float[4] row) {
            again = Identity (goes)
            row = RandomNormal <shape = [4], seed = 1.0> ()
        }>
    }"""
    assert np.unique(tw.load_onnx(model_of(text, steps=3)).run(None, {})).size == 12


def test_a_random_condition_is_decided_in_each_run():
    text = """g () => (float[2] y) {
        toss = RandomUniform <shape = [1], seed = 2.0> ()
        coin = Less (toss, half)
        y = If (coin) <
            then_branch = heads () => (float[2] a) { a = RandomUniform <shape = [2], low = 1.0, high = 2.0> () },
            else_branch = tails () => (float[2] b) { b = RandomUniform <shape = [2]> () }>
    }"""
    model = tw.load_onnx(model_of(text, half=np.float32(0.5)))
    assert 70 < sum(model.run(None, {})[0][0] >= 1 for _ in range(200)) < 130


def test_a_random_shape():
    text = """g () => (float[] y, float[1] size) {
        size = RandomUniform <shape = [1], high = 9.0, seed = 1.0> ()
        shape = Cast <to = 7> (size)
        y = ConstantOfShape (shape)
    }"""
    model = tw.load_onnx(model_of(text))
    runs = [model.run(None, {}) for _ in range(12)]
    assert all(len(y) == int(size[0]) for y, size in runs)
    assert len({len(y) for y, _ in runs}) > 3


def test_a_random_step_is_refused():
    with pytest.raises(tw.Error, match=r"the node y: it would need random numbers"):
        run("""g () => (float[] y) {
            step = RandomUniform <low = 1.0, high = 2.0, shape = [1]> ()
            y = Range (step, step, step)
        }""")
