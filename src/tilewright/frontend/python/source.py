"""The source of a function that is being translated, and errors that point at a line of it."""

import ast
from dataclasses import dataclass
from functools import lru_cache
from types import FunctionType

from tilewright.analysis.messages import message
from tilewright.errors import Error
from tilewright.frontend.python.rewrites import expanded
from tilewright.frontend.python.source_lookup import Definition, Lines, definition_of
from tilewright.ir.failures import FailureKind, error_of
from tilewright.ir.stmt import Origin
from tilewright.limits import MAX_STATEMENTS, TOO_DEEP, TOO_LONG, too_deep


class Refusal(Exception):
    """Says why something cannot be compiled. The enclosing statement turns it into an `Error` with the user's line."""

    def __init__(self, problem: str, advice: str = "", kind: type[Error] = Error) -> None:
        super().__init__(problem)
        self.problem = problem
        self.advice = advice
        self.kind = kind

    def at(self, origin: Origin) -> Error:
        """Returns the error for the user, which quotes the given line."""
        return self.kind(message(self.problem, origin, self.advice))


class Raises(Refusal):
    """Says that CPython raises here. It is a refusal if every call gets here, and otherwise an error at run time."""

    def __init__(self, problem: str, failure: FailureKind = "TypeError") -> None:
        super().__init__(problem, kind=type(error_of(failure, problem)))
        self.failure = failure


@dataclass(frozen=True)
class FunctionSource:
    """Holds a function's statements, and the text of the file that they come from."""

    file: str
    lines: tuple[str, ...]
    line: int
    """The number of the function's first line."""
    body: list[ast.stmt]

    def origin(self, line: int) -> Origin:
        """Returns the file, number and text of a line."""
        return Origin(self.file, line, self.lines[line - 1].strip())


def source_of(function: FunctionType) -> FunctionSource:
    """Finds a function's source, and checks it against the limits on size and nesting."""
    return _checked(function.__code__.co_filename, *definition_of(function))


@lru_cache(maxsize=256)
def _checked(file: str, lines: Lines, node: Definition) -> FunctionSource:
    if path := too_deep(list[ast.AST]([node]), ast.iter_child_nodes):
        line = next(each.lineno for each in reversed(path) if isinstance(each, ast.stmt | ast.Lambda))
        raise Refusal(TOO_DEEP, "Keep parts of it in variables.").at(Origin(file, line, lines[line - 1].strip()[:120]))
    if isinstance(node, ast.Lambda):
        return FunctionSource(file, lines, node.lineno, [ast.copy_location(ast.Return(node.body), node)])
    if sum(isinstance(each, ast.stmt) for each in ast.walk(node)) > MAX_STATEMENTS:
        raise Error(f"{TOO_LONG}: {node.name} ({file}:{node.lineno}). Use loops, or split it into several kernels.")
    return FunctionSource(file, lines, node.lineno, expanded(node.body))
