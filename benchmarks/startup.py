"""Measures what serving a model costs beside ONNX Runtime: its start, its memory, and several callers at once."""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import models
from tilewright.targets.host import thread_count

_CALLING_SECONDS = 2
_SCRIPT = """
import sys, time
import numpy as np

library, path, feeds, threads = sys.argv[1:]
if library == "tilewright":
    import tilewright
    model = tilewright.load_onnx(path)
else:
    import onnxruntime
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(threads)
    model = onnxruntime.InferenceSession(path, options)
feeds = dict(np.load(feeds))
model.run(None, feeds)
first = time.time()
for _ in range(10):
    model.run(None, feeds)
facts = dict(line.split(":", 1) for line in open("/proc/self/status"))
print(first, facts["VmHWM"].split()[0], facts["VmRSS"].split()[0])
"""
"""It reads the peak from Linux, since `getrusage` would include that of the parent."""


def _in_new_process(library, path, home):
    """Returns the seconds from a process's start to its first result, its peak memory, and that after more runs."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    command = [sys.executable, "-c", _SCRIPT, library, path, Path(home, "feeds.npz"), str(thread_count())]
    start = time.time()
    first, peak, steady = map(
        float, subprocess.check_output(command, env=environment | {"TILEWRIGHT_HOME": home}).split()
    )
    return first - start, peak, steady


def measure_loading():
    """(what, figure, the most that it should be)."""
    for name, most in ("resnet-50", 0.7), ("minilm", 0.7), ("bert-base", 1.5):
        feeds = models.NETWORKS[name][1](np.random.default_rng(0))
        path = models.onnx_file(name, feeds)
        with tempfile.TemporaryDirectory() as home:
            np.savez(Path(home, "feeds.npz"), **feeds)
            cold, warm, peer = (_in_new_process(who, path, home) for who in ("tilewright", "tilewright", "onnxruntime"))
        yield f"{name}: first result, s", cold[0], 60
        yield "  from the cache, s", warm[0], most
        for state, own in ("cold", cold), ("cached", warm):
            yield f"  peak memory over ONNX Runtime's, {state}", own[1] / peer[1], 1.2
            yield f"  steady memory over ONNX Runtime's, {state}", own[2] / peer[2], 1.2


def _calls_a_second(run, callers):
    """Returns the rate of each of some threads that call a function without a pause."""

    def call(start):
        count = 0
        while time.perf_counter() < start + _CALLING_SECONDS:
            run()
            count += 1
        return count / (time.perf_counter() - start)

    with ThreadPoolExecutor(callers) as threads:
        return list(threads.map(call, [time.perf_counter()] * callers))


def measure_callers():
    """(what, figure, the most that it should be)."""
    feeds = models.sentence(np.random.default_rng(0))
    path = models.onnx_file("minilm", feeds)
    ours, peer = (partial(load(path), feeds) for load in (models.tilewright, models.onnxruntime))
    ours()
    (alone,) = _calls_a_second(ours, 1)
    for callers in 2, 4, 8:
        rates = _calls_a_second(ours, callers)
        yield f"{callers} callers: highest latency over lowest", max(rates) / min(rates), 1.5
        yield "  one caller's throughput over theirs", alone / sum(rates), 1.05
        yield "  ONNX Runtime's throughput over theirs", sum(_calls_a_second(peer, callers)) / sum(rates), 1
