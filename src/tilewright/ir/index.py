"""Defines the algebra of indices, which are integer expressions in the canonical form of a sum of terms.

Indices are mathematical integers; whoever builds one makes sure that it fits 64 bits.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from typing import Any, Literal, Self, cast

from tilewright.ir.dtypes import INT64, DType
from tilewright.ir.interning import Interned, immutable
from tilewright.ir.memoization import lazy_property, memoized, remembered
from tilewright.ir.node import Node, union


class Expr(Interned, Node):
    """An expression, which has no side effects except that a checked one can stop the kernel."""

    __slots__ = ()

    @property
    def dtype(self) -> DType:
        """The type of its value."""
        raise NotImplementedError

    @remembered
    def __repr__(self) -> str:
        """Returns the usual text. It is cached, because an index orders its terms by their texts."""
        return super().__repr__()


Form = Literal["//", "%", "*", "min", "max", "data"]


@immutable
class Compound(Interned):
    """A quotient, remainder, product, minimum, maximum or run-time value in a term of an index.

    An atom is one of these or a variable. Divisors are positive. The form `data` holds any int64 expression.
    """

    form: Form
    operands: tuple[Expr, ...]

    @property
    def indices(self) -> tuple["Index", ...]:
        """Its operands, which are indices in every form but `data`."""
        return self.operands  # type: ignore[return-value]

    @lazy_property
    def variables(self) -> frozenset[str]:
        """The names of the variables in its operands."""
        return union([operand.variables for operand in self.operands])


Atom = str | Compound


@immutable
class Index(Expr):
    """An integer expression: `offset` plus the sum of its `terms`, each of which is an atom and its coefficient.

    Build one with `index` and the arithmetic operators, which keep the terms sorted and their coefficients nonzero.
    """

    terms: tuple[tuple[Atom, int], ...]
    offset: int

    @property
    def dtype(self) -> DType:
        return INT64

    @lazy_property
    def constant(self) -> int | None:
        """The number that this index is, if it has no terms."""
        return None if self.terms else self.offset

    @lazy_property
    def name(self) -> str | None:
        """The variable that this index is, if it is just one."""
        match self.terms:
            case [(str(name), 1)] if not self.offset:
                return name
        return None

    @lazy_property
    def compounds(self) -> tuple[Compound, ...]:
        """Its atoms that are not variables."""
        return tuple([atom for atom, _ in self.terms if isinstance(atom, Compound)])

    def coefficient(self, name: str) -> int | None:
        """Returns how much the index grows with a variable, or None if it is not linear in it."""
        return self._coefficients.get(name, 0)

    @lazy_property
    def _coefficients(self) -> dict[Atom, int | None]:
        nonlinear = [name for atom in self.compounds for name in atom.variables]
        return {**dict(self.terms), **dict.fromkeys(nonlinear)}

    def part(self, names: Iterable[str]) -> "Index":
        """Returns the sum of the terms that use any of these variables."""
        return Index(tuple(term for term in self.terms if not atom_variables(term[0]).isdisjoint(names)), 0)

    @lazy_property
    def _children(self) -> tuple[Node, ...]:
        return tuple([operand for atom in self.compounds for operand in atom.operands])

    def map(self, change: Callable[[Any], Any]) -> Self:
        """Applies `change` to the operands of its compound atoms, and returns the result in canonical form."""
        if not self.compounds:
            return self

        def rebuilt(atom: Atom) -> Index | None:
            if isinstance(atom, str):
                return None
            operands = [change(operand) for operand in atom.operands]
            same = all(new is old for new, old in zip(operands, atom.operands, strict=True))
            return None if same else compound(atom.form, *operands)

        return cast(Self, self.replace_atoms(rebuilt))

    def replace_atoms(self, change: Callable[[Atom], "Index | None"]) -> "Index":
        """Replaces each atom for which `change` gives an index."""
        kept: list[tuple[Atom, int]] = []
        offset = self.offset
        same = True
        for atom, factor in self.terms:
            if (new := change(atom)) is None:
                kept.append((atom, factor))
            else:
                same = False
                kept.extend((inner, factor * scale) for inner, scale in new.terms)
                offset += factor * new.offset
        return self if same else linear(kept, offset)

    def _find_variables(self) -> frozenset[str]:
        names = frozenset([atom for atom, _ in self.terms if isinstance(atom, str)])
        return union([names, *[atom.variables for atom in self.compounds]]) if self.compounds else names

    @memoized
    def __add__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            return Index(self.terms, self.offset + other)
        if not self.terms or not other.terms:
            return Index(self.terms or other.terms, self.offset + other.offset)
        return linear(self.terms + other.terms, self.offset + other.offset)

    __radd__ = __add__

    @memoized
    def __neg__(self) -> "Index":
        return self * -1

    @memoized
    def __sub__(self, other: "Index | int") -> "Index":
        if isinstance(other, Index) and other.terms in ((), self.terms):
            return Index(() if other.terms else self.terms, self.offset - other.offset)
        return self + -other

    def __rsub__(self, other: int) -> "Index":
        return -self + other

    @memoized
    def __mul__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            if other == 1:
                return self
            return Index(tuple([(atom, factor * other) for atom, factor in self.terms if other]), self.offset * other)
        if not self.terms or not other.terms:
            return self * other.offset if self.terms else other * self.offset
        products = [(_product(a, b), m * n) for a, m in self.terms for b, n in other.terms]
        return linear(products, 0) + self * other.offset + Index(other.terms, 0) * self.offset

    __rmul__ = __mul__

    @memoized
    def __floordiv__(self, divisor: "Index | int") -> "Index":
        if (by := index(divisor).constant) is None:
            return self if self == ZERO else of_atom(Compound("//", (self, index(divisor))))
        whole, rest, _, by = _divide(self, by)
        if not rest.terms:
            return whole
        match rest.terms:
            case [(Compound("//", (Index() as inner, Index((), first))), 1)]:
                return whole + (inner + rest.offset * first) // (first * by)
        return whole + of_atom(Compound("//", (rest, index(by))))

    @memoized
    def __mod__(self, divisor: "Index | int") -> "Index":
        if (by := index(divisor).constant) is None:
            return self if self == ZERO else of_atom(Compound("%", (self, index(divisor))))
        whole, rest, common, reduced = _divide(self, by)
        if not rest.terms:
            return self - whole * by
        return of_atom(Compound("%", (rest, index(reduced)))) * common + self.offset % common


ZERO = Index((), 0)
ONE = Index((), 1)


@memoized
def index(value: Index | int | str) -> Index:
    """Makes an index of a number or of a variable's name."""
    if isinstance(value, Index):
        return value
    return of_atom(value) if isinstance(value, str) else Index((), value)


@memoized
def of_atom(atom: Atom) -> Index:
    """Makes an index of one atom."""
    return Index(((atom, 1),), 0)


def atom_variables(atom: Atom) -> frozenset[str]:
    """Returns the names of the variables in an atom."""
    return frozenset((atom,)) if isinstance(atom, str) else atom.variables


@memoized
def _rank(atom: Atom) -> tuple[bool, str]:
    return (False, atom) if isinstance(atom, str) else (True, repr(atom))


def linear(terms: Iterable[tuple[Atom, int]], offset: int) -> Index:
    """Builds the canonical index for any terms, which may repeat atoms and come in any order."""
    factors: dict[Atom, int] = {}
    for atom, factor in terms:
        factors[atom] = factors.get(atom, 0) + factor
    return Index(tuple([(atom, factors[atom]) for atom in sorted(factors, key=_rank) if factors[atom]]), offset)


def _factors(atom: Atom) -> list[Atom]:
    is_product = isinstance(atom, Compound) and atom.form == "*"
    return [factor.terms[0][0] for factor in cast(Compound, atom).indices] if is_product else [atom]


def _product(*atoms: Atom) -> Atom:
    factors = [factor for atom in atoms for factor in _factors(atom)]
    return Compound("*", tuple(of_atom(factor) for factor in sorted(factors, key=_rank)))


def _divide(value: Index, by: int) -> tuple[Index, Index, int, int]:
    """Splits a quotient into (whole, rest, common, reduced).

    Then `value // by == whole + rest // reduced` and `by == common * reduced`.
    """
    if by <= 0:
        raise ValueError(f"an index is divided by {by}")
    whole = Index(tuple((atom, factor // by) for atom, factor in value.terms if factor % by == 0), value.offset // by)
    terms = [(atom, factor) for atom, factor in value.terms if factor % by]
    common = math.gcd(by, *(factor for _, factor in terms))
    rest = Index(tuple((atom, factor // common) for atom, factor in terms), value.offset % by // common)
    return whole, rest, common, by // common


@memoized
def _extremum(form: Literal["min", "max"], values: tuple[Index | int, ...]) -> Index:
    pick = min if form == "min" else max
    offsets: dict[tuple[tuple[Atom, int], ...], int] = {}
    for value in map(index, values):
        match value.terms:
            case [(Compound() as atom, 1)] if atom.form == form:
                candidates = [operand + value.offset for operand in atom.indices]
            case _:
                candidates = [value]
        for candidate in candidates:
            offsets[candidate.terms] = pick(candidate.offset, offsets.get(candidate.terms, candidate.offset))
    operands = sorted((Index(*item) for item in offsets.items()), key=lambda item: (not item.terms, repr(item)))
    return operands[0] if len(operands) == 1 else of_atom(Compound(form, tuple(operands)))


def least(*values: Index | int) -> Index:
    """Builds the minimum of some indices."""
    return _extremum("min", values)


def greatest(*values: Index | int) -> Index:
    """Builds the maximum of some indices."""
    return _extremum("max", values)


def data_index(value: Expr) -> Index:
    """Makes an index of an int64 value that is known only at run time."""
    return value if isinstance(value, Index) else of_atom(Compound("data", (value,)))


def product(values: Iterable[Index]) -> Index:
    """Multiplies some indices."""
    return reduce(Index.__mul__, values, ONE)


def ceil_div(value: Index, divisor: int) -> Index:
    """Divides an index by a positive number, rounding up."""
    return (value + (divisor - 1)) // divisor


def long_division(value: Index, divisor: Index) -> tuple[Index, Index]:
    """Divides by a symbolic index as by a polynomial. The rest has no multiple of the divisor's leading term."""
    leading, scale = max(divisor.terms, key=lambda term: (len(_factors(term[0])), _rank(term[0])))
    needed = Counter(_factors(leading))
    whole = ZERO
    for _ in value.terms:
        for atom, factor in (value - whole * divisor).terms:
            if factor % scale == 0 and needed <= (own := Counter(_factors(atom))):
                whole += product(map(of_atom, (own - needed).elements())) * (factor // scale)
                break
    return whole, value - whole * divisor


def exact_quotient(value: Index, divisor: Index) -> Index | None:
    """Divides by a symbolic index, if that leaves no rest."""
    if not divisor.terms:
        return None
    whole, rest = long_division(value, divisor)
    return whole if rest == ZERO else None


def compound(form: Form, *operands: Any) -> Index:
    """Builds the canonical index for a compound atom with these operands."""
    match form:
        case "//" | "%":
            # A symbolic divisor that turns out not to be positive belongs to a loop that never runs.
            dividend, divisor = cast(tuple[Index, Index], operands)
            divisor = divisor if divisor.terms or divisor.offset > 0 else ONE
            return dividend // divisor if form == "//" else dividend % divisor
        case "*":
            return product(operands)
        case "data":
            return data_index(operands[0])
    return _extremum(form, operands)


@remembered
def has_data(value: Index) -> bool:
    """Tells whether an index depends on the contents of memory."""
    return any(atom.form == "data" or any(map(has_data, atom.indices)) for atom in value.compounds)


def evaluate(value: Index, values: Mapping[str, int], read: Callable[[Expr], int] | None = None) -> int:
    """Computes the number that an index stands for. `read` evaluates its data atoms."""
    total = value.offset
    for atom, factor in value.terms:
        if isinstance(atom, str):
            total += factor * values[atom]
        elif atom.form == "data":
            assert read is not None
            total += factor * read(atom.operands[0])
        else:
            total += factor * _EVALUATE[atom.form]([evaluate(operand, values, read) for operand in atom.indices])
    return total


_EVALUATE: dict[str, Callable[[list[int]], int]] = {
    "//": lambda pair: pair[0] // max(pair[1], 1),
    "%": lambda pair: pair[0] % max(pair[1], 1),
    "*": math.prod,
    "min": min,
    "max": max,
}


@memoized
def in_quotients(value: Index) -> Index:
    """Rewrites an index without remainders and nested quotients, so that the digits of a number cancel."""

    def plain(atom: Atom) -> Index | None:
        match atom:
            case Compound("%", (Index() as dividend, Index((), divisor))):
                return in_quotients(dividend - dividend // divisor * divisor)
            case Compound("//", (Index() as dividend, Index((), divisor))):
                dividend = in_quotients(dividend)
                if inner := next(
                    (a for a, n in dividend.terms if isinstance(a, Compound) and (a.form, n) == ("//", 1)), None
                ):
                    part, first = inner.indices
                    if first.constant:
                        return in_quotients(((dividend - of_atom(inner)) * first + part) // (first.offset * divisor))
                return dividend // divisor
        return None

    return value.replace_atoms(plain)
