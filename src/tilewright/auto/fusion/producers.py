"""Computes the producers of temporaries in the tiles of their consumers, overlap included."""

import math

from tilewright.auto.affine.tile_sizes import chosen_sizes, given_sizes, tile_sizes
from tilewright.auto.context import Declined, LoopRole, Planner
from tilewright.auto.cost import room
from tilewright.auto.fusion.policy import MAX_RECOMPUTATION, FusionPolicy
from tilewright.ir.nests import perfect_nest
from tilewright.ir.node import find
from tilewright.ir.sites import Site, named, sites, top_sites
from tilewright.ir.stmt import Block, Loop, Stmt, read_by, written_by
from tilewright.schedule.producers import compute_locations


def open_producers(planner: Planner, reader: Stmt | None = None) -> list[str]:
    """Returns the unscheduled blocks that fill a temporary array, or one that `reader` reads, the last one first."""
    program = planner.program
    buffers = (program.buffers[name] for name in (read_by(reader) if reader else program.buffers))
    arrays = {buffer.name for buffer in buffers if buffer.shape and buffer not in program.arguments}

    def fills(node: Stmt) -> bool:
        return not arrays.isdisjoint(written_by(node))

    found = sites(program, Block, lambda block: bool(block.store), fills) if arrays else []
    return [site.node.name for site in reversed(found) if planner.is_open(site)]


def fuse_after_tiling(planner: Planner) -> None:
    """Tiles a consumer, and computes in each tile what it needs of the temporaries before it, overlap included."""
    options = planner.options
    demanded = options.fusion == "tiles" or options.tiles.shape == "overlapped"
    if not demanded and (options.fusion != "auto" or options.tiles.shape != "auto"):
        return
    policy = FusionPolicy(planner.target, planner.number)
    for name in [site.node.name for site in reversed(top_sites(planner.program)) if isinstance(site.node, Loop)]:
        with planner.attempt():
            site = named(planner.program, Loop, name)  # it may have been fused into a later nest
            if site and planner.is_open(site) and (inputs := fusible(planner, name)):
                produced = written_by(*(planner.block(block).node for block in inputs))
                large = policy.overlap_pays([planner.program.buffers[each] for each in produced])
                if demanded or planner.agrees(name, "fuse after tiling", large, structural=True):
                    _fuse_into(planner, site)


def fusible(planner: Planner, loop: str) -> list[str]:
    """Returns the producers outside a loop all of whose readers are inside it."""
    found = []
    node = planner.loop(loop).node
    for name in open_producers(planner, node):
        if node not in planner.block(name).loops:
            with planner.attempt():
                if loop in compute_locations(planner.program, name):
                    found.append(name)
    return found


def _fuse_into(planner: Planner, site: Site[Loop]) -> None:
    s = planner.schedule
    given = planner.options.tiles.sizes
    loops = perfect_nest(site.node)[0]
    reducing = {it.binding.name for block in find(Block, site.node) for it in block.iterators if it.kind != "spatial"}
    loops = loops[: next((n for n, loop in enumerate(loops) if loop.name in reducing), len(loops))] or loops[:1]
    stages = len(open_producers(planner)) + 1
    sizes = tile_sizes(planner, site, loops, room(planner.target, 1) // stages, whole=True)
    sizes[0] = min(sizes[0], max(planner.extent(*loops[0].axes) // (4 * planner.target.threads), 8))
    sizes = given_sizes(given, loops) or chosen_sizes(planner, site, loops, sizes)
    outer, _ = s.tile([loop.name for loop in loops], sizes)
    fused: list[str] = []
    refused: set[str] = set()
    while candidates := [name for name in fusible(planner, outer[-1]) if name not in refused]:
        with planner.attempt() as outcome:
            s.compute_at(candidates[0], planner.pick(candidates[0], "place", outer[-1], outer))
            if not given and repeats_of(planner, candidates[0]) > MAX_RECOMPUTATION:
                raise Declined("too much would be computed again")
            fused.append(candidates[0])
        if outcome.refusal:
            refused.add(candidates[0])
    if not fused:
        raise Declined("nothing is fused")
    planner.assign(LoopRole.TILES, *outer)
    shape = " x ".join(map(str, sizes))
    planner.note(f"Each tile of {shape} computes what it needs of {', '.join(reversed(fused))}, overlap included.")


def repeats_of(planner: Planner, block: str) -> float:
    """Estimates how often the average instance of a block runs, if all its tiles were full."""
    site = planner.block(block)
    instances = math.prod(max(planner.number(iterator.extent), 1) for iterator in site.node.iterators)
    return planner.extent(*site.axes) / instances
