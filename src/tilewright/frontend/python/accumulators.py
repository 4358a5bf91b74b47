"""Running totals that start as Python numbers and take a NumPy type from their terms.

A total that could wrap around in 8 or 16 bits is refused, unless only those bits are used. A total with a Python
constant among its terms is translated so that it stays a plain reduction.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from tilewright.frontend.python.arithmetic import operate
from tilewright.frontend.python.builder import AccumulatorBounds, Builder
from tilewright.frontend.python.mixed_types import from_storage, to_storage, with_cases, without_cases
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import (
    Case,
    Scalar,
    Type,
    Value,
    View,
    cases_of,
    has_complex,
    is_known,
    is_mixed,
    is_narrow,
    is_number,
    type_of,
)
from tilewright.ir.bounds import Interval
from tilewright.ir.dtypes import INT64, DType, is_complex, is_float, is_integer, limits, part_type
from tilewright.ir.expr import TRUE, Cast, Load, Op, Select, Within, conjunction, constant_value, disjunction
from tilewright.ir.index import Expr
from tilewright.ir.node import find

_MODERATE = 2.0**64
_SHORT = 16


def start_of(builder: Builder, value: Value) -> Interval | None:
    """Returns the bounds of a number that is a Python integer on every path, and None for any other value."""
    types = [type_of(case.value) for case in cases_of(value)] if is_number(value) else []
    if not types or any(own.dtype.kind not in "bi" or not own.python for own in types):
        return None
    values = [case.value for case in cases_of(value)]
    bounds = [bound for each in values for bound in ((each,) if is_known(each) else builder.interval(each.expr))]
    return min(bounds), max(bounds)


def note_start(builder: Builder, key: Hashable, value: Value, is_carried: bool) -> None:
    """Records a value that may start a total in a variable or a list.

    If it `is_carried` by a loop or a branch, the variable may keep an earlier value instead, so the bounds cover both.
    """
    earlier = builder.totals.get(key) if is_carried else None
    if (start := start_of(builder, value)) is None:
        return
    if earlier:
        earlier.reach = min(earlier.reach[0], start[0]), max(earlier.reach[1], start[1])
    else:
        builder.totals[key] = AccumulatorBounds(start, len(builder.trip_counts))


def check_narrow_total(
    builder: Builder,
    key: Hashable,
    name: str,
    old: Value,
    new: Value,
    used_bits: Callable[[], float] = lambda: math.inf,
) -> bool:
    """Refuses an assignment that adds to a narrow total which could wrap around.

    Returns whether the assignment, which reads its own target, adds to a narrow total.
    """
    if key not in builder.totals or not is_number(old) or not isinstance(new, Scalar | View):
        return False
    dtypes = [new.dtype] if isinstance(new, View) else [type_of(case.value).dtype for case in cases_of(new)]
    if (narrow := next(filter(is_narrow, dtypes), None)) is None:
        return False
    total = builder.totals[key]
    expr = new.value if isinstance(new, View) else new.expr
    if (step := _IncrementAnalysis(builder, old).growth(expr)) is None:
        return False
    counts = builder.trip_counts[total.depth :]
    if counts and (steps := _steps_of_short_loop(builder, old, expr, counts[-1])):
        step = sum(min(low, 0) for low, _ in steps), sum(max(high, 0) for _, high in steps)
        counts = counts[:-1]
    total.reach = checked_bounds(name, narrow, total.reach, step, math.prod(counts), used_bits())
    return True


def _steps_of_short_loop(builder: Builder, old: Value, new: Expr, count: float) -> list[Interval]:
    """Bounds the increment in each iteration of a short innermost loop.

    A term such as `bit << i` has different bounds in each.
    """
    axis = builder.context.axes[-1] if builder.context.axes else None
    if axis is None or count > _SHORT or (axis.stop - axis.start).constant != count:
        return []
    steps = []
    for n in range(int(count)):
        one = replace(axis, start=axis.start + n, stop=axis.start + n + 1)
        with builder.nested(replace(builder.context, axes=(*builder.context.axes[:-1], one))):
            steps.append(_IncrementAnalysis(builder, old).growth(new) or (0, 0))
    return steps


def checked_bounds(
    name: str, dtype: DType, start: Interval, step: Interval, count: float, used_bits: float
) -> Interval:
    """Returns the bounds of a total after up to `count` steps, and refuses one that could wrap around."""
    low = start[0] + (step[0] * count if step[0] < 0 else 0)
    high = start[1] + (step[1] * count if step[1] > 0 else 0)
    if (limits(dtype)[0] <= low and high <= limits(dtype)[1]) or used_bits <= 8 * dtype.itemsize:
        return low, high
    raise Refusal(
        f"{name} starts as a Python integer, but takes the type {dtype} from its terms, and could wrap around",
        f"Widen each term or factor first, as in int(x), or x.astype(np.int64) for an array. "
        f"To keep the wrapping, start from np.{dtype}(0).",
    )


def add_mixed_term(builder: Builder, key: Hashable, name: str, total: Value, term: Value) -> Value | None:
    """Translates `total + term` or `total - term` in a loop, for a term such as `min(x, 1)` that may be a constant.

    In CPython the total stays a Python number until its first NumPy term. A float sum may round differently anyway, so
    it gets the NumPy type throughout. An integer sum is stored in that type if it fits. Returns None in all other
    cases.
    """
    if not is_mixed(term) or not is_number(total) or not builder.trip_counts:
        return None
    constants = [case.value for case in term.cases if type_of(case.value).python]
    storage = type_of(term)
    values = [case.value for case in (*term.cases, *cases_of(total))]
    has_one_type = {type_of(each) for each in values if not type_of(each).python} == {storage}
    if not all(map(is_known, constants)) or not any(constants) or not has_one_type or storage.dtype.itemsize < 4:
        return None
    if any(map(has_complex, values)) and not is_complex(storage.dtype):
        return None
    stored = operate(builder, name, Scalar(to_storage(builder, total, storage.dtype), False), without_cases(term))
    if is_float(part_type(storage.dtype)):
        is_moderate = all(abs(each) < _MODERATE or not math.isfinite(abs(each)) for each in filter(is_known, values))
        return stored if is_moderate and not builder.strict else None
    if not _fits(builder, builder.totals.get(key), total, constants, storage.dtype):
        return None
    is_python = conjunction(
        disjunction(case.condition for case in cases_of(each) if type_of(case.value).python) for each in (total, term)
    )
    return with_cases(stored, [Case(is_python, from_storage(stored, Type(INT64, True))), Case(TRUE, stored)])


def _fits(
    builder: Builder, known: AccumulatorBounds | None, total: Value, constants: Sequence[Value], dtype: DType
) -> bool:
    """Tells whether a total of nothing but Python integers stays within a signed type."""
    are_integers = all(type(each) is int for each in constants) and not is_float(type_of(total).dtype)
    if not known or not are_integers or dtype.kind != "i" or not all(case.is_exact for case in cases_of(total)):
        return False
    step = max(map(abs, constants)) * math.prod(builder.trip_counts[known.depth :])
    known.reach = known.reach[0] - step, known.reach[1] + step
    return max(map(abs, known.reach)) <= limits(dtype)[1]


def term_bounds(builder: Builder, expr: Expr) -> Interval:
    """Bounds a term. Unlike `Builder.interval`, it follows masks, shifts and divisions through temporaries."""
    match _defined(builder, expr):
        case Op("bitand" | "mod" | "rshift" | "floordiv" as name, (first, second)) if (constant_value(second) or 0) > 0:
            by = int(constant_value(second) or 0)
            low, high = term_bounds(builder, first)
            if name in ("bitand", "mod"):
                return 0, by - (name == "mod")
            by = by if name == "floordiv" else 1 << min(by, 64)
            return low // by, high // by
        case Op("lshift", (first, second)) as shift:
            low, high = term_bounds(builder, first)
            least, most = builder.interval(second)
            fits = min(low, least) >= 0 and most < 64 and high * 2**most <= limits(shift.dtype)[1]
            return (low * 2**least, high * 2**most) if fits else limits(shift.dtype)
        case defined:
            return builder.interval(defined)


def _defined(builder: Builder, expr: Expr) -> Expr:
    """Returns the value of a temporary that is assigned only once, and any other expression as it is."""
    is_kept = isinstance(expr, Load) and expr.buffer.name in builder.sources and expr.buffer.name in builder.definitions
    return builder.definitions[expr.buffer.name][0] if isinstance(expr, Load) and is_kept else expr


@dataclass(eq=False)
class _IncrementAnalysis:
    """Finds by how much the new value of a total exceeds its `old` one."""

    builder: Builder
    old: Value

    def __post_init__(self) -> None:
        self.growth = cache(self._growth)
        self.reads_old = cache(self._reads_old)

    def _reads_old(self, expr: Expr) -> bool:
        """Tells whether an expression reads the old value. A term that does makes a recurrence, not a total."""
        return not is_known(self.old) and any(
            load == self.old.expr or ((own := _defined(self.builder, load)) != load and self.reads_old(own))
            for load in find(Load, expr)
        )

    def _growth(self, expr: Expr) -> Interval | None:
        """Bounds the expression minus the old value, if it is a sum with the old value among its terms."""
        if constant_value(expr) == self.old if is_known(self.old) else expr == self.old.expr:
            return 0, 0
        match _defined(self.builder, expr):
            case Cast(_, inner) | Within(inner):
                return self.growth(inner)
            case Select(_, then, otherwise) if sides := list(filter(None, map(self.growth, (then, otherwise)))):
                return min(low for low, _ in sides), max(high for _, high in sides)
            case Op("add" | "sub" as name, (first, second)) if is_integer(expr.dtype):
                if name == "add" and not self.growth(first):
                    first, second = second, first
                if not (so_far := self.growth(first)) or self.reads_old(second):
                    return None
                low, high = term_bounds(self.builder, second)
                return (so_far[0] + low, so_far[1] + high) if name == "add" else (so_far[0] - high, so_far[1] - low)
            case Load() as other if other != expr:
                return self.growth(other)
        return None
