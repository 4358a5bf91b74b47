"""Finds the tuned schedules of a program, and replays the best one."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.auto.rules import Plan
from tilewright.errors import Error
from tilewright.records import database
from tilewright.records.tasks import Task, hardware
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.trace import Trace
from tilewright.targets.base import Target

logger = logging.getLogger("tilewright.tune")


@dataclass(frozen=True)
class TunedSchedules:
    """Holds the records of a program that beat its default schedule, the fastest first, and its count of trials."""

    winners: Sequence[database.Record] = ()
    trials: int = 0


NOT_TUNED = TunedSchedules()


def find_tuned(name: str, target: Target, task: Callable[[], Task]) -> TunedSchedules:
    """Looks a task up, which is made only if its name has been tuned. Unreadable records never stop a kernel."""
    try:
        if not database.path().exists() or not (counts := database.counts(name, hardware(target))):
            return NOT_TUNED
    except Error as error:
        logger.warning("%s", error)
        return NOT_TUNED
    key = task().key
    try:
        return TunedSchedules(database.winners(name, hardware(target), key), counts.get(key, 0))
    except Error as error:
        logger.warning("%s", error)
        return NOT_TUNED


def replayed(task: Task, trace: Mapping[str, Any]) -> Schedule:
    """Replays a saved trace. It is only data, so each of its steps goes through its primitive's checks."""
    schedule = Schedule(task.program)
    schedule.replay(Trace.from_json(json.dumps(trace)), task.target.intrinsics)
    return schedule


def tuned_plan(task: Task, tuned: TunedSchedules, is_usable: Callable[[Plan], bool]) -> Plan | None:
    """Returns the schedule of the fastest record that still replays and is usable."""
    for record in tuned.winners:
        try:
            schedule = replayed(task, record.trace)
        except Exception as error:  # an imported step may have arguments of any kind
            logger.info("the tuning record %s of %s is skipped: %s", record.id, record.name, error)
            continue
        decisions = "; ".join(f"{name} = {value}" for name, value in record.decisions.items())
        notes = (
            f"This is the best of {tuned.trials} trials, at {record.confirmed:.2f} times the default's speed.",
            f"It differs from the default in: {decisions}.",
        )
        if is_usable(plan := Plan(schedule.program, schedule.trace, notes)):
            return plan
    return None
