"""Lists sketches, which are schedules with open decisions. A candidate is a sketch with some of those made."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilewright.auto.choices import Choice, Decisions, Value
from tilewright.auto.context import LoopRole, Planner
from tilewright.auto.rules import Plan, apply_rules
from tilewright.errors import Error, ScheduleError
from tilewright.ir.program import Program
from tilewright.ir.sites import sites
from tilewright.ir.stmt import Block
from tilewright.records.replay import replayed
from tilewright.records.tasks import Task
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.trace import Trace

Rule = Callable[[Schedule], object]
"""A user's rule. It takes steps on a schedule, and leaves decisions open by sampling them."""

RULE = "user.rule"
_DRAWS = 24
"""How often a user's rule is run to learn what it can draw."""


def complete(task: Task, start: Mapping[str, Any] | None, decisions: Decisions, explores: bool) -> Plan:
    """Runs the built-in rules on the blocks that a saved trace, if there is one, has left as they were."""
    schedule = replayed(task, start) if start else Schedule(task.program)
    planner = Planner(schedule, task.target, task.frozen, task.options, decisions, explores)
    if start:
        before = {(site.node, *((n.axes, n.kind) for n in site.loops)) for site in sites(task.program, Block)}
        for site in sites(schedule.program, Block):
            if (site.node, *((n.axes, n.kind) for n in site.loops)) not in before:
                planner.finish(site.node.name)
                planner.assign(LoopRole.TILES, *(loop.name for loop in site.loops))
    return apply_rules(planner)


class UserRules:
    """Turns the user's rules into choices. They run in this process, so they need not be picklable."""

    def __init__(self, task: Task, rules: Sequence[Rule]) -> None:
        if not isinstance(rules, list | tuple) or not all(map(callable, rules)):
            raise Error(f"rules must be a list of functions that take a tw.Schedule, but it is {rules!r}")
        names = [getattr(rule, "__name__", "rule") for rule in rules]
        self._program = task.program
        unique = [f"{name}_{n}" if name in names[:n] else name for n, name in enumerate(names)]
        self._rules = dict(zip(unique, rules, strict=True))
        self._choices = {name: choice for name in self._rules if (choice := self._learn(name))}

    def _learn(self, name: str) -> Choice | None:
        """Returns what a rule can draw, or None if it takes no step. One that is always refused is an error."""
        options: dict[str, dict[Value, None]] = {}
        refusals = []
        steps = 0
        for seed in range(_DRAWS):
            try:
                self._rules[name](schedule := Schedule(self._program, seed))
            except ScheduleError as error:
                refusals.append(error)
                continue
            steps += len(schedule.trace)
            for number, decision in enumerate(schedule.trace.decisions.values()):
                value = decision if type(decision) is int else json.dumps(decision)
                options.setdefault(f"draw {number}", {})[value] = None
            if not options:
                break
        if len(refusals) == _DRAWS:
            raise ScheduleError(f"the rule {name} was refused each time that it was tried: {refusals[0]}")
        return Choice(name, {knob: tuple(values) for knob, values in options.items()}) if steps else None

    def choices(self, decisions: Decisions) -> tuple[Choice, ...]:
        """Returns the choice among the rules, and the draws of the rule that is decided on."""
        own = self._choices.get(str(decisions.get(RULE)))
        return Choice("user", {"rule": tuple(self._choices)}, structural=True), *filter(None, [own])

    def start(self, decisions: Decisions) -> dict[str, Any] | None:
        """Returns the saved trace of the rule that is decided on, if any. An undecided draw has its first option."""
        if not (choice := self._choices.get(str(decisions.get(RULE)))):
            return None
        values = {knob: options[0] for knob, options in choice.knobs.items()} | choice.values(decisions)
        draws = {n: json.loads(value) if isinstance(value, str) else value for n, value in enumerate(values.values())}
        self._rules[choice.name](schedule := Schedule(self._program, 0, draws))
        return dict(json.loads(schedule.trace.to_json()))


@dataclass(frozen=True)
class Sketch:
    """Describes one structure of schedule for a program, with the decisions that it leaves open."""

    structure: Decisions
    """The decisions that set it apart from the default's."""
    options: Mapping[str, tuple[Value, ...]]
    """The open decisions, each with its alternatives to what the rules do by themselves."""
    trace: Trace
    """Its steps when none of them is made."""
    _plan: Callable[[Decisions], Plan] = field(repr=False)

    def program(self, decisions: Decisions | None = None) -> Program:
        """Returns the scheduled program, for `tw.build`, with some of the open decisions made."""
        for name, value in (decisions or {}).items():
            if value not in self.options.get(name, ()):
                known = f"one of {self.options[name]}" if name in self.options else f"any of {', '.join(self.options)}"
                raise Error(f"this sketch has no decision {name} = {value!r}, but {known}")
        return self._plan({**self.structure, **(decisions or {})}).program

    def __str__(self) -> str:
        title = "; ".join(f"{name} = {value}" for name, value in self.structure.items()) or "default"
        lines = (f"  {name}: {', '.join(map(str, values))}" for name, values in self.options.items())
        return "\n".join([f"sketch: {title}", *lines])


def structural_changes(choices: Sequence[Choice]) -> Iterator[Decisions]:
    """Yields each way to change one structural decision."""
    return ({name: value} for c in choices if c.structural for name, values in c.options.items() for value in values)


def list_sketches(task: Task, rules: Sequence[Rule]) -> list[Sketch]:
    """Returns the default's sketch, and each different one that a single structural decision leads to."""
    user = UserRules(task, rules)
    found: dict[str, Sketch] = {}

    def plan(decisions: Decisions) -> Plan:
        return complete(task, user.start(decisions), decisions, explores=True)

    for structure in {}, *structural_changes((*user.choices({}), *plan({}).choices)):
        result = plan(structure)
        choices = (choice for choice in (*user.choices(structure), *result.choices) if not choice.structural)
        options = {name: values for choice in choices for name, values in choice.options.items()}
        found.setdefault(str(result.trace), Sketch(structure, options, result.trace, plan))
    return list(found.values())
