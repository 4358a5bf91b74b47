"""Converting a number to another type, with the checks that NumPy makes."""

import warnings
from collections.abc import Callable

import numpy as np

from tilewright.errors import RangeError
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.mixed_types import convert_by_cases, to_storage, without_cases
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import (
    Scalar,
    Value,
    cases_of,
    describe,
    has_complex,
    is_known,
    is_mixed,
    is_narrow,
    is_number,
    scalar,
)
from tilewright.ir.dtypes import (
    BOOL,
    FLOAT32,
    INT64,
    DType,
    is_complex,
    is_float,
    is_integer,
    is_storage_only,
    limits,
)
from tilewright.ir.expr import Load, Op, Select, Within, cast_to, const, equal, negation, select
from tilewright.ir.index import Expr, Index, data_index


def fold_call(function: Callable[..., Value], *args: Value) -> Value:
    """Calls a function on values that are known at compile time, and turns its exceptions into refusals."""
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            return function(*args)
    except (OverflowError, ValueError) as error:
        raise Refusal(str(error), kind=RangeError) from None
    except (TypeError, ArithmeticError) as error:
        raise Refusal(str(error)) from None


def convert(builder: Builder, value: Value, dtype: DType) -> Expr:
    """Converts an operand to a type, as `dtype(value)` does. A Python number must fit, and a NumPy one wraps around."""
    _check_real(value, dtype)
    if is_known(value) and is_number(value):
        return const(fold_call(dtype.type, value), dtype)
    if is_mixed(value):
        return convert_by_cases(builder, lambda each: convert(builder, each, dtype), value)
    return _converted(builder, scalar(value), dtype, scalar(value).python)


def convert_for_store(builder: Builder, value: Value, dtype: DType) -> Expr:
    """Converts a number as `array[i] = value` does. NumPy checks the range of whatever goes into a signed type."""
    _check_real(value, dtype)
    if is_known(value) and is_number(value):
        cell = np.zeros(1, dtype)
        fold_call(cell.__setitem__, 0, value)
        return const(cell[0], dtype)
    source = scalar(value)
    if dtype.itemsize > source.dtype.itemsize and _sums_narrow_products(builder, source.expr):
        raise narrow_product_refusal(source.dtype, dtype)
    if is_mixed(value):
        return convert_by_cases(builder, lambda each: convert_for_store(builder, each, dtype), value)
    return _converted(builder, source, dtype, source.python or dtype.kind == "i")


def _check_real(value: Value, dtype: DType) -> None:
    if dtype != BOOL and not is_complex(dtype) and any(has_complex(case.value) for case in cases_of(value)):
        raise Refusal(f"a complex number would lose its imaginary part as {dtype}", "Take .real, or abs(...).")


def _converted(builder: Builder, value: Scalar, dtype: DType, checked: bool) -> Expr:
    if dtype == BOOL:
        return truth(value)
    if checked and is_integer(dtype) and value.dtype != dtype:
        expr = cast_to(FLOAT32, value.expr) if is_storage_only(value.dtype) else value.expr
        return cast_to(dtype, _within(builder, expr, dtype))
    return to_storage(builder, value, dtype)


def _within(builder: Builder, expr: Expr, dtype: DType) -> Expr:
    """Adds a check that a value fits an integer type, unless that is proven."""
    low, high = limits(dtype)
    failure = builder.failure("range", f"a value does not fit {dtype}")
    if is_float(expr.dtype):
        first, last = (const(_float_inside(bound, expr.dtype), expr.dtype) for bound in (low - 1, high + 1))
        return Within(expr, first, last, failure)
    least, greatest = builder.interval(expr)
    if low <= least and greatest <= high:
        return expr
    own = limits(expr.dtype)
    return Within(expr, const(max(low, own[0]), expr.dtype), const(min(high, own[1]), expr.dtype), failure)


def _float_inside(bound: int, dtype: DType) -> float:
    """Returns the float that is nearest to `bound` and strictly closer to zero."""
    nearest = dtype.type(bound)
    return float(nearest if abs(int(nearest)) < abs(bound) else np.nextafter(nearest, dtype.type(0)))


def truth(value: Value) -> Expr:
    """Returns the condition that `bool(value)` is true."""
    if is_known(value):
        return const(fold_call(bool, value), BOOL)
    if is_mixed(value):
        result = truth(without_cases(value))
        for case in value.cases:
            result = result if case.is_exact else select(case.condition, truth(case.value), result)
        return result
    expr = scalar(value).expr
    if isinstance(expr, Index):
        return negation(equal(expr, 0)) if scalar(value).pure else Op("ne", (expr, const(0, INT64)))
    expr = cast_to(FLOAT32, expr) if is_storage_only(expr.dtype) else expr
    return expr if expr.dtype == BOOL else Op("ne", (expr, const(0, expr.dtype)))


def as_index(builder: Builder, value: Value, role: str = "an index") -> Index:
    """Converts an integer to an index. `role` names it in the error for any other value."""
    if is_mixed(value):
        if is_integer(value.dtype) and all(case.is_exact for case in value.cases):
            return as_index(builder, without_cases(value), role)
        return data_index(convert_by_cases(builder, lambda each: as_index(builder, each, role), value))
    if not is_number(value) or not is_integer(scalar(value).dtype):
        advice = "Use // or int(...)." if is_number(value) else ""
        raise Refusal(f"{role} must be an integer, but this is {describe(value)}", advice)
    expr = scalar(value).expr
    builder.specialize(expr)
    return data_index(cast_to(INT64, _within(builder, expr, INT64)))


def is_narrow_product(builder: Builder, expr: Expr, seen: frozenset[str] = frozenset()) -> bool:
    """Tells whether an expression is a product of 8- or 16-bit integers, or a sum with such a term."""
    if not is_narrow(expr.dtype):
        return False
    match expr:
        case Op("mul", _):
            return True
        case Op("add" | "sub" | "neg", parts):
            return any(is_narrow_product(builder, part, seen) for part in parts)
        case Select(_, then, otherwise):
            return is_narrow_product(builder, then, seen) or is_narrow_product(builder, otherwise, seen)
        case Load(buffer, ()) if buffer.name not in seen:
            values = builder.definitions.get(buffer.name, ())
            return any(is_narrow_product(builder, value, seen | {buffer.name}) for value in values)
    return False


def _sums_narrow_products(builder: Builder, expr: Expr) -> bool:
    """Tells whether an expression is a variable that has accumulated narrow products in their own type."""
    if not isinstance(expr, Load) or expr.indices:
        return False
    values = builder.definitions.get(expr.buffer.name, ())
    return any(isinstance(v, Op) and expr in v.operands and is_narrow_product(builder, v) for v in values)


def narrow_product_refusal(narrow: DType, wide: DType) -> Refusal:
    """Returns the refusal for a product that would wrap around before it is widened."""
    cast = f"np.{wide.name}"
    return Refusal(
        f"a product of type {narrow} would wrap around before it is accumulated as {wide}",
        f"Cast the factors first, as in {cast}(a) * {cast}(b). To keep the wrapping, write {cast}(a * b).",
    )
