"""Copies between the rows of a vector loop's lanes and a private array, by transposing squares in registers."""

from dataclasses import dataclass, replace

from tilewright.ir.buffer import LOCAL, Buffer
from tilewright.ir.expr import Load
from tilewright.ir.index import ONE, ZERO, Index, ceil_div, index, least
from tilewright.ir.names import Names
from tilewright.ir.nests import nest
from tilewright.ir.stmt import Axis, Block, Body, Loop
from tilewright.ir.substitute import substitute
from tilewright.lower.flatten import IntrinsicCall
from tilewright.lower.storage import displaced
from tilewright.lower.vectorize.nodes import VectorLoad, VectorShape, VectorStore
from tilewright.targets.intrinsics.register_tiles import transposing_copy


@dataclass(frozen=True)
class RowCopy:
    """Describes a copy of at least as many columns as a register has lanes."""

    columns: Axis
    row: Load
    """The first lane's element of its row."""
    stride: Index
    """The distance to the next lane's."""
    private: Load
    """The first lane's element of the private array."""
    shape: VectorShape
    row_count: Index | None
    """How many lanes have a row, if perhaps not all do."""

    def statements(self, is_load: bool, names: Names) -> Body:
        """Returns the copy in either direction. The last square overlaps the one before."""
        lanes = self.shape.lanes
        squares = Axis(names.value("square"), ZERO, ceil_div(self.columns.extent, lanes))
        rows = least(self.row_count or index(self.shape.width), self.shape.width)
        registers = Axis(names.value("register"), ZERO, ceil_div(rows, lanes))
        column = {self.columns.name: least(self.columns.start + index(squares.name) * lanes, self.columns.stop - lanes)}
        first_lane = index(registers.name) * lanes
        row = displaced(substitute(self.row, column), first_lane * self.stride)
        own = [displaced(substitute(self.private, column), first_lane + n * self.shape.width) for n in range(lanes)]
        last = rows - first_lane - 1 if self.row_count else index(lanes)
        if is_load:  # The lanes without a row read the last one again.
            return nest(
                [squares, registers],
                _transposed([displaced(row, least(last, n) * self.stride) for n in range(lanes)], own),
            )
        if not self.row_count:
            return nest([squares, registers], _transposed(own, [displaced(row, self.stride * n) for n in range(lanes)]))
        square = Buffer(names.value("square_rows"), row.dtype, (index(lanes * lanes),), LOCAL, strides=(ONE,))
        lane = Axis(names.value("lane"), ZERO, least(last + 1, lanes))
        target = displaced(row, self.stride * index(lane.name))
        value = VectorLoad(square, (index(lane.name) * lanes,), replace(self.shape, count=1), ONE, None)
        steps = (
            _transposed(own, [Load(square, (index(n * lanes),)) for n in range(lanes)]),
            Loop((lane,), (VectorStore(target.buffer, target.indices, value),)),
        )
        return nest([squares, registers], Block(names.block("square"), (), steps, temporaries=(square,)))


def _transposed(sources: list[Load], targets: list[Load]) -> IntrinsicCall:
    """Returns the transposition of the vectors that start at some elements."""
    intrinsic = transposing_copy(sources[0].dtype, len(sources))
    operands = {"X": sources, "Y": targets}
    return IntrinsicCall(intrinsic, tuple(operands[name][at[0]] for name, at in intrinsic.placeholders if at))
