"""Values that a function takes from its module, its closure or an object's attributes."""

from dataclasses import dataclass
from types import FunctionType
from typing import Any

from tilewright.ir.calls import same_constant


@dataclass(frozen=True, eq=False)
class Place:
    """An entry of a dictionary or an attribute. It holds None while it is missing."""

    owner: Any
    name: str

    def get(self) -> Any:
        if isinstance(self.owner, dict):
            return self.owner.get(self.name)
        try:
            return getattr(self.owner, self.name, None)
        except ValueError:  # an empty closure cell
            return None

    @property
    def key(self) -> tuple[int, str]:
        return id(self.owner), self.name


@dataclass(frozen=True, eq=False)
class Guard:
    """A captured value that is compiled in, so that each call has to check it."""

    place: Place
    value: object
    label: str

    def holds(self) -> bool:
        return same_constant(self.place.get(), self.value)

    def __str__(self) -> str:
        return f"{self.label} was {self.value!r} and is {self.place.get()!r}"


def code_guards(function: FunctionType) -> list[Guard]:
    """For what a tool that reloads code replaces in place. A default that is added cannot change a valid call."""
    name, keywords = function.__name__, function.__kwdefaults__ or {}
    attributes = (each for each in ("__code__", "__defaults__", "__kwdefaults__") if getattr(function, each))
    guards = [Guard(Place(function, each), getattr(function, each), f"{name}.{each}") for each in attributes]
    return guards + [Guard(Place(keywords, key), value, f"{name}'s default {key}") for key, value in keywords.items()]
