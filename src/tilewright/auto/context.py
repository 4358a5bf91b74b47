"""What the rules share while they build a schedule."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, cast

from tilewright.auto.choices import Choice, Decisions, Value
from tilewright.auto.options import Options
from tilewright.errors import ScheduleError
from tilewright.ir.buffer import Buffer
from tilewright.ir.calls import argument_strides
from tilewright.ir.expr import Load
from tilewright.ir.index import ZERO, Index, evaluate, has_data, index
from tilewright.ir.node import Node
from tilewright.ir.program import Program
from tilewright.ir.sites import Site
from tilewright.ir.stmt import Axis, Block, Loop, Stmt, read_by, written_by
from tilewright.ir.substitute import defined_names, substitute
from tilewright.schedule.handles import find_block, find_loop
from tilewright.schedule.schedule import Schedule
from tilewright.targets.base import Target

V = TypeVar("V", int, str)

UNKNOWN_EXTENT = 16
"""What a loop whose bounds depend on data is taken to run for."""
_LOSERS = 4


@dataclass
class Attempt:
    refusal: str | None = None


@dataclass
class Planner:
    schedule: Schedule
    target: Target
    frozen: frozenset[str]
    options: Options
    decisions: Decisions = field(default_factory=dict)
    explores: bool = False
    """Whether choices should list all their options, even where that takes time."""
    choices: list[Choice] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    alternatives: list[str] = field(default_factory=list)
    finished: set[str] = field(default_factory=set)
    """The blocks whose innermost loops a rule has dealt with."""
    tiles: set[str] = field(default_factory=set)
    """The loops that count tiles. No later rule moves a loop across one."""

    strips: set[str] = field(default_factory=set)
    """Those of them that count strips of rows, all of which use the same packed operands."""
    serial: set[str] = field(default_factory=set)
    """The loops in which it is decided that there are no threads."""
    expansion_limit: float = math.inf
    """An attempt is undone if it leaves a temporary with a shape of more bytes."""
    _offsets: dict[Load, Index] = field(default_factory=dict)
    estimates: dict[Stmt, float] = field(default_factory=dict)
    """The cycles of the statements that the cost model has looked at."""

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
        schedule, outcome = dict(vars(self.schedule)), Attempt()
        before = self.progress()
        try:
            yield outcome
            if (
                self.expansion_limit < math.inf
                and max(map(self.bytes, self.program.buffers.values())) > self.expansion_limit
            ):
                raise ScheduleError("a temporary would need too much memory.")
        except ScheduleError as error:
            vars(self.schedule).update(schedule)
            vars(self).update(before)
            outcome.refusal = str(error)

    def progress(self) -> dict[str, Any]:
        """A copy of what the rules have noted so far."""
        names = "choices", "notes", "alternatives", "finished", "tiles", "strips", "serial"
        return {name: copy(getattr(self, name)) for name in names}

    def for_schedule(self, schedule: Schedule) -> "Planner":
        """A planner for a part of the program, with the same settings and without the notes so far."""
        loops, blocks = defined_names(schedule.program)
        marks = {name: getattr(self, name) & loops for name in ("tiles", "strips", "serial")}
        return replace(
            self, schedule=schedule, choices=[], notes=[], alternatives=[], finished=self.finished & blocks, **marks
        )

    def include(self, part: "Planner") -> None:
        """Takes over what the rules have noted for a part of the program."""
        self.choices += part.choices
        self.notes += part.notes
        self.alternatives += part.alternatives

    def compare(self, subject: str, winner: tuple[str, float], others: Iterable[tuple[str, float | str]]) -> None:
        """Notes why the best few others lost: by their estimated cycles, or by a refusal."""
        losers = [(name, cost) for name, cost in dict(others).items() if name != winner[0]][:_LOSERS]
        times = [f"{cost / max(winner[1], 1e-9):.2f} for {name}" for name, cost in losers if not isinstance(cost, str)]
        refusals = [f"{name} is refused: {cost.splitlines()[-1]}" for name, cost in losers if isinstance(cost, str)]
        words = [*[f"The estimated times against that are {'; '.join(times)}."] * bool(times), *refusals]
        self.alternatives += [" ".join([f"For {subject}, {winner[0]} won.", *words])] * bool(losers)

    def bytes(self, buffer: Buffer) -> int:
        return math.prod(map(self.number, buffer.shape)) * buffer.dtype.itemsize

    def choose(self, choice: Choice) -> dict[str, Value]:
        """Notes a choice, and returns the knobs of it that are decided."""
        self.choices.append(choice)
        return choice.values(self.decisions)

    def pick(self, name: str, knob: str, default: V, options: Iterable[V], structural: bool = False) -> V:
        """The same for one knob, whose `default` is the rule's own answer."""
        others = tuple(option for option in options if option != default)
        return cast(V, self.choose(Choice(name, {knob: others}, structural)).get(knob, default))

    def agrees(self, name: str, knob: str, default: bool, structural: bool = False) -> bool:
        return self.pick(name, knob, "yes" if default else "no", ("yes", "no"), structural) == "yes"

    def runs_once(self, node: Node) -> bool:
        """Whether it reads only frozen arrays, so that it runs just when the kernel is loaded."""
        return bool(self.frozen) and bool(inputs := read_by(node) - written_by(node)) and inputs <= self.frozen

    def is_open(self, site: Site[Stmt]) -> bool:
        """Whether no rule has dealt with a block under the site."""
        return self.finished.isdisjoint(defined_names(site.node)[1])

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
        if load not in self._offsets:
            strides = (self.number(stride) for stride in argument_strides(load.buffer))
            hints = {name: index(hint) for name, hint in self.program.hints.items()}
            offset = sum((value * stride for value, stride in zip(load.indices, strides, strict=True)), ZERO)
            self._offsets[load] = substitute(offset, hints)
        return self._offsets[load]

    def stride(self, load: Load, name: str) -> int:
        """How many elements apart a variable's consecutive values are. Very many, if that varies."""
        step = self.offset(load).coefficient(name)
        return 1 << 20 if step is None else abs(step)
