"""Defines the statement that calls one of NumPy's functions, and the arrays that it passes."""

from typing import Literal, NamedTuple

from tilewright.ir.arguments import element_offset
from tilewright.ir.dtypes import DType, complex_type
from tilewright.ir.expr import Failure, Load
from tilewright.ir.index import Expr, Index, index
from tilewright.ir.interning import immutable
from tilewright.ir.memoization import lazy_property
from tilewright.ir.node import Node, union
from tilewright.ir.stmt_base import Stmt

Role = Literal["read", "write", "update"]


def subscripts(rank: int) -> tuple[str, ...]:
    """Returns the variables that run over the axes of an operand."""
    return tuple(f"e{axis}'" for axis in range(rank))


@immutable
class Operand(Node):
    """An array that a call reads, writes or updates, all of it. Without axes it is a number."""

    role: Role
    shape: tuple[Index, ...]
    element: Expr
    """The element at `subscripts`. It is a load, unless it is read and is the same for all of them."""
    keyword: str = ""
    is_complex: bool = False
    """Whether the last axis holds the two parts of complex numbers."""

    @property
    def subscripts(self) -> tuple[str, ...]:
        """The variables of its axes."""
        return subscripts(len(self.shape))

    @property
    def is_uniform(self) -> bool:
        """Whether it is one value, which needs no address of its own."""
        return self.element.variables.isdisjoint(self.subscripts)

    @property
    def is_strided(self) -> bool:
        """Whether an address and strides describe it."""
        element = self.element
        if self.is_uniform:
            return not self.is_complex and (self.role == "read" or isinstance(element, Load))
        if not isinstance(element, Load) or element.buffer.layout:
            return False
        if self.is_complex and (
            self.shape[-1] != index(2) or element_offset(element).coefficient(self.subscripts[-1]) != 1
        ):
            return False
        return all(value.coefficient(name) is not None for value in element.indices for name in self.subscripts)

    def _find_variables(self) -> frozenset[str]:
        return union([child.variables for child in self.children()]).difference(self.subscripts)


class Formal(NamedTuple):
    """Holds what is known of an operand before the kernel runs."""

    role: Role
    dtype: DType
    rank: int
    keyword: str


class Callee(NamedTuple):
    """Holds what is known of a call before the kernel runs, which is all that the host needs in order to make it."""

    function: str
    formals: tuple[Formal, ...]
    options: tuple[tuple[str, object], ...]
    generator: str | None
    failure: Failure


@immutable
class HostCall(Stmt):
    """A call of one of the functions in `callees.py`. It touches nothing but its operands and its generator."""

    function: str
    operands: tuple[Operand, ...]
    failure: Failure
    """The error of a function that fails in C, or else the note that is added to the exception."""
    options: tuple[tuple[str, object], ...] = ()
    """The keyword arguments that are constants."""
    generator: str | None = None
    """The generator of random numbers that it uses or makes. The first operand then only keeps such calls in order."""

    @property
    def passed(self) -> tuple[Operand, ...]:
        """The operands that the function gets."""
        return self.operands[1:] if self.generator else self.operands

    @property
    def targets(self) -> list[Load]:
        """The elements that it stores to."""
        return [each.element for each in self.operands if each.role != "read" and isinstance(each.element, Load)]

    @lazy_property
    def callee(self) -> Callee:
        """The call without what depends on the running kernel."""
        return Callee(self.function, tuple(map(_formal, self.passed)), self.options, self.generator, self.failure)


def _formal(operand: Operand) -> Formal:
    dtype = operand.element.dtype
    if operand.is_complex:
        return Formal(operand.role, complex_type(dtype), len(operand.shape) - 1, operand.keyword)
    return Formal(operand.role, dtype, len(operand.shape), operand.keyword)
