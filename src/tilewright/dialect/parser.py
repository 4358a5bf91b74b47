"""Parsing a block program from text or from a decorated function, without running either.

Scopes, ranks and types are checked here. Whether the program is valid is a question for `analysis`.
"""

import ast
import inspect
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType

from tilewright.dialect.definition import program_of
from tilewright.dialect.headers import IntrinsicLookup
from tilewright.dialect.scope import Scope
from tilewright.dialect.statements import StatementParser, is_blank
from tilewright.dialect.syntax import ParseError, SourceText
from tilewright.errors import Error
from tilewright.ir.declared_regions import Declared
from tilewright.ir.intrinsic import Intrinsic
from tilewright.ir.program import Program
from tilewright.limits import MAX_STATEMENTS, TOO_DEEP, TOO_LONG, check_length, too_deep

Intrinsics = Iterable[Intrinsic] | IntrinsicLookup


@dataclass(frozen=True)
class Parsed:
    """Holds a parsed program, and the regions that its blocks claim to access, for validation to check."""

    program: Program
    declared: Declared


def parse_text(text: str, intrinsics: Intrinsics = (), file: str = "<text>", first_line: int = 1) -> Parsed:
    """Parses the text of one `def`. It may be indented, and imports around it are ignored."""
    if not isinstance(text, str):
        raise Error(f"a block program is parsed from a str, not from {type(text).__name__}")
    check_length("the text of this block program", len(text))
    return _parse(_source(text, file, first_line), intrinsics, {}, None)


def parse_function(function: Callable[..., object], intrinsics: Intrinsics = ()) -> Parsed:
    """Parses a function's source. The numbers, strings, types and intrinsics that it captures are constants."""
    function = inspect.unwrap(function)
    if not isinstance(function, FunctionType) or function.__name__ == "<lambda>":
        raise Error(f"a block program is a function made by def, not {function!r}")
    code = function.__code__
    try:
        lines, first_line = inspect.getsourcelines(function)
    except OSError:
        place = f"{code.co_filename}:{code.co_firstlineno}"
        advice = "Define it in a file or a notebook, or pass its text to tw.parse."
        raise Error(f"the source of {function.__name__} is not available ({place})\n{advice}") from None
    parameters = inspect.signature(function).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    return _parse(_source("".join(lines), code.co_filename, first_line), intrinsics, _captured(function), defaults)


def _captured(function: FunctionType) -> dict[str, object]:
    code = function.__code__
    own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    captured = {name: value for name, value in function.__globals__.items() if name not in own}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the enclosing function has not assigned it yet
            captured[name] = cell.cell_contents
    return captured


def _source(text: str, file: str, first_line: int) -> SourceText:
    """Prepares text for Python's parser by putting one line in front of it.

    For indented text that line is `if True:`, since dedenting would alter multi-line strings.
    """
    lines = re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff"))
    code = next((line for line in lines if line.strip() and not line.lstrip().startswith("#")), "")
    return SourceText(file, ["if True:" if code[:1].isspace() else "", *lines], first_line - 1)


def _parse(
    source: SourceText, intrinsics: Intrinsics, captured: Mapping[str, object], defaults: Mapping[str, object] | None
) -> Parsed:
    lookup = intrinsics if callable(intrinsics) else {intrinsic.name: intrinsic for intrinsic in intrinsics}.get
    parser = StatementParser(source, lookup)
    try:
        return Parsed(program_of(_definition(source), parser, Scope(captured), defaults), parser.declared)
    except ParseError as error:
        raise source.error(error.line, error.problem, error.advice) from None
    except (RecursionError, MemoryError):
        raise source.error(2, TOO_DEEP) from None


def _check_size(function: ast.FunctionDef) -> None:
    if path := too_deep(list[ast.AST]([function]), ast.iter_child_nodes):
        raise ParseError(next(node for node in reversed(path) if isinstance(node, ast.stmt)), TOO_DEEP)
    if sum(isinstance(node, ast.Assign | ast.AugAssign) for node in ast.walk(function)) > MAX_STATEMENTS:
        raise ParseError(function, TOO_LONG)


def _definition(source: SourceText) -> ast.FunctionDef:
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = ast.parse("\n".join(source.lines), source.file).body
    except (SyntaxError, ValueError) as error:
        problem = re.sub(r" (\(detected at|on) line \d+\)?", "", getattr(error, "msg", str(error)))
        raise source.error(getattr(error, "lineno", None) or 2, f"this is not Python syntax: {problem}") from None
    if source.lines[0] and isinstance(nodes[0], ast.If):
        nodes = [*nodes[0].body, *nodes[0].orelse, *nodes[1:]]
    match [node for node in nodes if not is_blank(node) and not isinstance(node, ast.Import | ast.ImportFrom)]:
        case [ast.FunctionDef() as function]:
            _check_size(function)
            return function
        case [ast.FunctionDef(), extra, *_] | [extra, *_]:
            raise ParseError(extra, "a block program is one def, with nothing beside it but imports")
    raise source.error(2, "there is no def in this text")
