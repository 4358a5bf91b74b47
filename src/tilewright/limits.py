"""Limits on the size of inputs. Each lies far above real use, and is checked before the work that it bounds."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from tilewright.errors import Error

T = TypeVar("T")

MAX_FILE_BYTES = 16 << 20
"""The largest C file, text of a block program, or saved trace."""
MAX_STATEMENTS = 10_000
"""The most statements in one kernel, after inlining its helpers and unrolling its loops over tuples."""
MAX_LOOP_DEPTH = 40
MAX_NESTING = 160
"""The deepest nesting of statements and operators together. Each term of a sum and each `elif` is one level."""

TOO_DEEP = f"this is nested more than {MAX_NESTING} levels deep, where each term of a sum counts as one"
TOO_LONG = f"this kernel has more than {MAX_STATEMENTS} statements"


def check_length(subject: str, count: int) -> None:
    """Refuses a text of `count` bytes if it is longer than `MAX_FILE_BYTES`."""
    if count > MAX_FILE_BYTES:
        raise Error(f"{subject} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")


def too_deep(roots: Iterable[T], children: Callable[[T], Iterable[T]]) -> list[T] | None:
    """Returns a path in a syntax tree that is longer than `MAX_NESTING`, or None. It uses no recursion."""
    path: list[T] = []
    pending = [iter(roots)]
    while pending:
        if (node := next(pending[-1], None)) is None:
            del pending[-1], path[-1:]
        elif len(path) == MAX_NESTING:
            return path
        else:
            path.append(node)
            pending.append(iter(children(node)))
    return None


@contextmanager
def within_stack() -> Iterator[None]:
    """Turns a `RecursionError` into an `Error` with advice.

    `MAX_NESTING` does not rule one out, since inlining adds depth and the caller may already be deep in Python's stack.
    """
    try:
        yield
    except RecursionError:
        advice = "Break its longest expressions up, or raise sys.setrecursionlimit."
        raise Error(f"this program is nested too deeply for what is left of Python's stack. {advice}") from None
