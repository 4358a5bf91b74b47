"""Finding the sizes for which a program's integer arithmetic on them cannot overflow or fail.

On known sizes, Python's unbounded integers do that arithmetic while the function is translated.
"""

from collections.abc import Iterator, Mapping, Sequence

from tilewright.frontend.python.builder import Builder
from tilewright.ir.bounds import Interval, Ranges, interval
from tilewright.ir.dtypes import INT64, is_integer, limits
from tilewright.ir.expr import FALSE, TRUE, Cast, Const, Exact, Load, Op, Within, at_least, conjunction
from tilewright.ir.index import Expr, Index, has_data, index
from tilewright.ir.node import walk
from tilewright.ir.operators import EXACT_OPERATORS
from tilewright.ir.program import MAX_SIZE

SizeBounds = Mapping[str, tuple[int, int]]
"""The least and the greatest value of each size."""


def safe_sizes(builder: Builder) -> Expr:
    """Returns a condition on the sizes under which their arithmetic cannot fail.

    It holds for a wide range around the hints, or is FALSE if the arithmetic fails even at the hints.
    """
    hints = {size.name: size.hint for size in builder.sizes}
    checks = dict.fromkeys(node for node in walk(*builder.scope.body) if isinstance(node, Exact | Within))
    known = _SizeIntervals(builder, {name: (hint, hint) for name, hint in hints.items()})
    if not (own := [check for check in checks if known.is_on_sizes(check)]):
        return TRUE
    used = {name: hint for name, hint in hints.items() if name in known.sizes_in(own)}
    for box in _candidate_bounds(used):
        if all(map(_SizeIntervals(builder, box).is_safe, own)):
            lower = (at_least(index(name), low) for name, (low, _) in box.items() if low)
            upper = (at_least(high, index(name)) for name, (_, high) in box.items() if high < MAX_SIZE)
            return conjunction([*lower, *upper])
    return FALSE


def _candidate_bounds(hints: Mapping[str, int]) -> Iterator[SizeBounds]:
    """Yields ranges around the hints, the widest first."""
    for share in 0, 0.5, 1:
        for margin in *(1 << bits for bits in reversed(range(MAX_SIZE.bit_length()))), 0:
            yield {name: (int(hint * share), min(hint + margin, MAX_SIZE)) for name, hint in hints.items()}


class _SizeIntervals:
    """Bounds the exact values of integer expressions that depend on the sizes alone."""

    def __init__(self, builder: Builder, box: SizeBounds) -> None:
        self._builder = builder
        self._ranges: Ranges = {name: (index(low), index(high)) for name, (low, high) in box.items()}
        self._known: dict[Expr, Interval | None] = {}

    def is_on_sizes(self, check: Exact | Within) -> bool:
        parts = (check, check.low, check.high) if isinstance(check, Within) else (check,)
        return all(self.of(part) is not None for part in parts)

    def is_safe(self, check: Exact | Within) -> bool:
        room = limits(INT64)
        if isinstance(check, Within):
            room = (self.of(check.low) or room)[1], (self.of(check.high) or room)[0]  # type: ignore[assignment]
        low, high = self.of(check) or room
        return room[0] <= low and high <= room[1]

    def sizes_in(self, values: Sequence[Expr]) -> set[str]:
        seen: set[Expr] = set()
        pending = list(values)
        while pending:
            if (value := pending.pop()) not in seen:
                seen.add(value)
                pending += self._operands(value)
        return {name for value in seen for name in value.variables}

    def of(self, value: Expr) -> Interval | None:
        if value not in self._known:
            self._known[value] = self._bounds(value) if is_integer(value.dtype) else None
        return self._known[value]

    def _operands(self, value: Expr) -> Sequence[Expr]:
        match value:
            case Load(buffer, ()) if buffer.name in self._builder.sources:
                return self._builder.definitions.get(buffer.name, [])[:1]
            case Within(inner) | Cast(_, inner):
                return [inner]
            case Exact(name, operands) | Op(name, operands) if name in EXACT_OPERATORS:
                return operands
        return []

    def _bounds(self, value: Expr) -> Interval | None:
        if isinstance(value, Index):
            is_on_sizes = value.variables <= self._ranges.keys() and not has_data(value)
            return interval(value, self._ranges) if is_on_sizes else None
        if isinstance(value, Const):
            return value.value, value.value
        match value, [self.of(operand) for operand in self._operands(value)]:
            case Exact(name) | Op(name), [(a, b), (c, d)]:
                divisors = [n for n in (-1, 1) if c <= n <= d]
                corners = [EXACT_OPERATORS[name](int(x), int(y)) for x in (a, b) for y in (c, d, *divisors)]
                return min(corners), max(corners)
            case _, [only]:
                return only
        return None
