"""Running a chain of reductions strip by strip, so that what passes between them is never whole in memory."""

import math
from collections.abc import Sequence

from tilewright.analysis.bands import band_at
from tilewright.auto.context import Declined, LoopRole, Planner
from tilewright.ir.buffer import Buffer
from tilewright.ir.expr import Load
from tilewright.ir.inits import reducing_variables
from tilewright.ir.nests import perfect_nest
from tilewright.ir.node import find
from tilewright.ir.program import Program
from tilewright.ir.reductions import reduction_of
from tilewright.ir.sites import top_sites
from tilewright.ir.stmt import Block, Loop, Stmt, read_by, touched_by, variables_of, written_by

MAX_FUSED = 12
"""Longer chains of nests gain no more, and every later step would have to check all of them."""
_STRIPS = (96, 72, 48)
_STRIP_STEP = 12
"""Register tiles of many heights divide this number of rows."""


def fuse_stages(planner: Planner) -> None:
    if planner.options.fusion != "auto" or planner.options.tiles.is_demanded:
        return
    for buffer in [b for b in planner.program.buffers.values() if b.shape and b not in planner.program.arguments]:
        linked = _linked(planner.program, buffer)
        users = [site.node for site in top_sites(planner.program) if touched_by(site.node).intersection(linked)]
        nests = [node for node in users if isinstance(node, Loop)]
        if (
            len(nests) == len(users) <= MAX_FUSED
            and _is_passed_on(buffer, nests)
            and not planner.counts_tiles(*(n.name for n in find(Loop, *nests)))
        ):
            for depth in reversed(range(1, min(len(perfect_nest(node)[0]) for node in nests) + 1)):
                with planner.attempt() as outcome:
                    _fuse(planner, linked, [[loop.name for loop in perfect_nest(n)[0][:depth]] for n in nests])
                if not outcome.refusal:
                    break


def _linked(program: Program, buffer: Buffer) -> list[str]:
    """A temporary, and the others of its shape that it is made from."""
    alike = {other.name for other in program.temporaries if other.shape == buffer.shape}
    found = [buffer.name]
    for node in reversed(program.body):
        found += sorted((read_by(node) & alike).difference(found)) if written_by(node).intersection(found) else []
    return found


def has_contraction(*nests: Stmt) -> bool:
    return bool(_contractions(*nests))


def _contractions(*nests: Stmt) -> list[Block]:
    """The blocks that reduce over several elements at a time."""
    terms = ((block, reduction_of(block.store)) for block in find(Block, *nests) if block.store)
    return [
        block for block, found in terms if found and len({n.indices for n in find(Load, found.term) if n.indices}) > 1
    ]


def _is_passed_on(buffer: Buffer, nests: Sequence[Loop]) -> bool:
    found = _contractions(*nests)
    return len(found) > 1 and any(buffer.name in read_by(b) - written_by(b) for b in found)


def _fuse(planner: Planner, linked: Sequence[str], nests: Sequence[Sequence[str]]) -> None:
    """`nests` has the loops to share of each nest. The last of them runs along the rows."""
    s, rows, buffer = planner.schedule, planner.loop(nests[0][-1]), planner.program.buffers[linked[-1]]
    for loops in nests:
        reducing = (reducing_variables(block) for block in _contractions(planner.loop(loops[0]).node))
        if any(names.intersection(loops) for names in reducing):
            raise Declined("one of the loops reduces")
    count = max(planner.extent(*rows.node.axes), 1)
    total = max(planner.extent(*rows.axes), 1) * count
    is_one_row = all(rows.node.name not in variables_of(a.indices) for a in rows.accesses if a.buffer == buffer)
    whole = planner.bytes(buffer) * (total if is_one_row else 1)
    others = touched_by(*(planner.loop(loops[0]).node for loops in nests)) - {*linked}
    is_largest = all(planner.bytes(planner.program.buffers[name]) < whole for name in others)
    if buffer in rows.node.temporaries and not band_at(rows).coincident[0]:
        raise Declined("the rows depend on each other")
    if not is_one_row and (whole <= planner.target.caches[0] or not (is_largest or rows.loops)):
        raise Declined("nothing would be saved")
    size = next((n for n in _STRIPS if n * whole // total <= planner.target.caches[1] // 4), _STRIPS[-1])
    if not (size := planner.pick(buffer.name, "strip", size, (0, 12, 24, 48, 96, 192, 384), structural=True)):
        return
    size = min(math.ceil(count / math.ceil(count / size) / _STRIP_STEP) * _STRIP_STEP, count)
    if is_one_row and buffer not in rows.node.temporaries:
        s.privatize(buffer.name, rows.node.name)
    shared = [[*loops[:-1], s.split(loops[-1], size)[0]] for loops in nests]
    for first, *later in zip(*shared, strict=True):
        for other in later:
            s.merge(first, other)
    for name in linked if not is_one_row else ():
        s.privatize(name, shared[0][-1])
    planner.assign(LoopRole.TILES, *shared[0])
    planner.assign(LoopRole.STRIPS, shared[0][-1])
    planner.note(f"All that uses {buffer.name} runs in strips of {size} rows, so that it holds only one strip.")
