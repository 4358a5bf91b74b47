"""Runs layers that read each other's results through windows, such as convolutions, a strip of rows at a time.

Each strip of the last layer computes what it needs of the others, overlap included. Later rules tile inside the strips.
"""

import math

from tilewright.auto.context import Declined, LoopRole, Planner
from tilewright.auto.contraction.driver import open_blocks, tensorize
from tilewright.auto.cpu.contractions import cpu_tensorizers
from tilewright.auto.fusion.epilogues import next_consumer
from tilewright.auto.fusion.nests import describe_site
from tilewright.auto.fusion.policy import MAX_RECOMPUTATION, FusionPolicy
from tilewright.auto.fusion.producers import fusible, repeats_of
from tilewright.ir.nests import perfect_nest
from tilewright.ir.node import find
from tilewright.ir.sites import top_sites
from tilewright.ir.stmt import Block, Loop, variables_of


def fuse_layers(planner: Planner) -> None:
    """Computes all nests of a program in the strips of the last, if contractions and windows pass large values on."""
    program = planner.program
    if len(program.body) < 2 or program.hints or not planner.options.fuses_freely:
        return
    policy = FusionPolicy(planner.target, planner.number)
    passed = [buffer for buffer in program.temporaries if buffer.shape]
    if not passed or not all(policy.spills(buffer) for buffer in passed):
        return
    nests = list(map(describe_site, top_sites(program)))
    computations = [each for nest in nests if nest for each in nest.computations]
    if not all(nests) or not any(each.has_window for each in computations):
        return
    last = program.body[-1]
    assert isinstance(last, Loop)
    weights = sum(planner.bytes(program.buffers[name]) for name in planner.frozen)
    height = policy.overlapped_height(passed, planner.extent(*last.axes), weights)
    if height and any(each.contraction for each in computations):
        with planner.attempt(f"Running all nests in strips of loop {last.name}"):
            _fuse(planner, last.name, height)


def _fuse(planner: Planner, rows: str, height: int) -> None:
    s = planner.schedule
    count = planner.length(rows)
    heights = (math.ceil(count / (planner.target.threads << n)) for n in range(6))
    if not (height := planner.pick(rows, "strip", height, (0, *heights), structural=True)):
        return
    for block in find(Block, *planner.program.body[:-1]):
        root = planner.block(block.name).path[0].node
        assert isinstance(root, Loop)
        if perfect_nest(root)[1] != (block,):
            s.fission(root.name, around=block.name)
    strips, _ = s.split(rows, height)
    while producers := fusible(planner, strips):
        s.compute_at(producers[0], strips)
        if repeats_of(planner, producers[0]) > MAX_RECOMPUTATION:
            raise Declined("too much would be computed again")
        if any(strips in each.indices[-1].variables for each in planner.block(producers[0]).accesses if each.write):
            raise Declined("the strips would cut its vectors short")
    if len(planner.program.body) > 1:
        raise Declined("a nest cannot be computed in the strips")
    planner.assign(LoopRole.TILES | LoopRole.STRIPS, strips)
    planner.note(f"Each strip of {height} iterations of {rows} computes what it needs of all nests before it.")
    for name, loops in open_blocks(planner):
        tensorize(planner, name, _inside_edges(planner, name, loops), cpu_tensorizers(planner, 1))


def _inside_edges(planner: Planner, block: str, loops: list[str]) -> list[str]:
    """Returns a block's loops inside the one whose rows may lie beyond an edge, which its epilogue then shares."""
    tested = variables_of(planner.block(block).node.predicate)
    depth = max((n + 1 for n, name in enumerate(loops) if name in tested), default=0)
    if depth == 1 and (epilogue := next_consumer(planner, block, 1)):
        planner.schedule.merge(loops[0], planner.schedule.loops(epilogue)[1])
    return loops[depth:]
