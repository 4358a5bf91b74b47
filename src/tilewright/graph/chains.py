"""Writes the chain that runs a graph's steps: it checks the sizes, finds each value a place, and calls the kernels.

A size that is read from data is known only from some step on. The values that depend on it have an arena of their own,
which is reserved then.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import groupby

from tilewright.graph.arena import plan_arena
from tilewright.graph.liveness import Liveness
from tilewright.graph.plan import PlannedCall, Stored, plain
from tilewright.graph.values import Graph, GraphLoop, Value
from tilewright.ir.conditions import slack
from tilewright.ir.expr import Failure
from tilewright.ir.index import ONE, ZERO, Index, evaluate, greatest, index, least, product
from tilewright.ir.program import MAX_SIZE
from tilewright.runtime.instructions import (
    Allocate,
    Assign,
    ChainInput,
    ChainProgram,
    Copy,
    Instruction,
    Invoke,
    Read,
    Require,
    Reserve,
    When,
)

_FIRST_ROWS = 8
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
    head = list(writer.head())
    body = [*head, *writer.inspect_given(), *writer.instructions(range(len(steps)), 0)]
    written = {value.overwrites for step in steps for value in step.call.values}
    given = [ChainInput(f"input {n}", _bytes(value), value in written) for n, value in enumerate(inputs)]
    return ChainProgram(name, given, graph.sizes.given, body, len(head), writer.results, writer.arena_bytes)


def given_slack(graph: Graph) -> Index:
    """Returns an index that is negative if the sizes that a run is given break a requirement."""
    names = graph.sizes.given
    claims = (claim for claim in graph.sizes.requirements if claim.variables.issubset(names))
    return least(ZERO, *map(_range_slack, names), *map(slack, claims))


def _range_slack(name: str) -> Index:
    return least(index(name), MAX_SIZE - greatest(index(name), 0))  # no int64 makes this overflow


def _bytes(value: Value) -> Index:
    return product(value.shape) * value.dtype.itemsize


def _has_room(stored: Stored) -> bool:
    """Says whether a value lies in an arena of its own right. What a loop carries or collects mostly lies elsewhere."""
    value = stored[0]
    if not value.loop or stored != plain(value):
        return True
    return value.loop.is_counted and value in value.loop.results[len(value.loop.initials) :]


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
        self._liveness = Liveness(steps)
        self._unplaced = [each for each in self._liveness.lives if each not in self._addresses and _has_room(each)]
        self._followings = {plain(value): loop for loop in graph.loops for value in loop.followings.values()}
        self._open: list[GraphLoop] = []
        self._known = dict.fromkeys(graph.sizes.given)
        self._estimates = {name: graph.sizes.typical_value(index(name)) for name in graph.sizes.hints}
        self._count = 0
        self._measures = defaultdict(list)
        for size, value in graph.sizes.measured.items():
            self._measures[value].append(size)

    def head(self) -> Iterator[Instruction]:
        """Yields what depends only on the sizes that a run is given."""
        if self._graph.sizes.given:
            yield Require(given_slack(self._graph), sizes=self._graph.sizes.given)
        yield from self._allocations()

    def inspect_given(self) -> Iterator[Instruction]:
        """Reads the flags and the sizes that no step computes."""
        for value in self._inputs:
            yield from self._inspect(value)
        if any(self._graph.elements(flag) for flag in self._flags if flag.is_constant):
            yield Require(index(-1), self._bad_data)

    def instructions(self, numbers: Sequence[int], depth: int) -> Iterator[Instruction]:
        """Yields the instructions of some steps, whose guards hold up to some depth."""
        for guard, own in groupby(numbers, lambda number: self._steps[number].guard[depth : depth + 1]):
            if not guard:
                for number in own:
                    yield from self._step(number)
                continue
            ((condition, wanted),) = guard
            inner = self.instructions(list(own), depth + 1)
            if condition.loop:
                yield from self._loop(condition.loop, inner)
            else:
                truth = self._new_name("truth")
                yield self._read(truth, condition)
                yield When(index(truth) - 1 if wanted else -index(truth), list(inner))

    def _step(self, number: int) -> Iterator[Instruction]:
        step = self._steps[number]
        call = Invoke(number, step.call.sizes, tuple(map(self._argument, step.call.values, step.operands)))
        yield When(-index(self._open[-1].counter), [call]) if number in self._liveness.invariant else call
        for value, order in dict.fromkeys(step.operands):
            if self._liveness.first_uses.get((value, order)) == number and not value.is_input:
                yield from self._inspect(value)

    def _argument(self, value: Value, stored: Stored) -> Index | None:
        """Returns the address at which a kernel finds a value, unless that is a constant."""
        if stored[0] is value.whole:
            return self._addresses[stored] + index(self._open[-1].counter) * _bytes(value)
        return None if value.is_constant else self._addresses[stored]

    def _loop(self, loop: GraphLoop, steps: Iterator[Instruction]) -> Iterator[Instruction]:
        """Yields a loop. A carried value is never copied: its address moves between two blocks that take turns."""
        counter = index(loop.counter)
        goes = self._new_name("truth")
        carried = {current: self._new_name("carried") for current in loop.initials}
        stacks = {stack: self._new_name("rows") for stack in loop.results[len(carried) :] if not loop.is_counted}
        yield Assign(loop.counter, ZERO)
        slacks = [] if loop.limit is None else [loop.limit - counter - 1]
        if not loop.is_counted:
            yield Assign(goes, ONE) if loop.starts is None else self._read(goes, loop.starts)
            slacks.append(index(goes) - 1)
        yield from (Assign(name, self._address(loop.initials[current])) for current, name in carried.items())
        yield from (Assign(name, first) for name, (first, _) in loop.recurrences.items())
        yield from (Assign(own, ZERO) for name in stacks.values() for own in (name, f"{name} room"))
        self._addresses |= {plain(current): index(name) for current, name in carried.items()}
        outer = dict(self._known)
        self._open.append(loop)
        body = [*self._learn([loop.counter, *loop.recurrences], slacks), *steps]
        self._open.pop()
        self._known = outer
        for row, stack in zip(loop.rows, loop.results[len(carried) :], strict=True):
            if stack in stacks:
                body.append(self._making_room(stacks[stack], counter, _bytes(row)))
            start = index(stacks[stack]) if stack in stacks else self._address(stack)
            body.append(Copy(start + counter * _bytes(row), self._address(row), _bytes(row)))
        if loop.continues is not None:
            body.append(self._read(goes, loop.continues))
        body += (Assign(name, self._address(loop.followings[current])) for current, name in carried.items())
        body += (Assign(f"next {name}", then) for name, (_, then) in loop.recurrences.items())
        body += (Assign(name, index(f"next {name}")) for name in loop.recurrences)
        body.append(Assign(loop.counter, counter + 1))
        yield When(least(*slacks), body, repeats=True)
        yield from (Assign(name, index(own)) for name, own in loop.final_sizes.items())
        yield from self._learn(list(loop.final_sizes))
        for value, name in (*zip(loop.results, carried.values(), strict=False), *stacks.items()):
            if plain(value) in self._addresses:  # it is one of the chain's results
                yield Copy(self._address(value), index(name), _bytes(value))
            self._addresses.setdefault(plain(value), index(name))

    def _making_room(self, name: str, count: Index, row_bytes: Index) -> Instruction:
        """Returns the instruction that doubles a block of rows if it is full."""
        room, block = f"{name} room", self._new_name("arena")
        body: list[Instruction] = [
            Assign(room, 2 * count + _FIRST_ROWS),
            Reserve(block, index(room) * row_bytes, alternates=True),
            Copy(index(block), index(name), count * row_bytes),
            Assign(name, index(block)),
        ]
        return When(count - index(room), body)

    def _inspect(self, value: Value) -> Iterator[Instruction]:
        """Reads a value that has just become known, if it is a flag or a size."""
        if value in self._flags:
            truth = self._new_name("truth")
            yield self._read(truth, value)
            yield Require(-index(truth), self._bad_data)
        for size in self._measures.get(value, ()):
            yield self._read(size, value)
            yield Require(_range_slack(size), sizes=(*self._known, size))
            yield from self._learn([size])

    def _learn(self, sizes: Sequence[str], checked: Collection[Index] = ()) -> Iterator[Instruction]:
        """Checks what is required of some sizes that have just been set, and allocates what depends on them."""
        self._known |= dict.fromkeys(sizes)
        claims = (claim for claim in self._graph.sizes.requirements if not claim.variables.isdisjoint(sizes))
        due = (slack(claim) for claim in claims if claim.variables.issubset(self._known))
        if slacks := [each for each in due if each not in checked]:
            yield Require(least(*slacks), sizes=tuple(self._known))
        yield from self._allocations()

    def _allocations(self) -> Iterator[Instruction]:
        """Gives an address to each value whose size has become known."""
        for value in [value for value in self._unallocated if self._is_known(value)]:
            yield Allocate(self._unallocated.pop(value), value.shape, value.dtype)
        ready = [stored for stored in self._unplaced if self._is_known(stored[0])]
        if ordinary := [stored for stored in ready if stored not in self._followings]:
            yield from self._arena(ordinary, self._liveness.lives, alternates=False)
        if carried := [stored for stored in ready if self._followings.get(stored) in self._open]:
            yield from self._arena(carried, dict.fromkeys(carried, range(1)), alternates=True)
        self._unplaced = [stored for stored in self._unplaced if stored not in self._addresses]

    def _arena(
        self, values: Sequence[Stored], lives: Mapping[Stored, range], alternates: bool
    ) -> Iterator[Instruction]:
        names: dict[Index, str] = {}

        def named(offset: Index) -> Index:
            if offset.terms and offset not in names:
                names[offset] = self._new_name("offset")
            return index(names.get(offset, offset))

        large = {name: max(size, _LARGE_SIZE) for name, size in self._estimates.items()}
        sizes = {stored: _bytes(stored[0]) for stored in values}
        offsets, total = plan_arena(sizes, lives, lambda size: evaluate(size, large), named)
        for offset, name in names.items():
            self._estimates[name] = evaluate(offset, self._estimates)
            yield Assign(name, offset)
        arena = self._new_name("arena")
        yield Reserve(arena, total, alternates)
        self._addresses |= {stored: index(arena) + offset for stored, offset in offsets.items()}
        self.arena_bytes += evaluate(total, self._estimates) * (2 if alternates else 1)

    def _address(self, value: Value) -> Index:
        return self._addresses[plain(value)]

    def _read(self, name: str, value: Value) -> Read:
        return Read(name, self._address(value), value.dtype)

    def _is_known(self, value: Value) -> bool:
        return all(extent.variables.issubset(self._known) for extent in value.shape)

    def _new_name(self, stem: str) -> str:
        self._count += 1
        return f"{stem} {self._count}"

    @property
    def _bad_data(self) -> Failure:
        return Failure("index", f"the data of {self._name} are out of range")
