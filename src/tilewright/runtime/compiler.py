"""Finds and runs the system's C compiler."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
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

_NO_MASKED_LOADS = "-fno-tree-loop-if-convert"
"""Where gcc 12 vectorizes neighbouring conditional loads by itself, it may give them the wrong masks."""

_is_gcc: dict["Compiler", bool] = {}


class ResourceError(Error):
    """Reports that a tool ran out of memory, disk or time, or was killed. That says nothing about its input."""


@dataclass(frozen=True)
class Compiler:
    """Runs a C compiler that takes gcc's options."""

    command: tuple[str, ...]
    stamps: tuple[tuple[str, int, int], ...]
    """The file, size and date of each program in the command, which change when the compiler does."""

    def build(self, source: str, flags: Sequence[str], link: Sequence[str] = (), others: Sequence[str] = ()) -> bytes:
        """Returns the shared library made from `source` and any `others`, which are compiled at the same time."""
        with self.built(source, (*flags, "-shared", "-fPIC"), link, others) as library:
            return library.read_bytes()

    @contextmanager
    def built(
        self, source: str, flags: Sequence[str], link: Sequence[str], others: Sequence[str] = ()
    ) -> Iterator[Path]:
        """Yields the file that the compiler makes of `source`, in a folder of its own that is removed afterwards."""
        # Not a TemporaryDirectory, which a child forked meanwhile would remove on its way out.
        try:
            folder = Path(tempfile.mkdtemp(prefix="tilewright-"))
        except OSError as error:
            raise ResourceError(f"cannot make a folder to compile in ({error}); set TMPDIR to a writable one") from None
        try:
            options = [*flags, *self._gcc_options(flags, folder / "version"), "-pipe"]
            inputs = [folder / f"kernel{number or ''}.c" for number in range(1 + len(others))]
            for path, text in zip(inputs, (source, *others), strict=True):
                path.write_text(text, encoding="utf-8")
            if others:
                inputs = self._run({path.with_suffix(".o"): [*options, "-c", str(path)] for path in inputs})
            yield self._run({folder / "kernel": [*options, *map(str, inputs), *link, "-lm"]})[0]
        except OSError as error:
            raise ResourceError(f"cannot compile with {shlex.join(self.command)}: {error}") from None
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _gcc_options(self, flags: Sequence[str], log: Path) -> list[str]:
        """Returns what keeps gcc from spilling a tile's accumulators and from halving unaligned stores."""
        if self not in _is_gcc:
            with _started([*self.command, "--version"], log) as process:
                process.wait()
            _is_gcc[self] = b"Free Software Foundation" in log.read_bytes()
        if not _is_gcc[self]:
            return []
        options = [_GCSE_LIMIT, _ALLOCATE_BY_LOOP, _NO_MASKED_LOADS]
        # In scalar code, two neighbouring stores that become one would stall the loads that overlap them, as in a swap.
        options.append("-fno-tree-slp-vectorize" if "-O3" in flags else "-fno-predictive-commoning")
        if "-mavx2" in flags:
            options += ["-mno-avx256-split-unaligned-load", "-mno-avx256-split-unaligned-store"]
        return options

    def _run(self, arguments: Mapping[Path, Sequence[str]]) -> list[Path]:
        """Makes several files at once, each with the compiler's arguments for it. Returns the files."""
        commands = {file: [*self.command, "-o", str(file), *own] for file, own in arguments.items()}
        with ExitStack() as stack:
            runs = [stack.enter_context(_started(each, file.with_suffix(".log"))) for file, each in commands.items()]
            statuses = [process.wait() for process in runs]
        for (file, command), status in zip(commands.items(), statuses, strict=True):
            if status or not file.exists():
                said = file.with_suffix(".log").read_text(errors="replace")[:SHOWN_CHARACTERS].strip()
                outcome = f"failed with status {status}" if status else "wrote no library"
                kind = ResourceError if status < 0 or _EXHAUSTED.search(said) else Error
                raise kind(f"the C compiler {outcome}:\n  {shlex.join(command)}\n{said}")
        return list(commands)


@contextmanager
def _started(command: Sequence[str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Starts a command that writes to a log, and kills it unless it has been waited for."""
    # No pipes: a child that another thread forks would hold them open. Without close_fds, Python uses none.
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output, close_fds=False) as process:
        try:
            yield process
        finally:
            process.kill()


def find_compiler() -> Compiler:
    """Returns the command in `CC`, or else the first of the usual names on the path."""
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
