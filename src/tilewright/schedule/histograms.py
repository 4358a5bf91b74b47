"""Defines the primitive that gives each part of a loop its own bins of a histogram."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewright.analysis.updates import is_observed, outputs_of, stores_to
from tilewright.ir.accesses import Access
from tilewright.ir.buffer import SHARED, Buffer
from tilewright.ir.dtypes import INT32, DType, is_float, limits
from tilewright.ir.expr import Load, Op, cast_to, conjunction, in_shape, less
from tilewright.ir.index import Index, has_data, index, least
from tilewright.ir.names import Names
from tilewright.ir.nests import nest, own_iterators
from tilewright.ir.program import Program
from tilewright.ir.reductions import Reduction, keeps_order, update_of
from tilewright.ir.sites import Site
from tilewright.ir.stmt import Block, Body, If, Loop, Store
from tilewright.schedule.handles import find_buffer, integer, movable_loop, refusal
from tilewright.schedule.iterations import (
    assignment,
    axes_over,
    bound_deeply,
    with_statements,
)
from tilewright.schedule.reduction_forms import sum_interval
from tilewright.schedule.steps import ScheduleState, primitive


def cache_updates(
    program: Program, loop: str, buffer: str, memory: str = SHARED, shape: Sequence[int] | None = None
) -> tuple[Program, tuple[str, ...]]:
    """Collects in a temporary what each iteration of a loop adds to a buffer, as for the bins of a histogram.

    The updates must be of one kind that allows any order. The temporary lacks the axes along which an iteration does
    not move. With a `shape`, it holds only the first elements, and the others are updated in place. Returns the blocks
    that clear it and that pass it on.

    Before:
        for i in range(2):
            for j in range(8):
                Y[int(Z[j] > 0)] = max(Y[int(Z[j] > 0)], X[i, j])

    After s.cache_updates("i", "Y"):
        for i in range(2):
            Y_shared = tw.alloc((16,), "float32", memory="shared")
            for Y_shared_0 in range(16):
                Y_shared[Y_shared_0] = -np.inf  # Y_shared_clear
            for j in range(8):
                Y_shared[np.int64(Z[j] > 0.0)] = max(Y_shared[np.int64(Z[j] > 0.0)], X[i, j])  # Y
            for Y_bin_0 in range(16):
                with tw.block("Y_flush"):
                    if Y_shared[Y_bin_0] != -np.inf:
                        Y[Y_bin_0] = max(Y[Y_bin_0], Y_shared[Y_bin_0])
    """
    action = f"cache the updates of {buffer} in loop {loop}"
    array = find_buffer(program, buffer)
    site = bound_deeply(movable_loop(program, loop, action))
    stores = stores_to(site.node, buffer)
    updates = [update for store in stores if (update := update_of(store))]
    families = {update.family for update in updates}
    is_ordered = any(keeps_order(store, program.strict) for store in stores) or (
        is_float(array.dtype) and "mul" in families
    )
    is_updated = buffer in outputs_of(site.node) and len(updates) == len(stores) and not is_observed(site.node, buffer)
    if not is_updated or len(families) != 1 or is_ordered:
        raise refusal(action, site, f"It must only update {buffer}, in one way that allows any order.")
    axes = [*site.axes, *site.node.axes]
    steady = steady_indices(stores, {*(axis.name for axis in axes), *program.hints})
    room = {n: extent for n, extent in enumerate(array.shape) if n not in steady}
    if shape is not None:
        if not isinstance(shape, list | tuple) or len(shape) != len(room):
            raise refusal(action, site, f"The shape must have {len(room)} extents.")
        room = {n: index(integer(extent, "an extent", 1)) for n, extent in zip(room, shape, strict=True)}
    names = Names(site.program)
    cache = Buffer(names.value(f"{buffer}_{memory}"), _cache_type(site, array, updates), tuple(room.values()), memory)
    pairs = zip(stores, updates, strict=True)
    node = with_statements(site.node, {store: _cached(store, update, cache, room) for store, update in pairs})
    family = updates[0].family
    origin = stores[0].origin
    identity = Reduction(family, Load(cache, ())).identity

    over, at = axes_over(names, cache.name, cache.shape)
    clear = assignment(names.block(f"{cache.name}_clear"), [*axes, *over], Load(cache, at), identity, origin)
    clearing = nest(over, clear)

    over, at = axes_over(names, f"{buffer}_bin", cache.shape)
    place = steady | dict(zip(room, at, strict=True))
    target = Load(array, tuple(place[n] for n in sorted(place)))
    part = Load(cache, at)
    passing = Store(array, target.indices, Op(family, (target, cast_to(array.dtype, part))), origin=origin)
    is_set = Op("eq", (part, part)) if family in ("fmax", "fmin") else Op("ne", (part, identity))
    inside = () if cache.shape == array.shape else tuple(in_shape(target.indices, array.shape))
    iterators = own_iterators([*axes, *over])
    flush = Block(names.block(f"{buffer}_flush"), iterators, (If(is_set, (passing,)),), inside, origin=origin)

    node = replace(node, body=(*clearing, *node.body, *nest(over, flush)), temporaries=(*node.temporaries, cache))
    return site.replaced(node), (clear.name, flush.name)


def _cached(store: Store, update: Reduction, cache: Buffer, room: Mapping[int, Index]) -> Body:
    """Sends an update to the cache, if that has room for its element along each of the axes that it keeps."""
    short = [n for n, extent in room.items() if extent != store.buffer.shape[n]]
    at = tuple(least(store.indices[n], room[n] - 1) if n in short else store.indices[n] for n in room)
    value = Op(update.combiner, (Load(cache, at), cast_to(cache.dtype, update.term)))
    fits = conjunction(less(store.indices[n], room[n]) for n in short)
    own = Store(cache, at, value, origin=store.origin)
    return (If(fits, (own,), (store,), origin=store.origin),) if short else (own,)


def steady_indices(stores: Sequence[Store | Access], known: set[str]) -> dict[int, Index]:
    """Returns, by axis, the indices that some stores share and that depend only on the `known` variables."""
    by_axis = enumerate(zip(*(store.indices for store in stores), strict=True))
    return {
        n: own[0] for n, own in by_axis if len(set(own)) == 1 and not has_data(own[0]) and own[0].variables <= known
    }


def _cache_type(site: Site[Loop], array: Buffer, updates: Sequence[Reduction]) -> DType:
    """Takes 32 bits for integers wherever that gives the same result, since those have the fastest atomics."""
    if is_float(array.dtype) or array.dtype.itemsize == INT32.itemsize:
        return array.dtype
    if array.dtype.itemsize < INT32.itemsize:
        return INT32
    if updates[0].family != "add":
        return array.dtype
    low, high = sum_interval(site, array.name, [update.term for update in updates], len(site.node.axes))
    return INT32 if high - low <= limits(INT32)[1] else array.dtype


class HistogramSteps(ScheduleState):
    """The method of `Schedule` that makes private bins."""

    cache_updates = primitive(cache_updates)
