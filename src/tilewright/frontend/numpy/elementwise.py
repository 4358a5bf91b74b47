"""NumPy's universal functions, and the others that work element by element."""

from collections.abc import Callable
from functools import partial

import numpy as np

from tilewright.arrays import elementwise, float_bits
from tilewright.arrays.terms import Term
from tilewright.frontend.complex.expressions import complex_operation
from tilewright.frontend.numpy.arguments import into
from tilewright.frontend.numpy.selections import nonzero
from tilewright.frontend.python.arithmetic import UFUNCS, extremum, ufunc, ufunc_types
from tilewright.frontend.python.broadcasting import lifted, on_elements, operator
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.conversions import convert, fold_call, truth
from tilewright.frontend.python.registry import FUNCTIONS, handles
from tilewright.frontend.python.rounding import round_as_numpy, rounding_scale
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import (
    Scalar,
    Type,
    Value,
    common_type,
    has_complex,
    is_known,
    number,
    scalar,
    type_of,
)
from tilewright.ir.dtypes import INT64, DType, complex_type, is_float, is_integer, limits
from tilewright.ir.expr import Op, select
from tilewright.ir.operators import OPERATORS


def _register(function: object, element: Callable[..., Value], arity: int) -> None:
    """Registers a ufunc by a function that takes the builder and numbers."""

    name = getattr(function, "__name__", "")

    def handler(builder: Builder, /, *operands: Value, out: Value = None) -> Value:
        if len(operands) == arity + 1 and out is None:
            *given, out = operands
            operands = tuple(given)
        if len(operands) != arity:
            raise Refusal(f"this function takes {arity} operands, but got {len(operands)}")
        own = partial(_on_complex, name) if name in ("reciprocal", "sign") and has_complex(operands) else element
        return into(builder, out, lifted(builder, partial(own, builder), *operands))

    FUNCTIONS[function] = handler


def _on_complex(name: str, builder: Builder, value: Value) -> Value:
    return number(complex_operation(name, convert(builder, value, complex_type(type_of(value).dtype))), False)


def _by_name(name: str, builder: Builder, *operands: Value) -> Value:
    return on_elements(builder, name, *operands)


def _logical(name: str, _: Builder, first: Value, second: Value) -> Value:
    return Scalar(Op(name, (truth(first), truth(second))), False)


def _by_formula(function: np.ufunc, formula: Callable[..., Term]) -> None:
    """Registers a ufunc as a function of the array layer, on operands of the types that NumPy converts them to."""

    def element(builder: Builder, *operands: Value) -> Value:
        if all(map(is_known, operands)):
            return fold_call(function, *operands)
        *dtypes, _ = ufunc_types(function, operands)
        terms = (Term(convert(builder, each, dtype)) for each, dtype in zip(operands, dtypes, strict=True))
        return number(formula(*terms).expr, False)

    _register(function, element, function.nin)


def _as_float(builder: Builder, value: Value) -> Value:
    dtype = np.sqrt.resolve_dtypes((scalar(value).dtype, None))[0]
    return Scalar(convert(builder, value, dtype), False)


def _in_two_parts(split: Callable[[Term], tuple[Term, Term]], builder: Builder, x: Value, /) -> Value:
    def part(which: int, value: Value) -> Value:
        return number(split(Term(scalar(_as_float(builder, value)).expr))[which].expr, False)

    return tuple(lifted(builder, partial(part, which), x) for which in (0, 1))


def _reciprocal(builder: Builder, value: Value) -> Value:
    if not is_float(scalar(value).dtype):
        raise Refusal("np.reciprocal is supported only for floats", "Convert its operand with astype.")
    return ufunc(builder, "div", 1, value)


for _name, _function in UFUNCS.items():
    _register(_function, partial(_by_name, _name), OPERATORS[_name].arity)
for _name, _function in ("bitand", np.logical_and), ("bitor", np.logical_or), ("bitxor", np.logical_xor):
    _register(_function, partial(_logical, _name), 2)
_register(np.square, lambda builder, x: ufunc(builder, "mul", x, x), 1)
_register(
    np.positive,
    lambda builder, x: (
        ufunc(builder, "neg", ufunc(builder, "neg", x)) if has_complex(x) else ufunc(builder, "mul", x, 1)
    ),
    1,
)
_register(np.fabs, lambda builder, x: ufunc(builder, "abs", _as_float(builder, x)), 1)
_register(np.deg2rad, lambda builder, x: ufunc(builder, "mul", _as_float(builder, x), np.pi / 180), 1)
_register(np.rad2deg, lambda builder, x: ufunc(builder, "mul", _as_float(builder, x), 180 / np.pi), 1)
FUNCTIONS[np.radians], FUNCTIONS[np.degrees] = FUNCTIONS[np.deg2rad], FUNCTIONS[np.rad2deg]
_register(np.reciprocal, _reciprocal, 1)
_by_formula(np.sign, elementwise.sign)
_by_formula(np.logaddexp, elementwise.log_add_exp)
_by_formula(np.logaddexp2, elementwise.log_add_exp2)
_by_formula(np.heaviside, elementwise.heaviside)
_by_formula(np.float_power, lambda x, y: x.apply("pow", y))
_by_formula(np.ldexp, float_bits.ldexp)
_by_formula(np.nextafter, float_bits.next_after)
_by_formula(np.spacing, float_bits.spacing)
_by_formula(np.bitwise_count, float_bits.bit_count)
_register(np.isposinf, lambda builder, x: ufunc(builder, "eq", x, np.inf), 1)
_register(np.isneginf, lambda builder, x: ufunc(builder, "eq", x, -np.inf), 1)
handles(np.divmod)(lambda builder, a, b, /: tuple(operator(builder, name, a, b) for name in ("floordiv", "mod")))
handles(np.frexp)(partial(_in_two_parts, float_bits.frexp))
handles(np.modf)(partial(_in_two_parts, float_bits.modf))


@handles(np.select)
def _select(builder: Builder, condlist: Value, choicelist: Value, default: Value = 0) -> Value:
    if not isinstance(condlist, tuple) or not isinstance(choicelist, tuple) or not 0 < len(condlist) == len(choicelist):
        raise Refusal("np.select takes a list of conditions, and as long a list of choices")

    def element(*operands: Value) -> Value:
        tests, sides = operands[: len(condlist)], operands[len(condlist) :]
        dtype = common_type(sides).dtype
        *choices, result = (convert(builder, side, dtype) for side in sides)
        for test, choice in zip(tests[::-1], choices[::-1], strict=True):
            result = select(truth(test), choice, result)
        return number(result, False)

    return lifted(builder, element, *condlist, *choicelist, default)


@handles(np.round, np.around, "round")
def _round(builder: Builder, a: Value, decimals: Value = 0, out: Value = None) -> Value:
    return into(builder, out, lifted(builder, partial(round_as_numpy, builder, *rounding_scale(builder, decimals)), a))


@handles(np.where)
def _where(builder: Builder, condition: Value, /, *sides: Value) -> Value:
    if not sides:
        return nonzero(builder, condition)
    if len(sides) != 2:
        raise Refusal("np.where takes a condition alone, or with two values")

    def element(test: Value, *sides: Value) -> Value:
        holds = truth(test)
        dtype = common_type(sides).dtype
        return number(select(holds, *(convert(builder, side, dtype) for side in sides)), False)

    return lifted(builder, element, condition, *sides)


@handles(np.clip, "clip")
def _clip(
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
    """Moves a Python integer that lies beyond the type that it limits to that type's end, where it has no effect."""
    if not is_integer(dtype) or type_of(limit) != Type(INT64, True):
        return limit
    low, high = limits(dtype)
    if name == "maximum":
        return extremum(builder, "max", limit, low)
    return limit if not is_known(limit) and high > limits(INT64)[1] else extremum(builder, "min", limit, high)
