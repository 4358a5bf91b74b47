"""A C file as the compiler sees it: its tokens after preprocessing, and the regions among them."""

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
    text: str
    line: int
    """In the file itself. It is 0 for a token of a header."""


@dataclass(frozen=True)
class Region:
    first_line: int
    last_line: int
    """The lines of the two pragmas."""
    start: int
    stop: int
    """Its tokens."""


@dataclass(frozen=True)
class Unit:
    path: Path
    lines: Sequence[str]
    tokens: Sequence[Token]
    regions: Sequence[Region]
    macros: frozenset[str]


def _in_ascii(text: str) -> str:
    """The parser takes no other letters in names."""
    return _FOREIGN.sub(lambda m: f"U{int(m[1] or m[2], 16) if m[1] or m[2] else ord(m[0]):06x}_tw", text)


def as_written(text: str) -> str:
    """With the user's own letters again."""
    return _SPELLED.sub(lambda found: chr(int(found[1], 16)), text)


def preprocess(path: Path, flags: Sequence[str]) -> Unit:
    try:
        with path.open("rb") as file:
            check_length(str(path), len(content := file.read(MAX_FILE_BYTES + 1)))
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    lines = re.findall(r"[^\n]*\n|[^\n]+", content.decode(*ENCODING))
    command = [*find_compiler().command, "-E", "-dD", "-x", "c", *flags, str(path.absolute())]
    done = subprocess.run(command, capture_output=True, encoding=ENCODING[0], errors=ENCODING[1])
    if done.returncode:
        raise Error(f"cannot preprocess {path}:\n{done.stderr.strip()}")
    tokens: list[Token] = []
    regions: list[Region] = []
    macros: set[str] = set()
    main, number, is_own, opened = None, 0, False, None
    for text in done.stdout.split("\n"):
        number += 1
        if marker := _MARKER.match(text):
            main = main or marker[2]
            number, is_own = int(marker[1]) - 1, marker[2] == main
        elif (pragma := _PRAGMA.match(text)) and is_own:
            if (pragma[1] == "scop") != (opened is None) or not _PRAGMA.match("".join(lines[number - 1 : number])):
                raise Error(f"#pragma {pragma[1]} is unpaired, or is not a line of its own ({path}:{number})")
            regions += [Region(opened[0], number, opened[1], len(tokens))] if opened else []
            opened = None if opened else (number, len(tokens))
        elif text.lstrip().startswith("#"):
            macros.update(re.findall(r"^#define (\w+)", _in_ascii(text)))
        else:
            tokens += (Token(word, number * is_own) for word in _TOKEN.findall(_in_ascii(text)))
    if opened:
        raise Error(f"#pragma scop has no #pragma endscop ({path}:{opened[0]})")
    return Unit(path, lines, tokens, regions, frozenset(macros))
