"""Python's operators: the IR's name for each, and what it computes on numbers and on indices."""

import ast
import operator
from collections.abc import Callable
from typing import Any

BINARY: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.BitAnd: "bitand",
    ast.BitOr: "bitor",
    ast.BitXor: "bitxor",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
}
COMPARISONS: dict[type[ast.AST], str] = {
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.Eq: "eq",
    ast.NotEq: "ne",
}
OPERATOR_NAMES: dict[type[ast.AST], str] = {**BINARY, **COMPARISONS, ast.USub: "neg", ast.Invert: "invert"}

PYTHON_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in (*OPERATOR_NAMES.values(), "abs") if hasattr(operator, name)},
    "div": operator.truediv,
    "bitand": operator.and_,
    "bitor": operator.or_,
    "bitxor": operator.xor,
    "not": operator.not_,
    "min": min,
    "max": max,
}
"""The function that computes each operator on Python's numbers."""
