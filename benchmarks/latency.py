"""How long the first call takes, with and without the cache, and what a call costs by itself."""

import multiprocessing
import os
import statistics
import tempfile
import time
import timeit

import numpy as np

import tilewright as tw
from benchmarks import kernels


def _first_call(home):
    os.environ["TILEWRIGHT_HOME"] = home
    a, b, c = (np.ones((512, 512), np.float32) for _ in range(3))
    start = time.perf_counter()
    tw.jit(kernels.matmul)(a, b, c)
    return time.perf_counter() - start


def _in_new_process(home):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_first_call, [home])


def measure():
    """(what, seconds, the most that it should take)."""
    cold, cached = [], []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as home:
            cold.append(_in_new_process(home))
            cached.append(_in_new_process(home))
    names = {"f": tw.jit(kernels.matmul), **{name: np.ones((1, 1), np.float32) for name in "abc"}}
    call = min(timeit.repeat("f(a, b, c)", globals=names, number=100_000, repeat=5)) / 100_000
    yield "first call of a 512 x 512 matmul", statistics.median(cold), 1.5
    yield "the same from the cache, in a new process", statistics.median(cached), 0.1
    yield "a call of a 1 x 1 matmul", call, 2e-6
