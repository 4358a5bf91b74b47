"""Sums of products, all of which are one contraction."""

from collections.abc import Hashable, Sequence
from functools import reduce

import numpy as np

from tilewright.arrays.einsum import equation_of, steps, subscripts
from tilewright.errors import Error
from tilewright.frontend.numpy.elementwise import is_plain
from tilewright.frontend.numpy.reductions import folded, total
from tilewright.frontend.numpy.registry import (
    FUNCTIONS,
    UFUNC_METHODS,
    axes_of,
    finished,
    handles,
    into,
    known_integer,
)
from tilewright.frontend.numpy.shapes import diagonal, flattened, with_axes
from tilewright.frontend.python.arrays import Shape, as_array, broadcast_extent, copy_of, same_extent, shape_text
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.conversions import computed
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import Value, View, positions
from tilewright.ir.dtypes import BOOL, FLOAT32, DType, is_storage_only
from tilewright.ir.expr import Load, Op, cast_to
from tilewright.ir.index import ONE, Expr, Index
from tilewright.ir.node import find

Factor = tuple[Sequence[Hashable], View]
"""An operand, with a label for each of its axes."""

_TYPICAL_EXTENT = 64


def _mismatch(views: Sequence[View]) -> str:
    return f"the shapes {' and '.join(shape_text(view.shape) for view in views)} do not suit this product"


def _extents(builder: Builder, factors: Sequence[Factor]) -> dict[Hashable, Index]:
    extents, problem = dict[Hashable, Index](), _mismatch([view for _, view in factors])
    for labels, view in factors:
        for label, extent in zip(labels, view.shape, strict=True):
            extents[label] = broadcast_extent(builder, extents.get(label, ONE), extent, problem)
    return extents


def contracted(
    builder: Builder, factors: Sequence[Factor], kept: Sequence[Hashable], dtype: DType | None = None
) -> View:
    """An operand that has to be computed is stored first, if its elements are used more than once."""
    extents = _extents(builder, factors)
    dtype = computed(np.result_type, *(view.dtype for _, view in factors)) if dtype is None else dtype
    wide, long = FLOAT32 if is_storage_only(dtype) else dtype, {label for label, n in extents.items() if n != ONE}
    factors = [(own, view if is_plain(view) or long <= {*own} else copy_of(builder, view)) for own, view in factors]
    summed = [label for label in extents if label not in kept]

    def term(at: Shape, steps: Shape) -> Expr:
        places = dict(zip([*kept, *summed], (*at, *steps), strict=True))
        values = (cast_to(wide, view.broadcast([places[label] for label in own])) for own, view in factors)
        return reduce(lambda a, b: Op("bitand" if wide == BOOL else "mul", (a, b)), values)

    shape = tuple(extents[label] for label in kept)
    if not summed:
        return View("the result", shape, cast_to(dtype, term(positions(len(kept)), ())))
    return folded(builder, shape, tuple(extents[label] for label in summed), "add", dtype, term)


def _over(builder: Builder, a: View, b: View, first: Sequence[int], second: Sequence[int]) -> Value:
    """Sums over pairs of axes, and keeps the others in order."""
    if len(first) != len(second):
        raise Refusal(_mismatch([a, b]))
    for n, m in zip(first, second, strict=True):
        same_extent(builder, a.shape[n], b.shape[m], _mismatch([a, b]))
    left, right = (
        [own.index(n) if n in own else (side, n) for n in range(x.rank)]
        for side, x, own in (("a", a, first), ("b", b, second))
    )
    return finished(contracted(builder, [(left, a), (right, b)], [n for n in (*left, *right) if isinstance(n, tuple)]))


@handles(np.matmul)
def matmul(builder: Builder, first: Value, second: Value, /, out: Value = None) -> Value:
    a, b = as_array(builder, first), as_array(builder, second)
    if not a.rank or not b.rank:
        raise Refusal("the operands of @ need at least one axis", "Multiply by a number with *.")
    same_extent(builder, a.shape[-1], b.shape[-min(b.rank, 2)], _mismatch([a, b]))
    rows, columns = ["row"] * (a.rank > 1), ["column"] * (b.rank > 1)
    factors: list[Factor] = [
        ([*range(2 - a.rank, 0), *rows, "depth"], a),
        ([*range(2 - b.rank, 0), "depth", *columns], b),
    ]
    return into(
        builder, out, finished(contracted(builder, factors, [*range(2 - max(a.rank, b.rank), 0), *rows, *columns]))
    )


@handles(np.dot, "dot")
def _dot(builder: Builder, a: Value, b: Value, out: Value = None) -> Value:
    a, b = as_array(builder, a), as_array(builder, b)
    axes = ([a.rank - 1], [max(b.rank - 2, 0)]) if a.rank and b.rank else ([], [])
    return into(builder, out, _over(builder, a, b, *axes))


@handles(np.inner)
def _inner(builder: Builder, a: Value, b: Value, /) -> Value:
    a, b = as_array(builder, a), as_array(builder, b)
    return _over(builder, a, b, *(([a.rank - 1], [b.rank - 1]) if a.rank and b.rank else ([], [])))


@handles(np.vdot)
def _vdot(builder: Builder, a: Value, b: Value, /) -> Value:
    return _over(builder, flattened(builder, a), flattened(builder, b), [0], [0])


@handles(np.outer)
def _outer(builder: Builder, a: Value, b: Value, out: Value = None) -> Value:
    return into(builder, out, _over(builder, flattened(builder, a), flattened(builder, b), [], []))


@handles(np.tensordot)
def _tensordot(builder: Builder, a: Value, b: Value, axes: Value = 2) -> Value:
    a, b = as_array(builder, a), as_array(builder, b)
    if not isinstance(axes, tuple):
        count = known_integer(builder, axes, "the number of axes")
        axes = tuple(range(-count, 0)), tuple(range(count))
    if len(axes) != 2:
        raise Refusal("the axes of np.tensordot must be a number or a pair")
    return _over(builder, a, b, axes_of(builder, axes[0], a.rank), axes_of(builder, axes[1], b.rank))


@handles(np.trace, "trace")
def _trace(builder: Builder, a: Value, offset: Value = 0, axis1: Value = 0, axis2: Value = 1) -> Value:
    return total(builder, diagonal(builder, a, offset, axis1, axis2), -1)


@handles(np.einsum)
def _einsum(builder: Builder, /, *args: Value, out: Value = None, optimize: Value = None) -> Value:
    try:
        equation, operands = equation_of(args)
        views = [as_array(builder, operand) for operand in operands]
        inputs, output = subscripts(equation, [view.rank for view in views])
    except Error as error:
        raise Refusal(str(error)) from None
    pending: list[Factor] = list(zip(inputs, views, strict=True))
    extents, dtype = _extents(builder, pending), computed(np.result_type, *(view.dtype for view in views))
    for own, view in pending:
        for label, extent in zip(own, view.shape, strict=True):
            same_extent(builder, extent, view.shape[own.index(label)], _mismatch(views))
    if len(views) == 1 and set(inputs[0]) == set(output):  # NumPy returns a view
        at = positions(len(output))
        return into(
            builder,
            out,
            finished(views[0].mapped([extents[n] for n in output], [at[output.index(n)] for n in inputs[0]])),
        )
    hints = {label: builder.hint(extent) or _TYPICAL_EXTENT for label, extent in extents.items()}
    for taken, kept in steps(inputs, output, [[hints[label] for label in own] for own in inputs]):
        factors = [pending.pop(n) for n in taken[::-1]][::-1]
        pending.append(
            (kept, contracted(builder, factors, kept, FLOAT32 if pending and is_storage_only(dtype) else dtype))
        )
    builder.unordered.update(
        load.buffer.name for load in find(Load, pending[0][1].value) if load.buffer.name in builder.arrays
    )
    return into(builder, out, finished(pending[0][1]))


def _ufunc_outer(builder: Builder, function: np.ufunc, a: Value, b: Value, /) -> Value:
    if function not in FUNCTIONS or function.nin != 2:
        raise Refusal(f"np.{function.__name__}.outer is not supported")
    a, b = as_array(builder, a), as_array(builder, b)
    return FUNCTIONS[function](builder, with_axes(a, range(a.rank, a.rank + b.rank)), b)


UFUNC_METHODS["outer"] = _ufunc_outer
