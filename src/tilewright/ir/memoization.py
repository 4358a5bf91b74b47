"""Offers three ways to compute an answer only once: for an object, for a node, and for the arguments of a function."""

from collections.abc import Callable
from functools import lru_cache, wraps
from itertools import count
from typing import Any, Generic, Self, TypeVar, cast, overload

T = TypeVar("T")
S = TypeVar("S")
F = TypeVar("F", bound=Callable[..., Any])

_RECENT_CALLS = 1 << 12
_numbers = count()
_clearers: list[Callable[[], None]] = []


class lazy_property(Generic[T]):
    """A property that is computed when it is first read, and then kept.

    `functools.cached_property` does the same, but in Python 3.11 it takes a lock that costs more than most answers.
    """

    def __init__(self, function: Callable[[Any], T]) -> None:
        self._function = function
        self._name = function.__name__
        self.__doc__ = function.__doc__

    @overload
    def __get__(self, owner: None, kind: type | None = None) -> Self: ...
    @overload
    def __get__(self, owner: object, kind: type | None = None) -> T: ...
    def __get__(self, owner: Any, kind: type | None = None) -> Any:
        if owner is None:
            return self
        value = owner.__dict__[self._name] = self._function(owner)
        return value


def remembered(function: Callable[[S], T]) -> Callable[[S], T]:
    """Keeps a function's answer on the node that it is about. Most nodes outlive many steps of a schedule."""
    key = f"{function.__name__} {next(_numbers)}"

    @wraps(function)
    def lookup(node: Any) -> Any:
        facts = node.__dict__
        if (fact := facts.get(key, facts)) is facts:
            fact = facts[key] = function(node)
        return fact

    return lookup


def memoized(function: F) -> F:
    """Keeps a pure function's answers for its recent arguments. Callers must not change an answer.

    A lookup is fastest if the arguments are interned values, strings, numbers and tuples of these.
    """
    cached = lru_cache(_RECENT_CALLS, typed=True)(function)
    _clearers.append(cached.cache_clear)
    return cast(F, cached)


def forget_answers() -> None:
    """Empties the caches of all `memoized` functions, which frees the nodes that only they hold."""
    for clear in _clearers:
        clear()
