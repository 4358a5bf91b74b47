"""Blocks the algorithms that update a matrix in place by products of its own parts.

LU, Cholesky and triangular solves are tiled as bands. In a tile, the steps of the reduction that every element takes
depend on nothing else in it, so they are split off as a plain contraction. Floyd and Warshall's algorithm is no band;
there the contractions read saved copies of the pivot rows and columns.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import compress

from tilewright.analysis.bands import Band
from tilewright.analysis.contractions import Contraction, block_contraction
from tilewright.auto import cost
from tilewright.auto.affine.wavefronts import wavefront
from tilewright.auto.context import Declined, LoopRole, Planner
from tilewright.auto.contraction.driver import find_mappings, open_blocks, tensorize
from tilewright.auto.contraction.normalization import move_batch_outward
from tilewright.auto.contraction.steps import order_loops
from tilewright.auto.cpu.contractions import RegisterTiles, SizeFilter, cpu_tensorizers
from tilewright.auto.cpu.movement import schedule_copy
from tilewright.ir.bounds import ranges_of, symbolic_bound
from tilewright.ir.buffer import LOCAL
from tilewright.ir.conditions import variable_bounds
from tilewright.ir.expr import Constraint, Load
from tilewright.ir.index import Index, greatest, index, least
from tilewright.ir.nests import axes_of, perfect_nest
from tilewright.ir.sites import Site
from tilewright.ir.stmt import Block, Loop, Origin, variables_of
from tilewright.ir.substitute import bound_store, substitute
from tilewright.schedule.edits import blocks_in_scope
from tilewright.schedule.reindexing import occurrences

_SIDES = (96, 48, 144, 192, 288)
"""The sides of a tile. The first is large enough to amortize packing, and small enough for wide wavefronts."""
_SMALL_ROWS = 8
"""A small tile has so many rows of one vector each. That hides the latency, and leaves few steps to plain loops."""
_STRIP_ROWS = 16
_MIN_STEPS = 24
_PIVOTS = 32
"""How many pivots are saved at a time."""
_MIN_PIVOT_INSTANCES = 1 << 28
"""Saving pivots makes much more code, which fewer updates than this do not repay."""

Origins = Collection[Origin | None]
"""The source lines of the updates, by which their copies are known after a loop is partitioned."""


def prepare_matrix_updates(planner: Planner) -> None:
    """Blocks each product that reads its own pivots, and turns back substitutions into bands."""
    for block, loops in open_blocks(planner):
        if not loops or not cost.is_worth_restructuring(planner, planner.loop(loops[0]).node):
            continue
        if _matrix_product(planner, planner.block(block), loops):
            with planner.attempt():
                move_batch_outward(planner, block, loops, RegisterTiles(planner, planner.target.threads))
        site = planner.block(block)
        if product := _matrix_product(planner, site, loops):
            _follow_dependences(planner, site, product, loops[0])
            if _has_pivots(planner, site, product):
                with planner.attempt(f"Saving the pivots of {block}"):
                    _block_by_pivots(planner, block, product)


def _matrix_product(planner: Planner, site: Site[Block], loops: Sequence[str]) -> Contraction | None:
    """Returns a block's contraction with one loop each for rows, columns and the reduction. Others join the batch."""
    found = block_contraction(site, loops)
    if not found or not found.is_two_sided or len(found.reducing) > 1:
        return None
    target = bound_store(site.node).target
    (*rows, row), (*columns, column) = (planner.by_stride(target, side) for side in (found.rows, found.columns))
    return replace(found, batch=(*found.batch, *rows, *columns), rows=(row,), columns=(column,))


def _follow_dependences(planner: Planner, site: Site[Block], product: Contraction, root: str) -> None:
    """Reverses a reduction that reads results in the opposite order to that in which they are finished."""
    (step,) = product.reducing
    writes = [access for access in planner.loop(root).accesses if access.write]
    directions = {
        (read.coefficient(step) or 0) * (written.coefficient(loop) or 0)
        for load in product.operands
        for write in writes
        if write.buffer == load.buffer
        for read, written in zip(load.indices, write.indices, strict=True)
        for loop in (*product.rows, *product.columns)
    }
    if directions - {0} == {-1}:
        with planner.attempt(f"Reversing the reduction of {site.node.name}"):
            planner.schedule.reverse(step)


def block_band(planner: Planner, band: Band, wants_threads: bool) -> bool:
    """Tiles a band around the products in it. Returns whether it has any."""
    s = planner.schedule
    names = [loop.name for loop in band.loops]
    inner = (site for site in blocks_in_scope(planner.loop(names[0])) if site.loops[-1].name == names[-1])
    products = [(site, product) for site in inner if (product := _matrix_product(planner, site, names))]
    if not products or not _suits_tiles(planner, *products[0], names):
        return False
    first, product = products[0]
    updates = [site for site, other in products if (other.rows, other.columns) == (product.rows, product.columns)]
    origins = {site.node.origin for site in updates}
    target = bound_store(first.node).target
    (step,) = product.reducing
    row, column = planner.by_stride(target, product.rows + product.columns)
    small = {row: _SMALL_ROWS, column: planner.target.lanes(target.dtype)}
    bounding = variables_of(value for site in updates for value in _limits(site, step, small))
    free = list(compress(names, band.coincident))
    spatial = sorted(small, key=lambda name: name not in free)
    sizes = [small[name] if name in bounding else None for name in spatial]
    batch = [name for name in names if name not in (*spatial, step)]
    order_loops(planner, first.node.name, [*batch, *(name for name in names if name not in batch)])
    planner.assign(LoopRole.TILES, *batch)
    fits = 3 * _SIDES[0] ** 2 * target.dtype.itemsize <= planner.target.caches[1]  # a tile of each operand
    side = planner.pick(names[0], "side", _SIDES[0] if fits else min(_SIDES), _SIDES)
    remainders = [[*spatial, step]]
    if planner.length(step) > 1.5 * side:
        tiles, (*points, step) = s.tile([*spatial, step], [side] * 3)
        planner.assign(LoopRole.TILES, *tiles)
        if wants_threads and planner.length(*batch) < planner.target.threads and spatial[0] not in free:
            wavefront(planner, *tiles[:2])
        remainders = [s.loops(rest)[-3:] for rest in _split_off(planner, origins, tiles[-1], points, step, None)]
        planner.note(f"Loops {', '.join(names)} run in tiles of side {side}.")
    for loops in remainders:
        _block_small_tiles(planner, origins, loops, sizes, spatial.index(row), small[column])
    planner.note(f"The steps that all elements of a tile of {target.buffer.name} take run as a plain product.")
    return True


def _suits_tiles(planner: Planner, site: Site[Block], product: Contraction, loops: Sequence[str]) -> bool:
    """Says whether register tiles can take a product, and beat vectors along its batch."""
    if any(planner.stride(bound_store(site.node).target, name) == 1 for name in product.batch):
        return False
    mappings = find_mappings(planner, site.node.name, loops, RegisterTiles(planner, 1))
    return planner.length(*product.reducing) >= _MIN_STEPS and any(mappings)


def _block_small_tiles(
    planner: Planner, origins: Origins, loops: Sequence[str], sizes: Sequence[int | None], row: int, lanes: int
) -> None:
    """Tiles the two spatial `loops` that have a size, and splits off the full steps of the reducing loop after them."""
    s, (*spatial, step) = planner.schedule, loops
    splits = [s.split(name, size) if size else [name] for name, size in zip(spatial, sizes, strict=True)]
    tiles, points = [parts[0] for parts in splits if len(parts) > 1], [parts[-1] for parts in splits]
    s.reorder(*tiles, step, *points)
    planner.assign(LoopRole.TILES, *(loop.name for loop in planner.loop(step).loops[-len(tiles) - 1 :]))
    most = 3 * _SMALL_ROWS * lanes // 2 if sizes[1 - row] else math.inf
    for rest in _split_off(planner, origins, step, points, None, lambda extents: math.prod(extents) <= most):
        if not sizes[row]:  # Each of the last steps visits all rows, which must stay in the first-level cache.
            step, *points = s.loops(rest)[-3:]
            strips, points[row] = s.split(points[row], _STRIP_ROWS)
            s.reorder(strips, step, *points)
            planner.assign(LoopRole.TILES, strips)


def _limits(site: Site[Block], step: str, others: Collection[str]) -> list[Index]:
    """Returns the inequalities of a block's instances that tie a reducing loop to some others."""
    conditions = (c for c in site.inside.conditions if isinstance(c, Constraint) and not c.equality)
    return [c.index for c in conditions if c.index.coefficient(step) and not c.variables.isdisjoint(others)]


def _updates(planner: Planner, loop: str, origins: Origins) -> list[Site[Block]]:
    found = ((site, block_contraction(site)) for site in blocks_in_scope(planner.loop(loop)))
    return [site for site, product in found if site.node.origin in origins and product and product.is_two_sided]


def _split_off(
    planner: Planner,
    origins: Origins,
    loop: str,
    points: Sequence[str],
    inner: str | None,
    admits: SizeFilter | None,
) -> list[str]:
    """Tensorizes the iterations of a reducing loop that are full for a tile. Returns a block of each other part.

    `points` are the tile's spatial loops, and `inner` is a further reducing one inside it.
    """
    s = planner.schedule
    updates = _updates(planner, loop, origins)
    site = updates[0]
    limits = [value for update in updates for value in _limits(update, loop, points)]
    over = ranges_of(axis for axis in site.axes if axis.name in (*points, inner))
    worst = (symbolic_bound(value, over, site.context.ranges, False) for value in limits)
    starts, stops = variable_bounds([value for value in worst if value is not None], loop)
    full = loop
    others = []
    if starts:
        head, full = s.partition(full, greatest(*starts))
        others.append(head)
    if stops:
        full, tail = s.partition(full, least(*stops))
        others.append(tail)
    depth = len(planner.loop(full).loops)
    for update in _updates(planner, full, origins):
        tensorize(planner, update.node.name, s.loops(update.node.name)[depth:], cpu_tensorizers(planner, 1, admits))
    return [update.node.name for name in others for update in _updates(planner, name, origins)[:1]]


def _has_pivots(planner: Planner, site: Site[Block], product: Contraction) -> bool:
    """Says whether each step updates a whole matrix from its own row and column, as in `D[i, k] + D[k, j]`."""
    target = bound_store(site.node).target
    (step,) = product.reducing
    sides = (*product.rows, *product.columns)
    pivots = {substitute(target, {name: index(step)}) for name in sides}
    loops, body = perfect_nest(planner.loop(step).node)
    is_whole = {loop.name for loop in loops[1:]} == {*sides} and body == (site.node,) and not site.node.domain
    is_whole &= len({(axis.start, planner.extent(axis)) for axis in axes_of(loops)}) == 1
    is_large = planner.length(step) >= 4 * _PIVOTS and planner.extent(*site.axes) >= _MIN_PIVOT_INSTANCES
    return is_whole and is_large and pivots == {*product.operands}


def _block_by_pivots(planner: Planner, block: str, product: Contraction) -> None:
    """Runs the rows and columns of some pivots as written, and then the four corners around them as products.

    Each part saves the pivot's row and column at the moment when it would have read them, so no result changes.
    """
    s = planner.schedule
    target = bound_store(planner.block(block).node).target
    (*outer, step, _, _) = s.loops(block)
    rows, columns = planner.by_stride(target, product.rows + product.columns)
    order_loops(planner, block, [rows, columns])
    start = planner.loop(step).node.axes[0].start
    blocks, step = s.split(step, _PIVOTS)
    first = start + index(blocks) * _PIVOTS

    def thirds(loop: str, begin: Index = first, count: int = _PIVOTS) -> list[str]:
        """Cuts a loop at both ends of some pivots, and returns the block in each part."""
        before, rest = s.partition(loop, begin)
        parts = before, *s.partition(rest, begin + count)
        return [blocks_in_scope(planner.loop(part))[0].node.name for part in parts]

    def save(block: str, loop: str) -> str:
        """Copies the operand of a block that runs along one of its loops, in each step."""
        node = planner.block(block).node
        assert node.store
        along = [loop in substitute(load, node.bindings).variables for load in occurrences(node.store, target.buffer)]
        return s.reindex(block, target.buffer.name, at=step, occurrence=along.index(True, 1))

    corners: list[str] = []
    middles = []
    above, level, below = thirds(rows)
    beside = thirds(s.loops(level)[-1], first + index(step), 1)
    for name in beside[::2]:
        s.vectorize(s.loops(name)[-1])
    planner.finish(*beside)
    for side in above, below:
        save(side, s.loops(side)[-1])
        left, middle, right = thirds(s.loops(side)[-1])
        s.fission(s.loops(middle)[-2])
        corners += left, right
        middles.append((save(left, s.loops(left)[-2]), middle, save(right, s.loops(right)[-2])))
    threads = planner.target.threads if planner.length(*product.batch) < planner.target.threads else 1
    tensorizers = cpu_tensorizers(planner, threads, lambda extents: all(_PIVOTS % n == 0 for n in extents))
    for corner in corners:
        if not tensorize(planner, corner, s.loops(corner)[len(outer) + 1 :], tensorizers):
            raise Declined("no register tile can take its corners.")
    for parts in middles:
        _run_in_strips(planner, parts, target, rows, len(outer) + 1)
    planner.assign(LoopRole.TILES, *outer, blocks)
    planner.assign(LoopRole.SERIAL, planner.loop(blocks).below(Loop)[1].node.name)
    planner.note(f"{block} saves the rows and columns of {_PIVOTS} pivots at a time, and updates the rest by products.")


def _run_in_strips(planner: Planner, blocks: Sequence[str], target: Load, row: str, depth: int) -> None:
    """Takes some blocks through all steps a strip of rows at a time, on a copy whose vectors run across the rows."""
    s, buffer = planner.schedule, target.buffer
    step = s.loops(blocks[0])[depth]
    strips, rows = s.split(s.merge(*(s.loops(name)[depth + 1] for name in blocks)), planner.target.lanes(buffer.dtype))
    s.reorder(strips, step)
    copies = s.cache(buffer.name, LOCAL, blocks[0], blocks[-1], at=strips)
    s.transpose(copies[0], sorted(range(len(buffer.shape)), key=lambda axis: row in target.indices[axis].variables))
    s.fission(rows)
    s.reorder(*s.loops(blocks[1])[:-3:-1])
    for name in blocks:
        s.vectorize(s.loops(name)[-1])
    for name in copies:
        schedule_copy(planner, name)
    planner.finish(*blocks)
    planner.assign(LoopRole.TILES, strips)
