"""Deciding conditions on indices: by intervals where they suffice, and exactly otherwise."""

from collections.abc import Iterable

from tilewright.ir.bounds import Ranges, simplify
from tilewright.ir.expr import TRUE, at_least, conjuncts, negation
from tilewright.ir.index import Expr, index
from tilewright.ir.stmt import variables_of
from tilewright.polyhedra.sets import solve


def range_conditions(ranges: Ranges) -> tuple[Expr, ...]:
    return conjuncts(
        *(c for name, (low, high) in ranges.items() for c in (at_least(index(name), low), at_least(high, index(name))))
    )


def counterexample(claim: Expr, ranges: Ranges, given: Iterable[Expr] = ()) -> dict[str, int] | None:
    """Values inside the ranges that meet `given` and break the claim; None if the claim always holds.

    Where something is not quasi-affine, the values may be spurious, but None is always right.
    """
    given = tuple(given)
    doubts = [part for part in conjuncts(simplify(claim, ranges)) if part not in given]
    for doubt in doubts:
        if (found := solve((negation(doubt), *given, *range_conditions(ranges)))) is not None:
            return dict.fromkeys(variables_of((claim, *given)), 0) | found
    return None


def holds(claim: Expr, ranges: Ranges, given: Iterable[Expr] = ()) -> bool:
    return claim == TRUE or counterexample(claim, ranges, given) is None
