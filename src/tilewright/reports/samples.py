"""Sampling a statement's instances at random, so that estimates and pictures take the same time at any size."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from tilewright.analysis.counting import box_and_conditions
from tilewright.ir.accesses import Context
from tilewright.ir.conditions import variable_bounds
from tilewright.ir.evaluator import value_at
from tilewright.ir.expr import Constraint
from tilewright.ir.index import Index
from tilewright.ir.program import MAX_SIZE


@dataclass(frozen=True)
class InstanceSample:
    """Holds weighted random points of a statement's iteration domain."""

    points: Mapping[str, Any]
    """The values of each loop and each size."""
    weights: Any
    """How many instances each point stands for."""

    @property
    def instances(self) -> float:
        return float(self.weights.sum())

    def values(self, value: Index) -> Any:
        """Evaluates an index at each point."""
        return np.broadcast_to(value_at(value, self.points), self.weights.shape)

    def trip_counts(self, context: Context) -> dict[str, int]:
        """Measures how many values each loop takes. One whose bounds depend on data is taken to be very long."""
        return {name: int(np.ptp(self.points[name])) + 1 if name in self.points else MAX_SIZE for name in context.names}

    def typical(self) -> dict[str, range]:
        """Returns one typical point, as a range of one value for each variable."""
        chosen = np.searchsorted(np.cumsum(self.weights), self.instances / 2)
        return {name: range(own[chosen], own[chosen] + 1) for name, own in self.points.items()}


def sample(
    context: Context, hints: Mapping[str, int], count: int, within: Mapping[str, range] | None = None
) -> InstanceSample:
    """Draws up to `count` instances of a statement, with the loops in `within` limited to those ranges.

    From the innermost loop outwards, each variable is drawn from the values that those already drawn allow.
    """
    box, conditions = box_and_conditions(context, hints)
    box |= {name: own for name, own in (within or {}).items() if name in box}
    generator = np.random.default_rng(0)
    weights = np.full(count, 1 / count)
    points: dict[str, Any] = {name: np.full(count, hint) for name, hint in hints.items()}
    for name in sorted(box, key=lambda name: len(box[name]) == 1)[::-1]:
        limits = (c for c in conditions if isinstance(c, Constraint) and c.variables - points.keys() == {name})
        starts, stops = variable_bounds([side for limit in limits for side in limit.sides], name)
        low = reduce(np.maximum, [value_at(each, points) for each in starts], np.full(count, box[name].start))
        stop = reduce(np.minimum, [value_at(each, points) for each in stops], np.full(count, box[name].stop))
        points[name] = generator.integers(low, np.maximum(stop, low + 1))
        weights = weights * np.maximum(stop - low, 0)
    for each in conditions:
        weights = weights * value_at(each, points)
    return InstanceSample({name: own[weights > 0] for name, own in points.items()}, weights[weights > 0])
