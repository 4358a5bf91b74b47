"""Pieces of Python syntax, and how to refuse one."""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.errors import Error
from tilewright.ir.spelling import name_of
from tilewright.ir.stmt import Origin

Located = ast.expr | ast.stmt | ast.arg | ast.keyword


class Refusal(Exception):
    """What is wrong with a piece of syntax. The parser turns it into an `Error` that shows the line."""

    def __init__(self, node: Located, problem: str, advice: str = "") -> None:
        super().__init__(problem)
        self.line = node.lineno
        self.problem = problem
        self.advice = advice


@dataclass(frozen=True)
class Source:
    file: str
    lines: Sequence[str]
    first_line: int
    """The number that `lines[0]` has in the file."""

    def origin(self, line: int) -> Origin:
        """The origin of a line as `ast` numbers them."""
        line = min(max(line, 1), len(self.lines))
        return Origin(self.file, self.first_line + line - 1, self.lines[line - 1].strip())

    def error(self, line: int, problem: str, advice: str = "") -> Error:
        origin = self.origin(line)
        return Error(f"{problem} ({origin})\n    {origin.text}\n{advice}".rstrip())


def arguments(call: ast.Call, required: Sequence[str], optional: Sequence[str] = ()) -> dict[str, ast.expr]:
    """A call's arguments by parameter name. Optional ones that it leaves out are absent."""
    names = (*required, *optional)
    usage = f"Its parameters are: {', '.join(names)}." if names else "It has no parameters."
    if len(call.args) > len(names):
        raise Refusal(call, f"{ast.unparse(call.func)} has too many arguments", usage)
    found = dict(zip(names, call.args, strict=False))
    found |= keywords(call, names[len(call.args) :])
    if missing := [name for name in required if name not in found]:
        raise Refusal(call, f"{ast.unparse(call.func)} is missing the argument {missing[0]}", usage)
    return found


def keywords(call: ast.Call, allowed: Sequence[str] = ()) -> Mapping[str, ast.expr]:
    found: dict[str, ast.expr] = {}
    for keyword in call.keywords:
        if keyword.arg is None or keyword.arg not in allowed or keyword.arg in found:
            advice = f"It takes: {', '.join(allowed)}." if allowed else ""
            problem = f"{ast.unparse(call.func)} has an unexpected or repeated argument {keyword.arg or '**'}"
            raise Refusal(keyword, problem, advice)
        found[keyword.arg] = keyword.value
    return found


def positional(call: ast.Call) -> list[ast.expr]:
    """The arguments of a call that takes no keywords."""
    keywords(call)
    return call.args


def items(node: ast.expr) -> list[ast.expr]:
    """The items of a tuple, or anything else on its own."""
    return node.elts if isinstance(node, ast.Tuple) else [node]


def new_name(node: ast.expr) -> str:
    if not isinstance(node, ast.Name):
        raise Refusal(node, f"{ast.unparse(node)} is not a name")
    return name_of(node.id)
