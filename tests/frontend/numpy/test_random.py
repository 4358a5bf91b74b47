"""Kernels give the streams of NumPy's and Python's generators, and leave the generators as CPython would."""

import copy
import random
import threading
from functools import partial

import numpy as np
import pytest

import tilewright as tw
from tilewright.ir.interpreter import interpret

from oracle import assert_same, define, floats

BOTH = """random() | random((2, 2)) | standard_normal() | standard_normal(3) | standard_exponential(2) | normal(1, s)
| normal(x, 2.0) | normal(size=n) | uniform(-1, s, 2) | exponential(s) | gamma(s, 2) | gamma(0.3, size=9)
| beta(s, 3, 2) | beta(0.5, 0.5) | chisquare(3)
| laplace() | triangular(0, 1, s) | poisson(s) | poisson(50, 2) | binomial(n, 0.3, 4)
| binomial(900, 0.5) | geometric(0.2) | standard_t(4) | negative_binomial(3, 0.5) | permutation(n) | permutation(x)
| choice(n) | choice(x) | choice(x, 2) | choice(n, 2, replace=False) | choice(3, 2, p=[0.5, 0.2, 0.3])
| dirichlet(x * x) | multinomial(n, [0.5, 0.5], 2) | shuffle(x) or 0 | shuffle(m) or 0"""
INTEGERS = "{0}(n) | {0}(-3, 2**40, 2) | {0}(1, n, dtype=np.int32) | {0}(0, 200, 5, np.uint8) | {0}([1, 2], 9) | {0}(1)"
CALLS = {
    np.random.default_rng: f"""{BOTH} | {INTEGERS.format("integers")} | integers(0, n, endpoint=True) | wald(1, s)
    | random(2, np.float32) | standard_normal(dtype=np.float32) | lognormal() | zipf(s) | permuted(m, axis=1)""",
    np.random.RandomState: f"""{BOTH} | {INTEGERS.format("randint")} | randn(3) | rand() | seed(n) or 0
    | rand(1, 2) | randn()""",
    random.Random: """random() | uniform(1, s) | gauss(0, s) | randint(1, n) | randrange(2**40) | randrange(9, 0, -2)
    | getrandbits(40) | choice(x) | shuffle(x) or 0 | expovariate(s) | betavariate(s, 1) | normalvariate() | gauss()
    | seed(n) or 0 | gauss() | gauss() | gauss()""",
}


def state_of(generator):
    if isinstance(generator, random.Random):
        return generator.getstate()
    return repr(generator.bit_generator.state if hasattr(generator, "bit_generator") else generator.get_state()[2:])


def check_stream(compiled, function, generator, *args):
    theirs = copy.deepcopy((generator, *args))
    assert_same((compiled(generator, *args), *args), (function(*theirs), *theirs[1:]), exact=True)
    assert state_of(generator) == state_of(theirs[0])


@pytest.mark.parametrize("make", CALLS, ids=["Generator", "RandomState", "Random"])
def test_every_method_gives_the_same_stream(make):
    calls = ", ".join(f"g.{call.strip()}" for call in CALLS[make].split("|"))
    function = define(f"def draws(g, n, s, x, m):\n    return {calls}")
    args = make(1), 5, 2.5, floats(4, dtype=np.float64), floats(3, 2)
    check_stream(partial(interpret, tw.parse(str(tw.program(function, *args)))), function, *args)
    kernel = tw.jit(function)
    for _ in range(20):
        check_stream(kernel, function, *args)


def test_normal_numbers_from_the_wedges_and_the_tail():
    def noise(g):
        return g.standard_normal(200_000)

    for bits in np.random.PCG64(4), np.random.MT19937(4):
        check_stream(tw.jit(noise), noise, np.random.Generator(bits))


def test_draws_keep_their_order_and_none_is_dropped():
    def walk(first, second, out):
        for j in range(out.shape[1]):
            for i in range(out.shape[0]):
                first.random()
                out[i, j] = second.integers(9) if first.random() < 0.5 else -1
        while second.random() < 0.9:
            pass

    ours, theirs = np.random.default_rng(0), np.random.default_rng(0)
    tw.jit(walk)(ours, ours, got := np.zeros((300, 200)))
    walk(theirs, theirs, expected := np.zeros((300, 200)))
    assert (got == expected).all()
    assert state_of(ours) == state_of(theirs)


def test_global_and_local_generators():
    shared = np.random.default_rng(2)

    def mixed(seed):
        np.random.seed(seed)
        random.seed(seed)
        total = np.random.randn() + random.random() + 0 * shared.random()
        for i in range(3):
            total += np.random.default_rng(seed + i).normal() + random.Random(i).random()
        return total

    expected = mixed(7), np.random.randn(), random.random()
    assert (tw.jit(mixed, strict=True)(7), np.random.randn(), random.random()) == expected
    assert shared.random() == np.random.default_rng(2).random(3)[2]


def test_threads_share_a_generator_and_errors_release_it():
    @tw.jit
    def noise(g, scale):
        return g.normal(0.0, scale, 5000)

    g = np.random.default_rng(3)
    with pytest.raises(ValueError, match="scale < 0"):
        noise(g, -1.0)
    parts = []
    threads = [threading.Thread(target=lambda: parts.extend(noise(g, 1.0) for _ in range(9))) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (np.sort(parts, None) == np.sort(np.random.default_rng(3).normal(size=27 * 5000))).all()
