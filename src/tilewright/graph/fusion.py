"""Which stages share a kernel. That follows from how they index each other, not from what they are called."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.graph.stages import Stage
from tilewright.graph.values import Graph, Routine, Value
from tilewright.ir.index import Index

_MAX_STAGES = 32
"""Of a nest. A longer one gains no more, and takes longer than its parts to schedule."""


@dataclass(eq=False)
class Nest:
    """Stages that share their outer loops. Only the last one's value is seen outside."""

    shared: dict[Stage, list[str]]
    """Each stage's own axis for each of those loops."""

    @property
    def stages(self) -> list[Stage]:
        return list(self.shared)[::-1]

    @property
    def root(self) -> Stage:
        return next(iter(self.shared))

    @property
    def contraction(self) -> Stage | None:
        return next((stage for stage in self.shared if stage.is_contraction), None)

    @property
    def extents(self) -> list[Index]:
        return [self.root.value.axes[name] for name in self.shared[self.root]]


Group = list[Nest]
"""The nests of one kernel. Again only the last value is seen outside."""


def groups_of(graph: Graph, stages: Sequence[Stage | Routine], outputs: Sequence[Value]) -> list[Group | Routine]:
    """In order."""
    readers: defaultdict[Value, list[Stage | Routine | None]] = defaultdict(list, {value: [None] for value in outputs})
    for stage in stages:
        for value in stage.inputs if isinstance(stage, Routine) else graph.read_by(stage.formula):
            readers[value].append(stage)
    homes: dict[object, Nest] = {}
    found: list[Nest | Routine] = []

    def only_reader(value: Value) -> Nest | None:
        nests = {homes.get(reader) for reader in readers[value]}
        return nests.pop() if len(nests) == 1 else None

    for stage in reversed(stages):
        if isinstance(stage, Routine):
            found.append(stage)
            continue
        if not (nest := only_reader(stage.value)) or not _join(nest, stage):
            found.append(nest := Nest({stage: list(stage.value.axes)}))
        homes[stage] = nest
    chains: dict[Nest, Group] = {}
    nests = [nest for nest in reversed(found) if isinstance(nest, Nest)]
    for first in nests:
        chain = [first]
        while len(chain) < 3 and (reader := only_reader(chain[-1].root.value)):
            chain.append(reader)
        if len(chain) == 3 and chains.keys().isdisjoint(chain) and _is_streamed(graph, *chain):
            chains |= dict.fromkeys(chain, chain)
    groups = ((each, chains.get(each, [each]) if isinstance(each, Nest) else each) for each in reversed(found))
    return [group for each, group in groups if isinstance(group, Routine) or group[-1] is each]


def _alignment(shared: Mapping[Stage, list[str]], value: Value) -> dict[int, str]:
    """The shared loops along which all loads of a value follow one of its axes, each with that axis."""
    uses = [(stage, load) for stage in shared for load in stage.loads if load.buffer == value.buffer]
    return {
        position: f"i{axis}"
        for position in range(len(next(iter(shared.values()))))
        for axis, extent in enumerate(value.buffer.shape)
        if all(
            load.indices[axis].name == (own := shared[stage][position])
            and stage.value.axes[own] == extent
            and sum(own in other.variables for other in load.indices) == 1
            for stage, load in uses
        )
    }


def _join(nest: Nest, stage: Stage) -> bool:
    """A contraction takes an epilogue. Other stages need only share some loops, such as those over rows."""
    if len(nest.shared) >= _MAX_STAGES:
        return False
    axes = _alignment(nest.shared, stage.value)
    if nest.contraction or (not axes and nest.extents):
        return False
    if stage.is_contraction:
        is_whole = len(axes) == len(stage.value.axes) == len(nest.root.value.axes)
        if not is_whole or len(nest.shared) > 1 or nest.root.value.combiner:
            return False
    nest.shared = {other: [own[position] for position in axes] for other, own in nest.shared.items()}
    nest.shared[stage] = list(axes.values())
    return True


def _is_streamed(graph: Graph, first: Nest, rows: Nest, last: Nest) -> bool:
    """Whether a product's rows can pass through some row-wise work into another product, a strip at a time."""
    if not first.contraction or rows.contraction or not last.contraction or not rows.extents:
        return False
    passed, count = (first.root.value, rows.root.value), len(rows.extents)
    leading = {stage: list(stage.value.axes)[:count] for stage in (last.contraction, rows.root)}
    is_aligned = rows.shared[rows.root] == leading[rows.root] and len(leading[last.contraction]) == count
    for shared, value in zip((rows.shared, {last.contraction: leading[last.contraction]}), passed, strict=True):
        is_aligned = is_aligned and list(_alignment(shared, value).values()) == list(value.axes)[:count]
    operands = [
        value for nest in (first, last) if nest.contraction for value in graph.read_by(nest.contraction.formula)
    ]
    # Weights would be read again for each strip.
    return is_aligned and passed[0].shape == passed[1].shape and not any(value.is_constant for value in operands)
