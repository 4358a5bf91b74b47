"""What an accelerator runs: loops that issue instructions to pipes, and flags between these."""

from collections.abc import Iterator
from typing import Literal

from tilewright.ir.accesses import Access, Context, accesses, own_accesses
from tilewright.ir.buffer import Buffer
from tilewright.ir.index import Expr, Index
from tilewright.ir.node import Record, record
from tilewright.ir.stmt import Axis, Body, If, Loop, Stmt, Store
from tilewright.targets.accelerator import Link, MatrixUnit, VectorUnit


@record
class Instruction(Stmt):
    """A store for all points of a box that meet the conditions, at once. It reduces along the axes that it lacks."""

    name: str
    place: Link | VectorUnit | MatrixUnit
    axes: tuple[Axis, ...]
    """Each counts from zero to a constant."""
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


@record
class Serial(Stmt):
    """Flat statements for the scalar unit."""

    pipe: str
    body: Body


@record
class Flag(Stmt):
    """`source` sets it once all its earlier instructions are done. `target` waits for that, and clears it."""

    word: Literal["set", "wait"]
    source: str
    target: str
    number: Index

    @property
    def pipe(self) -> str:
        return self.source if self.word == "set" else self.target


@record
class Barrier(Stmt):
    """All pipes of a core wait for each other."""


@record
class Room(Record):
    """Where a buffer of a task lies. Its first axis counts the copies that iterations take turns with."""

    buffer: Buffer
    address: int
    size: int

    @property
    def copies(self) -> int:
        return self.buffer.shape[0].offset


@record
class Tasks(Stmt):
    """The body runs for each point of the axes, on the cores in turn. All tasks are done before the next statement."""

    axes: tuple[Axis, ...]
    body: Body
    rooms: tuple[Room, ...] = ()


def uses(node: Stmt, context: Context) -> Iterator[tuple[str, Access]]:
    """The accesses at or under a statement of a task, each with its pipe."""
    match node:
        case Instruction(_, _, axes, conditions):
            yield from ((node.pipe, a) for a in own_accesses(node.store, context.counting(axes).given(*conditions)))
        case Serial(pipe, body):
            yield from ((pipe, access) for access in accesses(body, context))
        case Loop(_, body):
            yield from (use for child in body for use in uses(child, context.inside(node)))
        case If(condition, body):
            yield from (use for child in body for use in uses(child, context.given(condition)))
