"""NumPy's functions for new arrays, copies and conversions."""

from dataclasses import replace
from functools import partial

import numpy as np

from tilewright.arrays import movement
from tilewright.arrays.float_bits import viewed
from tilewright.arrays.shapes import Shape, broadcast_shape
from tilewright.arrays.terms import Term
from tilewright.frontend.numpy.arguments import known_flag, known_integer
from tilewright.frontend.numpy.complex_numbers import complex_view
from tilewright.frontend.numpy.shapes import at_least_rank, diagonal, flattened, triangle
from tilewright.frontend.numpy.strides import in_order, order_argument
from tilewright.frontend.python.arithmetic import extremum, operate
from tilewright.frontend.python.arrays import (
    allocated,
    as_array,
    as_dtype,
    assign,
    copy_of,
    element_type,
    in_memory,
    note_order,
    shape_of,
    steady,
    table,
    typed_array,
    update,
)
from tilewright.frontend.python.broadcasting import lifted, operator
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.conversions import as_index, convert, fold_call
from tilewright.frontend.python.orders import Order, from_order
from tilewright.frontend.python.registry import handles
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import Scalar, Value, View, common_type, is_known, number, position, scalar
from tilewright.frontend.python.views import constant_step, subscript
from tilewright.ir.dtypes import BOOL, INT64, is_complex, is_integer
from tilewright.ir.expr import at_least, conjunction, const, equal, select
from tilewright.ir.index import ONE, ZERO


def _filled(filling: Value, builder: Builder, shape: Shape, dtype: Value, order: Order) -> View:
    result = allocated(builder, tuple(shape[axis] for axis in order), element_type(dtype))
    result = from_order(result, order)
    if filling is not None:
        assign(builder, result, filling)
    return result


def _new(filling: Value, builder: Builder, shape: Value, dtype: Value = None, order: Value = None) -> View:
    model = View("the array", shape_of(builder, shape), ZERO)
    return _filled(filling, builder, model.shape, dtype, order_argument(builder, order, model, "CF"))


def _new_like(
    filling: Value, builder: Builder, model: Value, /, dtype: Value = None, order: Value = None, *, shape: Value = None
) -> View:
    view = as_array(builder, model)
    extents = shape_of(builder, tuple(map(number, view.shape)) if shape is None else shape)
    like = view if view.rank == len(extents) else View(view.label, extents, ZERO)
    own = order_argument(builder, order, like, "KCFA")
    result = _filled(filling, builder, extents, view.dtype if dtype is None else dtype, own)
    if order not in ("C", "F"):
        note_order(builder, result, view)
    return result


for _filling, _plain, _like in (
    (None, np.empty, np.empty_like),
    (0, np.zeros, np.zeros_like),
    (1, np.ones, np.ones_like),
):
    handles(_plain)(partial(_new, _filling))
    handles(_like)(partial(_new_like, _filling))
handles(np.ndarray)(partial(_new, None))


@handles(np.full)
def _full(builder: Builder, shape: Value, fill_value: Value, dtype: Value = None, order: Value = None) -> View:
    if dtype is not None:
        return _new(fill_value, builder, shape, dtype, order)
    model = typed_array(builder, fill_value)
    return replace(_new(fill_value, builder, shape, model.dtype, order), types=model.types)


@handles(np.full_like)
def _full_like(builder: Builder, model: Value, /, fill_value: Value, dtype: Value = None, order: Value = None) -> View:
    return _new_like(fill_value, builder, model, dtype, order)


@handles("fill")
def _fill(builder: Builder, a: Value, value: Value, /) -> None:
    _copy_to(builder, a, scalar(value) if not is_known(value) else value)


@handles(np.copyto)
def _copy_to(builder: Builder, dst: Value, src: Value) -> None:
    if (view := as_array(builder, dst)).is_stored:
        update(builder, view, src, "same_kind" if isinstance(src, View) else "unsafe")


@handles(np.fill_diagonal)
def _fill_diagonal(builder: Builder, a: Value, val: Value) -> None:
    if (view := as_array(builder, a)).rank != 2:
        raise Refusal("np.fill_diagonal is supported for matrices")
    _copy_to(builder, replace(diagonal(builder, view), is_writable=view.is_writable), val)


@handles("copy")
def _copy(builder: Builder, a: Value, /, order: Value = None) -> Value:
    if isinstance(a, Scalar):
        return a
    if a.mask is not None:
        return replace(a, is_stored=False)
    result = copy_of(builder, a, order=order_argument(builder, order, a))
    if order == "K":
        note_order(builder, result, a)
    return result


@handles("item")
def _item(builder: Builder, a: Value, /, *at: Value) -> Value:
    view = as_array(builder, a)
    if at:
        key = at[0] if len(at) == 1 else at
        view = as_array(builder, subscript(builder, view if isinstance(key, tuple) else flattened(builder, view), key))
    if any(extent != ONE for extent in view.shape):
        raise Refusal(f"item() needs an array of one element, but {view.label} may have more")
    dtype = np.dtype({"b": bool, "i": int, "u": int, "c": complex}.get(view.dtype.kind, float))
    return Scalar(convert(builder, Scalar(view.element([ZERO] * view.rank), dtype == INT64), dtype), True)


@handles("astype")
def as_type(builder: Builder, a: Value, /, dtype: Value, order: Value = None, *, copy: Value = True) -> Value:
    """Translates `a.astype(dtype)`."""
    view = table(builder, a) if isinstance(a, tuple) else a
    own = element_type(dtype)
    result: Value = view
    if as_dtype(view) != own or known_flag(copy, "copy") or (isinstance(view, View) and view.types):
        result = lifted(builder, lambda x: Scalar(convert(builder, Scalar(scalar(x).expr, False), own), False), view)
    return _arranged(builder, result, view, order) if isinstance(result, View) and result.mask is None else result


@handles("view")
def _view(builder: Builder, a: Value, /, dtype: Value = None) -> Value:
    """Translates `a.view(dtype)`. In another real type the elements are a copy, so neither may change afterwards."""
    view = as_array(builder, a)
    wanted = view.dtype if dtype is None else element_type(dtype)
    if wanted == view.dtype:
        return a
    if wanted.itemsize != view.dtype.itemsize or is_complex(wanted) or is_complex(view.dtype):
        return complex_view(builder, in_memory(builder, view), wanted)
    bits = replace(view, value=viewed(Term(view.value), wanted).expr, is_stored=False)
    if not isinstance(a, View):
        return Scalar(bits.value, False)
    result = in_memory(builder, bits)
    if view.is_stored:
        problem = f"{view.label} or its view as {wanted} is changed while both may be in use"
        builder.seal([view.buffer, result.buffer], Refusal(problem, "Take the view of a copy, or of single elements."))
    return result


def _array(copies: bool, builder: Builder, given: Value, /, dtype: Value = None, *, order: Value = None) -> View:
    if isinstance(given, tuple):
        view = table(builder, given, None if dtype is None else element_type(dtype))
        return _arranged(builder, view, view, order)
    view = typed_array(builder, given)
    if view.types and dtype is None and order is None:
        return copy_of(builder, view) if copies else view
    return as_array(builder, as_type(builder, view, view.dtype if dtype is None else dtype, order, copy=copies))


def _arranged(builder: Builder, view: View, model: View, order: Value) -> View:
    """Gives an array that is made from a `model` the order in memory that the user asks for."""
    own = order_argument(builder, order, model, "KCFA")
    return view if order in (None, "K") or (order == "A" and view.is_stored) else in_order(builder, view, own)


def _contiguous(order: str, builder: Builder, a: Value, dtype: Value = None) -> View:
    return at_least_rank(1, builder, _array(False, builder, a, dtype, order=order))


handles(np.array)(partial(_array, True))
handles(np.copy)(lambda builder, a, order=None: _array(True, builder, a, order=order))
handles(np.asarray)(lambda builder, a, dtype=None, order=None: _array(False, builder, a, dtype, order=order))
handles(np.ascontiguousarray)(partial(_contiguous, "C"))
handles(np.asfortranarray)(partial(_contiguous, "F"))


@handles(np.arange)
def _arange(builder: Builder, first: Value, stop: Value = None, step: Value = 1, dtype: Value = None) -> Value:
    given = (0, first, step) if stop is None else (first, stop, step)
    if all(is_integer(scalar(each).dtype) for each in given):
        start, end = (as_index(builder, steady(builder, each)) for each in given[:2])
        stride = constant_step(builder, step)
        own = fold_call(np.result_type, INT64, *(scalar(each).dtype for each in given)) if dtype is None else dtype
        return movement.arange(start, stride, movement.step_count(start, end, stride), element_type(own))
    if not is_known(given):
        raise Refusal("the length of a range of floats must be known when the kernel is compiled", "Use np.linspace.")
    known = fold_call(np.arange, *given, None if dtype is None else element_type(dtype))
    counts = movement.arange(0, 1, len(known), known.dtype)
    if len(known) < 2:
        return table(builder, tuple(known), known.dtype)
    return as_array(builder, operator(builder, "add", known[0], operator(builder, "mul", counts, known[1] - known[0])))


@handles(np.linspace)
def _linspace(
    builder: Builder, start: Value, stop: Value, num: Value = 50, endpoint: Value = True, dtype: Value = None
) -> Value:
    (count,) = shape_of(builder, num)
    closed = known_flag(endpoint, "endpoint")
    own = common_type([start, stop, 0.0]).dtype
    low, high = (steady(builder, number(convert(builder, each, own), False)) for each in (start, stop))
    step = operate(
        builder, "div", operate(builder, "sub", high, low), extremum(builder, "max", number(count - closed), 1)
    )
    steps = operator(builder, "add", operator(builder, "mul", movement.arange(0, 1, count, own), step), low)
    last = conjunction([equal(position(0), count - 1), at_least(count, 2), const(closed, BOOL)])
    view = View("the range", (count,), select(last, scalar(high).expr, steps.value))
    if dtype is None:
        return view
    return as_type(builder, operator(builder, "floor", view) if is_integer(element_type(dtype)) else view, dtype)


@handles(np.eye)
def _eye(builder: Builder, N: Value, M: Value = None, k: Value = 0, dtype: Value = None) -> Value:
    own = element_type(dtype)
    shift = as_index(builder, steady(builder, k), "a diagonal")
    return movement.eye(shape_of(builder, (N, N if M is None else M)), shift, own)


@handles(np.tri)
def _tri(builder: Builder, N: Value, M: Value = None, k: Value = 0, dtype: Value = None) -> Value:
    ones = movement.full(shape_of(builder, (N, N if M is None else M)), 1, element_type(dtype))
    return triangle(False, builder, ones, k)


handles(np.identity)(lambda builder, n, dtype=None: _eye(builder, n, dtype=dtype))


@handles(np.diag)
def _diag(builder: Builder, v: Value, k: Value = 0) -> Value:
    view = as_array(builder, v)
    shift = known_integer(builder, k, "a diagonal")
    if view.rank == 2:
        return diagonal(builder, view, shift)
    if view.rank != 1:
        raise Refusal("np.diag takes a vector or a matrix")
    return movement.from_diagonal(view, shift)


@handles(np.meshgrid)
def _meshgrid(builder: Builder, /, *vectors: Value, indexing: Value = "xy") -> tuple[View, ...]:
    if indexing not in ("xy", "ij"):
        raise Refusal("the indexing of np.meshgrid must be 'xy' or 'ij'")
    axes = [1 - n if indexing == "xy" and n < 2 <= len(vectors) else n for n in range(len(vectors))]
    views = [
        movement.unsqueeze(flattened(builder, each), [n for n in range(len(axes)) if n != own])
        for each, own in zip(vectors, axes, strict=True)
    ]
    shape = broadcast_shape(*(view.shape for view in views))
    return tuple(movement.broadcast_to(view, shape) for view in views)
