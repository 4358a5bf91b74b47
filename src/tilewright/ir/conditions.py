"""Simplifies and rearranges conditions on indices, and evaluates those on a program's sizes."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from tilewright.ir.bounds import Ranges, simplify, symbolic_bound
from tilewright.ir.dtypes import BOOL
from tilewright.ir.expr import (
    FALSE,
    TRUE,
    Const,
    Constraint,
    Junction,
    Op,
    Select,
    at_least,
    conjunction,
    conjuncts,
    disjunction,
    equal,
    is_affine,
    less,
    negation,
)
from tilewright.ir.index import Compound, Expr, Index, ceil_div, evaluate, greatest, has_data, index, least, of_atom
from tilewright.ir.node import Node

INDEX_COMPARISONS: dict[str, Callable[[Index, Index], Expr]] = {
    "lt": less,
    "le": lambda left, right: at_least(right, left),
    "gt": lambda left, right: less(right, left),
    "ge": at_least,
    "eq": equal,
    "ne": lambda left, right: negation(equal(left, right)),
}
"""The function that builds each comparison of two indices as an affine condition."""


def unproven(conditions: Iterable[Expr], ranges: Ranges) -> tuple[Expr, ...]:
    """Returns the conditions that the ranges do not already guarantee."""
    return conjuncts(*(condition for condition in conjuncts(*conditions) if simplify(condition, ranges) != TRUE))


def on_indices(node: Any) -> Any:
    """Rewrites a comparison of indices as a constraint, and logic on constraints as a junction."""
    match node:
        case Op(name, (Index() as left, Index() as right)) if name in INDEX_COMPARISONS.keys() - {"ne"}:
            return INDEX_COMPARISONS[name](left, right) if is_affine(left - right) else node
        case Op("bitand" | "bitor" | "not" as name, parts) if node.dtype == BOOL and all(map(is_affine, parts)):
            return negation(parts[0]) if len(parts) == 1 else (conjunction if name == "bitand" else disjunction)(parts)
        case Select(condition, then, otherwise) if {then, otherwise} == {TRUE, FALSE}:
            return condition if then == TRUE else negation(condition)
        case Op("add" | "sub" as name, (Index() as left, Index() as right)) if is_affine(left - right):
            return left + right if name == "add" else left - right
    return node


def in_lowest_terms(condition: Expr) -> Expr:
    """Rewrites `4 * x + 3 >= 8 * y` as `x >= 2 * y`."""
    if isinstance(condition, Constraint) and not condition.equality:
        return at_least(condition.index // math.gcd(*(factor for _, factor in condition.index.terms)), 0)
    return condition


def convex_parts(condition: Expr) -> Expr:
    """Rewrites `x < min(a, b)` as `x < a and x < b`."""
    if isinstance(condition, Constraint) and not condition.equality:
        for atom, factor in condition.index.terms:
            if isinstance(atom, Compound) and atom.form == ("min" if factor > 0 else "max"):
                rest = condition.index - of_atom(atom) * factor
                return conjunction(convex_parts(at_least(rest + operand * factor, 0)) for operand in atom.indices)
    return condition


def without_division(node: Node) -> Node:
    """Rewrites `x // 3 >= y` as `x >= 3 * y`."""
    match node:
        case Constraint(value, False) if len(value.compounds) == 1 and (atom := value.compounds[0]).form == "//":
            (dividend, divisor) = atom.indices
            factor = dict(value.terms)[atom]
            if abs(factor) == 1 and divisor.constant:
                rest = (value - of_atom(atom) * factor) * divisor
                return at_least(rest + dividend, 0) if factor > 0 else at_least(rest + divisor - 1, dividend)
    return node


def bound_pairs(values: Iterable[Index], name: str) -> tuple[list[tuple[int, Index]], list[tuple[int, Index]]]:
    """Returns the pairs (a, b) of the lower bounds `a * name >= b`, and of the upper bounds `a * name <= b`.

    They follow from the `values` not being negative.
    """
    split = [(factor, value - index(name) * factor) for value in values if (factor := value.coefficient(name))]
    return [(a, -rest) for a, rest in split if a > 0], [(-a, rest) for a, rest in split if a < 0]


def variable_bounds(values: Iterable[Index], name: str) -> tuple[list[Index], list[Index]]:
    """Returns the starts and the stops of a variable that follow from some indices not being negative."""
    lower, upper = bound_pairs(values, name)
    return [ceil_div(low, a) for a, low in lower], [high // b + 1 for b, high in upper]


def project_out(condition: Expr, over: Ranges, context: Ranges) -> Expr:
    """Eliminates the variables of `over` from a condition. The result holds if it does for some of their values."""
    if condition.variables.isdisjoint(over):
        return condition
    if isinstance(condition, Constraint):
        tops = (symbolic_bound(side, over, context, True) for side in condition.sides)
        return conjunction(at_least(top, 0) for top in tops if top is not None)
    return TRUE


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
