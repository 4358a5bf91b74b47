"""Streams a block's tiles through the vector unit."""

import math
from collections.abc import Sequence

from tilewright.analysis.dependences import determined_variables
from tilewright.auto.accelerator.measures import Allowance, accelerator_of
from tilewright.auto.accelerator.routes import route
from tilewright.auto.accelerator.tiles import Sizes, bind_to_cores, share_among_cores, split_into_tiles, tile_sizes
from tilewright.auto.context import Planner
from tilewright.ir.expr import Cast, Load, Op, Select
from tilewright.ir.node import Node, find, walk
from tilewright.ir.reductions import keeps_order, reduction_of
from tilewright.ir.stmt import Store
from tilewright.ir.substitute import bound_store
from tilewright.lower.accelerator.boxes import rectangle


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

    def needed(sizes: Sizes) -> float:
        if target.language != "pipes":  # another compiler finds room for the intermediate values
            return streamed.bytes(sizes)
        return streamed.bytes(sizes) + scratch_bytes(store, {name: sizes[name] for name in box}) / 2

    sizes = tile_sizes(planner, loops, parallel, needed, allowance)
    tiles, points = split_into_tiles(planner, sizes)
    outer = [tiles[name] for name in parallel if name in tiles]
    inner = [points[name] for name in (*repeats, *box) if name in points]
    if len(everything := [*outer, *(tiles[n] for n in reducing if n in tiles), *inner]) > 1:
        s.reorder(*everything)
    cores, allowance = share_among_cores(planner, outer, allowance)
    route(planner, block, len(inner), allowance)
    if planner.block(block).node.init and not any(name in tiles for name in reducing):
        s.decompose_reduction(block, inner[0])
    bind_to_cores(planner, cores)
    shape = " x ".join(str(size) for name, size in sizes.items() if size > 1) or "1"
    planner.note(f"{block} runs on the {target.vector.name} unit, in tiles of {shape}.")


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
