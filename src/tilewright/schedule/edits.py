"""Holds the edits of the tree that primitives are made of. Each keeps the program's results."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from tilewright.analysis.dependences import carried_dependence, determined_variables, pairs, violation
from tilewright.analysis.messages import reversal_text
from tilewright.analysis.proofs import holds
from tilewright.analysis.uninitialized import uncovered_instance
from tilewright.errors import ScheduleError
from tilewright.ir.accesses import Access
from tilewright.ir.bounds import ranges_of, simplify, size_ranges
from tilewright.ir.buffer import Buffer
from tilewright.ir.conditions import convex_parts
from tilewright.ir.expr import Load, conjuncts, is_affine
from tilewright.ir.footprint import footprint
from tilewright.ir.index import ZERO, Index, greatest, has_data, index, product
from tilewright.ir.inits import reducing_variables, separate_inits
from tilewright.ir.names import Names
from tilewright.ir.nests import bounding_axis, guarded, own_iterators, unflattened
from tilewright.ir.program import Program
from tilewright.ir.sites import Site, sites
from tilewright.ir.stmt import Axis, Block, Body, Loop, Stmt, map_bodies, temporaries_of, touched_by, variables_of
from tilewright.ir.substitute import (
    bound_conditions,
    replace_accesses,
    replace_declaration,
    substitute,
    with_leading_axes,
)
from tilewright.schedule.handles import find_block, find_loop, refusal, require_movable


def substituted(body: Body, values: dict[str, Index]) -> Body:
    """Replaces variables in each statement of a body."""
    return tuple(substitute(node, values) for node in body)


def rectangular_axis(site: Site[Stmt], axis: Axis, body: Body, action: str) -> tuple[Axis, Body]:
    """Widens an axis at a site until its bounds depend on no loop, and makes its body run only in the old range."""
    box = bounding_axis(axis, ranges_of(site.axes), size_ranges(site.program))
    if box is None:
        raise refusal(action, site, f"There is no box around the bounds of loop {axis.name}.")
    return box[0], guarded(body, box[1])


def make_rectangular(program: Program, name: str, action: str) -> Program:
    """Makes a loop's bounds independent of the loops around it."""
    site = find_loop(program, name)
    if len(site.node.axes) > 1:
        if any(axis.variables.difference(program.hints) for axis in site.node.axes):
            raise refusal(action, site, f"The bounds of the fused loop {name} depend on other loops.")
        return program
    axis, body = rectangular_axis(site, site.node.axes[0], site.node.body, action)
    return program if axis == site.node.axes[0] else site.replaced(replace(site.node, axes=(axis,), body=body))


def linearized(site: Site[Loop], action: str) -> Loop:
    """Turns a fused loop into a loop over one variable, which takes the first one's name."""
    loop = site.node
    if len(loop.axes) == 1:
        return loop
    make_rectangular(site.program, loop.name, action)
    ranges = size_ranges(site.program)
    extents = [simplify(greatest(axis.extent, 0), ranges) for axis in loop.axes]
    axes = [replace(axis, stop=axis.start + extent) for axis, extent in zip(loop.axes, extents, strict=True)]
    values = unflattened(axes, index(loop.name))
    return replace(loop, axes=(Axis(loop.name, ZERO, product(extents)),), body=substituted(loop.body, values))


def bound_to_loops(block: Block, axes: Sequence[Axis]) -> Block:
    """Gives a block one iterator for each enclosing axis. Its predicate becomes part of its domain."""
    iterators = own_iterators(axes)
    if not block.predicate and [replace(it, kind="ordered") for it in block.iterators] == list(iterators):
        return block
    reducing = reducing_variables(block)
    values = block.bindings
    return replace(
        block,
        iterators=tuple(replace(it, kind="reduce") if it.name in reducing else it for it in iterators),
        body=substituted(block.body, values),
        domain=conjuncts(*bound_conditions(block)),
        predicate=(),
        init=block.init and substitute(block.init, values),
    )


def bind_all_to_loops(node: Any, axes: Sequence[Axis], deep: bool = False, test: Callable[[Block], bool] = bool) -> Any:
    """Gives the blocks that pass a test one iterator for each enclosing loop, and if `deep` those inside them."""
    if isinstance(node, Loop):
        axes = [*axes, *node.axes]
    elif isinstance(node, Block) and (node.iterators or axes):
        if not test(node):
            return node
        node = bound_to_loops(node, axes)
        if not deep:
            return node
    return map_bodies(node, lambda body: tuple(bind_all_to_loops(child, axes, deep, test) for child in body))


def bind_to_loops(program: Program, name: str) -> Site[Block]:
    """Gives the block of this name one iterator for each enclosing loop, and returns its new site."""
    site = find_block(program, name)
    return find_block(site.replaced(bound_to_loops(site.node, site.axes)), name)


def drop_implied_conditions(program: Program, loop: str) -> Program:
    """Drops the conditions that others imply from the blocks of a loop, which must be bound one to one."""
    for name in [site.node.name for site in blocks_in_scope(find_loop(program, loop)) if not site.node.init]:
        site = find_block(program, name)
        kept = list(conjuncts(*map(convex_parts, site.node.domain)))
        for condition in list(kept):
            if holds(condition, site.context.ranges, (other for other in kept if other is not condition)):
                kept.remove(condition)
        program = site.replaced(replace(site.node, domain=tuple(kept)))
    return program


def decompose_inits(program: Program, blocks: Iterable[str]) -> Program:
    """Makes the inits of some blocks blocks of their own."""
    for name in blocks:
        program = separate_inits(program, Names(program), name)
    return program


def without_inits(site: Site[Loop]) -> Site[Loop]:
    """Makes all inits in a loop blocks of their own, and returns the loop's new site."""
    blocks = [inner.node.name for inner in blocks_in_scope(site) if inner.node.init]
    return find_loop(decompose_inits(site.program, blocks), site.node.name)


def expand_temporary(site: Site[Loop], buffer: Buffer, axes: Sequence[Axis], action: str) -> tuple[Loop, Buffer]:
    """Removes a temporary's declaration from a loop, and gives it a leading axis for each of `axes`.

    This is known as array expansion. It returns the loop and the wider buffer, which is still to be declared.
    """
    if any(axis.variables.difference(site.program.hints) for axis in axes):
        raise refusal(action, site, f"{buffer.name} would need a copy for each iteration of a loop that is not a box.")
    count = len(axes)
    layout = buffer.layout and with_leading_axes(count, buffer.layout, len(buffer.shape))
    alignment = tuple((axis + count, factor, offset) for axis, factor, offset in buffer.alignment)
    wide = replace(buffer, shape=(*(axis.extent for axis in axes), *buffer.shape), layout=layout, alignment=alignment)
    loop: Loop = bind_all_to_loops(site.node, site.axes, True, lambda block: buffer.name in touched_by(block))
    position = tuple(index(axis.name) - axis.start for axis in axes)
    loop = replace_accesses(loop, buffer.name, lambda indices: Load(wide, position + indices))
    return replace(loop, temporaries=tuple(other for other in loop.temporaries if other != buffer)), wide


def shrink_to_footprint(program: Program, name: str) -> Program:
    """Cuts the shape of a loop's temporary down to the box that one iteration uses, unless it has a layout."""
    buffer = program.buffers[name]
    owners = sites(program, Loop, lambda loop: buffer in loop.temporaries)
    if buffer.layout or not owners or not (uses := owners[0].uses({name})):
        return program
    site = owners[0]
    spans = footprint(uses, site.inside.ranges)
    lows = [ZERO if span.extent == extent else span.low for span, extent in zip(spans, buffer.shape, strict=True)]
    small = replace(buffer, shape=tuple(span.extent for span in spans))
    if small == buffer or any(map(has_data, lows)):
        return program
    loop: Loop = bind_all_to_loops(site.node, site.axes, True, lambda block: name in touched_by(block))
    loop = replace_accesses(loop, name, lambda indices: Load(small, tuple(map(Index.__sub__, indices, lows))))
    return site.replaced(replace_declaration(loop, name, small))


def hoist_declaration(program: Program, loop: str, name: str, action: str) -> Program:
    """Declares a temporary of a loop outside that loop, with room for each iteration's copy.

    Iterations that use different elements anyway need no further axis.
    """
    site = find_loop(make_rectangular(program, loop, action), loop)
    uses = site.uses({name})
    common = [values[0] for values in zip(*(access.indices for access in uses), strict=True) if len(set(values)) == 1]
    apart = {value.name for value in common}
    for context in (access.context for access in uses[:1]):
        inner = context.names[len(site.context.axes) :]
        apart.update(determined_variables(common, context.ranges, (), inner) & variables_of(common))
    node, wide = expand_temporary(
        site, program.buffers[name], [a for a in site.node.axes if a.name not in apart], action
    )
    return site.replaced(node, declaring=(wide,))


def move_declaration(program: Program, name: str, loop: str) -> Program:
    """Moves the declaration of a temporary into a loop, without checking that this is legal."""
    buffer = program.buffers[name]
    site = find_loop(replace_declaration(program, name), loop)
    return site.replaced(replace(site.node, temporaries=(*site.node.temporaries, buffer)))


def sink_declaration(program: Program, name: str, loop: str) -> Program | None:
    """Moves the declaration of a temporary into a loop, or returns None if a value passes between its iterations."""
    site = find_loop(program, loop)
    buffer = program.buffers[name]
    inside = site.inside
    if buffer in program.arguments or name in touched_by(site.replaced()):
        return None
    depth = inside.private_depth(name)
    if buffer in temporaries_of(*site.node.body):
        return None
    if depth is None and any(isinstance(outer.node, Block) and outer.node.iterators for outer in site.path):
        return None
    own = site.uses({name})
    if carried_dependence(own, depth or 0, inside.names[depth or 0 :]):
        certain = [access for access in own if access.write and access.exact]
        reads = (access for access in own if not access.write)
        if any(
            not all(map(is_affine, r.indices)) or uncovered_instance(r, certain, {}, len(inside.axes)) is not None
            for r in reads
        ):
            return None
    return move_declaration(program, name, loop)


def distribute(
    program: Program, name: str, parts: Sequence[Sequence[int]], keep: int, action: str
) -> tuple[Program, list[str]]:
    """Gives each part of a loop's body, a list of positions, a loop of its own. Part `keep` keeps the name."""
    site = find_loop(program, name)
    require_movable(site, action)
    depth = len(site.context.time)
    rank = {position: n for n, part in enumerate(parts) for position in part}

    runs = list(accumulate(rank[position] != rank.get(position - 1) for position in range(len(rank))))

    def position_of(access: Access) -> int:
        return access.context.time[depth + len(site.node.axes)].offset

    def retime(access: Access) -> Sequence[Index]:
        return index(rank[position_of(access)]), *access.context.time[depth:]

    def body_of(part: Sequence[int]) -> Body:
        return tuple(site.node.body[position] for position in part)

    candidates = pairs(site.accesses, len(site.context.axes), lambda access: runs[position_of(access)])
    parted = (pair for pair in candidates if rank[position_of(pair.first)] != rank[position_of(pair.second)])
    if conflict := violation(parted, retime, program.strict):
        raise refusal(action, site, reversal_text(conflict))
    users = Counter(used for part in parts for used in touched_by(*body_of(part)))
    for buffer in site.node.temporaries:
        if users[buffer.name] > 1:
            program = hoist_declaration(program, name, buffer.name, action)
    site = find_loop(program, name)
    names = Names(program)
    loops = []
    for n, part in enumerate(parts):
        body = body_of(part)
        used = touched_by(*body_of(part))
        new = {old: old if n == keep else names.value(old) for old in site.node.names}
        values = {old: index(fresh) for old, fresh in new.items()}
        axes = tuple(replace(substitute(axis, values), name=new[axis.name]) for axis in site.node.axes)
        temporaries = tuple(buffer for buffer in site.node.temporaries if buffer.name in used)
        loops.append(replace(site.node, axes=axes, body=substituted(body, values), temporaries=temporaries))
    return site.replaced(*loops), [loop.name for loop in loops]


def make_perfect_nest(
    program: Program, locate: Callable[[Program], Site[Stmt]], outermost: str, action: str
) -> Program:
    """Makes the loops from `outermost` down to a statement a perfect nest, by giving all else loops of its own."""
    while True:
        path = locate(program).scope
        start = next(n for n, site in enumerate(path) if isinstance(site.node, Loop) and outermost in site.node.names)
        if not all(isinstance(site.node, Loop) for site in path[start:-1]):
            raise refusal(action, path[-1], "A branch or a while loop lies between the loops.")
        crowded = next((site for site in path[:start:-1] if len(site.siblings) > 1), None)
        if crowded is None or crowded.parent is None or not isinstance(crowded.parent.node, Loop):
            return program
        program = _set_apart(program, crowded.parent.node, crowded.position, action)


def _set_apart(program: Program, loop: Loop, position: int, action: str) -> Program:
    """Gives one statement the loop to itself: in its place if possible, and otherwise after or before the others."""
    own = [position]
    before = list(range(position))
    after = list(range(position + 1, len(loop.body)))
    refusals = []
    for parts in [before, own, after], [before + after, own], [own, before + after]:
        filled = [part for part in parts if part]
        try:
            return distribute(program, loop.name, filled, filled.index(own), action)[0]
        except ScheduleError as error:
            refusals.append(error)
    raise refusals[0]


def blocks_in_scope(site: Site[Stmt]) -> list[Site[Block]]:
    """Lists the blocks at or under a site that are bound to the loops of its scope."""
    return [block for block in site.below(Block) if block.scope[0].node is site.scope[0].node]


def common_path(first: Site[Stmt], second: Site[Stmt]) -> int:
    """Counts the statements that lie around both of two sites."""
    pairs = zip(first.path[:-1], second.path[:-1], strict=False)
    return next(
        (n for n, (a, b) in enumerate(pairs) if a.node is not b.node), min(len(first.path), len(second.path)) - 1
    )
