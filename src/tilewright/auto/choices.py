"""The decisions that rules leave open. A rule's own answer stands wherever nothing else is decided."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

Value = int | str

Decisions = Mapping[str, Value]
"""By `choice.knob`."""

Features = Mapping[str, float]


@dataclass(frozen=True)
class Choice:
    """Knobs that one rule turns together. It is plain data, so that it can travel between processes."""

    name: str
    knobs: Mapping[str, tuple[Value, ...]]
    structural: bool = False
    """Whether turning them leads to other choices, and so to another sketch."""
    describe: Callable[[Decisions], Features] | None = None
    """From the values of its knobs to what a cost model should know. `cycles` is its own estimate.

    Values with the same features have the same outcome.
    """

    @property
    def options(self) -> dict[str, tuple[Value, ...]]:
        return {f"{self.name}.{knob}": values for knob, values in self.knobs.items() if values}

    def values(self, decisions: Decisions) -> dict[str, Value]:
        """What is decided about its knobs, as far as these are among their options."""
        found = ((knob, decisions.get(f"{self.name}.{knob}")) for knob in self.knobs)
        return {knob: value for knob, value in found if value is not None and value in self.knobs[knob]}


def sizes_up_to(extent: int, least: int = 4) -> tuple[int, ...]:
    """Powers of two and three times those, up to the first that covers the extent. Most do not divide it."""
    sizes = sorted(base << power for base in (2, 3) for power in range(24))
    return tuple(
        size
        for size, smaller in zip(sizes, [0, *sizes], strict=False)
        if size >= least and smaller < max(extent, least)
    )
