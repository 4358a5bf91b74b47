"""Running the C preprocessor on a file, and finding the marked regions among its tokens."""

import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tilewright.errors import Error
from tilewright.limits import MAX_FILE_BYTES, check_length
from tilewright.runtime.compiler import find_compiler

ENCODING = "utf-8", "surrogateescape"
"""Keeps every byte, so that whatever is outside the regions is written back as it was."""

_FOREIGN = re.compile(r"\\u([0-9a-fA-F]{4})|\\U([0-9a-fA-F]{8})|[^\0-\x7f]")
_SPELLED = re.compile(r"U([0-9a-f]{6})_tw")

_TOKEN = re.compile(
    r"""(?:[LuU8]*)(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|\.?\d(?:[eEpP][+-]|[\w.])*|\w+"""
    r"|<<=|>>=|\.\.\.|[-+*/%&|^<>=!]=|<<|>>|&&|\|\||\+\+|--|->|\S"
)
_MARKER = re.compile(r'#\s*(\d+)\s+"((?:\\.|[^"\\])*)"')
_PRAGMA = re.compile(r"\s*#\s*pragma\s+(scop|endscop)\b")


class Token(NamedTuple):
    """Holds one token of the preprocessed file."""

    text: str
    line: int
    """The token's line in the file, or 0 if it comes from a header."""


@dataclass(frozen=True)
class PragmaRegion:
    """Locates the code between a `#pragma scop` and its `#pragma endscop`."""

    first_line: int
    last_line: int
    """The lines of the two pragmas."""
    start: int
    stop: int
    """The range of its tokens."""


@dataclass(frozen=True)
class TranslationUnit:
    """Holds a C file: its lines, its tokens after preprocessing, its regions and the names of its macros."""

    path: Path
    lines: Sequence[str]
    tokens: Sequence[Token]
    regions: Sequence[PragmaRegion]
    macros: frozenset[str]


def _in_ascii(text: str) -> str:
    """Escapes the letters outside ASCII, which the parser does not accept in names."""
    return _FOREIGN.sub(lambda m: f"U{int(m[1] or m[2], 16) if m[1] or m[2] else ord(m[0]):06x}_tw", text)


def as_written(text: str) -> str:
    """Restores the user's own letters in names that were escaped for the parser."""
    return _SPELLED.sub(lambda found: chr(int(found[1], 16)), text)


def preprocess(path: Path, flags: Sequence[str]) -> TranslationUnit:
    """Preprocesses a file with the C compiler and the given flags."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    check_length(str(path), len(content))
    lines = re.findall(r"[^\n]*\n|[^\n]+", content.decode(*ENCODING))
    command = [*find_compiler().command, "-E", "-dD", "-x", "c", *flags, str(path.absolute())]
    done = subprocess.run(command, capture_output=True, encoding=ENCODING[0], errors=ENCODING[1])
    if done.returncode:
        raise Error(f"cannot preprocess {path}:\n{done.stderr.strip()}")
    tokens: list[Token] = []
    regions: list[PragmaRegion] = []
    macros: set[str] = set()
    main = None  # the file's name in the preprocessor's line markers
    opened = None  # the line and the first token of a region that has not ended yet
    number = 0
    is_own = False
    for text in done.stdout.split("\n"):
        number += 1
        if marker := _MARKER.match(text):
            main = main or marker[2]
            number = int(marker[1]) - 1
            is_own = marker[2] == main
        elif (pragma := _PRAGMA.match(text)) and is_own:
            if (pragma[1] == "scop") != (opened is None) or not _PRAGMA.match("".join(lines[number - 1 : number])):
                raise Error(f"#pragma {pragma[1]} is unpaired, or is not a line of its own ({path}:{number})")
            if opened:
                regions.append(PragmaRegion(opened[0], number, opened[1], len(tokens)))
            opened = None if opened else (number, len(tokens))
        elif text.lstrip().startswith("#"):
            macros.update(re.findall(r"^#define (\w+)", _in_ascii(text)))
        else:
            tokens += (Token(word, number if is_own else 0) for word in _TOKEN.findall(_in_ascii(text)))
    if opened:
        raise Error(f"#pragma scop has no #pragma endscop ({path}:{opened[0]})")
    return TranslationUnit(path, lines, tokens, regions, frozenset(macros))
