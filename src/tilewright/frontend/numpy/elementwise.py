"""Functions of single numbers, applied to arrays with broadcasting. They are computed where their result is used."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from tilewright.frontend.numpy.registry import FUNCTIONS, handles, into
from tilewright.frontend.python.arithmetic import UFUNCS, extremum, logical_not, operate, ufunc
from tilewright.frontend.python.arrays import broadcast_shape, copy_of, in_memory, steady, typed_array
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.conversions import convert, truth
from tilewright.frontend.python.mixed import array_of, by_cases, typed_element
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import (
    Scalar,
    Type,
    Value,
    View,
    common_type,
    is_known,
    number,
    positions,
    scalar,
    type_of,
)
from tilewright.ir.dtypes import INT64, DType, is_float, is_integer, is_storage_only, limits
from tilewright.ir.expr import Cast, Load, Op, select
from tilewright.ir.growth import is_oversized
from tilewright.ir.index import ONE, Expr
from tilewright.ir.operators import OPERATORS


def is_plain(view: View) -> bool:
    """Whether reading an element again costs no more than a load."""
    value = view.value.value if isinstance(view.value, Cast) else view.value
    return not value.variables or (isinstance(value, Load) and not any(n.compounds for n in value.indices))


def bounded(builder: Builder, value: Value) -> Value:
    """An operand that is computed first if it is large, since a function may repeat it."""
    if isinstance(value, Scalar) and is_oversized(value.expr):
        return steady(builder, value)
    if isinstance(value, View) and is_oversized(value.value):
        return in_memory(builder, value)
    return value


def lifted(builder: Builder, function: Callable[..., Value], *operands: Value) -> Value:
    operands = tuple(
        typed_array(builder, each) if isinstance(each, tuple) else bounded(builder, each) for each in operands
    )
    if not (views := [each for each in operands if isinstance(each, View)]):
        return by_cases(builder, function, *operands)
    masks = {view.mask for view in views if view.shape}
    if len(masks) > 1:
        advice = "Select all operands with one mask that has a name, or use np.where."
        raise Refusal("the lengths of these operands depend on data in different ways", advice)
    shape, elements = broadcast_shape(builder, views), []
    for each in operands:
        if isinstance(each, View):
            is_repeated = sum(n != ONE for n in each.shape) < sum(n != ONE for n in shape)
            each = copy_of(builder, each) if is_repeated and not is_plain(each) and each.mask is None else each
            each = typed_element(each, each.broadcast(positions(len(shape))))
        elif isinstance(each, Scalar):
            each = steady(builder, each)
        elements.append(each)
    result = by_cases(builder, function, *elements)
    if not shape:
        return by_cases(builder, lambda each: Scalar(scalar(each).expr, False), result)
    return replace(array_of(builder, shape, result), mask=next(iter(masks), None))


def operator(builder: Builder, name: str, *operands: Value) -> Value:
    return lifted(builder, partial(_operation, builder, name), *operands)


def _operation(builder: Builder, name: str, *operands: Value) -> Value:
    if name == "pow":
        return _power(builder, *operands)
    return logical_not(operands[0], False) if name == "not" else ufunc(builder, name, *operands)


def _power(builder: Builder, base: Value, exponent: Value) -> Value:
    """As NumPy does for arrays, it takes roots and reciprocals the short way."""
    result = ufunc(builder, "pow", base, exponent)
    if is_known(result):
        return result
    if not is_known(exponent) or not is_float(result.dtype) or is_storage_only(result.dtype):
        return result
    base = Scalar(convert(builder, base, result.dtype), False)
    if exponent in (0.5, -1):
        return ufunc(builder, "sqrt", base) if exponent == 0.5 else ufunc(builder, "div", 1, base)
    return result


def _register(function: object, element: Callable[..., Value], arity: int) -> None:
    """`element` takes the builder and numbers."""

    def handler(builder: Builder, /, *operands: Value, out: Value = None) -> Value:
        if len(operands) == arity + 1 and out is None:
            *given, out = operands
            operands = tuple(given)
        if len(operands) != arity:
            raise Refusal(f"this function takes {arity} operands, but got {len(operands)}")
        return into(builder, out, lifted(builder, partial(element, builder), *operands))

    FUNCTIONS[function] = handler


def _by_name(name: str, builder: Builder, *operands: Value) -> Value:
    return _operation(builder, name, *operands)


def _logical(name: str, _: Builder, first: Value, second: Value) -> Value:
    return Scalar(Op(name, (truth(first), truth(second))), False)


def _choice(builder: Builder, condition: Expr, then: Value, otherwise: Value) -> Value:
    """As `np.where` makes it, in the promoted type."""
    dtype = common_type([then, otherwise]).dtype
    return number(select(condition, *(convert(builder, side, dtype) for side in (then, otherwise))), False)


def _sign(builder: Builder, value: Value) -> Value:
    dtype = scalar(value).dtype
    zero, one = dtype.type(0), dtype.type(1)
    result = _choice(builder, truth(operate(builder, "eq", value, zero)), zero, value)
    if dtype.kind != "u":
        result = _choice(builder, truth(operate(builder, "lt", value, zero)), dtype.type(-1), result)
    return _choice(builder, truth(operate(builder, "gt", value, zero)), one, result)


def _as_float(builder: Builder, value: Value) -> Value:
    dtype = np.sqrt.resolve_dtypes((scalar(value).dtype, None))[0]
    return Scalar(convert(builder, value, dtype), False)


def _log_add_exp(builder: Builder, first: Value, second: Value) -> Value:
    call = partial(ufunc, builder)
    top, gap = call("maximum", first, second), call("neg", call("abs", call("sub", first, second)))
    gap = _choice(builder, truth(call("eq", first, second)), 0, gap)
    return call("add", top, call("log1p", call("exp", gap)))


for _name, _function in UFUNCS.items():
    _register(_function, partial(_by_name, _name), OPERATORS[_name].arity)
for _name, _function in ("bitand", np.logical_and), ("bitor", np.logical_or), ("bitxor", np.logical_xor):
    _register(_function, partial(_logical, _name), 2)
_register(np.sign, _sign, 1)
_register(np.square, lambda builder, x: ufunc(builder, "mul", x, x), 1)
_register(np.positive, lambda builder, x: ufunc(builder, "mul", x, 1), 1)
_register(np.fabs, lambda builder, x: ufunc(builder, "abs", _as_float(builder, x)), 1)
_register(np.deg2rad, lambda builder, x: ufunc(builder, "mul", _as_float(builder, x), np.pi / 180), 1)
_register(np.rad2deg, lambda builder, x: ufunc(builder, "mul", _as_float(builder, x), 180 / np.pi), 1)
FUNCTIONS[np.radians], FUNCTIONS[np.degrees] = FUNCTIONS[np.deg2rad], FUNCTIONS[np.rad2deg]


def _floats_only(function: object, element: Callable[..., Value], arity: int) -> None:
    def checked(builder: Builder, *operands: Value) -> Value:
        if not any(is_float(scalar(operand).dtype) for operand in operands):
            raise Refusal("this function is supported only for floats", "Convert its operands with astype.")
        return element(builder, *operands)

    _register(function, checked, arity)


_floats_only(np.reciprocal, lambda builder, x: ufunc(builder, "div", 1, x), 1)
_floats_only(np.logaddexp, _log_add_exp, 2)


@handles(np.where)
def where(builder: Builder, condition: Value, then: Value, otherwise: Value, /) -> Value:
    def element(test: Value, *sides: Value) -> Value:
        return _choice(builder, truth(test), *sides)

    return lifted(builder, element, condition, then, otherwise)


@handles(np.clip, "clip")
def clip(
    builder: Builder,
    a: Value,
    a_min: Value = None,
    a_max: Value = None,
    out: Value = None,
    *,
    min: Value = None,
    max: Value = None,
) -> Value:
    def element(value: Value, *given: Value) -> Value:
        value = Scalar(scalar(value).expr, False)
        given = tuple(_limit(builder, name, value.dtype, limit) for name, limit in zip(names, given, strict=True))
        dtype = common_type([value, *given]).dtype
        result: Value = Scalar(convert(builder, value, dtype), False)
        for name, limit in zip(names, given, strict=True):
            result = ufunc(builder, name, result, number(convert(builder, limit, dtype), False))
        return result

    pairs = ("maximum", a_min), ("maximum", min), ("minimum", a_max), ("minimum", max)
    names = [name for name, limit in pairs if limit is not None]
    return into(builder, out, lifted(builder, element, a, *(limit for _, limit in pairs if limit is not None)))


def _limit(builder: Builder, name: str, dtype: DType, limit: Value) -> Value:
    """A Python integer that lies beyond the end of the type that it limits has no effect."""
    if not is_integer(dtype) or type_of(limit) != Type(INT64, True):
        return limit
    low, high = limits(dtype)
    if name == "maximum":
        return extremum(builder, "max", limit, low)
    return limit if not is_known(limit) and high > limits(INT64)[1] else extremum(builder, "min", limit, high)
