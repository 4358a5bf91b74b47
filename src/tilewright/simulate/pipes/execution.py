"""Executing one instruction with NumPy, for its whole box at once."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from tilewright.ir.arguments import Array, dense_strides
from tilewright.ir.evaluator import Evaluator, Points, grid, value_at
from tilewright.ir.expr import Junction, Load, Op, Select, conjunction, constant_value, is_affine
from tilewright.ir.index import ZERO, Expr, evaluate, index
from tilewright.ir.operators import OPERATORS, reducing_ufunc
from tilewright.ir.reductions import Reduction, reduction_of
from tilewright.lower.accelerator.boxes import box_bounds, rectangle
from tilewright.lower.accelerator.nodes import Instruction
from tilewright.lower.accelerator.three_address import SCRATCH
from tilewright.simulate.pipes.memory import AcceleratorFault, LogicalTime, TrackedBuffer

_bounds = lru_cache(maxsize=1 << 10)(box_bounds)
_rectangle = lru_cache(maxsize=1 << 10)(rectangle)


@dataclass(frozen=True)
class _Selection:
    """Maps some elements of a buffer to their places in an instruction's box."""

    key: tuple[Any, ...]
    shape: tuple[int, ...]
    """The box's shape, with 1 for the axes along which the element stays the same."""
    order: tuple[int, ...] = ()
    """The axes of a view, in the box's order."""
    mask: Array | None = None

    def spread(self, values: Array) -> Array:
        if self.mask is None:
            return values.transpose(self.order).reshape(self.shape)
        whole = np.zeros(self.shape, values.dtype)
        whole[self.mask] = values
        return whole

    def gathered(self, values: Array) -> Array:
        whole = np.broadcast_to(values, self.shape)
        if self.mask is not None:
            return np.asarray(whole[self.mask])
        extents = [extent for extent in self.shape if extent != 1]
        return whole.reshape(extents).transpose(np.argsort(self.order))


class Execution(Evaluator):
    """Executes one instruction. `extents` are those of its box under its conditions; `loaded` counts the bytes read."""

    def __init__(
        self, node: Instruction, values: Mapping[str, int], storage: Mapping[str, TrackedBuffer], now: LogicalTime
    ) -> None:
        self.node, self._values, self._storage, self._now = node, values, storage, now
        self.loaded = 0
        self._bounds = _bounds(node.axes, node.conditions)
        self._ranges = {a.name: range(evaluate(a.start, values), evaluate(a.stop, values)) for a in self._bounds.axes}
        self.extents = tuple(map(len, self._ranges.values()))
        self._grid = {**values, **grid(self._ranges)}

    @property
    def is_empty(self) -> bool:
        return not all(self.extents) or not value_at(conjunction(self._bounds.guards), self._values)

    def run(self) -> None:
        """Computes the instruction's values, reduces them if it is a reduction, and stores them."""
        store = self.node.store
        mask = None
        if self._bounds.mask:
            mask = self._shaped(value_at(conjunction(self._bounds.mask), self._grid))
        reduced = tuple(n for n, name in enumerate(self._ranges) if name not in store.target.variables)
        if reduced and (reduction := reduction_of(store)):
            total = self._folded(reduction, reduced, mask)
            value = OPERATORS[reduction.combiner].meaning(self._value(store.target, mask), total)
        else:
            value = self._value(store.value, mask)
        selection = self._selected(store.target, mask)
        self._storage[store.buffer.name].write(selection.key, selection.gathered(value), self._now)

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

    def load(self, load: Load, points: Points, active: Any) -> Any:
        """Reads the elements of a load where `active` holds, and counts their bytes."""
        selection = self._selected(load, active)
        found = selection.spread(self._storage[load.buffer.name].read(selection.key, self._now))
        count = self.points if active is None else int(np.count_nonzero(np.broadcast_to(active, self.extents)))
        self.loaded += count * load.dtype.itemsize
        return found

    def short_circuits(self, expr: Select | Junction) -> bool:
        """Tells whether a condition masks loads, as one on indices does. For one on data, both sides are read."""
        return isinstance(expr, Select) and is_affine(expr.condition)

    def _selected(self, load: Load, mask: Array | None) -> _Selection:
        room, indices = self._storage[load.buffer.name].data.shape, load.indices
        shape = tuple(len(own) if name in load.variables else 1 for name, own in self._ranges.items())
        if load.buffer.name.startswith(SCRATCH):
            indices = (
                ZERO,
                sum((a * b for a, b in zip(indices, dense_strides(load.buffer.shape), strict=True)), index(0)),
            )
        if mask is None and (sides := _rectangle(Load(load.buffer, indices), tuple(self._ranges))) is not None:
            key: list[int | slice] = []
            axes = []
            for side, extent in zip(sides, room, strict=True):
                own = self._ranges[side.axis] if side.axis else range(1)
                first, last = (evaluate(side.start, self._values) + side.step * n for n in (own[0], own[-1]))
                self._check_inside(load, first, last, extent)
                key.append(slice(first, last + 1, side.step) if len(own) > 1 else first)
                if len(own) > 1:
                    axes.append(list(self._ranges).index(str(side.axis)))
            return _Selection((*key, ...), shape, tuple(np.argsort(axes).tolist()))
        used = np.ones(shape, bool) if mask is None else mask
        same = tuple(n for n, extent in enumerate(shape) if extent == 1)
        used = np.broadcast_to(used.any(same, keepdims=True), shape)
        places = [np.broadcast_to(value_at(value, self._grid), shape)[used] for value in indices]
        for place, extent in zip(places, room, strict=True):
            self._check_inside(load, place.min(initial=0), place.max(initial=0), extent)
        return _Selection(tuple(places) or (np.array(used.any()),), shape, mask=used)

    def _check_inside(self, load: Load, first: int, last: int, extent: int) -> None:
        if first < 0 or last >= extent:
            raise AcceleratorFault(
                f"{self.node.name} overflows {load.buffer.name}: it reaches {first} to {last} of {extent}"
            )

    @property
    def points(self) -> int:
        return math.prod(self.extents)
