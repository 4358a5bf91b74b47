"""Worker processes on this machine. They build side by side, and then one of them times while the others rest."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from queue import SimpleQueue
from typing import Protocol

from tilewright.driver.backends import Compiled
from tilewright.errors import Error
from tilewright.records.tasks import Task
from tilewright.targets.host import usable_cores
from tilewright.tuner.measure import BenchmarkInputs, Timing
from tilewright.tuner.processes import Lost, Process
from tilewright.tuner.worker import BuildResult, Candidate

_MAX_WORKERS = 16
_START_SECONDS = 120
_TRIAL_SECONDS = 0.03
_HANG_SECONDS = 3
_HANG_FACTOR = 20
"""A candidate has hung when it takes this many times as long as the default, and some seconds more."""


@dataclass(frozen=True)
class Trial:
    """`timing.outcome` may also be `refused` or `same`, and then nothing was run."""

    timing: Timing
    built: BuildResult | None = None


@dataclass(frozen=True)
class Batch:
    """Candidates for one task."""

    task: str
    candidates: Sequence[Candidate]
    seconds: float
    """After this long, the rest are dropped."""
    known: frozenset[str] = frozenset()
    """Digests of the code that needs no timing."""
    best: float = 1.0
    together: float = 0
    """If not zero, the candidates are timed against each other for this long, and none is cut short."""


class Runner(Protocol):
    width: int
    """How many candidates keep it busy."""

    def register(self, task: Task, inputs: BenchmarkInputs) -> Trial:
        """Returns the trial of the default schedule."""

    def run(self, batch: Batch) -> Iterator[tuple[int, Trial]]:
        """Each candidate's position and trial, as soon as there is one."""

    def close(self) -> None: ...


@dataclass
class _Subject:
    task: Task
    inputs: BenchmarkInputs
    default: Compiled | None = None
    build_seconds: float = _START_SECONDS
    run_seconds: float = 1e5
    binaries: dict[str, Compiled] = field(default_factory=dict)
    """Of the recent candidates that may be timed again, by their traces."""


class LocalRunner:
    """It opens no port: the workers talk through pipes."""

    def __init__(self, memory: int) -> None:
        self._memory, self._closed = memory, False
        self._subjects: dict[str, _Subject] = {}
        self._processes: list[Process | None] = [None] * min(usable_cores(), _MAX_WORKERS)
        self.width = max(3 * len(self._processes), 6)

    def _process(self, slot: int, name: str) -> Process:
        if self._closed:
            raise Lost("crashed", "tuning has ended")
        if (process := self._processes[slot]) is None or process.process.returncode is not None:
            process = self._processes[slot] = Process(self._memory)
        if name not in process.tasks:
            process.call(_START_SECONDS, "learn", name, self._subjects[name].task)
            process.tasks.add(name)
        return process

    def _bench(self, name: str) -> Process:
        process, subject = self._process(0, name), self._subjects[name]
        if name not in process.benches:
            subject.run_seconds = process.call(1e6, "prepare", name, subject.inputs, subject.default)
            process.benches.add(name)
        return process

    def register(self, task: Task, inputs: BenchmarkInputs) -> Trial:
        subject = self._subjects[task.key] = _Subject(task.portable(), inputs)
        for slot in (slot for slot, process in enumerate(self._processes) if process is None):
            self._processes[slot] = Process(self._memory)
        try:
            process, start = self._process(0, task.key), time.monotonic()
            built: BuildResult = process.call(1e6, "build", task.key, Candidate({}, explores=True), frozenset())
            subject.default, subject.build_seconds = built.binary, time.monotonic() - start
            self._bench(task.key)
        except (Lost, RuntimeError) as error:
            advice = "A larger memory limit may help."
            raise Error(f"cannot run the default schedule of {task.program.name}: {error.args[-1]}\n{advice}") from None
        return Trial(Timing("measured", subject.run_seconds, 1.0), replace(built, binary=None))

    def _build(self, batch: Batch, candidate: Candidate, end: float, slots: SimpleQueue[int]) -> Trial | None:
        subject = self._subjects[batch.task]
        if candidate.decisions is None and (binary := subject.binaries.get(repr(candidate.start))):
            return Trial(Timing("built"), BuildResult(candidate.start or {}, (), "", binary))
        slot, limit = slots.get(), 20 + 10 * subject.build_seconds
        try:
            if time.monotonic() >= end:
                return None
            process = self._process(slot, batch.task)
            built = process.call(min(limit, end - time.monotonic()), "build", batch.task, candidate, batch.known)
            return Trial(Timing("built" if built.binary else "same"), built)
        except Error as error:
            return Trial(Timing("refused", problem=str(error)))
        except RuntimeError as error:
            return Trial(Timing("crashed", problem=str(error)))
        except Lost as lost:
            return Trial(Timing(lost.args[0], problem=lost.args[1])) if time.monotonic() < end else None
        finally:
            slots.put(slot)

    def _measure(self, batch: Batch, binaries: Sequence[Compiled], end: float) -> list[Timing]:
        subject = self._subjects[batch.task]
        seconds, best = (batch.together, None) if batch.together else (_TRIAL_SECONDS, batch.best)
        try:
            process = self._bench(batch.task)
            limit = seconds + (_HANG_SECONDS + _HANG_FACTOR * subject.run_seconds) * len(binaries)
            return list(
                process.call(min(limit, end - time.monotonic()), "measure", batch.task, binaries, seconds, best)
            )
        except Lost as lost:
            return [Timing(lost.args[0], problem=lost.args[1])] * len(binaries) * (time.monotonic() < end)
        except (Error, RuntimeError) as error:
            return [Timing("crashed", problem=str(error))] * len(binaries)

    def run(self, batch: Batch) -> Iterator[tuple[int, Trial]]:
        end, subject, slots = time.monotonic() + batch.seconds, self._subjects[batch.task], SimpleQueue[int]()
        for slot in range(len(self._processes)):
            slots.put(slot)
        # What is built has to be timed as well.
        stop = end - min(len(batch.candidates) * (_TRIAL_SECONDS + 5 * subject.run_seconds), batch.seconds / 2)
        with ThreadPoolExecutor(len(self._processes)) as threads:
            try:
                trials = list(threads.map(lambda each: self._build(batch, each, stop, slots), batch.candidates))
            except BaseException:
                self.close()
                raise
        ready, seen = [], set()
        for position, trial in ((position, trial) for position, trial in enumerate(trials) if trial):
            if trial.built and trial.built.binary and (batch.together or trial.built.code not in seen):
                ready.append((position, trial.built, trial.built.binary))
                seen.add(trial.built.code)
            else:
                yield position, Trial(Timing("same"), trial.built) if trial.timing.outcome == "built" else trial
        for group in filter(None, [ready]) if batch.together else ([entry] for entry in ready):
            timings = self._measure(batch, [binary for *_, binary in group], end) if time.monotonic() < end else []
            for (position, built, binary), timing in zip(group, timings, strict=False):
                if (timing.speedup or 0) > 0.95 * batch.best:
                    subject.binaries = dict([*subject.binaries.items()][-64:]) | {repr(built.trace): binary}
                yield position, Trial(timing, replace(built, binary=None))

    def close(self) -> None:
        self._closed = True
        for process in filter(None, self._processes):
            process.stop()
