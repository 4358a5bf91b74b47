"""Primitives that take a reduction apart."""

from dataclasses import replace

from tilewright.analysis.kinds import with_kinds
from tilewright.ir.buffer import Buffer
from tilewright.ir.expr import Load, Op, can_fail
from tilewright.ir.index import index
from tilewright.ir.inits import from_anchor, reducing_variables, with_init
from tilewright.ir.names import Names
from tilewright.ir.nests import axes_of, has_data_bounds, nest, perfect_nest
from tilewright.ir.node import find, rewrite
from tilewright.ir.program import Program
from tilewright.ir.reductions import keeps_order, reduction_of
from tilewright.ir.sites import Site, sites
from tilewright.ir.stmt import Block, Loop, Store, read_by, touched_by, written_by
from tilewright.ir.substitute import bound_store
from tilewright.schedule.edits import (
    bind_all_to_loops,
    bind_to_loops,
    blocks_in_scope,
    decompose_inits,
    make_perfect_nest,
    make_rectangular,
)
from tilewright.schedule.handles import find_block, find_loop, movable_loop, refusal, require_movable
from tilewright.schedule.steps import ScheduleState, primitive


def decompose_reduction(program: Program, block: str, loop: str | None = None) -> tuple[Program, str]:
    """Makes a block's init a block of its own, before the outermost reducing loop or before `loop`. Returns it.

    Before:
        for i in range(4):
            Y[i] = 0
            for k in range(6):
                Y[i] += X[i, k]

    After s.decompose_reduction("Y", "i"):
        for i_1 in range(4):
            Y[i_1] = 0.0  # Y_init
        for i in range(4):
            for k in range(6):
                Y[i] += X[i, k]  # Y
    """
    action = f"decompose block {block}"
    site = find_block(program, block)
    if not site.node.init:
        raise refusal(action, site, "It has no init.")
    outside = [outer.name for outer in site.loops[: len(site.loops) - len(from_anchor(site.node, site.loops)) + 1]]
    if loop is not None and find_loop(program, loop).node.name not in outside:
        raise refusal(action, site, f"The init must run before the reduction. It can go before: {', '.join(outside)}.")
    known = {other.node.name for other in sites(program, Block)}
    anchor = from_anchor(site.node, site.loops)[:1]
    program = decompose_inits(program, [block])
    if loop is not None:
        inner = (lambda p: find_loop(p, anchor[0].name)) if anchor else (lambda p: find_block(p, block))
        program = make_perfect_nest(program, inner, loop, action)
    return program, next(other.node.name for other in sites(program, Block) if other.node.name not in known)


def compose_reduction(program: Program, block: str) -> tuple[Program, None]:
    """Makes the nest before a reduction's own its init. That must set exactly the elements that it accumulates into.

    Before:
        for i in range(4):
            Y[i] = 0
            for k in range(6):
                Y[i] += X[i, k]

    After s.decompose_reduction("Y", "i"); s.compose_reduction("Y"):
        for i in range(4):
            for k in range(6):
                Y[i] += X[i, k]  # Y, init 0.0
    """
    action = f"give block {block} an init"
    site = find_block(program, block)
    for root in (outer for outer in site.scope[::-1] if isinstance(outer.node, Loop) and outer.position):
        require_movable(root, action)
        nests = (bind_all_to_loops(node, root.axes) for node in (root.siblings[root.position - 1], root.node))
        setting, updating = (rewrite(node, lambda n: with_kinds(n) if isinstance(n, Block) else n) for node in nests)
        is_plain = all(
            len(loop.axes) == 1 and loop.kind == "serial" and not loop.temporaries and not has_data_bounds(loop)
            for loop in find(Loop, setting, updating)
        )
        is_safe = is_plain and not can_fail(setting) and perfect_nest(root.node)[1] == (site.node,)
        if is_safe and (folded := with_init(setting, updating)):
            named = rewrite(folded, lambda node: replace(node, name=block) if isinstance(node, Block) else node)
            return root.sibling(root.position - 1).replaced(named, count=2), None
        break
    raise refusal(action, site, "It must be alone in serial loops, after a nest that sets just what it updates.")


def rfactor(program: Program, loop: str, block: str | None = None) -> tuple[Program, str]:
    """Gives each iteration of a reducing loop a partial result, so that the loop can be parallel or vectorized.

    A second nest, which keeps the block's name, combines the partial results. Returns the block that computes them.

    Before:
        for k in range(12):
            Y[0] += X[k]

    After s.split("k", 4); s.rfactor("k_outer"):
        Y_partial = tw.alloc((3,), "float32")
        for k_outer in range(3):
            for k_inner in range(4):
                Y_partial[k_outer] += X[4 * k_outer + k_inner]  # Y_partial, init -0.0
        for k_outer_1 in range(3):
            Y[0] += Y_partial[k_outer_1]  # Y
    """
    action = f"factor the reduction over loop {loop}"
    site = movable_loop(program, loop, action)
    candidates = [
        inner for inner in blocks_in_scope(site) if block in (None, inner.node.name) and _reduces(inner, site.node)
    ]
    if len(candidates) != 1:
        raise refusal(
            action, site, f"{'Name one of the blocks that reduce' if candidates else 'No block reduces'} over it."
        )
    name = candidates[0].node.name
    outermost = _outermost(candidates[0], site)
    beside = (other.node for other in find_loop(program, outermost).below(Block) if other.node.name != name)
    if written_by(candidates[0].node) & touched_by(*beside):
        program = make_perfect_nest(program, lambda changed: find_block(changed, name), outermost, action)
    for inner in find_loop(program, outermost).below(Loop):
        program = make_rectangular(program, inner.node.name, action)
    inside = bind_to_loops(program, name)
    node = inside.node
    store = inside.node.store
    root = find_loop(inside.program, outermost)
    reduction = reduction_of(store) if store else None
    assert store and reduction
    if keeps_order(store, program.strict):
        raise refusal(action, inside, "That would reorder a floating-point reduction, which strict=True forbids.")
    if any(store.buffer in inner.node.temporaries for inner in root.below(Loop)):
        raise refusal(action, inside, f"{store.buffer.name} is declared inside the reduction.")
    names = Names(program)
    own = inside.axes[len(root.axes) :]
    factored = find_loop(program, loop).node.names
    kept = [axis for axis in own if axis.name in factored or axis.name in store.target.variables]
    gone = {axis.name for axis in own if axis not in kept}
    buffer = Buffer(
        names.value(f"{store.buffer.name}_partial"), store.buffer.dtype, tuple(axis.extent for axis in kept)
    )
    cell = Load(buffer, tuple(index(axis.name) - axis.start for axis in kept))
    combine = replace(store, value=Op(reduction.family, (store.target, cell)))
    neutral = reduction_of(combine)
    assert neutral
    partial = replace(
        node,
        name=names.block(buffer.name),
        iterators=tuple(replace(it, kind="reduce" if it.name in gone else "ordered") for it in node.iterators),
        body=(
            replace(store, buffer=buffer, indices=cell.indices, value=Op(reduction.combiner, (cell, reduction.term))),
        ),
        init=Store(buffer, cell.indices, neutral.identity),
    )
    loops = {axis.name: replace(axis, name=names.value(axis.name)) for axis in kept}
    iterators = (replace(it, binding=index(loops[it.name].name)) if it.name in loops else it for it in node.iterators)
    total = replace(
        node,
        iterators=tuple(iterator for iterator in iterators if iterator.name not in gone),
        body=(combine,),
        domain=tuple(condition for condition in node.domain if condition.variables.isdisjoint(gone)),
    )
    root = find_loop(inside.replaced(partial), outermost)
    return root.replaced(root.node, *nest(list(loops.values()), total), declaring=(buffer,)), partial.name


def _reduces(site: Site[Block], loop: Loop) -> bool:
    store = site.node.store
    if not store or not (reduction := reduction_of(store)) or store.buffer.name in read_by(reduction.term):
        return False
    inner = site.loops[site.loops.index(loop) :]
    used = bound_store(site.node).target.variables
    if site.node.init and not reducing_variables(site.node).issuperset(
        a.name for a in axes_of(inner) if a.name not in used and a.extent.constant != 1
    ):
        return False  # it starts again in each iteration
    if site.node.init and loop not in from_anchor(site.node, site.loops):
        return False
    return used.isdisjoint(loop.names) and all(store.buffer not in other.temporaries for other in inner)


def _outermost(site: Site[Block], loop: Site[Loop]) -> str:
    """Returns the outermost loop of the reduction that contains `loop`."""
    anchored = from_anchor(site.node, site.loops) if site.node.init else ()
    return anchored[0].name if loop.node.name in (axis.name for axis in axes_of(anchored)) else loop.node.name


class ReductionSteps(ScheduleState):
    """The methods of `Schedule` that restructure a reduction."""

    decompose_reduction = primitive(decompose_reduction)
    compose_reduction = primitive(compose_reduction)
    rfactor = primitive(rfactor)
