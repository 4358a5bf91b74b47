"""The dialect's typing rules: a literal takes the type of the other operands, and any other conversion needs a cast."""

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.dialect.literals import Number, fold_constants, typed_constant
from tilewright.dialect.python_operators import PYTHON_FUNCTIONS
from tilewright.dialect.syntax import ParseError
from tilewright.ir.conditions import INDEX_COMPARISONS
from tilewright.ir.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    DType,
    is_float,
    is_integer,
    is_storage_only,
)
from tilewright.ir.expr import Const, Op, Select
from tilewright.ir.index import Expr, Index, greatest, least
from tilewright.ir.operators import OPERATORS
from tilewright.ir.spelling import CASTS, INDEX_OPERATORS


@dataclass(frozen=True)
class UntypedSelect:
    """Stands for a conditional expression between literals, which like them has no type yet."""

    condition: Expr
    then: "Number | UntypedSelect"
    otherwise: "Number | UntypedSelect"


ParsedValue = Expr | Number | UntypedSelect


@dataclass(frozen=True)
class ParsedOperand:
    """Pairs a value with its syntax, which error messages quote."""

    value: ParsedValue
    node: ast.expr


_INDEX_ALGEBRA: dict[str, Callable[..., Expr]] = {
    **{name: PYTHON_FUNCTIONS[name] for name in ("add", "sub", "mul", "floordiv", "mod", "neg")},
    **INDEX_COMPARISONS,
    "min": least,
    "max": greatest,
}


def type_of(value: ParsedValue) -> DType:
    """Returns the type of a value. A literal's default type is int64 or float64."""
    if isinstance(value, UntypedSelect):
        return FLOAT64 if FLOAT64 in (type_of(value.then), type_of(value.otherwise)) else INT64
    if isinstance(value, Expr):
        return value.dtype
    return INT64 if isinstance(value, int) else FLOAT64


def cast_literal(value: Number | UntypedSelect, dtype: DType, node: ast.expr) -> Expr:
    """Converts a literal to a type, as an explicit cast does."""
    if isinstance(value, UntypedSelect):
        return Select(
            value.condition, cast_literal(value.then, dtype, node), cast_literal(value.otherwise, dtype, node)
        )
    return typed_constant(value, dtype, node)


def coerced(operand: ParsedOperand, dtype: DType) -> Expr:
    """Returns an operand as an expression of a type, and refuses one that would need a cast."""
    value, own = operand.value, type_of(operand.value)
    if isinstance(value, Expr):
        if own == dtype:
            return value
    elif is_float(dtype) or (is_integer(dtype) and own == INT64):
        return cast_literal(value, dtype, operand.node)
    text = ast.unparse(operand.node)
    raise ParseError(operand.node, f"{text} is {own}, but {dtype} is needed", f"Write {CASTS[dtype.name]}({text}).")


def unified(operands: Sequence[ParsedOperand], node: ast.expr) -> tuple[Expr, ...]:
    """Returns the operands as expressions of the one type that they must share."""
    typed = [operand for operand in operands if isinstance(operand.value, Expr)]
    if not typed:
        widest = FLOAT64 if any(type_of(operand.value) == FLOAT64 for operand in operands) else INT64
        return tuple(coerced(operand, widest) for operand in operands)
    dtype = type_of(typed[0].value)
    for other in operands:
        own = type_of(other.value)
        needs_cast = own != dtype if isinstance(other.value, Expr) else is_float(own) and not is_float(dtype)
        if needs_cast:
            raise _type_mismatch(typed[0], other, node)
    return tuple(coerced(operand, dtype) for operand in operands)


def _type_mismatch(first: ParsedOperand, second: ParsedOperand, node: ast.expr) -> ParseError:
    types = [type_of(first.value), type_of(second.value)]
    computed = [FLOAT32 if is_storage_only(dtype) else dtype for dtype in types]
    common = np.result_type(*([dtype for dtype in computed if is_float(dtype)] or computed))
    casts = [
        f"{CASTS[common.name]}({ast.unparse(operand.node)})"
        for operand in (first, second)
        if isinstance(operand.value, Expr) and operand.value.dtype != common
    ]
    return ParseError(node, f"{ast.unparse(node)} mixes {types[0]} and {types[1]}", f"Write {' and '.join(casts)}.")


def operation(name: str, operands: Sequence[ParsedOperand], node: ast.expr) -> Op:
    """Builds the `Op` for one of `OPERATORS`, without folding, and checks the types of its operands."""
    values = unified(operands, node)
    dtype = values[0].dtype
    if name in ("maximum", "minimum") and not is_float(dtype):
        name = name[:3]
    kinds = OPERATORS[name].kinds
    if is_storage_only(dtype) or dtype.kind not in kinds or (name == "reinterpret" and dtype.itemsize < 4):
        culprit = next((operand for operand in operands if isinstance(operand.value, Expr)), operands[0])
        needs_float = kinds == "f" or ("f" in kinds and is_storage_only(dtype))
        better = FLOAT32 if needs_float else BOOL if kinds == "b" else INT64
        advice = f"Write {CASTS[better.name]}({ast.unparse(culprit.node)})."
        raise ParseError(node, f"{ast.unparse(node)} cannot be computed in {dtype}", advice)
    return Op(name, values)


def python_operation(name: str, operands: Sequence[ParsedOperand], node: ast.expr) -> ParsedValue:
    """Applies one of Python's operators.

    Literals are folded, indices give an index, and anything else gives an `Op`.
    """
    values = [operand.value for operand in operands]
    numbers = [value for value in values if isinstance(value, Number)]
    if len(numbers) == len(values):
        result = fold_constants(name, numbers, node)
        return Const(result, BOOL) if isinstance(result, bool) else result
    if name not in INDEX_OPERATORS or not all(isinstance(value, Index | int) for value in values):
        return operation(name, operands, node)
    indices = unified(operands, node)
    divisor = indices[-1].constant if name in ("floordiv", "mod") and isinstance(indices[-1], Index) else None
    if divisor is not None and divisor <= 0:
        advice = "Use a positive divisor, or np.floor_divide or np.remainder."
        raise ParseError(node, f"an index cannot be divided by {divisor}", advice)
    return _INDEX_ALGEBRA[name](*indices)
