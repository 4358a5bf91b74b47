"""The order in which NumPy lays out a new array: that of its operands in memory, which it calls 'K'."""

from collections.abc import Sequence

from tilewright.arrays.movement import transpose
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.values import View, position, positions
from tilewright.ir.arguments import element_offset
from tilewright.ir.expr import Load
from tilewright.ir.index import ONE, ZERO, Index, index
from tilewright.ir.substitute import substitute

Order = Sequence[int]
"""An array's axes, from the one with the longest stride to the one with the shortest."""


def memory_order(builder: Builder, *operands: View) -> Order:
    """Returns the order of an elementwise result. An axis moves inwards only past those on which all operands agree."""
    rank = max(view.rank for view in operands)
    strides = [[0] * (rank - view.rank) + _strides(builder, view) for view in operands]
    order: list[int] = []
    for axis in reversed(range(rank)):
        place = 0
        for number, other in enumerate(order):
            votes = [own[other] > own[axis] for own in strides if own[other] and own[axis]]
            if votes and not all(votes):
                break
            place = number + 1 if votes else place
        order.insert(place, axis)
    return order


def _strides(builder: Builder, view: View) -> list[int]:
    """Returns the sizes of the strides that an array has in NumPy, at the expected sizes. One of length 1 has none."""
    offset = element_offset(view.value) if view.is_stored and isinstance(view.value, Load) else view.offset
    steps: Sequence[int | None] = [None]
    if offset is not None:
        offset = substitute(offset, {size.name: index(size.hint) for size in builder.sizes})
        steps = [offset.coefficient(str(own.name)) for own in positions(view.rank)]
    if None in steps:
        steps = range(view.rank, 0, -1)
    return [0 if extent == ONE else abs(step or 0) for step, extent in zip(steps, view.shape, strict=True)]


def offset_in(order: Order) -> Index:
    """Returns a formula that grows with the positions as the addresses of an array in this order do."""
    return sum((position(axis) * (1 << 8 * place) for place, axis in enumerate(reversed(order))), ZERO)


def from_order(stored: View, order: Order) -> View:
    """Undoes `transpose(view, order)`."""
    return transpose(stored, [list(order).index(axis) for axis in range(stored.rank)])
