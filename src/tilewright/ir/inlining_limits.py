"""Limits inlining, so that a chain of statements does not become one deep or exponentially large expression."""

from tilewright.ir.expr import Cast, Op, Select
from tilewright.ir.index import Index
from tilewright.ir.memoization import remembered
from tilewright.ir.node import Node, height, node_count

_MAX_HEIGHT = 48
_MAX_OPERATORS = 160
_MAX_WRITTEN_OPERATORS = 512
"""More than the longest sum that a user may write usually has."""
_MAX_COMPOUNDS = 12
_MATH = frozenset({"exp", "log", "sin", "cos", "tanh", "erf", "sigmoid", "pow"})
_MATH_OPERATORS = 6


def grows_too_much(before: Node, after: Node, value: Node, may_repeat: bool = True) -> bool:
    """Tells whether inlining a value has made an expression too deep, too large, or its indices too complex.

    Without `may_repeat`, any repetition is too much.
    """
    if height(after) > max(_MAX_HEIGHT, height(before)):
        return True
    if has_complex_index(after) and _compounds(after) > max(_compounds(before), _compounds(value)):
        return True
    repeats = node_count(after) > node_count(before) + node_count(value)
    return repeats and (not may_repeat or _operators(after) > _MAX_OPERATORS)


def is_oversized(formula: Node) -> bool:
    """Tells whether an expression is so large that it should be computed before another one is built on it."""
    return has_complex_index(formula) or _operators(formula) > _MAX_WRITTEN_OPERATORS


def has_complex_index(node: Node) -> bool:
    """Tells whether an index in a node has so many quotients, remainders and extrema that it should not grow."""
    return _compounds(node) > _MAX_COMPOUNDS


@remembered
def _operators(node: Node) -> int:
    """Counts the operators in a node. A math function counts as several."""
    own = _MATH_OPERATORS if isinstance(node, Op) and node.name in _MATH else isinstance(node, Op | Cast | Select)
    return own + sum(map(_operators, node.children()))


@remembered
def _compounds(node: Node) -> int:
    """Counts the compound atoms of the index that has the most."""
    if isinstance(node, Index):
        return sum((atom.form != "data") + sum(map(_compounds, atom.operands)) for atom in node.compounds)
    return max(map(_compounds, node.children()), default=0)
