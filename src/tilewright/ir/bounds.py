"""Bounds on indices from the ranges of their variables, and the simplifications that follow."""

import math
import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any, cast

from tilewright.ir.dtypes import INT64, DType, is_float, is_integer, limits
from tilewright.ir.expr import FALSE, TRUE, Cast, Const, Constraint, Load, Op, Select, Within
from tilewright.ir.index import (
    ZERO,
    Atom,
    Compound,
    Expr,
    Index,
    atom_variables,
    compound,
    has_data,
    index,
    of_atom,
)
from tilewright.ir.node import N
from tilewright.ir.program import MAX_SIZE, Program
from tilewright.ir.stmt import Axis, Iterator
from tilewright.ir.substitute import fold

Ranges = Mapping[str, tuple[Index, Index]]
"""Each variable's least and greatest value, outermost variable first. Absent variables are unbounded."""

Interval = tuple[float, float]
"""Python integers, or infinities."""


def ranges_of(axes: Iterable[Axis | Iterator]) -> dict[str, tuple[Index, Index]]:
    return {axis.name: (axis.start, axis.stop - 1) for axis in axes}


def size_ranges(program: Program) -> dict[str, tuple[Index, Index]]:
    return {size.name: (ZERO, index(MAX_SIZE)) for size in program.sizes}


def interval(value: Index, ranges: Ranges) -> Interval:
    return _bounds_for(ranges).interval(value)


def _atom_interval(atom: Atom, ranges: Ranges) -> Interval:
    return _bounds_for(ranges).atom(atom)


_recent: dict[int, "_Bounds"] = {}
"""By the identity of the ranges, which are never changed, and which each entry keeps alive."""


def _bounds_for(ranges: Ranges) -> "_Bounds":
    if (bounds := _recent.get(id(ranges))) is None:
        if len(_recent) > 64:
            _recent.clear()
        bounds = _recent[id(ranges)] = _Bounds(ranges)
    return bounds


class _Bounds:
    """Symbolic ranges are put in first, so that `n - i` is positive for `i < n`.

    Each `min` and `max` is a case distinction, and only a few are followed.
    """

    def __init__(self, ranges: Ranges) -> None:
        self.ranges = ranges
        self.innermost_first = list(ranges)[::-1]
        self.atoms: dict[Atom, Interval] = {}
        self.ceilings: dict[object, float] = {}

    def interval(self, value: Index) -> Interval:
        return -self.ceiling(-value), self.ceiling(value)

    def ceiling(self, value: Index, cases: int = 2) -> float:
        if (known := self.ceilings.get((value.terms, cases))) is None:
            known = self.ceilings[value.terms, cases] = self._ceiling(Index(value.terms, 0), cases)
        return known + value.offset

    def _ceiling(self, value: Index, cases: int) -> float:
        ranges = self.ranges
        best = value.offset + sum(factor * self.atom(atom)[factor > 0] for atom, factor in value.terms)
        if len(value.terms) < 2:
            return best
        symbolic = {a: f for a, f in value.terms if isinstance(a, str) and a in ranges and ranges[a][f > 0].terms}
        if name := next((name for name in self.innermost_first if name in symbolic), None):
            bound = ranges[name][symbolic[name] > 0]
            if cases or not bound.compounds:
                return min(best, self.ceiling(value + (bound - index(name)) * symbolic[name], cases))
        for atom, factor in value.terms if cases else ():
            if isinstance(atom, Compound) and atom.form in ("min", "max"):
                rest, pick = value - of_atom(atom) * factor, min if (atom.form == "min") == (factor > 0) else max
                return min(best, pick(self.ceiling(rest + operand * factor, cases - 1) for operand in atom.indices))
        return best

    def atom(self, atom: Atom) -> Interval:
        if atom not in self.atoms:
            self.atoms[atom] = self._atom(atom)
        return self.atoms[atom]

    def _atom(self, atom: Atom) -> Interval:
        if isinstance(atom, str):
            if atom not in self.ranges:
                return -math.inf, math.inf
            return -self.ceiling(-self.ranges[atom][0]), self.ceiling(self.ranges[atom][1])
        if atom.form == "data":
            return value_interval(atom.operands[0], self.ranges)
        parts = [self.interval(operand) for operand in atom.indices]
        match atom.form:
            case "min":
                return min(low for low, _ in parts), min(high for _, high in parts)
            case "max":
                return max(low for low, _ in parts), max(high for _, high in parts)
            case "%":
                top = max(parts[1][1] - 1, 0)
                return 0, min(top, parts[0][1]) if parts[0][0] >= 0 else top
            case "//":
                divisors = [max(bound, 1) for bound in parts[1]]
                corners = [a if math.isinf(a) else a // b for a in parts[0] for b in divisors]
            case _:
                corners = [1]
                for part in parts:
                    corners = [a * b if a and b else 0 for a in (min(corners), max(corners)) for b in part]
        return min(corners), max(corners)


def content_of(buffer: str) -> str:
    """The key under which ranges may give constant bounds for the number in a buffer without axes."""
    return f"{buffer}[()]"


def value_interval(value: Expr, ranges: Ranges) -> Interval:
    """Bounds on any integer or bool expression."""
    match value:
        case Index():
            return interval(value, ranges)
        case Const(number):
            return number, number
        case Load(buffer, ()) if (bounds := ranges.get(content_of(buffer.name))) is not None:
            return bounds[0].offset, bounds[1].offset
        case Within(inner, low, high):
            own = value_interval(inner, ranges)
            return max(own[0], value_interval(low, ranges)[0]), min(own[1], value_interval(high, ranges)[1])
        case Op("wrap", (Within(), length)) if value.dtype == INT64:
            return 0, value_interval(length, ranges)[1] - 1
        case Op("add" | "sub" | "mul" as name, (first, second)) if is_integer(value.dtype):
            sides, room = (value_interval(first, ranges), value_interval(second, ranges)), limits(value.dtype)
            corners = [getattr(operator, name)(a, b) for a in sides[0] for b in sides[1]]
            return (min(corners), max(corners)) if all(room[0] <= n <= room[1] for n in corners) else room
        case Op("max" | "min" as name, operands):
            lows, highs = zip(*(value_interval(operand, ranges) for operand in operands), strict=True)
            return (max(lows), max(highs)) if name == "max" else (min(lows), min(highs))
        case Select(_, then, otherwise):
            lows, highs = zip(value_interval(then, ranges), value_interval(otherwise, ranges), strict=True)
            return min(lows), max(highs)
        case Cast(dtype, inner) if not is_float(inner.dtype):
            own, room = value_interval(inner, ranges), limits(dtype)
            return own if room[0] <= own[0] and own[1] <= room[1] else room
    return limits(value.dtype)


def fits_type(value: Expr, dtype: DType) -> bool:
    """Whether an integer expression can be kept in another integer type without loss."""
    if not is_integer(value.dtype) or not is_integer(dtype):
        return False
    (low, high), room = value_interval(value, {}), limits(dtype)
    return room[0] <= low and high <= room[1]


def extreme(value: Index, over: Ranges, context: Ranges, upper: bool) -> Index | None:
    """A bound on `value` as the variables of `over` run through their ranges, in terms of the others.

    None if there is none to be had. `context` holds the ranges of the other variables.
    """
    total = index(value.offset)
    for atom, factor in value.terms:
        bound = _atom_extreme(atom, over, context, upper == (factor > 0))
        if bound is None:
            return None
        total += bound * factor
    return total if total.variables.isdisjoint(over) else extreme(total, over, context, upper)


def _atom_extreme(atom: Atom, over: Ranges, context: Ranges, upper: bool) -> Index | None:
    if isinstance(atom, str):
        return over[atom][upper] if atom in over else index(atom)
    if not has_data(of_atom(atom)):
        if atom_variables(atom).isdisjoint(over):
            return of_atom(atom)
        fixed_divisor = atom.form in ("//", "%") and atom.indices[1].variables.isdisjoint(over)
        if atom.form == "%" and fixed_divisor:
            return atom.indices[1] - 1 if upper else ZERO
        positive = atom.form == "*" and all(interval(f, {**context, **over})[0] >= 0 for f in atom.indices)
        if atom.form in ("min", "max") or fixed_divisor or positive:
            operands = [extreme(operand, over, context, upper) for operand in atom.indices]
            return None if None in operands else compound(atom.form, *operands)
    number = _atom_interval(atom, {**context, **over})[upper]
    return None if abs(number) > MAX_SIZE else index(int(number))


def spread(value: Index, over: Ranges, context: Ranges) -> float:
    """Bounds how far apart the two `extreme`s of `value` can be, whatever the other variables are."""
    everything = {**context, **over}

    def width(atom: Atom) -> float:
        low, high = _atom_interval(atom, everything)
        if isinstance(atom, str) and not (over[atom][0].variables | over[atom][1].variables).intersection(over):
            return min(high - low, interval(over[atom][1] - over[atom][0], everything)[1])
        return high - low

    return spread_from(value, over, width)


def spread_from(value: Index, moving: Collection[str], width: Callable[[Atom], float]) -> float:
    """Bounds how far an index moves with some variables, given the `width` of each one's range and of each atom's."""
    total: float = 0
    for atom, factor in value.part(moving).terms:
        own = width(atom)
        match atom:
            case Compound("min" | "max"):
                own = min(own, max(spread_from(operand, moving, width) for operand in atom.indices))
            case Compound("//", (Index() as dividend, Index((), divisor))):
                inner = spread_from(dividend, moving, width)
                own = min(own, inner if math.isinf(inner) else -(-inner // divisor))
        total += abs(factor) * own
    return total


def simplify(root: N, ranges: Ranges) -> N:
    """An equal expression, given that every variable is inside its range."""
    visit = partial(simplify, ranges=ranges)
    if isinstance(root, Index):
        return cast(N, _simplify_index(root, ranges, visit))
    changed = root.map(visit)
    node = root if changed is root else fold(changed)
    if isinstance(node, Constraint):
        low, high = interval(node.index, ranges)
        if high < 0 or (node.equality and low > 0):
            return cast(N, FALSE)
        if low >= 0 and (high == 0 or not node.equality):
            return cast(N, TRUE)
    return cast(N, node)


def _simplify_index(value: Index, ranges: Ranges, visit: Any) -> Index:
    def simpler(atom: Atom) -> Index | None:
        if isinstance(atom, str):
            return ranges[atom][0] if atom in ranges and ranges[atom][0] == ranges[atom][1] else None
        whole = of_atom(atom)
        rebuilt = whole.map(visit)
        if rebuilt is not whole:
            return rebuilt.replace_atoms(lambda inner: _reduce(inner, ranges))
        return _reduce(atom, ranges)

    return _recombine(value.replace_atoms(simpler))


def _reduce(atom: Atom, ranges: Ranges) -> Index | None:
    """A simpler form of an atom whose operands are simple already."""
    match atom:
        case Compound("min" | "max" as form):
            kept = list(atom.indices)
            for operand in atom.indices:
                gaps = (operand - other if form == "min" else other - operand for other in kept if other != operand)
                if any(interval(gap, ranges)[0] >= 0 for gap in gaps):
                    kept.remove(operand)
            return compound(form, *kept) if len(kept) < len(atom.indices) else None
        case Compound("//" | "%" as form, (Index() as value, Index((), divisor))):
            # Peel off a low part that stays within one multiple of a factor of the divisor.
            for unit in sorted({divisor, *(math.gcd(divisor, f) for _, f in value.terms)} - {1}, reverse=True):
                low = Index(tuple(term for term in value.terms if term[1] % unit), value.offset)
                first, last = interval(low, ranges)
                if math.isfinite(first) and math.isfinite(last) and first // unit == last // unit:
                    low -= int(first // unit) * unit
                    high, by = (value - low) // unit, divisor // unit
                    return simplify(high // by, ranges) if form == "//" else simplify(high % by, ranges) * unit + low
        case Compound("%", (Index() as value, Index() as modulus)):
            for rest in value, value + modulus, value - modulus:
                if interval(rest, ranges)[0] >= 0 and interval(modulus - rest, ranges)[0] > 0:
                    return rest
    return None


def _recombine(value: Index) -> Index:
    """Turns `d * (x // d) + x % d` back into `x`."""
    for atom, factor in value.terms:
        if isinstance(atom, Compound) and atom.form == "%":
            inner, divisor = atom.indices
            merged = value + (inner - inner // divisor * divisor - of_atom(atom)) * factor
            if len(merged.compounds) - len(inner.compounds) < len(value.compounds) - 1:
                return _recombine(merged)
    return value
