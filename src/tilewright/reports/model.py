"""What the compiler did to a model."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from textwrap import indent
from typing import Any

from tilewright.api.kernel import Kernel
from tilewright.driver.networks import Stop
from tilewright.ir.program import Program
from tilewright.reports.kernel import Report, byte_count
from tilewright.reports.pages import Section, as_text, for_notebook


@dataclass(frozen=True, repr=False)
class ModelReport:
    """`traffic`, `intrinsics` and `schedule_tree` take a while, since they schedule every kernel again."""

    name: str
    stops: Sequence[Stop]
    arena_bytes: int
    seconds: Sequence[float] | None = None
    """Of each stop, in a profile."""

    @property
    def layout_conversions(self) -> int:
        return sum(stop.is_conversion for stop in self.stops)

    @property
    def workspace_bytes(self) -> int:
        """What one run needs besides its inputs, its outputs and the weights."""
        return self.arena_bytes + max((stop.kernel._executable.workspace_bytes for stop in self.stops), default=0)

    @property
    def trials(self) -> int:
        return sum(kernel._job.trials for kernel in self._distinct.values())

    @property
    def _distinct(self) -> dict[Program, Kernel]:
        return {stop.kernel._executable.program: stop.kernel for stop in self.stops}

    @property
    def reports(self) -> list[Report]:
        """Of each stop's kernel."""
        distinct = self._distinct
        return [distinct[stop.kernel._executable.program].report for stop in self.stops]

    @property
    def intrinsics(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for report in self.reports for name in report.intrinsics))

    @property
    def traffic(self) -> dict[str, int]:
        """Within kernels. A GPU's arrays stay there between these."""
        links = sum((Counter(report.traffic) for report in self.reports), Counter[str]())
        return {link: count for link, count in links.items() if "host" not in link}

    @property
    def schedule_tree(self) -> str:
        pairs = zip(self.stops, self.reports, strict=True)
        return "\n".join(f"mark: {stop.label}\n{indent(report.schedule_tree, '  ')}" for stop, report in pairs)

    def _rows(self) -> list[dict[str, Any]]:
        programs = (stop.kernel._executable.program for stop in self.stops)
        return [
            {"node": stop.label, "kernel": program.name, "shape": [n.offset for n in program.arguments[-1].shape]}
            | ({"seconds": self.seconds[n]} if self.seconds else {})
            for n, (stop, program) in enumerate(zip(self.stops, programs, strict=True))
        ]

    def to_dict(self) -> dict[str, Any]:
        """The same facts, ready for JSON."""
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
        converted = ", ".join(stop.label for stop in self.stops if stop.is_conversion)
        facts = [
            f"kernels\t{len(self.stops)} calls of {len(self._distinct)} different ones",
            f"layout conversions\t{self.layout_conversions}" + f", of {converted}" * bool(converted),
            f"workspace\t{byte_count(self.workspace_bytes)}",
            *[f"time\t{sum(self.seconds or ()) * 1e3:.3f} ms"] * bool(self.seconds),
        ]
        lines = [f"{'ms' * bool(self.seconds):>8}  {'kernel':32}{'result, as stored':20}node"]
        for row in self._rows():
            time = f"{row['seconds'] * 1e3:.3f}" if self.seconds else ""
            lines.append(f"{time:>8}  {row['kernel']:31} {' x '.join(map(str, row['shape'])):19} {row['node']}")
        return [Section(f"Model {self.name}", "table", facts), Section("Kernels", "listing", lines)]
