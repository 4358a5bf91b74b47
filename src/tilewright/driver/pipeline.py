"""The way from a program to loaded code."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from tilewright.analysis.validate import validate
from tilewright.api.kernel import Kernel
from tilewright.auto.options import Options
from tilewright.auto.rules import Plan, default_schedule
from tilewright.codegen.c.module import Module, emit
from tilewright.driver.backends import Compiled, build, generate, toolchain
from tilewright.driver.machine import Machine
from tilewright.driver.verify_intrinsics import code_problem, gpu_problem
from tilewright.errors import Error
from tilewright.ir.calls import Array
from tilewright.ir.intrinsic import Intrinsic
from tilewright.ir.program import Program
from tilewright.ir.reductions import with_ordered_products
from tilewright.ir.stmt import Block, statements
from tilewright.normalize.blocks import normalize
from tilewright.records.replay import recall, tuned_plan
from tilewright.records.tasks import Task
from tilewright.runtime.binary import cached
from tilewright.runtime.executable import Executable
from tilewright.runtime.interface import Interface
from tilewright.schedule.trace import Trace
from tilewright.targets.accelerator import Accelerator
from tilewright.targets.base import Target
from tilewright.targets.cpu import EXTENSIONS, Cpu
from tilewright.targets.gpu import Gpu
from tilewright.targets.intrinsics.catalog import builtin_intrinsic, lacking


@dataclass(frozen=True)
class Job:
    """For a kernel in the cache, `plan` runs only if someone asks for its program or its report."""

    program: Program
    method: object
    """Its `repr` shows what else the plan depends on."""
    original: Callable[[], Program]
    """What the plan starts from."""
    plan: Callable[[], Plan]
    machine: Machine
    processor: Target
    intrinsics: Sequence[Intrinsic]
    frozen: frozenset[str] = frozenset()
    trials: int = 0
    plan_for: Callable[[Target], Plan] | None = None
    """For another processor. Without it, the schedule is the same everywhere."""

    @property
    def key(self) -> tuple[object, ...]:
        return self.program, self.method, sorted(self.frozen), self.processor, toolchain(self.processor)

    def binary(self) -> Compiled:
        def compiled() -> Compiled:
            return build(generate(self.plan().program, self.program, self.processor, self.frozen))

        return compiled() if any(intrinsic.uses_files for intrinsic in self.intrinsics) else cached(self.key, compiled)

    def load(self, binary: Compiled, interface: Interface, frozen: Mapping[str, Array]) -> Kernel:
        library = binary.load(self.program.name, self.processor.threads)
        return Kernel(Executable(self.program, interface, library, frozen), binary.source, self)

    def module_for(self, other: Cpu | None) -> Module:
        """To be exported. AMX is left out, since it needs the operating system's permission."""
        if not isinstance(self.processor, Cpu):
            raise Error(
                f"only a kernel for a CPU can be exported, but {self.program.name} is for {self.processor.name}"
            )
        target = other or self.processor
        target = replace(target, features=tuple(word for word in target.features if not word.startswith("amx")))
        plan = self.plan_for(target) if self.plan_for and target != self.processor else self.plan()
        return emit(plan.program, target, self.frozen)


def task_of(flat: Program, frozen: Collection[str], options: Options, machine: Machine) -> Task:
    """What the rules or the tuner get to schedule."""
    processor = machine.processor(machine.intrinsics)
    usable = tuple(each for each in machine.intrinsics if machine.simulate or not lacking(processor, each))
    program = with_ordered_products(normalize(flat))
    return Task(program, replace(processor, intrinsics=usable), frozenset(frozen), options)


def automatic_job(flat: Program, frozen: frozenset[str], options: Options, machine: Machine) -> Job:
    """Normalizes what the front end made, and gives it its tuned schedule or else the default one."""
    processor, task = machine.processor(machine.intrinsics), cache(lambda: task_of(flat, frozen, options, machine))
    recalled = recall(flat.name, processor, task)

    def plan() -> Plan:
        result = tuned_plan(task(), recalled, lambda tuned: _runs_here(tuned.program, processor, machine))
        result = result or _default_plan(task(), processor)
        unused = (each for each in machine.intrinsics if each not in task().target.intrinsics)
        notes = (f"{each.name} is not used, since {lacking(processor, each)}." for each in unused)
        return replace(result, notes=(*result.notes, *notes))

    def plan_for(other: Target) -> Plan:
        usable = tuple(each for each in machine.intrinsics if each.features and not lacking(other, each))
        return default_schedule(task().program, replace(other, intrinsics=usable), frozen, options)

    method = options, machine, [record.trace for record in recalled.winners]
    return Job(
        flat,
        method,
        lambda: task().program,
        cache(plan),
        machine,
        processor,
        machine.intrinsics,
        frozen,
        recalled.trials,
        plan_for,
    )


def _default_plan(task: Task, processor: Target) -> Plan:
    """Without the optional instructions that fail their check."""
    target, notes = task.target, list[str]()
    while True:
        result = default_schedule(task.program, target, task.frozen, task.options)
        if not (failed := _untrusted(result.program, processor)):
            return replace(result, notes=(*result.notes, *notes))
        intrinsic, problem = failed
        optional = processor.features if isinstance(processor, Gpu) else EXTENSIONS.get(processor.name, ())
        if intrinsic in target.intrinsics or intrinsic.features[0] not in optional:
            raise _refusal(intrinsic, problem)
        notes.append(f"{intrinsic.features[0]} is not used, since {intrinsic.name} fails its check: {problem}")
        target = replace(target, features=tuple(f for f in target.features if f != intrinsic.features[0]))


def _runs_here(program: Program, processor: Target, machine: Machine) -> bool:
    is_lacking = not machine.simulate and any(lacking(processor, each) for each in _intrinsics(program))
    return not is_lacking and not _untrusted(program, processor)


def compile_as_scheduled(program: Program, interface: Interface, machine: Machine) -> Kernel:
    processor = machine.processor(used := _intrinsics(program))
    if not machine.simulate and (missing := [each for each in used if lacking(processor, each)]):
        advice = "With simulate=True, its meaning runs instead."
        raise Error(f"cannot run {missing[0].name}, since {lacking(processor, missing[0])}. {advice}")

    def plan() -> Plan:
        validate(program)
        if failed := _untrusted(program, processor):
            raise _refusal(*failed)
        return Plan(program, Trace(), ("The schedule is the one that was given to tw.build.",))

    job = Job(program, "given schedule", lambda: program, cache(plan), machine, processor, used)
    return job.load(job.binary(), interface, {})


def _intrinsics(program: Program) -> list[Intrinsic]:
    return list(
        dict.fromkeys(node.intrinsic for node in statements(program) if isinstance(node, Block) and node.intrinsic)
    )


def _untrusted(program: Program, processor: Target) -> tuple[Intrinsic, str] | None:
    """The built-in intrinsics that need no feature are plain C, which the compiler is trusted with."""
    if isinstance(processor, Accelerator):
        return None
    if isinstance(processor, Gpu):
        return next(((each, why) for each in _intrinsics(program) if (why := gpu_problem(each, processor))), None)
    assert isinstance(processor, Cpu)
    for intrinsic in _intrinsics(program):
        is_plain = not intrinsic.features and builtin_intrinsic(intrinsic.name) == intrinsic
        if not is_plain and not lacking(processor, intrinsic) and (problem := code_problem(intrinsic, processor)):
            return intrinsic, problem
    return None


def _refusal(intrinsic: Intrinsic, problem: str) -> Error:
    where = f" ({intrinsic.meaning.origin})" if intrinsic.meaning.origin else ""
    return Error(f"the code of the intrinsic {intrinsic.name}{where} does not do what its meaning does: {problem}")
