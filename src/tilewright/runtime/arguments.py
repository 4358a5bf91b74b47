"""Checks the memory of a call's arrays: their alignment, whether they can be written, and their overlaps."""

from collections.abc import Iterator, Mapping
from itertools import combinations

import numpy as np

from tilewright.errors import Error
from tilewright.ir.arguments import Array, same_view
from tilewright.ir.program import ArrayParameter, Program

MAX_WORK = 10**7
"""Bounds NumPy's search for a shared element, which can take exponential time."""


def check_aliasing(program: Program, written: frozenset[str], arrays: Mapping[str, Array]) -> None:
    """Refuses one array passed for two parameters that the program takes to be separate."""
    for first, second in _disjoint_pairs(program, written):
        if same_view(arrays[first], arrays[second]):
            raise Error(
                f"arguments {first} and {second} of {program.name} overlap: they are the same array, but this kernel "
                "is compiled for separate ones. Compile it with the same array passed twice, or pass a copy."
            )


def check_memory(program: Program, written: frozenset[str], arrays: Mapping[str, Array]) -> None:
    """Refuses arrays that no kernel can use. `arrays` has one for each array parameter."""
    for parameter in program.parameters:
        if isinstance(parameter, ArrayParameter):
            subject = f"argument {parameter.name} of {program.name}"
            check_array(subject, arrays[parameter.name], parameter.buffer.name in written)
    for first, second in _disjoint_pairs(program, written):
        if _share(arrays[first], arrays[second]):
            target, other = (first, second) if first in written else (second, first)
            raise Error(
                f"arguments {first} and {second} of {program.name} overlap in memory, and {target} is written. "
                f"Pass {other}.copy(), or exactly the same view for both."
            )


def check_array(subject: str, array: Array, written: bool) -> None:
    """Refuses one array that no kernel can use."""
    # NumPy imports np.ma on first use, which would add a twentieth to a short first call.
    if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray | np.matrix):
        raise Error(f"{subject} is a {type(array).__name__}, which indexes in its own way. Pass a plain NumPy array.")
    if not array.flags.aligned:
        raise Error(f"{subject} is not aligned for {array.dtype}. Pass a copy.")
    if written and _overlaps_itself(array):
        raise Error(f"{subject} is written, but its elements overlap in memory (strides {array.strides}). Pass a copy.")
    if written and not array.flags.writeable:
        raise Error(f"{subject} is written, but it is read-only")


def _disjoint_pairs(program: Program, written: frozenset[str]) -> Iterator[tuple[str, str]]:
    """Yields the pairs of array buffers that must not share an element."""
    names = dict.fromkeys(p.buffer.name for p in program.parameters if isinstance(p, ArrayParameter))
    return (pair for pair in combinations(names, 2) if not written.isdisjoint(pair))


def _overlaps_itself(array: Array) -> bool:
    """Says whether two elements share memory. They would differ first along some axis, and one could be at 0 there."""
    if not array.size:
        return False
    views = (array[(0,) * axis] for axis in range(array.ndim))
    return any(_share(view[:1], view[1:]) for view in views)


def _share(first: Array, second: Array) -> bool:
    try:
        return bool(np.shares_memory(first, second, max_work=MAX_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
