"""Describes a kernel that is to be compiled: its program, and all else that its code depends on."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from tilewright.auto.options import DEFAULTS, Options
from tilewright.auto.rules import Plan
from tilewright.driver.backends import backend_for
from tilewright.driver.generated_calls import without_calls
from tilewright.driver.machine import Machine
from tilewright.errors import Error
from tilewright.ir.intrinsic import Intrinsic
from tilewright.ir.node import find
from tilewright.ir.program import Program
from tilewright.ir.reductions import with_ordered_products
from tilewright.ir.stmt import Block
from tilewright.normalize.blocks import normalize
from tilewright.records.replay import NOT_TUNED, TunedSchedules, find_tuned
from tilewright.records.tasks import Task
from tilewright.targets.base import Target
from tilewright.targets.intrinsics.catalog import lacking


@dataclass
class CompileJob:
    """Holds the inputs of the pipeline for one kernel. It can be pickled for a worker."""

    program: Program
    """The program as the front end made it."""
    machine: Machine
    target: Target
    frozen: frozenset[str] = frozenset()
    """The parameters whose arrays are known when the kernel is loaded."""
    options: Options = DEFAULTS
    tuned: TunedSchedules = NOT_TUNED
    is_scheduled: bool = False
    """Whether the program is compiled exactly as it is, as for `tw.build`."""
    plan: Plan | None = None
    """The schedule, once it is found. A kernel from the cache gets one only if its program or report is asked for."""

    @property
    def key(self) -> tuple[object, ...]:
        """Returns the job's key in the disk cache."""
        traces = [record.trace for record in self.tuned.winners]
        method = "as scheduled" if self.is_scheduled else (self.options, self.machine, traces)
        return self.program, method, sorted(self.frozen), self.target, backend_for(self.target).toolchain()

    @property
    def is_cacheable(self) -> bool:
        """Says whether the key covers all inputs, which it does not if an intrinsic names a header or a library."""
        intrinsics = intrinsics_in(self.program) if self.is_scheduled else self.machine.intrinsics
        return not any(each.uses_files for each in intrinsics)

    def normalize(self) -> Task:
        """Returns the block program that the rules or the tuner schedule, with the intrinsics that they may use."""
        given = self.program if self.machine.is_cpu else without_calls(self.program, f"a kernel for {self.target.name}")
        if self.is_scheduled:
            return Task(given, self.target, self.frozen, self.options)
        usable = [each for each in self.machine.intrinsics if self.machine.simulate or not lacking(self.target, each)]
        program = with_ordered_products(normalize(given))
        return Task(program, replace(self.target, intrinsics=tuple(usable)), self.frozen, self.options)


def automatic_job(program: Program, machine: Machine, frozen: Collection[str], options: Options) -> CompileJob:
    """Returns the job for a program that gets its tuned schedule, or else the default one."""
    job = CompileJob(program, machine, machine.resolve(machine.intrinsics), frozenset(frozen), options)
    return replace(job, tuned=find_tuned(program.name, job.target, job.normalize))


def scheduled_job(program: Program, machine: Machine) -> CompileJob:
    """Returns the job for a program that is scheduled already."""
    intrinsics = intrinsics_in(program)
    target = machine.resolve(intrinsics)
    for intrinsic in intrinsics:
        if not machine.simulate and (reason := lacking(target, intrinsic)):
            raise Error(f"cannot run {intrinsic.name}, since {reason}. With simulate=True, its meaning runs instead.")
    return CompileJob(program, machine, target, is_scheduled=True)


def intrinsics_in(program: Program) -> Sequence[Intrinsic]:
    """Returns the intrinsics that a scheduled program uses."""
    return list(dict.fromkeys(block.intrinsic for block in find(Block, program) if block.intrinsic))
