"""Holds the compound scheduling steps that tensorization takes on every target."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from tilewright.auto.context import Declined, Planner
from tilewright.auto.contraction.mappings import Group, LoopMapping, MappedOperand
from tilewright.ir.buffer import GLOBAL
from tilewright.ir.expr import Load
from tilewright.ir.index import Expr, Index
from tilewright.ir.intrinsic import Intrinsic
from tilewright.ir.node import find
from tilewright.ir.reductions import reduction_of
from tilewright.ir.stmt import Loop
from tilewright.schedule.reindexing import subexpressions


def fuse_loops(planner: Planner, loops: Sequence[str]) -> str:
    """Fuses one or more directly nested loops, and returns the result."""
    return planner.schedule.fuse(*loops) if len(loops) > 1 else loops[0]


def order_loops(planner: Planner, block: str, loops: Sequence[str]) -> None:
    """Puts some of the loops around a block in an order, unless they have it already."""
    if [name for name in planner.schedule.loops(block) if name in loops] != list(loops):
        planner.schedule.reorder(*loops)


def split_group(planner: Planner, block: str, group: Group, *sizes: int) -> list[str]:
    """Fuses a group of loops around a block, and splits the result. Returns one more loop than there are sizes."""
    names = [axis.name for axis in group]
    loops = planner.schedule.loops(block)
    last = max(map(loops.index, names))
    order_loops(planner, block, [*(name for name in loops[:last] if name not in names), *names])
    loop = fuse_loops(planner, names)
    return list(planner.schedule.split(loop, *sizes)) if sizes else [loop]


def loop_around(planner: Planner, block: str, count: int) -> str | None:
    """Returns the loop directly around the `count` innermost loops of a block, if there is one."""
    path = planner.block(block).path
    outer = path[-count - 2].node if len(path) > count + 1 else None
    return outer.name if isinstance(outer, Loop) else None


def loops_in_branch(planner: Planner, block: str) -> list[str]:
    """Returns the loops around a block that no branch separates from it."""
    around = takewhile(lambda node: isinstance(node, Loop), (site.node for site in planner.block(block).scope[-2::-1]))
    return [node.name for node in around if isinstance(node, Loop)][::-1]


def current_value(planner: Planner, block: str, mapping: LoopMapping, operand: MappedOperand) -> Expr:
    """Returns what an operand has become in a block, after the steps that followed the mapping."""
    store = planner.block(block).node.store
    assert store
    if operand.written:
        return store.target
    return dict(subexpressions(store.value)).get(_path(planner, block, mapping, operand), store.value)


def _path(planner: Planner, block: str, mapping: LoopMapping, operand: MappedOperand) -> tuple[int, ...]:
    """Finds an input in a block's value. Steps keep it in its place, except that `rfactor` puts the term last."""
    store = planner.block(block).node.store
    mapped = mapping.workload.stores[0]
    path = next(path for path, value in subexpressions(mapped.value) if value == operand.value)
    if store and reduction_of(mapped) and (reduction := reduction_of(store)):
        return (list(store.value.children()).index(reduction.term), *path[1:])
    return path


def stage_input(
    planner: Planner,
    block: str,
    mapping: LoopMapping,
    operand: MappedOperand,
    at: str | None,
    axes: Sequence[str | Index],
    memory: str,
) -> str:
    """Gives an input a dense copy of the type that the instruction wants. Returns the copy."""
    loads = find(Load, current_value(planner, block, mapping, operand))
    if not loads:
        raise Declined("an operand has become a constant.")
    options: dict[str, Any] = {"factor": _path(planner, block, mapping, operand)}
    if memory != GLOBAL:
        options["memory"] = memory
    if operand.access.dtype != operand.value.dtype:
        options["dtype"] = operand.access.dtype.name
    return planner.schedule.reindex(block, loads[-1].buffer.name, at=at, axes=axes, **options)


def run_on(planner: Planner, loop: str, intrinsic: Intrinsic | str) -> None:
    """Has an instruction run a loop and all that it holds."""
    planner.schedule.tensorize(planner.schedule.blockize(loop), intrinsic)
