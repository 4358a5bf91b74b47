"""Derives the kinds of a block's iterators from its accesses, and checks that a loop's iterations are independent."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewright.analysis.dependences import Conflict, Pair, carried_dependence, pairs, pairs_across
from tilewright.analysis.segments import written_segments
from tilewright.analysis.updates import Total, atomic_buffers, scanned_totals
from tilewright.ir.accesses import Access, Context, accesses, accesses_of, block_context, by_buffer
from tilewright.ir.expr import Load, disjunction, less
from tilewright.ir.index import ZERO, has_data, index
from tilewright.ir.memoization import memoized, remembered
from tilewright.ir.nests import unrolled_variables
from tilewright.ir.node import find
from tilewright.ir.reductions import update_of
from tilewright.ir.stmt import Block, Iterator, IteratorKind, Loop, Store, read_by, statements, variables_of
from tilewright.ir.substitute import substitute
from tilewright.polyhedra.sets import solve

CONCURRENT = ("parallel", "vector", "thread")
_WARP = "threadIdx.x", (index(32),)
"""The axis and the extents of a loop over the lanes of one warp."""


def kind_conflict(block: Block, name: str, kind: IteratorKind) -> Conflict | None:
    """Finds two instances that show that an iterator is not of this kind."""
    if kind == "ordered" or _strongest_kinds(_essence(block))[name] in ("spatial", kind):
        return None
    found = accesses(block.body, block_context(block))
    return carried_dependence(found, 0, [name], lambda pair: kind == "reduce" and pair.commutes(False))


def with_kinds(block: Block) -> Block:
    """Gives each iterator its strongest kind. With an init, those that reduce are the choice of the block's author."""
    kinds = _strongest_kinds(_essence(block))
    iterators = []
    for iterator in block.iterators:
        kind = kinds[iterator.name]
        if block.init and iterator.kind == "reduce":
            kind = "reduce"
        elif block.init and kind == "reduce":
            kind = "ordered"
        iterators.append(iterator if kind == iterator.kind else iterator.of_kind(kind))
    return block if tuple(iterators) == block.iterators else replace(block, iterators=tuple(iterators))


@remembered
def _essence(block: Block) -> Block:
    """Strips what does not affect a block's kinds, so that they are known again after a step that moves it."""
    iterators = tuple([Iterator(each.name, each.start, each.stop, ZERO) for each in block.iterators])
    body = block.body
    store = block.store
    if store and store.buffer.name not in read_by(store):
        body = (Store(store.buffer, store.indices, ZERO),)
    return Block("" if store else block.name, iterators, body, block.domain, temporaries=block.temporaries)


@memoized
def _strongest_kinds(block: Block) -> Mapping[str, IteratorKind]:
    kinds: dict[str, IteratorKind] = dict.fromkeys(block.bindings, "spatial")
    certain = _plain_subscripts(block.store) if block.store else set()
    if not (doubtful := [name for name in kinds if name not in certain]):
        return kinds
    candidates = pairs_across(accesses(block.body, block_context(block)), 0, doubtful)
    # The pairs that do not commute come first, since they rule out both of the stronger kinds.
    for pair in sorted(candidates, key=lambda pair: pair.commutes(False)):
        moving = _moving(pair, [name for name in doubtful if kinds[name] == "spatial" and name not in pair.shared])
        kinds.update(dict.fromkeys(moving, "reduce" if pair.commutes(False) else "ordered"))
    return kinds


def _plain_subscripts(store: Store) -> set[str]:
    """Finds the variables that alone make up a subscript which all of a store's uses of its own buffer share."""
    own = [load.indices for load in find(Load, store) if load.buffer.name == store.buffer.name]
    shared = (values[0] for values in zip(store.indices, *own, strict=True) if len(set(values)) == 1)
    return {name for value in shared if (name := (value - value.offset).name)}


def _moving(pair: Pair, names: Sequence[str]) -> list[str]:
    """Finds those of some variables in which two conflicting instances differ, with few calls of the solver."""
    steps = {name: less(index(name), pair.primed(index(name))) for name in names}
    if pair.first is pair.second:
        for name in _ignored(pair.first, names):
            del steps[name]
    while steps and (conflict := pair.conflict(disjunction(steps.values()))):
        steps = {name: step for name, step in steps.items() if not conflict.distance(name)}
    return [name for name in names if name not in steps]


def _ignored(write: Access, names: Sequence[str]) -> list[str]:
    """Returns the variables that no subscript uses, if some instance has a successor along all of them at once.

    That is the usual case, and a far smaller problem for the solver than two unrelated instances are.
    """
    used = variables_of(write.indices)
    successor = {name: index(name) + 1 for name in names if name not in used}
    here = write.context.constraints
    there = [substitute(condition, successor) for condition in here]
    return list(successor) if successor and solve(dict.fromkeys((*here, *there))) is not None else []


def _accumulates_outside(access: Access, context: Context, unrolled: Sequence[str] = ()) -> bool:
    """Tells whether an access accumulates into the same element throughout a loop with this context.

    Each iteration of the `unrolled` loops inside may have an element of its own, if it runs throughout or never.
    """
    own = variables_of(access.indices).intersection(unrolled)
    guards = (condition for condition in access.context.conditions if condition.variables & own)
    uniform = variables_of((*access.indices, *guards)).issubset((*context.names, *context.sizes, *own))
    return bool(access.accumulates) and uniform and len(access.private_axes) <= len(context.axes)


def shared_accumulations(loop: Loop, context: Context) -> list[list[Access]]:
    """Lists the stores to each element that several iterations of a loop accumulate into."""
    groups: dict[object, list[Access]] = {}
    for access in accesses_of(loop, context):
        if access.write and _accumulates_outside(access, context):
            groups.setdefault((access.buffer, access.indices), []).append(access)
    return [group for group in groups.values() if carried_dependence(group, len(context.axes), loop.names)]


def atomic_updates(loop: Loop, context: Context, strict: bool) -> set[str]:
    """Returns the buffers that different blocks or threads of a GPU update at once in a loop."""
    if not str(loop.thread).startswith(("block", "thread")) or not (names := atomic_buffers(loop, strict)):
        return set()
    groups = by_buffer(accesses_of(loop, context))
    return {name for name in names if carried_dependence(groups[name], len(context.axes), loop.names)}


def warp_scans(loop: Loop, context: Context, strict: bool) -> list[Total]:
    """Returns the running totals that the lanes of a warp compute together, if a loop is bound to them."""
    if (loop.thread, tuple(axis.extent for axis in loop.axes)) != _WARP:
        return []
    is_divided = any(n.thread for n in find(Loop, *loop.body)) or any(n.intrinsic for n in find(Block, loop))
    return [] if is_divided else scanned_totals(loop, context, strict)


def concurrency_conflict(loop: Loop, context: Context, strict: bool) -> Conflict | None:
    """Finds two iterations that cannot run at the same time in the way that the loop's kind says.

    The lanes of a vector loop, and the threads of a block, may all accumulate into one element. Their parts are
    combined at the loop's end. The lanes of a scatter may meet too, since they store in the order of the iterations.
    Threads may write different segments of an array, since lowering tests that these are apart.
    On a GPU, atomic updates may meet, and the lanes of a warp may keep running totals.
    """
    # Without what changes whenever a neighbour does, the answer can be remembered.
    has_init = any(isinstance(node, Block) and node.init for node in statements(loop))
    return _concurrency_conflict(loop, context if has_init else replace(context, time=(), loops=(), blocks=()), strict)


def _scattered(loop: Loop, found: Sequence[Access], depth: int) -> set[str]:
    """Returns the buffers that a loop uses only in one store or update, whose indices are data, once an iteration."""
    names = set()
    for store in find(Store, loop):
        if any(map(has_data, store.indices)):
            uses = [access for access in found if access.buffer == store.buffer]
            if len(uses) == (2 if update_of(store) else 1) and len(uses[0].context.axes) == depth + len(loop.axes):
                names.add(store.buffer.name)
    return names


@memoized
def _concurrency_conflict(loop: Loop, context: Context, strict: bool) -> Conflict | None:
    found = accesses_of(loop, context)
    depth = len(context.axes)

    if loop.kind == "parallel" and (segments := written_segments(loop, context)):
        found = [access for access in found if access.buffer.name not in segments]
        found += (segment.as_element for own in segments.values() for segment in own)
    if loop.kind != "vector":
        conflict = carried_dependence(found, depth, loop.names)
        if conflict and loop.thread:
            scans = (total.buffer.name for total in warp_scans(loop, context, strict))
            settled = atomic_updates(loop, context, strict).union(scans)
            found = [access for access in found if access.buffer.name not in settled]
            conflict = carried_dependence(found, depth, loop.names)
        is_thread = str(loop.thread).startswith("thread")
        if not conflict or not is_thread or any(block.intrinsic for block in find(Block, loop)):
            return conflict

    unrolled = unrolled_variables(loop) if loop.kind == "vector" else ()

    def is_in_lanes(access: Access) -> bool:
        return _accumulates_outside(access, context, unrolled)

    scattered = _scattered(loop, found, depth) if loop.kind == "vector" else ()

    def is_allowed(pair: Pair) -> bool:
        if pair.first.buffer.name in scattered:
            return True
        return is_in_lanes(pair.first) and pair.commutes(strict) and pair.first.indices == pair.second.indices

    # The element is out of date until the lanes are combined, even for the iteration that has just added to it.
    totals = {access.buffer for access in found if is_in_lanes(access)}
    uses = pairs((access for access in found if access.buffer in totals), depth, lambda _: None)
    hidden = (pair for pair in uses if is_in_lanes(pair.first) and not pair.commutes(False))
    conflicts = (pair.conflict() for pair in hidden if not pair.second.context.init)
    return carried_dependence(found, depth, loop.names, is_allowed) or next(filter(None, conflicts), None)
