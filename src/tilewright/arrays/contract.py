"""Sums of products, all of which are one contraction over labelled axes.

Factors of 16 bits are multiplied and added in float32, which is then the type of the result.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from typing import NamedTuple

from tilewright.arrays.lazy import LazyArray, compute, current_builder, reduced
from tilewright.arrays.shapes import Indices, broadcast_extent, expect, same_extent, shape_text, size_context
from tilewright.arrays.subscripts import contraction_order, parse_equation
from tilewright.arrays.terms import Term, operator_for
from tilewright.ir.index import ONE, Index

Widening = Callable[[Term, Indices], Term]
"""A function from an operand's element and its indices to the number that is multiplied."""

_TYPICAL_EXTENT = 64
"""What the order of an einsum assumes for an extent that changes in a loop."""


def widened(term: Term, _: Indices) -> Term:
    """Takes an element in the type that it is computed with. This is the usual `Widening`."""
    return term.widened()


class Factor(NamedTuple):
    """An operand of a contraction, with a label for each of its axes."""

    labels: Sequence[Hashable]
    array: LazyArray
    widening: Widening = widened


def _mismatch(*operands: LazyArray) -> str:
    return f"the shapes {' and '.join(shape_text(x.shape) for x in operands)} do not suit this product"


def _extents(factors: Sequence[Factor]) -> dict[Hashable, Index]:
    problem = _mismatch(*(factor.array for factor in factors))
    extents: dict[Hashable, Index] = {}
    for factor in factors:
        for label, extent in zip(factor.labels, factor.array.shape, strict=True):
            extents[label] = broadcast_extent(extents.get(label, ONE), extent, problem)
    return extents


def contract(factors: Sequence[Factor], kept: Sequence[Hashable]) -> LazyArray:
    """Multiplies factors, and sums over each label that is not `kept`. Axes of one element are broadcast."""
    extents = _extents(factors)
    loops = {label for label, extent in extents.items() if extent != ONE}
    arrays = [x if loops.issubset(labels) else current_builder().reused(x) for labels, x, _ in factors]
    summed = [label for label in extents if label not in kept]

    def term(at: Indices, step: Indices = ()) -> Term:
        places = dict(zip([*kept, *summed], (*at, *step), strict=True))
        elements = []
        for factor, x in zip(factors, arrays, strict=True):
            own = tuple(places[label] for label in factor.labels)
            elements.append(factor.widening(x.broadcast(own), own))
        return reduce(lambda a, b: a.apply(operator_for("mul", a.dtype), b), elements)

    shape = [extents[label] for label in kept]
    return reduced(shape, "add", [extents[label] for label in summed], term) if summed else compute(shape, term)


def matmul(a: LazyArray, b: LazyArray, first: Widening = widened, second: Widening = widened) -> LazyArray:
    """Multiplies stacks of matrices, or vectors, as `np.matmul` does."""
    expect(a.rank > 0 and b.rank > 0, "the operands of a matrix product need at least one axis")
    same_extent(a.shape[-1], b.shape[-min(b.rank, 2)], _mismatch(a, b))
    rows = ["row"] if a.rank > 1 else []
    columns = ["column"] if b.rank > 1 else []
    left = Factor([*range(2 - a.rank, 0), *rows, "depth"], a, first)
    right = Factor([*range(2 - b.rank, 0), "depth", *columns], b, second)
    return contract([left, right], [*range(2 - max(a.rank, b.rank), 0), *rows, *columns])


def tensordot(
    a: LazyArray, b: LazyArray, first: Sequence[int], second: Sequence[int], widening: Widening = widened
) -> LazyArray:
    """Sums products over pairs of axes, one from `first` and one from `second`, and keeps the other axes in order."""
    expect(len(first) == len(second), _mismatch(a, b))
    for n, m in zip(first, second, strict=True):
        same_extent(a.shape[n], b.shape[m], _mismatch(a, b))
    left = [first.index(n) if n in first else ("a", n) for n in range(a.rank)]
    right = [second.index(n) if n in second else ("b", n) for n in range(b.rank)]
    kept = [label for label in (*left, *right) if isinstance(label, tuple)]
    return contract([Factor(left, a, widening), Factor(right, b, widening)], kept)


def einsum(equation: str, operands: Sequence[LazyArray], widening: Widening = widened) -> LazyArray:
    """Evaluates an equation of `np.einsum`, two operands at a time. One that only rearranges its operand is a view."""
    inputs, output = parse_equation(equation, [x.rank for x in operands])
    pending = [Factor(labels, x, widening) for labels, x in zip(inputs, operands, strict=True)]
    extents = _extents(pending)
    for labels, x, _ in pending:
        for label, extent in zip(labels, x.shape, strict=True):
            same_extent(extent, x.shape[labels.index(label)], _mismatch(*operands))
    if len(operands) == 1 and set(inputs[0]) == set(output):
        return operands[0].view([extents[n] for n in output], lambda at: [at[output.index(n)] for n in inputs[0]])
    hints = {label: size_context.get().hint(extent) or _TYPICAL_EXTENT for label, extent in extents.items()}
    for taken, kept in contraction_order(inputs, output, [[hints[label] for label in own] for own in inputs]):
        factors = [pending[n] for n in taken]
        pending = [factor for n, factor in enumerate(pending) if n not in taken]
        pending.append(Factor(kept, contract(factors, kept)))
    return pending[0].array
