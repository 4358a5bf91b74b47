"""Deriving the flags between a core's pipes from their accesses.

Two statements of a loop that meet in a buffer from different pipes shake hands: one flag passes the buffer forward, and
another hands it back for the next iteration that uses the same copy. The second kind is set once before the task's
first statement, and waited for after its last. So no flag is ever set twice in a row, and none is left set.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from tilewright.analysis.dependences import Pair, precedes
from tilewright.ir.accesses import Access, Context
from tilewright.ir.index import ZERO, Index, index
from tilewright.ir.stmt import Body, If, Loop, Stmt
from tilewright.lower.accelerator.allocation import Place, turn
from tilewright.lower.accelerator.nodes import Barrier, Flag, uses


@dataclass(frozen=True)
class _Meeting:
    """Statement `last` needs what statement `first` has done, and `first` can be `distance` iterations ahead."""

    pipes: tuple[str, str]
    first: int
    last: int
    distance: int

    def passes_for(self, other: "_Meeting") -> bool:
        return self.pipes == other.pipes and other.first <= self.first and self.last <= other.last

    def returns_for(self, other: "_Meeting") -> bool:
        return other.passes_for(self) and self.distance <= other.distance


class _Flags:
    def __init__(self, places: Mapping[str, Place], depth: int, limit: int) -> None:
        self.places, self.depth, self.limit = places, depth, limit
        self.taken, self.primed = Counter[tuple[str, str]](), list[Flag]()

    def distance(self, first: Access, second: Access, context: Context, own: Sequence[str]) -> int | None:
        """None if they never meet."""
        name = first.buffer.name
        if name != second.buffer.name or not (first.write or second.write):
            return None
        if name in self.places:
            return self.places[name].copies if name in own else 1
        pair, time = Pair(first, second, self.depth), [index(name) for name in context.names[self.depth :]]
        if not pair.conflict():
            return None
        later = pair.primed_time(time)
        return 1 if pair.conflict(precedes(time, later)) or pair.conflict(precedes(later, time)) else 2

    def meetings(self, body: Body, context: Context, own: Sequence[str]) -> Iterator[_Meeting]:
        found = [list(uses(node, context)) for node in body]
        for first, last in combinations(range(len(body)), 2):
            nearest: dict[tuple[str, str], int] = {}
            for (pipe, one), (other, two) in ((a, b) for a in found[first] for b in found[last] if a[0] != b[0]):
                if nearest.get((pipe, other)) != 1 and (distance := self.distance(one, two, context, own)):
                    nearest[pipe, other] = distance
            yield from (_Meeting(pipes, first, last, distance) for pipes, distance in nearest.items())

    def take(self, source: str, target: str, count: int, slot: Index) -> Flag | None:
        if (first := self.taken[source, target]) + count > self.limit:
            return None
        self.taken[source, target] += count
        return Flag("set", source, target, (slot if count > 1 else ZERO) + first)

    def body(self, body: Body, context: Context, own: Sequence[str] = ()) -> Body:
        meetings = list(self.meetings(body, context, own))
        inner = [self.statement(node, context) for node in body]
        slot = turn(context.axes[self.depth :], context.ranges)
        before, after = defaultdict[int, list[Stmt]](list), defaultdict[int, list[Stmt]](list)

        def connect(flag: Flag | None, setter: int, waiter: int) -> None:
            after[setter] += [flag] if flag else []
            before[waiter].append(replace(flag, word="wait") if flag else Barrier())

        for meeting in meetings:
            others, count = [other for other in meetings if other is not meeting], meeting.distance if slot else 1
            if not any(other.passes_for(meeting) for other in others):
                connect(self.take(*meeting.pipes, count, slot or ZERO), meeting.first, meeting.last)
            if slot and not any(other.returns_for(meeting) for other in others):
                first = self.taken[pipes := meeting.pipes[::-1]]
                connect(flag := self.take(*pipes, count, slot), meeting.last, meeting.first)
                self.primed += [replace(flag, number=index(first + n)) for n in range(count)] if flag else []
        return tuple(new for n, node in enumerate(inner) for new in (*dict.fromkeys(before[n]), node, *after[n]))

    def statement(self, node: Stmt, context: Context) -> Stmt:
        if isinstance(node, Loop):
            return replace(node, body=self.body(node.body, context.inside(node), [b.name for b in node.temporaries]))
        return replace(node, then=self.body(node.then, context.given(node.condition))) if isinstance(node, If) else node


def with_flags(body: Body, places: Mapping[str, Place], context: Context, limit: int) -> Body:
    """Where a pair of pipes runs out of flags, all pipes meet at a barrier instead."""
    flags = _Flags(places, len(context.axes), limit)
    body = flags.body(body, context)
    return (*flags.primed, *body, *(replace(flag, word="wait") for flag in flags.primed))
