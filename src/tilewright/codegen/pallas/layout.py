"""Describes the tiles in which a TPU stores the last two axes of an array, in HBM as in VMEM."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewright.ir.bounds import Ranges, interval, simplify
from tilewright.ir.buffer import Buffer
from tilewright.ir.dtypes import FLOAT32, INT32, DType, is_float
from tilewright.ir.index import Index, of_atom
from tilewright.targets.accelerator import Memory

WORD = 4
"""The bytes of a lane of a vector register."""


def stored_type(dtype: DType) -> DType:
    """Returns the type in which a TPU stores a value. It moves no bools, and has no float16 and no 64-bit numbers."""
    if dtype.name in ("bool", "float16") or dtype.itemsize > WORD:
        return FLOAT32 if is_float(dtype) else INT32
    return dtype


@dataclass(frozen=True)
class TileLayout:
    """Pads arrays to the tiles of a vector `memory`."""

    memory: Memory

    @property
    def lanes(self) -> int:
        """The columns of a tile, whatever its type."""
        return self.memory.tile(WORD)[1]

    def rows(self, itemsize: int) -> int:
        """Returns the rows of a tile. Four rows of bytes share the words of one."""
        return self.memory.rows * (WORD if itemsize == 1 else 1)

    def tile(self, buffer: Buffer) -> list[int]:
        """Returns a tile's extent along each axis of a buffer. A single row is not padded."""
        *outer, rows, _ = buffer.shape
        return [
            *(1 for _ in outer),
            1 if rows.offset == 1 else self.rows(stored_type(buffer.dtype).itemsize),
            self.lanes,
        ]

    def shape(self, buffer: Buffer) -> list[int]:
        """Returns a buffer's shape in whole tiles, of which it has at least one."""
        return [round_up(max(n.offset, 1), side) for n, side in zip(buffer.shape, self.tile(buffer), strict=True)]

    def bytes(self, buffer: Buffer) -> int:
        """Returns the room of a buffer with its padding."""
        return self.room(self.shape(buffer), stored_type(buffer.dtype).itemsize)

    def room(self, shape: Sequence[int], itemsize: int = WORD) -> int:
        """Returns the bytes that an array takes in whole tiles."""
        *outer, rows, columns = shape
        return math.prod(outer) * round_up(rows, self.rows(itemsize)) * round_up(columns, self.lanes) * itemsize


def round_up(number: int, side: int) -> int:
    """Returns the least multiple of `side` that holds a number."""
    return -(-number // side) * side


def cases(value: Index) -> Iterator[Index]:
    """Yields the indices without minima and maxima that an index can equal."""
    extremum = next((atom for atom in value.compounds if atom.form in ("min", "max")), None)
    if extremum is None:
        yield value
        return
    for operand in extremum.indices:
        yield from cases(value + (operand - of_atom(extremum)) * dict(value.terms)[extremum])


def is_multiple(value: Index, side: int) -> bool:
    """Tells whether an index is sure to be a multiple of a number."""
    return all((case % side).constant == 0 for case in cases(value))


def round_down(value: Index, side: int, ranges: Ranges) -> Index:
    """Returns where the tile that holds an index starts."""
    return value if is_multiple(value, side) else simplify(value // side * side, ranges)


def covering(start: Index, length: int, side: int, ranges: Ranges) -> tuple[Index, int]:
    """Returns the start and the length of whole tiles that hold a range."""
    before = 0 if is_multiple(start, side) else interval(simplify(start % side, ranges), ranges)[1]
    return round_down(start, side, ranges), round_up(int(before) + length, side)
