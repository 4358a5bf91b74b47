"""Families of instructions, from which the scheduler picks a size."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tilewright.ir.buffer import Buffer
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Load
from tilewright.ir.index import ZERO, Expr, index
from tilewright.ir.intrinsic import Intrinsic
from tilewright.ir.nests import nest
from tilewright.ir.program import ArrayParameter, Program
from tilewright.ir.stmt import Axis, Store

UNITS = 2
"""Vector multiply-adds, and loads, that a core starts in a cycle."""

_LATENCY = 4.6
"""Four cycles on most cores, but a tile that only just covers them stalls on every hiccup."""


@dataclass(frozen=True, eq=False)
class Member:
    extents: Mapping[str, int]
    """Of the loops of the family's meaning."""
    cycles: float
    """The estimated time of one call in a steady stream of them."""
    make: Callable[[], Intrinsic] | None
    """None if there is no code: the block's own loops are unrolled and vectorized instead."""


@dataclass(frozen=True, eq=False)
class Family:
    """Instructions whose meanings differ only in the extents of their loops."""

    sample: Intrinsic
    """One in whose meaning no loop has the extent 1, unless all of them have."""
    members: Sequence[Member]

    @property
    def stem(self) -> str:
        """The name without the sizes."""
        return re.sub(r"_\d+x\d+x.*", "", self.sample.name)


def tile_shapes(registers: int, spare: int) -> list[tuple[int, int]]:
    """The rows and the vectors in a row of each tile whose accumulators fit beside one row and `spare` others."""
    return [
        (rows, vectors)
        for vectors in range(1, registers // 2 + 1)
        for rows in range(1, registers // 2 + 1)
        if rows * vectors + (vectors if rows > 1 else 1) + spare <= registers
    ]


def tile_cycles(rows: int, vectors: int, operations: float = 1, loads: int | None = None) -> float:
    """Bound by the arithmetic for each accumulator, by the loads, or by the latency of one accumulator's chain."""
    loads = rows + vectors if loads is None else loads
    return max(rows * vectors * operations / UNITS, loads / UNITS, _LATENCY) + (loads + vectors) / 16


def meaning(
    name: str, extents: Mapping[str, int], arrays: Mapping[str, tuple[DType, str]], value: Callable[..., Expr]
) -> Program:
    """Loops around one store to the last array. Each array has a type and the one-letter loops that index it."""
    elements = [
        Load(Buffer(array, dtype, tuple(index(extents[axis]) for axis in axes)), tuple(map(index, axes)))
        for array, (dtype, axes) in arrays.items()
    ]
    store = Store(elements[-1].buffer, elements[-1].indices, value(*elements))
    parameters = tuple(ArrayParameter(element.buffer.name, element.buffer) for element in elements)
    return Program(name, parameters, nest([Axis(axis, ZERO, index(n)) for axis, n in extents.items()], store))
