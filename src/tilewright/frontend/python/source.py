"""A function's statements, and pointing at a line of it."""

import ast
from dataclasses import dataclass
from functools import lru_cache
from types import FunctionType

from tilewright.errors import Error
from tilewright.frontend.python.definitions import Definition, Lines, definition_of
from tilewright.ir.stmt import Origin
from tilewright.limits import MAX_STATEMENTS, TOO_DEEP, TOO_LONG, too_deep


class Refusal(Exception):
    """Why something cannot be compiled. The statement that it is in adds the user's line."""

    def __init__(self, problem: str, advice: str = "", kind: type[Error] = Error) -> None:
        super().__init__(problem)
        self.problem, self.advice, self.kind = problem, advice, kind

    def at(self, origin: Origin) -> Error:
        return self.kind(located(self.problem, origin, self.advice))


def located(problem: str, origin: Origin, advice: str = "") -> str:
    return f"{problem} ({origin})\n    {origin.text}\n{advice}".rstrip()


@dataclass(frozen=True)
class Source:
    file: str
    lines: tuple[str, ...]
    line: int
    body: list[ast.stmt]

    def origin(self, line: int) -> Origin:
        return Origin(self.file, line, self.lines[line - 1].strip())


def source_of(function: FunctionType) -> Source:
    return _checked(function.__code__.co_filename, *definition_of(function))


@lru_cache(maxsize=256)
def _checked(file: str, lines: Lines, node: Definition) -> Source:
    if path := too_deep(list[ast.AST]([node]), ast.iter_child_nodes):
        line = next(each.lineno for each in reversed(path) if isinstance(each, ast.stmt | ast.Lambda))
        raise Refusal(TOO_DEEP, "Keep parts of it in variables.").at(Origin(file, line, lines[line - 1].strip()[:120]))
    if isinstance(node, ast.Lambda):
        return Source(file, lines, node.lineno, [ast.copy_location(ast.Return(node.body), node)])
    if sum(isinstance(each, ast.stmt) for each in ast.walk(node)) > MAX_STATEMENTS:
        raise Error(f"{TOO_LONG}: {node.name} ({file}:{node.lineno}). Use loops, or split it into several kernels.")
    return Source(file, lines, node.lineno, node.body)
