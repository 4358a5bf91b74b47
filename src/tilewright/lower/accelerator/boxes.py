"""Classifying accesses by their shape, since an instruction works on a box (a rectangular part) of a buffer."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tilewright.ir.arguments import dense_strides
from tilewright.ir.bounds import ranges_of, simplify
from tilewright.ir.buffer import GLOBAL
from tilewright.ir.conditions import convex_parts, variable_bounds, without_division
from tilewright.ir.expr import Constraint, Load, Select, conjuncts, constant_value, is_affine
from tilewright.ir.index import ZERO, Expr, Index, greatest, has_data, in_quotients, index, least
from tilewright.ir.stmt import Axis, Store
from tilewright.ir.substitute import substitute


@dataclass(frozen=True)
class StridedIndex:
    """Describes an index that is `start + step * axis`, or just `start`."""

    start: Index
    axis: str | None = None
    step: int = 0


def rectangle(load: Load, names: Collection[str]) -> list[StridedIndex] | None:
    """Describes an access as a strided box over the variables `names`, or returns None if it is not one.

    In a box, each variable steps forward along at most one axis, which no other variable shares.
    """
    sides: list[StridedIndex] = []
    for value in load.indices:
        own = sorted(value.variables.intersection(names))
        step = value.coefficient(own[0]) or 0 if len(own) == 1 else 0
        if has_data(value) or (own and (step <= 0 or own[0] in (side.axis for side in sides))):
            return None
        sides.append(StridedIndex(value - index(own[0]) * step, own[0], step) if own else StridedIndex(value))
    return sides


@dataclass(frozen=True)
class BoxBounds:
    """Divides an instruction's conditions into guards, tighter bounds for the axes of its box, and a mask."""

    guards: tuple[Expr, ...]
    """The conditions that do not depend on the axes."""
    axes: tuple[Axis, ...]
    mask: tuple[Expr, ...]
    """The conditions that are neither guards nor bounds of a single axis."""


def box_bounds(axes: Sequence[Axis], conditions: Sequence[Expr]) -> BoxBounds:
    """Turns as many conditions as possible into bounds of the axes."""
    names = {axis.name for axis in axes}
    guards: list[Expr] = []
    mask: list[Expr] = []
    limits: dict[str, list[Index]] = {name: [] for name in names}
    for given in conjuncts(*map(convex_parts, conditions)):
        condition = without_division(given)
        own = sorted(given.variables & names)
        if isinstance(condition, Constraint) and len(own) == 1 and condition.index.coefficient(own[0]):
            limits[own[0]] += [condition.index, -condition.index] if condition.equality else [condition.index]
        else:
            (mask if own else guards).append(given)
    ends = [(axis, *variable_bounds(limits[axis.name], axis.name)) for axis in axes]
    cut = (Axis(axis.name, greatest(axis.start, *starts), least(axis.stop, *stops)) for axis, starts, stops in ends)
    return BoxBounds(tuple(guards), tuple(cut), tuple(mask))


def flat_offset(load: Load, axes: Sequence[Axis]) -> Index:
    """Returns the offset of an element in a dense buffer. A device's copy of an argument is always dense."""
    steps = zip(load.indices, dense_strides(load.buffer.shape), strict=True)
    return simplify(in_quotients(sum((value * stride for value, stride in steps), ZERO)), ranges_of(axes))


def padded_source(value: Expr) -> Load | None:
    """Returns the element that a value copies, or None if it computes something.

    The value may be a constant instead where a condition on indices says so, as in padding.
    """
    if isinstance(value, Select) and is_affine(value.condition):
        sides = [side for side in (value.then, value.otherwise) if constant_value(side) is None]
        return padded_source(sides[0]) if len(sides) == 1 else None
    return value if isinstance(value, Load) and not any(map(has_data, value.indices)) else None


def copy_needs(store: Store, axes: Sequence[Axis], conditions: Sequence[Expr]) -> frozenset[str] | None:
    """Returns the fields of `Copy` that a link's instruction needs for a store, or None if the store is not a copy."""
    if (source := padded_source(store.value)) is None or any(map(has_data, store.indices)):
        return None
    units = {axis.name: axis.start for axis in axes if axis.extent.constant == 1}
    names = [axis.name for axis in axes if axis.name not in units]
    ends = [substitute(end, units) for end in (source, store.target)]
    places = [[flat_offset(end, axes)] if end.buffer.memory == GLOBAL else end.indices for end in ends]
    is_even = all(value.coefficient(name) is not None for own in places for value in own for name in names)
    shapes = [rectangle(end, names) for end in ends]
    runs = [None if own is None else [(side.axis, side.step) for side in own if side.axis] for own in shapes]
    is_box = runs[0] is not None and runs[0] == runs[1] and all(step == 1 for _, step in runs[0])
    needs = {
        "strides": not is_box,
        "pads": source is not store.value,
        "windows": not is_even or bool(box_bounds(axes, [substitute(c, units) for c in conditions]).mask),
    }
    return frozenset(need for need, is_needed in needs.items() if is_needed)
