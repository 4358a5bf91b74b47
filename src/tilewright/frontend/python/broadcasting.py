"""Functions of single numbers, applied to arrays with broadcasting. They are computed where their result is used."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tilewright.arrays.shapes import broadcast_shape
from tilewright.frontend.python.arithmetic import logical_not, ufunc
from tilewright.frontend.python.arrays import copy_of, in_memory, is_plain, steady, typed_array
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.conversions import convert
from tilewright.frontend.python.mixed_types import array_of, by_cases, typed_element
from tilewright.frontend.python.orders import memory_order, offset_in
from tilewright.frontend.python.values import Scalar, Value, View, is_known, positions, scalar
from tilewright.ir.dtypes import is_float, is_storage_only, part_type
from tilewright.ir.index import ONE
from tilewright.ir.inlining_limits import is_oversized


def bounded(builder: Builder, value: Value) -> Value:
    """Computes an operand first if its formula is large, since a function may repeat it."""
    if isinstance(value, Scalar) and is_oversized(value.expr):
        return steady(builder, value)
    if isinstance(value, View) and is_oversized(value.value):
        return in_memory(builder, value)
    return value


def lifted(builder: Builder, function: Callable[..., Value], *operands: Value) -> Value:
    """Applies a function of numbers to numbers and arrays. A costly operand that is broadcast is stored first."""
    operands = tuple(
        typed_array(builder, each) if isinstance(each, tuple) else bounded(builder, each) for each in operands
    )
    if not (views := [each for each in operands if isinstance(each, View)]):
        return by_cases(builder, function, *operands)
    model = max(views, key=lambda view: view.rank)
    if not all(view.selects_like(model) for view in views if view.shape):
        return lifted(builder, function, *(typed_array(builder, x) if isinstance(x, View) else x for x in operands))
    shape = broadcast_shape(*(view.shape for view in views))
    elements = []
    for each in operands:
        if isinstance(each, View):
            is_repeated = sum(n != ONE for n in each.shape) < sum(n != ONE for n in shape)
            each = copy_of(builder, each) if is_repeated and not is_plain(each) and each.mask is None else each
            each = typed_element(each, each.broadcast(positions(len(shape))).expr)
        elif isinstance(each, Scalar):
            each = steady(builder, each)
        elements.append(each)
    result = by_cases(builder, function, *elements)
    if not shape:
        return by_cases(builder, lambda each: Scalar(scalar(each).expr, False), result)
    offset = offset_in(memory_order(builder, *views)) if len(shape) > 1 and model.mask is None else None
    return replace(array_of(builder, shape, result), mask=model.mask, mask_rank=model.mask_rank, offset=offset)


def operator(builder: Builder, name: str, *operands: Value) -> Value:
    """Applies one of the IR's operators to arrays, with NumPy's promotion."""
    return lifted(builder, partial(on_elements, builder, name), *operands)


def on_elements(builder: Builder, name: str, *operands: Value) -> Value:
    """Applies one of the IR's operators to numbers, as NumPy does to the elements of arrays."""
    if name == "pow":
        return _power(builder, *operands)
    return logical_not(operands[0], False) if name == "not" else ufunc(builder, name, *operands)


def _power(builder: Builder, base: Value, exponent: Value) -> Value:
    """Raises to a power. As NumPy does for arrays, it takes roots and reciprocals the short way."""
    result = ufunc(builder, "pow", base, exponent)
    if is_known(result):
        return result
    if not is_known(exponent) or not is_float(part_type(result.dtype)) or is_storage_only(result.dtype):
        return result
    base = Scalar(convert(builder, base, result.dtype), False)
    if exponent in (0.5, -1):
        return ufunc(builder, "sqrt", base) if exponent == 0.5 else ufunc(builder, "div", 1, base)
    return result
