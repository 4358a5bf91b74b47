"""Reports as web pages, with roofline plots whose peaks are measured on this machine."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from tilewright.driver.definition import Definition
from tilewright.driver.variants import compile_function
from tilewright.reports.charts import PeakRates, RooflinePoint
from tilewright.reports.gpu_roofs import gpu_roofs
from tilewright.reports.kernel import Report
from tilewright.reports.model import ModelReport
from tilewright.reports.pages import Section, page, roofline_figure, tile_figures
from tilewright.reports.peaks import arithmetic_type, best_time, peak_rate
from tilewright.reports.tiles import tile_levels
from tilewright.reports.volumes import GPU_LEVEL, LEVELS
from tilewright.targets.host import host_target

_MAX_STREAM_BYTES = 512 << 20


def _stream(x: Any) -> None:
    x += 1


@cache
def _bandwidths() -> dict[str, float]:
    target = host_target()
    second = target.caches[1] * target.threads
    sizes = (
        second // 2,
        max(min(target.caches[2] // 2, 4 * second), second),
        min(8 * target.caches[2], _MAX_STREAM_BYTES),
    )
    bandwidths = {}
    for level, size in zip(LEVELS, sizes, strict=True):
        x = np.ones(size // 4, np.float32)
        kernel = compile_function(Definition(_stream), x=x)
        bandwidths[level] = size / best_time(lambda: kernel(x))  # noqa: B023
    return bandwidths


def _roofs(*reports: Report) -> PeakRates:
    if module := reports[0]._cuda:
        return gpu_roofs(module.gpu, *(report._plan.program for report in reports))
    types = {arithmetic_type(report._plan.program) for report in reports}
    return PeakRates(max(map(peak_rate, types)), _bandwidths())


def _marks(report: Report, label: str, seconds: float | None, levels: Sequence[str]) -> list[RooflinePoint]:
    count, traffic = report.operations, report.cache_traffic
    rate = count / seconds if seconds else None
    return [
        RooflinePoint(label, level, count / traffic[level], rate) for level in levels if count and traffic.get(level)
    ]


def kernel_page(report: Report, seconds: float | None) -> str:
    """Returns the web page for a kernel. `seconds` is the time of a call, if that is known."""
    first, *others = report._sections()
    figures = [tile_figures(tile_levels(report._plan.program))]
    if seconds:
        speed = f"time\t{seconds * 1e3:.3g} ms, at about {report.operations / seconds / 1e9:.3g} GOP/s"
        first = replace(first, lines=[speed, *first.lines])
    if report.cache_traffic:
        caption = (
            "The kernel has a dot for each cache, which lies under the roof of its color if the caches start cold."
        )
        if not seconds:
            caption += " It was not timed, so the rings show the most that it could reach."
        marks = _marks(report, report.name, seconds, list(report.cache_traffic))
        figures.insert(0, roofline_figure(_roofs(report), marks, caption))
    return page(f"Kernel {report.name}", [first, *others], figures)


def model_page(report: ModelReport) -> str:
    """Returns the web page for a model, with the tiles and the decisions of its slowest kernel."""
    times: Sequence[float | None] = report.seconds or [None] * len(report.calls)
    runs = list(zip(report.calls, report.reports, times, strict=True))
    levels = LEVELS[1], GPU_LEVEL
    marks = []
    for call, own, seconds in runs:
        if call.step.repeats is not None:
            marks += _marks(own, call.label, seconds and seconds / call.step.call.values[-1].part_count, levels)
    sections = report._sections()
    figures = []
    if marks:
        figures.append(
            roofline_figure(_roofs(*report.reports), marks, "Each dot is a kernel. Point at one for its node.")
        )
    if runs:
        call, busiest, _ = max(runs, key=lambda run: run[2] or run[1].operations)
        figures.append(tile_figures(tile_levels(busiest._plan.program)))
        sections.insert(1, Section(f"The busiest kernel, of node {call.label}", "list", busiest.notes))
    return page(f"Model {report.name}", sections, figures)
