"""Contractions inside triangular and in-place nests, such as those of LU, Cholesky and triangular solves.

In a tile, the steps of the reduction that every element of the tile takes depend on nothing else in it, so they
are split off as a plain contraction. What is left is tiled again at the size of a register tile, and split likewise.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from tilewright.analysis.bands import Band
from tilewright.auto.affine.wavefronts import wavefront
from tilewright.auto.context import LoopRole, Planner
from tilewright.auto.contraction.driver import tensorize
from tilewright.auto.contraction.mappings import workload
from tilewright.auto.cpu.contractions import cpu_tensorizers
from tilewright.ir.bounds import ranges_of, symbolic_bound
from tilewright.ir.conditions import variable_bounds
from tilewright.ir.expr import Constraint, Load, Op
from tilewright.ir.index import Expr, Index, greatest, least
from tilewright.ir.intrinsic import MULTIPLY_ADD
from tilewright.ir.reductions import Reduction, reduction_of
from tilewright.ir.sites import Site
from tilewright.ir.stmt import Block, Origin, variables_of
from tilewright.schedule.edits import blocks_in_scope
from tilewright.targets.intrinsics.register_tiles import TILE_TYPES, product_cycles, product_shapes

_SIDE = 96
"""About the side of a tile: large enough to amortize packing, and small enough for wide wavefronts."""


@dataclass(frozen=True)
class _Roles:
    """The loops of a band, by what they do in a contraction."""

    block: Site[Block]
    row: str
    column: str
    step: str


def _factors(site: Site[Block]) -> tuple[Load, Expr, Expr] | None:
    """The target and the factors, in terms of the loops, if the block accumulates products."""
    nest = workload([site], site.axes)
    match nest and reduction_of(nest.stores[0]):
        case Reduction(combiner, Op("mul", (first, second))) if (
            nest and combiner in MULTIPLY_ADD and first.dtype in TILE_TYPES
        ):
            return nest.stores[0].target, first, second
    return None


def _roles(planner: Planner, band: Band) -> Iterator[_Roles]:
    names = [loop.name for loop in band.loops]
    for site in blocks_in_scope(planner.loop(names[0])):
        if len(names) == 3 and site.loops[-1].name == names[-1] and (parts := _factors(site)):
            target, first, second = parts
            spatial = sorted(target.variables.intersection(names), key=lambda name: -planner.stride(target, name))
            steps = [name for name in names if name not in spatial]
            own = [factor.variables.intersection(names) for factor in (first, second)]
            if len(steps) == 1 and all({name, *steps} in own for name in spatial):
                yield _Roles(site, spatial[0], spatial[1], steps[0])


def block_contraction(planner: Planner, band: Band, wants_threads: bool) -> bool:
    """Returns whether the band has such a contraction."""
    found = list(_roles(planner, band)) if all(planner.extent(*loop.axes) > 1 for loop in band.loops) else []
    if not found or not (roles := found[0]).block.node.store:
        return False
    alike = [other.block for other in found if (other.row, other.column) == (roles.row, roles.column)]
    s, dtype, origins = planner.schedule, roles.block.node.store.buffer.dtype, {site.node.origin for site in alike}
    shapes = [shape for shape in product_shapes(planner.target) if shape[1] <= 2 and _SIDE % shape[0] == 0]
    rows, vectors = min(shapes, key=lambda shape: product_cycles(planner.target.core, dtype, *shape) / math.prod(shape))
    small = {roles.row: rows, roles.column: vectors * planner.target.lanes(dtype)}
    unit = math.lcm(*small.values())
    sides = [unit * max(round(side / unit), 1) for side in (_SIDE, 48, 72, 144, 192, 288)]
    side = planner.pick(band.loops[0].name, "side", sides[0], dict.fromkeys(sides))
    bounding = variables_of(value for site in alike for value in _limits(site, roles.step, small))
    free = {loop.name for loop, flag in zip(band.loops, band.coincident, strict=True) if flag}
    order = sorted(small, key=lambda name: name not in free)
    (first, second, steps), (*points, step) = s.tile([*order, roles.step], [side] * 3)
    planner.assign(LoopRole.TILES, first, second, steps)
    if wants_threads and not free:
        wavefront(planner, first, second)
    for rest in _split_off(planner, origins, steps, step, points):
        *_, tile_step, row, column, step = s.loops(rest)
        inner = dict(zip(order, (row, column), strict=True))
        splits = {name: s.split(inner[name], small[name]) for name in order if name in bounding}
        tiles, points = (
            [pair[0] for pair in splits.values()],
            [splits[n][1] if n in splits else inner[n] for n in order],
        )
        s.reorder(*tiles, step, *points)
        planner.assign(LoopRole.TILES, tile_step, *tiles)
        _split_off(planner, origins, step, None, points)
    planner.note(
        f"Loops {', '.join(loop.name for loop in band.loops)} run in tiles of side {side}. In each, and again in each "
        f"tile of {' x '.join(map(str, small.values()))}, the steps that all elements take are a plain contraction."
    )
    return True


def _limits(site: Site[Block], step: str, others: Collection[str]) -> list[Index]:
    """The inequalities of a block's instances that tie a reducing loop to some others."""
    conditions = (c for c in site.context.inside(site.node).conditions if isinstance(c, Constraint) and not c.equality)
    return [c.index for c in conditions if c.index.coefficient(step) and not c.variables.isdisjoint(others)]


def _updates(planner: Planner, loop: str, origins: Collection[Origin | None]) -> list[Site[Block]]:
    return [site for site in blocks_in_scope(planner.loop(loop)) if site.node.origin in origins and _factors(site)]


def _split_off(
    planner: Planner, origins: Collection[Origin | None], loop: str, inner: str | None, points: Sequence[str]
) -> list[str]:
    """Tensorizes the iterations of a reducing loop that are full for the tile. Returns the other parts' blocks."""
    s, updates = planner.schedule, _updates(planner, loop, origins)
    site, limits = updates[0], [value for update in updates for value in _limits(update, loop, points)]
    over = ranges_of(axis for axis in site.axes if axis.name in (*points, inner))
    worst = (symbolic_bound(value, over, site.context.ranges, False) for value in limits)
    starts, stops = variable_bounds([value for value in worst if value is not None], loop)
    full, others = loop, []
    if starts:
        head, full = s.partition(full, greatest(*starts))
        others.append(head)
    if stops:
        full, tail = s.partition(full, least(*stops))
        others.append(tail)
    depth = len(planner.loop(full).loops)
    for update in _updates(planner, full, origins):
        tensorize(planner, update.node.name, s.loops(update.node.name)[depth:], cpu_tensorizers(planner, threads=1))
    return [update.node.name for name in others for update in _updates(planner, name, origins)[:1]]
