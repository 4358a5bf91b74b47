"""Writes the chain that runs a graph's steps: it checks the sizes, finds each value a place, and calls the kernels.

A size that is read from data is known only from some step on. The values that depend on it have an arena of their own,
which is reserved then.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

from tilewright.graph.arena import lifetimes, plan_arena
from tilewright.graph.plan import PlannedCall, Stored, plain
from tilewright.graph.values import Graph, Value
from tilewright.ir.conditions import slack
from tilewright.ir.dtypes import BOOL, INT64
from tilewright.ir.expr import Failure
from tilewright.ir.index import ZERO, Index, evaluate, index, least, product
from tilewright.ir.program import MAX_SIZE
from tilewright.runtime.instructions import (
    Allocate,
    Assign,
    ChainInput,
    ChainProgram,
    Instruction,
    Invoke,
    Read,
    Require,
    Reserve,
    When,
)

_LARGE_SIZE = 256
"""Arenas are planned for sizes of at least this, since it is at large ones that their memory matters."""


def chain_of(
    name: str,
    graph: Graph,
    steps: Sequence[PlannedCall],
    inputs: Sequence[Value],
    results: Sequence[Value],
    flags: Collection[Value] = (),
) -> ChainProgram:
    """Returns the chain of some steps, whose nth kernel is that of the nth step. It stops at a flag that is true."""
    writer = _ChainWriter(name, graph, steps, inputs, results, flags)
    body = [*writer.start(), *writer.instructions(range(len(steps)), 0)]
    written = {value.overwrites for step in steps for value in step.call.values}
    given = [ChainInput(f"input {n}", _bytes(value), value in written) for n, value in enumerate(inputs)]
    return ChainProgram(name, given, graph.sizes.given, body, writer.results, writer.arena_bytes)


def given_slack(graph: Graph) -> Index:
    """Returns an index that is negative if the sizes that a run is given break a requirement."""
    names = graph.sizes.given
    claims = (claim for claim in graph.sizes.requirements if claim.variables.issubset(names))
    return least(ZERO, *map(_range_slack, names), *map(slack, claims))


def _range_slack(name: str) -> Index:
    return least(index(name), MAX_SIZE - index(name))


def _bytes(value: Value) -> Index:
    return product(value.shape) * value.dtype.itemsize


class _ChainWriter:
    """Writes instructions in the order in which they run, and keeps track of the sizes that are known by then."""

    def __init__(
        self,
        name: str,
        graph: Graph,
        steps: Sequence[PlannedCall],
        inputs: Sequence[Value],
        results: Sequence[Value],
        flags: Collection[Value],
    ) -> None:
        self.results = [f"result {n}" for n in range(len(results))]
        self.arena_bytes = 0
        self._name = name
        self._graph = graph
        self._steps = steps
        self._inputs = inputs
        self._flags = flags
        self._unallocated = dict(zip(results, self.results, strict=True))
        self._addresses = {plain(value): index(f"input {n}") for n, value in enumerate(inputs)}
        self._addresses |= {plain(value): index(own) for value, own in self._unallocated.items()}
        for value in (value for step in steps for value in step.call.values if value.overwrites):
            self._addresses[plain(value)] = self._addresses[plain(value.overwrites or value)]
        uses = ([*step.operands, *(plain(condition) for condition, _ in step.guard)] for step in steps)
        self._lives = lifetimes([[each for each in used if not each[0].is_constant] for used in uses])
        self._unplaced = [stored for stored in self._lives if stored not in self._addresses]
        self._known = dict.fromkeys(graph.sizes.given)
        self._estimates = {name: graph.sizes.typical_value(index(name)) for name in graph.sizes.hints}
        self._count = 0
        self._measures = defaultdict(list)
        for size, value in graph.sizes.measured.items():
            self._measures[value].append(size)

    def start(self) -> Iterator[Instruction]:
        """Yields what comes before the first step."""
        if self._graph.sizes.given:
            yield Require(given_slack(self._graph), sizes=self._graph.sizes.given)
        yield from self._allocations()
        for value in self._inputs:
            yield from self._inspect(value)
        if any(self._graph.elements(flag) for flag in self._flags if flag.is_constant):
            yield Require(index(-1), self._bad_data)

    def instructions(self, numbers: Sequence[int], depth: int) -> Iterator[Instruction]:
        """Yields the instructions of some steps, whose guards hold up to some depth."""
        for guard, own in groupby(numbers, lambda number: self._steps[number].guard[depth : depth + 1]):
            if guard:
                ((condition, wanted),) = guard
                truth = self._new_name("truth")
                yield Read(truth, self._addresses[plain(condition)], BOOL)
                inner = list(self.instructions(list(own), depth + 1))
                yield When(index(truth) - 1 if wanted else -index(truth), inner)
            else:
                for number in own:
                    yield from self._step(number)

    def _step(self, number: int) -> Iterator[Instruction]:
        step = self._steps[number]
        addresses = (None if stored[0].is_constant else self._addresses[stored] for stored in step.operands)
        yield Invoke(number, step.call.sizes, tuple(addresses))
        for stored in dict.fromkeys(step.operands):
            if stored in self._lives and self._lives[stored].start == number and stored[0] not in self._inputs:
                yield from self._inspect(stored[0])

    def _inspect(self, value: Value) -> Iterator[Instruction]:
        """Reads a value that has just become known, if it is a flag or a size."""
        if value in self._flags:
            truth = self._new_name("truth")
            yield Read(truth, self._addresses[plain(value)], BOOL)
            yield Require(-index(truth), self._bad_data)
        for size in self._measures.get(value, ()):
            yield Read(size, self._addresses[plain(value)], INT64)
            self._known[size] = None
            yield Require(_range_slack(size), sizes=tuple(self._known))
            claims = [claim for claim in self._graph.sizes.requirements if size in claim.variables]
            if slacks := [slack(claim) for claim in claims if claim.variables.issubset(self._known)]:
                yield Require(least(*slacks), sizes=tuple(self._known))
            yield from self._allocations()

    def _allocations(self) -> Iterator[Instruction]:
        """Gives an address to each value whose size has become known."""
        for value in [value for value in self._unallocated if self._is_known(value)]:
            yield Allocate(self._unallocated.pop(value), value.shape, value.dtype)
        if ready := [stored for stored in self._unplaced if self._is_known(stored[0])]:
            yield from self._arena(ready)
            self._unplaced = [stored for stored in self._unplaced if stored not in self._addresses]

    def _arena(self, values: Sequence[Stored]) -> Iterator[Instruction]:
        names: dict[Index, str] = {}

        def named(offset: Index) -> Index:
            if offset.terms and offset not in names:
                names[offset] = self._new_name("offset")
            return index(names.get(offset, offset))

        large = {name: max(size, _LARGE_SIZE) for name, size in self._estimates.items()}
        sizes = {stored: _bytes(stored[0]) for stored in values}
        offsets, total = plan_arena(sizes, self._lives, lambda size: evaluate(size, large), named)
        for offset, name in names.items():
            self._estimates[name] = evaluate(offset, self._estimates)
            yield Assign(name, offset)
        arena = self._new_name("arena")
        yield Reserve(arena, total)
        self._addresses |= {stored: index(arena) + offset for stored, offset in offsets.items()}
        self.arena_bytes += evaluate(total, self._estimates)

    def _is_known(self, value: Value) -> bool:
        return all(extent.variables.issubset(self._known) for extent in value.shape)

    def _new_name(self, stem: str) -> str:
        self._count += 1
        return f"{stem} {self._count}"

    @property
    def _bad_data(self) -> Failure:
        return Failure("index", f"the data of {self._name} are out of range")
