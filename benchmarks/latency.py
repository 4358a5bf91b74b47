"""How long the first call takes, with and without the cache, and what a call costs by itself."""

import multiprocessing
import os
import statistics
import tempfile
import time
import timeit

import numpy as np

from benchmarks import kernels
from tilewright import jit
from tilewright.targets.host import thread_count

_SPACED_CALLS = 500


def _first_call(home):
    os.environ["TILEWRIGHT_HOME"] = home
    a, b, c = (np.ones((512, 512), np.float32) for _ in range(3))
    start = time.perf_counter()
    jit(kernels.matmul)(a, b, c)
    return time.perf_counter() - start


def _in_new_process(function, *args):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, args)


def _cpu_time_of_spaced_calls(threads):
    """For each of many small parallel calls that come 2 ms apart."""
    os.environ["TILEWRIGHT_THREADS"] = str(threads)
    matmul, (a, b, c) = jit(kernels.matmul), (np.ones((128, 128), np.float32) for _ in range(3))
    matmul(a, b, c)
    time.sleep(0.5)  # NumPy's own threads spin for a while after they start
    start = time.process_time()
    for _ in range(_SPACED_CALLS):
        matmul(a, b, c)
        time.sleep(0.002)
    return (time.process_time() - start) / _SPACED_CALLS


def measure():
    """(what, seconds, the most that it should take)."""
    cold, cached = [], []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as home:
            cold.append(_in_new_process(_first_call, home))
            cached.append(_in_new_process(_first_call, home))
    names = {"f": jit(kernels.matmul), **{name: np.ones((1, 1), np.float32) for name in "abc"}}
    call = min(timeit.repeat("f(a, b, c)", globals=names, number=100_000, repeat=5)) / 100_000
    yield "first call of a 512 x 512 matmul", statistics.median(cold), 1.5
    yield "the same from the cache, in a new process", statistics.median(cached), 0.1
    yield "a call of a 1 x 1 matmul", call, 2e-6
    alone, together = (_in_new_process(_cpu_time_of_spaced_calls, threads) for threads in (1, thread_count()))
    yield "CPU time of a 128 x 128 matmul every 2 ms (the limit is twice one thread's)", together, 2 * alone
