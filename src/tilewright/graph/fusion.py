"""Cuts a graph into kernels. A value stays inside one wherever the fusion policy sees a way to avoid storing it."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate

from tilewright.auto.fusion.nests import Computation, NestGroup, describe
from tilewright.auto.fusion.policy import MAX_NESTS, SHORT_ROW, Fusion
from tilewright.graph.stages import Stage, picks, policy_for
from tilewright.graph.values import Graph, Routine, Value
from tilewright.ir.expr import Load
from tilewright.ir.index import ZERO, Index
from tilewright.ir.stmt import Axis


@dataclass(eq=False)
class StageNest:
    """Stages that share their outer loops, in order. Only the last one's value is seen outside."""

    stages: list[Stage]
    group: NestGroup
    batch_axes: Collection[str] = ()
    """The axes of the result that go around the strips of a chain, and must stay alike in all its nests."""

    @property
    def root(self) -> Stage:
        """Returns the stage whose value is the result."""
        return self.stages[-1]

    @property
    def extents(self) -> list[Index]:
        """Returns the lengths of the shared loops."""
        return [loop.stop for loop in self.group.loops]

    def axes_of(self, stage: Stage) -> list[str]:
        """Returns a stage's own axis for each shared loop."""
        return self.group.names(self.stages.index(stage))


KernelNests = list[StageNest]
"""The nests of one kernel. Again only the last value is seen outside."""


def cut_kernels(
    graph: Graph, stages: Sequence[Stage | Routine], outputs: Sequence[Value]
) -> list[KernelNests | Routine]:
    """Groups the stages into kernels, and returns these in order."""
    if not outputs:
        return []
    found = _nests(graph, stages, outputs)
    users: defaultdict[Value, set[int]] = defaultdict(set, {value: {-1} for value in outputs})
    for position, each in enumerate(found):
        if isinstance(each, Routine):
            used = list(each.inputs)
        else:
            used = [value for stage in each.stages for value in (stage.value, *graph.read_by(stage.formula))]
        for value in used:
            users[value].add(position)
    chains = policy_for(outputs[0]).chains(
        [each.group if isinstance(each, StageNest) else None for each in found],
        {value.buffer: own for value, own in users.items()},
        {value.buffer for value in users if value.is_constant},
    )
    kernels: dict[int, KernelNests | Routine] = {
        position: each if isinstance(each, Routine) else [each] for position, each in enumerate(found)
    }
    for chain in chains:
        nests = [each for position in chain.members if isinstance(each := found[position], StageNest)]
        for nest, count in zip(nests, accumulate(len(nest.stages) for nest in nests), strict=True):
            nest.batch_axes = [loop.names[count - 1] for loop in chain.group.loops if loop is not chain.rows]
        for position in chain.members[:-1]:
            del kernels[position]
        kernels[chain.members[-1]] = nests
    return list(kernels.values())


def _nests(graph: Graph, stages: Sequence[Stage | Routine], outputs: Sequence[Value]) -> list[StageNest | Routine]:
    """Puts each stage into the nest of its readers, if they all have the same one and can share loops with it."""
    homes: defaultdict[Value, set[StageNest | None]] = defaultdict(set, {value: {None} for value in outputs})
    found: list[StageNest | Routine] = []
    for stage in reversed(stages):
        if isinstance(stage, Routine):
            found.append(stage)
            for value in stage.inputs:
                homes[value].add(None)
            continue
        nest, *others = homes[stage.value]
        if nest is None or others or not _join(stage, nest):
            nest = StageNest([stage], _described(stage))
            found.append(nest)
        for value in graph.read_by(stage.formula):
            homes[value].add(nest)
    return found[::-1]


def _join(stage: Stage, nest: StageNest) -> bool:
    fusion, group = policy_for(stage.value).fusion(_described(stage), nest.group)
    joins = fusion is not Fusion.NONE
    if not group.loops and (stage.value.axes or nest.group.loops):
        joins = _is_one_row([stage, *nest.stages])
    if joins:
        nest.stages.insert(0, stage)
        nest.group = group
    return joins


def _is_one_row(stages: Sequence[Stage]) -> bool:
    """Returns whether some stages are a few passes over a single short row, as in the softmax of a batch of one."""
    if len(stages) > MAX_NESTS or any(picks(stage.formula) for stage in stages):
        return False
    values = [stage.value for stage in stages]
    is_short = all(len(value.axes | value.steps) <= 1 and value.instances <= SHORT_ROW for value in values)
    return is_short and not all(value.axes for value in values)


def _described(stage: Stage) -> NestGroup:
    value = stage.value
    target = Load(value.buffer, value.own)
    axes = [Axis(name, ZERO, extent) for name, extent in (value.axes | value.steps).items()]
    computation = Computation(target, stage.formula, axes, value.combiner, stage.contraction)
    return describe(axes[: len(value.axes)], [computation], stage.loads, [target])
