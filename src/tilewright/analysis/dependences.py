"""Finds exact dependences between statement instances, and tells whether a new order would break one.

Each question is about a pair of accesses. It is first put to `determined_variables`, which knows the usual forms of
subscripts, and then to the integer set solver. What neither can model counts as a conflict.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, product

from tilewright.ir.accesses import Access, Context, by_buffer
from tilewright.ir.bounds import Ranges, interval
from tilewright.ir.expr import FALSE, conjunction, disjunction, equal, less, negation
from tilewright.ir.index import Atom, Compound, Expr, Index, atom_variables, evaluate, has_data, index, linear, of_atom
from tilewright.ir.memoization import lazy_property, memoized
from tilewright.ir.node import N
from tilewright.ir.pieces import may_be_equal
from tilewright.ir.reductions import keeps_order
from tilewright.ir.stmt import Axis, variables_of
from tilewright.ir.substitute import substitute
from tilewright.polyhedra.sets import solve

Time = Sequence[Index]

_FEW = 2
"""This many accesses to a buffer are quicker to compare in pairs than as a group."""
_MANY = 8
"""More than this many are worth sorting by their ranges."""


def determined_variables(
    values: Iterable[Index], ranges: Ranges, known: Iterable[Atom], free: Collection[str]
) -> set[str]:
    """Returns the `free` variables that two points must share if they give equal values and share the `known` ones.

    For `8 * i + j` with `0 <= j < 8`, these are both `i` and `j`.
    """
    same: set[Atom] = set(known)
    pending = [value for value in values if not has_data(value)]

    def is_same(atom: Atom) -> bool:
        return atom in same or all(name in same or name not in free for name in atom_variables(atom))

    def width(atom: Atom) -> float:
        low, high = interval(of_atom(atom), ranges)
        return high - low

    same.update(name for name in free if width(name) <= 0)
    while True:
        count = len(same)
        for value in pending:
            terms = sorted((term for term in value.terms if not is_same(term[0])), key=lambda term: abs(term[1]))
            # The largest term is decided if all the smaller ones together cannot make up one step of it.
            while terms and abs(terms[-1][1]) > sum(abs(factor) * width(atom) for atom, factor in terms[:-1]):
                same.add(terms.pop()[0])
        for atom in [atom for atom in same if isinstance(atom, Compound) and atom.form == "%"]:
            whole, divisor = atom.indices
            quotient = (whole // divisor).terms
            if whole not in pending and all(is_same(part) for part, _ in (*quotient, *divisor.terms)):
                pending.append(whole)
                count = -1
        if len(same) == count:
            return {name for name in free if name in same}


def precedes(first: Time, second: Time) -> Expr:
    """Returns the condition under which one time is lexicographically before another."""
    return _precedes(tuple(first), tuple(second))


@memoized
def _precedes(first: tuple[Index, ...], second: tuple[Index, ...]) -> Expr:
    options: list[Expr] = []
    prefix: list[Expr] = []
    for a, b in zip(first, second, strict=False):
        if a != b:
            options.append(conjunction([*prefix, less(a, b)]))
            prefix.append(equal(a, b))
            if prefix[-1] == FALSE:
                break
    return disjunction(options)


@dataclass(frozen=True)
class Conflict:
    """Two instances that touch one element. `first` runs first."""

    first: Access
    second: Access
    first_point: dict[str, int]
    second_point: dict[str, int]

    @property
    def element(self) -> tuple[int, ...] | None:
        """The coordinates of the element, or None where they depend on data."""
        if any(map(has_data, (*self.first.indices, *self.second.indices))):
            return None
        return tuple(evaluate(value, self.first_point) for value in self.first.indices)

    def distance(self, name: str) -> int:
        """Returns how far the second instance lies after the first along a loop."""
        return self.second_point.get(name, 0) - self.first_point.get(name, 0)


@dataclass(frozen=True)
class Pair:
    """Two accesses to one buffer, in one iteration of the first `depth` axes.

    In conditions, the variables in which the second instance may differ from the first are primed, as in `i'`.
    """

    first: Access
    second: Access
    depth: int
    same_element: bool = True

    @lazy_property
    def shared(self) -> frozenset[str]:
        """The variables that have the same value on both sides."""
        first = self.first.context
        known = first.names[: max(self.depth, len(self.first.private_axes))]
        if not self.same_element:
            return frozenset(known)
        # An init holds its reducing loops still, so the other side's ranges are the wider ones.
        one, other = (self.second, self.first) if first.init else (self.first, self.second)
        return _shared_variables(one.indices, one.context.axes, other.indices, other.context.axes, first.sizes, known)

    @lazy_property
    def _primed_names(self) -> frozenset[str]:
        return frozenset(self.second.context.names) - self.shared

    def primed(self, node: N) -> N:
        """Renames the variables in which the second instance may differ from the first."""
        return _primed((node,), self._primed_names)[0]

    def primed_time(self, time: Time) -> tuple[Index, ...]:
        """Primes each index of the second access's time or subscripts."""
        return _primed(tuple(time), self._primed_names)

    @lazy_property
    def meeting(self) -> tuple[Expr, ...]:
        """The conditions for both to run, on the same element."""
        first = self.first
        second = self.second
        subscripts = zip(first.indices, self.primed_time(second.indices), strict=True) if self.same_element else ()
        same = [may_be_equal(a, b) for a, b in subscripts]
        theirs = _primed(second.context.constraints, self._primed_names)
        return *same, *dict.fromkeys((*first.context.constraints, *theirs))

    def conflict(self, *conditions: Expr) -> Conflict | None:
        """Finds two instances that touch the same element and meet these conditions, if there are any."""
        if FALSE in conditions:
            return None
        first = self.first
        second = self.second
        found = solve((*conditions, *self.meeting), first.context.requirements)
        if found is None:
            return None
        free = variables_of((*first.indices, *second.indices)).difference(first.context.names, second.context.names)
        sizes = (*first.context.sizes, *sorted(free))
        first_point = {name: found.get(name, 0) for name in (*first.context.names, *sizes)}
        second_point = {name: found.get(name, 0) for name in (*second.context.names, *sizes)}
        second_point |= {name: found.get(f"{name}'", 0) for name in self._primed_names}
        return Conflict(first, second, first_point, second_point)

    def commutes(self, strict: bool) -> bool:
        """Tells whether both accumulate, in a way whose order may change."""
        family = self.first.accumulates
        return bool(family) and family == self.second.accumulates and not keeps_order(self.first, strict)

    @property
    def is_own_init(self) -> bool:
        """Whether these are an init and its own reduction, which keep their order by definition."""
        first, second = self.first.context, self.second.context
        block = first.block
        if block is None or block is not second.block or not (first.init or second.init):
            return False
        # Each value of an ordered iterator starts the reduction again, so both must have the same one.
        return all(each.binding.variables <= self.shared for each in block.iterators if each.kind == "ordered")


@memoized
def _shared_variables(
    indices: tuple[Index, ...],
    axes: tuple[Axis, ...],
    other_indices: tuple[Index, ...],
    other_axes: tuple[Axis, ...],
    sizes: tuple[str, ...],
    known: tuple[str, ...],
) -> frozenset[str]:
    """Finds the loop variables that two accesses to one element must share, given that they share the `known` ones."""
    one, other = Context(axes=axes, sizes=sizes), Context(axes=other_axes, sizes=sizes)
    common = set(one.names).intersection(other.names)
    shared: set[Atom] = set(known)
    for first, second in zip(indices, other_indices, strict=True):
        if first != second and not has_data(first) and not has_data(second):
            shared.update(_leading_digits(first, one, second, other, shared))
    same = [first for first, second in zip(indices, other_indices, strict=True) if first == second]
    return frozenset(known).union(determined_variables(same, one.ranges, shared, common))


def _leading_digits(first: Index, one: Context, second: Index, other: Context, shared: Collection[Atom]) -> list[Atom]:
    """Finds the atoms that two different subscripts must agree in, as `i` for `8 * i + j` and `8 * i + k`."""
    alike = sorted((term for term in first.terms if term in second.terms), key=lambda term: -abs(term[1]))
    settled = tuple(term for term in alike if term[0] in shared or term[0] in one.sizes)
    rest = [value - linear(settled, 0) for value in (first, second)]
    found = []
    common = set(one.names).intersection(other.names).union(one.sizes)
    for atom, factor in alike:
        if (atom, factor) in settled or not atom_variables(atom) <= common:
            continue
        rest = [value - of_atom(atom) * factor for value in rest]
        (low, high), (other_low, other_high) = interval(rest[0], one.ranges), interval(rest[1], other.ranges)
        # The remaining terms cannot make up one step of this atom.
        if not max(high - other_low, other_high - low) < abs(factor):
            break
        found.append(atom)
    return found


def primes_of(names: Iterable[str]) -> dict[str, Index]:
    """Maps each variable to its primed twin, which stands for its value in a second instance."""
    return {name: index(name + "'") for name in names}


@memoized
def _primed(nodes: tuple[N, ...], names: frozenset[str]) -> tuple[N, ...]:
    primes = primes_of(names)
    return tuple([node if node.variables.isdisjoint(names) else substitute(node, primes) for node in nodes])


def pairs(
    found: Iterable[Access], depth: int, place: Callable[[Access], object] = lambda access: access.context.time
) -> Iterator[Pair]:
    """Yields each ordered pair of accesses that may touch one element, of which at least one writes.

    Of the accesses that have one `place` and differ only in their statement, the first stands for all.
    """
    for group in by_buffer(access for access in found if access.write or not access.accumulates).values():
        if not any(access.write for access in group):
            continue
        distinct: dict[object, Access] = {}
        for access in group:
            distinct.setdefault((place(access), _instances(access)), access)
        for part in (part for alike in _by_residue(list(distinct.values())) for part in _by_range(alike)):
            writes = [a for a in part if a.write]
            reads = [a for a in part if not a.write]
            for first, second in chain(product(writes, reads + writes), product(reads, writes)):
                if not (pair := Pair(first, second, depth)).is_own_init:
                    yield pair


def _instances(access: Access) -> tuple[object, ...]:
    """Returns all that a dependence depends on, except for the order of the statements."""
    context = access.context
    block = access.context.block
    reduction = (block.name, context.init) if block and block.init else None
    return access.indices, access.write, access.accumulates, context.axes, context.conditions, reduction


def _by_residue(group: list[Access]) -> Iterable[list[Access]]:
    """Separates accesses by the GCD test: `A[2 * i]` and `A[2 * j + 1]` never meet, nor do `A[0]` and `A[1]`."""
    subscripts = zip(*(access.indices for access in group), strict=True)
    steps = [math.gcd(*(factor for value in values for _, factor in value.terms)) for values in subscripts]
    parts: dict[object, list[Access]] = {}
    for access in group:
        residues = (n.offset % step if step else n.offset for n, step in zip(access.indices, steps, strict=True))
        parts.setdefault(tuple(residues), []).append(access)
    return parts.values()


def _by_range(group: list[Access]) -> list[list[Access]]:
    """Separates accesses whose subscripts lie apart along some axis, as those of the slices of an array do."""
    parts = [group]
    if len(group) <= _MANY:
        return parts
    for axis in range(len(group[0].indices)):
        spans = {access: interval(access.indices[axis], access.context.ranges) for access in group}
        runs: list[list[Access]] = []
        for part in parts:
            end = None
            for access in sorted(part, key=spans.__getitem__):
                low, high = spans[access]
                if end is None or low > end:
                    runs.append([])
                runs[-1].append(access)
                end = high if end is None else max(end, high)
        parts = runs
    return parts


def pairs_across(found: Sequence[Access], depth: int, names: Collection[str]) -> Iterator[Pair]:
    """Yields the pairs that may meet in different iterations of some axes, in whichever order of statements."""
    for group in by_buffer(found).values():
        if len(group) <= _FEW or not _stays_in_iteration(group, depth, names):
            yield from (pair for pair in pairs(group, depth, lambda _: None) if not pair.shared.issuperset(names))


def _stays_in_iteration(group: Sequence[Access], depth: int, names: Collection[str]) -> bool:
    """Tells whether the subscripts that all the accesses have in common decide these axes."""
    common = (values[0] for values in zip(*(access.indices for access in group), strict=True) if len(set(values)) == 1)
    model = replace(min(group, key=lambda access: access.context.init), indices=tuple(common))
    return Pair(model, model, depth).shared.issuperset(names)


def violation(candidates: Iterable[Pair], retime: Callable[[Access], Time], strict: bool) -> Conflict | None:
    """Finds a dependence that would run backwards if each access ran at the time that `retime` gives."""
    for pair in candidates:
        if pair.commutes(strict):
            continue
        old = pair.first.context.time, pair.primed_time(pair.second.context.time)
        new = tuple(retime(pair.first)), pair.primed_time(retime(pair.second))
        if _differences(*old) != _differences(*new) and (bad := pair.conflict(precedes(*old), precedes(*new[::-1]))):
            return bad
    return None


@memoized
def _differences(first: tuple[Index, ...], second: tuple[Index, ...]) -> list[Index]:
    """Returns the differences that decide the order of two times."""
    gaps: list[Index] = []
    for a, b in zip(first, second, strict=False):
        if (gap := b - a).terms:
            gaps.append(gap)
        elif gap.offset:
            return [*gaps, index(1 if gap.offset > 0 else -1)]
    return gaps


def carried_dependence(
    found: Sequence[Access], depth: int, names: Sequence[str], allowed: Callable[[Pair], bool] | None = None
) -> Conflict | None:
    """Finds a dependence that some loops carry, within one iteration of the first `depth` axes."""
    for pair in pairs_across(found, depth, names):
        if not (allowed and allowed(pair)):
            time = [index(name) for name in names]
            if conflict := pair.conflict(precedes(time, pair.primed_time(time))):
                return conflict
    return None


def any_conflict(firsts: Sequence[Access], seconds: Sequence[Access], depth: int) -> Conflict | None:
    """Finds an element that one of `firsts` and one of `seconds` both touch, one writing, in whichever order."""
    groups = by_buffer(seconds)
    for first in firsts:
        for second in groups.get(first.buffer.name, ()):
            if (first.write or second.write) and (conflict := Pair(first, second, depth).conflict()):
                return conflict
    return None


def differ(first: Time, second: Time) -> Expr:
    """Returns the condition under which two lists of indices differ somewhere."""
    return disjunction(negation(equal(a, b)) for a, b in zip(first, second, strict=True))
