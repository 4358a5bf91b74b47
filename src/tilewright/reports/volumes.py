"""Estimates of a program's arithmetic, and of the bytes that enter each cache."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

from tilewright.analysis.counting import instance_count
from tilewright.ir.accesses import Context, accesses, contexts, inner_contexts, program_context
from tilewright.ir.dtypes import is_float
from tilewright.ir.expr import Op, distinct_loads, is_affine
from tilewright.ir.footprint import numeric_boxes
from tilewright.ir.index import evaluate
from tilewright.ir.node import find
from tilewright.ir.program import Program
from tilewright.ir.reductions import reduction_of
from tilewright.ir.stmt import If, Loop, Stmt, Store
from tilewright.reports.samples import sample
from tilewright.targets.base import LINE_BYTES

LEVELS = "L2->L1", "L3->L2", "memory->L3"
GPU_LEVEL = "memory->L2"
_SAMPLES = 1 << 12


def operation_count(program: Program) -> int:
    """Estimates the operations of a call. A loop whose length depends on data counts as one iteration."""
    found = contexts(program.body, program_context(program))
    stores = [(len(find(Op, node.value)), context) for node, context in found if isinstance(node, Store)]
    return round(sum(n * sample(context, program.hints, _SAMPLES).instances for n, context in stores if n))


def sum_operations(program: Program) -> int:
    """Counts two operations for each term that a program adds to a sum of products."""
    total = 0
    for node, context in contexts(program.body, program_context(program)):
        if isinstance(node, Store) and (reduction := reduction_of(node)) and len(distinct_loads(reduction.term)) > 1:
            total += 2 * instance_count(context, program.hints)
    return total


def is_double(program: Program) -> bool:
    """Tells whether a program's largest float argument is float64."""
    floats = [buffer for buffer in program.arguments if is_float(buffer.dtype)]
    largest = max(floats, key=lambda b: math.prod(evaluate(n, program.hints) for n in b.shape), default=None)
    return largest is not None and largest.dtype.itemsize == 8


def cache_traffic(program: Program, caches: Sequence[int]) -> dict[str, int]:
    """Estimates the bytes that enter each cache, given their sizes.

    Data is taken to enter a cache once for each run of the outermost loop whose iterations fit that cache.
    """
    root = _TrafficEstimator(program.hints, program.body, program_context(program))
    return {name: round(root.traffic(room)) for name, room in zip(LEVELS, caches, strict=True)}


class _TrafficEstimator:
    """Estimates the traffic of a list of statements, in a typical iteration of the loops around them."""

    def __init__(self, hints: Mapping[str, int], body: Sequence[Stmt], context: Context) -> None:
        self.hints, self.body, self.context = hints, body, context
        self.found = [access for access in accesses(body, context) if access.indices]
        statements = {id(a.context): a.context for a in self.found if a.write} or {0: context}
        samples = [(sample(own, hints, _SAMPLES), own) for own in statements.values()]
        self.whole, self.busiest = max(samples, key=lambda each: each[0].instances)

    @cached_property
    def _held(self) -> dict[str, range]:
        return {name: own for name, own in self.whole.typical().items() if name in self.context.names}

    @cached_property
    def _bytes(self) -> tuple[int, int]:
        """Returns the footprint of the buffers declared outside, and that of one copy of those declared inside."""
        totals: tuple[dict[str, int], dict[str, int]] = {}, {}
        for access, box in numeric_boxes(self.found, lambda extent: evaluate(extent, self.hints)):
            seen = sample(access.context, self.hints, _SAMPLES, self._held)
            if not seen.instances:
                continue
            is_private = len(access.private_axes) > len(self.context.axes)
            if is_private:
                one_copy = seen.typical()
                held = {axis.name: one_copy[axis.name] for axis in access.private_axes if axis.name in one_copy}
                seen = sample(access.context, self.hints, _SAMPLES, held)
            size = min(box.bytes(seen.trip_counts(access.context), LINE_BYTES), round(seen.instances) * LINE_BYTES)
            whole = math.prod(box.lengths) * box.buffer.dtype.itemsize
            sums = totals[is_private]
            sums[box.buffer.name] = min(sums.get(box.buffer.name, 0) + size, whole)
        return sum(totals[0].values()), sum(totals[1].values())

    @cached_property
    def _parts(self) -> list["_TrafficEstimator"]:
        if len(self.body) != 1:
            return [_TrafficEstimator(self.hints, (node,), self.context) for node in self.body]
        (node,) = self.body
        inner = inner_contexts(node, self.context)
        usual = inner[:1] if isinstance(node, If) and not is_affine(node.condition) else inner
        return [_TrafficEstimator(self.hints, body, context) for body, context in usual]

    def _fits(self, room: int) -> bool:
        return not self.whole.instances or sum(self._bytes) <= room

    def traffic(self, room: int) -> float:
        """Returns the bytes that enter a cache of `room` bytes, in all runs of the statements together."""
        if not self.whole.instances:
            return 0
        is_loop = len(self.body) == 1 and isinstance(self.body[0], Loop)
        if self._fits(room) or not self._parts or (is_loop and self._parts[0]._fits(room)):
            each = sample(self.busiest, self.hints, _SAMPLES, self._held).instances
            return self._bytes[0] * self.whole.instances / max(each, 1)
        return sum(part.traffic(room) for part in self._parts)
