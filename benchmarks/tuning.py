"""The tuner: what guidance is worth against random search, and TVM's MetaSchedule beside it."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import numpy as np

import tilewright as tw
from benchmarks import kernels
from examples.small_accelerator import convolve, pebble
from tilewright.api.tuning import _workloads
from tilewright.records import database
from tilewright.tuner.learned_model import LearnedModel, samples_of
from tilewright.tuner.runners import Batch, LocalRunner
from tilewright.tuner.trials import Candidate


def tensors(*shapes, dtype=np.float32):
    return [tw.Tensor(shape, dtype) for shape in shapes]


def product(rows, depth, columns, factors=np.float32, result=np.float32):
    return [*tensors((rows, depth), (depth, columns), dtype=factors), *tensors((rows, columns), dtype=result)]


PRODUCT = kernels.matmul, product(256, 384, 400)
CONVOLUTION = kernels.convolution(1, 1), tensors((1, 28, 28, 64), (3, 3, 64, 64), (1, 28, 28, 64))
SECONDS = 60

ON_CPU = {
    "matmul": PRODUCT,
    "thin matmul": (kernels.matmul_transposed_right, tensors((24, 768), (512, 768), (24, 512))),
    "batched matmul": (kernels.batched_matmul, tensors((12, 100, 64), (12, 64, 100), (12, 100, 100))),
    "1-d convolution": (kernels.convolution_1d, tensors((2, 204, 48), (5, 48, 80), (2, 200, 80))),
    "min-plus": (kernels.min_plus, product(150, 200, 180)),
    "matrix-vector": (kernels.matrix_vector, tensors((600, 700), (700,), (600,))),
    "rank-k update": (kernels.rank_k_update, tensors((200, 160), (200, 200))),
    "layer norm": (kernels.layer_norm, tensors((256, 384), (384,), (384,), (256, 384))),
    "unsharp mask": (kernels.unsharp_mask, tensors((602, 802), (600, 800))),
    "Jacobi": (kernels.jacobi, [10, *tensors((400, 400), (400, 400))]),
}
FEW_CORES = replace(tw.chip("davinci"), cores=2)
ON_CHIPS = {
    "Da Vinci: matmul": (kernels.half_matmul, product(144, 512, 208, np.float16, np.float16), "davinci"),
    "Da Vinci: convolution": (
        kernels.half_convolution, tensors((2, 10, 10, 48), (3, 3, 48, 32), (2, 10, 10, 32), dtype=np.float16), "davinci"
    ),
    "Da Vinci: min-plus": (kernels.min_plus, product(48, 40, 72), "davinci"),
    "Da Vinci: Jacobi": (kernels.jacobi, [1, *tensors((70, 150), (70, 150))], "davinci"),
    "910B: int8 matmul": (kernels.widening_matmul, product(300, 192, 160, np.int8, np.int32), "davinci-910b"),
    "2 cores: softmax": (kernels.softmax, tensors((48, 500), (48, 500)), FEW_CORES),
    "2 cores: 1-d convolution": (kernels.convolution_1d, tensors((1, 34, 8), (3, 8, 40), (1, 32, 40)), FEW_CORES),
    "Pebble: matmul": (kernels.widening_matmul, product(72, 56, 104, np.int8, np.int32), pebble),
    "Pebble: convolution": (convolve, tensors((8, 12, 24), (3, 3, 24, 40), (8, 12, 40), dtype=np.int8), pebble),
    "Pebble: matrix-vector": (kernels.matrix_vector, tensors((90, 130), (130,), (90,), dtype=np.int32), pebble),
}  # fmt: skip


@dataclass(frozen=True)
class Suite:
    cases: dict
    trials: int
    seeds: int
    noise: float
    """Speeds that differ by at most this part tie."""


SUITES = {"tuning": Suite(ON_CPU, 32, 1, 0.02), "tuning-chips": Suite(ON_CHIPS, 32, 3, 1e-9)}


@contextmanager
def fresh_records():
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, TILEWRIGHT_HOME=folder):
        yield


def searched(function, args, **options):
    """Each trial of a search, with the seconds after which it was stored."""
    trials, add, start = [], database.add, time.monotonic()

    def noting(records, programs):
        trials.extend((record, time.monotonic() - start) for record in records)
        return add(records, programs)

    with patch.object(database, "add", noting):
        tw.tune(function, *args, progress=False, **options)
    return trials


def timed_again(function, args, groups):
    """The best speedup in each group. The fastest three of each are timed together, since some were only lucky."""
    finalists = [sorted(group, key=lambda record: -(record.speedup or 0))[:3] for group in groups]
    traces = {record.code: record.trace for group in finalists for record in group}
    (workload,) = _workloads(function, args, 1)
    with closing(LocalRunner(8 << 30)) as runner:
        runner.register(workload.task, workload.inputs)
        batch = Batch(workload.task.key, [Candidate(None, trace) for trace in traces.values()], 600, together=1)
        speedups = {list(traces)[n]: trial.timing.speedup or 0 for n, trial in runner.run(batch)}
    return [max(1, *(speedups[record.code] for record in group)) for group in finalists]


def rank_correlation(trials):
    """Spearman's, with each fifth of the trials predicted by a model of the others."""
    samples, predicted, measured = samples_of(trials), [], []
    for fold in range(5):
        model = LearnedModel([sample for n, sample in enumerate(samples) if n % 5 != fold])
        predicted += list(model.predict([features for features, _ in samples[fold::5]]))
        measured += [gain for _, gain in samples[fold::5]]
    return import_module("scipy.stats").spearmanr(predicted, measured).statistic


def compare(trials, seed, function, args, target=None):
    """The speedups of random search and of three parts of a guided one, the seconds of both, and the model's rank."""
    function = tw.jit(function, target=target, simulate=True) if target else tw.jit(function)
    with fresh_records():
        drawn = searched(function, args, trials=trials, seed=seed, guided=False)
    guided = searched(function, args, trials=trials, seed=seed)
    in_time = [trial for trial in guided if trial[1] <= drawn[-1][1]] or guided[:1]
    groups = [[record for record, _ in group] for group in (drawn, guided, guided[: trials // 4], in_time)]
    best = [max(r.speedup or 0 for r in group) for group in groups] if target else timed_again(function, args, groups)
    return *best, drawn[-1][1], guided[-1][1], rank_correlation(groups[1])


def run_suite(name, only, seeds=None):
    """The guided searches of one seed share their records, as a user's do. Speedups are geometric means over seeds."""
    suite = SUITES[name]
    cases = {title: case for title, case in suite.cases.items() if not only or any(word in title for word in only)}
    runs = {title: [] for title in cases}
    for seed in range(seeds or suite.seeds):
        with fresh_records():
            for title, case in cases.items():
                runs[title].append(compare(suite.trials, 100 + seed, *case))
    parts = {"guided": Counter(), "a quarter": Counter(), "same time": Counter()}
    print(f"\n{f'{name}, {suite.trials} trials':26}{'random':>7}", *(f"{part:>12}" for part in parts), end="")
    print(f"{'random, s':>11}{'guided, s':>11}{'rank':>6}")
    for title, rows in runs.items():
        drawn, *speedups = np.exp(np.log([row[:4] for row in rows]).mean(axis=0))
        print(f"{title:26}{drawn:7.3f}", end="")
        for counts, speedup in zip(parts.values(), speedups, strict=True):
            verdict = "tie" if abs(speedup / drawn - 1) <= suite.noise else "win" if speedup > drawn else "loss"
            counts[verdict] += 1
            print(f"{speedup:8.3f} {verdict:4}", end="")
        print("{:11.1f}{:11.1f}{:6.2f}".format(*np.mean([row[4:] for row in rows], axis=0)))
    equal, quarter, timed = parts.values()
    targets = {
        "wins on 8 of 10 at equal trials": (equal, equal["win"] >= 0.8 * len(cases)),
        "wins or ties on 8 of 10 in a quarter of the trials": (quarter, quarter["loss"] <= 0.2 * len(cases)),
        "wins more often than it loses in the same time": (timed, timed["win"] > timed["loss"]),
    }
    for target, (counts, is_met) in targets.items():
        print(
            f"{target}: {counts['win']} wins, {counts['tie']} ties, {counts['loss']} losses",
            "" if is_met else " missed",
        )
    return all(is_met for _, is_met in targets.values())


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
