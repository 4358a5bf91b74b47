"""Builds the second variable of a compensated sum, and the statements that move the total into it and back."""

import math
from dataclasses import dataclass

from tilewright.ir.arguments import dense_strides
from tilewright.ir.buffer import REGISTER, Buffer
from tilewright.ir.dtypes import BOOL, DType
from tilewright.ir.expr import FALSE, TRUE, Load, Op, Select, conjunction, const, in_range, negation
from tilewright.ir.index import (
    Expr,
    Index,
    greatest,
    index,
)
from tilewright.ir.names import Names
from tilewright.ir.stmt import (
    Axis,
    Block,
    Body,
    If,
    Loop,
    LoopKind,
    Stmt,
    Store,
    map_bodies,
)
from tilewright.lower.flatten import when


@dataclass(frozen=True)
class Sum:
    """Describes the additions to one target inside a statement."""

    target: Load
    terms: Index
    """At most how many an element gets, in terms of the sizes."""
    nest: Stmt
    """Loops and conditions around one store, which visit elements that the statement may add to and no others."""
    box: tuple[tuple[Axis, LoopKind], ...] = ()
    """Bounds in terms of the sizes for the loops of `nest`."""
    is_exact: bool = True
    """Whether `nest` has all the conditions. One on data, or a jump, may be what keeps an index inside its array."""

    @property
    def is_tile(self) -> bool:
        """Tells whether the totals fill the registers, so that moving them costs much."""
        return self.target.buffer.memory == REGISTER and bool(self.target.indices)


class Carry:
    """Holds what has been moved out of a sum's totals. If it is an array, it is not touched until the first move."""

    def __init__(self, found: Sum, names: Names) -> None:
        self.found, self.names = found, names
        stem, dtype = found.target.buffer.name, found.target.dtype
        self.zero = const(-0.0, dtype)
        if found.box:
            shape = tuple(greatest(axis.extent, 0) for axis, _ in found.box)
            buffer = Buffer(names.value(f"{stem}_carried"), dtype, shape, strides=dense_strides(shape))
            self.cell = Load(buffer, tuple(index(axis.name) - axis.start for axis, _ in found.box))
            self.is_used: Load | None = new_scalar(names, f"{stem}_is_carried", BOOL)
        else:
            self.cell = new_scalar(names, f"{stem}_carried", dtype)
            self.is_used = None

    @property
    def temporaries(self) -> list[Buffer]:
        """Returns the buffers that have to be declared around the sum."""
        return [place.buffer for place in (self.cell, self.is_used) if place]

    def clear(self) -> Stmt:
        """Returns the statement that empties it."""
        return assign(self.is_used, FALSE) if self.is_used else assign(self.cell, self.zero)

    def move(self) -> Body:
        """Adds each total to its cell, and leaves in the total what that addition has rounded off."""
        total, cell = self.found.target, self.cell
        moved = new_scalar(self.names, f"{total.buffer.name}_moved", total.dtype)
        is_finite = Op("lt", (Op("abs", (moved,)), const(math.inf, moved.dtype)))
        rest = Select(is_finite, Op("sub", (total, Op("sub", (moved, cell)))), self.zero)
        steps = assign(moved, Op("add", (cell, total))), assign(total, rest), assign(cell, moved)
        block: Stmt = Block(self.names.block("move"), (), steps, temporaries=(moved.buffer,))
        if total.indices and not self.found.is_exact:
            limits = zip(total.indices, total.buffer.shape, strict=True)
            block = If(conjunction(c for value, extent in limits for c in in_range(value, 0, extent)), (block,))

        def filled(node: Stmt) -> Stmt:
            return block if isinstance(node, Store) else map_bodies(node, lambda body: tuple(map(filled, body)))

        if not self.is_used:
            return (filled(self.found.nest),)
        first = self._everywhere(assign(cell, self.zero)), assign(self.is_used, TRUE)
        return If(negation(self.is_used), first), filled(self.found.nest)

    def finish(self) -> Body:
        """Adds the cells back. Only an element that something has moved out of is touched: the others may not exist."""
        total = self.found.target
        back = If(Op("ne", (self.cell, self.zero)), (assign(total, Op("add", (total, self.cell))),))
        # Scalar code is the shortest, and this runs once for a long sum.
        return when(self.is_used or TRUE, (self._everywhere(back, is_serial=not self.found.is_tile),))

    def _everywhere(self, node: Stmt, is_serial: bool = False) -> Stmt:
        for axis, kind in reversed(self.found.box):
            node = Loop((axis,), (node,), "serial" if is_serial else kind)
        return node


def new_scalar(names: Names, stem: str, dtype: DType) -> Load:
    """Returns a new temporary without axes."""
    return Load(Buffer(names.value(stem), dtype, (), REGISTER, strides=()), ())


def assign(place: Load, value: Expr) -> Store:
    """Returns the store of a value to an element."""
    return Store(place.buffer, place.indices, value)
