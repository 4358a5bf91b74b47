"""Bounds indices by the ranges of their variables (interval analysis), and simplifies them accordingly."""

import math
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, cast

from tilewright.ir.buffer import Buffer, coordinate
from tilewright.ir.dtypes import INT64, DType, is_float, is_integer, limits
from tilewright.ir.expr import FALSE, TRUE, Cast, Const, Constraint, Exact, Load, Op, Select, Within
from tilewright.ir.index import (
    ZERO,
    Atom,
    Compound,
    Expr,
    Index,
    atom_variables,
    compound,
    has_data,
    in_quotients,
    index,
    long_division,
    of_atom,
)
from tilewright.ir.memoization import memoized, remembered
from tilewright.ir.node import N, Node
from tilewright.ir.program import MAX_SIZE, Program
from tilewright.ir.stmt import Axis, Iterator
from tilewright.ir.substitute import fold

Ranges = Mapping[str, tuple[Index, Index]]
"""Each variable's least and greatest value, outermost variable first. Absent variables are unbounded."""

_RangeList = tuple[tuple[str, tuple[Index, Index]], ...]
"""Ranges in a form that can be hashed."""

Interval = tuple[float, float]
"""Python integers, or infinities."""

_FEW_OPERANDS = 4
"""Inside a minimum or maximum of more operands, as in the bounds of skewed tiles, no further cases are followed."""


def ranges_of(axes: Iterable[Axis | Iterator]) -> dict[str, tuple[Index, Index]]:
    """Returns the range of each of some loop variables or iterators."""
    return {axis.name: (axis.start, axis.stop - 1) for axis in axes}


def size_ranges(program: Program) -> dict[str, tuple[Index, Index]]:
    """Returns the range of each of a program's symbolic sizes."""
    return dict.fromkeys(program.hints, (ZERO, index(MAX_SIZE)))


def coordinate_ranges(buffer: Buffer) -> dict[str, tuple[Index, Index]]:
    """Returns the range of each logical coordinate that a buffer's layout may use."""
    return {str(coordinate(axis).name): (ZERO, extent - 1) for axis, extent in enumerate(buffer.shape)}


def interval(value: Index, ranges: Ranges) -> Interval:
    """Returns numbers that bound an index wherever its variables are inside their ranges."""
    low = high = value.offset
    for atom, factor in value.terms:
        ends = ranges.get(atom) if isinstance(atom, str) else None
        if ends is None or ends[0].terms or ends[1].terms:
            relevant = _relevant(value, ranges)
            return -_ceiling(-value, relevant), _ceiling(value, relevant)
        low += factor * ends[factor < 0].offset
        high += factor * ends[factor > 0].offset
    return low, high


@remembered
def _depends_on_data(node: Node) -> bool:
    return has_data(node) if isinstance(node, Index) else any(map(_depends_on_data, node.children()))


def _relevant(value: Expr, ranges: Ranges) -> _RangeList:
    """Picks the ranges on which an expression's bounds depend, so that an answer holds in other loop nests too."""
    if _depends_on_data(value):
        return tuple(ranges.items())
    own = [(name, ends) for name in value.variables if (ends := ranges.get(name))]
    pending = [bound for _, ends in own for bound in ends if bound.terms]
    if not pending:
        return tuple(own)
    needed = set(value.variables)
    for bound in pending:
        if has_data(bound):
            return tuple(ranges.items())
        for name in bound.variables - needed:
            needed.add(name)
            pending += ranges.get(name, ())
    return tuple([item for item in ranges.items() if item[0] in needed])


@memoized
def _ceiling(value: Index, relevant: _RangeList, cases: int = 2) -> float:
    """Bounds an index from above. Symbolic ranges are put in first, so that `i - n` is negative for `i < n`.

    Each `min` and `max` is a case distinction, and only as many as `cases` are followed.
    """
    atoms = _atom_intervals(relevant)
    ranges = atoms.ranges
    best: float = value.offset
    for atom, factor in value.terms:
        best += factor * atoms[atom][factor > 0]
    if len(value.terms) < 2:
        return best
    symbolic = {a: f for a, f in value.terms if isinstance(a, str) and a in ranges and ranges[a][f > 0].terms}
    if symbolic:
        name = next(name for name in reversed(ranges) if name in symbolic)
        bound = ranges[name][symbolic[name] > 0]
        if cases or not bound.compounds:
            return min(best, _ceiling(value + (bound - index(name)) * symbolic[name], relevant, cases))
    for atom, factor in value.terms:
        if cases and isinstance(atom, Compound) and atom.form in ("min", "max"):
            rest = value - of_atom(atom) * factor
            pick = min if (atom.form == "min") == (factor > 0) else max
            left = cases - 1 if len(atom.indices) <= _FEW_OPERANDS else 0
            return min(best, pick([_ceiling(rest + each * factor, relevant, left) for each in atom.indices]))
    return best


class _AtomIntervals(dict[Atom, Interval]):
    """The interval of each atom within some ranges, which is computed when it is first looked up."""

    def __init__(self, relevant: _RangeList) -> None:
        self.ranges = dict(relevant)

    def __missing__(self, atom: Atom) -> Interval:
        found = self[atom] = _atom_interval(atom, self.ranges)
        return found


_atom_intervals = memoized(_AtomIntervals)


def _atom_interval(atom: Atom, ranges: Ranges) -> Interval:
    if isinstance(atom, str):
        if atom not in ranges:
            return -math.inf, math.inf
        return interval(ranges[atom][0], ranges)[0], interval(ranges[atom][1], ranges)[1]
    if atom.form == "data":
        return value_interval(atom.operands[0], ranges)
    parts = [interval(operand, ranges) for operand in atom.indices]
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
    """Returns the key under which ranges may give constant bounds for the number in a buffer without axes."""
    return f"{buffer}[()]"


def value_interval(value: Expr, ranges: Ranges) -> Interval:
    """Returns numbers that bound any integer or bool expression."""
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
        case Op("max" | "min" as name, operands):
            lows, highs = zip(*(value_interval(operand, ranges) for operand in operands), strict=True)
            return (max(lows), max(highs)) if name == "max" else (min(lows), min(highs))
        case Select(_, then, otherwise):
            lows, highs = zip(value_interval(then, ranges), value_interval(otherwise, ranges), strict=True)
            return min(lows), max(highs)
        case Cast(dtype, inner) if not is_float(inner.dtype):
            own = value_interval(inner, ranges)
            room = limits(dtype)
            return own if room[0] <= own[0] and own[1] <= room[1] else room
        case Op(name, operands) | Exact(name, operands) if is_integer(value.dtype):
            own = exact_interval(name, operands, ranges)
            room = limits(value.dtype)
            if isinstance(value, Exact):
                return max(own[0], room[0]), min(own[1], room[1])
            return own if room[0] <= own[0] and own[1] <= room[1] else room
    return limits(value.dtype)


def exact_interval(name: str, operands: Sequence[Expr], ranges: Ranges) -> Interval:
    """Returns numbers that bound the result of an operator on integers, before it wraps around."""
    if name not in ("add", "sub", "mul", "floordiv", "mod", "bitand"):
        return -math.inf, math.inf
    first, second = (value_interval(operand, ranges) for operand in operands)
    if name == "bitand":
        tops = [high for low, high in (first, second) if low >= 0]
        return (0, min(tops)) if tops else (-math.inf, math.inf)
    if name == "mod" and second[0] > 0:
        return 0, second[1] - 1
    if not all(map(math.isfinite, (*first, *second))) or (name in ("floordiv", "mod") and min(second) <= 0):
        return -math.inf, math.inf
    corners = [getattr(operator, name)(a, b) for a in first for b in second]
    return min(corners), max(corners)


def fits_type(value: Expr, dtype: DType) -> bool:
    """Tells whether an integer expression can be kept in another integer type without loss."""
    if not is_integer(value.dtype) or not is_integer(dtype):
        return False
    low, high = value_interval(value, {})
    room = limits(dtype)
    return room[0] <= low and high <= room[1]


def symbolic_bound(value: Index, over: Ranges, context: Ranges, upper: bool) -> Index | None:
    """Returns a symbolic upper or lower bound on `value` while the variables of `over` run through their ranges.

    The bound is in terms of the other variables, whose ranges `context` holds. It is None if there is none.
    """
    total = index(value.offset)
    for atom, factor in value.terms:
        bound = _atom_extreme(atom, over, context, upper == (factor > 0))
        if bound is None:
            return None
        total += bound * factor
    return total if total.variables.isdisjoint(over) else symbolic_bound(total, over, context, upper)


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
            operands = [symbolic_bound(operand, over, context, upper) for operand in atom.indices]
            return None if None in operands else compound(atom.form, *operands)
    number = _atom_interval(atom, {**context, **over})[upper]
    return None if abs(number) > MAX_SIZE else index(int(number))


def spread(value: Index, over: Ranges, context: Ranges) -> float:
    """Bounds how far apart the two `symbolic_bound`s of `value` can be, whatever the other variables are."""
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
    """Returns a simpler, equal expression or statement, given that every variable is inside its range."""
    node: Any = root
    if isinstance(node, Index) and not node.compounds:
        for name in node.variables:
            if (ends := ranges.get(name)) and ends[0] is ends[1]:
                return cast(N, _simplified(node, _relevant(node, ranges)))
        return root
    if isinstance(node, Expr):
        return cast(N, _simplified(node, _relevant(node, ranges)))
    return root.map(partial(simplify, ranges=ranges))


def simplest(value: Index, ranges: Ranges) -> Index:
    """Simplifies an offset into which the digits of a fused loop's variable may have gone, so that they cancel."""
    value = simplify(value, ranges)
    if len(value.compounds) < 2:
        return value
    other = simplify(in_quotients(value), ranges)
    return other if len(other.compounds) < len(value.compounds) else value


@memoized
def _simplified(value: Expr, relevant: _RangeList) -> Node:
    ranges = dict(relevant)
    if isinstance(value, Index):
        return _simplified_index(value, ranges)
    changed = value.map(partial(simplify, ranges=ranges))
    condition = value if changed is value else fold(changed)
    if isinstance(condition, Constraint):
        low, high = interval(condition.index, ranges)
        if high < 0 or (condition.equality and low > 0):
            return FALSE
        if low >= 0 and (high == 0 or not condition.equality):
            return TRUE
    match condition:
        case Within(Index() as inner, Index() as first, Index() as last) if not has_data(inner):
            if interval(inner - first, ranges)[0] >= 0 and interval(last - inner, ranges)[0] >= 0:
                return inner
        case Op("wrap", (Index() as inner, Index())) if not has_data(inner) and interval(inner, ranges)[0] >= 0:
            return inner
    return condition


def _simplified_index(value: Index, ranges: Ranges) -> Index:
    def simpler(atom: Atom) -> Index | None:
        if isinstance(atom, str):
            return ranges[atom][0] if atom in ranges and ranges[atom][0] == ranges[atom][1] else None
        return _simplified_atom(atom, _relevant(of_atom(atom), ranges))

    return _recombine(value.replace_atoms(simpler))


@memoized
def _simplified_atom(atom: Compound, relevant: _RangeList) -> Index | None:
    ranges = dict(relevant)
    rebuilt = of_atom(atom).map(partial(simplify, ranges=ranges))
    if rebuilt is of_atom(atom):
        return _reduce(atom, ranges)
    return rebuilt.replace_atoms(lambda inner: _reduce(inner, ranges))


def _reduce(atom: Atom, ranges: Ranges) -> Index | None:
    """Finds a simpler form of an atom whose operands are simple already."""
    match atom:
        case Compound("min" | "max" as form):
            kept = list(atom.indices)
            for operand in atom.indices:
                gaps = (other - operand if form == "min" else operand - other for other in kept if other != operand)
                if any(_ceiling(gap, _relevant(gap, ranges)) <= 0 for gap in gaps):
                    kept.remove(operand)
            return compound(form, *kept) if len(kept) < len(atom.indices) else None
        case Compound("//" | "%" as form, (Index() as value, Index((), divisor))):
            # Peel off a low part that stays within one multiple of a factor of the divisor.
            for unit in sorted({divisor, *(math.gcd(divisor, f) for _, f in value.terms)} - {1}, reverse=True):
                low = Index(tuple(term for term in value.terms if term[1] % unit), value.offset)
                first, last = interval(low, ranges)
                if math.isfinite(first) and math.isfinite(last) and first // unit == last // unit:
                    low -= int(first // unit) * unit
                    high = (value - low) // unit
                    by = divisor // unit
                    return simplify(high // by, ranges) if form == "//" else simplify(high % by, ranges) * unit + low
        case Compound("//" | "%" as form, (Index() as value, Index() as modulus)):
            whole, low = long_division(value, modulus)
            if whole != ZERO and _is_digit(low, modulus, ranges):
                return whole if form == "//" else low
            if form == "//":
                return None
            for rest in value, value + modulus, value - modulus:
                if interval(rest, ranges)[0] >= 0 and interval(modulus - rest, ranges)[0] > 0:
                    return rest
    return None


def _is_digit(value: Index, radix: Index, ranges: Ranges) -> bool:
    """Tells whether an index is sure to lie from zero up to a symbolic radix."""
    over = {name: ends for name, ends in ranges.items() if name in value.variables - radix.variables}
    top = symbolic_bound(value, over, ranges, upper=True)
    return top is not None and interval(value, ranges)[0] >= 0 and interval(radix - top, ranges)[0] > 0


@memoized
def _recombine(value: Index) -> Index:
    """Turns `d * (x // d) + x % d` back into `x`."""
    for atom, factor in value.terms:
        if isinstance(atom, Compound) and atom.form == "%":
            inner, divisor = atom.indices
            merged = value + (inner - inner // divisor * divisor - of_atom(atom)) * factor
            if len(merged.compounds) - len(inner.compounds) < len(value.compounds) - 1:
                return _recombine(merged)
    return value
