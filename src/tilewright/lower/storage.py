"""Decides where each element is stored. A temporary gets room only for what one of its private copies holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from tilewright.analysis.proofs import holds
from tilewright.ir.accesses import Access, accesses, by_buffer, program_context
from tilewright.ir.arguments import argument_strides, dense_strides
from tilewright.ir.bounds import simplify, size_ranges, symbolic_bound
from tilewright.ir.buffer import Buffer, coordinate
from tilewright.ir.expr import Load, can_fail, conjunction, in_range
from tilewright.ir.footprint import outer_ranges, span
from tilewright.ir.index import ONE, ZERO, Index, greatest, has_data
from tilewright.ir.node import contains, find, rewrite
from tilewright.ir.program import Program
from tilewright.ir.stmt import Block, Loop, Measure, Store
from tilewright.ir.substitute import substitute


@dataclass(frozen=True)
class Storage:
    """Maps the elements of a logical buffer to those of a physical one."""

    logical: Buffer
    buffer: Buffer
    """The physical buffer, with the stored extents as its shape, and with strides."""
    corner: tuple[Index, ...]
    """The stored coordinates of its first element, in terms of the loops around its declaration."""

    def element(self, indices: Sequence[Index]) -> Load:
        """Returns the physical element for some logical indices."""
        stored = stored_indices(self.logical, indices) if self.buffer.shape else ()
        return Load(self.buffer, tuple(value - first for value, first in zip(stored, self.corner, strict=True)))


@lru_cache(maxsize=1 << 10)
def offset_of(element: Load) -> Index:
    """Returns the position of an element in its physical buffer."""
    return sum(
        (value * stride for value, stride in zip(element.indices, element.buffer.strides or (), strict=True)), ZERO
    )


def displaced(element: Load, distance: Index) -> Load:
    """Returns the element that lies some distance further on in memory, through a flat view of the buffer."""
    flat = replace(element.buffer, shape=(element_count(element.buffer),), strides=(ONE,))
    return Load(flat, (offset_of(element) + distance,))


def element_count(buffer: Buffer) -> Index:
    """Returns the room that a physical temporary takes, in elements."""
    return buffer.shape[0] * buffer.strides[0] if buffer.strides else ONE


def stored_indices(buffer: Buffer, indices: Sequence[Index]) -> Sequence[Index]:
    """Applies a buffer's layout to some logical indices."""
    if not buffer.layout:
        return indices
    values = {str(coordinate(axis).name): value for axis, value in enumerate(indices)}
    return [substitute(value, values) for value in buffer.layout.indices]


def plan_storage(program: Program) -> dict[str, Storage]:
    """Chooses the storage of each buffer of a block program."""
    found = by_buffer(accesses(program.body, program_context(program)))
    plans = {}
    # A window cannot follow a size that changes while the temporary lives.
    whole = {buffer for loop in find(Loop, program) if contains(Measure, loop) for buffer in loop.temporaries}
    for name, buffer in program.buffers.items():
        if buffer in program.arguments:
            plans[name] = Storage(
                buffer, replace(buffer, strides=argument_strides(buffer)), (ZERO,) * len(buffer.shape)
            )
            continue
        lengths = enumerate(stored_shape(program, buffer))
        own = found.get(name, [])
        windows = [(ZERO, length) if buffer in whole else _window(own, axis, length) for axis, length in lengths]
        shape = tuple(simplify(greatest(extent, 0), size_ranges(program)) for _, extent in windows)
        if all(extent == ONE for extent in shape) and not any(can_fail(*a.indices) for a in own):
            shape = ()
            windows = []
        stored = Buffer(name, buffer.dtype, shape, buffer.memory, strides=dense_strides(shape, buffer.alignment))
        stored = replace(stored, swizzle=buffer.swizzle if shape else 0, stages=buffer.stages)
        plans[name] = Storage(buffer, stored, tuple(first for first, _ in windows))
    return plans


def stored_shape(program: Program, buffer: Buffer) -> Sequence[Index]:
    """Returns the extents of a buffer's stored axes."""
    if not buffer.layout:
        return buffer.shape
    box = {str(coordinate(axis).name): (ZERO, extent - 1) for axis, extent in enumerate(buffer.shape)}
    tops = [symbolic_bound(value, box, size_ranges(program), True) for value in buffer.layout.indices]
    return [(top or ZERO) + 1 for top in tops]


def _window(found: Sequence[Access], axis: int, length: Index) -> tuple[Index, Index]:
    """Returns the first coordinate and the extent of what one private copy holds along a stored axis."""
    if not found:
        return ZERO, ZERO
    values = [(access, stored_indices(access.buffer, access.indices)[axis]) for access in found]
    if not found[0].private_axes or any(has_data(value) for _, value in values):
        return ZERO, length
    outer = outer_ranges(found[0])
    written = [(value, access.context.ranges) for access, value in values if access.write]
    window = span(written or [(value, access.context.ranges) for access, value in values], outer, length)
    if window.extent != length and not all(
        holds(
            conjunction(in_range(value, window.low, window.low + window.extent)), a.context.ranges, a.context.conditions
        )
        for a, value in values
        if not a.write
    ):
        window = span([(value, access.context.ranges) for access, value in values], outer, length)
    return (ZERO, length) if window.extent == length or has_data(window.low) else (window.low, window.extent)


def physical(program: Program, storage: Mapping[str, Storage]) -> Program:
    """Rewrites each access and declaration of a flat program in terms of its storage."""

    def visit(node: Any) -> Any:
        if isinstance(node, Load | Store):
            element = storage[node.buffer.name].element(node.indices)
            return replace(node, buffer=element.buffer, indices=element.indices)
        if isinstance(node, Program | Loop | Block) and node.temporaries:
            return replace(node, temporaries=tuple(storage[buffer.name].buffer for buffer in node.temporaries))
        return node

    return rewrite(program, visit)
