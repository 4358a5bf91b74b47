"""NumPy's reductions and cumulative functions: their result types, masks and arguments."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from tilewright.arrays.elementwise import log_add_exp
from tilewright.arrays.lazy import LazyArray
from tilewright.arrays.movement import squeeze
from tilewright.arrays.reduce import NO_EXTREME, count_along, extreme_and_position, first_position, reduce_axes, scan
from tilewright.arrays.terms import operator_for
from tilewright.frontend.numpy.arguments import axes_argument, axis_argument, finished, into, known_flag
from tilewright.frontend.numpy.complex_numbers import squared_size
from tilewright.frontend.numpy.creation import as_type
from tilewright.frontend.numpy.linalg import matrix_norm, vector_norm
from tilewright.frontend.numpy.shapes import along_axis
from tilewright.frontend.python.arithmetic import UFUNCS, extremum, operate
from tilewright.frontend.python.arrays import (
    as_array,
    as_dtype,
    converted,
    element_type,
    in_memory,
    note_order,
    steady,
    typed_array,
    untyped,
)
from tilewright.frontend.python.broadcasting import lifted, operator
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.conversions import convert, is_narrow_product, narrow_product_refusal, truth
from tilewright.frontend.python.mixed_types import conditional_value
from tilewright.frontend.python.registry import UFUNC_METHODS, handles
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import Scalar, Value, View, as_view, has_complex, is_known, number, scalar
from tilewright.ir.dtypes import BOOL, FLOAT32, FLOAT64, DType, is_float, is_storage_only, part_type
from tilewright.ir.expr import Load, Select, at_least, conjunction
from tilewright.ir.index import Expr
from tilewright.ir.reductions import Reduction

_EXTREMES = "maximum", "minimum", "fmax", "fmin"


def _selection(builder: Builder, a: Value, axis: Value) -> View:
    """Converts the operand of a reduction. What a mask selects is reduced in place, if it is reduced as a whole."""
    return a if isinstance(a, View) and a.mask is not None and axis is None else as_array(builder, a)


def _terms(builder: Builder, name: str, view: View, dtype: DType) -> View:
    """Converts the terms of a reduction to its type."""
    if name == "add" and dtype.itemsize > view.dtype.itemsize and is_narrow_product(builder, view.value):
        raise narrow_product_refusal(view.dtype, dtype)
    return converted(builder, view, dtype)


def _result(builder: Builder, array: LazyArray, operand: View, axes: Sequence[int], keepdims: Value) -> Value:
    result = as_view(array)
    note_order(builder, result, operand)
    return finished(result if known_flag(keepdims, "keepdims") else squeeze(result, axes))


def _reduced(builder: Builder, name: str, a: Value, axis: Value, dtype: DType, keepdims: Value = False) -> Value:
    view = _selection(builder, a, axis) if keepdims is False else as_array(builder, a)
    axes = sorted(axes_argument(builder, axis, view.rank))
    terms = _terms(builder, name, view, dtype)
    if name in _EXTREMES:
        builder.check(_is_filled(builder, view, axes), "range", NO_EXTREME)
    if view.mask is not None:
        identity = Reduction(operator_for(name, dtype), terms.value).identity
        terms = replace(terms, value=Select(view.mask, terms.value, identity))
    return _result(builder, reduce_axes(terms, name, axes), view, axes, keepdims)


def _count(builder: Builder, view: View, axes: Sequence[int]) -> Value:
    if view.mask is None:
        return number(count_along(view, axes))
    return Scalar(scalar(total(builder, View("the mask", view.shape, view.mask))).expr, True)


def _is_filled(builder: Builder, view: View, axes: Sequence[int]) -> Expr:
    if view.mask is None:
        return conjunction(at_least(view.shape[n], 1) for n in axes)
    return truth(_count(builder, view, axes))


def _type_of(builder: Builder, a: Value, dtype: Value, default: Callable[..., Value]) -> DType:
    """Returns the type of a reduction: the given one, or that of NumPy's function `default`."""
    own = a.dtype if isinstance(a, View) else as_array(builder, a).dtype
    return element_type(dtype) if dtype is not None else own if is_float(own) else default(np.ones(1, own)).dtype


@handles(np.sum, "sum")
def total(
    builder: Builder, a: Value, axis: Value = None, dtype: Value = None, out: Value = None, keepdims: Value = False
) -> Value:
    """Translates `np.sum`."""
    if isinstance(a, View) and all(own.kind in "bi" for _, own in a.types):  # each sums to an int64
        a = untyped(a)
    result = _reduced(builder, "add", a, axis, _type_of(builder, a, dtype, np.sum), keepdims)
    return into(builder, out, _in_types_of(builder, a, result) if dtype is None else result)


def _in_types_of(builder: Builder, a: Value, result: Value) -> Value:
    """Rounds a result, computed in the widest type of an array, to the type that the array has on each path."""
    if not isinstance(a, View) or not a.types:
        return result

    def rounded(value: Value) -> Value:
        def step(rest: Value, entry: tuple[Expr, DType]) -> Value:
            return conditional_value(builder, entry[0], Scalar(convert(builder, value, entry[1]), False), rest)

        return reduce(step, (entry for entry in a.types if entry[1] != a.dtype), value)

    if not isinstance(result, View):
        return rounded(steady(builder, result))
    result = in_memory(builder, result)
    return replace(result, value=scalar(rounded(Scalar(result.value, False))).expr, is_stored=False, types=a.types)


@handles(np.prod, "prod")
def _product(
    builder: Builder, a: Value, axis: Value = None, dtype: Value = None, out: Value = None, keepdims: Value = False
) -> Value:
    return into(builder, out, _reduced(builder, "mul", a, axis, _type_of(builder, a, dtype, np.prod), keepdims))


def _simple(
    name: str,
    dtype: DType | None,
    builder: Builder,
    a: Value,
    axis: Value = None,
    out: Value = None,
    keepdims: Value = False,
) -> Value:
    result = _reduced(builder, name, untyped(a), axis, _type_of(builder, a, dtype, np.max), keepdims)
    return into(builder, out, _in_types_of(builder, a, result) if dtype is None else result)


handles(np.max, np.amax, "max")(partial(_simple, "maximum", None))
handles(np.min, np.amin, "min")(partial(_simple, "minimum", None))
handles(np.nanmax)(partial(_simple, "fmax", None))
handles(np.nanmin)(partial(_simple, "fmin", None))
handles(np.any, "any")(partial(_simple, "add", BOOL))
handles(np.all, "all")(partial(_simple, "mul", BOOL))


@handles(np.count_nonzero)
def _count_nonzero(builder: Builder, a: Value, axis: Value = None, *, keepdims: Value = False) -> Value:
    return total(builder, lifted(builder, lambda x: Scalar(truth(x), False), a), axis, keepdims=keepdims)


@handles(np.ptp)
def _peak_to_peak(builder: Builder, a: Value, axis: Value = None, out: Value = None, keepdims: Value = False) -> Value:
    ends = (_simple(name, None, builder, a, axis, None, keepdims) for name in ("maximum", "minimum"))
    return into(builder, out, operator(builder, "sub", *ends))


@handles(np.mean, "mean")
def _mean(
    builder: Builder, a: Value, axis: Value = None, dtype: Value = None, out: Value = None, keepdims: Value = False
) -> Value:
    if isinstance(a, View) and not any(is_float(own) for _, own in a.types):  # each gives a float64
        a = untyped(a)
    result = _averaged(builder, _selection(builder, a, axis), axis, dtype, keepdims, 0)
    return into(builder, out, _in_types_of(builder, a, result) if dtype is None else result)


def _averaged(builder: Builder, view: View, axis: Value, dtype: Value, keepdims: Value, lost: Value) -> Value:
    own = _type_of(builder, view, dtype, np.mean)
    sums = _reduced(builder, "add", view, axis, FLOAT32 if is_storage_only(own) else own, keepdims)
    count = operate(builder, "sub", _count(builder, view, axes_argument(builder, axis, view.rank)), lost)
    return as_type(builder, operator(builder, "div", sums, extremum(builder, "max", count, 0)), own, copy=False)


@handles(np.var, "var")
def _variance(
    builder: Builder,
    a: Value,
    axis: Value = None,
    dtype: Value = None,
    out: Value = None,
    ddof: Value = 0,
    keepdims: Value = False,
) -> Value:
    view = _selection(builder, a, axis)
    view = view if isinstance(view.value, Load) else in_memory(builder, view)
    gaps = operator(builder, "sub", view, _averaged(builder, view, axis, dtype, view.mask is None, 0))
    squares = _selection(builder, squared_size(builder, gaps), axis)
    return into(builder, out, _averaged(builder, squares, axis, dtype, keepdims, ddof))


@handles(np.std, "std")
def _deviation(
    builder: Builder,
    a: Value,
    axis: Value = None,
    dtype: Value = None,
    out: Value = None,
    ddof: Value = 0,
    keepdims: Value = False,
) -> Value:
    return into(builder, out, operator(builder, "sqrt", _variance(builder, a, axis, dtype, None, ddof, keepdims)))


@handles(np.linalg.norm)
def _norm(builder: Builder, x: Value, ord: Value = None, axis: Value = None, keepdims: Value = False) -> Value:
    view = as_array(builder, x)
    view = view if is_float(part_type(view.dtype)) else as_type(builder, view, FLOAT64)
    sizes = operator(builder, "abs", view)
    count = len(axes_argument(builder, axis, view.rank))
    if not is_known(ord):
        builder.specialize(scalar(ord).expr)
    if is_known(ord) and (ord is None or (ord, count) in ((2, 1), ("fro", 2))):
        squares = squared_size(builder, view if has_complex(view) else sizes)
        return operator(builder, "sqrt", total(builder, squares, axis, keepdims=keepdims))
    if count == 1 and is_known(ord) and ord in (1, np.inf):
        return _reduced(builder, "add" if ord == 1 else "maximum", sizes, axis, as_dtype(sizes), keepdims)
    if count == 1:
        return partial(vector_norm, sizes, ord, axis, keepdims)
    if count != 2 or not is_known(ord) or ord not in (1, -1, 2, -2, np.inf, -np.inf, "nuc"):
        raise Refusal(
            "a norm is of vectors, or of matrices with the order 1, 2 or inf, their negatives, 'fro' or 'nuc'"
        )
    return partial(matrix_norm, view, ord, tuple(axes_argument(builder, axis, view.rank)), keepdims)


def _position(name: str, builder: Builder, a: Value, axis: Value = None, *, keepdims: Value = False) -> Value:
    """Translates `np.argmax` or `np.argmin`."""
    given = untyped(typed_array(builder, a))
    axes = range(given.rank) if axis is None else [axis_argument(builder, axis, given.rank)]
    if given.dtype == BOOL:
        return _result(builder, first_position(given if name == "maximum" else ~given, axes), given, axes, keepdims)
    view = given if isinstance(given.value, Load) else in_memory(builder, given)
    return _result(builder, extreme_and_position(view, name, axes)[1], view, axes, keepdims)


handles(np.argmax, "argmax")(partial(_position, "maximum"))
handles(np.argmin, "argmin")(partial(_position, "minimum"))


def _running(name: str, builder: Builder, a: Value, axis: Value = None, dtype: Value = None) -> Value:
    view, along = along_axis(builder, a, axis)
    own = _type_of(builder, view, dtype, np.sum if name in ("add", "mul") else np.max)
    result = as_view(scan(_terms(builder, name, view, own), name, along))
    note_order(builder, result, view)
    return result


handles(np.cumsum, "cumsum")(partial(_running, "add"))
handles(np.cumprod, "cumprod")(partial(_running, "mul"))

_REDUCING = {
    UFUNCS[name]: name for name in ("add", "mul", "maximum", "minimum", "fmax", "fmin", "bitand", "bitor", "bitxor")
}


def _name_of(function: np.ufunc, a: Value) -> str:
    if function not in ((np.add, np.multiply) if has_complex(a) else _REDUCING):
        raise Refusal(f"np.{function.__name__} cannot reduce in a kernel", "Write it as a loop.")
    return _REDUCING[function]


def _reduce(
    builder: Builder, function: np.ufunc, a: Value, axis: Value = 0, dtype: Value = None, keepdims: Value = False
) -> Value:
    return _reduced(
        builder, _name_of(function, a), a, axis, _type_of(builder, a, dtype, partial(function.reduce, axis=0)), keepdims
    )


def _accumulate(builder: Builder, function: np.ufunc, a: Value, axis: Value = 0) -> Value:
    if function is not np.logaddexp:
        return _running(_name_of(function, a), builder, a, axis)
    view, along = along_axis(builder, a, axis)
    if view.dtype not in (FLOAT32, FLOAT64):
        raise Refusal("np.logaddexp.accumulate takes float32 or float64", "Convert its operand with astype.")
    result = as_view(scan(view, log_add_exp, along))
    note_order(builder, result, view)
    return result


UFUNC_METHODS["reduce"] = _reduce
UFUNC_METHODS["accumulate"] = _accumulate
