"""Computes the features of a scheduled program, whose names are the same for all kernels of a target."""

import math
from collections import Counter

from tilewright.auto.accelerator.estimates import accelerator_features
from tilewright.auto.choices import Features
from tilewright.auto.context import Planner
from tilewright.auto.cpu.program_cycles import cpu_features
from tilewright.codegen.pipes import PipesModule
from tilewright.driver.backends import Generated
from tilewright.ir.program import Program
from tilewright.ir.sites import sites
from tilewright.ir.stmt import Block, Loop
from tilewright.records.tasks import Task
from tilewright.schedule.schedule import Schedule
from tilewright.targets.accelerator import Accelerator
from tilewright.targets.base import Target
from tilewright.targets.cpu import Cpu


def program_features(task: Task, program: Program, module: Generated) -> Features:
    """Returns the logarithms of some counts. `cycles` is the analytic estimate, which a GPU's programs lack."""
    if isinstance(module, PipesModule):
        counts = accelerator_features(module.program, module.target)
    else:
        planner = Planner(Schedule(program), task.target, task.frozen, task.options)
        counts = _loop_counts(planner) | {"source": len(module.source)}
        if isinstance(task.target, Cpu):
            counts |= cpu_features(planner)
    return {name: math.log1p(count) for name, count in counts.items()}


def estimate_weight(target: Target) -> float:
    """Returns the weight of a program's `cycles` in the model's first guess. The rules' own estimates have the rest.

    An accelerator runs just the instructions that are counted, whereas a C compiler and caches change much.
    """
    return 1 if isinstance(target, Accelerator) else 0.5 if isinstance(target, Cpu) else 0


def _loop_counts(planner: Planner) -> dict[str, float]:
    """Counts the iterations of each kind of loop, and the stores to each memory."""
    counts = Counter[str]()
    for site in sites(planner.program, Loop):
        kind = site.node.thread or site.node.kind
        counts[f"longest {kind} loop"] = max(counts[f"longest {kind} loop"], planner.extent(*site.node.axes))
        counts[f"{kind} loops"] += 1
    for block in sites(planner.program, Block):
        if store := block.node.store:
            loops = (site.node for site in block.path if isinstance(site.node, Loop))
            counts[f"stores to {store.buffer.memory}"] += math.prod(planner.extent(*loop.axes) for loop in loops)
    return dict(counts)
