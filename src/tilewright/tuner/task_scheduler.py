"""Tuning one task batch by batch, and sharing a budget among several."""

import logging
import math
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tilewright.errors import ScheduleError
from tilewright.records import database
from tilewright.records.database import Record
from tilewright.records.tasks import Task, hardware
from tilewright.tuner.measure import BenchmarkInputs
from tilewright.tuner.runners import Batch, Runner, Trial
from tilewright.tuner.search import Proposal, Search
from tilewright.tuner.sketches import Rule, UserRules
from tilewright.tuner.trials import Candidate

logger = logging.getLogger("tilewright.tune")

_GAIN = 1.01
"""A schedule must beat the default by this much to replace it."""

_FINALISTS = 4
_RELATIVES = 400
_IDLE_BATCHES = 8
"""After this many in a row without new code, the space counts as exhausted."""


class CompilerBugWarning(RuntimeWarning):
    """A candidate that every primitive accepted gave a wrong result."""


class TaskTuner:
    """The tuning of one task. It goes on from whatever the records hold."""

    def __init__(
        self, task: Task, inputs: BenchmarkInputs, runner: Runner, search: Search, rules: Sequence[Rule], weight: float
    ):
        start = time.monotonic()
        self.task, self.weight, self._runner, self._search = task, weight, runner, search
        self._user, self._keys = UserRules(task, rules), (task.program.name, hardware(task.target), task.key)
        self.records = database.of_program(*self._keys)
        self._relatives = database.relatives(*self._keys, task.family, _RELATIVES)
        self.history: list[Record] = []
        """This run's trials."""
        default = runner.register(task, inputs)
        assert default.built and default.timing.seconds
        self.default_seconds, self._known = (
            default.timing.seconds,
            {default.built.code, *(r.code for r in self.records)},
        )
        self._judged = {record.id for record in self.records if record.confirmed}
        self._idle, self.spent, self.setup_seconds = 0, 0.0, time.monotonic() - start
        search.learn({}, (*self._user.choices({}), *default.built.choices))
        if not self.records:
            self._store(Proposal({}, search.describe({}), False), default)
        winners = sorted((r for r in self._relatives if (r.confirmed or 0) > 1), key=lambda r: -(r.confirmed or 0))
        search.start([{}, *(record.decisions for record in self.records)], [r.decisions for r in winners[:_FINALISTS]])
        self._unknown = search.unknown_sketches(self.records)

    @property
    def champion(self) -> Record | None:
        return max((r for r in self.records if (r.confirmed or 0) > 1), key=lambda r: r.confirmed or 0, default=None)

    @property
    def speedup(self) -> float:
        """The best that is confirmed."""
        return (self.champion and self.champion.confirmed) or 1.0

    @property
    def is_exhausted(self) -> bool:
        return self._idle >= _IDLE_BATCHES

    @property
    def final_seconds(self) -> float:
        """How long finalists are timed."""
        return 0.5 + 6 * (_FINALISTS + 2) * self.default_seconds

    def _store(self, proposal: Proposal, trial: Trial) -> None:
        built, timing, (name, machine, key) = trial.built, trial.timing, self._keys
        record = Record(
            name, key, self.task.family, machine, timing.outcome, built.trace if built else {},
            proposal.decisions, proposal.features, built.code if built else "", timing.seconds, timing.speedup,
        )  # fmt: skip
        database.add([record], {key: self.task.text})
        self.records.append(record)
        self.history.append(record)
        self._known.add(record.code)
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
        start, before = time.monotonic(), len(self.history)
        revisited, self._unknown = [Proposal(each, {}, True) for each in self._unknown], []
        proposals, candidates = [], []
        for proposal in revisited or self._search.propose(count, self.records, self._relatives):
            try:
                candidates.append(
                    Candidate(proposal.decisions, self._user.start(proposal.decisions), proposal.is_new_sketch)
                )
                proposals.append(proposal)
            except ScheduleError as error:
                logger.debug("a candidate is refused: %s", error)
        batch = Batch(
            self.task.key, candidates, seconds - (time.monotonic() - start), frozenset(self._known), self.speedup
        )
        for position, trial in self._runner.run(batch):
            proposal = proposals[position]
            if proposal.is_new_sketch and trial.built and (trial.timing.outcome != "same" or revisited):
                self._search.learn(proposal.decisions, (*self._user.choices(proposal.decisions), *trial.built.choices))
                proposal = replace(proposal, features=self._search.describe(proposal.decisions))
            if trial.timing.outcome == "same" and trial.built:
                twin = next((r.decisions for r in self.records if r.code == trial.built.code), proposal.decisions)
                self._search.note_twins(proposal.decisions, twin)
            if trial.timing.outcome not in ("same", "refused") and len(self.history) < before + count:
                self._store(proposal, trial)
                progress()
        self._idle = 0 if len(self.history) > before else self._idle + 1
        self.spent += time.monotonic() - start

    def challengers(self, margin: float) -> list[Record]:
        """The fastest that have been timed only once, if they seem to beat the champion by a margin."""
        timed = (r for r in self.records if r.outcome == "measured" and r.decisions and r.id not in self._judged)
        bar = self.speedup * margin
        fast = [record for record in timed if (record.speedup or 0) > bar]
        return sorted(fast, key=lambda record: -(record.speedup or 0))[:_FINALISTS]

    def judge(self, finalists: Sequence[Record], together: float, seconds: float) -> None:
        """Times finalists again beside the default and the champion. Only what wins here is ever used."""
        start, field = time.monotonic(), list({r.id: r for r in (*filter(None, [self.champion]), *finalists)}.values())
        batch = Batch(self.task.key, [Candidate(None, record.trace) for record in field], seconds, together=together)
        timings = {field[position].id: trial.timing for position, trial in self._runner.run(batch)}
        self._judged.update(record.id for record in finalists if record.id in timings)
        speedups = {id: timing.speedup for id, timing in timings.items() if timing.speedup}
        if speedups and (not self.champion or self.champion.id in timings):
            # Earlier contests ran under other conditions, so none of their losers may outrank this one's winner.
            top, others = max(speedups.values()), (r for r in self.records if r.confirmed and r.id not in timings)
            speedups |= {r.id: min(r.confirmed or 0, top * 0.99) for r in others}
            speedups = {id: speedup if speedup >= _GAIN else min(speedup, 1) for id, speedup in speedups.items()}
            database.confirm(speedups)
            self.records = [replace(r, confirmed=speedups.get(r.id, r.confirmed)) for r in self.records]
        self.spent += time.monotonic() - start

    def finish(self, seconds: float) -> None:
        confirmed = sorted((r for r in self.records if (r.confirmed or 0) > 1), key=lambda r: -(r.confirmed or 0))
        if finalists := [*confirmed[:3], *self.challengers(0.99)][: _FINALISTS + 1]:
            self.judge(finalists, min(self.final_seconds, seconds / 2), seconds)


@dataclass(frozen=True)
class Budget:
    end: float
    """On the monotonic clock."""
    trials: float


def spend_budget(runs: Sequence[TaskTuner], width: int, budget: Budget, progress: Callable[[], None]) -> None:
    """Gives each batch to the task that has had the least for its share of the time that all of them take."""
    reserve = sum(run.final_seconds * 1.3 + run.setup_seconds * 0.6 for run in runs)
    reserve, judging = min(reserve, (budget.end - time.monotonic()) / 3), 0.0
    while True:
        left, seconds = budget.trials - sum(len(run.history) for run in runs), budget.end - reserve - time.monotonic()
        if left <= 0 or seconds <= 0.1 or not (active := [run for run in runs if not run.is_exhausted]):
            break
        run = min(active, key=lambda run: run.spent * run.speedup / (run.weight * run.default_seconds))
        run.step(int(min(width, left)), seconds, progress)
        # A run that is killed keeps its champion, so promising candidates are confirmed along the way.
        seconds, start = budget.end - reserve - time.monotonic(), time.monotonic()
        if (challengers := run.challengers(1.015)) and seconds > 1 and judging < 0.2 * sum(r.spent for r in runs):
            run.judge(challengers[:2], 0.15, seconds)
            judging += time.monotonic() - start
            progress()
    for position, run in enumerate(runs):
        run.finish(
            max((budget.end - time.monotonic()) / (len(runs) - position), 1) if math.isfinite(budget.end) else 1e6
        )
    progress()
