"""The operations on dictionaries and sets, as kernels that are inlined like a user's helpers.

Keys are hashed and placed as in CPython's sets, so that a loop over a set takes its items in the same order.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.frontend.python.list_methods import set_length
from tilewright.frontend.python.tables import EMPTY, LEAST_SLOTS, REMOVED, VACATED, as_key, storage_of, viewed

_PRIME = np.uint64(2**61 - 1)
_TUPLE_START = np.uint64(2870177450012600261)
_TUPLE_FACTORS = np.uint64(14029467366897019727), np.uint64(11400714785074694791)
_RUN = 9
"""A search tries so many further slots in a row before it jumps."""
_LARGE = 50_000
"""A table with more keys grows by doubling, and a smaller one by twice that."""
_USED, _FILLED, _NEXT = range(3)


def _hash(key: Any) -> Any:
    if isinstance(key, tuple):
        total = _TUPLE_START
        for item in key:
            total += _hash(item) * _TUPLE_FACTORS[0]
            total = (total << 31 | total >> 33) * _TUPLE_FACTORS[1]
        return min(total + (_TUPLE_START ^ 3527539 ^ len(key)), REMOVED - 1)
    if isinstance(key, (float, np.floating)):
        fraction, exponent = math.frexp(abs(float(key)))
        bits, turn = np.uint64(min(1.0, fraction) * 2.0**53), np.uint64((exponent - 53) % 61)
        size = (bits << turn & _PRIME) | bits >> (61 - turn)
    else:
        size = (-np.uint64(np.int64(key)) if key < 0 else np.uint64(key)) % _PRIME
    return -max(size, np.uint64(2)) if key < 0 else size


def _search(table: Any, code: Any, key: Any) -> tuple[int, int]:
    """Returns a key's slot and entry. For a missing key or None, those are where it belongs, and what that holds."""
    slots, codes, keys, _, _ = storage_of(table)
    mask = len(slots) - 1
    start, rest, vacated = int(code & np.uint64(mask)), code, -1
    while True:
        for slot in range(start, start + 1 + (_RUN if start + _RUN <= mask else 0)):
            entry = slots[slot]
            if entry == EMPTY:
                return (slot, EMPTY) if vacated < 0 else (vacated, VACATED)
            if entry == VACATED:
                vacated = slot
            elif key is not None and codes[entry] == code and keys[entry] == key:
                return slot, entry
        rest >>= 5
        start = (5 * start + 1 + int(rest)) & mask


def _find(table: Any, key: Any) -> tuple[int, int]:
    key = as_key(table, key)
    return _search(table, _hash(key), key)


def _make_room(table: Any, count: int) -> None:
    """Places the entries anew, in more than `count` slots."""
    slots, codes, _, _, counts = storage_of(table)
    entries = [entry for entry in slots if entry >= 0]
    size = LEAST_SLOTS
    while size <= count:
        size *= 2
    set_length(slots, size)
    for slot in range(size):
        slots[slot] = EMPTY
    for entry in entries:
        slots[_search(table, codes[entry], None)[0]] = entry
    counts[_FILLED] = counts[_USED]


def _close_gaps(table: Any) -> None:
    """Drops the entries that were removed."""
    slots, codes, keys, values, _ = storage_of(table)
    places, count = np.empty(len(codes), np.int64), 0
    for entry in range(len(places)):
        places[entry] = count
        if codes[entry] != REMOVED:
            codes[count], keys[count] = codes[entry], keys[entry]
            if isinstance(table, dict):
                values[count] = values[entry]
            count += 1
    for slot in range(len(slots)):
        if slots[slot] >= 0:
            slots[slot] = int(places[slots[slot]])
    _set_entry_count(table, count)


def _set_entry_count(table: Any, count: int) -> None:
    for items in storage_of(table)[1 : 4 if isinstance(table, dict) else 3]:
        set_length(items, count)


def _insert(table: Any, key: Any) -> int:
    """Returns a key's entry. A new one has no value yet."""
    slots, codes, keys, _, counts = storage_of(table)
    key = as_key(table, key)
    code = _hash(key)
    slot, entry = _search(table, code, key)
    if entry >= 0:
        return entry
    slots[slot] = len(codes)
    _set_entry_count(table, len(codes) + 1)
    codes[-1], keys[-1] = code, key
    counts[_USED] += 1
    counts[_FILLED] += entry == EMPTY
    if 5 * counts[_FILLED] >= 3 * (len(slots) - 1):
        _make_room(table, len(table) * (2 if len(table) > _LARGE else 4))
    return len(codes) - 1


def _remove(table: Any, slot: int) -> None:
    slots, codes, _, _, counts = storage_of(table)
    codes[slots[slot]] = REMOVED
    slots[slot] = VACATED
    counts[_USED] -= 1
    if len(codes) - len(table) > len(slots):
        _close_gaps(table)


def order(table: Any) -> Any:
    """Lists the numbers of a table's entries, as a loop over it takes them."""
    storage = storage_of(table)
    if isinstance(table, set):
        return [entry for entry in storage.slots if entry >= 0]
    return [entry for entry, code in enumerate(storage.codes) if code != REMOVED]


def contains(table: Any, key: Any) -> bool:
    """Stands in for `key in table`."""
    return _find(table, key)[1] >= 0


def clear(table: Any, /) -> None:
    """Stands in for `clear`."""
    slots, _, _, _, counts = storage_of(table)
    _set_entry_count(table, 0)
    slots.clear()
    slots.extend((EMPTY,) * LEAST_SLOTS)
    counts[:_NEXT] = 0


def are_equal(first: Any, second: Any) -> bool:
    """Stands in for `first == second`."""
    if isinstance(first, dict) != isinstance(second, dict) or len(first) != len(second):
        return False
    return all(key in second and (isinstance(first, set) or first[key] == second[key]) for key in first)


# Dictionaries


def entry_of(table: Any, key: Any) -> int:
    """Returns the entry for `table[key]`."""
    entry = _find(table, key)[1]
    if entry < 0:
        raise KeyError("the key is not in the dictionary")
    return entry


def set_item(table: Any, key: Any, value: Any) -> None:
    """Stands in for `table[key] = value`."""
    storage_of(table).values[_insert(table, key)] = value


def get(table: Any, key: Any, default: Any = None, /) -> Any:
    """Stands in for `dict.get`."""
    entry = _find(table, key)[1]
    return default if entry < 0 else storage_of(table).values[entry]


def setdefault(table: Any, key: Any, default: Any, /) -> Any:
    """Stands in for `dict.setdefault`."""
    count, values = len(table), storage_of(table).values
    entry = _insert(table, key)
    if len(table) > count:
        values[entry] = default
    return values[entry]


def _pop_key(table: Any, key: Any, /, *default: Any) -> Any:
    slot, entry = _find(table, key)
    if entry < 0:
        if default:
            return default[0]
        raise KeyError("the key is not in the dictionary")
    value = storage_of(table).values[entry]
    _remove(table, slot)
    return value


def _popitem(table: Any, /) -> Any:
    _, codes, keys, _, _ = storage_of(table)
    if not table:
        raise KeyError("the dictionary is empty")
    while codes[-1] == REMOVED:
        _set_entry_count(table, len(codes) - 1)
    key = keys[-1]
    return key, _pop_key(table, key)


def _update_dict(table: Any, pairs: Any = (), /) -> None:
    for key, value in pairs.items() if isinstance(pairs, dict) else pairs:
        table[key] = value


# Sets


def add(table: Any, key: Any, /) -> None:
    """Stands in for `set.add`."""
    _insert(table, key)


def discard(table: Any, key: Any, /) -> None:
    """Stands in for `set.discard`."""
    slot, entry = _find(table, key)
    if entry >= 0:
        _remove(table, slot)


def remove(table: Any, key: Any, /) -> None:
    """Stands in for `set.remove`."""
    count = len(table)
    table.discard(key)
    if len(table) == count:
        raise KeyError("the item is not in the set")


def _pop_any(table: Any, /) -> Any:
    slots, _, keys, _, counts = storage_of(table)
    if not table:
        raise KeyError("the set is empty")
    slot = int(counts[_NEXT]) % len(slots)
    while slots[slot] < 0:
        slot = (slot + 1) % len(slots)
    counts[_NEXT] = slot + 1
    key = keys[slots[slot]]
    _remove(table, slot)
    return key


def _update_set(table: Any, /, *others: Any) -> None:
    slots, _, _, _, counts = storage_of(table)
    for other in others:
        if isinstance(other, (set, dict)) and 5 * (counts[_FILLED] + len(other)) >= 3 * (len(slots) - 1):
            _make_room(table, 2 * (len(table) + len(other)))
        for key in other:
            table.add(key)


def union(table: Any, /, *others: Any) -> Any:
    """Stands in for `set.union`."""
    result = set(table)
    result.update(*others)
    return result


def intersection(table: Any, other: Any, /) -> Any:
    """Stands in for `set.intersection`."""
    result = set()
    if isinstance(other, set) and len(other) > len(table):
        result.update([key for key in table if key in other])
    else:
        result.update([key for key in other if key in table])
    return result


def intersection_update(table: Any, other: Any, /) -> None:
    """Stands in for `set.intersection_update`."""
    kept = list(table.intersection(other))
    table.clear()
    table.update(kept)


def difference(table: Any, other: Any, /) -> Any:
    """Stands in for `set.difference`."""
    unwanted = other if isinstance(other, (set, dict)) else set(other)
    return {key for key in table if key not in unwanted}


def difference_update(table: Any, other: Any, /) -> None:
    """Stands in for `set.difference_update`."""
    for key in list(other):
        table.discard(key)


def symmetric_difference(table: Any, other: Any, /) -> Any:
    """Stands in for `set.symmetric_difference`."""
    result = set(other)
    result ^= table
    return result


def symmetric_difference_update(table: Any, other: Any, /) -> None:
    """Stands in for `set.symmetric_difference_update`."""
    for key in list(other if isinstance(other, set) else set(other)):
        if key in table:
            table.discard(key)
        else:
            table.add(key)


def issubset(table: Any, other: Any, /) -> bool:
    """Stands in for `set.issubset`."""
    wider = other if isinstance(other, set) else set(other)
    return all(key in wider for key in table)


_Methods = dict[str, Callable[..., Any]]

METHODS: dict[type, _Methods] = {
    dict: {
        **{each.__name__: each for each in (clear, get, setdefault)},
        "pop": _pop_key,
        "popitem": _popitem,
        "update": _update_dict,
        "copy": lambda table: dict(table),
        "keys": lambda table: viewed(table, "keys"),
        "values": lambda table: viewed(table, "values"),
        "items": lambda table: viewed(table, "items"),
    },
    set: {
        **{each.__name__: each for each in (clear, add, discard, remove, union, issubset)},
        **{each.__name__: each for each in (intersection, difference, symmetric_difference)},
        **{each.__name__: each for each in (intersection_update, difference_update, symmetric_difference_update)},
        "pop": _pop_any,
        "update": _update_set,
        "copy": union,
        "issuperset": lambda table, other: all(key in table for key in other),
        "isdisjoint": lambda table, other: not any(key in table for key in other),
    },
}
SET_OPERATORS: dict[str, tuple[Callable[..., Any], Callable[..., Any] | None]] = {
    "bitor": (union, _update_set),
    "bitand": (intersection, intersection_update),
    "sub": (difference, difference_update),
    "bitxor": (symmetric_difference, symmetric_difference_update),
    "le": (issubset, None),
    "ge": (lambda first, second: second <= first, None),
    "lt": (lambda first, second: len(first) < len(second) and first <= second, None),
    "gt": (lambda first, second: second < first, None),
}
"""For each operator on two sets, its kernel and that of its augmented assignment."""
