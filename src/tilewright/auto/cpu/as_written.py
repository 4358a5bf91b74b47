"""Keeps the loops of a nest as they are written, unless restructuring them is estimated to be faster."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tilewright.auto.context import Planner
from tilewright.auto.cpu.nest_cycles import scheduled_cycles, vectors_pay, written_cycles
from tilewright.auto.fusion.merging import merge_elementwise
from tilewright.auto.fusion.temporaries import room_for
from tilewright.ir.node import contains, find
from tilewright.ir.sites import Site, top_sites
from tilewright.ir.stmt import Block, Loop, Stmt, touched_by

_TIE = 1.05
"""Up to this many times the estimate for the written loops, the two are taken to be the same code."""
_EXPANDED = 0.9
"""Where variables have become arrays, which the C compiler cannot keep in registers, a clear gain is needed."""

_Nests = Sequence[Site[Stmt]]


def unless_slower(*rules: Callable[[Planner], None]) -> Callable[[Planner], None]:
    """Makes one rule of several. It applies them again, but not to the nests that they would slow down, if any."""

    def restructure_loops(planner: Planner) -> None:
        written = planner.copy()
        for rule in rules:
            rule(planner)
        if planner.decisions or not planner.options.fuses_freely or planner.program is written.program:
            return
        nests = top_sites(written.program), top_sites(planner.program)
        if not (losers := [each for pair in _regions(*nests) if (each := _loser(written, planner, *pair))]):
            return
        choices = planner.progress.choices
        planner.restore(written)
        _keep(planner, losers)
        for rule in rules:
            rule(planner)
        planner.progress = replace(planner.progress, choices=choices)  # The tuner may still try the other forms.

    return restructure_loops


def _regions(before: _Nests, after: _Nests) -> Iterator[tuple[_Nests, _Nests]]:
    """Pairs the smallest groups of statements that come from the same source lines, also inside a loop that stays."""
    lines = {site: {block.origin for block in find(Block, site.node)} for site in (*before, *after)}
    groups: list[set[object]] = []
    for own in lines.values():
        groups = [*(group for group in groups if not group & own), own.union(*(g for g in groups if g & own))]
    for group in groups:
        old, new = ([site for site in nests if lines[site] & group] for nests in (before, after))
        match [site.node for site in old], [site.node for site in new]:
            case [Loop() as first], [Loop(kind="serial") as second] if first.axes == second.axes and (
                sum(contains(Loop, node) for node in first.body) > 1
            ):
                yield from _regions(list(old[0].children()), list(new[0].children()))
            case first, second if first != second and any(contains(Loop, node) for node in first):
                yield old, new


def _loser(written: Planner, planner: Planner, before: _Nests, after: _Nests) -> tuple[_Nests, float] | None:
    """Returns some nests with the ratio of the two estimates, if they are better left as they were."""
    if not all(map(written.is_open, before)) or any(_has_own_estimate(site.node) for site in after):
        return None
    scheduled = sum(scheduled_cycles(planner, site) for site in after)
    ratio = scheduled / max(sum(written_cycles(written, site) for site in before), 1)
    old, new = written.program.buffers, planner.program.buffers
    variables = [name for name in touched_by(*(site.node for site in before)) if not old[name].shape]
    expands = any(
        name in new and new[name].shape and room_for(planner, name) > new[name].dtype.itemsize for name in variables
    )
    return (before, ratio) if ratio > (_EXPANDED if expands else _TIE) else None


def _has_own_estimate(node: Stmt) -> bool:
    """Says whether a nest has instructions, or vectors around whole loops, which their rules weigh themselves."""
    inner = (each for loop in find(Loop, node) if loop.kind == "vector" for each in find(Loop, *loop.body))
    return any(block.intrinsic for block in find(Block, node)) or any(loop.kind == "serial" for loop in inner)


def _keep(planner: Planner, losers: Sequence[tuple[_Nests, float]]) -> None:
    """Keeps the later rules from moving the loops of some nests, and vectorizes the innermost ones where that pays.

    Their elementwise passes are still merged, which a sum such as `total = total + row` needs to be compensated.
    """
    kept = {block.name for nests, _ in losers for site in nests for block in find(Block, site.node)}
    for nests, ratio in losers:
        first = find(Loop, *(site.node for site in nests))[0].name
        estimate = f"restructured, they would take an estimated {ratio:.2f} times as long"
        planner.note(f"The loops from {first} on stay as written: {estimate}.")
    finished = planner.progress.finished
    planner.finish(*{block.name for block in find(Block, planner.program)} - kept)
    merge_elementwise(planner)
    planner.progress = replace(planner.progress, finished=finished | kept)
    for loop in find(Loop, planner.program):
        is_kept = not find(Loop, *loop.body) and any(block.name in kept for block in find(Block, loop))
        if is_kept and vectors_pay(planner, planner.loop(loop.name)):
            with planner.attempt():
                planner.schedule.vectorize(loop.name)
                planner.note(f"Loop {loop.name} is vectorized.")
