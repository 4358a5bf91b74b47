"""Tiles runs of kernels over the batch, so that the values between them stay in a CPU's caches.

    for part in range(batch // size):
        early layers, on `size` items
    late layers, on the whole batch

The kernels in such a loop are those of a model with a smaller batch. What they exchange with the other kernels is read
and written in place, as a *part* of the whole value.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from tilewright.auto import cost
from tilewright.graph.fusion import KernelNests, cut_kernels, results_of, rounded_by
from tilewright.graph.stages import Stage
from tilewright.graph.values import Graph, GraphLoop, Routine, Value
from tilewright.ir.dtypes import BOOL
from tilewright.ir.expr import Load
from tilewright.ir.index import ZERO, Index, index
from tilewright.ir.node import Node, rewrite
from tilewright.ir.substitute import substitute
from tilewright.targets.cpu import Cpu

Kernel = KernelNests | Routine

_ITEM = "i0"
"""The variable of a value's first axis."""
_MAX_SIZE = 64
_OPEN_MARGIN = 4
"""An item with symbolic extents may well be this many times smaller than is typical."""


def tile_over_batch(graph: Graph, kernels: Sequence[Kernel], outputs: Collection[Value]) -> list[Kernel]:
    """Puts the runs of kernels that gain by it into loops over parts of their batch."""
    users = defaultdict(set, {value: {-1} for value in outputs})
    for position, kernel in enumerate(kernels):
        for value in operands_of(graph, kernel):
            users[value].add(position)
    weight_bytes = sum(value.nbytes for value in users if value.is_constant)
    found: list[Kernel] = []
    for batch, group in groupby(kernels, lambda kernel: _batch(graph, kernel)):
        if batch is None:
            found += group
            continue
        run = [kernel for kernel in group if isinstance(kernel, list)]
        sizes = _part_sizes(graph, run, batch, weight_bytes)
        for size, pairs in groupby(zip(sizes, run, strict=True), lambda pair: pair[0]):
            own = [kernel for _, kernel in pairs]
            inside = {position for position, kernel in enumerate(kernels) if kernel in own}
            shared = {value for kernel in own for value in operands_of(graph, kernel) if users[value] - inside}
            found += _in_loop(graph, own, batch, size, shared) if size else own
    return found


def _stages(kernel: KernelNests) -> Iterator[Stage]:
    return (stage for nest in kernel for stage in nest.stages)


def operands_of(graph: Graph, kernel: Kernel) -> set[Value]:
    """Returns the values that a kernel reads or writes in memory."""
    if isinstance(kernel, Routine):
        return {*kernel.inputs, *kernel.outputs}
    read = {value for stage in _stages(kernel) for value in graph.read_by(stage.formula)}
    return read.difference(stage.value for stage in _stages(kernel)).union(results_of(kernel))


def _reads_item(node: Node) -> bool:
    return isinstance(node, Load) and node.indices[:1] == (index(_ITEM),)


def _batched(graph: Graph, stages: Collection[Stage]) -> set[Value]:
    """Returns the values that some stages write, and those of which they read just the current item."""
    loads = (load for stage in stages for load in stage.loads if _reads_item(load))
    return {graph.values[load.buffer.name] for load in loads}.union(stage.value for stage in stages)


def _batch(graph: Graph, kernel: Kernel) -> Index | None:
    """Returns the extent of a kernel's first axis, if it does the same to each item along that, and to no other."""
    if isinstance(kernel, Routine) or not isinstance(graph.target, Cpu):
        return None
    stages = list(_stages(kernel))
    if any(stage.value.guard or _ITEM not in stage.value.axes for stage in stages):
        return None
    batch = stages[0].value.shape[0]
    batched = _batched(graph, stages)
    if any(value.is_constant or value.shape[0] != batch for value in batched):
        return None

    def without_item(node: Any) -> Any:
        return Load(node.buffer, (ZERO, *node.indices[1:])) if _reads_item(node) else node

    return None if any(_ITEM in rewrite(stage.formula, without_item).variables for stage in stages) else batch


def _part_sizes(graph: Graph, run: Sequence[KernelNests], batch: Index, weight_bytes: int) -> list[int]:
    """Chooses how many items each kernel of a run takes at a time, for the least total time. Zero stands for all."""
    sizes = [0, *(n for n in range(1, _MAX_SIZE + 1) if batch % n == ZERO and batch != index(n))]
    best: dict[int, tuple[float, list[int]]] = {size: (0, []) for size in sizes}
    for kernel in run:
        cycles, path = min(best.values())
        whole = _overhead(graph, kernel, batch, 0, weight_bytes)
        for size in sizes:
            own = _overhead(graph, kernel, batch, size, weight_bytes)
            starting = cycles + max(own, (own + whole) / 2), [*path, size]  # its inputs are still far away
            continuing = best[size][0] + own, [*best[size][1], size]
            best[size] = min(starting, continuing) if path else starting
    return min(best.values())[1]


def _overhead(graph: Graph, kernel: KernelNests, batch: Index, size: int, weight_bytes: int) -> float:
    """Estimates the time that a kernel loses to forks and far memory, if it takes `size` items at a time."""
    assert graph.target
    count = max(graph.sizes.typical_value(batch), 1)
    operands = operands_of(graph, kernel)
    batched = operands & _batched(graph, list(_stages(kernel)))
    moving = sum(value.nbytes / (_OPEN_MARGIN if any(n.terms for n in value.shape[1:]) else 1) for value in batched)
    repeated = sum(value.nbytes for value in operands - batched)
    return cost.parts_cycles(graph.target, count // size if size else 1, moving, repeated, weight_bytes)


def _in_loop(
    graph: Graph, run: Sequence[KernelNests], batch: Index, size: int, shared: Collection[Value]
) -> list[Kernel]:
    """Rewrites some kernels for `size` items. The `shared` values are used by other kernels too."""
    marker = graph.add(None, (), BOOL)
    marker.loop = loop = GraphLoop(marker, f"part {marker.name}", batch // size, None, tiles_batch=True)
    stages = [stage for kernel in run for stage in _stages(kernel)]
    written = {stage.value for stage in stages}
    batched = _batched(graph, stages)
    loads = (load for stage in stages for load in stage.loads if not _reads_item(load))
    if any(graph.values[load.buffer.name] in written for load in loads):  # an item needs the results of others
        return list(run)
    readers = (kernel for kernel in run if not rounded_by(graph, kernel))  # such a copy joins its source's kernel
    if all(written.isdisjoint(operands_of(graph, kernel) - {kernel[-1].root.value}) for kernel in readers):
        return list(run)  # nothing passes from one kernel to another
    parts: dict[Value, Value] = {}
    for value in sorted(batched, key=lambda value: int(value.name[1:])):
        whole = value if value in shared or value not in written else None
        part = parts[value] = graph.add(None, (index(size), *value.shape[1:]), value.dtype, whole=whole)
        part.label, part.operator, part.guard = value.label, value.operator, loop.guard

    def in_part(node: Any) -> Any:
        return Load(parts[graph.values[node.buffer.name]].buffer, node.indices) if _reads_item(node) else node

    for position, stage in enumerate(stages):
        part = parts[stage.value]
        part.combiner, part.depths = stage.value.combiner, stage.value.depths
        part.formula = substitute(rewrite(stage.formula, in_part), {_ITEM: part.own[0]})
        stages[position] = replace(stage, value=part, formula=part.formula)
    return cut_kernels(graph, stages, [parts[value] for value in written if value in shared], ())
