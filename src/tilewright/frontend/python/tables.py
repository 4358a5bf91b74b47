"""Dictionaries and sets, which are hash tables over growing lists. `table_methods.py` has their operations."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np

from tilewright.frontend.python import growing
from tilewright.frontend.python.arrays import copy_of, table
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.growing import Returner, StoredList
from tilewright.frontend.python.registry import for_lists
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import (
    Container,
    Iteration,
    ListLiteral,
    Value,
    describe,
    has_complex,
    is_number,
    number,
)
from tilewright.ir.expr import Op, conjunction
from tilewright.ir.index import ZERO, Index
from tilewright.runtime import result_forms
from tilewright.runtime.result_forms import Applied, Constant, ResultForm

EMPTY = -1
VACATED = -2
"""What a slot holds if it has no entry: it never had one, or that was removed."""
REMOVED = np.uint64(2**64 - 1)
"""The code of an entry that was removed. No key has it."""
LEAST_SLOTS = 8


class Storage(NamedTuple):
    """Holds a table's lists. The entries lie in the order of their insertion, and each slot has the number of one."""

    slots: Any
    codes: Any
    """The hash of each entry's key."""
    keys: Any
    values: Any
    counts: Any
    """An array, with the numbers of the keys and of the slots that are not empty, and where `pop` looks next."""


@dataclass(frozen=True)
class HashTable(Container):
    """Stands for a dictionary or a set, or for what a dictionary's `keys`, `values` or `items` returns."""

    kind: type
    storage: Storage
    name: str
    temporaries: frozenset[str]
    view: str | None = None

    def __str__(self) -> str:
        return f"a dictionary's {self.view}" if self.view else "a dictionary" if self.kind is dict else "a set"

    def length(self) -> Value:
        return number(self.storage.slots.builder.keep("length", self.storage.counts.element([ZERO])))

    def entries(self, order: StoredList) -> Iteration:
        """Returns the loop over the entries that have these numbers."""
        builder, storage = order.builder, self.storage
        numbers = (order if storage.keys.column else storage.keys).iteration()
        sizes = self.length, storage.codes.length
        before = [size().expr for size in sizes]

        def item(position: Index) -> Value:
            is_same = conjunction(Op("eq", (size().expr, old)) for size, old in zip(sizes, before, strict=True))
            builder.check(is_same, "RuntimeError", f"{self} changed size during a loop over it")
            entry = numbers.item(position)
            if self.view == "items":
                return storage.keys.item(entry), storage.values.item(entry)
            return (storage.values if self.view == "values" else storage.keys).item(entry)

        return Iteration(numbers.bounds, item) if storage.keys.column else numbers

    def returned(self, returner: Returner) -> ResultForm:
        """Returns the form in which the kernel's caller gets it."""
        if self.view:
            raise Refusal(f"a kernel cannot return {self}", "Return a list of them.")
        lists = (each.returned(each.key, returner) for each in self.storage[1 : 4 if self.kind is dict else 3])
        return Applied(result_forms.hash_table, (Constant(REMOVED), *lists))


def new_table(builder: Builder, key: Hashable, kind: type) -> HashTable:
    """Makes an empty dictionary or set."""
    before = builder.arrays | builder.scalars
    slots = growing.new_list(builder, (key, "slots"), (EMPTY,) * LEAST_SLOTS)
    lists = (growing.new_list(builder, (key, name)) for name in ("codes", "keys", "values"))
    codes, keys, values = lists
    storage = Storage(slots, codes, keys, values, copy_of(builder, table(builder, (0, 0, 0)), "counts"))
    return HashTable(kind, storage, slots.name, frozenset((builder.arrays | builder.scalars) - before))


@for_lists
def storage_of(_: Builder, owner: HashTable) -> Storage:
    """Returns the lists of a table."""
    return owner.storage


@for_lists
def viewed(_: Builder, owner: HashTable, view: str) -> HashTable:
    """Returns a dictionary's keys, values or items."""
    return replace(owner, view=view)


@for_lists
def as_key(builder: Builder, owner: HashTable, key: Value) -> Value:
    """Converts a key to its declared type, if it has one, and refuses what cannot be a key."""
    if isinstance(key, str):
        raise Refusal("a string cannot be a key in a kernel", "Use a named tuple, or number the strings.")
    if not _is_key(key):
        raise Refusal(f"a key must be a real number or a tuple of such, but this is {describe(key)}")
    return cast(StoredList, owner.storage.keys).as_item(key)


def _is_key(value: Value) -> bool:
    if isinstance(value, tuple):
        return not isinstance(value, ListLiteral) and all(map(_is_key, value))
    return is_number(value) and not has_complex(value)
