"""Evaluates conditions on a program's sizes, which can be checked before it runs."""

from collections.abc import Collection, Mapping

from tilewright.ir.expr import Const, Constraint, Junction, Op
from tilewright.ir.index import Expr, Index, evaluate, greatest, has_data, index, least


def is_on_sizes(condition: Expr, sizes: Collection[str]) -> bool:
    """Tells whether a condition compares indices that depend on some of the sizes, and on nothing else."""
    return bool(condition.variables) and condition.variables.issubset(sizes) and _compares_indices(condition)


def _compares_indices(condition: Expr) -> bool:
    match condition:
        case Constraint(value):
            return not has_data(value)
        case Junction(_, operands) | Op("not", operands):
            return all(map(_compares_indices, operands))
    return isinstance(condition, Const)


def slack(condition: Expr) -> Index:
    """Returns an index that is negative exactly where a condition on the sizes fails."""
    match condition:
        case Const(holds):
            return index(0 if holds else -1)
        case Constraint(value, equality):
            return least(value, -value) if equality else value
        case Junction(word, operands):
            return (least if word == "and" else greatest)(*map(slack, operands))
        case Op("not", (operand,)):
            return -slack(operand) - 1
    raise AssertionError(f"not a condition on sizes: {condition}")


def holds_at(condition: Expr, sizes: Mapping[str, int]) -> bool:
    """Tells whether a condition holds for these values of the sizes."""
    return evaluate(slack(condition), sizes) >= 0
