"""ATen's operators that replace some elements of a tensor. They note which, so that inputs can change in place."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from tilewright.arrays import movement
from tilewright.arrays.elementwise import clip
from tilewright.arrays.lazy import ArrayAssignment, LazyArray, current_builder
from tilewright.arrays.shapes import Indices, axis_of, broadcast_shape, replaced
from tilewright.arrays.terms import Term, where
from tilewright.errors import require
from tilewright.frontend.torch.registry import Notes, Update, converts, notes, raises_outside, typed
from tilewright.graph.values import Value, current_graph
from tilewright.ir.dtypes import BOOL, INT64
from tilewright.ir.index import ONE, Index


def in_place(value: LazyArray, original: Value, noted: Notes) -> LazyArray:
    """Makes a value again by assignments to the memory of another, if it is an update of that one.

    Nothing changes if eager mode would have raised by now.
    """
    update = noted.updates.get(value)
    failed = noted.failed
    if update is None or update.original is not original:
        return value

    def guarded(result: LazyArray, part: ArrayAssignment) -> ArrayAssignment:
        if failed is None:
            return part
        return part._replace(value=lambda at: where(failed[()], result[part.target(at)], part.value(at)))

    made = current_graph().assemble(value.shape, value.dtype, lambda y: [guarded(y, part) for part in update.parts])
    if not made.routine:  # it has been taken for a constant
        return value
    made.overwrites = original
    return made


def _noted(result: LazyArray, x: LazyArray, parts: Sequence[ArrayAssignment]) -> LazyArray:
    updates = notes().updates
    earlier = updates.get(x, Update(x, []))
    updates[result] = Update(earlier.original, [*earlier.parts, *parts])
    return result


def _assignments(view: LazyArray, source: LazyArray, place: Callable[[Indices], Indices]) -> list[ArrayAssignment]:
    """Returns what makes a view equal to `source`, which may be an update of it. `place` maps its indices."""
    update = notes().updates.get(source)
    parts = update.parts if update and update.original is view else [_whole(source)]

    def target(part: ArrayAssignment, at: Indices) -> Indices:
        return place(tuple(part.target(at)))

    return [part._replace(target=partial(target, part)) for part in parts]


def _whole(source: LazyArray) -> ArrayAssignment:
    return ArrayAssignment(source.shape, lambda at: at, source.broadcast)


@converts("slice_scatter")
def _slice_scatter(
    x: LazyArray, source: LazyArray, dim: int = 0, start: Index | None = None, end: Index | None = None, step: int = 1
) -> LazyArray:
    axis = axis_of(dim, x.rank)
    part = movement.slice_of(x.shape[axis], start, end, step)
    parts = _assignments(
        movement.sliced(x, axis, part), typed(source), lambda at: replaced(at, axis, part.position(at[axis]))
    )
    return _noted(movement.with_slice(x, axis, part, typed(source)), x, parts)


@converts("select_scatter")
def _select_scatter(x: LazyArray, source: LazyArray, dim: int, index: Index | int) -> LazyArray:
    axis = axis_of(dim, x.rank)
    position = movement.from_front(index, x.shape[axis])
    parts = _assignments(movement.pick(x, axis, position), typed(source), lambda at: (*at[:axis], position, *at[axis:]))
    result = movement.with_slice(x, axis, movement.Slice(position, ONE, ONE), movement.unsqueeze(typed(source), [axis]))
    return _noted(result, x, parts)


@converts("index_copy.default")
def _index_copy(x: LazyArray, dim: int, index: LazyArray, source: LazyArray) -> LazyArray:
    require(0 < x.rank == source.rank, "it has no axes")
    axis = axis_of(dim, x.rank)
    raises_outside(index, 0, x.shape[axis])
    return _put(x, {axis: movement.reshape(index, [index.size])}, source)


@converts("index_put")
def _index_put(
    x: LazyArray, indices: Sequence[LazyArray | None], values: LazyArray, accumulate: bool = False
) -> LazyArray:
    require(not accumulate, "it accumulates")
    picks = {axis: each for axis, each in enumerate(indices) if each is not None}
    (axis, mask), *others = picks.items()
    if mask.dtype == BOOL and not others and values.size == ONE:
        mask = movement.unsqueeze(mask, range(mask.rank, x.rank - axis))
        return where(mask, movement.reshape(typed(values), []), x)
    require(all(each.dtype.kind == "i" for each in picks.values()), "a mask makes its shape depend on data")
    for axis, each in picks.items():
        raises_outside(each, -x.shape[axis], x.shape[axis])
    return _put(x, picks, typed(values))


def _put(x: LazyArray, picks: Mapping[int, LazyArray], values: LazyArray) -> LazyArray:
    """Assigns to the elements that NumPy's indexing would take. A stray index is clamped, since it is noted."""
    picked = broadcast_shape(*(each.shape for each in picks.values()))
    first = min(picks) if max(picks) - min(picks) == len(picks) - 1 else 0
    kept = [extent for axis, extent in enumerate(x.shape) if axis not in picks]
    shape = *kept[:first], *picked, *kept[first:]
    values = movement.broadcast_to(values, shape)

    def position(axis: int, at: Indices) -> Index:
        given: Term = picks[axis].broadcast(at).astype(INT64)
        return clip(where(given < 0, given + x.shape[axis], given), 0, x.shape[axis] - 1).as_index()

    def target(at: Indices) -> list[Index]:
        stop = first + len(picked)
        others = iter((*at[:first], *at[stop:]))
        return [position(axis, at[first:stop]) if axis in picks else next(others) for axis in range(x.rank)]

    part = ArrayAssignment(shape, target, values.broadcast)
    return _noted(current_builder().assemble(x.shape, x.dtype, lambda _: [_whole(x), part]), x, [part])
