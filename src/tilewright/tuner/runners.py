"""Runs trials in workers on this machine. They build side by side, and then one times while the others are idle."""

import time
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Protocol

from tilewright.driver.backends import Binary
from tilewright.errors import Error
from tilewright.records.tasks import Task
from tilewright.runtime.cuda.driver import CudaError
from tilewright.targets.host import usable_cores
from tilewright.tuner import trials
from tilewright.tuner.measure import BenchmarkInputs, Timing
from tilewright.tuner.trials import Candidate, Scheduled
from tilewright.workers import Worker, WorkerLost, WorkerTimeout

_MAX_WORKERS = 16
_START_SECONDS = 120
_TRIAL_SECONDS = 0.03
_HANG_SECONDS = 3
_HANG_FACTOR = 20
"""A candidate has hung when it takes this many times as long as the default, and some seconds more."""
_KEPT_BINARIES = 64


@dataclass(frozen=True)
class Trial:
    """Holds the result of one candidate. If its outcome is `refused` or `built`, nothing was run."""

    timing: Timing
    scheduled: Scheduled | None = None


_Built = tuple[Trial | None, Binary | None]
"""A candidate's trial so far, or None if the time has run out, and its binary if it is to be timed."""


@dataclass(frozen=True)
class Batch:
    """Holds candidates for one task, with the time that they may take."""

    task: str
    candidates: Sequence[Candidate | Scheduled]
    seconds: float
    """After this long, the rest are dropped."""
    best: float = 1.0
    together: float = 0
    """If not zero, the candidates are timed against each other for this long, and none is cut short."""
    is_timed: bool = True
    """Otherwise the candidates are only scheduled."""


class Runner(Protocol):
    """Builds and times candidates, on this machine or on a cluster."""

    width: int
    """How many candidates keep it busy."""

    def register(self, task: Task, inputs: BenchmarkInputs) -> Trial:
        """Prepares for the batches of a task, and returns the trial of its default schedule."""

    def run(self, batch: Batch) -> Iterator[tuple[int, Trial]]:
        """Yields each candidate's position and trial, as soon as there is one."""

    def close(self) -> None:
        """Stops the workers."""


@dataclass
class _TaskState:
    """Holds what a new worker needs to know about a task, and how long its steps take."""

    task: Task
    inputs: BenchmarkInputs
    default: Binary | None = None
    build_seconds: float = _START_SECONDS
    default_seconds: float = 1e5
    run_seconds: float = 1e5
    """How long a run of the default takes here, where the target may only be simulated."""
    binaries: dict[str, tuple[Scheduled, Binary]] = field(default_factory=dict)
    """The binaries of the recent candidates that may be timed again, by their traces."""


@dataclass
class _TrialWorker:
    """Pairs a worker with the keys of what it has been sent."""

    process: Worker = field(default_factory=lambda: Worker(trials.__name__))
    tasks: set[str] = field(default_factory=set)
    benchmarks: set[str] = field(default_factory=set)


class LocalRunner:
    """Runs trials in a worker for each core, each with `memory` bytes. It opens no port."""

    def __init__(self, memory: int) -> None:
        self._memory = memory
        self._is_closed = False
        self._tasks: dict[str, _TaskState] = {}
        self._count = min(usable_cores(), _MAX_WORKERS)
        self._workers: dict[int, _TrialWorker] = {}
        self.width = max(3 * self._count, 6)

    def register(self, task: Task, inputs: BenchmarkInputs) -> Trial:
        """Builds and runs the default schedule of a task, and returns its trial."""
        state = self._tasks[task.key] = _TaskState(task.portable(), inputs)
        try:
            self._workers |= {n: _TrialWorker() for n in range(self._count) if n not in self._workers}
            builder = self._builder(0, task.key)
            start = time.monotonic()
            scheduled, state.default = builder.call(trials.build, task.key, Candidate({}, explores=True), True)
            state.build_seconds = time.monotonic() - start
            self._timer(task.key)
        except Error:
            raise
        except Exception as error:
            problem = f"cannot run the default schedule of {task.program.name}: {_failure(error).problem}"
            raise Error(f"{problem}\nA larger memory limit may help.") from None
        return Trial(Timing("measured", state.default_seconds, 1.0), scheduled)

    def run(self, batch: Batch) -> Iterator[tuple[int, Trial]]:
        """Builds all candidates, and then times them. Yields each one's position and trial."""
        end = time.monotonic() + batch.seconds
        state = self._tasks[batch.task]
        timing_seconds = min(len(batch.candidates) * (_TRIAL_SECONDS + 5 * state.run_seconds), batch.seconds / 2)
        ready: list[tuple[int, Scheduled, Binary]] = []
        for position, (trial, binary) in enumerate(self._build_all(batch, end - timing_seconds * batch.is_timed)):
            if trial and trial.scheduled and binary:
                ready.append((position, trial.scheduled, binary))
            elif trial:
                yield position, trial
        for group in [ready] if batch.together else [[entry] for entry in ready]:
            timings = self._measure(batch, [binary for *_, binary in group], end)
            for (position, scheduled, binary), timing in zip(group, timings, strict=False):
                if (timing.speedup or 0) > 0.95 * batch.best:
                    state.binaries = dict([*state.binaries.items()][-_KEPT_BINARIES:])
                    state.binaries[repr(scheduled.trace)] = scheduled, binary
                yield position, Trial(timing, scheduled)

    def close(self) -> None:
        """Stops the workers."""
        self._is_closed = True
        for worker in self._workers.values():
            worker.process.stop()

    def _builder(self, number: int, key: str) -> Worker:
        """Returns a worker that knows a task. One that has been lost is replaced."""
        if self._is_closed:
            raise WorkerLost("tuning has ended")
        if not self._workers[number].process.is_alive:
            self._workers[number] = _TrialWorker()
        worker = self._workers[number]
        if key not in worker.tasks:
            worker.process.call(trials.limit_memory, self._memory, seconds=_START_SECONDS)
            worker.process.call(trials.add_task, key, self._tasks[key].task, seconds=_START_SECONDS)
            worker.tasks.add(key)
        return worker.process

    def _timer(self, key: str) -> Worker:
        """Returns the worker that times candidates, once it has run the default schedule of a task."""
        worker = self._builder(0, key)
        state = self._tasks[key]
        if key not in self._workers[0].benchmarks:
            seconds = worker.call(trials.add_benchmark, key, state.inputs, state.default)
            state.default_seconds, state.run_seconds = seconds
            self._workers[0].benchmarks.add(key)
        return worker

    def _build_all(self, batch: Batch, end: float) -> list[_Built]:
        idle = SimpleQueue[int]()
        for number in self._workers:
            idle.put(number)

        def build(candidate: Candidate | Scheduled) -> _Built:
            number = idle.get()
            try:
                return self._build(batch, candidate, number, end)
            finally:
                idle.put(number)

        with ThreadPoolExecutor(self._count) as threads:
            try:
                return list(threads.map(build, batch.candidates))
            except BaseException:
                self._is_closed = True
                for worker in self._workers.values():
                    worker.process.kill()
                raise

    def _build(self, batch: Batch, candidate: Candidate | Scheduled, number: int, end: float) -> _Built:
        """Builds a candidate in one of the workers."""
        state = self._tasks[batch.task]
        trace = candidate.start if isinstance(candidate, Candidate) and candidate.decisions is None else None
        if kept := state.binaries.get(repr(trace)):
            return Trial(Timing("built"), kept[0]), kept[1]
        if time.monotonic() >= end:
            return None, None
        try:
            builder = self._builder(number, batch.task)
            seconds = min(20 + 10 * state.build_seconds, end - time.monotonic())
            scheduled, binary = builder.call(trials.build, batch.task, candidate, batch.is_timed, seconds=seconds)
        except Exception as error:
            if isinstance(error, WorkerLost) and time.monotonic() >= end:
                return None, None
            is_refusal = isinstance(error, Error) and not isinstance(error, CudaError)
            return Trial(Timing("refused", problem=str(error)) if is_refusal else _failure(error)), None
        return Trial(Timing("built"), scheduled), binary

    def _measure(self, batch: Batch, binaries: Sequence[Binary], end: float) -> list[Timing]:
        """Times candidates. Returns nothing if the time has run out."""
        if not binaries or time.monotonic() >= end:
            return []
        seconds = batch.together or _TRIAL_SECONDS
        best = None if batch.together else batch.best
        try:
            timer = self._timer(batch.task)
            limit = seconds + (_HANG_SECONDS + _HANG_FACTOR * self._tasks[batch.task].run_seconds) * len(binaries)
            limit = min(limit, end - time.monotonic())
            return timer.call(trials.measure, batch.task, binaries, seconds, best, seconds=limit)
        except Exception as error:
            if isinstance(error, CudaError):  # the process may have lost the GPU for good
                self._workers[0].process.stop()
            if isinstance(error, WorkerLost) and time.monotonic() >= end:
                return []
            return [_failure(error)] * len(binaries)


def _failure(error: Exception) -> Timing:
    """Returns the outcome of a trial whose worker was lost or has raised an exception."""
    is_expected = isinstance(error, WorkerLost | Error)
    problem = str(error) if is_expected else "".join(traceback.format_exception_only(error))
    return Timing("hung" if isinstance(error, WorkerTimeout) else "crashed", problem=problem)
