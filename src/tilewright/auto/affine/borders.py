"""Peeling the ends of rows whose indices are clamped or wrap around, so that the inside runs in plain vectors."""

from collections.abc import Iterator

from tilewright.auto.context import Planner
from tilewright.auto.cost import work
from tilewright.ir.bounds import Ranges, extreme
from tilewright.ir.index import Compound, Index, ceil_div, has_data, index, of_atom
from tilewright.ir.sites import Site, sites
from tilewright.ir.stmt import Loop

_LEAST_INSIDE = 12


def peel_borders(planner: Planner) -> None:
    worthy = (
        s
        for s in sites(planner.program, Loop)
        if planner.is_open(s) and work(planner, s.path[0].node) > planner.target.core.fork_cycles
    )
    for name, (start, stop) in reversed([(s.node.name, ends) for s in worthy if (ends := _inside(planner, s))]):
        with planner.attempt():
            axis, rest = planner.loop(name).node.axes[0], name
            if start != axis.start:
                _, rest = planner.schedule.partition(rest, start)
            if stop != axis.stop:
                planner.schedule.partition(rest, stop)
            planner.note(f"The ends of loop {name} are peeled, so that no index inside is clamped or wraps.")


def _inside(planner: Planner, site: Site[Loop]) -> tuple[Index, Index] | None:
    """Where the last subscripts are linear in a loop, if that is in most of it but not in all."""
    axis, depth = site.node.axes[0], len(site.context.axes) + 1
    starts, stops, middle = [axis.start], [axis.stop], (axis.start + axis.stop) // 2
    for access in site.accesses if len(site.node.axes) == 1 else ():
        ranges = access.context.ranges
        inner = {name: ranges[name] for name in access.context.names[depth:]}
        for value in (value for value in access.indices[-1:] if not has_data(value)):
            for slack in _slacks(planner, value, axis.name, {axis.name: (middle, middle), **inner}):
                step = slack.coefficient(axis.name)
                rest = step and extreme(slack - index(axis.name) * step, inner, ranges, False)
                if not step or not isinstance(rest, Index) or not rest.variables <= planner.program.hints.keys():
                    return None
                (starts if step > 0 else stops).append(ceil_div(-rest, step) if step > 0 else rest // -step + 1)
    start, stop = max(starts, key=planner.number), min(stops, key=planner.number)
    is_long = planner.number(stop - start) >= max(_LEAST_INSIDE, planner.extent(axis) // 2)
    return (start, stop) if is_long and (start, stop) != (axis.start, axis.stop) else None


def _slacks(planner: Planner, value: Index, name: str, typical: Ranges) -> Iterator[Index]:
    """Indices that are not negative as long as the value is linear in a variable, as it is at `typical` values."""
    for atom in (atom for atom in value.compounds if name in of_atom(atom).variables):
        moving = [operand for operand in atom.indices if name in operand.variables]
        yield from _slacks(planner, moving[0], name, typical)
        own = _unclamped(moving[0], name)
        if atom.form in ("min", "max"):
            others = (other for other in atom.indices if other != moving[0])
            yield from (own - other if atom.form == "max" else other - own for other in others)
        elif atom.form == "%" and (there := extreme(own, typical, {}, False)) is not None:
            modulus = atom.indices[1]
            rest = own - modulus * (planner.number(there) // max(planner.number(modulus), 1))
            yield from (rest, modulus - 1 - rest)


def _unclamped(value: Index, name: str) -> Index:
    match value.terms:
        case [(Compound("min" | "max") as atom, 1)]:
            return _unclamped(max(atom.indices, key=lambda operand: name in operand.variables), name) + value.offset
    return value
