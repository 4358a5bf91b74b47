"""Counts the instances of a statement."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from tilewright.ir.accesses import Context
from tilewright.ir.bounds import interval
from tilewright.ir.conditions import unproven
from tilewright.ir.evaluator import grid, value_at
from tilewright.ir.expr import Const, conjunction, conjuncts
from tilewright.ir.index import Expr, index
from tilewright.ir.substitute import substitute

_AT_ONCE = 1 << 20
"""How many points are enumerated in one array."""


def instance_count(context: Context, hints: Mapping[str, int]) -> int:
    """Counts the instances at the hinted sizes. A `while` or a loop with run-time bounds counts as one iteration."""
    return _count(*box_and_conditions(context, hints))


def box_and_conditions(context: Context, hints: Mapping[str, int]) -> tuple[dict[str, range], list[Expr]]:
    """Returns a box around the instances at the hinted sizes, and the conditions that cut it down."""
    sizes = {name: index(hint) for name, hint in hints.items()}
    ranges = {name: (substitute(low, sizes), substitute(high, sizes)) for name, (low, high) in context.ranges.items()}
    bounds = {name: interval(index(name), ranges) for name in context.names}
    box = {name: range(int(low), int(high) + 1) for name, (low, high) in bounds.items() if high - low < 1 << 48}
    known = [substitute(c, sizes) for c in context.constraints if c.variables.issubset((*box, *sizes))]
    return box, list(unproven(known, {name: (index(r.start), index(r.stop - 1)) for name, r in box.items()}))


def _count(box: Mapping[str, range], conditions: Sequence[Expr]) -> int:
    """Counts the points of a box that meet the conditions. Variables that no condition links are counted apart."""
    if any(condition == Const(False, condition.dtype) for condition in conditions):
        return 0
    groups = [{name} for name in box]
    for condition in conditions:
        linked = [group for group in groups if group & condition.variables]
        groups = [group for group in groups if group not in linked] + [set().union(*linked)]
    return math.prod(
        _enumerate({name: box[name] for name in box if name in group}, [c for c in conditions if c.variables & group])
        for group in groups
    )


def _enumerate(box: Mapping[str, range], conditions: Sequence[Expr]) -> int:
    size = math.prod(map(len, box.values()))
    if not conditions or not size:
        return size
    if size > _AT_ONCE and len(box) > 1:
        name = min(box, key=lambda name: len(box[name]))
        rest = {other: values for other, values in box.items() if other != name}
        return sum(_count(rest, conjuncts(*(substitute(c, {name: index(n)}) for c in conditions))) for n in box[name])
    holds = value_at(conjunction(conditions), grid(box))
    return int(np.count_nonzero(np.broadcast_to(holds, [len(values) for values in box.values()])))
