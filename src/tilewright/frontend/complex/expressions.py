"""The expressions on complex numbers, and the views of their memory in another type."""

from dataclasses import replace

from tilewright.frontend.complex.elementary import FORMULAS
from tilewright.ir.buffer import Buffer
from tilewright.ir.dtypes import DType, complex_type, part_type
from tilewright.ir.expr import Const, Op, const
from tilewright.ir.index import Expr, Index
from tilewright.ir.interning import immutable
from tilewright.ir.operators import OPERATORS

_REAL_VALUED = ("real", "imag", "abs", "angle")


@immutable
class ComplexOp(Expr):
    """An application of one of the `FORMULAS` that is no operator of the IR, or has another type than that has."""

    name: str
    operands: tuple[Expr, ...]

    @property
    def dtype(self) -> DType:
        return (part_type if self.name in _REAL_VALUED else complex_type)(self.operands[0].dtype)


@immutable
class Part(Expr):
    """The real part of a small expression if an index is 0, and else the imaginary one. It stays one expression."""

    value: Expr
    which: Index

    @property
    def dtype(self) -> DType:
        return part_type(self.value.dtype)


def complex_operation(name: str, *operands: Expr) -> Expr:
    """Builds the expression for one of the `FORMULAS`, on operands of one type."""
    assert name in FORMULAS
    match name, operands:
        case "real" | "imag", (Const(value, dtype),):
            return const(getattr(value, name), part_type(dtype))
    return Op(name, operands) if name in OPERATORS and name not in _REAL_VALUED else ComplexOp(name, operands)


def in_pairs(buffer: Buffer) -> Buffer:
    """Returns an alias of a real buffer, which takes the neighbours along its last axis as complex numbers."""
    strides = None if buffer.strides is None else (*(stride // 2 for stride in buffer.strides[:-1]), buffer.strides[-1])
    shape = *buffer.shape[:-1], buffer.shape[-1] // 2
    return replace(buffer, dtype=complex_type(buffer.dtype), shape=shape, strides=strides)
