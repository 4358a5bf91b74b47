"""Index-set splitting: a loop whose dependences all pass through one iteration is parallel on either side of it."""

from tilewright.analysis.dependences import Pair, pairs_across, precedes
from tilewright.auto.affine.plans import WORTHWHILE_CYCLES
from tilewright.auto.context import LoopRole, Planner
from tilewright.auto.cost import work
from tilewright.ir.expr import equal, negation
from tilewright.ir.index import Index, has_data, index
from tilewright.ir.notation import index_text
from tilewright.ir.sites import Site, sites
from tilewright.ir.stmt import Loop


def split_index_sets(planner: Planner) -> None:
    worthy = (s for s in sites(planner.program, Loop) if work(planner, s.path[0].node) >= WORTHWHILE_CYCLES)
    found = [(site.node.name, point) for site in worthy if planner.is_open(site) and (point := _pivot(site))]
    for name, point in reversed(found):
        with planner.attempt():
            _, rest = planner.schedule.partition(name, point)
            planner.schedule.partition(rest, point + 1)
            planner.assign(
                LoopRole.TILES, *(loop.name for loop in planner.loop(name).loops if loop.name in point.variables)
            )
            planner.note(f"Loop {name} is split at {index_text(point)}, which all its dependences pass through.")


def _pivot(site: Site[Loop]) -> Index | None:
    name, outer = site.node.name, site.context.ranges.keys()
    if len(site.node.axes) > 1 or not site.context.axes:
        return None
    moving = list(pairs_across(site.accesses, len(site.context.axes), [name]))
    for pair in (pair for pair in moving if pair.first.write):
        for written, used in zip(pair.first.indices, pair.second.indices, strict=True):
            point = used - written + index(name)
            known = point.variables <= outer and not point.variables <= set(site.context.sizes) and not has_data(point)
            if known and written.coefficient(name) == 1 and used.variables <= outer and _is_cut(moving, name, point):
                return point
    return None


def _is_cut(moving: list[Pair], name: str, point: Index) -> bool:
    def conflicts(pair: Pair, away: bool) -> bool:
        ends = index(name), pair.primed(index(name))
        elsewhere = [negation(equal(end, point)) for end in ends] * away
        return pair.conflict(precedes(ends[:1], ends[1:]), *elsewhere) is not None

    return any(conflicts(pair, False) for pair in moving) and not any(conflicts(pair, True) for pair in moving)
