"""Hardware instructions, described by what they compute."""

from typing import Literal

from tilewright.ir.buffer import GLOBAL
from tilewright.ir.node import Record, record
from tilewright.ir.program import Program


@record
class Operand(Record):
    """What an instruction asks of one of its meaning's arrays."""

    name: str
    contiguous: int
    """How many trailing axes must be dense and row-major. Along the others, elements may lie anywhere."""
    memory: str = GLOBAL
    """`global` takes any addressable memory. A `register` operand is held in vectors of `lanes` elements."""
    lanes: int = 1


@record
class Intrinsic(Record):
    """In `code`, `$A` points to the first element of operand A, and `${A[1, 16]}` is the element at
    those coordinates or, for a register operand, the vector that starts there.
    """

    name: str
    meaning: Program
    operands: tuple[Operand, ...]
    code: str
    cycles: float = 1.0
    """The estimated time of one call in a steady stream of them."""
    scope: Literal["thread", "warp", "unit"] = "thread"

    def operand(self, name: str) -> Operand:
        return next(operand for operand in self.operands if operand.name == name)
