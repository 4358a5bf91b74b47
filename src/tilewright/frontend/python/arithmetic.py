"""Operators on numbers, with the types and the overflow rules of Python and NumPy 2."""

import math
import operator
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from tilewright.arrays.terms import operator_for
from tilewright.dialect.python_operators import PYTHON_FUNCTIONS
from tilewright.frontend.complex.elementary import FORMULAS
from tilewright.frontend.complex.expressions import complex_operation
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.conversions import convert, fold_call, is_narrow_product, narrow_product_refusal, truth
from tilewright.frontend.python.exactness import Exactness
from tilewright.frontend.python.extended_precision import exact_comparison, integer_quotient
from tilewright.frontend.python.mixed_types import Outcome, by_cases, one_of, storage_for, to_storage, with_cases
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import (
    Case,
    Scalar,
    Type,
    Value,
    cases_of,
    has_complex,
    is_known,
    is_mixed,
    is_number,
    number,
    scalar,
    type_of,
)
from tilewright.ir.arguments import PYTHON_TYPES
from tilewright.ir.conditions import INDEX_COMPARISONS
from tilewright.ir.dtypes import (
    BOOL,
    COMPLEX128,
    DTYPES,
    FLOAT32,
    FLOAT64,
    INT64,
    DType,
    is_complex,
    is_float,
    is_integer,
    is_storage_only,
    limits,
)
from tilewright.ir.expr import (
    Const,
    Exact,
    Op,
    Within,
    at_least,
    can_fail,
    cast_to,
    conjunction,
    const,
    constant_value,
    disjunction,
    equal,
    is_affine,
    negation,
    select,
)
from tilewright.ir.index import ONE, ZERO, Expr, Index, data_index, greatest, index, least
from tilewright.ir.inlining_limits import has_complex_index
from tilewright.ir.operators import EXACT_OPERATORS, OPERATORS
from tilewright.ir.spelling import FUNCTIONS

UFUNCS: dict[str, np.ufunc] = {
    name: getattr(np, spelled.removeprefix("np.")) for name, spelled in FUNCTIONS.items() if spelled.startswith("np.")
}


_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_COMPLEX_AND_FLOAT = [Type(COMPLEX128, True), Type(FLOAT64, False)]
"""Python's complex takes NumPy's float64 for the Python float that it is derived from."""
_MAX_POWER = 4
_INDEX_LIMIT = 1 << 61
"""Indices stay below this, so that sums and differences of a few of them fit 64 bits."""


def operate(builder: Builder, name: str, *operands: Value, checks_products: bool = True) -> Value:
    """Applies one of Python's operators to numbers, which may be Python's or NumPy's.

    With `checks_products`, adding a product of narrow integers to a wider number is refused.
    """
    if any(map(is_mixed, operands)):
        return _on_cases(builder, name, operands)
    if name in ("floordiv", "mod") and all(isinstance(each, int) for each in operands) and not operands[1]:
        return number(_on_python_numbers(builder, name, [scalar(each) for each in operands]))
    if all(map(is_known, operands)):
        return _fold(name, operands)
    if (result := _on_indices(builder, name, operands)) is not None:
        return number(result, all(scalar(operand).python for operand in operands))
    if [type_of(each) for each in operands if is_number(each)] == _COMPLEX_AND_FLOAT:
        operands = operands[0], Scalar(scalar(operands[1]).expr, True)
    if any(map(_has_numpy_type, operands)):
        return ufunc(builder, name, *operands, checks_products=checks_products)
    return number(_on_python_numbers(builder, name, [scalar(operand) for operand in operands]))


def _has_numpy_type(value: Value) -> bool:
    return isinstance(value, np.generic) or (not is_known(value) and not scalar(value).python)


def _on_cases(builder: Builder, name: str, operands: Sequence[Value]) -> Value:
    """Applies an operator to numbers that have several types.

    In `total / count`, a total may keep its Python starting value only when the count is zero. Python raises there, so
    that case is dropped.
    """
    total, count = operands[0], operands[-1]
    if name == "div" and is_mixed(total) and not is_mixed(count) and type_of(count) == Type(INT64, True):
        divisor = data_index(scalar(count).expr)

        def raises(case: Case) -> bool:
            claim = disjunction([negation(case.condition), equal(divisor, 0)])
            return type_of(case.value).python and is_affine(claim) and builder.counterexample(claim) is None

        operands = with_cases(total, [case for case in total.cases if not raises(case)] or total.cases), count
    # A product that is narrow on only some paths, as `min(pixel, 2.5) * 100` is, does not count as a narrow product.
    checks = any(isinstance(each, Scalar) and is_narrow_product(builder, each.expr) for each in operands)
    return by_cases(builder, partial(operate, builder, name, checks_products=checks), *operands)


def _fold(name: str, operands: Sequence[Value]) -> Value:
    function = PYTHON_FUNCTIONS[name]
    if not all(type(operand) in (bool, int, float, complex) for operand in operands):
        return fold_call(function, *operands)
    if name in ("pow", "lshift") and all(isinstance(n, int) for n in operands) and operands[1] > 1 << 12:
        raise Refusal("this integer does not fit 64 bits")
    try:
        result = function(*operands)
    except ArithmeticError:
        result = None
    except (TypeError, ValueError):
        return fold_call(function, *operands)
    kind = complex if has_complex(tuple(operands)) else float
    if isinstance(result, int | float | kind):
        return result
    return fold_call(UFUNCS[name], *(map(kind, operands) if name == "pow" else operands)).item()


def _on_indices(builder: Builder, name: str, operands: Sequence[Value]) -> Expr | None:
    """Returns an operator's result as an index or an affine condition, or None if it is neither."""
    if not all(is_number(v) and (not isinstance(v, int) or abs(v) < _INDEX_LIMIT) for v in operands):
        return None
    scalars = [scalar(operand) for operand in operands]
    if name in INDEX_COMPARISONS and any(isinstance(value.expr, Index) and value.expr.terms for value in scalars):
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
        case _ if name in INDEX_COMPARISONS:
            return INDEX_COMPARISONS[name](first, last)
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
    if has_complex_index(result):
        return None
    parts = [result, *(Index((term,), 0) for term in result.terms)]
    return result if all(max(map(abs, builder.interval(part))) < _INDEX_LIMIT for part in parts) else None


def _on_python_numbers(builder: Builder, name: str, operands: Sequence[Scalar]) -> Expr:
    dtypes = {operand.dtype for operand in operands}
    if COMPLEX128 in dtypes:
        if name in _MIRRORED:
            raise Refusal("Python's complex numbers have no order", "Compare their .real, or abs(...).")
        own = f"python_{name}" if name in ("div", "pow") else name
        return _complex_operation(own, [cast_to(COMPLEX128, operand.expr) for operand in operands])
    exponent = operands[-1].expr
    if name in INDEX_COMPARISONS and dtypes == {INT64, FLOAT64}:
        whole, real = operands if operands[0].dtype == INT64 else operands[::-1]
        known = constant_value(real.expr)
        if not Exactness(builder).holds(FLOAT64, whole) and (known is None or 2**53 <= abs(known) <= 2**63):
            return exact_comparison(name if whole is operands[0] else _MIRRORED.get(name, name), whole.expr, real.expr)
    if name == "div" and FLOAT64 not in dtypes:
        return integer_quotient(builder, *(operand.expr for operand in operands))
    if FLOAT64 in dtypes or (name == "pow" and builder.interval(exponent)[1] < 0):
        return _operation(builder, name, [cast_to(FLOAT64, operand.expr) for operand in operands])
    if dtypes == {BOOL} and name in ("bitand", "bitor", "bitxor"):
        return Op(name, tuple(operand.expr for operand in operands))
    values = tuple(cast_to(INT64, operand.expr) for operand in operands)
    failure = builder.failure("range", "an integer does not fit 64 bits, or a power or shift is negative")
    if name in ("floordiv", "mod"):
        values = (values[0], _divisor(builder, values[1]))
    if name == "rshift" and builder.interval(values[1])[0] < 0:
        values = (values[0], Within(values[1], ZERO, const(limits(INT64)[1], INT64), failure))
    if name in ("neg", "abs") and builder.interval(values[0])[0] == limits(INT64)[0]:
        values = (Within(values[0], const(-limits(INT64)[1], INT64), const(limits(INT64)[1], INT64), failure),)
    if name in EXACT_OPERATORS and not _fits(builder, name, values):
        return Exact(name, values, failure)
    return _operation(builder, name, values)


def _divisor(builder: Builder, value: Expr) -> Expr:
    """Adds a check for zero to a divisor of Python integers, unless it is proven not to be zero."""
    low, high = builder.interval(value)
    is_pure = isinstance(value, Index) and is_affine(value)
    if not low <= 0 <= high or (is_pure and builder.proves(negation(equal(data_index(value), 0)))):
        return value
    failure = builder.failure("division", "an integer is divided by zero")
    positive = Within(value, ONE, index(limits(INT64)[1]), failure)
    return positive if low >= 0 else select(Op("lt", (value, ZERO)), value, positive)


def _fits(builder: Builder, name: str, values: Sequence[Expr]) -> bool:
    """Tells whether an operation on two Python integers certainly fits 64 bits."""
    (a, b), (c, d) = map(builder.interval, values)
    if name == "floordiv":
        return a > limits(INT64)[0] or not c <= -1 <= d
    if not all(map(math.isfinite, (a, b, c, d))):
        return False
    corners = [EXACT_OPERATORS[name](int(x), int(y)) for x in (a, b) for y in (c, d)]
    return max(map(abs, corners)) <= limits(INT64)[1]


def ufunc_types(function: np.ufunc, operands: Sequence[Value]) -> tuple[DType, ...]:
    """Returns the types that a ufunc converts its operands to, and last that of its result."""
    types = [type_of(operand) for operand in operands]
    given = [PYTHON_TYPES[t.dtype.name] if t.python and t.dtype != BOOL else t.dtype for t in types]
    try:
        return function.resolve_dtypes((*given, None))
    except TypeError:
        raise Refusal(f"NumPy has no {function.__name__} for {' and '.join(map(str, types))}") from None


def ufunc(builder: Builder, name: str, *operands: Value, checks_products: bool = True) -> Value:
    """Applies one of NumPy's ufuncs to numbers. The result is never a Python number."""
    function = UFUNCS[name]
    if any(map(is_mixed, operands)):
        return by_cases(builder, partial(ufunc, builder, name), *operands)
    if all(is_known(operand) and is_number(operand) for operand in operands):
        return fold_call(function, *operands)
    if name in INDEX_COMPARISONS and (decided := _beyond_type(name, *operands)) is not None:
        return np.bool_(decided)
    if name in INDEX_COMPARISONS and all(is_integer(type_of(each).dtype) for each in operands):
        return number(_compare_integers(builder, name, *operands), False)
    *inputs, output = ufunc_types(function, operands)
    if name in ("add", "sub") and checks_products:
        for operand in operands:
            narrow = isinstance(operand, Scalar) and is_narrow_product(builder, operand.expr)
            if narrow and output.itemsize > operand.dtype.itemsize:
                raise narrow_product_refusal(operand.dtype, output)
    values = [convert(builder, operand, dtype) for operand, dtype in zip(operands, inputs, strict=True)]
    if name == "pow" and output.kind == "i" and builder.interval(values[1])[0] < 0:
        failure = builder.failure("range", "an integer is raised to a negative power")
        values[1] = Within(values[1], const(0, output), const(limits(output)[1], output), failure)
    return number(_operation(builder, name, values), False)


def _beyond_type(name: str, first: Value, second: Value) -> bool | None:
    """Decides the comparison of an integer with a constant outside its type, such as `inf`. Otherwise returns None."""
    own, constant = (second, first) if is_known(first) else (first, second)
    if (
        not is_known(constant)
        or has_complex(constant)
        or is_known(own)
        or not is_integer(own.dtype)
        or can_fail(own.expr)
    ):
        return None
    low, high = limits(own.dtype)
    if not (float(constant) < float(low) or float(constant) > float(high)):
        return None
    return bool(getattr(operator, name)(*((constant, 0) if constant is first else (0, constant))))


def _compare_integers(builder: Builder, name: str, first: Value, second: Value) -> Expr:
    """Compares two integers by value, whatever their types, as NumPy does."""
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


def _operation(builder: Builder, name: str, values: Sequence[Expr]) -> Expr:
    """Builds the IR for an operator on values that all have one type."""
    dtype = values[0].dtype
    if is_complex(dtype):
        return _complex_operation(name, values)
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


def _complex_operation(name: str, values: Sequence[Expr]) -> Expr:
    if name not in FORMULAS:
        raise Refusal(f"{name} is not supported for complex numbers", "Apply it to .real and .imag, or to abs(...).")
    return complex_operation(name, *values)


def _small_power(base: Expr, exponent: Expr) -> Expr | None:
    """Computes a small whole or half power by products, quotients and a root, or returns None.

    No partial result is further from 1 than the final one, so none overflows early.
    """
    power = constant_value(exponent)
    dtype = base.dtype
    if power is None or not 0 < abs(power) <= _MAX_POWER or power * 2 % 1:
        return None
    whole = int(abs(power))
    result = base
    if power % 1:  # pow takes -0 and -inf for positive
        base = select(Op("eq", (base, const(-math.inf, dtype))), const(math.inf, dtype), base)
        result = Op("abs", (Op("sqrt", (base,)),))
        whole += 1
        base = Op("abs", (base,))
    result = result if power > 0 else Op("div", (const(1, dtype), result))
    factor = base if power > 0 else Op("div", (const(1, dtype), base))
    return reduce(lambda product, _: Op("mul", (product, factor)), range(whole - 1), result)


def extremum(builder: Builder, name: str, first: Value, second: Value) -> Value:
    """Applies Python's `max` or `min`, which returns one of its operands with that operand's own type."""
    if has_complex((first, second)):
        raise Refusal(f"{name} is not supported for complex numbers", "Compare their .real, or abs(...).")
    if is_mixed(first) or is_mixed(second):
        return by_cases(builder, partial(extremum, builder, name), first, second)
    if is_known(first) and is_known(second):
        return fold_call(max if name == "max" else min, first, second)
    storage = storage_for(builder, [first, second])
    comparison = "gt" if name == "max" else "lt"
    if type_of(first) == type_of(second):
        values = [convert(builder, value, storage.dtype) for value in (first, second)]
        return number(_on_indices(builder, name, (first, second)) or _operation(builder, name, values), storage.python)
    if not type_of(first).python or not type_of(second).python:
        is_second = truth(ufunc(builder, comparison, second, first))
    else:
        is_second = _on_python_numbers(builder, comparison, [scalar(second), scalar(first)])
    if isinstance(is_second, Const):
        return second if is_second.value else first
    values = [to_storage(builder, value, storage.dtype) for value in (first, second)]
    exactness = Exactness(builder)
    are_integers = not any(is_float(type_of(value).dtype) for value in (first, second))
    if are_integers and all(exactness.holds(storage.dtype, value) for value in (first, second)):
        result = _on_indices(builder, name, (first, second)) or _operation(builder, name, values)
    elif exactness.same(is_second, _operation(builder, comparison, values[::-1])):
        result = _operation(builder, name, values)
    else:
        result = select(is_second, *values[::-1])
    outcomes = Outcome(negation(is_second), first), Outcome(is_second, second)
    return one_of(builder, Scalar(result, storage.python), outcomes)


def logical_not(value: Value, python: bool = True) -> Value:
    """Applies `not`. The result is Python's bool if `python`, and otherwise NumPy's."""
    return number(negation(truth(value)), python)


def math_function(builder: Builder, name: str, *operands: Value) -> Value:
    """Applies a function of the `math` module, which takes and returns Python floats."""
    if not all(case.is_exact for operand in operands for case in cases_of(operand)):
        return by_cases(builder, partial(math_function, builder, name), *operands)
    values = [convert(builder, operand, FLOAT64) for operand in operands]
    if len(values) != OPERATORS[name].arity:
        raise Refusal(f"this function takes {OPERATORS[name].arity} arguments, but got {len(values)}")
    if all(map(is_known, operands)):
        return fold_call(OPERATORS[name].meaning, *map(np.float64, operands)).item()
    return number(_operation(builder, name, values))


def as_integer(builder: Builder, value: Value) -> Value:
    """Converts Python's bool to the integer that it counts as in a range or a tuple's index."""
    is_bool = is_number(value) and type_of(value) == Type(BOOL, True)
    return to_type(builder, value, INT64, True) if is_bool else value


def to_type(builder: Builder, value: Value, dtype: DType, python: bool) -> Value:
    """Applies an explicit conversion, such as `int(value)` or `np.float32(value)`."""
    if is_mixed(value):
        return by_cases(builder, lambda each: to_type(builder, each, dtype, python), value)
    if is_known(value):
        return fold_call(PYTHON_TYPES[dtype.name] if python else dtype.type, value)
    return number(convert(builder, Scalar(scalar(value).expr, python or scalar(value).python), dtype), python)
