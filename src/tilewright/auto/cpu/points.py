"""Decides which loop goes innermost for each block on a CPU, and whether it runs in vectors."""

import math
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import islice

from tilewright.analysis.bands import is_recurrence
from tilewright.auto import cost
from tilewright.auto.context import Declined, LoopRole, Planner
from tilewright.ir.expr import Constraint
from tilewright.ir.index import index
from tilewright.ir.nests import has_data_bounds
from tilewright.ir.node import find
from tilewright.ir.reductions import reduction_of
from tilewright.ir.sites import Site, sites
from tilewright.ir.stmt import Block, Loop, variables_of
from tilewright.ir.substitute import bound_store, substitute
from tilewright.lower.vectorize.loops import CHAINS
from tilewright.lower.vectorize.obstacles import statement_obstacle
from tilewright.polyhedra.sets import minimum
from tilewright.targets.base import PAGE_BYTES

_STRIP_BYTES = PAGE_BYTES // 4
"""How much of a long loop moves innermost. The rest stays outside, for the threads and the caches."""
_STREAMED_STRIP_BYTES = 2 * PAGE_BYTES
"""How much of a long loop moves innermost, for rows that come from beyond the second-level cache."""
_STRIDED_STRIP = 16
"""The iterations in a strip of a loop that does not run along rows in vectors."""
_INERTIA = 1.25
"""Another loop goes innermost only if the present one is estimated to take this many times as long."""
_DOMINANT = 4
"""A statement is left as it is if its neighbours do this many times its work."""
_LONG_JAM = 64
"""A loop is jammed twice as far if that leaves it half this many iterations, and it reads just one stream."""
_LIGHT_TERM = 4
"""A reduction whose step takes at most so many operations waits for memory."""
_LONG_BODY = 64
_MAX_TRIES = 8
"""How many blocks are tried in a loop with a longer body than that, where each try checks all of them."""
_MAX_NEIGHBOURS = 8
"""How many of the blocks beside it each block is compared with."""
_TOO_SHORT = "too few of its iterations run in a row"


@dataclass(frozen=True)
class _Innermost:
    """Describes how a block would run with some loop innermost."""

    loop: str
    cycles: float
    vector: bool
    why_scalar: str | None
    """What speaks against vectors, if anything does."""
    waits: bool
    """Whether each iteration waits for the one before."""
    crosses: bool
    """Whether it runs across the rows of an array, and so keeps a cache line of each in use."""


def choose_inner_loops(planner: Planner) -> None:
    """Gives each unfinished block its best innermost loop. The deepest blocks choose first."""
    leaves = [site for site in sites(planner.program, Block) if not site.below(Loop) and site.loops]
    tries = Counter[str]()
    for site in sorted(leaves, key=lambda site: -len(site.loops)):
        if planner.is_finished(site.node.name) and site.node.name not in planner.progress.fallbacks:
            continue
        present = planner.block(site.node.name)
        loop = site.loops[-1].name
        if len(present.siblings) > _LONG_BODY and tries[loop] >= _MAX_TRIES:
            continue
        if not _is_minor(planner, present):
            tries[loop] += 1
            with planner.without_choices() if planner.runs_once(site.node) else nullcontext():
                _shape(planner, site.node.name)
    for inner in find(Loop, planner.program):
        if has_data_bounds(inner) and inner.kind == "serial" and not find(Loop, *inner.body):
            planner.note(f"Loop {inner.name} stays scalar, since its length is data and may be short.")


def _is_minor(planner: Planner, site: Site[Block]) -> bool:
    """Says whether a block stands beside loops that do so much more that it is not worth pulling them apart."""
    beside = (site.sibling(n) for n, node in enumerate(site.siblings) if isinstance(node, Loop))
    return sum(cost.work(planner, other.node) for other in beside) > _DOMINANT * cost.work(planner, site.node)


def _movable(planner: Planner, site: Site[Block]) -> list[Loop]:
    """Returns the loops around a block that may still be reordered."""
    loops = site.loops
    fixed = (
        n + 1
        for n, loop in enumerate(loops)
        if planner.counts_tiles(loop.name) or loop.kind != "serial" or len(loop.axes) > 1
    )
    return loops[max(fixed, default=0) :]


def _run_length(planner: Planner, site: Site[Block], loop: Loop) -> int:
    """Estimates how many instances of a block a loop typically runs, when all other loops stand still."""
    context = site.inside
    extent = max(planner.extent(*loop.axes), 1)
    if not any(loop.name in condition.variables for condition in context.conditions):
        return extent
    other = index(loop.name + "'")
    known = [substitute(condition, planner.program.hinted) for condition in context.constraints]
    gap = minimum(index(loop.name) - other, [*known, *(substitute(c, {loop.name: other}) for c in known)])
    points = {other.name for other in _movable(planner, site)}
    triangular = any(loop.name in c.variables and len(c.variables & points) > 1 for c in context.conditions)
    triangular &= gap > -16
    longest = int(min(max(1 - gap, 1), extent))
    return -(-longest // 2) if triangular else longest


def _as_innermost(planner: Planner, site: Site[Block], loop: Loop) -> _Innermost:
    found = [access for access in site.accesses if not access.context.init]
    extent = _run_length(planner, site, loop)
    depth = len(site.axes)
    elements = {a.element: a.write for a in found if len(a.private_axes) < depth}
    waits = is_recurrence(found, loop.name, planner.program.strict)
    cycles = cost.iteration_cycles(planner, site.node, elements, loop.name, extent, waits)
    varying = [name for name, binding in site.node.bindings.items() if loop.name in binding.variables]
    why_scalar = statement_obstacle(site.node, [loop.name, *varying])
    if not why_scalar:
        if waits:
            why_scalar = "an iteration may depend on an earlier one"
        elif cycles.lanes >= extent and extent != planner.extent(*loop.axes):
            why_scalar = _TOO_SHORT
        elif cycles.vector >= cycles.scalar:
            why_scalar = "vectors are estimated to be no faster"
    total = (cycles.scalar if why_scalar else cycles.vector) + cycles.misses + cycles.overhead
    return _Innermost(loop.name, total, not why_scalar, why_scalar, waits, cycles.misses > 0)


def point_cycles(planner: Planner, site: Site[Block]) -> float:
    """Estimates one instance of a block, with its best loop innermost."""
    return min(_as_innermost(planner, site, loop).cycles for loop in site.loops)


def _shape(planner: Planner, block: str) -> None:
    site = planner.block(block)
    if not (loops := _movable(planner, site)):
        return
    choices = [_as_innermost(planner, site, loop) for loop in loops]
    present = choices[-1]
    choices.sort(key=lambda choice: choice.cycles * (1 if choice is present else _INERTIA))
    verdicts: dict[str, float | str] = {choice.loop: choice.cycles for choice in choices}
    wanted = planner.pick(block, "innermost", choices[0].loop, (choice.loop for choice in choices[:3]))
    for choice in sorted(choices, key=lambda choice: choice.loop != wanted):
        if choice.loop == wanted and not choice.waits:
            choice = replace(choice, vector=planner.agrees(block, "vectorize", choice.vector))
        if choice.loop == present.loop and not choice.vector:
            break
        # Sharing a loop saves passes over the data, but only if the others like it as well.
        has_variables = choice.loop == present.loop and any(not buffer.shape for buffer in loops[-1].temporaries)
        ways = (False, True) if has_variables or _suits_neighbours(planner, site, choice.loop) else (True, False)
        for alone in ways[: 1 if ways[0] and _is_outweighed(planner, site) else 2]:
            with planner.attempt() as outcome:
                _move_inward(planner, block, choice, alone)
            if not outcome.refusal:
                planner.compare(f"the innermost loop of {block}", (choice.loop, choice.cycles), verdicts.items())
                if not choice.vector:
                    _note_scalar(planner, block, choice)
                return
            verdicts[choice.loop] = outcome.refusal
    _note_scalar(planner, block, present, verdicts[present.loop])
    is_in_tile = len(loops) > 1 and any(planner.counts_tiles(loop.name) for loop in site.loops)
    if not is_in_tile or present.why_scalar == _TOO_SHORT:
        return
    if is_recurrence(planner.loop(present.loop).accesses, present.loop, planner.program.strict):
        _inner_wavefront(planner, loops[-2].name, loops[-1].name)


def _note_scalar(planner: Planner, block: str, choice: _Innermost, verdict: float | str = 0) -> None:
    """Tells the report why a block's innermost loop is not vectorized. A refused step is one reason."""
    refusal = f"its step is refused: {verdict.rstrip('.')}" if isinstance(verdict, str) else None
    if reason := choice.why_scalar or refusal:
        planner.note(f"Loop {choice.loop} of {block} stays scalar, since {reason}.")


def _is_outweighed(planner: Planner, site: Site[Block]) -> bool:
    """Says whether a neighbour has far more instances, as the inside of a triangle has than its diagonal."""

    def volume(block: Site[Block]) -> int:
        return math.prod(_run_length(planner, block, loop) for loop in _movable(planner, block))

    beside = (planner.block(node.name) for node in site.siblings if isinstance(node, Block) and node is not site.node)
    least = _DOMINANT * volume(site)
    return any(volume(other) > least for other in islice(beside, _MAX_NEIGHBOURS))


def _suits_neighbours(planner: Planner, site: Site[Block], name: str) -> bool:
    """Says whether a loop would also do as the innermost one of all the blocks beside a block."""
    for other in (site.sibling(position) for position in range(len(site.siblings)) if position != site.position):
        if not isinstance(other.node, Block) or other.below(Loop):
            return False
        if other.node.domain + other.node.predicate != site.node.domain + site.node.predicate:
            return False
        if other.position >= _LONG_BODY:
            continue
        neighbour = planner.block(other.node.name)
        cycles = {loop.name: _as_innermost(planner, neighbour, loop).cycles for loop in _movable(planner, neighbour)}
        if cycles[name] > 1.5 * min(cycles.values()):
            return False
    return True


def _has_many_cases(site: Site[Block]) -> bool:
    """Says whether a block's neighbours have so many domains that they are better pulled apart at once."""
    return len({node.domain for node in site.siblings if isinstance(node, Block)}) > 2 * _MAX_NEIGHBOURS


def _strip_length(planner: Planner, site: Site[Block], choice: _Innermost) -> int:
    """Returns how many iterations of a loop should move inside the others."""
    if not choice.vector or choice.crosses:
        return _STRIDED_STRIP
    target = planner.target
    loop = planner.loop(choice.loop)
    itemsize = max(access.buffer.dtype.itemsize for access in site.accesses)
    extent = planner.extent(*loop.node.axes)
    least = _STRIP_BYTES // itemsize
    if planner.footprint(loop).bytes({}) <= target.caches[1]:
        return least
    if _shares_reduction_instead(planner, site, loop):
        return extent
    share = math.ceil(extent // target.threads / least) * least
    return max(min(share, _STREAMED_STRIP_BYTES // itemsize), least)


def _shares_reduction_instead(planner: Planner, site: Site[Block], loop: Site[Loop]) -> bool:
    """Says whether threads should reduce whole rows into results of their own, rather than take a part of each row.

    Prefetching would run on from each part into the next, which is another thread's.
    """
    store, target = site.node.store, planner.target
    if not store or len(site.siblings) > 1 or planner.program.strict or not reduction_of(store):
        return False
    size = planner.extent(*loop.node.axes) * store.buffer.dtype.itemsize
    written = bound_store(site.node).target.variables
    results = planner.extent(*(axis for axis in site.axes if axis.name in written)) * store.buffer.dtype.itemsize
    if loop.node.name not in written or results > size or size > cost.room(target, 0):
        return False
    cycles = cost.work(planner, loop.node) / target.lanes("float32")
    return planner.extent(*loop.context.axes) == 1 and cost.partial_results_pay(target, cycles, size)


def _move_inward(planner: Planner, block: str, choice: _Innermost, alone: bool) -> None:
    """Makes a loop, or strips of it, the innermost one: for the block `alone`, or for its neighbours too."""
    s = planner.schedule
    name = choice.loop
    site = planner.block(block)
    loops = s.loops(block)
    inner = loops[loops.index(name) + 1 :]
    if inner:
        strip = _strip_length(planner, site, choice)
        strip = planner.pick(block, "strip", strip, filter(None, (strip // 4, strip // 2, strip * 2, strip * 4)))
        least = 2 if site.node.store else 1.5  # several stores get no partial results, so their threads need strips
        if planner.length(name) >= least * strip and not planner.counts_tiles(*loops):
            strips, name = s.split(name, strip)
            planner.assign(LoopRole.TILES, strips)
    if alone and inner and planner.options.fusion == "maximal":
        raise Declined("that would undo the fusion")
    if alone and not inner and not site.position and _has_many_cases(site):
        with planner.attempt():
            s.fission(name)
    if alone and (len(site.siblings) > 1 or inner):
        s.fission(name, around=block)
    elif any(isinstance(node, Loop) for node in site.siblings):
        raise Declined("other loops lie beside the block")
    if inner:
        s.reorder(*inner, name)
    # What its neighbours would cost under masks has not been estimated.
    if choice.vector and not statement_obstacle(planner.loop(name).node, ()):
        s.vectorize(name)
        planner.note(f"Loop {name} is vectorized.")
        _jam(planner, block)
    planner.finish(*(other.node.name for other in planner.loop(name).below(Block)))


def _jam(planner: Planner, block: str) -> None:
    """Unrolls the next loop out into a vector loop, where that keeps what it accumulates in registers."""
    site = planner.block(block)
    loops, count = site.loops, planner.options.tiles.unroll
    if len(loops) < 2 or planner.counts_tiles(loops[-2].name) or loops[-2].kind != "serial":
        return
    if len(loops[-2].body) > 1 and _rows_at_once(planner, site) == 1:
        return
    outer, vector = loops[-2].name, loops[-1].name
    if count is None:
        count = planner.pick(block, "jam", _jam_factor(planner, site), (1, 2, 4, 8))
    if count > 1:
        with planner.attempt(f"Unrolling loop {outer} into loop {vector}"):
            _, jammed = planner.schedule.split(outer, count)
            planner.schedule.unroll(jammed)
            planner.schedule.reorder(vector, jammed)
            planner.note(f"{count} iterations of loop {outer} are unrolled into loop {vector}.")


def _jam_factor(planner: Planner, site: Site[Block]) -> int:
    """Returns how many iterations of the loop around a vector loop should share the load and the store of a result."""
    *_, outer, vector = site.loops
    target = planner.target
    both = {outer.name, vector.name}
    found = planner.loop(vector.name).accesses
    if any(variables_of(access.indices) & both != {vector.name} for access in found if access.write):
        return _rows_at_once(planner, site)
    limits = [c for c in site.inside.conditions if outer.name in c.variables]
    if any(vector.name in c.variables or (isinstance(c, Constraint) and c.equality) for c in limits):
        return 1
    factor = cost.jam_factor(target)
    extent = planner.extent(*outer.axes)
    streams = {access.element for access in found if variables_of(access.indices) >= both}
    if len(streams) == 1 and extent >= _LONG_JAM * factor:
        (stream,) = streams
        stride = planner.stride(stream, outer.name) * stream.dtype.itemsize
        if not cost.runs_conflict(target.levels[0], 2 * factor + 1, stride):
            return 2 * factor
    is_strip = extent == factor and len(site.loops) > 2 and planner.counts_tiles(site.loops[-3].name)
    return factor if extent >= 2 * factor or is_strip else 1


def _rows_at_once(planner: Planner, site: Site[Block]) -> int:
    """Returns how many long rows to reduce side by side. Several streams arrive from far memory faster than one."""
    *_, outer, vector = site.loops
    target, block = planner.target, site.node
    count = target.registers // (2 * CHAINS)
    if not block.store or block.domain or len(vector.body) > 1 or len(find(Loop, outer)) > 2:
        return 1
    if bound_store(block).target.variables & {outer.name, vector.name} != {outer.name}:
        return 1
    row_bytes = planner.footprint(planner.loop(vector.name)).bytes({})
    is_far = planner.footprint(planner.loop(site.loops[0].name)).bytes({}) > target.caches[1] * target.workers
    has_tasks = planner.extent(*site.axes[:-1]) >= count * cost.wanted_tasks(target)
    is_light = cost.instruction_count(target, block) <= _LIGHT_TERM
    is_long = row_bytes >= PAGE_BYTES and planner.extent(*outer.axes) >= count
    return count if is_light and is_far and has_tasks and is_long else 1


def _inner_wavefront(planner: Planner, outer: str, inner: str) -> None:
    """Runs a tile by diagonals, whose iterations do not wait for each other."""
    s = planner.schedule
    for factor in 1, 2, 3:
        with planner.attempt() as outcome:
            s.skew(inner, by=outer, factor=factor)
            s.reorder(inner, outer)
            if is_recurrence(planner.loop(outer).accesses, outer, planner.program.strict):
                raise Declined("the diagonal still waits")
        if not outcome.refusal:
            planner.finish(*(site.node.name for site in planner.loop(outer).below(Block)))
            planner.note(f"Loops {outer} and {inner} run by diagonals, so that iterations overlap.")
            return
