"""The context that rules work in: the schedule so far, attempts that can be undone, and choices for the tuner."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import Flag, auto
from typing import ParamSpec, TypeVar, cast

from tilewright.auto.choices import Choice, Decisions, Value
from tilewright.auto.options import Options
from tilewright.errors import ScheduleError
from tilewright.ir.accesses import Access
from tilewright.ir.arguments import argument_strides
from tilewright.ir.bounds import simplify
from tilewright.ir.buffer import Buffer
from tilewright.ir.expr import Load, Op, Within
from tilewright.ir.footprint import NumericFootprint
from tilewright.ir.index import ZERO, Expr, Index, evaluate, has_data
from tilewright.ir.names import defined_names
from tilewright.ir.node import Node, find, rewrite
from tilewright.ir.program import Program
from tilewright.ir.sites import Site
from tilewright.ir.stmt import Axis, Block, Loop, Stmt, read_by, written_by
from tilewright.ir.substitute import substitute
from tilewright.schedule.handles import MalformedStep, find_block, find_loop
from tilewright.schedule.schedule import Schedule
from tilewright.targets.base import LINE_BYTES, Target

P = ParamSpec("P")
V = TypeVar("V", int, str)

UNKNOWN_EXTENT = 16
"""The trip count that is assumed for a loop whose bounds depend on data."""
_LOSERS = 4


def _unchecked(node: Node) -> Node:
    """Drops the check of a subscript, which moves through memory as it would without one."""
    match node:
        case Op("wrap", (inner, _)) | Within(inner):
            return inner
    return node


class Declined(Exception):
    """Raised by a rule inside an attempt whose steps are legal, but would not pay."""


@dataclass
class Attempt:
    """The outcome of some steps that a rule has tried."""

    refusal: str | None = None
    """Why they were undone, in one line. None if they stand."""
    is_illegal: bool = False
    """Whether a primitive refused one of them. Otherwise the rule itself declined."""


class LoopRole(Flag):
    """What a rule has made a loop for, which later rules must respect."""

    NONE = 0
    TILES = auto()
    """The loop counts tiles, so no other loop may move across it."""
    STRIPS = auto()
    """The loop counts strips of rows, all of which use the same packed operands."""
    SERIAL = auto()
    """Neither the loop nor any inside it is to run on threads."""


@dataclass(frozen=True)
class Progress:
    """What the rules have decided so far, beside the steps that they took."""

    choices: tuple[Choice, ...] = ()
    notes: tuple[str, ...] = ()
    alternatives: tuple[str, ...] = ()
    roles: Mapping[str, LoopRole] = field(default_factory=dict)
    finished: frozenset[str] = frozenset()
    """The blocks whose innermost loops need no further rule."""
    fallbacks: frozenset[str] = frozenset()
    """The finished blocks that run on unusual data, and are still to get a good innermost loop."""


@dataclass
class Planner:
    """The context in which rules build one schedule: its target, its options, and what has been decided."""

    schedule: Schedule
    target: Target
    frozen: frozenset[str]
    options: Options
    decisions: Decisions = field(default_factory=dict)
    explores: bool = False
    """Whether choices should list all their options, even where that takes time."""
    progress: Progress = field(default_factory=Progress)
    expansion_limit: float = math.inf
    """An attempt is undone if it leaves a temporary with a shape of more bytes."""
    _offsets: dict[Load, Index] = field(default_factory=dict)
    estimates: dict[Stmt, float] = field(default_factory=dict)
    """The cycles of the statements that the cost model has looked at."""

    @property
    def program(self) -> Program:
        """The program after the steps so far."""
        return self.schedule.program

    def block(self, name: str) -> Site[Block]:
        """Finds a block in the current program."""
        return find_block(self.program, name)

    def loop(self, name: str) -> Site[Loop]:
        """Finds a loop in the current program."""
        return find_loop(self.program, name)

    def copy(self) -> "Planner":
        """Returns a planner that goes on from here by itself."""
        return replace(self, schedule=self.schedule.copy())

    def restore(self, earlier: "Planner") -> None:
        """Undoes all that has been done since a copy was made."""
        vars(self.schedule).update(vars(earlier.schedule))
        self.progress = earlier.progress

    @contextmanager
    def attempt(self, subject: str | None = None) -> Iterator[Attempt]:
        """Undoes all that is done inside, if a step is illegal or the rule raises `Declined`.

        The report then says so, given a `subject` such as "Tiling loop i".
        """
        before = self.copy()
        outcome = Attempt()
        try:
            yield outcome
            limit = self.expansion_limit
            if limit < math.inf and any(self.bytes(buffer) > limit for buffer in self.program.buffers.values()):
                raise Declined("a temporary would need too much memory.")
        except MalformedStep:
            raise
        except (ScheduleError, Declined) as error:
            self.restore(before)
            outcome.refusal = str(error).splitlines()[-1]
            outcome.is_illegal = isinstance(error, ScheduleError)
            if subject:
                verdict = "is illegal" if outcome.is_illegal else "does not pay"
                self.note_alternative(f"{subject} {verdict}: {outcome.refusal.rstrip('.')}.")

    def succeeds(self, step: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> bool:
        """Calls a primitive or a rule inside an `attempt`, and returns whether its steps stand."""
        with self.attempt() as outcome:
            step(*args, **kwargs)
        return not outcome.refusal

    def note(self, decision: str) -> None:
        """Adds a decision and its reason to the report."""
        self.progress = replace(self.progress, notes=(*self.progress.notes, decision))

    def note_alternative(self, reason: str) -> None:
        """Adds to the report why something else was not done."""
        self.progress = replace(self.progress, alternatives=(*self.progress.alternatives, reason))

    def assign(self, role: LoopRole, *loops: str) -> None:
        """Gives some loops a role, beside any that they have."""
        roles = self.progress.roles
        added = {loop: roles.get(loop, LoopRole.NONE) | role for loop in loops}
        self.progress = replace(self.progress, roles={**roles, **added})

    def has_role(self, role: LoopRole, *loops: str) -> bool:
        """Whether any of the loops has a role."""
        return any(role in self.progress.roles.get(loop, LoopRole.NONE) for loop in loops)

    def counts_tiles(self, *loops: str) -> bool:
        """Whether any of the loops counts tiles."""
        return self.has_role(LoopRole.TILES, *loops)

    def finish(self, *blocks: str) -> None:
        """Keeps later rules away from the innermost loops of some blocks."""
        self.progress = replace(self.progress, finished=self.progress.finished.union(blocks))

    def keep_as_fallback(self, block: str) -> None:
        """Keeps later rules away from a block, except the one that picks and vectorizes its innermost loop."""
        self.finish(block)
        self.progress = replace(self.progress, fallbacks=self.progress.fallbacks | {block})

    def is_finished(self, block: str) -> bool:
        """Whether a rule has scheduled a block's innermost loops."""
        return block in self.progress.finished

    def include(self, part: "Planner") -> None:
        """Takes over what the rules have noted for a section of the program."""
        own, other = self.progress, part.progress
        self.progress = replace(
            own,
            choices=own.choices + other.choices,
            notes=own.notes + other.notes,
            alternatives=own.alternatives + other.alternatives,
        )

    def for_schedule(self, schedule: Schedule) -> "Planner":
        """Makes a planner for a section of the program, with the same settings and without the notes so far."""
        loops, blocks = defined_names(schedule.program)
        roles = {loop: role for loop, role in self.progress.roles.items() if loop in loops}
        return replace(
            self, schedule=schedule, progress=Progress(roles=roles, finished=self.progress.finished & blocks)
        )

    def compare(self, subject: str, winner: tuple[str, float], others: Iterable[tuple[str, float | str]]) -> None:
        """Notes why the best few others lost: by their estimated cycles, or by a refusal."""
        losers = [(name, cost) for name, cost in dict(others).items() if name != winner[0]][:_LOSERS]
        if not losers:
            return
        sentences = [f"For {subject}, {winner[0]} won."]
        times = [f"{cost / max(winner[1], 1e-9):.2f} for {name}" for name, cost in losers if not isinstance(cost, str)]
        if times:
            sentences.append(f"The estimated times against that are {'; '.join(times)}.")
        sentences += [f"{name} is refused: {cost}" for name, cost in losers if isinstance(cost, str)]
        self.note_alternative(" ".join(sentences))

    @contextmanager
    def without_choices(self) -> Iterator[None]:
        """Keeps the choices that are made inside from the tuner."""
        choices = self.progress.choices
        yield
        self.progress = replace(self.progress, choices=choices)

    def bytes(self, buffer: Buffer) -> int:
        """Returns the size of a buffer's whole shape, at the hinted sizes."""
        return math.prod(map(self.number, buffer.shape)) * buffer.dtype.itemsize

    def choose(self, choice: Choice) -> dict[str, Value]:
        """Offers a choice to the tuner, and returns those of its knobs that the tuner has decided."""
        self.progress = replace(self.progress, choices=(*self.progress.choices, choice))
        return choice.values(self.decisions)

    def pick(self, name: str, knob: str, default: V, options: Iterable[V], structural: bool = False) -> V:
        """Offers one knob to the tuner, and returns its decision or else the rule's `default`."""
        others = tuple(option for option in options if option != default)
        choice = Choice(name, {knob: others}, structural, defaults={knob: default})
        return cast(V, self.choose(choice).get(knob, default))

    def agrees(self, name: str, knob: str, default: bool, structural: bool = False) -> bool:
        """Offers a yes-or-no question to the tuner, and returns its decision or else the rule's `default`."""
        return self.pick(name, knob, "yes" if default else "no", ("yes", "no"), structural) == "yes"

    def runs_once(self, node: Node) -> bool:
        """Whether a node reads only frozen arrays, so that it runs just once, when the kernel is loaded."""
        return bool(self.frozen) and bool(inputs := read_by(node) - written_by(node)) and inputs <= self.frozen

    def is_open(self, site: Site[Stmt]) -> bool:
        """Whether all blocks under a site are still to be scheduled."""
        return self.progress.finished.isdisjoint(defined_names(site.node)[1])

    def footprint(self, site: Site[Loop], counts: Callable[[Access], bool] = bool) -> NumericFootprint:
        """Returns what a nest touches at the hinted sizes, through all its accesses or only those that `counts`."""
        return NumericFootprint(filter(counts, site.accesses), len(site.context.axes), self.number, LINE_BYTES)

    def number(self, value: Index) -> int:
        """Evaluates an index at the hinted sizes."""
        if not value.terms:
            return value.offset
        if has_data(value) or not value.variables <= self.program.hints.keys():
            return UNKNOWN_EXTENT
        return evaluate(value, self.program.hints)

    def extent(self, *axes: Axis) -> int:
        """Counts the iterations of some nested loops, at the hinted sizes."""
        return math.prod([max(self.number(axis.extent), 0) for axis in axes])

    def length(self, *loops: str) -> int:
        """Counts the iterations of the nested loops with these names, at the hinted sizes."""
        return self.extent(*(axis for name in loops for axis in self.loop(name).node.axes))

    def offset(self, load: Load) -> Index:
        """Returns an element's position in memory, at the hinted sizes, before any layout."""
        if load not in self._offsets:
            strides = (self.number(stride) for stride in argument_strides(load.buffer))
            offset = sum((value * stride for value, stride in zip(load.indices, strides, strict=True)), ZERO)
            offset = rewrite(offset, _unchecked)
            self._offsets[load] = simplify(substitute(offset, self.program.hinted), {})
        return self._offsets[load]

    def stride(self, load: Load, name: str) -> int:
        """Returns how many elements a load moves with each step of a variable, or a large number if that varies."""
        step = self.offset(load).coefficient(name)
        return 1 << 20 if step is None else abs(step)

    def by_stride(self, value: Expr, loops: Iterable[str]) -> list[str]:
        """Sorts loops so that the elements that a value reads are nearest to each other along the last."""
        loads = find(Load, value)
        return sorted(loops, key=lambda name: -max((self.stride(load, name) for load in loads), default=0))
