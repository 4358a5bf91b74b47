"""The notation of `np.einsum`, and the order in which to contract."""

import re
from collections.abc import Iterator, Sequence
from string import ascii_letters, ascii_lowercase, ascii_uppercase
from typing import Any

import numpy as np

from tilewright.arrays.shapes import expect
from tilewright.errors import require

_MAX_OPTIMAL = 5
"""For more operands, the order is found greedily."""


def equation_of(args: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """Splits the arguments of `np.einsum` into the equation and the operands.

    It also takes the form in which a list of numbers follows each operand.
    """
    require(len(args) > 1, "einsum takes an equation and at least one operand")
    if isinstance(args[0], str):
        return args[0], args[1:]

    def text(axes: Any) -> str:
        is_valid = isinstance(axes, list | tuple) and all(
            n is Ellipsis or (type(n) is int and 0 <= n < 52) for n in axes
        )
        require(is_valid, "the axes of an operand must be a list of numbers from 0 to 51, or Ellipsis")
        return "".join("..." if n is Ellipsis else (ascii_uppercase + ascii_lowercase)[n] for n in axes)

    pairs = args[: len(args) // 2 * 2]
    return ",".join(map(text, pairs[1::2])) + (f"->{text(args[-1])}" if len(args) % 2 else ""), pairs[::2]


def contraction_order(
    inputs: Sequence[str], output: str, shapes: Sequence[Sequence[int]]
) -> Iterator[tuple[list[int], str]]:
    """Yields the positions of the operands of each step, and the subscripts of its result, which goes last."""
    stand_ins = (np.broadcast_to(np.float32(0), [max(n, 1) for n in shape]) for shape in shapes)
    method = "optimal" if len(inputs) <= _MAX_OPTIMAL else "greedy"
    path, _ = np.einsum_path(f"{','.join(inputs)}->{output}", *stand_ins, optimize=(method, 1 << 40))
    pending = list(inputs)
    for taken in map(sorted, path[1:]):
        own = dict.fromkeys("".join(pending[n] for n in taken))
        pending = [each for n, each in enumerate(pending) if n not in taken]
        pending.append("".join(n for n in own if n in "".join([output, *pending])) if pending else output)
        yield taken, pending[-1]


def parse_equation(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """Returns the subscripts of the operands and of the result, with letters for each ellipsis."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    parts = left.split(",")
    is_valid = all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", part) for part in (*parts, right))
    expect(is_valid and len(parts) == len(ranks), f"{equation!r} is not an equation for {len(ranks)} operands")
    hidden = [rank - len(part.replace("...", "")) for part, rank in zip(parts, ranks, strict=True)]
    fits = all(count == 0 or (count > 0 and "..." in part) for part, count in zip(parts, hidden, strict=True))
    expect(fits, f"{equation!r} does not fit operands with {', '.join(map(str, ranks))} axes")
    spare = "".join(letter for letter in ascii_letters if letter not in equation)[: max(hidden)]
    inputs = [part.replace("...", spare[len(spare) - count :]) for part, count in zip(parts, hidden, strict=True)]
    expect(not arrow or "..." in right or not spare, f"{equation!r} needs an ellipsis in its result")
    once = "".join(sorted(letter for letter in set(left) if letter.isalpha() and left.count(letter) == 1))
    output = right.replace("...", spare) if arrow else spare + once
    expect(len(set(output)) == len(output) and set(output) <= set("".join(inputs)), f"{equation!r} has a bad result")
    return inputs, output
