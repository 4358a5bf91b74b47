"""Predicts the speed of candidates, with boosted trees that correct the rules' own estimates."""

import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.auto.choices import Choice, Decisions, Features
from tilewright.records.database import Record

_LEAST_TRIALS = 8
_WORST = math.log(0.4)
"""The logarithm of the speedup that a failure counts as. Telling slower ones apart would only waste the trees."""

_DECISION_PENALTY = 0.01
"""What any decision is expected to lose before there are measurements, since the rules are mostly right."""

_PARAMETERS = {
    "objective": "l2",
    "learning_rate": 0.1,
    "num_leaves": 10,
    "min_data_in_leaf": 2,
    "min_data_in_bin": 1,
    "feature_fraction": 0.6,
    "lambda_l2": 1.0,
    "num_threads": 1,
    "verbosity": -1,
}
_TREES = 60


class FeatureExtractor:
    """Computes the features of the candidates of one sketch."""

    def __init__(self, choices: Sequence[Choice]) -> None:
        self._choices = choices
        self._known: dict[tuple[object, ...], Features] = {}
        self.covered = {name for choice in choices if choice.describe for name in choice.options}
        self._cycles = self._estimate(self._outcomes({}))

    def _outcomes(self, decisions: Decisions) -> dict[str, float]:
        features: dict[str, float] = {}
        for number, choice in enumerate(self._choices):
            if choice.describe:
                values = choice.values(decisions)
                if (key := (number, *values.items())) not in self._known:
                    self._known[key] = {f"{choice.name}: {n}": float(x) for n, x in choice.describe(values).items()}
                features |= self._known[key]
        return features

    def _estimate(self, features: Features) -> float:
        return 1 + sum(value for name, value in features.items() if name.endswith(": cycles"))

    def __call__(self, decisions: Decisions) -> dict[str, float]:
        features = self._outcomes(decisions)
        features["estimate"] = math.log(self._cycles / self._estimate(features)) - _DECISION_PENALTY * len(decisions)
        for name, value in ((name, value) for name, value in decisions.items() if name not in self.covered):
            features[name] = value + 1 if isinstance(value, int) else zlib.crc32(value.encode()) % 997 + 1
        return features


class LearnedModel:
    """Predicts the logarithm of a candidate's speedup over the default."""

    def __init__(self, own: Sequence[Record], similar: Sequence[Record] = (), seed: int = 0) -> None:
        trials = [*own, *similar]
        self._names = sorted({name for record in trials for name in record.features})
        self._trees: Any = None
        if len(trials) >= _LEAST_TRIALS and self._names:
            import lightgbm  # noqa: PLC0415 (it is slow to load)

            features = [record.features for record in trials]
            speedups = [max(math.log(record.speedup), _WORST) if record.speedup else _WORST for record in trials]
            # Fast candidates matter most, and the same program at other sizes is only a hint.
            weights = np.exp(speedups) * np.repeat([1, 0.25], [len(own), len(similar)])
            data = lightgbm.Dataset(
                self._table(features), speedups - _estimates(features), weight=weights, params=_PARAMETERS
            )
            self._trees = lightgbm.train(_PARAMETERS | {"seed": seed}, data, _TREES)

    def _table(self, features: Sequence[Features]) -> NDArray[np.float64]:
        return np.array([[each.get(name, 0) for name in self._names] for each in features], np.float64)

    def predict(self, features: Sequence[Features]) -> NDArray[np.float64]:
        """Returns the predicted logarithm of each candidate's speedup."""
        estimates = _estimates(features)
        return estimates + self._trees.predict(self._table(features), num_threads=1) if self._trees else estimates


def _estimates(features: Sequence[Features]) -> NDArray[np.float64]:
    return np.maximum([each.get("estimate", 0) for each in features], _WORST)
