"""Takes the math functions out of a recurrence's loop, if the recurrence does not need their results.

for t in range(n):                  for strip in range(0, n, 256):
    v = f(v, X[t])                      for t in strip:
    total += log(v)                         V[t] = v = f(v, X[t])
                                        for t in vectorized(strip):
                                            total += log(V[t])
"""

from tilewright.analysis.bands import is_recurrence
from tilewright.analysis.updates import is_observed, outputs_of
from tilewright.auto.context import Declined, LoopRole, Planner
from tilewright.auto.cpu.nest_cycles import vectors_pay
from tilewright.ir.node import contains, find
from tilewright.ir.sites import sites
from tilewright.ir.stmt import Block, Loop, read_by, written_by
from tilewright.lower.vectorize.widening import calls_math

_STRIP = 256
_SHORTEST = 16
"""A shorter loop does not fill its vectors."""


def split_recurrences(planner: Planner) -> None:
    """Runs a strip of each innermost recurrence first, and then the costly rest of its loop in vectors."""
    for site in sites(planner.program, Loop, _has_blocks_with_math):
        is_long = planner.extent(*site.node.axes) >= _SHORTEST and planner.options.fuses_freely
        if is_long and planner.is_open(site) and is_recurrence(site.accesses, site.node.name, strict=False):
            planner.succeeds(_split, planner, site.node)


def _has_blocks_with_math(loop: Loop) -> bool:
    is_flat = all(isinstance(node, Block) and not contains(Loop, node) for node in loop.body)
    return loop.kind == "serial" and len(loop.body) > 1 and is_flat and calls_math(loop)


def _split(planner: Planner, loop: Loop) -> None:
    s = planner.schedule
    carried = {name for name in outputs_of(loop) if is_observed(loop, name)}
    needed = set(carried)
    while more := read_by(*(node for node in loop.body if written_by(node) & needed)) - needed:
        needed |= more
    rest = [node for node in loop.body if isinstance(node, Block) and written_by(node).isdisjoint(needed)]
    if not any(map(calls_math, rest)):
        raise Declined("the recurrence needs them")
    strips, inner = s.split(
        loop.name, min(_STRIP, planner.extent(*loop.axes)) if not loop.axes[0].variables else _STRIP
    )
    planner.assign(LoopRole.TILES, strips)
    for block in rest:
        for name in sorted(read_by(block) & carried):
            if not planner.program.buffers[name].shape:
                s.cache_read(block.name, name, at=inner)
    order = [node.name for node in planner.loop(inner).node.body if isinstance(node, Block)]
    for name in order[order.index(rest[0].name) :]:
        if all(name != block.name for block in rest):
            s.move_before(name, rest[0].name)
    s.fission(inner, around=rest[0].name)
    for name in dict.fromkeys(s.loops(block.name)[-1] for block in rest):
        if not vectors_pay(planner, planner.loop(name)):
            raise Declined("the rest would be scalar")
        s.vectorize(name)
    planner.finish(*(block.name for block in find(Block, planner.loop(strips).node)))
    planner.note(f"Loop {loop.name} runs its recurrence a strip at a time, and its math functions in vectors.")
