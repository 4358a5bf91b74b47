"""A model's report, which lists its kernels."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from textwrap import indent
from typing import Any

from tilewright.driver.lock import compiler_lock
from tilewright.driver.networks import KernelCall
from tilewright.driver.pipeline import LoadedKernel
from tilewright.errors import Error
from tilewright.graph.values import Graph
from tilewright.ir.expr_printer import index_text
from tilewright.ir.index import Index, evaluate
from tilewright.ir.program import Program, Size
from tilewright.reports.host_parts import HostPart, host_parts
from tilewright.reports.kernel import Report, byte_count, kernel_report
from tilewright.reports.pages import Section, as_text, for_notebook
from tilewright.reports.peaks import arithmetic_type, peak_rate
from tilewright.reports.volumes import sum_operations
from tilewright.targets.accelerator import Accelerator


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
    counts: Sequence[Mapping[str, float]] | None = None
    """What an accelerator's simulator has counted for each kernel call, if this is a profile from there."""

    @property
    def cycles(self) -> int:
        """The simulated cycles of the chip's kernels, which run one after another."""
        if self.counts is None:
            raise Error("only a profile of a model on an accelerator's simulator has cycles. Call .profile(feeds).")
        return int(sum(own.get("cycles", 0) for own in self.counts))

    @property
    def share_of_peak(self) -> float:
        """The part of those cycles that the matrix units of all cores would need for the useful multiply-adds."""
        useful = sum(own["share of peak"] * own["cycles"] for own in self.counts or () if own)
        return useful / max(self.cycles, 1)

    @cached_property
    def host_parts(self) -> list[HostPart]:
        """The kernel calls that run on the host, because the accelerator cannot run them."""
        return host_parts(self.calls)

    @property
    def crossing_bytes(self) -> int:
        """The bytes that pass between the host's kernels and the accelerator's in a run."""
        return sum(part.bytes_from_chip + part.bytes_to_chip for part in self.host_parts)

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
        return tuple(dict.fromkeys(name for report in self._reports_on_target for name in report.intrinsics))

    @property
    def _reports_on_target(self) -> list[Report]:
        return [report for call, report in zip(self.calls, self.reports, strict=True) if not call.refusal]

    @property
    def traffic(self) -> dict[str, int]:
        """The bytes copied within kernels. Copies to and from the host are left out, since arrays stay on a GPU."""
        links = sum((Counter(report.traffic) for report in self._reports_on_target), Counter[str]())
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
            | ({"counts": dict(self.counts[n])} if self.counts else {})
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
        simulated = () if self.counts is None else ("cycles", "share_of_peak")
        return {name: getattr(self, name) for name in (*names, "crossing_bytes", *simulated)} | {
            "host_parts": list(map(asdict, self.host_parts)),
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
        if isinstance(self.graph.target, Accelerator):
            facts.append(
                f"on the host\t{len(self.host_parts)} calls, for which {byte_count(self.crossing_bytes)} cross"
            )
        heading = ""
        if self.seconds:
            facts.append(f"time\t{sum(self.seconds) * 1e3:.3f} ms")
            heading = f"{'ms':>8}  {'type':9}{'of peak':>7}"
        if self.counts is not None:
            facts.append(f"cycles\t{self.cycles:,}, at {self.share_of_peak:.1%} of the matrix units' peak")
            heading = f"{'cycles':>11}{'of peak':>9}"
        lines = [f"{heading:8}  {'kernel':32}{'result, as stored':20}node"]
        for row in self._rows():
            shape = " x ".join(map(str, row["shape"]))
            lines.append(f"{_measured(row):{max(len(heading), 8)}}  {row['kernel']:31} {shape:19} {row['node']}")
        sections = [Section(f"Model {self.name}", "table", facts), Section("Kernels", "listing", lines)]
        if self.host_parts:
            sections.insert(1, Section("On the host", "list", list(map(_described, self.host_parts))))
        return sections


def _measured(row: Mapping[str, Any]) -> str:
    """Returns the columns that a profile adds to a kernel's row."""
    if "seconds" in row:
        return f"{row['seconds'] * 1e3:8.3f}  {row['type']:9}{_percentage(row['share_of_peak']):>7}"
    if counts := row.get("counts"):
        return f"{counts['cycles']:11,}{_percentage(counts['share of peak']):>9}"
    return ""


def _percentage(share: float | None) -> str:
    return f"{share:.0%}" if share else ""


def _described(part: HostPart) -> str:
    crossing = (
        f"It takes {byte_count(part.bytes_from_chip)} from the chip, and gives it {byte_count(part.bytes_to_chip)}."
    )
    return f"{part.node} ({part.kernel}): {part.reason}. {crossing}"
