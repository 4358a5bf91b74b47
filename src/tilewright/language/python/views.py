"""Subscripts: elements and views of arrays, with NumPy's rules for negative and stray indices."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.errors import BoundsError
from tilewright.ir.bounds import simplify
from tilewright.ir.expr import Load, Op, Within, at_least, conjunction, in_range, less
from tilewright.ir.index import ONE, ZERO, Index, ceil_div, datum, greatest, has_data, index, least
from tilewright.ir.notation import expr_text
from tilewright.language.python.builder import Builder
from tilewright.language.python.conversions import as_index
from tilewright.language.python.source import Refusal
from tilewright.language.python.values import Dimension, Value, View


def subscript(builder: Builder, view: View, key: Value) -> Load | View:
    keys = list(key) if isinstance(key, tuple) else [key]
    used = sum(key is not None and key is not Ellipsis for key in keys)
    if used > len(view.dimensions) or sum(key is Ellipsis for key in keys) > 1:
        problem = f"{view.label} has {len(view.dimensions)} axes, but it is given {used} indices"
        raise Refusal(problem, kind=BoundsError)
    is_element = used == len(keys) == len(view.dimensions) and not any(isinstance(key, slice) for key in keys)
    gap = next((n for n, key in enumerate(keys) if key is Ellipsis), len(keys))
    keys[gap : gap + 1] = [slice(None)] * (len(view.dimensions) - used)
    remaining = iter(enumerate(view.dimensions))
    positions: list[Index] = []
    dimensions: list[Dimension] = []
    for key in keys:
        if key is None:
            dimensions.append(Dimension(None, 0, ONE))
            continue
        axis, dimension = next(remaining)
        if isinstance(key, slice):
            start, step, extent = _slice(builder, key, dimension.extent)
            positions.append(start)
            dimensions.append(Dimension(dimension.axis, dimension.step * step, extent))
        else:
            positions.append(_position(builder, as_index(builder, key), view, axis, is_element))
    element = view.element(tuple(positions))
    return element if is_element else replace(view, corner=element.indices, dimensions=tuple(dimensions))


def _position(builder: Builder, value: Index, view: View, axis: int, used_now: bool) -> Index:
    length = view.shape[axis]
    if builder.proves(conjunction(in_range(value, 0, length))):
        return value
    problem = f"an index is out of range for axis {axis} of {view.label}, whose length is {expr_text(length)}"
    if not has_data(value) and builder.demand(conjunction(in_range(value, -length, length)), "index", problem):
        if builder.proves(at_least(value, 0)):
            return value
        return value + length if builder.proves(less(value, 0)) else value % length
    failure = builder.failure("index", problem)
    if not used_now:
        value = datum(builder.keep("position", Within(value, -length, length - 1, failure)))
    return datum(Op("wrap", (Within(value, -length, length - 1, failure), length)))


def _slice(builder: Builder, key: slice, length: Index) -> tuple[Index, int, Index]:
    """The first position, the step and the number of elements."""
    step = 1 if key.step is None else constant_step(builder, key.step)
    low, high = (ZERO, length) if step > 0 else (index(-1), length - 1)

    def bound(value: Value, default: Index) -> Index:
        if value is None:
            return default
        position = as_index(builder, value)
        if not builder.proves(at_least(position, 0)):
            if not builder.proves(less(position, 0)):
                raise Refusal("this slice's bound may or may not be negative", "Wrap it in max(..., 0).")
            position += length
        if has_data(position):
            raise Refusal("a slice's bounds cannot depend on data", "Loop over range(start, stop) instead.")
        if builder.proves(conjunction(in_range(position, low, high + 1))):
            return position
        return simplify(least(greatest(position, low), high), builder.ranges)

    start, stop = bound(key.start, low if step > 0 else high), bound(key.stop, high if step > 0 else low)
    return start, step, step_count(builder, start, stop, step)


def constant_step(builder: Builder, value: Value) -> int:
    step = as_index(builder, value, "a step").constant
    if not step:
        raise Refusal("a step must be a constant other than zero", "Count by one, and multiply inside the loop.")
    return step


def step_count(builder: Builder, start: Index, stop: Index, step: int) -> Index:
    count = ceil_div(stop - start if step > 0 else start - stop, abs(step))
    return count if builder.proves(at_least(count, 0)) else greatest(count, 0)


def transposed(view: View, order: Sequence[int] | None = None) -> View:
    rank = len(view.dimensions)
    order = range(rank)[::-1] if order is None else order
    if not all(type(axis) is int and -rank <= axis < rank for axis in order) or len({a % rank for a in order}) != rank:
        raise Refusal(f"{tuple(order)} is not an order of the {rank} axes of {view.label}")
    return replace(view, dimensions=tuple(view.dimensions[axis] for axis in order))
