"""Worker processes on this machine. They build side by side, and then one of them times while the others rest."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from queue import SimpleQueue
from typing import Protocol

from tilewright.backends import Compiled
from tilewright.errors import Error
from tilewright.targets.host import usable_cores
from tilewright.tuner.bench import Inputs, Timing
from tilewright.tuner.processes import Lost, Process
from tilewright.tuner.tasks import Task
from tilewright.tuner.worker import Built, Candidate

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
    built: Built | None = None


@dataclass(frozen=True)
class Order:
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


class Laboratory(Protocol):
    width: int
    """How many candidates keep it busy."""

    def admit(self, task: Task, inputs: Inputs) -> Trial:
        """Returns the trial of the default schedule."""

    def run(self, order: Order) -> Iterator[tuple[int, Trial]]:
        """Each candidate's position and trial, as soon as there is one."""

    def close(self) -> None: ...


@dataclass
class _Subject:
    task: Task
    inputs: Inputs
    default: Compiled | None = None
    build_seconds: float = _START_SECONDS
    run_seconds: float = 1e5
    binaries: dict[str, Compiled] = field(default_factory=dict)
    """Of the recent candidates that may be timed again, by their traces."""


class LocalLab:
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

    def admit(self, task: Task, inputs: Inputs) -> Trial:
        subject = self._subjects[task.key] = _Subject(task.portable(), inputs)
        for slot in (slot for slot, process in enumerate(self._processes) if process is None):
            self._processes[slot] = Process(self._memory)
        try:
            process, start = self._process(0, task.key), time.monotonic()
            built: Built = process.call(1e6, "build", task.key, Candidate({}, explores=True), frozenset())
            subject.default, subject.build_seconds = built.binary, time.monotonic() - start
            self._bench(task.key)
        except (Lost, RuntimeError) as error:
            advice = "A larger memory limit may help."
            raise Error(f"cannot run the default schedule of {task.program.name}: {error.args[-1]}\n{advice}") from None
        return Trial(Timing("measured", subject.run_seconds, 1.0), replace(built, binary=None))

    def _build(self, order: Order, candidate: Candidate, end: float, slots: SimpleQueue[int]) -> Trial | None:
        subject = self._subjects[order.task]
        if candidate.decisions is None and (binary := subject.binaries.get(repr(candidate.start))):
            return Trial(Timing("built"), Built(candidate.start or {}, (), "", binary))
        slot, limit = slots.get(), 20 + 10 * subject.build_seconds
        try:
            if time.monotonic() >= end:
                return None
            process = self._process(slot, order.task)
            built = process.call(min(limit, end - time.monotonic()), "build", order.task, candidate, order.known)
            return Trial(Timing("built" if built.binary else "same"), built)
        except Error as error:
            return Trial(Timing("refused", problem=str(error)))
        except RuntimeError as error:
            return Trial(Timing("crashed", problem=str(error)))
        except Lost as lost:
            return Trial(Timing(lost.args[0], problem=lost.args[1])) if time.monotonic() < end else None
        finally:
            slots.put(slot)

    def _measure(self, order: Order, binaries: Sequence[Compiled], end: float) -> list[Timing]:
        subject = self._subjects[order.task]
        seconds, best = (order.together, None) if order.together else (_TRIAL_SECONDS, order.best)
        try:
            process = self._bench(order.task)
            limit = seconds + (_HANG_SECONDS + _HANG_FACTOR * subject.run_seconds) * len(binaries)
            return list(
                process.call(min(limit, end - time.monotonic()), "measure", order.task, binaries, seconds, best)
            )
        except Lost as lost:
            return [Timing(lost.args[0], problem=lost.args[1])] * len(binaries) * (time.monotonic() < end)
        except (Error, RuntimeError) as error:
            return [Timing("crashed", problem=str(error))] * len(binaries)

    def run(self, order: Order) -> Iterator[tuple[int, Trial]]:
        end, subject, slots = time.monotonic() + order.seconds, self._subjects[order.task], SimpleQueue[int]()
        for slot in range(len(self._processes)):
            slots.put(slot)
        # What is built has to be timed as well.
        stop = end - min(len(order.candidates) * (_TRIAL_SECONDS + 5 * subject.run_seconds), order.seconds / 2)
        with ThreadPoolExecutor(len(self._processes)) as threads:
            try:
                trials = list(threads.map(lambda each: self._build(order, each, stop, slots), order.candidates))
            except BaseException:
                self.close()
                raise
        ready, seen = [], set()
        for position, trial in ((position, trial) for position, trial in enumerate(trials) if trial):
            if trial.built and trial.built.binary and (order.together or trial.built.code not in seen):
                ready.append((position, trial.built, trial.built.binary))
                seen.add(trial.built.code)
            else:
                yield position, Trial(Timing("same"), trial.built) if trial.timing.outcome == "built" else trial
        for group in filter(None, [ready]) if order.together else ([entry] for entry in ready):
            timings = self._measure(order, [binary for *_, binary in group], end) if time.monotonic() < end else []
            for (position, built, binary), timing in zip(group, timings, strict=False):
                if (timing.speedup or 0) > 0.95 * order.best:
                    subject.binaries = dict([*subject.binaries.items()][-64:]) | {repr(built.trace): binary}
                yield position, Trial(timing, replace(built, binary=None))

    def close(self) -> None:
        self._closed = True
        for process in filter(None, self._processes):
            process.stop()
