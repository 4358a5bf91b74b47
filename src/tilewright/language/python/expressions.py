"""Evaluating Python expressions."""

import ast
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import FunctionType
from typing import Protocol

import numpy as np

from tilewright.errors import BoundsError
from tilewright.ir.dtypes import BOOL
from tilewright.ir.expr import Const, Load, conjunction, disjunction, negation
from tilewright.ir.index import Expr
from tilewright.ir.stmt import If, Store
from tilewright.language.python import arrays, library
from tilewright.language.python.arithmetic import choice, common_type, logical_not, operate
from tilewright.language.python.builder import Builder, Scope
from tilewright.language.python.captures import Place
from tilewright.language.python.conversions import as_index, computed, convert, truth
from tilewright.language.python.numpy import elementwise, products
from tilewright.language.python.parameters import Parameters
from tilewright.language.python.source import Refusal
from tilewright.language.python.values import Scalar, Value, View, describe, is_known, is_number, number, scalar
from tilewright.language.python.variables import same_value, settled
from tilewright.language.python.views import subscript

OPERATOR_NAMES: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
    ast.USub: "neg",
    ast.Invert: "invert",
    ast.BitAnd: "bitand",
    ast.BitOr: "bitor",
    ast.BitXor: "bitxor",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.Eq: "eq",
    ast.NotEq: "ne",
}

Thunk = Callable[[], Value]


class Caller(Protocol):
    """The running function, as its expressions see it."""

    builder: Builder
    parameters: Parameters

    def lookup(self, name: str) -> Value: ...
    def call(self, node: ast.AST, function: FunctionType, args: Sequence[Value], kw: Mapping[str, Value]) -> Value: ...
    def total(self, node: ast.GeneratorExp | ast.ListComp) -> Value: ...


class Evaluator:
    def __init__(self, caller: Caller) -> None:
        self.caller = caller
        self.builder = caller.builder

    def value(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.caller.lookup(name)
            case ast.Tuple(items):
                return tuple(self.values(items))
            case ast.Attribute(owner, name):
                return self._attribute(self.value(owner), name, ast.unparse(node))
            case ast.Subscript(owner, key):
                return self._item(*self.values([owner, literal(key)]))
            case ast.Slice(start, stop, step):
                return slice(*self.values([part or ast.Constant(None) for part in (start, stop, step)]))
            case ast.BinOp(left, op, right):
                return self.operate(op, *self.values([left, right]))
            case ast.UnaryOp(ast.Not(), operand):
                return logical_not(number(self.condition(operand)))
            case ast.UnaryOp(ast.UAdd(), operand):
                return self.operate(ast.Mult(), self.value(operand), 1)
            case ast.UnaryOp(op, operand):
                return self.operate(op, self.value(operand))
            case ast.Compare():
                return self._comparisons(node)
            case ast.BoolOp(op, operands):
                return self._junction(isinstance(op, ast.And), [self._thunk(operand) for operand in operands])
            case ast.IfExp(test, then, otherwise):
                return self._either(self.condition(test), self._thunk(then), self._thunk(otherwise))
            case ast.Call():
                return self._call(node)
        advice = (
            "Use a tuple, np.array or np.empty." if isinstance(node, ast.List | ast.ListComp) else "Write it as loops."
        )
        raise Refusal(f"{ast.unparse(node)} is not supported in a kernel", advice)

    def condition(self, node: ast.expr) -> Expr:
        if isinstance(node, ast.BoolOp):
            tests = [lambda operand=operand: number(self.condition(operand)) for operand in node.values]
            return truth(self._junction(isinstance(node.op, ast.And), tests))
        return truth(self.value(node))

    def values(self, nodes: Sequence[ast.expr], earlier: Sequence[Value] = ()) -> list[Value]:
        """Evaluates left to right. What comes before a call that writes to an array is read before that call."""
        values, body = list(earlier), self.builder.scope.body
        for node in nodes:
            mark, stores = len(body), len(self.builder.updated)
            value = self.value(node.value if isinstance(node, ast.Starred) else node)
            if len(self.builder.updated) > stores:
                effects, body[mark:] = body[mark:], []
                values = [settled(self.builder, "operand", item) for item in values]
                body += effects
            values += self.items(value) if isinstance(node, ast.Starred) else [value]
        return values

    def items(self, value: Value) -> tuple[Value, ...]:
        if isinstance(value, View) and value.shape and (length := value.shape[0].constant) is not None:
            return tuple(self._item(value, n) for n in range(length))
        if not isinstance(value, tuple):
            raise Refusal(f"cannot unpack {describe(value)}")
        return value

    def operate(self, op: ast.AST, *operands: Value) -> Value:
        if isinstance(op, ast.MatMult):
            return products.matmul(self.builder, *operands)
        if type(op) not in OPERATOR_NAMES:
            raise Refusal("this operator is not supported in a kernel", "Write it as loops.")
        if isinstance(op, ast.Add) and all(isinstance(operand, tuple) for operand in operands):
            return operands[0] + operands[1]
        if any(isinstance(operand, View) for operand in operands):
            return elementwise.operator(self.builder, OPERATOR_NAMES[type(op)], *operands)
        return operate(self.builder, OPERATOR_NAMES[type(op)], *operands)

    def _thunk(self, node: ast.expr) -> Thunk:
        return lambda: self.value(node)

    def _attribute(self, owner: Value, name: str, label: str) -> Value:
        if isinstance(owner, View | np.ufunc) or (isinstance(owner, Scalar) and not owner.python):
            return library.attribute(self.builder, owner, name)
        if not is_known(owner) or not hasattr(owner, name):
            raise Refusal(f"{describe(owner)} has no attribute {name} that a kernel can use")
        if isinstance(owner, np.dtype | np.generic | np.finfo | np.iinfo | tuple):
            return getattr(owner, name)
        return self.caller.parameters.capture(Place(owner, name), label)

    def _item(self, owner: Value, key: Value) -> Value:
        if isinstance(owner, View):
            return subscript(self.builder, owner, key)
        if not isinstance(owner, tuple):
            raise Refusal(f"cannot index {describe(owner)}")
        if isinstance(key, slice):
            return computed(owner.__getitem__, key)
        position = as_index(self.builder, key)
        if position.constant is not None:
            if not -len(owner) <= position.offset < len(owner):
                raise Refusal(f"index {position.offset} is out of range for {len(owner)} items", kind=BoundsError)
            return owner[position.offset]
        kind = common_type(owner or [None])
        return Scalar(self._item(arrays.table(self.builder, owner, kind.dtype), key).expr, kind.python)

    def _comparisons(self, node: ast.Compare) -> Value:
        operands = self.values([node.left, node.comparators[0]])

        def link(n: int) -> Value:
            if n:
                operands[n:] = self.values([node.comparators[n]], operands[n : n + 1])
            return self._compare(node.ops[n], operands[n], operands[n + 1])

        return self._junction(True, [partial(link, n) for n in range(len(node.ops))])

    def _compare(self, op: ast.cmpop, left: Value, right: Value) -> Value:
        match op:
            case ast.Is() | ast.IsNot() if left is None or right is None:
                return (left is right) == isinstance(op, ast.Is)
            case ast.In() | ast.NotIn() if isinstance(right, tuple):
                found = number(disjunction(truth(self._compare(ast.Eq(), left, item)) for item in right))
                return found if isinstance(op, ast.In) else logical_not(found)
            case ast.Eq() | ast.NotEq() if isinstance(left, tuple) and isinstance(right, tuple):
                pairs = (truth(self._compare(ast.Eq(), a, b)) for a, b in zip(left, right, strict=True))
                same = len(left) == len(right) and number(conjunction(pairs))
                return same if isinstance(op, ast.Eq) else logical_not(same)
        return self.operate(op, left, right)

    def _junction(self, is_and: bool, operands: Sequence[Thunk]) -> Value:
        first = operands[0]()
        if len(operands) == 1:
            return first
        sides = [lambda: self._junction(is_and, operands[1:]), lambda: first]
        return self._either(truth(first), *(sides if is_and else sides[::-1]))

    def _either(self, condition: Expr, then: Thunk, otherwise: Thunk) -> Value:
        """Evaluates only the side that the condition picks."""
        if isinstance(condition, Const):
            return then() if condition.value else otherwise()
        builder = self.builder
        sides: list[tuple[Value, Scope]] = []
        for given, thunk in (condition, then), (negation(condition), otherwise):
            with builder.nested(builder.context.given(given)) as scope:
                sides.append((thunk(), scope))
        (first, _), (second, _) = sides
        if not any(scope.body for _, scope in sides):
            return self._select(condition, first, second)
        kind = common_type([first, second])
        result = Load(builder.allocate("chosen", kind.dtype), ())
        bodies = [(*scope.body, Store(result.buffer, (), convert(builder, v, kind.dtype))) for v, scope in sides]
        builder.emit(If(condition, *bodies))
        return Scalar(result, kind.python)

    def _select(self, condition: Expr, first: Value, second: Value) -> Value:
        if isinstance(first, tuple) and isinstance(second, tuple) and len(first) == len(second):
            return tuple(self._select(condition, a, b) for a, b in zip(first, second, strict=True))
        if not is_number(first) and same_value(first, second):
            return first
        then, otherwise = scalar(first), scalar(second)
        if then.dtype == otherwise.dtype == BOOL and condition in (then.expr, otherwise.expr):
            join = conjunction if otherwise.expr == condition else disjunction
            other = then if otherwise.expr == condition else otherwise
            return number(join([condition, other.expr]), then.python and otherwise.python)
        return choice(self.builder, condition, first, second)

    def _call(self, node: ast.Call) -> Value:
        function = self.value(node.func)
        match node.args:
            case [ast.GeneratorExp() | ast.ListComp() as terms] if function is sum and not node.keywords:
                return self.caller.total(terms)
        handler = library.handler_of(function)
        helper: Value = getattr(function, "__tilewright_function__", function)
        if not (handler or (isinstance(helper, FunctionType) and _is_users(helper))):
            advice = (
                "Kernels can call their own helpers, and the functions of Python, math and NumPy that the manual lists."
            )
            raise Refusal(f"cannot compile a call of {ast.unparse(node.func)}", advice)
        names = [keyword.arg or "**" for keyword in node.keywords]
        given = [*node.args, *(keyword.value for keyword in node.keywords)]
        values = self.values(list(map(_as_tuples, given)) if handler else given)
        args = values[: len(values) - len(names)]
        keywords = dict(zip(names, values[len(args) :], strict=True))
        if handler:
            return library.call(self.builder, handler, args, keywords)
        return self.caller.call(node, helper, args, keywords)


def _as_tuples(node: ast.expr) -> ast.expr:
    """NumPy's functions take a list as they take a tuple."""
    return ast.Tuple(list(map(_as_tuples, node.elts)), ast.Load()) if isinstance(node, ast.List | ast.Tuple) else node


def literal(key: ast.expr) -> ast.expr:
    """A list in a subscript is an array of indices, as a tuple inside a tuple is."""
    if isinstance(key, ast.List):
        key = ast.Tuple([key], ast.Load())
    return _as_tuples(key)


def _is_users(function: FunctionType) -> bool:
    return (function.__module__ or "").partition(".")[0] != "numpy"
