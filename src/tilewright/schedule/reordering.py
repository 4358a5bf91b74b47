"""Defines the primitives that change the order in which instances run. Each is checked against the dependences."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from itertools import pairwise

from tilewright.analysis.dependences import Conflict, pairs, pairs_across, violation
from tilewright.analysis.messages import reversal_text
from tilewright.errors import ScheduleError
from tilewright.ir.accesses import Access
from tilewright.ir.bounds import ranges_of, simplify
from tilewright.ir.conditions import unproven
from tilewright.ir.expr import can_fail, in_range
from tilewright.ir.index import ONE, ZERO, Index, greatest, index, least
from tilewright.ir.names import Names
from tilewright.ir.nests import axes_of, guarded, perfect_nest
from tilewright.ir.program import Program
from tilewright.ir.sections import shared_buffers
from tilewright.ir.sites import Site, named
from tilewright.ir.stmt import Axis, Block, Body, If, Loop, Stmt, are_independent, jumps_out
from tilewright.schedule.edits import distribute, hoist_declaration, make_perfect_nest, make_rectangular, substituted
from tilewright.schedule.handles import find_block, find_loop, movable_loop, refusal, require_movable
from tilewright.schedule.loop_ranges import find_linear_loop, shift, skew, split
from tilewright.schedule.steps import ScheduleState, primitive

_MAX_ADVISED = 4
"""The largest skew or shift that a refusal tries for its advice."""


def _listed(names: Sequence[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else "".join(names)


def reorder(program: Program, *loops: str) -> tuple[Program, None]:
    """Puts loops of one nest in the given order. Those between them stay where they are.

    Statements that lie between the loops first get loops of their own, as by `fission`.

    Before:
        for i in range(4):
            for j in range(6):
                Y[j, i] = X[j, i]

    After s.reorder("j", "i"):
        for j in range(6):
            for i in range(4):
                Y[j, i] = X[j, i]  # Y
    """
    outcome = _reordered(program, loops)
    if isinstance(outcome, Program):
        return outcome, None
    site, names, conflict = outcome
    raise refusal(
        f"reorder loops {_listed(names)}", site, reversal_text(conflict), _skew_advice(program, loops, names, conflict)
    )


def _reordered(program: Program, loops: Sequence[str]) -> Program | tuple[Site[Loop], list[str], Conflict]:
    action = f"reorder loops {_listed(list(map(str, loops)))}"
    wanted = [movable_loop(program, loop, action) for loop in loops]
    names = [site.node.name for site in wanted]
    current = [site.node.name for site in sorted(wanted, key=lambda site: len(site.path))]
    if len(set(names)) < len(names):
        raise refusal(action, wanted[0], "A loop is named twice.")
    if wanted and not set(current[:-1]) <= {loop.name for loop in find_loop(program, current[-1]).loops}:
        raise refusal(action, wanted[0], "They are not nested in each other within one block.")
    moved = [old for old, new in zip(current, names, strict=True) if old != new]
    if not moved:
        return program
    program = make_perfect_nest(program, lambda changed: find_loop(changed, moved[-1]), moved[0], action)
    chain = [loop.name for loop in perfect_nest(find_loop(program, moved[0]).node)[0]]
    chain = chain[: chain.index(moved[-1]) + 1]
    order = [dict(zip(current, names, strict=True)).get(name, name) for name in chain]
    for name in chain:
        program = make_rectangular(program, name, action)
    # A temporary stays where it is if the same loops will be around it. Otherwise it moves out until they are.
    for depth in reversed(range(1, len(chain))):
        if set(chain[:depth]) != set(order[:depth]):
            for buffer in find_loop(program, chain[depth - 1]).node.temporaries:
                program = hoist_declaration(program, chain[depth - 1], buffer.name, action)
    site = find_loop(program, chain[0])
    old = perfect_nest(site.node)[0][: len(chain)]
    new = [old[chain.index(name)] for name in order]
    start = len(site.context.time)
    stop = start + len(axes_of(old)) + len(old) - 1
    counters = [index(axis.name) for axis in axes_of(new)]
    candidates = pairs_across(site.accesses, len(site.context.axes), [axis.name for axis in axes_of(old)])
    if conflict := violation(candidates, lambda a: (*counters, *a.context.time[stop:]), program.strict):
        return site, current, conflict
    body: Body = old[-1].body
    for loop, place in zip(new[::-1], old[::-1], strict=True):
        body = (replace(loop, body=body, temporaries=place.temporaries),)
    return site.replaced(*body)


def _skew_advice(program: Program, wanted: Sequence[str], current: Sequence[str], conflict: Conflict) -> str:
    forward = next((name for name in current if conflict.distance(name) > 0), None)
    backward = next((name for name in wanted if conflict.distance(name) < 0), None)
    if not forward or not backward:
        return ""
    for factor in range(1, _MAX_ADVISED + 1):
        with suppress(ScheduleError):
            if isinstance(_reordered(skew(program, backward, forward, factor)[0], wanted), Program):
                return f'Try s.skew("{backward}", by="{forward}", factor={factor}) before reordering.'
    return ""


def tile(program: Program, loops: Sequence[str], sizes: Sequence[int]) -> tuple[Program, tuple[tuple[str, ...], ...]]:
    """Splits each loop by its size, and moves the outer loops outside the inner. Returns (outer, inner) loops.

    Before:
        for i in range(8):
            for j in range(8):
                Y[i, j] = X[j]

    After s.tile(["i", "j"], [2, 4]):
        for i_outer in range(4):
            for j_outer in range(2):
                for i_inner in range(2):
                    for j_inner in range(4):
                        Y[2 * i_outer + i_inner, 4 * j_outer + j_inner] = X[4 * j_outer + j_inner]  # Y
    """
    if not isinstance(loops, list | tuple) or not isinstance(sizes, list | tuple) or not 0 < len(loops) == len(sizes):
        raise ScheduleError(f"tile takes a list of loops and a size for each, but got {loops!r} and {sizes!r}")
    pairs = []
    for loop, size in zip(loops, sizes, strict=True):
        program, pair = split(program, loop, size)
        pairs.append(pair)
    outer, inner = zip(*pairs, strict=True)
    return reorder(program, *outer, *inner)[0], (outer, inner)


def reverse(program: Program, loop: str) -> tuple[Program, str]:
    """Runs a loop's iterations backwards. Returns the loop.

    Before:
        for i in range(8):
            Y[i] = X[i]

    After s.reverse("i"):
        for i in range(8):
            Y[7 - i] = X[7 - i]  # Y
    """
    action = f"reverse loop {loop}"
    site, node = find_linear_loop(program, loop, action)
    site = find_loop(site.replaced(node), node.name)
    axis = node.axes[0]
    start = len(site.context.time)
    mirror = {axis.name: axis.start + axis.stop - 1 - index(axis.name)}

    def retime(access: Access) -> Sequence[Index]:
        return -index(axis.name), *access.context.time[start + 1 :]

    if conflict := violation(pairs_across(site.accesses, len(site.context.axes), [axis.name]), retime, program.strict):
        raise refusal(action, site, reversal_text(conflict))
    return site.replaced(replace(node, body=substituted(node.body, mirror))), node.name


def fission(program: Program, loop: str, around: str | None = None) -> tuple[Program, tuple[str, ...]]:
    """Gives each statement in a loop a loop of its own, and returns these.

    With the block `around`, that block ends up alone in a perfect nest of `loop` and the loops between, which keep
    their names. A temporary that several parts use gets an element for each iteration.

    Before:
        for i in range(8):
            t = X[i] / 3
            Y[i] = t
            Z[i] = t

    After s.fission("i"):
        t = tw.alloc((8,), "float32")
        for i in range(8):
            t[i] = X[i] / 3.0  # t
        for i_1 in range(8):
            Y[i_1] = t[i_1]  # Y
        for i_2 in range(8):
            Z[i_2] = t[i_2]  # Z
    """
    action = f"distribute loop {loop}"
    site = movable_loop(program, loop, action)
    if around is None and len(site.node.body) < 2:
        return program, (site.node.name,)
    if around is None:
        program, names = distribute(program, loop, [[n] for n in range(len(site.node.body))], 0, action)
        return program, tuple(names)
    if all(outer is not site.node for outer in find_block(program, around).loops):
        raise refusal(action, site, f"It is not one of the loops around block {around}.")
    program = make_perfect_nest(program, lambda changed: find_block(changed, around), loop, action)
    after = find_loop(program, loop).siblings
    parts = after[site.position : len(after) - len(site.siblings) + site.position + 1]
    return program, tuple(part.name for part in parts if isinstance(part, Loop))


def move_before(program: Program, loop: str, other: str) -> tuple[Program, None]:
    """Moves a loop or a block before an earlier one beside it, past statements that it shares no written buffer with.

    Before:
        for i in range(8):
            Y[i] = X[i]
        for j in range(8):
            Z[j] = X[j]

    After s.move_before("j", "i"):
        for j in range(8):
            Z[j] = X[j]  # Z
        for i in range(8):
            Y[i] = X[i]  # Y
    """
    action = f"move {loop} before {other}"
    site, first = _loop_or_block(program, loop), _loop_or_block(program, other)
    require_movable(site, action)
    passed = site.siblings[first.position : site.position]
    if not passed or passed[0] is not first.node:
        raise refusal(action, site, f"{other} must come before it, in the same body.")
    if jumps_out(*passed) or (can_fail(site.node) and can_fail(*passed)):
        raise refusal(action, site, "A statement between them may jump past it, or fail first.")
    if not are_independent([site.node], passed):
        raise refusal(action, site, "It uses a buffer that the statements between them write, or the reverse.")
    return first.replaced(site.node, *passed, count=len(passed) + 1), None


def _loop_or_block(program: Program, name: str) -> Site[Stmt]:
    block = named(program, Block, name)
    return block if block and not named(program, Loop, name) else find_loop(program, name)


def add_unit_loop(program: Program, first: str, last: str, in_branch: bool = False) -> tuple[Program, str]:
    """Puts a loop of one iteration around the outermost statements from one block to another, and returns it.

    Such a loop can be bound to a GPU's blocks, which makes one kernel of these statements. With `in_branch`, the
    loop goes inside the branches that hold both blocks.

    Before:
        Y[0] = X[0]
        for i in range(8):
            Z[i] = Y[0]

    After s.add_unit_loop("Y", "Z"):
        for once in range(1):
            Y[0] = X[0]  # Y
            for i in range(8):
                Z[i] = Y[0]  # Z
    """
    levels = zip(*(find_block(program, name).path for name in (first, last)), strict=False)
    start, end = next(pair for pair in levels if not (in_branch and _is_one_branch(*pair)))
    body = start.siblings[start.position : end.position + 1] if start.siblings is end.siblings else ()
    if not body:
        raise refusal(f"put a loop around blocks {first} to {last}", end, f"Block {last} comes before block {first}.")
    axis = Axis(Names(program).value("once"), ZERO, ONE)
    return start.replaced(Loop((axis,), body, origin=body[0].origin), count=len(body)), axis.name


def _is_one_branch(first: Site[Stmt], second: Site[Stmt]) -> bool:
    return first.node is second.node and isinstance(first.node, If)


def merge(program: Program, first: str, second: str, *others: str) -> tuple[Program, str]:
    """Makes adjacent loops one, which has the first one's name and covers all their ranges.

    Before:
        for i in range(8):
            Y[i] = X[i]
        for j in range(1, 8):
            Z[j] = Y[j - 1]

    After s.merge("i", "j"):
        for i in range(8):
            Y[i] = X[i]  # Y
            if i >= 1:
                Z[i] = Y[i - 1]  # Z
    """
    outcome = _merged(program, first, second, *others)
    if isinstance(outcome, Program):
        return outcome, find_loop(program, first).node.name
    advice = "" if others else _shift_advice(program, first, second)
    action = f"merge loops {_listed((first, second, *others))}"
    raise refusal(action, find_loop(program, second), reversal_text(outcome), advice)


def _shift_advice(program: Program, first: str, second: str) -> str:
    for amount in range(1, _MAX_ADVISED + 1):
        if isinstance(_merged(shift(program, second, amount)[0], first, second), Program):
            return f'Try s.shift("{second}", {amount}) before merging.'
    return ""


def _merged(program: Program, *loops: str) -> Program | Conflict:
    action = f"merge loops {_listed(loops)}"
    names = [find_loop(program, name).node.name for name in loops]
    for name in names:
        site, node = find_linear_loop(program, name, action)
        program = program if node is site.node else site.replaced(node)
    parts = [find_loop(program, name) for name in names]
    for one, other in pairwise(parts):
        if one.siblings[one.position + 1 : one.position + 2] != (other.node,):
            raise refusal(action, other, f"Loop {other.node.name} does not come directly after loop {one.node.name}.")
    merged = parts[0].replaced(_joined(parts), count=len(parts))
    # Many loops have too many pairs of statements to compare, and usually no element that two iterations share.
    if len(parts) > 2:
        site = find_loop(merged, names[0])
        if not any(pairs_across(site.accesses, len(site.context.axes), names[:1])):
            return merged
    return _merge_conflict(parts) or merged


def _merge_conflict(parts: Sequence[Site[Loop]]) -> Conflict | None:
    context = parts[0].context
    depth = len(context.time)

    def retime(access: Access) -> Sequence[Index]:
        time = access.context.time
        return time[depth], time[depth - 1], *time[depth + 1 :]

    shared = shared_buffers([(part.node,) for part in parts])
    found = (access for part in parts for access in part.accesses if access.buffer.name in shared)
    candidates = pairs(found, len(context.axes), lambda access: access.context.time[depth - 1])
    return violation(candidates, retime, parts[0].program.strict)


def _joined(parts: Sequence[Site[Loop]]) -> Loop:
    """Builds one loop over the ranges of all the parts, in which each body runs in its own range."""
    loops = [part.node for part in parts]
    context = parts[0].context
    axes = axes_of(loops)
    name = loops[0].name
    start, stop = reduce(least, (own.start for own in axes)), reduce(greatest, (own.stop for own in axes))
    axis = simplify(Axis(name, start, stop), context.ranges)
    ranges = {**context.ranges, **ranges_of([axis])}
    body: Body = ()
    for own, loop in zip(axes, loops, strict=True):
        inside = unproven(in_range(index(name), own.start, own.stop), ranges)
        body += guarded(substituted(loop.body, {own.name: index(name)}), inside)
    temporaries = tuple(buffer for loop in loops for buffer in loop.temporaries)
    return replace(loops[0], axes=(axis,), body=body, temporaries=temporaries)


class ReorderingSteps(ScheduleState):
    """The methods of `Schedule` that change the order in which instances run."""

    reorder = primitive(reorder)
    tile = primitive(tile)
    reverse = primitive(reverse)
    fission = primitive(fission)
    merge = primitive(merge)
    add_unit_loop = primitive(add_unit_loop)
    move_before = primitive(move_before)
