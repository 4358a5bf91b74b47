"""Compiles a network's kernels for an accelerator, which may refuse some, and estimates their cycles."""

import re
from collections.abc import Sequence

from tilewright.auto.accelerator.estimates import accelerator_features
from tilewright.auto.options import DEFAULTS
from tilewright.codegen.pallas.module import PallasModule
from tilewright.codegen.pipes import PipesModule
from tilewright.driver.backends import Binary
from tilewright.driver.jobs import CompileJob, automatic_job
from tilewright.driver.machine import Machine
from tilewright.driver.parallel import WorkItem, run_all
from tilewright.driver.pipeline import run_pipeline
from tilewright.errors import CapacityError, Error
from tilewright.graph.programs import BoundProgram, KernelIdentity, typical_instances
from tilewright.ir.node import node_count

_HOST_CYCLES = 1e6
"""What each store on the host is taken to cost, so that the layouts leave as little as possible to it."""
_OVERFLOW_CYCLES = 1e24
"""What a kernel that does not fit is taken to cost. It is finite, since the solver multiplies costs by zero."""
_ORIGIN = re.compile(r" \(.*\.py:\d+\)$")
"""Matches the line of an operator's own loops, which says nothing to the user of a model."""


def chip_item(job: CompileJob) -> WorkItem:
    """Returns the work of compiling a job with `binaries_or_errors`."""
    return WorkItem(("or its error", *job.key) if job.is_cacheable else None, job, node_count(job.program))


def binaries_or_errors(jobs: Sequence[CompileJob]) -> list[Binary | Error]:
    """Compiles some kernels, and gives the error in place of each that the chip cannot run."""
    found: list[Binary | Error] = []
    for job in jobs:
        try:
            found += run_pipeline([job])
        except Error as error:
            found.append(error.with_traceback(None))
        job.plan = None
    return found


def refusal(job: CompileJob, error: Error) -> str:
    """Returns why a kernel has to run on the host. That the chip's memories are too small remains an error."""
    if isinstance(error, CapacityError):
        raise error
    reason = str(error).splitlines()[0].removeprefix(f"cannot compile {job.program.name}: ")
    return _ORIGIN.sub("", reason).rstrip(":.")


def estimated_cycles(machine: Machine, progress: bool | None, calls: Sequence[BoundProgram]) -> list[float]:
    """Compiles some kernels, and estimates each from its instructions. The cache keeps them for the network."""
    cycles: dict[KernelIdentity, float] = {}

    def estimate(kernel: KernelIdentity, result: Binary | Error) -> None:
        if isinstance(result, CapacityError):
            cycles[kernel] = _OVERFLOW_CYCLES
        elif isinstance(result, Error):
            cycles[kernel] = _HOST_CYCLES * typical_instances(kernel[0])
        else:
            module = result.module
            assert isinstance(module, PipesModule | PallasModule)
            cycles[kernel] = accelerator_features(module.program, module.target)["cycles"]

    kernels = dict.fromkeys(call.identity for call in calls)
    items = {
        (program, frozen): chip_item(automatic_job(program, machine, frozen, DEFAULTS)) for program, frozen in kernels
    }
    run_all(binaries_or_errors, items, estimate, "comparing layouts", progress)
    return [cycles[call.identity] for call in calls]
