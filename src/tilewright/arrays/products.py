"""Sums of products."""

from collections.abc import Callable, Sequence
from functools import reduce

from tilewright.arrays.einsum import steps, subscripts
from tilewright.arrays.terms import Term
from tilewright.errors import require
from tilewright.graph.values import Indices, Value, broadcast_shape, reduced

Widening = Callable[[Term, Indices], Term]
"""From an operand's element and its indices to a factor."""


def widened(term: Term, _: Indices) -> Term:
    return term.widened()


def matmul(a: Value, b: Value, first: Widening = widened, second: Widening = widened) -> Value:
    """As NumPy's, but in the type of the factors."""
    require(a.rank and b.rank, "its operands need at least one axis")
    depth, rows, columns = a.shape[-1], a.shape[-2:-1], b.shape[-1:] * (b.rank > 1)
    require(depth == b.shape[-min(b.rank, 2)], f"it cannot multiply the shapes {a.shape} and {b.shape}")
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])

    def term(at: Indices, step: Indices) -> Term:
        outer, row, column = at[: len(batch)], at[len(batch) :][: len(rows)], at[len(batch) + len(rows) :]
        left, right = (*outer, *row, *step), (*outer, *step, *column)
        return first(a.broadcast(left), left) * second(b.broadcast(right), right)

    return reduced((*batch, *rows, *columns), "add", [depth], term)


def einsum(equation: str, operands: Sequence[Value]) -> Value:
    """As NumPy's, two operands at a time in the order that NumPy finds."""
    inputs, output = subscripts(equation, [operand.rank for operand in operands])
    extents: dict[str, int] = {}
    for letter, extent in (
        pair for own, x in zip(inputs, operands, strict=True) for pair in zip(own, x.shape, strict=True)
    ):
        require(
            1 in (extent, extents.get(letter, 1)) or extent == extents[letter], f"the axes {letter} differ in length"
        )
        extents[letter] = extents.get(letter, 1) if extent == 1 else extent
    pending = [(letters, operand.widened()) for letters, operand in zip(inputs, operands, strict=True)]
    for positions, kept in steps(inputs, output, [operand.shape for operand in operands]):
        taken = [pending.pop(n) for n in positions[::-1]][::-1]
        summed = [letter for letter in dict.fromkeys("".join(own for own, _ in taken)) if letter not in kept]
        pending.append((kept, _contracted(taken, kept, summed, extents)))
    return pending[0][1].astype(operands[0].dtype)


def _contracted(factors: Sequence[tuple[str, Value]], kept: str, summed: list[str], extents: dict[str, int]) -> Value:
    def term(at: Indices, step: Indices) -> Term:
        places = dict(zip([*kept, *summed], (*at, *step), strict=True))
        return reduce(Term.__mul__, (x.broadcast([places[letter] for letter in own]) for own, x in factors))

    return reduced([extents[letter] for letter in kept], "add", [extents[letter] for letter in summed], term)
