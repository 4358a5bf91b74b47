"""Gives each element of a lowered accelerator program its place in a memory."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.ir.arguments import dense_strides
from tilewright.ir.buffer import GLOBAL, Buffer
from tilewright.ir.expr import Load
from tilewright.ir.index import ONE, ZERO, Index, index
from tilewright.ir.node import N, find, rewrite
from tilewright.ir.program import Program
from tilewright.ir.stmt import Store, read_by
from tilewright.lower.accelerator.boxes import padded_source
from tilewright.lower.accelerator.nodes import Allocation, Instruction
from tilewright.lower.accelerator.packing import Tiling
from tilewright.lower.accelerator.three_address import SCRATCH
from tilewright.targets.accelerator import Accelerator, Memory


def tiling_in(memory: Memory, buffer: Buffer) -> Tiling:
    """Returns the packing that stores an array as a memory would."""
    tile = memory.tile(buffer.dtype.itemsize)
    shape = _tiled_shape(tile, buffer.shape)
    *outer, down, across, row, column = map(Tiling.position, range(len(shape)))
    element = *outer, down * tile[0] + row, across * tile[1] + column
    return Tiling(shape, Load(replace(buffer, shape=(ONE, ONE, *buffer.shape), strides=None), element))


def _tiled_shape(tile: tuple[int, int], shape: Sequence[Index]) -> tuple[int, ...]:
    """Returns the shape in which a buffer is stored, which is taken to have two more leading axes of length 1."""
    *outer, rows, columns = 1, 1, *(extent.offset for extent in shape)
    return *outer, -(-rows // tile[0]), -(-columns // tile[1]), *tile


def memories_of_frozen(program: Program, frozen: Collection[str], target: Accelerator) -> dict[str, Memory]:
    """Finds the frozen arrays that are best stored in the tiles of the one memory to which links copy them."""
    found = {}
    read_otherwise = read_by(rewrite(program, lambda node: () if isinstance(node, Instruction) else node))
    for buffer in (own for own in program.arguments if own.name in frozen and own.name not in read_otherwise):
        copies = [node for node in find(Instruction, program) if buffer.name in read_by(node)]
        memories = {target.memory(copy.store.buffer.memory) for copy in copies}
        if len(memories) == 1 and (memory := memories.pop()).rows > 1 and all(map(_keeps_last_axes, copies)):
            found[buffer.name] = memory
    return found


def _keeps_last_axes(copy: Instruction) -> bool:
    ends = padded_source(copy.store.value), copy.store.target
    source, target = (end and [value.part(copy.names) for value in end.indices[-2:]] for end in ends)
    return source == target


def _tiled_offset(tile: tuple[int, int], shape: Sequence[Index], indices: Sequence[Index]) -> Index:
    stored = _tiled_shape(tile, shape)
    *outer, row, column = ZERO, ZERO, *indices
    sides = zip((row, column), tile, stored[-4:-2], strict=True)
    tiles, within = zip(*((at // side, at % side) if n > 1 else (ZERO, at) for at, side, n in sides), strict=True)
    return _offset((*outer, *tiles, *within), dense_strides(tuple(map(index, stored))))


def _offset(indices: Iterable[Index], strides: Iterable[Index]) -> Index:
    return sum((value * stride for value, stride in zip(indices, strides, strict=True)), ZERO)


@dataclass(frozen=True)
class Addresses:
    """Rewrites accesses to have one index, which counts elements.

    On the chip it counts from the start of the memory. In the main memory it counts from the start of the buffer.
    """

    target: Accelerator
    tiled: Mapping[str, Memory]
    """For each array in the main memory that is stored in tiles, the memory whose tiles these are."""
    rooms: Sequence[Allocation] = ()

    def flat(self, root: N) -> N:
        """Rewrites all accesses in a piece of IR."""

        def visit(node: N) -> N:
            if not isinstance(node, Load | Store):
                return node
            buffer = node.buffer
            flat = Buffer(buffer.name, buffer.dtype, (ONE,), buffer.memory, strides=(ONE,))
            return replace(node, buffer=flat, indices=(self._position(buffer, node.indices),))

        return rewrite(root, visit)

    def _position(self, buffer: Buffer, indices: Sequence[Index]) -> Index:
        size = buffer.dtype.itemsize
        if buffer.name in self.tiled:
            return _tiled_offset(self.tiled[buffer.name].tile(size), buffer.shape, indices)
        room = next((room for room in self.rooms if room.buffer.name == buffer.name), None)
        if room is None or buffer.memory == GLOBAL:
            return _offset(indices, buffer.strides or dense_strides(buffer.shape))
        start = index(room.address // size)
        if buffer.name.startswith(SCRATCH):
            return start + _offset(indices, dense_strides(buffer.shape))
        within = _tiled_offset(self.target.memory(buffer.memory).tile(size), buffer.shape[1:], indices[1:])
        return start + indices[0] * (room.size // room.copies // size) + within
