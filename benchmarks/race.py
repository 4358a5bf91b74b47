"""Timing a case and its peers in turns.

Every contender has a process of its own, which is suspended while another one runs. Otherwise the idle threads
of one library would spin on the cores that the next one needs.
"""

import multiprocessing
import os
import signal
import statistics
import time
from contextlib import ExitStack, contextmanager

import numpy as np

from benchmarks.cases import SUITES

OURS = "tilewright"
TURNS = 9
TURN_SECONDS = 0.05


def _contend(connection, suite, name, contender):
    case = SUITES[suite][name]
    args = case.arguments(np.random.default_rng(1))
    originals = [(array, array.copy()) for array in args if case.restore and isinstance(array, np.ndarray)]
    call = case.peers.get(contender, case.ours)(*args)
    connection.send(np.array(case.compared(np.asarray(call()))))
    while connection.recv():
        times = []
        while sum(times) < TURN_SECONDS:
            for array, original in originals:
                np.copyto(array, original)
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        connection.send(statistics.median(times))


@contextmanager
def _contender(*identity):
    """The contender's result, and a function that gives it a turn and returns its time."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_contend, args=(theirs, *identity))
    process.start()
    theirs.close()

    def answer():
        reply = ours.recv()
        os.kill(process.pid, signal.SIGSTOP)
        return reply

    def turn():
        os.kill(process.pid, signal.SIGCONT)
        ours.send(True)
        return answer()

    try:
        yield answer(), turn
    finally:
        process.kill()
        process.join()


def check_close(ours, theirs):
    for other in theirs:
        tolerance = {np.float32: 1e-4, np.float64: 1e-10}.get(other.dtype.type, 0) * np.abs(other).max()
        np.testing.assert_allclose(ours.reshape(other.shape), other, rtol=0, atol=tolerance)


def race(suite, name):
    """The median seconds of a call, by contender. Raises if the results differ."""
    with ExitStack() as stack:
        names = [OURS, *SUITES[suite][name].peers]
        results, turns = zip(*(stack.enter_context(_contender(suite, name, who)) for who in names), strict=True)
        (getattr(SUITES[suite][name], "check", None) or check_close)(results[0], results[1:])
        times = [[turn() for turn in turns] for _ in range(TURNS)]
    return dict(zip(names, np.median(times, axis=0), strict=True))
