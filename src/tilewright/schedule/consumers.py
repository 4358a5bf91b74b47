"""Primitives that move a consumer to where its input is produced."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.analysis.bindings import instance_problem
from tilewright.analysis.dependences import pairs, precedes
from tilewright.analysis.kinds import with_kinds
from tilewright.analysis.messages import conflict_text
from tilewright.ir.bounds import Ranges, ranges_of, simplify
from tilewright.ir.conditions import unproven
from tilewright.ir.expr import Load, equal, in_range
from tilewright.ir.index import ZERO, Index, has_data, index
from tilewright.ir.names import Names
from tilewright.ir.nests import nest
from tilewright.ir.node import find
from tilewright.ir.program import Program
from tilewright.ir.sites import Site, sites
from tilewright.ir.stmt import Axis, Block, Loop, Stmt, read_by, variables_of, written_by
from tilewright.ir.substitute import substitute
from tilewright.schedule.edits import blocks_in_scope, bound_to_loops, common_path, make_perfect_nest, sink_declaration
from tilewright.schedule.handles import find_block, find_loop, movable_loop, refusal, require_movable
from tilewright.schedule.producers import compute_inline
from tilewright.schedule.steps import ScheduleState, primitive


def reverse_compute_at(program: Program, block: str, loop: str) -> tuple[Program, None]:
    """Runs a consumer, in each iteration of its producer's loop, on the elements that the iteration finishes.

    A temporary that only passes values within an iteration is then declared in that loop.

    Before:
        T = np.empty(8, np.float32)
        for i in range(8):
            T[i] = X[i] * X[i]
        for j in range(8):
            Y[j] = T[j] + 1

    After s.split("i", 4); s.reverse_compute_at("Y", "i_outer"):
        for i_outer in range(2):
            T = tw.alloc((8,), "float32")
            for i_inner in range(4):
                T[4 * i_outer + i_inner] = X[4 * i_outer + i_inner] * X[4 * i_outer + i_inner]  # T
            for i_inner_1 in range(4):
                Y[4 * i_outer + i_inner_1] = T[4 * i_outer + i_inner_1] + 1.0  # Y
    """
    action = f"compute block {block} at loop {loop}"
    program = _alone(program, block, loop, action)
    site = find_loop(program, loop)
    consumer = find_block(program, block)
    shared = common_path(site, consumer)
    root = site.path[shared]
    old = consumer.path[shared]
    producers = [inner for inner in blocks_in_scope(site) if written_by(inner.node) & read_by(consumer.node)]
    if not producers:
        raise refusal(action, consumer, "It reads nothing that the loop writes.")
    if problem := instance_problem(consumer, complete=True):
        raise refusal(action, consumer, f"It is already computed in parts: it {problem}.")
    if any(it.binding.variables & set(root.context.names) and not it.binding.name for it in consumer.node.iterators):
        # Each iterator has to belong either to the shared loops or to the block's own.
        consumer = find_block(consumer.replaced(with_kinds(bound_to_loops(consumer.node, consumer.axes))), block)
    moved = _following(consumer, producers[-1], site, root, action)
    site = find_loop(old.replaced(), loop)
    program = site.replaced(replace(site.node, body=(*site.node.body, moved)))
    if problem := instance_problem(find_block(program, block), complete=True):
        raise refusal(action, consumer, f"Afterwards, it {problem}.")
    root = find_loop(program, loop).path[shared]
    found = [access for n in range(root.position, old.position) for access in root.sibling(n).accesses]
    level = len(root.context.blocks)
    for pair in pairs(found, len(root.context.axes)):
        first, second = pair.first.context, pair.second.context
        mine, theirs = ([b.name for b in side.blocks[level : level + 1]] == [block] for side in (first, second))
        overtakes = mine and not theirs and not pair.commutes(program.strict)
        if overtakes and (conflict := pair.conflict(precedes(first.time, pair.primed_time(second.time)))):
            raise refusal(action, consumer, f"{conflict_text(conflict)}, in that order; it is now the other way round.")
    for name in sorted(written_by(producers[-1].node) & read_by(consumer.node)):
        program = sink_declaration(program, name, loop) or program
    return program, None


def _alone(program: Program, block: str, loop: str, action: str) -> Program:
    """Gives a block loops of its own, and checks that they come after a loop."""
    site = movable_loop(program, loop, action)
    consumer = find_block(program, block)
    require_movable(consumer, action)
    shared = common_path(site, consumer)
    root = site.path[shared]
    own = consumer.path[shared]
    only_loops = all(isinstance(s.node, Loop) for s in (*site.path[shared:], *consumer.path[shared:-1]))
    if not only_loops or own.branch != root.branch or own.position <= root.position:
        raise refusal(action, consumer, "It must come after the loop, in the same block and branch.")
    for position in range(root.position, own.position + 1):
        require_movable(root.sibling(position), action)
    if isinstance(own.node, Loop):
        program = make_perfect_nest(program, lambda changed: find_block(changed, block), own.node.name, action)
    if private := [
        b.name for s in find_block(program, block).path[shared:-1] for b in getattr(s.node, "temporaries", ())
    ]:
        raise refusal(action, consumer, f"Its own loops declare {private[0]}.")
    return program


def _following(consumer: Site[Block], producer: Site[Block], site: Site[Loop], root: Site[Stmt], action: str) -> Stmt:
    """Binds a consumer so that it reads what the producer has just written, in copies of the producer's loops."""
    block = consumer.node
    store = producer.node.store
    outer = root.context.ranges.keys()
    bindings = {name: value for name, value in block.bindings.items() if value.variables <= outer}
    kinds = {it.name: it.kind for it in block.iterators if it.name not in bindings and it.extent.constant != 1}
    if store is None or any(map(has_data, store.indices)):
        raise refusal(action, producer, "The producer must be a single store with affine indices.")
    if "ordered" in kinds.values() or any(
        block.bindings[name].variables & (outer - {*root.context.sizes}) for name in kinds
    ):
        raise refusal(action, consumer, "Its instances depend on each other's order, or on the shared loops.")
    inner = producer.axes[len(site.axes) + len(site.node.axes) :]
    written = [substitute(value, producer.node.bindings) for value in store.indices]
    names = Names(site.program)
    clones = {axis.name: index(names.value(axis.name)) for axis in inner if axis.name in variables_of(written)}
    axes = [
        replace(substitute(axis, clones), name=str(clones[axis.name].name)) for axis in inner if axis.name in clones
    ]
    reads = [load for load in find(Load, *block.body, *filter(None, [block.init])) if load.buffer == store.buffer]
    if not reads or any(axis.variables.intersection(a.name for a in inner) for axis in axes):
        raise refusal(
            action, consumer, f"It must read {store.buffer.name} directly, and the producer's loops must be boxes."
        )
    for position, element in zip(reads[0].indices, written, strict=True):
        free = position.variables.intersection(block.bindings).difference(bindings)
        if len(free) == 1 and position.coefficient(name := min(free)) == 1:
            is_ordered = site.program.strict or (block.store and block.store.is_ordered)
            keeps_order = list(kinds.values()).count("reduce") == 1 and _counts_up(site.node, element, written)
            if kinds.get(name) == "reduce" and (block.init or is_ordered) and not (position.name and keeps_order):
                advice = f'Try s.decompose_reduction("{block.name}").' if block.init else "Their order must be kept."
                raise refusal(action, consumer, f"It reduces over the elements of {store.buffer.name}. {advice}")
            bindings[name] = substitute(element, clones) - substitute(position - index(name), bindings)
        elif len(free) > 1 and free == position.variables and all(kinds.get(name) == "spatial" for name in free):
            bindings |= _digits(position, substitute(element, clones), site.inside.ranges, axes)
    used = variables_of(bindings.values())
    spare = [axis for axis in site.inside.axes[len(root.context.axes) :] if axis.name not in used]
    hidden = {axis.name for axis in (*inner, *spare) if axis.name not in clones}
    known = producer.inside.conditions[len(root.context.conditions) :]
    conditions = [c for c in block.predicate if c.variables <= outer]
    conditions += [substitute(c, clones) for c in known if c.variables.isdisjoint(hidden)]
    conditions += [equal(index(axis.name), axis.stop - 1) for axis in spare]
    axes = [axis for axis in axes if axis.name in used]
    conditions = [c for c in conditions if c.variables.isdisjoint({str(v.name) for v in clones.values()} - used)]
    for iterator in block.iterators:
        start, stop = substitute(iterator.start, bindings), substitute(iterator.stop, bindings)
        if iterator.name not in bindings:
            axes.append(Axis(names.value(iterator.name), start, stop))
            bindings[iterator.name] = index(axes[-1].name)
        conditions += in_range(bindings[iterator.name], start, stop)
    iterators = tuple(replace(iterator, binding=bindings[iterator.name]) for iterator in block.iterators)
    ranges = {**site.inside.ranges, **ranges_of(axes)}
    return nest(axes, replace(block, iterators=iterators, predicate=unproven(conditions, ranges)))[0]


def _counts_up(loop: Loop, subscript: Index, subscripts: Sequence[Index]) -> bool:
    """Tells whether a loop is serial, is one subscript of an element, and leaves the others as they are."""
    moving = [each for each in subscripts if loop.name in each.variables]
    return loop.kind == "serial" and loop.names == (subscript.name,) and moving == [subscript]


def _digits(position: Index, element: Index, ranges: Ranges, axes: Sequence[Axis]) -> dict[str, Index]:
    """Solves a subscript such as `2 * i + j` for its iterators. Returns nothing unless they come out affine."""
    found = {}
    rest = element - position.offset
    for name, step in sorted(position.terms, key=lambda term: -term[1]):
        if not isinstance(name, str) or step < 0:
            return {}
        found[name] = simplify(rest // step, {**ranges, **ranges_of(axes)})
        rest -= found[name] * step
    return {} if rest != ZERO or any(digit.compounds for digit in found.values()) else found


def reverse_compute_inline(program: Program, block: str) -> tuple[Program, None]:
    """Merges a consumer into the block that produces its input, whose loops it takes over.

    Before:
        T = np.empty((4, 6), np.float32)
        for i in range(4):
            for j in range(6):
                T[i, j] = 2 * X[i, j]
        for k in range(6):
            for n in range(4):
                Y[k, n] = T[n, k] + 1

    After s.reverse_compute_inline("Y"):
        for i in range(4):
            for j in range(6):
                Y[j, i] = 2.0 * X[i, j] + 1.0  # Y
    """
    action = f"inline block {block} into its producer"
    consumer = find_block(program, block)
    inputs = read_by(consumer.node).difference(written_by(consumer.node), (buffer.name for buffer in program.arguments))
    producers = sites(program, Block, lambda node: bool(node.store and node.store.buffer.name in inputs))
    if not producers:
        raise refusal(action, consumer, "It reads no temporary that another block writes.")
    producer = producers[-1]
    if producer.parent and isinstance(loop := producer.parent.node, Loop) and loop not in consumer.loops:
        program, _ = reverse_compute_at(program, block, loop.name)
    return compute_inline(program, producer.node.name)[0], None


class ConsumerSteps(ScheduleState):
    """The methods of `Schedule` that move or inline a consumer."""

    reverse_compute_at = primitive(reverse_compute_at)
    reverse_compute_inline = primitive(reverse_compute_inline)
