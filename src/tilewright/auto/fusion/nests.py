"""Describes loop nests as the fusion policy sees them: which outer loops they could share, and what they compute.

A function's nests and a model's formulas are described alike, so that one policy can answer for both.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.analysis.contractions import Contraction, block_contraction
from tilewright.ir.bounds import simplify
from tilewright.ir.buffer import Buffer
from tilewright.ir.expr import Load, distinct_loads
from tilewright.ir.index import Expr, Index, has_data, index, of_atom
from tilewright.ir.nests import axes_of, has_data_bounds, perfect_nest
from tilewright.ir.reductions import reduction_of
from tilewright.ir.sites import Site
from tilewright.ir.stmt import Axis, Block, Stmt, jumps_out, variables_of
from tilewright.ir.substitute import bound_store, substitute

Subscript = tuple[int, Index]
"""An axis of a buffer and the index there, in which a loop's variable is replaced by a placeholder."""

_PLACEHOLDER = index("loop'")


@dataclass(frozen=True, eq=False)
class Computation:
    """One assignment or reduction, in terms of the loops of its nest."""

    target: Load
    value: Expr
    """What is assigned, or the term of the reduction."""
    axes: Sequence[Axis]
    combiner: str | None = None
    contraction: Contraction | None = None
    private_axes: Sequence[Axis] = ()
    """The nest's loops around `axes`, in each iteration of which the target is declared."""

    @property
    def loads(self) -> list[Load]:
        """Returns the distinct elements that it reads."""
        return distinct_loads(self.value)

    @property
    def reducing(self) -> list[Axis]:
        """Returns the loops of a reduction that do not index its result."""
        return [axis for axis in self.axes if self.combiner and axis.name not in self.target.variables]

    @property
    def reduced_loads(self) -> list[Load]:
        """Returns the elements that change along a reduction."""
        names = {axis.name for axis in self.reducing}
        return [load for load in self.loads if load.variables & names]

    @property
    def streams(self) -> list[Load]:
        """Returns the elements that change along all of its loops."""
        names = {axis.name for axis in self.axes if axis.extent.constant != 1}
        return [load for load in self.loads if names <= load.variables]

    @property
    def has_window(self) -> bool:
        """Returns whether it reads windows that overlap. Those of `X[64 * h + d]` do not."""
        spatial = [axis for axis in (*self.private_axes, *self.axes) if axis not in self.reducing]
        for value in (value for load in self.reduced_loads for value in load.indices):
            span: float = sum(axis.extent.offset * abs(value.coefficient(axis.name) or 0) for axis in self.reducing)
            clamped = variables_of(of_atom(atom) for atom in value.compounds if atom.form in ("min", "max"))
            if any(axis.name in clamped for axis in self.reducing):
                span = math.inf
            if any(axis.name in value.variables and abs(value.coefficient(axis.name) or 0) < span for axis in spatial):
                return True
        return False


@dataclass(frozen=True)
class SharedLoop:
    """A loop of each nest in a group. They all have one range, and can become one loop."""

    start: Index
    stop: Index
    names: tuple[str, ...]
    """The variable in each nest."""
    subscripts: Mapping[Buffer, frozenset[Subscript]]
    """For each buffer, the subscripts that move with the loop in all accesses."""

    def moves(self, buffer: Buffer) -> bool:
        """Returns whether each iteration uses its own part of a buffer."""
        return bool(self.subscripts.get(buffer))


@dataclass(frozen=True)
class NestGroup:
    """One or more nests in the order of the program, with the outer loops that they can share."""

    loops: tuple[SharedLoop, ...]
    computations: tuple[Computation, ...]
    read: frozenset[Buffer]
    written: frozenset[Buffer]
    count: int = 1

    @property
    def contractions(self) -> list[Computation]:
        """Returns the computations that use the elements of an operand several times."""
        return [each for each in self.computations if each.contraction]

    @property
    def updates_in_place(self) -> bool:
        """Returns whether it changes an array in place."""
        return any(each.target in each.loads for each in self.computations)

    @property
    def operands(self) -> frozenset[Buffer]:
        """Returns the inputs of the group that its contractions reduce over."""
        return (self.read - self.written) & {load.buffer for each in self.contractions for load in each.reduced_loads}

    def reused(self, loop: SharedLoop) -> set[Buffer]:
        """Returns the operands that all iterations of a loop use."""
        return {buffer for buffer in self.operands if not loop.moves(buffer)}

    def key_loops(self) -> dict[Computation, str]:
        """Finds the first axis along which a value of the group is reduced, and each computation's loop over it."""
        buffers = {each.target.buffer for each in self.computations}
        passes = (each for each in self.computations if any(load.buffer in buffers for load in each.reduced_loads))
        if (first := next((each for each in passes if len(each.reducing) == 1), None)) is None:
            return {}

        def subscripts(each: Computation) -> list[tuple[tuple[Buffer, int], str | None]]:
            elements = (element for element in (each.target, *each.loads) if element.buffer in buffers)
            return [((at.buffer, axis), value.name) for at in elements for axis, value in enumerate(at.indices)]

        keys = {first: first.reducing[0].name}
        known = 0
        while known < len(keys):
            known = len(keys)
            places = {place for each, key in keys.items() for place, name in subscripts(each) if name == key}
            for each in self.computations:
                if name := next((name for place, name in subscripts(each) if name and place in places), None):
                    keys.setdefault(each, name)
        return keys if len(set(keys.values())) > 1 else {}

    def passed(self, later: "NestGroup") -> frozenset[Buffer]:
        """Returns the buffers that one of two groups writes and the other uses."""
        return self.written & (later.read | later.written) | self.read & later.written

    def joined(self, later: "NestGroup", in_own_order: bool = False) -> "NestGroup":
        """Joins two groups. They share the loops along which they use the same part of all that they pass on.

        These are in the order that the later group has them, unless `in_own_order`.
        """
        passed = self.passed(later)
        pairs: dict[int, int] = {}
        for position, other in enumerate(later.loops):
            for own, loop in enumerate(self.loops):
                is_aligned = all(loop.subscripts[buffer] & other.subscripts[buffer] for buffer in passed)
                if own not in pairs and (loop.start, loop.stop) == (other.start, other.stop) and is_aligned:
                    pairs[own] = position
                    break
        order = sorted(pairs) if in_own_order else pairs
        return NestGroup(
            tuple(_joined_loop(self.loops[own], later.loops[pairs[own]]) for own in order),
            self.computations + later.computations,
            self.read | later.read,
            self.written | later.written,
            self.count + later.count,
        )

    def names(self, nest: int) -> list[str]:
        """Returns a nest's own variable for each shared loop."""
        return [loop.names[nest] for loop in self.loops]


def consecutive_subscript(load: Load) -> Index:
    """Returns the subscript along which the elements of a load lie next to each other."""
    strides = [stride.constant for stride in load.buffer.strides or ()]
    moving = [value for value in load.indices if value.terms]
    return load.indices[strides.index(1)] if 1 in strides else (moving or load.indices)[-1]


def _joined_loop(first: SharedLoop, second: SharedLoop) -> SharedLoop:
    both = first.subscripts.keys() & second.subscripts.keys()
    common = {buffer: first.subscripts[buffer] & second.subscripts[buffer] for buffer in both}
    subscripts = {**first.subscripts, **second.subscripts, **common}
    return SharedLoop(first.start, first.stop, first.names + second.names, subscripts)


def describe(
    axes: Sequence[Axis], computations: Sequence[Computation], reads: Collection[Load], writes: Collection[Load]
) -> NestGroup:
    """Describes one nest by its outer loops and its accesses."""
    depths = {axis.name: index(f"{depth}'") for depth, axis in enumerate(axes)}
    loops = []
    for axis in axes:
        renaming = depths | {axis.name: _PLACEHOLDER}
        subscripts: dict[Buffer, frozenset[Subscript]] = {}
        for element in (*writes, *reads):
            moving = [(n, at) for n, at in enumerate(element.indices) if axis.name in at.variables and not has_data(at)]
            own = frozenset((n, substitute(at, renaming)) for n, at in moving if len(moving) == 1)
            subscripts[element.buffer] = subscripts.get(element.buffer, own) & own
        loops.append(SharedLoop(axis.start, axis.stop, (axis.name,), subscripts))
    read = frozenset(element.buffer for element in reads)
    return NestGroup(tuple(loops), tuple(computations), read, frozenset(element.buffer for element in writes))


def describe_site(site: Site[Stmt], scratch: Collection[str] = (), finds_contractions: bool = True) -> NestGroup | None:
    """Describes a statement of a program, unless it is no nest of plain loops.

    The buffers in `scratch` are used nowhere else, so each iteration could have its own.
    """
    loops, _ = perfect_nest(site.node)
    if not loops or jumps_out(site.node):
        return None
    if any(loop.kind != "serial" or len(loop.axes) > 1 or has_data_bounds(loop) for loop in loops):
        return None
    depth = len(site.context.axes)
    visible = [access for access in site.accesses if len(access.private_axes) <= depth]
    reads = dict.fromkeys(simplify(access.element, access.context.ranges) for access in visible if not access.write)
    writes = dict.fromkeys(access.element for access in visible if access.write)
    computations = []
    for inner in site.below(Block):
        if inner.node.store:
            context = inner.inside
            store = bound_store(inner.node)
            reduction = reduction_of(store)
            private = context.private_depth(store.buffer.name) or 0
            own = context.axes[max(depth, private) :]
            names = [axis.name for axis in context.axes[depth:]]
            contraction = block_contraction(inner, names) if finds_contractions else None
            if contraction and not contraction.is_two_sided:  # such as the maximum of scores plus a shared mask
                contraction = None
            if reduction and any(axis.name not in store.target.variables for axis in own):
                total = Computation(store.target, reduction.term, own, reduction.combiner, contraction)
                computations.append(replace(total, private_axes=context.axes[depth:private]))
            else:
                computations.append(Computation(store.target, store.value, own))
    group = describe([axis for axis in axes_of(loops) if axis.extent.constant != 1], computations, reads, writes)
    results = [buffer for buffer in group.written if buffer.name not in scratch]
    return replace(group, loops=tuple(loop for loop in group.loops if all(map(loop.moves, results))))
