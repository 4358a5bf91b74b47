"""Several callers share the pool's threads."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

import numpy as np
import pytest

import tilewright as tw
from tilewright.runtime.compiler import find_compiler
from tilewright.runtime.loading import load_image

Task = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_int)


class Request(ctypes.Structure):
    _fields_ = (("parallel_for", ctypes.c_void_p), ("threads", ctypes.c_int), ("while_waiting", ctypes.c_void_p))


def test_two_callers_get_half_of_the_threads_each():
    native = files("tilewright.runtime") / "native"
    image = find_compiler().build((native / "pool.c").read_text(), [f"-I{native}", "-pthread"])
    pool = load_image(image, "the pool", ctypes.CDLL)
    both, everyone = threading.Barrier(2, timeout=60), threading.Barrier(8, timeout=60)
    turn = threading.Semaphore()

    def parallel_for(count, task):
        pool.tw_parallel_for(ctypes.byref(Request(threads=8)), ctypes.c_int64(count), Task(task), None)

    def call(_):
        numbers = set()

        def task(_, first, stop, thread):
            if thread not in numbers:
                numbers.add(thread)
                if not thread:
                    turn.release()
                everyone.wait()
            return 0

        parallel_for(2, lambda *_: 0)
        both.wait()
        turn.acquire()
        parallel_for(100, task)
        both.wait()
        pool.tw_pause_jobs()
        return numbers

    with ThreadPoolExecutor(2) as callers:
        assert list(callers.map(call, range(2))) == [{0, 1, 2, 3}] * 2


@pytest.mark.parametrize("threads", [2, 7])
def test_callers_that_come_and_go_get_their_own_results_and_errors(threads, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_THREADS", str(threads))
    x = np.arange(300_000.0)
    gather = tw.jit(lambda x, order: np.sqrt(x[order])).compile(x, np.arange(len(x)))

    def call(seed):
        order = np.roll(np.arange(len(x)), seed)
        assert np.array_equal(gather(x, order), np.sqrt(order))
        order[seed * 997] = len(x)
        with pytest.raises(IndexError):
            gather(x, order)

    for count in 2, 3, 9:
        with ThreadPoolExecutor(count) as callers:
            list(callers.map(call, range(40)))
