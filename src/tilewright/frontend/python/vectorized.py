"""Calls of a helper that Numba's `@vectorize` has made, as loops that inline it for each element."""

from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from tilewright.arrays.shapes import Shape, broadcast_shape
from tilewright.frontend.python.arithmetic import to_type, ufunc_types
from tilewright.frontend.python.arrays import allocated, as_array, note_order
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import Scalar, Value, View, cases_of, is_number, scalar, type_of
from tilewright.frontend.python.variables import snapshot
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Load
from tilewright.ir.index import ZERO, index
from tilewright.ir.stmt import Axis, Loop, Store


def call_vectorized(
    builder: Builder, ufunc: Value, operands: Sequence[Value], call: Callable[[Sequence[Value]], Value]
) -> Value:
    """Applies a function of numbers to broadcast operands, in the types that the ufunc declares, if it does."""
    if len(operands) != ufunc.nin:
        raise Refusal(f"{ufunc.__name__} takes {ufunc.nin} operands here", "Assign its result, as in out[:] = ...")
    operands = [snapshot(builder, "operand", each if is_number(each) else as_array(builder, each)) for each in operands]
    arrays = [each for each in operands if isinstance(each, View)]
    shape = broadcast_shape(*(array.shape for array in arrays))

    def element(at: Shape) -> Value:
        numbers = [Scalar(each.broadcast(at).expr, False) if isinstance(each, View) else each for each in operands]
        if not ufunc._frozen:
            result = call(numbers)
            return to_type(builder, result, _unified(result), False)
        *inputs, output = ufunc_types(ufunc.ufunc, numbers)
        result = call([to_type(builder, each, dtype, False) for each, dtype in zip(numbers, inputs, strict=True)])
        return to_type(builder, result, output, False)

    if not shape:
        return element(())
    axes = [Axis(builder.name("i"), ZERO, extent) for extent in shape]
    at = tuple(index(axis.name) for axis in axes)
    with builder.nested(builder.context.counting(axes), own_temporaries=True, branch=True) as scope:
        value = scalar(element(at)).expr
    result = allocated(builder, shape, value.dtype)  # only now is its type known
    place = cast(Load, result.element(at))
    body = *scope.body, Store(place.buffer, place.indices, value, origin=builder.origin)
    loop = Loop((axes[-1],), body, temporaries=tuple(scope.temporaries), origin=builder.origin)
    for axis in reversed(axes[:-1]):
        loop = Loop((axis,), (loop,), origin=builder.origin)
    builder.emit(loop)
    note_order(builder, result, *arrays)
    return result


def _unified(value: Value) -> DType:
    """Returns the one type that Numba gives a number, for which Python's numbers have 64 bits."""
    return np.result_type(*(type_of(case.value).dtype for case in cases_of(value)))
