"""Schedules a long program a section at a time, since the rules take more than linear time."""

from collections.abc import Callable
from dataclasses import replace

from tilewright.auto.context import Planner
from tilewright.ir.buffer import Buffer
from tilewright.ir.names import defined_names, taken_names
from tilewright.ir.program import Program
from tilewright.ir.sections import section_program, sections, shared_buffers
from tilewright.ir.stmt import Body, Stmt, touched_by
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.trace import Step

MAX_BLOCKS = 96
"""The most blocks in a section. Nothing is fused across its ends, which costs one more pass over memory."""


def in_sections(planner: Planner, rules: Callable[[Planner], None]) -> None:
    """Applies rules to each section as a program of its own. Their steps also make a trace for the whole."""
    whole = planner.program
    sizes = {buffer.name: planner.bytes(buffer) for buffer in whole.temporaries}
    bodies = sections(whole.body, MAX_BLOCKS, _block_count, lambda name: sizes.get(name, 0))
    if len(bodies) == 1:
        rules(planner)
        return
    shared = shared_buffers(bodies)
    parts = [section_program(whole, body, _private(whole, body, shared)) for body in bodies]
    # What no section declares for itself keeps its name throughout.
    private = touched_by(whole) - shared
    rest = replace(whole, body=(), temporaries=tuple(b for b in whole.temporaries if b.name not in private))
    names = [taken_names(part) for part in (*parts, rest)]
    steps: list[Step] = []
    for number, part in enumerate(parts):
        others = [*names[:number], *names[number + 1 :]]
        values, blocks = (frozenset[str]().union(*kind) for kind in zip(whole.reserved, *others, strict=True))
        own = planner.for_schedule(Schedule(replace(part, reserved=(values, blocks))))
        rules(own)
        planner.include(own)
        parts[number] = own.program
        names[number] = taken_names(own.program)
        steps += own.schedule.trace.steps
    body = tuple(node for part in parts for node in part.body)
    temporaries = tuple(buffer for part in (rest, *parts) for buffer in part.temporaries)
    planner.schedule._adopt(replace(whole, body=body, temporaries=temporaries), steps)


def _block_count(node: Stmt) -> int:
    return len(defined_names(node)[1])


def _private(whole: Program, body: Body, shared: set[str]) -> list[Buffer]:
    own = touched_by(*body) - shared
    return [buffer for buffer in whole.temporaries if buffer.name in own]
