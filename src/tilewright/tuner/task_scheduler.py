"""Tunes one task batch by batch, and shares a budget among several."""

import logging
import math
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tilewright.auto.choices import Decisions, Features
from tilewright.errors import ScheduleError
from tilewright.records import database
from tilewright.records.database import Record
from tilewright.records.tasks import Task, hardware
from tilewright.tuner.measure import BenchmarkInputs
from tilewright.tuner.runners import Batch, Runner, Trial
from tilewright.tuner.search import RandomSearch
from tilewright.tuner.sketches import Rule, UserRules
from tilewright.tuner.trials import Candidate

logger = logging.getLogger("tilewright.tune")

_GAIN = 1.01
"""A schedule must beat the default by this much to replace it."""

_FINALISTS = 4
_MAX_SHARED = 400
"""How many trials of other programs the model learns from."""
_SCHEDULING_RATIO = 2
"""Where seconds are limited, scheduling further candidates takes at most this many times as long as the trials."""
_IDLE_BATCHES = 8
"""After this many in a row without new code, the space counts as exhausted."""


class CompilerBugWarning(RuntimeWarning):
    """Warns that a candidate which every primitive accepted has given a wrong result."""


class TaskTuner:
    """Tunes one task, and goes on from whatever the records hold."""

    def __init__(
        self,
        task: Task,
        inputs: BenchmarkInputs,
        runner: Runner,
        search: RandomSearch,
        rules: Sequence[Rule],
        weight: float,
    ):
        start = time.monotonic()
        self.task = task
        self.weight = weight
        self._runner = runner
        self._search = search
        self._user = UserRules(task, rules)
        self._keys = task.program.name, hardware(task.target), task.key
        self.records = database.of_program(*self._keys)
        self.history: list[Record] = []
        """The trials of this session."""
        default = runner.register(task, inputs)
        assert default.scheduled and default.timing.seconds
        self.default_seconds = default.timing.seconds
        self._retimed = {record.id for record in self.records if record.confirmed}
        self._idle = 0
        self._scheduling_seconds = 0.0
        self.spent = 0.0
        self.setup_seconds = time.monotonic() - start
        hints = [record.decisions for record in database.similar_winners(*self._keys, task.family, _FINALISTS)]
        choices = *self._user.choices({}), *default.scheduled.choices
        proposal = search.start(default.scheduled, choices, self.records, hints)
        if not self.records:
            self._store({}, proposal.features, default)

    @property
    def best_record(self) -> Record | None:
        """Returns the fastest record that is confirmed to beat the default."""
        return max((r for r in self.records if (r.confirmed or 0) > 1), key=lambda r: r.confirmed or 0, default=None)

    @property
    def speedup(self) -> float:
        """Returns the best speedup that is confirmed."""
        return (self.best_record and self.best_record.confirmed) or 1.0

    @property
    def is_exhausted(self) -> bool:
        """Says whether the search has stopped finding new code."""
        return self._idle >= _IDLE_BATCHES

    @property
    def final_seconds(self) -> float:
        """Returns how long the finalists are timed for."""
        return 0.5 + 6 * (_FINALISTS + 2) * self.default_seconds

    def _store(self, decisions: Decisions, features: Features, trial: Trial) -> None:
        built = trial.scheduled
        timing = trial.timing
        name, machine, key = self._keys
        record = Record(
            name, key, self.task.family, machine, timing.outcome, built.trace if built else {},
            decisions, features, built.code if built else "", timing.seconds, timing.speedup,
        )  # fmt: skip
        database.add([record], {key: self.task.text})
        self.records.append(record)
        self.history.append(record)
        if timing.outcome == "wrong":
            warnings.warn(
                f"a schedule of {name} gives a wrong result, which is a bug in Tilewright. It will not be used.\n"
                f"{timing.problem}\nPlease report it with tuning record {record.id}, from tw.export_records.",
                CompilerBugWarning,
                stacklevel=2,
            )
        elif timing.problem:
            logger.info("a candidate for %s %s: %s", name, timing.outcome, timing.problem)

    def step(self, count: int, seconds: float, progress: Callable[[], None]) -> None:
        """Tries up to `count` candidates, within about this long."""
        start = time.monotonic()
        before = len(self.history)
        self._search.learn(self.records, database.of_other_programs(*self._keys[1:], _MAX_SHARED))
        for _ in range(self._search.rounds):
            self._schedule(count - (len(self.history) - before), start + seconds / 2)
            scheduling = self._scheduling_seconds + time.monotonic() - start
            if seconds < math.inf and scheduling > _SCHEDULING_RATIO * (self.spent - self._scheduling_seconds):
                break
        self._scheduling_seconds = scheduling
        chosen = self._search.select(count - (len(self.history) - before))
        batch = Batch(self.task.key, [p.scheduled for p in chosen], start + seconds - time.monotonic(), self.speedup)
        for position, trial in self._runner.run(batch):
            if trial.timing.outcome != "refused":
                self._store(chosen[position].decisions, chosen[position].features, trial)
                progress()
        self._idle = 0 if len(self.history) > before else self._idle + 1
        self.spent += time.monotonic() - start

    def _schedule(self, count: int, end: float) -> None:
        """Gives the search what its next candidates come to. One that crashes or hangs costs a trial."""
        search = self._search
        proposed: list[Decisions] = []
        candidates = []
        for decisions in search.propose(count):
            try:
                candidates.append(Candidate(decisions, self._user.start(decisions), not search.space.knows(decisions)))
                proposed.append(decisions)
            except ScheduleError as error:
                logger.debug("a candidate is refused: %s", error)
        batch = Batch(self.task.key, candidates, end - time.monotonic(), is_timed=False)
        for position, trial in self._runner.run(batch):
            decisions, scheduled = proposed[position], trial.scheduled
            choices = *self._user.choices(decisions), *(scheduled.choices if scheduled else ())
            search.add(decisions, scheduled, choices)
            if trial.timing.outcome not in ("built", "refused"):
                self._store(decisions, {}, trial)

    def unconfirmed(self, margin: float) -> list[Record]:
        """Returns the fastest trials that have been timed only once, if they seem to beat the best by a margin."""
        timed = (r for r in self.records if r.outcome == "measured" and r.decisions and r.id not in self._retimed)
        bar = self.speedup * margin
        fast = [record for record in timed if (record.speedup or 0) > bar]
        return sorted(fast, key=lambda record: -(record.speedup or 0))[:_FINALISTS]

    def confirm(self, finalists: Sequence[Record], together: float, seconds: float) -> None:
        """Times finalists again beside the default and the best so far. Only what wins here is ever used."""
        start = time.monotonic()
        field = list({record.id: record for record in (self.best_record, *finalists) if record}.values())
        batch = Batch(self.task.key, [Candidate(None, record.trace) for record in field], seconds, together=together)
        timings = {field[position].id: trial.timing for position, trial in self._runner.run(batch)}
        self._retimed.update(record.id for record in finalists if record.id in timings)
        speedups = {id: timing.speedup for id, timing in timings.items() if timing.speedup}
        if speedups and (not self.best_record or self.best_record.id in timings):
            # Earlier timings ran under other conditions, so none of their records may outrank this winner.
            top = max(speedups.values())
            others = (r for r in self.records if r.confirmed and r.id not in timings)
            speedups |= {r.id: min(r.confirmed or 0, top * 0.99) for r in others}
            speedups = {id: speedup if speedup >= _GAIN else min(speedup, 1) for id, speedup in speedups.items()}
            database.confirm(speedups)
            self.records = [replace(r, confirmed=speedups.get(r.id, r.confirmed)) for r in self.records]
        self.spent += time.monotonic() - start

    def finish(self, seconds: float) -> None:
        """Times the best candidates against each other once more, within about this long."""
        confirmed = sorted((r for r in self.records if (r.confirmed or 0) > 1), key=lambda r: -(r.confirmed or 0))
        if finalists := [*confirmed[:3], *self.unconfirmed(0.99)][: _FINALISTS + 1]:
            self.confirm(finalists, min(self.final_seconds, seconds / 2), seconds)


@dataclass(frozen=True)
class Budget:
    """Says when tuning stops: at a time, or after a number of trials."""

    end: float
    """On the monotonic clock."""
    trials: float


def spend_budget(tuners: Sequence[TaskTuner], width: int, budget: Budget, progress: Callable[[], None]) -> None:
    """Gives each batch to the task that has had the least for its share of the time that all of them take."""
    reserve = sum(tuner.final_seconds * 1.3 + tuner.setup_seconds * 0.6 for tuner in tuners)
    search_end = budget.end - min(reserve, (budget.end - time.monotonic()) / 3)
    confirming_seconds = 0.0
    while True:
        trials = budget.trials - sum(len(tuner.history) for tuner in tuners)
        seconds = search_end - time.monotonic()
        active = [tuner for tuner in tuners if not tuner.is_exhausted]
        if trials <= 0 or seconds <= 0.1 or not active:
            break
        tuner = min(active, key=lambda each: each.spent * each.speedup / (each.weight * each.default_seconds))
        tuner.step(int(min(width, trials)), seconds, progress)
        # A session that is killed keeps only what is confirmed, so promising candidates are confirmed along the way.
        start = time.monotonic()
        promising = tuner.unconfirmed(1.015)
        if promising and search_end - start > 1 and confirming_seconds < 0.2 * sum(each.spent for each in tuners):
            tuner.confirm(promising[:2], 0.15, search_end - start)
            confirming_seconds += time.monotonic() - start
            progress()
    for position, tuner in enumerate(tuners):
        seconds = (budget.end - time.monotonic()) / (len(tuners) - position)
        tuner.finish(min(max(seconds, 1), 1e6))
    progress()
