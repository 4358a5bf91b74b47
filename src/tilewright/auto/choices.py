"""The decisions that rules leave open. A rule's own answer stands wherever nothing else is decided."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

Value = int | str

Decisions = Mapping[str, Value]
"""The tuner's decisions, by the key `choice.knob`."""

Features = Mapping[str, float]


@dataclass(frozen=True)
class Choice:
    """The parameters, or knobs, that one rule leaves to the tuner. It is plain data, so workers can send it."""

    name: str
    knobs: Mapping[str, tuple[Value, ...]]
    structural: bool = False
    """Whether other values lead to other choices later on, and so to another sketch."""
    describe: Callable[[Decisions], Features] | None = None
    """Maps values of the knobs to features for the tuner's cost model. The feature `cycles` is the rule's estimate.

    Values with the same features have the same outcome.
    """
    defaults: Decisions = field(default_factory=dict)
    """The rule's own value for each knob, near which the search looks first."""

    @property
    def options(self) -> dict[str, tuple[Value, ...]]:
        """The values that each knob can take, by the keys that decisions have."""
        return {f"{self.name}.{knob}": values for knob, values in self.knobs.items() if values}

    def values(self, decisions: Decisions) -> dict[str, Value]:
        """Returns the decisions about its knobs, without any value that a knob cannot take here."""
        found = ((knob, decisions.get(f"{self.name}.{knob}")) for knob in self.knobs)
        return {knob: value for knob, value in found if value is not None and value in self.knobs[knob]}


def sizes_up_to(extent: int, least: int = 4) -> tuple[int, ...]:
    """Lists tile sizes to try: powers of two and three times those, up to the first that covers the extent."""
    sizes = sorted(base << power for base in (2, 3) for power in range(24))
    return tuple(
        size
        for size, smaller in zip(sizes, [0, *sizes], strict=False)
        if size >= least and smaller < max(extent, least)
    )
