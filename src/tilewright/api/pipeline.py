"""The way from a program to loaded code."""

from collections.abc import Callable, Mapping
from functools import cache

from tilewright.analysis.normalize import normalize
from tilewright.analysis.validate import validate
from tilewright.api.kernel import Kernel
from tilewright.auto.default import Plan, default_schedule
from tilewright.auto.options import Options
from tilewright.codegen.c.module import emit
from tilewright.errors import Error
from tilewright.ir.calls import Array
from tilewright.ir.program import Program
from tilewright.runtime.binary import cached_binary
from tilewright.runtime.executable import Executable
from tilewright.runtime.interface import Interface
from tilewright.schedule.trace import Trace
from tilewright.targets.host import host_target
from tilewright.targets.target import Target


def check_target(target: object) -> None:
    if target != "cpu":
        raise Error(f"the target {target!r} is not supported; the only one is 'cpu'")


def compile_automatically(flat: Program, interface: Interface, frozen: Mapping[str, Array], options: Options) -> Kernel:
    """Normalizes and schedules what the front end made."""

    def plan(target: Target) -> Plan:
        return default_schedule(normalize(flat), target, frozenset(frozen), options)

    return _compile(flat, f"default schedule with {options}", plan, interface, frozen)


def compile_as_scheduled(program: Program, interface: Interface) -> Kernel:
    def plan(_: Target) -> Plan:
        validate(program)
        return Plan(program, Trace(), ("The schedule is the one that was given to tw.build.",))

    return _compile(program, "given schedule", plan, interface, {})


def _compile(
    program: Program, method: str, schedule: Callable[[Target], Plan], interface: Interface, frozen: Mapping[str, Array]
) -> Kernel:
    """For a kernel in the cache, `schedule` runs only if someone asks for its program or its report."""
    target = host_target()
    plan = cache(lambda: schedule(target))
    inputs = (program, method, sorted(frozen), target)
    binary = cached_binary(inputs, lambda: emit(plan().program, target, frozenset(frozen)))
    executable = Executable(program, interface, binary.load(program.name, target.threads), frozen)
    return Kernel(executable, binary.source, plan, target.threads)
