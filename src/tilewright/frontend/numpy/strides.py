"""What a kernel can ask about an array's memory, and `as_strided`."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tilewright.arrays import movement
from tilewright.frontend.python.arrays import as_array, in_memory, shape_of
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.conversions import as_index
from tilewright.frontend.python.registry import ATTRIBUTES, handles
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import Value, View, number, positions
from tilewright.ir.arguments import dense_strides, element_offset
from tilewright.ir.expr import Load, at_least, conjunction, disjunction, equal, less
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
    assert isinstance(view.value, Load)
    if view.buffer.name in builder.unordered or any(n.variables - builder.ranges.keys() for n in view.shape):
        raise Refusal(f"the strides that NumPy gives {view.label} are not known", "Take a copy with a.copy().")
    names = [str(each.name) for each in positions(view.rank)]
    offset = in_quotients(element_offset(view.value))
    origin = dict.fromkeys(names, ZERO)
    return view, [substitute(offset, origin | {name: ONE}) - substitute(offset, origin) for name in names]


def _is_dense(shape: tuple[Index, ...], steps: list[Index]) -> Expr:
    triples = zip(shape, steps, dense_strides(shape), strict=True)
    agree = conjunction(disjunction([equal(extent, 1), equal(own, dense)]) for extent, own, dense in triples)
    return disjunction([agree, *(less(extent, 1) for extent in shape)])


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
