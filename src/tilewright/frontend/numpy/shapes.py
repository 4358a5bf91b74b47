"""Functions that only move elements. Where NumPy returns a view, so do they."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tilewright.errors import RangeError
from tilewright.frontend.numpy.elementwise import operator
from tilewright.frontend.numpy.registry import (
    ATTRIBUTES,
    FUNCTIONS,
    METHODS,
    axes_of,
    axis_of,
    handles,
    known_integer,
)
from tilewright.frontend.python.arrays import (
    Shape,
    allocated,
    as_array,
    assign,
    box,
    broadcast_to,
    check_type,
    copy_of,
    in_memory,
    is_row_major,
    same_extent,
    same_shape,
    shape_of,
    shape_text,
    steady,
    typed_array,
)
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.conversions import as_index, computed, stored
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import Scalar, Value, View, is_known, number, position, positions
from tilewright.frontend.python.views import subscript, transposed
from tilewright.ir.bounds import ranges_of, simplify
from tilewright.ir.buffer import Buffer
from tilewright.ir.calls import argument_strides
from tilewright.ir.expr import Load, at_least, conjunction, const, in_range, select
from tilewright.ir.growth import is_intricate
from tilewright.ir.index import ONE, ZERO, Index, greatest, has_data, in_quotients, index, least, product

_MAX_FUSED_DIFFERENCES = 4
"""Each one doubles the formula."""


def _dtype(a: Value) -> Value:
    if isinstance(a, View):
        check_type(a)
    return a.dtype


ATTRIBUTES.update(
    shape=lambda builder, a: tuple(number(simplify(n, builder.ranges)) for n in typed_array(builder, a).shape),
    ndim=lambda builder, a: typed_array(builder, a).rank,
    size=lambda builder, a: number(product(typed_array(builder, a).shape)),
    dtype=lambda _, a: _dtype(a),
    itemsize=lambda _, a: a.dtype.itemsize,
    T=lambda builder, a: transposed(as_array(builder, a)),
    mT=lambda builder, a: METHODS["swapaxes"](builder, a, -1, -2),
)
FUNCTIONS.update({np.shape: ATTRIBUTES["shape"], np.ndim: ATTRIBUTES["ndim"], np.size: ATTRIBUTES["size"]})


def _replaced(items: Sequence[Index], axis: int, *new: Index) -> Shape:
    return *items[:axis], *new, *items[axis + 1 :]


def _copied(view: View) -> View:
    return replace(view, is_stored=False)


def with_axes(view: View, axes: Sequence[int]) -> View:
    """With axes of one element at these places."""
    old = [n for n in range(view.rank + len(axes)) if n not in axes]
    shape = [view.shape[old.index(n)] if n in old else ONE for n in range(view.rank + len(axes))]
    return view.mapped(shape, list(map(position, old)))


@handles(np.expand_dims)
def _expand_dims(builder: Builder, a: Value, axis: Value) -> View:
    view = as_array(builder, a)
    return with_axes(view, axes_of(builder, axis, view.rank + (len(axis) if isinstance(axis, tuple) else 1)))


@handles(np.squeeze, "squeeze")
def _squeeze(builder: Builder, a: Value, axis: Value = None) -> View:
    view = as_array(builder, a)
    if axis is None and any(extent.terms for extent in view.shape):
        raise Refusal(
            f"the shape of {view.label} is not known when the kernel is compiled", "Name the axis to squeeze."
        )
    gone = [n for n in axes_of(builder, axis, view.rank) if axis is not None or view.shape[n] == ONE]
    for n in gone:
        same_extent(builder, view.shape[n], ONE, f"axis {n} of {view.label} has more than one element")
    kept = [n for n in range(view.rank) if n not in gone]
    return view.mapped(
        [view.shape[n] for n in kept], [position(kept.index(n)) if n in kept else ZERO for n in range(view.rank)]
    )


@handles(np.transpose)
def _transpose(builder: Builder, a: Value, axes: Value = None) -> View:
    return transposed(as_array(builder, a), axes)


@handles("transpose")
def _transpose_method(builder: Builder, a: Value, /, *axes: Value) -> View:
    return _transpose(builder, a, axes[0] if len(axes) == 1 and not isinstance(axes[0], int) else axes or None)


@handles(np.swapaxes, "swapaxes")
def _swap_axes(builder: Builder, a: Value, axis1: Value, axis2: Value) -> View:
    view = as_array(builder, a)
    first, second = (axis_of(builder, axis, view.rank) for axis in (axis1, axis2))
    return transposed(view, [{first: second, second: first}.get(n, n) for n in range(view.rank)])


@handles(np.moveaxis)
def _move_axis(builder: Builder, a: Value, source: Value, destination: Value) -> View:
    view = as_array(builder, a)
    moved = dict(computed(list, zip(*(axes_of(builder, n, view.rank) for n in (destination, source)), strict=True)))
    others = (n for n in range(view.rank) if n not in moved.values())
    return transposed(view, [moved[n] if n in moved else next(others) for n in range(view.rank)])


@handles(np.flip)
def _flip(builder: Builder, m: Value, axis: Value = None) -> View:
    view = as_array(builder, m)
    axes = axes_of(builder, axis, view.rank)
    return view.mapped(
        view.shape, [extent - 1 - position(n) if n in axes else position(n) for n, extent in enumerate(view.shape)]
    )


handles(np.flipud)(lambda builder, m: _flip(builder, m, 0))
handles(np.fliplr)(lambda builder, m: _flip(builder, m, 1))


@handles(np.broadcast_to)
def _broadcast_to(builder: Builder, array: Value, shape: Value) -> View:
    view, wanted = as_array(builder, array), shape_of(builder, shape)
    if view.rank > len(wanted):
        raise Refusal(f"{view.label} has more axes than the shape {shape_text(wanted)}")
    return replace(broadcast_to(builder, view, wanted), is_writable=False)


@handles(np.diagonal, "diagonal")
def diagonal(builder: Builder, a: Value, offset: Value = 0, axis1: Value = 0, axis2: Value = 1) -> View:
    view, shift = as_array(builder, a), known_integer(builder, offset, "the offset of a diagonal")
    axes = axes_of(builder, (axis1, axis2), view.rank)
    starts, kept = (
        dict(zip(axes, (max(-shift, 0), max(shift, 0)), strict=True)),
        [n for n in range(view.rank) if n not in axes],
    )
    count = simplify(greatest(least(*(view.shape[n] - start for n, start in starts.items())), 0), builder.ranges)
    at = [position(len(kept)) + starts[n] if n in axes else position(kept.index(n)) for n in range(view.rank)]
    return replace(view.mapped([*(view.shape[n] for n in kept), count], at), is_writable=False)


@handles(sliding_window_view)
def _windows(builder: Builder, x: Value, window_shape: Value, axis: Value = None) -> View:
    view, sides = as_array(builder, x), shape_of(builder, window_shape)
    shape, at, axes = list(view.shape), list(positions(view.rank)), axes_of(builder, axis, view.rank)
    if len(axes) != len(sides):
        raise Refusal(f"a window of {len(sides)} axes does not suit {len(axes)} axes of {view.label}")
    for n, (own, side) in enumerate(zip(axes, sides, strict=True)):
        builder.check(at_least(shape[own], side), "range", f"the window is larger than {view.label}")
        shape[own], at[own] = shape[own] - side + 1, at[own] + position(view.rank + n)
    return replace(view.mapped([*shape, *sides], at), is_writable=False)


def _reshaped(builder: Builder, view: View, shape: Shape) -> View:
    """It shares the elements exactly if their addresses step evenly along each new axis."""
    old, new = ([n for n, extent in enumerate(own) if extent != ONE] for own in (view.shape, shape))
    at = [ZERO] * view.rank
    while old and new and view.shape[old[0]] == shape[new[0]]:
        at[old.pop(0)] = position(new.pop(0))
    while old and new and view.shape[old[-1]] == shape[new[-1]]:
        at[old.pop()] = position(new.pop())
    flat = sum((position(n) * product(shape[m] for m in new if m > n) for n in new), ZERO)
    for n in old:
        step = product(view.shape[m] for m in old if m > n)
        digit = flat // (ONE if step == ZERO else step)
        at[n] = digit if n == old[0] or view.shape[n] == ZERO else digit % view.shape[n]
    ranges = {**builder.ranges, **ranges_of(box(positions(len(shape)), shape))}
    result = view.mapped(shape, [simplify(value, ranges) for value in at])
    if not view.is_stored or not isinstance(load := result.value, Load) or (len(old) < 2 and not is_intricate(load)):
        return result
    offset = sum((a * b for a, b in zip(load.indices, argument_strides(load.buffer), strict=True)), ZERO)
    offset = simplify(in_quotients(offset), ranges)
    is_even = all(offset.coefficient(str(value.name)) is not None for value in positions(len(shape)))
    if load.buffer.name in builder.unordered or (
        not is_even and any(n.terms for n in (*view.shape, *load.buffer.shape))
    ):
        problem = "this array is changed after a reshape, which NumPy may or may not have copied"
        if is_intricate(load):  # Nothing may change either from here on, so a copy is as good.
            result = copy_of(builder, result)
            builder.unordered.add(result.buffer.name)
        builder.seal([load.buffer, result.buffer], Refusal(problem, "Reshape a copy of it."))
        return result
    if is_even and is_intricate(load):
        return replace(
            result, value=_element_at(load.buffer, offset) if load.buffer.strides is None else simplify(load, ranges)
        )
    return result if is_even else _copied(result)


def _element_at(buffer: Buffer, offset: Index) -> Load:
    """Of a dense buffer."""
    steps = zip(argument_strides(buffer), buffer.shape, strict=True)
    return Load(buffer, tuple(offset // step % extent for step, extent in steps))


@handles(np.reshape)
def reshape(builder: Builder, a: Value, /, shape: Value) -> View:
    view, given = as_array(builder, a), shape if isinstance(shape, tuple) else (shape,)
    extents = [as_index(builder, n, "an extent") for n in given]
    known = list(shape_of(builder, tuple(n for n, extent in zip(given, extents, strict=True) if extent != index(-1))))
    problem = f"{view.label}, of shape {shape_text(view.shape)}, cannot take the shape {shape_text(tuple(extents))}"
    left, right = list(view.shape), []
    for extent in known:
        left.remove(extent) if extent in left else right.append(extent)
    if len(known) + 1 == len(extents) and all(n.terms or n.offset > 0 for n in known):
        builder.check(conjunction(at_least(n, 1) for n in known if not has_data(n)), "range", problem)
        right.append(missing := simplify(product(left) // product(right), builder.ranges))
        known.insert(extents.index(index(-1)), missing)
    if len(known) != len(extents):
        raise Refusal(problem, kind=RangeError)
    if ZERO not in known or ZERO not in view.shape:
        same_extent(builder, product(left), product(right), problem)
    return _reshaped(builder, view, tuple(known))


@handles("reshape")
def _reshape_method(builder: Builder, a: Value, /, *shape: Value) -> View:
    return reshape(builder, a, shape[0] if len(shape) == 1 else shape)


@handles("flatten")
def flattened(builder: Builder, a: Value, /) -> View:
    view = _copied(as_array(builder, a))
    return _reshaped(builder, view, (product(view.shape),))


@handles(np.ravel, "ravel")
def _ravel(builder: Builder, a: Value) -> View:
    """Only consecutive elements are shared."""
    result = _reshaped(builder, view := typed_array(builder, a), (product(view.shape),))
    if not result.is_stored or not isinstance(load := result.value, Load) or load.buffer.name in builder.sealed:
        return result
    offset = in_quotients(sum((a * b for a, b in zip(load.indices, argument_strides(load.buffer), strict=True)), ZERO))
    if load.buffer.name in builder.unordered or (
        result.shape[0].terms and offset.coefficient(str(position(0).name)) != 1
    ):
        problem = "this array is changed after a ravel, which NumPy may or may not have copied"
        builder.seal([load.buffer], Refusal(problem, "Use flatten."))
        return result
    return result if offset.coefficient(str(position(0).name)) in (0, 1) else _copied(result)


@handles(np.concatenate)
def concatenate(builder: Builder, arrays: Value, /, axis: Value = 0) -> View:
    if not isinstance(arrays, tuple) or not arrays:
        raise Refusal("the arrays to join must be written as a list or a tuple")
    parts = [flattened(builder, each) if axis is None else as_array(builder, each) for each in arrays]
    first, along = parts[0], axis_of(builder, axis or 0, parts[0].rank)
    for part in parts:
        one, other = (_replaced(each.shape, along, *[ONE] * (each.rank > along)) for each in (first, part))
        same_shape(builder, one, other, "the arrays to join must agree in all other axes")
    starts = [ZERO, *accumulate(part.shape[along] for part in parts)]
    result = allocated(
        builder, _replaced(first.shape, along, starts[-1]), computed(np.result_type, *(p.dtype for p in parts))
    )
    builder.unordered.update([result.buffer.name] * (not all(is_row_major(builder, part) for part in parts)))
    for part, start in zip(parts, starts, strict=False):
        assign(
            builder, result.mapped(part.shape, _replaced(positions(part.rank), along, position(along) + start)), part
        )
    return result


def _each(builder: Builder, arrays: Value) -> list[View]:
    return [as_array(builder, each) for each in arrays] if isinstance(arrays, tuple) else []


@handles(np.stack)
def _stack(builder: Builder, arrays: Value, axis: Value = 0) -> View:
    parts = _each(builder, arrays)
    return concatenate(builder, tuple(_expand_dims(builder, part, axis) for part in parts), axis)


@handles(np.vstack)
def _vstack(builder: Builder, arrays: Value, /) -> View:
    return concatenate(builder, tuple(with_axes(part, range(2 - part.rank)) for part in _each(builder, arrays)))


@handles(np.hstack)
def _hstack(builder: Builder, arrays: Value, /) -> View:
    parts = tuple(with_axes(part, range(1 - part.rank)) for part in _each(builder, arrays))
    return concatenate(builder, parts, int(bool(parts) and parts[0].rank > 1))


@handles(np.column_stack)
def _column_stack(builder: Builder, arrays: Value, /) -> View:
    return concatenate(builder, tuple(with_axes(part, range(part.rank, 2)) for part in _each(builder, arrays)), 1)


def _for_each_side(given: Value, rank: int) -> list[tuple[Value, Value]]:
    rows = given if isinstance(given, tuple) and all(isinstance(row, tuple) for row in given) else (given,)
    pairs = [row * (2 // len(row)) if isinstance(row, tuple) and row else (row, row) for row in rows]
    if len(pairs) not in (1, rank) or any(len(pair) != 2 for pair in pairs):
        raise Refusal(f"np.pad takes a number, a pair, or a pair for each of the {rank} axes")
    return pairs * (rank // len(pairs))


def _reflected(value: Index, period: Index, top: Index) -> Index:
    return least(value % period, top - value % period) if period != ZERO else ZERO


_BORDERS: dict[str, Callable[[Index, Index], Index]] = {
    "edge": lambda value, n: least(greatest(value, 0), n - 1),
    "wrap": lambda value, n: value % n,
    "reflect": lambda value, n: _reflected(value, n * 2 - 2, n * 2 - 2),
    "symmetric": lambda value, n: _reflected(value, n * 2, n * 2 - 1),
}


@handles(np.pad)
def _pad(
    builder: Builder, array: Value, pad_width: Value, mode: Value = "constant", constant_values: Value = 0
) -> View:
    view = as_array(builder, array)
    widths = [shape_of(builder, pair) for pair in _for_each_side(pad_width, view.rank)]
    shape = [extent + before + after for extent, (before, after) in zip(view.shape, widths, strict=True)]
    at = [position(n) - before for n, (before, _) in enumerate(widths)]
    if mode == "constant" and not isinstance(constant_values, tuple | View):
        inside = conjunction(c for value, n in zip(at, view.shape, strict=True) for c in in_range(value, 0, n))
        filling = as_array(builder, Scalar(stored(builder, constant_values, view.dtype), False)).value
        return View(view.label, tuple(shape), select(inside, view.element(at), filling))
    if not is_known(mode) or mode not in _BORDERS:
        raise Refusal(f"np.pad supports one constant, and the modes {', '.join(_BORDERS)}")
    builder.check(
        conjunction(at_least(n, 1) for n in view.shape), "range", f"{view.label} is empty, so it cannot be extended"
    )
    return _copied(view.mapped(shape, [_BORDERS[mode](value, n) for value, n in zip(at, view.shape, strict=True)]))


@handles(np.roll)
def _roll(builder: Builder, a: Value, shift: Value, axis: Value = None) -> View:
    view = as_array(builder, a)
    if axis is None:
        return _copied(_reshaped(builder, _roll(builder, flattened(builder, view), shift, 0), view.shape))
    shifts, axes = (given if isinstance(given, tuple) else (given,) for given in (shift, axis))
    count, at = max(len(shifts), len(axes)), list(positions(view.rank))
    if {len(shifts), len(axes)} - {1, count}:
        raise Refusal("np.roll needs a shift for each axis")
    for n in range(count):
        own = axis_of(builder, axes[n % len(axes)], view.rank)
        at[own] -= as_index(builder, steady(builder, shifts[n % len(shifts)]), "a shift")
    wrapped = [
        value if value == position(n) or view.shape[n] == ZERO else value % view.shape[n] for n, value in enumerate(at)
    ]
    return _copied(view.mapped(view.shape, wrapped))


@handles(np.tile)
def _tile(builder: Builder, a: Value, /, reps: Value) -> View:
    counts = shape_of(builder, reps)
    view = with_axes(own := as_array(builder, a), range(len(counts) - own.rank))
    pairs = list(zip(view.shape, (ONE,) * (view.rank - len(counts)) + counts, strict=True))
    at = [
        position(n) if count == ONE or extent == ZERO else position(n) % extent
        for n, (extent, count) in enumerate(pairs)
    ]
    return _copied(view.mapped([extent * count for extent, count in pairs], at))


@handles(np.repeat, "repeat")
def _repeat(builder: Builder, a: Value, repeats: Value, axis: Value = None) -> View:
    if isinstance(repeats, tuple | View):
        raise Refusal("np.repeat is supported for one number of repeats")
    view, (count,) = flattened(builder, a) if axis is None else as_array(builder, a), shape_of(builder, repeats)
    along = axis_of(builder, axis or 0, view.rank)
    at = _replaced(positions(view.rank), along, position(along) // (ONE if count == ZERO else count))
    return _copied(view.mapped(_replaced(view.shape, along, view.shape[along] * count), at))


@handles(np.take, "take")
def _take(builder: Builder, a: Value, indices: Value, axis: Value = None) -> Value:
    view = flattened(builder, a) if axis is None else _copied(as_array(builder, a))
    return subscript(builder, view, (*[slice(None)] * axis_of(builder, axis or 0, view.rank), indices))


@handles(np.diff)
def _diff(builder: Builder, a: Value, n: Value = 1, axis: Value = -1) -> Value:
    view = as_array(builder, a)
    outer = (slice(None),) * axis_of(builder, axis, view.rank)
    for order in range(known_integer(builder, n, "the order of a difference")):
        if order >= _MAX_FUSED_DIFFERENCES:
            view = in_memory(builder, view)
        sides = (subscript(builder, view, (*outer, part)) for part in (slice(1, None), slice(None, -1)))
        view = operator(builder, "ne" if view.dtype.kind == "b" else "sub", *sides)
    return view


def _triangle(sign: int, builder: Builder, m: Value, k: Value = 0) -> View:
    view = as_array(builder, m)
    if view.rank < 2:
        raise Refusal(f"a triangle needs two axes, but {view.label} has {view.rank}")
    gap = position(view.rank - 1) - position(view.rank - 2) - as_index(builder, steady(builder, k), "a diagonal")
    return View(view.label, view.shape, select(at_least(gap * sign, 0), view.value, const(0, view.dtype)))


handles(np.triu)(partial(_triangle, 1))
handles(np.tril)(partial(_triangle, -1))
