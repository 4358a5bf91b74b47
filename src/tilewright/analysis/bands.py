"""Finds permutable bands: nested loops that may be tiled, since no dependence runs backwards along any."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.analysis.dependences import pairs_across, precedes
from tilewright.ir.accesses import Access
from tilewright.ir.expr import equal, less
from tilewright.ir.index import index
from tilewright.ir.nests import axes_of, perfect_nest
from tilewright.ir.sites import Site
from tilewright.ir.stmt import Loop


@dataclass(frozen=True)
class Band:
    """Some perfectly nested loops that may be permuted."""

    loops: tuple[Loop, ...]
    coincident: tuple[bool, ...]
    """For each loop, whether no dependence moves along it, so that it is parallel anywhere in the band."""


def band_at(site: Site[Loop]) -> Band:
    """Finds the longest band that starts with a loop."""
    loops = perfect_nest(site.node)[0]
    count = len(loops)
    moving = set()
    for pair in pairs_across(site.accesses, len(site.context.axes), [axis.name for axis in axes_of(loops)]):
        if count == 1 and 0 in moving:
            break
        order = precedes(pair.first.context.time, pair.primed_time(pair.second.context.time))
        for position, loop in enumerate(loops[:count]):
            if pair.shared.issuperset(loop.names):
                continue
            time = [index(name) for name in loop.names]
            later = pair.primed_time(time)
            if position and pair.conflict(order, precedes(later, time)):
                moving.add(position)
                if not pair.commutes(site.program.strict):
                    count = position
                    break
            if position not in moving and pair.conflict(order, precedes(time, later)):
                moving.add(position)
    return Band(tuple(loops[:count]), tuple(position not in moving for position in range(count)))


def is_recurrence(found: Sequence[Access], name: str, strict: bool) -> bool:
    """Tells whether instances that differ in just one loop depend on each other, other than as a free reduction."""
    for pair in pairs_across(found, 0, [name]):
        if not pair.commutes(strict):
            others = (index(n) for n in pair.first.context.names if n != name and n in pair.second.context.names)
            if pair.conflict(less(index(name), pair.primed(index(name))), *(equal(n, pair.primed(n)) for n in others)):
                return True
    return False
