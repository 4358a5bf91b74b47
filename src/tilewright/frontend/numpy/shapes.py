"""NumPy's functions that only move elements. Where NumPy returns a view, so do they."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tilewright.arrays import indexing, movement
from tilewright.arrays.lazy import LazyArray
from tilewright.arrays.movement import BORDERS, INFERRED, unsqueeze
from tilewright.arrays.shapes import Shape, broadcast_shape, replaced, shape_text
from tilewright.frontend.numpy.arguments import axes_argument, axis_argument, known_integer
from tilewright.frontend.numpy.selections import repeat
from tilewright.frontend.numpy.strides import reading_order
from tilewright.frontend.python.arrays import (
    as_array,
    check_type,
    converted,
    copy_of,
    in_memory,
    note_order,
    shape_of,
    steady,
    typed_array,
)
from tilewright.frontend.python.broadcasting import operator
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.conversions import as_index, convert_for_store, fold_call
from tilewright.frontend.python.orders import offset_in
from tilewright.frontend.python.registry import ATTRIBUTES, FUNCTIONS, handles
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import (
    ListLiteral,
    Scalar,
    Value,
    View,
    as_view,
    is_known,
    number,
    position,
    positions,
)
from tilewright.frontend.python.views import subscript
from tilewright.ir.arguments import argument_strides, element_offset
from tilewright.ir.bounds import simplify
from tilewright.ir.buffer import Buffer
from tilewright.ir.expr import Load
from tilewright.ir.index import ONE, ZERO, Index, in_quotients, least
from tilewright.ir.inlining_limits import has_complex_index

_MAX_FUSED_DIFFERENCES = 4
"""The order of `np.diff` from which on each step is stored, since each one doubles the formula."""


def _dtype(a: Value) -> Value:
    if isinstance(a, View):
        check_type(a)
    return a.dtype


ATTRIBUTES.update(
    shape=lambda builder, a: tuple(number(simplify(n, builder.ranges)) for n in typed_array(builder, a).shape),
    ndim=lambda builder, a: typed_array(builder, a).rank,
    size=lambda builder, a: number(typed_array(builder, a).size),
    dtype=lambda _, a: _dtype(a),
    itemsize=lambda _, a: a.dtype.itemsize,
)
FUNCTIONS.update({np.shape: ATTRIBUTES["shape"], np.ndim: ATTRIBUTES["ndim"], np.size: ATTRIBUTES["size"]})


def _copied(array: LazyArray) -> View:
    """Marks a rearrangement as a new array, which shares no elements with its operand."""
    return replace(as_view(array), is_stored=False, offset=offset_in(range(array.rank)))


def _items(given: Value) -> tuple[Value, ...]:
    return given if isinstance(given, tuple) else (given,)


# Views


@handles(np.expand_dims)
def _expand_dims(builder: Builder, a: Value, axis: Value) -> View:
    view = as_array(builder, a)
    return unsqueeze(view, axes_argument(builder, axis, view.rank + len(_items(axis))))


def at_least_rank(rank: int, builder: Builder, a: Value, /) -> View:
    """Adds leading axes of one element, as `np.atleast_2d` does."""
    view = as_array(builder, a)
    return unsqueeze(view, range(rank - view.rank))


handles(np.atleast_1d)(partial(at_least_rank, 1))
handles(np.atleast_2d)(partial(at_least_rank, 2))


@handles(np.squeeze, "squeeze")
def _squeeze(builder: Builder, a: Value, axis: Value = None) -> View:
    view = as_array(builder, a)
    if axis is not None:
        return movement.squeeze(view, axes_argument(builder, axis, view.rank))
    if any(extent.terms for extent in view.shape):
        problem = f"the shape of {view.label} is not known when the kernel is compiled"
        raise Refusal(problem, "Name the axis to squeeze.")
    return movement.squeeze(view, [n for n, extent in enumerate(view.shape) if extent == ONE])


@handles(np.transpose)
def _transpose(builder: Builder, a: Value, axes: Value = None) -> View:
    view = as_array(builder, a)
    order = range(view.rank)[::-1] if axes is None else [known_integer(builder, n, "an axis") for n in _items(axes)]
    return movement.transpose(view, order)


@handles("transpose")
def _transpose_method(builder: Builder, a: Value, /, *axes: Value) -> View:
    return _transpose(builder, a, axes[0] if len(axes) == 1 else axes or None)


@handles(np.swapaxes, "swapaxes")
def _swap_axes(builder: Builder, a: Value, axis1: Value, axis2: Value) -> View:
    return movement.swap_axes(as_array(builder, a), *(known_integer(builder, n, "an axis") for n in (axis1, axis2)))


ATTRIBUTES.update(T=_transpose, mT=lambda builder, a: _swap_axes(builder, a, -1, -2))


@handles(np.moveaxis)
def _move_axis(builder: Builder, a: Value, source: Value, destination: Value) -> View:
    view = as_array(builder, a)
    return movement.move_axes(view, *(axes_argument(builder, axes, view.rank) for axes in (source, destination)))


@handles(np.flip)
def _flip(builder: Builder, m: Value, axis: Value = None) -> View:
    view = as_array(builder, m)
    return movement.flip(view, axes_argument(builder, axis, view.rank))


handles(np.flipud)(lambda builder, m: _flip(builder, m, 0))
handles(np.fliplr)(lambda builder, m: _flip(builder, m, 1))


@handles(np.rot90)
def _rotate(builder: Builder, m: Value, k: Value = 1, axes: Value = (0, 1)) -> View:
    view = as_array(builder, m)
    plane = axes_argument(builder, axes, view.rank)
    if len(plane) != 2:
        raise Refusal("np.rot90 takes two axes")
    for _ in range(known_integer(builder, k, "the number of turns") % 4):
        view = movement.swap_axes(movement.flip(view, plane[1:]), *plane)
    return view


@handles(np.broadcast_to)
def _broadcast_to(builder: Builder, array: Value, shape: Value) -> View:
    view = as_array(builder, array)
    wanted = shape_of(builder, shape)
    if view.rank > len(wanted):
        raise Refusal(f"{view.label} has more axes than the shape {shape_text(wanted)}")
    return replace(movement.broadcast_to(view, wanted), is_writable=False)


@handles(np.broadcast_arrays)
def _broadcast_arrays(builder: Builder, /, *arrays: Value) -> tuple[View, ...]:
    views = [as_array(builder, each) for each in arrays]
    shape = broadcast_shape(*(view.shape for view in views))
    return tuple(x if x.shape == shape else replace(movement.broadcast_to(x, shape), is_writable=False) for x in views)


@handles(np.broadcast_shapes)
def _broadcast_shapes(builder: Builder, /, *shapes: Value) -> Value:
    return tuple(map(number, broadcast_shape(*(shape_of(builder, each) for each in shapes))))


@handles(np.diagonal, "diagonal")
def diagonal(builder: Builder, a: Value, offset: Value = 0, axis1: Value = 0, axis2: Value = 1) -> View:
    """Translates `np.diagonal`, whose result is read-only."""
    view = as_array(builder, a)
    shift = known_integer(builder, offset, "the offset of a diagonal")
    return replace(movement.diagonal(view, shift, axes_argument(builder, (axis1, axis2), view.rank)), is_writable=False)


@handles(sliding_window_view)
def _windows(builder: Builder, x: Value, window_shape: Value, axis: Value = None) -> View:
    view = as_array(builder, x)
    sides = shape_of(builder, window_shape)
    return replace(movement.sliding_windows(view, sides, axes_argument(builder, axis, view.rank)), is_writable=False)


@handles(np.split)
def _split(builder: Builder, ary: Value, indices_or_sections: Value, axis: Value = 0) -> ListLiteral:
    view = as_array(builder, ary)
    own = axis_argument(builder, axis, view.rank)
    if isinstance(indices_or_sections, tuple):
        parts = pairwise([0, *indices_or_sections, None])
        return ListLiteral(subscript(builder, view, (*[slice(None)] * own, slice(*ends))) for ends in parts)
    count = known_integer(builder, indices_or_sections, "the number of parts")
    if count < 1:
        raise Refusal("np.split needs at least one part")
    return ListLiteral(movement.split(view, own, [view.shape[own] // count] * count))


@handles(np.array_split)
def _split_unevenly(builder: Builder, ary: Value, indices_or_sections: Value, axis: Value = 0) -> ListLiteral:
    if isinstance(indices_or_sections, tuple):
        return _split(builder, ary, indices_or_sections, axis)
    view = as_array(builder, ary)
    extent = view.shape[axis_argument(builder, axis, view.rank)]
    if (count := known_integer(builder, indices_or_sections, "the number of parts")) < 1:
        raise Refusal("np.array_split needs at least one part")
    cuts = (extent // count * n + least(extent % count, n) for n in range(1, count))
    return _split(builder, view, tuple(map(number, cuts)), axis)


# Reshaping, which gives a view or a copy, depending on the strides


def _reshaped(builder: Builder, view: View, shape: Shape) -> View:
    """Reshapes as NumPy does, which shares the elements exactly if their addresses step evenly along each new axis."""
    result = movement.reshape(view, shape)
    if not view.is_stored or not isinstance(load := result.value, Load):
        return result
    if len(movement.regrouped_axes(view.shape, result.shape)[0]) < 2 and not has_complex_index(load):
        return result
    ranges = movement.ranges_within(positions(result.rank), result.shape)
    offset = simplify(_offset_of(load), ranges)
    is_even = all(offset.coefficient(str(value.name)) is not None for value in positions(result.rank))
    is_symbolic = any(extent.terms for extent in (*view.shape, *load.buffer.shape))
    if load.buffer.name in builder.unordered or (is_symbolic and not is_even):
        problem = "this array is changed after a reshape, which NumPy may or may not have copied"
        if has_complex_index(load):  # Nothing may change either from here on, so a copy is as good.
            result = copy_of(builder, result)
            builder.unordered.add(result.buffer.name)
        builder.seal([load.buffer, result.buffer], Refusal(problem, "Reshape a copy of it."))
        return result
    if is_even and has_complex_index(load):
        simpler = _element_at(load.buffer, offset) if load.buffer.strides is None else simplify(load, ranges)
        return replace(result, value=simpler)
    return result if is_even else _copied(result)


def _offset_of(load: Load) -> Index:
    return in_quotients(element_offset(load))


def _element_at(buffer: Buffer, offset: Index) -> Load:
    """Returns the element at an offset into a dense buffer."""
    steps = zip(argument_strides(buffer), buffer.shape, strict=True)
    return Load(buffer, tuple(offset // step % extent for step, extent in steps))


@handles(np.reshape)
def _reshape(builder: Builder, a: Value, /, shape: Value, order: Value = None) -> View:
    view = as_array(builder, a)
    if list(reading_order(builder, order, view, "CFA")) != list(range(view.rank)) or order in ("F", "f"):
        return _transpose(builder, _reshape(builder, _transpose(builder, view), _items(shape)[::-1]))
    is_inferred = [as_index(builder, n, "an extent") == INFERRED for n in _items(shape)]
    known = iter(shape_of(builder, tuple(n for n, skip in zip(_items(shape), is_inferred, strict=True) if not skip)))
    return _reshaped(builder, view, tuple(INFERRED if skip else next(known) for skip in is_inferred))


@handles("reshape")
def _reshape_method(builder: Builder, a: Value, /, *shape: Value, order: Value = None) -> View:
    return _reshape(builder, a, shape[0] if len(shape) == 1 else shape, order)


@handles("flatten")
def flattened(builder: Builder, a: Value, /, order: Value = None) -> View:
    """Translates `a.flatten()`, which is always a new array."""
    view = as_array(builder, a)
    view = movement.transpose(view, reading_order(builder, order, view, "CFAK"))
    return _copied(movement.reshape(view, [view.size]))


def _flat(builder: Builder, a: Value) -> View:
    """Translates `a.flat`, as a vector that shares the elements whatever their strides."""
    view = in_memory(builder, as_array(builder, a))
    return movement.reshape(view, [view.size])


ATTRIBUTES["flat"] = _flat


@handles(np.ravel, "ravel")
def _ravel(builder: Builder, a: Value, order: Value = None) -> View:
    """Translates `np.ravel`, which shares only consecutive elements."""
    view = typed_array(builder, a)
    view = movement.transpose(view, reading_order(builder, order, view, "CFAK"))
    result = _reshaped(builder, view, (view.size,))
    if not result.is_stored or not isinstance(load := result.value, Load) or load.buffer.name in builder.sealed:
        return result
    step = _offset_of(load).coefficient(str(position(0).name))
    if load.buffer.name in builder.unordered or (result.shape[0].terms and step != 1):
        problem = "this array is changed after a ravel, which NumPy may or may not have copied"
        builder.seal([load.buffer], Refusal(problem, "Use flatten."))
        return result
    return result if step in (0, 1) else _copied(result)


# New arrays


def along_axis(builder: Builder, a: Value, axis: Value) -> tuple[View, int]:
    """Converts an array and its axis, for a function that flattens the array if the axis is None."""
    view = flattened(builder, a) if axis is None else as_array(builder, a)
    return view, axis_argument(builder, 0 if axis is None else axis, view.rank)


@handles(np.concatenate)
def _concatenate(builder: Builder, arrays: Value, /, axis: Value = 0) -> View:
    if not isinstance(arrays, tuple) or not arrays:
        raise Refusal("the arrays to join must be written as a list or a tuple")
    parts = [flattened(builder, each) if axis is None else as_array(builder, each) for each in arrays]
    own = axis_argument(builder, 0 if axis is None else axis, parts[0].rank)
    dtype = fold_call(np.result_type, *(part.dtype for part in parts))
    result = as_view(movement.concatenate([converted(builder, part, dtype) for part in parts], own))
    note_order(builder, result, *parts)
    return result


handles(np.append)(lambda builder, arr, values, axis=None: _concatenate(builder, (arr, values), axis))


def _each(builder: Builder, arrays: Value) -> list[View]:
    return [as_array(builder, each) for each in arrays] if isinstance(arrays, tuple) else []


@handles(np.stack)
def _stack(builder: Builder, arrays: Value, axis: Value = 0) -> View:
    return _concatenate(builder, tuple(_expand_dims(builder, part, axis) for part in _each(builder, arrays)), axis)


@handles(np.vstack)
def _vstack(builder: Builder, arrays: Value, /) -> View:
    return _concatenate(builder, tuple(at_least_rank(2, builder, part) for part in _each(builder, arrays)))


@handles(np.hstack)
def _hstack(builder: Builder, arrays: Value, /) -> View:
    parts = tuple(at_least_rank(1, builder, part) for part in _each(builder, arrays))
    return _concatenate(builder, parts, 1 if parts and parts[0].rank > 1 else 0)


@handles(np.column_stack)
def _column_stack(builder: Builder, arrays: Value, /) -> View:
    return _concatenate(builder, tuple(unsqueeze(part, range(part.rank, 2)) for part in _each(builder, arrays)), 1)


def _for_each_side(given: Value, rank: int) -> list[tuple[Value, Value]]:
    rows = given if isinstance(given, tuple) and all(isinstance(row, tuple) for row in given) else (given,)
    pairs = [row * (2 // len(row)) if isinstance(row, tuple) and row else (row, row) for row in rows]
    if len(pairs) not in (1, rank) or any(len(pair) != 2 for pair in pairs):
        raise Refusal(f"np.pad takes a number, a pair, or a pair for each of the {rank} axes")
    return pairs * (rank // len(pairs))


@handles(np.pad)
def _pad(
    builder: Builder, array: Value, pad_width: Value, mode: Value = "constant", constant_values: Value = 0
) -> View:
    view = as_array(builder, array)
    pairs = (shape_of(builder, pair) for pair in _for_each_side(pad_width, view.rank))
    widths = {axis: (before, after) for axis, (before, after) in enumerate(pairs)}
    if mode == "constant" and not isinstance(constant_values, tuple | View):
        filling = as_array(builder, Scalar(convert_for_store(builder, constant_values, view.dtype), False))
        return as_view(movement.pad(view, widths, filling))
    if not is_known(mode) or mode not in BORDERS:
        raise Refusal(f"np.pad supports one constant, and the modes {', '.join(BORDERS)}")
    return _copied(movement.extend(view, widths, mode))


@handles(np.roll)
def _roll(builder: Builder, a: Value, shift: Value, axis: Value = None) -> View:
    view = as_array(builder, a)
    if axis is None:
        return movement.reshape(_roll(builder, flattened(builder, view), shift, 0), view.shape)
    shifts, axes = _items(shift), _items(axis)
    count = max(len(shifts), len(axes))
    if {len(shifts), len(axes)} - {1, count}:
        raise Refusal("np.roll needs a shift for each axis")
    totals = [ZERO] * view.rank
    for n in range(count):
        own = axis_argument(builder, axes[n % len(axes)], view.rank)
        totals[own] += as_index(builder, steady(builder, shifts[n % len(shifts)]), "a shift")
    return _copied(movement.roll(view, totals))


@handles(np.tile)
def _tile(builder: Builder, a: Value, /, reps: Value) -> View:
    counts = shape_of(builder, reps)
    return _copied(movement.tile(as_array(builder, a), counts))


@handles(np.repeat, "repeat")
def _repeat(builder: Builder, a: Value, repeats: Value, axis: Value = None) -> Value:
    if isinstance(repeats, tuple | View):
        return partial(repeat, a, repeats, axis)
    return _copied(movement.repeat(*along_axis(builder, a, axis), shape_of(builder, repeats)[0]))


@handles(np.take, "take")
def _take(builder: Builder, a: Value, indices: Value, axis: Value = None) -> Value:
    view, own = along_axis(builder, a, axis)
    return subscript(builder, _copied(view), (*[slice(None)] * own, indices))


@handles(np.take_along_axis)
def _take_along_axis(builder: Builder, arr: Value, indices: Value, axis: Value = -1) -> View:
    view, own = along_axis(builder, arr, axis)
    places = as_array(builder, indices)
    if places.rank != view.rank:
        raise Refusal(f"the indices of np.take_along_axis must have {view.rank} axes, as {view.label} has")
    others = broadcast_shape(*(replaced(x.shape, own, ONE) for x in (view, places)))
    view, places = (movement.broadcast_to(x, replaced(others, own, x.shape[own])) for x in (view, places))
    return _copied(indexing.take_along_axis(view, places, own))


@handles(np.diff)
def _diff(
    builder: Builder, a: Value, n: Value = 1, axis: Value = -1, prepend: Value = None, append: Value = None
) -> Value:
    view = as_array(builder, a)
    own = axis_argument(builder, axis, view.rank)
    outer = (slice(None),) * own
    parts = [as_array(builder, each) for each in (prepend, view, append) if each is not None]
    if len(parts) > 1 and n != 0:
        edge = replaced(view.shape, own, ONE)
        view = _concatenate(builder, tuple(x if x.rank else movement.broadcast_to(x, edge) for x in parts), own)
    for order in range(known_integer(builder, n, "the order of a difference")):
        if order >= _MAX_FUSED_DIFFERENCES:
            view = in_memory(builder, view)
        sides = (subscript(builder, view, (*outer, part)) for part in (slice(1, None), slice(None, -1)))
        view = operator(builder, "ne" if view.dtype.kind == "b" else "sub", *sides)
    return view


def triangle(upper: bool, builder: Builder, m: Value, k: Value = 0) -> Value:
    """Translates `np.triu` or `np.tril`."""
    return movement.triangle(as_array(builder, m), as_index(builder, steady(builder, k), "a diagonal"), upper)


handles(np.triu)(partial(triangle, True))
handles(np.tril)(partial(triangle, False))
