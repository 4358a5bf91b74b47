"""Describes the callees of a kernel and their generators to the extension, which makes the calls."""

import ctypes
import random
import struct
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from tilewright.ir.callees import (
    MAKERS,
    UFUNCS,
    Route,
    Ufunc,
    in_python,
    loop_of,
    numpy_distribution,
    route_of,
    ufunc_of,
)
from tilewright.ir.calls import Callee
from tilewright.runtime._native import distribution

NONE = -1


class CalleeEntry(NamedTuple):
    """Describes a callee as `calls.c` reads it."""

    route: Route
    target: object
    """A Python function, a ufunc, or the address of a C function."""
    variant: int
    """Whether a sort is stable, which loop of a ufunc runs, whether a Python function makes the generator, or whether
    a draw is the bit generator's own next float."""
    ufunc: Ufunc
    generator: int
    formals: tuple[tuple[np.dtype[Any], int, bool], ...]
    """The type and the rank of each operand, and whether it is written."""
    note: str


class Callees(NamedTuple):
    """Describes all that a kernel may call, as `calls.c` reads it."""

    entries: tuple[CalleeEntry, ...]
    passed: int
    """The number of generators that each call passes."""
    made: int
    """The number of those that the kernel makes."""
    state_of: object


def describe(callees: Sequence[Callee], passed: Sequence[str]) -> Callees:
    """Describes the callees of a kernel whose generator parameters have the names `passed`."""
    names = list(dict.fromkeys([*passed, *(each.generator for each in callees if each.generator)]))
    entries = tuple(_entry(each, names.index(each.generator) if each.generator else NONE) for each in callees)
    return Callees(entries, len(passed), len(names) - len(passed), _state_of)


def _entry(callee: Callee, generator: int) -> CalleeEntry:
    route = route_of(callee)
    formals = tuple((each.dtype, each.rank, each.role != "read") for each in callee.formals)
    entry = CalleeEntry(route, None, 0, Ufunc(), generator, formals, callee.failure.message)
    match route:
        case Route.PYTHON:
            return entry._replace(target=in_python(callee), variant=callee.function in MAKERS)
        case Route.UFUNC:
            return entry._replace(target=ufunc_of(callee), variant=loop_of(callee), ufunc=UFUNCS[callee.function])
        case Route.DRAW:
            name = callee.function
            theirs = ctypes.cast(numpy_distribution(name), ctypes.c_void_p).value if name.startswith("random") else 0
            return entry._replace(target=distribution(name, theirs or 0), variant=name == "random_standard_uniform")
    return entry._replace(variant=bool(callee.options))


def _state_of(generator: Any) -> tuple[Any, Any, int, int, Any]:
    """Finds the state of a generator: capsule, lock, the addresses of its spare and its twister, and bit generator.

    Only Python's generator has a twister. It lends that to a bit generator of NumPy's, which has the same algorithm.
    None stands for a generator that is still to be made.
    """
    if type(generator) is np.random.RandomState:
        bits = generator._bit_generator
        return bits.capsule, bits.lock, id(generator) + _spare_offset(), 0, bits
    if type(generator) is random.Random:
        bits, spare = _borrowers.get(generator) or _borrowers.setdefault(generator, _borrower())
        return bits.capsule, bits.lock, ctypes.addressof(spare), id(generator) + _twister_offset(), bits
    bits = _unused_bits() if generator is None else generator.bit_generator
    return bits.capsule, bits.lock, 0, 0, bits


_borrowers: WeakKeyDictionary[random.Random, tuple[Any, Any]] = WeakKeyDictionary()


def _borrower() -> tuple[Any, Any]:
    return np.random.MT19937(0), (ctypes.c_double * 2)()


@cache
def _unused_bits() -> Any:
    return np.random.PCG64(0)


@cache
def _spare_offset() -> int:
    """Finds where a `RandomState` notes the second of a pair of normal numbers, since its `get_state` is slow."""
    probe = np.random.RandomState(0)
    probe.standard_normal()
    return _offset_in(probe, struct.pack("id", 1, probe.get_state(legacy=False)["gauss"]))


@cache
def _twister_offset() -> int:
    """Finds where a `random.Random` has its position and its words, since its `getstate` is slow."""
    probe = random.Random(0)
    *words, position = probe.getstate()[1]
    return _offset_in(probe, struct.pack(f"i{len(words)}I", position, *words))


def _offset_in(probe: object, content: bytes) -> int:
    return ctypes.string_at(id(probe), type(probe).__basicsize__).index(content)
