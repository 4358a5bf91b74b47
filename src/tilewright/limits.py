"""How large an input may be. Each limit lies far above real use, and is checked before the work that it bounds."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from tilewright.errors import Error

T = TypeVar("T")

MAX_FILE_BYTES = 16 << 20
"""Of a C file, the text of a block program, or a saved trace."""
MAX_STATEMENTS = 10_000
"""In one kernel, once its helpers are inlined and its loops over tuples written out."""
MAX_LOOP_DEPTH = 40
MAX_NESTING = 160
"""Of statements and operators together. Each term of a sum and each `elif` is one level."""

TOO_DEEP = f"this is nested more than {MAX_NESTING} levels deep, where each term of a sum counts as one"
TOO_LONG = f"this kernel has more than {MAX_STATEMENTS} statements"


def check_length(subject: str, count: int) -> None:
    if count > MAX_FILE_BYTES:
        raise Error(f"{subject} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")


def too_deep(roots: Iterable[T], children: Callable[[T], Iterable[T]]) -> list[T] | None:
    """The path to a node of a syntax tree that lies past the limit. It needs no recursion."""
    path, pending = list[T](), [iter(roots)]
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
    """Inlining can nest what the limit let pass, and the caller may be deep in Python's stack already."""
    try:
        yield
    except RecursionError:
        advice = "Break its longest expressions up, or raise sys.setrecursionlimit."
        raise Error(f"this program is nested too deeply for what is left of Python's stack. {advice}") from None
