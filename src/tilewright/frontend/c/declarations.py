"""Finding the declarations of the variables and types that a region uses.

System headers and other functions may use any extension, so each declaration is parsed by itself, and only if the
region mentions a name in it.
"""

import platform
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pycparser import c_ast, c_parser

from tilewright.frontend.c.preprocess import PragmaRegion, TranslationUnit
from tilewright.frontend.python.source import Refusal
from tilewright.ir.dtypes import BOOL, DTYPES, FLOAT32, FLOAT64, INT32, DType

_DROPPED = ("__extension__", "__restrict", "__restrict__", "__inline", "__inline__", "_Thread_local", "__thread")
_DROPPED_CALLS = ("__attribute__", "__asm__", "_Alignas")
_KEYWORDS = """
auto char const double enum extern float inline int long register short signed static struct typedef union unsigned
void volatile _Bool _Noreturn
"""
_TYPE_WORDS = frozenset((*_KEYWORDS.split(), *_DROPPED, *_DROPPED_CALLS))
"""The words with which a declaration can start, apart from the names of typedefs."""
_DEPTH = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}


@dataclass(frozen=True)
class CType:
    """Describes the type of a C variable, which is a number, an array or a pointer."""

    dtype: DType
    spelling: str
    """The element type as C spells it."""
    extents: tuple[Any, ...] = ()
    """For each subscript, the syntax of its extent, or None."""
    is_pointer: bool = False
    """Whether the first subscript goes through a pointer, so that its declared extent cannot be trusted."""


@dataclass(frozen=True)
class CVariable:
    """Describes a variable that is declared outside the region."""

    type: CType
    is_local: bool
    """Whether it is an automatic variable of the function."""
    has_address: bool = True
    """Whether `&` may be applied to it, which is not so for a register variable or an enumerator."""


def _parse(text: str, typedefs: Iterable[str]) -> Any:
    return c_parser.CParser().parse("".join(f"typedef int {name}; " for name in typedefs) + text).ext


def _closing(words: Sequence[str], start: int) -> int:
    """Returns the position of the bracket that closes the one at `start`, or `start` if there is no bracket."""
    depth = 0
    for position in range(start, len(words)):
        depth += _DEPTH.get(words[position], 0)
        if depth == 0:
            return position
    return len(words)


def _without_extensions(words: Sequence[str]) -> Iterator[str]:
    position = 0
    while position < len(words):
        if words[position] in _DROPPED_CALLS:
            position = _closing(words, position + 1)
        elif words[position] not in _DROPPED:
            yield words[position]
        position += 1


class EnclosingScopes:
    """Looks up names in the scopes around a region, parsing declarations on demand."""

    def __init__(self, unit: TranslationUnit, region: PragmaRegion) -> None:
        self.words = words = [token.text for token in unit.tokens]
        self.region = region
        self.statements: list[tuple[list[str], str]] = []
        """The statements before the region in its enclosing scopes, each with `file`, `parameters` or `block`."""
        self.function: range = range(0)
        self.is_nested = False
        start = position = 0
        while position < region.start:
            word = words[position]
            end = _closing(words, position)
            if word == "{" and end >= region.stop:
                self._enter(words[start:position], range(position, end))
                start, end = position + 1, position
            elif word == ";" or (word == "{" and (position == start or words[position - 1] in (")", "else", "do"))):
                if word == ";":
                    self.statements.append((words[start : position + 1], "block" if self.function else "file"))
                start = end + 1
            position = end + 1
        if not self.function or (start < region.start and words[region.start - 1] != ":"):
            raise Refusal("a region must be a run of whole statements inside a function", "Put braces around it.")
        self._typedefs = [n for n, (text, _) in enumerate(self.statements) if "typedef" in text]
        self._parsed: dict[int, list[Any]] = {}

    def _enter(self, heading: list[str], body: range) -> None:
        if not self.function:
            self.function = body
            self.statements.append(([*heading, ";"], "parameters"))
            return
        self.is_nested = True
        for position in (n for n, word in enumerate(heading) if word == "for" and ";" in heading[n:]):
            self.statements.append((heading[position + 2 : heading.index(";", position) + 1], "block"))

    def _declarations(self, number: int) -> list[Any]:
        if number not in self._parsed:
            words, place = self.statements[number]
            known = self.typedefs_in(words, number)
            try:
                found = _parse(" ".join(_without_extensions(words)), known)[len(known) :]
            except c_parser.ParseError:
                found = []
            if place == "parameters":
                found = [p for node in found for p in getattr(getattr(node.type, "args", None), "params", ())]
            # The parser takes `f(x);` and `x = 1;` for declarations with an implicit int.
            self._parsed[number] = (
                [] if len(words) > 1 and words[0] not in known and words[0] not in _TYPE_WORDS else found
            )
        return self._parsed[number]

    def typedefs_in(self, words: Iterable[str], before: int | None = None) -> list[str]:
        """Returns those of the words that are names of typedefs, optionally only before a statement's number."""
        return [word for word in dict.fromkeys(words) if word.isidentifier() and self._typedef(word, before)]

    def _typedef(self, name: str, before: int | None = None) -> Any:
        numbers = (
            n for n in reversed(self._typedefs) if (before is None or n < before) and name in self.statements[n][0]
        )
        nodes = (node for n in numbers if name not in _TYPE_WORDS for node in self._declarations(n))
        return next((node for node in nodes if isinstance(node, c_ast.Typedef) and node.name == name), None)

    def parse_region(self, tokens: Sequence[tuple[str, int]]) -> Any:
        """Parses the region's tokens as a compound statement, whose nodes know their lines."""
        text = "".join(
            f"\n#line {line}\n{word}" if line != before else f" {word}"
            for (word, line), (_, before) in zip(tokens, [("", -1), *tokens], strict=False)
        )
        return _parse(f"void region(void) {{{text}\n}}", self.typedefs_in(word for word, _ in tokens))[-1].body

    def variable(self, name: str) -> CVariable:
        """Returns the innermost declaration of a variable that the region can see."""
        for number in reversed([n for n, (words, _) in enumerate(self.statements) if name in words]):
            place = self.statements[number][1]
            for node in self._declarations(number):
                if isinstance(node, c_ast.Decl) and node.name == name:
                    is_local = place != "file" and not {"static", "extern"}.intersection(node.storage)
                    return CVariable(
                        self.type_of(node.type, place == "parameters"), is_local, "register" not in node.storage
                    )
                if any(isinstance(inner, c_ast.Enumerator) and inner.name == name for inner in walk(node)):
                    return CVariable(CType(INT32, "int"), True, False)
        raise Refusal(f"cannot find a declaration of {name} that can be read")

    def type_of(self, node: Any, is_parameter: bool = False) -> CType:
        """Resolves a declaration's type through its typedefs, and refuses types that a region cannot use."""
        extents: list[Any] = []
        is_pointer = False
        while True:
            if "volatile" in getattr(node, "quals", ()):
                raise Refusal("a volatile variable cannot be optimized")
            if isinstance(node, c_ast.PtrDecl) and extents:
                raise Refusal("an array of pointers cannot be modelled", "Use one array with all the elements.")
            if isinstance(node, c_ast.PtrDecl | c_ast.ArrayDecl):
                is_pointer |= isinstance(node, c_ast.PtrDecl) or is_parameter
                extents.append(getattr(node, "dim", None))
            elif isinstance(node, c_ast.IdentifierType):
                if (alias := self._typedef(node.names[0])) is None:
                    return CType(_dtype(node.names), " ".join(node.names), tuple(extents), is_pointer)
                node = alias
            elif not isinstance(node, c_ast.TypeDecl | c_ast.Typename):
                raise Refusal("only numbers and arrays of numbers can be modelled")
            node = node.type

    def is_used_later(self, name: str) -> bool:
        """Tells whether code outside the region may read a local variable after the region has run."""
        words, body, region = self.words, self.function, self.region
        outside = [n for n in body if words[n] == name and not region.start <= n < region.stop]
        returns = self.is_nested or "goto" in words[body.start : body.stop]
        escapes = any("&" in words[n - 2 : n] for n in outside)
        return escapes or any(n >= region.stop for n in outside) or (returns and len(outside) > 1)


def walk(node: Any) -> Iterator[Any]:
    """Yields a node of C syntax and all nodes under it."""
    yield node
    for child in node:
        yield from walk(child)


def _dtype(names: Sequence[str]) -> DType:
    words = set(names)
    if words in ({"float"}, {"double"}, {"_Bool"}):
        return {"float": FLOAT32, "double": FLOAT64, "_Bool": BOOL}[names[0]]
    if not words <= {"signed", "unsigned", "char", "short", "int", "long"}:
        raise Refusal(f"the type {' '.join(names)} is not supported")
    is_unsigned = "unsigned" in words or (words == {"char"} and platform.machine() == "aarch64")
    bits = 8 if "char" in words else 16 if "short" in words else 64 if "long" in words else 32
    return DTYPES[f"uint{bits}" if is_unsigned else f"int{bits}"]
