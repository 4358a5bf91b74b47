"""Holds the decisions that a search can make, describes them without scheduling them, and draws and mutates them."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.auto.choices import Choice, Decisions, Features, Value
from tilewright.tuner.learned_model import ESTIMATE
from tilewright.tuner.sketches import structural_changes

Identity = frozenset[tuple[str, object]]

_PENALTY = 0.01
"""What any decision is expected to lose before there are measurements, since the rules are mostly right."""


class _Knob(NamedTuple):
    values: tuple[Value, ...]
    default: Value | None
    """The rule's own value, if it tells."""


def _knobs(choices: Sequence[Choice]) -> dict[str, _Knob]:
    defaults = {f"{c.name}.{knob}": value for c in choices for knob, value in c.defaults.items()}
    options = (option for choice in choices if not choice.structural for option in choice.options.items())
    return {name: _Knob(values, defaults.get(name)) for name, values in options}


class _SketchSpace:
    """Holds the options of one sketch, and the sketches that differ from it in one decision."""

    def __init__(self, structure: Decisions, choices: Sequence[Choice]) -> None:
        self.structure = structure
        self.knobs = _knobs(choices)
        self.neighbours = [
            {**structure, **change} for change in structural_changes(choices) if not change.keys() <= structure.keys()
        ]
        self._described = [choice for choice in choices if choice.describe]
        self.covered = {name for choice in self._described for name in choice.options}
        self._known: dict[tuple[object, ...], Features] = {}
        self._cycles = _cycles(self._outcomes({}))

    def _outcomes(self, decisions: Decisions) -> dict[str, float]:
        features: dict[str, float] = {}
        for number, choice in enumerate(self._described):
            values = choice.values(decisions)
            if choice.describe and (key := (number, *values.items())) not in self._known:
                self._known[key] = {f"{choice.name}: {n}": float(x) for n, x in choice.describe(values).items()}
            features |= self._known[key]
        return features

    def describe(self, decisions: Decisions) -> dict[str, float]:
        features = self._outcomes(decisions)
        features[ESTIMATE] = math.log(self._cycles / _cycles(features)) - _PENALTY * len(decisions)
        for name, value in ((name, value) for name, value in decisions.items() if name not in self.covered):
            if isinstance(value, int) and name in self.knobs:
                features[name] = _octaves(value, self.knobs[name].default)
            else:
                features[f"{name} = {value}"] = 1
        return features


def _cycles(features: Features) -> float:
    return 1 + sum(value for name, value in features.items() if name.endswith(": cycles"))


def _octaves(value: Value, origin: Value | None) -> float:
    """Returns how often a size doubles from another one, or from nothing. Words are all equally far apart."""
    if isinstance(value, str) or isinstance(origin, str):
        return 1
    return math.log2(max(value + 1, 0.5) / (0.5 if origin is None else max(origin + 1, 0.5)))


class Space:
    """Holds the sketches of a task that have been met so far."""

    def __init__(self, generator: random.Random) -> None:
        self._random = generator
        self._sketches: dict[Identity, _SketchSpace] = {}
        self._structural: set[str] = set()

    def structure(self, decisions: Decisions) -> Decisions:
        """Returns the decisions that set a candidate's sketch apart."""
        return {name: value for name, value in decisions.items() if name in self._structural}

    def _sketch(self, decisions: Decisions) -> _SketchSpace | None:
        return self._sketches.get(frozenset(self.structure(decisions).items()))

    def knows(self, decisions: Decisions) -> bool:
        """Says whether a candidate's sketch has been met."""
        return self._sketch(decisions) is not None

    def learn(self, decisions: Decisions, choices: Sequence[Choice]) -> None:
        """Takes note of the sketch that some decisions have led to."""
        self._structural.update(name for choice in choices if choice.structural for name in choice.options)
        structure = self.structure(decisions)
        self._sketches.setdefault(frozenset(structure.items()), _SketchSpace(structure, choices))

    def neighbours(self, decisions: Decisions) -> list[Decisions]:
        """Lists the sketches that differ from a candidate's in one decision."""
        return list(sketch.neighbours) if (sketch := self._sketch(decisions)) else []

    def describe(self, decisions: Decisions) -> dict[str, float]:
        """Returns the features of some decisions, with the estimate of the rules that they belong to."""
        return (self._sketch(decisions) or self._sketches[frozenset()]).describe(decisions)

    def identity(self, decisions: Decisions) -> Identity:
        """Returns what is equal for decisions with the same effect, such as two sizes that both cover a loop."""
        return frozenset(item for item in self.describe(decisions).items() if item[0] != ESTIMATE)

    def drawn(self) -> Decisions:
        """Draws a sketch, and then each of its decisions. To leave one to its rule is as likely as any value."""
        sketches = list(self._sketches.values())
        sketch = self._random.choice([each for each in sketches if each.knobs] or sketches)
        drawn = {name: self._random.choice([None, *knob.values]) for name, knob in sketch.knobs.items()}
        return {**sketch.structure, **{name: value for name, value in drawn.items() if value is not None}}

    def crossed(self, first: Decisions, second: Decisions) -> Decisions:
        """Returns a candidate of the second one's sketch, with decisions of both."""
        sketch = self._sketch(second)
        assert sketch
        fitting = {
            name: value for name, value in first.items() if name in sketch.knobs and value in sketch.knobs[name].values
        }
        return {**fitting, **{n: v for n, v in second.items() if n not in fitting or self._random.random() < 0.5}}

    def mutated(self, parent: Decisions, choices: Sequence[Choice] | None, count: int) -> Decisions:
        """Changes some decisions, or leaves them to their rules again. A size mostly moves to one nearby.

        One decision can make others idle, or move their defaults. The parent's own `choices` show that, if known.
        """
        sketch = self._sketch(parent)
        assert sketch
        knobs = sketch.knobs
        if choices is not None:
            own = _knobs(choices) | {name: knobs[name] for name in sketch.covered & knobs.keys()}
            knobs = {name: own[name] for name in knobs if name in own}
        child = {name: value for name, value in parent.items() if name in knobs or name in sketch.structure}
        for name in self._random.sample(list(knobs), min(count, len(knobs))):
            values, default = knobs[name]
            old = child.pop(name, default)
            others = [value for value in values if value not in (old, default) and value in sketch.knobs[name].values]
            if others and (name not in parent or self._random.random() < 0.8):
                weights = [1 if old is None else 4 ** -abs(_octaves(value, old)) for value in others]
                child[name] = self._random.choices(others, weights)[0]
        return child
