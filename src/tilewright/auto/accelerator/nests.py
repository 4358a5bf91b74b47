"""Places a nest on an accelerator, so that what passes between its blocks stays on the chip."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from tilewright.analysis.bands import band_at
from tilewright.auto.accelerator.contractions import map_product, matrix_mappings
from tilewright.auto.accelerator.epilogues import place_with_epilogue
from tilewright.auto.accelerator.fitting import outer_blocks
from tilewright.auto.accelerator.measures import Allowance, accelerator_of, box_bytes, streaming_blocks
from tilewright.auto.accelerator.residents import keep_shared
from tilewright.auto.accelerator.tiles import Sizes, bind_to_cores, share_among_cores, split_into_tiles, tile_sizes
from tilewright.auto.accelerator.vectors import map_vectors
from tilewright.auto.context import Declined, Planner
from tilewright.auto.contraction.isolation import isolate
from tilewright.auto.fusion.producers import fusible
from tilewright.ir.accesses import by_buffer
from tilewright.ir.nests import movable_nest
from tilewright.ir.node import find
from tilewright.ir.sites import Site
from tilewright.ir.stmt import Block, Loop, Stmt, temporaries_of, touched_by, written_by
from tilewright.lower.accelerator.instructions import scalars_of, vector_problem


def has_mapping(planner: Planner, block: str) -> bool:
    """Returns whether a matrix unit could run a block with all its loops."""
    return bool(matrix_mappings(planner, block, planner.schedule.loops(block)))


def count_products(planner: Planner) -> int:
    """Counts the blocks that run on a matrix unit."""
    return sum(bool(block.intrinsic) for block in find(Block, planner.program))


def _vector_problem(planner: Planner, block: str) -> str | None:
    return vector_problem(planner.block(block).node, accelerator_of(planner).vector, scalars_of(planner.program))


def _has_unit(planner: Planner, block: str) -> bool:
    """Returns whether a matrix or vector unit can run a block."""
    return not _vector_problem(planner, block) or has_mapping(planner, block)


def place_nest(planner: Planner, site: Site[Stmt], allowance: Allowance) -> None:
    """Tiles a statement, and gives its blocks to the matrix and vector units."""
    blocks = outer_blocks(site)
    depth = len(site.loops)
    if not any(_has_unit(planner, name) for name in blocks):
        for name in blocks:
            inner = ", ".join(each.node.name for each in planner.block(name).below(Block)[1:])
            subject = f"{name}, with {inner} in it," if inner else name
            planner.note(f"{subject} runs on the scalar unit, since {_vector_problem(planner, name)}.")
        place_on_scalar_units(planner, site, allowance)
        return
    if not isinstance(site.node, Loop):
        place_blocks(planner, blocks, depth, allowance)
        return
    loops = movable_nest(site.node)
    parallel = _parallel_loops(planner, site.node)
    producers = fusible(planner, parallel[-1]) if parallel and planner.options.fusion == "auto" else []
    if len(blocks) == 1 and not producers and len(isolate(planner, blocks, [n.name for n in loops])) == len(loops):
        place_blocks(planner, blocks, depth, allowance)
    elif parallel:
        if producers or not planner.succeeds(place_with_epilogue, planner, parallel, allowance):
            _place_group(planner, parallel, allowance)
    elif _fits_whole(planner, site, allowance) or not loops:
        keep_shared(planner, blocks, depth, replace(allowance, cores=1), everything=True)
        place_blocks(planner, blocks, depth, replace(allowance, cores=1))
    elif len(blocks) > 1 and can_distribute(planner, site.node.name):
        place_blocks(planner, blocks, depth, allowance)
    else:
        for first in [outer_blocks(child)[0] for child in site.children()]:
            child = planner.block(first).scope[len(site.scope)]
            place_nest(planner, child, replace(allowance, floor=depth + 1) if allowance.cores > 1 else allowance)


def _parallel_loops(planner: Planner, root: Loop) -> list[str]:
    """Returns the outermost loops of a nest that carry no dependence."""
    pairs = zip(movable_nest(root), band_at(planner.loop(root.name)).coincident, strict=False)
    return [loop.name for loop, _ in takewhile(lambda pair: pair[1], pairs)]


def place_on_scalar_units(planner: Planner, site: Site[Stmt], allowance: Allowance) -> None:
    """Shares the parallel loops of a statement among the cores, each of which runs its part an element at a time."""
    if isinstance(site.node, Loop) and accelerator_of(planner).scalar and allowance.cores > 1 and not site.loops:
        with planner.attempt():
            if loops := _parallel_loops(planner, site.node):
                bind_to_cores(planner, share_among_cores(planner, loops, allowance)[0])


def can_distribute(planner: Planner, loop: str) -> bool:
    """Returns whether each block under a loop can have all its loops to itself."""
    site = planner.loop(loop)
    with planner.attempt() as outcome:
        for name in outer_blocks(site):
            names = planner.schedule.loops(name)[len(site.loops) :] if name in planner.schedule.blocks() else []
            if names and len(isolate(planner, [name], names)) < len(names):
                raise Declined("it is part of a recurrence")
    return not outcome.refusal


def _fits_whole(planner: Planner, site: Site[Stmt], allowance: Allowance) -> bool:
    target = accelerator_of(planner)
    memory = target.memory(target.vector.memory)
    groups = by_buffer(site.accesses).values()
    total = sum(box_bytes(planner, found, len(site.context.axes), memory.name) for found in groups)
    return total <= allowance.room(memory)


def _place_group(planner: Planner, loops: Sequence[str], allowance: Allowance) -> None:
    """Tiles some parallel loops, and runs each block on a whole tile in turn."""
    s = planner.schedule
    site = planner.loop(loops[0])
    blocks = outer_blocks(site)
    below = len(s.loops(blocks[0])) - len(site.loops) - len(loops)
    users = Counter(name for block in blocks for name in touched_by(planner.block(block).node))
    shared = {name for name, count in users.items() if count > 1}
    shared |= {name for block in fusible(planner, loops[-1]) for name in written_by(planner.block(block).node)}
    kept = planner.footprint(site, lambda access: access.buffer.name in shared)
    each = sum(map(planner.bytes, temporaries_of(site.node)))
    found = (matrix_mappings(planner, name, s.loops(name)[len(site.loops) :]) for name in blocks)
    multiple = max((min(mapping.members[0].extents.values()) for own in found for mapping in own), default=1)

    def needed(sizes: Sizes) -> float:
        return 2 * (kept.bytes(sizes) + each * math.prod(sizes.values()))

    sizes = tile_sizes(planner, loops, loops, needed, allowance, multiple)
    tiles, points = split_into_tiles(planner, sizes)
    if not tiles:
        tiles[loops[0]], points[loops[0]] = s.split(loops[0], max(planner.length(loops[0]), 1))
    if len(order := [*tiles.values(), *(points[name] for name in loops if name in points)]) > 1:
        s.reorder(*order)
    cores, allowance = share_among_cores(planner, list(tiles.values()), allowance)
    depth = len(s.loops(blocks[0])) - below - len(points) - 1
    last = s.loops(blocks[0])[depth]
    refused = set[str]()
    while planner.options.fusion == "auto" and (names := sorted(set(fusible(planner, last)) - refused)):
        refused.add(names[0])
        with planner.attempt():
            s.compute_at(names[0], last)
    blocks = outer_blocks(planner.loop(last))
    for name in blocks:
        if name in s.blocks():
            isolate(planner, [name], s.loops(name)[depth + 1 :])
    blocks = outer_blocks(planner.loop(last))
    planner.finish(*blocks)
    left = keep_shared(planner, blocks, depth + 1, allowance)
    place_blocks(planner, blocks, depth + 1, replace(allowance, share=left / max(streaming_blocks(planner, blocks), 1)))
    bind_to_cores(planner, cores)


def place_blocks(planner: Planner, blocks: Sequence[str], depth: int, allowance: Allowance) -> None:
    """Gives each block to a unit, with as many of its loops below the first `depth` as it can have to itself."""
    s = planner.schedule
    nests = {name: isolate(planner, [name], s.loops(name)[depth:]) for name in blocks if name in s.blocks()}
    for name in (name for name in nests if name in s.blocks() and _has_unit(planner, name)):
        loops = nests[name]
        own = allowance if len(s.loops(name)) - len(loops) == depth else replace(allowance, cores=1)
        if not loops or not map_product(planner, name, loops, own):
            map_vectors(planner, name, loops, own)
