"""Cuts a graph into kernels. A value stays inside one wherever the fusion policy sees a way to avoid storing it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate

from tilewright.arrays.terms import Rounding
from tilewright.auto.fusion.nests import Computation, NestGroup, describe
from tilewright.auto.fusion.policy import MAX_NESTS, SHORT_ROW, Fusion, FusionPolicy
from tilewright.graph.stages import Stage, picks, policy_for, splitting_factor
from tilewright.graph.units import lacks_unit
from tilewright.graph.values import Graph, Routine, Value
from tilewright.ir.expr import Load
from tilewright.ir.index import ZERO, Index
from tilewright.ir.stmt import Axis
from tilewright.ir.substitute import replace_expr
from tilewright.targets.gpu import Gpu


@dataclass(eq=False)
class StageNest:
    """Stages that share their outer loops, in order. Only the last one's value is seen outside."""

    stages: list[Stage]
    group: NestGroup
    batch_axes: Collection[str] = ()
    """The axes of the result that go around the strips of a chain, and must stay alike in all its nests."""
    split: tuple[str, int] | None = None
    """The axis along a chain's rows, and a factor by which all its nests split that, as into groups of heads."""
    is_result: bool = False
    """Whether its value is seen outside its kernel, although another nest follows."""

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
"""The nests of one kernel. Usually only the last value is seen outside."""


def results_of(kernel: KernelNests) -> list[Value]:
    """Returns the values that a kernel stores for others."""
    return [nest.root.value for nest in kernel if nest.is_result or nest is kernel[-1]]


def with_rounded_copies(graph: Graph, kernels: Sequence[KernelNests | Routine]) -> list[KernelNests | Routine]:
    """Has the kernel that computes a value also store its rounded copy, if that would be a kernel of its own."""
    writers = {each[-1].root.value: each for each in kernels if not isinstance(each, Routine)}
    kept: list[KernelNests | Routine] = []
    for kernel in kernels:
        if isinstance(kernel, list) and (source := rounded_by(graph, kernel)) and (writer := writers.get(source)):
            writer[-1].is_result = True
            writer += kernel
            del writers[kernel[-1].root.value]
        else:
            kept.append(kernel)
    return kept


def rounded_by(graph: Graph, kernel: KernelNests) -> Value | None:
    """Returns the value of which a kernel only makes a rounded copy, if there is one."""
    match kernel:
        case [StageNest([Stage(copy, Rounding(_, Load(buffer, indices)))])] if indices == copy.own:
            source = graph.values[buffer.name]
            return source if (source.shape, source.guard) == (copy.shape, copy.guard) else None
    return None


def cut_kernels(
    graph: Graph, stages: Sequence[Stage | Routine], outputs: Sequence[Value], ends: Collection[Value]
) -> list[KernelNests | Routine]:
    """Groups the stages into kernels, and returns these in order.

    The `ends` of epilogues are the results of their kernels, unless they lie inside a chain.
    """
    if isinstance(graph.target, Gpu):
        outputs = [*outputs, *_separate_factors(graph, stages)]
    kernels = _kernels(graph, _nests(graph, stages, outputs), outputs)
    chains = (each for each in kernels if isinstance(each, list) and len(each) > 1)
    chained = {stage.value for nests in chains for nest in nests for stage in nest.stages}
    stored = [*outputs, *(value for value in ends if value not in chained)]
    return _kernels(graph, _nests(graph, stages, stored), stored) if ends else kernels


def _separate_factors(graph: Graph, stages: Sequence[Stage | Routine]) -> list[Value]:
    """Gives each use of a value as a factor its own alias if there are several, and returns those values.

    Queries, keys and values that are parts of one array then count as three operands, each with its own tiles.
    """
    uses = defaultdict(list)
    for stage in (stage for stage in stages if isinstance(stage, Stage)):
        if (contraction := stage.contraction) and contraction.is_two_sided:
            for load in contraction.operands:
                uses[graph.values[load.buffer.name]].append((stage, load))
    shared = [value for value, own in uses.items() if len(own) > 1]
    for value in shared:
        for stage, load in uses[value]:
            alias = graph.add(None, value.shape, value.dtype, is_constant=value.is_constant, aliased=value)
            stage.formula = replace_expr(stage.formula, load, Load(alias.buffer, load.indices))
    return shared


def _kernels(
    graph: Graph, found: Sequence[StageNest | Routine], outputs: Sequence[Value]
) -> list[KernelNests | Routine]:
    """Joins the nests of each chain."""
    users: defaultdict[Value, set[int]] = defaultdict(set, {value: {-1} for value in outputs})
    for position, each in enumerate(found):
        if isinstance(each, Routine):
            used = list(each.inputs)
        else:
            used = [value for stage in each.stages for value in (stage.value, *graph.read_by(stage.formula))]
        for value in used:
            users[value].add(position)
    policy = policy_for(graph)
    chains = policy.chains(
        [each.group if isinstance(each, StageNest) and not _lacks_unit(graph, each.root) else None for each in found],
        {value.buffer: own for value, own in users.items()},
        {value.buffer for value in users if value.is_constant},
    )
    kernels: dict[int, KernelNests | Routine] = {
        position: each if isinstance(each, Routine) else [each] for position, each in enumerate(found)
    }
    for chain in chains:
        nests = [each for position in chain.members if isinstance(each := found[position], StageNest)]
        roots = [count - 1 for count in accumulate(len(nest.stages) for nest in nests)]
        factors = (_factor(nest, chain.rows.names[root]) for nest, root in zip(nests, roots, strict=True))
        factor = max(factors) if policy.has_open_rows(chain) else 0
        for nest, root in zip(nests, roots, strict=True):
            nest.batch_axes = [loop.names[root] for loop in chain.group.loops if loop is not chain.rows]
            nest.split = (chain.rows.names[root], factor) if factor else None
        for position in chain.members[:-1]:
            del kernels[position]
        kernels[chain.members[-1]] = nests
    return list(kernels.values())


def _factor(nest: StageNest, axis: str) -> int:
    """Returns the factor by which splitting an axis of a nest's result would remove a quotient, or else zero."""
    position = nest.axes_of(nest.root).index(axis)
    loops = ({nest.axes_of(stage)[position]: nest.extents[position]} for stage in nest.stages)
    splits = (splitting_factor(own, stage.formula) for own, stage in zip(loops, nest.stages, strict=True))
    return next((split[1] for split in splits if split), 0)


def _nests(graph: Graph, stages: Sequence[Stage | Routine], outputs: Sequence[Value]) -> list[StageNest | Routine]:
    """Puts each stage into the nest of its readers, if they all have the same one and can share loops with it."""
    homes: defaultdict[Value, set[StageNest | None]] = defaultdict(set, {value: {None} for value in outputs})
    found: list[StageNest | Routine] = []
    policy = policy_for(graph)
    terms = _reduced_terms(graph, stages)
    for stage in reversed(stages):
        if isinstance(stage, Routine):
            found.append(stage)
            for value in stage.inputs:
                homes[value].add(None)
            continue
        nest, *others = homes[stage.value]
        if (
            nest is None
            or others
            or _is_small_epilogue(graph, stage, nest)
            or _lacks_unit(graph, stage) != _lacks_unit(graph, nest.root)
            or not _join(policy, stage, nest, terms[stage.value])
        ):
            nest = StageNest([stage], _described(stage))
            found.append(nest)
        for value in graph.read_by(stage.formula):
            homes[value].add(nest)
    return found[::-1]


def _lacks_unit(graph: Graph, stage: Stage) -> bool:
    return lacks_unit(graph, stage.value, stage.formula)


def _is_small_epilogue(graph: Graph, stage: Stage, nest: StageNest) -> bool:
    """Returns whether a stage finishes a product, and has fewer loops than a nest, as a gate for each channel has."""
    value = stage.value
    follows = any(each.contraction and each.shape == value.shape for each in graph.read_by(stage.formula))
    return follows and not value.combiner and len(value.axes) < len(nest.group.loops)


def _reduced_terms(graph: Graph, stages: Sequence[Stage | Routine]) -> Counter[Value]:
    """Counts the terms behind each reduction that is no contraction, and behind what is computed from its elements."""
    found = Counter[Value]()
    for stage in (stage for stage in stages if isinstance(stage, Stage) and not stage.contraction):
        value = stage.value
        sources = (found[each] for each in graph.read_by(stage.formula) if each.element_count == value.element_count)
        found[value] = value.instances if value.combiner else max(sources, default=0)
    return found


def _join(policy: FusionPolicy, stage: Stage, nest: StageNest, terms: int) -> bool:
    """Puts a stage at the front of a nest, if that pays. It comes of reducing so many `terms`."""
    fusion, group = policy.fusion(_described(stage), nest.group)
    if len(group.loops) < len(nest.group.loops) and not policy.gives_up_loops(terms, nest.root.value.element_count):
        return False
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
