"""The types of values: literals adapt to what they meet, and nothing else is converted without a cast."""

import ast
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.dialect.literals import Number, converted, folded
from tilewright.dialect.syntax import Refusal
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
from tilewright.ir.expr import Const, Op, Select, at_least, equal, less, negation
from tilewright.ir.index import Expr, Index, greatest, least
from tilewright.ir.operators import OPERATORS
from tilewright.ir.spelling import CASTS, INDEX_OPERATORS


@dataclass(frozen=True)
class Choice:
    """A select between literals, which has no type yet either."""

    condition: Expr
    then: "Number | Choice"
    otherwise: "Number | Choice"


Value = Expr | Number | Choice


@dataclass(frozen=True)
class Operand:
    value: Value
    node: ast.expr


_INDEX_ALGEBRA: dict[str, Callable[..., Expr]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "neg")},
    "min": least,
    "max": greatest,
    "lt": less,
    "le": lambda left, right: at_least(right, left),
    "gt": lambda left, right: less(right, left),
    "ge": at_least,
    "eq": equal,
    "ne": lambda left, right: negation(equal(left, right)),
}


def type_of(value: Value) -> DType:
    """For a literal, the type that it has if it meets no other."""
    if isinstance(value, Choice):
        return FLOAT64 if FLOAT64 in (type_of(value.then), type_of(value.otherwise)) else INT64
    return value.dtype if isinstance(value, Expr) else INT64 if isinstance(value, int) else FLOAT64


def explicitly(value: Number | Choice, dtype: DType, node: ast.expr) -> Expr:
    """A literal as a cast converts it."""
    if isinstance(value, Choice):
        return Select(value.condition, explicitly(value.then, dtype, node), explicitly(value.otherwise, dtype, node))
    return converted(value, dtype, node)


def adapted(operand: Operand, dtype: DType) -> Expr:
    """The operand where a value of this type is needed."""
    value, own = operand.value, type_of(operand.value)
    if isinstance(value, Expr):
        if own == dtype:
            return value
    elif is_float(dtype) or (is_integer(dtype) and own == INT64):
        return explicitly(value, dtype, operand.node)
    text = ast.unparse(operand.node)
    raise Refusal(operand.node, f"{text} is {own}, but {dtype} is needed", f"Write {CASTS[dtype.name]}({text}).")


def unified(operands: Sequence[Operand], node: ast.expr) -> tuple[Expr, ...]:
    """The operands in the one type that they must share."""
    typed = [operand for operand in operands if isinstance(operand.value, Expr)]
    if not typed:
        widest = FLOAT64 if any(type_of(operand.value) == FLOAT64 for operand in operands) else INT64
        return tuple(adapted(operand, widest) for operand in operands)
    dtype = type_of(typed[0].value)
    for other in operands:
        own = type_of(other.value)
        if own != dtype if isinstance(other.value, Expr) else is_float(own) and not is_float(dtype):
            raise _mixed(typed[0], other, node)
    return tuple(adapted(operand, dtype) for operand in operands)


def _mixed(first: Operand, second: Operand, node: ast.expr) -> Refusal:
    types = [type_of(first.value), type_of(second.value)]
    computed = [FLOAT32 if is_storage_only(dtype) else dtype for dtype in types]
    common = np.result_type(*([dtype for dtype in computed if is_float(dtype)] or computed))
    casts = [
        f"{CASTS[common.name]}({ast.unparse(operand.node)})"
        for operand in (first, second)
        if isinstance(operand.value, Expr) and operand.value.dtype != common
    ]
    return Refusal(node, f"{ast.unparse(node)} mixes {types[0]} and {types[1]}", f"Write {' and '.join(casts)}.")


def operation(name: str, operands: Sequence[Operand], node: ast.expr) -> Op:
    """One of `OPERATORS`, whatever its operands are."""
    values = unified(operands, node)
    dtype = values[0].dtype
    if name in ("maximum", "minimum") and not is_float(dtype):
        name = name[:3]
    kinds = OPERATORS[name].kinds
    if is_storage_only(dtype) or dtype.kind not in kinds:
        culprit = next((operand for operand in operands if isinstance(operand.value, Expr)), operands[0])
        better = (
            FLOAT32 if "f" in kinds and (is_storage_only(dtype) or kinds == "f") else BOOL if kinds == "b" else INT64
        )
        advice = f"Write {CASTS[better.name]}({ast.unparse(culprit.node)})."
        raise Refusal(node, f"{ast.unparse(node)} cannot be computed in {dtype}", advice)
    return Op(name, values)


def python_operation(name: str, operands: Sequence[Operand], node: ast.expr) -> Value:
    """An operator in Python's spelling: folded on literals, index algebra on indices, and otherwise an `Op`."""
    values = [operand.value for operand in operands]
    numbers = [value for value in values if isinstance(value, Number)]
    if len(numbers) == len(values):
        result = folded(name, numbers, node)
        return Const(result, BOOL) if isinstance(result, bool) else result
    if name not in INDEX_OPERATORS or not all(isinstance(value, Index | int) for value in values):
        return operation(name, operands, node)
    indices = unified(operands, node)
    divisor = indices[-1].constant if name in ("floordiv", "mod") and isinstance(indices[-1], Index) else None
    if divisor is not None and divisor <= 0:
        advice = "Use a positive divisor, or np.floor_divide or np.remainder."
        raise Refusal(node, f"an index cannot be divided by {divisor}", advice)
    return _INDEX_ALGEBRA[name](*indices)
