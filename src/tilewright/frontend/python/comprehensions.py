"""Comprehensions and generator expressions, as the loops that they stand for."""

import ast
from collections.abc import Callable, Hashable

from tilewright.frontend.python import lists
from tilewright.frontend.python.arrays import allocated, as_array, assign
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.mixed_types import type_conditions
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import Iteration, ListLiteral, Value, View, is_mixed, is_number, positions
from tilewright.frontend.python.variables import snapshot
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import is_affine, less
from tilewright.ir.index import ZERO, greatest, has_data, index
from tilewright.ir.stmt import Axis, Loop, variables_of
from tilewright.ir.substitute import substitute

Comprehension = ast.GeneratorExp | ast.ListComp | ast.SetComp | ast.DictComp

TOTAL = "total'"
"""The variable in which `sum`, `any` or `all` of a generator accumulates."""
FOLDS = {sum: 0, any: False, all: True}
"""The functions that take any generator, each with its starting value."""


def reduction_statements(function: object, node: Comprehension) -> list[ast.stmt]:
    """Rewrites a comprehension, or `sum`, `any` or `all` of one, as statements that leave the result in `TOTAL`.

    As in Python, no term is evaluated once the result is decided.
    """
    total, target = ast.Name(TOTAL, ast.Load()), ast.Name(TOTAL, ast.Store())
    nest: ast.stmt
    if isinstance(node, ast.DictComp):
        nest = ast.Assign([ast.Subscript(total, node.key, ast.Store())], node.value, lineno=0)
    elif function is list or function is set:
        method = ast.Attribute(total, "append" if function is list else "add", ast.Load())
        nest = ast.Expr(ast.Call(method, [node.elt], []))
    elif function is sum:
        nest = ast.AugAssign(target, ast.Add(), node.elt)
    else:
        truth = ast.UnaryOp(ast.Not(), ast.UnaryOp(ast.Not(), node.elt))
        nest = ast.Assign([target], ast.BoolOp(ast.Or() if function is any else ast.And(), [total, truth]), lineno=0)
    for clause in reversed(node.generators):
        for test in reversed(clause.ifs):
            nest = ast.If(test, [nest], [])
        nest = ast.For(clause.target, clause.iter, [nest], [])
    starts: dict[object, ast.expr] = {list: ast.List([], ast.Load()), set: ast.Set([]), dict: ast.Dict([], [])}
    starts |= {fold: ast.Constant(value) for fold, value in FOLDS.items()}
    body: list[ast.stmt] = [ast.Assign([target], starts[function], lineno=0), nest]
    for statement in (inner for outer in body for inner in ast.walk(outer) if isinstance(inner, ast.stmt)):
        ast.copy_location(statement, node)
    return body


def comprehension_loop(
    builder: Builder, key: Hashable, over: Iteration, item: Callable[[Value], Value], as_list: bool
) -> View:
    """Emits a loop that stores `item(value)` for each value of `over`, and returns the new list or array.

    Unless `as_list` is set, the items may be arrays, which are stacked.
    """
    if len(over.bounds) != 1:
        raise Refusal("a product of ranges can only be looped over directly")
    start, stop = over.bounds[0]
    stem = builder.naming
    known = set(builder.ranges)
    axis = Axis(builder.name("n"), start, stop)
    is_argument = not as_list
    context = builder.context.counting([axis])
    at = index(axis.name) - start
    with builder.nested(context, own_temporaries=True, branch=True) as scope:
        value = snapshot(builder, "item", item(over.item(index(axis.name))))
        if is_argument and isinstance(value, tuple) and any(map(is_mixed, value)):
            value = ListLiteral(value)
            as_list = True
        as_list = as_list or is_number(value) or lists.has_several_types(builder, value)
        value = value if as_list else as_array(builder, value)
    count = stop - start if builder.interval(stop - start)[0] >= 0 else greatest(stop - start, ZERO)
    shape = count, *lists.shape_of(value)
    if not variables_of(shape[1:]) <= known or any(map(has_data, shape[1:])):
        raise Refusal("the items of a comprehension must have one shape")
    if as_list:
        result = lists.new(builder, key, shape, lists.type_of(builder, value), stem)
        if is_argument and is_number(value):
            builder.certain_types[result.buffer.name] = _certain_types(builder, axis, value)
    else:
        result = allocated(builder, shape, value.dtype, stem)
    with builder.nested(context, own_temporaries=True) as storing:
        if as_list:
            lists.put(builder, result, [at], value)
        else:
            assign(builder, result.mapped(shape[1:], [at, *positions(len(shape) - 1)]), value)
    builder.emit(Loop((axis,), (*scope.body, *storing.body), temporaries=(*scope.temporaries, *storing.temporaries)))
    return result


def _certain_types(builder: Builder, axis: Axis, item: Value) -> set[DType]:
    """Returns the types that the first or the last item of a comprehension certainly has."""
    with builder.nested(builder.context.given(less(axis.start, axis.stop))):
        return {
            dtype
            for dtype, condition in type_conditions(item).items()
            for end in (axis.start, axis.stop - 1)
            if is_affine(condition) and builder.counterexample(substitute(condition, {axis.name: end})) is None
        }
