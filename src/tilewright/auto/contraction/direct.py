"""Mapping blocks straight onto an instruction, without cache blocks or padding. Partial tiles keep their own loops."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tilewright.auto.context import Declined, Planner
from tilewright.auto.contraction.mappings import Group, LoopMapping, MappedOperand, fits
from tilewright.ir.expr import Load
from tilewright.ir.index import Expr, Index, index
from tilewright.ir.node import find
from tilewright.ir.substitute import substitute

_LEFTOVER_CYCLES = 2
"""What an instance outside the full tiles costs."""


def direct_cycles(planner: Planner, mapping: LoopMapping) -> float:
    """Infinite if no tile is full."""
    member = mapping.members[0]
    counts = [planner.extent(*group) // member.extents[name] for name, group in mapping.groups.items()]
    inside = [axis for group in mapping.groups.values() for axis in group]
    copied = [use for use in mapping.uses if not fits(planner, use, mapping, member)]
    movement = sum(math.prod(n.offset for n in use.access.buffer.shape) * (1 + use.written) for use in copied)
    leftover = planner.extent(*inside) - math.prod(counts) * math.prod(member.extents.values())
    outside = planner.extent(*(axis for axis in (*mapping.batch, *mapping.reducing) if axis not in inside))
    once = math.prod(counts) * (member.cycles + movement) + leftover * _LEFTOVER_CYCLES
    return outside * once if all(counts) else math.inf


def fused(planner: Planner, group: Group) -> str:
    names = [axis.name for axis in group]
    return planner.schedule.fuse(*names) if len(names) > 1 else names[0]


def run_directly(planner: Planner, blocks: Sequence[str], loops: Sequence[str], mapping: LoopMapping) -> list[str]:
    """`loops` are the innermost ones around the blocks, in the order wanted. Returns those outside the instruction."""
    s, member = planner.schedule, mapping.members[0]
    assert member.make
    paths = operand_paths(planner, blocks[0], mapping.inputs) if len(blocks) == 1 else {}
    inside = [axis.name for group in mapping.groups.values() for axis in group]
    outer, inner = [name for name in loops if name not in inside], {}
    s.reorder(*outer, *inside)
    for name, group in mapping.groups.items():
        loop = fused(planner, group)
        if any(mapping.meaning.inits) and group[-1] in mapping.reducing:
            inner[name] = loop  # an instruction that starts its own reduction has to run all of it
        else:
            tiles, inner[name] = s.split(loop, member.extents[name])
            outer.append(tiles)
    if not inner:
        outer[-1], inner[""] = s.split(outer[-1], 1)
    s.reorder(*outer, *inner.values())
    for use, path in paths.items():
        if not isinstance(use.value, Load) or use.value.dtype != use.access.dtype:
            positions = (
                substitute(value, {name: index(loop) for name, loop in inner.items()}) for value in use.access.indices
            )
            axes = [value for value in positions if value.terms]
            planner.finish(stage(planner, blocks[0], use, path, [None, *s.loops(blocks[0])[: -len(inner)]][-1], axes))
    with planner.attempt():
        s.vectorize([*inner.values()][-1])
    before = set(s.blocks())
    s.tensorize(s.blockize(next(iter(inner.values()))), member.make())
    planner.finish(*blocks, *(set(s.blocks()) - before))
    return outer


def _parts(value: Expr, path: tuple[int, ...] = ()) -> Iterator[tuple[Expr, tuple[int, ...]]]:
    yield value, path
    children = () if isinstance(value, Load | Index) else (c for c in value.children() if isinstance(c, Expr))
    for position, child in enumerate(children):
        yield from _parts(child, (*path, position))


def part_at(value: Expr, path: Sequence[int]) -> Expr:
    return next((part for part, where in _parts(value) if where == tuple(path)), value)


def operand_paths(planner: Planner, block: str, uses: Iterable[MappedOperand]) -> dict[MappedOperand, tuple[int, ...]]:
    """Where each operand stands in the block's value, which no change to its loops affects."""
    node = planner.block(block).node
    assert node.store
    parts = list(_parts(substitute(node.store.value, node.bindings)))
    return {use: next(path for value, path in parts if value == use.value) for use in uses}


def stage(
    planner: Planner,
    block: str,
    use: MappedOperand,
    path: Sequence[int],
    at: str | None,
    axes: Sequence[str | Index],
    memory: str | None = None,
) -> str:
    """Gives an input a copy of the type that the instruction wants, and by default in its memory."""
    store = planner.block(block).node.store
    assert store
    if not (loads := find(Load, part_at(store.value, path))):
        raise Declined("an operand has become a constant.")
    memory = memory or use.operand.memory
    options: dict[str, Any] = {"memory": memory} if memory != "global" else {}
    options |= {"dtype": use.access.dtype.name} if use.access.dtype != use.value.dtype else {}
    return planner.schedule.reindex(block, loads[0].buffer.name, at=at, axes=axes, factor=path, **options)
