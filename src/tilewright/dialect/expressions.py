"""Parsing values, indices and conditions."""

import ast
from functools import reduce
from itertools import pairwise

import numpy as np

from tilewright.dialect.literals import TYPES, dtype_of, failure_of, literal, python_value
from tilewright.dialect.python_operators import BINARY, COMPARISONS
from tilewright.dialect.scope import Scope
from tilewright.dialect.syntax import ParseError, arguments, items, positional
from tilewright.dialect.typing_rules import (
    ParsedOperand,
    ParsedValue,
    UntypedSelect,
    cast_literal,
    coerced,
    operation,
    python_operation,
    type_of,
    unified,
)
from tilewright.ir.buffer import Buffer
from tilewright.ir.dtypes import (
    BOOL,
    INT64,
    TYPE_NAMES,
    DType,
    dtype_named,
    is_integer,
)
from tilewright.ir.expr import Cast, Const, Constraint, Exact, Junction, Load, Select, Within, cast_to, const
from tilewright.ir.index import Expr, Index, data_index, index
from tilewright.ir.operators import EXACT_OPERATORS, OPERATORS
from tilewright.ir.spelling import FUNCTIONS, name_of

_UNARY: dict[type[ast.AST], str] = {ast.USub: "neg", ast.Invert: "invert", ast.Not: "not"}
_OPERATORS = {spelled: name for name, spelled in FUNCTIONS.items()} | {"np.absolute": "abs", "np.mod": "mod"}


def value_as(node: ast.expr, scope: Scope, dtype: DType) -> Expr:
    """Parses a value that must have the type `dtype`."""
    return coerced(_operand(node, scope), dtype)


def value_of(node: ast.expr, scope: Scope) -> Expr:
    """Parses a value of any type. A bare literal is a bool, an int64 or a float64."""
    operand = _operand(node, scope)
    return coerced(operand, type_of(operand.value))


def index_of(node: ast.expr, scope: Scope) -> Index:
    """Parses an integer as an index. One that is not made of variables and sizes becomes a data-dependent index."""
    operand = _operand(node, scope)
    dtype = type_of(operand.value)
    if isinstance(operand.value, Expr) and is_integer(dtype) and np.can_cast(dtype, INT64):
        return data_index(cast_to(INT64, operand.value))
    return data_index(coerced(operand, INT64))


def condition_of(node: ast.expr, scope: Scope) -> Expr:
    """Parses a value that must be a bool."""
    value = _value(node, scope)
    if isinstance(value, Expr) and value.dtype == BOOL:
        return value
    text = ast.unparse(node)
    raise ParseError(node, f"the condition {text} is {type_of(value)}, not bool", f"Compare it, as in {text} != 0.")


def conditions_of(node: ast.expr, scope: Scope) -> tuple[Expr, ...]:
    """Parses conditions that must all hold: the operands of an `and`, or the items of a tuple or a list.

    An `and` inside a list stays one condition.
    """
    match node:
        case ast.List(elements):
            return tuple(condition_of(element, scope) for element in elements)
        case ast.Tuple(elements):
            return tuple(condition for element in elements for condition in conditions_of(element, scope))
    condition = condition_of(node, scope)
    return condition.operands if isinstance(condition, Junction) and condition.word == "and" else (condition,)


def element_of(node: ast.expr, scope: Scope) -> Load:
    """Parses an element of a buffer, such as `A[i, j]`."""
    buffer, subscripts = subscripted(node, scope)
    return Load(buffer, tuple(index_of(subscript, scope) for subscript in subscripts))


def subscripted(node: ast.expr, scope: Scope) -> tuple[Buffer, list[ast.expr]]:
    """Splits `A[...]` into the buffer and a subscript for each axis. A buffer without axes needs no brackets."""
    owner, subscripts = (node.value, items(node.slice)) if isinstance(node, ast.Subscript) else (node, [])
    buffer = scope.buffer(owner)
    if len(subscripts) != len(buffer.shape):
        counted = f"{len(subscripts)} {'index' if len(subscripts) == 1 else 'indices'}"
        raise ParseError(node, f"{ast.unparse(owner)} is {len(buffer.shape)}-D, but has {counted} here")
    return buffer, subscripts


def _operand(node: ast.expr, scope: Scope) -> ParsedOperand:
    return ParsedOperand(_value(node, scope), node)


def _value(node: ast.expr, scope: Scope) -> ParsedValue:
    match node:
        case ast.Name(name) if scope.is_index(node):
            return index(name_of(name))
        case ast.Subscript(ast.Attribute(owner, "shape"), axis):
            return _extent(scope.buffer(owner), axis, scope)
        case ast.Name() | ast.Subscript() if isinstance(node, ast.Subscript) or scope.is_buffer(node):
            return element_of(node, scope)
        case ast.Name() if not scope.is_constant(node):
            raise scope.unknown(node)
        case ast.Name() | ast.Constant() | ast.Attribute():
            return _constant(node, scope)
        case ast.UnaryOp(ast.UAdd(), operand):
            return _value(operand, scope)
        case ast.UnaryOp(op, operand):
            return python_operation(_UNARY[type(op)], [_operand(operand, scope)], node)
        case ast.BinOp(left, op, right) if type(op) in BINARY:
            return python_operation(BINARY[type(op)], [_operand(left, scope), _operand(right, scope)], node)
        case ast.Compare():
            links = _comparisons(node, scope)
            return Junction("and", links) if len(links) > 1 else links[0]
        case ast.BoolOp(ast.And(), operands):
            return Junction("and", tuple(each for operand in operands for each in _conjuncts(operand, scope)))
        case ast.BoolOp(ast.Or(), operands):
            return Junction("or", tuple(condition_of(operand, scope) for operand in operands))
        case ast.IfExp():
            return _select(node, scope)
        case ast.Call():
            return _call(node, scope)
    raise ParseError(node, f"{ast.unparse(node)} is not a value in the block dialect")


def _constant(node: ast.expr, scope: Scope) -> ParsedValue:
    match value := python_value(node, scope):
        case np.generic() if value.dtype.name in TYPE_NAMES:
            return const(value, value.dtype)
        case bool():
            return Const(value, BOOL)
        case int() | float():
            return value
    raise ParseError(node, f"{ast.unparse(node)} is of type {type(value).__name__}, not a number")


def _extent(buffer: Buffer, node: ast.expr, scope: Scope) -> Index:
    axis = literal(node, scope, int)
    if not -len(buffer.shape) <= axis < len(buffer.shape):
        raise ParseError(node, f"{buffer.name} has no axis {axis}")
    return buffer.shape[axis]


def _comparisons(node: ast.Compare, scope: Scope) -> tuple[Expr, ...]:
    if any(type(op) not in COMPARISONS for op in node.ops):
        raise ParseError(node, "the block dialect has no `is` and no `in`", "Compare with ==, < or <=.")
    pairs = pairwise(_operand(side, scope) for side in (node.left, *node.comparators))
    links = (python_operation(COMPARISONS[type(op)], pair, node) for op, pair in zip(node.ops, pairs, strict=True))
    return tuple(coerced(ParsedOperand(link, node), BOOL) for link in links)


def _conjuncts(node: ast.expr, scope: Scope) -> tuple[Expr, ...]:
    """Parses an operand of `and`. A chain of comparisons gives several conditions."""
    return _comparisons(node, scope) if isinstance(node, ast.Compare) else (condition_of(node, scope),)


def _select(node: ast.IfExp, scope: Scope) -> ParsedValue:
    condition = condition_of(node.test, scope)
    then, otherwise = _operand(node.body, scope), _operand(node.orelse, scope)
    if not isinstance(then.value, Expr) and not isinstance(otherwise.value, Expr):
        return UntypedSelect(condition, then.value, otherwise.value)
    return Select(condition, *unified([then, otherwise], node))


def _call(node: ast.Call, scope: Scope) -> ParsedValue:
    function = scope.called(node)
    match function:
        case "tw.index":
            return index_of(arguments(node, ["value"])["value"], scope)
        case "tw.within":
            given = arguments(node, ["value", "low", "high", "error"])
            value, low, high = unified([_operand(given[name], scope) for name in ("value", "low", "high")], node)
            return Within(value, low, high, failure_of(given["error"], scope))
        case "tw.exact":
            return _exact(node, scope)
        case "tw.constraint":
            return _constraint(node, scope)
        case "tw.cast":
            given = arguments(node, ["value", "dtype"])
            operand = _operand(given["value"], scope)
            dtype = dtype_of(given["dtype"], scope)
            return Cast(dtype, operand.value) if isinstance(operand.value, Expr) else _cast(operand, dtype)
        case "min" | "max":
            return _extremum(function, node, scope)
        case "abs":
            return python_operation("abs", _operands(node, scope, 1), node)
    if function in _OPERATORS:
        return operation(_OPERATORS[function], _operands(node, scope, OPERATORS[_OPERATORS[function]].arity), node)
    if function in TYPES or scope.is_constant(node.func):
        dtype = dtype_named(TYPES[function]) if function in TYPES else dtype_of(node.func, scope)
        return _cast(_operands(node, scope, 1)[0], dtype)
    advice = "Values can use casts such as np.float32, NumPy's scalar functions such as np.exp, abs, min and max."
    raise ParseError(node, f"{ast.unparse(node.func)} cannot be called here", advice)


def _operands(node: ast.Call, scope: Scope, count: int) -> list[ParsedOperand]:
    if len(positional(node)) != count:
        expected = f"{count} {'argument' if count == 1 else 'arguments'}"
        raise ParseError(node, f"{ast.unparse(node.func)} takes {expected}, not {len(node.args)}")
    return [_operand(argument, scope) for argument in node.args]


def _cast(operand: ParsedOperand, dtype: DType) -> Expr:
    if not isinstance(operand.value, Expr):
        return cast_literal(operand.value, dtype, operand.node)
    return operand.value if operand.value.dtype == dtype else Cast(dtype, operand.value)


def _extremum(name: str, node: ast.Call, scope: Scope) -> ParsedValue:
    operands = _operands(node, scope, max(len(node.args), 2))
    return reduce(lambda best, other: ParsedOperand(python_operation(name, [best, other], node), node), operands).value


def _exact(node: ast.Call, scope: Scope) -> Exact:
    given = arguments(node, ["operation", "error"])
    match given["operation"]:
        case ast.BinOp(left, op, right) if BINARY.get(type(op)) in EXACT_OPERATORS:
            operands = value_as(left, scope, INT64), value_as(right, scope, INT64)
            return Exact(BINARY[type(op)], operands, failure_of(given["error"], scope))
    raise ParseError(node, "tw.exact checks one of +, -, *, //, ** and <<")


def _constraint(node: ast.Call, scope: Scope) -> Constraint:
    given = arguments(node, ["index", "relation"])
    relation = literal(given["relation"], scope, str)
    if relation not in ("==", ">="):
        raise ParseError(node, 'the relation of tw.constraint is "==" or ">="')
    return Constraint(index_of(given["index"], scope), relation == "==")
