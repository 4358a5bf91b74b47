"""Synchronizing a core's pipes with flags, which are derived from the dependences between their accesses.

If two statements of a loop use a buffer from different pipes, they get two flags. The *forward* flag tells the second
statement that the first is done. The *backward* flag tells the first statement, in the next iteration that uses the
same copy of the buffer, that the second is done. Backward flags are set once before the task's first statement, and
waited for after its last. So no flag is ever set twice in a row, and none is left set.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from tilewright.analysis.dependences import Pair, precedes
from tilewright.ir.accesses import Access, Context
from tilewright.ir.index import ZERO, Index, index
from tilewright.ir.stmt import Body, If, Loop, Stmt
from tilewright.lower.accelerator.allocation import MAX_COPIES, BufferPlan, ring_index
from tilewright.lower.accelerator.nodes import Flag, PipeBarrier, pipe_accesses

Pipes = frozenset[str]


@dataclass(frozen=True)
class _PipeDependence:
    """Says that statement `last` needs the work of statement `first`, which may be `distance` iterations ahead."""

    pipes: tuple[str, str]
    first: int
    last: int
    distance: int

    def covers_forward(self, other: "_PipeDependence") -> bool:
        """Tells whether this dependence's forward flag makes that of the other one unnecessary."""
        return self.pipes == other.pipes and other.first <= self.first and self.last <= other.last

    def covers_backward(self, other: "_PipeDependence") -> bool:
        """Tells whether this dependence's backward flag makes that of the other one unnecessary."""
        return other.covers_forward(self) and self.distance <= other.distance


class _FlagInserter:
    """Inserts the flags of one task, and counts those that each pair of pipes has taken."""

    def __init__(self, places: Mapping[str, BufferPlan], depth: int, limit: int, reach: Mapping[Pipes, int]) -> None:
        self.places, self.depth, self.limit = places, depth, limit
        self.reach = reach
        """How many iterations apart the pairs of pipes may be that have too few flags for all copies."""
        self.short: set[Pipes] = set()
        """The pairs that have run out of flags."""
        self.taken: Counter[tuple[str, str]] = Counter()
        self.initial: list[Flag] = []
        """The backward flags, which are set before the task starts."""

    def distance(self, first: Access, second: Access, context: Context, own: Sequence[str]) -> int | None:
        """Returns how many iterations one access may run ahead of another, or None if they never conflict."""
        name = first.buffer.name
        if name != second.buffer.name or not (first.write or second.write):
            return None
        if name in self.places:
            return self.places[name].copies if name in own else 1
        pair = Pair(first, second, self.depth)
        time = [index(name) for name in context.names[self.depth :]]
        if not pair.conflict():
            return None
        later = pair.primed_time(time)
        return 1 if pair.conflict(precedes(time, later)) or pair.conflict(precedes(later, time)) else MAX_COPIES

    def dependences(self, body: Body, context: Context, own: Sequence[str]) -> Iterator[_PipeDependence]:
        found = [list(pipe_accesses(node, context)) for node in body]
        for first, last in combinations(range(len(body)), 2):
            nearest: dict[tuple[str, str], int] = {}
            for (pipe, one), (other, two) in ((a, b) for a in found[first] for b in found[last] if a[0] != b[0]):
                if nearest.get((pipe, other)) != 1 and (distance := self.distance(one, two, context, own)):
                    reach = self.reach.get(frozenset((pipe, other)), MAX_COPIES)
                    nearest[pipe, other] = min(distance, nearest.get((pipe, other), reach))
            yield from (_PipeDependence(pipes, first, last, distance) for pipes, distance in nearest.items())

    def take(self, source: str, target: str, count: int, slot: Index) -> Flag | None:
        if (first := self.taken[source, target]) + count > self.limit:
            self.short.add(frozenset((source, target)))
            return None
        self.taken[source, target] += count
        return Flag("set", source, target, slot + first)

    def body(self, body: Body, context: Context, own: Sequence[str] = ()) -> Body:
        dependences = list(self.dependences(body, context, own))
        inner = [self.statement(node, context) for node in body]
        before, after = defaultdict[int, list[Stmt]](list), defaultdict[int, list[Stmt]](list)

        def connect(flag: Flag | None, setter: int, waiter: int) -> None:
            if flag:
                after[setter].append(flag)
            before[waiter].append(replace(flag, word="wait") if flag else PipeBarrier())

        for dependence in dependences:
            others = [other for other in dependences if other is not dependence]
            slot = ring_index(context.axes[self.depth :], context.ranges, dependence.distance)
            count = 1 if slot is None else dependence.distance
            if not any(other.covers_forward(dependence) for other in others):
                connect(self.take(*dependence.pipes, count, slot or ZERO), dependence.first, dependence.last)
            if slot is not None and not any(other.covers_backward(dependence) for other in others):
                pipes = dependence.pipes[::-1]
                first = self.taken[pipes]
                flag = self.take(*pipes, count, slot)
                connect(flag, dependence.last, dependence.first)
                if flag:
                    self.initial += [replace(flag, number=index(first + n)) for n in range(count)]
        return tuple(new for n, node in enumerate(inner) for new in (*dict.fromkeys(before[n]), node, *after[n]))

    def statement(self, node: Stmt, context: Context) -> Stmt:
        if isinstance(node, Loop):
            return replace(node, body=self.body(node.body, context.inside(node), [b.name for b in node.temporaries]))
        return replace(node, then=self.body(node.then, context.given(node.condition))) if isinstance(node, If) else node


def with_flags(body: Body, places: Mapping[str, BufferPlan], context: Context, limit: int) -> Body:
    """Inserts flags into a task's body.

    A pair of pipes that needs more than `limit` runs fewer iterations apart, and at last gets barriers instead.
    """
    reach: dict[Pipes, int] = {}
    while True:
        flags = _FlagInserter(places, len(context.axes), limit, reach)
        flagged = flags.body(body, context)
        if not (nearer := {pair: n // 2 for pair in flags.short if (n := reach.get(pair, MAX_COPIES)) > 1}):
            break
        reach |= nearer
    return (*flags.initial, *flagged, *(replace(flag, word="wait") for flag in flags.initial))
