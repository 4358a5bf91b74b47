"""NumPy's sums of products, each of which promotes its operands to one type."""

from collections.abc import Callable, Sequence

import numpy as np

from tilewright.arrays import contract
from tilewright.arrays.lazy import LazyArray
from tilewright.arrays.movement import unsqueeze
from tilewright.arrays.subscripts import equation_of
from tilewright.arrays.terms import Term
from tilewright.errors import Error
from tilewright.frontend.numpy.arguments import axes_argument, finished, into, known_integer
from tilewright.frontend.numpy.complex_numbers import conjugated
from tilewright.frontend.numpy.reductions import total
from tilewright.frontend.numpy.shapes import diagonal, flattened
from tilewright.frontend.python.arrays import as_array
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.conversions import fold_call
from tilewright.frontend.python.registry import FUNCTIONS, UFUNC_METHODS, handles
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import Value, View, as_view
from tilewright.ir.dtypes import FLOAT32, is_storage_only
from tilewright.ir.expr import cast_to
from tilewright.ir.stmt import read_by


def _promoted(views: Sequence[View], product: Callable[[contract.Widening], LazyArray]) -> View:
    """Computes a product in the common type of its operands. `product` gets what converts each element."""
    dtype = fold_call(np.result_type, *(view.dtype for view in views))
    wide = FLOAT32 if is_storage_only(dtype) else dtype
    return as_view(product(lambda term, _: Term(cast_to(wide, term.expr))).astype(dtype))


def _over(a: View, b: View, first: Sequence[int] = (), second: Sequence[int] = ()) -> Value:
    return finished(_promoted([a, b], lambda widening: contract.tensordot(a, b, first, second, widening)))


@handles(np.matmul)
def _matmul(builder: Builder, first: Value, second: Value, /, out: Value = None) -> Value:
    a, b = as_array(builder, first), as_array(builder, second)
    if not a.rank or not b.rank:
        raise Refusal("the operands of @ need at least one axis", "Multiply by a number with *.")
    return into(builder, out, finished(_promoted([a, b], lambda widening: contract.matmul(a, b, widening, widening))))


@handles(np.dot, "dot")
def _dot(builder: Builder, a: Value, b: Value, out: Value = None) -> Value:
    a, b = as_array(builder, a), as_array(builder, b)
    return into(builder, out, _over(a, b, [a.rank - 1], [max(b.rank - 2, 0)]) if a.rank and b.rank else _over(a, b))


@handles(np.inner)
def _inner(builder: Builder, a: Value, b: Value, /) -> Value:
    a, b = as_array(builder, a), as_array(builder, b)
    return _over(a, b, [a.rank - 1], [b.rank - 1]) if a.rank and b.rank else _over(a, b)


@handles(np.vdot)
def _vdot(builder: Builder, a: Value, b: Value, /) -> Value:
    return _over(conjugated(builder, flattened(builder, a)), flattened(builder, b), [0], [0])


@handles(np.outer)
def _outer(builder: Builder, a: Value, b: Value, out: Value = None) -> Value:
    return into(builder, out, _over(flattened(builder, a), flattened(builder, b)))


@handles(np.tensordot)
def _tensordot(builder: Builder, a: Value, b: Value, axes: Value = 2) -> Value:
    a, b = as_array(builder, a), as_array(builder, b)
    if not isinstance(axes, tuple):
        count = known_integer(builder, axes, "the number of axes")
        axes = tuple(range(-count, 0)), tuple(range(count))
    if len(axes) != 2:
        raise Refusal("the axes of np.tensordot must be a number or a pair")
    return _over(a, b, axes_argument(builder, axes[0], a.rank), axes_argument(builder, axes[1], b.rank))


@handles(np.trace, "trace")
def _trace(builder: Builder, a: Value, offset: Value = 0, axis1: Value = 0, axis2: Value = 1) -> Value:
    return total(builder, diagonal(builder, a, offset, axis1, axis2), -1)


@handles(np.einsum)
def _einsum(builder: Builder, /, *args: Value, out: Value = None, optimize: Value = None) -> Value:
    try:
        equation, operands = equation_of(args)
    except Error as error:
        raise Refusal(str(error)) from None
    views = [as_array(builder, operand) for operand in operands]
    result = _promoted(views, lambda widening: contract.einsum(equation, views, widening))
    is_view = len(views) == 1 and read_by(result.value) == read_by(views[0].value)
    if not is_view:  # NumPy's einsum chooses the order of its result's axes
        builder.unordered.update(read_by(result.value) & builder.arrays)
    return into(builder, out, finished(result))


def _ufunc_outer(builder: Builder, function: np.ufunc, a: Value, b: Value, /) -> Value:
    if function not in FUNCTIONS or function.nin != 2:
        raise Refusal(f"np.{function.__name__}.outer is not supported")
    a, b = as_array(builder, a), as_array(builder, b)
    return FUNCTIONS[function](builder, unsqueeze(a, range(a.rank, a.rank + b.rank)), b)


UFUNC_METHODS["outer"] = _ufunc_outer
