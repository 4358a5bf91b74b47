"""Estimates a program for a CPU, from its lowered instructions and the bytes that miss each cache."""

from tilewright.auto import cost
from tilewright.auto.context import Planner
from tilewright.auto.cpu.code_cycles import code_cycles
from tilewright.ir.node import find
from tilewright.ir.sites import Site, top_sites
from tilewright.ir.stmt import Block, Loop, Stmt
from tilewright.lower.pipeline import lower
from tilewright.lower.vectorize.nodes import Gather, HorizontalReduction, Prefetch, Scatter, VectorLoad, VectorStore
from tilewright.lower.weights import split_packing

_USABLE = 0.75
"""The part of a cache that data can fill before it starts to evict itself."""


def cpu_features(planner: Planner) -> dict[str, float]:
    """Returns the estimated `cycles` of a planner's program, their parts, and the counts of some instructions."""
    target = planner.target
    _, lowered = split_packing(lower(planner.program, target), planner.frozen)
    serial = code_cycles(planner, lowered)
    computing = code_cycles(planner, lowered, on_threads=True)
    features = {"serial cycles": serial, "computing cycles": computing}
    nests = [site for site in top_sites(planner.program) if not planner.runs_once(site.node)]
    size = sum(map(planner.bytes, planner.program.arguments))
    cycles = computing
    for capacity, source in zip(target.caches, target.levels[1:], strict=True):
        misses = sum(_misses(planner, site, capacity) for site in nests) if size > capacity else 0
        features[f"bytes from {source.name}"] = misses
        fetching = misses / source.bytes_per_cycle * min(computing / max(serial, 1), 1)
        cycles = cost.overlapped(cycles, fetching, source)
    kinds = VectorLoad, VectorStore, Gather, Scatter, HorizontalReduction, Prefetch
    return features | {kind.__name__: len(find(kind, lowered)) for kind in kinds} | {"cycles": cycles}


def _misses(planner: Planner, site: Site[Stmt], capacity: int) -> float:
    """Estimates the bytes that come into a cache. A loop whose iterations fit fetches each byte once."""
    node = site.node
    if isinstance(node, Block) and node.intrinsic:
        return 0
    if not isinstance(node, Loop):
        return sum(_misses(planner, child, capacity) for child in site.children())
    footprint = planner.footprint(planner.loop(node.name))
    if footprint.bytes(dict.fromkeys(node.names, 1)) <= capacity * _USABLE:
        return footprint.bytes({})
    return planner.extent(*node.axes) * sum(_misses(planner, child, capacity) for child in site.children())
