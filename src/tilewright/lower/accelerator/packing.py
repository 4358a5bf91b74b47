"""Stores frozen arrays tile by tile, so that each copy from one reads a single contiguous run."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright.ir.arguments import Array
from tilewright.ir.expr import Load
from tilewright.ir.index import ZERO, Index, index
from tilewright.ir.node import find, rewrite
from tilewright.ir.program import ArrayParameter, Program
from tilewright.ir.stmt import Stmt, read_by
from tilewright.ir.substitute import replace_accesses
from tilewright.lower.accelerator.boxes import rectangle
from tilewright.lower.accelerator.nodes import Instruction


@dataclass(frozen=True)
class Tiling:
    """Describes a packed array. Its leading axes count the tiles, and the others lie within one."""

    shape: tuple[int, ...]
    """The shape before packing."""
    tile: tuple[int, ...]
    order: tuple[int, ...]
    """The order of the axes within a tile."""

    @property
    def counts(self) -> dict[int, int]:
        """Returns the number of tiles along each axis that has several."""
        pairs = enumerate(zip(self.shape, self.tile, strict=True))
        return {axis: -(-extent // side) for axis, (extent, side) in pairs if side < extent}

    @property
    def packed_shape(self) -> tuple[int, ...]:
        return (*self.counts.values(), *(self.tile[axis] for axis in self.order))

    def pack(self, array: Array) -> Array:
        """Returns a packed copy of an array. Zeros fill up the partial tiles."""
        parts = [(self.counts.get(axis, 1), side) for axis, side in enumerate(self.tile)]
        whole = np.zeros(list(map(math.prod, parts)), array.dtype)
        whole[tuple(map(slice, self.shape))] = array
        axes = *range(0, 2 * len(parts), 2), *(2 * axis + 1 for axis in self.order)
        tiles = whole.reshape([n for part in parts for n in part]).transpose(axes)
        return np.ascontiguousarray(tiles).reshape(self.packed_shape)


Tilings = Mapping[str, Tiling]
"""How the frozen arrays of a lowered program are packed. Any other array stays as it is."""


def pack_frozen(program: Program, frozen: Collection[str]) -> tuple[Program, Tilings]:
    """Makes a lowered program read packed copies of those frozen arrays that it reads only in whole tiles."""
    tilings = {}
    read_otherwise = read_by(rewrite(program, lambda node: () if isinstance(node, Instruction) else node))
    for name in sorted(set(frozen) - read_otherwise):
        copies = [node for node in find(Instruction, program) if name in read_by(node)]
        if copies and (tiling := _tiling(copies)):
            tilings[name] = tiling
            program = _with_packed(program, name, tiling)
    return program, tilings


def _source(copy: Instruction) -> Load:
    return find(Load, copy.store.value)[0]


def _tiling(copies: Sequence[Instruction]) -> Tiling | None:
    """Returns the tiles that some copies read, unless those overlap or are contiguous already."""
    shape = tuple(extent.offset for extent in _source(copies[0]).buffer.shape)
    boxes = [rectangle(_source(copy), copy.names) for copy in copies]
    tile = [1] * len(shape)
    starts = []
    for copy, box in zip(copies, boxes, strict=True):
        if box is None or any(side.step > 1 for side in box):
            return None
        extents = {axis.name: axis.extent.offset for axis in copy.axes}
        for axis, side in enumerate(box):
            tile[axis] = max(tile[axis], min(extents[side.axis], shape[axis]) if side.axis else 1)
            starts.append((axis, side.start))
    if 0 in shape or any(tile[axis] < shape[axis] and start % tile[axis] != ZERO for axis, start in starts):
        return None
    order = _order_of_target(copies[0])
    if any(_order_of_target(copy) != order for copy in copies):
        return None
    first = next((axis for axis, side in enumerate(tile) if side > 1), len(tile))
    is_contiguous = tuple(tile[first + 1 :]) == shape[first + 1 :] and list(order) == sorted(order)
    return None if is_contiguous else Tiling(shape, tuple(tile), order)


def _order_of_target(copy: Instruction) -> tuple[int, ...]:
    """Orders the axes along which a copy reads as it writes them. The other axes keep their places."""
    places = {name: n for n, at in enumerate(copy.store.indices) for name in at.variables.intersection(copy.names)}
    indices = _source(copy).indices
    moving = {axis: places[name] for axis, at in enumerate(indices) for name in at.variables & places.keys()}
    ordered = iter(sorted(moving, key=moving.__getitem__))
    return tuple(next(ordered) if axis in moving else axis for axis in range(len(indices)))


def _with_packed(program: Program, name: str, tiling: Tiling) -> Program:
    packed = replace(program.buffers[name], shape=tuple(map(index, tiling.packed_shape)), strides=None)

    def visit(node: Stmt) -> Stmt:
        if not isinstance(node, Instruction):
            return node

        def element(at: tuple[Index, ...]) -> Load:
            within = [value.part(node.names) if axis in tiling.counts else value for axis, value in enumerate(at)]
            tiles = ((at[axis] - within[axis]) // tiling.tile[axis] for axis in tiling.counts)
            return Load(packed, (*tiles, *(within[axis] for axis in tiling.order)))

        return replace_accesses(node, name, element)

    parameters = tuple(ArrayParameter(name, packed) if own.name == name else own for own in program.parameters)
    return replace(rewrite(program, visit), parameters=parameters)
