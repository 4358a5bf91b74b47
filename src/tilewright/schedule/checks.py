"""Defines `drop_checks`, which removes the tests for overflow that can never fail."""

from typing import Any

from tilewright.analysis.variable_ranges import variable_ranges
from tilewright.ir.bounds import Ranges, exact_interval, ranges_of, size_ranges, value_interval
from tilewright.ir.dtypes import DTYPES, INT64, is_integer, limits
from tilewright.ir.expr import Cast, Exact, Op, Within, can_fail, const
from tilewright.ir.index import Index
from tilewright.ir.nests import has_data_bounds
from tilewright.ir.program import Program
from tilewright.ir.stmt import Block, Loop
from tilewright.schedule.steps import ScheduleState, primitive

_UNSIGNED = DTYPES["uint64"]


def drop_checks(program: Program) -> tuple[Program, None]:
    """Removes each check that an integer fits its type, if the ranges of the loops and the variables prove that.

    A count, for one, cannot overflow in any time that a kernel could run. It is then an ordinary sum.

    Before:
        count = 0
        for i in range(8):
            if X[i] > 0.5:
                count += 2
        Y[0] = count

    After s.drop_checks():
        ...
                if X[i] > 0.5:
                    count += 2
        ...
    """
    return _without_checks(program, {**variable_ranges(program), **size_ranges(program)}), None


def _without_checks(node: Any, ranges: Ranges) -> Any:
    if isinstance(node, Loop) and not has_data_bounds(node):
        ranges = {**ranges, **ranges_of(node.axes)}
    elif isinstance(node, Block):
        ranges = {**ranges, **ranges_of(node.iterators)}
    match node := node.map(lambda child: _without_checks(child, ranges) if can_fail(child) else child):
        case Op("mod", (value, Index((), by))) if by > 0 and value_interval(value, ranges)[0] >= 0:
            return Cast(INT64, Op("mod", (Cast(_UNSIGNED, value), const(by, _UNSIGNED))))  # It needs no test of a sign.
        case Exact(name, operands):
            low, high = exact_interval(name, operands, ranges)
            if limits(INT64)[0] <= low and high <= limits(INT64)[1]:
                return Op(name, operands)
        case Within(value, low, high, failure) if is_integer(value.dtype) and failure.kind != "index":
            least, most = value_interval(value, ranges)
            if value_interval(low, ranges)[1] <= least and most <= value_interval(high, ranges)[0]:
                return value
    return node


class CheckSteps(ScheduleState):
    """The methods of `Schedule` that remove run-time checks."""

    drop_checks = primitive(drop_checks)
