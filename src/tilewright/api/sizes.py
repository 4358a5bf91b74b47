"""Decides which sizes of a function's arguments are left symbolic."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from tilewright.ir.conditions import is_on_sizes
from tilewright.ir.expr import Constraint
from tilewright.ir.index import evaluate
from tilewright.ir.node import find
from tilewright.ir.program import ArrayParameter, FixedParameter, Program, ScalarParameter
from tilewright.ir.stmt import Fail, If, Origin, statements
from tilewright.language.tensor import Tensor

MAX_STATIC_VALUES = 4
"""A size is compiled in for this many different values. The next one makes it dynamic."""
_LEAST_HINT = 256

Dimension = tuple[str, int | None]
"""An axis of an array parameter, or, with no axis, an integer parameter."""


def dimensions(arguments: Mapping[str, Any]) -> dict[Dimension, int]:
    found: dict[Dimension, int] = {}
    for name, value in arguments.items():
        if isinstance(value, np.ndarray | Tensor):
            found.update({(name, axis): extent for axis, extent in enumerate(value.shape)})
        elif type(value) is int or isinstance(value, np.integer):
            found[name, None] = int(value)
    return found


def agree(opened: Program, known: Program) -> bool:
    """Whether a program with open sizes, at their hints, returns the same kinds of results as one for known sizes."""
    return _outline(opened) == _outline(known)


def is_reliable(opened: Program, known: Program) -> bool:
    """Whether agreeing at the hints shows that they agree wherever the translation's assumptions hold.

    Assumptions cannot speak of values that only the running kernel has. One of those may be an extent of 1, which
    known sizes would broadcast, or an integer argument that picks the type of a returned number.
    """
    kinds = {parameter.name: type(parameter) for parameter in known.parameters}
    passed = (parameter.name for parameter in opened.parameters if isinstance(parameter, ScalarParameter))
    returns_numbers = any(result.form != "array" for result in opened.results)
    if returns_numbers and any(kinds[name] is FixedParameter for name in passed):
        return False
    return _late_checks(opened) <= _late_checks(known)


def _late_checks(program: Program) -> set[Origin | None]:
    """The lines that compare extents while the kernel runs, apart from those that compare only its sizes."""
    return {
        fail.origin
        for branch in statements(program)
        if isinstance(branch, If) and find(Constraint, branch.condition)
        if not is_on_sizes(branch.condition, program.hints)
        for fail in branch.then
        if isinstance(fail, Fail) and fail.failure.kind == "range"
    }


def _outline(program: Program) -> list[object]:
    """With the shape and type of each result, it shows which argument or earlier result is the same array."""
    arrays = [parameter.buffer for parameter in program.parameters if isinstance(parameter, ArrayParameter)]
    arrays += [result.buffer for result in program.results]
    outline: list[object] = [program.returns_tuple]
    for result in program.results:
        shape = [max(evaluate(extent, program.hints), 0) for extent in result.buffer.shape]
        outline.append((result.form, result.buffer.dtype, shape, arrays.index(result.buffer)))
    return outline


def expecting_growth(program: Program) -> Program:
    """Sizes that keep changing may well grow, and a schedule for tiny ones has neither tiles nor threads."""
    factor = -(-_LEAST_HINT // max([1, *program.hints.values()]))
    return replace(program, sizes=tuple(replace(size, hint=size.hint * factor) for size in program.sizes))


@dataclass(frozen=True)
class SizeHistory:
    """The values that each dimension has been compiled for."""

    values: Mapping[Dimension, frozenset[int]] = field(default_factory=dict)

    def including(self, sizes: Mapping[Dimension, int]) -> Self:
        values = dict(self.values)
        for dimension, size in sizes.items():
            if len(seen := values.get(dimension, frozenset())) <= MAX_STATIC_VALUES:
                values[dimension] = seen | {size}
        return type(self)(values)

    @property
    def changing(self) -> frozenset[Dimension]:
        """Once one dimension has changed too often, every one that has changed at all: the rest tend to follow."""
        if all(len(seen) <= MAX_STATIC_VALUES for seen in self.values.values()):
            return frozenset()
        return frozenset(dimension for dimension, seen in self.values.items() if len(seen) > 1)
