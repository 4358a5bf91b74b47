"""A model's report, which lists its kernels."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from textwrap import indent
from typing import Any

from tilewright.driver.lock import compiler_lock
from tilewright.driver.networks import KernelCall
from tilewright.driver.pipeline import LoadedKernel
from tilewright.graph.values import Graph
from tilewright.ir.expr_printer import index_text
from tilewright.ir.index import Index, evaluate
from tilewright.ir.program import Program, Size
from tilewright.reports.kernel import Report, byte_count, kernel_report
from tilewright.reports.pages import Section, as_text, for_notebook
from tilewright.reports.peaks import arithmetic_type, peak_rate
from tilewright.reports.volumes import sum_operations


def _extent(extent: Index) -> int | str:
    return index_text(extent) if extent.terms else extent.offset


@dataclass(frozen=True, repr=False)
class ModelReport:
    """Explains a compiled model. `traffic`, `intrinsics` and `schedule_tree` schedule every kernel again."""

    name: str
    calls: Sequence[KernelCall]
    arena_bytes: int
    graph: Graph
    seconds: Sequence[float] | None = None
    """The time of each kernel call, if this is a profile."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The open sizes of the run that was timed."""

    @property
    def layout_conversions(self) -> int:
        return sum(call.step.is_conversion for call in self.calls)

    @property
    def workspace_bytes(self) -> int:
        """The memory that one run needs besides its inputs, its outputs and the weights."""
        return self.arena_bytes + max((call.kernel.workspace_bytes for call in self.calls), default=0)

    @property
    def trials(self) -> int:
        return sum(kernel.job.tuned.trials for kernel in self._distinct.values())

    @property
    def _distinct(self) -> dict[Program, LoadedKernel]:
        return {call.kernel.program: call.kernel for call in self.calls}

    @cached_property
    def reports(self) -> list[Report]:
        """The report of each kernel call."""
        distinct = {program: kernel_report(kernel) for program, kernel in self._distinct.items()}
        return [distinct[call.kernel.program] for call in self.calls]

    @property
    def intrinsics(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for report in self.reports for name in report.intrinsics))

    @property
    def traffic(self) -> dict[str, int]:
        """The bytes copied within kernels. Copies to and from the host are left out, since arrays stay on a GPU."""
        links = sum((Counter(report.traffic) for report in self.reports), Counter[str]())
        return {link: count for link, count in links.items() if "host" not in link}

    @property
    def schedule_tree(self) -> str:
        pairs = zip(self.calls, self.reports, strict=True)
        return "\n".join(f"mark: {call.label}\n{indent(report.schedule_tree, '  ')}" for call, report in pairs)

    def _rows(self) -> list[dict[str, Any]]:
        programs = (call.kernel.program for call in self.calls)
        return [
            {"node": call.label, "kernel": program.name, "shape": list(map(_extent, program.arguments[-1].shape))}
            | (self._speed(call, self.seconds[n]) if self.seconds else {})
            for n, (call, program) in enumerate(zip(self.calls, programs, strict=True))
        ]

    def _speed(self, call: KernelCall, seconds: float) -> dict[str, Any]:
        """Returns a call's time, its type, and on a CPU its share of that type's peak, if its work is known."""
        kernel = self._distinct[call.kernel.program]
        with compiler_lock():
            dtype = arithmetic_type(kernel.plan.program)
        sizes = call.step.call.sizes
        repeats = call.step.repeats
        is_known = repeats is not None and all(size.variables <= self.sizes.keys() for size in (repeats, *sizes))
        share = None
        if seconds and repeats and is_known and kernel.job.machine.is_cpu:
            own = (
                Size(name, evaluate(size, self.sizes)) for name, size in zip(kernel.program.hints, sizes, strict=True)
            )
            count = sum_operations(replace(kernel.program, sizes=tuple(own))) * evaluate(repeats, self.sizes)
            share = count / seconds / peak_rate(dtype) or None
        return {"seconds": seconds, "type": dtype.name, "share_of_peak": share}

    def to_dict(self) -> dict[str, Any]:
        """Returns the facts, ready for JSON."""
        names = "name", "layout_conversions", "workspace_bytes", "trials", "traffic", "schedule_tree"
        return {name: getattr(self, name) for name in names} | {
            "intrinsics": [*self.intrinsics],
            "kernels": self._rows(),
        }

    def __repr__(self) -> str:
        return as_text(self._sections())

    def _repr_html_(self) -> str:
        return for_notebook(self._sections())

    def _sections(self) -> list[Section]:
        converted = ", ".join(call.label for call in self.calls if call.step.is_conversion)
        facts = [
            f"kernels\t{len(self.calls)} calls of {len(self._distinct)} different ones",
            f"layout conversions\t{self.layout_conversions}" + (f", of {converted}" if converted else ""),
            f"workspace\t{byte_count(self.workspace_bytes)}",
        ]
        if self.graph.rounds_factors:
            facts.append("precision\tproducts take bfloat16 factors where that is faster, and sum in float32")
        elif self.graph.mode.precision == "bfloat16":
            facts.append("precision\tproducts stay float32, since this target has no bfloat16 instructions")
        if self.seconds:
            facts.append(f"time\t{sum(self.seconds) * 1e3:.3f} ms")
        heading = f"{'ms':>8}  {'type':9}{'of peak':>7}" if self.seconds else ""
        lines = [f"{heading:8}  {'kernel':32}{'result, as stored':20}node"]
        for row in self._rows():
            share = f"{row['share_of_peak']:.0%}" if row.get("share_of_peak") else ""
            speed = f"{row['seconds'] * 1e3:8.3f}  {row['type']:9}{share:>7}" if self.seconds else ""
            lines.append(f"{speed:8}  {row['kernel']:31} {' x '.join(map(str, row['shape'])):19} {row['node']}")
        return [Section(f"Model {self.name}", "table", facts), Section("Kernels", "listing", lines)]
