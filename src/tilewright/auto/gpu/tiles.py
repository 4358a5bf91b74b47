"""The steps from a product and its mapping to blocks that stream operands through shared memory into registers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from tilewright.auto.context import Declined, Planner
from tilewright.auto.contraction.direct import fused, operand_paths, stage
from tilewright.auto.contraction.mappings import Group, LoopMapping, MappedOperand
from tilewright.auto.fusion.epilogues import next_consumer
from tilewright.auto.gpu.measures import gpu_of, length
from tilewright.auto.gpu.movement import cooperate, joined, lay_out, swizzle
from tilewright.auto.gpu.shapes import Part, Problem, Shape, chosen_shape
from tilewright.ir.buffer import REGISTER, SHARED, coordinate
from tilewright.ir.index import Index
from tilewright.ir.stmt import Block
from tilewright.ir.substitute import behind, substitute
from tilewright.targets.gpu import THREAD_LEVEL
from tilewright.targets.intrinsics.tensor_cores import ACCUMULATOR, SIDE, fragment, ldmatrix

_BAND = 8
"""Blocks that start together cover this many rows of tiles, so that they share operands in the last cache."""


def steps_of(mapping: LoopMapping) -> Group:
    """The reducing loops that are fused into the depth of a tile."""
    if "k" in mapping.groups:
        return mapping.groups["k"]
    return mapping.reducing[-1:] if any(axis.extent.terms for axis in mapping.reducing) else mapping.reducing


def problem_of(planner: Planner, mapping: LoopMapping) -> Problem:
    groups = mapping.groups["i"], mapping.groups["j"], steps_of(mapping), mapping.batch
    rows, columns, depth, batch = (length(planner, *(axis.name for axis in group)) for group in groups)
    sizes, gpu = (use.access.dtype.itemsize for use in (mapping.inputs[0], mapping.target)), gpu_of(planner)
    return Problem(rows, columns, depth, batch, *sizes, "k" in mapping.groups, gpu.multiprocessors, gpu.shared_bytes)  # type: ignore[call-arg,arg-type]


@dataclass(frozen=True)
class _Side:
    """The rows or the columns of a tile, and the operand that runs along them."""

    use: MappedOperand
    loop: str
    runs: bool
    """Whether the operand is consecutive along the side in shared memory, rather than along the depth."""
    parts: list[Part]

    def ordered(self, own: Sequence[str], depth: str) -> list[str]:
        return [depth, *own] if self.runs else [*own, depth]


def run_in_blocks(planner: Planner, block: str, names: Sequence[str], mapping: LoopMapping) -> None:
    """`names` are the innermost loops around the block."""
    s, shape = planner.schedule, chosen_shape(planner, block, problem_of(planner, mapping))
    paths, level = operand_paths(planner, block, mapping.inputs), len(s.loops(block)) - len(names)
    grid, steps, inner = _split(planner, block, names, mapping, shape)
    sides = [_side(planner, mapping, shape, name, loop) for name, loop in zip("ij", inner, strict=False)]
    result = s.reindex(block, mapping.target.loads[0].buffer.name, at=grid[-1], axes=inner[:2], memory=REGISTER)
    staged = [
        stage(planner, block, side.use, paths[side.use], steps, side.ordered([side.loop], inner[2]), SHARED)
        for side in sides
    ]
    s.pad(block, *inner)
    store = _with_epilogues(planner, f"{result}_store", level)
    for side, name in zip(sides, staged, strict=True):
        if shape.problem.has_cores or not side.runs:
            swizzle(planner, name)
    if shape.stages > 1:
        s.pipeline(steps, shape.stages)
    _lay_out_results(planner, result, sides, shape)
    binds = (_on_cores if shape.problem.has_cores else _on_threads)(
        planner, block, mapping, shape, sides, inner[2], paths
    )
    leaving = _leave_through_shared(planner, store, grid[-1], shape)
    for name in result, store:
        _distribute(planner, name, sides)
    for name in *staged, *leaving:
        cooperate(planner, name, 2, shape.threads)
    _bind(planner, binds)
    s.bind(joined(planner, grid), "blockIdx.x")
    planner.finish(*(site.node.name for site in planner.loop(grid[0]).below(Block)))
    planner.note(_note(block, mapping, shape))


def _split(
    planner: Planner, block: str, names: Sequence[str], mapping: LoopMapping, shape: Shape
) -> tuple[list[str], str, list[str]]:
    """Returns the loops that count blocks, the one that counts steps, and the tile's rows, columns and depth."""
    s, groups = planner.schedule, (mapping.groups["i"], mapping.groups["j"], steps_of(mapping))
    passes = [axis.name for axis in mapping.reducing if axis not in groups[2]]
    inside = [axis.name for group in groups for axis in group]
    host = [name for name in names if name in mapping.overlapping and name not in inside]
    batch = [name for name in names if name not in (*inside, *passes, *host)]
    s.reorder(*host, *batch, *passes, *inside)
    sizes = shape.rows, shape.columns, shape.depth
    (rows, columns, steps), inner = zip(
        *(s.split(fused(planner, g), n) for g, n in zip(groups, sizes, strict=True)), strict=True
    )
    grid = [*batch, rows, columns]
    if length(planner, columns) > _BAND and length(planner, rows) % _BAND == 0:
        grid[-2], within = s.split(rows, _BAND)
        grid.append(within)
    s.reorder(*grid, *passes, steps, *inner)
    return grid, steps, list(inner)


def _side(planner: Planner, mapping: LoopMapping, shape: Shape, name: str, loop: str) -> _Side:
    use = next(use for use in mapping.inputs if name in use.axes)
    along, deep = (
        max(planner.stride(load, group[-1].name) for load in use.loads) or math.inf
        for group in (mapping.groups[name], steps_of(mapping))
    )
    # ldmatrix transposes only elements of 16 bits.
    runs = along < deep and (not shape.problem.has_cores or shape.problem.operand_bytes == 2)
    return _Side(use, loop, runs, shape.parts(name == "i", runs))


def _with_epilogues(planner: Planner, store: str, level: int) -> str:
    """Elementwise consumers take each result from its register. Returns the block that then stores it."""
    last = store
    while (consumer := next_consumer(planner, last, level)) and planner.agrees(
        consumer, "fused", True, structural=True
    ):
        with planner.attempt() as outcome:
            planner.schedule.reverse_compute_at(consumer, planner.schedule.loops(store)[-1])
        if outcome.refusal:
            break
        with planner.attempt() as outcome:
            planner.schedule.compute_inline(last)
        store, last = consumer if last == store and not outcome.refusal else store, consumer
        planner.note(f"{consumer} is computed from the registers that hold each result.")
    return store


def _leave_through_shared(planner: Planner, store: str, at: str, shape: Shape) -> list[str]:
    """A warp's narrow results fill only parts of sectors. Returns the copy that writes them in whole rows instead."""
    site = planner.block(store)
    assert site.node.store
    buffer, size = site.node.store.buffer, site.node.store.buffer.dtype.itemsize
    has_room = shape.shared_bytes + shape.rows * shape.columns * size <= shape.problem.shared_bytes
    if has_room and len(site.siblings) == 1 and planner.agrees(store, "through shared memory", size < 4):
        with planner.attempt():
            loops = planner.schedule.loops(store)[-2:]
            swizzle(planner, name := planner.schedule.reindex(store, buffer.name, at=at, axes=loops, memory=SHARED))
            if name in planner.schedule.blocks():
                raise Declined("the old values would have to be fetched as well")
            return [f"{name}_store"]
    return []


def _digits(value: Index, parts: Sequence[Part]) -> list[Index]:
    return [value // math.prod(n for n, _ in parts[k + 1 :]) % size for k, (size, _) in enumerate(parts)]


def _lay_out_results(planner: Planner, result: str, sides: Sequence[_Side], shape: Shape) -> None:
    """Each axis of threads gets a stored axis, so that each thread holds just its own results."""
    digits = [_digits(coordinate(axis), side.parts) for axis, side in enumerate(sides)]
    if not shape.problem.has_cores:
        lay_out(planner, result, [*digits[0], *digits[1]])
        return
    within = {str(coordinate(axis).name): coordinate(axis) % SIDE for axis in range(2)}
    fragment = [substitute(value, within) for value in ACCUMULATOR.indices]
    lay_out(planner, result, [*digits[0][:2], *digits[1][:2], *fragment], lanes=4)


def _bind(planner: Planner, loops: Sequence[tuple[str, str]]) -> None:
    """Each loop comes with its axis, the outermost first."""
    for axis, group in groupby(loops[::-1], lambda pair: pair[1]):
        if length(planner, *(names := [name for name, _ in group][::-1])) > 1:
            planner.schedule.bind(joined(planner, names), axis)


def _divided(
    planner: Planner, loops: Sequence[str], sides: Sequence[_Side]
) -> tuple[list[tuple[str, str]], list[list[str]]]:
    """Splits rows and columns into their parts. Returns those for threads, and each side's others."""
    bound, own = list[tuple[str, str]](), []
    for loop, side in zip(loops, sides, strict=True):
        names = planner.schedule.split(loop, *(size for size, _ in side.parts[1:]))
        bound += [(name, axis) for name, (_, axis) in zip(names, side.parts, strict=True) if axis]
        own.append([name for name, (_, axis) in zip(names, side.parts, strict=True) if not axis])
    return sorted(bound, key=lambda pair: -THREAD_LEVEL.index(pair[1])), own


def _write_out(planner: Planner, loops: Sequence[str]) -> None:
    planner.schedule.vectorize(loops[-1])
    for name in reversed(loops[:-1]):
        planner.schedule.unroll(name)


def _distribute(planner: Planner, block: str, sides: Sequence[_Side]) -> None:
    """Gives each element of a copy of the results to the thread that holds it."""
    bound, (rows, columns) = _divided(planner, planner.schedule.loops(block)[-2:], sides)
    planner.schedule.reorder(*(name for name, _ in bound), *rows, *columns)
    _write_out(planner, [*rows, *columns])
    _bind(planner, bound)


def _on_threads(
    planner: Planner,
    block: str,
    mapping: LoopMapping,
    shape: Shape,
    sides: Sequence[_Side],
    depth: str,
    paths: dict[MappedOperand, tuple[int, ...]],
) -> list[tuple[str, str]]:
    s = planner.schedule
    bound, own = _divided(planner, [side.loop for side in sides], sides)
    turns, step = s.split(depth, shape.step)
    s.reorder(*(name for name, _ in bound), turns, step, *own[0], *own[1])
    for side, loops in zip(sides, own, strict=True):
        name = stage(planner, block, side.use, paths[side.use], turns, side.ordered(loops, step), REGISTER)
        _write_out(planner, s.loops(name)[-3:])
    for name in reversed([step, *own[0], *own[1]]):
        s.unroll(name)
    return bound


def _on_cores(
    planner: Planner,
    block: str,
    mapping: LoopMapping,
    shape: Shape,
    sides: Sequence[_Side],
    depth: str,
    paths: dict[MappedOperand, tuple[int, ...]],
) -> list[tuple[str, str]]:
    s = planner.schedule
    warps, tiles, points = zip(*(s.split(side.loop, side.parts[1][0], SIDE) for side in sides), strict=True)
    turns, step = s.split(depth, shape.step)
    s.reorder(*warps, turns, *tiles, *points, step)
    for side, word, *axes in zip(sides, ("left", "right"), tiles, points, strict=True):
        name, dtype = (
            stage(planner, block, side.use, paths[side.use], turns, [*axes, step], REGISTER),
            side.use.access.dtype,
        )
        lay_out(planner, name, behind(1, fragment(word, dtype), 2).indices, lanes=1)
        count, row, _ = s.loops(name)[-3:]
        s.tensorize(s.blockize(row), ldmatrix(word, dtype, side.runs).name)
        s.unroll(count)
    s.tensorize(s.blockize(points[0]), mapping.family.sample.name)
    for name in *tiles[::-1], turns:
        s.unroll(name)
    return [(name, side.parts[0][1]) for name, side in zip(warps, sides, strict=True)]


def _note(block: str, mapping: LoopMapping, shape: Shape) -> str:
    rows, columns, steps = (
        ", ".join(axis.name for axis in group)
        for group in (mapping.groups["i"], mapping.groups["j"], steps_of(mapping))
    )
    kind = mapping.family.sample.name if shape.problem.has_cores else "register tiles"
    return (
        f"{block} runs on {kind}, with rows over {rows}, columns over {columns} and the reduction over {steps}. "
        f"A block of {math.prod(shape.threads.values())} threads has {shape.rows} x {shape.columns} results, and "
        f"fetches {shape.depth} terms at a time into {shape.stages} stages of shared memory."
    )
