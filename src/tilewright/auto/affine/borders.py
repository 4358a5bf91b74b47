"""Peels the ends of loops whose indices are clamped or wrap around, so that the interior has dense vector loads."""

from collections.abc import Iterator

from tilewright.auto.context import Planner
from tilewright.auto.cost import work
from tilewright.ir.bounds import Ranges, symbolic_bound
from tilewright.ir.expr import Constraint, Select
from tilewright.ir.index import Compound, Index, ceil_div, index, of_atom
from tilewright.ir.node import contains, find
from tilewright.ir.sites import Site, sites
from tilewright.ir.stmt import Loop, read_by

_MIN_INTERIOR = 12
_MAX_RING = 8
"""A modulus up to this picks one of a few arrays, as in `grids[t % 2]`."""


def peel_borders(planner: Planner) -> None:
    """Splits each loop whose subscripts are clamped or wrap into a head, an interior that is linear, and a tail."""
    for site in reversed(sites(planner.program, Loop)):
        is_candidate = planner.is_open(site) and work(planner, site.path[0].node) > planner.target.core.fork_cycles
        if not is_candidate or not (interior := _interior(planner, site)):
            continue
        start, stop = interior
        name = rest = site.node.name
        with planner.attempt(f"Peeling the ends of loop {name}"):
            if start != site.node.axes[0].start:
                _, rest = planner.schedule.partition(rest, start)
            if stop != site.node.axes[0].stop:
                planner.schedule.partition(rest, stop)
            planner.note(f"The ends of loop {name} are peeled, so that no index inside is clamped or wraps.")


def is_clamped_or_wraps(planner: Planner, value: Index) -> bool:
    """Says whether a subscript treats the ends of its axis apart, by a minimum, a remainder or a condition."""
    if contains(Select, value) and not read_by(value):
        return True
    moduli = (planner.number(atom.indices[1]) for atom in value.compounds if atom.form == "%")
    return any(atom.form in ("min", "max") for atom in value.compounds) or max(moduli, default=0) > _MAX_RING


def _interior(planner: Planner, site: Site[Loop]) -> tuple[Index, Index] | None:
    """Finds the range of a loop in which the last subscripts are linear in it, if that is most of it but not all."""
    axis, *fused = site.node.axes
    if fused:
        return None
    starts, stops = [axis.start], [axis.stop]
    middle = (axis.start + axis.stop) // 2
    for access in site.accesses:
        if not access.indices or read_by(access.indices[-1]):
            continue
        ranges = access.context.ranges
        inner = {name: ranges[name] for name in access.context.names[len(site.context.axes) + 1 :]}
        for slack in _slacks(planner, access.indices[-1], axis.name, {axis.name: (middle, middle), **inner}):
            if not (step := slack.coefficient(axis.name)):
                return None
            rest = symbolic_bound(slack - index(axis.name) * step, inner, ranges, False)
            if rest is None or not rest.variables <= planner.program.hints.keys():
                return None
            if step > 0:
                starts.append(ceil_div(-rest, step))
            else:
                stops.append(rest // -step + 1)
    start, stop = max(starts, key=planner.number), min(stops, key=planner.number)
    is_long = planner.number(stop - start) >= max(_MIN_INTERIOR, planner.extent(axis) // 2)
    return (start, stop) if is_long and (start, stop) != (axis.start, axis.stop) else None


def _slacks(planner: Planner, value: Index, name: str, typical: Ranges) -> Iterator[Index]:
    """Yields indices that stay non-negative while `value` is as linear in a variable as it is at `typical` values."""
    for atom in (atom for atom in value.compounds if name in of_atom(atom).variables):
        if atom.form == "data":
            tests = (test for test in find(Constraint, *atom.operands) if name in test.variables)
            yield from (slack for test in tests if (slack := _same_outcome(planner, test, typical)))
            continue
        moving = [operand for operand in atom.indices if name in operand.variables]
        yield from _slacks(planner, moving[0], name, typical)
        own = _unclamped(moving[0], name)
        if atom.form in ("min", "max"):
            others = (other for other in atom.indices if other != moving[0])
            yield from (own - other if atom.form == "max" else other - own for other in others)
        elif atom.form == "%" and (there := symbolic_bound(own, typical, {}, False)) is not None:
            modulus = atom.indices[1]
            rest = own - modulus * (planner.number(there) // max(planner.number(modulus), 1))
            yield from (rest, modulus - 1 - rest)


def _same_outcome(planner: Planner, test: Constraint, typical: Ranges) -> Index | None:
    """Returns an index that is not negative while a test comes out as it does at `typical` values."""
    if (there := symbolic_bound(test.index, typical, {}, False)) is None:
        return None
    if planner.number(there) < 0:
        return -test.index - 1
    return test.index - 1 if test.equality else test.index


def _unclamped(value: Index, name: str) -> Index:
    match value.terms:
        case [(Compound("min" | "max") as atom, 1)]:
            return _unclamped(max(atom.indices, key=lambda operand: name in operand.variables), name) + value.offset
    return value
