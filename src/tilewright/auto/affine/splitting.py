"""Index-set splitting: a loop whose dependences all pass through one iteration is parallel on either side of it."""

from collections.abc import Sequence

from tilewright.analysis.dependences import Pair, pairs_across, precedes
from tilewright.auto import cost
from tilewright.auto.context import LoopRole, Planner
from tilewright.ir.expr import equal, negation
from tilewright.ir.expr_printer import index_text
from tilewright.ir.index import Index, has_data, index
from tilewright.ir.sites import Site, sites
from tilewright.ir.stmt import Loop


def split_index_sets(planner: Planner) -> None:
    """Splits a loop before and after the one iteration that all its dependences pass through, as in Floyd-Warshall."""
    for site in reversed(sites(planner.program, Loop)):
        is_candidate = planner.is_open(site) and cost.is_worth_restructuring(planner, site.path[0].node)
        if not is_candidate or (pivot := _pivot(site)) is None:
            continue
        name = site.node.name
        with planner.attempt(f"Splitting loop {name} at {index_text(pivot)}"):
            _, rest = planner.schedule.partition(name, pivot)
            planner.schedule.partition(rest, pivot + 1)
            # The loops that move the pivot have to stay outside.
            planner.assign(LoopRole.TILES, *(loop.name for loop in site.loops if loop.name in pivot.variables))
            planner.note(f"Loop {name} is split at {index_text(pivot)}, which all its dependences pass through.")


def _pivot(site: Site[Loop]) -> Index | None:
    """Finds the iteration, in terms of the outer loops, that is one end of every dependence that the loop carries."""
    if len(site.node.axes) > 1 or not site.context.axes:
        return None
    name = site.node.name
    outer = site.context.ranges.keys()
    pairs = list(pairs_across(site.accesses, len(site.context.axes), [name]))
    for pair in (pair for pair in pairs if pair.first.write):
        for written, used in zip(pair.first.indices, pair.second.indices, strict=True):
            if written.coefficient(name) != 1 or not used.variables <= outer:
                continue
            pivot = used - written + index(name)
            moves_with_outer_loop = pivot.variables <= outer and not pivot.variables.issubset(site.context.sizes)
            if moves_with_outer_loop and not has_data(pivot) and _all_pass_through(pairs, name, pivot):
                return pivot
    return None


def _all_pass_through(pairs: Sequence[Pair], name: str, pivot: Index) -> bool:
    """Whether a loop carries dependences, but none between two iterations that both differ from the pivot."""

    def is_carried(pair: Pair, without_pivot: bool) -> bool:
        source, sink = index(name), pair.primed(index(name))
        elsewhere = [negation(equal(end, pivot)) for end in (source, sink) if without_pivot]
        return pair.conflict(precedes([source], [sink]), *elsewhere) is not None

    return any(is_carried(pair, False) for pair in pairs) and not any(is_carried(pair, True) for pair in pairs)
