"""Turns guards into loop bounds, and moves the others out of the loops that they do not depend on."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tilewright.ir.bounds import Ranges, ranges_of, simplify, size_ranges
from tilewright.ir.buffer import REGISTER
from tilewright.ir.conditions import bound_pairs, convex_parts, unproven, variable_bounds
from tilewright.ir.expr import FALSE, Constraint, Load, at_least, conjunction, conjuncts, in_range
from tilewright.ir.index import Expr, Index, greatest, index, least
from tilewright.ir.nests import has_data_bounds
from tilewright.ir.node import contains, find
from tilewright.ir.program import Program
from tilewright.ir.stmt import Axis, Body, If, Loop, Measure, Stmt, Store, While, map_bodies, read_by
from tilewright.lower.flatten import Synchronization, when
from tilewright.targets.gpu import THREAD_LEVEL

_SHORT = 32
"""A vector loop of at most this constant extent keeps its shape, and its guards become masks."""
_MAX_IMPLIED = 24
_MAX_CASES = 32
"""More cases are merged into what they have in common, which may bound nothing. A tile of a blocked LU has over 8."""

Conditions = tuple[Expr, ...]


@dataclass(frozen=True)
class _Guarded:
    """Holds statements with the conditions that have been lifted out of them."""

    body: Body
    guards: Conditions = ()
    """The conditions under which the body may run."""
    cases: tuple[Conditions, ...] = ((),)
    """The body does nothing unless all the conditions of one of these hold."""

    @property
    def statements(self) -> Body:
        return when(conjunction(self.guards), self.body)


def tighten(program: Program) -> Program:
    """Turns the guards of a flat program into loop bounds, or else hoists them."""
    return replace(program, body=tightened(program.body, size_ranges(program)))


def tightened(body: Body, ranges: Ranges) -> Body:
    """Tightens the loops of some statements, given the ranges of the variables around them."""
    return _body(body, ranges, frozenset()).statements


def _body(body: Body, ranges: Ranges, fixed: frozenset[str]) -> _Guarded:
    """Tightens a body. No bound may come from a condition on the `fixed` variables of vector and guarded loops."""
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
    cases = _few([(*part.guards, *case) for part in rest for case in part.cases])
    return _Guarded(tuple(statement for part in merged for statement in part.statements), common, cases)


def _few(cases: Sequence[Conditions]) -> tuple[Conditions, ...]:
    """Drops the cases that another one covers, and merges the rest if they are too many."""
    distinct = list(dict.fromkeys(map(frozenset, cases)))
    kept = {frozenset(case): case for case in cases if not any(other < frozenset(case) for other in distinct)}
    return tuple(kept.values()) if len(kept) <= _MAX_CASES else (tuple(_weakest(cases)),)


def _weakest(lists: Sequence[Sequence[Expr]]) -> list[Expr]:
    """Returns the inequalities that follow from each of the lists."""
    tightest: list[dict[object, int]] = []
    for conditions in lists:
        tightest.append({})
        for value in _inequalities(conditions):
            tightest[-1][value.terms] = min(value.offset, tightest[-1].get(value.terms, value.offset))
    shared = (value.terms for value in _inequalities(lists[0]) if all(value.terms in found for found in tightest))
    return [at_least(Index(terms, max(found[terms] for found in tightest)), 0) for terms in dict.fromkeys(shared)]


def _inequalities(conditions: Iterable[Expr]) -> list[Index]:
    """Returns the indices that the conditions say are not negative."""
    constraints = (condition for condition in conditions if isinstance(condition, Constraint))
    return [value for c in constraints for value in [c.index, -c.index][: 1 + c.equality]]


def _statement(node: Stmt, ranges: Ranges, fixed: frozenset[str]) -> _Guarded:
    if contains(Measure, node):  # A guard on either side of it may mean something else.
        inside = ranges_of(node.axes) if isinstance(node, Loop) and not has_data_bounds(node) else {}
        return _Guarded((map_bodies(node, lambda body: _body(body, {**ranges, **inside}, fixed).statements),))
    if isinstance(node, If) and not node.otherwise and not read_by(node.condition):
        inner = _body(node.then, ranges, fixed)
        own = [simplify(convex_parts(condition), ranges) for condition in conjuncts(node.condition)]
        return replace(inner, guards=conjuncts(*own, *inner.guards))
    if isinstance(node, If) and not read_by(node.condition):
        sides = [_body(side, ranges, fixed) for side in (node.then, node.otherwise)]
        taken = zip(sides, (conjuncts(node.condition), ()), strict=True)
        cases = [(*known, *side.guards, *case) for side, known in taken if side.body for case in side.cases]
        return _Guarded(when(node.condition, sides[0].statements, sides[1].statements), (), _few(cases))
    if isinstance(node, Loop) and not has_data_bounds(node):
        return _loop(node, ranges, fixed)
    if isinstance(node, Synchronization):
        return _Guarded((node,), (), ())
    return _Guarded((map_bodies(node, lambda body: _body(body, ranges, fixed).statements),))


def _loop(loop: Loop, ranges: Ranges, fixed: frozenset[str]) -> _Guarded:
    inside = {**ranges, **ranges_of(loop.axes)}
    if loop.kind == "guarded":
        fixed = fixed.union(axis.name for axis in find(Axis, loop))
    if loop.thread in THREAD_LEVEL and contains(Synchronization, loop):  # All threads have to come to it.
        fixed = fixed.union(loop.names)
    inner = _body(loop.body, inside, fixed.union(loop.names) if loop.kind == "vector" else fixed)
    outside = tuple(guard for guard in inner.guards if guard.variables.isdisjoint(loop.names))
    guards = [guard for guard in inner.guards if guard not in outside]
    cases = [(*guards, *case) for case in inner.cases]
    axes: list[Axis] = []
    for axis in reversed(loop.axes):
        limits = [_limits(case, axis.name) for case in cases]
        box = in_range(index(axis.name), axis.start, axis.stop)
        cases = [
            (*(c for c in case if axis.name not in c.variables), *_eliminate(_inequalities([*own, *box]), axis.name))
            for case, own in zip(cases, limits, strict=True)
        ]
        if not _keeps_its_shape(loop):
            guards = [g for g in guards if g not in _limits(guards, axis.name) or not g.variables.isdisjoint(fixed)]
            axis = _bounded(axis, [[c for c in own if c.variables.isdisjoint(fixed)] for own in limits], ranges)
        axes.insert(0, axis)
    body = when(conjunction(guards), inner.body)
    possible = [case[:_MAX_IMPLIED] for case in (unproven(case, ranges) for case in cases) if FALSE not in case]
    if not body or not possible:
        return _Guarded(())
    return _Guarded((replace(loop, axes=tuple(axes), body=body),), outside, _few(possible))


def _limits(conditions: Iterable[Expr], name: str) -> list[Expr]:
    return [c for c in conditions if isinstance(c, Constraint) and c.index.coefficient(name)]


def _keeps_its_shape(loop: Loop) -> bool:
    extent = loop.axes[0].extent.constant
    if loop.kind == "vector" and extent is not None:
        is_nest = contains(While, loop) or any(inner.kind == "serial" for inner in find(Loop, *loop.body))
        buffers = (*(load.buffer for load in find(Load, loop)), *(store.buffer for store in find(Store, loop)))
        return (extent <= _SHORT and not is_nest) or any(buffer.memory == REGISTER for buffer in buffers)
    return loop.kind == "unrolled" or len(loop.axes) > 1 or loop.thread not in (None, "blockIdx.x")


def _eliminate(values: Iterable[Index], name: str) -> list[Expr]:
    lower, upper = bound_pairs(values, name)
    gaps = (high * a - low * b for a, low in lower for b, high in upper)
    return _weakest([[at_least(gap // (math.gcd(*(factor for _, factor in gap.terms)) or 1), 0) for gap in gaps]])


def _bounded(axis: Axis, cases: Sequence[Sequence[Expr]], ranges: Ranges) -> Axis:
    """Cuts an axis down to the hull of the cases."""
    starts, stops = variable_bounds(_inequalities(_weakest(cases)), axis.name)
    own = [variable_bounds(_inequalities(case), axis.name) for case in cases]
    if not starts and all(lows for lows, _ in own):
        starts = [least(*(lows[0] for lows, _ in own))]
    if not stops and all(highs for _, highs in own):
        stops = [greatest(*(highs[0] for _, highs in own))]
    start, stop = greatest(axis.start, *starts), least(axis.stop, *stops)
    return Axis(axis.name, simplify(start, ranges), simplify(stop, ranges))
