"""The functions of Python, `math` and NumPy that kernels can call."""

import inspect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce

import numpy as np

from tilewright.ir.calls import PYTHON_TYPES
from tilewright.ir.dtypes import DTYPES, INT64, TYPE_NAMES, is_float
from tilewright.ir.expr import Op
from tilewright.ir.operators import OPERATORS
from tilewright.language.python import iterations
from tilewright.language.python.arithmetic import (
    UFUNCS,
    choice,
    extremum,
    logical_not,
    math_function,
    operate,
    to_type,
    ufunc,
)
from tilewright.language.python.arrays import copy_of, element_type, new_array
from tilewright.language.python.builder import Builder
from tilewright.language.python.conversions import computed, truth
from tilewright.language.python.source import Refusal
from tilewright.language.python.values import Scalar, Value, View, describe, is_known, number, scalar
from tilewright.language.python.views import transposed

Handler = Callable[..., Value]
"""Takes the builder, and then the function's own arguments."""


def handler_of(function: Value) -> Handler | None:
    if isinstance(function, type) and issubclass(function, np.generic) and function.__name__ in TYPE_NAMES:
        return partial(_conversion, np.dtype(function), False)
    return _HANDLERS.get(id(function))


def call(builder: Builder, handler: Handler, args: Sequence[Value], keywords: Mapping[str, Value]) -> Value:
    try:
        inspect.signature(handler).bind(builder, *args, **keywords)
    except TypeError as error:
        raise Refusal(f"this call is not supported: {error}") from None
    return handler(builder, *args, **keywords)


def _array(value: Value) -> View:
    if not isinstance(value, View):
        raise Refusal(f"expected an array, but got {describe(value)}")
    return value


def _length(_: Builder, value: Value, /) -> Value:
    return number(value.shape[0]) if isinstance(value, View) and value.shape else computed(len, value)


def _extremum(name: str, builder: Builder, first: Value, /, *others: Value) -> Value:
    values = (first, *others) if others else first
    if not isinstance(values, tuple) or not values:
        raise Refusal(f"{name} takes two numbers or more", f"For an array, write a loop with best = {name}(best, x).")
    return reduce(partial(extremum, builder, name), values)


def _rounded(name: str, builder: Builder, value: Value, /) -> Value:
    """`round`, `math.floor` and the like, which give Python integers."""
    if is_known(value):
        return computed(round if name == "rint" else getattr(math, name), value)
    exact = not is_float(scalar(value).dtype)
    return to_type(builder, value if exact else math_function(builder, name, value), INT64, True)


def _log(builder: Builder, value: Value, base: Value = None, /) -> Value:
    natural = math_function(builder, "log", value)
    return natural if base is None else operate(builder, "div", natural, math_function(builder, "log", base))


def _ufunc(name: str, builder: Builder, /, *operands: Value) -> Value:
    if len(operands) != OPERATORS[name].arity:
        raise Refusal(f"np.{UFUNCS[name].__name__} takes {OPERATORS[name].arity} numbers, but got {len(operands)}")
    return logical_not(operands[0], False) if name == "not" else ufunc(builder, name, *operands)


def _math(name: str, builder: Builder, /, *operands: Value) -> Value:
    return math_function(builder, name, *operands)


def _logical(name: str, _: Builder, first: Value, second: Value, /) -> Value:
    return Scalar(Op(name, (truth(first), truth(second))), False)


def _where(builder: Builder, condition: Value, then: Value, otherwise: Value, /) -> Value:
    return Scalar(scalar(choice(builder, truth(condition), then, otherwise)).expr, False)


def _sign(builder: Builder, value: Value, /) -> Value:
    dtype = scalar(value).dtype
    zero, one = dtype.type(0), dtype.type(1)
    result = choice(builder, truth(operate(builder, "eq", value, zero)), zero, value)
    if dtype.kind != "u":
        result = choice(builder, truth(operate(builder, "lt", value, zero)), dtype.type(-1), result)
    return choice(builder, truth(operate(builder, "gt", value, zero)), one, result)


def _new(fill: Value, builder: Builder, shape: Value, dtype: Value = None) -> View:
    return new_array(builder, shape, element_type(dtype), fill)


def _new_like(fill: Value, builder: Builder, model: Value, /, dtype: Value = None) -> View:
    shape = tuple(map(number, _array(model).shape))
    return _new(fill, builder, shape, model.buffer.dtype if dtype is None else dtype)


def _full(builder: Builder, shape: Value, fill_value: Value, dtype: Value = None) -> View:
    return _new(scalar(fill_value), builder, shape, scalar(fill_value).dtype if dtype is None else dtype)


def _full_like(builder: Builder, model: Value, /, fill_value: Value, dtype: Value = None) -> View:
    return _new_like(scalar(fill_value), builder, model, dtype)


def _conversion(dtype: Value, python: bool, builder: Builder, value: Value = 0, /) -> Value:
    return to_type(builder, value, dtype, python)


def _of_constants(function: Callable[..., Value], _: Builder, /, *args: Value) -> Value:
    if not all(map(is_known, args)):
        raise Refusal(f"the arguments of {function.__name__} must be known when the kernel is compiled")
    return computed(function, *args)


_MATH = {name.replace("arc", "a"): name for name in OPERATORS if hasattr(math, name.replace("arc", "a"))}
_ROUNDING = {math.floor: "floor", math.ceil: "ceil", math.trunc: "trunc", round: "rint"}

_TABLE: dict[Value, Handler] = {
    **{getattr(math, spelled): partial(_math, name) for spelled, name in _MATH.items()},
    **{function: partial(_rounded, name) for function, name in _ROUNDING.items()},
    math.fabs: partial(_math, "abs"),
    math.log: _log,
    **{function: partial(_ufunc, name) for name, function in UFUNCS.items()},
    **{kind: partial(_conversion, DTYPES[name], True) for name, kind in PYTHON_TYPES.items()},
    **{function: partial(_of_constants, function) for function in (np.dtype, np.finfo, np.iinfo, math.gcd, math.comb)},
    len: _length,
    max: partial(_extremum, "max"),
    min: partial(_extremum, "min"),
    abs: lambda builder, value, /: operate(builder, "abs", value),
    pow: lambda builder, base, exp: operate(builder, "pow", base, exp),
    divmod: lambda builder, a, b, /: (operate(builder, "floordiv", a, b), operate(builder, "mod", a, b)),
    range: iterations.over_range,
    reversed: iterations.over_reversed,
    enumerate: iterations.over_enumerate,
    zip: iterations.over_zip,
    itertools.product: iterations.over_product,
    np.ndindex: iterations.over_ndindex,
    np.logical_and: partial(_logical, "bitand"),
    np.logical_or: partial(_logical, "bitor"),
    np.logical_xor: partial(_logical, "bitxor"),
    np.where: _where,
    np.sign: _sign,
    np.square: lambda builder, value, /: ufunc(builder, "mul", value, value),
    np.clip: lambda builder, a, low, high, /: ufunc(builder, "minimum", ufunc(builder, "maximum", a, low), high),
    np.empty: partial(_new, None),
    np.zeros: partial(_new, 0),
    np.ones: partial(_new, 1),
    np.full: _full,
    np.empty_like: partial(_new_like, None),
    np.zeros_like: partial(_new_like, 0),
    np.ones_like: partial(_new_like, 1),
    np.full_like: _full_like,
    np.copy: lambda builder, a, /: copy_of(builder, _array(a)),
    np.transpose: lambda _, a, axes=None: transposed(_array(a), axes),
}
_HANDLERS = {id(function): handler for function, handler in _TABLE.items()}
