"""The `raise` statement, and the texts that kernels put together for their exceptions."""

import ast
from collections.abc import Callable
from dataclasses import dataclass

from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import Value, describe, is_known
from tilewright.ir.failures import kind_of


@dataclass(frozen=True)
class Template:
    """Stands for a text that depends on values of the running kernel. Only an exception can take it, as written."""

    text: str


def formatted(node: ast.JoinedStr, evaluate: Callable[[ast.expr], Value]) -> str | Template:
    """Evaluates an f-string."""
    texts = []
    is_complete = True
    for part in node.values:
        match part:
            case ast.FormattedValue(inner, conversion, spec):
                value, form = evaluate(inner), evaluate(spec) if spec else ""
                if is_known(value) and not isinstance(value, Template) and isinstance(form, str):
                    mark = f"!{chr(conversion)}" if conversion > 0 else ""
                    texts.append(f"{{0{mark}:{form}}}".format(value))
                else:
                    texts.append(f"{{{ast.unparse(inner)}}}")
                    is_complete = False
            case _:
                texts.append(evaluate(part))
    return "".join(texts) if is_complete else Template("".join(texts))


def message_of(node: ast.expr | None, evaluate: Callable[[ast.expr], Value], default: str) -> str:
    """Returns the text of an exception. One that is computed at run time is quoted as the source has it."""
    if node is None:
        return default
    try:
        value = evaluate(node)
    except Refusal:
        value = None
    return value if isinstance(value, str) else value.text if isinstance(value, Template) else ast.unparse(node)


def raised(node: ast.Raise, evaluate: Callable[[ast.expr], Value]) -> tuple[str, str]:
    """Returns the kind and the text of the failure that a `raise` stands for."""
    name, arguments = (node.exc.func, node.exc.args) if isinstance(node.exc, ast.Call) else (node.exc, [])
    kind = evaluate(name) if name else None
    if not (isinstance(kind, type) and issubclass(kind, Exception)):
        raise Refusal(f"cannot raise {describe(kind)} in a kernel", 'Name a class, as in raise ValueError("...").')
    return kind_of(kind), message_of(arguments[0] if arguments else None, evaluate, "an error is raised")
