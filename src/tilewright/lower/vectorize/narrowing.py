"""Keeps the small Python integers of a vector loop, such as a count of neighbours, in a narrower type.

The widest type in a loop decides how many lanes its registers have.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from tilewright.analysis.variable_ranges import variable_ranges
from tilewright.ir.bounds import Ranges, ranges_of, size_ranges, value_interval
from tilewright.ir.buffer import Buffer
from tilewright.ir.dtypes import BOOL, DTYPES, INT64, DType, is_float, limits
from tilewright.ir.expr import Cast, Load, Op, Select, cast_to
from tilewright.ir.index import Compound, Expr, Index
from tilewright.ir.nests import has_data_bounds
from tilewright.ir.node import contains
from tilewright.ir.program import Program
from tilewright.ir.stmt import Block, Loop, Stmt, Store, map_bodies, read_by, temporaries_of, touched_by
from tilewright.lower.vectorize.obstacles import private_scalars
from tilewright.lower.vectorize.widening import element_sizes

_TYPES = DTYPES["int8"], DTYPES["int16"], DTYPES["int32"]
_WRAPPING = frozenset({"add", "sub", "mul", "neg", "bitand", "bitor", "bitxor"})
"""The low bits of their results depend only on those of their operands."""


def narrow_variables(program: Program) -> Program:
    """Narrows the variables of each vector loop of a flat program, where that gives the loop more lanes."""
    known = cache(lambda: variable_ranges(program))

    def visit(node: Stmt, ranges: Ranges) -> Stmt:
        if not contains(Loop, node):
            return node
        if isinstance(node, Loop) and not has_data_bounds(node):
            ranges = {**ranges, **ranges_of(node.axes)}
        if not isinstance(node, Loop) or node.kind != "vector":
            return map_bodies(node, lambda body: tuple(visit(child, ranges) for child in body))
        variables = [Load(each, ()) for each in temporaries_of(node) if each.dtype == INT64 and not each.shape]
        for dtype in _TYPES if variables else ():
            narrowing = _Narrowing(read_by(*variables), dtype, {**known(), **ranges})
            if all(map(narrowing.fits, variables)):
                narrow: Loop = narrowing.rewritten(node)
                if max(element_sizes(narrow, node.name, private_scalars(node), ranges), default=0) <= dtype.itemsize:
                    return narrow
        return node

    return map_bodies(program, lambda body: tuple(visit(node, size_ranges(program)) for node in body))


@dataclass(frozen=True)
class _Narrowing:
    """Rewrites the uses of the variables."""

    names: frozenset[str]
    dtype: DType
    ranges: Ranges

    def fits(self, value: Expr) -> bool:
        if value.dtype != INT64:
            return False
        low, high = value_interval(value, self.ranges)
        return limits(self.dtype)[0] <= low and high <= limits(self.dtype)[1]

    def rewritten(self, node: Any) -> Any:
        if self.names.isdisjoint(touched_by(node)):
            return node
        match node:
            case Loop() | Block():
                own = tuple(self._buffer(each) if each.name in self.names else each for each in node.temporaries)
                return replace(node.map(self.rewritten), temporaries=own)
            case Store(buffer, _, value) if buffer.name in self.names:
                return replace(node, buffer=self._buffer(buffer), value=self._narrow(value))
            case Load(buffer) if buffer.name in self.names:
                return Cast(INT64, self._narrow(node))
            case Op(name, operands) if node.dtype == BOOL and all(map(self.fits, operands)):
                return Op(name, tuple(map(self._narrow, operands)))
            case Cast(dtype, value) if self.fits(value):
                return cast_to(dtype, self._narrow(value))
        return node.map(self.rewritten)

    def _narrow(self, value: Expr) -> Expr:
        """Returns the low bits of an int64 value."""
        match value:
            case Load(buffer) if buffer.name in self.names:
                return Load(self._buffer(buffer), ())
            case Index([(Compound("data", [inner]), 1)], 0):
                return self._narrow(inner)
            case Op(name, operands) if name in _WRAPPING or (name in ("max", "min") and all(map(self.fits, operands))):
                return Op(name, tuple(map(self._narrow, operands)))
            case Select(condition, then, otherwise):
                return Select(self.rewritten(condition), self._narrow(then), self._narrow(otherwise))
            case Cast(_, inner) if not is_float(inner.dtype):
                value = inner
        return cast_to(self.dtype, self.rewritten(value))

    def _buffer(self, buffer: Buffer) -> Buffer:
        return replace(buffer, dtype=self.dtype)
