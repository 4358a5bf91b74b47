"""What a block's iterators and a loop's kind promise, derived from the accesses."""

from dataclasses import replace
from functools import lru_cache

from tilewright.analysis.dependences import Conflict, Pair, carried, pairs
from tilewright.ir.accesses import Access, Context, accesses, accesses_of, block_context
from tilewright.ir.expr import Load
from tilewright.ir.index import ZERO
from tilewright.ir.node import find, remembered
from tilewright.ir.stmt import Block, IteratorKind, Loop, Store, read_by, statements

CONCURRENT = ("parallel", "vector", "thread")


def kind_conflict(block: Block, name: str, kind: IteratorKind) -> Conflict | None:
    """Two instances that show that an iterator is not of this kind."""
    if kind == "ordered" or (block.store and name in _separating(block.store)):
        return None
    return _kind_conflict(_essence(block), name, kind)


@remembered
def _separating(store: Store) -> set[str]:
    """The variables that alone make up a subscript which all of a store's uses of its own buffer share."""
    own = [load.indices for load in find(Load, store) if load.buffer.name == store.buffer.name]
    shared = (values[0] for values in zip(store.indices, *own, strict=True) if len(set(values)) == 1)
    return {name for value in shared if (name := (value - value.offset).name)}


@remembered
def _essence(block: Block) -> Block:
    """The block without what does not affect its kinds, so that scheduling it does not spoil the cache."""
    iterators = tuple(replace(iterator, binding=ZERO, kind="ordered") for iterator in block.iterators)
    body, store = block.body, block.store
    if store and store.buffer.name not in read_by(store):
        body = (replace(store, value=ZERO),)
    return replace(block, iterators=iterators, body=body, predicate=(), init=None)


@lru_cache(maxsize=64)
def _own_accesses(block: Block) -> tuple[list[Access], list[Conflict]]:
    """Also the conflicts found among them so far, each of which settles every iterator that it moves along."""
    return accesses(block.body, block_context(block)), []


@lru_cache(maxsize=1 << 12)
def _kind_conflict(block: Block, name: str, kind: IteratorKind) -> Conflict | None:
    def is_allowed(pair: Pair) -> bool:
        return kind == "reduce" and pair.commutes(False)

    found, seen = _own_accesses(block)
    known = (c for c in seen if c.distance(name) and not is_allowed(Pair(c.first, c.second, 0)))
    if (conflict := next(known, None)) is None and (conflict := carried(found, 0, [name], is_allowed)):
        seen.append(conflict)
    return conflict


def with_kinds(block: Block) -> Block:
    """The block with the strongest kind for each iterator. With an init, those that reduce are its author's choice."""
    kinds: tuple[IteratorKind, ...] = ("spatial", "ordered") if block.init else ("spatial", "reduce", "ordered")
    iterators = tuple(
        iterator
        if block.init and iterator.kind == "reduce"
        else replace(iterator, kind=next(kind for kind in kinds if not kind_conflict(block, iterator.name, kind)))
        for iterator in block.iterators
    )
    return block if iterators == block.iterators else replace(block, iterators=iterators)


def _accumulates_outside(access: Access, context: Context) -> bool:
    """Whether its element is the same throughout a loop with this context."""
    uniform = all(value.variables.issubset((*context.names, *context.sizes)) for value in access.indices)
    return bool(access.accumulates) and uniform and len(access.shared_axes) <= len(context.axes)


def _has_intrinsic(loop: Loop) -> bool:
    return any(isinstance(node, Block) and node.intrinsic for node in statements(loop))


def shared_accumulations(loop: Loop, context: Context) -> list[list[Access]]:
    """The stores to each element that several iterations of a loop accumulate into."""
    groups: dict[object, list[Access]] = {}
    for access in accesses_of(loop, context):
        if access.write and _accumulates_outside(access, context):
            groups.setdefault((access.buffer, access.indices), []).append(access)
    return [group for group in groups.values() if carried(group, len(context.axes), loop.names)]


def concurrency_conflict(loop: Loop, context: Context, strict: bool) -> Conflict | None:
    """Two iterations that cannot run at the same time in the way that the loop's kind says.

    The lanes of a vector loop, and the threads of a block, may all accumulate into one element. Their parts are
    combined at the loop's end.
    """
    # Without what changes whenever a neighbour does, the answer can be remembered.
    has_init = any(isinstance(node, Block) and node.init for node in statements(loop))
    return _concurrency_conflict(loop, context if has_init else replace(context, time=(), loops=(), blocks=()), strict)


@lru_cache(maxsize=1 << 10)
def _concurrency_conflict(loop: Loop, context: Context, strict: bool) -> Conflict | None:
    found = accesses_of(loop, context)

    depth = len(context.axes)

    if loop.kind != "vector":
        conflict = carried(found, depth, loop.names)
        if not conflict or not str(loop.thread).startswith("thread") or _has_intrinsic(loop):
            return conflict

    def is_in_lanes(access: Access) -> bool:
        return _accumulates_outside(access, context)

    def is_lane_reduction(pair: Pair) -> bool:
        return is_in_lanes(pair.first) and pair.commutes(strict) and pair.first.indices == pair.second.indices

    # The element is out of date until the lanes are combined, even for the iteration that has just added to it.
    totals = {access.buffer for access in found if is_in_lanes(access)}
    uses = pairs((access for access in found if access.buffer in totals), depth, lambda _: None)
    hidden = (pair for pair in uses if is_in_lanes(pair.first) and not pair.commutes(False))
    conflicts = (pair.conflict() for pair in hidden if not pair.second.context.init)
    return carried(found, depth, loop.names, is_lane_reduction) or next(filter(None, conflicts), None)
