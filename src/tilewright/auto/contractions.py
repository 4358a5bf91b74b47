"""Finding the blocks that an outer-product tile can compute, and the ways to map their loops onto it.

Loops are told apart only by which operands they index. One that indexes the target and one factor runs along the
tile's rows or columns, one that does not index the target reduces, and any other stays outside.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from tilewright.auto.planner import Planner
from tilewright.ir.expr import Load, Op, can_fail
from tilewright.ir.index import Expr, Index, has_data
from tilewright.ir.node import find
from tilewright.ir.reductions import reduction_of
from tilewright.ir.sites import Site
from tilewright.ir.stmt import Axis, Block, read_by
from tilewright.targets.tiles import SYMBOLS, TILE_TYPES


@dataclass(frozen=True)
class Mapping:
    """`target += scalar * vector`, with each loop given a role. Loops of one role are fused in their order here."""

    combiner: str
    target: Load
    scalar: Expr
    """The factor that is broadcast: it does not change along the columns."""
    vector: Expr
    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    reducing: tuple[Axis, ...]


def factors(site: Site[Block]) -> tuple[str, Load, Expr, Expr] | None:
    """The combiner, target and factors, in terms of the loops, if the block accumulates products."""
    store = site.node.store
    reduction = reduction_of(store) if store and not can_fail(store) else None
    if not store or not reduction or reduction.combiner not in SYMBOLS or store.buffer.dtype not in TILE_TYPES:
        return None
    match reduction.term:
        case Op("mul", (first, second)) if not any(map(has_data, find(Index, store))):
            resolve = site.context.inside(site.node).resolve
            target = resolve(store.target)
            assert isinstance(target, Load)
            return reduction.combiner, target, resolve(first), resolve(second)
    return None


def _step(planner: Planner, operand: Expr, axis: Axis) -> int:
    return max((planner.stride(load, axis.name) for load in find(Load, operand)), default=0)


def mappings(planner: Planner, site: Site[Block], axes: Sequence[Axis]) -> Iterator[Mapping]:
    """Each way to give the loops `axes` roles. Either factor can be the vector."""
    if (parts := factors(site)) is None:
        return
    combiner, target, first, second = parts
    axes = [axis for axis in axes if axis.extent.constant != 1]
    spatial = sorted((a for a in axes if a.name in target.variables), key=lambda a: -planner.stride(target, a.name))
    for scalar, vector in (first, second), (second, first):
        rows = [axis for axis in spatial if axis.name not in vector.variables]
        columns = [axis for axis in spatial if axis.name not in scalar.variables and axis not in rows]
        reducing = [axis for axis in axes if axis not in spatial]
        if not planner.program.strict:
            reducing.sort(key=partial(_step, planner, scalar), reverse=True)
        # Packing a factor pays only if it is frozen, or is used for several rows.
        if (
            columns
            and reducing
            and read_by(vector)
            and (rows or (planner.frozen and read_by(vector) <= planner.frozen))
        ):
            for fused in dict.fromkeys((len(columns), 1)):
                batch = [axis for axis in spatial if axis not in (*rows, *columns[-fused:])]
                yield Mapping(
                    combiner,
                    target,
                    scalar,
                    vector,
                    tuple(batch),
                    tuple(rows),
                    tuple(columns[-fused:]),
                    tuple(reducing),
                )
