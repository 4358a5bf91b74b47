"""Primitives that move the producer of a temporary to where its results are needed."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from tilewright.analysis.dependences import any_conflict
from tilewright.analysis.messages import conflict_text, instance_text
from tilewright.analysis.uninitialized import uncovered_instance
from tilewright.ir.accesses import Access, Context, loads
from tilewright.ir.bounds import ranges_of
from tilewright.ir.buffer import Buffer
from tilewright.ir.conditions import on_indices, unproven
from tilewright.ir.expr import Load, at_least, can_fail, in_range
from tilewright.ir.footprint import footprint, span
from tilewright.ir.index import ZERO, Expr, Index, index
from tilewright.ir.names import Names
from tilewright.ir.nests import nest
from tilewright.ir.node import find, rewrite
from tilewright.ir.program import Program
from tilewright.ir.sites import Site, sites
from tilewright.ir.stmt import (
    Axis,
    Block,
    Loop,
    Stmt,
    Store,
    header,
    map_bodies,
    read_by,
    temporaries_of,
    touched_by,
    written_by,
)
from tilewright.ir.substitute import (
    bound_conditions,
    replace_accesses,
    replace_declaration,
    replace_expr,
    replace_loads,
    substitute,
)
from tilewright.schedule.edits import bound_to_loops, common_path, move_declaration
from tilewright.schedule.handles import find_block, find_loop, refusal, require_initialized, require_movable
from tilewright.schedule.steps import ScheduleState, primitive

ROOT = "<root>"
"""The compute location that leaves a block where it is."""


@dataclass(frozen=True)
class _Producer:
    """The only block that writes a temporary, with one instance (or one reduction) for each element."""

    site: Site[Block]
    store: Store
    shared: int
    """How many statements lie around both it and all its readers."""
    last: int
    """The position of the last statement that reads the temporary, in the innermost of those."""

    @property
    def root(self) -> Site[Stmt]:
        return self.site.path[self.shared]

    @property
    def depth(self) -> int:
        return len(self.root.context.axes)

    def later(self, buffers: Set[str]) -> list[Access]:
        """Returns the accesses to some buffers after its own loops, up to the last reader."""
        following = map(self.root.sibling, range(self.root.position + 1, self.last + 1))
        return [access for site in following for access in site.uses(buffers)]

    @property
    def fixed(self) -> dict[str, Index]:
        """Returns the iterators that only the shared loops feed."""
        outer = {*self.root.context.names, *self.root.context.sizes}
        return {name: value for name, value in self.site.node.bindings.items() if value.variables <= outer}

    def solved(self) -> dict[str, tuple[int, Index]] | None:
        """Finds, for each other iterator of the target, the axis that it runs along and the offset there."""
        free = self.site.node.bindings.keys() - self.fixed.keys()
        found = {}
        for axis, value in enumerate(self.store.indices):
            if names := value.variables & free:
                if len(names) > 1 or (name := min(names)) in found or value.coefficient(name) != 1:
                    return None
                found[name] = axis, substitute(value - index(name), self.fixed)
        return found


def _producer(program: Program, name: str, action: str) -> _Producer:
    site = find_block(program, name)
    block = site.node
    store = site.node.store
    require_movable(site, action)
    if store is None or can_fail(block):
        raise refusal(action, site, "It must be a single store, without run-time checks.")
    target = store.buffer.name
    if store.buffer in program.arguments:
        raise refusal(action, site, f"{target} is an output, so all of it has to be written. Try s.cache_write first.")
    users = sites(program, Stmt, enters=lambda node: node is not block and target in touched_by(node))
    if any(target in written_by(header(user.node)) for user in users):
        raise refusal(action, site, f"Other blocks write {target} too.")
    if not block.init and target in read_by(block):
        raise refusal(action, site, f"It reads {target}, which it writes.")
    readers = [user for user in users if target in read_by(header(user.node))]
    if not readers:
        raise refusal(action, site, f"Nothing reads {target}.")
    shared = min(common_path(site, reader) for reader in readers)
    root = site.path[shared]
    if not all(isinstance(s.node, Loop) for s in site.path[shared:-1]):
        raise refusal(action, site, "It lies in a branch or a block that its readers do not lie in.")
    if any(r.path[shared].branch != root.branch or r.path[shared].position <= root.position for r in readers):
        raise refusal(action, site, f"Every reader of {target} must come after the block's own loops.")
    producer = _Producer(site, store, shared, max(reader.path[shared].position for reader in readers))
    _check_values(producer, action)
    return producer


def _check_values(producer: _Producer, action: str) -> None:
    """Refuses unless running an instance again, at any reader, would give what that reader gets now."""
    site = producer.site
    target = producer.store.buffer
    solved = producer.solved()
    fixed = producer.fixed
    loose = (
        it for it in site.node.iterators if it.name not in fixed and it.kind != "reduce" and it.extent.constant != 1
    )
    if solved is None or any(it.name not in solved for it in loose):
        raise refusal(action, site, f"Each index of {target.name} must be one of its iterators, plus a constant.")
    writes = [access for access in site.accesses if access.write]
    reads_in_outer_loops = producer.later({target.name}) if producer.depth else ()
    for read in reads_in_outer_loops:
        if (point := uncovered_instance(read, writes, {}, producer.depth)) is not None:
            instance = instance_text(read.context, point)
            raise refusal(
                action, site, f"At {instance}, {target.name} is read from another iteration of the outer loops."
            )
    inputs = [access for access in site.accesses if access.buffer != target]
    final = producer.root.sibling(producer.last).node
    changed = (read_by(site.node) - {target.name}) & written_by(
        *producer.root.siblings[producer.root.position : producer.last + 1]
    )
    between = [access for access in (*producer.root.uses(changed), *producer.later(changed)) if access.write]
    if isinstance(final, Block) and final.store and not final.init:  # a store reads before it writes
        between = [access for access in between if access.context.block is not final]
    if conflict := any_conflict(inputs, between, producer.depth):
        raise refusal(action, site, f"{conflict_text(conflict)}, so the block would see another value later.")


def _apart_from_update(program: Program, name: str) -> tuple[Program, str, Buffer] | None:
    """Gives the first values of a temporary an array of their own, if a block then updates each in place.

    Also returns the block that writes them, and that array.
    """
    site = find_block(program, name)
    store = site.node.store
    if not store or site.node.init or store.buffer not in program.temporaries:
        return None
    target = store.buffer
    others = sites(program, Block, lambda block: block is not site.node and target.name in written_by(block))
    if {load for load in find(Load, store) if load.buffer == target} != {store.target} or len(others) != 1:
        return None
    if others[0].path[0].position >= site.path[0].position:
        return None
    first = replace(target, name=Names(program).value(target.name))
    program = replace(program, temporaries=(*program.temporaries, first))
    writer = find_block(program, others[0].node.name)
    program = writer.replaced(replace_accesses(writer.node, target.name, partial(Load, first)))
    update = replace(store, value=replace_expr(store.value, store.target, Load(first, store.indices)))
    program = find_block(program, name).replaced(replace(site.node, body=(update,)))
    require_initialized(program, {target.name}, site, f"move block {name}")
    return program, writer.node.name, first


def compute_locations(program: Program, block: str) -> list[str]:
    """Lists the loops that a block could be computed at, outermost first."""
    if apart := _apart_from_update(program, block):
        program = apart[0]
    producer = _producer(program, block, f"move block {block}")
    target = producer.store.buffer.name
    found = []
    holders = [producer.root.sibling(n) for n in range(producer.root.position + 1, producer.last + 1)]
    while len(holders := [s for s in holders if target in read_by(s.node)]) == 1 and isinstance(
        loop := holders[0].node, Loop
    ):
        if target in read_by(header(loop)):
            break
        found.append(loop.name)
        holders = list(holders[0].children())
    return found


def compute_at(program: Program, block: str, loop: str) -> tuple[Program, None]:
    """Computes, in each iteration of a consumer's loop, just the part of a temporary that the iteration reads.

    The temporary is then declared in that loop, and takes only the room of that part. Where the parts of two
    iterations overlap, both compute the overlap. A block that updates each element of an earlier nest's results in
    place, as an epilogue does, takes that nest along.

    Before:
        T = np.empty(9, np.float32)
        for i in range(9):
            T[i] = X[i] * X[i]
        for j in range(8):
            Y[j] = T[j] + T[j + 1]

    After s.split("j", 4); s.compute_at("T", "j_outer"):
        for j_outer in range(2):
            T = tw.alloc((9,), "float32")
            for i_1 in range(5):
                T[4 * j_outer + i_1] = X[4 * j_outer + i_1] * X[4 * j_outer + i_1]  # T
            for j_inner in range(4):
                Y[4 * j_outer + j_inner] = T[4 * j_outer + j_inner] + T[4 * j_outer + j_inner + 1]  # Y
    """
    action = f"compute block {block} at loop {loop}"
    if loop == ROOT:
        return program, None
    if apart := _apart_from_update(program, block):
        program, earlier, initial = apart
        program, _ = compute_at(compute_at(program, block, loop)[0], earlier, loop)
        (final,) = written_by(find_block(program, block).node)
        program = replace_accesses(program, initial.name, partial(Load, program.buffers[final]))
        return replace_declaration(program, initial.name), None
    site = find_loop(program, loop)
    producer = _producer(program, block, action)
    places = compute_locations(program, block)
    target = producer.store.buffer
    node = producer.site.node
    if site.node.name not in places:
        legal = ", ".join(places) or "none"
        raise refusal(
            action, producer.site, f"It is not around every reader of {target.name}. Such loops are: {legal}."
        )
    require_movable(site, action)
    outer = site.inside.ranges
    spans = footprint(site.uses({target.name}), outer)
    names = Names(program)
    solved = producer.solved() or {}
    own = producer.site.context.ranges
    axes: list[Axis] = []
    bindings = dict(producer.fixed)
    conditions = [c for c in node.predicate if c.variables <= producer.root.context.ranges.keys()]
    for iterator in node.iterators:
        start, stop = substitute(iterator.start, bindings), substitute(iterator.stop, bindings)
        if iterator.name in solved:
            needed = spans[solved[iterator.name][0]]
            offset = solved[iterator.name][1]
            axes.append(Axis(names.value(iterator.name), ZERO, needed.extent))
            value = bindings[iterator.name] = needed.low - offset + index(axes[-1].name)
            before = span([(iterator.binding, own)], producer.root.context.ranges, stop)
            conditions += [*in_range(value, start, stop), at_least(needed.high - offset, value)]
            conditions += in_range(value, before.low, before.high + 1) if before.low != ZERO or start == ZERO else ()
        elif iterator.name not in bindings:
            axes.append(Axis(names.value(iterator.name), start, stop))
            bindings[iterator.name] = index(axes[-1].name)
    ranges = {**outer, **ranges_of(axes)}
    iterators = tuple(replace(iterator, binding=bindings[iterator.name]) for iterator in node.iterators)
    moved = replace(node, iterators=iterators, predicate=unproven(conditions, ranges))
    first = next(
        child for child in find_loop(producer.site.removed(), loop).children() if target.name in touched_by(child.node)
    )
    program = move_declaration(first.replaced(*nest(axes, moved), first.node), target.name, loop)
    if lost := read_by(node).intersection(buffer.name for buffer in temporaries_of(producer.root.node)):
        raise refusal(action, producer.site, f"It reads {min(lost)}, which exists only inside its present loops.")
    # The box around what is needed may hold instances whose own inputs were never computed.
    require_initialized(program, read_by(node), producer.site, action)
    return program, None


def compute_inline(program: Program, block: str, named: bool = False) -> tuple[Program, tuple[str, ...]]:
    """Replaces each read of a temporary by the expression that computes it, and removes the temporary.

    With `named`, a loop computes each element that it always reads just once, into a variable. Returns the blocks that
    set these variables.

    Before:
        T = np.empty(9, np.float32)
        for i in range(9):
            T[i] = 2 * X[i]
        for j in range(8):
            Y[j] = T[j] + T[j + 1]

    After s.compute_inline("T"):
        for j in range(8):
            Y[j] = 2.0 * X[j] + 2.0 * X[j + 1]  # Y
    """
    action = f"inline block {block}"
    producer = _producer(program, block, action)
    store = producer.store
    root = producer.root
    solved = producer.solved() or {}
    if producer.site.node.init:
        raise refusal(action, producer.site, "It is a reduction. Try s.compute_at.")
    if lost := read_by(store).intersection(buffer.name for buffer in temporaries_of(root.node)):
        raise refusal(action, producer.site, f"It reads {min(lost)}, which exists only inside its own loops.")
    units = {it.name: it.start for it in producer.site.node.iterators if it.extent.constant == 1}

    def value_at(indices: Sequence[Index]) -> Expr:
        values = {name: indices[axis] - offset for name, (axis, offset) in solved.items()}
        return substitute(store.value, units | producer.fixed | values)

    outer = value_at([ZERO] * len(store.indices)).variables.difference(program.hints)

    def visit(node: Any, axes: Sequence[Axis]) -> Any:
        """Gives the blocks that hide a loop which the value needs an iterator for it."""
        if store.buffer.name not in read_by(node):
            return node
        if isinstance(node, Block) and node.iterators:
            if any(node.bindings.get(name) != index(name) for name in outer):
                node = bound_to_loops(node, axes)
            axes = [Axis(it.name, it.start, it.stop) for it in node.iterators]
        inner = [*axes, *node.axes] if isinstance(node, Loop) else axes
        return map_bodies(node, lambda body: tuple(visit(child, inner) for child in body))

    inlined = cache(lambda load: value_at(load.indices))
    readers = root.siblings[root.position + 1 : producer.last + 1]
    setters: list[str] = []
    if named:
        names = Names(program)
        readers = tuple(_through_variables(node, store, names, setters) for node in readers)
    later = [replace_loads(visit(node, root.axes), store.buffer.name, inlined) for node in readers]
    if not read_by(store):  # A mask may have become a condition on indices.
        later = [rewrite(node, on_indices) if node not in readers else node for node in later]
    program = root.replaced(root.node, *later, count=len(later) + 1)
    return replace_declaration(find_block(program, block).removed(), store.buffer.name), tuple(setters)


def _through_variables(node: Stmt, producer: Store, names: Names, setters: list[str]) -> Stmt:
    """Makes the blocks in each loop read a temporary's elements through variables, which the new `setters` load."""
    buffer = producer.buffer
    if buffer.name not in read_by(node):
        return node
    node = map_bodies(node, lambda body: tuple(_through_variables(child, producer, names, setters) for child in body))
    if not isinstance(node, Loop):
        return node
    variables: dict[object, Buffer] = {}
    body: list[Stmt] = []
    for child in node.body:
        if isinstance(child, Block) and child.store and not child.intrinsic and buffer.name in read_by(child):
            store = child.store
            for load in _always_read(store, buffer):
                if (key := (substitute(load, child.bindings), bound_conditions(child))) not in variables:
                    variables[key] = Buffer(names.value(buffer.name), buffer.dtype, ())
                    setters.append(names.block(buffer.name))
                    setting = Store(variables[key], (), load, origin=producer.origin)
                    setter = Block(setters[-1], child.iterators, (setting,), child.domain, child.predicate)
                    body.append(replace(setter, origin=producer.origin))
                store = replace_expr(store, load, Load(variables[key], ()))
            child = replace(child, body=(store,))
        body.append(child)
    return replace(node, body=tuple(body), temporaries=(*node.temporaries, *variables.values()))


def _always_read(store: Store, buffer: Buffer) -> list[Load]:
    """Returns the elements of a buffer that a store reads whatever the conditions in it say."""
    reads = (read for read in loads(Context(), store.value, *store.indices) if read.buffer == buffer and read.exact)
    return list(dict.fromkeys(read.element for read in reads if not read.context.conditions))


class ProducerSteps(ScheduleState):
    """The methods of `Schedule` that move or inline a producer."""

    compute_at = primitive(compute_at)
    compute_inline = primitive(compute_inline)
