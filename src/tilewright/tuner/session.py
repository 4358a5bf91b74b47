"""Tunes some tasks within one budget, on this machine or on a cluster."""

import random
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from tilewright.errors import Error
from tilewright.records.tasks import Task
from tilewright.targets.accelerator import Accelerator
from tilewright.targets.base import Target
from tilewright.targets.gpu import Gpu
from tilewright.tuner.cluster import ClusterRunner
from tilewright.tuner.features import estimate_weight
from tilewright.tuner.measure import BenchmarkInputs
from tilewright.tuner.progress import progress_bar
from tilewright.tuner.runners import LocalRunner, Runner
from tilewright.tuner.search import GuidedSearch, RandomSearch
from tilewright.tuner.sketches import Rule
from tilewright.tuner.task_scheduler import Budget, TaskTuner, spend_budget

_SPARE_BYTES = 4 << 30


@dataclass(frozen=True)
class Workload:
    """Holds a task with the inputs to time it on, and how often it is called."""

    task: Task
    inputs: BenchmarkInputs
    count: float


def tune_workloads(
    workloads: Iterable[Workload],
    budget: Budget,
    *,
    seed: int | None,
    rules: Sequence[Rule],
    cluster: Any,
    memory: int | None,
    progress: bool | None,
    guided: bool,
) -> list[TaskTuner]:
    """Tunes workloads with the options of `tw.tune_all`, and returns the tuner of each different task."""
    distinct: dict[str, Workload] = {}
    for workload in workloads:
        _check_target(workload.task.target, cluster)
        earlier = distinct.get(workload.task.key)
        distinct[workload.task.key] = replace(workload, count=workload.count + earlier.count) if earlier else workload
    input_bytes = sum(array.values.nbytes for each in distinct.values() for array in each.inputs.arrays.values())
    memory = memory or _SPARE_BYTES + 16 * input_bytes
    seeds = random.Random(seed)
    tuners: list[TaskTuner] = []
    runner: Runner = LocalRunner(memory) if cluster is None else ClusterRunner(cluster, memory)
    with closing(runner), progress_bar(tuners, budget, progress) as update:
        for workload in distinct.values():
            weight = estimate_weight(workload.task.target)
            search = (GuidedSearch if guided else RandomSearch)(seeds.getrandbits(64), weight)
            tuners.append(TaskTuner(workload.task, workload.inputs, runner, search, rules, workload.count))
        spend_budget(tuners, runner.width, budget, update)
    return tuners


def _check_target(target: Target, cluster: Any) -> None:
    match target:
        case Accelerator(language="pallas"):
            raise Error("kernels for a TPU cannot be tuned. tw.sketches lists what could be decided otherwise.")
        case Gpu(simulated=True):
            raise Error(
                "the simulator says nothing about speed, so tuning for a GPU needs one. tw.sketches needs none."
            )
        case Gpu() | Accelerator() if cluster is not None:
            raise Error("a cluster measures only kernels for the CPU; a device's are tuned on this machine")
