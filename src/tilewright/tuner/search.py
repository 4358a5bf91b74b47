"""Proposes candidates by an evolutionary search over decisions, which the learned model guides."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tilewright.auto.choices import Choice, Decisions, Features
from tilewright.records.database import Record
from tilewright.tuner.learned_model import FeatureExtractor, LearnedModel
from tilewright.tuner.sketches import structural_changes

_POPULATION = 96
_GENERATIONS = 4
_PARENTS = 8
_EXPLORATION = 0.15
"""The share of the candidates that the model has no say in."""

_SKETCH_SHARE = 3
"""At most one in this many candidates tries a new sketch, of which most lose."""

Identity = frozenset[tuple[str, object]]


@dataclass(frozen=True)
class Proposal:
    """Holds a candidate's decisions with their features."""

    decisions: Decisions
    features: Features
    is_new_sketch: bool


class _Space:
    """Holds the options of one sketch, and the sketches that differ from it in one decision."""

    def __init__(self, structure: Decisions, choices: Sequence[Choice]) -> None:
        self.structure = structure
        self.describe = FeatureExtractor(choices)
        self.options = {name: values for c in choices if not c.structural for name, values in c.options.items()}
        self.structural_changes = [
            {**structure, **change} for change in structural_changes(choices) if not change.keys() <= structure.keys()
        ]


class Search:
    """Proposes candidates that have not been tried. Unless `guided`, it draws them at random, for comparison."""

    def __init__(self, seed: int, guided: bool = True) -> None:
        self._random = random.Random(seed)
        self._guided = guided
        self._spaces: dict[Identity, _Space] = {}
        self._structural: set[str] = set()
        self._seen: set[Identity] = set()
        self._waiting: list[Decisions] = []

    def _structure(self, decisions: Decisions) -> dict[str, int | str]:
        return {name: value for name, value in decisions.items() if name in self._structural}

    def _space(self, decisions: Decisions) -> _Space | None:
        return self._spaces.get(frozenset(self._structure(decisions).items()))

    def learn(self, decisions: Decisions, choices: Sequence[Choice]) -> None:
        """Takes note of the sketch that some decisions have led to."""
        self._structural.update(name for choice in choices if choice.structural for name in choice.options)
        structure = self._structure(decisions)
        self._spaces.setdefault(frozenset(structure.items()), _Space(structure, choices))

    def start(self, tried: Iterable[Decisions], hints: Iterable[Decisions]) -> None:
        """Notes what has been tried, and queues `hints`, which did well before on this or on similar programs."""
        self._seen.update(_identity(self.describe(decisions)) for decisions in tried)
        self._waiting = list(hints) if self._guided else []

    def describe(self, decisions: Decisions) -> Features:
        """Returns the features of some decisions."""
        return (self._space(decisions) or self._spaces[frozenset()]).describe(decisions)

    def _take(self, decisions: Decisions, chosen: list[Proposal]) -> None:
        features = self.describe(decisions)
        if (identity := _identity(features)) not in self._seen:
            self._seen.add(identity)
            chosen.append(Proposal(decisions, features, self._space(decisions) is None))

    def note_duplicate(self, decisions: Decisions, original: Decisions) -> None:
        """Drops an option that has turned out to change nothing."""
        changed = [(name, value) for name, value in decisions.items() if original.get(name) != value]
        if len(changed) == 1 and (space := self._space(decisions)) and changed[0][0] not in space.describe.covered:
            name, value = changed[0]
            space.options[name] = tuple(other for other in space.options.get(name, ()) if other != value)
            space.options = {name: values for name, values in space.options.items() if values}

    def unknown_sketches(self, records: Sequence[Record]) -> list[Decisions]:
        """Returns the sketches of the fastest earlier trials that this search has not met."""
        structures = (
            self._structure(record.decisions) for record in _fastest(records) if not self._space(record.decisions)
        )
        return [dict(identity) for identity in dict.fromkeys(frozenset(each.items()) for each in structures)]

    def propose(self, count: int, records: Sequence[Record], similar: Sequence[Record]) -> list[Proposal]:
        """Returns `count` new candidates, or fewer if little is left to try."""
        chosen: list[Proposal] = []
        while self._waiting and len(chosen) < count:
            self._take(self._waiting.pop(0), chosen)
        parents = [record.decisions for record in _fastest(records) if self._space(record.decisions)] or [{}]
        sketches: list[Decisions] = [
            d for p in ({}, *parents[:1]) if (space := self._space(p)) for d in space.structural_changes
        ]
        limit = len(chosen) + max(count // _SKETCH_SHARE, 1)
        for decisions in self._random.sample(sketches, len(sketches)):
            if len(chosen) < min(limit, count):
                self._take(decisions, chosen)
        if self._guided:
            wanted = count - sum(self._random.random() < _EXPLORATION for _ in range(count))
            model = LearnedModel(records, similar, self._random.getrandbits(30))
            outcomes: set[tuple[str, object]] = set()
            for decisions in self._evolved([*parents, {}], model):
                # Candidates that make the same change would teach nothing that one of them does not.
                outcome = frozenset(
                    (name, value) for name, value in decisions.items() if decisions.get(name) != parents[0].get(name)
                )
                if len(chosen) < wanted and outcome.isdisjoint(outcomes):
                    before = len(chosen)
                    self._take(decisions, chosen)
                    outcomes.update(outcome if len(chosen) > before else ())
        for _ in range(50 * count):
            if len(chosen) < count:
                self._take(self._mutated(self._random.choice(parents)) if self._guided else self._drawn(), chosen)
        return chosen

    def _evolved(self, parents: Sequence[Decisions], model: LearnedModel) -> list[Decisions]:
        """Returns the offspring of some generations, the most promising first."""
        scores: dict[Identity, tuple[float, Decisions]] = {}
        for _ in range(_GENERATIONS):
            children = sorted((self._child(parents) for _ in range(_POPULATION)), key=len)
            features = list(map(self.describe, children))
            for decisions, own, score in zip(children, features, model.predict(features), strict=True):
                scores.setdefault(_identity(own), (float(score) + self._random.gauss(0, 0.004), decisions))
            ranked = [decisions for _, decisions in sorted(scores.values(), key=lambda entry: -entry[0])]
            parents = [*parents[:_PARENTS], *ranked[: _POPULATION // 6]]
        return ranked

    def _child(self, parents: Sequence[Decisions]) -> Decisions:
        first, second = self._random.choice(parents), self._random.choice(parents)
        if self._random.random() < 0.2 and self._structure(first) == self._structure(second):
            return {**first, **{name: value for name, value in second.items() if self._random.random() < 0.5}}
        return self._mutated(first)

    def _mutated(self, parent: Decisions) -> Decisions:
        """Changes one decision, or leaves it to its rule again. A size mostly moves to a neighbouring one."""
        space = self._space(parent)
        child = dict(parent)
        if space and space.options:
            name = self._random.choice(list(space.options))
            values = space.options[name]
            if (old := child.pop(name, None)) is None or self._random.random() < 0.75:
                if isinstance(old, int) and old in values and self._random.random() < 0.6:
                    values = values[max(values.index(old) - 1, 0) : values.index(old) + 2]
                child[name] = self._random.choice(values)
        return child

    def _drawn(self) -> Decisions:
        space = self._random.choice(
            [space for space in self._spaces.values() if space.options] or [self._spaces[frozenset()]]
        )
        drawn = {name: self._random.choice([None, *values]) for name, values in space.options.items()}
        return {**space.structure, **{name: value for name, value in drawn.items() if value is not None}}


def _identity(features: Features) -> Identity:
    """Returns what is equal for decisions with the same effect, such as two sizes that both cover a loop."""
    return frozenset(item for item in features.items() if item[0] != "estimate")


def _fastest(records: Sequence[Record]) -> list[Record]:
    timed = [record for record in records if record.speedup]
    return sorted(timed, key=lambda record: -(record.confirmed or record.speedup or 0))[:_PARENTS]
