"""Describes how the loops of a mapped reduction are tiled, and how each input reaches the instruction."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.analysis.proofs import holds
from tilewright.auto import cost
from tilewright.auto.context import LoopRole, Planner
from tilewright.auto.contraction.mappings import Group, LoopMapping, MappedOperand, fits, is_dense
from tilewright.ir.bounds import ranges_of, size_ranges
from tilewright.ir.dtypes import is_integer
from tilewright.ir.expr import Load, Select, in_shape
from tilewright.ir.index import Expr, product
from tilewright.ir.node import find
from tilewright.ir.reductions import LONG_TILE_SUM
from tilewright.ir.stmt import Axis, read_by, variables_of
from tilewright.targets.intrinsics.families import Member

_OPEN_LENGTH = 48
_MIN_READS = 1.5
"""How often a window has to read the average element. With 3 x 3 taps and a stride of 2, that is about twice."""


@dataclass(frozen=True)
class TiledLoop:
    """Holds loops that are fused, and then split by the extent of a loop of the instruction if they run along one."""

    group: Group
    axis: str | None = None
    size: int = 1
    least: int = 1
    """How long they are taken to be at least."""
    is_exact: bool = False
    """Whether each call gives its extent, so that a shorter tile needs no padding."""

    def count(self, planner: Planner) -> int:
        """Returns how many tiles lie along the loops."""
        return -(-max(planner.extent(*self.group), self.least) // self.size)

    @property
    def is_open(self) -> bool:
        """Says whether the number of tiles depends on a symbolic size."""
        return any(axis.extent.terms for axis in self.group)

    @property
    def is_ragged(self) -> bool:
        """Says whether the last tile may be partial."""
        extents = [axis.extent.constant for axis in self.group]
        is_cut = None in extents or math.prod(filter(None, extents)) % self.size > 0
        return self.size > 1 and is_cut and not self.is_exact

    def moves(self, use: MappedOperand) -> bool:
        """Says whether the loops index an operand."""
        return any(axis.name in use.value.variables for axis in self.group)


@dataclass(frozen=True)
class TileInput:
    """Says how an input of a register tile is read."""

    use: MappedOperand
    wide: bool
    tall: bool
    """Whether it changes along the tile's columns, and along its rows."""
    packed: bool
    once: bool
    """Whether it is packed before the tiles start, rather than by each task."""
    frozen: bool
    can_stay: bool
    """Whether the instruction could read it where it is."""


@dataclass(frozen=True)
class RegisterTile:
    """Holds a mapping with the instruction's size chosen. Columns run along the last axis of its results."""

    mapping: LoopMapping
    member: Member
    batch: tuple[TiledLoop, ...]
    rows: TiledLoop
    columns: TiledLoop
    steps: tuple[TiledLoop, ...]
    feeds: tuple[TileInput, ...]
    is_long_sum: bool
    """Whether it may add so many floats that each pass has to start from zero, to keep their low bits."""

    def overlaps(self, run: TiledLoop) -> bool:
        """Says whether different iterations of some loops may write the same result."""
        return any(axis.name in self.mapping.overlapping for axis in run.group)

    @property
    def runs(self) -> list[TiledLoop]:
        """Returns all its loops, from the outermost."""
        return [run for run in (*self.batch, self.columns, self.rows, *self.steps) if run.group]


def _size(planner: Planner, use: MappedOperand) -> int:
    return max(math.prod(map(planner.number, load.buffer.shape)) for load in use.loads)


def _is_frozen(planner: Planner, use: MappedOperand) -> bool:
    return bool(planner.frozen) and read_by(use.value) <= planner.frozen


def is_reused(planner: Planner, mapping: LoopMapping, use: MappedOperand) -> bool:
    """Says whether tiling can save loads of an input, or the input can be packed for free."""
    axes = mapping.axes
    idle = [axis for axis in axes if axis.name not in use.value.variables]
    if (
        _is_frozen(planner, use)
        or planner.extent(*idle) > 1
        or planner.extent(*axes) >= _MIN_READS * _size(planner, use)
    ):
        return True
    # A strip reads only some rows of an array, so its windows are looked for in the subscripts.
    results = mapping.target.value.variables
    steps = {axis.name for axis in mapping.reducing if axis.extent.constant != 1}
    is_in_strip = planner.has_role(LoopRole.STRIPS, *use.value.variables)
    return is_in_strip and any(at.variables & results and at.variables & steps for at in use.loads[0].indices)


def least_length(mapping: LoopMapping, axis: str) -> int:
    """Returns the least extent to plan for along a loop of the instruction.

    An open loop that alone reuses an input of a fixed shape, such as weights, is a batch, and may well grow.
    """
    spatial = (*mapping.batch, *(each for name in mapping.target.axes for each in mapping.groups[str(name)]))
    for use in mapping.inputs:
        idle = tuple(each for each in spatial if each.name not in use.value.variables)
        is_fixed = not variables_of(extent for load in use.loads for extent in load.buffer.shape)
        if is_fixed and len(idle) == 1 and idle[0].extent.terms and idle == mapping.groups[axis]:
            return _OPEN_LENGTH
    return 1


def tile_of(planner: Planner, mapping: LoopMapping, member: Member) -> RegisterTile:
    """Builds the tile for one size of a mapping's instruction, with the usual handling of each input."""
    along = {
        name: TiledLoop(group, name, member.extents[name], least_length(mapping, name), mapping.is_exact(name))
        for name, group in mapping.groups.items()
    }
    *others, rows, columns = TiledLoop(()), TiledLoop(()), *(along[str(name)] for name in mapping.target.axes)
    by_last = {run.group[-1]: run for run in along.values() if run.group}
    fused = [axis for run in by_last.values() for axis in run.group[:-1]]
    steps = tuple(by_last.get(axis, TiledLoop((axis,))) for axis in mapping.reducing if axis not in fused)
    outside = sorted(mapping.batch, key=lambda axis: axis.name in mapping.overlapping)
    batch = (*(TiledLoop((axis,)) for axis in outside), *(run for run in others if run.group))

    def feed(use: MappedOperand) -> TileInput:
        wide = columns.moves(use)
        tall = rows.moves(use)
        frozen = _is_frozen(planner, use)
        # Spare terms need a neutral value, and repeating the last row breaks the spacing of rows.
        packed = not fits(planner, use, mapping, member)
        packed |= any(run.is_ragged and (wide or not _has_room(planner, mapping, use, run)) for run in steps)
        spaced = use.axes if use.operand.strided else use.axes[len(use.axes) - use.operand.contiguous :]
        packed |= any(run.is_ragged and run.axis in spaced for run in (*batch, rows))
        is_temporary = read_by(use.value).isdisjoint(buffer.name for buffer in planner.program.inputs)
        packed |= is_temporary and isinstance(use.value, Select) and (rows.is_ragged or columns.is_ragged)
        can_stay = not packed
        if wide:
            packed |= frozen or (bool(rows.group) and not tall)
            is_shared = bool(batch) and not tall and not any(run.moves(use) for run in batch)
            return TileInput(use, wide, tall, packed, frozen or is_shared, frozen, can_stay)
        packed = packed or not _stays_near(planner, use, mapping.reducing)
        axes = [axis for run in (rows, *steps) for axis in run.group if axis.name in use.value.variables]
        once = frozen or (not any(run.moves(use) for run in batch) and planner.extent(*axes) <= _size(planner, use))
        return TileInput(use, wide, tall, packed, once, frozen, can_stay)

    terms = product(axis.extent for axis in mapping.reducing).constant
    is_long = mapping.is_free_sum and (terms is None or terms > LONG_TILE_SUM)
    return RegisterTile(mapping, member, batch, rows, columns, steps, tuple(map(feed, mapping.inputs)), is_long)


def with_wide_inputs_in_place(tile: RegisterTile) -> RegisterTile | None:
    """Returns the tile without the copies that its tasks make just for speed, if it has any."""
    optional = [each for each in tile.feeds if each.wide and each.packed and each.can_stay and not each.once]
    if not optional or tile.columns.is_ragged:
        return None
    return replace(tile, feeds=tuple(replace(each, packed=False) if each in optional else each for each in tile.feeds))


def with_narrow_inputs_in_strips(tile: RegisterTile) -> RegisterTile | None:
    """Returns the tile with copies for each strip in place of whole ones, if a dot product needs any."""
    whole = [each for each in tile.feeds if not each.wide and each.packed and each.once and not each.frozen]
    if not whole or all(loop.size == 1 for loop in tile.steps):
        return None
    return replace(tile, feeds=tuple(replace(each, once=False) if each in whole else each for each in tile.feeds))


def _has_room(planner: Planner, mapping: LoopMapping, use: MappedOperand, step: TiledLoop) -> bool:
    """Says whether spare terms can read an input of integers in place. Reads outside it stand for a future border."""
    last = step.group[-1]
    rounded = replace(last, stop=last.start + step.count(planner) * step.size)

    def is_inside(axes: Sequence[Axis]) -> bool:
        ranges = size_ranges(planner.program) | ranges_of(axes)
        bounds = (c for load in use.loads for c in in_shape(load.indices, load.buffer.shape))
        return all(holds(bound, ranges) for bound in bounds if bound.variables <= ranges.keys())

    if not is_integer(use.value.dtype) or len(step.group) > 1 or step.is_open or mapping.workload.conditions:
        return False
    return is_inside([*mapping.workload.axes, rounded]) or not is_inside(mapping.workload.axes)


def _stays_near(planner: Planner, use: MappedOperand, reducing: tuple[Axis, ...]) -> bool:
    """Says whether the steps of the reduction stay on a cache line of a load, or at least in the first cache."""
    step = planner.stride(use.loads[0], reducing[-1].name) * use.value.dtype.itemsize
    return step <= 16 or step * planner.extent(*reducing) <= cost.room(planner.target, 0)


def streams(planner: Planner, tile: RegisterTile, use: MappedOperand) -> bool:
    """Says whether an input is consecutive in memory along the last step, which may be several fused loops."""
    return is_dense(planner, use.value, tile.steps[-1].group)


def scatter_conflicts(planner: Planner, result: Expr, loop: str) -> bool:
    """Says whether the lanes of a vector of results along a loop would evict each other from the first cache."""
    step = (planner.offset(find(Load, result)[0]).coefficient(loop) or 0) * result.dtype.itemsize
    return cost.runs_conflict(planner.target.levels[0], planner.target.lanes(result.dtype), step)
