"""Demanded-bits analysis of Python source, and the trip counts of `while` loops that shift an integer to zero.

Both serve to show that a narrow total does not wrap around, or that its wrapping does not matter.
"""

import ast
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property

from tilewright.frontend.python.liveness import names_in
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import Value, View
from tilewright.ir.dtypes import is_integer

_MODULAR = ast.Add | ast.Sub | ast.Mult | ast.BitAnd | ast.BitOr | ast.BitXor | ast.USub | ast.Invert
"""The operators whose low bits depend only on those of their operands."""


def kept_bits(op: ast.operator, mask: Value) -> float:
    """Returns how many low bits of `x` matter in `x & mask` or `x % mask`, or infinity for other operations."""
    if type(mask) is int and mask > 0:
        if isinstance(op, ast.BitAnd):
            return mask.bit_length()
        if isinstance(op, ast.Mod) and mask.bit_count() == 1:
            return mask.bit_length() - 1
    return math.inf


class DemandedBits:
    """Finds how many low bits of a variable the rest of a function uses."""

    def __init__(self, body: Sequence[ast.stmt], lookup: Callable[[str], Value]) -> None:
        self._body, self._lookup = body, lookup

    @cached_property
    def _parents(self) -> dict[ast.AST, ast.AST]:
        return {child: node for top in self._body for node in ast.walk(top) for child in ast.iter_child_nodes(node)}

    def bits(self, name: str, line: int) -> float:
        """Returns how many low bits are used of the value that a line assigns to a variable, until a later line masks
        it.
        """
        nodes = [node for node in self._parents if isinstance(node, ast.Name) and node.id == name]
        most = 0.0
        for node in sorted(nodes, key=lambda node: node.lineno):
            parent = self._parents[node]
            if isinstance(node.ctx, ast.Load):
                most = max(most, self._used(node, name))
            elif node.lineno > line and (bits := self._masked_by(parent, name)) < math.inf:
                return max(most, bits)
            elif isinstance(parent, ast.AugAssign) and not isinstance(parent.op, _MODULAR):
                most = max(most, kept_bits(parent.op, self._value(parent.value)))
        return most

    def _masked_by(self, statement: ast.AST, name: str) -> float:
        match statement:
            case ast.AugAssign(_, op, mask):
                return kept_bits(op, self._value(mask))
            case ast.Assign([_], ast.BinOp(ast.Name(own), op, mask)) if own == name:
                return kept_bits(op, self._value(mask))
        return math.inf

    def _used(self, node: ast.AST, name: str) -> float:
        match parent := self._parents[node]:
            case ast.BinOp(left, op, mask) if left is node and (bits := kept_bits(op, self._value(mask))) < math.inf:
                return bits
            case ast.BinOp(op=op) | ast.UnaryOp(op) if isinstance(op, _MODULAR):
                return self._used(parent, name)
            case ast.Call(ast.Name("int")):
                return self._used(parent, name)
            case ast.Assign([ast.Name(own)]) if own == name:
                return 0
            case ast.Assign([ast.Subscript(owner)]) if isinstance(view := self._value(owner), View):
                return 8 * view.dtype.itemsize if is_integer(view.dtype) else math.inf
        return math.inf

    def _value(self, node: ast.expr) -> Value:
        """Returns the value of a constant or of a variable that has one already, and otherwise None."""
        if isinstance(node, ast.Name):
            with suppress(Refusal):
                return self._lookup(node.id)
        return node.value if isinstance(node, ast.Constant) else None


def shifted_out(loop: ast.While) -> str | None:
    """Returns the name of the integer that a `while` tests against zero, if each iteration drops at least one of its
    bits.
    """
    match loop.test:
        case ast.Name(name) | ast.Compare(ast.Name(name), [ast.Gt() | ast.NotEq()], [ast.Constant(0)]):
            steps = [node for node in loop.body if name in names_in(node, ast.Store)]
            has_jump = any(isinstance(node, ast.Break | ast.Continue | ast.Return) for node in ast.walk(loop))
            return name if len(steps) == 1 and not has_jump and _takes_a_bit(steps[0], name) else None
    return None


def _takes_a_bit(step: ast.stmt, name: str) -> bool:
    match step:
        case ast.AugAssign(ast.Name(own), op, by) | ast.Assign([ast.Name()], ast.BinOp(ast.Name(own), op, by)):
            amount = by.value if isinstance(by, ast.Constant) and isinstance(by.value, int) else 0
            shrinks = (isinstance(op, ast.RShift) and amount > 0) or (isinstance(op, ast.FloorDiv) and amount > 1)
            return own == name and shrinks
    return False
