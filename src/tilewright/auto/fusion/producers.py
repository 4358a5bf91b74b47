"""Fusing the producers of temporaries into their consumers, and giving temporaries the least room."""

import math
from functools import partial

from tilewright.auto.affine.tile_sizes import chosen_sizes, given_sizes, tile_sizes
from tilewright.auto.context import Declined, LoopRole, Planner
from tilewright.ir.buffer import GLOBAL, LOCAL, REGISTER
from tilewright.ir.footprint import footprint, outer_ranges
from tilewright.ir.nests import perfect_nest
from tilewright.ir.node import find
from tilewright.ir.sites import Site, accesses_to, named, sites, top_sites
from tilewright.ir.stmt import Block, Loop, Stmt, read_by, touched_by, written_by
from tilewright.schedule.producers import compute_locations


def open_producers(planner: Planner, reader: Stmt | None = None) -> list[str]:
    """The blocks that fill a temporary array, the last one first. With a `reader`, only those whose array it reads."""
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
    for name in [site.node.name for site in reversed(top_sites(planner.program)) if isinstance(site.node, Loop)]:
        with planner.attempt():
            site = named(planner.program, Loop, name)  # it may have been fused into a later nest
            if site and planner.is_open(site) and (inputs := fusible(planner, name)):
                large = sum(_bytes(planner, block) for block in inputs) > planner.target.caches[1] // 2
                if demanded or planner.agrees(name, "fuse after tiling", large, structural=True):
                    _fuse_into(planner, site)


def _bytes(planner: Planner, block: str) -> int:
    store = planner.block(block).node.store
    return planner.bytes(store.buffer) if store else 0


def fusible(planner: Planner, loop: str) -> list[str]:
    """The producers outside a loop all of whose readers are inside it."""
    found, node = [], planner.loop(loop).node
    for name in open_producers(planner, node):
        if node not in planner.block(name).loops:
            with planner.attempt():
                found += [name] * (loop in compute_locations(planner.program, name))
    return found


def _fuse_into(planner: Planner, site: Site[Loop]) -> None:
    s, given = planner.schedule, planner.options.tiles.sizes
    loops = perfect_nest(site.node)[0]
    reducing = {it.binding.name for block in find(Block, site.node) for it in block.iterators if it.kind != "spatial"}
    loops = loops[: next((n for n, loop in enumerate(loops) if loop.name in reducing), len(loops))] or loops[:1]
    stages = len(open_producers(planner)) + 1
    sizes = tile_sizes(planner, site, loops, planner.target.caches[1] // (2 * stages), whole=True)
    sizes[0] = min(sizes[0], max(planner.extent(*loops[0].axes) // (4 * planner.target.threads), 8))
    sizes = given_sizes(given, loops) or chosen_sizes(planner, site, loops, sizes)
    outer, _ = s.tile([loop.name for loop in loops], sizes)
    fused: list[str] = []
    refused: set[str] = set()
    while candidates := [name for name in fusible(planner, outer[-1]) if name not in refused]:
        with planner.attempt() as outcome:
            s.compute_at(candidates[0], planner.pick(candidates[0], "place", outer[-1], outer))
            if not given and _repeats(planner, candidates[0]) > 1.5:
                raise Declined("too much would be computed again")
            fused.append(candidates[0])
        refused.update(candidates[:1] if outcome.refusal else ())
    if not fused:
        raise Declined("nothing is fused")
    planner.assign(LoopRole.TILES, *outer)
    shape = " x ".join(map(str, sizes))
    planner.note(f"Each tile of {shape} computes what it needs of {', '.join(reversed(fused))}, overlap included.")


def _repeats(planner: Planner, block: str) -> float:
    """How often the average instance of a block runs, if all its tiles were full."""
    site = planner.block(block)
    instances = math.prod(max(planner.number(iterator.extent), 1) for iterator in site.node.iterators)
    return planner.extent(*site.axes) / instances


def shrink_temporaries(planner: Planner) -> None:
    """Declares each temporary in the innermost loop that it can be, and in the innermost memory that holds it."""
    for name in [b.name for b in planner.program.buffers.values() if b.shape and b not in planner.program.arguments]:
        users = sites(planner.program, Block, uses := partial(_uses, name), uses)
        if not users or any(site.node.copy for site in users):
            continue
        around = [
            loop
            for loop in users[0].loops
            if all(loop in site.loops for site in users if site.scope[0] is site.path[0])
        ]
        owner = next((n + 1 for n, loop in enumerate(around) if any(b.name == name for b in loop.temporaries)), 0)
        for loop in reversed(around[owner:]):
            with planner.attempt() as outcome:
                planner.schedule.privatize(name, loop.name)
            if not outcome.refusal:
                break
        _place(planner, name)


def _uses(name: str, node: Stmt) -> bool:
    return name in touched_by(node)


def room_for(planner: Planner, name: str) -> float:
    """The bytes of one copy of a temporary: infinite if no loop declares it, or if they depend on the sizes."""
    program = planner.program
    found, buffer = accesses_to(program, name), program.buffers[name]
    if not found or not found[0].shared_axes:
        return math.inf if found else 0
    extents = [span.extent.constant for span in footprint(found, outer_ranges(found[0]))]
    return math.inf if None in extents else math.prod(filter(None, extents)) * buffer.dtype.itemsize


def _place(planner: Planner, name: str) -> None:
    buffer = planner.program.buffers[name]
    if buffer in planner.program.temporaries or not (size := room_for(planner, name)):
        return
    memory = REGISTER if size <= buffer.dtype.itemsize else LOCAL if size <= planner.target.caches[0] // 2 else GLOBAL
    if memory != buffer.memory:
        with planner.attempt():
            planner.schedule.set_scope(name, memory)
