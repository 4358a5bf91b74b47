"""Turning the values that a function returns into the results of its program."""

from dataclasses import replace

from tilewright.frontend.python.arrays import copy_of, typed_array, untyped
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.lists import is_list
from tilewright.frontend.python.mixed_types import guarded, to_storage, without_cases
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import (
    Case,
    Scalar,
    Value,
    View,
    cases_of,
    describe,
    has_complex,
    is_known,
    is_number,
    scalar,
    type_of,
)
from tilewright.ir.dtypes import DType, is_complex, is_float
from tilewright.ir.expr import TRUE
from tilewright.ir.index import Expr, has_data
from tilewright.ir.program import Result


def result_of(builder: Builder, value: Value) -> Result:
    """Returns the program's result for one returned number or array."""
    if is_number(value):
        return _number(builder, value)
    if is_list(builder, value):
        raise Refusal("a kernel cannot return a list", "Return np.array(...) of it, or a tuple.")
    if not isinstance(value, View):
        raise Refusal(f"a kernel returns arrays and numbers, but this one returns {describe(value)}")
    value = typed_array(builder, value)
    if value.buffer.name in builder.in_loops:
        advice = "Assign it to a variable, and return that after the loop."
        raise Refusal(f"{value.label} is made inside a loop, and cannot be returned from there", advice)
    if untyped(value) != View.of(value.buffer, value.label) or value.buffer in builder.aliases:
        if value.buffer.name not in builder.arrays:
            raise Refusal(f"this view of {value.label} cannot be returned", "Return the whole array, or a copy.")
        sizes = {size.name for size in builder.sizes}
        if not all(extent.variables <= sizes and not has_data(extent) for extent in value.shape):
            raise Refusal(
                f"the shape of {value.label} depends on data, so it cannot be returned", "Return its length too."
            )
        value = copy_of(builder, value, "result")
    others = ((condition, dtype) for condition, dtype in value.types if dtype != value.dtype)
    alternatives = tuple(
        (builder.keep("is_result", test).buffer, _array_as(builder, value, own)) for test, own in others
    )
    return Result(value.buffer, "array", alternatives)


def _array_as(builder: Builder, view: View, dtype: DType) -> Result:
    """Returns a copy of an array in one of the narrower types that it may have."""
    element = to_storage(builder, Scalar(view.value, False), dtype)
    return Result(copy_of(builder, View(view.label, view.shape, element), "result").buffer, "array")


def _number(builder: Builder, value: Value) -> Result:
    """Returns the result for a number.

    A case that the storage type would change becomes an alternative result, but a constant such as 0 may come back as
    0.0.
    """
    apart = [case for case in cases_of(value) if not _is_returned_as(type_of(value).dtype, case)]
    last = apart.pop() if len(apart) == len(cases_of(value)) else Case(TRUE, without_cases(value))
    alternatives = tuple((builder.keep("is_result", case.condition).buffer, _other(builder, case)) for case in apart)
    return replace(_plain(builder, last.value, last.condition), alternatives=alternatives)


def _is_returned_as(dtype: DType, case: Case) -> bool:
    own = type_of(case.value)
    is_alike = own.dtype == dtype or (
        own.python and is_float(own.dtype) == is_float(dtype) and is_complex(own.dtype) == is_complex(dtype)
    )
    return case.is_exact and (is_known(case.value) or is_alike)


def _other(builder: Builder, case: Case) -> Result | Expr:
    is_constant = is_known(case.value) and type_of(case.value).python and not has_complex(case.value)
    return scalar(case.value).expr if is_constant else _plain(builder, case.value, case.condition)


def _plain(builder: Builder, value: Value, condition: Expr) -> Result:
    kept = builder.keep("result", guarded(condition, scalar(value).expr))
    return Result(kept.buffer, "python" if scalar(value).python else "numpy")
