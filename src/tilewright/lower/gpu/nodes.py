"""Defines the statements and expressions that only code for a GPU has."""

from collections.abc import Sequence

from tilewright.ir.dtypes import DType
from tilewright.ir.index import ZERO, Expr, Index, greatest, index, product
from tilewright.ir.interning import immutable
from tilewright.ir.node import Node
from tilewright.ir.stmt import Axis, Block, Loop, Stmt, jumps_out, statements
from tilewright.lower.flatten import IntrinsicCall


@immutable
class Barrier(Stmt):
    """Makes the threads of a block, or of a warp, wait for each other and then see each other's stores."""

    warp: bool


@immutable
class Commit(Stmt):
    """Closes a group of the asynchronous copies that a thread has started."""


@immutable
class Wait(Stmt):
    """Waits until at most this many of the thread's latest groups of copies are unfinished."""

    pending: int


@immutable
class Shuffled(Expr):
    """Reads a value from the lane whose number differs in the bits of `mask`."""

    value: Expr
    mask: int

    @property
    def dtype(self) -> DType:
        return self.value.dtype


def is_warp_wide(node: Node) -> bool:
    """Tells whether a node is an instruction that the lanes of a warp run together."""
    return isinstance(node, Block | IntrinsicCall) and node.intrinsic is not None and node.intrinsic.scope == "warp"


def has_threads(*roots: Stmt) -> bool:
    """Tells whether different threads do different things inside some statements."""
    return any((isinstance(node, Loop) and node.thread) or is_warp_wide(node) for node in statements(*roots))


def is_collective(node: Stmt) -> bool:
    """Tells whether all threads that reach a statement have to enter it. One of them runs any other."""
    waits = isinstance(node, Commit | Wait) or any(isinstance(inner, Barrier) for inner in statements(node))
    return waits or has_threads(node) or jumps_out(node)


def flat_position(axes: Sequence[Axis]) -> Index:
    """Returns the number of the thread or block that runs an iteration of a bound loop."""
    position = ZERO
    for axis in axes:
        position = position * axis.extent + index(axis.name) - axis.start
    return position


def iterations(loop: Loop) -> Index:
    """Counts the iterations of a loop."""
    return product(greatest(axis.extent, 0) for axis in loop.axes)
