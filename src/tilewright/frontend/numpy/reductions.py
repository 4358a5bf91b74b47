"""Reductions over axes. Each is computed at once, into an array of its own."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import cast

import numpy as np

from tilewright.frontend.numpy.creation import as_type
from tilewright.frontend.numpy.elementwise import lifted, operator
from tilewright.frontend.numpy.registry import (
    UFUNC_METHODS,
    axes_of,
    axis_of,
    finished,
    handles,
    into,
    known_flag,
)
from tilewright.frontend.numpy.shapes import flattened, with_axes
from tilewright.frontend.python.arithmetic import UFUNCS, extremum, operate, operator_for, ufunc
from tilewright.frontend.python.arrays import (
    Shape,
    allocated,
    as_array,
    as_dtype,
    element_type,
    fill,
    for_each,
    in_memory,
    is_row_major,
    origins,
    steady,
    typed_array,
    untyped,
)
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.conversions import convert, is_narrow_product, narrow_product_refusal, truth
from tilewright.frontend.python.mixed import choice
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import Scalar, Value, View, is_known, number, placed, positions, scalar
from tilewright.ir.bounds import simplify
from tilewright.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType, is_float, is_storage_only, limits
from tilewright.ir.expr import Load, Op, Select, at_least, cast_to, conjunction, const
from tilewright.ir.index import ZERO, Expr, Index, greatest, least, product
from tilewright.ir.reductions import Reduction

_EXTREMES = "maximum", "minimum", "fmax", "fmin"


def folded(
    builder: Builder, shape: Shape, depths: Shape, name: str, dtype: DType, term: Callable[[Shape, Shape], Expr]
) -> View:
    """`term` takes the indices of a result and of a step. A type of 16 bits is combined in float32."""
    wide = FLOAT32 if is_storage_only(dtype) else dtype
    own = positions(len(shape) + len(depths))
    starts = origins(builder, (*shape, *depths), own, term(own[: len(shape)], own[len(shape) :]))
    result = (
        allocated(builder, shape, wide, starts=starts[: len(shape)])
        if shape
        else View("the result", (), Load(builder.allocate("total", wide), ()))
    )
    combiner = operator_for(name, wide)

    def element(at: Shape) -> None:
        cell = cast(Load, result.element(at))

        def step(steps: Shape) -> None:
            value = cast_to(wide, simplify(term(at, steps), builder.ranges))
            builder.store(cell, Op(combiner, (cell, value)), is_array_sum=True)

        builder.store(cell, const(0, wide) if combiner == "add" else Reduction(combiner, cell).identity)
        for_each(builder, depths, starts[len(shape) :], "k", step)

    for_each(builder, shape, starts[: len(shape)], "i", element)
    return result if wide == dtype else replace(result, value=cast_to(dtype, result.value), is_stored=False)


def _selection(builder: Builder, a: Value, axis: Value) -> View:
    """All that a mask selects can be reduced at once."""
    return a if isinstance(a, View) and a.mask is not None and axis is None else as_array(builder, a)


def reduced(builder: Builder, name: str, a: Value, axis: Value, dtype: DType, keepdims: Value = False) -> Value:
    view = _selection(builder, a, axis)
    axes = sorted(axes_of(builder, axis, view.rank))
    kept = [n for n in range(view.rank) if n not in axes]
    if name == "add" and dtype.itemsize > view.dtype.itemsize and is_narrow_product(builder, view.value):
        raise narrow_product_refusal(view.dtype, dtype)
    formula = truth(Scalar(view.value, False)) if dtype == BOOL else convert(builder, Scalar(view.value, False), dtype)
    if name in _EXTREMES:
        builder.check(_is_filled(builder, view, axes), "range", "there is no maximum or minimum of no elements")
    if view.mask is not None:
        if keepdims is not False:
            raise Refusal("keepdims is not supported for what a mask selects")
        formula = Select(view.mask, formula, Reduction(operator_for(name, dtype), formula).identity)

    def term(at: Shape, steps: Shape) -> Expr:
        return placed(formula, [steps[axes.index(n)] if n in axes else at[kept.index(n)] for n in range(view.rank)])

    result = folded(builder, tuple(view.shape[n] for n in kept), tuple(view.shape[n] for n in axes), name, dtype, term)
    if result.is_stored and not is_row_major(builder, view):
        builder.unordered.add(result.buffer.name)
    return finished(with_axes(result, axes) if known_flag(keepdims, "keepdims") else result)


def _count(builder: Builder, view: View, axes: Sequence[int]) -> Value:
    if view.mask is None:
        return number(product(view.shape[n] for n in axes))
    return Scalar(scalar(total(builder, View("the mask", view.shape, view.mask))).expr, True)


def _is_filled(builder: Builder, view: View, axes: Sequence[int]) -> Expr:
    if view.mask is None:
        return conjunction(at_least(view.shape[n], 1) for n in axes)
    return truth(_count(builder, view, axes))


def _type_of(builder: Builder, a: Value, dtype: Value, default: Callable[..., Value]) -> DType:
    """`default` is NumPy's function, which is asked."""
    own = a.dtype if isinstance(a, View) else as_array(builder, a).dtype
    return element_type(dtype) if dtype is not None else own if is_float(own) else default(np.ones(1, own)).dtype


@handles(np.sum, "sum")
def total(
    builder: Builder, a: Value, axis: Value = None, dtype: Value = None, out: Value = None, keepdims: Value = False
) -> Value:
    if isinstance(a, View) and all(own.kind in "bi" for _, own in a.types):  # each sums to an int64
        a = untyped(a)
    result = reduced(builder, "add", a, axis, _type_of(builder, a, dtype, np.sum), keepdims)
    return into(builder, out, _in_types_of(builder, a, result) if dtype is None else result)


def _in_types_of(builder: Builder, a: Value, result: Value) -> Value:
    """A result that is computed in the widest type of an array, in the type that the array has on each path."""
    if not isinstance(a, View) or not a.types:
        return result

    def rounded(value: Value) -> Value:
        def step(rest: Value, entry: tuple[Expr, DType]) -> Value:
            return choice(builder, entry[0], Scalar(convert(builder, value, entry[1]), False), rest)

        return reduce(step, (entry for entry in a.types if entry[1] != a.dtype), value)

    if not isinstance(result, View):
        return rounded(steady(builder, result))
    result = in_memory(builder, result)
    return replace(result, value=scalar(rounded(Scalar(result.value, False))).expr, is_stored=False, types=a.types)


@handles(np.prod, "prod")
def _product(
    builder: Builder, a: Value, axis: Value = None, dtype: Value = None, out: Value = None, keepdims: Value = False
) -> Value:
    return into(builder, out, reduced(builder, "mul", a, axis, _type_of(builder, a, dtype, np.prod), keepdims))


def _simple(
    name: str,
    dtype: DType | None,
    builder: Builder,
    a: Value,
    axis: Value = None,
    out: Value = None,
    keepdims: Value = False,
) -> Value:
    result = reduced(builder, name, untyped(a), axis, _type_of(builder, a, dtype, np.max), keepdims)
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


def first_extreme(builder: Builder, name: str, vector: View) -> Value:
    """Python's `max` or `min`, which passes over a NaN unless that comes first."""
    vector = in_memory(builder, as_array(builder, vector))
    rest = scalar(reduced(builder, f"f{name}", vector, None, vector.dtype))
    return extremum(builder, name, Scalar(vector.element([ZERO]), False), rest)


@handles(np.mean, "mean")
def mean(
    builder: Builder, a: Value, axis: Value = None, dtype: Value = None, out: Value = None, keepdims: Value = False
) -> Value:
    if isinstance(a, View) and not any(is_float(own) for _, own in a.types):  # each gives a float64
        a = untyped(a)
    result = _averaged(builder, _selection(builder, a, axis), axis, dtype, keepdims, 0)
    return into(builder, out, _in_types_of(builder, a, result) if dtype is None else result)


def _averaged(builder: Builder, view: View, axis: Value, dtype: Value, keepdims: Value, lost: Value) -> Value:
    own = _type_of(builder, view, dtype, np.mean)
    sums = reduced(builder, "add", view, axis, FLOAT32 if is_storage_only(own) else own, keepdims)
    count = operate(builder, "sub", _count(builder, view, axes_of(builder, axis, view.rank)), lost)
    return as_type(builder, operator(builder, "div", sums, extremum(builder, "max", count, 0)), own, copy=False)


@handles(np.var, "var")
def variance(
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
    squares = _selection(builder, operator(builder, "mul", gaps, gaps), axis)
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
    return into(builder, out, operator(builder, "sqrt", variance(builder, a, axis, dtype, None, ddof, keepdims)))


@handles(np.linalg.norm)
def _norm(builder: Builder, x: Value, ord: Value = None, axis: Value = None, keepdims: Value = False) -> Value:
    view = as_array(builder, x)
    sizes = operator(builder, "abs", view if is_float(view.dtype) else as_type(builder, view, FLOAT64))
    count = len(axes_of(builder, axis, view.rank))
    if is_known(ord) and (ord is None or (ord, count) in ((2, 1), ("fro", 2))):
        return operator(
            builder, "sqrt", total(builder, operator(builder, "mul", sizes, sizes), axis, keepdims=keepdims)
        )
    if is_known(ord) and count == 1 and ord in (1, np.inf):
        return reduced(builder, "add" if ord == 1 else "maximum", sizes, axis, as_dtype(sizes), keepdims)
    raise Refusal("np.linalg.norm is supported for the Euclidean norm, and for the orders 1 and inf of vectors")


def _position(name: str, builder: Builder, a: Value, axis: Value = None, *, keepdims: Value = False) -> Value:
    """Of the first extreme. A NaN counts as one."""
    given = untyped(typed_array(builder, a))
    view = in_memory(builder, given) if not isinstance(given.value, Load) else given
    axes, at = (
        axes_of(builder, axis if axis is None else axis_of(builder, axis, view.rank), view.rank),
        positions(view.rank),
    )
    own, extreme = Scalar(view.value, False), as_array(builder, reduced(builder, name, view, axis, view.dtype, True))
    hits = Op(
        "bitor",
        (truth(ufunc(builder, "eq", own, Scalar(extreme.broadcast(at), False))), truth(ufunc(builder, "ne", own, own))),
    )
    place = sum((at[n] * product(view.shape[m] for m in axes if m > n) for n in axes), ZERO)
    places = View("the result", view.shape, Select(hits, place, const(limits(INT64)[1], INT64)))
    return reduced(builder, "min", places, axis, INT64, keepdims)


handles(np.argmax, "argmax")(partial(_position, "maximum"))
handles(np.argmin, "argmin")(partial(_position, "minimum"))


def _running(name: str, builder: Builder, a: Value, axis: Value = None, dtype: Value = None) -> Value:
    view = flattened(builder, as_array(builder, a)) if axis is None else as_array(builder, a)
    own, along = (
        _type_of(builder, view, dtype, np.sum if name in ("add", "mul") else np.max),
        axis_of(builder, axis or 0, view.rank),
    )
    if name == "add" and own.itemsize > view.dtype.itemsize and is_narrow_product(builder, view.value):
        raise narrow_product_refusal(view.dtype, own)
    result, source = allocated(builder, view.shape, own), as_array(builder, as_type(builder, view, own, copy=False))
    builder.unordered.update([result.buffer.name] * (not is_row_major(builder, view)))

    def part(whole: View, first: int, count: Index) -> View:
        at = [value + first * (n == along) for n, value in enumerate(positions(view.rank))]
        return whole.mapped([count if n == along else extent for n, extent in enumerate(view.shape)], at)

    head, rest = simplify(least(view.shape[along], 1), builder.ranges), view.shape[along] - 1
    fill(builder, part(result, 0, head), source.value)
    step = ufunc(builder, name, Scalar(result.value, False), Scalar(part(source, 1, rest).value, False))
    fill(builder, part(result, 1, greatest(rest, 0)), scalar(step).expr)
    return result


handles(np.cumsum, "cumsum")(partial(_running, "add"))
handles(np.cumprod, "cumprod")(partial(_running, "mul"))

_REDUCING = {
    UFUNCS[name]: name for name in ("add", "mul", "maximum", "minimum", "fmax", "fmin", "bitand", "bitor", "bitxor")
}


def _name_of(function: np.ufunc) -> str:
    if function not in _REDUCING:
        raise Refusal(f"np.{function.__name__} cannot reduce in a kernel", "Write it as a loop.")
    return _REDUCING[function]


def _reduce(
    builder: Builder, function: np.ufunc, a: Value, axis: Value = 0, dtype: Value = None, keepdims: Value = False
) -> Value:
    return reduced(
        builder, _name_of(function), a, axis, _type_of(builder, a, dtype, partial(function.reduce, axis=0)), keepdims
    )


UFUNC_METHODS["reduce"] = _reduce
UFUNC_METHODS["accumulate"] = lambda builder, function, a, axis=0: _running(_name_of(function), builder, a, axis)
