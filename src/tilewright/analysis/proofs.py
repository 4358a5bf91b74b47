"""Proves conditions on indices: by intervals where they suffice, and with the integer set solver otherwise."""

from collections.abc import Iterable

from tilewright.ir.accesses import Context
from tilewright.ir.bounds import Ranges, simplify
from tilewright.ir.conditions import convex_parts
from tilewright.ir.expr import TRUE, Junction, Load, at_least, conjunction, conjuncts, in_shape, is_affine, negation
from tilewright.ir.index import Expr, index
from tilewright.ir.program import MAX_SIZE
from tilewright.ir.stmt import variables_of
from tilewright.polyhedra.sets import solve


def range_conditions(ranges: Ranges) -> tuple[Expr, ...]:
    """Returns the conditions for variables to be inside their ranges.

    The upper limit on sizes is left out: it decides nothing, and such large numbers slow the solver down.
    """
    lower = (at_least(index(name), low) for name, (low, _) in ranges.items())
    upper = (at_least(high, index(name)) for name, (_, high) in ranges.items() if high.constant != MAX_SIZE)
    return conjuncts(*(bound if is_affine(bound) else convex_parts(bound) for bound in (*lower, *upper)))


def counterexample(claim: Expr, ranges: Ranges, given: Iterable[Expr] = ()) -> dict[str, int] | None:
    """Finds values inside the ranges that meet `given` and break the claim, or None if the claim always holds.

    Where something is not quasi-affine, the values may be spurious, but None is always right.
    """
    given = tuple(given)
    doubts = [part for part in conjuncts(simplify(claim, ranges)) if part not in given]
    for doubt in doubts:
        plain = [condition for condition in given if not isinstance(condition, Junction)]
        choices = [condition for condition in given if isinstance(condition, Junction)]
        if (found := solve((negation(doubt), *plain, *range_conditions(ranges)), choices)) is not None:
            return dict.fromkeys(variables_of((claim, *given)), 0) | dict(found)
    return None


def holds(claim: Expr, ranges: Ranges, given: Iterable[Expr] = ()) -> bool:
    """Tells whether a claim is proven for all values inside the ranges that meet `given`."""
    return claim == TRUE or counterexample(claim, ranges, given) is None


def stays_inside(element: Load, context: Context) -> bool:
    """Tells whether an element is proven to lie inside its buffer, wherever a statement with this context runs."""
    bounds = conjunction(in_shape(element.indices, element.buffer.shape))
    return holds(bounds, context.ranges, (*context.conditions, *context.requirements))
