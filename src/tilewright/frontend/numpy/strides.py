"""What a kernel can ask about an array's memory, the `order` arguments of NumPy's functions, and `as_strided`."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tilewright.arrays import movement
from tilewright.frontend.python.arrays import as_array, copy_of, in_memory, shape_of
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.conversions import as_index
from tilewright.frontend.python.orders import Order, memory_order
from tilewright.frontend.python.registry import ATTRIBUTES, handles
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import Value, View, number, positions
from tilewright.ir.arguments import dense_strides, element_offset
from tilewright.ir.expr import FALSE, Load, at_least, conjunction, disjunction, equal, less, negation
from tilewright.ir.index import ONE, ZERO, Expr, Index, has_data, in_quotients
from tilewright.ir.substitute import substitute


class Flags(NamedTuple):
    """Stands for an array's `flags`."""

    c_contiguous: Value
    f_contiguous: Value
    contiguous: Value


def _steps(builder: Builder, a: Value) -> tuple[View, list[Index]]:
    """Returns an array in memory, and its strides in elements."""
    view = in_memory(builder, as_array(builder, a))
    if view.buffer.name in builder.unordered or any(n.variables - builder.ranges.keys() for n in view.shape):
        raise Refusal(f"the strides that NumPy gives {view.label} are not known", "Take a copy with a.copy().")
    return view, _strides_of(view)


def _strides_of(view: View) -> list[Index]:
    assert isinstance(view.value, Load)
    names = [str(each.name) for each in positions(view.rank)]
    offset = in_quotients(element_offset(view.value))
    origin = dict.fromkeys(names, ZERO)
    return [substitute(offset, origin | {name: ONE}) - substitute(offset, origin) for name in names]


def _is_dense(shape: tuple[Index, ...], steps: list[Index]) -> Expr:
    triples = zip(shape, steps, dense_strides(shape), strict=True)
    agree = conjunction(disjunction([equal(extent, 1), equal(own, dense)]) for extent, own, dense in triples)
    return disjunction([agree, *(less(extent, 1) for extent in shape)])


def order_argument(builder: Builder, order: Value, model: View, allowed: str = "CFAK") -> Order:
    """Converts an `order` argument for an array that is made like a `model`. None stands for the first allowed."""
    letter = allowed[0] if order is None else order.upper() if isinstance(order, str) else "?"
    if len(letter) != 1 or letter not in allowed:
        raise Refusal(f"the order must be one of {', '.join(map(repr, allowed))}")
    if letter == "K" or model.rank < 2:
        return memory_order(builder, model)
    rows = range(model.rank)
    if letter == "A":
        view, steps = _steps(builder, model)
        by_columns = [_is_dense(view.shape[::-1], steps[::-1]), negation(_is_dense(view.shape, steps))]
        letter = "F" if _decided(builder, conjunction(by_columns), view) else "C"
    return rows if letter == "C" else rows[::-1]


def reading_order(builder: Builder, order: Value, view: View, allowed: str) -> Order:
    """Converts an `order` argument that decides where the elements go, so that 'K' must be exactly NumPy's."""
    if order in ("K", "k") and "K" in allowed and view.rank > 1:
        _, steps = _steps(builder, view)
        _decided(builder, FALSE if all(step.constant for step in steps) else None, view)
    return order_argument(builder, order, view, allowed)


def _decided(builder: Builder, condition: Expr | None, view: View) -> bool:
    if condition is None or not (builder.proves(condition) or builder.proves(negation(condition))):
        raise Refusal(f"the order of {view.label} in memory is not known", "Write order='C' or order='F'.")
    return builder.proves(condition)


def in_order(builder: Builder, view: View, order: Order) -> View:
    """Returns an array itself if it is contiguous in some order, and otherwise such a copy."""
    if not view.is_stored:
        return copy_of(builder, view, order=order) if list(order) != sorted(order) else replace(view, offset=None)
    ordered = movement.transpose(view, order)
    is_dense = _is_dense(ordered.shape, _strides_of(ordered))
    is_same = builder.proves(is_dense)
    result = view if is_same else copy_of(builder, view, order=order)
    if view.buffer.name in builder.unordered or not (is_same or builder.proves(negation(is_dense))):
        problem = f"{view.label} is changed after it was made contiguous, which may or may not have copied it"
        builder.seal([view.buffer, result.buffer], Refusal(problem, "Use copy()."))
    return result


def _flags(builder: Builder, a: Value) -> Flags:
    view, steps = _steps(builder, a)
    by_rows = number(_is_dense(view.shape, steps))
    return Flags(by_rows, number(_is_dense(view.shape[::-1], steps[::-1])), by_rows)


def _strides(builder: Builder, a: Value) -> tuple[Value, ...]:
    view, steps = _steps(builder, a)
    return tuple(number(step * view.dtype.itemsize) for step in steps)


ATTRIBUTES.update(
    flags=_flags, strides=_strides, nbytes=lambda builder, a: number(as_array(builder, a).size * a.dtype.itemsize)
)


@handles(np.lib.stride_tricks.as_strided)
def _as_strided(builder: Builder, x: Value, shape: Value, strides: Value, *, writeable: Value = True) -> View:
    """Translates `as_strided`, for a view that stays among the elements of a vector or a contiguous array."""
    view, steps = _steps(builder, x)
    unit = (steps[0] if view.rank == 1 else ONE) * view.dtype.itemsize
    given = [as_index(builder, each, "a stride") for each in strides]
    own = [ONE if each == unit else each // unit if (unit.constant or 0) > 0 else ZERO for each in given]
    is_even = view.rank == 1 or builder.proves(_is_dense(view.shape, steps))
    if not is_even or any(has_data(a) or a * unit != b for a, b in zip(own, given, strict=True)):
        advice = "Use np.lib.stride_tricks.sliding_window_view, or slices."
        raise Refusal(f"as_strided must step from element to element of {view.label}", advice)
    extents = shape_of(builder, shape)
    last = sum(((extent - 1) * step for extent, step in zip(extents, own, strict=True)), ZERO)
    is_inside = conjunction([less(last, view.size), *(at_least(step, 0) for step in own)])
    claim = disjunction([is_inside, *(less(extent, 1) for extent in extents)])
    builder.check(claim, "index", f"as_strided reaches beyond the elements of {view.label}")
    flat = movement.reshape(view, [view.size])
    place = sum((at * step for at, step in zip(positions(len(extents)), own, strict=True)), ZERO)
    return replace(flat.mapped(extents, [place]), is_writable=view.is_writable and bool(writeable))
