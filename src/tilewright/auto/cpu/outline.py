"""Schedules a program with sizes that depend on data: the loops of its outline, and then each section by itself."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright.auto import cost
from tilewright.auto.context import Planner
from tilewright.errors import Error
from tilewright.ir.measures import is_in_outline, map_sections
from tilewright.ir.program import Program
from tilewright.ir.sites import Site, top_sites
from tilewright.ir.stmt import Loop, Stmt
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.trace import Step
from tilewright.targets.cpu import Cpu


def schedule_outline(planner: Planner, rules: Callable[[Planner], None]) -> None:
    """Runs the outermost independent loops of the outline on threads, and applies the rules to each section."""
    target = planner.target
    if not isinstance(target, Cpu):
        raise Error(f"{planner.program.name} has sizes that depend on data, which only a CPU supports")
    if target.threads > 1 and not planner.options.as_written:
        for site in top_sites(planner.program, is_in_outline):
            _parallelize(planner, site)
    steps: list[Step] = []

    def scheduled(section: Program, loops: Sequence[Loop]) -> Program:
        threads = 1 if any(loop.kind == "parallel" for loop in loops) else target.threads
        own = Planner(Schedule(section), replace(target, threads=threads), frozenset(), planner.options)
        own.expansion_limit = planner.expansion_limit
        rules(own)
        planner.include(own)
        steps.extend(own.schedule.trace.steps)
        return own.program

    planner.schedule._adopt(map_sections(planner.program, scheduled), steps)


def _parallelize(planner: Planner, site: Site[Stmt]) -> None:
    node = site.node
    if isinstance(node, Loop):
        pays = planner.extent(*node.axes) >= 2 and cost.threads_pay(planner.target, cost.work(planner, node))
        if pays and planner.succeeds(planner.schedule.parallel, node.name):
            planner.note(f"Loop {node.name} is parallel.")
            return
    for child in site.children(is_in_outline):
        _parallelize(planner, child)
