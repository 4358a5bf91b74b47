"""Decides which sizes of a function's arguments are left symbolic."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import permutations
from typing import Any, Self

import numpy as np

from tilewright.ir.conditions import holds_at, is_on_sizes
from tilewright.ir.expr import Cast, Const, Constraint, Op, Within, conjunction, is_affine, less, negation
from tilewright.ir.index import Expr, Index, evaluate, has_data
from tilewright.ir.node import find
from tilewright.ir.program import MAX_SIZE, ArrayParameter, FixedParameter, Program, ScalarParameter
from tilewright.ir.stmt import Fail, If, Origin, Store, statements
from tilewright.ir.tensor import Tensor
from tilewright.runtime.tuples import Path, flattened, holds_arrays, numbers_in

MAX_STATIC_VALUES = 4
"""A size is compiled in for this many different values. The next one makes it dynamic."""
_LEAST_HINT = 256
_COMPARING = ("max", "min", "lt", "le", "gt", "ge", "eq", "ne")

Dimension = tuple[str, int | Path | None]
"""An axis of an array parameter, its stride (as `~axis`), a tuple's number, or an integer parameter (with None)."""


def dimensions(arguments: Mapping[str, Any]) -> dict[Dimension, int]:
    """Returns the size of each dimension of a call's arguments."""
    found: dict[Dimension, int] = {}
    passed = {name: value for name, value in arguments.items() if holds_arrays(value) or not isinstance(value, tuple)}
    for name, value in flattened(passed).items():
        if isinstance(value, np.ndarray | Tensor):
            found.update({(name, axis): extent for axis, extent in enumerate(value.shape)})
        if isinstance(value, np.ndarray) and not value.flags.forc:
            steps = enumerate(stride // value.itemsize for stride in value.strides)
            found.update({(name, ~axis): step for axis, step in steps if step > 1})
        elif type(value) is int or isinstance(value, np.integer):
            found[name, None] = int(value)
    return found


def tuple_numbers(arguments: Mapping[str, Any]) -> dict[Dimension, int]:
    """Returns a hash of each number inside the tuples among a call's arguments."""
    return {(name, path): hash(item) for name, value in arguments.items() for path, item in numbers_in(value)}


def agree(opened: Program, known: Program) -> bool:
    """Says whether a program with open sizes, at their hints, has the same kinds of results as one for known sizes."""
    return _result_kinds(opened) == _result_kinds(known)


def is_reliable(opened: Program, known: Program) -> bool:
    """Says whether agreeing at the hints shows that they agree wherever the translation's assumptions hold.

    Assumptions cannot speak of values that only the running kernel has. One of those may be an extent of 1, which
    known sizes would broadcast. Or it may be an integer argument, or a float in a tuple, that picks the type of a
    returned number.
    """
    kinds = {parameter.name: type(parameter) for parameter in known.parameters}
    passed = [parameter.name for parameter in opened.parameters if isinstance(parameter, ScalarParameter)]
    returns_numbers = any(result.form != "array" for result in opened.results)
    if returns_numbers and any(kinds.get(name) is FixedParameter for name in passed):
        return False
    if any(result.form == "python" for result in opened.results) and not kinds.keys() >= set(passed):
        return False
    return is_allocatable(opened) and _late_checks(opened) <= _late_checks(known)


def is_allocatable(program: Program) -> bool:
    """Says whether no temporary has got room for the largest possible size, as one sized by data may have."""
    extents = (n for buffer in program.buffers.values() for n in buffer.shape if n.variables <= program.hints.keys())
    return all(evaluate(extent, program.hints) < MAX_SIZE // 4 for extent in extents if not has_data(extent))


def same_sides(program: Program) -> Expr:
    """Returns the condition that sizes compare with each float constant as their hints do.

    It is needed because `max(n, 1.5)` has the type of the larger.
    """
    conditions = []
    for op in find(Op, *program.body):
        if op.name not in _COMPARING:
            continue
        for pair in permutations(op.operands, 2):
            match pair:
                case Cast(_, Index() as size), Const(float(bound)) if abs(bound) <= MAX_SIZE:
                    sides = less(size, math.ceil(bound)), less(math.floor(bound), size)
                    own = (side for side in sides if is_on_sizes(side, program.given))
                    conditions += [side if holds_at(side, program.hints) else negation(side) for side in own]
    return conjunction(conditions)


def index_checks(program: Program) -> set[Origin | None]:
    """Returns the lines that check an affine index while the kernel runs, which keeps their loops scalar."""
    return {
        node.origin
        for node in statements(program)
        if isinstance(node, Store | If)
        for check in find(Within, node.condition if isinstance(node, If) else node)
        if is_affine(check.value)
    }


def _late_checks(program: Program) -> set[Origin | None]:
    """Returns the lines that compare extents while the kernel runs, apart from those that compare only its sizes."""
    return {
        fail.origin
        for branch in statements(program)
        if isinstance(branch, If) and find(Constraint, branch.condition)
        if not is_on_sizes(branch.condition, program.given)
        for fail in branch.then
        if isinstance(fail, Fail) and fail.failure.kind == "range"
    }


def _result_kinds(program: Program) -> list[object]:
    """Returns the shape and type of each result, and which argument or earlier result is the same array."""
    arrays = [parameter.buffer for parameter in program.parameters if isinstance(parameter, ArrayParameter)]
    arrays += [result.buffer for result in program.results]
    kinds: list[object] = [program.returns_tuple]
    for result in program.results:
        extents = result.geometry.shape if result.geometry else result.buffer.shape
        shape = [max(evaluate(extent, program.hints), 0) for extent in extents]
        kinds.append((result.form, result.buffer.dtype, shape, arrays.index(result.buffer)))
    return kinds


def expecting_growth(program: Program) -> Program:
    """Scales tiny hints up, since sizes that keep changing may grow, and tiny ones get neither tiles nor threads."""
    factor = -(-_LEAST_HINT // max([1, *program.given.values()]))
    return replace(program, sizes=tuple(replace(size, hint=size.hint * factor) for size in program.sizes))


@dataclass(frozen=True)
class SizeHistory:
    """Records the values that each dimension has been compiled for."""

    values: Mapping[Dimension, frozenset[int]] = field(default_factory=dict)

    def including(self, sizes: Mapping[Dimension, int]) -> Self:
        """Returns the history with the sizes of another call."""
        values = dict(self.values)
        for dimension, size in sizes.items():
            if len(seen := values.get(dimension, frozenset())) <= MAX_STATIC_VALUES:
                values[dimension] = seen | {size}
        return type(self)(values)

    @property
    def dynamic_dimensions(self) -> frozenset[Dimension]:
        """Returns every dimension that has changed at all, once one has changed too often: the rest tend to follow."""
        if all(len(seen) <= MAX_STATIC_VALUES for seen in self.values.values()):
            return frozenset()
        return frozenset(dimension for dimension, seen in self.values.items() if len(seen) > 1)
