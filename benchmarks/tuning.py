"""The tuner: its pace, what guidance is worth, how well the model ranks, and TVM's MetaSchedule beside it."""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from importlib import import_module
from pathlib import Path

import numpy as np

import tilewright as tw
from benchmarks import kernels
from tilewright.api.tuning import _workloads
from tilewright.records import database
from tilewright.tuner.learned_model import LearnedModel
from tilewright.tuner.runners import Batch, LocalRunner
from tilewright.tuner.trials import Candidate

PRODUCT = kernels.matmul, [tw.Tensor(shape) for shape in ((256, 384), (384, 400), (256, 400))]
"""About a millisecond on two cores."""

CONVOLUTION = kernels.convolution(1, 1), [tw.Tensor(s) for s in ((1, 28, 28, 64), (3, 3, 64, 64), (1, 28, 28, 64))]
TRIALS = 96
SECONDS = 60


@contextmanager
def fresh_records():
    before = dict(os.environ)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TILEWRIGHT_HOME"] = folder
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(before)


def searched(trials, seed, guided):
    """The trials of a search, without the default's, and the seconds that all of it took."""
    with fresh_records():
        start = time.monotonic()
        tw.tune(PRODUCT[0], *PRODUCT[1], trials=trials, seed=seed, guided=guided)
        return database.everything()[1:], time.monotonic() - start


def timed_again(groups):
    """The best speedup in each group, with the three fastest of each timed together for some seconds."""
    finalists = [sorted(group, key=lambda record: -(record.speedup or 0))[:3] for group in groups]
    (workload,) = _workloads(tw.jit(PRODUCT[0]), PRODUCT[1], 1)
    with closing(LocalRunner(8 << 30)) as runner:
        runner.register(workload.task, workload.inputs)
        candidates = [Candidate(None, record.trace) for group in finalists for record in group]
        trials = dict(runner.run(Batch(workload.task.key, candidates, 600, together=3)))
    return [max(trials[3 * n + k].timing.speedup for k in range(3)) for n in range(len(groups))]


def rank_correlation(trials):
    """Spearman's, with each fifth of the trials predicted by a model of the others."""
    trials = random.Random(0).sample(trials, len(trials))
    predicted, measured = [], []
    for fold in range(5):
        held, known = trials[fold::5], [record for n, record in enumerate(trials) if n % 5 != fold]
        predicted += list(LearnedModel(known).predict([record.features for record in held]))
        measured += [record.speedup or 0 for record in held]
    return import_module("scipy.stats").spearmanr(predicted, measured).statistic


def run_suite(_):
    guided, drawn = f"guided, {TRIALS // 2}", f"random, {TRIALS}"
    print(f"\n{'tuning':8}{'trials/s':>9}{guided:>13}{drawn:>13}{'rank, guided':>14}{'rank, random':>14}")
    rows = []
    for seed in range(3):
        (guided, seconds), (drawn, _) = searched(TRIALS, seed, True), searched(TRIALS, seed, False)
        best = timed_again([guided[: TRIALS // 2 - 1], drawn])
        rows.append((TRIALS / seconds, *best, rank_correlation(guided), rank_correlation(drawn)))
        print("seed {:<3}{:9.2f}{:13.3f}{:13.3f}{:14.2f}{:14.2f}".format(seed, *rows[-1]), flush=True)
    pace, guided, drawn, *_ = means = np.mean(rows, axis=0)
    print("mean    {:9.2f}{:13.3f}{:13.3f}{:14.2f}{:14.2f}".format(*means))
    return pace >= 3 and guided >= drawn


def run_beside_tvm(_):
    """`TVM_PYTHON` names an interpreter that has TVM, and `TVM_CPU` the processor if LLVM takes it for another."""
    print(f"\n{f'tuned for {SECONDS} s':18}{'ours, ms':>10}{'TVM, ms':>10}{'TVM, s':>8}{'ratio':>7}")
    command, ratios = [os.environ.get("TVM_PYTHON", sys.executable), Path(__file__).with_name("metaschedule.py")], []
    for name, (function, shapes) in {"matmul": PRODUCT, "convolution": CONVOLUTION}.items():
        args = [np.random.default_rng(0).random(tensor.shape, np.float32) for tensor in shapes]
        with fresh_records():
            kernel = tw.tune(function, *args, seconds=SECONDS)
        sizes = [",".join(map(str, tensor.shape)) for tensor in shapes]
        with subprocess.Popen([*command, name, str(SECONDS), *sizes], stdin=-1, stdout=-1, text=True) as peer:

            def answer(peer=peer):
                return float(next(line for line in peer.stdout if line.startswith("answer ")).split()[1])

            spent, turns = answer(), []
            for _ in range(9):
                print(file=peer.stdin, flush=True)
                theirs, times = answer(), []
                time.sleep(0.3)  # until its threads have stopped spinning
                while sum(times) < 0.05:
                    start = time.perf_counter()
                    kernel(*args)
                    times.append(time.perf_counter() - start)
                turns.append((statistics.median(times), theirs))
        ours, theirs = np.median(turns, axis=0)
        ratios.append(theirs / ours)
        print(f"{name:18}{ours * 1e3:10.3f}{theirs * 1e3:10.3f}{spent:8.0f}{ratios[-1]:7.2f}", flush=True)
    return min(ratios) > 1
