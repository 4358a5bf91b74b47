"""Signal handlers run during a kernel, and one that raises stops it."""

import os
import subprocess
import sys

import pytest

PRELUDE = """
import os, signal, sys, threading, time
import numpy as np, tilewright as tw

def orbit(x):
    while x != 0:
        x = 3.9 * x * (1 - x)
    return x

def orbits(X):
    for i in range(len(X)):
        X[i] = orbit(X[i])

def waves(X, rounds):
    for i in range(len(X)):
        for j in range(rounds[i]):
            X[i] = np.cos(X[i]) ** X[i]

def soon(number=signal.SIGINT):
    threading.Timer(0.05, os.kill, [os.getpid(), number]).start()

def stops(kernel, *args):
    soon()
    try:
        kernel(*args)
    except KeyboardInterrupt:
        return
    raise SystemExit("it was not interrupted")

def stops_parallel_loops():
    kernel, X = tw.jit(waves), np.full(1 << 14, 0.5)
    assert "parallel_for(" in kernel.compile(X, np.ones(len(X), int)).source
    for endless in slice(None), 0, -1:
        rounds = np.full(len(X), 50)
        rounds[endless] = 1 << 60
        stops(kernel, X, rounds)
    X[:] = 0
    kernel(X, np.ones(len(X), int))
    assert (X == 1).all()
"""

CASES = {
    "serial": """
kernel = tw.jit(orbit)
kernel(0.0)
for _ in range(2):
    stops(kernel, 0.3)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # as a notebook does before each cell
    assert kernel(0.0) == 0
if not os.fork():
    stops(kernel, 0.3)
    os._exit(0)
assert os.wait()[1] == 0
""",
    "pool": "stops_parallel_loops()",
    "openmp": """
import torch
tw.jit(orbits)(torch.zeros(3))
stops_parallel_loops()
assert (torch.ones(500, 500) @ torch.ones(500, 500) == 500).all()
""",
    "handlers that return": """
def until(flags, X):
    for i in range(len(X)):
        while np.sin(X[i]) < 2 and X[i] < flags[0]:
            X[i] += 1

kernel, small, seen = tw.jit(until), tw.jit(orbit), []
signal.signal(signal.SIGINT, lambda *_: seen.append((time.monotonic(), small(0.0))))
small(0.0)
limit = np.array([1e3])
while not seen or seen[0][0] > ended - 0.01:  # until a handler has run well before the end of a call
    seen.clear()
    limit *= 4
    kernel.compile(limit, X := np.zeros(64))
    soon()
    kernel(limit, X)
    ended = time.monotonic()
    time.sleep(0.06)
    assert (X == limit).all()
""",
    "another thread": """
kernel = tw.jit(orbit)
kernel(0.0)
thread = threading.Thread(target=kernel, args=[0.3], daemon=True)
thread.start()
stops(kernel, 0.3)
time.sleep(0.3)
assert thread.is_alive()
""",
    "calls": """
def shuffled(rng, X):
    while X[0, 0] < 2:
        X[0].partition(rng.integers(9))
        X[...] = np.sort(-np.sort(X))

kernel, small, rng, X = tw.jit(shuffled), tw.jit(orbit), np.random.default_rng(0), np.random.rand(64, 999)
assert "parallel_for(" in kernel.compile(rng, X).source
small(0.0)

def reenter(*_):
    assert small(0.0) == 0
    raise KeyboardInterrupt

signal.signal(signal.SIGINT, reenter)
for _ in range(3):
    stops(kernel, rng, X)
other = threading.Thread(target=rng.random)  # which waits if the lock is still held
other.start()
other.join()
""",
    "simulator": """
kernel = tw.jit(orbits, target="cuda", simulate=True)
kernel(np.zeros(64))
stops(kernel, np.full(64, 0.3))
kernel(np.zeros(64))
""",
}


@pytest.mark.parametrize("case", CASES)
def test_an_interrupt(case, tmp_path):
    (script := tmp_path / "case.py").write_text(PRELUDE + CASES[case])
    subprocess.run([sys.executable, script], env=os.environ | {"TILEWRIGHT_THREADS": "3"}, check=True, timeout=120)
