"""Builds and times candidates. These functions run in a worker process, which can be lost at the cost of one trial."""

import hashlib
import json
import resource
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.auto.choices import Choice, Decisions
from tilewright.auto.rules import Plan
from tilewright.driver.backends import Binary, backend_for
from tilewright.records.replay import replayed
from tilewright.records.tasks import Task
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
    """Whether the choices that the rules leave open are wanted."""


@dataclass(frozen=True)
class BuildResult:
    """Holds what scheduling and compiling a candidate has given."""

    trace: Mapping[str, Any]
    choices: tuple[Choice, ...]
    code: str
    """A digest of the generated code."""
    binary: Binary | None
    """None if the code is known already."""


def limit_memory(limit: int) -> None:
    """Limits the bytes that this process may allocate, on Linux."""
    if sys.platform == "linux":
        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (limit if hard < 0 else min(limit, hard), hard))


def add_task(key: str, task: Task) -> None:
    """Keeps a task for the later calls, which name it by its key."""
    _tasks[key] = task


def build(key: str, candidate: Candidate, known_code: frozenset[str]) -> BuildResult:
    """Schedules a candidate, and compiles it unless its code is known."""
    task = _tasks[key]
    if candidate.decisions is None:
        schedule = replayed(task, candidate.start or {})
        plan = Plan(schedule.program, schedule.trace, ())
    else:
        plan = complete(task, candidate.start, candidate.decisions, candidate.explores)
    backend = backend_for(task.target)
    module = backend.generate(plan.program, task.target, task.program, task.frozen)
    code = hashlib.sha256(module.source.encode()).hexdigest()[:16]
    binary = None if code in known_code else backend.build(module)[0]
    return BuildResult(json.loads(plan.trace.to_json()), plan.choices if candidate.explores else (), code, binary)


def add_benchmark(key: str, inputs: BenchmarkInputs, default: Binary) -> float:
    """Runs the default schedule of a task, which candidates are then compared with. Returns its seconds."""
    _benchmarks[key] = Benchmark(_tasks[key], inputs, default)
    return _benchmarks[key].seconds


def measure(key: str, binaries: Sequence[Binary], seconds: float, best: float | None) -> list[Timing]:
    """Checks and times candidates, as `Benchmark.measure` does."""
    return _benchmarks[key].measure(binaries, seconds, best)
