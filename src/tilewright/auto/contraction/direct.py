"""Maps blocks straight onto an instruction, without cache blocks or padding. Partial tiles keep their own loops."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.auto.context import Planner
from tilewright.auto.contraction.mappings import LoopMapping, fits
from tilewright.auto.contraction.steps import loop_around, order_loops, run_on, split_group, stage_input
from tilewright.auto.cost import element_cycles
from tilewright.ir.expr import Load
from tilewright.ir.index import index
from tilewright.ir.substitute import substitute

Binder = Callable[[str, Sequence[str]], None]
"""Binds the loops around a block's tile to a GPU's threads."""


@dataclass(frozen=True)
class DirectPlan:
    """The plan to call an instruction on operands where they lie."""

    mapping: LoopMapping
    cycles: float
    bind: Binder | None = None

    @property
    def label(self) -> str:
        return f"{self.mapping.label(self.mapping.members[0])} in place"


def direct_cycles(planner: Planner, mapping: LoopMapping) -> float:
    """Estimates the time of a mapping that is run directly. It is infinite if no tile is full."""
    member = mapping.members[0]
    shares = {name: planner.extent(*group) / member.extents[name] for name, group in mapping.groups.items()}
    counts = [share if mapping.is_exact(name) else math.floor(share) for name, share in shares.items()]
    if not all(counts):
        return math.inf
    copied = [use for use in mapping.uses if not fits(planner, use, mapping, member)]
    movement = sum(math.prod(n.offset for n in use.access.buffer.shape) * (1 + use.written) for use in copied)
    leftover = planner.extent(*mapping.inside) - math.prod(counts) * math.prod(member.extents.values())
    once = math.prod(counts) * (member.cycles + movement) + leftover * element_cycles(planner.target, is_write=True)
    return planner.extent(*mapping.batch, *mapping.passes) * once


def run_directly(
    planner: Planner, blocks: Sequence[str], loops: Sequence[str], mapping: LoopMapping, bind: Binder | None = None
) -> list[str]:
    """Runs the innermost `loops` of some blocks on an instruction. Returns those outside it, in the order given."""
    s = planner.schedule
    member = mapping.members[0]
    block = blocks[0]
    assert member.make
    outer = [name for name in loops if all(axis.name != name for axis in mapping.inside)]
    inner: dict[str, str] = {}
    for name, group in mapping.groups.items():
        if not group:
            continue
        # An instruction that starts its own reduction has to run all of it.
        is_whole = any(mapping.meaning.inits) and group[-1] in mapping.reducing
        *tiles, inner[name] = split_group(planner, block, group, *([] if is_whole else [member.extents[name]]))
        outer += tiles
    if not inner:
        outer[-1], inner[""] = s.split(outer[-1], 1)
    points = list(inner.values())
    order_loops(planner, block, [*outer, *points])
    if bind:
        bind(block, outer)
    before = set(s.blocks())
    for use in mapping.inputs:
        if not isinstance(use.value, Load) or use.value.dtype != use.access.dtype:
            access = substitute(use.access, {name: index(inner.get(name, 0)) for name in mapping.groups})
            axes = [value for value in access.indices if value.terms]
            at = loop_around(planner, block, len(points))
            stage_input(planner, block, mapping, use, at, axes, use.operand.memory)
    if bind:
        s.tensorize(points[0], member.make())
    else:
        planner.succeeds(s.vectorize, points[-1])
        run_on(planner, points[0], member.make())
    planner.finish(*blocks, *(set(s.blocks()) - before))
    return outer
