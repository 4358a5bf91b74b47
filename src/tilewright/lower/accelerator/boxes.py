"""The shapes of access that instructions can make."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tilewright.ir.bounds import ranges_of, simplify
from tilewright.ir.buffer import GLOBAL
from tilewright.ir.calls import dense_strides
from tilewright.ir.expr import Constraint, Load, Select, conjuncts, constant_value, is_affine
from tilewright.ir.index import ZERO, Expr, Index, greatest, has_data, in_quotients, index, least
from tilewright.ir.nests import convex_parts, variable_bounds, without_division
from tilewright.ir.stmt import Axis, Store
from tilewright.ir.substitute import substitute


@dataclass(frozen=True)
class Side:
    """An index that is `start + step * axis`, or just `start`."""

    start: Index
    axis: str | None = None
    step: int = 0


def rectangle(load: Load, names: Collection[str]) -> list[Side] | None:
    """None unless each of these variables steps forward along at most one axis, which it has to itself."""
    sides: list[Side] = []
    for value in load.indices:
        own = sorted(value.variables.intersection(names))
        step = value.coefficient(own[0]) or 0 if len(own) == 1 else 0
        if has_data(value) or (own and (step <= 0 or own[0] in (side.axis for side in sides))):
            return None
        sides.append(Side(value - index(own[0]) * step, own[0], step) if own else Side(value))
    return sides


@dataclass(frozen=True)
class Bounds:
    """Conditions, as far as they only shorten a box."""

    guards: tuple[Expr, ...]
    """Those that do not depend on its axes."""
    axes: tuple[Axis, ...]
    mask: tuple[Expr, ...]
    """All others."""


def bounds_of(axes: Sequence[Axis], conditions: Sequence[Expr]) -> Bounds:
    names, guards, mask = {axis.name for axis in axes}, list[Expr](), list[Expr]()
    limits: dict[str, list[Index]] = {name: [] for name in names}
    for given in conjuncts(*map(convex_parts, conditions)):
        condition, own = without_division(given), sorted(given.variables & names)
        if isinstance(condition, Constraint) and len(own) == 1 and condition.index.coefficient(own[0]):
            limits[own[0]] += [condition.index, -condition.index][: 1 + condition.equality]
        else:
            (mask if own else guards).append(given)
    ends = [(axis, *variable_bounds(limits[axis.name], axis.name)) for axis in axes]
    cut = (Axis(axis.name, greatest(axis.start, *starts), least(axis.stop, *stops)) for axis, starts, stops in ends)
    return Bounds(tuple(guards), tuple(cut), tuple(mask))


def position(load: Load, axes: Sequence[Axis]) -> Index:
    """In a dense buffer. A device's copy of an argument is one."""
    steps = zip(load.indices, dense_strides(load.buffer.shape), strict=True)
    return simplify(in_quotients(sum((value * stride for value, stride in steps), ZERO)), ranges_of(axes))


def padded_source(value: Expr) -> Load | None:
    """The element that a value is, except where a condition on indices makes it a constant."""
    if isinstance(value, Select) and is_affine(value.condition):
        sides = [side for side in (value.then, value.otherwise) if constant_value(side) is None]
        return padded_source(sides[0]) if len(sides) == 1 else None
    return value if isinstance(value, Load) and not any(map(has_data, value.indices)) else None


def copy_needs(store: Store, axes: Sequence[Axis], conditions: Sequence[Expr]) -> frozenset[str] | None:
    """What a link's instruction must be able to do, by the fields of `Copy`. None if the store computes."""
    if (source := padded_source(store.value)) is None or any(map(has_data, store.indices)):
        return None
    units = {axis.name: axis.start for axis in axes if axis.extent.constant == 1}
    names, ends = [a.name for a in axes if a.name not in units], [substitute(n, units) for n in (source, store.target)]
    places = [[position(end, axes)] if end.buffer.memory == GLOBAL else end.indices for end in ends]
    is_even = all(value.coefficient(name) is not None for own in places for value in own for name in names)
    shapes = [rectangle(end, names) for end in ends]
    runs = [None if own is None else [(side.axis, side.step) for side in own if side.axis] for own in shapes]
    is_box = runs[0] is not None and runs[0] == runs[1] and all(step == 1 for _, step in runs[0])
    needs = {
        "strides": not is_box,
        "pads": source is not store.value,
        "windows": not is_even or bool(bounds_of(axes, [substitute(c, units) for c in conditions]).mask),
    }
    return frozenset(need for need, is_needed in needs.items() if is_needed)
