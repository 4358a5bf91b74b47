"""The `raise` statement, and the texts that kernels put together."""

import ast
from collections.abc import Callable

from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.conversions import fold_call
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import Field, Template, Value, describe, is_known
from tilewright.frontend.python.variables import snapshot
from tilewright.ir.callees import formatted
from tilewright.ir.failures import kind_of


def f_string(builder: Builder, node: ast.JoinedStr, evaluate: Callable[[ast.expr], Value]) -> str | Template:
    """Evaluates an f-string."""

    def part(node: ast.expr) -> Value:
        if not isinstance(node, ast.FormattedValue):
            return evaluate(node)
        value = snapshot(builder, "field", evaluate(node.value))
        if not isinstance(spec := evaluate(node.format_spec) if node.format_spec else "", str):
            raise Refusal("a format must be known when the kernel is compiled")
        form = f"!{chr(node.conversion)}:{spec}" if node.conversion > 0 else f":{spec}"
        return fold_call(formatted, value, form) if is_known(value) else Field(value, form, ast.unparse(node.value))

    parts = tuple(map(part, node.values))
    return "".join(parts) if all(isinstance(each, str) for each in parts) else Template(parts)


def message_of(node: ast.expr | None, evaluate: Callable[[ast.expr], Value], default: str) -> str:
    """Returns the text of an exception. One that is computed at run time is quoted as the source has it."""
    if node is None:
        return default
    try:
        value = evaluate(node)
    except Refusal:
        value = None
    if isinstance(value, Template):
        return "".join(part if isinstance(part, str) else f"{{{part.source}}}" for part in value.parts)
    return value if isinstance(value, str) else ast.unparse(node)


def raised(node: ast.Raise, evaluate: Callable[[ast.expr], Value]) -> tuple[str, str]:
    """Returns the kind and the text of the failure that a `raise` stands for."""
    name, arguments = (node.exc.func, node.exc.args) if isinstance(node.exc, ast.Call) else (node.exc, [])
    kind = evaluate(name) if name else None
    if not (isinstance(kind, type) and issubclass(kind, Exception)):
        raise Refusal(f"cannot raise {describe(kind)} in a kernel", 'Name a class, as in raise ValueError("...").')
    return kind_of(kind), message_of(arguments[0] if arguments else None, evaluate, "an error is raised")
