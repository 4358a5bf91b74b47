"""A kernel's report, which says what the compiler found and decided."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from tilewright.auto.rules import Plan
from tilewright.codegen.cuda.module import CudaModule
from tilewright.driver.jobs import intrinsics_in
from tilewright.driver.lock import compiler_lock
from tilewright.driver.pipeline import LoadedKernel
from tilewright.ir.callees import Route, route_of
from tilewright.ir.calls import HostCall
from tilewright.ir.node import find
from tilewright.ir.program import Program
from tilewright.lower.pipeline import scalar_loop_notes
from tilewright.reports.dependences import dependence_lines
from tilewright.reports.launches import LaunchResources, launch_resources, launch_table
from tilewright.reports.listings import script, source_lines, with_example_floats
from tilewright.reports.pages import Section, as_text, for_notebook
from tilewright.reports.summary import summarize
from tilewright.reports.volumes import GPU_LEVEL, cache_traffic, operation_count
from tilewright.runtime.cuda.copies import moved_bytes
from tilewright.runtime.cuda.library import CudaLibrary
from tilewright.targets.base import Target
from tilewright.targets.cpu import Cpu

_KEYS = (
    *("name", "source", "dependences", "notes", "alternatives", "intrinsics", "trace", "schedule", "schedule_tree"),
    *("traffic", "copies", "cache_traffic", "operations", "workspace_bytes", "threads", "trials", "code"),
)


@dataclass(frozen=True, repr=False)
class Report:
    """Explains a kernel. It prints as text, displays in a notebook, and has each fact as an attribute."""

    _original: Program
    _plan: Plan
    _target: Target
    _cuda: CudaModule | None
    schedule: str
    """Python that builds the same kernel."""
    intrinsics: tuple[str, ...]
    schedule_tree: str
    copies: Mapping[str, Mapping[str, int]]
    """The bytes that each copy block reads in one call, by `source->destination` memory."""
    workspace_bytes: int
    threads: int
    trials: int
    """The number of measurements behind this schedule."""
    code: str

    @property
    def name(self) -> str:
        return self._original.name

    @property
    def source(self) -> str:
        """The user's function with its line numbers, or else the block program."""
        return "\n".join(source_lines(self._original) or [str(self._original)])

    @cached_property
    def dependences(self) -> tuple[str, ...]:
        with compiler_lock():
            return tuple(dependence_lines(self._original))

    @cached_property
    def notes(self) -> tuple[str, ...]:
        """The scheduler's decisions and their reasons."""
        with compiler_lock():
            program = self._plan.program
            return (*_call_notes(program), *self._plan.notes, *scalar_loop_notes(program, self._target))

    @property
    def alternatives(self) -> tuple[str, ...]:
        """The other options that the scheduler considered, and why it rejected them."""
        return self._plan.alternatives

    @property
    def trace(self) -> str:
        """The schedule's steps, as Python."""
        return str(self._plan.trace)

    @property
    def traffic(self) -> dict[str, int]:
        """The bytes of all copy blocks together."""
        return dict(sum(map(Counter, self.copies.values()), Counter[str]()))

    @cached_property
    def cache_traffic(self) -> dict[str, int]:
        """An estimate of the bytes that enter each of a CPU's caches in a call that finds them cold.

        On a GPU, it is the least that passes between memory and L2: the arguments once, and the temporaries twice.
        """
        if self._cuda:
            arguments = sum(moved_bytes(transfer, self._cuda.host.hints) for transfer in self._cuda.transfers)
            return {GPU_LEVEL: arguments + 2 * self.workspace_bytes}
        with compiler_lock():
            return cache_traffic(self._plan.program, self._target.caches) if isinstance(self._target, Cpu) else {}

    @cached_property
    def operations(self) -> int:
        """An estimate of the arithmetic in the source."""
        return operation_count(self._original)

    @cached_property
    def launches(self) -> tuple[LaunchResources, ...]:
        """The grid, the threads, the shared memory and the registers of each kernel on a GPU."""
        return launch_resources(self._cuda) if self._cuda else ()

    @property
    def summary(self) -> str:
        """Just the main facts and the decisions."""
        return as_text([self._facts(), self._launch_table(), Section("Decisions", "list", self.notes)])

    def to_dict(self) -> dict[str, Any]:
        """Returns all facts, ready for JSON."""
        facts = {key: getattr(self, key) for key in _KEYS} | {"launches": list(map(asdict, self.launches))}
        return {key: list(value) if isinstance(value, tuple) else value for key, value in facts.items()}

    def __repr__(self) -> str:
        return as_text(self._sections())

    def _repr_html_(self) -> str:
        return for_notebook(self._sections())

    def _facts(self) -> Section:
        traffic = ", ".join(f"{link} {byte_count(count)}" for link, count in self.traffic.items())
        threads = f"up to {self.threads}" if self.threads > 1 else self.threads
        lines = [
            f"intrinsics\t{', '.join(self.intrinsics) or 'none'}",
            f"GPU\t{self._target.name}, {self._cuda.gpu.architecture}" if self._cuda else f"threads\t{threads}",
            f"workspace\t{byte_count(self.workspace_bytes)}",
            f"traffic\t{traffic or 'no copies'}",
        ]
        if self.trials:
            lines.append(f"trials\t{self.trials}")
        return Section(f"Kernel {self.name}", "table", lines)

    def _launch_table(self) -> Section:
        return Section("Launches", "listing", launch_table(self.launches))

    def _sections(self) -> list[Section]:
        origin = self._original.origin
        traffic = [
            *(
                f"{link}\t{byte_count(n)}, by {name}"
                for name, links in self.copies.items()
                for link, n in links.items()
            ),
            *(f"{level}\tabout {byte_count(count)}" for level, count in self.cache_traffic.items()),
        ]
        return [
            self._facts(),
            self._launch_table(),
            Section(f"Source ({origin})" if origin else "Source", "listing", self.source.splitlines()),
            Section("Dependences", "listing", self.dependences),
            Section("Decisions", "list", self.notes),
            Section("Alternatives", "list", self.alternatives),
            Section("Schedule", "listing", self.schedule.splitlines()),
            Section("Schedule tree", "listing", self.schedule_tree.splitlines()),
            Section("Traffic", "table", traffic),
            Section("Generated code", "listing", self.code.splitlines()),
        ]


def _call_notes(program: Program) -> list[str]:
    """Names each function that a program calls out to."""
    notes = []
    for call in find(HostCall, program):
        how = "through Python" if route_of(call.callee) == Route.PYTHON else "in C"
        notes.append(f"{f'Line {call.origin.line}' if call.origin else 'It'} calls out to {call.function}, {how}.")
    return list(dict.fromkeys(notes))


def kernel_report(kernel: LoadedKernel) -> Report:
    """Returns the report of a kernel."""
    job = kernel.job
    parameters = kernel.interface.signature.parameters.values()
    keywords = [parameter.name for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY]
    items = kernel.interface.tuple_items
    hidden = (kernel.interface.places.keys() - job.frozen).union(*(each.values() for each in items.values()))
    with compiler_lock():
        plan = kernel.plan
        original = job.normalize().program
        tree, copies = summarize(plan.program, job.target, kernel.library, job.frozen)
        return Report(
            original,
            plan,
            job.target,
            kernel.library.module if isinstance(kernel.library, CudaLibrary) else None,
            schedule=script(with_example_floats(original, items), plan.trace, keywords, hidden, job.machine)
            if plan.trace
            else "",
            intrinsics=tuple(dict.fromkeys(each.name for each in intrinsics_in(plan.program))),
            schedule_tree=tree,
            copies=copies,
            workspace_bytes=kernel.workspace_bytes,
            threads=job.target.threads,
            trials=job.tuned.trials,
            code=kernel.source,
        )


def byte_count(count: int) -> str:
    """Formats a number of bytes with a binary unit."""
    for power, unit in (30, "GiB"), (20, "MiB"), (10, "KiB"):
        if count >> power > 0:
            return f"{count / (1 << power):.1f} {unit}"
    return f"{count} bytes"
