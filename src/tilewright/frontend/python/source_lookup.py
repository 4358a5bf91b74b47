"""Finding the text that a function was compiled from.

A file may have changed since it was imported, a line may hold several lambdas, and a tool that reloads code may
give it other line numbers. So a definition is taken for the function's only if it compiles to the same instructions.
"""

import __future__

import ast
import dis
import linecache
import tokenize
import warnings
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from inspect import CO_NESTED, CO_OPTIMIZED
from itertools import chain
from types import CodeType, FunctionType

from tilewright.errors import Error

Lines = tuple[str, ...]
Definition = ast.FunctionDef | ast.Lambda

_FUTURE = __future__.annotations.compiler_flag
_LAYOUT = ("NOP", "EXTENDED_ARG")
"""The instructions that depend only on where the lines break."""
_REWRITTEN_BY_PYTEST = "@pytest_ar"
_FIRST_SPARE_LINE = 1 << 24

_versions: defaultdict[str, deque[Lines]] = defaultdict(lambda: deque(maxlen=8))
"""The texts that each file has been seen with, the latest first."""


def remember_text(function: FunctionType) -> None:
    """Reads a function's file now, so that the function can still be compiled after the file is edited."""
    file = function.__code__.co_filename
    _remember(file, linecache.getlines(file, function.__globals__))
    # linecache notices an edit only by the file's size and date, and only when it is asked.
    with suppress(OSError, SyntaxError, ValueError), tokenize.open(file) as text:
        _remember(file, [line.removesuffix("\n") + "\n" for line in text])


def _remember(file: str, lines: list[str]) -> None:
    if lines and tuple(lines) not in _versions[file]:
        _versions[file].appendleft(tuple(lines))


def definition_of(function: FunctionType) -> tuple[Lines, Definition]:
    """Returns the lines of a function's file, and the function's syntax tree in them."""
    code = function.__code__
    if not (found := _in_known_texts(code)):
        remember_text(function)
        found = _in_known_texts(code)
    if found:
        return found
    subject = f"{code.co_name} ({code.co_filename}:{code.co_firstlineno})"
    if not _versions[code.co_filename]:
        raise Error(f"the source of {subject} is not available. Define it in a file or a notebook.")
    raise Error(f"the file of {subject} has changed since it was imported. Import it again.")


def _in_known_texts(code: CodeType) -> tuple[Lines, Definition] | None:
    """Finds a function in the remembered versions of its file.

    If several match, the one at the function's own line is preferred, so that messages give the right line numbers.
    """
    found = [(lines, node) for lines in _versions[code.co_filename] if (node := _match(code, lines))]
    return min(found, key=lambda pair: _first_line(pair[1]) != code.co_firstlineno, default=None)


@lru_cache(maxsize=1024)
def _match(code: CodeType, lines: Lines) -> Definition | None:
    """Finds the definition in a text that compiles to `code`.

    Python compiles a file whole but a notebook's cell by statements, which changes the bytecode of method calls, so
    both ways are tried.
    """
    tree = _parsed(lines)
    flags = code.co_flags & _FUTURE
    owners = {top: nodes for top in tree.body if (nodes := _named_in(top, code.co_name, lines))}
    if not owners:
        return None
    for unit, nodes in (tree, list(chain(*owners.values()))), *owners.items():
        lambdas = tuple(node for node in nodes if isinstance(node, ast.Lambda))
        by_line = {_first_line(node): node for node in nodes} | dict(_numbered(lambdas))
        codes = (own for own in _compiled(unit, flags, lambdas) if own.co_name == code.co_name)
        candidates = [(by_line[own.co_firstlineno], own) for own in codes if own.co_firstlineno in by_line]
        nearest = sorted(candidates, key=lambda pair: abs(_first_line(pair[0]) - code.co_firstlineno))
        if found := next((node for node, own in nearest if _is_same(code, own, node)), None):
            return found
    return None


@lru_cache(maxsize=64)
def _parsed(lines: Lines) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse("".join(lines))
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def _named_in(top: ast.stmt, name: str, lines: Lines) -> list[Definition]:
    """Lists the definitions of a name in a statement. A look at its text first spares most statements a walk."""
    text = "".join(lines[_first_line(top) - 1 : top.end_lineno])
    if text.isascii() and name.strip("<>") not in text:
        return []
    nodes = (node for node in ast.walk(top) if isinstance(node, Definition))
    return [node for node in nodes if getattr(node, "name", "<lambda>") == name]


def _numbered(lambdas: Sequence[ast.Lambda]) -> Iterator[tuple[int, ast.Lambda]]:
    """Gives each lambda a line of its own, beyond the end of any file."""
    return enumerate(lambdas, _FIRST_SPARE_LINE)


@lru_cache(maxsize=64)
def _compiled(unit: ast.Module | ast.stmt, flags: int, lambdas: tuple[ast.Lambda, ...]) -> list[CodeType]:
    """Compiles source, and returns the code of each definition. Some `lambdas` are numbered to tell them apart."""
    module = unit if isinstance(unit, ast.Module) else ast.Module([unit], [])
    places = {node: (node.lineno, node.end_lineno) for node in lambdas}
    try:
        for line, node in _numbered(lambdas):
            node.lineno, node.end_lineno = line, line + 1
        with warnings.catch_warnings(action="ignore"):
            whole = compile(module, "", "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except SyntaxError:
        return []
    finally:
        for node, place in places.items():
            node.lineno, node.end_lineno = place
    return list(_codes(whole))


def _codes(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _codes(constant)


def _first_line(node: ast.stmt | ast.Lambda) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def _is_same(running: CodeType, candidate: CodeType, node: Definition) -> bool:
    """Tells whether two code objects do the same. pytest rewrites the assertions of a test module, so there only the
    other lines are compared.
    """
    if any(_REWRITTEN_BY_PYTEST in code.co_names for code in (running, *_codes(running))):
        asserts = (each for each in ast.walk(node) if isinstance(each, ast.Assert))
        skipped = {line for each in asserts for line in range(each.lineno, (each.end_lineno or 0) + 1)}
        return _partial_fingerprint(running, skipped) == _partial_fingerprint(candidate, skipped)
    return _fingerprint(running) == _fingerprint(candidate)


def _fingerprint(code: CodeType) -> tuple[object, ...]:
    """Returns everything that decides what some code does, without its positions in the text."""
    steps: list[dis.Instruction] = []
    numbers: dict[int, int] = {}
    for step in dis.get_instructions(code):
        numbers[step.offset] = len(steps)
        if step.opname not in _LAYOUT:
            steps.append(step)
    actions = [(step.opname, numbers[step.argval] if step.opcode in dis.hasjrel else _operand(step)) for step in steps]
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    ignored = CO_NESTED | CO_OPTIMIZED | _FUTURE  # Under a profiler, Numba clears CO_OPTIMIZED.
    return actions, counts, code.co_varnames, code.co_freevars, code.co_flags & ~ignored


def _operand(step: dis.Instruction) -> object:
    """Returns an instruction's operand in a comparable form.

    `repr` keeps 1 apart from 1.0 and True, and 0.0 from -0.0.
    """
    match step.argval:
        case CodeType() as inner:
            return _fingerprint(inner)
        case frozenset() as items:
            return sorted(map(repr, items))
    return step.argrepr, repr(step.argval)


def _partial_fingerprint(code: CodeType, skipped: set[int]) -> set[tuple[object, ...]]:
    """Returns the names, constants and operators outside the `skipped` lines, each with its position."""
    steps = (step for each in (code, *_codes(code)) for step in dis.get_instructions(each))
    return {
        (step.positions, _operand(step))
        for step in steps
        if step.positions and step.positions.lineno not in skipped and step.argrepr
        if step.opcode not in dis.hasjrel and not isinstance(step.argval, CodeType | None) and "@" not in step.argrepr
        if step.positions.col_offset != step.positions.end_col_offset
    }
