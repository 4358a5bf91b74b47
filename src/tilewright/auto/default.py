"""The schedule that a kernel gets without hints or tuning."""

from collections.abc import Collection
from dataclasses import dataclass

from tilewright.auto.loops import schedule_loops
from tilewright.auto.planner import Planner
from tilewright.auto.tensorize import tensorize_contractions
from tilewright.ir.program import Program
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.trace import Trace
from tilewright.targets.target import Target


@dataclass(frozen=True)
class Plan:
    program: Program
    trace: Trace
    notes: tuple[str, ...]
    """The decisions and their reasons."""


def default_schedule(program: Program, target: Target, frozen: Collection[str] = ()) -> Plan:
    planner = Planner(Schedule(program), target, frozenset(frozen))
    tensorize_contractions(planner)
    schedule_loops(planner)
    return Plan(planner.program, planner.schedule.trace, tuple(planner.notes))
