"""The base class of statements, which is all that a program needs to know of them.

A block may name an intrinsic, whose meaning is a program. So `program.py` builds on this file, and `stmt.py` on both.
"""

from dataclasses import field

from tilewright.ir.buffer import Buffer
from tilewright.ir.index import Index
from tilewright.ir.interning import Interned, immutable
from tilewright.ir.memoization import remembered
from tilewright.ir.node import Node, find


@immutable
class Origin(Interned):
    """A line of the user's source."""

    file: str
    line: int
    text: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@immutable
class Stmt(Node):
    """A statement. Its `origin` is for messages, and does not count in comparisons."""

    origin: Origin | None = field(default=None, kw_only=True)


Body = tuple[Stmt, ...]


@immutable
class Measure(Stmt):
    """Gives a size that depends on data its value, which is not negative. `measures.py` describes such sizes."""

    size: str
    value: Index
    hint: int = field(default=0, kw_only=True)
    """The value that schedules expect."""


@remembered
def measured_by(root: Node) -> frozenset[str]:
    """Returns the names of the sizes that are measured at or under a node."""
    return frozenset(measure.size for measure in find(Measure, root))


@remembered
def _declared(node: Node) -> list[Buffer]:
    own = getattr(node, "temporaries", ()) if isinstance(node, Stmt) else ()
    return [*own, *temporaries_of(*[child for child in node.children() if isinstance(child, Stmt)])]


def temporaries_of(*roots: Node) -> list[Buffer]:
    """Lists the temporaries that the loops and blocks at or under the roots declare."""
    return [buffer for root in roots for buffer in _declared(root)]
