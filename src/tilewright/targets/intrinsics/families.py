"""Describes families of instructions that differ in size, from which the scheduler picks one."""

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
from tilewright.targets.base import Core

_LATENCY_MARGIN = 1.15
"""A tile whose accumulators only just cover the latency stalls whenever a load is late."""
_LOAD_INTERFERENCE = 1 / 6
"""The share of a load's time that is lost even when the arithmetic should hide it."""


@dataclass(frozen=True, eq=False)
class Member:
    """Describes one size of an instruction."""

    extents: Mapping[str, int]
    """The extents of the loops of the family's meaning."""
    cycles: float
    """The estimated time of one call in a steady stream of them."""
    make: Callable[[], Intrinsic] | None
    """None if there is no code: the block's own loops are unrolled and vectorized instead."""


@dataclass(frozen=True, eq=False)
class Family:
    """Holds the instructions whose meanings differ only in the extents of their loops."""

    sample: Intrinsic
    """A member in whose meaning no loop has the extent 1, unless all of them have."""
    members: Sequence[Member]

    @property
    def stem(self) -> str:
        """Returns the name without the sizes."""
        return re.sub(r"_\d+x\d+x.*", "", self.sample.name)


def tile_shapes(registers: int, spare: int) -> list[tuple[int, int]]:
    """Lists the (rows, vectors in a row) of the tiles that fit the registers, beside one row and `spare` others."""
    return [
        (rows, vectors)
        for vectors in range(1, registers // 2 + 1)
        for rows in range(1, registers // 2 + 1)
        if rows * vectors + (vectors if rows > 1 else 1) + spare <= registers
    ]


def tile_cycles(core: Core, rows: int, vectors: int, operations: float = 1, loads: int | None = None) -> float:
    """Estimates one step of a register tile, with so many instructions for each accumulator.

    It is bound by the arithmetic, by the loads, by the instructions that a core can start, or by their latency.
    """
    arithmetic = rows * vectors * operations
    loads = rows + vectors if loads is None else loads
    bound = max(
        arithmetic / core.arithmetic_ports,
        loads / core.load_ports,
        (arithmetic + loads) / core.issue_width,
        core.latency * _LATENCY_MARGIN,
    )
    return bound + _LOAD_INTERFERENCE * loads / core.load_ports


def meaning(
    name: str, extents: Mapping[str, int], arrays: Mapping[str, tuple[DType, str]], value: Callable[..., Expr]
) -> Program:
    """Builds loops around one store to the last array. Each array has a type and one-letter loops that index it."""
    elements = [
        Load(Buffer(array, dtype, tuple(index(extents[axis]) for axis in axes)), tuple(map(index, axes)))
        for array, (dtype, axes) in arrays.items()
    ]
    store = Store(elements[-1].buffer, elements[-1].indices, value(*elements))
    parameters = tuple(ArrayParameter(element.buffer.name, element.buffer) for element in elements)
    return Program(name, parameters, nest([Axis(axis, ZERO, index(n)) for axis, n in extents.items()], store))
