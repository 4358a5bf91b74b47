"""Whole arrays inside a kernel: making, filling and copying them."""

from collections.abc import Callable, Sequence

import numpy as np

from tilewright.ir.bounds import simplify
from tilewright.ir.dtypes import TYPE_NAMES, DType, is_supported
from tilewright.ir.expr import at_least, equal
from tilewright.ir.index import ONE, ZERO, Expr, Index, index, product
from tilewright.ir.stmt import Axis, Loop
from tilewright.language.python.builder import Builder
from tilewright.language.python.conversions import as_index, computed, convert, stored
from tilewright.language.python.source import Refusal
from tilewright.language.python.values import Method, Scalar, Value, View, describe, is_known, number
from tilewright.language.python.views import transposed


def element_type(value: Value) -> DType:
    dtype: DType | None = computed(np.dtype, value) if is_known(value) else None
    if dtype is None or not is_supported(dtype):
        raise Refusal(f"{describe(value)} is not a supported type", f"The types are {', '.join(TYPE_NAMES)}.")
    return dtype


def new_array(builder: Builder, shape: Value, dtype: DType, fill: Value = None) -> View:
    extents = tuple(as_index(builder, n, "an extent") for n in (shape if isinstance(shape, tuple) else (shape,)))
    for extent in extents:
        if extent.variables.difference(size.name for size in builder.sizes) or not Scalar(extent, True).pure:
            advice = "Allocate the largest shape that is needed, and use a part of it."
            raise Refusal("the shape of a new array can depend only on the arguments' shapes and integers", advice)
        if not builder.demand(at_least(extent, 0), "range", "the shape of a new array has a negative extent"):
            raise Refusal("the shape of this array may have a negative extent", "Wrap it in max(..., 0).")
    view = View.of(builder.allocate(builder.naming, dtype, extents))
    if fill is not None:
        assign(builder, view, fill)
    return view


def assign(builder: Builder, target: View, value: Value) -> None:
    """`target[...] = value`."""
    if not isinstance(value, View):
        filling = stored(builder, value, target.buffer.dtype)
        filling = filling if is_known(value) else builder.keep("filling", filling)
        for_each(builder, target, lambda _: filling)
        return
    source = copy_of(builder, value) if value.buffer == target.buffer else value
    lacking = len(target.shape) - len(source.shape)
    pairs = zip(source.shape, target.shape[lacking:], strict=False)
    problem = f"the shape of {source.label} does not fit that of {target.label}"
    if lacking < 0 or not all(a == ONE or builder.demand(equal(a, b), "range", problem) for a, b in pairs):
        raise Refusal(problem)

    def element(positions: Sequence[Index]) -> Expr:
        own = tuple(ZERO if n == ONE else p for p, n in zip(positions[lacking:], source.shape, strict=True))
        return convert(builder, Scalar(source.element(own), False), target.buffer.dtype)

    for_each(builder, target, element)


def copy_of(builder: Builder, view: View) -> View:
    return new_array(builder, tuple(map(number, view.shape)), view.buffer.dtype, view)


def for_each(builder: Builder, target: View, value: Callable[[tuple[Index, ...]], Expr], *outer: Index) -> None:
    """Stores into each element of `target` the value for its position."""
    if len(outer) == len(target.shape):
        builder.store(target.element(outer), value(outer))
        return
    axis = Axis(builder.name(f"{target.buffer.name}{len(outer)}"), ZERO, target.shape[len(outer)])
    with builder.nested(builder.context.counting([axis]), own_temporaries=True) as scope:
        for_each(builder, target, value, *outer, index(axis.name))
    builder.emit(Loop((axis,), tuple(scope.body), temporaries=tuple(scope.temporaries)))


def attribute(builder: Builder, view: View, name: str) -> Value:
    match name:
        case "shape":
            return tuple(number(simplify(extent, builder.ranges)) for extent in view.shape)
        case "ndim":
            return len(view.shape)
        case "size":
            return number(product(view.shape))
        case "dtype":
            return view.buffer.dtype
        case "itemsize":
            return view.buffer.dtype.itemsize
        case "T":
            return transposed(view)
        case "fill" | "copy" | "transpose":
            return Method(view, name)
    advice = "Kernels can use shape, ndim, size, dtype, itemsize, T, fill, copy and transpose. Write the rest as loops."
    raise Refusal(f"the array attribute {name} is not supported", advice)


def call_method(builder: Builder, method: Method, args: Sequence[Value]) -> Value:
    match method.name, args:
        case "fill", [value] if not isinstance(value, View):
            assign(builder, method.view, value)
            return None
        case "copy", []:
            return copy_of(builder, method.view)
        case "transpose", [tuple() as order]:
            return transposed(method.view, order)
        case "transpose", _:
            return transposed(method.view, args or None)
    raise Refusal(f"{method.name} is not supported with these arguments")
