"""Rewrites the statements that are shorthand for others, before a function is translated."""

import ast
import copy
from collections.abc import Sequence


def expanded(body: Sequence[ast.stmt]) -> list[ast.stmt]:
    """Removes a loop's `else`, `:=` and `is` from the test of a `while`, and a `with` that has no effect."""
    return [new for node in body for new in _expanded(node)]


def _expanded(node: ast.stmt) -> list[ast.stmt]:
    if isinstance(node, ast.With) and all(_has_no_effect(item.context_expr) for item in node.items):
        return expanded(node.body)
    if not isinstance(node, ast.If | ast.For | ast.While | ast.FunctionDef):
        return [node]
    node = copy.copy(node)
    node.body = expanded(node.body)
    if isinstance(node, ast.FunctionDef):
        return [node]
    node.orelse = expanded(node.orelse)
    if isinstance(node, ast.If):
        return [node]
    statements: list[ast.stmt] = _without_else(node) if node.orelse else [node]
    if isinstance(node, ast.While) and any(
        isinstance(each, ast.NamedExpr | ast.Is | ast.IsNot) for each in ast.walk(node.test)
    ):
        _move_test(node)
    return statements


def _has_no_effect(manager: ast.expr) -> bool:
    """Recognizes Numba's `objmode`, and an `np.errstate` that only silences warnings, which a kernel never gives."""
    name = ast.unparse(getattr(manager, "func", manager)).rpartition(".")[2]
    settings = {ast.unparse(keyword.value) for keyword in getattr(manager, "keywords", ())}
    return name == "objmode" or (name == "errstate" and settings == {"'ignore'"})


def _move_test(loop: ast.While) -> None:
    """Turns `while test:` into `while True:`, whose body starts with `if not test: break`."""
    stop = ast.If(ast.UnaryOp(ast.Not(), loop.test), [ast.copy_location(ast.Break(), loop)], [])
    loop.test, loop.body = ast.Constant(True), [ast.copy_location(stop, loop), *loop.body]


def _without_else(loop: ast.For | ast.While) -> list[ast.stmt]:
    """Puts a loop's `else` after it, under a flag that each `break` clears."""
    flag = f"completed_{loop.lineno}'"
    orelse, loop.orelse = loop.orelse, []

    def assignment(value: bool, place: ast.stmt) -> ast.stmt:
        return ast.copy_location(ast.Assign([ast.Name(flag, ast.Store())], ast.Constant(value), lineno=0), place)

    def visit(body: list[ast.stmt]) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        for node in body:
            if isinstance(node, ast.If):
                node.body, node.orelse = visit(node.body), visit(node.orelse)
            result += [assignment(False, node), node] if isinstance(node, ast.Break) else [node]
        return result

    loop.body = visit(loop.body)
    if not any(isinstance(node, ast.Name) and node.id == flag for node in ast.walk(loop)):
        return [loop, *orelse]
    return [assignment(True, loop), loop, ast.copy_location(ast.If(ast.Name(flag, ast.Load()), orelse, []), loop)]
