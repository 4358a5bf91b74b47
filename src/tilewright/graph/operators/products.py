"""Sums of products."""

import re
from collections.abc import Callable, Sequence
from functools import reduce
from string import ascii_letters

import numpy as np

from tilewright.graph.terms import Term, require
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
    inputs, output = _letters(equation, [operand.rank for operand in operands])
    extents: dict[str, int] = {}
    for letter, extent in (
        pair for own, x in zip(inputs, operands, strict=True) for pair in zip(own, x.shape, strict=True)
    ):
        require(
            1 in (extent, extents.get(letter, 1)) or extent == extents[letter], f"the axes {letter} differ in length"
        )
        extents[letter] = extents.get(letter, 1) if extent == 1 else extent
    shapes = (np.broadcast_to(np.float32(0), operand.shape) for operand in operands)
    path = np.einsum_path(f"{','.join(inputs)}->{output}", *shapes, optimize=("greedy", 1 << 40))[0][1:]
    pending = [(letters, operand.widened()) for letters, operand in zip(inputs, operands, strict=True)]
    for positions in path:
        taken = [pending.pop(n) for n in sorted(positions, reverse=True)][::-1]
        letters, later = (
            dict.fromkeys("".join(own for own, _ in taken)),
            "".join([output, *(own for own, _ in pending)]),
        )
        kept = "".join(letter for letter in letters if letter in later) if pending else output
        pending.append((kept, _contracted(taken, kept, [letter for letter in letters if letter not in kept], extents)))
    return pending[0][1].astype(operands[0].dtype)


def _contracted(factors: Sequence[tuple[str, Value]], kept: str, summed: list[str], extents: dict[str, int]) -> Value:
    def term(at: Indices, step: Indices) -> Term:
        places = dict(zip([*kept, *summed], (*at, *step), strict=True))
        return reduce(Term.__mul__, (x.broadcast([places[letter] for letter in own]) for own, x in factors))

    return reduced([extents[letter] for letter in kept], "add", [extents[letter] for letter in summed], term)


def _letters(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """The subscripts of the operands and of the result, with letters for each ellipsis."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    parts = left.split(",")
    is_valid = all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", part) for part in (*parts, right))
    require(is_valid and len(parts) == len(ranks), f"{equation!r} is not an equation for {len(ranks)} operands")
    hidden = [rank - len(part.replace("...", "")) for part, rank in zip(parts, ranks, strict=True)]
    fits = all(count == 0 or (count > 0 and "..." in part) for part, count in zip(parts, hidden, strict=True))
    require(fits, f"{equation!r} does not fit operands with {', '.join(map(str, ranks))} axes")
    spare = "".join(letter for letter in ascii_letters if letter not in equation)[: max(hidden)]
    inputs = [part.replace("...", spare[len(spare) - count :]) for part, count in zip(parts, hidden, strict=True)]
    once = "".join(sorted(letter for letter in set(left) if letter.isalpha() and left.count(letter) == 1))
    output = right.replace("...", spare) if arrow else spare + once
    require(len(set(output)) == len(output) and set(output) <= set("".join(inputs)), f"{equation!r} has a bad result")
    return inputs, output
