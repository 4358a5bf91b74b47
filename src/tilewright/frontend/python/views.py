"""Subscripts: elements and views of arrays, with NumPy's rules for negative and stray indices."""

from collections.abc import Sequence
from dataclasses import replace
from types import EllipsisType, NoneType
from typing import cast

from tilewright.arrays.indexing import Pick, checked_index, subscripted
from tilewright.arrays.movement import Slice, slice_start, slice_stop, step_count
from tilewright.arrays.shapes import Shape, broadcast_shape, same_extent
from tilewright.arrays.terms import Term
from tilewright.errors import BoundsError
from tilewright.frontend.python.arrays import (
    as_array,
    box,
    copy_of,
    fixed_index,
    true_places,
    typed_array,
)
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.conversions import as_index
from tilewright.frontend.python.mixed_types import typed_element
from tilewright.frontend.python.slots import Slot
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import (
    GrowingList,
    Iteration,
    ListLiteral,
    Scalar,
    Value,
    View,
    placed,
    positions,
)
from tilewright.ir.dtypes import BOOL, is_integer
from tilewright.ir.expr import Load, Op, Select, Within, at_least, conjunction, disjunction, in_range, less
from tilewright.ir.expr_printer import expr_text
from tilewright.ir.index import ONE, ZERO, Index, data_index, greatest, has_data, least
from tilewright.ir.stmt import read_by


def subscript(builder: Builder, view: View, key: Value) -> Scalar | View:
    """Translates `view[key]`. It shares the view's elements unless an array is among the indices."""
    keys = list(key) if isinstance(key, tuple) and not isinstance(key, ListLiteral) else [key]
    view = typed_array(builder, view)
    keys = [typed_array(builder, key) if isinstance(key, View | tuple | GrowingList) else key for key in keys]
    if len(keys) == 1 and _is_mask(keys[0]):
        return _masked(view, as_array(builder, keys[0]))
    if any(map(_is_mask, keys)):
        keys = _without_masks(builder, view, keys)
    used = sum(key is not None and key is not Ellipsis for key in keys)
    if used > view.rank or sum(key is Ellipsis for key in keys) > 1:
        raise Refusal(f"{view.label} has {view.rank} axes, but it is given {used} indices", kind=BoundsError)
    keys = [_index_array(builder, key, view) if isinstance(key, View | tuple | Iteration) else key for key in keys]
    arrays = [key for key in keys if isinstance(key, View)]
    if used == len(keys) == view.rank and not any(isinstance(key, slice | View) for key in keys):
        at = [_checked(builder, as_index(builder, key), view, axis, True) for axis, key in enumerate(keys)]
        return element_of(builder, view, at)
    picks = [n for n, key in enumerate(keys) if not isinstance(key, slice | NoneType | EllipsisType)]
    are_adjacent = bool(picks) and picks[-1] - picks[0] == len(picks) - 1
    gap = next((n for n, key in enumerate(keys) if key is Ellipsis), len(keys))
    keys[gap : gap + 1] = [slice(None)] * (view.rank - used)
    picked = broadcast_shape(*(array.shape for array in arrays))
    axes = iter(range(view.rank))
    resolved = [None if key is None else _resolved(builder, key, picked, view, next(axes)) for key in keys]
    first = next(n for n, key in enumerate(resolved) if callable(key)) if are_adjacent else 0
    return replace(subscripted(view, resolved, picked, first), is_stored=view.is_stored and not arrays)


def element_of(builder: Builder, view: View, at: Sequence[Index]) -> Scalar:
    """Reads one element of an array or a list."""
    if builder.list_type(view):
        return Slot(builder, builder.lists[view.buffer.name], cast(Load, view.element(at))).read()
    return typed_element(view, view.element(at))


def _index_array(builder: Builder, key: Value, view: View) -> Value:
    array = typed_array(builder, key)
    if not is_integer(array.dtype):
        problem = f"an array of indices must hold integers, but {array.label} is {array.dtype}"
        raise Refusal(problem, "Convert it with astype.")
    if not array.shape:
        return Scalar(array.value, False)
    return copy_of(builder, array) if read_by(array.value) & read_by(view.value) else array


def _is_mask(key: Value) -> bool:
    return isinstance(key, View) and key.dtype == BOOL and key.rank > 0


def _check_mask(view: View, mask: View, axis: int) -> None:
    if axis < 0 or axis + mask.rank > view.rank:
        raise Refusal(f"the mask {mask.label} has more axes than are left of {view.label}", kind=BoundsError)
    for first, second in zip(mask.shape, view.shape[axis:], strict=False):
        same_extent(first, second, f"the mask {mask.label} does not have the shape of {view.label}", "index")


def _masked(view: View, mask: View) -> View:
    _check_mask(view, mask, 0)
    return replace(view, is_stored=False, mask=mask.value, mask_rank=mask.rank)


def _without_masks(builder: Builder, view: View, keys: Sequence[Value]) -> list[Value]:
    """Replaces each mask among some indices by the positions at which it holds, as NumPy does."""
    ranks = [key.rank if _is_mask(key) else int(key is not None and key is not Ellipsis) for key in keys]
    result: list[Value] = []
    axis = 0
    for key, rank in zip(keys, ranks, strict=True):
        if _is_mask(key):
            _check_mask(view, key, axis)
        result += true_places(builder, key.shape, key.value) if _is_mask(key) else [key]
        axis += view.rank - sum(ranks) if key is Ellipsis else rank
    return result


def _resolved(builder: Builder, key: Value, picked: Shape, view: View, axis: int) -> Slice | Pick:
    """Evaluates and checks the key of one axis. An array is broadcast to the shape `picked`."""
    if isinstance(key, slice):
        return slice_of(builder, key, view.shape[axis])
    if not isinstance(key, View):
        place = _checked(builder, as_index(builder, key), view, axis, False)
        return lambda _: place
    own = positions(len(picked))
    with builder.nested(builder.context.counting(box(own, picked))):
        places = _checked(builder, as_index(builder, Scalar(key.broadcast(own).expr, False)), view, axis, True)
    return lambda at: data_index(placed(places, at))


def _checked(builder: Builder, value: Index, view: View, axis: int, used_now: bool) -> Index:
    """Checks a position along an axis as early as possible.

    Unless it is `used_now`, it is evaluated here, since a view stays where it was made.
    """
    length = view.shape[axis]
    is_inside = builder.proves(conjunction(in_range(value, 0, length)))
    if is_inside and (used_now or read_by(value) <= builder.sources.keys()):
        return value
    problem = f"an index is out of range for axis {axis} of {view.label}, whose length is {expr_text(length)}"
    if not has_data(value) and builder.demand(conjunction(in_range(value, -length, length)), "index", problem):
        if builder.proves(at_least(value, 0)):
            return value
        return value + length if builder.proves(less(value, 0)) else value % length
    failure = builder.failure("index", problem)
    if is_inside:
        return data_index(Within(builder.keep("position", value), ZERO, length - 1, failure))
    if not used_now:
        value = data_index(builder.keep("position", Within(value, -length, length - 1, failure)))
    return checked_index(Term(value), length, problem)


def slice_of(builder: Builder, key: slice, length: Index) -> Slice:
    """Evaluates a slice, whose bounds and step may be known only at run time."""
    stride = ONE if key.step is None else fixed_index(builder, key.step, "a step")
    if not (step := stride.constant or 0):
        step = -1 if builder.proves(less(stride, 0)) else 1
        builder.check(at_least(stride * step, 1), "range", "a slice's step must not be zero or of changing sign")

    def bound(value: Value) -> Index | None:
        if value is None:
            return None
        given = fixed_index(builder, value, "a slice's bound")
        if builder.proves(less(given, 0)):
            return given + length
        if builder.proves(disjunction([at_least(given, 0), less(given + length, int(step > 0))])):
            return given
        return data_index(builder.keep("bound", Select(Op("lt", (given, ZERO)), given + length, given)))

    start = slice_start(bound(key.start), step, length)
    count = step_count(start, slice_stop(bound(key.stop), step, length), step)
    if not stride.constant:  # the count is still that for a step of 1 or -1
        count = data_index(builder.keep("count", Op("neg", (Op("floordiv", (-count, stride * step)),))))
        count = least(greatest(count, 0), length)
    return Slice(start, stride, count)


def constant_step(builder: Builder, value: Value) -> int:
    """Converts the step of a range."""
    step = as_index(builder, value, "a step").constant
    if not step:
        raise Refusal("a step must be a constant other than zero", "Count by one, and multiply inside the loop.")
    return step
