"""Predicts the logarithm of a candidate's speedup: an estimate, and boosted trees that learn what it gets wrong."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.auto.choices import Features
from tilewright.records.database import Record

ESTIMATE = "estimated gain"
"""The feature that the model starts from, which is the logarithm of the estimated speedup."""

WORST = math.log(0.25)
"""The gain that a failure counts as. Telling slower candidates apart would only waste the trees."""

Sample = tuple[Features, float]
"""A candidate's features and its gain."""

_LEAST_SAMPLES = 5
_TREES = 30
_PARAMETERS = {
    "objective": "l2",
    "learning_rate": 0.15,
    "num_leaves": 10,
    "min_data_in_leaf": 2,
    "min_data_in_bin": 1,
    "max_bin": 63,
    "feature_fraction": 0.6,
    "lambda_l2": 1.0,
    "boost_from_average": False,
    "force_col_wise": True,
    "num_threads": 1,
    "verbosity": -1,
}


def gain(record: Record) -> float:
    """Returns the logarithm of a trial's speedup."""
    return max(math.log(record.speedup), WORST) if record.speedup else WORST


def samples_of(records: Sequence[Record]) -> list[Sample]:
    """Returns what can be learned from records. Those of a version with other features teach nothing."""
    return [(record.features, gain(record)) for record in records if ESTIMATE in record.features]


class LearnedModel:
    """Corrects the predictions of a `base` model, or else the estimates. Without samples, it changes nothing.

    `least` is the gain below which the samples tell nothing apart.
    """

    def __init__(
        self, samples: Sequence[Sample] = (), base: "LearnedModel | None" = None, least: float = WORST
    ) -> None:
        self._base = base
        self._columns = {name: n for n, name in enumerate(sorted({name for each, _ in samples for name in each}))}
        self._trees: Any = None
        if len(samples) >= _LEAST_SAMPLES:
            import lightgbm  # noqa: PLC0415 (it is slow to load)

            features, gains = zip(*samples, strict=True)
            errors = np.maximum(gains - np.maximum(self.predict(features), least), 2 * WORST)
            weights = np.exp(np.minimum(gains, 1))  # Fast candidates matter most.
            data = lightgbm.Dataset(self._table(features), errors, weight=weights, params=_PARAMETERS)
            self._trees = lightgbm.train(_PARAMETERS, data, _TREES, keep_training_booster=True)

    def _table(self, features: Sequence[Features]) -> NDArray[np.float64]:
        table = np.zeros((len(features), len(self._columns)))
        for row, own in zip(table, features, strict=True):
            for name in own.keys() & self._columns.keys():
                row[self._columns[name]] = own[name]
        return table

    def predict(self, features: Sequence[Features]) -> NDArray[np.float64]:
        """Returns each candidate's predicted gain."""
        start = self._base.predict(features) if self._base else np.maximum([f[ESTIMATE] for f in features], WORST)
        return start + self._trees.predict(self._table(features), num_threads=1) if self._trees and features else start
