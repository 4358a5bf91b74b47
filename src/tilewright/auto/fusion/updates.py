"""Merging elementwise nests that follow each other over the same arrays, so that they make one pass over memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewright.auto.context import Planner
from tilewright.auto.cost import arithmetic_cycles
from tilewright.auto.cpu.points import is_plain
from tilewright.auto.fusion.rows import merge_parallel
from tilewright.ir.index import Index, has_data, index
from tilewright.ir.nests import axes_of, has_data_bounds, perfect_nest
from tilewright.ir.sites import Site, top_sites
from tilewright.ir.stmt import Block, Loop, Stmt, read_by, written_by
from tilewright.ir.substitute import substitute
from tilewright.targets.base import Target

_MAX_CYCLES = 36
"""In a longer chain, such as of two math functions, the processor could not overlap one iteration with the next."""


@dataclass
class _Run:
    """Adjacent nests of elementwise blocks that can share all their loops."""

    target: Target
    nests: list[list[Loop]]
    bounds: list[tuple[Index, Index]]
    subscripts: dict[str, set[tuple[Index, ...]]]
    """For each buffer, with the loop variables named by their depth."""
    written: set[str]

    @property
    def cycles(self) -> float:
        return sum(max(arithmetic_cycles(self.target, b), 1) for loops in self.nests for b in loops[-1].body)

    @property
    def updates(self) -> bool:
        """Whether its last statement changes an array in place."""
        last = self.nests[-1][-1].body[-1]
        return not written_by(last).isdisjoint(read_by(last))

    def accepts(self, other: "_Run") -> bool:
        """Whether they can and should share their loops: an array passes between them, or both update theirs."""
        is_related = bool(self._passed(other)) or (self.updates and other.updates)
        return is_related and self.is_aligned(other) and self.cycles + other.cycles <= _MAX_CYCLES

    def is_aligned(self, other: "_Run") -> bool:
        """Whether their loops are alike, and both use each array that passes between them at the same element."""
        same = (len(self.subscripts[name] | other.subscripts[name]) == 1 for name in self._passed(other))
        return self.bounds == other.bounds and all(same)

    def _passed(self, other: "_Run") -> set[str]:
        return self.subscripts.keys() & other.subscripts.keys() & (self.written | other.written)

    def extend(self, other: "_Run") -> None:
        self.nests += other.nests
        self.written |= other.written
        for name, subscripts in other.subscripts.items():
            self.subscripts.setdefault(name, set()).update(subscripts)


def merge_updates(planner: Planner) -> None:
    """Joins what inlining cannot, such as `x += 1` and then `x *= y`."""
    if planner.options.fusion != "auto" or planner.options.tiles.is_demanded:
        return
    for run in [run for run in _runs(planner, top_sites(planner.program)) if len(run.nests) > 1]:
        name = run.nests[0][0].name
        if planner.agrees(name, "one pass", True, structural=True) and merge_parallel(planner, *run.nests):
            planner.note(f"The {len(run.nests)} elementwise nests from {name} on make one pass over memory.")


def are_aligned(planner: Planner, nests: Sequence[Site[Stmt]]) -> bool:
    """Whether adjacent nests are all elementwise, and nothing passes from one element to another."""
    whole, *others = (_elementwise(planner, site) for site in nests)
    for own in others:
        if not (whole and own and whole.is_aligned(own)):
            return False
        whole.extend(own)
    return whole is not None


def _runs(planner: Planner, siblings: Sequence[Site[Stmt]]) -> Iterator[_Run]:
    run: _Run | None = None
    for site in siblings:
        own = _elementwise(planner, site)
        if run and own and site.position and run.accepts(own):
            run.extend(own)
            continue
        if run:
            yield run
        if not (run := own):
            yield from _runs(planner, list(site.children()))
    if run:
        yield run


def _elementwise(planner: Planner, site: Site[Stmt]) -> _Run | None:
    """A run of just this statement, if it is a nest whose iterations are independent and can run in vectors."""
    loops, body = perfect_nest(site.node)
    if not loops or not planner.is_open(site) or not all(map(_is_elementwise, body)):
        return None
    if any(loop.kind != "serial" or planner.counts_tiles(loop.name) or has_data_bounds(loop) for loop in loops):
        return None
    axes = axes_of(loops)
    depths = {axis.name: index(f"{depth}'") for depth, axis in enumerate(axes)}
    subscripts: dict[str, set[tuple[Index, ...]]] = {}
    for access in site.accesses:
        if any(map(has_data, access.indices)):
            return None
        subscripts.setdefault(access.buffer.name, set()).add(tuple(substitute(n, depths) for n in access.indices))
    return _Run(
        planner.target, [loops], [(axis.start, axis.stop) for axis in axes], subscripts, set(written_by(site.node))
    )


def _is_elementwise(node: Stmt) -> bool:
    if not isinstance(node, Block) or not node.store or node.init or node.domain or node.predicate:
        return False
    is_variable = not node.store.buffer.shape and node.store.buffer.name not in read_by(node)
    return (is_variable or all(iterator.kind == "spatial" for iterator in node.iterators)) and is_plain(node)
