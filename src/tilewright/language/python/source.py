"""Finding the syntax of a function, and pointing at a line of it."""

import ast
import linecache
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from types import CodeType, FunctionType

from tilewright.errors import Error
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
    code = function.__code__
    linecache.checkcache(code.co_filename)
    return _read(code, code.co_filename, tuple(linecache.getlines(code.co_filename, function.__globals__)))


@lru_cache(maxsize=256)
def _read(code: CodeType, file: str, lines: tuple[str, ...]) -> Source:
    subject = f"{code.co_name} ({file}:{code.co_firstlineno})"
    if not lines:
        raise Error(f"the source of {subject} is not available. Define it in a file or a notebook.")
    tree, codes = _parse(lines)
    nearby = (node for node in tree.body if code.co_firstlineno <= (node.end_lineno or 0))
    found = [node for top in islice(nearby, 1) for node in ast.walk(top) if _defines(node, code)]
    # Notebooks compile a cell piece by piece, and pytest rewrites asserts, so only other code can be compared.
    comparable = os.path.isfile(file) and "@pytest_ar" not in code.co_names
    if not found or (comparable and _essence(code) not in (_essence(c) for c in codes if c.co_name == code.co_name)):
        raise Error(f"the file of {subject} has changed since it was imported. Import it again.")
    if path := too_deep(found, ast.iter_child_nodes):
        line = next(node.lineno for node in reversed(path) if isinstance(node, ast.stmt | ast.Lambda))
        raise Refusal(TOO_DEEP, "Keep parts of it in variables.").at(Origin(file, line, lines[line - 1].strip()[:120]))
    if sum(isinstance(node, ast.stmt) for node in ast.walk(found[0])) > MAX_STATEMENTS:
        raise Error(f"{TOO_LONG}: {subject}. Use loops, or split it into several kernels.")
    match found:
        case [ast.FunctionDef(body=body) as node]:
            return Source(file, lines, node.lineno, body)
        case [ast.Lambda(body=value) as node]:
            return Source(file, lines, node.lineno, [ast.copy_location(ast.Return(value), node)])
    raise Error(f"cannot tell which lambda on its line is {subject}. Define it with def.")


@lru_cache(maxsize=16)
def _parse(lines: tuple[str, ...]) -> tuple[ast.Module, list[CodeType]]:
    try:
        tree = ast.parse("".join(lines))
        return tree, list(_codes(compile(tree, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)))
    except SyntaxError:
        return ast.Module([], []), []


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _essence(code: CodeType) -> tuple[object, ...]:
    constants = [_essence(value) if isinstance(value, CodeType) else value for value in code.co_consts]
    return code.co_firstlineno, code.co_code, code.co_names, code.co_varnames, constants


def _defines(node: ast.AST, code: CodeType) -> bool:
    match node:
        case ast.FunctionDef(name=name, decorator_list=decorators):
            return (name, (decorators[0] if decorators else node).lineno) == (code.co_name, code.co_firstlineno)
        case ast.Lambda():
            return (code.co_name, code.co_firstlineno) == ("<lambda>", node.lineno)
    return False
