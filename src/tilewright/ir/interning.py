"""Defines the immutable values of the IR, and the interning (hash-consing) that makes equal ones the same object."""

import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import lru_cache
from operator import attrgetter
from typing import Any, ClassVar, TypeVar, dataclass_transform

from tilewright.ir.memoization import forget_answers, lazy_property

T = TypeVar("T")

_RECENT_VALUES = 1 << 14
"""This many interned values are kept alive, with what is known about them, in case they are built again."""
_SWEPT_AT = 1 << 16
"""The least size at which the table is swept. This bounds the memory that all caches of the compiler hold."""


class Immutable:
    """A value that is compared by its positional fields. Keyword-only fields are notes, which do not count.

    Fields are slots. The instance dictionary holds only cached answers, and is neither copied nor pickled.
    """

    __slots__ = ("__dict__", "__weakref__")
    __match_args__: ClassVar[tuple[str, ...]] = ()
    _values: ClassVar[Callable[[Any], tuple[Any, ...]]]
    _notes: ClassVar[tuple[str, ...]]
    _shown: ClassVar[tuple[str, ...]]

    def identity(self) -> tuple[object, ...]:
        """Returns what equality compares."""
        return type(self)._values(self)

    @lazy_property
    def _hash(self) -> int:
        return hash((type(self), self.identity()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (type(other) is type(self) and self.identity() == other.identity())

    def __repr__(self) -> str:
        return f"{type(self).__qualname__}({', '.join([f'{n}={getattr(self, n)!r}' for n in self._shown])})"


class Interned(Immutable):
    """A value of which no second, equal one exists, so that comparing and hashing it take constant time.

    Its fields must be hashable, and it has no notes, since the first one built would decide them for all.
    """

    __slots__ = ()
    __hash__ = object.__hash__
    __eq__ = object.__eq__
    _initialize: ClassVar[Callable[..., None]]
    _numbers: ClassVar[tuple[tuple[str, type], ...]]

    def __reduce__(self) -> tuple[Any, ...]:
        """Builds the value again on loading, which interns it in the process that loads it."""
        return type(self), type(self)._values(self)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
def immutable(cls: type[T]) -> type[T]:
    """Declares a subclass of `Immutable`, whose annotations are its fields."""
    kind: Any = dataclass(frozen=True, slots=True, eq=False, repr=False)(cls)
    kind._values = _getter(kind.__match_args__)
    kind._notes = tuple(each.name for each in fields(kind) if each.kw_only)
    kind._shown = tuple(each.name for each in fields(kind) if each.repr)
    if issubclass(kind, Interned):
        assert not kind._notes, f"{kind.__name__} is interned, so it cannot have keyword-only fields"
        kind._numbers = tuple((each.name, each.type) for each in fields(kind) if each.type in (int, bool))
        kind._initialize, kind.__init__ = kind.__init__, object.__init__
        if "__new__" not in vars(kind):
            kind.__new__ = staticmethod(_recently_interned)
    return kind  # type: ignore[no-any-return]


def _getter(names: tuple[str, ...]) -> Callable[[Any], tuple[Any, ...]]:
    if len(names) > 1:
        return attrgetter(*names)
    return lambda value: tuple([getattr(value, name) for name in names])


class _Table:
    """Every interned value that is alive, by its class and identity. It holds them weakly."""

    def __init__(self) -> None:
        self.entries: dict[object, weakref.ref[Interned]] = {}
        self.limit = _SWEPT_AT
        self.lock = threading.RLock()

    def add(self, new: Interned) -> Interned:
        """Returns the value that equals a new one, which is the new one itself if there is no other."""
        key = type(new), *new.identity()
        reference = weakref.ref(new)
        with self.lock:
            if (old := self.entries.setdefault(key, reference)()) is None:
                del self.entries[key]  # so that the entry comes after those of its children
                self.entries[key] = reference
            if len(self.entries) > self.limit:
                self.sweep()
        return old or new

    def sweep(self) -> None:
        """Forgets the values that nothing uses any more.

        Cached answers keep values alive, even those of programs long gone, so all of them are dropped. A key keeps a
        value's children alive, so parents go first.
        """
        forget_answers()
        _recently_interned.cache_clear()
        for reference in list(self.entries.values()):
            if value := reference():
                value.__dict__.clear()
        keys = list(self.entries)
        while keys:
            if self.entries[key := keys.pop()]() is None:
                del self.entries[key]
        self.limit = max(_SWEPT_AT, 2 * len(self.entries))


_TABLE = _Table()
os.register_at_fork(before=_TABLE.lock.acquire, after_in_parent=_TABLE.lock.release, after_in_child=_TABLE.lock.release)


def intern(cls: Any, *values: Any, **named: Any) -> Any:
    """Returns the one value of a class with these fields."""
    new = object.__new__(cls)
    cls._initialize(new, *values, **named)
    for name, kind in cls._numbers:
        # 1, True and NumPy's integers are equal but print differently, so none may stand in for another.
        if type(number := getattr(new, name)) is not kind and number == kind(number):
            object.__setattr__(new, name, kind(number))
    return _TABLE.add(new)


_recently_interned = lru_cache(_RECENT_VALUES)(intern)
