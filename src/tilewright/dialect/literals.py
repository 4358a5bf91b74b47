"""Evaluating the constants in a block program: numbers, strings, types and tuples of them."""

import ast
import builtins
import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from tilewright.dialect.python_operators import BINARY, PYTHON_FUNCTIONS
from tilewright.dialect.scope import Scope
from tilewright.dialect.syntax import ParseError, arguments
from tilewright.ir.arguments import PYTHON_TYPES
from tilewright.ir.dtypes import (
    BOOL,
    TYPE_NAMES,
    DType,
    dtype_named,
    is_float,
    is_supported,
    limits,
)
from tilewright.ir.expr import Failure, const, constant_value
from tilewright.ir.failures import is_raised
from tilewright.ir.index import Expr
from tilewright.ir.spelling import CASTS, EXCEPTIONS, name_of

T = TypeVar("T")
Number = int | float

TYPES = {spelled: name for name, spelled in CASTS.items()} | {"np.bool_": "bool"}
NUMBERS = {f"{module}.{name}": getattr(math, name) for module in ("np", "math") for name in ("inf", "nan", "pi", "e")}
_COMPLEX = {"np.complex64": np.complex64, "np.complex128": np.complex128}
"""The types that only a fixed parameter can have."""

_MAX_BITS = 4096
"""Integers are folded only up to this length, so that no text can keep the parser busy."""


def fold_constants(name: str, numbers: Sequence[Number], node: ast.expr) -> Number:
    """Applies an operator to numbers as Python does."""
    too_long = any(isinstance(number, int) and number.bit_length() > _MAX_BITS for number in numbers)
    if too_long or (name in ("pow", "lshift") and isinstance(numbers[1], int) and numbers[1] > _MAX_BITS):
        raise ParseError(node, "this constant is too large")
    try:
        result = PYTHON_FUNCTIONS[name](*numbers)
    except (ArithmeticError, TypeError, ValueError) as error:
        raise ParseError(node, f"{ast.unparse(node)} has no value: {error}") from None
    if not isinstance(result, Number):
        raise ParseError(node, f"{ast.unparse(node)} is not a real number")
    return result


def typed_constant(number: Number, dtype: DType, node: ast.expr) -> Expr:
    """Converts a number to a constant of a type. A float is rounded or truncated; an integer must fit."""
    low, high = limits(dtype) if dtype.kind in "iu" else (-(1 << 1023), 1 << 1023)
    if (isinstance(number, int) or dtype.kind in "iu") and not low <= number <= high:
        raise ParseError(node, f"{ast.unparse(node)} does not fit {dtype}")
    if is_float(dtype):
        return const(float(number), dtype)
    return const(bool(number) if dtype == BOOL else int(number), dtype)


def python_value(node: ast.expr, scope: Scope) -> object:
    """Evaluates a constant expression to a Python object, without running any of the user's code."""
    spelled = scope.qualified(node)
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name) if scope.is_constant(node):
            return scope.constants[name_of(name)]
        case ast.Name("bool" | "int" | "float" | "complex" as name):
            return getattr(builtins, name)
        case ast.Attribute(owner, "dtype") if scope.is_buffer(owner):
            return scope.buffer(owner).dtype
        case ast.Attribute() if spelled in TYPES or spelled in NUMBERS:
            return dtype_named(TYPES[spelled]).type if spelled in TYPES else NUMBERS[spelled]
        case ast.Attribute() if spelled in _COMPLEX:
            return _COMPLEX[spelled]
        case ast.Call(ast.Name("complex"), [real, imag], []):
            return complex(_number(real, scope), _number(imag, scope))
        case ast.Call(_, [given], []) if scope.called(node) in _COMPLEX:
            return _COMPLEX[scope.called(node)](literal(given, scope, complex))
        case ast.Call(_, [ast.Constant("complex64" | "complex128" as name)]) if scope.called(node) == "np.dtype":
            return np.dtype(name)
        case ast.Tuple(elements):
            return tuple(python_value(element, scope) for element in elements)
        case ast.UnaryOp(ast.USub(), operand):
            return fold_constants("neg", [_number(operand, scope)], node)
        case ast.BinOp(left, op, right) if type(op) in BINARY:
            return fold_constants(BINARY[type(op)], [_number(left, scope), _number(right, scope)], node)
        case ast.Call() if scope.called(node) == "np.dtype":
            return dtype_of(arguments(node, ["dtype"])["dtype"], scope)
        case ast.Call() if scope.called(node) in TYPES:
            dtype = dtype_named(TYPES[scope.called(node)])
            number = _number(arguments(node, ["value"])["value"], scope)
            return dtype.type(constant_value(typed_constant(number, dtype, node)))
    raise ParseError(node, f"{ast.unparse(node)} is not a constant")


def _number(node: ast.expr, scope: Scope) -> Number:
    if isinstance(value := python_value(node, scope), Number):
        return value
    raise ParseError(node, f"{ast.unparse(node)} is not a number")


def literal(node: ast.expr, scope: Scope, kind: type[T]) -> T:
    """Evaluates a constant expression that must have the Python type `kind`."""
    if isinstance(value := python_value(node, scope), kind):
        return value
    raise ParseError(node, f"{ast.unparse(node)} is not of type {kind.__name__}")


def dtype_of(node: ast.expr, scope: Scope) -> DType:
    """Parses an element type, which is a name, a dtype or a scalar type."""
    value = python_value(node, scope)
    if isinstance(value, str | np.dtype) and str(value) in TYPE_NAMES:
        return dtype_named(str(value))
    is_type = isinstance(value, type) and (issubclass(value, np.generic) or value in PYTHON_TYPES.values())
    if isinstance(value, type) and is_type and is_supported(np.dtype(value)):
        return np.dtype(value)
    raise ParseError(node, f"{ast.unparse(node)} is not an element type", f"The types are: {', '.join(TYPE_NAMES)}.")


def failure_of(node: ast.expr, scope: Scope) -> Failure:
    """Parses an exception with its message, such as `IndexError("...")`."""
    if isinstance(node, ast.Call):
        name = ast.unparse(node.func)
        kind = next((kind for kind, exception in EXCEPTIONS.items() if scope.called(node) == exception), None)
        if kind or is_raised(name):
            return Failure(kind or name, literal(arguments(node, ["message"])["message"], scope, str))
    advice = f"Write {', '.join(EXCEPTIONS.values())} or another built-in exception, with a message."
    raise ParseError(node, f"a kernel cannot raise {ast.unparse(node)}", advice)
