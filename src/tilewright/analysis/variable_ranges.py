"""Bounds the integer variables of a program, wherever they are read, by all that is stored in them."""

import math
from collections.abc import Sequence

from tilewright.ir.accesses import Context, contexts, program_context
from tilewright.ir.bounds import Interval, Ranges, content_of, interval, value_interval
from tilewright.ir.calls import HostCall
from tilewright.ir.dtypes import INT64, limits
from tilewright.ir.expr import Exact, Op, Select
from tilewright.ir.index import ZERO, Expr, Index, data_index, index
from tilewright.ir.node import find
from tilewright.ir.program import Program
from tilewright.ir.stmt import Store, written_by

_MAX_STEPS = 1 << 56
"""No statement runs more often than this, for which CPython would need decades."""
_ROUNDS = 3
"""Each round follows the bounds through one more assignment."""


def variable_ranges(program: Program) -> Ranges:
    """Returns the ranges of a program's int64 variables, under the keys that `value_interval` looks up."""
    stores: dict[str, list[tuple[Store, Context]]] = {}
    for node, context in contexts(program.body, program_context(program)):
        is_variable = isinstance(node, Store) and not node.indices and node.buffer not in program.arguments
        if isinstance(node, Store) and is_variable and node.buffer.dtype == INT64:
            stores.setdefault(content_of(node.buffer.name), []).append((node, context))
    for name in written_by(*find(HostCall, program)):
        stores.pop(content_of(name), None)
    known: dict[str, tuple[Index, Index]] = {}
    least, most = limits(INT64)
    for _ in range(_ROUNDS):
        for key, own in stores.items():
            low, high = _reach(own, known)
            if least <= low <= high <= most:  # otherwise a sum may have wrapped around
                known[key] = index(int(low)), index(int(high))
    return known


def _reach(stores: Sequence[tuple[Store, Context]], known: Ranges) -> Interval:
    """Bounds a variable by the values that it is set to, and by all the steps that it may take from there."""
    starts: list[float] = []
    down: float = 0
    up: float = 0
    for store, context in stores:
        ranges = {**known, **context.ranges}
        step = _step(context.resolve(store.value), store.target)
        low, high = value_interval(step or context.resolve(store.value), ranges)
        if step is None:
            starts += low, high
            continue
        axes = context.axes[context.private_depth(store.buffer.name) or 0 :]
        count = min(math.prod(max(interval(axis.extent, ranges)[1], 1) for axis in axes), _MAX_STEPS)
        down += count * min(low, 0)
        up += count * max(high, 0)
    return min(starts, default=-math.inf) + down, max(starts, default=math.inf) + up


def _step(value: Expr, variable: Expr) -> Expr | None:
    """Returns what a value adds to a variable, if it is such a sum."""
    match value:
        case Exact("add" | "sub" as name, (first, term)) | Op("add" | "sub" as name, (first, term)) if (
            first == variable
        ):
            return term if name == "add" else -data_index(term)
        case Exact("add", (term, second)) | Op("add", (term, second)) if second == variable:
            return term
        case Select(condition, then, otherwise) if (one := _step(then, variable)) and (
            other := _step(otherwise, variable)
        ):
            return Select(condition, one, other)
    return ZERO if value == variable else None
