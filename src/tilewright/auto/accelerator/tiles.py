"""Finds tiles that fit the vector unit's memory, and shares them among the cores."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache

from tilewright.auto import cost
from tilewright.auto.accelerator.measures import Allowance, accelerator_of
from tilewright.auto.choices import Choice, sizes_up_to
from tilewright.auto.context import Planner
from tilewright.auto.contraction.steps import fuse_loops
from tilewright.ir.buffer import GLOBAL
from tilewright.ir.sites import Site
from tilewright.ir.stmt import Stmt
from tilewright.targets.accelerator import CORE_AXIS

Sizes = Mapping[str, int]


def granule(planner: Planner, site: Site[Stmt], name: str) -> int:
    """Returns the step between those tile sizes of a loop that waste nothing of the memory's own tiles."""
    target = accelerator_of(planner)
    memory = target.memory(target.vector.memory)
    sides = (zip(a.indices[::-1], memory.tile(a.buffer.dtype.itemsize)[::-1], strict=False) for a in site.accesses)
    return max((side for own in sides for value, side in own if name in value.variables), default=1)


def tile_sizes(
    planner: Planner,
    loops: Sequence[str],
    parallel: Sequence[str],
    needed: Callable[[Sizes], float],
    allowance: Allowance,
    multiple: int = 1,
) -> dict[str, int]:
    """Shrinks the loop that costs least, until a tile's `needed` bytes fit and there is nothing more to gain."""
    target = accelerator_of(planner)
    site = planner.loop(loops[0])
    footprint = planner.footprint(site)
    extents = {name: max(planner.length(name), 1) for name in loops}
    granules = {name: max(granule(planner, site, name), multiple) for name in loops}
    room = allowance.room(target.memory(target.vector.memory))
    speed = min((link.bytes_per_cycle for link in target.route(GLOBAL, target.vector.memory)), default=math.inf)
    work = cost.work(planner, site.node) / math.prod(extents.values()) * 4 / target.vector.bytes_per_cycle

    def cycles(sizes: Sizes) -> float:
        counts = {name: -(-extents[name] // size) for name, size in sizes.items()}
        tasks = math.prod(counts[name] for name in parallel)
        turns = -(-tasks // allowance.cores) * math.prod(counts.values()) // tasks
        points = math.prod(size if size == extents[n] else max(size, granules[n]) for n, size in sizes.items())
        return turns * (footprint.bytes(sizes) / speed + points * work + target.core.task_cycles)

    def smaller(sizes: Sizes, name: str) -> dict[str, int]:
        half = -(-sizes[name] // 2)
        unit = granules[name]
        return {**sizes, name: -(-half // unit) * unit if sizes[name] > unit else half}

    sizes = extents
    while options := [smaller(sizes, name) for name in loops if sizes[name] > 1]:
        if (before := needed(sizes)) > room:
            options = [option for option in options if needed(option) < before]
        else:
            options = [option for option in options if cycles(option) < 0.95 * cycles(sizes)]
        if not options:
            break
        sizes = min(options, key=cycles)
    knobs = {name: sizes_up_to(extent, 2) for name, extent in extents.items() if extent > 1}
    values = planner.choose(Choice(f"tiles of {loops[0]}", knobs, defaults=sizes))
    return {name: min(int(values.get(name, size)), extents[name]) for name, size in sizes.items()}


def split_into_tiles(planner: Planner, sizes: Sizes) -> tuple[dict[str, str], dict[str, str]]:
    """Splits loops by their sizes. Returns the loops over tiles and those inside one, by the original names."""
    tiles, points = {}, {}
    for name, size in sizes.items():
        if size >= planner.length(name):
            points[name] = name
        elif size == 1:
            tiles[name] = name
        else:
            tiles[name], points[name] = planner.schedule.split(name, size)
    return tiles, points


def share_among_cores(planner: Planner, tiles: Sequence[str], allowance: Allowance) -> tuple[str | None, Allowance]:
    """Splits a loop over cores off some adjacent parallel loops. Returns it, and what is allowed inside it."""
    s = planner.schedule
    extents = [planner.length(name) for name in tiles]

    @cache
    def turns(first: int, cores: int) -> tuple[int, tuple[int, ...]]:
        """Returns the fewest turns for each core, and how many each loop has. Outer loops are shared first."""
        if first == len(extents):
            return 1, ()
        splits = ((-(-extents[first] // n), turns(first + 1, cores // n)) for n in range(1, cores + 1))
        return min((own * rest[0], (own, *rest[1])) for own, rest in splits)

    shared: list[str] = []
    inner: list[str] = []
    for name, extent, own in zip(tiles, extents, turns(0, allowance.cores)[1], strict=True):
        if own >= extent:
            inner.append(name)
        else:
            outer, *rest = [name] if own == 1 else s.split(name, own)
            shared.append(outer)
            inner += rest
    if not shared:
        return None, replace(allowance, cores=1)
    if len(shared) + len(inner) > 1:
        s.reorder(*shared, *inner)
    loop = fuse_loops(planner, shared)
    return loop, replace(allowance, cores=1, floor=len(planner.loop(loop).loops) + 1)


def bind_to_cores(planner: Planner, loop: str | None) -> None:
    """Binds a loop to the cores. That is the last step, since it has to be legal for the copies too."""
    if loop:
        with planner.attempt() as outcome:
            planner.schedule.bind(loop, CORE_AXIS)
        if outcome.refusal:
            planner.note(f"The tiles of {loop} run on one core: {outcome.refusal}")
