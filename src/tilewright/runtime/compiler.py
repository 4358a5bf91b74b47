"""Finds and runs the system's C compiler."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tilewright.errors import Error

USUAL_NAMES = ("cc", "gcc", "clang")
SHOWN_CHARACTERS = 4000
_EXHAUSTED = re.compile(
    r"Killed|Terminated|out of memory|memory exhausted|Cannot allocate|No space left|quota exceeded|limit exceeded"
    r"|temporarily unavailable|Too many open files"
)
"""What a compiler says when the machine stops it."""

_GCSE_LIMIT = "--param=max-gcse-memory=1024"
"""In a function with hundreds of loops, gcc's global elimination of subexpressions would take most of its time."""

_ALLOCATE_BY_LOOP = "-fira-region=all"
"""Without this, values that an innermost loop never uses can keep their registers while its own are spilled."""

_is_gcc: dict["Compiler", bool] = {}


class ResourceError(Error):
    """A tool has run out of memory, disk or time, or was killed. That says nothing about the code that it was given."""


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    stamps: tuple[tuple[str, int, int], ...]
    """The file, size and date of each program in the command, which change when the compiler does."""

    def build(self, source: str, flags: Sequence[str], link: Sequence[str] = ()) -> bytes:
        """The shared library made from `source`."""
        with self.built(source, (*flags, "-shared", "-fPIC"), link) as library:
            return library.read_bytes()

    @contextmanager
    def built(self, source: str, flags: Sequence[str], link: Sequence[str]) -> Iterator[Path]:
        """What the compiler makes of `source`, in a folder of its own that is removed afterwards."""
        # Not a TemporaryDirectory, which a child forked meanwhile would remove on its way out.
        try:
            folder = Path(tempfile.mkdtemp(prefix="tilewright-"))
        except OSError as error:
            raise ResourceError(f"cannot make a folder to compile in ({error}); set TMPDIR to a writable one") from None
        try:
            yield self._build_in(folder, source, flags, link)
        except OSError as error:
            raise ResourceError(f"cannot compile with {shlex.join(self.command)}: {error}") from None
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _tuning(self, flags: Sequence[str], log: Path) -> list[str]:
        """Left alone, gcc spills a tile's accumulators to carry loads between iterations, and halves some stores."""
        if self not in _is_gcc:
            with log.open("wb") as output:
                subprocess.call([*self.command, "--version"], stdout=output, stderr=output, close_fds=False)
            _is_gcc[self] = b"Free Software Foundation" in log.read_bytes()
        whole = ["-mno-avx256-split-unaligned-load", "-mno-avx256-split-unaligned-store"] * ("-mavx2" in flags)
        return ["-fno-predictive-commoning", _GCSE_LIMIT, _ALLOCATE_BY_LOOP, *whole] if _is_gcc[self] else []

    def _build_in(self, folder: Path, source: str, flags: Sequence[str], link: Sequence[str]) -> Path:
        text, result, log = folder / "kernel.c", folder / "kernel", folder / "log"
        text.write_text(source, encoding="utf-8")
        command = [*self.command, *flags, *self._tuning(flags, log), "-o", str(result), str(text), *link, "-lm"]
        # No pipes: a child that another thread forks would hold them open. Without close_fds, Python uses none.
        with log.open("wb") as output:
            status = subprocess.call(command, stdout=output, stderr=output, close_fds=False)
        if status or not result.exists():
            said = log.read_text(errors="replace")[:SHOWN_CHARACTERS].strip()
            outcome = f"failed with status {status}" if status else "wrote no library"
            kind = ResourceError if status < 0 or _EXHAUSTED.search(said) else Error
            raise kind(f"the C compiler {outcome}:\n  {shlex.join(command)}\n{said}")
        return result


def find_compiler() -> Compiler:
    """The command in `CC`, or else the first of the usual names on the path."""
    setting = os.environ.get("CC", "")
    try:
        words = shlex.split(setting)
    except ValueError as error:
        raise Error(f"cannot read CC={setting}: {error}") from None
    program = next(filter(None, map(shutil.which, words[:1] or USUAL_NAMES)), None)
    if program is None:
        missing = f"the C compiler {words[0]}, which CC names" if words else "a C compiler (cc, gcc or clang)"
        raise Error(f"cannot find {missing}. {_how_to_install()}, or set CC to the path of one.")
    command = (os.path.abspath(program), *words[1:])
    # A later word may be the real compiler, as in `ccache gcc`.
    return Compiler(command, tuple(map(_stamp, filter(None, map(shutil.which, command)))))


def _stamp(program: str) -> tuple[str, int, int]:
    status = os.stat(program)
    return os.path.realpath(program), status.st_size, status.st_mtime_ns


def _how_to_install() -> str:
    if sys.platform == "darwin":
        return "Install clang with `xcode-select --install`"
    return "Install gcc or clang (`apt install gcc` on Debian and Ubuntu, `dnf install gcc` on Fedora)"
