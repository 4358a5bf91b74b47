"""Dictionaries and sets behave as CPython's, also in the order of their items."""

import heapq

import numba
import numpy as np
import pytest
from numba import typed, types

import tilewright as tw

from oracle import floats, integers, same


def test_a_dictionary_under_random_changes():
    def kernel(actions, keys):
        totals = {-1: 0.5}
        for action, key in zip(actions, keys, strict=True):
            if action == 0:
                totals[key] = totals.get(key, 0.0) + 1
            elif action == 1 and key in totals and key + 1 in totals:
                totals[key] += totals.pop(key + 1)
            elif action == 2 and key in totals:
                del totals[key]
        last = totals.popitem()
        return totals, last, [(n, key * value) for n, (key, value) in enumerate(totals.items())]

    same(kernel, integers(int, 3000, low=0, high=2), integers(int, 3000, low=-20, high=20))


@pytest.mark.parametrize("make", [int, np.float32, lambda n: (n % 7, n / 4)], ids=["int", "float", "tuple"])
def test_a_set_keeps_cpythons_order(make):
    def kernel(numbers, make):
        seen = set()
        for n in numbers:
            if n % 3:
                seen.add(make(n * 37))
            else:
                seen.discard(make(n * 37 + 37))
        first = seen.pop()
        return first, list(seen), seen

    same(kernel, integers(int, 400, low=-90, high=90), make)


def test_operators_on_sets():
    def kernel(x, y):
        a, b = set(x), {n for n in y if n}
        return list(a | b), list(a & b), a <= b, sorted(a), max(b)

    same(kernel, *integers(np.int16, 2, 30, low=0, high=70))


def test_lists_and_arrays_as_values():
    def kernel(labels, rows):
        members, sums = {}, {}
        for n, label in enumerate(labels):
            members.setdefault(label, []).append(n)
            if label not in sums:
                sums[label] = np.zeros(3)
            sums[label] += rows[n]
        return members, np.array(list(sums.values()))

    same(kernel, integers(np.uint8, 20, high=4), floats(20, 3))


def test_numbas_containers_convert_what_they_get():
    def kernel(x):
        found = typed.Dict.empty(types.int64, types.float32)
        pairs = numba.typed.List.empty_list(types.UniTuple(types.float64, 2))
        for n, v in enumerate(x):
            found[n] = v
            pairs.append((n, v))
        return found, pairs, typed.List(x)

    x = np.array([0.1, 2])
    got = tw.jit(kernel)(x)
    assert got == ({0: float(np.float32(0.1)), 1: 2}, [(0, 0.1), (1, 2)], [0.1, 2])
    assert type(got[1][0][0]) is float


def test_errors():
    def kernel(x, grows):
        places = {v: n for n, v in enumerate(x)}
        for key in places:
            places[key + 9 * grows] = places[key + 1 - grows]

    compiled = tw.jit(kernel)
    with pytest.raises(KeyError):
        compiled(np.arange(3), 0)
    with pytest.raises(RuntimeError, match="changed size"):
        compiled(np.arange(3), 1)
    with pytest.raises(tw.Error, match="Use a named tuple"):
        tw.jit(lambda x: {"mean": x.mean()})(floats(3))


def test_empty_inputs():
    def kernel(x):
        heap = []
        for v in set(x):
            heapq.heappush(heap, v)
        return [heapq.heappop(heap) for _ in range(len(heap))], sorted(dict(zip(x, x, strict=True)))

    same(kernel, floats(0))


def test_following_keys_until_one_is_missing():
    def kernel(x):
        following, key, steps = dict(enumerate(x)), 0, 0
        while key is not None:
            key, steps = following.get(key), steps + 1
        return steps, sorted([(v % 2, n) for n, v in enumerate(x)]), heapq.nsmallest(2, x)

    same(kernel, np.array([2, 7, 1]))
