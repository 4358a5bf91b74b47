"""The estimates of scheduled programs, against the simulator and against what is plainly slower."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from benchmarks import kernels
from examples.small_accelerator import pebble
from tilewright.api.tuning import _workloads
from tilewright.tuner import trials
from tilewright.tuner.trials import Candidate


def gather(table, ids, rows):
    for i, j in np.ndindex(rows.shape):
        rows[i, j] = table[ids[i], j]


def workload_of(function, args, **options):
    (workload,) = _workloads(tw.jit(function, **options), args, 1)
    trials.add_task("task", workload.task)
    return workload


@pytest.mark.parametrize(
    "target, function, args",
    [
        (replace(tw.chip("davinci"), cores=2), kernels.softmax, [tw.Tensor((12, 100))] * 2),
        (pebble, kernels.widening_matmul, [*[tw.Tensor((32, 32), np.int8)] * 2, tw.Tensor((32, 32), np.int32)]),
        ("davinci", gather, [tw.Tensor((9, 5), np.float64), tw.Tensor((7,), np.int64), tw.Tensor((7, 5), np.float64)]),
    ],
)
def test_an_accelerators_estimate_is_near_the_simulated_cycles(target, function, args):
    workload = workload_of(function, args, target=target, simulate=True)
    default, binary = trials.build("task", Candidate({}), True)
    trials.add_benchmark("task", workload.inputs, binary)
    options = [option for choice in default.choices for option in choice.options.items()]
    for name, values in [("", [0]), *random.Random(0).sample(options, min(len(options), 3))]:
        scheduled, binary = trials.build("task", Candidate({name: values[len(values) // 2]}), True)
        (timing,) = trials.measure("task", [binary], 0, None)
        cycles = timing.seconds * workload.task.target.gigahertz * 1e9
        assert 0.85 < math.expm1(scheduled.features["cycles"]) / cycles < 1.15


@pytest.mark.parametrize("decisions", [{"C.tensorize": "no"}, {"C.threads": "serial"}])
def test_a_cpus_estimate_sees_register_tiles_and_threads(decisions, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_THREADS", "4")
    workload_of(kernels.matmul, [tw.Tensor((300, 300))] * 3)
    default, other = (trials.schedule("task", Candidate(each)).features for each in ({}, decisions))
    assert other["cycles"] > default["cycles"] + math.log(1.3)
