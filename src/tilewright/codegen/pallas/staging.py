"""Makes a program's copies safe for DMAs, which move whole tiles.

The printer widens each copy to the tiles that it touches. That is wrong if its two ends lie differently in their tiles,
or if it would overwrite neighbours that are still needed. Such a copy goes through a staging buffer that is tiled like
the array in HBM, and the vector unit moves the elements the rest of the way.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

from tilewright.codegen.pallas.layout import TileLayout, cases, covering, is_multiple
from tilewright.ir.bounds import Ranges, ranges_of
from tilewright.ir.buffer import GLOBAL, Buffer
from tilewright.ir.expr import Load
from tilewright.ir.index import ONE, ZERO, Index, index
from tilewright.ir.names import Names
from tilewright.ir.stmt import Body, If, Loop, Stmt, Store, touched_by
from tilewright.lower.accelerator.boxes import StridedIndex, box_bounds, rectangle
from tilewright.lower.accelerator.nodes import CoreTasks, Instruction
from tilewright.targets.accelerator import Accelerator, Link


def ends_of(copy: Instruction) -> tuple[Load, Load]:
    """Returns a copy's element in HBM, and the one in VMEM."""
    source, target = copy.store.value, copy.store.target
    assert isinstance(source, Load)
    return (source, target) if source.buffer.memory == GLOBAL else (target, source)


def sides_of(node: Instruction, load: Load) -> list[StridedIndex]:
    """Returns how each index of an element moves with an instruction's box."""
    sides = rectangle(load, node.names)
    assert sides is not None
    return sides


def copied_ranges(copy: Instruction, end: Load) -> list[tuple[Index, Index]]:
    """Returns the start and the stop of a copy along each axis of one of its ends."""
    ranges = {axis.name: (axis.start, axis.stop) for axis in box_bounds(copy.axes, copy.conditions).axes}
    pairs = ((side.start, ranges[side.axis] if side.axis else (ZERO, ONE)) for side in sides_of(copy, end))
    return [(origin + start, origin + stop) for origin, (start, stop) in pairs]


class CopyStager:
    """Stages the copies that need it. `declared` gives the variables of the loops around each buffer's declaration."""

    def __init__(
        self, target: Accelerator, layout: TileLayout, names: Names, declared: Mapping[str, Collection[str]]
    ) -> None:
        self.target, self.layout, self.names, self.declared = target, layout, names, declared
        self.touched: set[str] = set()
        """The buffers that the statements so far use."""

    def body(self, body: Body, ranges: Ranges) -> Body:
        """Rewrites some statements, given the ranges of the loops around them."""
        return tuple(new for node in body for new in self._statement(node, ranges))

    def _statement(self, node: Stmt, ranges: Ranges) -> Body:
        match node:
            case CoreTasks(axes, body) | Loop(axes, body):
                return (replace(node, body=self.body(body, {**ranges, **ranges_of(axes)})),)
            case If(_, then):
                return (replace(node, then=self.body(then, ranges)),)
        assert isinstance(node, Instruction)
        if any(axis.extent.offset <= 0 for axis in node.axes):
            return ()
        found = self._copy(node, ranges) if isinstance(node.place, Link) else (node,)
        self.touched |= touched_by(node)
        return found

    def _copy(self, copy: Instruction, ranges: Ranges) -> Body:
        far, near = ends_of(copy)
        name, is_fetch = near.buffer.name, near == copy.store.target
        is_empty = is_fetch and name not in self.touched and all(loop in self.declared[name] for loop in ranges)
        spares_neighbours = is_empty or self._fills_tiles(copy)
        if spares_neighbours and self._is_tiled_alike(copy):
            return (copy,)
        staged = self._staging_element(copy, near.indices[0] if is_fetch else ZERO, ranges)
        fetch = self._moving(copy, far, staged)
        if is_fetch:
            move = self._moving(copy, staged, near)
            return fetch, replace(move, conditions=()) if is_empty else move
        sending = self._moving(copy, near, staged), self._moving(copy, staged, far)
        return sending if spares_neighbours else (fetch, *sending)

    def _fills_tiles(self, copy: Instruction) -> bool:
        """Tells whether a copy writes all of each tile that it touches, apart from the padding."""
        target = copy.store.target
        axes = zip(copied_ranges(copy, target), self.layout.tile(target.buffer), target.buffer.shape, strict=True)
        return all(
            is_multiple(start, side) and all(is_multiple(end, side) or end == extent for end in cases(stop))
            for (start, stop), side, extent in axes
        )

    def _is_tiled_alike(self, copy: Instruction) -> bool:
        """Tells whether each element has the same place in a tile at both ends of a copy."""
        far, near = ends_of(copy)
        tile = self.layout.tile(far.buffer)[-2:]
        pairs = zip(sides_of(copy, far)[-2:], sides_of(copy, near)[-2:], tile, strict=True)
        return tile == self.layout.tile(near.buffer)[-2:] and all(
            one.axis == other.axis and is_multiple(one.start - other.start, side) for one, other, side in pairs
        )

    def _staging_element(self, copy: Instruction, slot: Index, ranges: Ranges) -> Load:
        """Makes a staging buffer, and returns the element that stands for the one in HBM."""
        far, near = ends_of(copy)
        extents = {axis.name: axis.extent.offset for axis in copy.axes}
        shape, at = [near.buffer.shape[0] if slot.variables else ONE], [slot]
        for value, own, side in zip(far.indices, sides_of(copy, far), self.layout.tile(far.buffer), strict=True):
            start, length = covering(own.start, extents[own.axis] if own.axis else 1, side, ranges)
            shape.append(index(length))
            at.append(value - start)
        name = self.names.value(f"{far.buffer.name}_staged")
        return Load(Buffer(name, far.dtype, tuple(shape), near.buffer.memory), tuple(at))

    def _moving(self, copy: Instruction, source: Load, target: Load) -> Instruction:
        """Returns a copy over the same box, on the link between two elements or else on the vector unit."""
        place = self.target.link(source.buffer.memory, target.buffer.memory) or self.target.vector
        return replace(copy, place=place, body=(Store(target.buffer, target.indices, source),))
