"""Operators on numbers, with the types and the overflow rules of Python and NumPy 2."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from tilewright.ir.calls import PYTHON_TYPES
from tilewright.ir.dtypes import (
    BOOL,
    DTYPES,
    FLOAT32,
    FLOAT64,
    INT64,
    DType,
    is_float,
    is_integer,
    is_storage_only,
    limits,
)
from tilewright.ir.expr import (
    Exact,
    Op,
    Within,
    at_least,
    cast_to,
    conjunction,
    const,
    constant_value,
    disjunction,
    equal,
    is_affine,
    less,
    negation,
    select,
)
from tilewright.ir.growth import is_intricate
from tilewright.ir.index import ZERO, Expr, Index, greatest, least
from tilewright.ir.operators import EXACT_OPERATORS, OPERATORS
from tilewright.ir.spelling import FUNCTIONS
from tilewright.language.python.builder import Builder
from tilewright.language.python.conversions import computed, convert, is_narrow_product, narrow_product_refusal, truth
from tilewright.language.python.source import Refusal
from tilewright.language.python.values import Scalar, Type, Value, is_known, is_number, number, scalar

UFUNCS: dict[str, np.ufunc] = {
    name: getattr(np, spelled.removeprefix("np.")) for name, spelled in FUNCTIONS.items() if spelled.startswith("np.")
}

_RENAMED = {"div": "truediv", "bitand": "and_", "bitor": "or_", "bitxor": "xor"}
_COMPARISONS: dict[str, Callable[[Index, Index], Expr]] = {
    "lt": less,
    "le": lambda a, b: at_least(b, a),
    "gt": lambda a, b: less(b, a),
    "ge": at_least,
    "eq": equal,
    "ne": lambda a, b: negation(equal(a, b)),
}
_ON_BOOLS = {"add": "bitor", "mul": "bitand", "invert": "not"}
_ON_INTEGERS = {"maximum": "max", "minimum": "min", "fmax": "max", "fmin": "min"}
_MAX_POWER = 4
_INDEX_LIMIT = 1 << 61
"""Indices stay below this, so that sums and differences of a few of them fit 64 bits."""


def operate(builder: Builder, name: str, *operands: Value) -> Value:
    """Python's operator."""
    if all(map(is_known, operands)):
        return _fold(name, operands)
    if (result := _on_indices(builder, name, operands)) is not None:
        return number(result, all(scalar(operand).python for operand in operands))
    if any(
        isinstance(operand, np.generic) or (not is_known(operand) and not scalar(operand).python)
        for operand in operands
    ):
        return ufunc(builder, name, *operands)
    return number(_on_python_numbers(builder, name, [scalar(operand) for operand in operands]))


def _fold(name: str, operands: Sequence[Value]) -> Value:
    function = getattr(operator, _RENAMED.get(name, name))
    if not all(type(operand) in (bool, int, float) for operand in operands):
        return computed(function, *operands)
    if name in ("pow", "lshift") and all(isinstance(n, int) for n in operands) and operands[1] > 1 << 12:
        raise Refusal("this integer does not fit 64 bits")
    try:
        result = function(*operands)
    except ArithmeticError:
        result = None
    except (TypeError, ValueError):
        return computed(function, *operands)
    if isinstance(result, int | float):
        return result
    return computed(UFUNCS[name], *(map(float, operands) if name == "pow" else operands)).item()


def _on_indices(builder: Builder, name: str, operands: Sequence[Value]) -> Expr | None:
    """The result as an index or an affine condition, if it is one."""
    if not all(is_number(v) and (not isinstance(v, int) or abs(v) < _INDEX_LIMIT) for v in operands):
        return None
    scalars = [scalar(operand) for operand in operands]
    if name in _COMPARISONS and any(isinstance(value.expr, Index) and value.expr.terms for value in scalars):
        for value in scalars:
            if is_integer(value.dtype):
                builder.specialize(value.expr)
    if all(value.dtype == BOOL and is_affine(value.expr) for value in scalars) and name in ("bitand", "bitor"):
        return (conjunction if name == "bitand" else disjunction)(value.expr for value in scalars)
    indices = [value.expr for value in scalars if isinstance(value.expr, Index) and value.pure]
    if len(indices) < len(scalars):
        return None
    first, last = indices[0], indices[-1]
    match name:
        case _ if name in _COMPARISONS:
            return _COMPARISONS[name](first, last)
        case "add" | "sub" | "mul" | "neg":
            result: Index = getattr(operator, name)(*indices)
        case "abs" | "max" | "min":
            result = least(*indices) if name == "min" else greatest(first, -first if name == "abs" else last)
        case "floordiv" | "mod" if builder.proves(at_least(last, 1)):
            result = first // last if name == "floordiv" else first % last
        case "floordiv" | "mod" if (last.constant or 0) < 0:
            result = -first // -last if name == "floordiv" else -(-first % -last)
        case "lshift" | "rshift" if last.constant in range(60):
            result = first * (1 << last.offset) if name == "lshift" else first // (1 << last.offset)
        case "bitand" if (last.constant or 0) > 0 and last.offset & (last.offset + 1) == 0:
            result = first % (last.offset + 1)
        case _:
            return None
    if is_intricate(result):
        return None
    parts = [result, *(Index((term,), 0) for term in result.terms)]
    return result if all(max(map(abs, builder.interval(part))) < _INDEX_LIMIT for part in parts) else None


def _on_python_numbers(builder: Builder, name: str, operands: Sequence[Scalar]) -> Expr:
    dtypes = {operand.dtype for operand in operands}
    exponent = operands[-1].expr
    if FLOAT64 in dtypes or name == "div" or (name == "pow" and builder.interval(exponent)[1] < 0):
        return _operation(builder, name, [cast_to(FLOAT64, operand.expr) for operand in operands])
    if dtypes == {BOOL} and name in ("bitand", "bitor", "bitxor"):
        return Op(name, tuple(operand.expr for operand in operands))
    values = tuple(cast_to(INT64, operand.expr) for operand in operands)
    failure = builder.failure("range", "an integer does not fit 64 bits, or a power or shift is negative")
    if name == "rshift" and builder.interval(values[1])[0] < 0:
        values = (values[0], Within(values[1], ZERO, const(limits(INT64)[1], INT64), failure))
    if name in ("neg", "abs") and builder.interval(values[0])[0] == limits(INT64)[0]:
        values = (Within(values[0], const(-limits(INT64)[1], INT64), const(limits(INT64)[1], INT64), failure),)
    if name in EXACT_OPERATORS and not _fits(builder, name, values):
        return Exact(name, values, failure)
    return _operation(builder, name, values)


def _fits(builder: Builder, name: str, values: Sequence[Expr]) -> bool:
    (a, b), (c, d) = map(builder.interval, values)
    if name == "floordiv":
        return a > limits(INT64)[0] or not c <= -1 <= d
    if not all(map(math.isfinite, (a, b, c, d))):
        return False
    corners = [EXACT_OPERATORS[name](int(x), int(y)) for x in (a, b) for y in (c, d)]
    return max(map(abs, corners)) <= limits(INT64)[1]


def ufunc(builder: Builder, name: str, *operands: Value) -> Value:
    """NumPy's function, whose result is never a Python number."""
    function = UFUNCS[name]
    if all(is_known(operand) and is_number(operand) for operand in operands):
        return computed(function, *operands)
    types = [_type_of(operand) for operand in operands]
    if name in _COMPARISONS and all(is_integer(t.dtype) for t in types):
        return number(_compare_integers(builder, name, *operands), False)
    given = [PYTHON_TYPES[t.dtype.name] if t.python and t.dtype != BOOL else t.dtype for t in types]
    try:
        *inputs, output = function.resolve_dtypes((*given, None))
    except TypeError:
        raise Refusal(f"NumPy has no {function.__name__} for {' and '.join(map(str, types))}") from None
    if name in ("add", "sub"):
        for operand in operands:
            narrow = isinstance(operand, Scalar) and is_narrow_product(builder, operand.expr)
            if narrow and output.itemsize > operand.dtype.itemsize:
                raise narrow_product_refusal(operand.dtype, output)
    values = [convert(builder, operand, dtype) for operand, dtype in zip(operands, inputs, strict=True)]
    if name == "pow" and output.kind == "i" and builder.interval(values[1])[0] < 0:
        failure = builder.failure("range", "an integer is raised to a negative power")
        values[1] = Within(values[1], const(0, output), const(limits(output)[1], output), failure)
    return number(_operation(builder, name, values), False)


def _type_of(value: Value) -> Type:
    return Type(INT64, True) if type(value) is int else scalar(value).type


def _compare_integers(builder: Builder, name: str, first: Value, second: Value) -> Expr:
    """NumPy compares integers by value, whatever their types."""
    wide = DTYPES["uint64"]
    left, right = (scalar(wide.type(v) if type(v) is int and v >> 63 == 1 else v).expr for v in (first, second))
    for dtype in sorted((left.dtype, right.dtype, INT64), key=lambda dtype: dtype.itemsize):
        low, high = limits(dtype)
        if all(low <= bound <= high for side in (left, right) for bound in builder.interval(side)):
            return Op(name, (cast_to(dtype, left), cast_to(dtype, right)))
    signed = right if left.dtype == wide else left
    if_negative = getattr(operator, name)(*((0, -1) if signed is right else (-1, 0)))
    negative = Op("lt", (signed, const(0, signed.dtype)))
    return select(negative, const(if_negative, BOOL), Op(name, (cast_to(wide, left), cast_to(wide, right))))


def operator_for(name: str, dtype: DType) -> str:
    """The IR's name for one of NumPy's functions on a type."""
    return name if is_float(dtype) else _ON_INTEGERS.get(name, _ON_BOOLS.get(name, name) if dtype == BOOL else name)


def _operation(builder: Builder, name: str, values: Sequence[Expr]) -> Expr:
    """The operator on values of one type."""
    dtype = values[0].dtype
    if is_storage_only(dtype):
        result = _operation(builder, name, [cast_to(FLOAT32, value) for value in values])
        return result if result.dtype == BOOL else cast_to(dtype, result)
    if not is_float(dtype):
        name = operator_for(name, dtype)
        if name in ("floor", "ceil", "trunc") or (name == "abs" and dtype == BOOL):
            return values[0]
        if name in ("isnan", "isinf", "isfinite"):
            return const(name == "isfinite", BOOL)
    if name == "pow" and values[1] == const(2, dtype):
        return Op("mul", (values[0], values[0]))
    if name == "pow" and is_float(dtype) and not builder.strict and (power := _small_power(*values)):
        return power
    if dtype.kind not in OPERATORS[name].kinds:
        raise Refusal(f"the operator {name} is not supported for {dtype}")
    return Op(name, tuple(values))


def _small_power(base: Expr, exponent: Expr) -> Expr | None:
    """By products, quotients and a root. No partial result is further from 1 than the last."""
    power, dtype = constant_value(exponent), base.dtype
    if power is None or not 0 < abs(power) <= _MAX_POWER or power * 2 % 1:
        return None
    whole, result = int(abs(power)), base
    if power % 1:  # pow takes -0 and -inf for positive
        base = select(Op("eq", (base, const(-math.inf, dtype))), const(math.inf, dtype), base)
        result, whole = Op("abs", (Op("sqrt", (base,)),)), whole + 1
        base = Op("abs", (base,))
    result = result if power > 0 else Op("div", (const(1, dtype), result))
    factor = base if power > 0 else Op("div", (const(1, dtype), base))
    return reduce(lambda product, _: Op("mul", (product, factor)), range(whole - 1), result)


def common_type(values: Sequence[Value]) -> Type:
    return reduce(Type.join, map(_type_of, values))


def extremum(builder: Builder, name: str, first: Value, second: Value) -> Value:
    """Python's `max` or `min`."""
    if is_known(first) and is_known(second):
        return computed(max if name == "max" else min, first, second)
    joined = common_type([first, second])
    if (result := _on_indices(builder, name, (first, second))) is None:
        result = _operation(builder, name, [convert(builder, value, joined.dtype) for value in (first, second)])
    return number(result, joined.python)


def choice(builder: Builder, condition: Expr, then: Value, otherwise: Value) -> Value:
    joined = common_type([then, otherwise])
    return number(select(condition, *(convert(builder, v, joined.dtype) for v in (then, otherwise))), joined.python)


def logical_not(value: Value, python: bool = True) -> Value:
    return number(negation(truth(value)), python)


def math_function(builder: Builder, name: str, *operands: Value) -> Value:
    """A function of Python's `math`, which works on and gives Python floats."""
    values = [convert(builder, operand, FLOAT64) for operand in operands]
    if len(values) != OPERATORS[name].arity:
        raise Refusal(f"this function takes {OPERATORS[name].arity} arguments, but got {len(values)}")
    if all(map(is_known, operands)):
        return computed(OPERATORS[name].meaning, *map(np.float64, operands)).item()
    return number(_operation(builder, name, values))


def to_type(builder: Builder, value: Value, dtype: DType, python: bool) -> Value:
    """`int(value)`, `np.float32(value)` and the like."""
    if is_known(value):
        return computed(PYTHON_TYPES[dtype.name] if python else dtype.type, value)
    return number(convert(builder, Scalar(scalar(value).expr, python or scalar(value).python), dtype), python)
