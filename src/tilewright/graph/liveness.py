"""Finds how long each value of a chain must keep its memory, and which steps a loop need not repeat."""

from collections import defaultdict
from collections.abc import Sequence

from tilewright.graph.arena import lifetimes
from tilewright.graph.plan import PlannedCall, Stored, plain
from tilewright.graph.values import GraphLoop, is_within


class Liveness:
    """Holds the live range of all that some steps use, apart from constants."""

    def __init__(self, steps: Sequence[PlannedCall]) -> None:
        self._steps = steps
        uses = [[stored for stored in step.operands if not stored[0].is_constant] for step in steps]
        self.first_uses = {stored: life.start for stored, life in lifetimes(uses).items()}
        self.invariant: set[int] = set()
        """The steps of loops that would do the same in each iteration."""
        spans = defaultdict(list)
        for number, step in enumerate(steps):
            for condition, _ in step.guard:
                if condition.loop:
                    spans[condition.loop].append(number)
                else:
                    uses[number].append(plain(condition))
        for loop, span in spans.items():
            assert span == list(range(span[0], span[-1] + 1))
            invariant = self._invariant_steps(loop, span)
            self.invariant.update(invariant)
            throughout = [*map(plain, (*loop.beginnings, *loop.results)), *(x for n in invariant for x in uses[n])]
            throughout += (stored for number in span for stored in steps[number].wholes)
            uses[span[0]] = [*uses[span[0]], *throughout]
            uses[span[-1]] = [*uses[span[-1]], *throughout, *map(plain, loop.ends)]
        self.lives = lives = lifetimes(uses)
        for span in spans.values():
            for stored in [stored for stored, life in lives.items() if life.start < span[0] < life.stop]:
                self._prolong(stored, span[-1] + 1)
        for loop in reversed(spans):  # without iterations, a loop ends with the very values that it starts with
            for initial, final in zip(loop.initials.values(), loop.results, strict=False):
                self._prolong(plain(initial), lives[plain(final)].stop)

    def _prolong(self, stored: Stored, stop: int) -> None:
        self.lives[stored] = range(self.lives[stored].start, max(self.lives[stored].stop, stop))

    def _invariant_steps(self, loop: GraphLoop, span: Sequence[int]) -> list[int]:
        found = []
        changing = {plain(value) for value in (*loop.followings.values(), loop.continues) if value is not None}
        for number in span:
            step = self._steps[number]
            is_carried = any(value.loop and is_within(value.guard, loop.guard) for value, _ in step.operands)
            has_sizes = any(size.variables & loop.inner_sizes for size in step.call.sizes)
            moves = is_carried or has_sizes or step.wholes or not changing.isdisjoint(step.operands)
            if step.guard == loop.guard and not moves:
                found.append(number)
            else:
                fresh = (stored for stored in step.operands if self.first_uses.get(stored) == number)
                changing.update(stored for stored in fresh if not stored[0].is_input or stored != plain(stored[0]))
        return found
