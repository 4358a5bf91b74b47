"""Describes the values that a call reads besides its plain arguments: globals, closures and attributes."""

from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np

from tilewright.ir.arguments import same_constant


@dataclass(frozen=True, eq=False)
class Place:
    """Refers to an entry of a dictionary or to an attribute. Its value is None while it is missing."""

    owner: Any
    name: str

    def get(self) -> Any:
        """Returns the present value."""
        if isinstance(self.owner, dict):
            return self.owner.get(self.name)
        try:
            return getattr(self.owner, self.name, None)
        except ValueError:  # an empty closure cell
            return None

    @property
    def key(self) -> tuple[int, str]:
        """Returns what is equal for two references to the same entry."""
        return id(self.owner), self.name


@dataclass(frozen=True, eq=False)
class Guard:
    """Records a captured value that is compiled in, so that each call can check that it is unchanged."""

    place: Place
    value: object
    label: str

    def holds(self) -> bool:
        """Says whether the value is still the one that is compiled in."""
        return same_constant(self.place.get(), self.value)

    def __str__(self) -> str:
        return f"{self.label} was {self.value!r} and is {self.place.get()!r}"


@dataclass(frozen=True)
class Magnitude:
    """Says which argument a size is the absolute value of, where that is a negative integer or one of NumPy's."""

    parameter: str
    type: type[int | np.int64]
    sign: int


def code_guards(function: FunctionType) -> list[Guard]:
    """Guards the code and the defaults, which a reloading tool replaces in place. A new default changes no call."""
    name = function.__name__
    keywords = function.__kwdefaults__ or {}
    attributes = (each for each in ("__code__", "__defaults__", "__kwdefaults__") if getattr(function, each))
    guards = [Guard(Place(function, each), getattr(function, each), f"{name}.{each}") for each in attributes]
    return guards + [Guard(Place(keywords, key), value, f"{name}'s default {key}") for key, value in keywords.items()]
