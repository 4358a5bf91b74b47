"""Builds what a function returns from its program's results, where that is more than one of them or a flat tuple."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Returned:
    """Stands for one of the program's results."""

    position: int

    def __call__(self, results: Sequence[Any]) -> Any:
        return results[self.position]


@dataclass(frozen=True)
class Constant:
    """Stands for an object that is known when compiling, such as None or a string."""

    value: object

    def __call__(self, _: Sequence[Any]) -> Any:
        return self.value


@dataclass(frozen=True)
class Group:
    """Stands for a tuple, a named tuple or a list."""

    kind: type[tuple[Any, ...] | list[Any]]
    items: tuple["ResultForm", ...]

    def __call__(self, results: Sequence[Any]) -> Any:
        items = [item(results) for item in self.items]
        return tuple.__new__(self.kind, items) if issubclass(self.kind, tuple) else items


@dataclass(frozen=True)
class Either:
    """Stands for one of two forms, which another result chooses."""

    condition: "ResultForm"
    then: "ResultForm"
    otherwise: "ResultForm"

    def __call__(self, results: Sequence[Any]) -> Any:
        return (self.then if self.condition(results) else self.otherwise)(results)


ResultForm = Returned | Constant | Group | Either
