"""Takes a program through the compiler's stages, from what a front end has made to loaded code.

Stage       Gives                               Starts in
normalize   a program of blocks                 normalize/blocks.py
schedule    a plan: its loops, and their trace  auto/rules.py, or records/replay.py for a tuned kernel
generate    lowered loops, printed as source    lower/pipeline.py, called by the target's printer in codegen/
build       a binary                            driver/backends.py, which also picks that printer
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewright.analysis.validate import validate
from tilewright.auto.rules import Plan, default_schedule
from tilewright.codegen.cuda.module import CudaModule
from tilewright.driver.backends import Binary, Generated, backend_for, load
from tilewright.driver.jobs import CompileJob, intrinsics_in
from tilewright.driver.verify_intrinsics import first_faulty
from tilewright.ir.arguments import Array
from tilewright.ir.expr import Load
from tilewright.ir.node import find
from tilewright.ir.program import Program
from tilewright.ir.stmt import Store
from tilewright.polyhedra.remote import start_solver
from tilewright.records.replay import tuned_plan
from tilewright.records.tasks import Task
from tilewright.runtime.cache import cached
from tilewright.runtime.executable import Executable
from tilewright.runtime.interface import Interface
from tilewright.schedule.trace import Trace
from tilewright.simulate.declared_code import is_emulated, with_meanings
from tilewright.targets.accelerator import Accelerator
from tilewright.targets.base import Target
from tilewright.targets.gpu import Gpu
from tilewright.targets.host import usable_cores
from tilewright.targets.intrinsics.catalog import lacking


def compile_kernel(job: CompileJob, interface: Interface, frozen: Mapping[str, Array]) -> "LoadedKernel":
    """Compiles a job, unless the disk cache has it, and loads the result."""

    def compiled() -> Binary:
        _start_solver_if_likely(job)
        return run_pipeline([job])[0]

    binary = cached(job.key, compiled) if job.is_cacheable else compiled()
    return LoadedKernel(job, binary, interface, frozen)


def run_pipeline(jobs: Sequence[CompileJob]) -> list[Binary]:
    """Normalizes, schedules, lowers, prints and compiles some programs for one target."""
    backend = backend_for(jobs[0].target)
    modules = []
    for job in jobs:
        task = job.normalize()
        job.plan = schedule(job, task)
        original = task.program if isinstance(job.target, Accelerator) else job.program
        modules.append(backend.generate(job.plan.program, job.target, original, job.frozen))
    if _is_simulated_gpu(jobs[0].target):
        return [_simulated(job, module) for job, module in zip(jobs, modules, strict=True)]
    return backend.build(*modules)


def _is_simulated_gpu(target: Target) -> bool:
    return isinstance(target, Gpu) and target.simulated


def _simulated(job: CompileJob, module: Generated) -> Binary:
    """Builds a GPU's kernel with the meaning in place of each code that the simulator cannot run. Its source stays."""
    assert job.plan
    backend = backend_for(job.target)
    if (program := with_meanings(job.plan.program)) is job.plan.program:
        return backend.build(module)[0]
    (binary,) = backend.build(backend.generate(program, job.target, job.program, job.frozen))
    assert isinstance(binary.module, CudaModule)
    return replace(binary, module=replace(binary.module, source=module.source))


def schedule(job: CompileJob, task: Task) -> Plan:
    """Returns the schedule that the user gave, or the best tuned one that runs here, or that of the rules."""
    if job.is_scheduled:
        plan = _given_plan(task)
    else:
        plan = tuned_plan(task, job.tuned, lambda tuned: _runs_here(job, tuned.program)) or _default_plan(job, task)
    unused = [each for each in job.machine.intrinsics if each not in task.target.intrinsics]
    notes = [f"{each.name} is not used, since {lacking(job.target, each)}." for each in unused]
    if _is_simulated_gpu(job.target):
        unknown = (each.name for each in intrinsics_in(plan.program) if not is_emulated(each))
        notes += [f"The simulator cannot run the code of {name}, so it runs its meaning." for name in unknown]
    return replace(plan, notes=(*plan.notes, *notes))


class LoadedKernel(Executable):
    """Loads the binary of a job, and keeps the job for the kernel's report and for export."""

    def __init__(
        self, job: CompileJob, binary: Binary, interface: Interface, frozen: Mapping[str, Array] | None
    ) -> None:
        super().__init__(job.program, interface, load(binary, job.program.name, job.target), frozen)
        self.job = job
        self.source = binary.module.source

    @property
    def plan(self) -> Plan:
        """Returns the schedule, which is found again for a kernel from the cache. The caller holds the lock."""
        self.job.plan = self.job.plan or schedule(self.job, self.job.normalize())
        return self.job.plan


def _start_solver_if_likely(job: CompileJob) -> None:
    """Starts isl's worker on another core if the program updates an argument from its other elements.

    Such a program is likely to need an affine plan, and the worker is ready by the time that the rules ask for one.
    """
    if job.is_scheduled or usable_cores() < 2:
        return
    targets = {store.target for store in find(Store, job.program)}
    updated = {target.buffer for target in targets}.intersection(job.program.inputs)
    if any(load.buffer in updated and load not in targets for load in find(Load, job.program)):
        start_solver()


def _given_plan(task: Task) -> Plan:
    validate(task.program)
    if faulty := first_faulty(intrinsics_in(task.program), task.target):
        raise faulty.refusal()
    return Plan(task.program, Trace(), ("The schedule is the one that was given to tw.build.",))


def _runs_here(job: CompileJob, program: Program) -> bool:
    intrinsics = intrinsics_in(program)
    if not job.machine.simulate and any(lacking(job.target, each) for each in intrinsics):
        return False
    return not first_faulty(intrinsics, job.target)


def _default_plan(job: CompileJob, task: Task) -> Plan:
    """Applies the rules, again without each optional instruction that fails its check on this machine."""
    target = task.target
    notes: list[str] = []
    while True:
        plan = default_schedule(task.program, target, task.frozen, task.options)
        if not (faulty := first_faulty(intrinsics_in(plan.program), job.target)):
            return replace(plan, notes=(*plan.notes, *notes))
        if not (feature := faulty.optional_feature(target)):
            raise faulty.refusal()
        notes.append(f"{feature} is not used, since {faulty.intrinsic.name} fails its check: {faulty.problem}")
        target = replace(target, features=tuple(each for each in target.features if each != feature))
