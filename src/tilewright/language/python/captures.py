"""Values that a function takes from its module, its closure or an object's attributes."""

from dataclasses import dataclass
from typing import Any

import numpy as np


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
        return _same(self.place.get(), self.value)

    def __str__(self) -> str:
        return f"{self.label} was {self.value!r} and is {self.place.get()!r}"


def _same(first: object, second: object) -> bool:
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    return isinstance(first, int | float | str | np.generic | np.dtype) and repr(first) == repr(second)
