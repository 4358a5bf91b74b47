"""Mapping a product onto a matrix unit, with tiles that fit all its operands' memories at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright.auto.accelerator.measures import Allowance, accelerator_of, length
from tilewright.auto.accelerator.routes import route
from tilewright.auto.accelerator.tiles import bind_to_cores, granule, share_among_cores
from tilewright.auto.context import Planner
from tilewright.auto.contraction.direct import fused, operand_paths, stage
from tilewright.auto.contraction.mappings import Group, LoopMapping, MappedOperand, family_of, mappings, workload
from tilewright.errors import ScheduleError
from tilewright.ir.expr import constant_value
from tilewright.ir.nests import axes_of
from tilewright.ir.reductions import keeps_order
from tilewright.ir.stmt import Block
from tilewright.lower.accelerator.boxes import padded_source, position

_STRIPS = 4
"""Results leave in this many strips, so that the links on their way overlap."""
_MAX_WASTE = 512
"""A product that fills less than this part of the unit is left to the vector unit."""


@dataclass(frozen=True)
class Shape:
    """A mapping, and the size of a tile along each of its instruction's loops."""

    mapping: LoopMapping
    sizes: dict[str, int]
    cycles: float
    options: dict[str, list[int]]


def candidates(planner: Planner, block: str, loops: Sequence[str]) -> list[LoopMapping]:
    site, target = planner.block(block), accelerator_of(planner)
    nest = workload([site], axes_of(planner.loop(name).node for name in loops))
    if not nest or keeps_order(nest.stores[0], planner.program.strict):
        return []
    found = (mapping for each in target.intrinsics for mapping in mappings(planner, nest, family_of(each)))
    return [
        mapping for mapping in found if mapping.is_plain and not mapping.overlapping and _can_feed(planner, mapping)
    ]


def _can_feed(planner: Planner, mapping: LoopMapping) -> bool:
    """Fused loops need img2col on the last link, and a target in which they are consecutive."""
    target, extents = accelerator_of(planner), mapping.members[0].extents
    filled = math.prod(min(planner.extent(*group) / extents[name], 1) for name, group in mapping.groups.items())
    if filled * _MAX_WASTE < 1 or any(planner.extent(*group) < 2 for group in mapping.groups.values()):
        return False
    for use in mapping.uses:
        if groups := [group for name, group in mapping.groups.items() if name in use.axes and len(group) > 1]:
            source = padded_source(use.value)
            if use.written and source:
                if not all(_is_consecutive(planner, use, group) for group in groups):
                    return False
            elif not source or not any(
                link.copy(frozenset(["windows"]))
                for link in target.route(source.buffer.memory, use.operand.memory)[-1:]
            ):
                return False
    return True


def _is_consecutive(planner: Planner, use: MappedOperand, group: Group) -> bool:
    steps = [position(use.loads[0], ()).coefficient(axis.name) or 0 for axis in group]
    return all(step == steps[-1] * planner.extent(*group[n + 1 :]) for n, step in enumerate(steps))


def _sizes(planner: Planner, group: Group, unit: int, reduces: bool) -> list[int]:
    """Multiples of the unit that divide loops into nearly equal parts, and a fused reduction into boxes if it can."""
    extent, part = (
        planner.extent(*group),
        math.lcm(unit, granule(planner, planner.loop(group[-1].name), group[-1].name)),
    )
    count = -(-extent // part)
    sizes = sorted({-(-extent // unit) * unit, *(part * -(-count // parts) for parts in range(2, count + 1))})[:48]
    ends = [planner.extent(*group[n:]) for n in range(1, len(group))]
    boxes = [n for n in sizes if all(n % end == 0 or end % n == 0 for end in ends)]
    return boxes if reduces and boxes else sizes


def best_shape(planner: Planner, mapping: LoopMapping, allowance: Allowance, is_summed: bool) -> Shape:
    """The time is that of the busiest pipe, and of filling and draining the pipeline once."""
    target, member = accelerator_of(planner), mapping.members[0]
    extents = {name: planner.extent(*group) for name, group in mapping.groups.items()}
    options = {
        n: _sizes(planner, g, member.extents[n], n not in mapping.target.axes) for n, g in mapping.groups.items()
    }
    size = dict(zip(options, np.ix_(*(np.array(own, float) for own in options.values())), strict=True))
    count = {name: np.ceil(extents[name] / size[name]) for name in size}
    inside = [axis for group in mapping.groups.values() for axis in group]
    tiles = planner.extent(*mapping.batch) * math.prod(count[n] for n in count if n in mapping.target.axes)
    passes = planner.extent(*(axis for axis in mapping.reducing if axis not in inside))
    steps, turns = (
        passes * math.prod(count[n] for n in count if n not in mapping.target.axes),
        np.ceil(tiles / allowance.cores),
    )
    once = math.prod(size[name] / member.extents[name] for name in size) * member.cycles
    busy: dict[str, Any] = {"": turns * steps * (once + 1)}
    room, ends = dict[str, Any](), once
    for use in mapping.uses:
        tile = math.prod(size[str(name)] for name in use.axes) * use.access.dtype.itemsize
        own, home = use.operand.memory, use.loads[0].buffer.memory
        links = target.route(own, home) if use.written else target.route(home, own)
        for memory in {own, *[target.vector.memory] * (is_summed if use.written else len(links) < 2)}:
            room[memory] = room.get(memory, 0) + tile * (1 + (len(links) < 2))
        for link, following in zip(links, [*links[1:], None], strict=False):
            time = tile / link.bytes_per_cycle
            waste = max(link.burst / _run_bytes(planner, mapping, use), 1)
            reuse = 1 if use.written or link is links[-1] else _distinct(planner, mapping, use, size, turns)
            busy[link.pipe] = busy.get(link.pipe, 0) + turns * (1 if use.written else steps) * (
                time * waste * reuse + 1
            )
            use_time = tile / following.bytes_per_cycle + following.latency if following else once
            # With two copies of a buffer, only two of its transfers can be under way.
            busy[f"{link} {own}"] = turns * (1 if use.written else steps) * (time + link.latency + use_time) / 2
            ends = ends + time / (_STRIPS if use.written and link is not links[-1] else 1)
    cycles = np.maximum.reduce(np.broadcast_arrays(*busy.values())) + ends
    cycles = cycles * (1 + sum(_is_transposed(planner, mapping, use) for use in mapping.uses) / 50)
    for memory, taken in room.items():
        cycles = np.where(taken <= target.memory(memory).capacity * allowance.share, cycles, math.inf)
    best = np.unravel_index(np.argmin(cycles), cycles.shape)
    return Shape(mapping, {n: own[k] for (n, own), k in zip(options.items(), best, strict=True)}, cycles[best], options)


def _is_transposed(planner: Planner, mapping: LoopMapping, use: MappedOperand) -> bool:
    return planner.stride(use.loads[0], mapping.groups[str(use.axes[-1])][-1].name) != 1


def _run_bytes(planner: Planner, mapping: LoopMapping, use: MappedOperand) -> int:
    groups = (group for name, group in mapping.groups.items() if name in use.axes)
    runs = (planner.extent(*group) for group in groups if planner.stride(use.loads[0], group[-1].name) == 1)
    return max(runs, default=1) * use.access.dtype.itemsize


def _distinct(planner: Planner, mapping: LoopMapping, use: MappedOperand, size: dict[str, Any], turns: Any) -> Any:
    """What part of an operand's tiles comes from afar, given that windows overlap and that a core can keep one."""
    axes = {axis for group in (*mapping.groups.values(), mapping.batch, mapping.reducing) for axis in group}
    used = planner.extent(*(axis for axis in axes if axis.name in use.value.variables))
    whole = math.prod(map(planner.number, use.loads[0].buffer.shape))
    part, is_kept = min(whole / used, 1), not mapping.batch
    for name in (str(name) for name in use.axes if name in mapping.target.axes):
        extent, row = planner.extent(*mapping.groups[name]), planner.extent(*mapping.groups[name][1:])
        box = np.minimum((np.ceil(size[name] / row) + 2 * (whole < used)) * row, extent)
        part, is_kept = part * np.maximum(box / size[name], 1), is_kept & (size[name] >= extent)
    return part / np.where(is_kept, turns, 1)


def map_product(planner: Planner, block: str, loops: Sequence[str], allowance: Allowance) -> bool:
    """False if no matrix unit can run the block."""
    is_summed = _starts_elsewhere(planner.block(block).node)
    shapes = (best_shape(planner, mapping, allowance, is_summed) for mapping in candidates(planner, block, loops))
    if not (found := sorted((shape for shape in shapes if shape.cycles < math.inf), key=lambda shape: shape.cycles)):
        return False
    shape = found[planner.pick(block, "mapping", 0, range(min(len(found), 3)), structural=True)]
    sizes = {name: planner.pick(block, f"tile {name}", n, shape.options[name]) for name, n in shape.sizes.items()}
    with planner.attempt() as outcome:
        _run_in_tiles(planner, block, loops, replace(shape, sizes=sizes), allowance, is_summed)
    if outcome.refusal:
        planner.note(f"{block} does not run on a matrix unit: {outcome.refusal}")
    else:
        winner, *others = ((s.mapping.label(s.mapping.members[0]), s.cycles) for s in (shape, *found))
        planner.compare(f"the mapping of {block}", winner, others)
    return not outcome.refusal


def _starts_elsewhere(block: Block) -> bool:
    """A matrix unit starts from a constant. Anything else is added to its sums by the vector unit."""
    return not block.init or constant_value(block.init.value) is None


def _run_in_tiles(
    planner: Planner, block: str, names: Sequence[str], shape: Shape, allowance: Allowance, is_summed: bool
) -> None:
    s, mapping, target = planner.schedule, shape.mapping, accelerator_of(planner)
    extents, inside = mapping.members[0].extents, [a.name for group in mapping.groups.values() for a in group]
    passes = [axis.name for axis in mapping.reducing if axis.name not in inside]
    batch, paths = [n for n in names if n not in (*inside, *passes)], operand_paths(planner, block, mapping.inputs)
    s.reorder(*batch, *passes, *inside)
    parts = {name: s.split(fused(planner, group), shape.sizes[name]) for name, group in mapping.groups.items()}
    grid = [*batch, *(tile for name, (tile, _) in parts.items() if name in mapping.target.axes)]
    steps = [*passes, *(tile for name, (tile, _) in parts.items() if name not in mapping.target.axes)]
    points = {name: own for name, (_, own) in parts.items()}
    s.reorder(*grid, *steps, *points.values())
    cores, allowance = share_among_cores(planner, grid, allowance)
    at, total = s.loops(block)[-len(steps) - len(points) - 1], block
    if is_summed:
        steps[:1] = s.split(steps[0], length(planner, steps[0]))
        block = s.rfactor(steps[0], block)
        paths = {use: (1, *path[1:]) for use, path in paths.items()}
    sums, axes = _target_of(planner, block), [points[str(name)] for name in mapping.target.axes]
    result = s.reindex(block, sums, at=at, axes=axes, memory=mapping.target.operand.memory)
    staged = [
        stage(planner, block, use, paths[use], steps[-1], [points[str(name)] for name in use.axes])
        for use in mapping.inputs
    ]
    s.pad(block, *points.values())
    repeats, own = zip(*(s.split(loop, extents[name]) for name, loop in points.items()), strict=True)
    s.reorder(*repeats, *own)
    s.tensorize(s.blockize(own[0]), mapping.family.sample)
    once = math.prod(shape.sizes[name] / extents[name] for name in extents) * mapping.members[0].cycles
    for name, use in zip(staged, mapping.inputs, strict=True):
        route(planner, name, len(use.axes), allowance, once / len(staged))
    if is_summed:
        s.set_scope(sums, target.vector.memory)
    _send_results(planner, f"{result}_store", len(axes), extents[str(mapping.target.axes[0])], allowance)
    if is_summed:
        route(planner, total, len(s.loops(total)) - s.loops(total).index(at) - 1, allowance)
    bind_to_cores(planner, cores)
    planner.note(_note(planner, total, shape))


def _target_of(planner: Planner, block: str) -> str:
    if not (store := planner.block(block).node.store):
        raise ScheduleError("it is not one store.")
    return store.buffer.name


def _send_results(planner: Planner, block: str, rank: int, unit: int, allowance: Allowance) -> None:
    s, target, store = planner.schedule, accelerator_of(planner), planner.block(block).node.store
    source = store and padded_source(store.value)
    assert store and source
    if len(target.route(source.buffer.memory, store.buffer.memory)) > 1:
        rows, *others = s.loops(block)[-rank:]
        room = target.memory(target.vector.memory).capacity * allowance.share / 2
        most = min(room // (length(planner, *others) * source.dtype.itemsize), length(planner, rows) // _STRIPS)
        if (strip := max(int(most) // unit, 1) * unit) < length(planner, rows):
            s.split(rows, strip)
    route(planner, block, rank, replace(allowance, share=0))


def _note(planner: Planner, block: str, shape: Shape) -> str:
    mapping = shape.mapping
    unit = accelerator_of(planner).matrix_unit(mapping.family.sample)
    sides = (f"{shape.sizes[n]} of {', '.join(axis.name for axis in group)}" for n, group in mapping.groups.items())
    where = f"{mapping.family.sample.name} of the {unit and unit.name} unit"
    return f"{block} runs on {where}, in tiles of {' by '.join(sides)}."
