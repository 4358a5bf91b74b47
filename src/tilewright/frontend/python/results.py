"""Turning the values that a function returns into the results of its program."""

from dataclasses import replace
from typing import cast

from tilewright.arrays.lazy import current_builder
from tilewright.arrays.movement import ranges_within, transpose
from tilewright.frontend.python.arrays import copy_of, typed_array, untyped
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.mixed_types import guarded, to_storage, without_cases
from tilewright.frontend.python.orders import memory_order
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
    positions,
    scalar,
    type_of,
)
from tilewright.ir.arguments import element_offset
from tilewright.ir.bounds import simplest
from tilewright.ir.dtypes import FLOAT64, INT64, DType, is_complex, is_float
from tilewright.ir.expr import TRUE, Load, at_least, conjunction, equal, select
from tilewright.ir.index import ONE, ZERO, Expr, Index, has_data, index
from tilewright.ir.program import Result
from tilewright.ir.stmt import Store, variables_of

_EMPTY = FLOAT64, 1
"""The type and the number of axes of `np.array([])`."""


def result_of(builder: Builder, value: Value) -> Result:
    """Returns the program's result for one returned number or array."""
    if is_number(value):
        return _number(builder, value)
    if not isinstance(value, View):
        raise Refusal(f"a kernel returns arrays and numbers, but this one returns {describe(value)}")
    value = typed_array(builder, value)
    if value.buffer.name in builder.in_loops:
        advice = "Assign it to a variable, and return that after the loop."
        raise Refusal(f"{value.label} is made inside a loop, and cannot be returned from there", advice)
    if not _is_whole(builder, value) and not _needs_geometry(builder, value):
        value = copy_of(builder, value, "result")
    others = ((condition, dtype) for condition, dtype in value.types if dtype != value.dtype)
    alternatives = tuple(
        (builder.keep("is_result", test).buffer, _array_as(builder, value, own)) for test, own in others
    )
    if value.buffer.name in builder.from_lists and _is_whole(builder, value) and (value.dtype, value.rank) != _EMPTY:
        nothing = Result(builder.allocate("nothing", FLOAT64, (ZERO,)), "array")
        alternatives = ((builder.keep("is_empty", equal(value.shape[0], 0)).buffer, nothing), *alternatives)
    return replace(_array(builder, value), alternatives=alternatives)


def _is_whole(builder: Builder, view: View) -> bool:
    return untyped(view) == View.of(view.buffer, view.label) and view.buffer not in builder.aliases


def _has_known_shape(builder: Builder, view: View) -> bool:
    sizes = {size.name for size in builder.sizes}
    return all(extent.variables <= sizes and not has_data(extent) for extent in view.shape)


def _needs_geometry(builder: Builder, view: View) -> bool:
    """Tells whether a part of a buffer is returned as a view. A temporary's is copied, if its shape is known.

    On a CPU, all of a temporary is returned as it lies, in whatever order its axes are.
    """
    is_own = view.buffer.name in builder.arrays
    if is_own and not current_builder().target and _is_whole(builder, transpose(view, memory_order(builder, view))):
        return True
    offset = simplest(element_offset(cast(Load, view.value)), ranges_within(positions(view.rank), view.shape))
    is_uneven = view.buffer.name in builder.sealed and any(
        atom.form != "*" and not atom.variables.isdisjoint(variables_of(positions(view.rank)))
        for atom in offset.compounds
    )
    if not is_uneven and view.buffer not in builder.aliases:
        return not (is_own and _has_known_shape(builder, view))
    if is_own:
        return False
    raise Refusal(f"this view of {view.label} cannot be returned", "Return a copy of it.")


def _array(builder: Builder, view: View) -> Result:
    """Returns the result for a stored array. Unless it is a whole one that the caller knows, it gets a geometry."""
    if _is_whole(builder, view) and _has_known_shape(builder, view):
        return Result(view.buffer, "array")
    geometry = builder.allocate("geometry", INT64, (index(2 + 2 * view.rank),))
    is_filled = conjunction(at_least(extent, 1) for extent in view.shape)

    def offset(axis: int | None) -> Index:
        element = view.element([ONE if own == axis else ZERO for own in range(view.rank)])
        return element_offset(cast(Load, element)) * view.dtype.itemsize

    places = [offset(None), *(offset(axis) - offset(None) for axis in range(view.rank))]
    first, *strides = (select(is_filled, place, ZERO) if place.compounds else place for place in places)
    for number, value in enumerate([index(int(view.is_writable)), first, *view.shape, *strides]):
        builder.store(Load(geometry, (index(number),)), value)
        if builder.scope is not builder.outermost:  # The caller builds the results of all paths.
            builder.outermost.body.append(Store(geometry, (index(number),), ZERO, origin=builder.origin))
    return Result(view.buffer, "array", geometry=geometry)


def _array_as(builder: Builder, view: View, dtype: DType) -> Result:
    """Returns a copy of an array in one of the narrower types that it may have."""
    element = to_storage(builder, Scalar(view.value, False), dtype)
    return _array(builder, copy_of(builder, View(view.label, view.shape, element), "result"))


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
