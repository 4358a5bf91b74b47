"""Reading call arguments and names from Python's syntax tree, and reporting errors in it."""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.analysis.messages import message
from tilewright.errors import Error
from tilewright.ir.spelling import name_of
from tilewright.ir.stmt import Origin

Located = ast.expr | ast.stmt | ast.arg | ast.keyword


class ParseError(Exception):
    """Says what is wrong with a piece of syntax. The parser turns it into an `Error` that shows the line."""

    def __init__(self, node: Located, problem: str, advice: str = "") -> None:
        super().__init__(problem)
        self.line = node.lineno
        self.problem = problem
        self.advice = advice


@dataclass(frozen=True)
class SourceText:
    """Holds the text that is being parsed, and where it stands in its file."""

    file: str
    lines: Sequence[str]
    first_line: int
    """The number that `lines[0]` has in the file."""

    def origin(self, line: int) -> Origin:
        """Returns the file, number and text of a line, given its number in the syntax tree."""
        line = min(max(line, 1), len(self.lines))
        return Origin(self.file, self.first_line + line - 1, self.lines[line - 1].strip())

    def error(self, line: int, problem: str, advice: str = "") -> Error:
        """Returns an error that quotes a line."""
        return Error(message(problem, self.origin(line), advice))


def arguments(call: ast.Call, required: Sequence[str], optional: Sequence[str] = ()) -> dict[str, ast.expr]:
    """Returns a call's arguments by parameter name. Optional ones that the call leaves out are absent."""
    names = (*required, *optional)
    usage = f"Its parameters are: {', '.join(names)}." if names else "It has no parameters."
    if len(call.args) > len(names):
        raise ParseError(call, f"{ast.unparse(call.func)} has too many arguments", usage)
    found = dict(zip(names, call.args, strict=False))
    found |= keywords(call, names[len(call.args) :])
    if missing := [name for name in required if name not in found]:
        raise ParseError(call, f"{ast.unparse(call.func)} is missing the argument {missing[0]}", usage)
    return found


def keywords(call: ast.Call, allowed: Sequence[str] = ()) -> Mapping[str, ast.expr]:
    """Returns a call's keyword arguments, and refuses any that is not `allowed`."""
    found: dict[str, ast.expr] = {}
    for keyword in call.keywords:
        if keyword.arg is None or keyword.arg not in allowed or keyword.arg in found:
            advice = f"It takes: {', '.join(allowed)}." if allowed else ""
            problem = f"{ast.unparse(call.func)} has an unexpected or repeated argument {keyword.arg or '**'}"
            raise ParseError(keyword, problem, advice)
        found[keyword.arg] = keyword.value
    return found


def positional(call: ast.Call) -> list[ast.expr]:
    """Returns the arguments of a call that must have no keywords."""
    keywords(call)
    return call.args


def items(node: ast.expr) -> list[ast.expr]:
    """Returns the items of a tuple, or a list of just the node if it is not a tuple."""
    return node.elts if isinstance(node, ast.Tuple) else [node]


def new_name(node: ast.expr) -> str:
    """Returns the name that an assignment's target declares."""
    if not isinstance(node, ast.Name):
        raise ParseError(node, f"{ast.unparse(node)} is not a name")
    return name_of(node.id)
