"""The statements of a lowered accelerator program: tasks, instructions for the pipes, and synchronization."""

from collections.abc import Iterator
from typing import Literal

from tilewright.ir.accesses import Access, Context, accesses, own_accesses
from tilewright.ir.buffer import Buffer
from tilewright.ir.index import Expr, Index
from tilewright.ir.interning import Immutable, immutable
from tilewright.ir.stmt import Axis, Body, If, Loop, Stmt, Store
from tilewright.targets.accelerator import Link, MatrixUnit, VectorUnit


@immutable
class Instruction(Stmt):
    """Does one store for all points of a box that meet the conditions, on a link or a unit.

    It reduces along the axes that the store's target does not depend on. For an intrinsic with an epilogue, the
    value has a `Fold` along these instead.
    """

    name: str
    place: Link | VectorUnit | MatrixUnit
    axes: tuple[Axis, ...]
    """The axes of the box, each from zero to a constant."""
    conditions: tuple[Expr, ...]
    body: tuple[Store]

    @property
    def store(self) -> Store:
        return self.body[0]

    @property
    def pipe(self) -> str:
        return self.place.pipe

    @property
    def names(self) -> list[str]:
        return [axis.name for axis in self.axes]


@immutable
class ScalarCode(Stmt):
    """Runs flat statements on the scalar unit."""

    pipe: str
    body: Body


@immutable
class Flag(Stmt):
    """Sets a flag or waits for it, which orders two pipes.

    The pipe `source` sets it once all its earlier instructions are done. The pipe `target` waits for that, and clears
    it.
    """

    word: Literal["set", "wait"]
    source: str
    target: str
    number: Index

    @property
    def pipe(self) -> str:
        return self.source if self.word == "set" else self.target


@immutable
class PipeBarrier(Stmt):
    """Makes all pipes of a core wait for each other."""


@immutable
class Allocation(Immutable):
    """Gives a task's buffer its address and size in a memory.

    The buffer's first axis counts its copies, which the iterations of its loops use in turn.
    """

    buffer: Buffer
    address: int
    size: int

    @property
    def copies(self) -> int:
        return self.buffer.shape[0].offset


@immutable
class CoreTasks(Stmt):
    """Runs the body as one task for each point of the axes, with the cores taking tasks in turn.

    All tasks are done before the next statement starts.
    """

    axes: tuple[Axis, ...]
    body: Body
    rooms: tuple[Allocation, ...] = ()


def pipe_accesses(node: Stmt, context: Context) -> Iterator[tuple[str, Access]]:
    """Yields the accesses in a statement of a task, each with its pipe."""
    match node:
        case Instruction(_, _, axes, conditions):
            yield from ((node.pipe, a) for a in own_accesses(node.store, context.counting(axes).given(*conditions)))
        case ScalarCode(pipe, body):
            yield from ((pipe, access) for access in accesses(body, context))
        case Loop(_, body):
            yield from (use for child in body for use in pipe_accesses(child, context.inside(node)))
        case If(condition, body):
            yield from (use for child in body for use in pipe_accesses(child, context.given(condition)))
