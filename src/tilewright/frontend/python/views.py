"""Subscripts: elements and views of arrays, with NumPy's rules for negative and stray indices."""

from collections.abc import Sequence
from dataclasses import replace
from types import EllipsisType, NoneType
from typing import cast

from tilewright.errors import BoundsError
from tilewright.frontend.python.arrays import (
    as_array,
    box,
    broadcast_shape,
    copy_of,
    fixed_index,
    same_extent,
    typed_array,
)
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.conversions import as_index
from tilewright.frontend.python.mixed import typed_element
from tilewright.frontend.python.slots import Slot
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import Iteration, Listed, Scalar, Value, View, position, positions
from tilewright.ir.bounds import simplify
from tilewright.ir.dtypes import BOOL, is_integer
from tilewright.ir.expr import Load, Op, Select, Within, at_least, conjunction, disjunction, in_range, less
from tilewright.ir.index import ONE, ZERO, Index, ceil_div, datum, greatest, has_data, index, least
from tilewright.ir.notation import expr_text
from tilewright.ir.stmt import read_by


def subscript(builder: Builder, view: View, key: Value) -> Scalar | View:
    keys = list(key) if isinstance(key, tuple) and not isinstance(key, Listed) else [key]
    view = typed_array(builder, view)
    if len(keys) == 1 and isinstance(keys[0], View) and keys[0].dtype == BOOL:
        return _masked(builder, view, as_array(builder, keys[0]))
    used = sum(key is not None and key is not Ellipsis for key in keys)
    if used > view.rank or sum(key is Ellipsis for key in keys) > 1:
        raise Refusal(f"{view.label} has {view.rank} axes, but it is given {used} indices", kind=BoundsError)
    keys = [_index_array(builder, key, view) if isinstance(key, View | tuple | Iteration) else key for key in keys]
    arrays = [key for key in keys if isinstance(key, View)]
    is_element = used == len(keys) == view.rank and not any(isinstance(key, slice | View) for key in keys)
    picks = [n for n, key in enumerate(keys) if not isinstance(key, slice | NoneType | EllipsisType)]
    are_together = bool(picks) and picks[-1] - picks[0] == len(picks) - 1
    gap = next((n for n, key in enumerate(keys) if key is Ellipsis), len(keys))
    keys[gap : gap + 1] = [slice(None)] * (view.rank - used)
    picked = broadcast_shape(builder, arrays)
    shape, at, start = list(() if are_together else picked), list[Index](), None if are_together else 0
    for key in keys:
        if key is None:
            shape.append(ONE)
        elif isinstance(key, slice):
            first, step, extent = _slice(builder, key, view.shape[len(at)])
            along = position(len(shape))
            at.append(first + (along * step if step.constant else datum(Op("mul", (along, step)))))
            shape.append(extent)
        else:
            if start is None:
                start, shape = len(shape), [*shape, *picked]
            own = positions(start + len(picked))[start:]
            at.append(_position(builder, key, own, picked, view, len(at), is_element))
    if is_element:
        return element_of(builder, view, at)
    return replace(view.mapped(shape, at), is_stored=view.is_stored and not arrays)


def element_of(builder: Builder, view: View, at: Sequence[Index]) -> Scalar:
    """Of an array or of a list."""
    if builder.list_type(view):
        return Slot(builder, builder.lists[view.buffer.name], cast(Load, view.element(at))).read()
    return typed_element(view, view.element(at))


def _index_array(builder: Builder, key: Value, view: View) -> Value:
    array = typed_array(builder, key)
    if not is_integer(array.dtype):
        advice = "A mask must be the only index." if array.dtype == BOOL else "Convert it with astype."
        raise Refusal(f"an array of indices must hold integers, but {array.label} is {array.dtype}", advice)
    if not array.shape:
        return Scalar(array.value, False)
    return copy_of(builder, array) if read_by(array.value) & read_by(view.value) else array


def _masked(builder: Builder, view: View, mask: View) -> View:
    if mask.rank > view.rank:
        raise Refusal(f"the mask {mask.label} has more axes than {view.label}", kind=BoundsError)
    for first, second in zip(mask.shape, view.shape, strict=False):
        same_extent(builder, first, second, f"the mask {mask.label} does not have the shape of {view.label}", "index")
    return replace(view, is_stored=False, mask=mask.value)


def _position(
    builder: Builder, key: Value, own: Sequence[Index], picked: Sequence[Index], view: View, axis: int, used_now: bool
) -> Index:
    """If the key is an array, `own` are the positions in the shape `picked` that it is broadcast to."""
    length, name = view.shape[axis], f"axis {axis} of {view.label}"
    if not isinstance(key, View):
        return _checked(builder, as_index(builder, key), length, name, used_now)
    with builder.nested(builder.context.counting(box(own, picked))):
        return _checked(builder, as_index(builder, Scalar(key.broadcast(own), False)), length, name, True)


def _checked(builder: Builder, value: Index, length: Index, name: str, used_now: bool) -> Index:
    """A position along an axis. Unless it is `used_now`, it is evaluated here, since a view stays where it was made."""
    is_inside = builder.proves(conjunction(in_range(value, 0, length)))
    if is_inside and (used_now or read_by(value) <= builder.sources.keys()):
        return value
    problem = f"an index is out of range for {name}, whose length is {expr_text(length)}"
    if not has_data(value) and builder.demand(conjunction(in_range(value, -length, length)), "index", problem):
        if builder.proves(at_least(value, 0)):
            return value
        return value + length if builder.proves(less(value, 0)) else value % length
    failure = builder.failure("index", problem)
    if is_inside:
        return datum(Within(builder.keep("position", value), ZERO, length - 1, failure))
    if not used_now:
        value = datum(builder.keep("position", Within(value, -length, length - 1, failure)))
    return datum(Op("wrap", (Within(value, -length, length - 1, failure), length)))


def _slice(builder: Builder, key: slice, length: Index) -> tuple[Index, Index, Index]:
    """The first position, the step and the number of elements."""
    stride = ONE if key.step is None else fixed_index(builder, key.step, "a step")
    if not (step := stride.constant or 0):
        step = -1 if builder.proves(less(stride, 0)) else 1
        builder.check(at_least(stride * step, 1), "range", "a slice's step must not be zero or of changing sign")

    def bound(value: Value, default: Index) -> Index:
        if value is None:
            return default
        given = fixed_index(builder, value, "a slice's bound")
        if builder.proves(less(given, 0)):
            return given + length
        if builder.proves(disjunction([at_least(given, 0), less(given + length, int(step > 0))])):
            return given
        return datum(builder.keep("bound", Select(Op("lt", (given, ZERO)), given + length, given)))

    def above(value: Index, limit: Index) -> Index:
        return value if builder.proves(at_least(value, limit)) else simplify(greatest(value, limit), builder.ranges)

    def below(value: Index, limit: Index) -> Index:
        return value if builder.proves(at_least(limit, value)) else simplify(least(value, limit), builder.ranges)

    # A bound beyond the other end leaves no elements, so it needs no cutting.
    if step > 0:
        start, stop = above(bound(key.start, ZERO), ZERO), below(bound(key.stop, length), length)
    else:
        start, stop = below(bound(key.start, length - 1), length - 1), above(bound(key.stop, index(-1)), index(-1))
    if stride.constant:
        return start, stride, step_count(builder, start, stop, step)
    distance = step_count(builder, start, stop, step)
    count = datum(builder.keep("count", Op("neg", (Op("floordiv", (-distance, stride * step)),))))
    return start, stride, least(greatest(count, 0), length)


def constant_step(builder: Builder, value: Value) -> int:
    step = as_index(builder, value, "a step").constant
    if not step:
        raise Refusal("a step must be a constant other than zero", "Count by one, and multiply inside the loop.")
    return step


def step_count(builder: Builder, start: Index, stop: Index, step: int) -> Index:
    count = ceil_div(stop - start if step > 0 else start - stop, abs(step))
    return count if builder.proves(at_least(count, 0)) else greatest(count, 0)


def transposed(view: View, order: Sequence[int] | None = None) -> View:
    rank = view.rank
    order = range(rank)[::-1] if order is None else order
    if not all(type(axis) is int and -rank <= axis < rank for axis in order) or sorted(a % rank for a in order) != list(
        range(rank)
    ):
        raise Refusal(f"{tuple(order)} is not an order of the {rank} axes of {view.label}")
    order = [axis % rank for axis in order]
    return view.mapped([view.shape[axis] for axis in order], [position(order.index(axis)) for axis in range(rank)])
