"""Parsing `tw.call`, and the operands that it reads, writes and updates."""

import ast

from tilewright.dialect.buffers import indices_of
from tilewright.dialect.expressions import value_of
from tilewright.dialect.literals import failure_of, literal, python_value
from tilewright.dialect.scope import Scope
from tilewright.dialect.syntax import ParseError, arguments
from tilewright.ir.calls import HostCall, Operand, Role, subscripts
from tilewright.ir.expr import Failure
from tilewright.ir.index import index
from tilewright.ir.spelling import name_of
from tilewright.ir.substitute import substitute

_ROLES: dict[str, Role] = {"tw.read": "read", "tw.write": "write", "tw.update": "update"}


def call_of(node: ast.Call, scope: Scope) -> HostCall:
    """Parses a `tw.call`. Validation checks that there is such a function, and that it takes these operands."""
    if not node.args or any(each.arg is None for each in node.keywords):
        raise ParseError(node, "tw.call takes the name of a function, and then its operands and options")
    function = literal(node.args[0], scope, str)
    named = {str(each.arg): each.value for each in node.keywords}
    failure = failure_of(named.pop("error"), scope) if "error" in named else Failure("range", f"{function} has failed")
    generator = literal(named.pop("generator"), scope, str) if "generator" in named else None
    operands = tuple(_operand(each, scope) for each in node.args[1:])
    options = tuple((keyword, python_value(value, scope)) for keyword, value in named.items())
    return HostCall(function, operands, failure, options, generator)


def _operand(node: ast.expr, scope: Scope) -> Operand:
    if not isinstance(node, ast.Call) or scope.called(node) not in _ROLES:
        advice = "Write tw.read(x) for a number, or tw.update(lambda j: A[i, j], shape=(8,)) for an array."
        raise ParseError(node, f"an operand is one of {', '.join(_ROLES)}", advice)
    given = arguments(node, ["element"], ["shape", "keyword", "complex"])
    shape = indices_of(given["shape"], scope) if "shape" in given else ()
    formula = given["element"]
    names = [name_of(formal.arg) for formal in formula.args.args] if isinstance(formula, ast.Lambda) else []
    if len(set(names)) != len(shape):
        raise ParseError(node, f"this operand needs a lambda of {len(shape)} subscripts, one for each extent")
    element = value_of(formula.body if isinstance(formula, ast.Lambda) else formula, scope.with_variables(names))
    element = substitute(element, dict(zip(names, map(index, subscripts(len(shape))), strict=False)))
    keyword = literal(given["keyword"], scope, str) if "keyword" in given else ""
    is_complex = "complex" in given and literal(given["complex"], scope, bool)
    return Operand(_ROLES[scope.called(node)], shape, element, keyword, is_complex)
