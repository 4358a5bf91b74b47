"""Decides which candidates are scheduled, and which of those are timed.

Scheduling a candidate costs much less than a trial, and describing its decisions much less again. So the guided search
narrows them down in two stages. A model of the decisions picks the offspring to schedule. A model of the scheduled
programs picks those to time, and its predictions are what the first model learns from.
"""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tilewright.auto.choices import Choice, Decisions, Features
from tilewright.records.database import Record
from tilewright.tuner.learned_model import ESTIMATE, LearnedModel, gain, samples_of
from tilewright.tuner.sketches import RULE
from tilewright.tuner.space import Identity, Space
from tilewright.tuner.trials import Scheduled

T = TypeVar("T")

_POPULATION = 64
_PARENTS = 8
_CROSSOVER = 0.2
_MUTATIONS = (1, 1, 1, 2, 2, 3)
"""How many decisions a mutation changes, each number being equally likely."""
_EXPLORATION = 0.3
"""The share of the scheduled candidates that the model of decisions has no say in."""
_NOISE = 0.02
"""Predicted gains that differ by about this much are taken in either order."""
_SKETCH_SHARE = 3
"""At most one in this many candidates tries a new sketch, of which most lose."""
_SKETCH_BONUS = 0.3
"""The gain that a new sketch is granted, since estimates compare the sizes of one sketch better than two sketches."""
_FAR_BEHIND = 0.15
"""The model of decisions takes any larger loss against the best for this one, and likewise a refusal or known code.

Otherwise it would prefer idle knobs, which never lose, to those that matter.
"""
_ALWAYS = 100
"""The bonus of what the user has asked for, and of what did well on similar programs."""
_MAX_WAITING = 256


@dataclass(frozen=True)
class Proposal:
    """Holds a scheduled candidate that may get a trial."""

    decisions: Decisions
    scheduled: Scheduled
    features: Features
    bonus: float = 0
    """What is added to its predicted gain when the trials are chosen."""


class RandomSearch:
    """Draws candidates at random and times them all. It shows what guidance is worth."""

    rounds = 1
    """How many candidates it wants scheduled for each trial."""

    def __init__(self, seed: int, estimate_weight: float) -> None:
        self._random = random.Random(seed)
        self._weight = estimate_weight
        self.space = Space(self._random)
        self._seen: set[Identity] = set()
        self._codes: set[str] = set()
        self._sketch_codes: set[str] = set()
        self._queue: list[Decisions] = []
        self._waiting: list[Proposal] = []
        self._records: Sequence[Record] = ()
        self._default: Features = {}

    def start(
        self, default: Scheduled, choices: Sequence[Choice], records: Sequence[Record], hints: Iterable[Decisions]
    ) -> Proposal:
        """Goes on from earlier trials, and returns the default. The `hints` did well on similar programs."""
        self._default = default.features
        self._codes = {default.code, *(record.code for record in records)}
        self._sketch_codes = {default.code}
        self.space.learn({}, choices)
        self._seen = {self.space.identity(each) for each in ({}, *(record.decisions for record in records))}
        fastest = sorted(records, key=gain, reverse=True)[:_PARENTS]
        sketches = (self.space.structure(r.decisions) for r in fastest if not self.space.knows(r.decisions))
        self._queue = [dict(items) for items in dict.fromkeys(tuple(sorted(each.items())) for each in sketches)]
        return Proposal({}, default, self._features({}, default))

    def learn(self, records: Sequence[Record], others: Sequence[Record]) -> None:
        """Takes note of the task's trials so far, and of those of other programs."""
        self._records = records

    def propose(self, count: int) -> list[Decisions]:
        """Returns `count` new candidates to schedule, or fewer if little is left to try."""
        chosen = self._first(count, max(self._records, key=gain).decisions)
        self._take((self.space.drawn() for _ in range(50 * count)), chosen, count)
        return chosen

    def add(self, decisions: Decisions, scheduled: Scheduled | None, choices: Sequence[Choice]) -> None:
        """Takes a candidate that has been scheduled, or refused. It waits for a trial if its code is new."""
        if not scheduled:
            return
        is_new_sketch = not self.space.knows(decisions) and scheduled.code not in self._sketch_codes
        if is_new_sketch:
            self._sketch_codes.add(scheduled.code)
            self.space.learn(decisions, choices)
            self._seen.add(self.space.identity(decisions))
        if scheduled.code not in self._codes:
            self._codes.add(scheduled.code)
            features = self._features(decisions, scheduled)
            self._waiting.append(Proposal(decisions, scheduled, features, self._bonus(decisions, is_new_sketch)))

    def select(self, count: int) -> list[Proposal]:
        """Returns the waiting candidates that get the next trials."""
        chosen, self._waiting = self._waiting[:count], self._waiting[count:]
        return chosen

    def _bonus(self, decisions: Decisions, is_new_sketch: bool) -> float:
        return 0

    def _features(self, decisions: Decisions, scheduled: Scheduled) -> Features:
        """Describes a candidate by how its program differs from the default's, which means the same for any kernel."""
        own, default = scheduled.features, self._default
        changes = {name: own.get(name, 0) - default.get(name, 0) for name in {**own, **default}}
        features = self.space.describe(decisions)
        rules = features["estimate of the rules"] = features[ESTIMATE]
        features[ESTIMATE] = (1 - self._weight) * rules - self._weight * changes.get("cycles", 0)
        return features | {f"change in {name}": change for name, change in changes.items() if change}

    def _first(self, count: int, best: Decisions) -> list[Decisions]:
        """Returns the queued candidates, and some sketches next to the default's and the best candidate's."""
        chosen, self._queue = self._queue[:count], self._queue[count:]
        sketches = [*self.space.neighbours({}), *self.space.neighbours(best)]
        self._random.shuffle(sketches)
        self._take(sketches, chosen, min(len(chosen) + max(count // _SKETCH_SHARE, 1), count))
        return chosen

    def _take(self, candidates: Iterable[Decisions], chosen: list[Decisions], count: int) -> None:
        """Adds new candidates to the chosen ones, until those are `count`."""
        for decisions in candidates:
            if len(chosen) >= count:
                return
            if (identity := self.space.identity(decisions)) not in self._seen:
                self._seen.add(identity)
                chosen.append(decisions)


class GuidedSearch(RandomSearch):
    """Evolves the most promising candidates, and times those that the learned model ranks first."""

    rounds = 4

    def __init__(self, seed: int, estimate_weight: float) -> None:
        super().__init__(seed, estimate_weight)
        self._hints: list[Decisions] = []
        self._others: Sequence[Record] = ()
        self._shared = self._model = LearnedModel()
        self._wasted: list[Decisions] = []
        """The candidates that were refused, or gave known code."""
        self._choices: dict[Identity, Sequence[Choice]] = {}

    def start(
        self, default: Scheduled, choices: Sequence[Choice], records: Sequence[Record], hints: Iterable[Decisions]
    ) -> Proposal:
        proposal = super().start(default, choices, records, hints)
        self._take(hints, self._hints, _PARENTS)
        self._queue += self._hints
        return proposal

    def learn(self, records: Sequence[Record], others: Sequence[Record]) -> None:
        super().learn(records, others)
        if others != self._others:
            self._others = others
            self._shared = LearnedModel(samples_of(others))
        self._model = LearnedModel(samples_of(records), self._shared)

    def propose(self, count: int) -> list[Decisions]:
        known = [(record.decisions, gain(record)) for record in self._records]
        known += zip((proposal.decisions for proposal in self._waiting), self._gains(), strict=True)
        known.sort(key=lambda pair: -pair[1])
        parents = [decisions for decisions, _ in known if self.space.knows(decisions)][:_PARENTS] or [{}]
        losses = [(decisions, max(own - known[0][1], -_FAR_BEHIND)) for decisions, own in known]
        losses += [(decisions, -_FAR_BEHIND) for decisions in self._wasted]
        model = LearnedModel([(self.space.describe(decisions), loss) for decisions, loss in losses], least=-_FAR_BEHIND)
        chosen = self._first(count, parents[0])
        guided = count - sum(self._random.random() < _EXPLORATION for _ in range(count))
        self._take(self._evolved(parents, model), chosen, guided)
        self._take((self._child(parents) for _ in range(10 * count)), chosen, count)
        self._take((self.space.drawn() for _ in range(50 * count)), chosen, count)
        return chosen

    def add(self, decisions: Decisions, scheduled: Scheduled | None, choices: Sequence[Choice]) -> None:
        if not scheduled or scheduled.code in self._codes:
            self._wasted.append(decisions)
        else:
            self._choices[frozenset(decisions.items())] = choices
        super().add(decisions, scheduled, choices)

    def select(self, count: int) -> list[Proposal]:
        scores = [own + p.bonus for p, own in zip(self._waiting, self._gains(), strict=True)]
        self._waiting = _ranked(self._waiting, scores)[:_MAX_WAITING]
        return super().select(count)

    def _bonus(self, decisions: Decisions, is_new_sketch: bool) -> float:
        if decisions in self._hints or (is_new_sketch and RULE in decisions):
            return _ALWAYS
        return _SKETCH_BONUS if is_new_sketch else 0

    def _gains(self) -> list[float]:
        return list(self._model.predict([proposal.features for proposal in self._waiting]))

    def _evolved(self, parents: Sequence[Decisions], model: LearnedModel) -> list[Decisions]:
        """Returns offspring, the most promising first."""
        children = {self.space.identity(child): child for child in (self._child(parents) for _ in range(_POPULATION))}
        gains = model.predict(list(map(self.space.describe, children.values())))
        return _ranked(list(children.values()), [own + self._random.gauss(0, _NOISE) for own in gains])

    def _child(self, parents: Sequence[Decisions]) -> Decisions:
        first, second = self._random.choices(parents, [1 / (n + 1) for n in range(len(parents))], k=2)
        if self._random.random() < _CROSSOVER:
            return self.space.crossed(first, second)
        choices = self._choices.get(frozenset(first.items()))
        return self.space.mutated(first, choices, self._random.choice(_MUTATIONS))


def _ranked(items: Sequence[T], scores: Sequence[float]) -> list[T]:
    return [items[n] for n in sorted(range(len(items)), key=lambda n: -scores[n])]
