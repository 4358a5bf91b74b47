"""Executing one instruction with NumPy, for its whole box at once."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np

from tilewright.ir.arguments import Array
from tilewright.ir.buffer import Buffer
from tilewright.ir.evaluator import Evaluator, Points, value_at
from tilewright.ir.expr import Fold, Junction, Load, Op, Select, conjunction, constant_value, is_affine
from tilewright.ir.index import Expr, evaluate
from tilewright.ir.node import find
from tilewright.ir.operators import OPERATORS, reducing_ufunc
from tilewright.ir.reductions import Reduction, reduction_of
from tilewright.lower.accelerator.boxes import BoxBounds, StridedIndex, box_bounds, rectangle
from tilewright.lower.accelerator.nodes import Instruction
from tilewright.lower.accelerator.three_address import SCRATCH
from tilewright.simulate.pipes.memory import AcceleratorFault, Key, LogicalTime, TrackedBuffer


@dataclass(frozen=True)
class _Operand:
    """Holds what is the same about an access in all runs of its instruction."""

    varies: list[bool]
    """Whether it moves along each axis of the instruction's box."""
    sides: list[StridedIndex] | None
    """Its subscripts, if they make a box."""
    order: list[int]
    """The axes of that box, in the order of the instruction's."""


@dataclass(frozen=True)
class Decoded:
    """Holds what is the same in all runs of an instruction."""

    bounds: BoxBounds
    reduced: tuple[int, ...]
    """The axes of the box along which it reduces."""
    reduction: Reduction | None
    operands: dict[Load, _Operand]
    cycles: dict[tuple[int, ...], int] = field(default_factory=dict)
    """Its time for those extents of its box that it has had."""


def decode(node: Instruction) -> Decoded:
    """Prepares an instruction for running."""
    store, names = node.store, node.names
    operands = {}
    for load in store.target, *find(Load, store.value):
        sides = rectangle(load, names)
        order = np.argsort([names.index(side.axis) for side in sides or () if side.axis]).tolist()
        operands[load] = _Operand([name in load.variables for name in names], sides, order)
    reduced = tuple(n for n, name in enumerate(names) if name not in store.target.variables)
    reduction = None if find(Fold, store) else reduction_of(store)
    return Decoded(box_bounds(node.axes, node.conditions), reduced, reduction, operands)


@dataclass
class _Selection:
    """Maps some elements of a buffer to their places in an instruction's box."""

    key: Key
    shape: tuple[int, ...]
    """The box's shape, with 1 for the axes along which the element stays the same."""
    order: list[int] | None = None
    """For a view, its axes in the box's order."""
    lengths: Sequence[int] = ()
    """The extents of those axes."""
    mask: Array | None = None

    def spread(self, values: Array) -> Array:
        if self.mask is not None:
            whole = np.zeros(self.shape, values.dtype)
            whole[self.mask] = values
            return whole
        return (values if self.order is None else values.transpose(self.order)).reshape(self.shape)

    def gathered(self, values: Array) -> Array:
        whole = values if values.shape == self.shape else np.broadcast_to(values, self.shape)
        if self.order is None:
            return whole if self.mask is None else np.asarray(whole[self.mask])
        return whole.reshape(self.lengths).transpose([self.order.index(n) for n in range(len(self.order))])


class _Points(dict[str, Any]):
    """Gives the variables around an instruction their numbers, and each axis of its box an array when one is needed."""

    def __init__(self, values: Mapping[str, int], ranges: Mapping[str, range]) -> None:
        super().__init__(values)
        self._ranges = ranges

    def __missing__(self, name: str) -> Array:
        own = self._ranges[name]
        self[name] = np.arange(own.start, own.stop).reshape([-1 if other == name else 1 for other in self._ranges])
        return np.asarray(self[name])


class Execution(Evaluator):
    """Executes one instruction. `extents` are those of its box under its conditions; `loaded` counts the bytes read."""

    def __init__(
        self,
        node: Instruction,
        decoded: Decoded,
        values: Mapping[str, int],
        storage: Mapping[str, TrackedBuffer],
        now: LogicalTime,
    ) -> None:
        self.node, self._decoded, self._values, self._storage, self._now = node, decoded, values, storage, now
        self.loaded = 0
        self._ranges = {a.name: range(evaluate(a.start, values), evaluate(a.stop, values)) for a in decoded.bounds.axes}
        self.extents = tuple(map(len, self._ranges.values()))
        self._grid = _Points(values, self._ranges)

    @property
    def is_empty(self) -> bool:
        return not all(self.extents) or not all(value_at(guard, self._values) for guard in self._decoded.bounds.guards)

    def run(self) -> None:
        """Computes the instruction's values, reduces them if it is a reduction, and stores them."""
        store, decoded = self.node.store, self._decoded
        mask = None
        if decoded.bounds.mask:
            mask = self._shaped(value_at(conjunction(decoded.bounds.mask), self._grid))
        if decoded.reduced and (reduction := decoded.reduction):
            total = self._folded(reduction, decoded.reduced, mask)
            value = OPERATORS[reduction.combiner].meaning(self._value(store.target, mask), total)
        else:
            value = self._value(store.value, mask)
        selection = self._selected(store.target, mask)
        self._buffer(store.buffer).write(selection.key, selection.gathered(self._shaped(value)), self._now)

    def _buffer(self, buffer: Buffer) -> TrackedBuffer:
        """Returns a buffer's storage. Each instruction gives a scratch buffer a shape of its own."""
        storage = self._storage[buffer.name]
        return storage.viewed_as(buffer.shape) if buffer.name.startswith(SCRATCH) else storage

    def _shaped(self, values: Any) -> Array:
        array = np.asarray(values)
        return array if array.ndim else array.reshape((1,) * len(self.extents))

    def _folded(self, reduction: Reduction, reduced: tuple[int, ...], mask: Array | None) -> Array:
        term = reduction.term
        everything = range(len(self.extents))
        shape = [1 if n in reduced else extent for n, extent in enumerate(self.extents)]
        if mask is None and reduction.family == "add" and isinstance(term, Op) and term.name == "mul":
            factors = [self._value(factor, None) for factor in term.operands]
            if np.broadcast_shapes(*(factor.shape for factor in factors)) == self.extents:
                parts = (part for f in factors for part in (f.squeeze(), [n for n in everything if f.shape[n] != 1]))
                kept = [n for n in everything if shape[n] != 1]
                return np.asarray(np.einsum(*parts, kept, optimize=True)).reshape(shape)
        terms = np.broadcast_to(self._value(term, mask), self.extents)
        if mask is not None:
            terms = np.where(mask, terms, term.dtype.type(constant_value(reduction.identity)))
        fold = reducing_ufunc(reduction.family)
        return np.asarray(fold.reduce(terms, reduced, term.dtype, keepdims=True, initial=None))

    def _value(self, value: Expr, mask: Array | None) -> Array:
        return self._shaped(self.value(value, self._grid, mask))

    def value(self, expr: Expr, points: Points, active: Any = None) -> Any:
        """Evaluates an expression, which for an instruction with an epilogue has the reduction inside it."""
        if isinstance(expr, Fold):
            return self._folded(Reduction(expr.combiner, expr.term), self._decoded.reduced, active)
        return super().value(expr, points, active)

    def load(self, load: Load, points: Points, active: Any) -> Any:
        """Reads the elements of a load where `active` holds, and counts their bytes."""
        selection = self._selected(load, active)
        found = selection.spread(self._buffer(load.buffer).read(selection.key, self._now))
        count = self.points if active is None else int(np.count_nonzero(active)) * self.points // np.size(active)
        self.loaded += count * load.dtype.itemsize
        return found

    def short_circuits(self, expr: Select | Junction) -> bool:
        """Tells whether a condition masks loads, as one on indices does. For one on data, both sides are read."""
        return isinstance(expr, Select) and is_affine(expr.condition)

    def _selected(self, load: Load, mask: Array | None) -> _Selection:
        own = self._decoded.operands[load]
        room = self._buffer(load.buffer).data.shape
        shape = tuple([extent if varies else 1 for extent, varies in zip(self.extents, own.varies, strict=True)])
        if mask is not None and mask.all():
            mask = None
        if mask is None and own.sides is not None:
            return _Selection(self._view(load, own.sides, room), shape, own.order, list(compress(shape, own.varies)))
        places = [self._shaped(value_at(value, self._grid)) for value in load.indices]
        used = None
        if mask is not None:
            same = tuple(n for n, extent in enumerate(shape) if extent == 1)
            used = np.broadcast_to(self._shaped(mask).any(same, keepdims=True), shape)
        offsets: Any = 0
        for place, extent in zip(places, room, strict=True):
            if place.min() < 0 or place.max() >= extent:
                reached = place if used is None else np.broadcast_to(place, shape)[used]
                self._check_inside(load, reached.min(initial=0), reached.max(initial=0), extent)
            offsets = offsets * extent + place
        offsets = np.broadcast_to(offsets, shape)
        return _Selection(offsets if used is None else offsets[used], shape, mask=used)

    def _view(self, load: Load, sides: list[StridedIndex], room: tuple[int, ...]) -> Key:
        key: list[int | slice] = []
        for side, extent in zip(sides, room, strict=True):
            first = last = evaluate(side.start, self._values)
            if side.axis:
                own = self._ranges[side.axis]
                first += side.step * own[0]
                last += side.step * own[-1]
            self._check_inside(load, first, last, extent)
            key.append(slice(first, last + 1, side.step) if side.axis else first)
        return (*key, ...)

    def _check_inside(self, load: Load, first: int, last: int, extent: int) -> None:
        if first < 0 or last >= extent:
            raise AcceleratorFault(
                f"{self.node.name} overflows {load.buffer.name}: it reaches {first} to {last} of {extent}"
            )

    @property
    def points(self) -> int:
        return math.prod(self.extents)
