"""Writes the stages of a kernel as a program of loops. Kernels that do the same to other values get equal programs."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tilewright.auto.fusion.policy import is_view
from tilewright.auto.offers import Order
from tilewright.graph.fusion import KernelNests, StageNest, results_of
from tilewright.graph.precision import without_narrowing
from tilewright.graph.stages import Stage, splitting_factor
from tilewright.graph.values import Graph, Routine, Value, loop_ranges
from tilewright.ir.accesses import accesses
from tilewright.ir.buffer import Buffer
from tilewright.ir.dtypes import FLOAT32, is_bfloat16, is_storage_only
from tilewright.ir.expr import Load, Op, Select, can_fail, cast_to, const
from tilewright.ir.index import ONE, ZERO, Index, index
from tilewright.ir.nests import nest
from tilewright.ir.node import rewrite
from tilewright.ir.program import ArrayParameter, Program, Size
from tilewright.ir.reductions import starting_value
from tilewright.ir.stmt import Axis, Body, Loop, Store
from tilewright.ir.substitute import substitute
from tilewright.lower.unroll import simplified
from tilewright.schedule.edits import substituted

Orders = Mapping[Value, Order]
KernelIdentity = tuple[Program, frozenset[str]]
"""What is equal for the calls that share a kernel: the program and its constant parameters."""

_MAX_NAMED = 4
"""How many of its operators a kernel is named after."""


@dataclass(frozen=True)
class BoundProgram:
    """A program with the value for each of its parameters."""

    program: Program
    values: tuple[Value, ...]
    label: str
    operator: str = ""
    """The operator that does most of its work, if that is a formula."""
    own_sizes: Mapping[str, Index] = field(default_factory=dict)
    """The program's sizes that are not the graph's of the same name, each in terms of the graph's."""

    @property
    def sizes(self) -> tuple[Index, ...]:
        """Returns the value of each of the program's sizes, in terms of the graph's."""
        return tuple(self.own_sizes.get(name, index(name)) for name in self.program.hints)

    @property
    def frozen(self) -> frozenset[str]:
        """Returns the parameters whose values are constants."""
        return frozenset(name for name, value in self.named.items() if value.is_constant)

    @property
    def identity(self) -> KernelIdentity:
        """Returns what it has in common with the other calls of its kernel."""
        return self.program, self.frozen

    @property
    def named(self) -> dict[str, Value]:
        """Returns the values by the names of their parameters."""
        return dict(zip((buffer.name for buffer in self.program.inputs), self.values, strict=True))


def typical_instances(program: Program) -> int:
    """Counts the stores that a program makes at its hinted sizes."""

    def typical(extent: Index) -> int:
        return substitute(extent, program.hinted).constant or 1

    stores = (access for access in accesses(program.body) if access.write)
    return sum(math.prod(typical(axis.extent) for axis in store.context.axes) for store in stores)


def call_of(graph: Graph, group: KernelNests | Routine, orders: Orders) -> BoundProgram:
    """Writes a kernel's program. A value's axes are stored in its order, and those of one element are left out."""
    if isinstance(group, Routine):
        return _routine_call(graph, group)
    stages = [stage for nest in group for stage in nest.stages]
    results = results_of(group)
    writer = _ProgramWriter(graph, orders, _kept_wide(graph, stages).difference(results))
    temporaries = tuple(writer.declare(nest.root.value, "T") for nest in group if nest.root.value not in results)
    outputs = {value: writer.declare(value, "Y") for value in results}
    body = tuple(statement for nest in group for statement in writer.nest(nest))
    buffers = writer.inputs | outputs
    parameters = tuple(ArrayParameter(buffer.name, buffer) for buffer in buffers.values())
    program = Program(_kernel_name(stages), parameters, body, temporaries, flushes=_flushes(graph, stages))
    main = max((stage.value for stage in stages), key=lambda value: value.instances)
    values = tuple(value.aliased or value for value in buffers)
    return BoundProgram(graph.mode.applied_to(graph.sizes.declared_in(program)), values, main.label, main.operator)


def _routine_call(graph: Graph, routine: Routine) -> BoundProgram:
    own = routine.sizes
    sizes = tuple(Size(name, graph.sizes.typical_value(own[name])) for name in routine.program.hints)
    program = graph.mode.applied_to(replace(routine.program, sizes=sizes))
    return BoundProgram(program, (*routine.inputs, *routine.outputs), routine.outputs[0].label, own_sizes=own)


def _kernel_name(stages: Sequence[Stage]) -> str:
    sources = sorted((value for stage in stages for value in stage.sources), key=lambda value: int(value.name[1:]))
    computed = (value for value in sources if value.combiner or (value.formula and not is_view(value.formula)))
    operators = list(dict.fromkeys(value.operator for value in computed))
    return "_".join(operators[:_MAX_NAMED]) or "copy"


def _flushes(graph: Graph, stages: Sequence[Stage]) -> bool:
    """Says whether a kernel has a product with bfloat16 factors or results, and may take subnormal ones for zero."""
    products = [stage for stage in stages if stage.contraction]
    values = [stages[-1].value, *(value for stage in products for value in graph.read_by(stage.formula))]
    return graph.mode.flushes and bool(products) and any(is_bfloat16(value.dtype) for value in values)


def _kept_wide(graph: Graph, stages: Sequence[Stage]) -> set[Value]:
    """Returns the 16-bit values that a kernel holds in float32.

    They are those that it computes and the unrounded constants, except for the factors that a matrix unit may want.
    """
    factors = {value for stage in stages if stage.contraction for value in graph.read_by(stage.formula)}
    inner = {stage.value for stage in stages if is_storage_only(stage.value.dtype)}
    operands = {value for stage in stages for value in graph.read_by(stage.formula)}
    return (inner | {value for value in operands if value.is_constant and value.is_unrounded}) - factors


def _has_open_tiles(nest: StageNest, position: int) -> bool:
    """Returns whether a shared loop has a symbolic length, and the contractions in it would be tiled without a split.

    Their tiles could not span both parts, so a quotient in an epilogue is then the lesser cost.
    """
    extent = nest.extents[position]
    products = [stage for stage in nest.stages if stage.contraction and stage.contraction.is_two_sided]
    splits = (splitting_factor({nest.axes_of(stage)[position]: extent}, stage.formula) for stage in products)
    return bool(extent.terms and products) and not any(splits)


def conversion(value: Value, source: Order, target: Order) -> Program:
    """Writes the program that copies a value from one order of its axes to another."""
    extents = list(value.axes.values())
    before, after = (
        Load(Buffer(name, value.dtype, tuple(extents[n] for n in order)), tuple(index(f"i{n}") for n in order))
        for name, order in (("X", source), ("Y", target))
    )
    body = nest([Axis(f"i{n}", ZERO, extents[n]) for n in target], Store(after.buffer, after.indices, before))
    parameters = tuple(ArrayParameter(load.buffer.name, load.buffer) for load in (before, after))
    return value.sizes.declared_in(Program("convert", parameters, body))


class _ProgramWriter:
    """Gives the values and loops of one kernel names that depend only on their order."""

    def __init__(self, graph: Graph, orders: Orders, wide: set[Value]) -> None:
        self._wide = wide
        self._graph = graph
        self._orders = orders
        self._counts = Counter[str]()
        self._places: dict[Value, tuple[Buffer, list[int]]] = {}
        """Each buffer, with the value's axis for each of its own."""
        self.inputs: dict[Value, Buffer] = {}

    def _name(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}{self._counts[stem] - 1}"

    def _in_order(self, value: Value) -> list[str]:
        names = list(value.axes)
        return [names[n] for n in self._orders.get(value.aliased or value, range(len(names)))]

    def declare(self, value: Value, stem: str, without: Sequence[str] = ()) -> Buffer:
        """Gives a value a buffer, `without` the axes of the loops around its declaration."""
        axes = [int(name[1:]) for name in self._in_order(value) if name not in without]
        dtype = FLOAT32 if value in self._wide else value.dtype
        buffer = Buffer(self._name(stem), dtype, tuple(value.buffer.shape[axis] for axis in axes))
        self._places[value] = buffer, axes
        return buffer

    def _element(self, node: Any) -> Any:
        if not isinstance(node, Load):
            return node
        if (value := self._graph.values[node.buffer.name]) not in self._places:
            self.inputs[value] = self.declare(value, "W" if value.is_constant else "X")
        buffer, axes = self._places[value]
        # An axis of one element is gone, but its index may still have to be checked.
        checks = sum((n for axis, n in enumerate(node.indices) if axis not in axes and can_fail(n)), ZERO)
        element = cast_to(value.dtype, Load(buffer, tuple(node.indices[axis] for axis in axes)))
        return element if checks == ZERO else Select(Op("eq", (checks, ZERO)), element, const(0, value.dtype))

    def nest(self, own: StageNest) -> Body:
        """Writes the loops of one nest."""
        axes = own.axes_of(own.root)
        shared = {axes.index(name): self._name("i") for name in self._in_order(own.root.value) if name in axes}
        private = tuple(self.declare(stage.value, "T", own.axes_of(stage)) for stage in own.stages[:-1])
        body: Body = ()
        for stage in own.stages:
            body += self._stage(stage, {own.axes_of(stage)[position]: name for position, name in shared.items()})
        loops = {name: own.extents[position] for position, name in shared.items()} or {self._name("i"): ONE}
        split = own.split and (shared[axes.index(own.split[0])], own.split[1])
        whole = [shared[axes.index(name)] for name in own.batch_axes]
        whole += [name for position, name in shared.items() if _has_open_tiles(own, position)]
        return self._loops(loops, body, private, whole, split)

    def _stage(self, stage: Stage, shared: Mapping[str, str]) -> Body:
        value = stage.value
        own = {name: self._name("j") for name in self._in_order(value) if name not in shared}
        steps = {name: self._name("k") for name in value.steps}
        names = {old: index(new) for old, new in {**shared, **own, **steps}.items()}
        buffer, axes = self._places[value]
        target = substitute(Load(buffer, tuple(value.own[axis] for axis in axes)), names)
        formula = substitute(rewrite(stage.formula, self._element), names)
        formula = without_narrowing(cast_to(buffer.dtype, formula))
        body: Body = (Store(target.buffer, target.indices, formula),)
        if value.combiner:
            start = Store(target.buffer, target.indices, starting_value(value.combiner, formula))
            update = Store(target.buffer, target.indices, Op(value.combiner, (target, formula)), is_array_sum=True)
            body = (start, *self._loops({new: value.steps[old] for old, new in steps.items()}, (update,)))
        return self._loops({new: value.axes[old] for old, new in own.items()}, body)

    def _loops(
        self,
        loops: dict[str, Index],
        body: Body,
        temporaries: tuple[Buffer, ...] = (),
        whole: Sequence[str] = (),
        split: tuple[str, int] | None = None,
    ) -> Body:
        """Puts loops around a body. After a given `split`, all but the `whole` ones are split to remove quotients."""
        while split := split or splitting_factor({name: n for name, n in loops.items() if name not in whole}, *body):
            name, factor = split
            split = None
            low = self._name(name[0])
            parts = {name: loops[name] // factor, low: index(factor)}
            loops = {
                new: n for old, extent in loops.items() for new, n in (parts if old == name else {old: extent}).items()
            }
            body = simplified(substituted(body, {name: index(name) * factor + index(low)}), loop_ranges(loops))
        for name, extent in reversed(loops.items()):
            body = (Loop((Axis(name, ZERO, extent),), body, temporaries=temporaries),)
            temporaries = ()
        return body
