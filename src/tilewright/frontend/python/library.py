"""The functions of Python, `math` and NumPy that kernels can call."""

import inspect
import itertools
import math
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from types import FunctionType
from typing import cast

import numpy as np

from tilewright.frontend.python import iterations, rounding
from tilewright.frontend.python.accumulators import checked_bounds, start_of, term_bounds
from tilewright.frontend.python.arithmetic import extremum, math_function, operate, to_type
from tilewright.frontend.python.arrays import as_array, in_memory, only_element, typed_array, untyped
from tilewright.frontend.python.broadcasting import operator
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.conversions import fold_call
from tilewright.frontend.python.inspection import of_constants
from tilewright.frontend.python.item_by_item import extreme_by_key
from tilewright.frontend.python.numba_names import undecorated
from tilewright.frontend.python.registry import (
    ATTRIBUTES,
    FUNCTIONS,
    GENERATOR_METHODS,
    INLINED_FUNCTIONS,
    INLINED_METHODS,
    METHODS,
    UFUNC_METHODS,
    Handler,
)
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import (
    Container,
    Iteration,
    Method,
    RandomGenerator,
    Scalar,
    Value,
    View,
    common_type,
    is_narrow,
    number,
    scalar,
)
from tilewright.ir.arguments import PYTHON_TYPES
from tilewright.ir.dtypes import BOOL, DTYPES, FLOAT64, TYPE_NAMES
from tilewright.ir.index import ZERO
from tilewright.ir.operators import OPERATORS
from tilewright.runtime.tuples import is_named


def handler_of(function: Value) -> Handler | None:
    """Returns the function that translates calls of a library function, or None if there is none."""
    if isinstance(function, Method):
        if function.name in INLINED_METHODS:
            return None
        known = UFUNC_METHODS if isinstance(function.owner, np.ufunc) else METHODS
        known = GENERATOR_METHODS[function.owner.kind] if isinstance(function.owner, RandomGenerator) else known
        handler = known[function.name]
        return lambda builder, *args, **keywords: call(builder, handler, (function.owner, *args), keywords)
    if isinstance(function, type) and issubclass(function, np.generic) and function.__name__ in TYPE_NAMES:
        return partial(_conversion, np.dtype(function), False)
    if isinstance(function, type) and issubclass(function, tuple) and is_named(tuple.__new__(function)):
        return partial(_named_tuple, function)
    if isinstance(getattr(function, "__self__", None), str):
        return partial(of_constants, function)
    function = getattr(function, "__tilewright_as__", function)
    return next((handler for known, handler in FUNCTIONS.items() if known is function), None)


def helper_of(function: Value) -> FunctionType | None:
    """Returns the Python function to inline for a call: the user's own, or our replacement for one of NumPy's."""
    if isinstance(function, Method):
        return cast(FunctionType | None, INLINED_METHODS.get(function.name))
    helper = next((ours for theirs, ours in INLINED_FUNCTIONS.items() if theirs is function), None)
    helper = helper or getattr(function, "__tilewright_function__", undecorated(function))
    is_plain = isinstance(helper, FunctionType) and (helper.__module__ or "").partition(".")[0] != "numpy"
    return cast(FunctionType, helper) if is_plain and not handler_of(function) else None


def advice_on(function: Value) -> str:
    """Returns advice for a call of a function that kernels do not support."""
    if (getattr(function, "__module__", None) or "").startswith("numpy.random"):
        return "Make a generator with np.random.default_rng(seed), or pass one as an argument."
    return "Kernels can call their own helpers, and the functions of Python, math and NumPy that the manual lists."


def attribute(builder: Builder, owner: View | Scalar | np.ufunc, name: str) -> Value:
    """Returns an attribute or a bound method of an array, a NumPy scalar or a ufunc."""
    if name in (UFUNC_METHODS if isinstance(owner, np.ufunc) else METHODS):
        return Method(owner, name)
    if name not in ATTRIBUTES or isinstance(owner, np.ufunc):
        known = UFUNC_METHODS if isinstance(owner, np.ufunc) else {**ATTRIBUTES, **METHODS}
        raise Refusal(f"the attribute {name} is not supported", f"Kernels can use: {', '.join(sorted(known))}.")
    return ATTRIBUTES[name](builder, owner)


def call(builder: Builder, handler: Handler, args: Sequence[Value], keywords: Mapping[str, Value]) -> Value:
    """Calls a handler, and refuses arguments that its signature does not accept."""
    try:
        inspect.signature(handler).bind(builder, *args, **keywords)
    except TypeError as error:
        raise Refusal(f"this call is not supported: {error}") from None
    return handler(builder, *args, **keywords)


def _named_tuple(kind: Value, _: Builder, /, *items: Value, **named: Value) -> Value:
    return fold_call(partial(kind, **named), *items)


def _length(builder: Builder, value: Value, /) -> Value:
    if isinstance(value, Container):
        return value.length()
    if (isinstance(value, Iteration) and value.reusable) or (isinstance(value, View) and value.shape):
        return number(typed_array(builder, value).shape[0])
    return len(value) if isinstance(value, tuple) else fold_call(len, value)


def _extremum(name: str, builder: Builder, first: Value, /, *others: Value, key: Value = None) -> Value:
    values = (first, *others) if others else first
    are_tuples = isinstance(values, tuple) and any(isinstance(each, tuple) for each in values)
    if key or are_tuples or isinstance(values, Iteration):
        return partial(extreme_by_key, values, key, name == "max")
    if isinstance(values, View) and values.rank == 1:
        kind = builder.list_type(values)
        return Scalar(scalar(_first_extreme(builder, name, values)).expr, bool(kind and kind.python))
    if not isinstance(values, tuple) or not values:
        raise Refusal(f"{name} takes two numbers or more, or a vector", f"For a larger array, use np.{name}.")
    return reduce(partial(extremum, builder, name), values)


def _first_extreme(builder: Builder, name: str, vector: View) -> Value:
    """Translates Python's `max` or `min` of a vector, which passes over a NaN unless that comes first."""
    vector = in_memory(builder, as_array(builder, vector))
    rest = FUNCTIONS[np.nanmax if name == "max" else np.nanmin](builder, untyped(vector))
    return extremum(builder, name, Scalar(vector.element([ZERO]), False), rest)


def _sum(builder: Builder, values: Value, /, start: Value = 0) -> Value:
    """Translates the built-in `sum`. Unlike `np.sum`, it adds integers in their own type."""
    if isinstance(values, tuple):
        return reduce(partial(_added, builder, start_of(builder, start) is not None), values, start)
    view = as_array(builder, values)
    dtype = common_type([_element(view), _element(start)]).dtype
    if is_narrow(dtype) and (bounds := start_of(builder, start)) and view.shape:
        checked_bounds(
            "this sum",
            dtype,
            bounds,
            term_bounds(builder, view.value),
            builder.interval(view.shape[0])[1],
            builder.used_bits,
        )
    return _on_arrays_or_numbers("add", builder, start, FUNCTIONS[np.sum](builder, view, 0, dtype))


def _added(builder: Builder, is_checked: bool, total: Value, term: Value) -> Value:
    result = _on_arrays_or_numbers("add", builder, total, term)
    if is_checked and isinstance(result, Scalar | View) and is_narrow(result.dtype):
        first, second = (term_bounds(builder, _element(each).expr) for each in (total, term))
        checked_bounds("this sum", result.dtype, first, second, 1, builder.used_bits)
    return result


def _element(value: Value) -> Scalar:
    return Scalar(value.value, False) if isinstance(value, View) else scalar(value)


def _on_arrays_or_numbers(name: str, builder: Builder, /, *operands: Value) -> Value:
    is_array = any(isinstance(operand, View) for operand in operands)
    return (operator if is_array else operate)(builder, name, *operands)


def _log(builder: Builder, value: Value, base: Value = None, /) -> Value:
    natural = math_function(builder, "log", value)
    return natural if base is None else operate(builder, "div", natural, math_function(builder, "log", base))


def _hypot(builder: Builder, first: Value, /, *others: Value) -> Value:
    return reduce(partial(math_function, builder, "hypot"), others or (0.0,), first)


def _scaled(factor: float, builder: Builder, value: Value, /) -> Value:
    return operate(builder, "mul", to_type(builder, value, FLOAT64, True), factor)


def _math(name: str, builder: Builder, /, *operands: Value) -> Value:
    return math_function(builder, name, *operands)


def _conversion(dtype: Value, python: bool, builder: Builder, value: Value = 0, /) -> Value:
    if isinstance(value, View | tuple) and not python:
        return METHODS["astype"](builder, value, dtype)
    if isinstance(value, View) and (dtype == BOOL or not value.shape):
        value = only_element(builder, value)
    return to_type(builder, value, dtype, python)


_MATH = {name.replace("arc", "a"): name for name in OPERATORS if hasattr(math, name.replace("arc", "a"))}
_ROUNDING = {math.floor: "floor", math.ceil: "ceil", math.trunc: "trunc"}

_TABLE: dict[Value, Handler] = {
    **{getattr(math, spelled): partial(_math, name) for spelled, name in _MATH.items()},
    **{function: partial(rounding.to_integer, name) for function, name in _ROUNDING.items()},
    math.fabs: partial(_math, "abs"),
    math.log: _log,
    math.hypot: _hypot,
    math.radians: partial(_scaled, math.pi / 180),
    math.degrees: partial(_scaled, 180 / math.pi),
    **{kind: partial(_conversion, DTYPES[name], True) for name, kind in PYTHON_TYPES.items() if name in DTYPES},
    **{function: partial(of_constants, function) for function in (np.dtype, np.finfo, np.iinfo)},
    len: _length,
    max: partial(_extremum, "max"),
    min: partial(_extremum, "min"),
    sum: _sum,
    abs: lambda builder, value, /: _on_arrays_or_numbers("abs", builder, value),
    pow: lambda builder, base, exp: _on_arrays_or_numbers("pow", builder, base, exp),
    divmod: lambda builder, a, b, /: tuple(_on_arrays_or_numbers(name, builder, a, b) for name in ("floordiv", "mod")),
    range: iterations.over_range,
    reversed: iterations.over_reversed,
    enumerate: iterations.over_enumerate,
    zip: iterations.over_zip,
    itertools.product: iterations.over_product,
    np.ndindex: iterations.over_ndindex,
    np.ndenumerate: iterations.over_ndenumerate,
    np.nditer: iterations.over_nditer,
    slice: lambda _, /, *parts: fold_call(slice, *parts),
}
FUNCTIONS.update(_TABLE)
