"""What the rules share while they build a schedule."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tilewright.errors import ScheduleError
from tilewright.ir.calls import argument_strides
from tilewright.ir.expr import Load
from tilewright.ir.index import ZERO, Index, evaluate, has_data, index
from tilewright.ir.program import Program
from tilewright.ir.sites import Site
from tilewright.ir.stmt import Axis, Block, Loop
from tilewright.ir.substitute import substitute
from tilewright.schedule.handles import find_block, find_loop
from tilewright.schedule.schedule import Schedule
from tilewright.targets.target import Target

UNKNOWN_EXTENT = 16
"""What a loop whose bounds depend on data is taken to run for."""


@dataclass
class Attempt:
    refusal: str | None = None


@dataclass
class Planner:
    schedule: Schedule
    target: Target
    frozen: frozenset[str]
    notes: list[str] = field(default_factory=list)
    finished: set[str] = field(default_factory=set)
    """The blocks whose loops a rule has dealt with."""

    @property
    def program(self) -> Program:
        return self.schedule.program

    def block(self, name: str) -> Site[Block]:
        return find_block(self.program, name)

    def loop(self, name: str) -> Site[Loop]:
        return find_loop(self.program, name)

    @contextmanager
    def attempt(self) -> Iterator[Attempt]:
        """If a primitive refuses, all that was done inside is undone."""
        before, outcome = (dict(vars(self.schedule)), list(self.notes), set(self.finished)), Attempt()
        try:
            yield outcome
        except ScheduleError as error:
            vars(self.schedule).update(before[0])
            self.notes, self.finished, outcome.refusal = before[1], before[2], str(error)

    def number(self, value: Index) -> int:
        """At the hinted sizes."""
        if has_data(value) or not value.variables <= self.program.hints.keys():
            return UNKNOWN_EXTENT
        return evaluate(value, self.program.hints)

    def extent(self, *axes: Axis) -> int:
        count = 1
        for axis in axes:
            count *= max(self.number(axis.extent), 0)
        return count

    def offset(self, load: Load) -> Index:
        """The element's position in memory, at the hinted sizes, before any layout."""
        strides = (self.number(stride) for stride in argument_strides(load.buffer))
        hints = {name: index(hint) for name, hint in self.program.hints.items()}
        return substitute(
            sum((value * stride for value, stride in zip(load.indices, strides, strict=True)), ZERO), hints
        )

    def stride(self, load: Load, name: str) -> int:
        """How many elements apart a variable's consecutive values are. Very many, if that varies."""
        step = self.offset(load).coefficient(name)
        return 1 << 20 if step is None else abs(step)
