"""Tracks the variables that have a value on some paths only, so that reading one raises as it does in CPython."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.source import Raises
from tilewright.ir.expr import FALSE, TRUE, Load, conjunction, disjunction, is_affine, negation
from tilewright.ir.index import Expr


@dataclass(frozen=True)
class MaybeUnset:
    """Says when a variable has a value."""

    flag: Load
    """Holds the answer at run time."""
    certainly: Expr = FALSE
    """An affine condition under which it has one."""


@dataclass(frozen=True)
class PathFacts:
    """Holds what is known on a path besides the values of its variables."""

    conditions: frozenset[Expr] = frozenset()
    """The conditions of choices that hold."""
    unset: Mapping[str, MaybeUnset] = field(default_factory=dict)

    def with_variable(self, name: str, state: MaybeUnset | None) -> "PathFacts":
        """Records when a variable has a value. None stands for always."""
        others = {other: own for other, own in self.unset.items() if other != name}
        return replace(self, unset=others | {name: state} if state else others)

    def certainly_set(self, name: str, bound: Collection[str]) -> Expr:
        """Returns an affine condition under which a variable has a value, given those that are `bound` on the path."""
        return FALSE if name not in bound else self.unset[name].certainly if name in self.unset else TRUE


def unbound(name: str) -> Raises:
    """Returns the error for reading a variable that has no value."""
    return Raises(f"the variable {name} has no value yet", "UnboundLocalError")


def check_set(builder: Builder, name: str, state: MaybeUnset) -> None:
    """Emits the check that a variable has a value, unless that is proven."""
    if state.certainly == FALSE or not builder.proves(state.certainly):
        builder.check(state.flag, "UnboundLocalError", unbound(name).problem)


def on_all_paths(builder: Builder, claims: Sequence[Expr], condition: Expr | None) -> Expr:
    """Merges the affine claims of paths that meet. If a branch has made the two paths, `condition` chose the first."""
    claims = [claim if claim.variables <= builder.ranges.keys() else FALSE for claim in claims]
    if condition is None or not is_affine(condition):
        return conjunction(claims)
    return disjunction(map(conjunction, zip((condition, negation(condition)), claims, strict=True)))
