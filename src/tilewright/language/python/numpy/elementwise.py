"""Functions of single numbers, applied to arrays with broadcasting. They are computed where their result is used."""

from collections.abc import Callable
from functools import partial

import numpy as np

from tilewright.ir.dtypes import BOOL, is_float, is_storage_only
from tilewright.ir.expr import Cast, Load, Op
from tilewright.ir.index import ONE
from tilewright.ir.operators import OPERATORS
from tilewright.language.python.arithmetic import UFUNCS, choice, logical_not, operate, ufunc
from tilewright.language.python.arrays import as_array, broadcast_shape, copy_of, steady
from tilewright.language.python.builder import Builder
from tilewright.language.python.conversions import convert, truth
from tilewright.language.python.numpy.registry import FUNCTIONS, handles, into, known_integer
from tilewright.language.python.source import Refusal
from tilewright.language.python.values import Scalar, Value, View, positions, scalar


def is_plain(view: View) -> bool:
    """Whether reading an element again costs no more than a load."""
    value = view.value.value if isinstance(view.value, Cast) else view.value
    return not value.variables or (isinstance(value, Load) and not any(n.compounds for n in value.indices))


def lifted(builder: Builder, function: Callable[..., Value], *operands: Value) -> Value:
    operands = tuple(as_array(builder, each) if isinstance(each, tuple) else each for each in operands)
    if not (views := [each for each in operands if isinstance(each, View)]):
        return function(*operands)
    masks = {view.mask for view in views if view.shape}
    if len(masks) > 1:
        advice = "Select all operands with one mask that has a name, or use np.where."
        raise Refusal("the lengths of these operands depend on data in different ways", advice)
    shape, elements = broadcast_shape(builder, views), []
    for each in operands:
        if isinstance(each, View):
            is_repeated = sum(n != ONE for n in each.shape) < sum(n != ONE for n in shape)
            each = copy_of(builder, each) if is_repeated and not is_plain(each) and each.mask is None else each
            each = Scalar(each.broadcast(positions(len(shape))), False)
        elif isinstance(each, Scalar):
            each = steady(builder, each)
        elements.append(each)
    value = scalar(function(*elements)).expr
    return View("the result", shape, value, mask=next(iter(masks), None)) if shape else Scalar(value, False)


def operator(builder: Builder, name: str, *operands: Value) -> Value:
    return lifted(builder, partial(_power if name == "pow" else _operation, builder, name), *operands)


def _operation(builder: Builder, name: str, *operands: Value) -> Value:
    return logical_not(operands[0], False) if name == "not" else ufunc(builder, name, *operands)


def _power(builder: Builder, name: str, base: Value, exponent: Value) -> Value:
    """As NumPy does for arrays, it takes roots and reciprocals the short way."""
    result = scalar(ufunc(builder, name, base, exponent))
    if type(exponent) not in (int, float) or not is_float(result.dtype) or is_storage_only(result.dtype):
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


def _sign(builder: Builder, value: Value) -> Value:
    dtype = scalar(value).dtype
    zero, one = dtype.type(0), dtype.type(1)
    result = choice(builder, truth(operate(builder, "eq", value, zero)), zero, value)
    if dtype.kind != "u":
        result = choice(builder, truth(operate(builder, "lt", value, zero)), dtype.type(-1), result)
    return choice(builder, truth(operate(builder, "gt", value, zero)), one, result)


def _as_float(builder: Builder, value: Value) -> Value:
    dtype = np.sqrt.resolve_dtypes((scalar(value).dtype, None))[0]
    return Scalar(convert(builder, value, dtype), False)


def _log_add_exp(builder: Builder, first: Value, second: Value) -> Value:
    call = partial(ufunc, builder)
    top, gap = call("maximum", first, second), call("neg", call("abs", call("sub", first, second)))
    gap = choice(builder, truth(call("eq", first, second)), 0, gap)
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
        return Scalar(scalar(choice(builder, truth(test), *sides)).expr, False)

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
    for name, limits in ("maximum", (a_min, min)), ("minimum", (a_max, max)):
        for limit in (limit for limit in limits if limit is not None):
            a = operator(builder, name, a, limit)
    return into(builder, out, a)


@handles(np.round, np.around, "round")
def rounded(builder: Builder, a: Value, decimals: Value = 0) -> Value:
    dtype, digits = as_array(builder, a).dtype, known_integer(builder, decimals, "the number of decimals")
    if not is_float(dtype) and (digits < 0 or dtype == BOOL):
        raise Refusal(f"np.round is not supported for {dtype} here", "Convert it to a float first.")
    if not is_float(dtype) or not digits:
        return operator(builder, "rint", a) if is_float(dtype) else operator(builder, "mul", a, 1)
    there, back = ("mul", "div") if digits > 0 else ("div", "mul")
    scale = 10.0 ** abs(digits)
    return operator(builder, back, operator(builder, "rint", operator(builder, there, a, scale)), scale)
