"""Streams a block's tiles through the vector unit."""

import math
from collections.abc import Sequence
from functools import partial

from tilewright.analysis.dependences import determined_variables
from tilewright.auto.accelerator.measures import Allowance, accelerator_of
from tilewright.auto.accelerator.routes import route, route_new
from tilewright.auto.accelerator.tiles import Sizes, bind_to_cores, share_among_cores, split_into_tiles, tile_sizes
from tilewright.auto.context import Declined, Planner
from tilewright.auto.contraction.steps import loop_around
from tilewright.ir.accesses import Access
from tilewright.ir.expr import Cast, Load, Op, Select, distinct_loads
from tilewright.ir.index import Expr, Index
from tilewright.ir.node import Node, find, walk
from tilewright.ir.reductions import keeps_order, reduction_of
from tilewright.ir.stmt import Store
from tilewright.ir.substitute import bound_store
from tilewright.lower.accelerator.boxes import rectangle
from tilewright.schedule.reindexing import subexpressions

_MIN_OVERLAP = 1.5
"""A factor is computed ahead of a reduction if that reads its average element this often."""


def _operations(value: Node) -> list[Node]:
    return [node for node in walk(value) if isinstance(node, Op | Cast | Select)]


def operations_in(value: Node) -> int:
    """Counts the vector instructions that a value takes."""
    return len(_operations(value))


def scratch_bytes(store: Store, sizes: Sizes) -> int:
    """Estimates the room for the intermediate values of a tile."""
    root = store.value
    if (reduction := reduction_of(store)) and isinstance(reduction.term, Op) and reduction.term.name == "mul":
        root = reduction.term
    inner = [node for child in root.children() for node in _operations(child)]
    counts = [math.prod(size for name, size in sizes.items() if name in node.variables) for node in inner]
    return 4 * max(counts, default=0) * min(len(counts), 3)


def map_vectors(planner: Planner, block: str, loops: Sequence[str], allowance: Allowance) -> None:
    """Runs a block's innermost `loops`, which carry no dependence but its reduction, on the vector unit."""
    s = planner.schedule
    target = accelerator_of(planner)
    site = planner.block(block)
    store = bound_store(site.node)
    if not loops:
        route(planner, block, 0, allowance)
        return
    parallel = [name for name in loops if name in determined_variables(store.indices, site.context.ranges, (), loops)]
    reducing = [name for name in loops if name not in parallel]
    repeats, box = _point_order(planner, store, loops, parallel)
    streamed = planner.footprint(planner.loop(loops[0]), lambda access: access.buffer.memory != target.vector.memory)
    windows = _computed_windows(planner, store, loops) if target.language == "pipes" else []
    held = [
        (planner.footprint(planner.loop(loops[0]), partial(_reads, load)), factor, load) for factor, load in windows
    ]

    def needed(sizes: Sizes) -> float:
        if target.language == "pallas":  # whose intermediate values span the box, and are padded like its buffers
            room = target.memory(target.vector.memory).room
            return streamed.room(sizes, room) + room([sizes[name] for name in box if sizes[name] > 1], 4)
        computed = sum(own.bytes(sizes) * factor.dtype.itemsize / load.dtype.itemsize for own, factor, load in held)
        return streamed.bytes(sizes) + (computed + scratch_bytes(store, {name: sizes[name] for name in box})) / 2

    sizes = tile_sizes(planner, loops, parallel, needed, allowance)
    tiles, points = split_into_tiles(planner, sizes)
    outer = [tiles[name] for name in parallel if name in tiles]
    inner = [points[name] for name in (*repeats, *box) if name in points]
    if len(everything := [*outer, *(tiles[n] for n in reducing if n in tiles), *inner]) > 1:
        s.reorder(*everything)
    cores, allowance = share_among_cores(planner, outer, allowance)
    for _, load in windows:
        planner.succeeds(_compute_once, planner, block, load.buffer.name, len(inner), allowance)
    route(planner, block, len(inner), allowance)
    if planner.block(block).node.init and not any(name in tiles for name in reducing):
        s.decompose_reduction(block, inner[0])
    bind_to_cores(planner, cores)
    shape = " x ".join(str(size) for name, size in sizes.items() if size > 1) or "1"
    planner.note(f"{block} runs on the {target.vector.name} unit, in tiles of {shape}.")


def _reads(load: Load, access: Access) -> bool:
    return access.buffer == load.buffer


def _computed_windows(planner: Planner, store: Store, loops: Sequence[str]) -> list[tuple[Expr, Load]]:
    """Finds the factors of a reduction that pad or convert an element which overlapping windows read, with that one."""
    if not (reduction := reduction_of(store)):
        return []
    term = reduction.term
    found = []
    for factor in term.operands if isinstance(term, Op) and term.name == "mul" else [term]:
        if len(loads := distinct_loads(factor)) == 1 and factor != loads[0] and loads[0].buffer != store.buffer:
            reads = planner.length(*factor.variables.intersection(loops))
            spans = (_span(planner, value, loops) for value in loads[0].indices)
            # Computing a strided window for each tap also makes it consecutive, for all the results that share it.
            is_strided = any(abs(step) > 1 for value in loads[0].indices[-1:] for _, step in value.part(loops).terms)
            if reads >= _MIN_OVERLAP * math.prod(spans) and not (is_strided and reads < planner.length(*loops)):
                found.append((factor, loads[0]))
    return found


def _span(planner: Planner, value: Index, loops: Sequence[str]) -> float:
    """Counts the positions from the first to the last that a subscript takes in some loops."""
    steps = {name: value.coefficient(name) for name in value.variables.intersection(loops)}
    return 1 + sum(abs(step) * (planner.length(name) - 1) if step else math.inf for name, step in steps.items())


def _compute_once(planner: Planner, block: str, buffer: str, rank: int, allowance: Allowance) -> None:
    """Computes a factor that reads a buffer once for each element of a tile, and not for each window that covers it."""
    s, site = planner.schedule, planner.block(block)
    loops = s.loops(block)
    inner = loops[len(loops) - rank :]
    store = bound_store(site.node)
    windows = [pair for pair in _computed_windows(planner, store, inner) if pair[1].buffer.name == buffer]
    if not windows:
        raise Declined("the windows of a tile hardly overlap.")
    factor, load = windows[0]
    path = next(path for path, value in subexpressions(store.value) if value == factor)
    axes = [value.part(inner) for value in load.indices if value.variables.intersection(inner)]
    known = s.blocks()
    memory = accelerator_of(planner).vector.memory
    s.reindex(block, buffer, at=loop_around(planner, block, rank), axes=axes, memory=memory, factor=path)
    route_new(planner, known, allowance)


def _point_order(
    planner: Planner, store: Store, loops: Sequence[str], parallel: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Returns the loops that repeat an instruction, and those that are its box, with the consecutive one last."""
    loads = [store.target, *find(Load, store.value)]
    is_ordered = keeps_order(store, planner.program.strict)
    box: list[str] = []
    for name in sorted(loops, key=lambda name: (name not in parallel, -planner.length(name))):
        if (name in parallel or not is_ordered) and all(rectangle(load, [*box, name]) is not None for load in loads):
            box.append(name)
    box.sort(key=lambda name: -sum(planner.stride(load, name) for load in loads))
    return [name for name in loops if name not in box], box
