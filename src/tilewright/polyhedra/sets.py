"""Sets of integer points, given as lists of IR conditions that must all hold.

Answers are exact for quasi-affine conditions. Anything else is relaxed, so that a set can only grow:
a condition on data may hold or not, and a product or a loaded index may be any integer.
"""

from collections.abc import Iterable, Sequence

import islpy as isl

from tilewright.ir.expr import (
    FALSE,
    Const,
    Constraint,
    Junction,
    Op,
    at_least,
    conjunction,
    conjuncts,
    disjunction,
    equal,
    negation,
)
from tilewright.ir.index import Atom, Expr, Index, has_data, index, of_atom
from tilewright.ir.stmt import variables_of


class _Formula:
    """Writes conditions in isl's notation. Variables are numbered, because isl reserves many names."""

    def __init__(self, names: Sequence[str]) -> None:
        self.symbols: dict[Atom, str] = {name: f"v{n}" for n, name in enumerate(names)}
        self.unknowns: list[str] = []

    def condition(self, condition: Expr) -> str:
        match condition:
            case Const(value):
                return "0 = 0" if value else "0 = 1"
            case Constraint(value, equality):
                return f"{self.index(value)} {'=' if equality else '>='} 0"
            case Junction(word, operands):
                return "(" + f" {word} ".join(map(self.condition, operands)) + ")"
            case Op("not", (Constraint(value, True),)):
                return f"{self.index(value)} != 0"
            case Op("not", (Constraint() | Junction() as inner,)):
                return self.condition(negation(inner))
        return "0 = 0"

    def index(self, value: Index) -> str:
        return " + ".join([*(f"{factor}*{self.atom(atom)}" for atom, factor in value.terms), str(value.offset)])

    def atom(self, atom: Atom) -> str:
        if isinstance(atom, str) or atom in self.symbols:
            return self.symbols[atom]
        if atom.form in ("min", "max"):
            return f"({atom.form}({', '.join(map(self.index, atom.indices))}))"
        if atom.form in ("//", "%") and (divisor := atom.indices[1].constant):
            inner = self.index(atom.indices[0])
            return f"floor(({inner})/{divisor})" if atom.form == "//" else f"(({inner}) mod {divisor})"
        self.unknowns.append(symbol := f"u{len(self.unknowns)}")
        if not has_data(of_atom(atom)):  # memory can change between two loads of one element
            self.symbols[atom] = symbol
        return symbol


def _set(conditions: Iterable[Expr], visible: Sequence[str], context: isl.Context) -> isl.Set:
    """The values of the `visible` variables for which some values of the others meet the conditions."""
    conditions = conjuncts(*conditions)
    hidden = sorted(variables_of(conditions).difference(visible))
    formula = _Formula([*visible, *hidden])
    text = " and ".join(map(formula.condition, conditions)) or "0 = 0"
    if quantified := [*(formula.symbols[name] for name in hidden), *formula.unknowns]:
        text = f"exists ({', '.join(quantified)} : {text})"
    return isl.Set(f"{{ [{', '.join(formula.symbols[name] for name in visible)}] : {text} }}", context)


def _point(points: isl.Set, names: Sequence[str]) -> dict[str, int] | None:
    point = points.sample_point()
    if point.is_void():
        return None
    return {name: point.get_coordinate_val(isl.dim_type.set, n).to_python() for n, name in enumerate(names)}


def solve(conditions: Iterable[Expr]) -> dict[str, int] | None:
    """Values of the variables that meet all the conditions, or None if there are none."""
    conditions = conjuncts(*conditions)
    if FALSE in conditions:
        return None
    names = sorted(variables_of(conditions))
    return _point(_set(conditions, names, isl.Context()), names)


def uncovered(needed: Iterable[Expr], covers: Iterable[Iterable[Expr]], shared: Sequence[str]) -> dict[str, int] | None:
    """Values of the `shared` variables that `needed` allows and none of `covers` does, or None.

    Every other variable is private to its list of conditions. Relaxed covers cover more than they should.
    """
    context = isl.Context()
    points = _set(needed, shared, context)
    for cover in covers:
        points = points.subtract(_set(cover, shared, context))
    return _point(points, shared)


def project(conditions: Iterable[Expr], kept: Sequence[str], given: Iterable[Expr] = ()) -> Expr:
    """The condition on the `kept` variables under which the others have a solution, simplified by `given`."""
    context = isl.Context()
    points = _set(conditions, kept, context).gist(_set(given, kept, context)).compute_divs().coalesce()
    return disjunction(
        conjunction(
            (equal if constraint.is_equality() else at_least)(_index(constraint.get_aff(), kept), 0)
            for constraint in piece.get_constraints()
        )
        for piece in points.get_basic_sets()
    )


def _index(aff: isl.Aff, names: Sequence[str]) -> Index:
    """The floor of an isl expression."""
    denominator = aff.get_denominator_val()
    whole = aff.scale_val(denominator)
    total = index(whole.get_constant_val().to_python())
    for n, name in enumerate(names):
        total += index(name) * whole.get_coefficient_val(isl.dim_type.in_, n).to_python()
    for n in range(whole.dim(isl.dim_type.div)):
        if factor := whole.get_coefficient_val(isl.dim_type.div, n).to_python():
            total += _index(whole.get_div(n), names) * factor
    return total // int(denominator.to_python())
