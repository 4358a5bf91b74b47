"""Builds and times candidates. These functions run in a worker process, which can be lost at the cost of one trial."""

import hashlib
import json
import resource
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.auto.choices import Choice, Decisions, Features
from tilewright.auto.rules import Plan
from tilewright.driver.backends import Binary, Generated, backend_for
from tilewright.records.replay import replayed
from tilewright.records.tasks import Task
from tilewright.tuner.features import program_features
from tilewright.tuner.measure import Benchmark, BenchmarkInputs, Timing
from tilewright.tuner.sketches import complete

_tasks: dict[str, Task] = {}
_benchmarks: dict[str, Benchmark] = {}


@dataclass(frozen=True)
class Candidate:
    """Describes a schedule to try."""

    decisions: Decisions | None
    """None if `start` is the whole schedule."""
    start: Mapping[str, Any] | None = None
    """A saved trace that comes before the rules."""
    explores: bool = False
    """Whether the choices with features are wanted too, whose options take time to list."""


@dataclass(frozen=True)
class Scheduled:
    """Holds what scheduling a candidate has given, which is enough to score it and to compile it."""

    trace: Mapping[str, Any]
    choices: tuple[Choice, ...]
    module: Generated
    code: str
    """A digest of the generated code."""
    features: Features


def limit_memory(limit: int) -> None:
    """Limits the bytes that this process may allocate, on Linux."""
    if sys.platform == "linux":
        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (limit if hard < 0 else min(limit, hard), hard))


def add_task(key: str, task: Task) -> None:
    """Keeps a task for the later calls, which name it by its key."""
    _tasks[key] = task


def schedule(key: str, candidate: Candidate) -> Scheduled:
    """Schedules a candidate, generates its code and computes its features."""
    task = _tasks[key]
    if candidate.decisions is None:
        steps = replayed(task, candidate.start or {})
        plan = Plan(steps.program, steps.trace, ())
    else:
        plan = complete(task, candidate.start, candidate.decisions, candidate.explores)
    module = backend_for(task.target).generate(plan.program, task.target, task.program, task.frozen)
    code = hashlib.sha256(module.source.encode()).hexdigest()[:16]
    choices = plan.choices if candidate.explores else tuple(choice for choice in plan.choices if not choice.describe)
    return Scheduled(
        json.loads(plan.trace.to_json()), choices, module, code, program_features(task, plan.program, module)
    )


def build(key: str, candidate: Candidate | Scheduled, compiles: bool) -> tuple[Scheduled, Binary | None]:
    """Schedules a candidate unless that is done, and compiles it if it is to be timed."""
    scheduled = schedule(key, candidate) if isinstance(candidate, Candidate) else candidate
    return scheduled, backend_for(_tasks[key].target).build(scheduled.module)[0] if compiles else None


def add_benchmark(key: str, inputs: BenchmarkInputs, default: Binary) -> tuple[float, float]:
    """Runs the default schedule of a task, which candidates are then compared with.

    Returns its seconds on the target, and those that a run takes here, which are far more on a simulator.
    """
    benchmark = _benchmarks[key] = Benchmark(_tasks[key], inputs, default)
    return benchmark.seconds, benchmark.wall_seconds


def measure(key: str, binaries: Sequence[Binary], seconds: float, best: float | None) -> list[Timing]:
    """Checks and times candidates, as `Benchmark.measure` does."""
    return _benchmarks[key].measure(binaries, seconds, best)
