"""A C file as the compiler sees it: its tokens after preprocessing, and the regions among them."""

import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tilewright.errors import Error
from tilewright.runtime.compiler import find_compiler

ENCODING = "latin-1"
"""Gives each byte a character, so that whatever is outside the regions is written back as it was."""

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


def preprocess(path: Path, flags: Sequence[str]) -> Unit:
    try:
        lines = re.findall(r"[^\n]*\n|[^\n]+", path.read_bytes().decode(ENCODING))
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    command = [*find_compiler().command, "-E", "-dD", "-x", "c", *flags, str(path.absolute())]
    done = subprocess.run(command, capture_output=True, encoding=ENCODING)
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
            macros.update(re.findall(r"^#define (\w+)", text))
        else:
            tokens += (Token(word, number * is_own) for word in _TOKEN.findall(text))
    if opened:
        raise Error(f"#pragma scop has no #pragma endscop ({path}:{opened[0]})")
    return Unit(path, lines, tokens, regions, frozenset(macros))
