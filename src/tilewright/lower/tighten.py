"""Turning guards into loop bounds, and moving the others out of the loops that they do not depend on."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tilewright.ir.bounds import Ranges, ranges_of, simplify, size_ranges
from tilewright.ir.buffer import REGISTER
from tilewright.ir.expr import FALSE, Constraint, Load, at_least, conjunction, conjuncts, in_range
from tilewright.ir.index import Expr, Index, greatest, index, least
from tilewright.ir.nests import bound_pairs, convex_parts, has_data_bounds, undecided, variable_bounds
from tilewright.ir.node import find
from tilewright.ir.program import Program
from tilewright.ir.stmt import Axis, Body, If, Loop, Stmt, Store, map_bodies, read_by
from tilewright.lower.flatten import when

_SHORT = 32
"""A vector loop of at most this constant extent keeps its shape, and its guards become masks."""
_MAX_IMPLIED = 24


@dataclass(frozen=True)
class _Guarded:
    body: Body
    guards: tuple[Expr, ...] = ()
    """It may run only where these hold."""
    implied: tuple[Expr, ...] = ()
    """It does nothing unless these hold."""

    @property
    def statements(self) -> Body:
        return when(conjunction(self.guards), self.body)


def tighten(program: Program) -> Program:
    return replace(program, body=_body(program.body, size_ranges(program), frozenset()).statements)


def _body(body: Body, ranges: Ranges, fixed: frozenset[str]) -> _Guarded:
    """No bound may come from a condition on the `fixed` variables: those of vector loops and guarded nests."""
    parts = [part for node in body if (part := _statement(node, ranges, fixed)).body and FALSE not in part.guards]
    if not parts:
        return _Guarded(())
    common = tuple(guard for guard in parts[0].guards if all(guard in part.guards for part in parts))
    rest = [replace(part, guards=tuple(guard for guard in part.guards if guard not in common)) for part in parts]
    merged: list[_Guarded] = []
    for part in rest:
        if merged and merged[-1].guards == part.guards:
            part = _Guarded(merged.pop().body + part.body, part.guards)
        merged.append(part)
    implied = _weakest([(*part.guards, *part.implied) for part in parts])
    return _Guarded(
        tuple(s for part in merged for s in part.statements), common, tuple(c for c in implied if c not in common)
    )


def _weakest(lists: Sequence[Sequence[Expr]]) -> list[Expr]:
    """The inequalities that follow from each of the lists."""
    tightest: list[dict[object, int]] = []
    for conditions in lists:
        tightest.append({})
        for value in _inequalities(conditions):
            tightest[-1][value.terms] = min(value.offset, tightest[-1].get(value.terms, value.offset))
    shared = (value.terms for value in _inequalities(lists[0]) if all(value.terms in found for found in tightest))
    return [at_least(Index(terms, max(found[terms] for found in tightest)), 0) for terms in dict.fromkeys(shared)]


def _inequalities(conditions: Iterable[Expr]) -> list[Index]:
    """The indices that the conditions say are not negative."""
    constraints = (condition for condition in conditions if isinstance(condition, Constraint))
    return [value for c in constraints for value in [c.index, -c.index][: 1 + c.equality]]


def _statement(node: Stmt, ranges: Ranges, fixed: frozenset[str]) -> _Guarded:
    if isinstance(node, If) and not node.otherwise and not read_by(node.condition):
        inner = _body(node.then, ranges, fixed)
        own = [simplify(convex_parts(condition), ranges) for condition in conjuncts(node.condition)]
        return replace(inner, guards=conjuncts(*own, *inner.guards))
    if isinstance(node, Loop) and not has_data_bounds(node):
        return _loop(node, ranges, fixed)
    return _Guarded((map_bodies(node, lambda body: _body(body, ranges, fixed).statements),))


def _loop(loop: Loop, ranges: Ranges, fixed: frozenset[str]) -> _Guarded:
    inside = {**ranges, **ranges_of(loop.axes)}
    if loop.kind == "guarded":
        fixed = fixed.union(axis.name for axis in find(Axis, loop))
    inner = _body(loop.body, inside, fixed.union(loop.names) if loop.kind == "vector" else fixed)
    outside = tuple(guard for guard in inner.guards if guard.variables.isdisjoint(loop.names))
    guards = [guard for guard in inner.guards if guard not in outside]
    known = [*guards, *inner.implied]
    axes: list[Axis] = []
    for axis in reversed(loop.axes):
        limits = [c for c in known if isinstance(c, Constraint) and c.index.coefficient(axis.name)]
        values = _inequalities([*limits, *in_range(index(axis.name), axis.start, axis.stop)])
        known = [*(c for c in known if axis.name not in c.variables), *_eliminate(values, axis.name)]
        if not _keeps_its_shape(loop):
            usable = [condition for condition in limits if condition.variables.isdisjoint(fixed)]
            guards = [guard for guard in guards if guard not in usable]
            axis = _bounded(axis, _inequalities(usable), ranges)
        axes.insert(0, axis)
    body = when(conjunction(guards), inner.body)
    if not body:
        return _Guarded(())
    implied = tuple(c for c in undecided(known, ranges) if c != FALSE)[:_MAX_IMPLIED]
    return _Guarded((replace(loop, axes=tuple(axes), body=body),), outside, implied)


def _keeps_its_shape(loop: Loop) -> bool:
    extent = loop.axes[0].extent.constant
    if loop.kind == "vector" and extent is not None:
        buffers = (*(load.buffer for load in find(Load, loop)), *(store.buffer for store in find(Store, loop)))
        return extent <= _SHORT or any(buffer.memory == REGISTER for buffer in buffers)
    return loop.kind == "unrolled" or len(loop.axes) > 1


def _eliminate(values: Iterable[Index], name: str) -> list[Expr]:
    lower, upper = bound_pairs(values, name)
    gaps = (high * a - low * b for a, low in lower for b, high in upper)
    return _weakest([[at_least(gap // (math.gcd(*(factor for _, factor in gap.terms)) or 1), 0) for gap in gaps]])


def _bounded(axis: Axis, values: Iterable[Index], ranges: Ranges) -> Axis:
    starts, stops = variable_bounds(values, axis.name)
    return Axis(axis.name, simplify(greatest(axis.start, *starts), ranges), simplify(least(axis.stop, *stops), ranges))
