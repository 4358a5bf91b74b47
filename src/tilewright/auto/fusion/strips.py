"""Runs a chain of reductions a strip of rows at a time, and long rows a tile at a time by online softmax."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright.analysis.bands import band_at
from tilewright.auto.context import Declined, LoopRole, Planner
from tilewright.auto.fusion.inlining import inline_producers
from tilewright.auto.fusion.merging import move_outward
from tilewright.auto.fusion.nests import describe_site
from tilewright.auto.fusion.policy import KEY_TILES, STRIP_HEIGHTS, Chain, FusionPolicy, Strips
from tilewright.ir.buffer import Buffer
from tilewright.ir.nests import perfect_nest
from tilewright.ir.node import find
from tilewright.ir.reductions import MAXIMA, reduction_of
from tilewright.ir.sites import Site, named, top_sites
from tilewright.ir.stmt import Block, Loop, Stmt, touched_by

Placement = Callable[[Planner, Sequence[str]], None]
"""Schedules all that lies in the shared loops of a chain, and raises `Declined` if that does not fit on the chip."""


Proposer = Callable[[Planner, Chain], Sequence[tuple[Strips, Placement]]]
"""Lists a target's own ways to run a chain, which are tried before those of the fusion policy."""


def fuse_strips(planner: Planner, place: Placement | None = None, propose: Proposer = lambda *_: ()) -> None:
    """Keeps only a strip of the values that pass between the reductions of a chain, such as attention's scores."""
    if planner.options.fuses_freely:
        _fuse_in(planner, None, place, propose)


def _body(planner: Planner, loop: str | None) -> list[Site[Stmt]]:
    if loop is None:
        return top_sites(planner.program)
    site = named(planner.program, Loop, loop)  # a chain inside it may have split it
    return list(site.children()) if site and site.node.kind == "serial" else []


def _fuse_in(planner: Planner, loop: str | None, place: Placement | None, propose: Proposer) -> None:
    """Looks inside the nests of a body first, since a loop around a whole chain is best left as it is."""
    blocks = find(Block, *(site.node for site in _body(planner, loop)))
    if sum(bool(block.store and reduction_of(block.store)) for block in blocks) < 2:
        return
    for site in _body(planner, loop):
        if isinstance(site.node, Loop):
            _fuse_in(planner, site.node.name, place, propose)
    if not (body := _body(planner, loop)):
        return
    users = _users(planner, body)
    nests = []
    for position, site in enumerate(body):
        scratch = [buffer.name for buffer, own in users.items() if own == {position}]
        is_free = planner.is_open(site) and not planner.counts_tiles(*(n.name for n in find(Loop, site.node)))
        nests.append(describe_site(site, scratch) if is_free else None)
    policy = FusionPolicy(planner.target, planner.number)
    for chain in policy.chains(nests, users):
        own = propose(planner, chain)
        usual = [(strips, place) for strips in policy.strips_to_try(chain, may_cut_rows=not planner.program.strict)]
        for number, (strips, placement) in enumerate([*own, *usual]):
            with planner.attempt(f"Running the nests from {chain.rows.names[0]} on in strips") as outcome:
                if number == len(own):
                    strips = _chosen(planner, policy, chain, strips)
                if strips.height:
                    strips = replace(strips, height=policy.balanced_height(chain, strips.height))
                    loops = _fuse(planner, policy, body, chain, strips)
                    if placement:
                        placement(planner, [*_batch_loops(planner, loops[0]), *loops])
            if not outcome.refusal:
                break


def _batch_loops(planner: Planner, loop: str) -> list[str]:
    """Returns the parallel loops that hold nothing but a chain, such as one that the user has written over heads."""
    parent = planner.loop(loop).parent
    if parent is None or not isinstance(parent.node, Loop) or len(parent.node.body) > 1:
        return []
    is_parallel = band_at(planner.loop(parent.node.name)).coincident[0]
    return [*_batch_loops(planner, parent.node.name), parent.node.name] if is_parallel else []


def _users(planner: Planner, body: Sequence[Site[Stmt]]) -> dict[Buffer, set[int]]:
    """Returns the statements of a body that use each temporary which is used nowhere else."""
    program = planner.program
    parent = body[0].parent
    outside = {buffer.name for buffer in program.arguments}.union(touched_by(parent.replaced()) if parent else ())
    users = defaultdict(set)
    for position, site in enumerate(body):
        for name in touched_by(site.node) - outside:
            if name in program.buffers:
                users[program.buffers[name]].add(position)
    return dict(users)


def _chosen(planner: Planner, policy: FusionPolicy, chain: Chain, strips: Strips) -> Strips:
    """Lets the tuner change the sizes, cut the rows or not, or leave the values whole."""
    subject = chain.inner[0].name
    height = planner.pick(subject, "strip", strips.height, (0, *STRIP_HEIGHTS), structural=True)
    tiles = [tile for tile in KEY_TILES if not planner.program.strict and tile < policy.key_length(chain)]
    tile = planner.pick(subject, "key tile", strips.key_tile, (0, *tiles), structural=True) if tiles else 0
    return Strips(height, tile)


def _fuse(
    planner: Planner, policy: FusionPolicy, body: Sequence[Site[Stmt]], chain: Chain, strips: Strips
) -> list[str]:
    """Merges the nests of a chain, and returns the loops that they then share."""
    s = planner.schedule
    roots = [_root(planner, body[position]) for position in range(chain.members[0], chain.members[-1] + 1)]
    members = [roots[position - chain.members[0]] for position in chain.members]
    for name in roots:
        if name not in members:
            s.move_before(name, members[0])
    levels = [*(loop.names for loop in chain.group.loops if loop is not chain.rows), chain.rows.names]
    for position, root in enumerate(members):
        nest = [loop.name for loop in perfect_nest(planner.loop(root).node)[0]]
        move_outward(planner, nest, [names[position] for names in levels])
        _privatize_rows(planner, chain, position)
    levels[-1], rows = zip(*(s.split(name, strips.height) for name in levels[-1]), strict=True)
    outer = [s.merge(*names) if len(names) > 1 else names[0] for names in levels]
    for buffer in chain.inner:
        if chain.rows.moves(buffer):
            with planner.attempt(f"Keeping only a strip of {buffer.name}"):
                s.privatize(buffer.name, outer[-1])
    planner.assign(LoopRole.TILES, *outer)
    if planner.loop(outer[-1]).node.axes[0].extent.constant != 1:
        planner.assign(LoopRole.STRIPS, outer[-1])
    passed = chain.inner[0].name
    if strips.key_tile:
        keys = list(dict.fromkeys(chain.keys.values()))
        for name in rows:
            _separate_passes(planner, name, keys)
        if strips.is_narrow:
            tiles = s.merge_reductions(keys, [strips.key_tile], narrow=True, skip=strips.skips)
        else:
            tiles = s.merge_reductions(keys, policy.tile_levels(chain, strips.key_tile))
        planner.assign(LoopRole.TILES, *tiles)
        inline_producers(planner, within=outer[-1])
        how = "by online softmax" if any(each.combiner in MAXIMA for each in chain.keys) else "in one pass"
        tile = f"{strips.height} x {strips.key_tile}"
        planner.note(f"All that uses {passed} runs {how}, on one tile of {tile} at a time.")
    else:
        planner.note(f"All that uses {passed} runs in strips of {strips.height} rows, so it holds only one strip.")
    return outer


def _root(planner: Planner, site: Site[Stmt]) -> str:
    """Returns the outermost loop of a nest, unless an earlier chain has taken that."""
    assert isinstance(site.node, Loop)
    present = named(planner.program, Loop, site.node.name)
    if present is None or planner.counts_tiles(site.node.name):
        raise Declined("another chain lies between them")
    return site.node.name


def _privatize_rows(planner: Planner, chain: Chain, position: int) -> None:
    """Gives each row its own copy of the buffers that a nest uses again for the next row."""
    rows = chain.rows.names[position]
    for buffer in chain.inner:
        is_shared = buffer in chain.group.written and not chain.rows.moves(buffer)
        if is_shared and buffer.name in touched_by(planner.loop(rows).node):
            planner.schedule.privatize(buffer.name, rows)
    if not band_at(planner.loop(rows)).coincident[0]:
        raise Declined("the rows depend on each other")


def _separate_passes(planner: Planner, rows: str, keys: Sequence[str]) -> None:
    """Gives each pass over a row its own loop over the strip's rows, so that a tile spans all of these."""
    nest = planner.loop(rows).node
    if sum(loop.name in keys for loop in find(Loop, nest)) > 1:
        for loop in reversed(perfect_nest(nest)[0]):
            planner.schedule.fission(loop.name)
