"""Builds what a function returns from its program's results, where that is more than one of them or a flat tuple."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

from tilewright.ir.arguments import Array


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


@dataclass(frozen=True)
class Applied:
    """Stands for what a function makes of other forms."""

    function: Callable[..., Any]
    parts: tuple["ResultForm", ...]

    def __call__(self, results: Sequence[Any]) -> Any:
        return self.function(*[part(results) for part in self.parts])


ResultForm = Returned | Constant | Group | Either | Applied


def python_list(numbers: Array) -> Any:
    """Makes a list of Python's numbers, or nested lists of them."""
    return numbers.tolist()


def numpy_list(numbers: Array) -> list[Any]:
    """Makes a list of NumPy's numbers, or nested lists of them."""
    return list(numbers if numbers.ndim == 1 else map(numpy_list, numbers))


def tuple_list(kind: type[tuple[Any, ...]], *columns: list[Any]) -> list[Any]:
    """Makes a list of tuples or named tuples from the lists of their items."""
    rows = zip(*columns, strict=True)
    return list(rows) if kind is tuple else [kind(*row) for row in rows]


def array_list(pool: Array, spans: Array) -> list[Array]:
    """Makes a list of arrays, each from its start in a pool and its shape."""
    return [pool[start : start + math.prod(shape)].reshape(shape) for start, *shape in spans.tolist()]


def nested_list(pool: list[Any], runs: Array, numbers: Array) -> list[list[Any]]:
    """Makes a list of lists, each of which is a run of a pool."""
    inner = [pool[start : start + length] for start, length, _ in runs.tolist()]
    return [inner[number] for number in numbers.tolist()]


def hash_table(removed: int, codes: list[int], keys: list[Any], values: list[Any] | None = None) -> Any:
    """Makes a dictionary, or without values a set, of the entries that have not been removed."""
    kept = compress(keys if values is None else zip(keys, values, strict=True), (code != removed for code in codes))
    return set(kept) if values is None else dict(kept)
