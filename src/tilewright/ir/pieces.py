"""Takes apart the subscripts that are affine in each of a few cases, such as those that wrap around."""

from tilewright.ir.expr import (
    FALSE,
    TRUE,
    Op,
    Select,
    Within,
    at_least,
    conjunction,
    disjunction,
    equal,
    in_range,
    is_affine,
    less,
    negation,
)
from tilewright.ir.index import Compound, Expr, Index, has_data
from tilewright.ir.memoization import memoized

Pieces = list[tuple[Expr, Index | None]]
"""Affine conditions that cover all cases, each with the value where it holds, or with None if that is not affine."""

_MAX_PIECES = 8


@memoized
def may_be_equal(first: Index, second: Index) -> Expr:
    """Returns a condition without data that holds wherever two subscripts are equal."""
    if first == second:
        return TRUE
    options = (
        conjunction([one, other, TRUE if a is None or b is None else equal(a, b)])
        for one, a in _pieces(first)
        for other, b in _pieces(second)
    )
    return disjunction(options)


def _pieces(value: Expr) -> Pieces:
    """Returns the cases of an int64 expression, wherever its checks pass."""
    found: Pieces = [(TRUE, None)]
    match value:
        case Index([(Compound("data", [inner]), 1)], 0) | Within(inner):
            found = _pieces(inner)
        case Index([(Compound("%", (Index() as inner, Index() as length)), 1)], 0) if _may_wrap(inner, length):
            turns = [(conjunction(in_range(inner + length * n, 0, length)), inner + length * n) for n in (-1, 0, 1)]
            found = [*turns, (negation(conjunction(in_range(inner, -length, length * 2))), None)]
        case Index() if not has_data(value):
            found = [(TRUE, value)]
        case Select(condition, then, otherwise) if is_affine(condition):
            sides = (condition, then), (negation(condition), otherwise)
            found = [(conjunction([taken, own]), each) for taken, side in sides for own, each in _pieces(side)]
        case Op("wrap", (inner, Index() as length)) if is_affine(length):
            found = [turned for condition, each in _pieces(inner) for turned in _from_end(condition, each, length)]
    found = [(condition, each) for condition, each in found if condition != FALSE]
    return found if len(found) <= _MAX_PIECES else [(TRUE, None)]


def _may_wrap(value: Index, length: Index) -> bool:
    """Tells whether a remainder is that of a neighbour's position by a symbolic length, and not a digit of a number."""
    return bool(length.terms) and not value.name and is_affine(value) and is_affine(length)


def _from_end(condition: Expr, value: Index | None, length: Index) -> Pieces:
    """Returns the cases of a Python index, which counts from the end of its axis if it is negative."""
    if value is None:
        return [(condition, None)]
    signs = (at_least(value, 0), value), (less(value, 0), value + length)
    return [(conjunction([condition, sign]), position) for sign, position in signs]
