"""A process that builds and times candidates, and that can be lost at the cost of one trial.

It reads pickled (method, arguments) pairs from its parent, and answers each with its result or its exception.
"""

import gc
import hashlib
import json
import os
import pickle
import resource
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.auto.choices import Choice, Decisions
from tilewright.auto.rules import Plan
from tilewright.driver.backends import Compiled, build, generate
from tilewright.errors import Error
from tilewright.records.replay import replayed
from tilewright.records.tasks import Task
from tilewright.runtime.cuda.bindings import CudaError
from tilewright.tuner.measure import Benchmark, BenchmarkInputs, Timing
from tilewright.tuner.sketches import complete


@dataclass(frozen=True)
class Candidate:
    decisions: Decisions | None
    """None if `start` is the whole schedule."""
    start: Mapping[str, Any] | None = None
    """A saved trace that comes before the rules."""
    explores: bool = False
    """Whether its choices are wanted."""


@dataclass(frozen=True)
class BuildResult:
    trace: Mapping[str, Any]
    choices: tuple[Choice, ...]
    code: str
    binary: Compiled | None
    """None if the code is one of those that are known."""


class Worker:
    def __init__(self) -> None:
        self._tasks: dict[str, Task] = {}
        self._benches: dict[str, Benchmark] = {}

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)

    def learn(self, name: str, task: Task) -> None:
        self._tasks[name] = task

    def build(self, name: str, candidate: Candidate, known: frozenset[str]) -> BuildResult:
        task = self._tasks[name]
        if candidate.decisions is None:
            schedule = replayed(task, candidate.start or {})
            plan = Plan(schedule.program, schedule.trace, ())
        else:
            plan = complete(task, candidate.start, candidate.decisions, candidate.explores)
        module = generate(plan.program, task.program, task.target, task.frozen)
        code = hashlib.sha256(module.source.encode()).hexdigest()[:16]
        binary = None if code in known else build(module)
        return BuildResult(json.loads(plan.trace.to_json()), plan.choices * candidate.explores, code, binary)

    def prepare(self, name: str, inputs: BenchmarkInputs, default: Compiled) -> float:
        self._benches[name] = Benchmark(self._tasks[name], inputs, default)
        return self._benches[name].seconds

    def measure(self, name: str, binaries: Sequence[Compiled], seconds: float, best: float | None) -> list[Timing]:
        return self._benches[name].measure(binaries, seconds, best)


def _outlive_no_parent(parent: int, folder: str) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def main(parent: int, memory: int) -> None:
    if sys.platform == "linux":
        hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
        resource.setrlimit(resource.RLIMIT_DATA, (memory if hard < 0 else min(memory, hard), hard))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    (watch := threading.Thread(target=_outlive_no_parent, args=(parent, os.environ["TMPDIR"]), daemon=True)).start()
    gc.freeze()
    gc.set_threshold(100_000)  # the compiler makes few cycles
    worker, answers = Worker(), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while True:
        try:
            method, arguments = pickle.load(sys.stdin.buffer)
        except (EOFError, pickle.UnpicklingError):
            return watch.join()
        try:
            answer = getattr(worker, method)(*arguments)
        except CudaError:
            raise  # the process may have lost the GPU for good
        except Error as error:
            answer = Error(str(error))
        except Exception:
            answer = RuntimeError(traceback.format_exc(-3))
        try:
            pickle.dump(answer, answers)
            answers.flush()
        except BrokenPipeError:
            return watch.join()
