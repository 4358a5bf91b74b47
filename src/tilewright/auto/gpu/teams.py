"""Gives each point of some parallel loops a team, which is a block or a warp whose threads share the loops inside."""

from collections.abc import Sequence

from tilewright.auto.context import Declined, Planner
from tilewright.auto.contraction.steps import fuse_loops
from tilewright.auto.gpu.measures import (
    band_loops,
    by_scatter,
    gpu_of,
    inner_loops,
    max_length,
    power_above,
    vector_length,
    width,
)
from tilewright.ir.nests import has_data_bounds, perfect_nest
from tilewright.ir.stmt import Loop, variables_of
from tilewright.targets.gpu import LANE_AXIS, WARP

_MIN_LENGTH = 16
_WARPS = 4
"""How many warps a block has if each works on its own."""


def shareable_loops(planner: Planner, loops: Sequence[str]) -> list[str]:
    """Returns the loops at or under some that are long enough for a warp."""
    inner = (site.node for loop in loops for site in planner.loop(loop).below(Loop))
    return [n.name for n in inner if not has_data_bounds(n) and max_length(planner, n.name) >= _MIN_LENGTH]


def map_teams(planner: Planner, nest: str, free: Sequence[str], others: Sequence[str]) -> None:
    """Gives a team to each point of the `free` loops of a nest's band. Without any, one block runs it all."""
    s = planner.schedule
    points = max_length(planner, *free)
    if free:
        s.reorder(*free, *others)
    elif any(axis.extent.terms for axis in planner.loop(nest).node.axes):
        raise Declined("its extent is not a constant")
    else:
        free = s.split(nest, max(max_length(planner, nest), 1))[:1]
    inner = inner_loops(planner.loop(free[-1]))
    longest = max((width(planner, name) for name in inner), default=1)
    longest = max([longest, *(max_length(planner, name) for name in shareable_loops(planner, inner))])
    is_crowded = points >= 2 * _WARPS * gpu_of(planner).multiprocessors
    threads = min(max(power_above(longest // (32 if is_crowded else 2)), WARP), 256)
    threads = planner.pick(nest, "threads", threads, (32, 64, 128, 256, 512))
    if not sum(share_nest(planner, name, threads) for name in inner):
        raise Declined("no loop inside it can be shared")
    if threads == WARP and points > _WARPS:
        *free, warps = *free[:-1], *s.split(free[-1], _WARPS)
        s.bind(warps, "threadIdx.y")
    s.bind(fuse_loops(planner, free), "blockIdx.x")
    who = f"Each point of the loops from {nest} on" if points > 1 else f"Loop {nest} is one block, which"
    planner.note(f"{who} has {threads} threads that share the loops inside.")


def share_nest(planner: Planner, loop: str, threads: int) -> bool:
    """Gives a nest's best loop to the threads, be it parallel or a reduction, or else those of the nests inside."""
    site = planner.loop(loop)
    free, others = band_loops(planner, loop)
    band = [inner.name for inner in perfect_nest(site.node)[0] if inner.name in (*free, *others)]
    is_last = not inner_loops(planner.loop(band[-1] if band else loop))
    long = [name for name in shareable_loops(planner, [loop]) if name in band and (is_last or name in free)]
    ways = [[name] for name in reversed(by_scatter(planner, loop, long))]
    is_box = all(not axis.extent.terms for name in free for axis in planner.loop(name).node.axes)
    if len(free) > 1 and is_box and max_length(planner, *free) >= _MIN_LENGTH:
        is_short = not ways or max_length(planner, *ways[0]) < threads
        ways.insert(0 if is_short else len(ways), by_scatter(planner, loop, free))
    if any(planner.succeeds(_spread, planner, band, lanes, threads) for lanes in ways):
        return True
    return bool(sum(share_nest(planner, name, threads) for name in inner_loops(site)))


def _spread(planner: Planner, band: Sequence[str], lanes: Sequence[str], threads: int) -> None:
    """Binds some loops to the threads, outside all reducing ones, so that their results are combined just once."""
    s = planner.schedule
    rest = [name for name in band if name not in lanes]
    targets = variables_of(n for access in planner.loop(band[0]).accesses if access.write for n in access.indices)
    outer = [name for name in rest if name in targets and targets.isdisjoint(lanes)]
    is_long = len(lanes) == 1 and max_length(planner, *lanes) >= 2 * threads and not inner_loops(planner.loop(band[-1]))
    run = vector_length(planner, band[0], lanes[0]) if is_long else 1
    rest = [name for name in rest if name not in outer]
    s.reorder(*outer, *rest, *lanes)
    sizes = [threads, run] if run > 1 else [threads]
    turns, own, *vector = s.split(fuse_loops(planner, lanes), *sizes)
    s.reorder(own, *rest, turns)
    for name in vector:
        s.vectorize(name)
    s.bind(own, LANE_AXIS)
